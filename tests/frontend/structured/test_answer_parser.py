"""Thoughts and tool calls in an answer's text, however that is cut into tokens."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.answer_parser import AnswerParser, join_parts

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
NO_CALLS = [
    (HERMES, 'a <tool_call>\n{"name": "other", "arguments": {}}\n</tool_call> b '),
    (HERMES, "<tool_call> is a tag; <tool_ is none \n"),
    (HERMES, '<tool_call>{"name": "f'),
    (MISTRAL, "[TOOL_CALLS]other[ARGS]{}"),
    (LLAMA, '{"name": "Ann", "age": 3}'),
    (LLAMA, ' [{"city": "Oslo"}]'),
    (LLAMA, '{"name": "f", "age": 3}'),
    (LLAMA, f"Like this: {GET}"),
]


def read(layout, pieces):
    reader = AnswerParser(layout)
    text = "".join(reader.add(piece, i == len(pieces)) for i, piece in enumerate(pieces, 1))
    calls = [(call.name, call.arguments) for call in join_parts(reader.parts)]
    return "".join(reader.thoughts), text, calls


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


WORDS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *('{"name": "f", "arguments": ', '"name"', '"parameters"', '"get"', "<|python_tag|>", F, GET),
    *'{}[]<",:;\\ \nf1',
]
layouts = st.builds(
    replace,
    st.sampled_from([HERMES, MISTRAL, LLAMA, replace(HERMES, calls_at_start=True), AnswerFormat()]),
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


@settings(derandomize=True, max_examples=500, deadline=None)
@given(layouts, soup | damaged(), st.lists(st.integers(0, 300), max_size=12))
def test_any_split_gives_the_same_result(layout, answer, cuts):
    cuts = [0, *sorted(cuts), len(answer) + 300]
    pieces = [answer[start:end] for start, end in pairwise(cuts)]
    whole = read(layout, [answer])
    assert read(layout, pieces) == read(layout, [*answer, ""]) == whole
    if not whole[2] and not (layout.thinking and layout.separate_reasoning):
        assert whole[1] == answer
