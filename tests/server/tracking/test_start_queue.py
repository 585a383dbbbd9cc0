"""The order in which a burst of requests starts."""

import asyncio

from manylora.server.tracking.start_queue import STARTS_PER_ROUND, StartQueue
from tests.support.deadlines import run_async


def start_all(lanes, cancelled=()):
    """The requests' numbers in the order of their starts, and the most starts in one round."""
    started = []

    async def scenario():
        queue = StartQueue()

        async def start(number):
            await queue.wait_for_turn(lanes[number])
            started.append(number)

        tasks = [asyncio.create_task(start(number)) for number in range(len(lanes))]
        await asyncio.sleep(0)
        for number in cancelled:
            tasks[number].cancel()
        most = len(started)
        while not all(task.done() for task in tasks):
            before = len(started)
            await asyncio.sleep(0)
            most = max(most, len(started) - before)
        return most

    return started, run_async(scenario())


def test_another_clients_request_passes_a_burst_that_keeps_its_order():
    started, most = start_all(["burst"] * 500 + ["other"])
    assert started.index(500) == STARTS_PER_ROUND + 1
    assert [number for number in started if number != 500] == list(range(500))
    assert most == STARTS_PER_ROUND


def test_clients_that_leave_while_they_wait_hold_up_nobody():
    started, _ = start_all(["burst"] * 50, cancelled=range(10, 49))
    assert started == [*range(10), 49]
