"""Structured output, tool calls and reasoning, through the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from manylora import ModelError, Sampling
from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, Query
from manylora.server.api.openai.lines import answer_lines
from manylora.spec.options import TextOptions
from manylora.spec.settings import Settings
from tests.support.deadlines import TIMEOUT
from tests.support.launcher import COMPLETIONS_ARE_FINE
from tests.support.text import ID, TEMPLATE, byte_ids

pytestmark = COMPLETIONS_ARE_FINE
HELLO = [{"role": "user", "content": "hello"}]
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
THINKING = "{% if enable_thinking is false %}<think></think>{% elif begun %}<think>\n{% endif %}"
#: Adapters, each with a template that gives its format away and with special tokens of its own.
STYLES = {
    "hermes": (TURNS + "{# <tool_call> #}", ["<tool_call>", "</tool_call>"]),
    "llama3": (TURNS + '{# ipython "parameters" #}', ["<|python_tag|>"]),
    "mistral": (TURNS + "{# [TOOL_CALLS] #}", ["[TOOL_CALLS]"]),
    "mistral-args": (TURNS + "{# [TOOL_CALLS] #}", ["[TOOL_CALLS]", "[ARGS]"]),
    "qwen3-coder": (TURNS + "{# <tool_call> <function= <parameter= #}", ["<tool_call>"]),
    "glm": (TURNS + "{# <tool_call> <arg_key> #}", ["<arg_key>", "<arg_value>", "</arg_value>"]),
    "gemma4": (TURNS + "{# <|tool_call> #}", ["<|tool_call>", "<tool_call|>", '<|"|>']),
    "harmony": (TURNS + "{# <|channel|> <|message|> #}", ["<|channel|>", "<|end|>", "<|call|>"]),
    "thinker": (TURNS + "{# <tool_call> #}" + THINKING, ["<think>", "</think>"]),
}
FORMATS = [*STYLES][:4]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    nights: int = pydantic.Field(ge=1, le=9)


class Stay(pydantic.BaseModel):
    late: bool


ARGUMENTS = {"trip": Trip, "stay": Stay}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, kind in ARGUMENTS.items()
    for parameters in [kind.model_json_schema() | {"additionalProperties": False}]
]
OSLO = '{"city": "Oslo", "nights": 2}'
TRIP = f'{{"name": "trip", "arguments": {OSLO}}}'


@pytest.fixture(scope="module", autouse=True)
def styles(tiny, tmp_path_factory):
    with tiny.with_styles(STYLES, tmp_path_factory.mktemp("styles")):
        yield


def chat(tiny, model, **fields):
    """The choice, once its stream has been seen to join to the same."""
    fields = {"model": model, "messages": HELLO, "temperature": 0} | fields
    [choice] = tiny.client.chat.completions.create(**fields).choices
    with tiny.client.chat.completions.create(**fields, stream=True) as stream:
        parts = [chunk.choices[0] for chunk in stream]
    for name in ("content", "reasoning", "reasoning_content"):
        joined = "".join(getattr(part.delta, name, None) or "" for part in parts)
        assert joined == (getattr(choice.message, name, None) or "")
    streamed = []
    for piece in (piece for part in parts for piece in part.delta.tool_calls or ()):
        if piece.id:
            streamed.append([piece.function.name, ""])
        streamed[piece.index][1] += piece.function.arguments
    assert streamed == calls(choice)
    assert [part.finish_reason for part in parts if part.finish_reason] == [choice.finish_reason]
    return choice


def calls(choice):
    return [[c.function.name, c.function.arguments] for c in choice.message.tool_calls or ()]


def test_the_client_parses_an_answer_into_its_model(tiny):
    reply = tiny.client.chat.completions.parse(
        model="a", messages=HELLO, response_format=Trip, n=4, seed=1, extra_body={"top_k": 0}
    )
    assert all(isinstance(choice.message.parsed, Trip) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_every_spelling_of_a_constraint_in_one_batch_beside_a_free_request(tiny):
    tag = {"structures": [{"begin": "<a", "schema": {"const": 1}, "end": ">"}], "triggers": ["<"]}
    free = tiny.complete()["choices"][0]["text"]
    cases = [
        ({}, free),
        ({"response_format": {"type": "text"}, "structured_outputs": {}}, free),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}},
            "1",
        ),
        ({"response_format": {"type": "json_object", "schema": {"const": 2}}}, "2"),
        ({"structured_outputs": {"json": '{"const": 3}'}}, "3"),
        ({"structured_outputs": {"regex": "4{2}"}, "model": "a"}, "44"),
        ({"structured_outputs": {"choice": ["é5"]}, "model": "hermes"}, "é5"),
        ({"structured_outputs": {"grammar": 'start: "6"'}}, "6"),
        ({"guided_json": {"const": 7}, "ignore_eos": True}, "7"),
        ({"guided_regex": " 8"}, " 8"),
        ({"regex": "<think>8</think>", "model": "thinker"}, "<think>8</think>"),
        ({"guided_choice": ["9"]}, "9"),
        ({"guided_grammar": 'root ::= "10"'}, "10"),
        ({"json_schema": '{"const": 11}'}, "11"),
        ({"regex": "12"}, "12"),
        ({"ebnf": 'root ::= "13"'}, "13"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "{"),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, "{"),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = pool.map(
            lambda case: tiny.complete(**case[0])["choices"][0]["text"], cases, timeout=TIMEOUT
        )
        assert list(replies) == [text for _, text in cases]
    push = {3 + ord("<"): 100}
    tagged = tiny.complete(response_format={"type": "structural_tag"} | tag, logit_bias=push)
    assert tagged["choices"][0]["text"].startswith("<a1><a1>")


@pytest.mark.parametrize("model", FORMATS)
def test_forced_calls_follow_their_schemas(tiny, model):
    # To end once it may, and to spend no time on white space.
    bias = {2: 100, 3 + ord("]"): 100} | dict.fromkeys([ID["▁"], *byte_ids(b" \t\r\n")], -100)
    choice = chat(tiny, model, tools=TOOLS, tool_choice="required", logit_bias=bias)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [[name, arguments]] = calls(choice)
    ARGUMENTS[name].model_validate_json(arguments)
    for name, kind in ARGUMENTS.items():
        named = {"type": "function", "function": {"name": name}}
        [[called, arguments]] = calls(
            chat(tiny, model, tools=TOOLS, tool_choice=named, logit_bias=bias)
        )
        assert called == name and kind.model_validate_json(arguments)


@pytest.mark.parametrize("model", ["qwen3-coder", "glm", "gemma4", "harmony"])
def test_a_named_call_in_the_newer_formats_follows_its_schema(tiny, model):
    # To spend no time on white space, nor in Harmony's channel "analysis".
    bias = dict.fromkeys([ID["▁"], *byte_ids(b" \t\r\n")], -50)
    bias |= dict.fromkeys([ID["a"], *byte_ids(b"a")], -100)
    named = {"type": "function", "function": {"name": "trip"}}
    choice = chat(tiny, model, tools=TOOLS, tool_choice=named, logit_bias=bias, max_tokens=200)
    [[name, arguments]] = calls(choice)
    assert (choice.finish_reason, name) == ("tool_calls", "trip")
    Trip.model_validate_json(arguments)


def test_harmonys_call_token_ends_an_answer_although_no_config_lists_it(tiny):
    tokenizer = tiny.background.run(tiny.frontend.tokenizer_info("harmony")).tokenizer
    [call] = tokenizer.token_bytes.ids_of(["<|call|>"])
    choice = chat(tiny, "harmony", logit_bias={call: 100}, max_tokens=5)
    assert (choice.finish_reason, choice.message.content) == ("stop", "")


def test_a_call_that_is_cut_off_ends_with_length(tiny):
    choice = chat(tiny, "mistral-args", tools=TOOLS[:1], tool_choice="required", max_tokens=9)
    assert (choice.finish_reason, calls(choice)[0][0]) == ("length", "trip")


def test_a_named_tool_must_be_listed(tiny):
    with pytest.raises(openai.BadRequestError, match="'fly' is not among the tools"):
        chat(tiny, "hermes", tools=TOOLS, tool_choice={"function": {"name": "fly"}})


@pytest.mark.parametrize(
    ("model", "text", "content"),
    [
        ("hermes", f"Yes.\n<tool_call>\n{TRIP}\n</tool_call>\n<tool_call>{TRIP}", "Yes."),
        ("llama3", f"<|python_tag|>{TRIP}; {TRIP}".replace("arguments", "parameters"), None),
        ("mistral", f"[TOOL_CALLS][{TRIP}, {TRIP}]", None),
        ("mistral-args", f"[TOOL_CALLS]trip[ARGS]{OSLO}" * 2, None),
    ],
    ids=FORMATS,
)
def test_calls_by_the_models_own_choice(tiny, says, model, text, content):
    says(model, text)
    choice = chat(tiny, model, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", content)
    assert calls(choice) == [["trip", OSLO]] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert calls(chat(tiny, model, tools=TOOLS, parallel_tool_calls=False)) == [["trip", OSLO]]
    ignored = chat(tiny, model, tools=TOOLS, tool_choice="none")
    assert OSLO in ignored.message.content and ignored.finish_reason == "stop"
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "ok"}
    says(model, "Booked.")
    last = chat(tiny, model, tools=TOOLS, messages=[*HELLO, choice.message, result])
    assert (last.message.content, last.finish_reason) == ("Booked.", "stop")


def test_allowed_tools_narrow_what_may_be_called(tiny, says):
    def allow(mode, *tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return calls(
            chat(tiny, "hermes", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        )

    for tool in TOOLS:
        assert {name for name, _ in allow("required", tool)} == {tool["function"]["name"]}
    says("hermes", f"<tool_call>{TRIP}</tool_call>")
    assert allow("auto", TOOLS[0]) == [["trip", OSLO]]
    assert allow("auto", TOOLS[1]) == allow("auto") == []


def test_deprecated_functions_are_answered_in_their_form(tiny, says):
    create = tiny.client.chat.completions.create
    functions = [tool["function"] for tool in TOOLS]
    fields = {"model": "hermes", "messages": HELLO, "functions": functions}
    [forced] = create(**fields, function_call={"name": "stay"}).choices
    assert forced.message.function_call.name == "stay"
    Stay.model_validate_json(forced.message.function_call.arguments)

    says("hermes", f"<tool_call>{TRIP}</tool_call>" * 2)
    [choice] = create(**fields).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "trip", "arguments": OSLO}
    parts = [chunk.choices[0] for chunk in create(**fields, stream=True)]
    pieces = [part.delta.function_call for part in parts if part.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("trip", OSLO)
    assert parts[-1].finish_reason == "function_call"
    assert OSLO in create(**fields, function_call="none").choices[0].message.content


def test_the_clients_own_accumulator_takes_the_fragments(tiny):
    fields = {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": "required"}
    with tiny.client.chat.completions.stream(
        model="hermes", messages=HELLO, parallel_tool_calls=False, **fields
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)


def test_thoughts_get_their_own_fields(tiny, says):
    def ask(**extra):
        message = chat(tiny, "thinker", extra_body=extra).message
        return getattr(message, "reasoning_content", None), message.content

    says("thinker", "<think>\nSo.\n</think>\n\nYes.")
    assert ask() == ("So.", "Yes.")
    assert ask(include_reasoning=False) == (None, "Yes.")
    assert ask(separate_reasoning=False) == (None, "<think>\nSo.\n</think>\n\nYes.")
    says("thinker", "So.</think>Yes.")
    assert ask(chat_template_kwargs={"begun": True}) == ("So.", "Yes.")
    begun = [*HELLO, {"role": "assistant", "content": "<think>Hm."}]
    assert ask(messages=begun, continue_final_message=True) == ("So.", "Yes.")
    assert ask(reasoning_effort="none", chat_template_kwargs={"begun": True}) == (None, "So.Yes.")


def test_a_constrained_answer_thinks_first_and_the_library_sees_the_same(tiny):
    """The penalty lets each of the favoured tokens win once: `<think>`, `?`, `</think>`."""
    bias = {295: 16_000, 3 + ord("?"): 8000, 296: 4000}
    fields = {"logit_bias": bias, "repetition_penalty": 1e6}
    message = chat(tiny, "thinker", extra_body=fields | {"guided_choice": ["yes"]}).message
    assert (message.reasoning, message.content) == ("?", "yes")
    query = Query(Chat(HELLO), Sampling(temperature=0, choice=["yes"], **fields), "thinker")
    [result] = tiny.background.run(tiny.frontend.generate([query]))
    assert (result.reasoning, result.text) == ("?", "yes")


def test_options_name_the_formats_that_a_template_does_not_show(tiny, says, monkeypatch):
    text = f"<think>So.</think><tool_call>{TRIP}</tool_call>"
    says("a", text)
    assert chat(tiny, "a").message.content == text
    options = TextOptions(tool_format="hermes", reasoning="think")
    monkeypatch.setattr(tiny.frontend, "text", options)
    monkeypatch.setattr(tiny.frontend.prompts, "_options", options)
    choice = chat(tiny, "a", tools=TOOLS)
    assert (choice.message.reasoning, calls(choice)) == ("So.", [["trip", OSLO]])
    monkeypatch.setattr(tiny.frontend, "text", TextOptions(reasoning="none"))
    says("thinker", "<think>So.</think>Yes.")
    assert chat(tiny, "thinker").message.content == "So.Yes."


def test_what_a_template_has_no_rule_for_reaches_the_model_or_is_refused(tiny):
    def prompt(model, messages, **fields):
        reply = tiny.client.chat.completions.create(
            model=model,
            messages=messages,
            max_tokens=1,
            extra_body={"return_token_ids": True},
            **fields,
        )
        return tiny.background.run(tiny.frontend.detokenize(reply.prompt_token_ids, model))

    terse = {"role": "developer", "content": "be terse"}
    assert "system: be terse" in prompt("a", [terse, *HELLO])
    call = {"id": "1", "type": "function", "function": {"name": "trip", "arguments": OSLO}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    written = prompt("hermes", history, tools=TOOLS)
    assert json.dumps(TOOLS[1]) in written and TRIP in written
    with pytest.raises(openai.BadRequestError, match=r"leave out a tool call of messages\[1\]"):
        prompt("a", history)


def test_lines_of_a_file_have_constraints_and_tools_too(tiny):
    named = {"tools": TOOLS, "tool_choice": {"function": {"name": "stay"}}}
    bodies = [{"prompt": "a", "regex": "ok"}, {"model": "llama3", "messages": HELLO} | named]
    lines, output = [(1, json.dumps(body).encode()) for body in bodies], BytesIO()
    assert tiny.background.run(answer_lines(lines, tiny.frontend, output)) == 0
    text, call = (json.loads(line)["choices"][0] for line in output.getvalue().splitlines())
    assert text["text"] == "ok"
    assert Stay.model_validate_json(call["message"]["tool_calls"][0]["function"]["arguments"])


@pytest.mark.slow
def test_another_tokenizer_and_template_for_the_base(tiny, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(tiny.files / "base", chat_template=TEMPLATE)
    tokenizer.add_tokens(["<go>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    settings = Settings(model=str(tiny.files / "base"), device="cpu", pool_size=2**21)

    async def tokens(**options):
        async with Frontend(settings, text=TextOptions(**options)) as frontend:
            return (await frontend.tokenize(Chat(HELLO))).ids

    assert tiny.background.run(tokens(tokenizer=str(tmp_path), chat_template="<go>")) == [295]
    (tmp_path / "config.json").unlink(missing_ok=True)  # as in a repository of a tokenizer alone
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: tmp_path / name)
    assert tiny.background.run(tokens(tokenizer="some/tokenizer", chat_template="<go>")) == [295]
    with pytest.raises(ModelError, match="template is broken in line 1"):
        tiny.background.run(tokens(chat_template="{% if %}"))
    with pytest.raises(ModelError, match="holds no tokenizer"):
        tiny.background.run(tokens(tokenizer=str(tiny.files / "a")))
