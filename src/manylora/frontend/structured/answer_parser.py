"""Divides a chat's answer into thoughts, text and tool calls while it grows.

The parser is a generator that yields whenever it cannot decide without more text, so the outcome
does not depend on where tokens end. What turns out to be no call of a listed tool stays text.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from manylora.frontend.results import CallPart
from manylora.frontend.structured.answer_format import (
    END_HERMES,
    END_THINK,
    LLAMA,
    MISTRAL_ARGS,
    MISTRAL_ID,
    THINK,
    AnswerFormat,
)

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]
_SPACE, _BREAKS = re.compile(r"\s*"), re.compile(r"\n*")
_BETWEEN = re.compile(r"[\s,;]*")
_BARE_NAME = re.compile(r"[^\[{]*")
_OUTSIDE, _INSIDE = re.compile(r'["{}\[\],<]'), re.compile(r'["\\]')  # of a JSON string
_ARGUMENTS = ("arguments", "parameters")
_KEYS = ("name", *_ARGUMENTS, "id", "type")


class AnswerParser:
    def __init__(self, layout: AnswerFormat) -> None:
        self.thoughts: list[str] = []
        self.parts: list[CallPart] = []
        self.done = False  # it has the one call that it may make
        self._layout = layout
        self._unread = ""
        self._ended = False
        self._held: list[str] = []  # read, and text after all unless a call or a marker follows
        self._text: list[str] = []
        self._calls = 0
        self._steps = self._answer()

    def add(self, text: str, last: bool) -> str:
        """Return what is now known to be text. `thoughts` and `parts` grow by the rest."""
        self._unread += text
        self._ended = last
        next(self._steps, None)
        text = "".join(self._text)
        self._text.clear()
        return text

    def _answer(self) -> Step[None]:
        layout = self._layout
        if layout.thinking:
            yield from self._thoughts()
        if layout.tool_format and layout.calls_at_start:
            yield from self._skip(_SPACE)
            if (yield from self._take(layout.opener or LLAMA)) or not layout.opener:
                yield from self._run_of_calls()
        while layout.tool_format and not layout.calls_at_start and not self.done:
            self._release()
            if not (yield from self._until(layout.opener, self._text.append)):
                break
            yield from self._run_of_calls()
        self._release()
        while not self.done:
            self._text.append(self._unread)
            self._unread = ""
            yield

    def _thoughts(self) -> Step[None]:
        if self._layout.thinking == "optional":
            yield from self._skip(_SPACE)
            if not (yield from self._take(THINK)):
                self._unread = "".join(self._held) + self._unread
                self._held.clear()
                return
        settle = self._held.clear if self._layout.separate_reasoning else self._release
        yield from self._skip(_SPACE)
        settle()
        sink = self.thoughts if self._layout.separate_reasoning else self._text
        yield from self._until(END_THINK, sink.append)
        yield from self._skip(_BREAKS)
        settle()

    def _run_of_calls(self) -> Step[None]:
        """From behind an opener, for as long as only calls follow."""
        layout = self._layout
        while True:
            yield from self._skip(_SPACE)
            listed = layout.tool_format != "hermes" and (yield from self._take("["))
            bare = layout.tool_format in ("mistral", "mistral_args") and not listed
            before = self._calls
            while (yield from self._bare_call() if bare else self._call()):
                self.done = layout.single_call
                if self.done:
                    return self._held.clear()
                yield from self._skip(_BETWEEN)
                self._held.clear()
                if bare:
                    break
            if self._calls == before:
                return None
            if not self._held:
                yield from self._take("]" if listed else END_HERMES)
                yield from self._skip(_SPACE)
                self._held.clear()
            if self._held or not (yield from self._take(layout.opener or LLAMA)):
                return None

    def _call(self) -> Step[bool]:
        """An object with a name and arguments, in either order."""
        yield from self._skip(_SPACE)
        if not (yield from self._take("{")):
            return False
        name, arguments, begun = None, "{}", False
        while True:
            yield from self._skip(_BETWEEN)
            if closed := (yield from self._take("}")):
                break
            key = _string((yield from self._whole_value()))
            yield from self._skip(_SPACE)
            if not (begun or key in _KEYS) or not (yield from self._take(":")):
                break
            yield from self._skip(_SPACE)
            if key in _ARGUMENTS and name and not begun and (yield from self._sees("{")):
                begun = True
                yield from self._arguments(name)
            elif key in _ARGUMENTS:
                value = yield from self._whole_value()
                arguments = _string(value) or value  # some models quote the object
            elif key == "name":
                if (
                    name := _string((yield from self._whole_value()))
                ) not in self._layout.tool_names:
                    return begun
            else:
                yield from self._whole_value()
        if name and closed and not begun:
            self._begin(name)(arguments)
        return begun or bool(name and closed)

    def _bare_call(self) -> Step[bool]:
        start = len(self._held)
        yield from self._skip(_BARE_NAME)
        if (name := "".join(self._held[start:]).strip()) not in self._layout.tool_names:
            return False
        if (yield from self._take(MISTRAL_ID)):
            yield from self._skip(_BARE_NAME)
        yield from self._take(MISTRAL_ARGS)
        yield from self._skip(_SPACE)
        if found := (yield from self._sees("{")):
            yield from self._arguments(name)
        return found

    def _arguments(self, name: str) -> Step[None]:
        yield from self._value(self._begin(name))

    def _begin(self, name: str) -> Sink:
        index, self._calls = self._calls, self._calls + 1
        self.parts.append(CallPart(index, name, ""))
        return lambda text: self.parts.append(CallPart(index, None, text))

    def _whole_value(self) -> Step[str]:
        start = len(self._held)
        yield from self._value(self._held.append)
        return "".join(self._held[start:])

    def _value(self, sink: Sink) -> Step[None]:
        """Pass one JSON value on as it comes. A tag ends one whose brackets do not close."""
        depth, quoted, at = 0, False, 0
        while True:
            found = (_INSIDE if quoted else _OUTSIDE).search(self._unread, at)
            if found is None:
                at = max(at - len(self._unread), 0)  # 1 behind a backslash
                sink(self._cut(len(self._unread)))
                if self._ended:
                    return
                yield
                continue
            letter, at = found[0], found.end() + (found[0] == "\\")
            quoted ^= letter == '"'
            depth += (letter in "{[") - (letter in "}]")
            foreign = letter == "<" or depth < 0 or (letter == "," and not depth)
            if foreign or not (depth or quoted):
                sink(self._cut(at - foreign))
                return

    def _until(self, marker: str, sink: Sink) -> Step[bool]:
        """Pass text on, up to a marker and the white space before it, which are held."""
        while (at := self._unread.find(marker)) < 0:
            if self._ended:
                sink(self._cut(len(self._unread)))
                return False
            at = self._unread.rfind(marker[0])  # no marker has its first letter twice
            begun = at >= 0 and marker.startswith(self._unread[at:])
            sink(self._cut(len(self._unread[: at if begun else None].rstrip())))
            yield
        kept = len(self._unread[:at].rstrip())
        sink(self._cut(kept))
        self._held.append(self._cut(at - kept + len(marker)))
        return True

    def _skip(self, letters: re.Pattern[str]) -> Step[None]:
        while True:
            found = letters.match(self._unread)
            if found and found.end():
                self._held.append(self._cut(found.end()))
            if self._unread or self._ended:
                return
            yield

    def _sees(self, word: str) -> Step[bool]:
        while len(self._unread) < len(word) and word.startswith(self._unread) and not self._ended:
            yield
        return self._unread.startswith(word)

    def _take(self, word: str) -> Step[bool]:
        if found := (yield from self._sees(word)):
            self._held.append(self._cut(len(word)))
        return found

    def _cut(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        return text

    def _release(self) -> None:
        self._text += self._held
        self._held.clear()


def _string(value: str) -> str | None:
    if value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value).encode(errors="replace").decode()  # no lone surrogates
    return None


def join_parts(parts: list[CallPart]) -> list[CallPart]:
    """One part for each call that has news."""
    calls: dict[int, list[CallPart]] = {}
    for part in parts:
        if part.name or part.arguments:
            calls.setdefault(part.index, []).append(part)
    return [
        CallPart(index, each[0].name, "".join(part.arguments for part in each))
        for index, each in calls.items()
    ]
