"""How the front keeps up with its engine."""

import asyncio

import msgspec
import zmq

from manylora.engine.flow_control import backlog_limit
from manylora.engine.front.client import EngineClient, _let_other_work_run
from manylora.engine.wire import open_socket
from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.query import Query
from manylora.spec.messages import Output, Outputs, Request
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings
from tests.support.deadlines import run_async

BATCH = 500
STEP = msgspec.msgpack.encode(Outputs([Output(id, token=5) for id in range(BATCH)]))


def test_a_front_that_is_behind_gives_a_stream_many_steps_in_one_delta(tmp_path):
    """The test plays the engine, whose 40 steps are all there before the front reads any."""

    async def scenario():
        client = EngineClient(Settings(model="m"), tmp_path, None)
        query = Query([1], Sampling())
        generation = Generation({0: Choice(0, query, [1], None)}, client.cancel)
        client.submit([Request(id=0, prompt=[1], sampling=query.sampling)], generation.receive)
        deltas = []
        try:
            with open_socket(zmq.Context(client._context), client._sockets, "events", False) as to:
                for _ in range(40):
                    to.send(STEP)
                await asyncio.sleep(0.3)  # for ZeroMQ's thread to carry them over
                client._spawn(client._receive())
                async with asyncio.timeout(60):
                    while sum(deltas) < 40:
                        deltas.append(len((await anext(generation)).token_ids))
        finally:
            await client.close()
        return deltas

    steps_per_turn = backlog_limit(BATCH) // 2 // BATCH + 1
    assert max(run_async(scenario())) == steps_per_turn > 4


def test_other_work_gets_its_share_of_the_loop_and_an_idle_loop_is_not_waited_for(monkeypatch):
    def rounds(cpu_seconds_in_each):
        """How many rounds of other work fit in a share of 10 s, on a clock that the test sets."""
        done = []

        async def sleep(_):
            done.append(cpu_seconds_in_each)

        with monkeypatch.context() as patch:
            patch.setattr("time.thread_time", lambda: sum(done))
            patch.setattr("asyncio.sleep", sleep)
            run_async(_let_other_work_run(10))
        return len(done)

    assert (rounds(1), rounds(0)) == (10, 1)
