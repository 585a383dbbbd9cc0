"""Progress of long work: a bar on a terminal or in a notebook, and log lines elsewhere."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import rich.console
import rich.progress

logger = logging.getLogger("manylora")
_QUIET_SECONDS = 2  # work that is shorter shows no bar
_LOG_SECONDS = 10  # between two log lines that stand in for a bar
_STARTING_SECONDS = 4  # the longest that the log stays silent during a start


@contextmanager
def log_while_starting(activity: str) -> Iterator[None]:
    """Log a line every few seconds until the block ends, so that a slow start is never silent.

    The lines come from a thread, because the work may block the event loop.
    """
    began = time.monotonic()
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(_STARTING_SECONDS):
            logger.info("still %s (%.0f s)", activity, time.monotonic() - began)

    thread = threading.Thread(target=report, name="manylora-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class Progress:
    """A progress bar, as a context manager. It appears only if the work takes long.

    Without a `total`, the bar shows the time that has passed, and nothing is logged in its place.
    """

    def __init__(self, activity: str, total: int | None = None) -> None:
        self._activity = activity
        self._total = total
        self._since = time.monotonic()  # the start, and later the last log line
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def update(self, done: int = 0) -> None:
        """Say how much is done. Call it regularly, since only this call makes the bar appear."""
        waited = time.monotonic() - self._since
        if self._bar is None and waited > _QUIET_SECONDS:
            self._bar = self._start_bar()
        if self._bar is None:
            return
        self._bar.update(self._bar.task_ids[0], completed=done)
        if self._bar.disable and self._total is not None and waited > _LOG_SECONDS:
            logger.info("%s: %d of %d", self._activity, done, self._total)
            self._since = time.monotonic()

    def _start_bar(self) -> rich.progress.Progress:
        console = rich.console.Console(stderr=True)
        last_column: rich.progress.ProgressColumn = rich.progress.MofNCompleteColumn()
        if self._total is None:
            last_column = rich.progress.TimeElapsedColumn()
        bar = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            last_column,
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        bar.add_task(self._activity, total=self._total)
        bar.start()
        return bar
