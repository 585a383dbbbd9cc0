"""Mistral's calls, and its reasoning between `[THINK]` and `[/THINK]`.

Older models write `[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]`, and newer
ones `[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}` for each call. The parser takes both from either.

The parsers are generators that yield to wait for more text. Text that they *hold* is dropped as
markup if a call follows, and is ordinary text otherwise. The grammars are expressions in Lark.
"""

import hashlib
import re
from collections.abc import Callable

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.format_base import Function, ReasoningFormat, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter, quoted
from manylora.frontend.structured.json_calls import (
    SEPARATORS,
    json_call_grammar,
    parse_json_calls,
    write_json_call,
)
from manylora.frontend.text.chat_messages import Conversation, Message, arguments_as_text

CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"

_ID = "/[a-zA-Z0-9]{9}/"  # a call's id, in a grammar
_BARE_NAME = re.compile(r"[^\[{]*")  # a name without quotes, up to a marker or the arguments


class MistralCalls(ToolFormat):
    """The older form, a JSON list. `ToolFormat` explains the fields and methods."""

    name = "mistral"
    rival_names: tuple[str, ...] = ("mistral",)
    openers = (CALLS,)
    markers = (CALLS, CALL_ID, ARGS)

    def recognizes(self, template: str) -> bool:
        return CALLS in template

    def variant(self, template: str, is_token: Callable[[str], bool]) -> str:
        """Choose between the two forms, which `recognizes` cannot tell apart, by `[ARGS]`."""
        is_newer = is_token(ARGS) or ARGS in template
        return MistralArgsCalls.name if is_newer else self.name

    def adapt_history(self, conversation: Conversation) -> Conversation:
        messages = [_with_short_ids(message) for message in conversation.messages]
        return Conversation(messages, conversation.tools)

    def write_calls(self, functions: list[Function]) -> str:
        calls = [write_json_call(function, "arguments") for function in functions]
        return f"{CALLS}[{', '.join(calls)}]"

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        yield from reader.hold_matching(SPACE)
        if (yield from reader.hold_word("[")):
            return (yield from parse_json_calls(reader, "]"))
        return (yield from _parse_bare_call(reader))

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        """One call, or more unless `single`. `first` is the expression for the first `CALLS`."""
        # The templates write an id after the arguments, and so the models may.
        call = json_call_grammar(writer, tools, "arguments", rf'(", \"id\": \"" {_ID} "\"")?')
        further = "" if single else f'("," " "? {call})*'
        return f'{first} " "? "[" {call} {further} "]"'


class MistralArgsCalls(MistralCalls):
    """The newer form, with `[ARGS]`."""

    name = "mistral_args"
    rival_names = ()

    def write_calls(self, functions: list[Function]) -> str:
        return "".join(
            CALLS + function["name"] + ARGS + arguments_as_text(function["arguments"])
            for function in functions
        )

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        middle = f"({writer.literal(CALL_ID)} {_ID})? {writer.literal(ARGS)}"
        calls = [f"{quoted(name)} {middle} {writer.json(schema)}" for name, schema in tools.items()]
        call = writer.rule(" | ".join(calls))
        further = "" if single else f"({writer.literal(CALLS)} {call})*"
        return f"{first} {call} {further}"


class MistralReasoning(ReasoningFormat):
    name = "mistral"
    rival_names = ("mistral",)
    opener = "[THINK]"
    closer = "[/THINK]"
    markers = (opener, closer)

    def recognizes(self, template: str) -> bool:
        return self.opener in template


def _parse_bare_call(reader: AnswerReader) -> Parse[bool]:
    """Read `name[CALL_ID]id[ARGS]{...}`, in which both markers are optional."""
    name = (yield from reader.hold_matching(_BARE_NAME)).strip()
    if name not in reader.format.tool_names:
        return False
    if (yield from reader.hold_word(CALL_ID)):
        yield from reader.hold_matching(_BARE_NAME)
    yield from reader.hold_word(ARGS)
    yield from reader.hold_matching(SPACE)
    if not (yield from reader.next_is("{")):
        return False
    yield from reader.pass_value(reader.start_call(name))
    reader.end_call()
    if not reader.done:
        yield from reader.hold_matching(SEPARATORS)
    return True


def _with_short_ids(message: Message) -> Message:
    """Replace ids by the nine letters and digits that Mistral's templates insist on."""
    changed = dict(message)
    if "tool_calls" in message:
        calls = message["tool_calls"]
        changed["tool_calls"] = [call | {"id": _short_id(call.get("id"))} for call in calls]
    if "tool_call_id" in message:
        changed["tool_call_id"] = _short_id(message["tool_call_id"])
    return changed


def _short_id(call_id: object) -> str:
    if isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


FORMATS = [MistralCalls(), MistralArgsCalls(), MistralReasoning()]
