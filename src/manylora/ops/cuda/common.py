"""Pieces that several kernels use."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Value: TypeAlias = tl.tensor  # a pointer, a number or a block of either, inside a kernel


@triton.jit
def follow(EARLY: tl.constexpr) -> None:
    """Wait for the kernel before, beside which this one was started, and start the next."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def dot(a: Value, b: Value, acc: Value) -> Value:
    # Left to itself, Triton rounds float32 operands to ten bits.
    return tl.dot(a, b, acc, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def last_to_arrive(counter: Value, expected: Value) -> Value:
    """Whether the other programs of a group have all stored their parts. Resets the counter.

    That program joins the parts in a fixed order, which needs no second launch and, unlike atomic
    sums, gives the same bits every time.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, last)
    return last
