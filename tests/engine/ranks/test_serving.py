"""`manylora serve --tp 2`, as one command and under torchrun."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.checks import TOLERANCE, prompt
from tests.support.deadlines import wait_until
from tests.support.launcher import fetch, has_ended, module_runner
from tests.support.text import SMOL
from tests.support.tiny import Oracle, save_adapter, save_model

ADAPTERS = Path(__file__).parents[3] / "examples/adapters"
FLAGS = ["--tp", "2", "--device", "cpu", "--dtype", "float32", "--port", "0"]


@pytest.fixture
def start(tmp_path):
    with module_runner(tmp_path / "log") as start:
        yield start


def address(log, *processes):
    def serves():
        assert not any(map(has_ended, processes))
        return re.search(r"Serving .* at (http://\S+)\n", log.read_text())

    wait_until(serves)
    return serves()[1]


def complete(url, model, tokens, count):
    body = {"model": model, "prompt": tokens, "max_tokens": count, "temperature": 0, "logprobs": 0}
    status, reply = fetch(f"{url}/v1/completions", body | {"return_token_ids": True})
    assert status == 200, reply
    [choice] = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.slow
def test_nine_heads_on_two_ranks_give_the_example_answers(start, tmp_path):
    expected = json.loads((ADAPTERS / "expected.json").read_text())["cases"]
    loras = [f"--lora={name}={ADAPTERS / name}" for name in expected if name != "base"]
    flags = [*FLAGS, *loras, "--served-model-name", "base", "--pool-size", "256MiB"]
    server = start("manylora", "serve", SMOL, *flags)
    url = address(tmp_path / "log", server)

    def check(name, case):
        tokens, logprobs = complete(url, name, case["prompt_token_ids"], 32)
        assert tokens == case["token_ids"]
        assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)

    cases = [(name, case) for name in expected for case in expected[name]]
    with ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(check, *zip(*cases, strict=True)))
    assert len(server.children()) == 2


@pytest.mark.slow
def test_two_torchrun_nodes_serve_a_new_adapter_and_end_together(start, tmp_path):
    base = save_model(tmp_path / "base")
    adapter = save_adapter(tmp_path / "adapter", base)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    serve = ["-m", "manylora", "serve", base, *FLAGS, "--pool-size", "8MiB"]
    nodes = [
        start("torch.distributed.run", "--nnodes", 2, "--node-rank", rank, *meeting, *serve)
        for rank in (0, 1)
    ]
    url, asked = address(tmp_path / "log", *nodes), prompt(12)
    load = {"lora_name": "late", "lora_path": str(adapter)}
    assert fetch(f"{url}/pause?mode=keep", b"")[0] == 200  # as a trainer does around a load
    assert fetch(f"{url}/v1/load_lora_adapter", load)[0] == 200
    assert fetch(f"{url}/resume", b"")[0] == 200
    assert fetch(f"{url}/get_world_size") == (200, {"world_size": 2})
    tokens, logprobs = complete(url, "late", asked, 6)
    tuned, plain = (Oracle(base, each).score(asked + tokens)[-6:] for each in (adapter, None))
    assert logprobs == pytest.approx(tuned.tolist(), abs=TOLERANCE)
    assert logprobs != pytest.approx(plain.tolist(), abs=20 * TOLERANCE)

    below = [node.children(recursive=True) for node in nodes]
    assert [*map(len, below)] == [2, 1]  # the front and its engine; a follower
    nodes[0].terminate()
    wait_until(lambda: all(map(has_ended, [*nodes, *below[0], *below[1]])))
