"""Starts a server as a process of its own, waits until it answers, and ends it."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import aiohttp
import psutil

from benchmarks.versus.sides import Launch
from manylora.spec.errors import ManyloraError

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 30
_LOG_TAIL_CHARACTERS = 2500


class Server:
    """Making one starts it. Use it in `with`, which ends it."""

    def __init__(self, program: Sequence[str], model: Path, launch: Launch, log: Path) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        self._has_ended = False
        self.url = f"http://{_HOST}:{port}"
        self._log = log
        self._began = time.perf_counter()
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*program, model, "--host", _HOST, "--port", str(port), *launch.flags],
                env=os.environ | launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    async def ready(self, timeout: float) -> float:
        """Wait until it is healthy, and return the seconds since its start."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
            while time.perf_counter() - self._began < timeout:
                if self._process.poll() is not None:
                    raise ManyloraError(f"the server ended with status {self._process.returncode}.")
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"{self.url}/health") as reply:
                        if reply.status == 200:
                            return time.perf_counter() - self._began
                await asyncio.sleep(_POLL_SECONDS)
        raise ManyloraError(f"the server did not start in {timeout:.0f} s.")

    def cpu_seconds(self) -> float:
        """The processor time of its HTTP process so far, without that of its engine."""
        times = psutil.Process(self._process.pid).cpu_times()
        return times.user + times.system

    def log_tail(self) -> str:
        """The log's errors, or else its end. vLLM's ends with tracebacks that hide the cause."""
        text = self._log.read_text(errors="replace")
        errors = "\n".join(line for line in text.splitlines() if " ERROR " in line)
        return f"From {self._log}:\n{(errors or text)[-_LOG_TAIL_CHARACTERS:]}"

    def end(self) -> None:
        """Kill it with all its processes, and wait until they have given back their memory."""
        if self._has_ended:
            return
        self._has_ended = True
        family = []
        if self._process.poll() is None:
            family = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in family:  # manylora's engine is in a group of its own
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        deadline = time.perf_counter() + _EXIT_SECONDS
        while any(map(_holds_memory, family)) and time.perf_counter() < deadline:
            time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    """A zombie that is down to one thread has let go of everything, and may never be reaped."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
