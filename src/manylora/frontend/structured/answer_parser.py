"""Divides a chat's answer into reasoning, text and tool calls while it grows.

The rules are those of the answer's formats, in `formats/`. The outcome does not depend on where
tokens end.
"""

from manylora.frontend.results import CallPart
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.answer_reader import AnswerReader, Parse
from manylora.frontend.structured.formats import REASONING_FORMATS, TOOL_FORMATS


class AnswerParser:
    """Parses one answer. `add` returns its text, and `thoughts` and `parts` collect the rest."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self._reader = AnswerReader(answer_format)
        self._reasoning = REASONING_FORMATS[answer_format.reasoning_format]
        self._tools = TOOL_FORMATS[answer_format.tool_format] if answer_format.tool_format else None
        self._steps = self._parse()
        self.thoughts = self._reader.thoughts  # fragments of the reasoning
        self.parts = self._reader.parts  # fragments of the calls

    @property
    def markers(self) -> list[str]:
        """The strings that the parser must see, even if they are special tokens to be skipped."""
        markers = list(self._tools.markers) if self._tools else []
        if self._reader.format.thinking in ("open", "optional"):
            markers += self._reasoning.markers
        return markers

    @property
    def done(self) -> bool:
        """Whether generation should stop, as the only tool call that is allowed is complete."""
        return self._reader.done

    def add(self, text: str, last: bool) -> str:
        """Take more of the answer, and return what is now known to be text.

        `last` says that the answer ends here, so nothing is held back as the start of a marker.
        """
        self._reader.feed(text, last)
        next(self._steps, None)
        known = "".join(self._reader.text)
        self._reader.text.clear()
        return known

    def _parse(self) -> Parse[None]:
        yield from self._reasoning.parse_answer(self._reader, self._tools)
        yield from self._reader.pass_rest()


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
