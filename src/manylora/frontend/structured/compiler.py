"""Turns a request's constraint and tools into one llguidance grammar, and compiles it on trial.

This module runs in a `Sandbox`, a child process with `Bounds` on time and memory. The engine later
compiles the same text, and relies on this trial having stayed within those bounds.
"""

import json
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from manylora.engine.grammar.matcher import (
    COMPILER_STACK_BYTES,
    make_matcher,
    make_tokenizer,
    plain_error,
)
from manylora.frontend.sandbox import Bounds
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.formats import REASONING_FORMATS, TOOL_FORMATS
from manylora.frontend.structured.grammar_writer import GrammarWriter, parse_json, quoted


def work(job: dict[str, Any], bounds: Bounds) -> str:
    """Return the text of the grammar for a job that `Grammars.find` made.

    The sandbox calls this function by its name. It compiles in a fork, so that a grammar which
    overruns the bounds ends only the fork, and the loaded tokenizers serve the next job.
    """
    tokenizer, special_ids = _load_tokenizer(job["tokenizer"], job["vocab"])

    def write_and_compile() -> str:
        answer_format = msgspec.convert(job["answer_format"], AnswerFormat)
        writer = GrammarWriter(tokenizer, special_ids)
        grammar = write_grammar(writer, answer_format, job["kind"], job["value"], job["tools"])
        warnings = make_matcher(tokenizer, grammar).get_grammar_warnings()
        if warnings:  # each one says that some part would not be enforced
            raise ValueError(plain_error("; ".join(warnings)))
        return grammar

    return bounds.run_in_fork(write_and_compile, COMPILER_STACK_BYTES)


@lru_cache(4)
def _load_tokenizer(path: str, vocab: int) -> tuple[LLTokenizer, dict[str, int]]:
    """Load a tokenizer, and the ids of the tokens that llguidance matches only by their id.

    Those are the special tokens, and others in angle brackets such as `<think>`.
    """
    source = Tokenizer.from_file(path)
    added = source.get_added_tokens_decoder()
    tokenizer = make_tokenizer(source, vocab)
    special_ids = {token.content: i for i, token in added.items() if tokenizer.is_special_token(i)}
    return tokenizer, special_ids


class _TagStructure(msgspec.Struct):
    """One entry of a structural tag: JSON of a schema between two fixed texts."""

    begin: str
    end: str
    schema: Any = True


def write_grammar(
    writer: GrammarWriter,
    answer_format: AnswerFormat,
    kind: str | None,
    value: Any,
    tools: dict[str, Any],
) -> str:
    """Write the grammar of a whole answer: thoughts, then text or tool calls.

    `kind` names the field of `Sampling` that holds the constraint `value`, if there is one. `tools`
    has the schema of each tool's arguments, if calls are enforced.
    """
    constraint = _constraint(writer, kind, value) if kind else None
    tool_format = TOOL_FORMATS[answer_format.tool_format] if answer_format.tool_format else None
    reasoning = REASONING_FORMATS[answer_format.reasoning_format]
    try:
        start = reasoning.answer_grammar(writer, answer_format, constraint, tool_format, tools)
    except RecursionError:  # formats that do not write JSON follow a schema's references
        raise ValueError("its schemas refer to each other in too long a chain") from None
    return writer.finish(start)


def _constraint(writer: GrammarWriter, kind: str, value: Any) -> str:
    if kind == "json_schema":
        return writer.json(value)
    if kind == "regex":
        return writer.subgrammar(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
    if kind == "choice":  # as one terminal, since the alternatives of a rule are limited
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, value))
        return writer.subgrammar({"lark_grammar": lark})
    # What remains is the kind "grammar": a structural tag as JSON, or else Lark or GBNF.
    if value.lstrip().startswith("{"):
        return _structural_tag(writer, parse_json(value))
    try:
        lark = any_to_lark(value.removeprefix("\ufeff").replace("\r\n", "\n"))
    except RecursionError:  # the converter from GBNF recurses into brackets and rules
        raise ValueError("its brackets or rules are nested too deeply") from None
    return writer.subgrammar({"lark_grammar": lark})


def _structural_tag(writer: GrammarWriter, tag: dict[str, Any]) -> str:
    """Free text, in which each of the tag's triggers starts one of its structures."""
    triggers = msgspec.convert(tag.get("triggers") or [], list[str])
    if not (tag.get("structures") and triggers):
        raise ValueError("a structural tag needs structures and triggers; format is not read")
    alternatives = []
    for structure in msgspec.convert(tag["structures"], list[_TagStructure]):
        matching = [each for each in triggers if each and structure.begin.startswith(each)]
        if not matching:
            raise ValueError(f"{structure.begin!r} starts with none of the triggers")
        trigger = matching[0]
        parts = [
            writer.text_through(trigger),
            writer.literal(structure.begin.removeprefix(trigger)),
            writer.json(structure.schema),
            writer.literal(structure.end),
        ]
        alternatives.append(" ".join(parts))
    return f"({' | '.join(alternatives)})* {writer.text_without(*triggers)}"
