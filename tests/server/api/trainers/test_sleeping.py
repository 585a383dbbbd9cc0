"""`/sleep`, `/wake_up` and `/is_sleeping`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from manylora import LLM, RequestError, Sampling
from tests.support.deadlines import TIMEOUT, wait_until


@pytest.fixture
def post(tiny):
    yield lambda path: tiny.fetch(path, b"")
    tiny.fetch("/wake_up", b"")


def test_asleep_it_refuses_requests_but_takes_adapters(tiny, post):
    expected = tiny.tokens(model="head")
    assert post("/sleep?level=2") == tiny.fetch("/is_sleeping") == (200, {"is_sleeping": True})
    status, refusal = tiny.fetch("/v1/completions", {"prompt": "in"})
    assert status == 503 and "/wake_up" in refusal["message"]
    assert tiny.fetch("/health")[0] == tiny.fetch("/metrics")[0] == 200
    name = {"lora_name": "while-asleep"}
    assert (
        tiny.fetch("/v1/load_lora_adapter", name | {"lora_path": str(tiny.files / "head")})[0]
        == 200
    )
    assert post("/wake_up?tags=weights") == (200, {"is_sleeping": True})
    assert post("/wake_up?tags=kv_cache") == (200, {"is_sleeping": False})
    assert tiny.tokens(model="while-asleep") == expected
    tiny.fetch("/v1/unload_lora_adapter", name)
    assert post("/sleep?level=3")[0] == post("/wake_up?tags=all")[0] == 400


@pytest.mark.parametrize("level", [0, 1])
def test_in_the_mode_keep_requests_wait(tiny, post, level):
    expected = tiny.tokens(model="a")
    post(f"/sleep?mode=keep&level={level}")
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(tiny.tokens, model="a")
        wait_until(lambda: tiny.stats().waiting == 1)
        assert post("/sleep?mode=wait")[0] == 409
        post("/wake_up")
        assert answer.result(TIMEOUT) == expected


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [{"tp": 2}, {"dp": 2}])
def test_the_library_sleeps_on_every_rank_and_replica(tiny, ranks):
    options = {"device": "cpu", "pool_size": "8MiB", **ranks}
    with LLM(tiny.files / "base", {"a": tiny.files / "a"}, **options) as llm:

        def answers():
            results = llm.generate(
                [[5, 6, 7]] * 20, Sampling(temperature=0, max_tokens=8), adapter="a"
            )
            return [result.token_ids for result in results]

        expected = answers()
        for level in (1, 2):
            llm.sleep(level)
            assert llm.is_sleeping
            with pytest.raises(RequestError, match="wake_up"):
                answers()
            llm.wake_up()
            assert answers() == expected
