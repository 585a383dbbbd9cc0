"""Works out the `AnswerFormat` of a query, from its template, its prompt and the flags.

A *query* is one prompt with its sampling parameters. Its `AnswerFormat` says how the model will
mark reasoning and tool calls, as vLLM's choice of a reasoning parser and a tool parser does.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from manylora.frontend.query import Chat, Query
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.format_base import ReasoningFormat, ToolFormat
from manylora.frontend.structured.formats import REASONING_FORMATS, TOOL_FORMATS, choose
from manylora.frontend.text.bad_words import banned_runs
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.options import TextOptions

_TAIL_TOKENS = 48  # of the prompt: enough to hold a marker, spelt out, and the white space after it


def detect_answer_format(
    query: Query, prompt: Sequence[int], tokenizer: Tokenizer | None, options: TextOptions
) -> AnswerFormat | None:
    """Describe the answer to a query with these prompt tokens. None means plain text."""
    chat = query.prompt
    if not isinstance(chat, Chat) or tokenizer is None:
        return None

    reasoning = choose(REASONING_FORMATS, options.reasoning, tokenizer.template_for(chat))
    answer_format = AnswerFormat(separate_reasoning=chat.separate_reasoning)
    if chat.tools and chat.tool_choice != "none":
        tools = _tool_format(chat, tokenizer, options)
        _check_pair(reasoning, tools)
        answer_format = _with_tools(answer_format, chat, tools, bool(query.sampling.constraint))
    elif chat.tools:
        # With `tool_choice` "none" the format is still noted, so that calls in it can be banned.
        declined = tokenizer.tool_format(chat, options.tool_format)
        answer_format = replace(answer_format, declined_format=declined)

    if reasoning is not None:
        tail_bytes = b"".join(tokenizer.token_bytes[i] for i in prompt[-_TAIL_TOKENS:])
        thinking = reasoning.detect_thinking(chat, tail_bytes.decode(errors="replace"))
        answer_format = replace(answer_format, thinking=thinking, reasoning_format=reasoning.name)
    if answer_format.thinking or answer_format.tool_format or answer_format.declined_format:
        return answer_format
    return None


def format_end_tokens(answer_format: AnswerFormat | None, tokenizer: Tokenizer | None) -> set[int]:
    """Return the tokens that end such an answer, whether or not the model's config lists them."""
    if answer_format is None or tokenizer is None:
        return set()
    markers = REASONING_FORMATS[answer_format.reasoning_format].end_markers
    tool_format = answer_format.tool_format or answer_format.declined_format
    if tool_format:
        markers += TOOL_FORMATS[tool_format].end_markers
    return tokenizer.token_bytes.ids_of(markers)


def banned_call_starts(
    answer_format: AnswerFormat | None, tokenizer: Tokenizer | None, vocab: int
) -> tuple[tuple[int, ...], ...]:
    """Return the runs of tokens that would start a call where `tool_choice` is "none"."""
    if answer_format is None or tokenizer is None or not answer_format.declined_format:
        return ()
    runs: list[tuple[int, ...]] = []
    for start in TOOL_FORMATS[answer_format.declined_format].call_starts:
        tokens = tokenizer.token_bytes.ids_of([start])
        runs += [tuple(tokens)] if tokens else banned_runs([start], tokenizer)
    # A tokenizer may have more tokens than the model, which never samples those.
    return tuple(run for run in runs if max(run) < vocab)


def _tool_format(chat: Chat, tokenizer: Tokenizer, options: TextOptions) -> ToolFormat:
    name = tokenizer.tool_format(chat, options.tool_format)
    if name is None:
        raise RequestError(
            "this model's chat template writes no tool calls in a format that is known here. "
            "Leave tools out, or start the server with --chat-template or --tool-format.",
            "tools",
        )
    return TOOL_FORMATS[name]


def _check_pair(reasoning: ReasoningFormat | None, tools: ToolFormat) -> None:
    """Refuse one half of a format whose reasoning and calls only work together."""
    reasoning_name = reasoning.name if reasoning else "none"
    if reasoning_name == tools.name:
        return
    for half in (reasoning, tools):
        if half is not None and half.is_inseparable:
            raise RequestError(
                f"tool calls in the {tools.name} format do not go with --reasoning "
                f"{reasoning_name}. Leave tools out, or start the server with --tool-format "
                f"{half.name} and --reasoning {half.name}.",
                "tools",
            )


def _with_tools(
    answer_format: AnswerFormat, chat: Chat, tools: ToolFormat, is_constrained: bool
) -> AnswerFormat:
    functions = chat.functions()
    call_required = chat.tool_choice == "required"
    return replace(
        answer_format,
        tool_format=tools.name,
        tool_names=tuple(functions),
        parameters={name: function.get("parameters", {}) for name, function in functions.items()},
        call_required=call_required,
        single_call=not chat.parallel_tool_calls,
        # A constrained answer is either what the constraint allows or calls.
        calls_at_start=call_required or is_constrained,
    )
