"""Images that attend in both directions. The simulated device fails any chunk that splits one."""

from contextlib import closing

import pytest

from tests.scheduler.world import World


def first_output(world, *args, **kwargs):
    _, outputs = world.open[world.add(*args, **kwargs)]
    world.settle()
    return outputs[0]


@pytest.mark.parametrize("attended_keys", [2**62, 10])
def test_an_image_that_fills_a_step_gets_it_while_others_decode(attended_keys):
    with closing(World(pages=30, host_pages=3, tokens=20, attended_keys=attended_keys)) as world:
        decoding = {world.add(None, 2, max_tokens=80) for _ in range(3)}
        request = world.add(None, 45, images=[(2, 22), (24, 44)])
        for _ in range(20):
            world.step()
        assert request not in world.open and decoding <= world.open.keys()
        world.settle()
        assert world.seen["length"] == 4


@pytest.mark.parametrize(
    ("images", "cached"),
    [([(20, 48)], 48), ([(20, 49)], 16), ([(32, 50)], 32), ([(3, 18), (20, 49)], 0)],
)
def test_a_cached_prefix_ends_outside_all_images(images, cached):
    with closing(World(pages=30, host_pages=3)) as world:
        outputs = [first_output(world, None, 52, images=images) for _ in range(2)]
        assert [output.cached_tokens for output in outputs] == [0, cached]


def test_a_window_needs_the_pages_for_a_whole_image():
    """A window of 20 takes three pages for one token, and four for 30 together."""
    with closing(World(pages=3, host_pages=3, cache="window")) as world:
        assert first_output(world, None, 80).failure is None
        refused = first_output(world, None, 80, images=[(35, 65)])
        assert "--pool-size" in refused.failure.message
    with closing(World(pages=4, host_pages=3, cache="window")) as world:
        for text in range(3):
            world.add(None, 80, text=text, images=[(34, 64)])
        world.settle()
        assert world.seen["length"] == 3


def test_the_last_token_of_an_image_is_computed_again_after_a_late_mask():
    with closing(World(pages=9, host_pages=3)) as world:
        world.late.add(world.add(None, 20, images=[(2, 20)]))
        world.step()
        world.masks_arrive()
        world.settle()
        assert world.seen["pauses"] == world.seen["length"] == 1


@pytest.mark.parametrize(
    ("adapter", "late", "image", "message"),
    [
        (None, 0, (2, 23), "a step holds 20. Raise --max-num-batched-tokens to at least 21"),
        ("d", 0, (2, 8), "at a LoRA rank of 64 a step holds 4"),
        ("a", 5, (2, 8), "invocation starts among them"),
        ("d", 8, (2, 8), None),  # before its invocation, an adapter's rank does not count
    ],
)
def test_an_image_that_no_step_holds_is_refused(adapter, late, image, message):
    with closing(World(pages=12, host_pages=9, tokens=20)) as world:
        world.load(adapter or "a")
        world.settle()
        failure = first_output(world, adapter, 30, late=late, images=[image]).failure
        assert failure is None if message is None else message in failure.message
