"""Where snapshots of a recurrent state are taken, and what they save.

The simulated device checks in every step that a state has taken in each token exactly once.
"""

from contextlib import closing

import pytest

from tests.scheduler import world as world_module
from tests.scheduler.world import TEXTS, World


@pytest.fixture
def world():
    with closing(World(pages=80, host_pages=9, tokens=24, sequences=8, cache="hybrid")) as world:
        yield world


def computed_by(world, *args, **request):
    before = world.device.computed
    world.add(*args, **request)
    world.settle()
    return world.device.computed - before


def test_a_second_turn_computes_little_more_than_its_new_tokens(world, monkeypatch):
    sequence = world.scheduler.open[world.add(None, 30, max_tokens=40)]
    world.settle()
    monkeypatch.setattr(world_module, "TEXTS", [sequence.tokens + [1] * 10])
    assert computed_by(world, None, 80, max_tokens=1) == 80 - 64


def test_a_turn_that_rewrites_the_end_of_the_last_prompt_still_hits(world, monkeypatch):
    computed_by(world, None, 50)
    monkeypatch.setattr(world_module, "TEXTS", [TEXTS[0][:46] + [1] * 10])
    assert computed_by(world, None, 56, max_tokens=1) == 56 - 32


def test_an_answer_leaves_one_snapshot_however_long_it_is(world):
    computed_by(world, None, 30, max_tokens=59)
    snapshots = [block for block in world.scheduler.pools[0].idle() if len(block.pages) == 2]
    assert len(snapshots) == 2  # the other is the prompt's


def test_snapshots_know_their_adapter(world):
    for digest in "ab":
        world.load(digest)
    world.settle()
    counts = [computed_by(world, adapter, 40, max_tokens=1) for adapter in ("a", "b", None, "a")]
    assert counts == [40, 40, 40, 8]


@pytest.mark.parametrize("steps_between", [0, 1, 2, 3, 20])
def test_a_shared_system_prompt_is_computed_at_most_twice(world, monkeypatch, steps_between):
    system, own = 48, 30
    monkeypatch.setattr(world_module, "TEXTS", [TEXTS[0][:system] + [i] * own for i in range(12)])
    for text in range(12):
        world.add(None, system + own, max_tokens=1, text=text)
        for _ in range(steps_between):
            world.step()
    world.settle()
    assert world.device.computed <= 2 * system + 12 * own


def test_a_late_mask_at_any_token_advances_the_state_once(world):
    request = world.add(None, 30, max_tokens=40, constrained=True)
    for _ in range(60):
        world.late.add(request)
        world.step()
        world.masks_arrive()
        world.step()
    world.settle()
    assert world.seen["pauses"] >= 39 and world.seen["length"] == 1
