"""The quotas, the queue, abort and priority."""

import gzip
import http.client
import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from manylora.engine.flow_control import backlog_limit
from manylora.server import middleware, serving
from manylora.server.metrics.counters import COUNTERS
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from manylora.spec.errors import ManyloraError
from manylora.spec.options import Quotas
from tests.support.deadlines import wait_until
from tests.support.launcher import fetch, open_url
from tests.support.launcher import serving as launched
from tests.support.tiny import save_model

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def quotas(tiny, monkeypatch):
    return lambda **limits: monkeypatch.setattr(tiny.frontend, "quotas", Quotas(**limits))


def abort(server, id):
    async def call():
        serving.abort(SimpleNamespace(app=server.app), id)

    server.background.run(call())


@pytest.mark.parametrize(
    ("quota", "limit", "fields"),
    [
        ("max_n", 200, lambda count: {"n": count}),
        ("max_prompts", 3, lambda count: {"prompt": ["a"] * count}),
        ("max_stops", 70, lambda count: {"stop": ["x"] * count}),
        ("max_stops", 0, lambda count: {"stop": ["x"] * count}),
        ("max_logprobs", 500, lambda count: {"logprobs": count}),
        ("max_logprobs", 2, lambda count: {"prompt_logprobs": count}),
        ("max_json_depth", 200, lambda n: {"x": json.loads("[" * (n - 1) + "]" * (n - 1))}),
    ],
)
def test_a_quota_admits_its_limit_and_names_its_flag_beyond(tiny, quotas, quota, limit, fields):
    quotas(**{quota: limit})
    tiny.complete(max_tokens=1, **fields(limit))
    status, reply = tiny.fetch(COMPLETIONS, {"prompt": "a"} | fields(limit + 1))
    assert status == 400 and f"--{quota.replace('_', '-')}" in reply["message"]


@pytest.mark.parametrize(
    "limit", [{"max_n": 4097}, {"max_logprobs": 1025}, {"max_stops": -1}, {"max_body_size": 0}]
)
def test_a_quota_out_of_range_stops_the_launch(limit):
    with pytest.raises(ManyloraError, match="--max-"):
        Quotas(**limit)


def test_the_body_limit_holds_in_chunks_and_under_compression(tiny, quotas):
    quotas(max_body_size=1000)
    for size, status in ((1000, 200), (1001, 413), (10**7, 413)):
        body = b'{"prompt": "a"}'.ljust(size)
        forms = [
            (gzip.compress(body), {"Content-Encoding": "gzip"}),
            (body, {}),
            (iter([body]), {}),
        ]
        for data, headers in forms[: 1 if size > 1001 else 3]:
            with closing(
                http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=60)
            ) as client:
                client.request("POST", COMPLETIONS, data, headers)
                assert client.getresponse().status == status
    assert tiny.fetch(COMPLETIONS, b"not gzip", {"Content-Encoding": "gzip"})[0] == 400


def test_weights_in_json_must_fit_the_memory_several_times(tiny, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16_000))
    status, reply = tiny.fetch("/load_lora_adapter_from_tensors", b"{}".ljust(1001))
    assert status == 413 and "PUT /v1/adapters" in reply["error_message"]


def test_a_full_queue_gives_429_until_it_has_room(tiny, quotas):
    quotas(max_queued=4)
    seats = tiny.frontend.engine.info.max_num_seqs
    with tiny.listen() as server, ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(server.complete, **ENDLESS, n=2 * seats)  # an empty queue takes it
        wait_until(lambda: 4 < server.app[OPEN_REQUESTS].queue.waiting < 2 * seats)
        with open_url(server.url + COMPLETIONS, {"prompt": "a", "stream": True}) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        abort(server, None)
        choices = crowd.result(60)["choices"]
        assert {choice["finish_reason"] for choice in choices} == {"abort"}
        assert {bool(choice["token_ids"]) for choice in choices} == {True, False}
        assert server.app[OPEN_REQUESTS].queue.waiting == 0
        server.complete()


def test_a_full_queue_refuses_that_adapter_and_its_mixes_but_no_other(tiny, quotas):
    quotas(max_queued=4)
    seats = tiny.frontend.engine.info.max_num_seqs
    with tiny.listen() as server, ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(server.complete, **ENDLESS, model="a", n=2 * seats)
        try:
            wait_until(lambda: server.app[OPEN_REQUESTS].queue.waiting > 4)
            for mix in ({"a": 1}, {"a": 1.001}, {"a": 0.5, "head": 1}):
                assert server.fetch(COMPLETIONS, {"prompt": "a", "adapters": mix})[0] == 429
            server.complete(model="head", max_tokens=1)
            server.complete(adapters={"a": 0, "head": 1}, max_tokens=1)
        finally:
            abort(server, None)
        crowd.result(60)


def test_the_engine_waits_for_a_front_that_does_not_confirm_its_outputs(tiny, monkeypatch):
    outputs, withheld = tiny.frontend.engine._outputs, []
    limit = backlog_limit(tiny.frontend.engine.info.max_num_seqs)

    async def release():
        monkeypatch.undo()
        outputs._confirm(sum(withheld))

    monkeypatch.setattr(outputs, "_confirm", withheld.append)
    with ThreadPoolExecutor(1) as pool:
        fields = ENDLESS | {"prompt": ["a"] * 2, "n": 128, "max_tokens": 40}
        reply = pool.submit(tiny.complete, **fields)
        try:
            wait_until(lambda: sum(withheld) > limit * 3 // 4)
            wait([reply], timeout=1)  # time enough for an engine that does not wait to run on
            assert sum(withheld) <= limit + 128
        finally:
            tiny.background.run(release())
        assert reply.result(60)["usage"]["completion_tokens"] == 256 * 40 > limit + 128


def test_abort_finishes_only_the_request_with_that_id(tiny):
    with tiny.listen() as server, ThreadPoolExecutor(2) as pool:
        one, other = (pool.submit(server.complete, **ENDLESS, rid=id) for id in ("one", "one2"))
        wait_until(lambda: server.app[COUNTERS].total.requests == 2)
        abort(server, "one")
        [choice] = one.result(60)["choices"]
        assert choice["finish_reason"] == "abort" and not other.done()
        abort(server, "one2")
        assert other.result(60)["choices"][0]["token_ids"][0] == choice["token_ids"][0]
        wait_until(lambda: not tiny.stats().running)


@pytest.mark.parametrize(("order", "sent"), [(None, 0), ("low_first", 5), ("high_first", -5)])
def test_the_flag_gives_priority_its_direction(tiny, monkeypatch, order, sent):
    engine, seen = tiny.frontend.engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda *both: (seen.extend(both[0]), submit(*both)))
    with tiny.listen(priority=order) as server:
        server.complete(priority=5)
        assert server.fetch(COMPLETIONS, {"prompt": "a", "priority": 2**64})[0] == 400
    assert [request.priority for request in seen] == [sent]


def test_a_client_that_stops_reading_has_little_of_its_reply_buffered(tiny, monkeypatch):
    served, identify = [], middleware.identify
    monkeypatch.setattr(
        middleware, "identify", lambda *both: served.append(both[0]) or identify(*both)
    )
    fields = {"prompt": [5] * 200, "n": 64, "max_tokens": 1, "echo": True, "logprobs": 40}
    body = json.dumps(fields | {"stream": True, "return_tokens_as_token_ids": True})
    with (
        tiny.listen() as server,
        closing(http.client.HTTPConnection(server.url[7:], timeout=60)) as client,
    ):
        client.connect()
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.request("POST", COMPLETIONS, body)
        response = client.getresponse()
        wait_until(lambda: sum(server.app[COUNTERS].total.request_latency.counts) == 64)
        server.complete()
        unsent = served[0].transport.get_write_buffer_size()
        assert 0 < unsent < 2**20 and len(response.read()) > 2**24


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scoring_a_full_context_never_holds_all_its_logits(tmp_path):
    """They would take 1 GiB, and one step has room for all the tokens."""
    base = save_model(tmp_path, vocab_size=2**16, max_position_embeddings=4096)
    with launched(base, "--pool-size", "8MiB", "--max-num-batched-tokens", 4096) as server:

        def peak_after(**fields):
            body = {"prompt": [5] * 4095, "max_tokens": 1} | fields
            status, reply = fetch(server.url + COMPLETIONS, body)
            assert status == 200, reply
            memory = Path(f"/proc/{server.engine.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+) kB", memory)[1]) * 1024

        before = peak_after()
        assert peak_after(prompt_logprobs=1) - before < 2**29


@pytest.mark.parametrize("token", [-1, 300, 2**63])
def test_ids_to_report_must_be_in_the_vocabulary(tiny, token):
    body = {"prompt": "a", "logprobs": 0, "logprob_token_ids": [token]}
    status, reply = tiny.fetch(COMPLETIONS, body)
    assert (status, reply["param"]) == (400, "logprob_token_ids")


def test_the_logprobs_of_all_prompts_have_a_limit(tiny):
    body = {"prompt": [5] * 1000, "n": 128, "prompt_logprobs": 100}
    status, reply = tiny.fetch(COMPLETIONS, body)
    assert status == 400 and "is 12928000; the limit is 8388608" in reply["message"]
    wait_until(lambda: not tiny.stats().waiting)
    assert tiny.app[OPEN_REQUESTS].queue.waiting == 0
