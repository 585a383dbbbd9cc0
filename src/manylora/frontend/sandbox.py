"""Runs what strangers wrote in child processes, where time and memory can be bounded."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from manylora.engine.child_process import start_child

MAX_BYTES = 2**29  # of memory
_PROCESSES = 2


class SandboxError(Exception):
    def __init__(self, message: str, broken: bool = False, repeats: bool = True) -> None:
        super().__init__(message)
        self.broken = broken  # it is no program or overran a bound, rather than refused its input
        self.repeats = repeats  # the same job would fail again


class Sandbox:
    """Calls block, and `threads` are for making them. Processes start when first needed."""

    def __init__(self, module: str, seconds: float) -> None:
        """The module's `work(job, bounds)` returns a text, and takes its risks `with bounds`."""
        self.threads = ThreadPoolExecutor(_PROCESSES, "manylora-sandbox")
        self._module, self._seconds = module, seconds
        self._turns = threading.Semaphore(_PROCESSES)
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = False

    def run(self, job: dict[str, Any]) -> str:
        try:
            line = json.dumps(job).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise SandboxError(f"it takes only what JSON can hold: {error}") from None
        with self._turns:
            reply = self._ask(line)
        if "text" not in reply:
            raise SandboxError(reply["error"], reply["broken"])
        return reply["text"]

    def close(self) -> None:
        self._closed = True
        self.threads.shutdown(wait=False)
        with suppress(IndexError):
            while True:
                _end(self._idle.pop())

    def _ask(self, line: bytes) -> dict[str, Any]:
        process = self._process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(line)
            process.stdin.flush()
        if not (reply := process.stdout.readline()).endswith(b"\n"):
            if (status := _end(process, kill=False)) == -signal.SIGPROF:
                raise SandboxError(f"it ran for more than {self._seconds:g} seconds.", True)
            ended = f"the process that ran it ended with status {status}."
            raise SandboxError(ended, True, repeats=False)
        self._idle.append(process)
        if self._closed:
            self.close()
        return json.loads(reply)

    def _process(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        return _start(self._module, str(self._seconds))


def _start(*arguments: str) -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(filter(None, sys.path))
    return start_child(
        [sys.executable, "-P", "-m", __name__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the front; this ends with its stdin
        env=os.environ | {"PYTHONPATH": paths, "TRANSFORMERS_VERBOSITY": "error"},
    )


def _end(process: subprocess.Popen[bytes], kill: bool = True) -> int:
    if kill:
        process.kill()
    with suppress(BrokenPipeError), process:  # closes the pipes
        pass
    return process.wait()


class Bounds:
    """On processor time and on further memory, in the child."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._before = resource.getrlimit(resource.RLIMIT_AS)

    def __enter__(self) -> None:
        if (usage := Path("/proc/self/statm")).exists():  # only Linux enforces this limit
            limit = int(usage.read_text().split()[0]) * resource.getpagesize() + MAX_BYTES
            with suppress(ValueError):  # a lower one is in force
                resource.setrlimit(resource.RLIMIT_AS, (limit, self._before[1]))
        # With no handler the signal ends the process, even in the middle of one long C call.
        signal.setitimer(signal.ITIMER_PROF, self._seconds)

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, self._before)


def _serve(module: str, seconds: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # unneeded, and seconds to import
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    work, bounds = import_module(module).work, Bounds(float(seconds))
    for line in sys.stdin.buffer:
        reply: dict[str, Any]
        try:
            reply = {"text": work(json.loads(line), bounds)}
        except MemoryError:
            reply = {"error": f"it took more than {MAX_BYTES >> 20} MiB.", "broken": True}
        except Exception as error:  # a job is a program, and may raise anything
            reply = {"error": f"{error!s:.500}", "broken": getattr(error, "broken", False)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
