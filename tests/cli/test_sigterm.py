"""SIGTERM to every process of a server, which is how systemd stops a service."""

import re
import signal
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from manylora.engine.front.child_process import start_child
from tests.support.deadlines import wait_until
from tests.support.launcher import fetch, has_ended, module_runner, open_url, with_descendants

TIMEOUT = 120


def terminate(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


@pytest.fixture
def start(tmp_path):
    with module_runner(tmp_path / "log") as start:
        yield start


def serve(files, *flags):
    small = "--device", "cpu", "--port", 0, "--pool-size", "8MiB", "--drain-seconds", TIMEOUT
    return "manylora", "serve", files / "base", *small, *flags


def check_drain(start, launchers):
    def address():
        assert not any(map(has_ended, launchers))
        return re.search(r"Serving .* at (http://\S+)\n", start.log())

    wait_until(address)
    url = address()[1]
    body = {"prompt": [1], "max_tokens": 200, "stream": True, "ignore_eos": True}
    with open_url(f"{url}/v1/completions", body) as stream:
        everyone = with_descendants(launchers)
        engines = [each for each in everyone if "manylora.engine" in each.cmdline()]
        for engine in engines:  # so that the stream cannot end before the signals have come
            engine.suspend()
        terminate(everyone)
        wait_until(lambda: fetch(f"{url}/health")[0] == 503)
        terminate(launchers[:1])  # as a launcher does that passes its own signal on
        for engine in engines:
            engine.resume()
        assert b'"finish_reason":"length"' in stream.read()
    wait_until(lambda: all(map(has_ended, everyone)))
    assert "Draining 1 open requests" in start.log()


@pytest.mark.parametrize(
    "flags",
    [(), *(pytest.param((flag, 2), marks=pytest.mark.slow) for flag in ("--tp", "--dp"))],
    ids=["one", "tp", "dp"],
)
def test_open_requests_finish(start, files, flags):
    server = start(*serve(files, *flags))
    check_drain(start, [server])
    assert server.wait(TIMEOUT) == 0 and "Traceback" not in start.log()


@pytest.mark.slow
def test_open_requests_finish_under_torchrun(start, files):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]
    torchrun = "torch.distributed.run", "--nnodes", 2, *meeting
    command = "-m", *serve(files, "--tp", 2)
    check_drain(start, [start(*torchrun, "--node-rank", rank, *command) for rank in (0, 1)])


@pytest.mark.parametrize("moment", ["import", pytest.param("engine", marks=pytest.mark.slow)])
def test_a_start_ends_cleanly(start, files, moment):
    server = start(*serve(files))
    wait_until(server.children if moment == "engine" else lambda: "is starting" in start.log())
    everyone = with_descendants([server])
    terminate(everyone)
    assert server.wait(TIMEOUT) == 0
    wait_until(lambda: all(map(has_ended, everyone)))
    assert not re.search("Error|Serving", start.log())


def test_a_child_is_safe_from_its_first_instruction_and_the_parent_is_unchanged():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with start_child(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.terminate()
        child.send_signal(signal.SIGINT)
        assert child.communicate(b"alive", TIMEOUT)[0] == b"alive"
    assert child.returncode == 0 and signal.pthread_sigmask(signal.SIG_BLOCK, []) == before
