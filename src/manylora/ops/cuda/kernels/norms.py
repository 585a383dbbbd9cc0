"""The fused residual add and RMSNorm, which also finishes the linear layer before it.

That layer's output is *pending*: it lacks the LoRA term and the bias, which `finish` adds.
For decode rows that term is already computed. Prefill rows with an adapter still need the LoRA
expand, which this kernel cannot do. In a step with such rows, an earlier launch finishes the output
and adds the residual, and this kernel only normalizes.

`group_norm` is Mamba-2's norm, which takes each *group* of neighbouring columns by itself.

An adapter's *directory* is its table of contents in device memory, with an entry for each linear
layer and each norm.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value, tile_pointers, wait_for_previous_kernel
from manylora.ops.cuda.kernels.extras import load_extra_vector
from manylora.ops.cuda.kernels.fp8 import QuantizedPointers, store_quantized
from manylora.ops.cuda.kernels.pending import PendingPointers, finish, load_base, pool_of
from manylora.ops.cuda.kernels.records import GAINS, PoolPointers


@triton.jit(do_not_specialize=["site", "norm_entry"])
def add_norm(
    pending: PendingPointers,  # a linear layer's output, [rows, N], with no expand left to do
    site: Value,  # that layer's index in adapters' directories
    residual: Value,  # [rows, N], or None
    residual_out: Value,  # [rows, N], takes the sum before the norm; or None
    weight: Value,  # [N], the base model's
    eps: Value,
    extras_adapters: Value,  # [rows], the adapter that may replace the weight, or -1; or None
    norm_entry: Value,  # the norm's index in adapters' directories
    out: Value,  # [rows, N]
    quantized_out: QuantizedPointers,  # takes a copy of `out` in FP8; or None
    QUANT_GROUP: tl.constexpr,  # columns that share an FP8 scale; 0 for the whole row
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `RMSNorm(finished output + residual)`. One program takes one whole row."""
    n = tl.arange(0, BLOCK_N)
    row = tl.program_id(0)
    rows = row + tl.arange(0, 1)  # the helpers take blocks of rows
    mask = (n < N)[None, :]
    gain = tl.load(weight + n[None, :], mask, 0.0).to(tl.float32)
    if extras_adapters is not None:
        adapters = tl.load(extras_adapters + rows)
        gain = load_extra_vector(pool_of(pending), adapters, norm_entry, GAINS, 0, n, n < N, gain)
    wait_for_previous_kernel(PDL)

    addend = 0.0 if residual is None else tl.load(tile_pointers(residual, rows, n, N), mask, 0.0)
    y = load_base(pending, rows, n, mask, N)
    row_mask = rows >= 0  # always true
    y = finish(y, pending, site, row, row_mask, 0, 0, n, n < N, N, BLOCK_R=0) + addend
    if residual_out is not None:
        tl.store(tile_pointers(residual_out, rows, n, N), y, mask)

    y = y * tl.rsqrt(tl.sum(y * y) / N + eps) * gain
    tl.store(tile_pointers(out, rows, n, N), y, mask)
    if quantized_out is not None:
        store_quantized(y, quantized_out, row, N, QUANT_GROUP)


@triton.jit(do_not_specialize=["norm_entry"])
def group_norm(
    x: Value,  # [rows, WIDTH]
    squares: Value,  # [rows], the group's sum of squares if other ranks have parts of it; or None
    weight: Value,  # the base model's, for the columns of all ranks
    eps: Value,
    pool: PoolPointers,
    extras_adapters: Value,  # [rows], the adapter that may replace the weight, or -1; or None
    norm_entry: Value,  # the norm's index in adapters' directories
    out: Value,  # [rows, WIDTH]
    quantized_out: QuantizedPointers,  # takes a copy of `out` in FP8 if N is WIDTH; or None
    QUANT_GROUP: tl.constexpr,  # columns that share an FP8 scale; 0 for the whole row
    START: tl.constexpr,  # this rank's range of `weight`; any further columns of x are padding
    STOP: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    N: tl.constexpr,  # this rank's columns of one group
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the RMSNorm of each group. One program takes one group of one row."""
    row = tl.program_id(0)
    rows = row + tl.arange(0, 1)  # the helpers take blocks of rows
    in_group = tl.arange(0, BLOCK_N) < N
    n = tl.program_id(1) * N + tl.arange(0, BLOCK_N)
    has_weight = in_group & (n < STOP - START)
    gain = tl.load(weight + START + n[None, :], has_weight[None, :], 0.0).to(tl.float32)
    if extras_adapters is not None:
        adapters = tl.load(extras_adapters + rows)
        gain = load_extra_vector(pool, adapters, norm_entry, GAINS, 0, START + n, has_weight, gain)
    wait_for_previous_kernel(PDL)

    y = tl.load(tile_pointers(x, rows, n, WIDTH), in_group[None, :], 0.0).to(tl.float32)
    total = tl.sum(y * y) if squares is None else tl.load(squares + row)
    y = y * tl.rsqrt(total / GROUP_SIZE + eps) * gain
    tl.store(tile_pointers(out, rows, n, WIDTH), y, in_group[None, :])
    if quantized_out is not None:
        store_quantized(y, quantized_out, row, N, QUANT_GROUP)
