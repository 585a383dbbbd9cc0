"""The steps from which each format builds its parser of a growing answer.

A step is a generator that yields whenever it cannot decide without more text. So the outcome does
not depend on where tokens end.

Text is first *unread*. What may be the markup of a call is then *held*: it is dropped if a call
follows, and released as text if it turns out to be no call of a listed tool.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from manylora.frontend.results import CallPart
from manylora.frontend.structured.answer_format import AnswerFormat

T = TypeVar("T")
Parse = Generator[None, None, T]  # yields to wait for more text, and returns a T in the end
Sink = Callable[[str], object]  # takes text as it becomes known

SPACE = re.compile(r"\s*")
_SYNTAX_OUTSIDE_STRING = re.compile(r'["{}\[\],<]')
_SYNTAX_INSIDE_STRING = re.compile(r'["\\]')


class AnswerReader:
    """The unread and the held text of one answer, and the reasoning, text and calls found in it."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.format = answer_format
        self.thoughts: list[str] = []  # fragments of the reasoning
        self.text: list[str] = []  # fragments of the text that have not been handed out
        self.parts: list[CallPart] = []  # fragments of the calls
        self.call_count = 0
        self.done = False  # the answer may make only one call, and that is complete
        self._unread = ""
        self._ended = False  # no more text will come
        self._held: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._unread += text
        self._ended = last

    def start_call(self, name: str) -> Sink:
        """Announce a call, which cannot be taken back, and return the sink for its arguments."""
        index = self.call_count
        self.call_count += 1
        self.parts.append(CallPart(index, name, ""))
        return lambda text: self.parts.append(CallPart(index, None, text))

    def end_call(self) -> None:
        """Drop a call's markup, and end the answer if it may make no further call."""
        self.drop_held()
        self.done = self.format.single_call

    @property
    def is_exhausted(self) -> bool:
        """Whether the answer has ended, and all of it has been read."""
        return self._ended and not self._unread

    @property
    def held(self) -> str:
        return "".join(self._held)

    def drop_held(self) -> None:
        self._held.clear()

    def release_held(self) -> None:
        """Treat what is held as text after all."""
        self.text += self._held
        self._held.clear()

    def unread_held(self) -> None:
        """Make the held text unread again, when a step has read what belongs to the next one."""
        self._unread = self.held + self._unread
        self._held.clear()

    @property
    def thought_sink(self) -> Sink:
        """Where reasoning goes, which is into the text if it is not to be separated."""
        return self.thoughts.append if self.format.separate_reasoning else self.text.append

    def settle_reasoning_markup(self) -> None:
        """Drop the held markers of reasoning, or keep them as text if it is not to be separated."""
        if self.format.separate_reasoning:
            self.drop_held()
        else:
            self.release_held()

    def pass_rest(self) -> Parse[None]:
        """Pass all that is held, and all that is still to come, on as text."""
        self.release_held()
        while not self.done:
            self.text.append(self._consume(len(self._unread)))
            yield

    def pass_until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Parse[str]:
        """Pass text on up to the first marker, and hold that. Return it, or "" if none came.

        With `trim`, the white space before the marker is held too. No marker may have its first
        letter twice, because an incomplete marker is looked for only at the last such letter.
        """
        while True:
            end, marker = self._find_marker(markers)
            if not marker and self._ended:
                sink(self._consume(len(self._unread)))
                return ""
            text_length = len(self._unread[:end].rstrip()) if trim else end
            sink(self._consume(text_length))
            if marker:
                self._held.append(self._consume(end - text_length + len(marker)))
                return marker
            yield

    def _find_marker(self, markers: Sequence[str]) -> tuple[int, str]:
        """Return where the first marker starts in the unread text, and that marker.

        If there is none, return where one may start that is not yet complete, and "".
        """
        unread = self._unread
        complete = [(unread.index(marker), marker) for marker in markers if marker in unread]
        if complete:
            return min(complete)
        earliest = len(unread)
        for marker in markers:
            start = unread.rfind(marker[0])
            if start >= 0 and marker.startswith(unread[start:]):
                earliest = min(earliest, start)
        return earliest, ""

    def pass_as_json_string(self, markers: Sequence[str], sink: Sink) -> Parse[bool]:
        """Pass text on up to a marker, quoted as JSON. Return whether a marker came.

        This streams a tool call's string argument in formats that do not write it as JSON.
        """
        sink('"')
        marker = yield from self.pass_until(markers, lambda text: sink(to_json(text)[1:-1]))
        if marker:
            sink('"')
        return bool(marker)

    def hold_value(self) -> Parse[str]:
        """Hold one JSON value, and return its text."""
        held_before = len(self._held)
        yield from self.pass_value(self._held.append)
        return "".join(self._held[held_before:])

    def pass_value(self, sink: Sink) -> Parse[None]:
        """Pass one JSON value on as it comes. A `<` outside a string ends it, even if unclosed."""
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

    def hold_matching(self, letters: re.Pattern[str]) -> Parse[str]:
        """Hold letters for as long as they match the pattern, and return them."""
        held_before = len(self._held)
        while True:
            found = letters.match(self._unread)
            if found and found.end():
                self._held.append(self._consume(found.end()))
            if self._unread or self._ended:
                return "".join(self._held[held_before:])
            yield

    def hold_any(self, words: Sequence[str]) -> Parse[str]:
        """Hold the first of `words` that comes next. Return it, or "" if none does."""
        for word in words:
            if (yield from self.hold_word(word)):
                return word
        return ""

    def next_is(self, word: str) -> Parse[bool]:
        """Wait until it is known whether the unread text starts with `word`."""
        while len(self._unread) < len(word) and word.startswith(self._unread) and not self._ended:
            yield
        return self._unread.startswith(word)

    def hold_word(self, word: str) -> Parse[bool]:
        """Hold `word` if it comes next, and return whether it did."""
        found = yield from self.next_is(word)
        if found:
            self._held.append(self._consume(len(word)))
        return found

    def _consume(self, count: int) -> str:
        """Remove `count` letters from the start of the unread text, and return them."""
        text = self._unread[:count]
        self._unread = self._unread[count:]
        return text


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
