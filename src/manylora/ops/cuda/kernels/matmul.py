"""The base model's GEMM, x @ W.T, for a W in 16 bits, in FP8, or of packed integer codes.

With few rows, a GEMM takes as long as reading W. This kernel is used there in place of cuBLAS for
two reasons. It does not fill each multiprocessor, so LoRA kernels on another stream really run
beside it. And its split-K needs no second launch to add up the parts.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from manylora.ops.cuda.kernels.common import (
    Value,
    dot,
    is_last_to_arrive,
    wait_for_previous_kernel,
)
from manylora.ops.cuda.kernels.dequantize import WeightPointers, dequantize_step


@triton.jit
def matmul_tile(
    x: Value,  # [rows, inputs]
    x_scales: Value,  # [rows, groups] if x is in FP8, or None
    m: Value,  # [BLOCK_M], rows of x
    row_mask: Value,
    w: WeightPointers,
    FORMAT: tl.constexpr,  # a `WeightFormat`
    n: Value,  # [BLOCK_N], rows of W, which must all exist
    split: Value,  # which of the SPLIT_K parts of the inputs to sum over
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    WARP_SPLITS: tl.constexpr,  # the parts of a step's inputs; above 1 only for a W in 16 bits
    STAGES: tl.constexpr,
) -> Value:
    """Return one tile of the product, transposed: [BLOCK_N, BLOCK_M] in float32.

    A *step* is the BLOCK_K inputs that one iteration of the loop takes. The routed experts' GEMM in
    `experts.py` uses this function too.
    """
    K: tl.constexpr = FORMAT.inputs
    steps: tl.constexpr = (K + BLOCK_K * SPLIT_K - 1) // (BLOCK_K * SPLIT_K)
    if WARP_SPLITS == 1:
        step_inputs = tl.arange(0, BLOCK_K)[None, :]
        acc = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
    else:
        # Each tensor-core instruction waits for the one before it on the same outputs. In a small
        # tile that chain sets the pace, so every warp gets its own inputs and its own sums.
        part: tl.constexpr = BLOCK_K // WARP_SPLITS
        step_inputs = tl.arange(0, WARP_SPLITS)[:, None, None] * part
        step_inputs += tl.arange(0, part)[None, None, :]
        acc = tl.zeros((WARP_SPLITS, n.shape[0], m.shape[0]), tl.float32)
    x_rows = x + m[:, None] * K

    if FORMAT.bits:
        # For packed codes, BLOCK_K must be the layout's step.
        all_steps: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
        own_steps = tl.minimum(steps, all_steps - split * steps) if all_steps % SPLIT_K else steps
        for i in range(own_steps):
            step = split * steps + i
            k = step * BLOCK_K + step_inputs
            x_pointers = x_rows + k
            x_mask = row_mask[:, None] & (k < K) if K % BLOCK_K else row_mask[:, None]
            x_block = tl.load(x_pointers, x_mask, 0.0)
            w_block = dequantize_step(w, FORMAT, step, n, x_block.dtype)
            acc = dot(w_block, tl.trans(x_block), acc)
    else:
        w_rows = w.data + n.to(tl.int64) * K
        x_groups = (K + FORMAT.x_group_size - 1) // FORMAT.x_group_size
        one_scale_a_row: tl.constexpr = FORMAT.group_size >= K and FORMAT.x_group_size >= K
        # With `num_stages` on the loop itself, Triton prefetches the scales too.
        for i in tl.range(steps, num_stages=STAGES):
            k0 = (split * steps + i) * BLOCK_K
            k = k0 + step_inputs
            w_block = tl.load(w_rows[:, None] + k, k < K, 0.0, eviction_policy="evict_first")
            x_block = tl.load(x_rows + k, row_mask[:, None] & (k < K), 0.0)
            if w.scales is None:
                acc = dot(w_block, tl.trans(x_block), acc)
            elif one_scale_a_row:
                # The FP8 tensor cores accumulate in fewer bits than float32, so each block's sum
                # is moved out to a float32 accumulator.
                acc = tl.dot(w_block, tl.trans(x_block), acc, max_num_imprecise_acc=BLOCK_K)
            else:
                w_scale_pointers = w.scales + k0 // FORMAT.group_size * FORMAT.outputs + n
                w_scale = tl.load(w_scale_pointers, k0 < K, 0.0)
                x_scale_pointers = x_scales + m * x_groups + k0 // FORMAT.x_group_size
                x_scale = tl.load(x_scale_pointers, row_mask & (k0 < K), 0.0)
                acc += tl.dot(w_block, tl.trans(x_block)) * (w_scale[:, None] * x_scale[None, :])
        if w.scales is not None and one_scale_a_row:
            acc *= tl.load(w.scales + n)[:, None] * tl.load(x_scales + m, row_mask, 0.0)[None, :]
    if WARP_SPLITS > 1:
        acc = tl.sum(acc, 0)
    return acc


@triton.jit
def store_split_sum(
    acc: Value,  # this program's part of a tile
    offsets: Value,  # of the tile in `out`
    mask: Value,
    out: Value,
    partials: Value,  # scratch, [SPLIT_K, size] in float32
    size: Value,  # at least that of `out`
    split: Value,
    counter: Value,  # the tile's arrival counter
    SPLIT_K: tl.constexpr,
) -> None:
    """Store a tile of a product. If its inputs are split, the last program adds up the parts."""
    if SPLIT_K == 1:
        tl.store(out + offsets, acc, mask)
    else:
        tl.store(partials + split * size + offsets, acc, mask)
        if is_last_to_arrive(counter, SPLIT_K):
            total = tl.zeros(acc.shape, tl.float32)
            for i in tl.static_range(SPLIT_K):
                # ".cg" bypasses the L1 cache, which does not see what other multiprocessors wrote.
                total += tl.load(partials + i * size + offsets, mask, 0.0, cache_modifier=".cg")
            tl.store(out + offsets, total, mask)


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: Value,  # [rows, inputs]
    x_scales: Value,  # [rows, groups] if x is in FP8, or None
    w: WeightPointers,
    out: Value,  # [rows, outputs]
    partials: Value,  # split-K scratch, [SPLIT_K, BLOCK_M, outputs] in float32; or None
    counters: Value,  # split-K arrival counters, one for each block of outputs
    num_rows: Value,
    FORMAT: tl.constexpr,  # a `WeightFormat`
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,  # may be above 1 only if all rows fit in one block
    WARP_SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `x @ W.T`. The grid is (blocks of rows, blocks of outputs * SPLIT_K)."""
    N: tl.constexpr = FORMAT.outputs
    n_block = tl.program_id(1) // SPLIT_K
    split = tl.program_id(1) % SPLIT_K
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = n_block * BLOCK_N + tl.arange(0, BLOCK_N)
    clamped_n = tl.minimum(n, N - 1) if N % BLOCK_N else n  # so that W's loads need no mask

    # With packed codes the next kernel may start only after the loop: a second GEMM that waits on
    # the same multiprocessors slows this one by a third.
    if PDL:
        gdc_wait()
        if not FORMAT.bits:
            gdc_launch_dependents()
    acc = matmul_tile(
        x, x_scales, m, m < num_rows, w, FORMAT, clamped_n, split,
        BLOCK_K, SPLIT_K, WARP_SPLITS, STAGES,
    )  # fmt: skip
    if PDL and FORMAT.bits:
        gdc_launch_dependents()

    offsets = m[None, :] * N + n[:, None]  # [BLOCK_N, BLOCK_M]
    mask = (m < num_rows)[None, :] & (n < N)[:, None]
    counter = counters + n_block
    store_split_sum(acc, offsets, mask, out, partials, BLOCK_M * N, split, counter, SPLIT_K)


@triton.jit
def permute_inputs(
    x: Value,  # [rows, K]
    order: Value,  # [N], the column of x for each column of `out`, or -1 for a zero
    out: Value,  # [rows, N]
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Put x's columns in the order in which the weight was packed, as GPTQ's act-order needs."""
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.load(order + n, n < N, -1)
    wait_for_previous_kernel(PDL)
    tl.store(out + row * N + n, tl.load(x + row * K + k, k >= 0, 0.0), n < N)
