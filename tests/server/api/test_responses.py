"""OpenAI's Responses API, through the `openai` client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from manylora.server.api.responses.schema import BODY_FIELDS, ResponsesBody
from manylora.server.api.responses.store import ResponseStore, StoredResponse
from manylora.spec.messages import Failure, Output
from tests.support.launcher import open_url
from tests.support.text import NO_WHITE_SPACE

pytestmark = pytest.mark.usefixtures("agent")
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
BRIEF = {"temperature": 0, "logit_bias": NO_WHITE_SPACE}
SHORT = {"model": "a", "temperature": 0, "max_output_tokens": 6}


class Trip(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Zürich"]
    late: bool


FUNCTION = {"name": "trip", "description": "Book it", "parameters": Trip.model_json_schema()}
TOOLS = [{"type": "function", **FUNCTION}, {"type": "function", "name": "rest"}]
OSLO = '{"city": "Oslo", "late": true}'
CALL = f'<tool_call>{{"name": "trip", "arguments": {OSLO}}}</tool_call>'


def outline(response):
    """Each item's type and text."""
    found = []
    for item in response.output:
        if item.type == "function_call":
            found.append((item.name, item.arguments))
        else:
            [part] = item.content or item.summary
            found.append((part.type, part.text))
    return found


def raw_events(tiny, **fields):
    """A stream's events, each checked against its name and against the client's types."""
    with open_url(tiny.url + "/v1/responses", fields | {"stream": True}) as response:
        *chunks, rest = response.read().decode().split("\n\n")
    assert rest == ""
    events = []
    for chunk in chunks:
        name, data = chunk.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def respond(tiny, **fields):
    """The response, once its stream has been seen to tell the same."""
    fields = {"input": "hello"} | fields
    status, body = tiny.fetch("/v1/responses", fields)
    assert status == 200, body
    whole = Response.model_validate(body)
    events = raw_events(tiny, **fields)
    streamed = events[-1].response
    assert events[-1].type == f"response.{whole.status}"
    assert outline(streamed) == outline(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    for index, item in enumerate(streamed.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert (own[-1].type, own[-1].item) == ("response.output_item.done", item)
        assert "".join(getattr(event, "delta", "") for event in own) == outline(whole)[index][1]
    return whole


@pytest.mark.parametrize("extra", [{}, {"top_k": 0, "temperature": 1, "sampling_seed": 3}])
def test_the_answer_is_the_chat_completions(tiny, extra):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
    _, chat = tiny.fetch("/v1/chat/completions", SHORT | extra | {"messages": messages})
    response = respond(tiny, **SHORT | extra, instructions="be brief", metadata={"k": "v"})
    assert response.output_text == chat["choices"][0]["message"]["content"] != ""
    assert response.adapter_digest == chat["adapter_digest"] is not None
    assert response.usage.total_tokens == chat["usage"]["total_tokens"]
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.metadata, response.instructions) == ({"k": "v"}, "be brief")
    counted = tiny.client.responses.input_tokens.count(
        model="a", input="hello", instructions="be brief"
    )
    assert counted.input_tokens == chat["usage"]["prompt_tokens"]


def test_logprobs_are_the_chat_completions(tiny):
    fields = SHORT | {"top_logprobs": 2}
    chat_fields = {"messages": [{"role": "user", "content": "hello"}], "logprobs": True}
    _, chat = tiny.fetch("/v1/chat/completions", fields | chat_fields)
    expected = chat["choices"][0]["logprobs"]["content"]
    found = respond(tiny, **fields).output[0].content[0].logprobs
    assert [(x.token, len(x.top_logprobs)) for x in found] == [(x["token"], 2) for x in expected]
    assert [x.logprob for x in found] == pytest.approx([x["logprob"] for x in expected], abs=1e-4)
    events = raw_events(tiny, **fields, input="hello")
    streamed = [x.token for event in events if "delta" in event.type for x in event.logprobs]
    assert streamed and streamed == [x.token for x in found][: len(streamed)]


def test_the_client_parses_structured_output_and_forced_calls(tiny):
    fields = {"model": "a", "input": "hello", "text_format": Trip, "extra_body": BRIEF}
    with tiny.client.responses.stream(**fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Trip)
    choice = {"type": "function", "name": "trip"}
    fields = {"tools": TOOLS, "tool_choice": choice, "reasoning": {"effort": "none"}}
    response = respond(tiny, model="agent", **fields, **BRIEF)
    [(name, arguments)] = outline(response)
    assert name == "trip" and Trip.model_validate_json(arguments)


@pytest.mark.parametrize(("summary", "kind"), [(None, "reasoning_text"), ("auto", "summary_text")])
def test_reasoning_text_and_calls_are_items(tiny, says, summary, kind):
    says("agent", f"<think>hm</think>so{CALL}{CALL}")
    fields = {"model": "agent", "tools": TOOLS, "reasoning": {"summary": summary}}
    response = respond(tiny, **fields)
    assert outline(response) == [(kind, "hm"), ("output_text", "so"), *[("trip", OSLO)] * 2]
    assert len({item.call_id for item in response.output[2:]}) == 2
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    with tiny.client.responses.stream(**fields, input="hello") as stream:
        assert outline(stream.get_final_response()) == outline(response)
    assert len(respond(tiny, **fields, parallel_tool_calls=False).output) == 3


def test_a_conversation_is_the_same_prompt_however_it_is_sent(tiny, says, asked):
    says("agent", f"<think>hm</think>so{CALL}")
    client = tiny.client.responses
    common = {"model": "agent", "tools": TOOLS[:1], "reasoning": {"effort": "low"}}
    first = client.create(**common, input="hello", instructions="not kept")
    call_id = first.output[2].call_id
    hello = {"role": "user", "content": [{"type": "input_text", "text": "hello"}]}
    result = {"type": "function_call_output", "call_id": call_id, "output": "booked"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    common["instructions"] = "be brief"
    client.create(**common, input=[hello, *first.output, result], store=False)
    client.create(**common, input=[hello, *references, result])
    second = client.create(**common, input=[result], previous_response_id=first.id)
    call = {"id": call_id, "type": "function", "function": {"name": "trip", "arguments": OSLO}}
    tiny.client.chat.completions.create(
        model="agent",
        tools=[{"type": "function", "function": FUNCTION}],
        reasoning_effort="low",
        messages=[
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": "hello"},
            {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "booked"},
        ],
    )
    assert [choice.prompt for choice in asked[1:4]] == [asked[4].prompt] * 3

    client.delete(first.id)  # its successor holds the whole conversation
    client.create(**common, input="more", previous_response_id=second.id)
    assert asked[5].prompt[: len(asked[4].prompt)] == asked[4].prompt


def test_leading_instructions_are_one_message(tiny, asked):
    given = [{"role": role, "content": role} for role in ("developer", "user", "developer")]
    tiny.client.responses.create(**SHORT, instructions="first", input=given)
    messages = asked[0].query.prompt.messages
    assert [(x["role"], len(x["content"])) for x in messages] == [
        ("system", 2),
        ("user", 1),
        ("developer", 1),
    ]


def test_a_stored_response_is_its_owners_alone(tiny):
    with tiny.listen(api_keys=("mine", "theirs"), admin_api_key="admin") as server:
        mine, *others = (
            server.client.with_options(api_key=key).responses for key in ("mine", "theirs", "admin")
        )
        made = mine.create(**SHORT, input="hello")
        reference = [{"id": made.output[0].id}]

        def assert_unknown(client):
            for use in (
                lambda: client.retrieve(made.id),
                lambda: client.create(**SHORT, input="x", previous_response_id=made.id),
                lambda: client.input_tokens.count(input="x", previous_response_id=made.id),
                lambda: client.create(**SHORT, input=reference),
                lambda: client.delete(made.id),
            ):
                with pytest.raises(openai.NotFoundError, match="is not stored for this key"):
                    use()

        for other in others:
            assert_unknown(other)
        assert mine.retrieve(made.id) == made
        with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
            mine.retrieve(made.id, stream=True)
        with pytest.raises(openai.BadRequestError, match="not stored with"):
            mine.retrieve(made.id, include=["message.output_text.logprobs"])
        mine.delete(made.id)
        assert_unknown(mine)
        made = mine.create(**SHORT, input="hello", store=False)
        assert_unknown(mine)


def test_a_response_says_if_it_was_not_stored(tiny):
    fields = SHORT | {"input": "hello"}
    assert tiny.fetch("/v1/responses", fields)[1]["store"] is True
    with tiny.listen(max_stored_size=100) as server:
        assert server.fetch("/v1/responses", fields)[1]["store"] is False
    with tiny.listen(max_stored_responses=0) as server:
        assert server.fetch("/v1/responses", fields)[1]["store"] is False
        assert server.fetch("/v1/responses", fields | {"store": True})[0] == 400


def test_in_a_cluster_every_replica_agrees_to_a_delete(tiny, monkeypatch):
    monkeypatch.setenv("MANYLORA_REPLICA", "{}")
    with tiny.listen() as holder, tiny.listen() as other:
        made = holder.client.responses.create(**SHORT, input="hello")
        for replica in (other, holder):
            replica.client.responses.delete(made.id)
            assert replica.fetch(f"/v1/responses/{made.id}")[0] == 404


@pytest.mark.parametrize("limits", [(4, 10**6), (100, 400)])
def test_a_full_store_takes_from_the_owner_who_holds_most(limits):
    store = ResponseStore(*limits)
    response = StoredResponse(b"x" * 100, (), ())
    assert store.put("quiet", "q", response)
    for number in range(10):
        assert store.put("busy", str(number), response)
        assert store.find("busy", "0")
    assert not store.put("busy", "huge", StoredResponse(b"x" * (10**6 + 1), (), ()))
    assert [number for number in range(10) if store.find("busy", str(number))] == [0, 8, 9]
    assert store.find("quiet", "q") and (store.count, store.bytes) == (4, 400)


def test_references_cannot_outgrow_a_body(tiny, monkeypatch):
    made = tiny.client.responses.create(**SHORT, input="hello")
    monkeypatch.setattr(tiny.frontend, "quotas", type(tiny.frontend.quotas)(max_body_size=1000))
    status, reply = tiny.fetch("/v1/responses", {"input": [{"id": made.output[0].id}] * 12})
    assert status == 400 and "conversation has more than 1000 bytes" in reply["error"]["message"]


def message(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"summary": "concise"}}, "reasoning.summary"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0]"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools[0].defer_loading"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice"),
        ({"input": []}, "input"),
        ({"input": "a " * 5000}, "input"),
        ({"input": ["hello"]}, "input[0]"),
        ({"input": [{"type": ["compaction"]}]}, "input[0]"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": message({"type": "input_file", "file_id": "f"})}, "input[0].content[0]"),
        ({"input": message({"type": "input_image", "file_id": "f"})}, "input[0].content[0]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, fields, param):
    status, reply = tiny.fetch("/v1/responses", {"input": "hello", "stream": True} | fields)
    error = reply["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param), error


def test_every_field_of_the_client_is_declared_refused_or_without_effect():
    no_effect = {"access_programs", "service_tier", "safety_identifier", "stream_options"}
    no_effect |= {"prompt_cache_key", "prompt_cache_retention"}
    known = {*ResponsesBody.__struct_fields__, *BODY_FIELDS, *no_effect}
    assert response_create_params.ResponseCreateParamsStreaming.__annotations__.keys() <= known


def test_an_unknown_model_has_openais_code(tiny):
    with pytest.raises(openai.NotFoundError) as caught:
        tiny.client.responses.create(model="absent", input="hello")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_a_failure_in_a_stream_ends_it_and_stores_nothing(tiny, monkeypatch):
    def submit(requests, receive):
        loop = tiny.background._loop
        failed = Output(requests[0].id, None, failure=Failure("generation", "it broke."))
        receive(Output(requests[0].id, 280))
        loop.call_soon(receive, failed)

    monkeypatch.setattr(tiny.frontend.engine, "submit", submit)
    *_, failed, error = raw_events(tiny, input="hello")
    assert (failed.response.status, failed.response.error.message) == ("failed", "it broke.")
    assert (error.type, error.message) == ("error", "it broke.")
    assert tiny.fetch(f"/v1/responses/{failed.response.id}")[0] == 404
    with pytest.raises(openai.APIError, match="it broke"):
        list(tiny.client.responses.create(model="a", input="hello", stream=True))


def test_a_response_can_be_aborted_by_its_id(tiny):
    body = {"input": "hello", "stream": True, "ignore_eos": True}
    with open_url(tiny.url + "/v1/responses", body) as stream:
        stream.readline()
        created = json.loads(stream.readline().removeprefix(b"data: "))
        assert tiny.fetch("/abort_request", {"rid": created["response"]["id"]})[0] == 200
        assert b"the request was aborted." in stream.read()
