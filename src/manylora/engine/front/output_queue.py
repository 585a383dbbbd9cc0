"""Holds an engine's outputs from when the front reads them until their request has its turn.

Reading an output costs little. *Delivering* it to the request's listener makes text of it and wakes
a stream, whose write costs several times as much again. So the front reads all that has come, and
delivers to a few requests in each round of its event loop. When it is behind, a request gets
several steps' tokens in one turn and writes them as one chunk, and the front catches up.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from manylora.engine.front.round_robin import Lane, RoundRobin, lane_of
from manylora.spec.messages import Failure, Output, Request

# A round ends at either of these. Its text and its writes then take about a millisecond.
REQUESTS_PER_ROUND = 16
OUTPUTS_PER_ROUND = 192
#: Is called with each output of a request.
Listener = Callable[[Output], None]


@dataclass(slots=True)
class _OpenRequest:
    listener: Listener
    lane: Lane
    outputs: list[Output] = field(default_factory=list)  # read, and not yet delivered


class OutputQueue:
    """It is true while some request waits for its turn."""

    def __init__(self, confirm: Callable[[int], None]) -> None:
        """`confirm` is told how many outputs have been delivered or dropped.

        The engine gets that count, and waits while too many of its outputs are unconfirmed.
        """
        self._confirm = confirm
        self._open: dict[int, _OpenRequest] = {}  # by request id
        self._turns: RoundRobin[_OpenRequest] = RoundRobin()  # those that have outputs

    def __bool__(self) -> bool:
        return bool(self._turns)

    def open(self, request: Request, listener: Listener) -> None:
        # A lane is one tenant's requests, or else those of one set of adapters. Lanes take turns.
        lane = lane_of(request.tenant, (digest for digest, _ in request.adapters))
        self._open[request.id] = _OpenRequest(listener, lane)

    def close(self, request_id: int) -> bool:
        """Deliver no more to a request. Returns whether it was still open."""
        return self._open.pop(request_id, None) is not None

    def put(self, outputs: Iterable[Output]) -> None:
        dropped = 0
        for output in outputs:
            request = self._open.get(output.id)
            if request is None:  # it was cancelled while this was on its way
                dropped += 1
                continue
            if not request.outputs:
                self._turns.push(request.lane, request)
            request.outputs.append(output)
        self._confirm(dropped)

    def deliver_round(self) -> None:
        """Give the next few requests all of their outputs."""
        outputs = 0
        for _ in range(REQUESTS_PER_ROUND):
            if not self._turns or outputs >= OUTPUTS_PER_ROUND:
                return
            request = self._turns.pop()
            outputs += len(request.outputs)
            self._deliver(request)

    def deliver_all(self) -> None:
        """Deliver all now, so that a reply from the engine or its end overtakes no output."""
        while self._turns:
            self._deliver(self._turns.pop())

    def fail_all(self, failure: Failure) -> None:
        """End every open request with this failure."""
        requests = self._open
        self._open = {}
        for request_id, request in requests.items():
            request.listener(Output(request_id, failure=failure))

    def _deliver(self, request: _OpenRequest) -> None:
        outputs = request.outputs
        request.outputs = []
        for output in outputs:
            if output.id not in self._open:  # it was cancelled, perhaps at a stop string just now
                break
            if output.finish or output.failure:
                del self._open[output.id]
            request.listener(output)
        self._confirm(len(outputs))
