"""The fields and shapes of OpenAI's routes, on a tiny model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import pytest

from tests.support.launcher import COMPLETIONS_ARE_FINE, open_url, strict_json
from tests.support.text import ID, byte_ids
from tests.support.tiny import Oracle

pytestmark = COMPLETIONS_ARE_FINE
HELLO = [{"role": "user", "content": "hello"}]


def events(tiny, path, **body):
    with open_url(tiny.url + path, body | {"stream": True}) as response:
        assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
        *chunks, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(chunk.removeprefix("data: ")) for chunk in chunks]


def test_every_way_to_name_an_adapter_or_the_base(tiny):
    base, adapted = tiny.tokens(), tiny.tokens(model="a")
    assert base != adapted
    for model in ("", None, "tiny", "org/tiny:v1"):
        assert tiny.tokens(model=model) == base
    for fields in ({"model": "tiny: a"}, {"model": "org/tiny:v1:a"}, {"lora_path": "a"}):
        assert tiny.tokens(**fields) == adapted
    reply = tiny.complete(prompt=["in the night"] * 2, lora_path=["a", None])
    assert [choice["token_ids"] for choice in reply["choices"]] == [adapted, base]
    assert (reply["model"], tiny.complete(model="tiny:a")["model"]) == ("tiny", "tiny:a")


def test_choices_of_several_prompts_and_their_usage(tiny):
    fields = {"temperature": 1, "top_k": -1, "seed": 5, "n": 2, "max_tokens": 6, "min_tokens": 6}
    reply = tiny.complete(prompt=[[1, 5], [1, 6, 7]], **fields)
    choices = reply["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    assert [len(choice["prompt_token_ids"]) for choice in choices] == [2, 2, 3, 3]
    assert choices[0]["token_ids"] != choices[1]["token_ids"] == choices[1]["response_token_ids"]
    assert tiny.complete(prompt=[[1, 5], [1, 6, 7]], **fields)["choices"] == choices
    assert reply["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 24,
        "total_tokens": 29,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_unset_and_null_fields_come_from_the_generation_config(tiny):
    greedy = tiny.tokens(ignore_eos=True)
    assert len(greedy) == 16
    unset = {"temperature": None, "ignore_eos": True, "seed": 1, "stop": None, "mystery": {"a": 1}}
    assert tiny.tokens(**unset, top_k=None) == greedy  # its top_k is 1
    assert tiny.tokens(**unset, top_k=0) != greedy


@pytest.mark.parametrize("narrow", [{"temperature": 1e-8}, {"top_p": 1e-6}, {"min_p": 1}])
def test_narrow_sampling_is_greedy(tiny, narrow):
    assert tiny.tokens(**{"temperature": 1, "top_k": 0} | narrow) == tiny.tokens()


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_reach_the_engine(tiny, name):
    fields = {"max_tokens": 100, "ignore_eos": True}
    assert len(set(tiny.tokens(**fields, **{name: 2}))) > len(set(tiny.tokens(**fields)))


@pytest.mark.parametrize("end", [298, 299, 2])  # the generation config's, and the tokenizer's
def test_each_end_token_stops(tiny, end):
    bias = {"logit_bias": {str(end): 100}, "max_tokens": 5}
    [choice] = tiny.complete(**bias)["choices"]
    assert (choice["token_ids"], choice["text"]) == ([end], "")
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
    assert tiny.tokens(**bias, ignore_eos=True) == tiny.tokens(**bias, ignore_eos_token=True)
    assert tiny.tokens(**bias, ignore_eos=True) == [end] * 5
    assert tiny.tokens(**bias, min_tokens=3).index(end) == 3


def test_stop_token_ids_hold_even_with_ignore_eos(tiny):
    fields = {"logit_bias": {ID["x"]: 100}, "stop_token_ids": [ID["x"]], "ignore_eos": True}
    [choice] = tiny.complete(**fields)["choices"]
    assert (choice["text"], choice["stop_reason"], choice["matched_stop"]) == ("", ID["x"], ID["x"])
    assert tiny.complete(**fields, no_stop_trim=True)["choices"][0]["text"] == "x"


def test_an_answer_is_shortened_to_the_context(tiny):
    [choice] = tiny.complete(prompt=[5] * 4093, max_tokens=10**6, ignore_eos=True)["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (3, "length")


def test_the_prefix_cache_knows_salts_and_adapters(tiny):
    def cached(**fields):
        reply = tiny.complete(prompt=list(range(100, 140)), max_tokens=1, **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    asks = [{"cache_salt": "x"}, {"cache_salt": "y"}, {"cache_salt": "x", "extra_key": "y"}]
    asks.append({"cache_salt": "x", "model": "a"})
    asks += [{"cache_salt": "xy"}, {"cache_salt": "1:xy"}, {"extra_key": "xy"}]
    assert [cached(**fields) for fields in asks * 2] == [0] * 7 + [32] * 7


def test_joined_chunks_equal_the_whole_reply_on_random_bytes(tiny):
    body = {"prompt": ["a", "é"], "n": 3, "seed": 0, "top_k": 0, "max_tokens": 60, "echo": True}
    body |= {"logprobs": 1, "return_token_ids": True}
    whole = tiny.complete(**body, temperature=1)
    assert all("\ufffd" in choice["text"] for choice in whole["choices"])
    *chunks, last = events(tiny, "/v1/completions", **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {chunk["id"] for chunk in chunks} == {last["id"]}
    for choice in whole["choices"]:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [i for part in parts for i in part["token_ids"]] == choice["token_ids"]
        assert [part["finish_reason"] for part in parts if part["finish_reason"]] == [
            choice["finish_reason"]
        ]
        for key in ("tokens", "text_offset"):
            assert [x for part in parts for x in part["logprobs"][key]] == choice["logprobs"][key]


def test_a_chat_stream_opens_each_choice_and_counts_as_it_goes(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": HELLO, "n": 2, "max_tokens": 99, "max_completion_tokens": 5}
    chunks = events(tiny, "/v1/chat/completions", **body, ignore_eos=True, stream_options=options)
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert [chunk["choices"][0]["delta"] for chunk in chunks[:2]] == [
        {"role": "assistant", "content": ""}
    ] * 2
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts[0], counts[-1], counts) == (0, 10, sorted(counts))


def test_a_chat_without_a_limit_goes_past_the_limit_of_completions(tiny):
    body = {"messages": HELLO, "min_tokens": 300, "logit_bias": {2: 100}}
    assert tiny.fetch("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 301


def test_half_a_character_in_the_prompt_stays_out_and_a_leading_space_stays_in(tiny):
    prompt = [1, ID["a"], *byte_ids("😀".encode()[:2])]
    reply = tiny.complete(prompt=prompt, logit_bias={ID["▁the"]: 100}, max_tokens=2)
    assert reply["choices"][0]["text"] == " the the"


def test_logprobs_are_raw_and_strict_json_under_top_k_1(tiny):
    body = {"messages": HELLO, "top_k": 1, "logprobs": True, "top_logprobs": 5, "max_tokens": 1}
    body |= {"logit_bias": {byte_ids(b"\xe2")[0]: 100}, "return_token_ids": True}
    _, reply = tiny.fetch("/v1/chat/completions", body)
    [at] = reply["choices"][0]["logprobs"]["content"]
    expected = Oracle(tiny.files / "base").distributions(reply["prompt_token_ids"])[-1]
    assert (at["token"], at["bytes"]) == ("bytes:\\xe2", [0xE2])
    assert at["logprob"] == pytest.approx(expected[byte_ids(b"\xe2")].item(), abs=1e-3)
    assert [top["logprob"] for top in at["top_logprobs"]] == pytest.approx(
        expected.topk(5).values.tolist(), abs=1e-3
    )


def test_generated_and_scored_logprobs_agree_for_a_head_adapter(tiny):
    """The cache is warm, the prompt takes three chunks, and other adapters share the batch."""
    fields = {"logprobs": 1, "return_tokens_as_token_ids": True}
    [made] = tiny.complete(model="head", max_tokens=150, ignore_eos=True, **fields)["choices"]
    tokens = made["prompt_token_ids"] + made["token_ids"]
    reply = tiny.complete(
        prompt=[tokens] * 3, lora_path=["a", "head", None], echo=True, max_tokens=0, **fields
    )
    _, scored, base = (choice["logprobs"] for choice in reply["choices"])
    values = scored["token_logprobs"]
    assert scored["tokens"] == [f"token_id:{token}" for token in tokens]
    assert values[0] is scored["top_logprobs"][0] is None
    assert values[-150:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-3)
    expected = Oracle(tiny.files / "base", tiny.files / "head").score(tokens).tolist()
    assert values[1:] == pytest.approx(expected, abs=1e-3)
    assert base["token_logprobs"][1:] != pytest.approx(expected, abs=0.1)
    # lm-eval calls a token greedy only if these two are equal.
    assert [max(top.values()) for top in scored["top_logprobs"][-150:]] == values[-150:]


def test_a_prompt_that_fills_the_context_can_be_scored(tiny):
    prompt = [3 + i % 290 for i in range(4096)]
    reply = tiny.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    [choice] = reply["choices"]
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)
    expected = Oracle(tiny.files / "base").score(prompt).tolist()
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


def test_many_clients_at_once_get_their_own_answers(tiny):
    def ask(i):
        return tiny.tokens(prompt=[1, 3 + i], model=["", "a", "head"][i % 3], max_tokens=4)

    with ThreadPoolExecutor(60) as threads:
        assert list(threads.map(ask, range(60))) == [ask(i) for i in range(60)]


def test_health_fails_until_the_model_is_ready(tiny):
    status, body = tiny.health_while_starting
    assert (status, body["message"]) == (503, "the model is still loading.")
    assert tiny.fetch("/health") == (200, "")


def test_numbers_may_come_as_floats_or_text_but_a_prompt_of_digits_stays_text(tiny):
    assert tiny.tokens(prompt=["12"], max_tokens=3.0, temperature="0") == tiny.tokens(
        prompt="12", max_tokens=3
    )


def test_prompt_logprobs_have_ranks_and_agree_with_echo(tiny):
    prompt = [1, 270, 271, 272]
    [choice] = tiny.complete(prompt=prompt, prompt_logprobs=3, echo=True, logprobs=1)["choices"]
    first, *rest = choice["prompt_logprobs"]
    assert first is None and len(rest) == 3
    echoed = choice["logprobs"]
    for at, (token, entries) in enumerate(zip(prompt[1:], rest, strict=True), 1):
        own = entries[str(token)]
        assert own["logprob"] == echoed["token_logprobs"][at]
        assert own["decoded_token"] == echoed["tokens"][at]
        best = sorted(entries.values(), key=lambda entry: -entry["logprob"])
        assert [entry["rank"] for entry in best] == sorted({1, 2, 3, own["rank"]})
        assert len(echoed["top_logprobs"][at]) <= 2
    fields = {"model": "a", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
    create = partial(tiny.client.chat.completions.create, extra_body={"prompt_logprobs": 0})
    reply = create(**fields)
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens
    chunks = [chunk.model_extra.get("prompt_logprobs") for chunk in create(**fields, stream=True)]
    assert [len(found) for found in chunks if found] == [reply.usage.prompt_tokens]


def test_listed_ids_are_reported_beside_the_likeliest(tiny):
    fields = {"logprobs": 0, "logprob_token_ids": [7], "return_tokens_as_token_ids": True}
    [choice] = tiny.complete(max_tokens=1, **fields)["choices"]
    [top] = choice["logprobs"]["top_logprobs"]
    assert set(top) == {"token_id:7", f"token_id:{choice['token_ids'][0]}"}


def test_a_truncated_prompt_is_what_runs_and_what_is_echoed(tiny):
    fields = {"prompt": "in the a", "echo": True, "logprobs": 0, "max_tokens": 0}
    [left] = tiny.complete(truncate_prompt_tokens=2, **fields)["choices"]
    assert (left["text"], left["logprobs"]["text_offset"]) == (" the a", [0, 4])
    [right] = tiny.complete(truncate_prompt_tokens=2, truncation_side="right", **fields)["choices"]
    assert right["logprobs"]["tokens"] == ["<s>", " in"]


def test_a_chat_echoes_the_message_that_it_continues(tiny):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}]
    extra = {"continue_final_message": True, "echo": True, "regex": "on"}
    reply = tiny.client.chat.completions.create(model="a", messages=messages, extra_body=extra)
    assert reply.choices[0].message.content == "soon"


def test_a_callers_id_names_the_reply_and_aborts_it(tiny):
    assert tiny.complete(rid="r1")["id"] == "r1"
    assert tiny.complete(request_id="r2")["id"] == "cmpl-r2"
    fields = {"model": "a", "prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
    headers = {"X-Request-Id": "r3"}
    with tiny.client.completions.create(**fields, stream=True, extra_headers=headers) as stream:
        assert tiny.fetch("/abort_request", {"rid": "r3"})[0] == 200
        *_, last = stream
    assert (last.id, last.choices[0].finish_reason) == ("cmpl-r3", "abort")


def test_priority_reaches_the_engine_from_body_or_header(tiny, monkeypatch):
    seen, submit = [], tiny.frontend.engine.submit

    def spy(requests, receive):
        seen.append(requests[0].priority)
        submit(requests, receive)

    monkeypatch.setattr(tiny.frontend.engine, "submit", spy)
    tiny.complete(priority=3)
    with tiny.listen(priority="low_first") as other:
        other.complete(priority=3)
        other.fetch("/v1/completions", {"prompt": "a"}, {"X-Vllm-Priority": "-2"})
    assert seen == [0, 3, -2]


def test_the_operators_defaults(tiny):
    sampled = {"temperature": None, "seed": 1, "ignore_eos": True}
    with tiny.listen(model_sampling=False) as other:
        assert other.tokens(**sampled) == tiny.tokens(**sampled, top_k=0) != tiny.tokens(**sampled)
    defaults = {"max_tokens": 3, "n": 2, "ignore_eos": True}
    with tiny.listen(default_sampling=defaults, tokens_as_ids=True, always_usage=True) as other:
        reply = other.complete(logprobs=0)
        assert reply["usage"]["completion_tokens"] == 6
        assert reply["choices"][1]["logprobs"]["tokens"][0].startswith("token_id:")
        assert other.complete(max_tokens=5, n=1)["usage"]["completion_tokens"] == 5
        chunks = list(other.client.completions.create(model="a", prompt="a", stream=True))
        assert all(chunk.usage for chunk in chunks) and not chunks[-1].choices


def test_bad_words_and_allowed_token_ids(tiny):
    space, n = tiny.fetch("/tokenize", {"prompt": "n", "add_special_tokens": False})[1]["tokens"]
    # The penalty makes the two favoured tokens take turns.
    pushed = {"logit_bias": {space: 100, n: 99}, "frequency_penalty": 2, "max_tokens": 30}
    assert (space, n) in pairwise(tiny.tokens(**pushed))
    assert (space, n) not in pairwise(tiny.tokens(**pushed, bad_words=["n"]))
    assert set(tiny.tokens(**pushed, allowed_token_ids=[7, 8])) <= {7, 8}
