"""A command's process: its event loop, its signals and its exit status."""

import asyncio
import logging
import os
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn, TypeVar

import uvloop

from manylora.cli.log_formats import LogFormat, log_to_stderr
from manylora.frontend.progress import log_while_starting
from manylora.spec.errors import ManyloraError

T = TypeVar("T")
logger = logging.getLogger("manylora")


def run(
    work: Coroutine[Any, Any, T],
    model: str | None = None,
    status_on_sigterm: int = 128 + signal.SIGTERM,
    log_format: LogFormat = "text",
) -> T:
    """Run `work` on an event loop and return its result.

    If `work` starts a `model`, the log says so at once. A `ManyloraError` or a signal ends the
    process, once `work` has cleaned up: the signal cancels `work`, and is the argument of that
    `CancelledError`. A server passes 0 as `status_on_sigterm`, since SIGTERM is its normal end.
    """
    log_to_stderr(log_format)
    # A thread that reads an adapter can hold the GIL against the event loop for this long.
    sys.setswitchinterval(0.0005)
    _raise_open_file_limit()
    exit_status: int | None = None

    def stop(cause: signal.Signals, status: int) -> None:
        nonlocal exit_status
        if exit_status is None:
            exit_status = status
            task.cancel(cause)
        elif cause == signal.SIGINT:
            # Ctrl-C during the clean-up ends it. A second SIGTERM must not: when all processes of
            # a service get one, a launcher such as torchrun also passes its own on to this one.
            _exit(status)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        loop = runner.get_loop()
        task = loop.create_task(work)
        loop.add_signal_handler(signal.SIGINT, stop, signal.SIGINT, 128 + signal.SIGINT)
        loop.add_signal_handler(signal.SIGTERM, stop, signal.SIGTERM, status_on_sigterm)
        if model is not None:
            logger.info("manylora %s is starting %r", version("manylora"), model)
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            _exit(1 if exit_status is None else exit_status)
        except ManyloraError as error:
            if log_format == "json":
                logger.critical("%s", error)
            else:
                print(f"Error: {error}", file=sys.stderr)
            _exit(1)


async def import_frontend() -> None:
    """Import the frontend, and with it torch, which takes seconds.

    It happens in a thread, so that a signal still ends the process meanwhile.
    """
    with log_while_starting("importing torch"):
        await asyncio.to_thread(import_module, "manylora.frontend.frontend")
    from manylora.runner.placement import limit_threads

    limit_threads()  # this process too uses torch, to convert adapters


def _raise_open_file_limit() -> None:
    """Each client takes a file descriptor, and a soft limit of 1,024 is a common default."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _exit(status: int) -> NoReturn:
    """End the process now, and with it the engine.

    Python's own exit would wait for threads that download or read, which cannot be cancelled.
    """
    sys.stderr.flush()
    os._exit(status)
