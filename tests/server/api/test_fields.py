"""A field that selects an adapter or changes the answer is honoured or refused, on every route."""

import json
import shutil
from statistics import fmean
from typing import get_args

import msgspec
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from manylora import RequestError
from manylora.server.api import fields as fields_module
from manylora.server.api.field_table import GENERATION_FIELDS, SYNONYMS
from manylora.server.api.fields import read_struct
from manylora.server.api.lorax.request import LoraxBody, Parameters
from manylora.server.api.openai.schema import ChatBody, CompletionBody
from manylora.server.api.sglang.request import SamplingParams, SGLangBody

HELLO = [{"role": "user", "content": "hello"}]
TWO = {"max_new_tokens": 2}
#: A good request for each route and dialect.
GENERATING = {
    "completions": ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
    "chat": ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
    "sglang": ("/generate", {"text": "a", "sampling_params": TWO}),
    "lorax": ("/generate", {"inputs": "a", "parameters": TWO}),
}
TOKENIZING = {
    "tokenize": ("/tokenize", {"prompt": "a"}),
    "tokenize-chat": ("/tokenize", {"messages": HELLO}),
    "tokenize-lorax": ("/tokenize", {"inputs": "a"}),
    "detokenize": ("/detokenize", {"tokens": [5]}),
}
REQUESTS = GENERATING | TOKENIZING
#: Fields of OpenAI or of our structs that neither select an adapter nor change the answer, or that
#: only say how another field of the table works.
NO_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("stream", "stream_options", "stream_interval", "priority", "rid", "request_id"),
    *("adapter_source", "truncation_side", "parallel_tool_calls", "return_text_in_logprobs"),
    *("add_generation_prompt", "separate_reasoning", "include_reasoning"),
    "spaces_between_special_tokens",
}


def send(tiny, route, **fields):
    path, good = REQUESTS[route]
    return tiny.fetch(path, good | fields)


def refusal(tiny, route, **fields):
    status, reply = send(tiny, route, **fields)
    assert status == (422 if "lorax" in route else 400), reply
    return json.dumps(reply)


def json_names(struct):
    return {field.encode_name for field in msgspec.structs.fields(struct)}


@pytest.fixture
def adapters_used(tiny, monkeypatch):
    """The names that the frontend is asked for, to generate or to tokenize."""
    names, resolve = [], tiny.frontend.registry.resolve

    async def record(name, version=None):
        names.append(name)
        return await resolve(name, version)

    monkeypatch.setattr(tiny.frontend.registry, "resolve", record)
    return names


@pytest.mark.parametrize("route", REQUESTS)
def test_every_selector_works_on_every_route(tiny, adapters_used, route):
    for selector in ("model", "adapter_id", "lora_path", "lora_name"):
        adapters_used.clear()
        assert send(tiny, route, **{"model": "tiny", selector: "a"})[0] == 200
        assert set(adapters_used) == {"a"}
        assert send(tiny, route, **{selector: "absent"})[0] == 404
    assert "give only one" in refusal(tiny, route, model="head", adapter_id="a")
    assert send(tiny, route, model="tiny:a", adapter_id="a")[0] == 200
    for wrong in ("lora_id", "lora_request", "merged_adapters", "extra_body"):
        assert wrong in refusal(tiny, route, **{wrong: {"adapter_id": "a"}})


@pytest.mark.parametrize("route", REQUESTS)
def test_a_selector_that_no_route_has_is_refused_with_the_one_to_use(tiny, route):
    for field, value in (("adapter", "a"), ("adapter_name", "a"), ("lora", [{"id": 0}])):
        assert "as the request's model" in refusal(tiny, route, **{field: value})


@pytest.mark.parametrize("route", ["sglang", "lorax"])
def test_an_empty_selector_does_not_conflict_with_its_synonym(tiny, adapters_used, route):
    assert send(tiny, route, adapter_id="", lora_name="a")[0] == 200
    assert set(adapters_used) == {"a"}


def test_a_synonym_wins_over_an_empty_value(tiny):
    fields = {"prompt": "a", "stop": [], "stop_sequences": ["x"]}
    assert read_struct(fields, CompletionBody, tiny.frontend).stop == ["x"]


def test_a_completion_ignores_the_chat_templates_variables(tiny):
    variables = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    _, plain = send(tiny, "completions", temperature=0)
    status, reply = send(tiny, "completions", temperature=0, **variables)
    assert status == 200 and reply["choices"] == plain["choices"]


def test_selectors_in_lorax_parameters(tiny, adapters_used):
    for route in ("lorax", "tokenize-lorax"):
        for selector in ("adapter_id", "lora_path"):
            adapters_used.clear()
            assert send(tiny, route, parameters=TWO | {selector: "a"})[0] == 200
            assert set(adapters_used) == {"a"}
        assert "parameters.model" in refusal(tiny, route, parameters={"model": "a"})
        assert "only one" in refusal(tiny, route, model="head", parameters={"adapter_id": "a"})
    assert "parameters" in refusal(tiny, "chat", parameters={"adapter_id": "a"})
    assert send(tiny, "tokenize", adapters={"absent": 1})[0] == 404


@pytest.mark.parametrize("route", GENERATING)
def test_what_no_route_implements_is_refused_unless_it_is_off(tiny, route):
    on_and_off = {
        "return_indexer_topk": (True, False),
        "return_hidden_states": ([False, "last"], [False, None]),
        "logits_processors": (["x"], []),
        "thinking_token_budget": (0, -1),
        "web_search_options": ({}, None),
        "verbosity": ("low", "medium"),
    }
    for name, (on, _) in on_and_off.items():
        assert f"{name} is not supported" in refusal(tiny, route, **{name: on})
    off = {name: value for name, (_, value) in on_and_off.items()}
    assert send(tiny, route, **off, user="me", mystery=[1])[0] == 200


@pytest.mark.parametrize(
    ("struct", "good", "inner"),
    [
        (CompletionBody, {"prompt": "a"}, None),
        (ChatBody, {"messages": HELLO}, None),
        (ChatBody, {"messages": HELLO}, "structured_outputs"),
        (ChatBody, {"messages": HELLO}, "stream_options"),
        (SGLangBody, {"text": "a"}, None),
        (SGLangBody, {"text": "a"}, "sampling_params"),
        (LoraxBody, {"inputs": "a"}, None),
        (LoraxBody, {"inputs": "a"}, "parameters"),
    ],
)
def test_no_field_of_the_table_is_lost_anywhere(tiny, struct, good, inner):
    def read(fields):
        return read_struct(good | ({inner: fields} if inner else fields), struct, tiny.frontend)

    plain = read({})
    declared = json_names(type(getattr(plain, inner) if inner else plain))
    for name, harmless_values in GENERATION_FIELDS.items():
        if name in declared:
            continue
        for value in (None, *harmless_values):
            assert read({name: value}) == plain, name
        try:
            assert read({name: 7}) != plain, name  # under a synonym
        except RequestError as error:
            synonyms = next((group for group in SYNONYMS if name in group), [name])
            assert any(each in str(error) for each in synonyms)


def test_the_table_has_every_field_of_openai_and_of_our_dialects():
    names = {name for group in SYNONYMS for name in group}
    for module in (completion_create_params, chat_create_params):
        for form in get_args(module.CompletionCreateParams):
            names |= form.__annotations__.keys()
    for struct in (CompletionBody, ChatBody, SGLangBody, SamplingParams, LoraxBody, Parameters):
        names |= json_names(struct)
    assert names - GENERATION_FIELDS.keys() == NO_EFFECT


def image_message(**fields):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": fields}]}]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("sglang", {"temperature": 0}, "use sampling_params.temperature"),
        ("lorax", {"max_tokens": 5}, "use parameters.max_new_tokens"),
        ("completions", {"choice": ["a"]}, "use structured_outputs.choice"),
        ("completions", {"max_new_tokens": 3}, "max_new_tokens means max_tokens"),
        ("completions", {"messages": HELLO}, "messages is not supported"),
        ("lorax", {"parameters": {"logit_bias": {"5": 1}}}, "parameters.logit_bias"),
        (
            "lorax",
            {"parameters": {"response_format": {"type": "json_schema", "json_schema": {"a": 1}}}},
            "parameters.response_format.json_schema",
        ),
        ("sglang", {"sampling_params": [{"beam_width": 4}]}, "sampling_params[0].beam_width"),
        ("chat", {"messages": [HELLO[0] | {"prefix": True}]}, "messages[0].prefix"),
        ("chat", {"messages": [HELLO[0] | {"prefix": True}]}, "set continue_final_message"),
        ("chat", {"reasoning": {"effort": "low"}}, "takes reasoning_effort"),
        ("chat", {"messages": image_message(max_dynamic_patch=2)}, "image_url.max_dynamic_patch"),
        ("chat", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom tools"),
        ("chat", {"tool_choice": {"type": "custom", "custom": {"name": "f"}}}, "custom tools"),
        ("chat", {"tool_choice": {"type": "allowed_tools"}}, "needs the field allowed_tools"),
        ("chat", {"function_call": {"name": "f"}}, "there are no tools"),
        ("chat", {"functions": [{"name": "f"}], "tools": [{}]}, "not both"),
        ("tokenize-chat", {"documents": [{"text": "a"}]}, "documents"),
    ],
)
def test_a_refusal_names_the_place(tiny, route, fields, cause):
    assert cause in refusal(tiny, route, **fields)


def test_synonyms_are_honoured(tiny):
    for name in ("max_new_tokens", "max_completion_tokens"):
        assert len(tiny.tokens(**{name: 3}, ignore_eos=True)) == 3
    parameters = {"max_tokens": 3, "ignore_eos": True, "details": True}
    assert send(tiny, "lorax", parameters=parameters)[1]["details"]["generated_tokens"] == 3
    assert "prompt_token_ids" in send(tiny, "chat", return_prompt_token_ids=True)[1]
    with tiny.listen(model_sampling=False) as server:
        assert server.tokens(temperature=None, do_sample=False) == tiny.tokens()


def test_tokenize_gives_the_prompt_of_the_same_chat_request(tiny, tmp_path):
    folder = shutil.copytree(tiny.files / "a", tmp_path / "effort")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} {{ reasoning_effort }}")
    tiny.background.run(tiny.frontend.load("effort", folder))
    try:
        fields = {"adapter_id": "effort", "temperature": 0, "return_token_ids": True}
        prompts = []
        for effort in ("low", "high"):
            _, reply = send(tiny, "chat", **fields, reasoning_effort=effort)
            _, tokenized = send(tiny, "tokenize-chat", **fields, reasoning_effort=effort)
            assert tokenized["tokens"] == reply["prompt_token_ids"]
            prompts.append(tokenized["tokens"])
        assert prompts[0] != prompts[1]
    finally:
        tiny.background.run(tiny.frontend.unload("effort"))


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0, "top_k": 0, "temperature": 2},
        {"stop": ["", "zzzz"]},
        {"best_of": 0},
        {"seed": -(2**63)},
        {"stream_options": {"include_usage": None, "include_obfuscation": False}},
    ],
)
def test_the_edges_of_openais_ranges_are_served(tiny, fields):
    assert tiny.tokens(**fields) == tiny.tokens()


def test_a_response_format_needs_no_schema(tiny):
    form = {"type": "json_schema", "json_schema": {"name": "any", "strict": None}}
    assert tiny.complete(response_format=form)["choices"][0]["text"].lstrip().startswith("{")


@pytest.mark.parametrize("echo", [False, True])
def test_best_of_returns_the_likeliest_of_each_prompt(tiny, echo):
    fields = {"prompt": ["a", "on the"], "temperature": 1, "top_k": 0, "seed": 3, "max_tokens": 4}
    every = tiny.complete(**fields, n=5, logprobs=0)
    expected = []
    for candidates in (every["choices"][:5], every["choices"][5:]):
        ranked = sorted(candidates, key=lambda each: -fmean(each["logprobs"]["token_logprobs"]))
        expected += [each["token_ids"] for each in ranked[:2]]
    best = tiny.complete(**fields, n=2, best_of=5, echo=echo)
    assert [each["token_ids"] for each in best["choices"]] == expected
    assert [(each["index"], each["logprobs"]) for each in best["choices"]] == [
        (index, None) for index in range(4)
    ]
    assert best["choices"][3]["text"].startswith("on the") == echo
    assert best["usage"]["completion_tokens"] == every["usage"]["completion_tokens"]
    assert tiny.complete(**fields, best_of=2, logprobs=0)["choices"][0]["logprobs"]["tokens"]


BIAS = dict.fromkeys(map(str, range(1025)), 1)
MANY = [None] * 2049


@pytest.mark.parametrize(
    ("route", "fields", "path"),
    [
        ("completions", {"logit_bias": BIAS}, "logit_bias"),
        ("completions", {"stop_token_ids": MANY}, "stop_token_ids"),
        ("completions", {"stop": MANY}, "stop"),
        ("completions", {"prompt": [[]] * 2049}, "prompt"),
        ("completions", {"prompt": [5] * (2**20 + 1)}, "prompt"),
        ("completions", {"prompt": [[5] * (2**20 + 1)]}, "prompt[0]"),
        ("completions", {"lora_path": MANY}, "lora_path"),
        ("completions", {"adapters": BIAS}, "adapters"),
        ("chat", {"structured_outputs": {"choice": [""] * 2**19}}, "structured_outputs.choice"),
        ("chat", {"messages": [{}] * 10_001}, "messages"),
        ("chat", {"functions": MANY}, "functions"),
        ("chat", {"tool_choice": {"allowed_tools": {"tools": MANY}}}, "allowed_tools.tools"),
        ("chat", {"chat_template_kwargs": BIAS}, "chat_template_kwargs"),
        ("sglang", {"sampling_params": MANY}, "sampling_params"),
        ("sglang", {"sampling_params": [{"logit_bias": BIAS}]}, "sampling_params[0].logit_bias"),
        ("sglang", {"image_data": MANY}, "image_data"),
        ("lorax", {"parameters": {"merged_adapters": {"weights": MANY}}}, "weights"),
        ("tokenize-chat", {"tools": MANY}, "tools"),
        ("detokenize", {"tokens": [[]] * 2049}, "tokens"),
    ],
)
def test_a_large_field_is_refused_before_it_is_converted(tiny, monkeypatch, route, fields, path):
    converted = []
    monkeypatch.setattr(fields_module, "convert", lambda *arguments: converted.append(arguments))
    message = refusal(tiny, route, **fields)
    assert f"{path} has " in message and "entries; the limit is" in message
    assert not converted


def test_sizes_that_only_add_up_are_limited_too(tiny):
    shared = {"choice": ["a"] * 1025}
    assert "over all prompts" in refusal(tiny, "sglang", text=["a"] * 2048, sampling_params=shared)
    messages = [{"role": "user", "content": [0] * 40_000}] * 2
    assert "65536 content parts" in refusal(tiny, "chat", messages=messages)
