"""LoRA for one vector at a time, as in Punica's BGMV (batched gather matrix-vector product).

The kernels of `lora.py` need the host to group rows by adapter, which two layers do not allow. A
mixture of experts scatters an adapter's tokens over the experts on the device, and multi-head
latent attention (MLA) uses a different part of B for each head. So here one program does both the
shrink and the expand of one *vector*: a pair of a token and an expert, or a token's head.

An adapter's *directory* is its table of contents in device memory, with an entry for each linear
layer and each norm.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value, wait_for_previous_kernel
from manylora.ops.cuda.kernels.records import (
    A_ROWS,
    B_ROWS,
    EXPERT_BOUNDS,
    RANK_BOUNDS,
    SCALES,
    PoolPointers,
    directory_entry,
    row_pointers,
    words_at,
)

BLOCK_R = tl.constexpr(8)


# TRANSPOSED is for MLA, which absorbs the keys' up-projection into the queries and so multiplies
# by that weight from the other side.
@triton.jit(do_not_specialize=["site", "expert_start", "expert_end"])
def bgmv(
    x: Value,  # [vectors / VECTORS_PER_INPUT, K]
    out: Value,  # [vectors, NUM_SLICES, N], added to
    pool: PoolPointers,  # the paged memory that holds adapters
    row_adapters: Value,  # [rows, MAX_MEMBERS, (adapter's address or -1, bits of its weight)]
    experts: Value,  # [vectors], each vector's expert; None if the vectors are heads
    site: Value,  # the linear layer's index in adapters' directories
    expert_start: Value,  # the range of experts that this GPU holds
    expert_end: Value,
    X_STRIDE: tl.constexpr,
    VECTORS_PER_ROW: tl.constexpr,  # so many neighbouring vectors belong to one token
    VECTORS_PER_INPUT: tl.constexpr,  # so many neighbouring vectors read the same row of x
    MAX_MEMBERS: tl.constexpr,  # the most adapters that one token mixes
    K: tl.constexpr,
    N: tl.constexpr,
    NUM_SLICES: tl.constexpr,  # the modules fused in the layer, such as gate and up
    TRANSPOSED: tl.constexpr,
    B_OFFSET: tl.constexpr,  # head h uses B's outputs from B_OFFSET + h * B_HEAD_STRIDE on
    B_HEAD_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add `x @ A.T @ B.T` to `out`, or if TRANSPOSED `x @ B @ A`.

    A program takes one vector, one slice and one block of its outputs.
    """
    vector = tl.program_id(0).to(tl.int64)
    slice_index = tl.program_id(1) % NUM_SLICES
    n = tl.program_id(1) // NUM_SLICES * BLOCK_N + tl.arange(0, BLOCK_N)
    rank_offsets = tl.arange(0, BLOCK_R)
    wait_for_previous_kernel(PDL)

    bound_index = slice_index  # the place of this vector's range of ranks in the list of bounds
    is_local = True
    if experts is not None:
        expert = tl.load(experts + vector)
        bound_index = (expert - expert_start) * NUM_SLICES + slice_index
        is_local = (expert >= expert_start) & (expert < expert_end)
    b_offset = B_OFFSET + (vector % VECTORS_PER_ROW).to(tl.int32) * B_HEAD_STRIDE

    acc = tl.zeros((BLOCK_N,), tl.float32)
    ranks_used = 0
    for member in range(MAX_MEMBERS):
        record = row_adapters + (vector // VECTORS_PER_ROW * MAX_MEMBERS + member) * 2
        adapter = tl.load(record)
        if (adapter >= 0) & is_local:
            entry = directory_entry(pool, adapter, site)
            # The entry lists the addresses of the rows of A and of B.T, one of each for each rank.
            # Neighbouring bounds enclose the ranks of one slice, or of one slice of one expert.
            bounds = entry + RANK_BOUNDS
            has_bounds = True
            if experts is not None:
                bounds_address = tl.load(entry + EXPERT_BOUNDS)
                bounds = words_at(pool, bounds_address)
                has_bounds = bounds_address >= 0
            rank_start = tl.load(bounds + bound_index, has_bounds, 0)
            rank_end = tl.load(bounds + bound_index + 1, has_bounds, 0)
            a_addresses = words_at(pool, tl.load(entry + A_ROWS))
            b_addresses = words_at(pool, tl.load(entry + B_ROWS))
            scales = words_at(pool, tl.load(entry + SCALES))
            weight_bits = tl.load(record + 1)
            ranks_used += rank_end - rank_start

            for r0 in range(rank_start, rank_end, BLOCK_R):
                r = r0 + rank_offsets
                a_rows = row_pointers(pool, a_addresses + r, r < rank_end)[:, None]
                b_rows = row_pointers(pool, b_addresses + r, r < rank_end)[:, None] + b_offset
                shrink_rows = b_rows if TRANSPOSED else a_rows  # [BLOCK_R, 1]
                expand_rows = a_rows if TRANSPOSED else b_rows
                rank_mask = (r < rank_end)[:, None]
                expand_block = tl.load(expand_rows + n[None, :], rank_mask & (n < N)[None, :], 0.0)
                products = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
                for k0 in range(0, K, BLOCK_K):
                    k = (k0 + tl.arange(0, BLOCK_K))[None, :]
                    x_row = x + vector // VECTORS_PER_INPUT * X_STRIDE
                    x_block = tl.load(x_row + k, k < K, 0.0).to(tl.float32)
                    shrink_block = tl.load(shrink_rows + k, rank_mask & (k < K), 0.0)
                    products += x_block * shrink_block.to(tl.float32)
                scale = tl.load(scales + r, r < rank_end, 0).to(tl.float32, bitcast=True)
                shrunk = tl.sum(products, 1) * scale * weight_bits.to(tl.float32, bitcast=True)
                acc += tl.sum(shrunk[:, None] * expand_block.to(tl.float32), 0)

    if ranks_used > 0:
        pointers = out + (vector * NUM_SLICES + slice_index) * N + n
        tl.store(pointers, tl.load(pointers, n < N, 0.0) + acc, n < N)
