"""What to expect of a chat's answer: whether it may reason first, and how it calls tools.

`detection.py` makes this description, `AnswerParser` reads an answer by it, and the grammar
compiler enforces it.
"""

from typing import Any, Literal

import msgspec

#: "open": the prompt has opened the reasoning, so the answer starts inside it.
#: "optional": the answer may open it.
#: "closed": the prompt ends with its end marker, so the line breaks after that are still to come.
Thinking = Literal["open", "optional", "closed"]


class AnswerFormat(msgspec.Struct, frozen=True, kw_only=True):
    """The parts that one answer may have. The defaults describe plain text.

    Formats are given by their names in `formats/`, so that this can go to another process.
    """

    thinking: Thinking | None = None  # None: the answer has no reasoning
    reasoning_format: str = "think"
    separate_reasoning: bool = True  # if not, reasoning and its markers stay in the text
    tool_format: str | None = None  # None: no tool may be called
    declined_format: str | None = None  # of calls, if there are tools but `tool_choice` is "none"
    tool_names: tuple[str, ...] = ()  # of the tools that may be called
    parameters: dict[str, Any] = {}  # each tool's schema, for formats that write no types
    call_required: bool = False  # the answer is calls and nothing else
    single_call: bool = False  # the answer ends with its first call
    calls_at_start: bool = False  # calls can only be at the answer's start, after any reasoning
