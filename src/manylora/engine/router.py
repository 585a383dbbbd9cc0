"""Which replica a request goes to. Plain data in, plain data out."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from manylora.spec.messages import Request
from manylora.spec.pages import PAGE_TOKENS

# Costs are in open requests. A missing adapter costs this, and half the replicas' mean load.
_ADAPTER_COST = 8
_TOKENS_PER_COST = 128  # of a prompt that must be computed again; it costs _ADAPTER_COST at most
_PREFIXES = 2**16  # remembered for each replica


@dataclass
class _Replica:
    load: int = 0
    open: Counter[str] = field(default_factory=Counter)  # requests, by digest
    adapters: set[str] = field(default_factory=set)  # sent there, and not evicted since
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)


class Router:
    """A request goes where its adapters and its prefix are, until waiting there costs more.

    An adapter with many open requests spreads soon, since its second copy will be well used.
    """

    def __init__(self, count: int) -> None:
        self._replicas = [_Replica() for _ in range(count)]

    def route(self, request: Request, alive: Collection[int]) -> int:
        """The request counts as open there until `done`."""
        digests, prefixes = [digest for digest, _ in request.adapters], _prefixes(request)
        replicas = {index: self._replicas[index] for index in alive}
        loads = [replica.load for replica in replicas.values()]
        slack = _ADAPTER_COST + sum(loads) / len(loads) / 2
        copy = {d: slack / (1 + max(r.open[d] for r in replicas.values())) for d in digests}
        homeless = digests and all(r.adapters.isdisjoint(digests) for r in replicas.values())

        def cost(index: int) -> tuple[float, ...]:
            replica = replicas[index]
            if homeless:  # the load of this moment says little about a lasting home
                return replica.load > min(loads) + slack, len(replica.adapters), replica.load
            hit = max((n for n, key in prefixes if key in replica.prefixes), default=0)
            missing = sum(copy[digest] for digest in digests if digest not in replica.adapters)
            return (replica.load + missing - min(hit / _TOKENS_PER_COST, _ADAPTER_COST),)

        chosen = replicas[index := min(replicas, key=cost)]
        chosen.load += 1
        chosen.open.update(digests)
        chosen.adapters.update(digests)
        for _, key in prefixes:
            chosen.prefixes[key] = None
            chosen.prefixes.move_to_end(key)
        while len(chosen.prefixes) > _PREFIXES:
            chosen.prefixes.popitem(last=False)
        return index

    def done(self, request: Request, index: int) -> None:
        replica = self._replicas[index]
        replica.load -= 1
        for digest, _ in request.adapters:
            replica.open[digest] -= 1
            if not replica.open[digest]:
                del replica.open[digest]

    def evicted(self, index: int, digests: Iterable[str]) -> None:
        replica = self._replicas[index]
        replica.adapters.difference_update(d for d in digests if d not in replica.open)

    def forget(self, digest: str) -> None:
        for replica in self._replicas:
            replica.adapters.discard(digest)

    def emptied(self, index: int) -> None:
        self._replicas[index].adapters.clear()
        self._replicas[index].prefixes.clear()


def _prefixes(request: Request) -> list[tuple[int, int]]:
    """Lengths that double, with their hashes. Half of any shared prefix is thus seen."""
    found, start, end, key = [], 0, PAGE_TOKENS, hash(request.salt)
    while end <= len(request.prompt):
        adapters = request.adapters if end > request.adapters_from else ()
        key = hash((key, adapters, *request.prompt[start:end]))
        found.append((end, key))
        start, end = end, 2 * end
    return found
