"""Chooses the data-parallel replica for each request. It does no I/O.

A request goes to the replica where it costs least. *Costs* are measured in open requests: a
replica's load, plus a price for each adapter that it would have to load, minus a gain for a prefix
that it has cached. The router only guesses what replicas hold, from what it has sent them.
An adapter goes by its *digest*, a hash of its content.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.messages import Request

_ADAPTER_COST = 8  # of a missing adapter; half of the replicas' mean load is added to it
_TOKENS_PER_COST = 128  # so many cached prompt tokens gain 1, up to _ADAPTER_COST in all
_MAX_PREFIXES = 2**16  # remembered for each replica


@dataclass
class _ReplicaState:
    """What the router knows of one replica."""

    load: int = 0  # open requests
    load_by_digest: Counter[str] = field(default_factory=Counter)
    adapters: set[str] = field(default_factory=set)  # digests sent there, and not evicted since
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # hashes, oldest first


class ReplicaRouter:
    """Sends a request where its adapters and its prefix are, until waiting there costs more."""

    def __init__(self, count: int) -> None:
        self._replicas = [_ReplicaState() for _ in range(count)]

    def route(self, request: Request, alive: Collection[int]) -> int:
        """Choose one of the replicas in `alive`. The request counts as open there until `done`."""
        digests = [digest for digest, _ in request.adapters]
        prefixes = _prefix_hashes(request)
        candidates = {index: self._replicas[index] for index in alive}
        mean_load = sum(replica.load for replica in candidates.values()) / len(candidates)
        adapter_cost = _ADAPTER_COST + mean_load / 2
        if digests and all(replica.adapters.isdisjoint(digests) for replica in candidates.values()):
            index = _home_for_new_adapter(candidates, adapter_cost)
        else:
            index = _cheapest(candidates, digests, prefixes, adapter_cost)

        chosen = self._replicas[index]
        chosen.load += 1
        chosen.load_by_digest.update(digests)
        chosen.adapters.update(digests)
        for _, prefix_hash in prefixes:
            chosen.prefixes[prefix_hash] = None
            chosen.prefixes.move_to_end(prefix_hash)
        while len(chosen.prefixes) > _MAX_PREFIXES:
            chosen.prefixes.popitem(last=False)
        return index

    def done(self, request: Request, index: int) -> None:
        """A request that was routed to this replica has ended."""
        replica = self._replicas[index]
        replica.load -= 1
        for digest, _ in request.adapters:
            replica.load_by_digest[digest] -= 1
            if replica.load_by_digest[digest] == 0:
                del replica.load_by_digest[digest]

    def evicted(self, index: int, digests: Iterable[str]) -> None:
        """A replica has evicted these adapters. Those with open requests will soon be back."""
        replica = self._replicas[index]
        for digest in digests:
            if digest not in replica.load_by_digest:
                replica.adapters.discard(digest)

    def forget(self, digest: str) -> None:
        """An adapter was unloaded from all replicas."""
        for replica in self._replicas:
            replica.adapters.discard(digest)

    def emptied(self, index: int) -> None:
        """A replica has died, and its successor starts with empty caches."""
        self._replicas[index].adapters.clear()
        self._replicas[index].prefixes.clear()


def _home_for_new_adapter(candidates: dict[int, _ReplicaState], adapter_cost: float) -> int:
    """The replica with the fewest adapters, among those that are not far busier than the idlest.

    The adapter will stay there, so the load of this moment counts for little.
    """
    lowest_load = min(replica.load for replica in candidates.values())

    def preference(index: int) -> tuple[bool, int, int]:
        replica = candidates[index]
        too_busy = replica.load > lowest_load + adapter_cost
        return too_busy, len(replica.adapters), replica.load

    return min(candidates, key=preference)


def _cheapest(
    candidates: dict[int, _ReplicaState],
    digests: list[str],
    prefixes: list[tuple[int, int]],
    adapter_cost: float,
) -> int:
    """The replica on which a request with these adapters and prefixes costs least."""
    # An adapter with many open requests is cheap to copy, since its second copy will be well used.
    copy_cost = {}
    for digest in digests:
        open_requests = max(replica.load_by_digest[digest] for replica in candidates.values())
        copy_cost[digest] = adapter_cost / (1 + open_requests)

    def cost(index: int) -> float:
        replica = candidates[index]
        missing = sum(copy_cost[digest] for digest in digests if digest not in replica.adapters)
        hits = [length for length, prefix_hash in prefixes if prefix_hash in replica.prefixes]
        gain = min(max(hits, default=0) / _TOKENS_PER_COST, _ADAPTER_COST)
        return replica.load + missing - gain

    return min(candidates, key=cost)


def _prefix_hashes(request: Request) -> list[tuple[int, int]]:
    """The length and hash of the prompt's first block, first two blocks, first four, and so on.

    These few are enough to see at least half of any prefix that two prompts share.
    """
    prefixes = []
    prefix_hash = hash(request.salt)
    start = 0
    end = BLOCK_TOKENS
    while end <= len(request.prompt):
        # An activated LoRA starts at `adapters_from`. Before that, the KV is the base model's.
        adapters = request.adapters if end > request.adapters_from else ()
        prefix_hash = hash((prefix_hash, adapters, *request.prompt[start:end]))
        prefixes.append((end, prefix_hash))
        start = end
        end *= 2
    return prefixes
