"""The fused residual add and RMSNorm.

Arguments are raw pointers. `load(p, n)` and `store(p, n, v)` move a SIMD vector of at most n
elements, and `splat` puts one value in all LANES.
"""

import math

from manylora.ops.cpu.kernels.arguments import Floats
from manylora.ops.cpu.kernels.vectors import LANES, Pointer, jit, load, reduce_sum, splat, store

NORM_TASK_ROWS = 16


@jit
def rms_norm(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    """Normalize one row. `out` may be x."""
    squares = splat(0)
    for i in range(0, width, LANES):
        values = load(x + i, width - i)
        squares += values * values
    scale = splat(1 / math.sqrt(reduce_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        store(out + i, width - i, load(x + i, width - i) * scale * load(weight + i, width - i))


@jit
def add_norm(
    task: int,
    out: Floats,  # [rows, width], like x and `residual`
    x: Floats,
    residual: Floats,
    weight: Floats,  # [width]
    rows: int,
    width: int,
    add: int,  # a boolean
    eps: float,
) -> None:
    """For NORM_TASK_ROWS rows: if `add`, do `residual += x`; then `out = RMSNorm(residual)`.

    `task` selects the rows, like a program id in Triton. Where there is no residual yet, the caller
    passes x as `residual`, with `add` false.
    """
    first_row = task * NORM_TASK_ROWS
    for row in range(first_row, min(first_row + NORM_TASK_ROWS, rows)):
        total = residual + row * width
        addend = x + row * width
        if add:
            for i in range(0, width, LANES):
                left = width - i
                store(total + i, left, load(total + i, left) + load(addend + i, left))
        rms_norm(out + row * width, total, weight, width, eps)
