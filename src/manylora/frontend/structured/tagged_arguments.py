"""Arguments that stand one by one between tags, as Qwen3-Coder and GLM write them.

A string has no quotes and no escapes there, and any other value is JSON. So only the tool's schema
tells whether `42` is a number or a string. Some templates print Python's `True` and `None`.

The parser *holds* markup: it takes it from the answer without passing it on. The grammar is written
from a schema's *cases*, its alternatives of one type each.
"""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse, Sink, to_json
from manylora.frontend.structured.grammar_writer import ANY_TEXT, GrammarWriter, quoted, without
from manylora.frontend.structured.schema_cases import (
    JSON_TYPES,
    cases_of,
    members_of,
    other_names,
    standalone,
    stated_types,
    string_conditions,
    type_of,
)
from manylora.frontend.structured.schema_checks import Schema, SchemaDocument
from manylora.frontend.text.chat_messages import arguments_as_object

_KEY = r"[^<>\n]+"
_KEY_LETTERS = re.compile(r"[^<>\n]*")
_ANY_TYPE = frozenset(JSON_TYPES)
#: JSON that ends inside a string.
_OPEN_STRING = re.compile(r'\s*[\[{](?:[^"\']|"(?:[^"\\]|\\.)*+")*+"', re.DOTALL)
_PYTHON_WORDS = {True: "True", False: "False", None: "None"}
_NUMBER = r"/\s*-?[0-9][0-9.eE+-]*\s*/"
#: For each type, a terminal that matches at least the texts that are read as that type.
_READ_AS = {
    "integer": _NUMBER,
    "number": _NUMBER,
    "boolean": r"/\s*([Tt]rue|[Ff]alse)\s*/",
    "null": r"/\s*(null|None)\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


@dataclass(frozen=True)
class ArgumentTags:
    """One argument is `key_start` KEY `key_end` `value_start` VALUE `value_end`."""

    key_start: str
    key_end: str
    value_start: str
    value_end: str
    padding: str = ""  # at both ends of a value, and no part of it
    # At the start of a line, these end a value whose `value_end` the model has left out.
    next_tags: tuple[str, ...] = ()

    @property
    def _next_lines(self) -> tuple[str, ...]:
        return tuple(f"\n{tag}" for tag in self.next_tags)

    def write(self, arguments: Any) -> str:
        """Spell a call's arguments, with a line break after each."""
        fields = arguments_as_object(arguments)
        if not isinstance(fields, dict):  # cut off, so no argument can be told from the next
            return f"{arguments}\n"
        lines = []
        for key, value in fields.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            head = f"{self.key_start}{key}{self.key_end}{self.value_start}"
            lines.append(f"{head}{self.padding}{text}{self.padding}{self.value_end}\n")
        return "".join(lines)

    def parse(self, reader: AnswerReader, name: str, closer: str) -> Parse[None]:
        """Announce a call, and pass its arguments on as JSON, up to and including `closer`.

        The JSON stays incomplete if the answer ends inside an argument. An argument that is
        repeated keeps its first value, since a stream has sent that one already.
        """
        sink = reader.start_call(name)
        sink("{")
        types = _ArgumentTypes(reader.format.parameters.get(name, {}))
        keys: set[str] = set()
        while True:
            yield from reader.hold_matching(SPACE)
            if not (yield from reader.hold_word(self.key_start)):
                break
            key = (yield from reader.hold_matching(_KEY_LETTERS)).strip()
            if not (yield from self._hold_start_of_value(reader)):
                return
            argument_sink = _discard if key in keys else sink
            separator = ", " if keys else ""
            keys.add(key)
            argument_sink(f"{separator}{to_json(key)}: ")
            if not (yield from self._parse_value(reader, types.of(key), argument_sink)):
                return
        yield from reader.hold_word(closer)
        sink("}")

    def _hold_start_of_value(self, reader: AnswerReader) -> Parse[bool]:
        """Hold the tags between a key and its value, and return whether they all came."""
        if not (yield from reader.hold_word(self.key_end)):
            return False
        if self.value_start:
            yield from reader.hold_matching(SPACE)
            if not (yield from reader.hold_word(self.value_start)):
                return False
        yield from reader.hold_word(self.padding)
        return True

    def _parse_value(self, reader: AnswerReader, types: frozenset[str], sink: Sink) -> Parse[bool]:
        """Pass a value on as JSON, and return whether its end came. Only a string is streamed."""
        is_at_line_start = reader.held.endswith("\n")
        reader.drop_held()
        if is_at_line_start and (yield from reader.hold_any(self.next_tags)):
            reader.unread_held()
            sink(to_json(""))
            return True
        ends = (self.padding + self.value_end, self.value_end, *self._next_lines)
        if types == {"string"}:
            has_ended = yield from reader.pass_as_json_string(ends, sink)
        else:
            has_ended = yield from self._parse_typed_value(reader, ends, types, sink)
        if reader.held in self._next_lines:
            reader.unread_held()  # the tag belongs to what follows
        return has_ended

    def _parse_typed_value(
        self, reader: AnswerReader, ends: tuple[str, ...], types: frozenset[str], sink: Sink
    ) -> Parse[bool]:
        """Read a value that need not be a string, and hold only the tag that ends it."""
        fragments: list[str] = []
        while True:
            end = yield from reader.pass_until(ends, fragments.append)
            text = "".join(fragments)
            if not end:
                return False
            if end in self._next_lines or not _ends_inside_json(text, types):
                sink(_as_json(text, types))
                return True
            fragments.append(end)  # the tag is part of a string inside the value
            reader.drop_held()

    def grammar(self, writer: GrammarWriter, schema: Schema, line_break: str) -> str:
        """A rule for one call's arguments, in the schema's order, with `line_break` after each.

        `line_break` is an expression of the grammar, not plain text.
        """
        writer.check(schema)
        document = SchemaDocument(schema)
        types = _ArgumentTypes(schema)
        before_value = writer.literal(self.key_end)
        if self.value_start:
            before_value += f" {line_break} {writer.literal(self.value_start)}"
        before_value += f" {writer.literal(self.padding)}"

        def argument(key: str, value_schema: Any, value_types: frozenset[str]) -> str:
            value = self._value_grammar(writer, value_schema, value_types, document)
            return f"({writer.literal(self.key_start)} {key} {before_value} {value} {line_break})"

        alternatives = []
        for case in cases_of(schema, document):
            members, others = members_of(case)
            parts = []
            for member in members:
                if not re.fullmatch(_KEY, member.name) or member.name != member.name.strip():
                    raise ValueError(f"the name {member.name!r:.40} cannot be written in a tag")
                part = argument(quoted(member.name), member.schema, types.of(member.name))
                parts.append(part if member.required else f"{part}?")
            if others is not False:
                key = writer.terminal(other_names(case, _KEY))
                parts.append(argument(key, others, types.of(None)) + "*")
            alternatives.append(" ".join(parts) or '""')
        return writer.rule(" | ".join(alternatives))

    def _value_grammar(
        self, writer: GrammarWriter, schema: Any, types: frozenset[str], document: SchemaDocument
    ) -> str:
        """A value and its end tag. `types` are those that the parser will try for it."""
        end = self.padding + self.value_end
        any_text = without(self.value_end, *self._next_lines)
        for tag in self.next_tags:  # the value itself starts a line
            any_text += f" & ~({quoted(tag)} {ANY_TEXT})"
        cases = cases_of(schema, document)
        if cases == cases_of(True, document) and types == _ANY_TYPE:
            return writer.text_then(any_text, end)
        alternatives = []
        for case in cases:
            if case["type"] == "string":
                conditions = [any_text, *string_conditions(case)]
                # A string must not look like a value of another type. Nor may it go on into what
                # starts the end tag after one, or that value's terminal could never end.
                for kind in sorted(types - {"string"}):
                    conditions.append(f"~({_READ_AS[kind]} ({quoted(end[0])} {ANY_TEXT})?)")
                alternatives.append(writer.text_then(" & ".join(conditions), end))
            else:
                value = json_or_python_word(writer, case, document)
                alternatives.append(f"{value} {writer.literal(end)}")
        if not alternatives:
            raise ValueError("no value fits the schema of one of the arguments")
        return f"({' | '.join(alternatives)})"


def json_or_python_word(writer: GrammarWriter, case: Schema, document: SchemaDocument) -> str:
    """A value of one case as JSON. A boolean or a null may also be spelt as Python prints it."""
    if case["type"] not in ("boolean", "null"):
        return writer.json(standalone(case, document))
    values = case.get("enum") or ([None] if case["type"] == "null" else [True, False])
    words = [word for value in values for word in (to_json(value), _PYTHON_WORDS[value])]
    return f"({' | '.join(map(quoted, words))})"


class _ArgumentTypes:
    """Finds the JSON types of a tool's arguments, in a schema that nothing may have checked."""

    def __init__(self, parameters: Schema) -> None:
        try:
            self._document = SchemaDocument(parameters)
        except ValueError:  # nested beyond the limit, so types are told from the values alone
            self._document = SchemaDocument({})
        self._objects = self._expand([self._document.root], through_typed=True)

    def of(self, key: str | None) -> frozenset[str]:
        """Return the types that an argument may have. None stands for any unlisted one."""
        listings = [each.get("properties") for each in self._objects]
        schemas = [each[key] for each in listings if isinstance(each, dict) and key in each]
        if not schemas:
            schemas = [each.get("additionalProperties") for each in self._objects]
        parts = self._expand(schemas, through_typed=False)
        types = [kind for part in parts for kind in stated_types(part)]
        if types and all(kind in JSON_TYPES for kind in types):
            return frozenset(types)
        return _ANY_TYPE

    def _expand(self, schemas: list[Any], through_typed: bool) -> list[Schema]:
        """Return the schemas and those that they combine or refer to, each once.

        Unless `through_typed`, the search ends at a schema that states its types.
        """
        found: dict[int, Schema] = {}
        pending = list(schemas)
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            if through_typed or not stated_types(schema):
                pending.append(self._document.target(schema))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    if isinstance(schema.get(keyword), list):
                        pending += schema[keyword]
        return list(found.values())


def _discard(_text: str) -> None:
    """A sink that keeps nothing."""


def _ends_inside_json(text: str, types: frozenset[str]) -> bool:
    """Whether a text starts a list or an object that the schema expects, and ends in a string.

    An argument of any type expects neither. It may be any text, so its first end tag ends it.
    """
    kind = "array" if text.lstrip().startswith("[") else "object"
    return kind in types and types != _ANY_TYPE and bool(_OPEN_STRING.match(text))


def _as_json(text: str, types: frozenset[str]) -> str:
    """Return the JSON of what a text spells, or of the text itself if it is better as a string."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        spelt = _spell_as_json(text.strip())
        kind = type_of(json.loads(spelt))
        fits = kind in types or (kind == "integer" and "number" in types)
        if kind != "string" and (fits or "string" not in types):
            return spelt
    return to_json(text)


def _spell_as_json(text: str) -> str:
    """Return JSON as it is, so that numbers keep their digits, and translate what Python prints."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)  # unlike `json`, this refuses NaN
    except ValueError:
        if text.startswith(("[", "{")) or text in _PYTHON_WORDS.values():
            return json.dumps(ast.literal_eval(text), allow_nan=False)
        raise
    return text
