"""Prefixes that requests share as they arrive, and prefixes that come back from the host.

The simulated device checks that every page which a step reads holds the right tokens.
"""

from contextlib import closing

import pytest

from manylora.spec.messages import Flush
from tests.scheduler import world as world_module
from tests.scheduler.world import CACHES, World

CHATS = [[chat] * 90 for chat in range(8)]


@pytest.mark.parametrize("cache", ["full", "both"])
@pytest.mark.parametrize(("length", "past_last_block"), [(66, 2), (40, 8), (17, 1)])
def test_equal_prompts_that_arrive_together_are_computed_once(cache, length, past_last_block):
    with closing(World(pages=120, host_pages=9, tokens=512, sequences=8, cache=cache)) as world:
        for _ in range(8):
            world.add(None, length, max_tokens=1)
        world.settle()
        assert world.device.computed == length + 7 * past_last_block


def test_a_request_goes_on_alone_when_the_one_that_it_waits_for_is_cancelled():
    with closing(World(pages=40, host_pages=9, tokens=16)) as world:
        first = world.add(None, 66)
        world.add(None, 66)
        world.step()
        world.cancel(first)
        world.settle()
        assert world.seen["length"] == 1


def small_pool(cache, **sizes):
    pages = {"full": 9, "window": 6, "two windows": 10, "both": 18}.get(cache, 16)
    return closing(World(pages=pages, cache=cache, host_prefixes=True, **sizes))


def turn_of_each_chat(world, length):
    """Return the tokens that each one computes."""
    counts = []
    for chat in range(len(CHATS)):
        before = world.device.computed
        world.add(None, length, max_tokens=1, text=chat)
        world.settle()
        counts.append(world.device.computed - before)
    return counts


@pytest.fixture
def chats(monkeypatch):
    monkeypatch.setattr(world_module, "TEXTS", CHATS)


@pytest.mark.parametrize("cache", CACHES)
def test_more_chats_than_the_pool_holds_come_back_from_the_host(chats, cache):
    with small_pool(cache, host_pages=200) as world:
        assert turn_of_each_chat(world, 55) == [55] * 8
        assert turn_of_each_chat(world, 60) == [60 - 48] * 8
        assert world.engine.stats().restored_tokens >= 7 * 48
        world.send(Flush())
        assert turn_of_each_chat(world, 60) == [60] * 8


def test_a_prefix_never_pushes_an_adapter_out_of_the_host_but_gives_way_to_one(chats):
    with small_pool("full", host_pages=7) as world:
        host = world.scheduler.adapters.host
        world.load("c")
        world.settle()
        turn_of_each_chat(world, 55)
        assert host.find("c") and host.free == 0
        world.load("d")
        world.settle()
        assert host.find("c") and host.find("d")


def test_running_requests_go_on_while_a_prefix_comes_back(chats):
    with closing(World(pages=12, host_pages=200, host_prefixes=True)) as world:
        turn_of_each_chat(world, 55)
        running = world.add(None, 1, max_tokens=20, text=7)
        while not world.scheduler.running:
            world.finish_loads()
            world.step()
        returning = world.add(None, 60, text=0)
        for _ in range(25):  # no copy ends meanwhile
            world.step()
        assert running not in world.open and returning in world.open
        world.settle()
        assert world.engine.stats().restored_tokens == 48
