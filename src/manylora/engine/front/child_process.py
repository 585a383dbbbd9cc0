"""Starts the front's helper processes so that only the front decides when they end.

The *front* is the process that takes requests: the HTTP server, or a program that uses `LLM`. Its
helpers are the engine's processes and those of the sandbox.
"""

import signal
import subprocess
from collections.abc import Sequence
from typing import Any


def start_child(command: Sequence[str | bytes], **options: Any) -> subprocess.Popen[bytes]:
    """`subprocess.Popen`, for a child that SIGTERM and SIGINT never reach.

    systemd stops a service by sending SIGTERM to all of its processes, and the front needs its
    children to finish the open requests. A child inherits this thread's blocked signals, so unlike
    a handler this protects it from its first instruction on. The child must end by itself when its
    standard input closes, which happens however the front ends.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
