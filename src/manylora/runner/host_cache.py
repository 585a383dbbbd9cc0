"""Adapters in host memory, as the pages that the pool will hold, and the copies between the two."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.packing import Packing
from manylora.adapters.page_plan import Relocation
from manylora.spec.plan import Load

_SLAB_BYTES = 64 * 2**20


class HostCache:
    """The scheduler says which pages hold what. Memory is taken as they are first used."""

    def __init__(self, page_bytes: int, device: torch.device) -> None:
        self._page_bytes, self._device = page_bytes, device
        self._slab_pages = max(_SLAB_BYTES // page_bytes, 1)
        self._slabs: dict[int, Sequence[Tensor]] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._relocations: dict[int, Relocation] = {}  # by an adapter's first page
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copying: deque[tuple[str, torch.cuda.Event | None]] = deque()

    def write(self, packing: Packing, pages: list[int]) -> None:
        """Pack an adapter. This is the slow part, and may run in any thread."""
        for page in pages:
            self._relocations.pop(page, None)
        self._relocations[pages[0]] = packing.write([self._page(page).numpy() for page in pages])

    def load(self, load: Load, pages: list[int], pool: Tensor) -> None:
        """Start the copy. The scheduler hands out only pages that no step in flight reads."""
        image, relocation = list(map(self._page, load.source)), self._relocations[load.source[0]]
        relocation.apply({page: image[page].numpy() for page in relocation.words}, pages)
        with torch.cuda.stream(self._stream):
            for source, page in zip(image, pages, strict=True):
                pool[page].copy_(source, non_blocking=self._stream is not None)
        self._copying.append((load.digest, self._stream.record_event() if self._stream else None))

    def wait_for_steps(self) -> None:
        """Later copies start only when the steps launched so far have ended."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    @property
    def copying(self) -> bool:
        return bool(self._copying)

    def arrived(self) -> list[str]:
        """The adapters whose copies have ended since the last call."""
        digests = []
        while self._copying and ((event := self._copying[0][1]) is None or event.query()):
            digests.append(self._copying.popleft()[0])
        return digests

    def _page(self, page: int) -> Tensor:
        index, offset = divmod(page, self._slab_pages)
        if index not in self._slabs:
            with self._locks.setdefault(index, threading.Lock()):
                self._slabs[index] = self._slabs.get(index) or self._slab().unbind()
        return self._slabs[index][offset]

    def _slab(self) -> Tensor:
        # numpy asks for huge pages, which are much quicker to touch and to pin.
        slab = torch.from_numpy(np.empty((self._slab_pages, self._page_bytes), np.uint8))
        if self._stream:
            # Most of the cost of pinning is page faults. Taken here, they hold no driver lock.
            slab.numpy().reshape(-1)[::4096] = 0
            with torch.cuda.device(self._device):
                status = torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), slab.numel(), 0)
            torch.cuda.check_error(int(status))
            # Before the slab is freed, or its address could not be registered again.
            weakref.finalize(self, _unregister, slab).atexit = False
        return slab


def _unregister(slab: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())
