"""Harmony, the format of gpt-oss, in which reasoning, text and calls are all *messages*.

    <|channel|>analysis<|message|>The user wants a forecast.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}<|call|>

A message's *header* runs up to `<|message|>`. It names a *channel*, and a *recipient* if the
message is a call. The channel "analysis" holds reasoning, "final" the answer's text, and
"commentary" calls and the text that announces them. The prompt ends with the first
`<|start|>assistant`. The answer ends with `<|return|>` after its text, or with `<|call|>` after its
one call.

The parsers are generators that yield to wait for more text. They *hold* text that may be markup,
until they know whether to drop it or to release it as the answer's text.
"""

import json
import re
from typing import Any

from manylora.frontend.query import Chat
from manylora.frontend.structured.answer_format import AnswerFormat, Thinking
from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.format_base import Function, ReasoningFormat, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter
from manylora.frontend.text.chat_messages import (
    Conversation,
    Message,
    arguments_as_text,
    text_part,
    with_text_as_reasoning,
)
from manylora.spec.errors import RequestError

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"

_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
_MESSAGE_ENDS = (END, CALL, RETURN)
_NEXT_MESSAGE = f"{START}assistant"
_EFFORTS = ("low", "medium", "high")
_HEADER_WORDS = re.compile(r"[^<\n]*")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def _is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


class HarmonyMessages(ReasoningFormat):
    """Reads and enforces a whole answer, with its calls."""

    name = "harmony"
    rival_names = ("openai_gptoss", "gpt-oss")
    markers = _MARKERS
    end_markers = (CALL, RETURN)
    is_inseparable = True

    def recognizes(self, template: str) -> bool:
        return _is_harmony(template)

    def detect_thinking(self, chat: Chat, prompt_tail: str) -> Thinking | None:
        """Return "open" if the prompt ends inside reasoning, or None if inside the answer's text.

        Otherwise reasoning is "optional". This also refuses an unknown `reasoning_effort`.
        """
        effort = chat.variables.get("reasoning_effort", "medium")
        if effort not in _EFFORTS:  # the template would write any word into the prompt
            raise RequestError(
                f"reasoning_effort is {effort!r:.40}; this model knows low, medium and high.",
                "reasoning_effort",
            )
        if prompt_tail.endswith(f"analysis{MESSAGE}"):
            return "open"
        is_in_text = chat.continue_final_message or prompt_tail.endswith(MESSAGE)
        return None if is_in_text else "optional"

    def parse_answer(self, reader: AnswerReader, tool_format: ToolFormat | None) -> Parse[None]:
        """Calls are messages like any other, so they are read here and not by `tool_format`."""
        kinds_seen: set[bool] = set()
        if reader.format.thinking != "optional":  # the prompt has the first header
            yield from _parse_body(reader, reader.format.thinking == "open", kinds_seen)
        while not reader.done:
            yield from reader.hold_matching(SPACE)
            if not (yield from reader.hold_any([START, CHANNEL, "to="])):
                return
            if not (yield from _hold_rest_of_header(reader)):
                reader.settle_reasoning_markup()
                return
            header = reader.held
            recipient = _RECIPIENT.search(header)
            if recipient:
                yield from _parse_call(reader, recipient[1].removeprefix("functions."))
                continue
            channel = _CHANNEL_NAME.search(header)
            is_reasoning = channel is not None and channel[1] == "analysis"
            yield from _parse_body(reader, is_reasoning, kinds_seen)

    def answer_grammar(
        self,
        writer: GrammarWriter,
        answer_format: AnswerFormat,
        constraint: str | None,
        tool_format: ToolFormat | None,
        tools: Schemas,
    ) -> str:
        """A whole answer. `constraint` is the expression that its text must match, if any.

        The end token is no part of it: the engine allows that once the grammar is complete.
        `tool_format` is not needed, as it can only be Harmony's. Nor is `single_call`, as the first
        call ends the answer.
        """
        next_message = writer.literal(_NEXT_MESSAGE)
        through_end = f"{writer.text_through(END, forbidden=(CALL, RETURN))} {next_message}"
        text = constraint
        if not (constraint or answer_format.call_required):
            text = writer.text_without(*_MESSAGE_ENDS)
        call = _call_grammar(writer, tools) if tools else None

        if answer_format.thinking is None:  # the prompt ends inside the final message
            replies = [f"({text})"] if text else []
            if call:
                replies.append(f"{writer.literal(END)} {next_message} {call}")
            return " | ".join(replies)

        replies = [call] if call else []
        if text:
            header = f"{writer.literal(CHANNEL + 'final')} {_content_type(writer)}"
            replies.append(f"{header} {writer.literal(MESSAGE)} ({text})")
        if call and text and not constraint:
            announcement = writer.literal(f"{CHANNEL}commentary{MESSAGE}")
            replies.append(f"{announcement} {through_end} {call}")
        thoughts = through_end
        if answer_format.thinking == "optional":
            thoughts = f"({writer.literal(f'{CHANNEL}analysis{MESSAGE}')} {through_end})?"
        return f"{thoughts} ({' | '.join(replies)})"


class HarmonyCalls(ToolFormat):
    """Prepares the prompt. `HarmonyMessages` reads and enforces the calls."""

    name = "harmony"
    rival_names = ("openai", "gpt-oss")
    markers = _MARKERS
    is_inseparable = True

    def recognizes(self, template: str) -> bool:
        return _is_harmony(template)

    @property
    def call_starts(self) -> tuple[str, ...]:
        """The texts that are banned if no tool may be called.

        No token opens a call. A recipient does, at any of these places in a header.
        """
        places = (_NEXT_MESSAGE, f"{CHANNEL}commentary", f"{CHANNEL}analysis")
        return tuple(f"{place} to" for place in places)

    def adapt_history(self, conversation: Conversation) -> Conversation:
        """The template fails on some valid tools, and writes only one call of a message."""
        tools = [tool | {"function": _renderable(tool["function"])} for tool in conversation.tools]
        turns: list[list[Message]] = []  # each is a message, and the results that follow it
        for message in conversation.messages:
            if message["role"] == "tool" and turns:
                turns[-1].append(message)
            else:
                turns.append([message])
        return Conversation([each for turn in turns for each in _one_call_at_a_time(turn)], tools)

    def write_calls(self, functions: list[Function]) -> str:
        """Spell calls as the model would, for the prompt of a template that writes none."""
        calls = []
        for function in functions:
            header = f"{_NEXT_MESSAGE} to=functions.{function['name']}{CHANNEL}commentary json"
            calls.append(f"{header}{MESSAGE}{arguments_as_text(function['arguments'])}{CALL}")
        return "".join(calls)


def _renderable(function: dict[str, Any]) -> dict[str, Any]:
    """A tool with a string wherever the template joins a value to its own text."""
    function = function | {"description": function.get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
        properties = {key: _default_as_text(each) for key, each in parameters["properties"].items()}
        function["parameters"] = parameters | {"properties": properties}
    return function


def _default_as_text(schema: Any) -> Any:
    """The template writes a default as JSON, but beside `enum` or `oneOf` it expects a string."""
    if not isinstance(schema, dict) or not (schema.get("enum") or schema.get("oneOf")):
        return schema
    if isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


def _one_call_at_a_time(turn: list[Message]) -> list[Message]:
    """Give each call of a turn's first message a message of its own, followed by its result."""
    first, *results = turn
    if "tool_calls" not in first:
        return turn
    calls = first["tool_calls"]
    ids = [call.get("id") for call in calls]
    if all(result.get("tool_call_id") in ids for result in results):
        results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
    # The template writes a call's text as reasoning, and refuses a message that has both.
    head = with_text_as_reasoning(first)
    messages = []
    for index, call in enumerate(calls):
        messages.append(head | {"tool_calls": [call]})
        head = {"role": first["role"], "content": [text_part("")]}
        later_ids = ids[index + 1 :]
        if results:
            answered = results[0].get("tool_call_id")
            # A result that answers a later call waits for it. One with an unknown id goes here.
            if answered == ids[index] or answered not in later_ids:
                messages.append(results.pop(0))
    return messages + results


def _hold_rest_of_header(reader: AnswerReader) -> Parse[bool]:
    """Hold a header from after its first word, and return whether it is complete."""
    while True:
        yield from reader.hold_matching(_HEADER_WORDS)
        marker = yield from reader.hold_any([MESSAGE, CHANNEL, CONSTRAIN])
        if marker in (MESSAGE, ""):
            return bool(marker)


def _parse_body(reader: AnswerReader, is_reasoning: bool, kinds_seen: set[bool]) -> Parse[None]:
    """Pass on a message that is no call. `kinds_seen` has the earlier values of `is_reasoning`."""
    reader.settle_reasoning_markup()
    sink = reader.thought_sink if is_reasoning else reader.text.append
    if is_reasoning in kinds_seen and reader.format.separate_reasoning:
        sink("\n")
    kinds_seen.add(is_reasoning)
    yield from reader.pass_until(_MESSAGE_ENDS, sink)
    reader.settle_reasoning_markup()


def _parse_call(reader: AnswerReader, name: str) -> Parse[None]:
    """Read the body of a message with a recipient. It stays text unless it calls a listed tool."""
    yield from reader.hold_matching(SPACE)
    if name in reader.format.tool_names and (yield from reader.next_is("{")):
        yield from reader.pass_value(reader.start_call(name))
        reader.end_call()
        if not reader.done:
            yield from reader.pass_until(_MESSAGE_ENDS, lambda _: None)
            reader.drop_held()
    else:
        reader.release_held()
        yield from reader.pass_until(_MESSAGE_ENDS, reader.text.append)
        reader.release_held()


def _content_type(writer: GrammarWriter) -> str:
    """The optional end of a header, `<|constrain|>json` or ` json`, which announces JSON."""
    return f'(" "? {writer.literal(CONSTRAIN)} "json" | " " "json")?'


def _call_grammar(writer: GrammarWriter, tools: Schemas) -> str:
    """One call. The template names the recipient before the channel, and the model often after."""
    channel = f"{CHANNEL}commentary"
    rest = f"{_content_type(writer)} {writer.literal(MESSAGE)}"
    alternatives = []
    for name, schema in tools.items():
        recipient = f" to=functions.{name}"
        headers = f"{writer.literal(recipient + channel)} | {writer.literal(channel + recipient)}"
        alternatives.append(f"({headers}) {rest} {writer.json(schema)}")
    return writer.rule(" | ".join(alternatives))


FORMATS = [HarmonyCalls(), HarmonyMessages()]
