"""Chosen orders of events: loads and copies, failures, fairness and pins."""

from contextlib import closing
from functools import partial

import pytest

from tests.scheduler.simulation import named_pages
from tests.scheduler.world import World
from tests.support.deadlines import until


@pytest.fixture
def world():
    with closing(World(pages=12, host_pages=3)) as world:
        yield world


def test_a_load_that_waits_for_a_copy_goes_on_when_the_copy_is_the_last_work(world):
    world.load("c")
    world.settle()
    request = world.add("c", 5)
    world.step()
    world.cancel(request)
    world.load("d")
    world.threads.finish(0)
    world.step()
    world.settle()
    assert world.scheduler.adapters.host.find("d")


def test_an_adapter_unloaded_during_its_copy_is_freed_after_it(world):
    world.load("c")
    world.settle()
    request = world.add("c", 5)
    world.step()
    world.cancel(request)
    world.unload("c")
    world.step()
    assert world.engine.stats().adapter_pages == 3
    world.check_empty()


def test_a_prompt_that_is_preempted_while_it_is_scored_is_scored_once():
    with closing(World(pages=6, host_pages=3, tokens=3)) as world:
        world.add(None, 2, max_tokens=40)
        world.add(None, 65, text=2, scored=True)
        world.settle()
        assert world.scheduler.preemptions and world.seen["length"] == 2


def test_others_run_while_an_adapter_is_read_or_copied(world):
    for digest in "cd":
        world.load(digest)
    world.settle()
    slow = {world.add("c", 5), world.add("d", 5)}
    world.add(None, 20, max_tokens=10)
    for _ in range(12):
        world.step()
    assert world.fetches == ["c"] and world.host_cache.copies
    assert set(world.open) == slow


def test_a_failure_takes_its_pages_out_of_the_cache(world):
    request = world.add(None, 40, max_tokens=20)
    for _ in range(3):
        world.step()
    pages = named_pages(world.device.steps[0].plan.chunks[0])
    assert [block.pages[0] for block in world.scheduler.pools[0]._published.values()] == pages[:2]
    world.device.overflowing.add(request)
    world.settle()
    assert world.seen["generation"] == 1
    assert world.scheduler.pools[0].free == 12


def steps_until_ended(world, request, meanwhile=lambda: None):
    for steps in range(400):
        if request not in world.open:
            return steps
        meanwhile()
        world.step()
        world.finish_loads()
    raise AssertionError("it starves")


@pytest.mark.parametrize(
    ("pages", "sequences", "floods"),
    [(40, 4, ["a"]), (16, 8, ["a"]), (40, 4, ["a", None]), (60, 8, ["d"])],
    ids=["slots", "pages", "two floods", "ranks"],
)
def test_a_cold_adapter_is_served_soon_behind_floods_of_long_answers(pages, sequences, floods):
    with closing(World(pages, host_pages=3, sequences=sequences)) as world:
        for digest in ("c", floods[0]):  # the second pushes the first out of the host cache
            world.load(digest)
            world.settle()
        for flood in floods * 100:
            world.add(flood, 17, max_tokens=None)
        for _ in range(5):
            world.step()
            while world.host_cache.copies:
                world.host_cache.finish()
        steps = steps_until_ended(world, world.add("c", 17), lambda: world.add(floods[0], 17))
        assert steps < 16 * len(floods) + 16  # the flood's answers have 73 tokens
        assert world.seen["fetches"] == 1


def test_adapters_get_equal_tokens_however_many_requests_they_send():
    with closing(World(pages=40, host_pages=9, sequences=2)) as world:
        for digest in "ab":
            world.load(digest)
        world.settle()
        short = [world.add("a", 15, max_tokens=5, salt=str(i)) for i in range(100)]
        long = [world.add("b", 65, max_tokens=15, salt=str(i)) for i in range(10)]
        steps_until_ended(world, long[-1])
        assert 34 <= sum(request not in world.open for request in short) <= 46  # 80 tokens to 20


def test_a_flood_on_the_base_model_does_not_starve_an_adapter_that_was_served_much():
    with closing(World(pages=40, host_pages=9, sequences=1)) as world:
        world.load("a")
        world.settle()
        first, second = (world.add("a", 65, salt=salt) for salt in "xy")
        steps_until_ended(world, world.add("a", 1), lambda: world.add(None, 15))
        assert first not in world.open and second not in world.open


def test_a_pinned_adapter_stays_while_others_come_and_go():
    with closing(World(pages=7, host_pages=9)) as world:
        for digest in "bcd":
            world.load(digest)
        world.settle()
        world.pin("b", True)
        world.pin("c", True)  # both would be more than half of the pool
        for digest in "cdcd":
            world.add(digest, 17)
            world.settle()
            assert world.scheduler.pools[0].find("b")
        assert (world.seen["pins"], world.seen["refused pins"], world.seen["length"]) == (1, 1, 4)
        world.check_empty()


@pytest.mark.parametrize("adapter", ["a", None])
def test_a_short_prompt_does_not_wait_for_long_ones(adapter):
    with closing(World(pages=60, host_pages=9, tokens=8, sequences=8)) as world:
        world.load("a")
        world.settle()
        long = [world.add(None, 85, salt=str(i)) for i in range(4)]
        world.step()
        assert steps_until_ended(world, world.add(adapter, 3, text=2)) <= 4
        assert set(long) <= set(world.open)


def test_a_later_turn_of_a_chat_counts_as_short():
    with closing(World(pages=60, host_pages=9, tokens=8, sequences=8)) as world:
        world.add(None, 81)
        world.settle()
        world.add(None, 85, text=2)
        world.step()
        assert steps_until_ended(world, world.add(None, 83)) <= 4


def test_short_prompts_leave_a_long_one_half_of_each_step():
    with closing(World(pages=60, host_pages=9, tokens=8, sequences=8)) as world:
        long = [world.add(None, 80, max_tokens=1, salt=salt) for salt in "xy"]
        flood = partial(world.add, None, 3, max_tokens=1, text=2)
        assert steps_until_ended(world, long[1], flood) <= 2 * 80 / 4 + 4


def test_chunks_shrink_as_the_context_grows():
    with closing(World(pages=60, host_pages=9, tokens=16, attended_keys=100)) as world:
        world.add(None, 1, max_tokens=80, text=2)
        world.add(None, 85)
        counts = {}
        for _ in until(lambda: len(world.open) != 2):
            world.step()
            counts |= {c.start: c.count for s in world.device.steps for c in s.plan.chunks[1:]}
        assert counts[0] == 15
        assert {count for start, count in counts.items() if 50 <= start < 80} == {2}


def test_mixes_share_the_turns_of_their_members():
    with closing(World(pages=40, host_pages=9, sequences=1)) as world:
        for digest in "abc":
            world.load(digest)
        world.settle()
        mixes = ["a", "ab", "b"] * 20
        flood = [world.add(mix, 15, weight=1 + i / 1000) for i, mix in enumerate(mixes)]
        other = [world.add("c", 15) for _ in range(5)]
        steps_until_ended(world, other[-1])
        assert sum(request not in world.open for request in flood) <= 2 * len(other)


def test_a_window_serves_a_sequence_far_longer_than_the_pool():
    with closing(World(pages=3, host_pages=3, cache="window")) as world:
        world.add(None, 65, max_tokens=None)
        world.settle()
        assert world.seen["longer than the pool"] == 1 and not world.scheduler.preemptions


def test_a_prefix_is_a_hit_only_as_far_as_its_window_is_cached():
    with closing(World(pages=40, host_pages=3, cache="both")) as world:
        world.add(None, 81)
        world.settle()
        pool, cached = world.scheduler.pools[0], []
        for evicted in (0, 4, 3):  # the window of 17 tokens reaches one block back
            request = world.add(None, 81, max_tokens=0)
            sequence = world.scheduler.open[request]
            pool.withdraw(pool.find(sequence.block_hashes[evicted] + b"\0"))
            cached.append(world.scheduler.kv_cache.find_prefix(sequence, 0).tokens)
            world.cancel(request)
        assert cached == [80, 64, 48]


def test_an_unloaded_adapter_cannot_be_pinned_while_its_last_request_runs(world):
    world.load("a")
    world.settle()
    world.add("a", 5)
    world.unload("a")
    world.pin("a", True)
    world.check_empty()
    assert world.seen["refused pins"] == 1
