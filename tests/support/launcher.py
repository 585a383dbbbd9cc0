"""`manylora serve` as a user starts it, and plain HTTP to talk to it."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.support.deadlines import TIMEOUT

MANYLORA = [sys.executable, "-m", "manylora"]
#: The `openai` client calls its completions route deprecated.
COMPLETIONS_ARE_FINE = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


class Server:
    def __init__(self, process):
        self.process = process
        self.log = []
        deadline = threading.Timer(TIMEOUT, process.kill)  # which ends the loop below
        deadline.daemon = True
        deadline.start()
        for line in process.stderr:
            self.log.append(line)
            if found := re.search(r"Serving .* at (http://\S+)", line):
                break
        else:
            raise AssertionError("the server did not start:\n" + "".join(self.log))
        deadline.cancel()
        self.url = found[1]
        [self.engine] = psutil.Process(process.pid).children()
        self._reader = threading.Thread(target=self.log.extend, args=[process.stderr], daemon=True)
        self._reader.start()

    def openai_client(self):
        return openai_client(self.url)

    def wait(self):
        status = self.process.wait(TIMEOUT)
        self._reader.join(TIMEOUT)
        return status


@contextmanager
def serving(*arguments, program=MANYLORA, device="cpu", **options):
    command = [*program, "serve", *map(str, arguments), "--device", device, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
            try:
                process.wait(TIMEOUT)
            finally:
                process.kill()


def with_descendants(processes):
    return [each for process in processes for each in (process, *process.children(recursive=True))]


@contextmanager
def module_runner(log_path):
    """Yield `start(*arguments)`, which runs `python -m ...`. No command outlives the block.

    All commands share one log, which `start.log()` reads. Ranks talk over loopback.
    """

    def kill(process):
        with suppress(psutil.NoSuchProcess):
            for each in with_descendants([process]):
                with suppress(psutil.NoSuchProcess):
                    each.kill()

    def start(*arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        process = stack.enter_context(psutil.Popen(command, stderr=log, env=environment))
        stack.callback(kill, process)
        return process

    start.log = log_path.read_text
    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("a"))
        yield start
    print(start.log())  # which pytest shows after a failure


def openai_client(url):
    import openai  # here, since the GPU tests and the soak also run where it is not installed

    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT)


def open_url(url, body=None, headers=(), method=None):
    """The response, whatever its status. A body that is not bytes goes as JSON."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(
            urllib.request.Request(url, data, dict(headers), method=method), timeout=TIMEOUT
        )
    except urllib.error.HTTPError as response:
        return response


def fetch(url, body=None, headers=()):
    """The status, and the body as strict JSON or as text."""
    with open_url(url, body, headers) as response:
        text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, strict_json(text) if is_json else text


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
