"""Rounds a product's inputs to FP8, as `Rounding` describes it."""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops import quantized
from manylora.ops.cuda.common import Value, follow

FP8_MAX, LEAST_SCALE = tl.constexpr(quantized.FP8_MAX), tl.constexpr(quantized.LEAST_SCALE)


class Target(NamedTuple):
    """A `Rounded`, as kernels take it."""

    codes: Value
    scales: Value
    fixed: Value  # the scale, or 0


@triton.jit
def to_fp8(x: Value) -> Value:
    """A NaN stays one, so that its request still fails."""
    return tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def store_rounded(
    y: Value, target: Target, row: Value, N: tl.constexpr, GROUP: tl.constexpr
) -> None:
    """`y` is a whole row in float32, [1, columns], with zeros past N."""
    width: tl.constexpr = GROUP if GROUP and y.shape[1] > GROUP else y.shape[1]
    count: tl.constexpr = (N + width - 1) // width
    groups, g = tl.reshape(y, (y.shape[1] // width, width)), tl.arange(0, y.shape[1] // width)
    own = tl.maximum(tl.max(tl.abs(groups), 1) * (1 / FP8_MAX), LEAST_SCALE)
    scales, n = (
        tl.where(target.fixed > 0, target.fixed, own),
        g[:, None] * width + tl.arange(0, width),
    )
    tl.store(target.scales + row * count + g, scales, g < count)
    codes = to_fp8(groups * tl.div_rn(1.0, scales)[:, None])  # exact, or ties would fall apart
    tl.store(target.codes + row.to(tl.int64) * N + n, codes, n < N)


@triton.jit
def round_rows(
    x: Value, target: Target,
    N: tl.constexpr, GROUP: tl.constexpr, BN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For an x whose kernel had no whole rows."""
    follow(EARLY)
    row, n = tl.program_id(0), tl.arange(0, BN)[None, :]
    y = tl.load(x + row.to(tl.int64) * N + n, n < N, 0.0)
    store_rounded(y.to(tl.float32), target, row, N, GROUP)
