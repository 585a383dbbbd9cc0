"""`EngineClient` and a real engine process."""

import asyncio
import gc
import itertools
import select
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from manylora.adapters import buffers
from manylora.adapters.canonical import encode
from manylora.adapters.digest import seal
from manylora.engine.front.client import EngineClient
from manylora.spec.errors import AdapterError, EngineError
from manylora.spec.messages import Request
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings
from tests.support.checks import assert_matches, prompt
from tests.support.deadlines import TIMEOUT, wait_until
from tests.support.launcher import has_ended
from tests.support.local import Answer, mix

KIB = 1024
IDS = itertools.count()


class Front:
    """An engine whose host cache holds one of "a" and "b", and whose fetches the test answers."""

    def __init__(self, base):
        sizes = {"pool_size": 400 * KIB, "host_cache": 128 * KIB}
        self.client = EngineClient(Settings(model="m", device="cpu", **sizes), base, self._fetch)
        self.fetches = asyncio.Queue()

    async def _fetch(self, digest):
        self.fetches.put_nowait(reply := asyncio.get_running_loop().create_future())
        return await reply

    def submit(self, adapter=None, max_tokens=4):
        sampling = Sampling(temperature=0, max_tokens=max_tokens, logprobs=0)
        digest = adapter and adapter.digest
        request = Request(id=next(IDS), prompt=prompt(9), sampling=sampling, adapters=mix(digest))
        answer = Answer(request)
        self.client.submit([answer.request], answer.outputs.append)
        return answer

    async def evicted(self, tiny):
        """A new adapter with the weights of "a", which the engine has had to drop."""
        pair = [replace(tiny.adapters[name], digest=f"{next(IDS):064x}") for name in "ab"]
        for adapter in pair:
            await self.client.stage(adapter)
        self.client.forget(pair[1].digest)
        return pair[0]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, TIMEOUT))


@pytest.fixture(scope="module")
def fronts(run):
    started = []
    yield started
    for front in started:
        run(front.client.close())


@pytest.fixture
def front(tiny, run, fronts):
    """One engine serves these tests for as long as it lives."""

    async def start():
        fronts.append(Front(tiny.base))
        await fronts[-1].client.start()

    if not fronts or fronts[-1].client.ended.done():
        run(start())
    return fronts[-1]


def test_too_large_an_adapter_is_refused_with_both_sizes(tiny, run, front):
    wide = tiny.adapters["wide"]
    one_layer = {path: lora for path, lora in wide.modules.items() if "layers.0" in path}
    with pytest.raises(AdapterError, match=r"takes 5\d\d\.0 KiB.* pool of 400\.0 KiB.*--pool-size"):
        run(front.client.stage(wide))
    with pytest.raises(AdapterError, match=r"takes 2\d\d\.0 KiB.* host cache of 128\.0 KiB"):
        run(front.client.stage(replace(wide, modules=one_layer)))
    answer = front.submit()
    run(until(lambda: answer.ended))
    assert_matches(answer, tiny.oracles[None])


def test_adapters_that_take_turns_in_one_shared_buffer_stay_apart(tiny, run, front, monkeypatch):
    monkeypatch.setattr(buffers, "MIN_BYTES", 1)
    monkeypatch.setattr(buffers, "_idle", {})
    descriptors = []

    async def scenario(name, other):
        adapter = seal(tiny.adapters[name], torch.float32)
        descriptors.append(buffers.shared_descriptor(encode(adapter)[1]))
        await front.client.stage(adapter)
        del adapter
        gc.collect()
        overwriting = seal(tiny.adapters[other], torch.float32)
        descriptors.append(buffers.shared_descriptor(encode(overwriting)[1]))
        answer = front.submit(tiny.adapters[name])
        await until(lambda: answer.ended)
        assert_matches(answer, tiny.oracles[name], unlike=tiny.oracles[other])
        front.client.forget(tiny.adapters[name].digest)

    run(scenario("a", "b"))
    run(scenario("b", "a"))
    assert None not in descriptors and len(set(descriptors)) == 1


def test_a_dropped_adapter_is_fetched_and_a_failed_fetch_can_be_retried(tiny, run, front):
    async def scenario():
        adapter = await front.evicted(tiny)
        failed = front.submit(adapter)
        (await front.fetches.get()).set_exception(AdapterError("its folder is gone"))
        await until(lambda: failed.ended)
        assert failed.outputs[0].failure.message == "its folder is gone"
        answer = front.submit(adapter)
        (await front.fetches.get()).set_result(adapter)
        await until(lambda: answer.ended)
        assert_matches(answer, tiny.oracles["a"], unlike=tiny.oracles[None])
        assert (await front.client.stats()).host_adapters == 1
        front.client.forget(adapter.digest)

    run(scenario())


@pytest.mark.parametrize("loaded_anew", [False, True])
def test_an_unload_that_overtakes_a_fetch_leaves_nothing(tiny, run, front, loaded_anew):
    async def scenario():
        client, adapter = front.client, await front.evicted(tiny)
        request, reply = front.submit(adapter).request, await front.fetches.get()
        client.cancel(request.id)
        client.forget(adapter.digest)
        assert (await client.stats()).host_adapters == 0
        if loaded_anew:
            await client.stage(adapter)
        reply.set_result(adapter)
        await until(lambda: len(client._tasks) == 1)  # the one that receives
        assert (await client.stats()).host_adapters == loaded_anew
        client.forget(adapter.digest)

    run(scenario())


def test_when_the_engine_is_killed_all_that_is_open_fails(tiny, run, front):
    async def scenario():
        client, engine = front.client, psutil.Process(front.client.pid)
        waiting = front.submit(await front.evicted(tiny))
        await front.fetches.get()
        engine.suspend()
        unread = front.submit()
        calls = asyncio.gather(
            client.stats(), client.stage(tiny.adapters["q"]), return_exceptions=True
        )
        engine.kill()
        assert "exit status -9" in await client.ended
        assert [type(result) for result in await calls] == [EngineError] * 2
        for answer in (waiting, unread):
            assert [output.failure.kind for output in answer.outputs] == ["engine"]
        with pytest.raises(EngineError, match="died"):
            front.submit()

    run(scenario())


FRONT = """
import asyncio, sys
from manylora.engine.front.client import EngineClient
from manylora.spec.settings import Settings

async def main():
    client = EngineClient(Settings(model="m", device="cpu", pool_size=2**20), sys.argv[1], None)
    await client.start()
    print(client.pid, client._sockets, flush=True)
    await client.ended

asyncio.run(main())
"""


def test_when_the_front_is_killed_the_engine_exits_and_tidies_up(tiny):
    command = [sys.executable, "-c", FRONT, tiny.base]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as front:
        try:
            assert select.select([front.stdout], [], [], TIMEOUT)[0], "the front did not start"
            pid, sockets = front.stdout.readline().strip().split(" ", 1)
            engine = psutil.Process(int(pid))
            assert Path(sockets).is_dir()
        finally:
            front.kill()
    wait_until(lambda: has_ended(engine))
    assert not Path(sockets).exists()
