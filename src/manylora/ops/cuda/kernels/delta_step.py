"""A gated delta net or Mamba-2 for decode rows, in one kernel from the projections to the gate.

`ops/reference/recurrent.py` has the formulas. A value head's state is a *matrix*, [key_dim,
value_dim], and a *tail*, [taps - 1, channels]: the convolution's inputs of the last tokens, oldest
first. A head's *channels* are its query, its key and its value, side by side.

Each matrix and each tail is a numbered *piece* in a sequence's state pages. A step reads the
*source* pages, which a new sequence lacks, and writes the *destination* pages. Decode row i belongs
to sequence i. Of the other inputs, z (GATE) gates the output, b (BETA) sets the strength of the
update, and a (DECAY) sets how fast the matrix decays.

SIZES is a `HeadSizes`, and QUERY, KEY and the like are `InputColumns` (`cuda/recurrent.py`).
MATRICES and TAILS are each a `PieceGeometry`, which says how those pieces lie in the pages.
"""

import triton
import triton.language as tl

from manylora.ops import types
from manylora.ops.cuda.kernels.common import Value, silu, tile_pointers, wait_for_previous_kernel
from manylora.ops.cuda.kernels.extras import load_extra_vector
from manylora.ops.cuda.kernels.pending import PendingPointers, finish, load_base, pool_of
from manylora.ops.cuda.kernels.records import GAINS, PoolPointers
from manylora.ops.cuda.kernels.states import DESTINATION, SOURCE, decode_rows, find_piece

UNIT_LENGTH_EPS = tl.constexpr(types.UNIT_LENGTH_EPS)


@triton.jit
def head_column(head: Value, INPUT: tl.constexpr) -> Value:
    """Return the first column of a value head's part of an input, counted within its slice."""
    key_head = head // INPUT.values_per_key
    return INPUT.start + key_head * INPUT.key_stride + head % INPUT.values_per_key * INPUT.stride


@triton.jit
def unit_length(x: Value) -> Value:
    """Scale each row of x to a length of 1."""
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + UNIT_LENGTH_EPS)


@triton.jit
def softplus(x: Value) -> Value:
    small = tl.exp(-tl.abs(x))
    # Heads with a long memory have a very negative x, where 1 + small would round `small` away.
    series = small * (1 - small * (0.5 - small / 3))
    log_of_one_more = tl.where(small < 0.02, series, tl.log(1 + small))
    return tl.maximum(x, 0.0) + log_of_one_more


@triton.jit
def load_norm_weight(
    norm: Value,  # [value_dim], the base model's
    pool: PoolPointers,
    extras_adapters: Value,  # [rows], the adapter that may replace the weight, or -1; or None
    norm_entry: Value,
    rows: Value,
    row_mask: Value,
    SIZES: tl.constexpr,
) -> Value:
    """Load the weight of the output's norm, as [1 or rows, block_v]."""
    dims = tl.arange(0, SIZES.block_v)
    in_head = dims < SIZES.value_dim
    weight = tl.load(norm + dims, in_head, 0.0).to(tl.float32)[None, :]
    if extras_adapters is not None:
        adapters = tl.load(extras_adapters + rows, row_mask, -1)
        weight = load_extra_vector(pool, adapters, norm_entry, GAINS, 0, dims, in_head, weight)
    return weight


@triton.jit
def norm_and_gate(x: Value, weight: Value, z: Value, eps: Value, DIM: tl.constexpr) -> Value:
    """Return `RMSNorm(x) * silu(z)` for rows of one head."""
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * weight * silu(z)


@triton.jit
def _load_input(
    pending: PendingPointers, site: Value, row: Value, head: Value, INPUT: tl.constexpr
) -> Value:
    """Load one row of a head's part of an input: [1, INPUT.block] in float32.

    The linear layer has left its LoRA term and its bias pending, so `finish` adds them here.
    """
    rows = row + tl.arange(0, 1)  # the helpers take blocks of rows
    dims = tl.arange(0, INPUT.block)
    columns = head_column(head, INPUT) + dims
    in_head = dims < INPUT.dim
    base = load_base(pending, rows, INPUT.slice_start + columns, in_head[None, :], INPUT.width)
    return finish(
        base, pending, site, row, rows >= 0, INPUT.slice_index, INPUT.slice_start,
        columns, in_head, INPUT.width, BLOCK_R=0,
    )  # fmt: skip


@triton.jit
def _convolve_tail(
    tail: Value, exists: Value, head_conv: Value, channels: Value, mask: Value, SIZES: tl.constexpr
) -> tuple[Value, Value]:
    """Return the earlier tokens' part of these channels' convolution, and this token's weight.

    `exists` is false for a new sequence, whose tail counts as zeros.
    """
    earlier_taps: tl.constexpr = SIZES.taps - 1
    total = tl.load(head_conv + SIZES.taps * SIZES.channels + channels, mask, 0.0)  # the bias
    for tap in tl.static_range(earlier_taps):
        weight = tl.load(head_conv + tap * SIZES.channels + channels, mask, 0.0)
        total += weight * tl.load(tail + tap * SIZES.channels + channels, mask & exists, 0.0)
    return total, tl.load(head_conv + earlier_taps * SIZES.channels + channels, mask, 0.0)


@triton.jit(
    do_not_specialize=[
        "qkv_site", "z_site", "gates_site", "norm_entry", "first_matrix", "first_tail"
    ]
)  # fmt: skip
def delta_step(
    qkv: PendingPointers,  # a linear layer's output, with no expand left to do
    qkv_site: Value,  # that layer's index in adapters' directories
    z_source: PendingPointers,  # `qkv` or `gates`, whichever has z
    z_site: Value,
    gates: PendingPointers,
    gates_site: Value,
    conv: Value,  # [heads, taps + 1, channels]
    decay_rates: Value,  # [heads]
    dt_bias: Value,  # [heads]
    skip: Value,  # [heads] in Mamba-2, and None in a delta net
    norm: Value,  # [value_dim] in a delta net
    eps: Value,
    extras_adapters: Value,  # [rows], the adapter that may replace `norm`, or -1; or None
    norm_entry: Value,  # the norm's index in adapters' directories
    floats: Value,  # the pool
    state_pages: Value,  # [sequences, source or destination, pages]
    first_matrix: Value,  # the numbers of head 0's pieces in this layer
    first_tail: Value,
    runs: Value,  # a work list, which says how many decode rows there are
    out: Value,  # [rows, heads * value_dim]
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    GATE: tl.constexpr,
    BETA: tl.constexpr,
    DECAY: tl.constexpr,
    SIZES: tl.constexpr,
    MATRICES: tl.constexpr,
    TAILS: tl.constexpr,
    HAS_DRAFTS: tl.constexpr,  # whether some rows go on from the state of the row before them
    PDL: tl.constexpr,
) -> None:
    """One program takes one value head, and some of the decode rows."""
    head = tl.program_id(0)
    key_dims = tl.arange(0, SIZES.block_k)[:, None]
    value_dims = tl.arange(0, SIZES.block_v)
    in_value = (value_dims < SIZES.value_dim)[None, :]
    in_matrix = (key_dims < SIZES.key_dim) & in_value
    matrix_offsets = key_dims * SIZES.value_dim + value_dims[None, :]
    head_conv = conv + head * ((SIZES.taps + 1) * SIZES.channels)
    v_channels = VALUE.channel + value_dims[None, :]
    # The query and the key are convolved as one block, [2, block_k]. Given each alone, Triton has
    # every thread repeat the convolution for all its rows of the matrix, and runs out of registers.
    is_key = tl.arange(0, 2)[:, None]
    qk_channels = is_key * KEY.channel + tl.arange(0, SIZES.block_k)[None, :]
    in_key = (tl.arange(0, SIZES.block_k) < SIZES.key_dim)[None, :]
    kept_offsets = tl.arange(0, SIZES.block_tail)  # of the tail's tokens after its oldest
    is_kept = kept_offsets < (SIZES.taps - 2) * SIZES.channels

    # Moving the addresses out of the loop (LICM) would take registers that the matrix needs.
    start, end, stride = decode_rows(runs, HAS_DRAFTS)
    for row in tl.range(start, end, stride, disable_licm=True):
        # No other program of this step writes this state, so it can be loaded before the wait.
        rows = row + tl.arange(0, 1)
        number = first_matrix + head
        old_matrix, exists = find_piece(floats, state_pages, row, SOURCE, number, MATRICES)
        new_matrix, _ = find_piece(floats, state_pages, row, DESTINATION, number, MATRICES)
        old_tail, _ = find_piece(floats, state_pages, row, SOURCE, first_tail + head, TAILS)
        new_tail, _ = find_piece(floats, state_pages, row, DESTINATION, first_tail + head, TAILS)
        matrix = tl.load(old_matrix + matrix_offsets, in_matrix & exists, 0.0)
        kept = tl.load(old_tail + SIZES.channels + kept_offsets, is_kept & exists, 0.0)
        qk_earlier, qk_tap = _convolve_tail(old_tail, exists, head_conv, qk_channels, in_key, SIZES)
        v_earlier, v_tap = _convolve_tail(old_tail, exists, head_conv, v_channels, in_value, SIZES)
        rate = tl.load(decay_rates + head)
        bias = tl.load(dt_bias + head)
        if skip is None:
            weight = load_norm_weight(
                norm, pool_of(qkv), extras_adapters, norm_entry, rows, rows >= 0, SIZES
            )
        wait_for_previous_kernel(PDL)

        q = _load_input(qkv, qkv_site, row, head, QUERY)
        k = _load_input(qkv, qkv_site, row, head, KEY)
        v = _load_input(qkv, qkv_site, row, head, VALUE)
        z = _load_input(z_source, z_site, row, head, GATE)
        b = _load_input(gates, gates_site, row, head, BETA)
        a = _load_input(gates, gates_site, row, head, DECAY)

        # The destination may be the source, so all threads must have read before any writes.
        tl.debug_barrier()
        tl.store(new_tail + kept_offsets, kept, is_kept)
        qk = tl.where(is_key == 1, k, q)
        newest = new_tail + (SIZES.taps - 2) * SIZES.channels
        tl.store(newest + qk_channels, qk, in_key)
        tl.store(newest + v_channels, v, in_value)

        v = silu(v_earlier + v_tap * v)
        qk = silu(qk_earlier + qk_tap * qk)
        if skip is None:
            qk = unit_length(qk)
        q, k = tl.split(tl.trans(qk))
        step = softplus(a + bias)
        matrix *= tl.exp(-rate * step)
        if skip is None:
            update = tl.sigmoid(b) * (v - tl.sum(k[:, None] * matrix, 0, keep_dims=True))
        else:
            update = step * v
        matrix += k[:, None] * update
        tl.store(new_matrix + matrix_offsets, matrix, in_matrix)

        y = tl.sum(q[:, None] * matrix, 0, keep_dims=True)
        if skip is None:
            y = norm_and_gate(y * SIZES.query_scale, weight, z, eps, SIZES.value_dim)
        else:
            y = (y + tl.load(skip + head) * v) * silu(z)
        columns = head * SIZES.value_dim + value_dims
        tl.store(tile_pointers(out, rows, columns, SIZES.heads * SIZES.value_dim), y, in_value)
        if HAS_DRAFTS:  # The next row reads the state that this one has just stored.
            tl.debug_barrier()

    # The next kernel waits only for this one. Unless this waits even when it had no rows, the next
    # could read the previous kernel's output too soon.
    wait_for_previous_kernel(PDL)
