"""Renders adapters' chat templates in child processes, where time and memory can be bounded.

Jinja's own sandbox keeps a template from reaching Python, but not from looping or allocating.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_SECONDS = 2  # of processor time
MAX_BYTES = 2**29  # of memory
MAX_GROWTH = 2**20  # characters, beyond four times the size of the input
_PROCESSES = 2


class TemplateError(Exception):
    def __init__(self, message: str, broken: bool) -> None:
        super().__init__(message)
        self.broken = broken  # it is no template or overran a bound, rather than refused its input


class Sandbox:
    """Every call blocks, and any thread may make it. Processes start when they are first needed."""

    def __init__(self) -> None:
        self._turns = threading.Semaphore(_PROCESSES)
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = False

    def render(self, template: str, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        """`options` are the template's variables, and the switches of `apply_chat_template`."""
        job = {**options, "chat_template": template, "conversations": [messages]}
        try:
            line = json.dumps(job).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise TemplateError(f"it takes only what JSON can hold: {error}", False) from None
        with self._turns:
            reply = self._ask(line)
        if "text" not in reply:
            raise TemplateError(reply["error"], reply["broken"])
        return reply["text"]

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                _end(self._idle.pop())

    def _ask(self, line: bytes) -> dict[str, Any]:
        try:
            process = self._idle.pop()
        except IndexError:
            process = _start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(line)
            process.stdin.flush()
        if not (reply := process.stdout.readline()).endswith(b"\n"):
            if (status := _end(process, kill=False)) == -signal.SIGPROF:
                raise TemplateError(f"it ran for more than {MAX_SECONDS} seconds.", True)
            raise TemplateError(f"the process that ran it ended with status {status}.", True)
        self._idle.append(process)
        if self._closed:
            self.close()
        return json.loads(reply)


def _start() -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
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


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # unneeded, and seconds to import
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    if (usage := Path("/proc/self/statm")).exists():  # only Linux enforces this limit
        limit = int(usage.read_text().split()[0]) * resource.getpagesize() + MAX_BYTES
        with suppress(ValueError):  # a lower one is in force
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for line in sys.stdin.buffer:
        reply: dict[str, Any]
        # With no handler the signal ends the process, even in the middle of one long C call.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            [text], _ = render_jinja_template(**json.loads(line))
            reply = {"text": text}
            if len(text) > (most := 4 * len(line) + MAX_GROWTH):
                reply = {"error": f"it wrote more than {most} characters.", "broken": True}
        except MemoryError:
            reply = {"error": f"it took more than {MAX_BYTES >> 20} MiB.", "broken": True}
        except Exception as error:  # a template is a program, and may raise anything
            broken = isinstance(error, TemplateSyntaxError | SyntaxError | RecursionError)
            reply = {"error": f"{error!s:.500}", "broken": broken}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
