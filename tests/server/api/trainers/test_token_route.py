"""vLLM's `/inference/v1/generate`."""

import pytest

from tests.support.checks import TOLERANCE, prompt
from tests.support.events import read_events
from tests.support.tiny import Oracle

PATH = "/inference/v1/generate"
PROMPT = prompt(20)
SAMPLED = {"max_tokens": 8, "ignore_eos": True, "seed": 1}


def body(params=(), **fields):
    return {"token_ids": PROMPT, "sampling_params": SAMPLED | dict(params)} | fields


def generate(server, params=(), **fields):
    status, reply = server.fetch(PATH, body(params, **fields))
    assert status == 200, reply
    return reply


def logprobs(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny.files / "base", tiny.files / "head")


def test_samples_have_pefts_logprobs(tiny, oracle):
    params = {"n": 2, "logprobs": 2, "prompt_logprobs": 1, "logprob_token_ids": [7]}
    reply = generate(tiny, params, model="head", request_id="mine", return_token_ids=True)
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("mine", PROMPT)
    assert reply["adapter_digest"] == tiny.frontend.registry.get("head").digest
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (20, 16)
    first, second = reply["choices"]
    assert first["token_ids"] != second["token_ids"]  # generation_config.json has a top_k of 1

    tokens = second["token_ids"]
    rows = oracle.distributions(PROMPT + tokens)[19:]
    for token, entry, row in zip(tokens, second["logprobs"]["content"], rows, strict=False):
        assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
        assert entry["rank"] == (row >= row[token]).sum()
        found = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
        assert list(found) == list(dict.fromkeys([token, *row.topk(2).indices.tolist(), 7]))
        assert list(found.values()) == pytest.approx(row[list(found)].tolist(), abs=TOLERANCE)
    plain = Oracle(tiny.files / "base").score(PROMPT + tokens)[-8:].tolist()
    assert logprobs(second) != pytest.approx(plain, abs=100 * TOLERANCE)

    nothing, *positions = reply["prompt_logprobs"]
    scores = [next(iter(position.values()))["logprob"] for position in positions]  # as prime-rl
    assert nothing is None and scores == pytest.approx(oracle.score(PROMPT).tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("mode", ["tokens", "text"])
def test_a_stream_adds_up_to_the_whole_reply(tiny, mode):
    fields = {"model": "a", "output_mode": mode, "return_token_ids": True}
    [whole] = generate(tiny, {"logprobs": 0}, **fields)["choices"]
    streamed = body({"logprobs": 0}, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, usage, done = read_events(tiny.url + PATH, streamed)
    parts = [chunk["choices"][0] for chunk in chunks]
    assert (done, usage["usage"]["completion_tokens"]) == ("[DONE]", 8)
    assert (chunks[0]["prompt_token_ids"], parts[-1]["finish_reason"]) == (PROMPT, "length")
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    values = [value for part in parts for value in logprobs(part)]
    assert values == pytest.approx(logprobs(whole), abs=TOLERANCE)
    assert ("text" in whole) == (mode == "text")
    assert "".join(part.get("text", "") for part in parts) == whole.get("text", "")


def test_where_an_answer_ends(tiny):
    tokens = generate(tiny)["choices"][0]["token_ids"]
    [choice] = generate(tiny, {"stop_token_ids": [tokens[3]]})["choices"]
    assert choice["token_ids"] == tokens[: tokens.index(tokens[3]) + 1]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", tokens[3])
    constrained = {"structured_outputs": {"choice": ["yes"]}, "ignore_eos": False}
    assert generate(tiny, constrained, output_mode="text")["choices"][0]["text"] == "yes"
    with tiny.listen(default_sampling={"max_tokens": 3, "temperature": 0}) as server:
        assert generate(server, {"max_tokens": None})["choices"][0]["token_ids"] == tokens[:3]


def test_what_only_concerns_vllms_internals_has_no_effect(tiny):
    internal = {"output_kind": 2, "detokenize": False, "return_token_ids": True, "stop": None}
    reply = generate(tiny, internal | {"routed_experts_prompt_start": 0}, features=None)
    assert reply["choices"] == generate(tiny)["choices"]


@pytest.mark.parametrize(
    ("params", "fields", "status", "cause"),
    [
        ({}, {"model": "absent"}, 404, "absent"),
        ({}, {"token_ids": []}, 400, "token_ids"),
        ({}, {"token_ids": [10**6]}, 400, "1000000"),
        ({}, {"token_ids": [5] * 5000}, 400, "4096"),
        ({}, {"sampling_params": None}, 400, "sampling_params"),
        ({}, {"temperature": 0}, 400, "use sampling_params.temperature"),
        ({}, {"features": {"mm_hashes": {}}}, 400, "features is not supported"),
        ({}, {"output_mode": "derender"}, 400, "output_mode"),
        ({}, {"return_routed_experts": True}, 400, "return_routed_experts"),
        ({"routed_experts_prompt_start": 3}, {}, 400, "routed_experts_prompt_start"),
        ({"use_beam_search": True}, {}, 400, "sampling_params.use_beam_search"),
        ({"top_p": 2}, {"stream": True}, 400, "top_p"),
    ],
)
def test_refusals(tiny, params, fields, status, cause):
    found, reply = tiny.fetch(PATH, body(params, **fields))
    assert found == status and cause in reply["error"]["message"]
