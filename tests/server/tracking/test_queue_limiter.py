"""Who gets a place in the queue, without a server."""

import pytest
from aiohttp import web

from manylora.server.tracking.queue_limiter import QueueLimiter

LIMIT = 100


def flood(queue, names, limit=LIMIT):
    """Send single sequences until one is refused, and return how many were taken."""
    for taken in range(10 * limit + 2):
        try:
            queue.admit([names], limit)
        except web.HTTPTooManyRequests:
            return taken
    raise AssertionError("the queue has no end")


@pytest.mark.parametrize("limit", [1, 2, 5, LIMIT])
@pytest.mark.parametrize(("first", "second"), [(["a"], ["b"]), ([], ["b"]), (["a"], [])])
def test_one_adapter_gets_the_limit_and_leaves_space_for_another(limit, first, second):
    queue = QueueLimiter()
    assert flood(queue, first, limit) == limit
    assert flood(queue, second, limit) > 0
    assert flood(queue, first, limit) == 0


def test_any_number_of_adapters_get_twice_the_limit_at_most():
    queue = QueueLimiter()
    taken = [flood(queue, [str(number)]) for number in range(50)]
    assert min(taken[:10]) > 0 and sum(taken) == queue.waiting == 2 * LIMIT


def test_a_mix_counts_against_each_member():
    queue = QueueLimiter()
    assert flood(queue, ["a", "b", "c"]) == LIMIT
    for names in (["a"], ["b", "c"], ["c", "new"]):
        assert flood(queue, names) == 0
    assert flood(queue, ["new"]) > 0


def test_one_request_cannot_take_the_reserve_by_naming_many_adapters():
    queue = QueueLimiter()
    flood(queue, ["a"])
    with pytest.raises(web.HTTPTooManyRequests):
        queue.admit([[str(number)] for number in range(LIMIT)], LIMIT)
    assert queue.waiting == LIMIT and list(queue.waiting_by_name) == ["a"]


def test_an_oversize_request_in_an_empty_queue_shuts_out_only_its_adapter():
    queue = QueueLimiter()
    queue.admit([["a"]] * (5 * LIMIT), LIMIT)
    assert flood(queue, ["a"]) == 0 < flood(queue, ["b"]) <= LIMIT // 2


def test_released_places_are_free_again_and_leave_no_names_behind():
    queue = QueueLimiter()
    for _ in range(flood(queue, ["a", "b"])):
        queue.release(["a", "b"])
    assert (queue.waiting, dict(queue.waiting_by_name)) == (0, {})
    assert flood(queue, ["a"]) == LIMIT
