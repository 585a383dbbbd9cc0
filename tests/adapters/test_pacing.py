"""Paced work gives way to the engine's loop, but never for good."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from manylora.adapters import pacing


@pytest.fixture
def thread(monkeypatch):
    monkeypatch.setattr(pacing, "_TURN", 0)
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_work_waits_for_the_right_of_way_to_end_even_by_an_error(thread, monkeypatch):
    monkeypatch.setattr(pacing, "_LONGEST_PAUSE", 60)
    with pytest.raises(KeyError), pacing.right_of_way():
        work = thread.submit(list, pacing.paced(range(3)))
        assert not wait([work], 0.1).done
        raise KeyError
    assert work.result(30) == [0, 1, 2]


def test_a_loop_that_never_rests_does_not_starve_it(thread):
    with pacing.right_of_way():
        assert thread.submit(list, pacing.paced(range(3))).result(30) == [0, 1, 2]
