"""A gated delta net or Mamba-2 for prompts' rows, which are cut into *tiles* of BLOCK_M tokens.

`ops/reference/recurrent.py` has the formulas, and `delta_step.py` the terms. With S the matrix at a
tile's start, everything in the tile is linear in S:

    updates = solved_values - read_keys @ S
    outputs = from_start * (queries @ S) + scores @ updates
    next S  = the last row's from_start * S + keys.T @ (to_end * updates)

`convolve_tiles` makes the queries, keys and values, and `prepare_tiles` the other *factors*, both
for all tiles at once. `scan_tiles` carries S through each prompt's tiles, and `gated_norm` finishes
the outputs. The projections must be finished already. Mamba-2 has no `read_keys`, and its norm is
not here.

*Finished* means with the LoRA term and the bias added. A *run* is a work list's record for
neighbouring rows of one prompt: one tile, or all its rows in this step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value, block_rows, dot, silu, tile_pointers
from manylora.ops.cuda.kernels.delta_step import (
    head_column,
    load_norm_weight,
    norm_and_gate,
    softplus,
    unit_length,
)
from manylora.ops.cuda.kernels.records import PoolPointers
from manylora.ops.cuda.kernels.states import (
    DESTINATION,
    NUM_RUNS,
    RUN_EARLIER,
    RUN_ROW,
    RUN_SEQUENCE,
    RUN_SIZE,
    RUN_WORDS,
    SOURCE,
    find_piece,
)


class FactorPointers(NamedTuple):
    """Each is [rows, heads, a power of two], in the model's dtype unless it says otherwise.

    `read_keys` and `solved_values` are w and u in flash-linear-attention's chunked delta rule.
    Until `prepare_tiles` has run, `solved_values` holds plain v. Mamba-2's v needs no solving.
    The decays stay apart from the queries and keys, which would otherwise be rounded twice.
    """

    queries: Value  # block_k wide, and for key heads where the others are for value heads
    keys: Value  # the same
    read_keys: Value  # block_k; None in Mamba-2
    solved_values: Value  # block_v
    scores: Value  # BLOCK_M, one for each token of the row's tile
    from_start: Value  # 1, in float32: what is left of S at the row
    to_end: Value  # 1, in float32: the weight of the row's update in the next S


@triton.jit
def _find_tile(tiles: Value, index: Value, m: Value) -> tuple[Value, Value, Value]:
    """Return a tile's record in the work list, the rows at its places `m`, and which exist."""
    tile = tiles + (index + 1) * RUN_WORDS
    return tile, tl.load(tile + RUN_ROW) + m, m < tl.load(tile + RUN_SIZE)


@triton.jit
def _head_pointers(
    matrix: Value, rows: Value, head: Value, WIDTH: tl.constexpr, SIZES: tl.constexpr
) -> Value:
    """Return pointers, [rows, WIDTH], to one head's part of a factor."""
    return tile_pointers(matrix, rows, head * WIDTH + tl.arange(0, WIDTH), SIZES.heads * WIDTH)


@triton.jit
def _key_head_pointers(matrix: Value, rows: Value, head: Value, SIZES: tl.constexpr) -> Value:
    """Return pointers, [rows, block_k], to the queries or the keys that a value head reads."""
    key_heads: tl.constexpr = SIZES.heads // SIZES.values_per_key
    columns = head // SIZES.values_per_key * SIZES.block_k + tl.arange(0, SIZES.block_k)
    return tile_pointers(matrix, rows, columns, key_heads * SIZES.block_k)


@triton.jit
def _load_rows(x: Value, rows: Value, row_mask: Value, head: Value, INPUT: tl.constexpr) -> Value:
    """Load a head's part of an input: [rows, INPUT.block] in float32."""
    dims = tl.arange(0, INPUT.block)
    columns = INPUT.slice_start + head_column(head, INPUT) + dims
    mask = row_mask[:, None] & (dims < INPUT.dim)[None, :]
    return tl.load(tile_pointers(x, rows, columns, INPUT.width), mask, 0.0).to(tl.float32)


@triton.jit
def _load_tail(
    tail: Value, tokens: Value, mask: Value, INPUT: tl.constexpr, SIZES: tl.constexpr
) -> Value:
    """Load an input of those `tokens` that are negative, and so came before this step; else 0."""
    dims = tl.arange(0, INPUT.block)[None, :]
    places = (tokens + SIZES.taps - 1)[:, None]
    in_tail = (mask & (tokens < 0))[:, None] & (dims < INPUT.dim)
    return tl.load(tail + places * SIZES.channels + INPUT.channel + dims, in_tail, 0.0)


@triton.jit
def _convolve_tile(
    qkv: Value,
    head_conv: Value,  # [taps + 1, channels]
    tail: Value,  # the convolution's inputs of the last tokens before this step
    reads_tail: Value,  # whether `tail` exists and the tile's first rows reach back into it
    rows: Value,
    row_mask: Value,
    tokens: Value,  # each row's place among its sequence's rows in this step
    head: Value,
    INPUT: tl.constexpr,
    SIZES: tl.constexpr,
) -> Value:
    """Return the activated convolution of one input."""
    dims = tl.arange(0, INPUT.block)[None, :]
    last_weights = head_conv + (SIZES.taps - 1) * SIZES.channels + INPUT.channel + dims
    total = tl.zeros((rows.shape[0], dims.shape[1]), tl.float32)
    total += tl.load(last_weights + SIZES.channels, dims < INPUT.dim, 0.0)  # the bias
    taps: tl.constexpr = SIZES.taps
    for back in tl.static_range(taps):
        weight = tl.load(last_weights - back * SIZES.channels, dims < INPUT.dim, 0.0)
        total += weight * _load_rows(qkv, rows - back, row_mask & (tokens >= back), head, INPUT)
    if reads_tail:
        for distance in range(1, SIZES.taps):
            tap = tl.load(last_weights - distance * SIZES.channels, dims < INPUT.dim, 0.0)
            total += tap * _load_tail(tail, tokens - distance, row_mask, INPUT, SIZES)
    return silu(total)


# This is apart from `prepare_tiles`, which would otherwise spill registers.
@triton.jit(do_not_specialize=["first_tail"])
def convolve_tiles(
    qkv: Value,  # the finished output of the linear layer
    conv: Value,  # [heads, taps + 1, channels]
    floats: Value,  # the pool
    state_pages: Value,  # [sequences, source or destination, pages]
    first_tail: Value,  # the number of head 0's tail in this layer
    tiles: Value,  # a work list of runs
    factors: FactorPointers,  # output: plain q, k and v
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    SIZES: tl.constexpr,
    TAILS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Convolve q, k and v. One program takes one value head, and strides over the tiles."""
    is_delta_net: tl.constexpr = factors.read_keys is not None
    head = tl.program_id(0)
    head_conv = conv + head * ((SIZES.taps + 1) * SIZES.channels)
    m = tl.arange(0, BLOCK_M)

    # Moving the addresses out of the loop (LICM) would take too many registers.
    num_tiles = tl.load(tiles + NUM_RUNS)
    for index in tl.range(tl.program_id(1), num_tiles, tl.num_programs(1), disable_licm=True):
        tile, rows, row_mask = _find_tile(tiles, index, m)
        mask = row_mask[:, None]
        earlier = tl.load(tile + RUN_EARLIER)
        tokens = earlier + m
        sequence = tl.load(tile + RUN_SEQUENCE)
        tail, exists = find_piece(floats, state_pages, sequence, SOURCE, first_tail + head, TAILS)
        reads_tail = exists & (earlier < SIZES.taps - 1)

        v = _convolve_tile(
            qkv, head_conv, tail, reads_tail, rows, row_mask, tokens, head, VALUE, SIZES
        )
        tl.store(_head_pointers(factors.solved_values, rows, head, SIZES.block_v, SIZES), v, mask)

        # The first of a key head's value heads makes q and k for all of them.
        if head % SIZES.values_per_key == 0:
            q = _convolve_tile(
                qkv, head_conv, tail, reads_tail, rows, row_mask, tokens, head, QUERY, SIZES
            )
            if is_delta_net:
                q = unit_length(q) * SIZES.query_scale
            tl.store(_key_head_pointers(factors.queries, rows, head, SIZES), q, mask)

            k = _convolve_tile(
                qkv, head_conv, tail, reads_tail, rows, row_mask, tokens, head, KEY, SIZES
            )
            if is_delta_net:
                k = unit_length(k)
            tl.store(_key_head_pointers(factors.keys, rows, head, SIZES), k, mask)


@triton.jit
def _product(a: Value, b: Value) -> Value:
    return dot(a, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32))


@triton.jit
def _invert(lower: Value, LEVELS: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """Return the inverse of `identity + lower`, where `lower` is 0 on and above its diagonal.

    Each level doubles the size of the diagonal blocks that are inverted, since the inverse of
    [[A, 0], [C, B]] is [[A', 0], [-B' C A', B']] if A' and B' are those of A and B. Unlike a power
    series this is stable when keys repeat: no value exceeds 1, so float16 can hold them.
    """
    i = tl.arange(0, lower.shape[0])[:, None]
    j = tl.arange(0, lower.shape[0])[None, :]
    lower = lower.to(DTYPE)
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, lower, 0.0)
    for level in range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0).to(DTYPE)
        blocks = inverse.to(DTYPE)
        inverse -= _product(_product(blocks, corners).to(DTYPE), blocks)
    return inverse


# Log decays are never positive, so `tl.min(total)` is their sum over the whole tile.
@triton.jit
def prepare_tiles(
    gates: Value,  # the finished output of the linear layer
    decay_rates: Value,  # [heads]
    dt_bias: Value,  # [heads]
    skip: Value,  # [heads], Mamba-2's D, which adds D * v to the output; None in a delta net
    tiles: Value,  # a work list of runs
    factors: FactorPointers,  # has q, k and v from `convolve_tiles`, and gets the others
    BETA: tl.constexpr,
    DECAY: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    LEVELS: tl.constexpr,  # log2 of BLOCK_M
) -> None:
    """Compute the factors. One program takes one value head, and strides over the tiles."""
    is_delta_net: tl.constexpr = factors.read_keys is not None
    dtype: tl.constexpr = gates.dtype.element_ty
    inverse_dtype: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    head = tl.program_id(0)
    m = tl.arange(0, BLOCK_M)

    # Moving the addresses out of the loop (LICM) would take too many registers.
    num_tiles = tl.load(tiles + NUM_RUNS)
    for index in tl.range(tl.program_id(1), num_tiles, tl.num_programs(1), disable_licm=True):
        _tile, rows, row_mask = _find_tile(tiles, index, m)
        mask = row_mask[:, None]
        q = tl.load(_key_head_pointers(factors.queries, rows, head, SIZES), mask, 0.0)
        k = tl.load(_key_head_pointers(factors.keys, rows, head, SIZES), mask, 0.0)

        # `between` is what is left of token j's update at token i.
        a = tl.reshape(_load_rows(gates, rows, row_mask, head, DECAY), (BLOCK_M,))
        step = tl.where(row_mask, softplus(a + tl.load(dt_bias + head)), 0.0)
        log_decay = -tl.load(decay_rates + head) * step
        total = tl.cumsum(log_decay, 0)
        from_start = tl.exp(total)
        to_end = tl.exp(tl.min(total) - total)
        is_causal = m[:, None] >= m[None, :]
        between = tl.exp(tl.where(is_causal, total[:, None] - total[None, :], -float("inf")))

        scores = between * _product(q, tl.trans(k))
        if not is_delta_net:
            to_end *= step
            on_diagonal = tl.where(m[:, None] == m[None, :], tl.load(skip + head), 0.0)
            scores = scores * step[None, :] + on_diagonal
        tl.store(_head_pointers(factors.scores, rows, head, BLOCK_M, SIZES), scores, mask)
        tl.store(factors.from_start + rows * SIZES.heads + head, from_start, row_mask)
        tl.store(factors.to_end + rows * SIZES.heads + head, to_end, row_mask)

        if is_delta_net:
            # Each update corrects what earlier ones give for its key. `solver` untangles that.
            beta = tl.sigmoid(_load_rows(gates, rows, row_mask, head, BETA))  # [BLOCK_M, 1]
            overlaps = beta * between * _product(k, tl.trans(k))
            overlaps = tl.where(m[:, None] > m[None, :], overlaps, 0.0)
            solver = _invert(overlaps, LEVELS, inverse_dtype) * tl.trans(beta)
            read_keys = _head_pointers(factors.read_keys, rows, head, SIZES.block_k, SIZES)
            tl.store(read_keys, _product((solver * from_start[None, :]).to(dtype), k), mask)
            values = _head_pointers(factors.solved_values, rows, head, SIZES.block_v, SIZES)
            solved = _product(solver.to(dtype), tl.load(values, mask, 0.0))
            tl.debug_barrier()  # all threads must have read v before any overwrites it
            tl.store(values, solved, mask)


@triton.jit
def _advance_tail(
    qkv: Value,
    old_tail: Value,
    exists: Value,  # whether `old_tail` does
    new_tail: Value,
    first_row: Value,
    size: Value,
    head: Value,
    INPUT: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Store one input of a prompt's last tokens, some of which may be from before this step."""
    places = tl.arange(0, SIZES.block_taps)
    dims = tl.arange(0, INPUT.block)[None, :]
    is_kept = places < SIZES.taps - 1
    tokens = size - (SIZES.taps - 1) + places
    inputs = _load_rows(qkv, first_row + tokens, is_kept & (tokens >= 0), head, INPUT)
    inputs += _load_tail(old_tail, tokens, is_kept & exists, INPUT, SIZES)
    tl.debug_barrier()  # the two tails may be the same
    pointers = new_tail + places[:, None] * SIZES.channels + INPUT.channel + dims
    tl.store(pointers, inputs, is_kept[:, None] & (dims < INPUT.dim))


@triton.jit(do_not_specialize=["first_matrix", "first_tail"])
def scan_tiles(
    qkv: Value,
    factors: FactorPointers,
    floats: Value,  # the pool
    state_pages: Value,  # [sequences, source or destination, pages]
    first_matrix: Value,  # the numbers of head 0's pieces in this layer
    first_tail: Value,
    prompts: Value,  # a work list of runs, one for each prompt
    out: Value,  # [rows, heads * value_dim], before the norm
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    SIZES: tl.constexpr,
    MATRICES: tl.constexpr,
    TAILS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Compute the outputs tile by tile, and store each prompt's new matrices and tails.

    One program takes BLOCK_N columns of one head's matrix, and strides over the prompts.
    """
    dtype: tl.constexpr = qkv.dtype.element_ty
    head = tl.program_id(1)
    m = tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    key_dims = tl.arange(0, SIZES.block_k)[:, None]
    in_value = (n < SIZES.value_dim)[None, :]
    in_matrix = (key_dims < SIZES.key_dim) & in_value
    matrix_offsets = key_dims * SIZES.value_dim + n[None, :]

    for index in range(tl.program_id(2), tl.load(prompts + NUM_RUNS), tl.num_programs(2)):
        prompt = prompts + (index + 1) * RUN_WORDS
        first_row = tl.load(prompt + RUN_ROW)
        size = tl.load(prompt + RUN_SIZE)
        sequence = tl.load(prompt + RUN_SEQUENCE)
        number = first_matrix + head
        old_matrix, exists = find_piece(floats, state_pages, sequence, SOURCE, number, MATRICES)
        new_matrix, _ = find_piece(floats, state_pages, sequence, DESTINATION, number, MATRICES)
        matrix = tl.load(old_matrix + matrix_offsets, in_matrix & exists, 0.0)

        for earlier in tl.range(0, size, BLOCK_M, num_stages=STAGES):
            rows = first_row + earlier + m
            row_mask = earlier + m < size
            mask = row_mask[:, None]
            if factors.read_keys is not None:
                pointers = _head_pointers(factors.read_keys, rows, head, SIZES.block_k, SIZES)
                read_keys = tl.load(pointers, mask, 0.0)
            keys = tl.load(_key_head_pointers(factors.keys, rows, head, SIZES), mask, 0.0)
            queries = tl.load(_key_head_pointers(factors.queries, rows, head, SIZES), mask, 0.0)
            scores = tl.load(_head_pointers(factors.scores, rows, head, BLOCK_M, SIZES), mask, 0.0)
            columns = head * SIZES.block_v + n
            value_rows = tile_pointers(
                factors.solved_values, rows, columns, SIZES.heads * SIZES.block_v
            )
            updates = tl.load(value_rows, mask, 0.0).to(tl.float32)
            from_start = tl.load(factors.from_start + rows * SIZES.heads + head, row_mask, 0.0)
            to_end = tl.load(factors.to_end + rows * SIZES.heads + head, row_mask, 0.0)
            last_row = first_row + tl.minimum(earlier + BLOCK_M, size) - 1
            decay = tl.load(factors.from_start + last_row * SIZES.heads + head)

            rounded = matrix.to(dtype)
            if factors.read_keys is not None:
                updates -= _product(read_keys, rounded)
            from_matrix = from_start[:, None] * _product(queries, rounded)
            outputs = dot(scores, updates.to(dtype), from_matrix)
            matrix = dot(tl.trans(keys), (to_end[:, None] * updates).to(dtype), matrix * decay)
            columns = head * SIZES.value_dim + n
            out_rows = tile_pointers(out, rows, columns, SIZES.heads * SIZES.value_dim)
            tl.store(out_rows, outputs, mask & in_value)
        tl.store(new_matrix + matrix_offsets, matrix, in_matrix)

        # `convolve_tiles` could not write the tail, as its other programs may have yet to read it.
        if tl.program_id(0) == 0:
            old, _ = find_piece(floats, state_pages, sequence, SOURCE, first_tail + head, TAILS)
            new, _ = find_piece(
                floats, state_pages, sequence, DESTINATION, first_tail + head, TAILS
            )
            _advance_tail(qkv, old, exists, new, first_row, size, head, QUERY, SIZES)
            _advance_tail(qkv, old, exists, new, first_row, size, head, KEY, SIZES)
            _advance_tail(qkv, old, exists, new, first_row, size, head, VALUE, SIZES)


@triton.jit(do_not_specialize=["num_rows", "norm_entry"])
def gated_norm(
    out: Value,  # [rows, heads * value_dim], changed in place
    z_source: Value,  # the finished output of the linear layer that has z
    num_rows: Value,
    norm: Value,  # [value_dim], or None for the gate alone
    eps: Value,
    pool: PoolPointers,
    extras_adapters: Value,  # [rows], the adapter that may replace `norm`, or -1; or None
    norm_entry: Value,  # the norm's index in adapters' directories
    GATE: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute `RMSNorm(out) * silu(z)`. One program takes one head of a block of rows."""
    head = tl.program_id(0)
    rows, row_mask = block_rows(tl.program_id(1), num_rows, BLOCK_M)
    dims = tl.arange(0, SIZES.block_v)
    mask = row_mask[:, None] & (dims < SIZES.value_dim)[None, :]
    columns = head * SIZES.value_dim + dims
    pointers = tile_pointers(out, rows, columns, SIZES.heads * SIZES.value_dim)
    x = tl.load(pointers, mask, 0.0).to(tl.float32)
    z = _load_rows(z_source, rows, row_mask, head, GATE)
    if norm is None:
        tl.store(pointers, x * silu(z), mask)
    else:
        weight = load_norm_weight(norm, pool, extras_adapters, norm_entry, rows, row_mask, SIZES)
        tl.store(pointers, norm_and_gate(x, weight, z, eps, SIZES.value_dim), mask)
