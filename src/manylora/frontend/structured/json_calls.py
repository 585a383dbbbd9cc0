"""Calls that are JSON objects with a name and arguments, which several formats share.

The parsers are generators that yield to wait for more text. Text that they *hold* is dropped as
markup if a call follows, and is ordinary text otherwise. Text that they *pass* goes to the client.
"""

import json
import re
from contextlib import suppress
from typing import Any

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.grammar_writer import GrammarWriter, quoted
from manylora.frontend.text.chat_messages import arguments_as_object

SEPARATORS = re.compile(r"[\s,;]*")  # between calls, and between a call's fields
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", *_ARGUMENT_KEYS, "id", "type")


def write_json_call(function: dict[str, Any], arguments_key: str) -> str:
    """Spell an earlier call in a chat as the model would, for a template that writes no calls."""
    fields = {"name": function["name"], arguments_key: arguments_as_object(function["arguments"])}
    return json.dumps(fields, ensure_ascii=False)


def json_call_grammar(
    writer: GrammarWriter, tools: dict[str, Any], arguments_key: str, last_fields: str = ""
) -> str:
    """Return a rule for one call of any of the tools.

    `last_fields` is a grammar expression for what follows the arguments, such as a call's id.
    """
    alternatives = []
    for name, schema in tools.items():
        head = f'{{"name": {quoted(name)}, "{arguments_key}": '
        alternatives.append(f'{quoted(head)} {writer.json(schema)} {last_fields} "}}"')
    return writer.rule(" | ".join(alternatives))


def parse_json_calls(reader: AnswerReader, closer: str) -> Parse[bool]:
    """Read calls in a row, and a `closer` if one follows. Return whether there were only calls.

    `closer` is "" if the format has none.
    """
    calls_before = reader.call_count
    while (yield from _parse_json_call(reader)):
        reader.end_call()
        if reader.done:  # the answer may make only one call
            return True
        yield from reader.hold_matching(SEPARATORS)
        reader.drop_held()
    # Text that is still held is the start of an object that turned out to be no call.
    if reader.call_count == calls_before or reader.held:
        return False
    yield from reader.hold_word(closer)
    return True


def _parse_json_call(reader: AnswerReader) -> Parse[bool]:
    """Read an object with a name and arguments, in either order. Return whether it is a call.

    Arguments that follow the name are passed on as they come. Earlier ones wait for the name.
    """
    yield from reader.hold_matching(SPACE)
    if not (yield from reader.hold_word("{")):
        return False
    name = None
    arguments = "{}"
    started = False  # the call has been announced, and cannot be taken back
    while True:
        yield from reader.hold_matching(SEPARATORS)
        if (yield from reader.hold_word("}")):
            break
        key = _decode_string((yield from reader.hold_value()))
        yield from reader.hold_matching(SPACE)
        if not started and key not in _CALL_KEYS:
            return False
        if not (yield from reader.hold_word(":")):
            return started
        yield from reader.hold_matching(SPACE)

        can_start = key in _ARGUMENT_KEYS and not started
        if can_start and name and (yield from reader.next_is("{")):
            started = True
            yield from reader.pass_value(reader.start_call(name))
            continue
        value = yield from reader.hold_value()
        if key in _ARGUMENT_KEYS:
            arguments = _decode_string(value) or value  # some models quote the object
        elif key == "name":
            name = _decode_string(value)
            if name not in reader.format.tool_names:
                return started

    if name and not started:
        add_arguments = reader.start_call(name)
        add_arguments(arguments)
        return True
    return started


def _decode_string(value: str) -> str | None:
    """Return the content of a JSON string, or None if the value is anything else."""
    if value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode(errors="replace").decode()  # without lone surrogates
    return None
