"""What published chat templates write for an assistant is what we parse and enforce.

The templates are those in TRL's wheel, which `make test-full` installs.
"""

import json
import random
import re

import pytest
from msgspec.structs import replace

from manylora import Sampling
from manylora.frontend.choice import Choice
from manylora.frontend.query import Chat, Query
from manylora.frontend.structured.formats import REASONING_FORMATS, TOOL_FORMATS, choose
from manylora.spec.messages import Output
from tests.frontend.text.test_real_templates import TEMPLATES, TRL, say
from tests.support.answers import Vocabulary, read_values, split_at_random

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRL, reason="needs TRL's wheel")]

#: By the start of a template's name, the format of its calls and, if it has any, of its reasoning.
FAMILIES = {
    r"qwen3_(coder|5|6|8)|nemotron_3": ("qwen3_coder", "think"),
    r"qwen2_5(?!_vl)|qwen3($|_v|_instruct|_thinking)": ("hermes", "think"),
    r"glm|laguna": ("glm", "think"),
    r"gemma4|diffusion_gemma": ("gemma4", "gemma4"),
    r"gptoss": ("harmony", "harmony"),
    r"mistral_(large|medium)": ("mistral", "mistral"),
    r"llama3_[12]$": ("llama3", None),
    r"lfm2": ("lfm2", "think"),
    r"olmo3_instruct": ("olmo3", None),
}
FORMATS = {
    name: formats
    for name in TEMPLATES
    for pattern, formats in FAMILIES.items()
    if re.match(pattern, name) and not name.endswith("_training")
}
ONE_CALL_A_TURN = ("harmony", "llama3")
END_OF_TURN = re.compile(
    r"(<\|im_end\|>|<\|eot_id\|>|<turn\|>|<\|tool_response>|<\|call\|>|<\|return\|>|</s>"
    r"|</assistant>)\s*$"
)

PLACE = {"type": "object", "properties": {"city": {"type": "string"}, "zip": {"type": "string"}}}
PROPERTIES = {
    "code": {"type": "string", "description": "Any text."},
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "places": {"type": "array", "items": PLACE},
    "ratio": {"type": "number"},
    "unit": {"type": "string", "enum": ["c", "f"]},
}
SCHEMAS = {
    "plan": {"type": "object", "properties": PROPERTIES, "required": ["code"]},
    "plan_b": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
ARGUMENTS = {
    "code": '  if a < b:\n\tprint("é\\n}</p>")\n',
    "count": -3,
    "digits": "007",
    "exact": True,
    "note": None,
    "places": [{"city": "Oslo", "zip": "1"}, {}],
    "ratio": 0.5,
    "unit": "f",
}
CALLS = [("plan", ARGUMENTS), ("plan_b", {})]
THOUGHTS = "First this.\n\nThen <that>."
ASK = say("user", "Plan it.")
THINKING = {"enable_thinking": True}


@pytest.fixture(scope="module")
def marked():
    return Vocabulary(marked=True)


@pytest.fixture(scope="module")
def plain():
    return Vocabulary(marked=False)


def reply(text, calls):
    """An assistant's message as the server sends it."""
    functions = [{"name": name, "arguments": json.dumps(values)} for name, values in calls]
    tool_calls = [{"id": f"call_{i}", "function": each} for i, each in enumerate(functions)]
    return say("assistant", text or None, reasoning=THOUGHTS, tool_calls=tool_calls)


def written_answer(vocabulary, name, message):
    """What a template writes for a message, the thoughts in that, and the format that we expect."""
    template = TEMPLATES[name]
    asking = Chat([ASK], variables=THINKING, tools=TOOLS)
    prompt, answer_format = vocabulary.prompt(template, asking)
    whole = replace(asking, messages=[ASK, message], add_generation_prompt=False)
    turn, _ = vocabulary.prompt(template, whole)
    assert turn.startswith(prompt)
    answer = END_OF_TURN.sub("", turn.removeprefix(prompt))
    return answer, THOUGHTS if THOUGHTS in answer else "", answer_format


def through_tokens(vocabulary, answer_format, answer):
    """Read an answer as the server does, skipping the special tokens that are no markers."""
    choice = Choice(0, Query("", Sampling()), [], vocabulary.tokenizer, None, answer_format)
    for token in vocabulary.encode(answer):
        choice.add(Output(id=0, token=token))
    choice.add(Output(id=0, token=vocabulary.tokenizer.eos, finish="stop"))
    result = choice.result()
    calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
    return result.reasoning, result.text, calls


def test_the_formats_are_found_in_the_templates():
    assert len(FORMATS) > 50
    for name, template in TEMPLATES.items():
        tools = choose(TOOL_FORMATS, "auto", template)
        reasoning = choose(REASONING_FORMATS, "auto", template)
        if name in FORMATS:
            assert tools.name == FORMATS[name][0], name
            assert reasoning is None or reasoning.name == FORMATS[name][1], name
        elif not name.endswith("_training"):
            assert tools is None or tools.name == "mistral", name


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_with_calls_is_parsed_and_allowed(marked, plain, name):
    calls = CALLS[:1] if FORMATS[name][0] in ONE_CALL_A_TURN else CALLS
    if re.fullmatch(r"lfm2_2_5(_v2|_vl_v2)?", name):  # these write a string without any escapes
        calls = [("plan", ARGUMENTS | {"code": "if a < b: stop(é)"}), CALLS[1]]
    rng = random.Random(name)
    for vocabulary in (marked, plain):
        answer, thoughts, answer_format = written_answer(vocabulary, name, reply("", calls))
        assert through_tokens(vocabulary, answer_format, answer) == (thoughts, "", calls)
        for _ in range(10):
            assert read_values(answer_format, split_at_random(answer, rng)) == (thoughts, "", calls)
        if "{'city'" in answer:  # Python's spelling is read, but a grammar asks for JSON
            answer = answer.replace(repr(ARGUMENTS["places"]), json.dumps(ARGUMENTS["places"]))
        for required in (True, False):
            matcher = vocabulary.matcher(replace(answer_format, call_required=required), SCHEMAS)
            assert vocabulary.takes(matcher, answer)
            assert not vocabulary.takes(matcher, answer.replace("-3", "-3.5"))


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_with_text_is_parsed_and_can_be_constrained(marked, name):
    answer, thoughts, answer_format = written_answer(marked, name, reply('{"city": "Oslo"}', []))
    found_thoughts, text, calls = through_tokens(marked, answer_format, answer)
    assert (found_thoughts, text.rstrip("\n"), calls) == (thoughts, '{"city": "Oslo"}', [])
    matcher = marked.matcher(answer_format, SCHEMAS, "json_schema", PLACE)
    assert marked.takes(matcher, answer.rstrip("\n"))
    assert not marked.takes(matcher, answer.rstrip("\n").replace('"Oslo"', "1"))


@pytest.mark.parametrize("name", FORMATS)
def test_our_reply_goes_back_in_as_history(marked, name):
    calls = CALLS[:1] if FORMATS[name][0] == "llama3" else CALLS
    results = [say("tool", f"RESULT{i}", tool_call_id=f"call_{i}") for i in range(len(calls))]
    chat = Chat([ASK, reply("One moment.", calls), *results], variables=THINKING, tools=TOOLS)
    prompt, _ = marked.prompt(TEMPLATES[name], chat)
    assert "Oslo" in prompt and all(result["content"] in prompt for result in results)
    assert not END_OF_TURN.search(prompt)  # the model is asked to go on
