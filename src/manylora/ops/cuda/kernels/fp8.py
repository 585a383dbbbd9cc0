"""Activation quantization: turns a GEMM's input into FP8, as `ActivationQuant` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops import quantized
from manylora.ops.cuda.kernels.common import Value, wait_for_previous_kernel

FP8_MAX = tl.constexpr(quantized.FP8_MAX)
MIN_SCALE = tl.constexpr(quantized.MIN_SCALE)


class QuantizedPointers(NamedTuple):
    """A `QuantizedInput` that a kernel is to fill."""

    codes: Value  # [rows, N] in FP8
    scales: Value  # [rows, groups] in float32
    static_scale: Value  # the scale of every group, or 0 to take each from its group's maximum


@triton.jit
def to_fp8(x: Value) -> Value:
    """Cast with saturation. A NaN stays a NaN, so that its request is still found and failed."""
    return tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def store_quantized(
    y: Value,  # [1, a power of two], a whole row in float32, with zeros from column N on
    out: QuantizedPointers,
    row: Value,
    N: tl.constexpr,
    QUANT_GROUP: tl.constexpr,  # columns that share a scale; 0 for the whole row
) -> None:
    """Quantize one row, and store its codes and scales."""
    BLOCK_N: tl.constexpr = y.shape[1]
    group_size: tl.constexpr = QUANT_GROUP if QUANT_GROUP and QUANT_GROUP < BLOCK_N else BLOCK_N
    num_groups: tl.constexpr = (N + group_size - 1) // group_size
    groups = tl.reshape(y, (BLOCK_N // group_size, group_size))
    g = tl.arange(0, BLOCK_N // group_size)
    dynamic_scales = tl.maximum(tl.max(tl.abs(groups), 1) * (1 / FP8_MAX), MIN_SCALE)
    scales = tl.where(out.static_scale > 0, out.static_scale, dynamic_scales)
    n = g[:, None] * group_size + tl.arange(0, group_size)
    tl.store(out.scales + row * num_groups + g, scales, g < num_groups)
    # Triton's usual division is approximate, and would round ties differently from the reference.
    codes = to_fp8(groups * tl.div_rn(1.0, scales)[:, None])
    tl.store(out.codes + row.to(tl.int64) * N + n, codes, n < N)


@triton.jit
def quantize_rows(
    x: Value,  # [rows, N]
    quantized_out: QuantizedPointers,
    N: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Quantize x, one program a row. Used where the kernel that made x cannot quantize it."""
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0)
    n = tl.arange(0, BLOCK_N)[None, :]
    y = tl.load(x + row.to(tl.int64) * N + n, n < N, 0.0)
    store_quantized(y.to(tl.float32), quantized_out, row, N, QUANT_GROUP)
