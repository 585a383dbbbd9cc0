"""Copies hundreds of tensors on several threads, in a few long calls that release the GIL."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from manylora.spec.pages import ceil_div

#: The most values that torch copies without starting its intra-op threads. Those are slower than
#: ours on small tensors, and spin on every core while they wait for more work.
_PIECE_VALUES = 2**15
_PIECES_PER_CALL = 48


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], pool: ThreadPoolExecutor, threads: int
) -> None:
    """Copy each source, of any dtype, strides and device, to the target of the same shape.

    Cutting tensors into pieces is Python work, and copying them is not. One thread at a time cuts
    a batch, for some hundred microseconds, and then copies it without the GIL. So the event loop
    never waits for the GIL longer than that, however large the adapter is.
    """
    pieces = _cut(targets, sources)
    cutting = threading.Lock()

    def copy_batches() -> None:
        while True:
            with cutting:
                batch = list(islice(pieces, _PIECES_PER_CALL))
            if not batch:
                return
            target_pieces, source_pieces = zip(*batch, strict=True)
            torch._foreach_copy_(target_pieces, source_pieces)

    for worker in [pool.submit(copy_batches) for _ in range(threads)]:
        worker.result()


def _cut(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield matching pieces of the targets and the sources. A source on a GPU stays whole."""
    for target, source in zip(targets, sources, strict=True):
        wanted_pieces = ceil_div(max(source.numel(), 1), _PIECE_VALUES) if source.is_cpu else 1
        # Cutting across the source's outermost dimension keeps each piece contiguous to read.
        outermost = max(range(source.ndim), key=source.stride)
        length = max(source.shape[outermost], 1)
        piece_length = max(length // wanted_pieces, 1)
        count = ceil_div(length, piece_length)
        # With a third dimension torch skips its 2-D transpose, which is slower on thin matrices.
        target_pieces = target.unsqueeze(0).chunk(count, outermost + 1)
        source_pieces = source.detach().unsqueeze(0).chunk(count, outermost + 1)
        yield from zip(target_pieces, source_pieces, strict=True)
