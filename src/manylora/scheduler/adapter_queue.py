"""One tenant's waiting requests, in an order that is fair between adapters by tokens served.

Each adapter has an *account* of the tokens computed for it, and so has the base model. A *mix*,
several weighted adapters on one request, is charged to the account of each of these *members*.
Varying a mix's weights or members therefore buys no larger share than those adapters have anyway.
"""

import heapq
from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from manylora.scheduler.sequence import Sequence

_BASE_MODEL = ""  # the name of its account


@dataclass(eq=False, slots=True)
class _Account:
    name: str  # an adapter's digest: the hash of its content
    served: float  # tokens
    open: int = 0  # requests that wait or run
    waiting: int = 0


@dataclass(eq=False, slots=True)
class _Lane:
    """The requests for one set of adapters. They wait by priority, and then by age."""

    accounts: list[_Account]
    open: int = 0
    waiting: deque[Sequence] = field(default_factory=deque)

    @property
    def served(self) -> float:
        return max(account.served for account in self.accounts)


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


class AdapterQueue:
    """Lower priorities go first; then the lane that was served least; then its oldest request.

    An account lasts while it has open requests. A new one starts at what each would have had if all
    tokens had been divided evenly. So an adapter cannot bank credit by staying away, and no stream
    of newcomers holds up an old account.
    """

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._lanes: dict[tuple[str, ...], _Lane] = {}  # by their adapters' digests
        self._even_share = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        """In the order in which they would be admitted. The queue must not change meanwhile."""
        # The heap has each lane's next request. The lane's age breaks ties.
        heap = [
            (_priority(lane.waiting[0]), lane.served, age, 0, lane)
            for age, lane in enumerate(self._lanes.values())
            if lane.waiting
        ]
        heapq.heapify(heap)
        while heap:
            _, served, age, index, lane = heapq.heappop(heap)
            sequence = lane.waiting[index]
            yield sequence
            if index + 1 < len(lane.waiting):
                priority = _priority(lane.waiting[index + 1])
                # Once that request is admitted, its lane is charged for up to all of its tokens.
                served_then = served + sequence.num_tokens
                heapq.heappush(heap, (priority, served_then, age, index + 1, lane))

    def add(self, sequence: Sequence) -> None:
        """Queue a new request. It counts as open until `close`."""
        lane = self._lanes.get(sequence.digests) or self._new_lane(sequence.digests)
        lane.open += 1
        for account in lane.accounts:
            account.open += 1
        insort_right(lane.waiting, sequence, key=_priority)
        self._count_waiting(lane, 1)

    def put_back(self, sequence: Sequence) -> None:
        """Queue a preempted request again, ahead of its lane's others of the same priority."""
        lane = self._lanes[sequence.digests]
        insort_left(lane.waiting, sequence, key=_priority)
        self._count_waiting(lane, 1)

    def remove(self, sequence: Sequence) -> None:
        """Take out a request that starts to run, or that ends while it waits."""
        lane = self._lanes[sequence.digests]
        lane.waiting.remove(sequence)
        self._count_waiting(lane, -1)

    def close(self, sequence: Sequence) -> None:
        """Forget a request that has ended and no longer waits."""
        lane = self._lanes[sequence.digests]
        lane.open -= 1
        if lane.open == 0:
            del self._lanes[sequence.digests]
        for account in lane.accounts:
            account.open -= 1
            if account.open == 0:
                del self._accounts[account.name]

    def charge(self, sequence: Sequence, tokens: int) -> None:
        """Count tokens as served to this request's adapters."""
        for account in self._lanes[sequence.digests].accounts:
            account.served += tokens
            self._even_share += tokens / len(self._accounts)

    def num_running_like(self, sequence: Sequence) -> int:
        """How many requests run on this one's adapter, or on the busiest member of its mix.

        `fair_queue.py` uses this to see that an adapter is shut out, and to choose whom to preempt.
        """
        accounts = self._lanes[sequence.digests].accounts
        return max(account.open - account.waiting for account in accounts)

    def _new_lane(self, digests: tuple[str, ...]) -> _Lane:
        accounts = [
            self._accounts.setdefault(name, _Account(name, self._even_share))
            for name in digests or (_BASE_MODEL,)
        ]
        self._lanes[digests] = _Lane(accounts)
        return self._lanes[digests]

    def _count_waiting(self, lane: _Lane, change: int) -> None:
        self._length += change
        for account in lane.accounts:
            account.waiting += change
