"""Thoughts and tool calls in an answer's text, however that is cut into tokens."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.answer_parser import AnswerParser, join_parts
from tests.support.answers import read

NAMES = ("f", "get")
HERMES = AnswerFormat(tool_format="hermes", tool_names=NAMES)
MISTRAL = AnswerFormat(tool_format="mistral", tool_names=NAMES)
LLAMA = AnswerFormat(tool_format="llama3", tool_names=NAMES, calls_at_start=True)
THINKS, OPEN = AnswerFormat(thinking="optional"), AnswerFormat(thinking="open")
HARD = json.dumps({"a": 'x\\"}</tool_call>[TOOL_CALLS]é', "b": [{"c": None}, 1.5]})
F, GET = f'{{"name": "f", "arguments": {HARD}}}', '{"name":"get","arguments":{}}'
BOTH = [("f", HARD), ("get", "{}")]
TWO = f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{GET}</tool_call>\n"
CASES = [
    (THINKS, "\n<think>\nso\n\nthen\n</think>\n\n  yes ", "so\n\nthen", "  yes ", []),
    (THINKS, " <thin <think>a</think>", "", " <thin <think>a</think>", []),
    (THINKS, "<think>cut </thi", "cut </thi", "", []),
    (OPEN, "so</think>a</think>", "so", "a</think>", []),
    (
        replace(THINKS, separate_reasoning=False),
        "<think> a </think>\nb",
        "",
        "<think> a </think>\nb",
        [],
    ),
    (HERMES, TWO, "", "", BOTH),
    (HERMES, f"Wait.\n{TWO}Done <", "", "Wait.Done <", BOTH),
    (replace(HERMES, thinking="open"), f"<tool_call>?</think>\n\n{TWO}", "<tool_call>?", "", BOTH),
    (replace(HERMES, single_call=True), TWO + "more", "", "", BOTH[:1]),
    (HERMES, f'<tool_call>{{"arguments": {HARD}, "name": "f"}}', "", "", BOTH[:1]),
    (HERMES, '<tool_call>{"name": "get"}</tool_call>', "", "", BOTH[1:]),
    (HERMES, '<tool_call>{"name": "get", "arguments": "{}"}</tool_call>', "", "", BOTH[1:]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', "", "", [("f", '{"a": "cu')]),
    (
        HERMES,
        '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>',
        "",
        "",
        [("f", '{"a": 1')],
    ),
    (MISTRAL, f"[TOOL_CALLS] [{F}, {GET}]", "", "", BOTH),
    (MISTRAL, '[1][TOOL_CALLS][{"name":"get","arguments":{},"id":"a"}]', "", "[1]", BOTH[1:]),
    (MISTRAL, f"[TOOL_CALLS]f[ARGS]{HARD}[TOOL_CALLS]get[CALL_ID]a1[ARGS]{{}}", "", "", BOTH),
    (LLAMA, f'{{"name": "f", "parameters": {HARD}}}; {GET}', "", "", BOTH),
    (
        LLAMA,
        '<|python_tag|>{"type": "function", "name": "get", "parameters": {}}',
        "",
        "",
        BOTH[1:],
    ),
]
TYPES = {"s": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "o": {"type": "object"}}
TYPES["maybe"] = {"type": ["string", "null"]}
TYPED = {"f": {"properties": TYPES, "$defs": {"n": {"type": "integer"}}}}
QWEN = AnswerFormat(tool_format="qwen3_coder", tool_names=NAMES, parameters=TYPED)
GLM = replace(QWEN, tool_format="glm")
GEMMA = replace(QWEN, tool_format="gemma4", reasoning_format="gemma4", thinking="optional")
HARMONY = replace(QWEN, tool_format="harmony", reasoning_format="harmony", thinking="optional")
LFM2, OLMO = replace(QWEN, tool_format="lfm2"), replace(QWEN, tool_format="olmo3")
ANALYSIS = "<|channel|>analysis<|message|>so<|end|><|start|>assistant"


def qwen(**values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def lfm2(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def call_of_f(**values):
    return [("f", json.dumps(values))]


CASES += [
    (AnswerFormat(thinking="closed"), "\nyes", "", "yes", []),
    (replace(THINKS, reasoning_format="mistral"), "[THINK]so[/THINK]yes", "so", "yes", []),
    (QWEN, qwen(s=42, n=42, maybe=42), "", "", call_of_f(s="42", n=42, maybe="42")),
    (QWEN, qwen(s="None", maybe="None"), "", "", call_of_f(s="None", maybe=None)),
    (QWEN, qwen(s=' "a"\n', maybe=""), "", "", call_of_f(s=' "a"\n', maybe="")),
    (QWEN, qwen(n="many", x="NaN", y="[1]"), "", "", call_of_f(n="many", x="NaN", y=[1])),
    (QWEN, qwen(x="1.10", y="[1e999]"), "", "", [("f", '{"x": 1.10, "y": [1e999]}')]),
    (QWEN, qwen(o={"a": [True, None]}), "", "", call_of_f(o={"a": [True, None]})),
    (QWEN, qwen(o='{"a": "</parameter>"}'), "", "", call_of_f(o={"a": "</parameter>"})),
    (QWEN, f"Wait.\n\n{qwen()}\n{qwen(n=1)}\n", "", "Wait.", call_of_f() + call_of_f(n=1)),
    (replace(QWEN, single_call=True), qwen(n=1) + qwen(), "", "", call_of_f(n=1)),
    (QWEN, "So <function=f><parameter=s>a</parameter></function>", "", "So", call_of_f(s="a")),
    (QWEN, "<tool_call>\n<function=f>\n<parameter=s>\ncu", "", "", [("f", '{"s": "cu')]),
    (GLM, "<tool_call>get</tool_call><tool_call>get\n</tool_call>", "", "", BOTH[1:] * 2),
    (
        GLM,
        "Hi\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n1</arg_value>\n</tool_call>",
        "",
        "Hi",
        call_of_f(s="\n1"),
    ),
    (
        GEMMA,
        '<|channel>thought\nso\n<channel|><|tool_call>call:f{a b:[1e3,{},None],s:<|"|>},"<|"|>}'
        "<tool_call|><|tool_call>call:get{}<tool_call|>Done",
        "so",
        "Done",
        [("f", '{"a b": [1e3, {}, null], "s": "},\\""}'), BOTH[1]],
    ),
    (GEMMA, '<|tool_call>call:f{ "s": "a", x: b c }', "", "", call_of_f(s="a", x="b c")),
    (GEMMA, '<|tool_call>call:f{s:<|"|>cu', "", "", [("f", '{"s": "cu')]),
    (HARMONY, f"{ANALYSIS}<|channel|>final<|message|> yes\n", "so", " yes\n", []),
    (HARMONY, f"{ANALYSIS}{ANALYSIS}<|channel|>fin", "so\nso", "", []),
    (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "", "{}", []),
    (
        HARMONY,
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{HARD}<|call|>",
        "so",
        "Wait.",
        BOTH[:1],
    ),
    (HARMONY, " to=functions.get<|channel|>analysis json<|message|>{}", "", "", BOTH[1:]),
    (replace(HARMONY, thinking=None), "goes on", "", "goes on", []),
    (
        LFM2,
        f"Wait. {lfm2('f(n=-1.5e3), get()')}Done",
        "",
        "Wait.Done",
        [("f", '{"n": -1.5e3}'), BOTH[1]],
    ),
    (
        LFM2,
        lfm2("f(s='a), <b', my-key = (1, None,), o={'a': [True, false], 2: \"'\"})"),
        "",
        "",
        call_of_f(**{"s": "a), <b", "my-key": [1, None], "o": {"a": [True, False], "2": "'"}}),
    ),
    (LFM2, lfm2(r"f(s='\'\n\\\x41\d\xZ')"), "", "", call_of_f(s="'\n\\A\\d\\xZ")),
    (LFM2, lfm2(r'f(s="\ud83d\ude00\U0001F600")'), "", "", call_of_f(s="😀😀")),
    (LFM2, lfm2("f(s='it's the dogs' bed')"), "", "", call_of_f(s="it's the dogs' bed")),
    (LFM2, lfm2("f(n=many)"), "", "", call_of_f(n="many")),
    (replace(LFM2, single_call=True), lfm2("f(), get()"), "", "", call_of_f()),
    (LFM2, "<|tool_call_start|>[f(s='cu", "", "", [("f", '{"s": "cu')]),
    (
        OLMO,
        '<function_calls>f(s="a")\nget()</function_calls>',
        "",
        "",
        [*call_of_f(s="a"), BOTH[1]],
    ),
    (OLMO, "<function_calls>f(n=1</function_calls>", "", "", [("f", '{"n": 1')]),
]
UNCLOSED = qwen(s="a <parameter=b>", n=1, o={"a": 1}).replace("</parameter>\n", "")
QWEN_THINKS = replace(QWEN, thinking="open")
CASES += [
    (QWEN, UNCLOSED, "", "", call_of_f(s="a <parameter=b>", n=1, o={"a": 1})),
    (QWEN, qwen(s="", n=1).replace("\n\n</parameter>", ""), "", "", call_of_f(s="", n=1)),
    (QWEN_THINKS, f"so\n\n{qwen(n=1)}\n{qwen()}", "so", "", call_of_f(n=1) + call_of_f()),
    (QWEN_THINKS, f"so\n{qwen()}\n</think>\n\nyes", "so", "yes", call_of_f()),
    (QWEN_THINKS, f"a <tool_call> b {qwen()}", "a <tool_call> b", "", call_of_f()),
    (replace(QWEN_THINKS, single_call=True), f"so{qwen()}{qwen()}", "so", "", call_of_f()),
    (replace(GLM, thinking="open"), "so<tool_call>f</tool_call>", "so", "", call_of_f()),
    (GEMMA, "<|channel>thought\nso<|tool_call>call:f{}<tool_call|>", "so", "", call_of_f()),
    (replace(HERMES, thinking="open"), '<tool_call>{"a</think>b', '<tool_call>{"a', "b", []),
]
NO_CALLS = [
    (LFM2, lfm2("other(n=1)")),
    (OLMO, "<function_calls> is a tag, and f(x) a function"),
    (QWEN, "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
    (GLM, "<tool_call>other</tool_call> and <tool_call>f"),
    (GEMMA, "<|tool_call>call:other{}<tool_call|>"),
    (HARMONY, "<|channel|>analysis to=python<|message|>1 + 1"),
    (HARMONY, "today, with no header"),
    (HERMES, 'a <tool_call>\n{"name": "other", "arguments": {}}\n</tool_call> b '),
    (HERMES, "<tool_call> is a tag; <tool_ is none \n"),
    (HERMES, '<tool_call>{"name": "f'),
    (MISTRAL, "[TOOL_CALLS]other[ARGS]{}"),
    (LLAMA, '{"name": "Ann", "age": 3}'),
    (LLAMA, ' [{"city": "Oslo"}]'),
    (LLAMA, '{"name": "f", "age": 3}'),
    (LLAMA, f"Like this: {GET}"),
]


@pytest.mark.parametrize(("layout", "answer", "thoughts", "text", "calls"), CASES)
def test_answers_divide_as_their_format_says(layout, answer, thoughts, text, calls):
    assert read(layout, [answer]) == read(layout, answer) == (thoughts, text, calls)


@pytest.mark.parametrize(("layout", "answer"), NO_CALLS)
def test_what_is_no_call_of_a_listed_tool_stays_text(layout, answer):
    assert read(layout, [answer]) == read(layout, answer) == ("", answer, [])


def test_arguments_and_thoughts_go_out_as_they_come():
    reader = AnswerParser(replace(HERMES, thinking="open"))
    reader.add("so far", False)
    assert "".join(reader.thoughts) == "so far"
    assert reader.add('</think>Hi <tool_call>{"name": "f", "arguments": {"a', False) == "Hi"
    assert [(part.name, part.arguments) for part in join_parts(reader.parts)] == [("f", '{"a')]


@pytest.mark.parametrize(
    ("layout", "begun"),
    [
        (QWEN, "<tool_call>\n<function=f>\n<parameter=s>\nab"),
        (GLM, "<tool_call>f<arg_key>s</arg_key><arg_value>ab"),
        (GEMMA, '<|tool_call>call:f{s:<|"|>ab'),
        (LFM2, "<|tool_call_start|>[f(s='ab"),
        (HARMONY, '<|channel|>commentary to=functions.f<|message|>{"s": "ab'),
    ],
)
def test_a_string_goes_out_as_it_comes(layout, begun):
    reader = AnswerParser(layout)
    reader.add(begun, False)
    assert [part.arguments for part in join_parts(reader.parts)] == ['{"s": "ab']


WORDS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *('{"name": "f", "arguments": ', '"name"', '"parameters"', '"get"', "<|python_tag|>", F, GET),
    *("<function=f>", "<parameter=s>", "<parameter=o>", "</parameter>", "<arg_key>", "<arg_value>"),
    *("<|tool_call>call:f{", '<|"|>', "<channel|>", "<|channel|>", "<|message|>", "<|end|>"),
    *("<|tool_call_start|>[f(", "<function_calls>f(s=", "</function_calls>", *"'()="),
    *'{}[]<",:;\\ \nf1',
]
layouts = st.builds(
    replace,
    st.sampled_from([HERMES, MISTRAL, LLAMA, replace(HERMES, calls_at_start=True), AnswerFormat()])
    | st.sampled_from([QWEN, GLM, GEMMA, HARMONY, LFM2, OLMO]),
    thinking=st.sampled_from([None, None, "open", "optional"]),
    separate_reasoning=st.booleans(),
    single_call=st.booleans(),
)
soup = st.lists(st.sampled_from(WORDS), max_size=14).map("".join)


@st.composite
def damaged(draw):
    answer = draw(st.sampled_from([case[1] for case in CASES]))
    at = draw(st.integers(0, len(answer)))
    return answer[:at] + draw(soup) + answer[at + draw(st.integers(0, 5)) :]


@settings(derandomize=True, max_examples=600, deadline=None)
@given(layouts, soup | damaged(), st.lists(st.integers(0, 300), max_size=12))
def test_any_split_gives_the_same_result(layout, answer, cuts):
    cuts = [0, *sorted(cuts), len(answer) + 300]
    pieces = [answer[start:end] for start, end in pairwise(cuts)]
    whole = read(layout, [answer])
    assert read(layout, pieces) == read(layout, [*answer, ""]) == whole
    has_markup = layout.thinking or layout.tool_format == "harmony"
    if not whole[2] and not (has_markup and layout.separate_reasoning):
        assert whole[1] == answer
