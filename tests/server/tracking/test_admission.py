"""Who gets a place in the queue, without a server."""

import pytest
from aiohttp import web

from manylora.server.tracking.admission import Admission

LIMIT = 100


def flood(admission, names, limit=LIMIT):
    """Send single sequences until one is refused, and return how many were taken."""
    for taken in range(10 * limit + 2):
        try:
            admission.admit([names], limit)
        except web.HTTPTooManyRequests:
            return taken
    raise AssertionError("the queue has no end")


@pytest.mark.parametrize("limit", [1, 2, 5, LIMIT])
@pytest.mark.parametrize(("first", "second"), [(["a"], ["b"]), ([], ["b"]), (["a"], [])])
def test_one_adapter_gets_the_limit_and_leaves_space_for_another(limit, first, second):
    admission = Admission()
    assert flood(admission, first, limit) == limit
    assert flood(admission, second, limit) > 0
    assert flood(admission, first, limit) == 0


def test_any_number_of_adapters_get_twice_the_limit_at_most():
    admission = Admission()
    taken = [flood(admission, [str(number)]) for number in range(50)]
    assert min(taken[:10]) > 0 and sum(taken) == admission.waiting == 2 * LIMIT


def test_a_mix_counts_against_each_member():
    admission = Admission()
    assert flood(admission, ["a", "b", "c"]) == LIMIT
    for names in (["a"], ["b", "c"], ["c", "new"]):
        assert flood(admission, names) == 0
    assert flood(admission, ["new"]) > 0


def test_one_request_cannot_take_the_reserve_by_naming_many_adapters():
    admission = Admission()
    flood(admission, ["a"])
    with pytest.raises(web.HTTPTooManyRequests):
        admission.admit([[str(number)] for number in range(LIMIT)], LIMIT)
    assert admission.waiting == LIMIT and list(admission.waiting_by_name) == ["a"]


def test_an_oversize_request_in_an_empty_queue_shuts_out_only_its_adapter():
    admission = Admission()
    admission.admit([["a"]] * (5 * LIMIT), LIMIT)
    assert flood(admission, ["a"]) == 0 < flood(admission, ["b"]) <= LIMIT // 2


def test_released_places_are_free_again_and_leave_no_names_behind():
    admission = Admission()
    for _ in range(flood(admission, ["a", "b"])):
        admission.release(["a", "b"])
    assert (admission.waiting, dict(admission.waiting_by_name)) == (0, {})
    assert flood(admission, ["a"]) == LIMIT
