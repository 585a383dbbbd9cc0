"""The requests that wait, in an order that is fair between adapters by tokens served."""

import heapq
from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from manylora.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class _Share:
    """The requests of one adapter, one mix, or the base model."""

    served: float
    open: int = 0
    waiting: deque[Sequence] = field(default_factory=deque)


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


class FairQueue:
    """Lower priorities go first; then the share that was served least; then its oldest request.

    A newcomer starts at what each share would have had if all tokens had been divided evenly. So
    it cannot bank credit by staying away, and no stream of newcomers holds up an old share.
    """

    def __init__(self) -> None:
        self._shares: dict[Hashable, _Share] = {}
        self._even = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        """In the order in which they would be admitted. The queue must not change meanwhile."""
        shares = (share for share in self._shares.values() if share.waiting)
        heap = [(_priority(s.waiting[0]), s.served, age, 0, s) for age, s in enumerate(shares)]
        heapq.heapify(heap)
        while heap:
            _, served, age, index, share = heapq.heappop(heap)
            yield (sequence := share.waiting[index])
            if (index := index + 1) < len(share.waiting):
                priority = _priority(share.waiting[index])
                heapq.heappush(heap, (priority, served + sequence.known, age, index, share))

    def join(self, sequence: Sequence) -> None:
        share = self._shares.setdefault(sequence.request.adapters, _Share(self._even))
        share.open += 1
        insort_right(share.waiting, sequence, key=_priority)
        self._length += 1

    def put_back(self, sequence: Sequence) -> None:
        insort_left(self._shares[sequence.request.adapters].waiting, sequence, key=_priority)
        self._length += 1

    def take(self, sequence: Sequence) -> None:
        self._shares[sequence.request.adapters].waiting.remove(sequence)
        self._length -= 1

    def leave(self, sequence: Sequence) -> None:
        """For each sequence that has joined, once it has ended and no longer waits."""
        share = self._shares[sequence.request.adapters]
        share.open -= 1
        if not share.open:
            del self._shares[sequence.request.adapters]

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._shares[sequence.request.adapters].served += tokens
        self._even += tokens / len(self._shares)

    def running(self, sequence: Sequence) -> int:
        """How many requests of this one's share run."""
        share = self._shares[sequence.request.adapters]
        return share.open - len(share.waiting)
