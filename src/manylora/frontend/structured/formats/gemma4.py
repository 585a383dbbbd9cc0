"""Gemma 4's reasoning and calls.

    <|channel>thought
    The user wants a forecast.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>

Arguments are like JSON, but keys are bare and sorted, and a string stands between two `<|"|>`
without escapes.

`format_base.py` describes the attributes and methods that the two formats override. The parsers
are generators that yield to wait for more text, and a `Sink` takes the JSON that they produce.
"""

import json
import re
from typing import Any

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse, Sink, to_json
from manylora.frontend.structured.format_base import Function, ReasoningFormat, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter, quoted, without
from manylora.frontend.structured.schema_cases import (
    cases_of,
    members_of,
    other_names,
    string_conditions,
)
from manylora.frontend.structured.schema_checks import Schema, SchemaDocument
from manylora.frontend.text.chat_messages import (
    Conversation,
    arguments_as_object,
    with_text_as_reasoning,
)

CALL = "<|tool_call>"
END_CALL = "<tool_call|>"
QUOTE = '<|"|>'

_NAME = re.compile(r"[^{<\n]*")
_BARE_KEY = r'[^\s:,{}\[\]<"]([^:,{}\[\]<"\n]*[^\s:,{}\[\]<"])?'
_KEY_LETTERS = re.compile(r"[^:}<]*")
_BARE_VALUE = re.compile(r"[^,}\]<]*")
_SEPARATORS = re.compile(r"[\s,]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSING = {"{": "}", "[": "]"}


class Gemma4Reasoning(ReasoningFormat):
    name = "gemma4"
    rival_names = ("gemma4",)
    opener = "<|channel>thought"
    closer = "<channel|>"
    markers = ("<|channel>", closer)  # the rest of the opener is an ordinary word

    def recognizes(self, template: str) -> bool:
        return self.closer in template


class Gemma4Calls(ToolFormat):
    name = "gemma4"
    rival_names = ("gemma4",)
    openers = (CALL,)
    markers = (CALL, END_CALL, QUOTE)
    end_markers = ("<|tool_response>",)  # the model hands over by opening the result

    def recognizes(self, template: str) -> bool:
        return CALL in template

    def adapt_history(self, conversation: Conversation) -> Conversation:
        """Turn the text beside the latest calls into reasoning, if the model is to go on.

        The templates write that text after the results. They then close the model's turn and open
        no other, so the prompt would ask for no answer.
        """
        messages = list(conversation.messages)
        last = len(messages) - 1
        while last > 0 and messages[last]["role"] == "tool":
            last -= 1
        if last < len(messages) - 1 and "tool_calls" in messages[last]:
            messages[last] = with_text_as_reasoning(messages[last])
        return Conversation(messages, conversation.tools)

    def write_calls(self, functions: list[Function]) -> str:
        calls = []
        for function in functions:
            arguments = _write_value(arguments_as_object(function["arguments"]))
            calls.append(f"{CALL}call:{function['name']}{arguments}{END_CALL}")
        return "".join(calls)

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        yield from reader.hold_matching(SPACE)
        if not (yield from reader.hold_word("call:")):
            return False
        name = (yield from reader.hold_matching(_NAME)).strip()
        if name not in reader.format.tool_names or not (yield from reader.hold_word("{")):
            return False
        yield from _parse_arguments(reader, reader.start_call(name))
        reader.end_call()
        if not reader.done:
            yield from reader.hold_matching(SPACE)
            yield from reader.hold_word(END_CALL)
        return True

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        alternatives = []
        for name, schema in tools.items():
            writer.check(schema)
            arguments = _ValueRules(writer, SchemaDocument(schema)).value(schema)
            alternatives.append(f"{quoted('call:' + name)} {arguments}")
        block = f"{writer.rule(' | '.join(alternatives))} {writer.literal(END_CALL)}"
        further = "" if single else f"({writer.literal(CALL)} {block})*"
        return f"{first} {block} {further}"


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_write_value, value))}]"
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        fields = [f"{_write_key(key)}:{_write_value(value[key])}" for key in keys]
        return f"{{{','.join(fields)}}}"
    return json.dumps(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _write_value(key)


def _parse_arguments(reader: AnswerReader, sink: Sink) -> Parse[None]:
    """Pass on as JSON what follows the opening brace. What is cut off or broken stays unclosed."""
    sink("{")
    awaited = ["}"]  # the closing bracket of each object or list that is open
    separator = ""
    while awaited:
        yield from reader.hold_matching(_SEPARATORS)
        if reader.is_exhausted or (yield from reader.next_is(END_CALL)):
            return
        if (yield from reader.hold_word(awaited[-1])):
            sink(awaited.pop())
            separator = ", "
            continue
        sink(separator)
        if awaited[-1] == "}" and not (yield from _parse_key(reader, sink)):
            return
        bracket = yield from reader.hold_any(list(_CLOSING))
        if bracket:
            sink(bracket)
            awaited.append(_CLOSING[bracket])
            separator = ""
        elif (yield from _parse_scalar(reader, sink)):
            separator = ", "
        else:
            return


def _parse_key(reader: AnswerReader, sink: Sink) -> Parse[bool]:
    """Pass on a quoted or bare key as JSON, and return whether a colon followed it."""
    if not (yield from _parse_string(reader, sink)):
        key = yield from reader.hold_matching(_KEY_LETTERS)
        sink(to_json(key.strip()))
    if not (yield from reader.hold_word(":")):
        return False
    sink(": ")
    yield from reader.hold_matching(SPACE)
    return True


def _parse_scalar(reader: AnswerReader, sink: Sink) -> Parse[bool]:
    """Read a string, a number or a word, and return whether there was one."""
    if (yield from _parse_string(reader, sink)):
        return True
    word = (yield from reader.hold_matching(_BARE_VALUE)).strip()
    if word == "None":  # most of the templates print Python's word
        word = "null"
    if word:
        sink(word if _JSON_SCALAR.fullmatch(word) else to_json(word))
    return bool(word)


def _parse_string(reader: AnswerReader, sink: Sink) -> Parse[bool]:
    """Read a string in Gemma's quotes or in JSON's, and return whether one came next."""
    if (yield from reader.hold_word(QUOTE)):
        yield from reader.pass_as_json_string([QUOTE], sink)
        return True
    if (yield from reader.next_is('"')):
        yield from reader.pass_value(sink)
        return True
    return False


class _ValueRules:
    """Writes the rules for the values of one tool's schema."""

    def __init__(self, writer: GrammarWriter, document: SchemaDocument) -> None:
        self._writer = writer
        self._document = document
        self._rules: dict[str, str] = {}  # by schema, which lets a schema refer to itself

    def value(self, schema: Any) -> str:
        """Return the name of the rule for a schema's values, which is written at the first call."""
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._writer.rule()
            cases = cases_of(schema, self._document)
            if not cases:
                raise ValueError("no value fits the schema of one of the arguments")
            self._writer.define(self._rules[key], " | ".join(map(self._case, cases)))
        return self._rules[key]

    def _case(self, case: Schema) -> str:
        """The expression for one case: a schema of a single type, without `$ref` at its top."""
        writer = self._writer
        kind = case["type"]
        if kind == "string":
            text = " & ".join([without(QUOTE), *string_conditions(case)])
            return f"{writer.literal(QUOTE)} {writer.text_then(text, QUOTE)}"
        if kind == "null":
            return '"null" | "None"'
        if kind not in ("object", "array"):
            return writer.json(case)
        if "enum" in case:
            return " | ".join(writer.literal(_write_value(value)) for value in case["enum"])
        return self._object(case) if kind == "object" else self._array(case)

    def _object(self, case: Schema) -> str:
        """The listed properties in sorted order, and then any others."""
        writer = self._writer
        members, others = members_of(case)
        # Going backwards, these are the rules for all that may follow a point in the object: if no
        # property came before it, and if one did, so that the next needs a comma.
        as_first = '""'
        as_further = '""'
        if others is not False:
            key = writer.terminal(other_names(case, _BARE_KEY))
            field = f'{key} ":" {self.value(others)}'
            as_further = writer.rule(f'("," {field})*')
            as_first = writer.rule(f"({field} {as_further})?")
        for member in sorted(members, key=lambda member: member.name.lower(), reverse=True):
            field = f'{writer.literal(_write_key(member.name))} ":" {self.value(member.schema)}'
            if member.required:
                as_first = writer.rule(f"{field} {as_further}")
                as_further = writer.rule(f'"," {field} {as_further}')
            else:
                as_first = writer.rule(f"{field} {as_further} | {as_first}")
                as_further = writer.rule(f'("," {field})? {as_further}')
        return f'"{{" {as_first} "}}"'

    def _array(self, case: Schema) -> str:
        """All of the items that have schemas of their own, and then those that share one."""
        leading = case.get("prefixItems", [])
        shared = case.get("items", True)
        if isinstance(shared, list):  # the older spelling
            leading = shared
            shared = case.get("additionalItems", True)
        fewest = int(case.get("minItems", 0))
        most = int(case["maxItems"]) if "maxItems" in case else None
        if shared is False:
            most = len(leading) if most is None else min(most, len(leading))
        if most == 0:
            return '"[" "]"'

        items = [self.value(schema) for schema in (leading or [shared])[:most]]
        body = ' "," '.join(items)
        if most != len(items):
            most_further = "" if most is None else most - len(items)
            fewest_further = max(fewest - len(items), 0)
            body += f' ("," {self.value(shared)}){{{fewest_further},{most_further}}}'
        return f'"[" {body} "]"' if fewest else f'"[" ({body})? "]"'


FORMATS = [Gemma4Calls(), Gemma4Reasoning()]
