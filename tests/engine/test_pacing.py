"""Paced work gives way to the engine's loop, but never for good."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from manylora.engine import pacing


@pytest.fixture
def thread(monkeypatch):
    monkeypatch.setattr(pacing, "_TURN_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool:
        yield pool


def paced_work(pacer):
    done = []
    for item in range(3):
        pacer.pause()
        done.append(item)
    return done


def test_work_waits_for_a_launch_to_end_even_by_an_error(thread, monkeypatch):
    pacer = pacing.Pacer()
    monkeypatch.setattr(pacing, "_LONGEST_PAUSE_SECONDS", 60)
    with pytest.raises(KeyError), pacer.launching():
        work = thread.submit(paced_work, pacer)
        assert not wait([work], 0.1).done
        raise KeyError
    assert work.result(30) == [0, 1, 2]


def test_a_loop_that_never_rests_does_not_starve_it(thread):
    pacer = pacing.Pacer()
    with pacer.launching():
        assert thread.submit(paced_work, pacer).result(30) == [0, 1, 2]


def test_one_engines_launch_does_not_hold_up_anothers_work(thread, monkeypatch):
    monkeypatch.setattr(pacing, "_LONGEST_PAUSE_SECONDS", 60)
    with pacing.Pacer().launching():
        assert thread.submit(paced_work, pacing.Pacer()).result(30) == [0, 1, 2]


def test_work_pauses_less_often_while_the_loop_sleeps(thread, monkeypatch):
    pauses = []
    monkeypatch.setattr(pacing, "_SLEEPING_TURN_SECONDS", 60)
    monkeypatch.setattr(pacing.time, "sleep", pauses.append)
    pacer = pacing.Pacer()
    with pacer.sleeping():
        paced_work(pacer)
    assert len(pauses) == 1
    paced_work(pacer)
    assert len(pauses) == 4
