"""Allocates memory, where possible in huge pages.

A step reads all weights once, and with small pages it misses the TLB every 4 KiB.
"""

import ctypes
import mmap

import torch
from torch import Tensor

from manylora.ops.cpu.kernels.vectors import CACHE_LINE_BYTES
from manylora.ops.pool import DevicePool

_SLAB_BYTES = 64 * 2**20

#: Allocates a float32 tensor of a given shape, in half the time that `torch.empty` takes.
empty_floats = torch.empty(0, dtype=torch.float32).new_empty


def prefer_huge_pages(tensor: Tensor) -> None:
    """Ask for huge pages for memory that is not yet touched. Only Linux can, and it may say no."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    unaligned_bytes = -tensor.data_ptr() % mmap.PAGESIZE
    if advice and tensor.nbytes > unaligned_bytes:
        start = ctypes.c_void_p(tensor.data_ptr() + unaligned_bytes)
        size = ctypes.c_size_t(tensor.nbytes - unaligned_bytes)
        ctypes.CDLL(None).madvise(start, size, advice)


class HugePagePool(DevicePool):
    def attach(self, pages: Tensor) -> None:
        prefer_huge_pages(pages)
        super().attach(pages)


class WeightArena:
    """Stores tensors end to end in large slabs, since many are smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy_in(self, tensor: Tensor) -> Tensor:
        """Return a copy of the tensor in the arena."""
        size = tensor.nbytes
        if size > len(self._free):  # The rest of the old slab is never touched, so it is free.
            self._free = torch.empty(max(size, _SLAB_BYTES), dtype=torch.uint8)
            prefer_huge_pages(self._free)
        memory = self._free[:size]
        padding = -size % CACHE_LINE_BYTES
        self._free = self._free[size + padding :]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
