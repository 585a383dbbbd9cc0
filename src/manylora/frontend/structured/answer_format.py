"""How a chat's answer is laid out: whether it may think first, and how it calls tools."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from manylora.frontend.query import Chat, Query
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.options import TextOptions

THINK, END_THINK = "<think>", "</think>"
HERMES, END_HERMES = "<tool_call>", "</tool_call>"
MISTRAL, MISTRAL_ID, MISTRAL_ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
LLAMA = "<|python_tag|>"  # optional, so its being skipped does no harm
#: Mistral's older models write a JSON list, and the newer ones `name[ARGS]{...}`.
ToolFormat = Literal["hermes", "llama3", "mistral", "mistral_args"]
Thinking = Literal["open", "optional"]  # open: the prompt ends inside the thoughts
_TAIL = 24  # tokens that hold a marker and the white space after it


class AnswerFormat(msgspec.Struct, frozen=True, kw_only=True):
    thinking: Thinking | None = None
    separate_reasoning: bool = True  # the thoughts from the text
    tool_format: ToolFormat | None = None  # None: no tool may be called
    tool_names: tuple[str, ...] = ()  # of those that may
    call_required: bool = False  # the answer is calls and nothing else
    single_call: bool = False  # it ends with its first call
    calls_at_start: bool = False  # calls can only be at its start

    @property
    def opener(self) -> str:
        return {None: "", "llama3": "", "hermes": HERMES}.get(self.tool_format, MISTRAL)

    @property
    def markers(self) -> list[str]:
        """What must stay in the text until it is read, even if these are special tokens."""
        calls = {HERMES: [HERMES, END_HERMES], MISTRAL: [MISTRAL, MISTRAL_ID, MISTRAL_ARGS]}
        return [*calls.get(self.opener, ()), *((THINK, END_THINK) if self.thinking else ())]


def detect_answer_format(
    query: Query, prompt: Sequence[int], tokenizer: Tokenizer | None, options: TextOptions
) -> AnswerFormat | None:
    """None if the answer is plain text."""
    if not isinstance(chat := query.prompt, Chat) or tokenizer is None:
        return None
    template, thinking = tokenizer.template_for(chat), None
    if options.reasoning == "think" or (options.reasoning == "auto" and "think>" in template):
        thinking = _thinking(chat, b"".join(tokenizer.token_bytes[i] for i in prompt[-_TAIL:]))
    if not chat.tools or chat.tool_choice == "none":
        return (
            AnswerFormat(thinking=thinking, separate_reasoning=chat.separate_reasoning)
            if thinking
            else None
        )
    kind = _format(template, options.tool_format, tokenizer)
    forced = chat.tool_choice == "required"
    return AnswerFormat(
        thinking=thinking,
        separate_reasoning=chat.separate_reasoning,
        tool_format=kind,
        tool_names=tuple(chat.functions()),
        call_required=forced,
        single_call=not chat.parallel_tool_calls,
        calls_at_start=forced or kind == "llama3" or bool(query.sampling.constraint),
    )


def _thinking(chat: Chat, tail: bytes) -> Thinking | None:
    if chat.continue_final_message:
        begun = chat.last_text()
        return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else None
    if (tail := tail.rstrip()).endswith(END_THINK.encode()):  # how templates turn thinking off
        return None
    return "open" if tail.endswith(THINK.encode()) else "optional"


def _format(template: str, chosen: str, tokenizer: Tokenizer) -> ToolFormat:
    auto = chosen == "auto"
    if chosen == "mistral" or (auto and MISTRAL in template):
        newer = MISTRAL_ARGS in template or tokenizer.token_bytes.ids_of([MISTRAL_ARGS])
        return "mistral_args" if newer else "mistral"
    xml = "<function=" in template or "<arg_key>" in template  # other formats, in the same tags
    if chosen == "hermes" or (auto and HERMES in template and not xml):
        return "hermes"
    if chosen == "llama3" or (auto and "ipython" in template and '"parameters"' in template):
        return "llama3"
    raise RequestError(
        "this model's chat template writes no tool calls in the Hermes, Llama 3 or Mistral format. "
        "Leave tools out, or start the server with --chat-template or --tool-format.",
        "tools",
    )
