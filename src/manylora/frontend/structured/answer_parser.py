"""Divides a chat's answer into reasoning, text and tool calls while it grows.

The parser is a set of generators, each of which yields whenever it cannot decide without more text.
So the outcome does not depend on where tokens end.

Text is first *unread*. What may be the markup of a call is then *held*: it is dropped if a call
follows, and released as text if it turns out to be no call of a listed tool.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from manylora.frontend.results import CallPart
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.text.markers import (
    END_HERMES,
    END_THINK,
    LLAMA,
    MISTRAL_ARGS,
    MISTRAL_ID,
    THINK,
)

T = TypeVar("T")
Parse = Generator[None, None, T]  # yields to wait for more text, and returns a T in the end
Sink = Callable[[str], object]  # takes text as it becomes known

_SPACE = re.compile(r"\s*")
_NEWLINES = re.compile(r"\n*")
_SEPARATORS = re.compile(r"[\s,;]*")  # between calls, and between a call's fields
_BARE_NAME = re.compile(r"[^\[{]*")  # a name without quotes, up to a marker or the arguments
_SYNTAX_OUTSIDE_STRING = re.compile(r'["{}\[\],<]')
_SYNTAX_INSIDE_STRING = re.compile(r'["\\]')
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", *_ARGUMENT_KEYS, "id", "type")


class AnswerParser:
    """Parses one answer. `add` returns its text, and `thoughts` and `parts` collect the rest."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.thoughts: list[str] = []  # fragments of the reasoning
        self.parts: list[CallPart] = []  # fragments of the calls
        self.done = False  # the answer may make only one call, and that is complete
        self._format = answer_format
        self._unread = ""
        self._ended = False  # no more text will come
        self._held: list[str] = []
        self._text: list[str] = []  # known to be text, and not yet returned
        self._call_count = 0
        self._parser = self._parse_answer()

    def add(self, text: str, last: bool) -> str:
        """Take more of the answer, and return what is now known to be text."""
        self._unread += text
        self._ended = last
        next(self._parser, None)
        known = "".join(self._text)
        self._text.clear()
        return known

    def _parse_answer(self) -> Parse[None]:
        if self._format.thinking:
            yield from self._parse_reasoning()
        if self._format.tool_format and self._format.calls_at_start:
            yield from self._parse_calls_at_start()
        elif self._format.tool_format:
            yield from self._parse_text_and_calls()
        self._release_held()
        while not self.done:  # all the rest is text
            self._text.append(self._unread)
            self._unread = ""
            yield

    def _parse_reasoning(self) -> Parse[None]:
        if self._format.thinking == "optional":
            yield from self._hold_matching(_SPACE)
            opened = yield from self._hold_word(THINK)
            if not opened:  # so the white space belongs to what follows
                self._unread = "".join(self._held) + self._unread
                self._held.clear()
                return
        # The markers, and the white space around them, are dropped if the reasoning is separated.
        separate = self._format.separate_reasoning
        settle_markup = self._held.clear if separate else self._release_held
        fragments = self.thoughts if separate else self._text
        yield from self._hold_matching(_SPACE)
        settle_markup()
        yield from self._pass_until(END_THINK, fragments.append)
        yield from self._hold_matching(_NEWLINES)
        settle_markup()

    def _parse_calls_at_start(self) -> Parse[None]:
        opener = self._format.opener
        yield from self._hold_matching(_SPACE)
        opened = yield from self._hold_word(opener or LLAMA)
        if opened or not opener:  # Llama 3 may leave its marker out
            yield from self._parse_calls()

    def _parse_text_and_calls(self) -> Parse[None]:
        while not self.done:
            self._release_held()
            opened = yield from self._pass_until(self._format.opener, self._text.append)
            if not opened:
                return
            yield from self._parse_calls()

    def _parse_calls(self) -> Parse[None]:
        """Read from just after an opening marker, for as long as only calls follow."""
        tool_format = self._format.tool_format
        while True:
            yield from self._hold_matching(_SPACE)
            in_list = False
            if tool_format != "hermes":
                in_list = yield from self._hold_word("[")
            is_bare = tool_format in ("mistral", "mistral_args") and not in_list

            calls_before = self._call_count
            yield from self._parse_calls_of_one_marker(is_bare)
            if self.done or self._call_count == calls_before:
                return
            if self._held:  # something that is no call followed the calls
                return
            yield from self._hold_word("]" if in_list else END_HERMES)
            yield from self._hold_matching(_SPACE)
            self._held.clear()
            opened_again = yield from self._hold_word(self._format.opener or LLAMA)
            if not opened_again:
                return

    def _parse_calls_of_one_marker(self, is_bare: bool) -> Parse[None]:
        """Read one call like `name[ARGS]{...}` if `is_bare`, or else JSON objects in a row."""
        parse_call = self._parse_bare_call if is_bare else self._parse_json_call
        while (yield from parse_call()):
            if self._format.single_call:
                self.done = True
                self._held.clear()
                return
            yield from self._hold_matching(_SEPARATORS)
            self._held.clear()
            if is_bare:
                return

    def _parse_json_call(self) -> Parse[bool]:
        """Read an object with a name and arguments, in either order. Return whether it is a call.

        Arguments that follow the name are passed on as they come. Earlier ones wait for the name.
        """
        yield from self._hold_matching(_SPACE)
        if not (yield from self._hold_word("{")):
            return False
        name = None
        arguments = "{}"
        started = False  # the call has been announced in `parts`, and cannot be taken back
        while True:
            yield from self._hold_matching(_SEPARATORS)
            if (yield from self._hold_word("}")):
                break
            key = _decode_string((yield from self._hold_value()))
            yield from self._hold_matching(_SPACE)
            if not started and key not in _CALL_KEYS:
                return False
            if not (yield from self._hold_word(":")):
                return started
            yield from self._hold_matching(_SPACE)

            can_start = key in _ARGUMENT_KEYS and not started
            if can_start and name and (yield from self._next_is("{")):
                started = True
                yield from self._pass_value(self._start_call(name))
                continue
            value = yield from self._hold_value()
            if key in _ARGUMENT_KEYS:
                arguments = _decode_string(value) or value  # some models quote the object
            elif key == "name":
                name = _decode_string(value)
                if name not in self._format.tool_names:
                    return started

        if name and not started:
            add_arguments = self._start_call(name)
            add_arguments(arguments)
            return True
        return started

    def _parse_bare_call(self) -> Parse[bool]:
        """Read Mistral's `name[CALL_ID]id[ARGS]{...}`, in which both markers are optional."""
        held_before = len(self._held)
        yield from self._hold_matching(_BARE_NAME)
        name = "".join(self._held[held_before:]).strip()
        if name not in self._format.tool_names:
            return False
        if (yield from self._hold_word(MISTRAL_ID)):
            yield from self._hold_matching(_BARE_NAME)
        yield from self._hold_word(MISTRAL_ARGS)
        yield from self._hold_matching(_SPACE)
        if not (yield from self._next_is("{")):
            return False
        yield from self._pass_value(self._start_call(name))
        return True

    def _start_call(self, name: str) -> Sink:
        """Announce a call, and return the sink for its arguments."""
        index = self._call_count
        self._call_count += 1
        self.parts.append(CallPart(index, name, ""))
        return lambda text: self.parts.append(CallPart(index, None, text))

    def _hold_value(self) -> Parse[str]:
        """Hold one JSON value, and return its text."""
        held_before = len(self._held)
        yield from self._pass_value(self._held.append)
        return "".join(self._held[held_before:])

    def _pass_value(self, sink: Sink) -> Parse[None]:
        """Pass one JSON value on as it comes. A tag ends one whose brackets do not close."""
        depth = 0
        in_string = False
        position = 0  # in the unread text
        while True:
            syntax = _SYNTAX_INSIDE_STRING if in_string else _SYNTAX_OUTSIDE_STRING
            found = syntax.search(self._unread, position)
            if found is None:
                # If the text ends with a backslash, the next text's first letter is to be skipped.
                position = max(position - len(self._unread), 0)
                sink(self._consume(len(self._unread)))
                if self._ended:
                    return
                yield
                continue

            letter = found[0]
            position = found.end()
            if letter == "\\":
                position += 1  # skip the escaped letter
            elif letter == '"':
                in_string = not in_string
            elif letter in "{[":
                depth += 1
            elif letter in "}]":
                depth -= 1

            is_past_value = letter == "<" or depth < 0 or (letter == "," and depth == 0)
            if is_past_value:
                sink(self._consume(position - 1))
                return
            if depth == 0 and not in_string:
                sink(self._consume(position))
                return

    def _pass_until(self, marker: str, sink: Sink) -> Parse[bool]:
        """Pass text on up to a marker, and return whether one came.

        The marker, and the white space before it, are held.
        """
        while marker not in self._unread:
            if self._ended:
                sink(self._consume(len(self._unread)))
                return False
            # The text may end with the start of a marker. No marker has its first letter twice.
            tail_start = self._unread.rfind(marker[0])
            if tail_start < 0 or not marker.startswith(self._unread[tail_start:]):
                tail_start = len(self._unread)
            sink(self._consume(len(self._unread[:tail_start].rstrip())))
            yield
        marker_start = self._unread.index(marker)
        text_length = len(self._unread[:marker_start].rstrip())
        sink(self._consume(text_length))
        self._held.append(self._consume(marker_start - text_length + len(marker)))
        return True

    def _hold_matching(self, letters: re.Pattern[str]) -> Parse[None]:
        """Hold letters for as long as they match the pattern."""
        while True:
            found = letters.match(self._unread)
            if found and found.end():
                self._held.append(self._consume(found.end()))
            if self._unread or self._ended:
                return
            yield

    def _next_is(self, word: str) -> Parse[bool]:
        """Wait until it is known whether the unread text starts with `word`."""
        while len(self._unread) < len(word) and word.startswith(self._unread) and not self._ended:
            yield
        return self._unread.startswith(word)

    def _hold_word(self, word: str) -> Parse[bool]:
        """Hold `word` if it comes next, and return whether it did."""
        found = yield from self._next_is(word)
        if found:
            self._held.append(self._consume(len(word)))
        return found

    def _consume(self, count: int) -> str:
        """Remove `count` letters from the start of the unread text, and return them."""
        text = self._unread[:count]
        self._unread = self._unread[count:]
        return text

    def _release_held(self) -> None:
        """Treat what is held as text after all."""
        self._text += self._held
        self._held.clear()


def _decode_string(value: str) -> str | None:
    """Return the content of a JSON string, or None if the value is anything else."""
    if value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode(errors="replace").decode()  # without lone surrogates
    return None


def join_parts(parts: list[CallPart]) -> list[CallPart]:
    """Join fragments into one for each call, leaving out calls to which they add nothing."""
    by_index: dict[int, list[CallPart]] = {}
    for part in parts:
        if part.name or part.arguments:
            by_index.setdefault(part.index, []).append(part)
    return [
        CallPart(index, fragments[0].name, "".join(part.arguments for part in fragments))
        for index, fragments in by_index.items()
    ]
