"""Nothing that a chat says may vanish in its template. The templates here are made up."""

import copy
import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from manylora import RequestError
from manylora.frontend.query import Chat
from manylora.frontend.sandbox import Sandbox
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.answer_parser import AnswerParser, join_parts
from manylora.frontend.structured.formats import TOOL_FORMATS
from manylora.frontend.text import chat_rendering, chat_template
from manylora.frontend.text.tokenizer import load_tokenizer
from tests.support.text import save_tokenizer


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def only(condition):
    return each("{% if " + condition + " %}" + TURN + "{% endif %}")


def calls_as(expression, condition="true"):
    calls = "{% for c in m.tool_calls %}{{ " + expression + " }}{% endfor %}"
    return each(TURN + "{% if " + condition + " %}" + calls + "{% endif %}")


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


TURN = "[{{ m.role }}]{{ m.content or '' }}"
ANY_ROLE = each(TURN)
THREE_ROLES = only("m.role in ['system', 'user', 'assistant']")
FIRST_SYSTEM = only("m.role != 'system' or loop.first")
TWO_ROLES = each(
    "{% if m.role not in ['user', 'assistant'] %}{{ raise_exception('bad role') }}{% endif %}"
    + TURN
)
HI = say("user", "hi")
TERSE = say("developer", "Be terse.")
ARGUMENTS = '{"city":"Zürich"}'
CALL = {"id": "1", "function": {"name": "trip", "arguments": ARGUMENTS}}
CALLING = say("assistant", None, tool_calls=[CALL])
RESULT = say("tool", "booked", tool_call_id="1")
TOOLS = [{"type": "function", "function": {"name": "trip", "description": "Books."}}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module", params=["base", "adapter"])
def render(request, tokenizer):
    """Renders in this process, as for the base model, or in a sandbox, as for an adapter."""
    with closing(Sandbox(chat_rendering.__name__, 10)) as sandbox:

        def run(template, messages, tool_format="auto", **fields):
            sandboxed = sandbox if request.param == "adapter" else None
            other = tokenizer.with_templates({"default": template}, sandboxed)
            return other.render(Chat(messages, **fields), tool_format=tool_format)

        yield run


@pytest.mark.parametrize(
    ("template", "role"),
    [
        (THREE_ROLES, "system"),
        (ANY_ROLE, "system"),
        (ANY_ROLE + "{# by a developer #}", "system"),
        (only("m.role != 'developer'"), "system"),
        (only("m.role in ['system', 'developer', 'user']"), "developer"),
    ],
)
def test_developer_is_system_unless_the_template_has_a_rule_for_it(render, template, role):
    assert render(template, [TERSE, HI]) == f"[{role}]Be terse.[user]hi"


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (THREE_ROLES, [HI, say("critic", "hi")], r"messages\[1\], whose role is 'critic'"),
        (THREE_ROLES, [HI, RESULT], r"messages\[1\], whose role is 'tool'.*--tool-format"),
        (THREE_ROLES, [say("critic", "hi")], r"messages\[0\]"),
        (FIRST_SYSTEM, [say("system", "a"), TERSE, HI], r"messages\[1\], .* 'developer'"),
        (FIRST_SYSTEM, [HI, say("assistant", "a"), say("system", "a"), HI], r"messages\[2\]"),
        (only("m.role != 'system'"), [TERSE, HI], r"messages\[0\]"),
        (only("loop.last"), [HI, say("assistant", "a"), HI], r"messages\[0\]"),
        (ANY_ROLE, [HI, CALLING], r"a tool call of messages\[1\].*--tool-format"),
        (ANY_ROLE, [HI, say("assistant", None, function_call=CALL["function"])], "a tool call"),
        (
            calls_as("c.function | tojson if loop.first"),
            [HI, say("assistant", "", tool_calls=[CALL, CALL])],
            r"a tool call of messages\[1\]",
        ),
        (
            each("{{ m.content[0].text }}"),
            [say("user", [{"type": "text", "text": text} for text in "ab"])],
            r"messages\[0\]",
        ),
    ],
)
def test_what_a_template_would_drop_is_refused(render, template, messages, lost):
    with pytest.raises(RequestError, match=f"would leave out .*{lost}"):
        render(template, messages)


def test_what_a_template_changes_or_drops_on_purpose_is_served(render):
    assert render(each("{{ m.content | upper | tojson }}"), [HI]) == '"HI"'
    assert render(each("{{ m.content[0].text }}"), [HI]) == "hi"
    assert render(THREE_ROLES, [say("critic", " "), HI]) == "[user]hi"
    assert render(ANY_ROLE, [say("critic", "no")]) == "[critic]no"
    thought = say("assistant", "<think>hm</think>so", reasoning="hm")
    assert render(each("{{ m.content.split('</think>')[-1] }}"), [HI, thought, HI]) == "hisohi"
    calls_or_text = each("{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}")
    assert render(calls_or_text, [HI, CALLING | {"content": "One moment."}]) == "hitrip"


def test_a_text_by_which_a_template_decides_is_not_lost(render):
    looks_up = "{{ {'de': 'German'}[messages[0].content] }}: {{ messages[1].content }}"
    assert render(looks_up, [say("system", "de"), HI]) == "German: hi"
    assert render(looks_up, [say("developer", "de"), HI]) == "German: hi"
    for lost, messages in ((0, [say("system", "fr"), HI]), (2, [say("system", "de"), HI, HI])):
        with pytest.raises(RequestError, match=rf"would leave out .*messages\[{lost}\]"):
            render(looks_up, messages)


def test_a_loss_is_found_in_a_template_that_refuses_unexpected_texts(render):
    strict = "{{ raise_exception('say on') if messages[0].content != 'on' }}" + THREE_ROLES
    assert render(strict, [say("system", "on"), HI]) == "[system]on[user]hi"
    with pytest.raises(RequestError, match=r"would leave out .*messages\[1\]"):
        render(strict, [say("system", "on"), say("critic", "no"), HI])
    with pytest.raises(RequestError, match="say on"):
        render(strict, [HI])


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_each_of_its_names(render, sent):
    template = each("{{ m.reasoning }}{{ m.reasoning_content }}{{ m.thinking }}{{ m.content }}")
    assert render(template, [say("assistant", "!", **{sent: "hm"})]) == "hmhmhm!"


def test_a_refusal_is_the_messages_text_and_audio_is_refused(render):
    assert render(ANY_ROLE, [say("assistant", None, refusal="No.")]) == "[assistant]No."
    with pytest.raises(RequestError, match="has audio"):
        render(ANY_ROLE, [say("assistant", None, audio={"id": "1"})])


def test_the_function_role_is_the_tool_role_unless_the_template_writes_it(render):
    result = say("function", "booked", name="trip")
    assert render(only("m.role != 'function'"), [result]) == "[tool]booked"
    assert render(ANY_ROLE, [result]) == "[function]booked"


@pytest.mark.parametrize(
    ("expression", "condition", "written"),
    [
        ("c.type + c.function.name + c.function.arguments", "true", f"functiontrip{ARGUMENTS}"),
        ("c.function.name ~ c.function.arguments", "true", f"trip{ARGUMENTS}"),
        ("c.function.name + c.function.arguments", "m.content is none", f"trip{ARGUMENTS}"),
        ("c.function.name + c.function.arguments | tojson", "true", 'trip{"city": "Zürich"}'),
        ("c.function.name + c.function.arguments.values() | join", "true", "tripZürich"),
    ],
)
def test_arguments_come_in_the_form_that_the_template_wants(render, expression, condition, written):
    template = calls_as(expression, condition)
    assert render(template, [HI, CALLING]) == f"[user]hi[assistant]{written}"
    as_object = copy.deepcopy(CALLING)
    as_object["tool_calls"][0]["function"]["arguments"] = json.loads(ARGUMENTS)
    assert render(template, [HI, as_object]).replace(" ", "").endswith(written.replace(" ", ""))


def test_tools_calls_and_results_are_written_for_a_template_that_does_not(render):
    listing = (
        f"You can call these tools:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>\n"
        "To call one, answer in this form:\n"
        '<tool_call>\n{"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}\n</tool_call>'
    )
    call = '[assistant]<tool_call>\n{"name": "trip", "arguments": {"city": "Zürich"}}\n</tool_call>'
    response = "<tool_response>\nbooked\n</tool_response>"
    history = [HI, CALLING, RESULT]
    assert render(ANY_ROLE, history, "hermes", tools=TOOLS) == (
        f"[system]{listing}[user]hi{call}[tool]booked"
    )
    assert render(THREE_ROLES, [TERSE, *history], "hermes", tools=TOOLS) == (
        f"[system]Be terse.\n\n{listing}[user]hi{call}[user]{response}"
    )
    assert render(TWO_ROLES, [*history, RESULT], "hermes", tools=TOOLS) == (
        f"[user]hi\n\n{listing}{call}[user]{response}\n{response}"
    )


def test_tools_are_not_written_twice_nor_if_none_may_be_called(render):
    native = "{{ tools[0].function.name }}" + calls_as("c.function | tojson")
    history = [HI, CALLING, RESULT]
    assert render(native, history, "hermes", tools=TOOLS) == render(native, history, tools=TOOLS)
    for tool_format in ("auto", "hermes"):
        assert render(ANY_ROLE, [HI], tool_format, tools=TOOLS, tool_choice="none") == "[user]hi"
    with pytest.raises(RequestError, match=r"leave out tools\[0\].*--tool-format"):
        render(ANY_ROLE, [HI], tools=TOOLS)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_calls_are_written_as_the_parser_reads_them(render, tool_format):
    template = each("{{ m.content }}") + ("{# [ARGS] #}" if tool_format == "mistral_args" else "")
    twice = say("assistant", None, tool_calls=[CALL, CALL])
    text = render(template, [twice], tool_format.removesuffix("_args"))
    layout = AnswerFormat(tool_format=tool_format, tool_names=("trip",), calls_at_start=True)
    if tool_format == "harmony":
        layout = replace(layout, reasoning_format="harmony", thinking="optional")
    parser = AnswerParser(layout)
    assert parser.add(text, last=True) == ""
    read = [(part.name, json.loads(part.arguments)) for part in join_parts(parser.parts)]
    assert read == [("trip", json.loads(ARGUMENTS))] * 2


def test_a_template_is_probed_once(tokenizer, monkeypatch):
    runs = []
    run_jinja = chat_template.run_jinja
    monkeypatch.setattr(chat_template, "run_jinja", lambda *a: runs.append(a) or run_jinja(*a))
    other = tokenizer.with_templates({"default": calls_as("c.function | tojson") + "!"}, None)
    other.render(Chat([HI, CALLING]))
    assert len(runs) > 2
    runs.clear()
    other.render(Chat([HI, CALLING]))
    assert len(runs) == 2  # the trace and the prompt
