"""The waiting requests, in an order that is fair between tenants first and adapters second.

A *tenant* is one customer of the server. Requests without one count as one more tenant. Each has
its own `AdapterQueue`, so neither many adapters nor a request's priority buy it a larger share.
"""

import heapq
from collections.abc import Iterator, Reversible
from dataclasses import dataclass, field

from manylora.scheduler.adapter_queue import AdapterQueue
from manylora.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class _Tenant:
    weight: float = 1.0
    served: float = 0.0  # tokens, divided by the weight
    open: int = 0  # requests that wait or run
    queue: AdapterQueue = field(default_factory=AdapterQueue)

    @property
    def running(self) -> int:
        return self.open - len(self.queue)


class FairQueue:
    """The tenant that was served least for its weight goes first.

    One that has had nothing waiting catches up with the one whose turn it was at the last start.
    So it cannot bank credit while it asks for less than its share.
    """

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}  # those with open requests
        self._served_at_last_start = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        """In the order in which they would be admitted. The queue must not change meanwhile."""
        heap = [
            (tenant.served, age, tenant.weight, iter(tenant.queue))
            for age, tenant in enumerate(self._tenants.values())
            if tenant.queue
        ]
        heapq.heapify(heap)
        while heap:
            served, age, weight, sequences = heapq.heappop(heap)
            sequence = next(sequences, None)
            if sequence is not None:
                yield sequence
                # Once that request is admitted, its tenant is charged for up to all of its tokens.
                served_then = served + sequence.num_tokens / weight
                heapq.heappush(heap, (served_then, age, weight, sequences))

    def add(self, sequence: Sequence) -> None:
        """Queue a new request. It counts as open until `close`."""
        request = sequence.request
        if request.tenant not in self._tenants:
            self._tenants[request.tenant] = _Tenant()
        tenant = self._tenant(sequence)
        tenant.weight = request.tenant_weight
        if not tenant.queue:
            tenant.served = max(tenant.served, self._served_at_last_start)
        tenant.open += 1
        tenant.queue.add(sequence)
        self._length += 1

    def put_back(self, sequence: Sequence) -> None:
        """Queue a preempted request again."""
        self._tenant(sequence).queue.put_back(sequence)
        self._length += 1

    def start(self, sequence: Sequence) -> None:
        """Take out a request that starts to run."""
        # Newcomers start from this count, so it is the lowest of any waiting tenant. A request may
        # start out of turn, and its own tenant's count would put them behind others' backlogs.
        served = min(tenant.served for tenant in self._tenants.values() if tenant.queue)
        self.remove(sequence)
        self._served_at_last_start = max(self._served_at_last_start, served)

    def remove(self, sequence: Sequence) -> None:
        """Take out a request that ends while it waits."""
        self._tenant(sequence).queue.remove(sequence)
        self._length -= 1

    def close(self, sequence: Sequence) -> None:
        """Forget a request that has ended and no longer waits."""
        tenant = self._tenant(sequence)
        tenant.queue.close(sequence)
        tenant.open -= 1
        if tenant.open == 0:
            del self._tenants[sequence.request.tenant]

    def charge(self, sequence: Sequence, tokens: int) -> None:
        """Count tokens as served to this request's tenant and adapters."""
        tenant = self._tenant(sequence)
        tenant.served += tokens / tenant.weight
        tenant.queue.charge(sequence, tokens)

    def is_shut_out(self, waiting: Sequence) -> bool:
        """Whether nothing of its tenant runs on this request's adapter.

        If such a request waits too long, the scheduler may preempt the one that `flood` names.
        """
        return self._tenant(waiting).queue.num_running_like(waiting) == 0

    def flood(
        self, shut_out: Sequence, running: Reversible[Sequence]
    ) -> tuple[Sequence | None, int]:
        """The youngest of the requests that crowd this one out the most, and how many they are.

        If its tenant has nothing running, those are the requests of the tenant with the most for
        its weight. Otherwise they are those of its own tenant's busiest adapter.
        The youngest is the one to preempt, and the more they are, the sooner the scheduler does so.
        """
        tenant = self._tenant(shut_out)
        is_tenant_shut_out = tenant.running == 0
        if is_tenant_shut_out:
            crowds = [each for each in self._tenants.values() if each.running > 1]
            if not crowds:
                return None, 0
            tenant = max(crowds, key=lambda each: each.running / each.weight)
        youngest_first = [each for each in reversed(running) if self._tenant(each) is tenant]
        victim = max(youngest_first, key=tenant.queue.num_running_like, default=None)
        if victim is None or is_tenant_shut_out:
            return victim, tenant.running
        return victim, tenant.queue.num_running_like(victim)

    def _tenant(self, sequence: Sequence) -> _Tenant:
        return self._tenants[sequence.request.tenant]
