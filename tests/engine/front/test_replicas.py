"""`--dp`: where requests go, and what a replica's death costs."""

import asyncio
import os
import random
from collections import Counter
from dataclasses import replace

import psutil
import pytest

from manylora.engine.front.router import ReplicaRouter
from manylora.spec.messages import Request
from manylora.spec.sampling import Sampling
from tests.support.checks import assert_matches, prompt
from tests.support.deadlines import wait_until
from tests.support.local import Local
from tests.support.remote import engines

BOTH = (0, 1)


def request(tokens, adapter=None, salt=None):
    adapters = ((adapter, 1.0),) if adapter else ()
    return Request(id=0, prompt=tokens, sampling=Sampling(), adapters=adapters, salt=salt)


def test_a_conversation_returns_to_its_prefix_unless_that_replica_is_overloaded():
    router, first, second = ReplicaRouter(2), prompt(600), prompt(600, 1)
    assert [router.route(request(tokens), BOTH) for tokens in (first, second)] == [0, 1]
    router.done(request(first), 0)
    assert router.route(request(second + prompt(50)), BOTH) == 1
    assert router.route(request(second, salt="x"), BOTH) == 0
    assert 0 in {router.route(request(second), BOTH) for _ in range(6)}


def test_an_adapter_stays_at_home_until_it_is_evicted_or_its_replica_is_gone():
    router = ReplicaRouter(2)
    assert [router.route(request([1], name), BOTH) for name in "abcd"] == [0, 1, 0, 1]
    for name in "ac":
        router.done(request([1], name), 0)
    assert router.route(request([1], "b"), BOTH) == 1
    router.evicted(0, "ac")
    assert router.route(request([1], "e"), BOTH) == 0
    assert router.route(request([1], "b"), [0]) == 0


@pytest.fixture(scope="module")
def remote(tiny):
    """Each replica has room for 40 adapters, beside the KV of all the requests below."""
    local = Local(tiny.base)
    pages = local.engine.scheduler.adapters.footprints
    local.load(tiny.adapters["a"])
    size = (40 * pages[tiny.adapters["a"].digest].pages + 8) * local.info.page_bytes
    with engines(tiny.base, dp=2, pool_size=size) as remote:
        yield remote


def send(remote, digests, clients=16):
    """Each replica's requests, and the loads into a pool that they caused."""
    routed, route = Counter(), remote.client._router.route
    remote.client._router.route = lambda *a: routed.update([index := route(*a)]) or index
    before, running = remote.wait(remote.client.stats()).adapter_loads, []
    for seed, digest in enumerate(digests):
        if not seed % clients:  # in waves, so that a busy machine changes nothing
            remote.until(lambda: all(answer.ended for answer in running))
        running.append(remote.submit(prompt(8, seed), digest, max_tokens=4))
    remote.finish(*running)
    del remote.client._router.route
    assert not any(answer.outputs[-1].failure for answer in running)
    return routed, remote.wait(remote.client.stats()).adapter_loads - before


def test_64_adapters_are_found_resident_and_the_load_is_even(tiny, remote):
    digests = [remote.load(replace(tiny.adapters["a"], digest=f"{i:064x}")) for i in range(64)]
    draw = random.Random(0).choices
    send(remote, draw(digests, k=300))
    routed, loads = send(remote, draw(digests, k=1000))
    print(f"resident: {1 - loads / 1000:.1%}; requests: {sorted(routed.values())}")
    assert loads <= 100
    assert max(routed[0], routed[1]) <= 1.25 * min(routed[0], routed[1])
    for digest in digests:
        remote.client.forget(digest)


def test_one_hot_adapter_uses_both(tiny, remote):
    routed, loads = send(remote, [remote.load(tiny.adapters["b"])] * 200, clients=8)
    assert loads == 2 and min(routed[0], routed[1]) > 40


def test_a_replica_that_dies_fails_only_its_own_requests_and_comes_back(tiny, remote):
    client, a, q = remote.client, remote.load(tiny.adapters["a"]), remote.load(tiny.adapters["q"])
    remote.wait(client.pin(q, True))
    steps, first = remote.wait(client.stats()).steps, client.engines[0]

    def two_more():
        answers = [remote.submit(prompt(9, seed), max_tokens=500) for seed in range(2)]
        return {client._open[answer.request.id][1]: answer for answer in answers}

    running = two_more()
    remote.until(lambda: running[0].outputs)
    psutil.Process(first.pid).suspend()
    waiting = two_more()
    remote.until(lambda: first.silent > 3)
    later = two_more()
    assert 0 not in later and remote.wait(client.stats())
    psutil.Process(first.pid).kill()
    remote.finish(*running.values(), *waiting.values(), later[1])
    assert running.pop(0).outputs[-1].failure.kind == "engine"
    assert [len(answer.tokens) for answer in (running[1], waiting[0], waiting[1])] == [500] * 3
    b = remote.load(replace(tiny.adapters["b"], digest="f" * 64))  # while it is away
    assert_matches(remote.finish(remote.submit(prompt(9), a)), tiny.oracles["a"])
    remote.until(lambda: client.engines.get(0, first) is not first)
    answers = [remote.submit(prompt(9, seed), b) for seed in range(12)]
    remote.finish(*answers)
    for answer in answers:
        assert_matches(answer, tiny.oracles["b"], tiny.oracles[None])

    def tiers():
        return {d: p.tier for d, p in remote.wait(client.engines[0].places()).items()}

    wait_until(lambda: tiers() == {b: "device", q: "device"})
    assert remote.wait(client.stats()).steps > steps


@pytest.mark.slow
def test_a_pause_holds_every_replica_even_one_that_is_started_again(tiny, remote):
    client, first = remote.client, remote.client.engines[0]
    client.set_paused(True)
    psutil.Process(first.pid).kill()
    remote.until(lambda: client.engines.get(0, first) is not first)
    a = remote.load(tiny.adapters["a"])
    answers = [remote.submit(prompt(9, seed), a) for seed in range(12)]
    assert {index for _, index in client._open.values()} == {0, 1}
    for _ in range(3):  # each engine would have run a step between two answers
        stats = remote.wait(client.stats())
    assert (stats.running, stats.waiting) == (0, 12)
    assert not any(answer.outputs for answer in answers)
    client.set_paused(False)
    remote.finish(*answers)
    for answer in answers:
        assert_matches(answer, tiny.oracles["a"], tiny.oracles[None])


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 1])
def test_a_restarted_replica_sleeps_as_the_others_do(remote, level):
    client, first = remote.client, remote.client.engines[0]
    remote.wait(client.sleep(level))
    if level:
        remote.wait(client.wake(weights=False, pool=True))
        remote.wait(client.sleep(1))
        remote.wait(client.wake(weights=True, pool=False))
    psutil.Process(first.pid).kill()
    remote.until(lambda: client.engines.get(0, first) is not first)
    assert client.engines[0].is_asleep
    remote.wait(client.wake(weights=not level, pool=True))
    assert not client.is_asleep


def test_a_restarted_replica_gets_no_request_until_it_has_its_tokenizer(remote, tmp_path):
    client, first, path = remote.client, remote.client.engines[0], tmp_path / "tokenizer.json"
    remote.wait(client.prepare(str(path), 300))  # there is none yet, which is no error
    os.mkfifo(path)
    psutil.Process(first.pid).kill()
    with remote.wait(asyncio.to_thread(path.open, "w")):  # once the new engine is reading
        served_early = 0 in client.engines
    remote.until(lambda: 0 in client.engines)
    path.unlink()
    assert not served_early
