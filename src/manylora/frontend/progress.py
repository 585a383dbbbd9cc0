"""Progress of long work: a bar on a terminal or in a notebook, and log lines elsewhere."""

import logging
import time
from typing import Self

import rich.console
import rich.progress

logger = logging.getLogger("manylora")
_QUIET_SECONDS = 2  # short work shows nothing
_LOG_SECONDS = 10


class Progress:
    def __init__(self, what: str, total: int) -> None:
        self._what, self._total = what, total
        self._since = time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def update(self, done: int) -> None:
        waited = time.monotonic() - self._since
        if self._bar is None and waited > _QUIET_SECONDS:
            self._bar = self._show()
        if self._bar is None:
            return
        self._bar.update(self._bar.task_ids[0], completed=done)
        if self._bar.disable and waited > _LOG_SECONDS:
            logger.info("%s: %d of %d", self._what, done, self._total)
            self._since = time.monotonic()

    def _show(self) -> rich.progress.Progress:
        console = rich.console.Console(stderr=True)
        bar = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            rich.progress.MofNCompleteColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        bar.add_task(self._what, total=self._total)
        bar.start()
        return bar
