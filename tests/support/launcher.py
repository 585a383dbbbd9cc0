"""`manylora serve` as a user starts it, and plain HTTP to talk to it."""

import json
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest

MANYLORA = [sys.executable, "-m", "manylora"]
TIMEOUT = 300  # seconds, for any one wait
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


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
