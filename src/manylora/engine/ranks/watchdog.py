"""Threads that end an engine when one of its ranks has died, is frozen or is stuck.

They count their own sleeps and do not read a clock. Otherwise a process that was itself suspended
for a while would wake up and blame the others.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from manylora.engine.wire import BEAT_SECONDS, SILENCE_SECONDS
from manylora.parallel.connections import RankConnections

EndEngine = Callable[[str], NoReturn]  # it takes the reason


def exchange_heartbeats(
    connection: Connection, peer: str, end: EndEngine, timeout: int = SILENCE_SECONDS
) -> NoReturn:
    """Send heartbeats to another rank, and call `end` once its heartbeats stop.

    Both ends of the connection call this. `peer` names the other one in the reason.
    """
    silent_seconds = 0.0
    with suppress(OSError, EOFError):
        while silent_seconds < timeout:
            connection.send_bytes(b"")
            time.sleep(BEAT_SECONDS)
            silent_seconds += BEAT_SECONDS
            while connection.poll():
                connection.recv_bytes()
                silent_seconds = 0
        end(f"{peer} has been silent for {timeout} seconds.")
    end(f"{peer} has died; see its log.")


def watch_followers(connections: RankConnections, end: EndEngine) -> None:
    """On rank 0: call `end` if another rank dies or falls silent."""
    for rank, connection in enumerate(connections.connect("heartbeat"), 1):
        arguments = (connection, f"rank {rank}", end)
        threading.Thread(target=exchange_heartbeats, args=arguments, daemon=True).start()


def watch_steps(waiting_since: Callable[[], float | None], end: EndEngine) -> None:
    """Call `end` if a step hangs although every process is alive.

    `waiting_since` returns the time at which the present wait began, or None between waits. On a
    GPU a wait is a whole step. On a CPU, where a sound step may be long, it is one for other ranks.
    """

    def watch() -> None:
        previous = None
        waited_seconds = 0.0
        while waited_seconds < SILENCE_SECONDS:
            time.sleep(BEAT_SECONDS)
            current = waiting_since()
            if current is not None and current == previous:
                waited_seconds += BEAT_SECONDS
            else:
                waited_seconds = 0
            previous = current
        end(f"a rank or its device is stuck: a step has waited for {SILENCE_SECONDS} seconds.")

    threading.Thread(target=watch, daemon=True).start()
