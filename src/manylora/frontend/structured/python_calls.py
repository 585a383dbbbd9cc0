"""Calls that are written as in Python, such as `weather(city='Oslo', days=3)`, between two markers.

A value is a Python literal or JSON, or a mixture: templates differ in that, and so do models. It is
turned into JSON as it comes, and never evaluated.

The parsers are generators that yield to wait for more text. Text that they *hold* is dropped as
markup if a call follows, and is ordinary text otherwise. The grammars are expressions in Lark.
"""

import json
import re
import sys
from typing import Any

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse, Sink, to_json
from manylora.frontend.structured.format_base import Function, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter, quoted
from manylora.frontend.structured.schema_cases import (
    cases_of,
    members_of,
    other_names,
    string_conditions,
)
from manylora.frontend.structured.schema_checks import Schema, SchemaDocument
from manylora.frontend.structured.tagged_arguments import json_or_python_word
from manylora.frontend.text.chat_messages import arguments_as_object

_NAME = re.compile(r"[^(\]<\n]*")
_KEYWORD = r"[^\s=,()<]([^=,()<\n]*[^\s=,()<])?"
_KEYWORD_LETTERS = re.compile(r"[^=,()<\n]*")
_BARE_LETTERS = re.compile(r"[^,:)\]}<]*")
_SEPARATORS = re.compile(r"[\s,]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
#: For each opening bracket: the one that closes it, and JSON's pair. A tuple becomes a list.
_BRACKETS = {"{": ("}", "{}"), "[": ("]", "[]"), "(": (")", "[]")}
_QUOTES = ("'", '"')
_ESCAPED_LETTERS = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_ESCAPE_DIGITS = {"x": 2, "u": 4, "U": 8}  # the hexadecimal digits after each of these letters
_HEX_DIGITS = "0123456789abcdefABCDEF"


class PythonCalls(ToolFormat):
    """A block is the opener, `brackets` around calls with `separator` between, and `closer`."""

    closer: str
    brackets = ("", "")
    separator: str

    def write_calls(self, functions: list[Function]) -> str:
        """Spell calls as the model would, for a prompt whose chat template writes none."""
        calls = self.separator.join(map(_write_call, functions))
        before, after = self.brackets
        return f"{self.openers[0]}{before}{calls}{after}{self.closer}"

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        """Read a block from just after its opener. Return whether it was calls of listed tools."""
        yield from reader.hold_matching(SPACE)
        yield from reader.hold_word("[")
        while True:
            name = (yield from reader.hold_matching(_NAME)).strip()
            if name not in reader.format.tool_names or not (yield from reader.hold_word("(")):
                return False
            yield from _parse_arguments(reader, reader.start_call(name))
            reader.end_call()
            if reader.done:
                return True
            yield from reader.hold_matching(_SEPARATORS)
            list_ended = yield from reader.hold_word("]")
            yield from reader.hold_matching(SPACE)
            if (yield from reader.hold_word(self.closer)) or list_ended or reader.is_exhausted:
                return True

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        """A block of one call, or more unless `single`. `first` stands in place of the opener."""
        alternatives = [
            f'{quoted(name + "(")} {_arguments_grammar(writer, schema)} ")"'
            for name, schema in tools.items()
        ]
        call = writer.rule(" | ".join(alternatives))
        further = "" if single else f"({quoted(self.separator)} {call})*"
        before, after = self.brackets
        end = writer.literal(after + self.closer)
        return f"{first} {writer.literal(before)} {call} {further} {end}"


def _write_call(function: Function) -> str:
    arguments = arguments_as_object(function["arguments"])
    if not isinstance(arguments, dict):  # cut off, so no argument can be told from the next
        return f"{function['name']}({arguments})"
    written = []
    for key, value in arguments.items():
        is_word = value is None or isinstance(value, bool)
        written.append(f"{key}={value if is_word else json.dumps(value, ensure_ascii=False)}")
    return f"{function['name']}({', '.join(written)})"


# Parsing


def _parse_arguments(reader: AnswerReader, sink: Sink) -> Parse[None]:
    """Pass on as JSON what follows the call's `(`. What is cut off or broken stays unclosed."""
    sink("{")
    open_brackets = [(")", "{}")]  # as in `_BRACKETS`; the first is the call's own
    separator = ""
    while open_brackets:
        closing, in_json = open_brackets[-1]
        yield from reader.hold_matching(_SEPARATORS)
        if reader.is_exhausted or (yield from reader.next_is("<")):
            return
        if (yield from reader.hold_word(closing)):
            sink(in_json[1])
            open_brackets.pop()
            separator = ", "
            continue
        sink(separator)
        is_argument = len(open_brackets) == 1
        if in_json == "{}" and not (yield from _parse_key(reader, sink, is_argument)):
            return
        bracket = yield from reader.hold_any(list(_BRACKETS))
        if bracket:
            open_brackets.append(_BRACKETS[bracket])
            sink(open_brackets[-1][1][0])
            separator = ""
        elif (yield from _parse_scalar(reader, sink)):
            separator = ", "
        else:
            return


def _parse_key(reader: AnswerReader, sink: Sink, is_argument: bool) -> Parse[bool]:
    """Read an argument's keyword and its `=`, or a dictionary's key and its `:`."""
    if is_argument or not (yield from _parse_string(reader, sink)):
        key = yield from reader.hold_matching(_KEYWORD_LETTERS if is_argument else _BARE_LETTERS)
        sink(to_json(key.strip()))
    if not (yield from reader.hold_word("=" if is_argument else ":")):
        return False
    sink(": ")
    yield from reader.hold_matching(SPACE)
    return True


def _parse_scalar(reader: AnswerReader, sink: Sink) -> Parse[bool]:
    """Read a string, a number or a word, and return whether there was one."""
    if (yield from _parse_string(reader, sink)):
        return True
    word = (yield from reader.hold_matching(_BARE_LETTERS)).strip()
    word = _PYTHON_WORDS.get(word, word)
    if word:
        sink(word if _JSON_SCALAR.fullmatch(word) else to_json(word))
    return bool(word)


def _parse_string(reader: AnswerReader, sink: Sink) -> Parse[bool]:
    """Read a string in either kind of quotes, and return whether one came next."""
    quote = yield from reader.hold_any(_QUOTES)
    if not quote:
        return False

    def add(text: str) -> None:
        sink(to_json(text)[1:-1])

    sink('"')
    while marker := (yield from reader.pass_until([quote, "\\"], add)):
        if marker == "\\":
            sink((yield from _parse_escape(reader)))
            continue
        # Some templates escape nothing. So a quote ends the string only where a value may end.
        space = yield from reader.hold_matching(SPACE)
        if (yield from _at_end_of_value(reader)):
            sink('"')
            break
        add(quote + space)
    return True


def _at_end_of_value(reader: AnswerReader) -> Parse[bool]:
    for letter in ",:)]}":
        if (yield from reader.next_is(letter)):
            return True
    return reader.is_exhausted


def _parse_escape(reader: AnswerReader) -> Parse[str]:
    """Read what follows a backslash, and return it as a part of a JSON string.

    As in Python, a backslash that starts no escape stands for itself.
    """
    letter = yield from reader.hold_any([*_ESCAPED_LETTERS, *_ESCAPE_DIGITS])
    if letter in _ESCAPED_LETTERS:
        return to_json(_ESCAPED_LETTERS[letter])[1:-1]
    digits = ""
    for _ in range(_ESCAPE_DIGITS.get(letter, 0)):
        digits += yield from reader.hold_any(_HEX_DIGITS)
    if len(digits) == _ESCAPE_DIGITS.get(letter) and int(digits, 16) <= sys.maxunicode:
        return json.dumps(chr(int(digits, 16)))[1:-1]  # escaped, since it may be half of a pair
    return f"\\\\{letter}{digits}"


# Enforcing


def _arguments_grammar(writer: GrammarWriter, schema: Schema) -> str:
    """A rule for one call's arguments: the listed ones in the schema's order, and then others."""
    writer.check(schema)
    document = SchemaDocument(schema)
    alternatives = []
    for case in cases_of(schema, document):
        members, others = members_of(case)
        # Going backwards, these are the rules for all that may follow a point in the call: if no
        # argument came before it, and if one did, so that the next needs a comma.
        as_first = '""'
        as_further = '""'
        if others is not False:
            key = writer.terminal(other_names(case, _KEYWORD))
            argument = f'{key} "=" {_value_grammar(writer, others, document)}'
            as_further = writer.rule(f'(", " {argument})*')
            as_first = writer.rule(f"({argument} {as_further})?")
        for member in reversed(members):
            if not re.fullmatch(_KEYWORD, member.name):
                raise ValueError(f"the name {member.name!r:.40} cannot be written as a keyword")
            value = _value_grammar(writer, member.schema, document)
            argument = f'{quoted(member.name)} "=" {value}'
            if member.required:
                as_first = writer.rule(f"{argument} {as_further}")
                as_further = writer.rule(f'", " {argument} {as_further}')
            else:
                as_first = writer.rule(f"{argument} {as_further} | {as_first}")
                as_further = writer.rule(f'(", " {argument})? {as_further}')
        alternatives.append(as_first)
    return writer.rule(" | ".join(alternatives))


def _value_grammar(writer: GrammarWriter, schema: Any, document: SchemaDocument) -> str:
    """An argument's value: JSON, or outside lists and objects also Python's spelling."""
    alternatives = []
    for case in cases_of(schema, document):
        alternatives.append(json_or_python_word(writer, case, document))
        if case["type"] == "string":
            conditions = string_conditions(case)
            # Conditions are on the string and not on its spelling, so with them it has no escapes.
            letters = r"/[^'\\]*/" if conditions else r"/([^'\\]|\\[\\'nrt])*/"
            content = " & ".join([letters, *conditions])
            alternatives.append(writer.terminal(f'"\'" ({content}) "\'"'))
    if not alternatives:
        raise ValueError("no value fits the schema of one of the arguments")
    return writer.rule(" | ".join(alternatives))
