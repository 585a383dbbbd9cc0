import logging

from manylora.frontend import progress
from tests.support.deadlines import wait_until


def test_a_start_is_reported_while_it_blocks_and_no_longer(caplog, monkeypatch):
    monkeypatch.setattr(progress, "_STARTING_SECONDS", 0.01)
    with caplog.at_level(logging.INFO, "manylora"), progress.log_while_starting("loading"):
        wait_until(lambda: caplog.text.count("still loading") >= 2)
    assert "manylora-progress" not in [thread.name for thread in progress.threading.enumerate()]
