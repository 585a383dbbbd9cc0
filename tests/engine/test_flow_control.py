"""How the front keeps up with its engine."""

import asyncio

import msgspec
import zmq

from manylora.engine.front.client import EngineClient
from manylora.engine.wire import open_socket
from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.query import Query
from manylora.spec.messages import Output, Outputs, Places, Request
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

    assert run_async(scenario()) == [40]


def test_a_reply_comes_after_all_earlier_outputs(tmp_path):
    async def scenario():
        client = EngineClient(Settings(model="m"), tmp_path, None)
        outputs = []
        requests = [Request(id=id, prompt=[1], sampling=Sampling()) for id in range(BATCH)]
        client.submit(requests, outputs.append)
        try:
            with open_socket(zmq.Context(client._context), client._sockets, "events", False) as to:
                to.send(STEP)
                to.send(msgspec.msgpack.encode(Places({})))
                client._spawn(client._receive())
                await client.places()
                return len(outputs)
        finally:
            await client.close()

    assert run_async(scenario()) == BATCH
