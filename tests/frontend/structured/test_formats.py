"""Each format's grammar and parser agree, and its detection and history suit its templates."""

import random

import pytest
from jsonschema import Draft202012Validator

from manylora import RequestError, Sampling
from manylora.frontend.query import Chat, Query
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.detection import (
    banned_call_starts,
    detect_answer_format,
    format_end_tokens,
)
from manylora.frontend.structured.formats import REASONING_FORMATS, TOOL_FORMATS
from manylora.spec.options import TextOptions
from tests.support.answers import Vocabulary, read, read_values

NOT_JSON = ["qwen3_coder", "glm", "gemma4", "lfm2"]  # olmo3 has the arguments of lfm2
NODE = {"$ref": "#/$defs/node"}
DEFINITIONS = {
    "node": {"type": "object", "properties": {"next": NODE, "v": {"type": "boolean"}}},
    "unit": {"enum": ["c", "f", 1]},
}
VALUES = [
    {},
    NODE,
    {"allOf": [{"$ref": "#/$defs/unit"}], "description": "As pydantic writes it."},
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
    {"type": "string", "pattern": "ab"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer", "minimum": 5, "maximum": 20},
    {"type": ["number", "null"], "maximum": 0},
    {"type": ["string", "integer", "boolean", "null"], "minimum": 5, "maxLength": 4},
    {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "array", "maxItems": 1}]},
    {"const": {"b": [1, "x"], "a:": None}},
    {"type": "array", "items": {"enum": ["x", None]}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, NODE], "items": False},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"allOf": [NODE, {"required": ["v"]}]},
]
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools }}"
HARMONY = "{# <|channel|> <|message|> #}" + TURNS
TOOLS = [{"function": {"name": "f"}}]
HI = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def marked():
    return Vocabulary(marked=True)


@pytest.fixture(scope="module")
def plain():
    return Vocabulary(marked=False)


def layout_of(name, tools, **fields):
    return AnswerFormat(
        tool_format=name,
        reasoning_format=name if name in REASONING_FORMATS else "think",
        thinking="optional",
        tool_names=tuple(tools),
        parameters=tools,
        **fields,
    )


def random_answer(vocabulary, matcher, rng, more_marks):
    """Walk through a grammar, with a taste for markup. Returns None if the walk does not end."""
    matcher = matcher.deep_copy()
    marks = ["\n", "<", "</parameter>", "</arg_value>", '<|"|>', *'"{}[],:5-', "None", "ab"]
    marks += ["</think>", "[/THINK]", "<channel|>", "<|end|>", *more_marks]
    pieces = [vocabulary.encode(mark) for mark in marks]
    letters = [vocabulary.encode(chr(code)) for code in range(32, 127)]
    specials = [[token] for token in vocabulary.special_ids.values()]
    tokens = []
    for _ in range(400):
        if matcher.is_accepting():
            return vocabulary.tokenizer.decode(tokens, False)
        allowed = matcher.compute_logit_bias()
        assert not matcher.is_error(), vocabulary.tokenizer.decode(tokens, False)
        pools = [pieces, letters + specials]
        if rng.random() < 0.3:
            pools.reverse()
        for pool in pools:
            options = [ids for ids in pool if allowed[ids[0]]]
            options = [ids for ids in options if matcher.validate_tokens(ids) == len(ids)]
            if options:
                break
        chosen = rng.choice(options)
        matcher.consume_tokens(chosen)
        tokens += chosen
    return None


def check_walks(vocabulary, name, schemas, walks):
    rng = random.Random(0)
    for schema in schemas:
        tools = {"f": schema}
        layout = layout_of(name, tools, call_required=True, calls_at_start=True)
        matcher = vocabulary.matcher(layout, tools)
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        marks = "'=)" if name == "lfm2" else ""
        answers = [random_answer(vocabulary, matcher, rng, marks) for _ in range(walks)]
        assert any(answers), schema
        for answer in filter(None, answers):
            _, text, calls = read_values(layout, [answer])
            assert calls and not text, answer
            assert all(validator.is_valid(arguments) for _, arguments in calls), (answer, schema)


def one_argument(value):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], "$defs": DEFINITIONS}


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_what_a_grammar_allows_is_read_as_a_call_that_fits_the_schema(marked, name):
    values = VALUES if name in NOT_JSON else VALUES[3:4]
    check_walks(marked, name, map(one_argument, values), walks=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NOT_JSON, "harmony"])
def test_the_same_in_many_walks_and_with_markers_spelt_out(marked, plain, name):
    several = {"type": "object", "properties": dict(zip("cbA", VALUES[9:], strict=False))}
    schemas = [*map(one_argument, VALUES), several, {"type": "object"}]
    for vocabulary in (marked, plain):
        check_walks(vocabulary, name, schemas, walks=8)


@pytest.mark.parametrize("name", NOT_JSON)
def test_every_type_of_a_union_can_be_written(marked, name):
    tools = {"f": one_argument({"type": ["string", "integer", "null", "array"]})}
    layout = layout_of(name, tools, call_required=True)
    matcher = marked.matcher(layout, tools)
    for value in ("5 apples", 5, None, [5], "", ["</parameter>"]):
        answer = TOOL_FORMATS[name].write_calls([{"name": "f", "arguments": {"a": value}}])
        assert marked.takes(matcher, answer), answer
        assert read_values(layout, [answer])[2] == [("f", {"a": value})]


@pytest.mark.parametrize("name", [name for name in TOOL_FORMATS if name != "harmony"])
def test_tool_choice_is_enforced(marked, name):
    tools = {"f": one_argument({"type": "integer"}), "fg": {"type": "object"}}

    def written(*calls):
        return TOOL_FORMATS[name].write_calls([{"name": n, "arguments": a} for n, a in calls])

    def allowed(texts, *constraint, **fields):
        matcher = marked.matcher(layout_of(name, tools, **fields), tools, *constraint)
        return [text for text in texts if marked.takes(matcher, text)]

    one = written(("f", {"a": 1}))
    two = written(("f", {"a": 1}), ("fg", {"b": "c"}))
    calls = [one] if name == "llama3" else [one, two]
    wrong = [written(("g", {"a": 1})), written(("f", {"a": "x"})), written(("f", {}))]
    texts = [one, two, "Hi", *wrong]
    assert allowed(texts, call_required=True) == calls
    assert allowed(texts, call_required=True, single_call=True) == [one]
    assert allowed(texts) == [*calls, "Hi"]
    person = {"properties": {"name": {"const": "Ann"}}, "additionalProperties": False}
    either = allowed([one, "Hi", '{"name": "Ann"}'], "json_schema", person)
    assert either == [one, '{"name": "Ann"}']


def test_harmony_enforces_its_messages(marked):
    tools = {"f": one_argument({"type": "integer"})}
    thoughts = "<|channel|>analysis<|message|>so<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
    announced = f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{call}"
    final = "<|channel|>final<|message|>"
    texts = [call, thoughts + call, announced, thoughts + final + "yes", final + "no", "yes"]
    texts += [call.replace("1", '"x"'), call.replace(".f", ".g"), thoughts]

    def allowed(*constraint, **fields):
        matcher = marked.matcher(layout_of("harmony", tools, **fields), tools, *constraint)
        return [index for index, text in enumerate(texts) if marked.takes(matcher, text)]

    assert allowed() == [0, 1, 2, 3, 4]
    assert allowed(call_required=True) == [0, 1]
    assert allowed("choice", ["yes"]) == [0, 1, 3]


@pytest.mark.parametrize("name", NOT_JSON)
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "duration"}, "the format 'duration'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"allOf": [{"maxLength": 1}, {"maxLength": 2}]}, "maxLength"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(marked, name, value, cause):
    tools = {"f": one_argument(value)}
    with pytest.raises(ValueError, match=cause):
        marked.matcher(layout_of(name, tools, call_required=True), tools)


@pytest.mark.parametrize(
    ("template", "formats"),
    [
        ("{# <tool_call> <function= <parameter= #}<think>\n", ("qwen3_coder", "think", "open")),
        ("{# <tool_call> <arg_key> #}<think></think>", ("glm", "think", "closed")),
        ("{# <|tool_call> <channel|> #}", ("gemma4", "gemma4", "optional")),
        ("{# <|tool_call> <channel|> #}<|channel>thought\n", ("gemma4", "gemma4", "open")),
        ("{# [TOOL_CALLS] [THINK] #}", ("mistral_args", "mistral", "optional")),
        ("{# <|tool_list_start|> #}", ("lfm2", "think", None)),
        ("{# <functions> <function_calls> tool_calls #}", ("olmo3", "think", None)),
        ("<|channel|>analysis<|message|>", ("harmony", "harmony", "open")),
    ],
)
def test_the_template_shows_the_formats(marked, template, formats):
    _, found = marked.prompt(TURNS + template + "{{ '' }}", Chat([HI], tools=TOOLS))
    assert (found.tool_format, found.reasoning_format, found.thinking) == formats


def test_harmony_brings_its_end_tokens_and_refuses_what_it_cannot_do(marked):
    _, found = marked.prompt(HARMONY, Chat([HI]))
    ends = {marked.special_ids[word] for word in ("<|call|>", "<|return|>")}
    assert format_end_tokens(found, marked.tokenizer) == ends
    with pytest.raises(RequestError, match="low, medium and high"):
        marked.prompt(HARMONY, Chat([HI], variables={"reasoning_effort": "none"}))
    tokenizer = marked.tokenizer.with_templates({"default": HARMONY}, None)
    query = Query(Chat([HI], tools=TOOLS), Sampling())
    for options in (TextOptions(reasoning="none"), TextOptions(tool_format="hermes")):
        with pytest.raises(RequestError, match="--tool-format harmony and --reasoning harmony"):
            detect_answer_format(query, [], tokenizer, options)


def test_harmony_gets_each_call_of_a_turn_before_its_own_result(marked):
    template = HARMONY + "{% for m in messages %}({{ m.thinking }}|{{ m.content }}|"
    template += "{{ m.tool_calls[0].function.name if m.tool_calls }}){% endfor %}"
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    calling = {"role": "assistant", "content": "Wait.", "reasoning": "So.", "tool_calls": calls}
    results = [{"role": "tool", "content": name.upper(), "tool_call_id": name} for name in "gf"]
    prompt, _ = marked.prompt(template, Chat([HI, calling, *results]))
    assert prompt.endswith("(|hi|)(So.\n\nWait.||f)(|F|)(||g)(|G|)")


@pytest.mark.parametrize("name", [n for n in TOOL_FORMATS if n not in ("harmony", "llama3")])
def test_a_call_that_ends_the_thoughts_is_enforced(marked, plain, name):
    tools = {"f": one_argument({"type": "integer"})}
    layout = layout_of(name, tools, call_required=True, calls_at_start=True)
    reasoning = REASONING_FORMATS[layout.reasoning_format]

    def answer(value, closer=""):
        call = TOOL_FORMATS[name].write_calls([{"name": "f", "arguments": {"a": value}}])
        return f"{reasoning.opener}so{closer}{call}"

    assert read_values(layout, [answer(1)]) == ("so", "", [("f", {"a": 1})])
    for vocabulary in (marked, plain):
        matcher = vocabulary.matcher(layout, tools)
        assert vocabulary.takes(matcher, answer(1))
        assert vocabulary.takes(matcher, answer(1, reasoning.closer))
        assert not vocabulary.takes(matcher, answer("x") + reasoning.closer + answer(1))
        assert not vocabulary.takes(matcher, answer("x"))


def test_an_enforced_string_has_no_line_that_would_end_it(marked):
    tools = {"f": one_argument({"type": "string"})}
    matcher = marked.matcher(layout_of("qwen3_coder", tools, call_required=True), tools)
    values = {"a </function>": True, "a\n</function>": False, "<parameter=b>": False}
    for value, is_taken in values.items():
        call = TOOL_FORMATS["qwen3_coder"].write_calls([{"name": "f", "arguments": {"a": value}}])
        assert marked.takes(matcher, call) == is_taken


@pytest.mark.parametrize("kind", ["string", "integer"])
def test_a_repeated_argument_keeps_its_first_value(kind):
    layout = layout_of("qwen3_coder", {"f": one_argument({"type": kind})})
    tags = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ("a1", "a2", "b3")]
    answer = f"<tool_call>\n<function=f>\n{''.join(tags)}</function>\n</tool_call>"
    first = '"1"' if kind == "string" else "1"
    for pieces in ([answer], list(answer)):
        assert read(layout, pieces) == ("", "", [("f", f'{{"a": {first}, "b": 3}}')])


def test_an_older_mistral_call_may_have_an_id(marked):
    tools = {"f": {"type": "object"}}
    layout = layout_of("mistral", tools, call_required=True)
    answer = '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "abcdefgh1"}]'
    assert marked.takes(marked.matcher(layout, tools), answer)
    assert read_values(layout, [answer]) == ("", "", [("f", {})])


@pytest.mark.parametrize(
    ("template", "start", "end"),
    [
        ("{# <|tool_call> #}" + TURNS, "<|tool_call>", "<|tool_response>"),
        ("{# <tool_call> <arg_key> #}" + TURNS, "<tool_call>", "<|observation|>"),
        (HARMONY, "<|channel|>commentary to", "<|call|>"),
    ],
)
def test_tool_choice_none_bans_calls_and_keeps_the_end_tokens(marked, template, start, end):
    def bans(found):
        return banned_call_starts(found, marked.tokenizer, vocab=10**6)

    _, found = marked.prompt(template, Chat([HI], tools=TOOLS, tool_choice="none"))
    assert tuple(marked.encode(start)) in bans(found)
    assert marked.special_ids[end] in format_end_tokens(found, marked.tokenizer)
    assert not bans(marked.prompt(template, Chat([HI], tools=TOOLS))[1])


def test_harmony_gets_a_default_beside_an_enum_as_text(marked):
    template = HARMONY + "{% for p in tools[0].function.parameters.properties.values() %}"
    template += "{{ '=' + (p.default if p.enum or p.oneOf else p.default|tojson) }}{% endfor %}"
    properties = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"enum": ["x"], "default": None},
        "c": {"oneOf": [{"type": "boolean"}], "default": True},
        "d": {"enum": ["x"], "default": "x"},
        "e": {"default": 1},
    }
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    prompt, _ = marked.prompt(template, Chat([HI], tools=tools))
    assert prompt.endswith("=1=null=true=x=1")
