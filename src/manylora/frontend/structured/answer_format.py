"""What to expect of a chat's answer: whether it may reason first, and how it calls tools.

`AnswerParser` reads an answer by this description, and the grammar compiler enforces it.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from manylora.frontend.query import Chat, Query
from manylora.frontend.text.markers import (
    END_HERMES,
    END_THINK,
    HERMES,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_ID,
    THINK,
    ToolFormat,
)
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.options import TextOptions

#: "open": the prompt has opened the reasoning, so the answer starts inside it.
#: "optional": the answer may open it with `<think>`.
Thinking = Literal["open", "optional"]
_TAIL_TOKENS = 24  # of the prompt: enough to hold a marker and the white space after it


class AnswerFormat(msgspec.Struct, frozen=True, kw_only=True):
    """The parts that one answer may have. The defaults describe plain text."""

    thinking: Thinking | None = None  # None: the answer has no reasoning
    separate_reasoning: bool = True  # if not, reasoning and its markers stay in the text
    tool_format: ToolFormat | None = None  # None: no tool may be called
    tool_names: tuple[str, ...] = ()  # of the tools that may be called
    call_required: bool = False  # the answer is calls and nothing else
    single_call: bool = False  # the answer ends with its first call
    calls_at_start: bool = False  # calls can only be at the answer's start, after any reasoning

    @property
    def opener(self) -> str:
        """The marker that must precede a call. Llama 3 needs none."""
        if self.tool_format == "hermes":
            return HERMES
        if self.tool_format in ("mistral", "mistral_args"):
            return MISTRAL
        return ""

    @property
    def markers(self) -> list[str]:
        """The strings that the parser must see, even if they are special tokens to be skipped."""
        markers = []
        if self.opener == HERMES:
            markers += [HERMES, END_HERMES]
        if self.opener == MISTRAL:
            markers += [MISTRAL, MISTRAL_ID, MISTRAL_ARGS]
        if self.thinking:
            markers += [THINK, END_THINK]
        return markers


def detect_answer_format(
    query: Query, prompt: Sequence[int], tokenizer: Tokenizer | None, options: TextOptions
) -> AnswerFormat | None:
    """Describe the answer to a query with these prompt tokens. None means plain text."""
    chat = query.prompt
    if not isinstance(chat, Chat) or tokenizer is None:
        return None

    thinking = None
    template_has_reasoning = "think>" in tokenizer.template_for(chat)
    if options.reasoning == "think" or (options.reasoning == "auto" and template_has_reasoning):
        prompt_tail = b"".join(tokenizer.token_bytes[i] for i in prompt[-_TAIL_TOKENS:])
        thinking = _detect_thinking(chat, prompt_tail)

    if not chat.tools or chat.tool_choice == "none":
        if thinking is None:
            return None
        return AnswerFormat(thinking=thinking, separate_reasoning=chat.separate_reasoning)

    tool_format = tokenizer.tool_format(chat, options.tool_format)
    if tool_format is None:
        raise RequestError(
            "this model's chat template writes no tool calls in the Hermes, Llama 3 or Mistral "
            "format. Leave tools out, or start the server with --chat-template or --tool-format.",
            "tools",
        )
    call_required = chat.tool_choice == "required"
    # Llama 3's calls have no marker to be found by, and a constrained answer is either what the
    # constraint allows or calls.
    calls_at_start = call_required or tool_format == "llama3" or bool(query.sampling.constraint)
    return AnswerFormat(
        thinking=thinking,
        separate_reasoning=chat.separate_reasoning,
        tool_format=tool_format,
        tool_names=tuple(chat.functions()),
        call_required=call_required,
        single_call=not chat.parallel_tool_calls,
        calls_at_start=calls_at_start,
    )


def _detect_thinking(chat: Chat, prompt_tail: bytes) -> Thinking | None:
    """Tell from the prompt's end whether the answer starts in its reasoning, or may start one."""
    if chat.continue_final_message:
        begun = chat.last_text()
        return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else None
    prompt_tail = prompt_tail.rstrip()
    if prompt_tail.endswith(END_THINK.encode()):  # this is how templates turn reasoning off
        return None
    return "open" if prompt_tail.endswith(THINK.encode()) else "optional"
