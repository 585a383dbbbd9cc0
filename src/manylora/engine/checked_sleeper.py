"""Keeps a rank from waking with other base weights than it started with.

A sleep of level 2 drops the weights, and waking reads the checkpoint again. Had its files been
overwritten meanwhile, the same requests and adapters would silently get other answers.
"""

from manylora.checkpoint.identity import CheckpointIdentity
from manylora.runner.runner import Runner
from manylora.runner.sleep import Sleeper


class CheckedSleeper(Sleeper):
    """A `Sleeper` that refuses changed files as it does unreadable ones, so all ranks sleep on."""

    def __init__(self, runner: Runner, checkpoint: CheckpointIdentity | None) -> None:
        super().__init__(runner)
        self._checkpoint = checkpoint

    def _take_back_weights(self) -> None:
        if self._checkpoint is None or self._weights_level < 2:
            super()._take_back_weights()
            return
        self._checkpoint.check()
        super()._take_back_weights()
        self._checkpoint.check()  # a file may have been overwritten while it was read
