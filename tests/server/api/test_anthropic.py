"""Anthropic's Messages API, through the `anthropic` client."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, message_create_params
from anthropic.types.beta import message_create_params as beta_create_params

from manylora.server.api.anthropic.schema import BODY_FIELDS, MessagesBody
from manylora.spec.messages import Failure, Output
from tests.support.deadlines import TIMEOUT
from tests.support.text import NO_WHITE_SPACE

pytestmark = pytest.mark.usefixtures("agent")
BRIEF = {"temperature": 0, "logit_bias": NO_WHITE_SPACE}
HELLO = [{"role": "user", "content": "hello"}]


class Trip(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Zürich"]
    late: bool


TOOLS = [{"name": "trip", "description": "Book it", "input_schema": Trip.model_json_schema()}]
OSLO = {"city": "Oslo", "late": True}
CALL = '<tool_call>{"name": "trip", "arguments": {"city": "Oslo", "late": true}}</tool_call>'


def client_of(server, **key):
    key = key or {"api_key": "none"}
    return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=TIMEOUT, **key)


@pytest.fixture(scope="module")
def client(tiny):
    with client_of(tiny) as client:
        yield client


def outline(message):
    """Each block's type and content."""
    fields = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def create(client, **fields):
    """The message, once its stream has been seen to join to the same."""
    fields = {"model": "a", "messages": HELLO, "max_tokens": 200} | fields
    whole = Message.model_validate(client.messages.create(**fields).to_dict())
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert outline(streamed) == outline(whole)
    assert [getattr(block, "signature", None) for block in streamed.content] == [
        getattr(block, "signature", None) for block in whole.content
    ]
    assert streamed.stop_reason == whole.stop_reason
    assert streamed.stop_sequence == whole.stop_sequence
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_the_answer_is_the_chat_completions(tiny, client):
    system = "be brief, and tell nothing but the truth"
    sampling = {"temperature": 1, "top_k": 50, "seed": 3}
    messages = [{"role": "system", "content": system}, *HELLO]
    body = {"model": "a", "messages": messages, "max_tokens": 12} | sampling
    _, chat = tiny.fetch("/v1/chat/completions", body)
    text = chat["choices"][0]["message"]["content"]
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    message = create(client, system=blocks, max_tokens=12, extra_body=sampling)
    assert (outline(message), message.stop_reason) == ([("text", text)], "max_tokens")
    assert message.adapter_digest == chat["adapter_digest"] is not None

    usage = message.usage
    count = client.messages.count_tokens(model="a", system=system, messages=HELLO).input_tokens
    assert usage.cache_read_input_tokens > 0 and usage.output_tokens == 12
    assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert count == chat["usage"]["prompt_tokens"]


def test_why_an_answer_ended(tiny, client, says):
    count = client.messages.count_tokens(model="a", messages=HELLO).input_tokens
    nearly_full = [{"role": "user", "content": "hello" + " a" * (4096 - count - 2)}]
    fields = {"messages": nearly_full, "max_tokens": 3, "ignore_eos": True}
    assert tiny.fetch("/v1/messages", fields)[1]["stop_reason"] == "model_context_window_exceeded"
    says("a", "one.two")
    assert create(client).stop_reason == "end_turn"
    message = create(client, stop_sequences=[".t"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".t")
    assert outline(message) == [("text", "one")]


def test_the_client_parses_structured_output_and_forced_calls(client):
    fields = {"model": "a", "messages": HELLO, "max_tokens": 200, "extra_body": BRIEF}
    parsed = client.messages.parse(**fields, output_format=Trip)
    assert isinstance(parsed.parsed_output, Trip)
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool"}):
        choice |= {"name": "trip"}
        fields = {"tools": TOOLS, "tool_choice": choice, "extra_body": BRIEF}
        message = create(client, model="agent", thinking={"type": "disabled"}, **fields)
        [call] = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "trip") and Trip(**call.input)


@pytest.mark.parametrize(("display", "shown"), [("summarized", "hm"), ("omitted", "")])
def test_a_loop_of_tool_calls_is_the_chat_completions_prompt(
    tiny, client, says, asked, display, shown
):
    says("agent", f"<think>hm</think>so{CALL}")
    thinking = {"type": "adaptive", "display": display}
    common = {"model": "agent", "tools": TOOLS, "thinking": thinking}
    first = create(client, **common)
    assert outline(first) == [("thinking", shown), ("text", "so"), ("tool_use", OSLO)]
    assert (first.stop_reason, first.usage.output_tokens_details.thinking_tokens) == ("tool_use", 3)

    call_id = first.content[2].id
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "full", "is_error": True}
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "and"}]},
        {"role": "user", "content": "now?"},
    ]
    fields = {"messages": HELLO + turns, "max_tokens": 9, "output_config": {"effort": "low"}}
    client.messages.create(**common, **fields)
    call = {"id": call_id, "type": "function", "function": {"name": "trip", "arguments": OSLO}}
    function = {"name": "trip", "description": "Book it", "parameters": TOOLS[0]["input_schema"]}
    tiny.client.chat.completions.create(
        model="agent",
        tools=[{"type": "function", "function": function}],
        reasoning_effort="low",
        messages=[
            *HELLO,
            {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "Error: full"},
            {"role": "user", "content": "and\nnow?"},
        ],
    )
    assert asked[-2].prompt == asked[-1].prompt


def test_text_between_calls_follows_them_in_a_stream(client, says):
    says("agent", f"{CALL}and{CALL}")
    with client.messages.stream(model="agent", tools=TOOLS, messages=HELLO, max_tokens=999) as got:
        message = got.get_final_message()
    assert outline(message) == [("tool_use", OSLO), ("tool_use", OSLO), ("text", "and")]


def test_arguments_that_are_no_json_are_kept(client, says):
    says("agent", '<tool_call>{"name": "trip", "arguments": {oslo}}</tool_call>')
    message = client.messages.create(model="agent", tools=TOOLS, messages=HELLO, max_tokens=99)
    assert outline(message) == [("tool_use", {"INVALID_JSON": "{oslo}"})]


def test_thinking_beyond_its_budget_ends_the_answer(client, says, asked):
    says("agent", "<think>bcd</think>so")
    within = create(client, model="agent", thinking={"type": "enabled", "budget_tokens": 4})
    assert outline(within) == [("thinking", "bcd"), ("text", "so")]
    beyond = create(client, model="agent", thinking={"type": "enabled", "budget_tokens": 2})
    assert (outline(beyond), beyond.stop_reason) == ([("thinking", "bc")], "max_tokens")
    create(client, model="agent", thinking={"type": "disabled"})
    assert asked[-1].query.prompt.variables == {"enable_thinking": False}


def test_a_last_message_of_the_assistant_is_continued(tiny, client, asked):
    messages = [*HELLO, {"role": "assistant", "content": "in the"}]
    create(client, messages=messages, max_tokens=2)
    _, expected = tiny.fetch("/tokenize", {"messages": messages, "continue_final_message": True})
    assert asked[0].prompt == expected["tokens"]


def test_keys_and_errors_are_anthropics(tiny):
    fields = {"model": "a", "messages": HELLO, "max_tokens": 1}
    with tiny.listen(api_keys=("right",)) as server:
        for key in ({"api_key": "right"}, {"auth_token": "right"}):
            with client_of(server, **key) as client:
                client.messages.create(**fields)
                with pytest.raises(anthropic.NotFoundError) as unknown:
                    client.messages.count_tokens(model="absent", messages=HELLO)
        with client_of(server) as client, pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.create(**fields)
    assert unknown.value.body["error"]["type"] == "not_found_error" and unknown.value.request_id
    assert refused.value.body["error"]["type"] == "authentication_error"


def test_a_failure_in_a_stream_is_raised(tiny, client, monkeypatch):
    def submit(requests, receive):
        failed = Output(requests[0].id, None, failure=Failure("generation", "it broke."))
        receive(Output(requests[0].id, 280))
        tiny.background._loop.call_soon(receive, failed)

    monkeypatch.setattr(tiny.frontend.engine, "submit", submit)
    stream = client.messages.create(model="a", messages=HELLO, max_tokens=9, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        list(stream)


def turn(role, block):
    return {"messages": [{"role": role, "content": [block]}, *HELLO]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "content": []}]}, "has no text"),
        ({"system": [3]}, "system[0]"),
        ({"container": "c"}, "container"),
        ({"inference_geo": "us"}, "inference_geo"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, "budget_tokens"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "own tools"),
        ({"tools": [{"name": "x"}]}, "input_schema"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        (turn("user", {"type": "document"}), "'document'"),
        (turn("user", {"type": "image", "source": {"type": "file"}}), "messages[0].content[0]"),
        (turn("user", {"type": "tool_use", "id": "", "name": "x", "input": {}}), "the assistant"),
        (turn("assistant", {"type": "redacted_thinking", "data": "x"}), "redacted_thinking"),
        (turn("assistant", {"type": "thinking", "thinking": "", "signature": "x"}), "signature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, fields, named):
    body = {"messages": HELLO, "max_tokens": 1, "stream": True} | fields
    status, reply = tiny.fetch("/v1/messages", body)
    assert status == 400, reply
    assert (reply["type"], reply["error"]["type"]) == ("error", "invalid_request_error")
    assert named in reply["error"]["message"]


def test_a_beta_request_that_asks_for_no_change_is_answered(client):
    keep_all = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    fields = {"context_management": keep_all, "metadata": {"user_id": "u"}, "betas": ["any"]}
    assert client.beta.messages.create(model="a", messages=HELLO, max_tokens=2, **fields).content


def test_every_field_of_the_client_is_declared_refused_or_without_effect():
    no_effect = {"metadata", "cache_control", "service_tier", "speed", "billing_policy"}
    no_effect |= {"fallback_credit_token", "server_timeout_minutes"}
    headers = {"betas", "user_profile_id", "workspace_id"}
    known = {*MessagesBody.__struct_fields__, *BODY_FIELDS, *no_effect, *headers}
    for params in (message_create_params, beta_create_params):
        assert params.MessageCreateParamsStreaming.__annotations__.keys() <= known
