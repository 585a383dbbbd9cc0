"""Runs programs that users wrote, such as chat templates and grammars, in child processes.

There their processor time and memory can be bounded, and a crash harms nobody else. A child
imports one module and calls its `work(job, bounds)` for each line of JSON on its standard input.
It replies with one line: the text that `work` returned, or the fields of a `SandboxError`.
The limits hold only where `work` applies its `bounds`, so it can load what it needs before that.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from manylora.engine.front.child_process import start_child
from manylora.engine.shortest_first import start_thread

MAX_BYTES = 2**29  # of memory that one job may add
PROCESSES = 2  # for each `Sandbox`
_OUT_OF_MEMORY = f"it took more than {MAX_BYTES >> 20} MiB."


class SandboxError(Exception):
    def __init__(
        self, message: str, broken: bool = False, repeats: bool = True, timed_out: bool = False
    ) -> None:
        super().__init__(message)
        #: The program is invalid or overran a bound, as opposed to refusing this one input.
        self.broken = broken
        #: The same job would fail again, so the failure may be cached.
        self.repeats = repeats
        #: It ran out of processor time. A grammar is then tried again with a longer limit.
        self.timed_out = timed_out


class Sandbox:
    """A few child processes, which start when first needed and are replaced when they die."""

    def __init__(self, module: str, seconds: float) -> None:
        """`module` has the function `work`. `seconds` is the processor time for one job."""
        #: `run` blocks, so an event loop calls it in these threads.
        self.threads = ThreadPoolExecutor(PROCESSES, "manylora-sandbox")
        self._module = module
        self._seconds = seconds
        self._free_processes = threading.Semaphore(PROCESSES)
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = False

    def run(self, job: dict[str, Any]) -> str:
        """Wait for a process, and return its text for the job. Raises `SandboxError`."""
        try:
            line = json.dumps(job).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise SandboxError(f"it takes only what JSON can hold: {error}") from None
        with self._free_processes:
            reply = self._exchange(line)
        return _decode_reply(reply)

    def close(self) -> None:
        """End the idle processes now, and the busy ones when they have replied."""
        self._closed = True
        self.threads.shutdown(wait=False)
        while (process := self._pop_idle()) is not None:
            process.kill()
            _reap(process)

    def _exchange(self, line: bytes) -> bytes:
        """Send a line to a process, and read its reply."""
        process = self._take_process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):  # the missing reply shows that the process has died
            process.stdin.write(line)
            process.stdin.flush()
        reply = process.stdout.readline()
        if not reply.endswith(b"\n"):
            raise _cause_of_death(_reap(process), self._seconds)
        self._idle.append(process)
        if self._closed:
            self.close()
        return reply

    def _take_process(self) -> subprocess.Popen[bytes]:
        """An idle process that is still alive, or else a new one."""
        while (process := self._pop_idle()) is not None:
            if process.poll() is None:
                return process
            _reap(process)
        import_paths = os.pathsep.join(filter(None, sys.path))
        return start_child(
            [sys.executable, "-P", "-m", __name__, self._module, str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent; the child ends with its stdin
            env=os.environ | {"PYTHONPATH": import_paths, "TRANSFORMERS_VERBOSITY": "error"},
        )

    def _pop_idle(self) -> subprocess.Popen[bytes] | None:
        try:
            return self._idle.pop()  # atomic, where a test for emptiness before it would race
        except IndexError:
            return None


def _reap(process: subprocess.Popen[bytes]) -> int:
    """Close the pipes of a process that is ending, and return its exit status."""
    with suppress(BrokenPipeError), process:
        pass
    return process.wait()


def _cause_of_death(status: int, seconds: float) -> SandboxError:
    """Explain the exit status of a process that ended without a reply."""
    if status == -signal.SIGPROF:
        message = f"it ran for more than {seconds:g} seconds."
        return SandboxError(message, broken=True, timed_out=True)
    if status == -signal.SIGABRT:  # how Rust code ends when an allocation fails
        return SandboxError(_OUT_OF_MEMORY, broken=True)
    if status == -signal.SIGSEGV:  # how native code ends when its stack overflows
        return SandboxError("it is nested too deeply, or has too long a chain.", broken=True)
    message = f"the process that ran it ended with status {status}."
    return SandboxError(message, broken=True, repeats=False)


def _encode_reply(work: Callable[[], str]) -> str:
    """Call `work`, and put its text or its failure into one line of JSON."""
    try:
        return json.dumps({"text": work()})
    except MemoryError:
        return json.dumps({"message": _OUT_OF_MEMORY, "broken": True})
    except Exception as error:  # a job is a program, and may raise anything
        # Not `isinstance`: in a child this module is loaded twice, once as `__main__`.
        flags = ("broken", "repeats", "timed_out")
        fields = {flag: getattr(error, flag) for flag in flags if hasattr(error, flag)}
        return json.dumps({"message": f"{error!s:.500}", **fields})


def _decode_reply(line: str | bytes) -> str:
    reply = json.loads(line)
    if "text" not in reply:
        raise SandboxError(**reply)
    return reply["text"]


class Bounds:
    """In the child, limits the processor time and the further memory of a `with` block."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._memory_limits = resource.getrlimit(resource.RLIMIT_AS)  # soft and hard

    def __enter__(self) -> None:
        usage = Path("/proc/self/statm")
        if usage.exists():  # only Linux enforces a limit on memory
            mapped_bytes = int(usage.read_text().split()[0]) * resource.getpagesize()
            hard_limit = self._memory_limits[1]
            with suppress(ValueError):  # a lower hard limit is in force
                resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MAX_BYTES, hard_limit))
        # With no handler the signal ends the process, even in the middle of one long C call.
        signal.setitimer(signal.ITIMER_PROF, self._seconds)

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, self._memory_limits)

    def run_in_fork(self, work: Callable[[], str], stack_bytes: int) -> str:
        """Call `work` within the bounds, in a copy of this process with a stack of this size.

        An overrun then ends only the copy, and what this process has loaded serves the next job.
        The grammar compiler runs its jobs this way, so that it keeps its tokenizers.
        """
        read_end, write_end = os.pipe()

        def reply_within_bounds() -> None:
            with self:
                reply = _encode_reply(work)
            with open(write_end, "w") as pipe:
                pipe.write(reply)
            os._exit(0)

        pid = os.fork()
        if pid == 0:
            try:
                start_thread(reply_within_bounds, "job", stack_bytes).join()
            finally:
                os._exit(1)
        os.close(write_end)
        with open(read_end) as pipe:
            line = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status != 0:
            raise _cause_of_death(status, self._seconds)
        return _decode_reply(line)


def _serve(module: str, seconds: str) -> None:
    """The child's main function."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # unneeded, and seconds to import
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    work = import_module(module).work
    bounds = Bounds(float(seconds))
    for line in sys.stdin.buffer:
        print(_encode_reply(partial(_run_job, work, line, bounds)), flush=True)


def _run_job(work: Callable[[Any, Bounds], str], line: bytes, bounds: Bounds) -> str:
    """Parse and run a job. Under `_encode_reply`, a failure to parse becomes a reply too."""
    return work(json.loads(line), bounds)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
