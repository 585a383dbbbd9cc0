"""The ranks of one engine, and all that they compute together. Only the loop's thread calls it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manylora.spec.shards import Shard

#: For the slowest rank's weights. Once the engine runs, `waiting_since` is watched instead.
START_TIMEOUT = timedelta(hours=2)
# torch 2.13 has renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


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
        #: Whether `sum` has anything to do. It has in an engine of one rank, which tests use.
        self.sums = shard.groups == 1 or shard.in_group.size > 1
        self._within = self._across = None  # all ranks
        if shard.groups > 1:
            ranks = torch.arange(shard.size).view(shard.groups, -1)
            self._within, self._across = (
                dist.new_subgroups_by_enumeration(teams.tolist(), START_TIMEOUT)[0]
                for teams in (ranks, ranks.T)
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
        """Over the ranks of this attention group, in place."""
        if self.sums:
            with self.waiting():
                dist.all_reduce(x, group=self._within)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """[rows, columns] on each rank of this attention group to [rows, ranks * columns]."""
        size = self.shard.in_group.size
        return self._stack(x, size, self._within).view(size, *x.shape).transpose(0, 1).flatten(1)

    def gather_rows(self, x: Tensor) -> Tensor:
        """Every attention group's rows, of which each has as many."""
        return self._stack(x, self.shard.groups, self._across) if self.shard.groups > 1 else x

    def scatter_rows(self, x: Tensor) -> Tensor:
        """This group's rows of x, summed over the groups. What is left to do is a `sum`."""
        if self.shard.groups == 1:
            return x
        mine = x.new_empty(len(x) // self.shard.groups, *x.shape[1:])
        with self.waiting():
            _reduce_scatter(mine, x, group=self._across)
        return mine

    def _stack(self, x: Tensor, size: int, group: Any) -> Tensor:
        stacked = x.new_empty(size * len(x), *x.shape[1:])
        with self.waiting():
            _all_gather(stacked, x.contiguous(), group=group)
        return stacked

    def from_leader(self, x: Tensor) -> Tensor:
        """In place."""
        with self.waiting():
            dist.broadcast(x, 0)
        return x

    def least(self, number: int) -> int:
        value = torch.tensor(number, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MIN)
        return int(value)
