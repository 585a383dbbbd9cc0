"""Huge pages. A step reads all weights once, and with small pages it misses the TLB every 4 KiB."""

import ctypes
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20
LINE_BYTES = 64


def prefer_huge_pages(tensor: Tensor) -> None:
    """Advice for memory that is yet to be touched. Only Linux takes it, and it may say no."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) and tensor.nbytes > skipped:
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


class Arena:
    """Lays tensors end to end, since many are smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes
        if size > len(self._free):  # the rest of the old slab is never touched, so it costs nothing
            self._free = torch.empty(max(size, _SLAB_BYTES), dtype=torch.uint8)
            prefer_huge_pages(self._free)
        room, self._free = self._free[:size], self._free[size + -size % LINE_BYTES :]
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)
