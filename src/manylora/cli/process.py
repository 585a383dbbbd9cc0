"""A command's process: its log, its signals and its exit status."""

import asyncio
import logging
import os
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import uvloop

from manylora.spec.errors import ManyloraError

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T], status_on_sigterm: int = 128 + signal.SIGTERM) -> T:
    """Return what `work` returns. An error or a signal ends the process, once `work` has tidied.

    A signal cancels `work`, and is the argument of that `CancelledError`.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("manylora")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    sys.setswitchinterval(0.0005)  # how long a thread that reads an adapter can hold up the loop
    with suppress(ValueError, OSError):  # each client takes a file, and 1,024 is a common default
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    statuses: list[int] = []

    def stop(cause: signal.Signals, status: int) -> None:
        if statuses:  # asked twice; the engine ends when this process does
            _exit(status)
        statuses.append(status)
        task.cancel(cause)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        loop = runner.get_loop()
        task = loop.create_task(work)
        loop.add_signal_handler(signal.SIGINT, stop, signal.SIGINT, 128 + signal.SIGINT)
        loop.add_signal_handler(signal.SIGTERM, stop, signal.SIGTERM, status_on_sigterm)
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            _exit(statuses[0])
        except ManyloraError as error:
            print(f"Error: {error}", file=sys.stderr)
            _exit(1)


def _exit(status: int) -> NoReturn:
    """Python's own exit would wait for threads that download or read, and cannot be cancelled."""
    sys.stderr.flush()
    os._exit(status)
