"""Copies hundreds of tensors on several threads, in long calls that release the GIL."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.spec.pages import ceil_div
from manylora.spec.resources import usable_cores

#: For each pass over an adapter's bytes. Some cores are left to the engine and the event loop.
THREADS = min(max(usable_cores() * 3 // 4, 2), 12)
#: numpy copies tensors of one type. A piece of this size stays in the cache while it is transposed.
_COPY_PIECE_VALUES = 2**18
#: torch casts the others. This is the most that it does without starting its intra-op threads,
#: which are slower than ours on small tensors, and spin on every core while they wait for more.
_CAST_PIECE_VALUES = 2**15
_CAST_PIECES_PER_CALL = 48
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], pool: ThreadPoolExecutor
) -> None:
    """Copy each source, of any dtype, strides and device, to the target of the same shape.

    Cutting tensors into pieces is Python work, and copying them is not. One thread at a time
    prepares a call, for some hundred microseconds at most, and then makes it without the GIL. So
    the event loop never waits for the GIL longer than that, however large the adapter is.
    """
    calls = _copy_calls(targets, sources)
    preparing = threading.Lock()

    @torch.inference_mode()  # in which a view takes less time to make
    def make_calls() -> None:
        while True:
            with preparing:
                call = next(calls, None)
            if call is None:
                return
            call()

    for worker in [pool.submit(make_calls) for _ in range(THREADS)]:
        worker.result()


def bits(tensor: Tensor) -> NDArray[Any]:
    """A tensor's values as integers of their size, since numpy has no bfloat16. It is a view."""
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def _copy_calls(
    targets: Sequence[Tensor], sources: Sequence[Tensor]
) -> Iterator[Callable[[], object]]:
    casts: list[tuple[Tensor, Tensor]] = []
    for target, source in zip(targets, sources, strict=True):
        if source.is_cpu and source.dtype == target.dtype:
            for target_piece, source_piece in _cut(target, source, _COPY_PIECE_VALUES):
                yield partial(np.copyto, bits(target_piece), bits(source_piece))
            continue
        if not source.is_cpu:
            pieces = [(target, source)]
        elif source.is_contiguous():
            pieces = _cut(target, source, _CAST_PIECE_VALUES)
        else:  # with a third dimension torch skips its 2-D transpose, slower on thin matrices
            pieces = _cut(target.unsqueeze(-1), source.unsqueeze(-1), _CAST_PIECE_VALUES)
        for pair in pieces:
            casts.append(pair)
            if len(casts) == _CAST_PIECES_PER_CALL:
                yield partial(_cast, casts)
                casts = []
    if casts:
        yield partial(_cast, casts)


def _cast(pairs: list[tuple[Tensor, Tensor]]) -> None:
    targets, sources = zip(*pairs, strict=True)
    torch._foreach_copy_(targets, sources)


def _cut(target: Tensor, source: Tensor, most_values: int) -> list[tuple[Tensor, Tensor]]:
    """Matching pieces of a target and its source."""
    wanted_pieces = ceil_div(source.numel(), most_values)
    if wanted_pieces <= 1:
        return [(target, source)]
    # Cutting across the source's outermost dimension keeps each piece contiguous to read.
    strides = source.stride()
    outermost = strides.index(max(strides))
    length = source.shape[outermost]
    count = ceil_div(length, max(length // wanted_pieces, 1))
    return list(zip(target.chunk(count, outermost), source.chunk(count, outermost), strict=True))
