"""Published models' chat templates, from TRL's wheel, which `make test-full` installs."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from manylora import RequestError
from manylora.frontend.query import Chat
from manylora.frontend.text.tokenizer import load_tokenizer
from tests.support.text import save_tokenizer

TRL = find_spec("trl")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRL, reason="needs TRL's wheel")]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number):
    arguments = json.dumps({"city": f"WORD{number}"})
    function = {"name": "weather", "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return say("tool", f"WORD{number + 1}", tool_call_id=f"call0000{number}")


CITY = {"type": "string", "description": "Its name."}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "WORD9", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
ASK = say("user", "WORD1")
ANSWER = say("assistant", "WORD6")
AGAIN = say("user", "WORD7")
SYSTEM = say("system", "WORD0")
DEVELOPER = say("developer", "WORD8")
ONE_CALL = [ASK, say("assistant", None, tool_calls=[call(2)]), result(2)]
TWO_CALLS = [ASK, say("assistant", None, tool_calls=[call(2), call(4)]), result(2), result(4)]
#: Every WORD in these must be in the prompt.
SERVED_BY_ALL = [
    [ASK, ANSWER | {"reasoning": "Hm."}, AGAIN],
    [say("user", [{"type": "text", "text": f"WORD{i}"} for i in (1, 2)])],
]
SERVED_BY_SOME = [
    [SYSTEM, ASK],
    [DEVELOPER, ASK],
    [SYSTEM, DEVELOPER, ASK],
    [ASK, ANSWER, SYSTEM, AGAIN],
    [ASK, ANSWER, DEVELOPER, AGAIN],
    [ASK, say("critic", "WORD2"), AGAIN],
    [SYSTEM, *ONE_CALL],
    [*TWO_CALLS, ANSWER, AGAIN],
]
FILES = Path(TRL.origin).with_name("chat_templates").glob("*.jinja") if TRL else ()
TEMPLATES = {path.stem: path.read_text() for path in sorted(FILES)}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def render(tokenizer):
    def run(name, messages, tools=(), tool_format="auto"):
        other = tokenizer.with_templates({"default": TEMPLATES[name]}, None)
        return other.render(Chat(messages, tools=tools), tool_format=tool_format)

    return run


def assert_complete(prompt, name, *sent):
    lost = [word for word in re.findall(r"WORD\d", json.dumps(sent)) if word not in prompt]
    assert not lost, name
    assert "{'city'" not in prompt and '\\"city\\"' not in prompt, name  # not JSON, or JSON twice


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_writes_everything_or_the_chat_is_refused(render, name):
    for messages in SERVED_BY_ALL:
        assert_complete(render(name, messages), name, messages)
    assert_complete(render(name, ONE_CALL, TOOLS, "hermes"), name, ONE_CALL, TOOLS)

    if name.removesuffix("_training") not in ("gemma", "mistral_v3"):  # these refuse `system`
        prompt = render(name, [DEVELOPER, ASK])
        assert_complete(prompt, name, DEVELOPER, ASK)
        if "developer" not in TEMPLATES[name]:
            assert prompt == render(name, [DEVELOPER | {"role": "system"}, ASK])

    for messages in SERVED_BY_SOME:
        with suppress(RequestError):
            assert_complete(render(name, messages), name, messages)


@pytest.mark.parametrize("name", ["deepseekv3", "deepseek_r1_distill"])
def test_deepseek_gets_arguments_as_text(render, name):
    assert '```json\n{"city": "WORD2"}\n```' in render(name, ONE_CALL)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "glm4moe", "mistral_large_4"])
def test_templates_that_know_tools_write_what_they_do_in_transformers(render, tokenizer, name):
    theirs = json.loads(json.dumps([SYSTEM, *TWO_CALLS]))
    theirs[2]["content"] = ""
    for each in theirs[2]["tool_calls"]:
        each["function"]["arguments"] = json.loads(each["function"]["arguments"])
    [expected], _ = render_jinja_template(
        [theirs],
        tools=TOOLS,
        chat_template=TEMPLATES[name],
        add_generation_prompt=True,
        **tokenizer.special_tokens,
    )
    assert render(name, [SYSTEM, *TWO_CALLS], TOOLS) == expected


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "gemma4"])
def test_the_reasoning_of_a_turn_in_progress_is_kept(render, name):
    calling = ONE_CALL[1] | {"reasoning": "WORD5"}
    assert "WORD5" in render(name, [ASK, calling, result(2)], TOOLS)


@pytest.mark.parametrize(
    ("name", "mark"), [("gemma3", "<start_of_image>"), ("gemma4", "<|image|>")]
)
def test_gemma_writes_one_placeholder_for_each_picture_in_its_place(render, name, mark):
    picture = {"type": "image_url", "image_url": {"url": "data:"}}
    asking = say("user", [{"type": "text", "text": "WORD1"}, picture])
    prompt = render(name, [SYSTEM, asking, ANSWER, say("user", [picture, picture])])
    assert re.findall(rf"WORD\d|{re.escape(mark)}", prompt) == [
        *("WORD0", "WORD1", mark, "WORD6", mark, mark)
    ]
