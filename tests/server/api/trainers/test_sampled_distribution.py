"""Processed log-probabilities and the sampling mask, in each dialect."""

from importlib.metadata import version

import msgspec
import pytest
from packaging.version import Version

from tests.support.checks import TOLERANCE, prompt
from tests.support.events import read_events
from tests.support.tiny import Oracle

PROMPT = prompt(12)
SAMPLED = {"temperature": 0.7, "top_k": 5, "seed": 3, "max_tokens": 6, "ignore_eos": True}
BOTH = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}


def ask(server, path, body):
    status, reply = server.fetch(path, body | {"model": "a"})
    assert status == 200, reply
    return reply


# Each of these returns the prompt's ids, the answer's, their logprobs and their masks.


def by_completions(server, **fields):
    body = SAMPLED | {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True} | fields
    [choice] = ask(server, "/v1/completions", body)["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    return PROMPT, choice["token_ids"], logprobs, choice.get("sampling_mask")


def by_chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True}
    body |= SAMPLED | {"return_token_ids": True} | fields
    [choice] = ask(server, "/v1/chat/completions", body)["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return choice["prompt_token_ids"], choice["token_ids"], logprobs, choice.get("sampling_mask")


def by_token_route(server, **fields):
    body = {"token_ids": PROMPT, "sampling_params": SAMPLED | {"logprobs": 0} | fields}
    [choice] = ask(server, "/inference/v1/generate", body)["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return PROMPT, choice["token_ids"], logprobs, choice["sampling_mask"]


def sglang_body(**fields):
    params = {"temperature": 0.7, "top_k": 5, "max_new_tokens": 6, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": params | {"sampling_seed": 3}} | fields


def by_sglang(server, **fields):
    reply = ask(server, "/generate", sglang_body(return_logprob=True, **fields))
    meta = reply["meta_info"]
    logprobs = [logprob for logprob, _, _ in meta["output_token_logprobs"]]
    return PROMPT, reply["output_ids"], logprobs, meta.get("output_token_sampling_mask")


DIALECTS = [by_completions, by_chat, by_token_route, by_sglang]


@pytest.fixture(scope="module")
def expected(tiny):
    """Gives an answer's raw logprobs, its processed ones and its masks, by PEFT."""
    oracle = Oracle(tiny.files / "base", tiny.files / "a")

    def expected(asked, tokens):
        rows = oracle.distributions(asked + tokens)[len(asked) - 1 : -1]
        kept = rows.topk(5)
        raw = rows[range(len(tokens)), tokens]
        processed = raw / 0.7 - (kept.values / 0.7).logsumexp(1)
        assert (processed - raw).abs().max() > 1000 * TOLERANCE
        close = [pytest.approx(each.tolist(), abs=TOLERANCE) for each in (raw, processed)]
        return *close, kept.indices.sort().values.tolist()

    return expected


@pytest.fixture
def processed_by_default(tiny, monkeypatch):
    settings = msgspec.structs.replace(tiny.frontend.settings, logprobs_mode="processed_logprobs")
    monkeypatch.setattr(tiny.frontend, "settings", settings)


@pytest.mark.parametrize("sample", DIALECTS)
def test_a_request_can_ask_for_both(tiny, expected, sample):
    asked, tokens, logprobs, mask = sample(tiny, **BOTH)
    raw, processed, kept = expected(asked, tokens)
    assert (logprobs, mask) == (processed, kept)
    assert sample(tiny) == (asked, tokens, raw, None)


@pytest.mark.parametrize("sample", DIALECTS)
def test_a_request_wins_over_the_servers_mode(tiny, expected, processed_by_default, sample):
    asked, tokens, logprobs, _ = sample(tiny)
    raw, processed, _ = expected(asked, tokens)
    assert logprobs == processed
    assert sample(tiny, logprobs_mode="raw_logprobs")[2] == raw


def test_a_route_without_the_field_takes_only_the_servers_mode(tiny, processed_by_default):
    body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    assert tiny.fetch("/generate", body | {"logprobs_mode": "processed_logprobs"})[0] == 200
    status, reply = tiny.fetch("/generate", body | {"logprobs_mode": "raw_logprobs"})
    assert status == 422 and "--logprobs-mode" in reply["error"]


def test_trl_finds_all_that_it_needs_for_the_mask(tiny, expected, processed_by_default):
    with tiny.listen(return_sampling_mask=True) as server:
        config = server.fetch("/server_info")[1]["vllm_config"]["model_config"]
        assert BOTH.items() <= config.items()
        reported = Version(server.fetch("/version")[1]["version"])
        assert reported > Version("0.28") and reported.local == f"manylora.{version('manylora')}"
        asked, tokens, _, mask = by_token_route(server)
        assert mask == expected(asked, tokens)[2]
        for without in ({"top_k": -1}, {"temperature": 0}, {"return_sampling_mask": False}):
            assert by_token_route(server, **without)[3] is None


def test_sglangs_mask_comes_with_its_logprobs_also_in_a_stream(tiny, expected):
    body = sglang_body(model="a", return_sampling_mask=True, stream=True)
    *_, last, _ = read_events(f"{tiny.url}/generate", body)
    _, processed, kept = expected(PROMPT, last["output_ids"])
    meta = last["meta_info"]
    assert (meta["output_token_sampling_mask"], meta["output_token_sampling_mask_length"]) == (
        kept,
        6,
    )
    assert meta["output_token_sampling_logprobs"] == processed


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "a", "logprobs_mode": "raw_logits"}, "raw_logits"),
        ("/v1/completions", {"prompt": "a", "temperature": 0} | BOTH, "temperature above 0"),
        ("/v1/completions", {"prompt": ["a", "b"]} | BOTH, "the number of prompts is 2"),
        ("/generate", sglang_body(**BOTH | {"logprobs_mode": "raw_logprobs"}), "leave out"),
        ("/generate", sglang_body(**BOTH, sampling_logprobs_mode="support"), "not supported"),
    ],
)
def test_refusals(tiny, path, body, cause):
    status, reply = tiny.fetch(path, body)
    assert status == 400 and cause in reply["error"]["message"]
