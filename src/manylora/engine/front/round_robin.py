"""The order in which the front serves requests when it has more work than CPU.

A *lane* holds the work of one tenant or, for requests without a tenant, of one set of adapters.
Lanes take turns, so a client with hundreds of requests delays another by one of them at a time.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
Lane = str | frozenset[str]


def lane_of(tenant: str | None, adapters: Iterable[str]) -> Lane:
    """A request's lane: its tenant's id, or else the names of the adapters that it uses.

    A tenant gets no further lanes by using many adapters, and nobody does by combining the same
    adapters with other weights.
    """
    return tenant or frozenset(adapters)


class RoundRobin(Generic[T]):
    """A queue that is first in, first out within each lane, and takes from the lanes in turn."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[Lane, deque[T]] = OrderedDict()  # none of them is empty

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def push(self, lane: Lane, item: T) -> None:
        if lane not in self._lanes:
            self._lanes[lane] = deque()
        self._lanes[lane].append(item)

    def pop(self) -> T:
        lane, items = self._lanes.popitem(last=False)
        item = items.popleft()
        if items:
            self._lanes[lane] = items
        return item
