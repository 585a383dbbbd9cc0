"""Spreads the starts of a burst of requests over rounds of the event loop, in a fair order.

To *start* a request is to tokenize its prompts and send them to the engine. If a burst started in
the order of its arrival, another client's request would wait for all of it, and streams would too.
A *lane* holds the requests of one tenant or of one set of adapters.
"""

import asyncio

from manylora.engine.front.round_robin import Lane, RoundRobin

STARTS_PER_ROUND = 2  # they take about as long as the outputs that one round delivers


class StartQueue:
    def __init__(self) -> None:
        self._waiting: RoundRobin[asyncio.Future[None]] = RoundRobin()
        self._started = 0  # in this round; while it is not 0, `_begin_round` is scheduled

    async def wait_for_turn(self, lane: Lane) -> None:
        """Return at once, unless this round has had its starts."""
        if self._started < STARTS_PER_ROUND:
            self._count_start()
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.push(lane, turn)
        await turn

    def _count_start(self) -> None:
        if self._started == 0:
            asyncio.get_running_loop().call_soon(self._begin_round)
        self._started += 1

    def _begin_round(self) -> None:
        self._started = 0
        while self._waiting and self._started < STARTS_PER_ROUND:
            turn = self._waiting.pop()
            if not turn.cancelled():  # its client may have left
                turn.set_result(None)
                self._count_start()
