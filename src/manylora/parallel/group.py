"""The ranks of one engine, and all that they compute together. Only the loop's thread calls it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from manylora.spec.shards import Shard

#: For the slowest rank's weights. Once the engine runs, `waiting_since` is watched instead.
START_TIMEOUT = timedelta(hours=2)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in 2.13


class Group:
    def __init__(self, shard: Shard, store: dist.Store, device: torch.device, shared: bool) -> None:
        """`shared`: some ranks have one GPU, which NCCL cannot do."""
        self.shard, self._device = shard, device
        #: Whether a CUDA graph can hold its collectives.
        self.capturable = device.type == "cuda" and not shared
        self.waiting_since: float | None = None
        dist.init_process_group(
            "nccl" if self.capturable else "gloo",
            store=store,
            rank=shard.rank,
            world_size=shard.size,
            timeout=START_TIMEOUT,
            device_id=device if self.capturable else None,
        )

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around whatever never ends if another rank is stuck."""
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        with self.waiting():
            dist.all_reduce(x)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """[rows, columns] on each rank to [rows, ranks * columns]."""
        stacked = x.new_empty(self.shard.size * len(x), x.shape[1])
        with self.waiting():
            _all_gather(stacked, x.contiguous())
        return stacked.view(self.shard.size, *x.shape).transpose(0, 1).flatten(1)

    def from_leader(self, x: Tensor) -> Tensor:
        """In place."""
        with self.waiting():
            dist.broadcast(x, 0)
        return x

    def least(self, number: int) -> int:
        value = torch.tensor(number, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MIN)
        return int(value)
