"""Finishes a linear layer's output inside whichever kernel reads it next.

A linear layer leaves its output *pending*: the base GEMM's result, without the LoRA term and the
bias. The norm, the activation and the rotary embedding each call `load_base` and then `finish` on
the block that they read anyway, which saves a pass over the output. `resolve` is the kernel for
when nothing else follows. A *gain* is DoRA's scale for one output, and 1 without DoRA.

Decode rows come first in a batch, and their LoRA term is already computed. For prompts' rows only
the shrink is done, and `finish` does the expand. A *tile* is a few neighbouring rows with one
adapter, and a *slice* is one of the modules fused in the layer, such as q, k or v.

An adapter's *directory* is its table of contents in device memory, with an entry for each linear
layer and each norm. A vector as long as the vocabulary would not fit in a page of that memory, so
it is stored in numbered *pieces*. Any other vector is all in piece 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import (
    Value,
    block_rows,
    tile_pointers,
    wait_for_previous_kernel,
)
from manylora.ops.cuda.kernels.extras import load_extra_vector
from manylora.ops.cuda.kernels.lora import expand_tile, slice_rank
from manylora.ops.cuda.kernels.records import (
    GAINS,
    HEADER_WORDS,
    NUM_TILED_ROWS,
    PREFILL_TILE_ROWS,
    SHIFTS,
    TILE_WORDS,
    PoolPointers,
)


class PendingPointers(NamedTuple):
    """A `Pending` as a kernel's argument. A kernel is compiled without the parts that are None."""

    base: Value  # [rows, outputs], the base GEMM's result
    bias: Value  # [outputs]
    delta: Value  # [decode rows, outputs], their LoRA term
    decode_tiles: Value  # a work list, whose header says how many rows of `delta` were written
    shrunk: Value  # x @ A.T of each prefill tile
    prefill_tiles: Value  # a work list of neighbouring prompt rows with one adapter
    prefill_tile_index: Value  # for each block of PREFILL_TILE_ROWS rows, its first prefill tile
    extras_adapters: Value  # [rows], the adapter whose gains and biases a row takes, or -1
    pool_weights: Value  # the two fields of `PoolPointers`
    pool_words: Value


@triton.jit
def pool_of(pending: PendingPointers) -> PoolPointers:
    return PoolPointers(pending.pool_weights, pending.pool_words)


@triton.jit
def load_base(
    pending: PendingPointers, rows: Value, columns: Value, mask: Value, WIDTH: tl.constexpr
) -> Value:
    """Load a block of the base GEMM's result.

    A kernel should load all its blocks before it finishes any, so that they arrive meanwhile.
    """
    return tl.load(tile_pointers(pending.base, rows, columns, WIDTH), mask, 0.0)


@triton.jit
def prefill_tile_range(
    pending: PendingPointers, block: Value, BLOCK_M: tl.constexpr
) -> tuple[Value, Value]:
    """Return the start and the end of the prefill tiles that may hold a block's rows."""
    bounds = pending.prefill_tile_index + block * BLOCK_M // PREFILL_TILE_ROWS
    return tl.load(bounds), tl.load(bounds + 1)


# BLOCK_R is the ranks that the expand takes at once. Callers with no expand left to do pass 0.
# The expand always reads piece 0, because the LM head's rows all count as decode rows.
@triton.jit
def finish(
    base: Value,  # [BLOCK_M, columns], from `load_base`
    pending: PendingPointers,
    site: Value,  # the linear layer's index in adapters' directories
    block: Value,  # which block of BLOCK_M rows this is
    row_mask: Value,
    slice_index: Value,  # which of the layer's fused modules (such as q, k, v) has the columns
    slice_start: Value,  # that module's first column in the output
    columns: Value,  # counted from `slice_start`
    column_mask: Value,
    WIDTH: tl.constexpr,  # the outputs of all slices
    BLOCK_R: tl.constexpr,
    PIECE: tl.constexpr = 0,  # at the LM head, the length of the pieces that vectors are stored in
) -> Value:
    """Return `gain * (base + LoRA term) + adapter's bias + bias`, in float32."""
    BLOCK_M: tl.constexpr = base.shape[0]
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    y = base

    if pending.shrunk is not None:
        first_tile, end_tile = prefill_tile_range(pending, block, BLOCK_M)
        term = tl.zeros(base.shape, tl.float32)
        for tile_index in range(first_tile, end_tile):
            tile = pending.prefill_tiles + HEADER_WORDS + tile_index * TILE_WORDS
            term = expand_tile(
                term, pool_of(pending), pending.shrunk, tile, site, slice_index, 0,
                rows, columns, column_mask, BLOCK_R,
            )  # fmt: skip
        # The term has to move from the tensor cores' register layout to that of `base`. Rounded to
        # 16 bits first, it does so in half the time.
        y = base.to(tl.float32) + term.to(base.dtype)
    y = y.to(tl.float32)

    if pending.delta is not None:
        delta_rows = tl.load(pending.decode_tiles + NUM_TILED_ROWS)
        # In a step with prompts, only the first few blocks hold decode rows.
        if pending.shrunk is None or block * BLOCK_M < delta_rows:
            mask = (rows < delta_rows)[:, None] & column_mask[None, :]
            y += tl.load(
                tile_pointers(pending.delta, rows, slice_start + columns, WIDTH), mask, 0.0
            )

    if pending.extras_adapters is not None:
        pool = pool_of(pending)
        adapters = tl.load(pending.extras_adapters + rows, row_mask, -1)
        piece = tl.min(columns) // PIECE if PIECE else 0  # no block straddles two pieces
        in_piece = slice_start + columns - piece * PIECE
        y *= load_extra_vector(pool, adapters, site, GAINS, piece, in_piece, column_mask, 1.0)
        y += load_extra_vector(pool, adapters, site, SHIFTS, piece, in_piece, column_mask, 0.0)

    if pending.bias is not None:
        y += tl.load(pending.bias + slice_start + columns, column_mask, 0.0)[None, :]
    return y


@triton.jit
def _may_have_term(
    pending: PendingPointers, site: Value, block: Value, slice_index: Value, BLOCK_M: tl.constexpr
) -> Value:
    """Return whether a block of rows in a step with prompts may get a LoRA term in one slice.

    Only prompts' adapters are looked up. A block with decode rows in `delta` always counts.
    """
    found = block * BLOCK_M < tl.load(pending.decode_tiles + NUM_TILED_ROWS)
    first_tile, end_tile = prefill_tile_range(pending, block, BLOCK_M)
    for tile_index in range(first_tile, end_tile):
        tile = pending.prefill_tiles + HEADER_WORDS + tile_index * TILE_WORDS
        found |= slice_rank(pool_of(pending), tile, site, slice_index) > 0
    return found


@triton.jit(do_not_specialize=["site", "num_rows"])
def resolve(
    pending: PendingPointers,
    site: Value,  # the linear layer's index in adapters' directories
    num_rows: Value,
    residual: Value,  # [rows, WIDTH], added to the result; or None
    out: Value,  # [rows, WIDTH]: `residual` if there is one, and otherwise `pending.base`
    SLICE_INDEX: tl.constexpr,
    SLICE_START: tl.constexpr,
    N: tl.constexpr,  # the outputs of this slice
    WIDTH: tl.constexpr,  # the outputs of all slices
    PIECE: tl.constexpr,  # as in `finish`
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finish one slice of a pending output, and store it."""
    wait_for_previous_kernel(PDL)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(1)
    # Many adapters leave a recurrent layer's projections alone. Without a residual, `out` is
    # `pending.base`, so a block to which nothing is added already holds its result.
    adds_only_lora: tl.constexpr = (
        residual is None and pending.bias is None and pending.extras_adapters is None
    )
    if adds_only_lora and pending.shrunk is not None:  # noqa: SIM102 (known when it is compiled)
        if not _may_have_term(pending, site, block, SLICE_INDEX, BLOCK_M):
            return
    rows, row_mask = block_rows(block, num_rows, BLOCK_M)
    mask = row_mask[:, None] & (n < N)[None, :]
    if residual is None:
        addend = 0.0
    else:
        addend = tl.load(tile_pointers(residual, rows, SLICE_START + n, WIDTH), mask, 0.0)
    y = load_base(pending, rows, SLICE_START + n, mask, WIDTH)
    y = finish(
        y, pending, site, block, row_mask, SLICE_INDEX, SLICE_START, n, n < N, WIDTH, BLOCK_R, PIECE
    )
    tl.store(tile_pointers(out, rows, SLICE_START + n, WIDTH), y + addend, mask)
