"""Decides which requests may join the queue, so that one adapter cannot fill it for all others.

A sequence *waits* from its admission to its first token. Up to `--max-queued` sequences may wait,
first come, first served. Beyond that lies a *reserve* of the same size, which is only for adapters
that have few sequences waiting: each may hold up to half of what is still free of it. So a lone
adapter gets `--max-queued`, and all together get twice that at most.

A *tenant* is a customer of the server. Its sequences count together, as if they were one adapter's.
"""

from collections import Counter
from collections.abc import Sequence

from aiohttp import web

BASE = ""  # stands for the base model here; no adapter has this name


class QueueLimiter:
    """Counts the waiting sequences, in all and by adapter name.

    A sequence that mixes several adapters counts in full against each, whatever their weights.
    Sending many mixes of the same adapters therefore gains nothing.
    """

    def __init__(self) -> None:
        self.waiting = 0
        self.waiting_by_name: Counter[str] = Counter()  # also shown in metrics and adapters' cards
        self._waiting_by_tenant: Counter[str] = Counter()

    def admit(
        self, sequences: Sequence[Sequence[str]], max_queued: int, tenant: str | None = None
    ) -> None:
        """Count all of a request's sequences as waiting, or raise a 429 and count none.

        Each sequence is given as the names of its adapters.
        """
        if not self._has_space_for(sequences, max_queued, tenant):
            raise web.HTTPTooManyRequests(
                text=f"{self.waiting} sequences are waiting, and the limit is {max_queued} "
                "(--max-queued). Try again shortly.",
                headers={"Retry-After": "1"},
            )
        self.waiting += len(sequences)
        if tenant is not None:
            self._waiting_by_tenant[tenant] += len(sequences)
        for names in sequences:
            self.waiting_by_name.update(names or [BASE])

    def release(self, names: Sequence[str], tenant: str | None = None) -> None:
        """Count one sequence with these adapters as waiting no longer: it has started or ended."""
        self.waiting -= 1
        count_down(self.waiting_by_name, names or [BASE])
        if tenant is not None:
            count_down(self._waiting_by_tenant, [tenant])

    def _has_space_for(
        self, sequences: Sequence[Sequence[str]], max_queued: int, tenant: str | None
    ) -> bool:
        # An empty queue takes any request, or a large one would be told to retry for ever.
        if self.waiting == 0 or self.waiting + len(sequences) <= max_queued:
            return True
        # What such a request holds beyond the limit must not use up the others' reserve.
        largest = max([*self.waiting_by_name.values(), *self._waiting_by_tenant.values()])
        oversize = max(largest - max_queued, 0)
        free = 2 * max_queued - (self.waiting - oversize)
        if tenant is not None:
            held = self._waiting_by_tenant[tenant]
        else:
            held = max(self.waiting_by_name[name] for each in sequences for name in each or [BASE])
        return held + len(sequences) <= (free + 1) // 2


def count_down(counts: Counter[str], names: Sequence[str]) -> None:
    """Take one off each name's count, and drop the names that reach zero."""
    for name in names:
        counts[name] -= 1
        if counts[name] == 0:
            del counts[name]
