"""Small helpers that kernels of every kind use."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Value: TypeAlias = tl.tensor  # a pointer, a number or a block of either, inside a kernel
LOG2_E = tl.constexpr(1.4426950408889634)  # powers of 2 are quicker than those of e


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """Wait until the previous kernel of the stream has finished, and let the next one start.

    With programmatic dependent launch (PDL), a kernel starts while the previous one still runs.
    Before this call it may only read what no kernel of the step writes, such as weights.

    The next kernel waits only for this one, and not for earlier ones. So at least one program must
    make this call even if it has no work, or the next could read an earlier output too soon.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def let_next_kernel_start(EARLY: tl.constexpr) -> None:
    """Let the next kernel start already. It still waits for this one's end before it reads from it.

    That hides its first loads. It also takes room on the GPU, so it pays only in small steps.
    """
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def dot(a: Value, b: Value, acc: Value) -> Value:
    """Return `acc + a @ b`. Float32 operands stay exact; by default Triton rounds them to TF32."""
    return tl.dot(a, b, acc, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def sigmoid(x: Value) -> Value:
    """Return 1 / (1 + exp(-x)), in half the instructions of `tl.sigmoid`'s exact division."""
    root = tl.rsqrt(1 + tl.exp2(-LOG2_E * x))
    return root * root


@triton.jit
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@triton.jit
def is_last_to_arrive(counter: Value, expected: Value) -> Value:
    """Count this program in, and return whether it is the last of the `expected` that share a job.

    Programs that split one reduction (split-K) each store a partial result and then call this. The
    last one adds up the partial results in a fixed order. That needs no second launch and, unlike
    atomic adds, gives the same bits every time. The counter is reset to 0 for the next launch.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def block_rows(block: Value, num_rows: Value, BLOCK_M: tl.constexpr) -> tuple[Value, Value]:
    """Return the rows of a block of rows, and the mask of those that exist."""
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    return rows, rows < num_rows


@triton.jit
def tile_pointers(matrix: Value, rows: Value, columns: Value, WIDTH: tl.constexpr) -> Value:
    """Return pointers, [rows, columns], into a row-major matrix of WIDTH columns."""
    return matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
