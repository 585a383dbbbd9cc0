"""An MLP's activation, `act(gate) * up` or `relu(up) ** 2`, which also finishes its projection.

The projection's output is *pending*: it lacks the LoRA term and the bias, which `finish` adds. For
prompts' rows that includes the LoRA expand of `shrunk`, which is x @ A.T. Those rows are listed in
*prefill tiles*: neighbouring rows with one adapter.

An adapter's *directory* is its table of contents in device memory, with an entry for each linear
layer and each norm.
"""

import triton
import triton.language as tl

from manylora.ops import types
from manylora.ops.cuda.kernels.common import (
    Value,
    block_rows,
    dot,
    sigmoid,
    silu,
    tile_pointers,
    wait_for_previous_kernel,
)
from manylora.ops.cuda.kernels.fp8 import QuantizedPointers, store_quantized
from manylora.ops.cuda.kernels.lora import load_expand_operands, slice_rank
from manylora.ops.cuda.kernels.pending import (
    PendingPointers,
    finish,
    load_base,
    pool_of,
    prefill_tile_range,
)
from manylora.ops.cuda.kernels.records import (
    HEADER_WORDS,
    NUM_TILED_ROWS,
    TILE_WORDS,
)

GELU_LINEAR = tl.constexpr(types.GELU_LINEAR)
GELU_CUBIC = tl.constexpr(types.GELU_CUBIC)
GATE = tl.constexpr(0)  # the two slices of the projection
UP = tl.constexpr(1)


@triton.jit
def _activate(x: Value, GELU: tl.constexpr) -> Value:
    """Return SiLU of x, or GELU with the tanh approximation. Both are x times a sigmoid."""
    if GELU:
        return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    else:
        return silu(x)


@triton.jit
def _gate_mul_one_adapter(
    pending: PendingPointers,
    site: Value,
    tile: Value,  # the only prefill tile in this block of rows
    rows: Value,
    row_mask: Value,
    out: Value,
    first_column: Value,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,  # at least the adapter's rank
    COLUMN_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    """The fast path of `gate_mul`, for a block of prompt rows with one adapter of modest rank.

    It loads x @ A.T once for all its columns. Its loop then has no inner loop, so Triton can
    pipeline it: the loads of later columns are under way while earlier ones are computed.
    """
    pool = pool_of(pending)
    gate_shrunk, gate_b_rows, gate_rank_mask = load_expand_operands(
        pool, pending.shrunk, tile, site, GATE, rows, BLOCK_R
    )
    up_shrunk, up_b_rows, up_rank_mask = load_expand_operands(
        pool, pending.shrunk, tile, site, UP, rows, BLOCK_R
    )
    for step in tl.range(COLUMN_BLOCKS, num_stages=STAGES):
        n = first_column + step * BLOCK_N + tl.arange(0, BLOCK_N)
        column_mask = (n < N)[None, :]
        mask = row_mask[:, None] & column_mask
        gate = load_base(pending, rows, n, mask, 2 * N).to(tl.float32)
        up = load_base(pending, rows, N + n, mask, 2 * N).to(tl.float32)
        gate_b = tl.load(gate_b_rows + n[None, :], gate_rank_mask & column_mask, 0.0)
        gate = dot(gate_shrunk, gate_b, gate)
        up_b = tl.load(up_b_rows + n[None, :], up_rank_mask & column_mask, 0.0)
        up = dot(up_shrunk, up_b, up)
        tl.store(tile_pointers(out, rows, n, N), _activate(gate, GELU) * up, mask)


@triton.jit(do_not_specialize=["site", "num_rows"])
def gate_mul(
    pending: PendingPointers,  # the projection's output, [rows, 2 * N]: gate, then up
    site: Value,  # the projection's index in adapters' directories
    num_rows: Value,
    out: Value,  # [rows, N]
    quantized_out: QuantizedPointers,  # takes a copy in FP8 if a program has a whole row; or None
    QUANT_GROUP: tl.constexpr,  # the columns of that copy that share a scale; 0 for the whole row
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,  # how many blocks of columns one program takes
    STAGES: tl.constexpr,  # of the fast path's pipeline
    GELU: tl.constexpr,  # else SiLU
    CLAMPED: tl.constexpr,  # a `ClampedSwiGLU` to compute in place of either, or None
    PDL: tl.constexpr,
) -> None:
    """Compute `act(gate) * up` for one block of rows and COLUMN_BLOCKS blocks of columns."""
    wait_for_previous_kernel(PDL)
    first_column = tl.program_id(0) * (COLUMN_BLOCKS * BLOCK_N)
    block = tl.program_id(1)
    rows, row_mask = block_rows(block, num_rows, BLOCK_M)

    # The fast path adds no biases and no DoRA gains, and has no clamped activation.
    only_lora: tl.constexpr = pending.bias is None and pending.extras_adapters is None
    if COLUMN_BLOCKS > 1 and pending.shrunk is not None and only_lora and CLAMPED is None:
        first_tile, end_tile = prefill_tile_range(pending, block, BLOCK_M)
        tile = pending.prefill_tiles + HEADER_WORDS + first_tile * TILE_WORDS
        no_decode_rows = block * BLOCK_M >= tl.load(pending.decode_tiles + NUM_TILED_ROWS)
        one_tile = end_tile - first_tile == 1
        if no_decode_rows & one_tile:
            pool = pool_of(pending)
            rank = tl.maximum(slice_rank(pool, tile, site, GATE), slice_rank(pool, tile, site, UP))
            if rank <= 16:
                _gate_mul_one_adapter(
                    pending, site, tile, rows, row_mask, out, first_column,
                    N, BLOCK_N, 16, COLUMN_BLOCKS, STAGES, GELU,
                )  # fmt: skip
                return
            if rank <= 64:
                _gate_mul_one_adapter(
                    pending, site, tile, rows, row_mask, out, first_column,
                    N, BLOCK_N, 64, COLUMN_BLOCKS, STAGES, GELU,
                )  # fmt: skip
                return

    for step in range(COLUMN_BLOCKS):
        n = first_column + step * BLOCK_N + tl.arange(0, BLOCK_N)
        mask = row_mask[:, None] & (n < N)[None, :]
        gate = load_base(pending, rows, n, mask, 2 * N)
        up = load_base(pending, rows, N + n, mask, 2 * N)
        gate = finish(gate, pending, site, block, row_mask, GATE, 0, n, n < N, 2 * N, BLOCK_R)
        if CLAMPED is None:
            gate = _activate(gate, GELU).to(up.dtype)
        up = finish(up, pending, site, block, row_mask, UP, N, n, n < N, 2 * N, BLOCK_R)
        if CLAMPED is not None:
            gate = tl.minimum(gate.to(tl.float32), CLAMPED.limit)
            gate *= sigmoid(CLAMPED.alpha * gate)
            up = tl.clamp(up.to(tl.float32), -CLAMPED.limit, CLAMPED.limit) + 1
        tl.store(tile_pointers(out, rows, n, N), gate * up, mask)
        if quantized_out is not None:
            store_quantized(gate * up, quantized_out, block, N, QUANT_GROUP)


@triton.jit(do_not_specialize=["site", "num_rows"])
def relu_squared(
    pending: PendingPointers,  # the up projection's output, [rows, N]
    site: Value,  # the projection's index in adapters' directories
    num_rows: Value,
    out: Value,  # [rows, N]
    quantized_out: QuantizedPointers,  # takes a copy in FP8 if a program has a whole row; or None
    QUANT_GROUP: tl.constexpr,  # the columns of that copy that share a scale; 0 for the whole row
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `relu(up) ** 2` for one block of rows and columns."""
    wait_for_previous_kernel(PDL)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(1)
    rows, row_mask = block_rows(block, num_rows, BLOCK_M)
    mask = row_mask[:, None] & (n < N)[None, :]
    up = load_base(pending, rows, n, mask, N)
    up = finish(up, pending, site, block, row_mask, 0, 0, n, n < N, N, BLOCK_R)
    # A NaN stays a NaN, so that its request is still found and failed.
    y = tl.where(up < 0, 0.0, up * up)
    tl.store(tile_pointers(out, rows, n, N), y, mask)
    if quantized_out is not None:
        store_quantized(y, quantized_out, block, N, QUANT_GROUP)
