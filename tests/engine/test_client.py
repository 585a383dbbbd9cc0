"""How `EngineClient` keeps up with its engine. The test plays the engine's end of the socket."""

import asyncio
from contextlib import asynccontextmanager

import msgspec
import zmq

from manylora.engine import client as client_module
from manylora.engine.client import EngineClient
from manylora.engine.wire import open_socket
from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.query import Query
from manylora.spec.messages import Output, Outputs, Request
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings

STEP = msgspec.msgpack.encode(Outputs([Output(id, token=5) for id in range(500)]))


@asynccontextmanager
async def stalled_front(folder):
    """A stream, and how many steps the engine could send while the front read none of them."""
    client = EngineClient(Settings(model="m"), folder, None)
    query = Query([1], Sampling())
    generation = Generation({0: Choice(0, query, [1], None)}, client.cancel)
    client.submit([Request(id=0, prompt=[1], sampling=query.sampling)], generation.receive)
    with zmq.Context() as context, open_socket(context, client._sockets, "events", False) as events:
        steps = 0
        while steps < 5000 and events.poll(500, zmq.POLLOUT):
            events.send(STEP)
            steps += 1
        client._spawn(client._receive())
        try:
            async with asyncio.timeout(60):
                yield generation, steps
        finally:
            await client.close()


def test_the_backlog_is_bounded_and_a_stream_gets_it_in_few_deltas(tmp_path):
    async def scenario():
        async with stalled_front(tmp_path) as (generation, steps):
            assert 16 < steps < 500
            deltas = []
            while sum(deltas) < steps:
                deltas.append(len((await anext(generation)).token_ids))
            return steps, deltas

    steps, deltas = asyncio.run(scenario())
    steps_per_turn = client_module._OUTPUTS_PER_TURN // 500 + 1
    assert sum(deltas) == steps
    assert steps_per_turn - 1 <= max(deltas) <= steps_per_turn
