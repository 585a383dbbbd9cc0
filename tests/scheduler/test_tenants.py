"""The engine's queue is fair between tenants first, and between a tenant's adapters second."""

from collections import Counter
from contextlib import closing

import pytest

from manylora.scheduler.fair_queue import FairQueue
from manylora.scheduler.sequence import Sequence
from manylora.spec.messages import Request
from manylora.spec.sampling import Sampling
from tests.scheduler.world import World
from tests.support.deadlines import until


@pytest.fixture
def world():
    with closing(World(pages=60, host_pages=12, sequences=3)) as world:
        for digest in "abc":
            world.load(digest)
        world.settle()
        yield world


def flood(world, tenant, adapters, count=90, max_tokens=5, **fields):
    """Returns the tenant and the adapter of each request, by its id."""
    sent = {}
    for i in range(count):
        adapter = adapters[i % len(adapters)]
        salt = f"{tenant}{i}"
        sent[world.add(adapter, 15, max_tokens, salt=salt, tenant=tenant, **fields)] = (
            tenant,
            adapter,
        )
    return sent


def first_to_end(world, sent, count):
    for _ in until(lambda: len(sent.keys() - world.open.keys()) >= count):
        world.step()
        while world.host_cache.copies:
            world.host_cache.finish()
    return [sent[id] for id in sent.keys() - world.open.keys()]


def test_neither_many_adapters_nor_a_priority_buy_a_larger_share(world):
    sent = flood(world, "many", ["a", "b", "c"], priority=-9) | flood(world, "one", [None])
    ended = Counter(first_to_end(world, sent, 60))
    assert 28 <= ended["one", None] <= 32
    assert all(8 <= ended["many", adapter] <= 12 for adapter in "abc")


def test_shares_follow_the_weights(world):
    sent = flood(world, "light", ["a"]) | flood(world, "heavy", ["a"], tenant_weight=3)
    assert 43 <= Counter(first_to_end(world, sent, 60))["heavy", "a"] <= 48


def test_a_quiet_tenant_banks_no_credit(world):
    world.add("b", 2, max_tokens=None, tenant="quiet")  # open all the while, but hardly served
    busy = flood(world, "busy", ["a"], max_tokens=1)
    first_to_end(world, busy, 50)
    sent = {id: busy[id] for id in busy.keys() & world.open.keys()}
    sent |= flood(world, "quiet", ["b"], max_tokens=1)
    assert Counter(first_to_end(world, sent, 20))["busy", "a"] >= 8


def test_long_answers_on_many_adapters_do_not_shut_a_tenant_out(world):
    long = flood(world, "many", ["a", "b", "c"], count=9, max_tokens=None)
    for _ in range(5):
        world.step()
    late = flood(world, "late", [None], count=1)
    assert first_to_end(world, late | long, 1) == [("late", None)]


def test_a_tenants_idle_adapter_preempts_no_other_tenant(world):
    others = flood(world, "other", [None], count=2, max_tokens=None)
    own = flood(world, "own", ["a"], count=1, max_tokens=None)
    for _ in range(5):
        world.step()
    first_to_end(world, others | own | flood(world, "own", ["b"], count=1), 1)
    assert world.scheduler.preemptions == 0


def test_a_tenant_that_overtakes_puts_no_newcomer_behind():
    queue = FairQueue()

    def add(tenant, weight=1.0):
        request = Request(
            id=len(queue), prompt=[1] * 10, sampling=Sampling(), tenant=tenant, tenant_weight=weight
        )
        sequence = Sequence(request, max_model_len=20, random_seed=0)
        queue.add(sequence)
        return sequence

    for _ in range(20):
        add("busy")
    # Short prompts and cached adapters start out of turn, however much their tenant has had.
    for overtaker in [add("light", weight=0.001) for _ in range(2)]:
        queue.start(overtaker)
        queue.charge(overtaker, 10)
    late = add("late")
    assert list(queue).index(late) <= 1
