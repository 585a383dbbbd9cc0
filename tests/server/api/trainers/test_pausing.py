"""`/pause` in its three modes, `/resume`, and how they go together with `/sleep`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from manylora.server.app import drain
from manylora.server.suspension import SUSPENSION
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from tests.support.deadlines import TIMEOUT, wait_until
from tests.support.launcher import open_url

SHORT = {"prompt": "a", "max_tokens": 1}
LONG = {"prompt": "in the night " * 20, "ignore_eos": True}
ENDLESS = LONG | {"max_tokens": 3800, "stream": True}


@pytest.fixture
def threads(tiny):
    with ThreadPoolExecutor() as threads:
        try:
            yield threads
        finally:
            tiny.fetch("/wake_up", b"")
            assert tiny.fetch("/resume", b"") == (200, {"status": "resumed"})


def pause(server, query=""):
    assert server.fetch(f"/pause?{query}", b"") == (200, {"status": "paused"})
    assert server.fetch("/is_paused") == (200, {"is_paused": True})


def load(server, name, folder):
    body = {"lora_name": name, "lora_path": str(server.files / folder), "load_inplace": True}
    assert server.fetch("/v1/load_lora_adapter", body)[0] == 200


def test_keep_holds_requests_still_and_they_finish_on_their_own_weights(tiny, threads):
    load(tiny, "policy", "a")
    with open_url(f"{tiny.url}/v1/completions", ENDLESS):
        pause(tiny, "mode=keep&clear_cache=false")
        steps = tiny.stats().steps
        before = threads.submit(tiny.tokens, model="policy")
        wait_until(lambda: tiny.stats().waiting == 1)
        load(tiny, "policy", "head")
        after = threads.submit(tiny.tokens, model="policy")
        wait_until(lambda: tiny.stats().waiting == 2)
        assert tiny.fetch("/health")[0] == tiny.fetch("/liveness")[0] == 200
        assert (tiny.stats().steps, tiny.stats().running) == (steps, 1)

        tiny.fetch("/resume", b"")
        assert tiny.fetch("/is_paused") == (200, {"is_paused": False})
        assert before.result(TIMEOUT) == tiny.tokens(model="a")
        assert after.result(TIMEOUT) == tiny.tokens(model="head") != before.result()
    assert tiny.fetch("/v1/unload_lora_adapter", {"lora_name": "policy"})[0] == 200
    wait_until(lambda: not tiny.stats().running)


def test_abort_is_the_default_and_ends_requests_and_empties_the_cache(tiny, threads):
    running = threads.submit(tiny.complete, max_tokens=3800, **LONG)
    wait_until(lambda: tiny.stats().running)
    pause(tiny)
    stats = tiny.stats()
    assert (stats.running, stats.waiting, stats.cached_pages) == (0, 0, 0)
    assert running.result(TIMEOUT)["choices"][0]["finish_reason"] == "abort"
    with open_url(f"{tiny.url}/v1/completions", SHORT) as refusal:
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert b"/resume" in refusal.read()
    assert tiny.fetch("/generate", {"text": "a"})[1]["error"]["retryable"]
    assert tiny.fetch("/tokenize", {"prompt": "a"})[0] == 200
    tiny.fetch("/resume", b"")
    assert tiny.fetch("/v1/completions", SHORT)[0] == 200


def test_wait_lets_requests_finish_even_after_keep(tiny, threads):
    pause(tiny, "mode=keep")
    waiting = threads.submit(tiny.complete, max_tokens=50, **LONG)
    wait_until(lambda: tiny.stats().waiting)
    pause(tiny, "mode=wait&clear_cache=false")
    stats = tiny.stats()
    assert (stats.running, stats.waiting) == (0, 0) and stats.cached_pages > 0
    assert waiting.result(TIMEOUT)["usage"]["completion_tokens"] == 50
    assert tiny.fetch("/v1/completions", SHORT)[0] == 503


def test_a_wait_that_is_overtaken_by_resume_does_not_claim_a_pause(tiny, threads):
    with open_url(f"{tiny.url}/v1/completions", ENDLESS):
        waiting = threads.submit(tiny.fetch, "/pause?mode=wait", b"")
        wait_until(lambda: tiny.app[OPEN_REQUESTS].refusal)
        tiny.fetch("/resume", b"")
        assert waiting.result(TIMEOUT)[0] == 409
    assert tiny.fetch("/v1/completions", SHORT)[0] == 200
    wait_until(lambda: not tiny.stats().running)


@pytest.mark.parametrize("field", ["mode", "clear_cache"])
def test_a_wrong_query_pauses_nothing(tiny, field):
    status, reply = tiny.fetch(f"/pause?{field}=perhaps", b"")
    assert (status, reply["param"]) == (400, field)
    assert tiny.fetch("/is_paused") == (200, {"is_paused": False})


def test_draining_lets_held_requests_finish(tiny, threads):
    with tiny.listen() as server:
        pause(server, "mode=keep")
        held = threads.submit(server.tokens)
        wait_until(lambda: tiny.stats().waiting)
        server.background.run(drain(server.app))
        assert tiny.stats().waiting == 0
        assert held.result(TIMEOUT) == tiny.tokens()


def test_a_waiting_sleep_goes_on_when_its_client_leaves(tiny, threads):
    with open_url(f"{tiny.url}/v1/completions", ENDLESS):
        client = HTTPConnection(tiny.url.removeprefix("http://"))
        client.request("POST", "/sleep?mode=wait")
        wait_until(lambda: tiny.app[OPEN_REQUESTS].refusal)
        client.close()
        assert tiny.fetch("/v1/completions", SHORT)[0] == 503
    wait_until(lambda: tiny.fetch("/is_sleeping")[1]["is_sleeping"])


def test_overlapping_sleeps_and_wakes_take_effect_in_order(tiny, threads):
    suspension = tiny.app[SUSPENSION]

    async def overlap():
        await asyncio.gather(
            suspension.sleep("abort", 2), suspension.wake(True, True), suspension.sleep("abort", 1)
        )

    tiny.background.run(overlap())
    assert tiny.fetch("/is_sleeping") == (200, {"is_sleeping": True})
    assert tiny.fetch("/v1/completions", SHORT)[0] == 503


@pytest.mark.parametrize("waits_first", [False, True])
@pytest.mark.parametrize(
    ("waiter", "keeper", "undo"), [("pause", "sleep", "wake_up"), ("sleep", "pause", "resume")]
)
def test_a_wait_for_held_requests_is_a_409(tiny, threads, waiter, keeper, undo, waits_first):
    with open_url(f"{tiny.url}/v1/completions", ENDLESS):
        if waits_first:
            waiting = threads.submit(tiny.fetch, f"/{waiter}?mode=wait", b"")
            wait_until(lambda: tiny.app[OPEN_REQUESTS].refusal)
        assert tiny.fetch(f"/{keeper}?mode=keep", b"")[0] == 200
        if not waits_first:
            waiting = threads.submit(tiny.fetch, f"/{waiter}?mode=wait", b"")
        assert waiting.result(TIMEOUT)[0] == 409
    tiny.fetch(f"/{undo}", b"")
    assert tiny.fetch("/v1/completions", SHORT)[0] == 200
    wait_until(lambda: not tiny.stats().running)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/pause", {"mode": "keep"}),
        ("/sleep", {"mode": "keep", "level": 0}),
        ("/pause?wait_for_inflight_requests=true", b""),
    ],
)
def test_other_ways_to_give_the_mode_abort_nothing(tiny, threads, path, body):
    pause(tiny, "mode=keep")
    held = threads.submit(tiny.complete, max_tokens=5, **LONG)
    wait_until(lambda: tiny.stats().waiting)
    assert tiny.fetch(path, body)[0] == 200
    tiny.fetch("/wake_up", b"")
    tiny.fetch("/resume", b"")
    assert held.result(TIMEOUT)["choices"][0]["finish_reason"] == "length"


def test_a_body_that_contradicts_the_query_pauses_nothing(tiny):
    status, reply = tiny.fetch("/pause?mode=abort", {"mode": "keep"})
    assert (status, reply["param"]) == (400, "mode")
    assert tiny.fetch("/is_paused") == (200, {"is_paused": False})
