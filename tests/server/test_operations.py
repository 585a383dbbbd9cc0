"""Metrics, the log, draining, and vLLM's small routes."""

import gc
import logging
import re
import signal
import socket
import time
from importlib.metadata import version

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from manylora.server.app import drain
from manylora.server.metrics import prometheus as metrics
from manylora.server.metrics.counters import COUNTERS
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from tests.support.deadlines import wait_until
from tests.support.launcher import fetch, open_url, serving
from tests.support.tiny import save_adapter

ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture
def server(tiny, monkeypatch):
    monkeypatch.setattr(metrics, "_SECONDS_PER_ADAPTER", 0)
    wait_until(lambda: not tiny.stats().running)
    with tiny.listen() as fresh:
        yield fresh


class Scrape:
    def __init__(self, server):
        families = text_string_to_metric_families(server.fetch("/metrics")[1])
        self.samples = [sample for family in families for sample in family.samples]

    def one(self, name, **labels):
        [found] = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return found

    def __call__(self, name, **labels):
        return self.one(name, **labels).value

    def adapters(self):
        return {sample.labels["adapter"] for sample in self.samples if "adapter" in sample.labels}


def traffic(server):
    return {card["id"]: card["traffic"] for card in server.fetch("/v1/adapters")[1]["data"]}


def load(server, name, folder):
    body = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": False}
    assert server.fetch("/v1/load_lora_adapter", body)[0] == 200


def unload(server, name):
    assert server.fetch("/v1/unload_lora_adapter", {"lora_name": name, "lora_int_id": 7})[0] == 200


def test_counts_are_those_of_the_replies(server):
    request = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True, "cache_salt": "counts"}
    forms = {"model": "a"}, {"model": "tiny:a"}, {"adapters": {"a": 1, "head": 0.5}}, {"n": 2}
    usages = [server.complete(**request, **form)["usage"] for form in forms]
    assert server.fetch("/v1/completions", {"model": "nan", "prompt": "a"})[0] == 424
    assert server.fetch("/no/such/route")[0] == 404
    found = Scrape(server)
    assert found("vllm:prompt_tokens_total", model_name="tiny", engine="0") == 4 * 40
    assert found("vllm:generation_tokens_total") == sum(u["completion_tokens"] for u in usages)
    assert found("vllm:prefix_cache_queries_total") > found("vllm:prefix_cache_hits_total") >= 32
    for reason, count in {"length": 5, "error": 1, "abort": 0}.items():
        assert found("vllm:request_success_total", finished_reason=reason) == count
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert found(f"vllm:{name}_seconds_bucket", le="+Inf") == 5
    assert found("vllm:inter_token_latency_seconds_count") == 5 * 4
    first, gaps, whole = (
        found(f"vllm:{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert first + gaps == pytest.approx(whole) and found("vllm:request_queue_time_seconds_sum") > 0
    listing = server.fetch("/v1/adapters")[1]
    cards = {card["id"]: card["traffic"] for card in (*listing["data"], listing["base"])}
    for name, count in {"a": 3, "head": 1, "tiny": 2}.items():
        prompts = 1 if name == "tiny" else count  # the base model's two samples share one
        expected = {"requests": count, "prompt_tokens": prompts * 40, "generated_tokens": count * 5}
        for field, value in expected.items():
            assert found(f"manylora:adapter_{field}_total", adapter=name) == value
            assert cards[name][field] == value
        assert found("manylora:adapter_request_latency_seconds_count", adapter=name) == count
    assert found("manylora:adapter_loads_total", adapter="a") == cards["a"]["loads"] > 0
    assert found("manylora:http_requests_total", route="POST /v1/completions", status="200") == 4
    assert found("manylora:http_requests_total", route="other", status="404") == 1
    parts = {
        part: found("manylora:pool_bytes", part=part) for part in listing["pool"].keys() - {"bytes"}
    }
    assert listing["pool"] == {"bytes": 300 * 8192} | parts and parts.pop("kv") == 0
    assert min(parts["cached"], parts["adapters"]) > 0


def test_a_router_sees_what_runs_and_a_disconnect_counts_as_an_abort(server):
    with open_url(f"{server.url}/v1/completions", ENDLESS | {"model": "head"}):
        found = Scrape(server)
    assert found("vllm:num_requests_running") == found("sglang:num_running_reqs") == 1
    assert found("vllm:num_requests_waiting") == found("sglang:num_queue_reqs") == 0
    assert 0 < found("vllm:kv_cache_usage_perc") == found("sglang:token_usage") < 1
    assert found("vllm:gpu_cache_usage_perc") == found("sglang:token_usage")
    assert found("vllm:cache_config_info", block_size="16", num_gpu_blocks="300") == 1
    names = {"running_lora_adapters": "head", "waiting_lora_adapters": "", "max_lora": "64"}
    assert found("vllm:lora_requests_info", **names) == pytest.approx(time.time(), abs=600)
    wait_until(lambda: Scrape(server)("vllm:request_success_total", finished_reason="abort"))
    wait_until(lambda: Scrape(server).one("vllm:lora_requests_info").labels != names)


def test_a_prompt_counts_once_for_all_its_samples(server, caplog):
    caplog.set_level(logging.INFO, "manylora")
    usage = server.complete(model="a", prompt=[6] * 31, n=8, max_tokens=1)["usage"]
    found = Scrape(server)
    assert usage["prompt_tokens"] == traffic(server)["a"]["prompt_tokens"] == 31
    assert found("vllm:prompt_tokens_total") == found("vllm:prefix_cache_queries_total") == 31
    assert found("manylora:adapter_prompt_tokens_total", adapter="a") == 31
    assert found("vllm:prefix_cache_hits_total") == usage["prompt_tokens_details"]["cached_tokens"]
    assert " prompt_tokens=31 generated_tokens=8 " in caplog.text


def test_names_that_share_weights_have_their_own_requests(server):
    def open_requests():
        counts = traffic(server)
        return {name: (counts[name]["running"], counts[name]["waiting"]) for name in ("a", "twin")}

    load(server, "twin", server.files / "a")
    seats = server.frontend.engine.info.max_num_seqs
    with open_url(f"{server.url}/v1/completions", ENDLESS | {"model": "twin", "n": 2 * seats}):
        during = open_requests()
        labels = Scrape(server).one("vllm:lora_requests_info").labels
    assert during["a"] == (0, 0) and min(during["twin"]) > 0 and sum(during["twin"]) == 2 * seats
    assert labels["running_lora_adapters"] == labels["waiting_lora_adapters"] == "twin"
    wait_until(lambda: open_requests()["twin"] == (0, 0))
    unload(server, "twin")


@pytest.mark.parametrize("path", ["/metrics", "/v1/models", "/no/such/route", "/flush_cache", "/"])
def test_text_replies_name_their_charset(server, path):
    with open_url(server.url + path) as response:
        assert response.headers.get_content_charset() == "utf-8"


def test_evictions_are_counted_for_each_adapter(server):
    def evictions():
        return Scrape(server)("manylora:adapter_evictions_total", adapter="big")

    server.complete(model="big")
    before = evictions()
    server.complete(prompt=[9] * 4080, max_tokens=1, cache_salt="evictions")
    assert evictions() == before + 1


def test_a_name_stays_text_and_only_the_latest_have_series(server, monkeypatch):
    name = 'x"} 1\\n{é'
    load(server, name, server.files / "a")
    for model in ("head", "a", name):
        server.complete(model=model)
    monkeypatch.setattr(metrics, "MAX_ADAPTERS", 2)
    assert Scrape(server).adapters() == {"tiny", "a", name}
    unload(server, name)
    assert Scrape(server).adapters() == {"tiny", "a", "head"}


@pytest.mark.parametrize("rounds", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_rounds_of_load_request_and_unload_level_off(server, tmp_path, rounds):
    folders = [save_adapter(tmp_path / str(i), server.files / "base", seed=90 + i) for i in (0, 1)]
    processes = psutil.Process(), psutil.Process(server.frontend.engine.pid)

    def after(numbers):
        for number in numbers:
            load(server, f"round {number}", folders[number % 2])
            server.complete(model=f"round {number}", max_tokens=1)
            unload(server, f"round {number}")
        gc.collect()
        Scrape(server)  # which adds the series of its own route
        stats = server.stats()
        counts = len(Scrape(server).samples), stats.host_adapters, stats.adapter_pages
        return counts, [(each.num_fds(), each.memory_info().rss) for each in processes]

    (counts, early), (later_counts, late) = after(range(rounds // 5)), after(range(rounds))
    assert counts == later_counts and not server.app[COUNTERS].adapters
    for (files, memory), (later_files, later_memory) in zip(early, late, strict=True):
        assert later_files <= files + 2 and later_memory < memory + 2**24


def test_one_line_for_each_request_and_no_prompt_or_key(tiny, caplog):
    caplog.set_level(logging.INFO, "manylora")
    with tiny.listen() as server:
        body = {"model": "a", "prompt": "secret", "max_tokens": 3, "ignore_eos": True}
        server.fetch("/v1/completions?secret", body | {"rid": "x\ny"}, {"Authorization": "secret"})
        server.fetch("/v1/completions", body | {"top_p": "secret", "rid": "z"})
        server.fetch("/health")
        server.fetch("/a%0Ab", headers={"X-Request-Id": "w"})
    with tiny.listen(log_requests=False) as server:
        server.complete()
    assert [re.sub(r" [\d.]+s\b", "", line) for line in caplog.messages] == [
        r"127.0.0.1 POST '/v1/completions' 200 id='x\ny' adapters=['a'] prompt_tokens=8"
        " generated_tokens=3 finish=length",
        "127.0.0.1 POST '/v1/completions' 400 id='z' model='a' error=RequestError param='top_p'"
        " reason='Expected `float | null`, got `str` - at `$.top_p`'",
        r"127.0.0.1 GET '/a\nb' 404 id='w' error=HTTPNotFound reason='404: Not Found'",
    ]


def test_broken_http_is_neither_quoted_nor_traced_in_the_log(tiny, caplog):
    caplog.set_level(logging.WARNING)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 6\r\n"
    for header in (b"Authorization: Bearer secret\r", b"Content-Encoding: gzip"):
        with socket.create_connection(tiny.url.removeprefix("http://").split(":"), 60) as client:
            client.sendall(head + header + b"\r\n\r\nsecret")
            reply = client.makefile("rb").read()
        assert b" 400 " in reply
    assert b"Connection: close" in reply  # or the client's next request is lost
    assert "not valid HTTP" in caplog.text and not re.search("secret|Traceback", caplog.text)


def test_version_health_and_resetting_the_cache(tiny):
    def cached():
        return tiny.complete(prompt=[8] * 40)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert tiny.fetch("/version") == (200, {"version": version("manylora")})
    assert tiny.fetch("/health_generate") == (200, "")
    assert (cached(), cached()) == (0, 32)
    assert tiny.fetch("/reset_prefix_cache", b"")[0] == 200
    assert cached() == 0


def test_draining_ends_at_its_deadline(tiny):
    with tiny.listen(drain_seconds=0) as server, open_url(f"{server.url}/v1/completions", ENDLESS):
        server.background.run(drain(server.app))
        assert server.app[OPEN_REQUESTS].handlers == 1
        assert Scrape(server)("vllm:num_requests_running") == 1
        assert server.fetch("/abort_request", {"abort_all": True})[0] == 200


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(tiny):
    with serving(tiny.files / "base", "--pool-size", "8MiB") as server:
        url, body = f"{server.url}/v1/completions", ENDLESS | {"max_tokens": 300}
        engine = server.engine
        stream = open_url(url, body)
        engine.suspend()  # so that the stream cannot end before the checks below
        try:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: fetch(f"{server.url}/health")[0] == 503)
            status, reply = fetch(url, body)
            assert status == 503 and "shutting down" in reply["message"]
        finally:
            engine.resume()
        with stream:
            text = stream.read()
        assert b'"finish_reason":"length"' in text and text.endswith(b"data: [DONE]\n\n")
        assert server.wait() == 0
        assert "generated_tokens=300" in "".join(server.log) and not engine.is_running()
