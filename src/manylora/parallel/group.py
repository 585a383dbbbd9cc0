"""The collectives between the ranks of one engine. Only the engine loop's thread calls them.

With data-parallel attention the ranks form several *attention groups*, each with its own sequences
and KV cache. Without it, all ranks are one attention group.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manylora.spec.model.shards import Shard

#: How long ranks wait for the slowest to load its weights. Once the engine runs, a watchdog reads
#: `Group.waiting_since` instead.
START_TIMEOUT = timedelta(hours=2)
# torch 2.13 has renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Group:
    """This rank's handle on the process groups of its engine."""

    def __init__(
        self, shard: Shard, store: dist.Store, device: torch.device, shares_gpu: bool
    ) -> None:
        """Join the other ranks, which must all make this call.

        NCCL cannot connect two ranks on the same GPU, so with `shares_gpu` gloo is used.
        """
        self.shard = shard
        self._device = device
        #: Whether a CUDA graph can hold the collectives, which is so with NCCL.
        self.capturable = device.type == "cuda" and not shares_gpu
        #: When the collective that is now running began, by `time.monotonic`.
        self.waiting_since: float | None = None
        #: Whether `all_reduce` communicates: not when each attention group is a single rank. In
        #: an engine of one rank it does, so that tests can run NCCL on one GPU.
        self.needs_all_reduce = shard.dp_groups == 1 or shard.in_dp_group.size > 1

        # By default NCCL allocates a connection's buffers when an algorithm first needs it. That
        # may be in the middle of serving, when the pool has taken the GPU's free memory.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        dist.init_process_group(
            "nccl" if self.capturable else "gloo",
            store=store,
            rank=shard.rank,
            world_size=shard.size,
            timeout=START_TIMEOUT,
            device_id=device if self.capturable else None,
        )
        # The ranks of this attention group, and those with this rank's place in each attention
        # group. To torch, None means all ranks.
        self._within_group = None
        self._across_groups = None
        if shard.dp_groups > 1:
            ranks = torch.arange(shard.size).view(shard.dp_groups, -1)  # [groups, ranks of a group]
            self._within_group = _my_subgroup(ranks)
            self._across_groups = _my_subgroup(ranks.T)
        self._warm_up()

    def _warm_up(self) -> None:
        """Run each collective once, so that what it allocates is there when memory is measured."""
        x = torch.zeros(self.shard.dp_groups, 1, device=self._device)
        self.all_reduce(x)
        self.join_columns(x)
        self.gather_rows(x)
        self.scatter_rows(x)
        self.broadcast(x)
        self.all_reduce_min(0)  # reading its result waits for all of the above

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark work that never ends if another rank is stuck, for the watchdog to see."""
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum x over the ranks of this attention group, in place."""
        if self.needs_all_reduce:
            with self.waiting():
                dist.all_reduce(x, group=self._within_group)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """All-gather [rows, columns] within this attention group, to [rows, ranks * columns].

        This joins the logits, since each rank computes only a part of the vocabulary.
        """
        ranks = self.shard.in_dp_group.size
        gathered = self._all_gather(x, ranks, self._within_group)  # [ranks * rows, columns]
        return gathered.view(ranks, *x.shape).transpose(0, 1).flatten(1)

    def gather_rows(self, x: Tensor) -> Tensor:
        """All-gather [rows, ...] across the attention groups, to [groups * rows, ...].

        Every rank's experts serve the rows of all groups, and `scatter_rows` takes their results
        back. The final hidden states are gathered too.
        """
        if self.shard.dp_groups == 1:
            return x
        return self._all_gather(x, self.shard.dp_groups, self._across_groups)

    def scatter_rows(self, x: Tensor) -> Tensor:
        """Reduce-scatter [groups * rows, ...] across the attention groups, to [rows, ...].

        The result is still a partial sum: the ranks within the group must all-reduce it.
        """
        if self.shard.dp_groups == 1:
            return x
        mine = x.new_empty(len(x) // self.shard.dp_groups, *x.shape[1:])
        with self.waiting():
            _reduce_scatter(mine, x, group=self._across_groups)
        return mine

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite x with rank 0's, on every rank of the engine.

        The ranks get the sampled tokens this way, since only rank 0 has the allowed tokens' masks.
        """
        with self.waiting():
            dist.broadcast(x, 0)
        return x

    def all_reduce_min(self, number: int) -> int:
        """The smallest of all ranks' numbers, by which they agree at start-up and on waking.

        Unlike the collectives of a step, it does not set `waiting_since`, so no watchdog times it.
        """
        value = torch.tensor(number, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MIN)
        return int(value)

    def _all_gather(self, x: Tensor, ranks: int, group: Any) -> Tensor:
        gathered = x.new_empty(ranks * len(x), *x.shape[1:])
        with self.waiting():
            _all_gather(gathered, x.contiguous(), group=group)
        return gathered


def _my_subgroup(ranks: Tensor) -> Any:
    """Make a process group of each row of `ranks`, and return the one that has this rank."""
    mine, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), START_TIMEOUT)
    return mine
