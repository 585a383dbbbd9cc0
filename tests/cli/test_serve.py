"""How `manylora serve` starts and ends."""

import json
import os
import signal
import socket
import subprocess
import urllib.error
from contextlib import ExitStack

import openai
import psutil
import pytest

from tests.support.deadlines import TIMEOUT, wait_until
from tests.support.launcher import COMPLETIONS_ARE_FINE, MANYLORA, fetch, has_ended, serving

pytestmark = COMPLETIONS_ARE_FINE


def endless_stream(server):
    client = server.openai_client()
    return client.completions.create(
        model="", prompt=[1], max_tokens=8000, stream=True, extra_body={"ignore_eos": True}
    )


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_a_signal_ends_open_streams_and_leaves_no_process(files, number, status):
    flags = "--pool-size", "8MiB", "--drain-seconds", 0
    with serving(files / "bare", *flags, start_new_session=True) as server:
        stream = endless_stream(server)
        os.killpg(server.process.pid, number)  # as a terminal does
        if number != signal.SIGKILL:
            with pytest.raises(openai.APIError, match="closed"):
                list(stream)
        assert server.wait() == status
        wait_until(lambda: has_ended(server.engine))
        assert "Traceback" not in "".join(server.log)
        stream.close()


def test_when_the_engine_dies_so_do_requests_health_and_the_process(files):
    with serving(files / "bare", "--pool-size", "8MiB") as server:
        assert fetch(f"{server.url}/health")[0] == 200
        stream = endless_stream(server)
        server.engine.kill()
        with pytest.raises(openai.APIError, match="engine died"):
            list(stream)
        try:
            assert fetch(f"{server.url}/health")[0] == 503
        except (urllib.error.URLError, ConnectionError):
            assert server.wait() == 1  # it was gone already
        assert server.wait() == 1
        assert "Error: the engine died" in server.log[-1]


def test_idle_clients_do_not_use_up_a_low_limit_on_files(files):
    program = ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh", *MANYLORA]
    with (
        serving(files / "bare", "--pool-size", "8MiB", program=program) as server,
        ExitStack() as clients,
    ):
        for _ in range(128):
            clients.enter_context(socket.create_connection(server.url[7:].split(":"), 60))
        assert fetch(f"{server.url}/health")[0] == 200


def test_ctrl_c_while_the_engine_starts_leaves_no_process(files):
    command = [*MANYLORA, "serve", files / "base", "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(psutil.Process(process.pid).children)
            [engine] = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=300)[1]
        finally:
            process.kill()  # since leaving the `with` waits for it without a deadline
    assert (process.returncode, has_ended(engine)) == (130, True)


def fails(*arguments):
    command = [*MANYLORA, "serve", *map(str, arguments), "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_a_port_in_use_is_found_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in fails(tmp_path, "--port", taken.getsockname()[1])


def test_a_bad_adapter_is_found_before_the_engine_has_read_its_weights(files, tmp_path):
    (tmp_path / "config.json").write_bytes((files / "bare/config.json").read_bytes())
    message = fails(tmp_path, "--port", 0, "--lora", f"sql={files / 'bare'}")
    assert 'adapter "sql"' in message and "no adapter_config.json" in message


@pytest.mark.slow
def test_every_line_of_a_json_log_is_an_object_to_the_last(files):
    command = [*MANYLORA, "serve", files / "bare", "--port", "0", "--log-format", "json"]
    command += ["--lora", f"a={files / 'bare'}", "--swap-space", "4", "--pool-size", "8MiB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    first, *_, last = map(json.loads, done.stderr.splitlines())
    assert "is starting" in first["message"]
    assert (done.returncode, last["level"]) == (1, "CRITICAL") and 'adapter "a"' in last["message"]
