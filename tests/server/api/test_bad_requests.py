"""One bad request must not hurt another: each test here runs beside a good stream."""

import http.client
import json

import openai
import pytest

from manylora.spec.options import Quotas
from tests.support.deadlines import TIMEOUT, wait_until
from tests.support.launcher import COMPLETIONS_ARE_FINE

GOOD = {"model": "a", "prompt": "on the", "temperature": 0, "max_tokens": 40}
pytestmark = COMPLETIONS_ARE_FINE
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def solo(tiny):
    return tiny.tokens(**GOOD, ignore_eos=True)


@pytest.fixture(autouse=True)
def good_stream(tiny, solo):
    extra = {"ignore_eos": True, "return_token_ids": True}
    stream = tiny.client.completions.create(**GOOD, stream=True, extra_body=extra)
    yield
    assert [token for chunk in stream for token in chunk.choices[0].token_ids] == solo
    assert tiny.fetch("/health")[0] == 200


def refused(tiny, path, body, status, cause):
    found, reply = tiny.fetch(path, body)
    assert (found, reply["code"]) == (status, status), reply
    assert cause in reply["message"]
    assert reply == {"error": reply["error"], "object": "error", **reply["error"]}
    return reply


@pytest.mark.parametrize("token", [-1, 300, 2**63, 10**30])
@pytest.mark.parametrize("field", ["prompt", "logit_bias", "stop_token_ids"])
def test_ids_outside_the_vocabulary(tiny, field, token):
    body = {"prompt": "a", field: {str(token): 1} if field == "logit_bias" else [token]}
    assert refused(tiny, "/v1/completions", body, 400, field)["param"] == field


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": "", "add_special_tokens": False}, "empty"),
        ({"prompt": ["a", 1]}, "mixes"),
        ({"prompt": [1.5]}, "prompt[0]"),
        ({"prompt": [5] * 4096}, "maximum context length is 4096"),
        ({"prompt": "word " * 200_000, "stream": True}, "maximum context length is 4096"),
        ({"prompt": ["a"] * 33, "n": 128}, "the limit is 4096"),
        ({"prompt": "a" * 2**19, "n": 128}, "length times n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"temperature": "NaN"}, "temperature"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "out of range"),
        ({"top_p": -0.1}, "top_p"),
        ({"n": 0}, "n must"),
        ({"seed": 2**64}, "seed"),
        ({"logprobs": 101}, "logprobs"),
        ({"stop": ["x" * 1025]}, "stop"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"cache_salt": "x", "extra_key": "y" * 1024}, "cache_salt"),
        ({"lora_path": ["a", "a"]}, "2 entries"),
        ({"model": "a", "lora_path": "head"}, "give only one"),
        ({"best_of": 3, "stream": True}, "cannot be streamed"),
        ({"best_of": 2, "n": 3}, "less than n"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"bad_words": [" "]}, "each bad word"),
        ({"bad_words": ["a b " * 40]}, "more than 32 tokens"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "regex": "a"}, "does not go with a constraint"),
        ({"guided_regex": "("}, "unclosed group"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"guided_choice": []}, "one or more strings"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"regex": "a" * (2**18 + 1)}, "--max-schema-size"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "not both"),
        ({"regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "structures"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"truncate_prompt_tokens": 0}, "truncated to 1 or more"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"rid": "x" * 257}, "256 characters"),
        ({"rid": ["x", "y"]}, "2 entries"),
        ({"priority": 2**63}, "priority"),
    ],
)
def test_wrong_completions(tiny, fields, cause):
    refused(tiny, "/v1/completions", {"prompt": "a"} | fields, 400, cause)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "no tools here"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"chat_template": "x"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "may not set"),
        ({"tools": [{"type": "function"}]}, "tools[0] must be like"),
        ({"tools": [{"function": {"name": "f"}}]}, "writes no tool calls"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "function.name"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "both"),
    ],
)
def test_wrong_chats(tiny, fields, cause):
    refused(tiny, "/v1/chat/completions", {"messages": HELLO} | fields, 400, cause)


def test_an_invalid_schema_straight_after_a_valid_one(tiny):
    for _ in range(2):  # the second time, both are cached
        assert tiny.complete(guided_json={"const": 7})["choices"][0]["text"] == "7"
        refused(tiny, "/v1/completions", {"prompt": "a", "guided_json": {"type": "7"}}, 400, "7")


def test_unsupported_fields_pass_at_their_defaults(tiny):
    defaults = {"response_format": {"type": "text"}, "tools": [], "best_of": 1, "suffix": None}
    assert tiny.tokens(**defaults) == tiny.tokens()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "out of range"),
        (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), "out of range"),
        (b'{"prompt": "a \\ud800 and more"}', "surrogate"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'["a"]', "JSON object"),
        (b'{"prompt": "a", "x": %b}' % (b"[" * 64 + b"]" * 64), "64 levels"),
        (b'{"prompt": "a", "x": %b}' % (b"[" * 10**6), "64 levels"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_broken_json(tiny, body, cause):
    refused(tiny, "/v1/completions", body, 400, cause)


@pytest.mark.parametrize("model", ["b", "default", "other:a", "tiny:b", "tiny:", "../a", "a\n"])
def test_an_unknown_name_is_never_the_base(tiny, model):
    body = {"model": model, "prompt": "a", "stream": True}
    assert refused(tiny, "/v1/completions", body, 404, "'tiny'")["param"] == "model"


def test_errors_of_http_itself_are_json_too(tiny):
    refused(tiny, "/v1/nothing", None, 404, "Not Found")
    status, reply = tiny.fetch("/v1/models/nothing")
    assert (status, reply["error"]["code"]) == (404, "model_not_found")
    refused(tiny, "/v1/completions", None, 405, "Not Allowed")
    refused(tiny, "/v1/completions", b" " * (2**24 + 1), 413, str(Quotas().max_body_size))


def test_an_adapter_that_overflows_fails_alone_and_leaves_no_dirty_page(tiny):
    prompt = list(range(200, 240))
    before = tiny.tokens(prompt=prompt, cache_salt="before")
    for stream in (False, True):
        with pytest.raises(openai.APIStatusError, match="not finite") as caught:
            tiny.client.completions.create(model="nan", prompt=prompt, stream=stream)
        assert caught.value.status_code == 424
    assert tiny.tokens(prompt=prompt, cache_salt="after") == before


def test_what_can_never_fit_the_pool_is_refused_before_the_stream(tiny):
    body = {"model": "big", "prompt": [5] * 4090, "stream": True}
    refused(tiny, "/v1/completions", body, 400, "pool")


def send(tiny, **fields):
    """Start a request, and leave its reply unread."""
    connection = http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=TIMEOUT)
    body = {"model": "head", "prompt": "a", "ignore_eos": True} | fields
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def idle(tiny):
    stats = tiny.stats()
    return not stats.running and not stats.waiting


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(tiny, stream):
    wait_until(lambda: idle(tiny))
    before = tiny.stats().steps
    connection = send(tiny, max_tokens=4000, stream=stream)
    wait_until(lambda: not idle(tiny))
    connection.close()
    wait_until(lambda: idle(tiny))
    assert tiny.stats().steps - before < 4000


def test_a_client_that_stops_reading_stalls_nobody(tiny, solo):
    """Its reply of about 9 MB is more than the sockets' buffers take."""
    fields = {"echo": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    connection = send(tiny, prompt=[5] * 200, n=64, max_tokens=2, stream=True, **fields)
    response = connection.getresponse()
    wait_until(lambda: idle(tiny))
    assert tiny.tokens(**GOOD, ignore_eos=True) == solo
    assert response.read().count(b'"finish_reason":"length"') == 64
    connection.close()
