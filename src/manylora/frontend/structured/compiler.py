"""Turns a request's constraint and tools into one llguidance grammar, and compiles it on trial.

This module runs in a `Sandbox`. The engine later compiles the same text, and relies on this trial
having stayed within its time and memory.
"""

import json
import re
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
from manylora.frontend.structured.schema_checks import TOO_DEEP, check_schema
from manylora.frontend.text import markers

# Enough white space to indent, but too little for a model to run on in it. These options replace
# any that the schema brings, which could lift the bound or have keywords skipped.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
_ANY_TEXT = "/(?s:.*)/"


def work(job: dict[str, Any], bounds: Bounds) -> str:
    """Return the text of the grammar for a job that `Grammars.find` made."""
    tokenizer, special_ids = _load_tokenizer(job["tokenizer"], job["vocab"])

    def write_and_compile() -> str:
        answer_format = msgspec.convert(job["answer_format"], AnswerFormat)
        writer = _GrammarWriter(tokenizer, special_ids, answer_format)
        grammar = writer.write(job["kind"], job["value"], job["tools"])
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


class _GrammarWriter:
    """Writes one Lark grammar for a whole answer: thoughts, then text or tool calls.

    The user's schemas, regexes and grammars stay separate *subgrammars*, to which it refers by
    name. The private methods return Lark expressions, and add the rules that those need.
    """

    def __init__(
        self, tokenizer: LLTokenizer, special_ids: dict[str, int], answer_format: AnswerFormat
    ) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._format = answer_format
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []

    def write(self, kind: str | None, value: Any, tools: dict[str, Any]) -> str:
        """`kind` names a field of `Sampling`. `tools` has the schema of each tool's arguments."""
        start = self._answer(kind, value, tools)
        if self._format.thinking:
            thoughts = self._text_through(markers.END_THINK) + r' "\n"? "\n"?'
            if self._format.thinking == "optional":
                thoughts = f"({self._literal(markers.THINK)} {thoughts})?"
            start = f"{thoughts} ({start})"
        # With forcing, llguidance works out all text that must follow, which can take seconds at
        # any step. It also tokenizes that text, and then refuses a special token spelt in it.
        lines = [f"start: {start}", *self._rules, '%llguidance {"no_forcing": true}']
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._subgrammars]})

    def _answer(self, kind: str | None, value: Any, tools: dict[str, Any]) -> str:
        """What follows the thoughts."""
        if kind and tools:
            return f"{self._constraint(kind, value)} | {self._calls(tools)}"
        if kind:
            return self._constraint(kind, value)
        if self._format.call_required:
            return self._calls(tools)
        opener = self._format.opener
        if opener:
            calls = self._calls(tools, lead_in=self._text_through(opener))
            return f"{self._text_without(opener)} | {calls}"
        # Llama's calls have no opener, so free text is whatever does not start like JSON.
        text = self._terminal(r"/(\s*[^\s{\[](?s:.*))?/")
        return f"{text} | {self._calls(tools)}"

    def _constraint(self, kind: str, value: Any) -> str:
        if kind == "json_schema":
            return self._schema(value)
        if kind == "regex":
            return self._subgrammar(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
        if kind == "choice":  # as one terminal, since the alternatives of a rule are limited
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(_quoted, value))
            return self._subgrammar({"lark_grammar": lark})
        if value.lstrip().startswith("{"):
            return self._structural_tag(_parse_json(value))
        try:
            lark = any_to_lark(value.removeprefix("\ufeff").replace("\r\n", "\n"))
        except RecursionError:  # the converter from GBNF recurses into brackets and rules
            raise ValueError("its brackets or rules are nested too deeply") from None
        return self._subgrammar({"lark_grammar": lark})

    def _schema(self, schema: Any) -> str:
        if isinstance(schema, str):
            schema = _parse_json(schema)
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        check_schema(schema, self._allows_property)
        return self._subgrammar({"json_schema": schema | {"x-guidance": _JSON_OPTIONS}})

    def _allows_property(self, keywords: dict[str, Any]) -> bool:
        """Ask llguidance whether an object with these keywords may have any property."""
        probe = {"grammars": [{"json_schema": {"type": "object", **keywords}}]}
        try:
            matcher = make_matcher(self._tokenizer, json.dumps(probe))
        except ValueError:
            # Either a `$ref` points out of this fragment, or the whole schema will be refused too.
            return True
        start_of_name = self._tokenizer.greedy_tokenize('{"')
        return matcher.validate_tokens(start_of_name) == len(start_of_name)

    def _structural_tag(self, tag: dict[str, Any]) -> str:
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
                self._text_through(trigger),
                self._literal(structure.begin.removeprefix(trigger)),
                self._schema(structure.schema),
                self._literal(structure.end),
            ]
            alternatives.append(" ".join(parts))
        return f"({' | '.join(alternatives)})* {self._text_without(*triggers)}"

    def _calls(self, tools: dict[str, Any], lead_in: str = "") -> str:
        """One or more tool calls. A `lead_in` takes the place of the first call's opener."""
        alternatives = [self._call(name, schema) for name, schema in tools.items()]
        self._rules.append(f"call: {' | '.join(alternatives)}")
        opener = lead_in or self._literal(self._format.opener)
        if self._format.tool_format == "hermes":
            body = rf'"\n" call "\n" {self._literal(markers.END_HERMES)}'
            further = self._further_calls(rf'"\n" {self._literal(markers.HERMES)} {body}')
            return f"{opener} {body} {further}"
        if self._format.tool_format == "mistral":
            further = self._further_calls('"," " "? call')
            return f'{opener} " "? "[" call {further} "]"'
        if self._format.tool_format == "mistral_args":
            further = self._further_calls(f"{self._literal(markers.MISTRAL)} call")
            return f"{opener} call {further}"
        # Llama's templates refuse a turn with several calls.
        if markers.LLAMA in self._special_ids:
            return f"{self._literal(markers.LLAMA)}? call"
        return "call"

    def _call(self, name: str, schema: Any) -> str:
        """One tool's name and arguments, without the markers around the call."""
        arguments = self._schema(schema)
        if self._format.tool_format == "mistral_args":
            call_id = f"({self._literal(markers.MISTRAL_ID)} /[a-zA-Z0-9]{{9}}/)?"
            return f"{_quoted(name)} {call_id} {self._literal(markers.MISTRAL_ARGS)} {arguments}"
        key = "parameters" if self._format.tool_format == "llama3" else "arguments"
        head = f'{{"name": {_quoted(name)}, "{key}": '
        return f'{_quoted(head)} {arguments} "}}"'

    def _further_calls(self, call: str) -> str:
        return "" if self._format.single_call else f"({call})*"

    def _text_through(self, marker: str) -> str:
        """Any text up to and including the first occurrence of a marker."""
        if marker in self._special_ids:
            return f"{self._text_without(marker)} {self._literal(marker)}"
        name = f"until{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {_ANY_TEXT} {_quoted(marker)}")
        return name

    def _text_without(self, *forbidden: str) -> str:
        """Any text that holds none of these markers.

        Ordinary tokens must not spell a special token either: the parser of the answer would see
        a marker there, and the grammar would not.
        """
        spelt = " | ".join(map(_quoted, forbidden))
        return self._terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} ({spelt}) {_ANY_TEXT})")

    def _literal(self, text: str) -> str:
        """Exactly this text, with the special tokens in it matched by their ids."""
        specials = [name for name in self._special_ids if name in text]
        specials.sort(key=len, reverse=True)  # so that one which contains another wins
        parts = [text]
        if specials:
            parts = re.split(f"({'|'.join(map(re.escape, specials))})", text)
        expressions = []
        for part in parts:
            if part in specials:
                expressions.append(f"<[{self._special_ids[part]}]>")
            elif part:
                expressions.append(_quoted(part))
        return " ".join(expressions)

    def _terminal(self, expression: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _subgrammar(self, grammar: dict[str, Any]) -> str:
        name = f"inner{len(self._subgrammars)}"
        self._subgrammars.append(grammar | {"name": name})
        return f"@{name}"


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _quoted(text: str) -> str:
    """A Lark string, which is written as in JSON."""
    return json.dumps(text)
