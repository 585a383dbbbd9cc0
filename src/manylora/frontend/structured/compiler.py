"""A constraint to a grammar that llguidance has taken. This runs in a `Sandbox`."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from manylora.engine.grammar_manager import for_grammars
from manylora.frontend.sandbox import Bounds
from manylora.frontend.structured import answer_format as marks
from manylora.frontend.structured.answer_format import AnswerFormat

# Room to indent, but none to run on. It replaces the schema's own options, which could lift that
# bound or have keywords skipped.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
_ANY = "/(?s:.*)/"
_PLAIN_WORDS = {
    "Unimplemented keys": "these keywords cannot be enforced",
    "Default retriever does not fetch resources": "a $ref must point into the schema itself",
    "oneOf constraints are not supported. Enable 'coerce_one_of' option to approximate oneOf "
    "with anyOf": "oneOf cannot be enforced where its branches may overlap; use anyOf",
    "NoExtensionBias": "no text can follow it",
    "\n<non-verbose/>": "",
}


def work(job: dict[str, Any], bounds: Bounds) -> str:
    tokenizer, specials = _load(job["tokenizer"], job["vocab"])
    with bounds:
        grammar = _Writer(specials).write(
            job["kind"], job["value"], msgspec.convert(job["layout"], AnswerFormat), job["tools"]
        )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        for theirs, ours in _PLAIN_WORDS.items():
            problem = problem.replace(theirs, ours)
        raise ValueError(problem.strip())
    return grammar


@lru_cache(4)
def _load(path: str, vocab: int) -> tuple[LLTokenizer, dict[str, int]]:
    """With the tokens that llguidance matches by id only: it counts `<think>` among them."""
    source = Tokenizer.from_file(path)
    added = {token.content: i for i, token in source.get_added_tokens_decoder().items()}
    tokenizer = for_grammars(source, vocab)
    return tokenizer, {name: i for name, i in added.items() if tokenizer.is_special_token(i)}


class _Writer:
    """Writes one Lark grammar, which refers to the user's by name. Methods return expressions."""

    def __init__(self, specials: dict[str, int]) -> None:
        self._specials = specials
        self._rules: list[str] = []
        self._inner: list[dict[str, Any]] = []

    def write(
        self, kind: str | None, value: Any, layout: AnswerFormat, tools: dict[str, Any]
    ) -> str:
        """`tools` has the schema of each tool's arguments."""
        if kind:
            answer = self._constraint(kind, value)
            start = f"{answer} | {self._calls(layout, tools)}" if tools else answer
        elif layout.call_required:
            start = self._calls(layout, tools)
        elif layout.opener:
            calls = self._calls(layout, tools, self._until(layout.opener))
            start = f"{self._without(layout.opener)} | {calls}"
        else:  # Llama's calls have no opener
            text = self._terminal(r"/(\s*[^\s{\[](?s:.*))?/")
            start = f"{text} | {self._calls(layout, tools)}"
        if layout.thinking:
            thoughts = self._until(marks.END_THINK) + r' "\n"? "\n"?'
            if layout.thinking == "optional":
                thoughts = f"({self._word(marks.THINK)} {thoughts})?"
            start = f"{thoughts} ({start})"
        # Forcing works out all text that must follow, which can take seconds at any step. It also
        # tokenizes that text, and a special token that it spells would then be refused.
        lines = [f"start: {start}", *self._rules, '%llguidance {"no_forcing": true}']
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._inner]})

    def _constraint(self, kind: str, value: Any) -> str:
        if kind == "json_schema":
            return self._schema(value)
        if kind == "regex":
            return self._refer(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
        if kind == "choice":  # as one terminal, since a rule takes only 2,000 alternatives
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(_quoted, value))
        elif value.lstrip().startswith("{"):
            return self._tags(json.loads(value))
        else:
            lark = any_to_lark(value.removeprefix("\ufeff").replace("\r\n", "\n"))
        return self._refer({"lark_grammar": lark})

    def _schema(self, schema: Any) -> str:
        if isinstance(schema, str):
            try:
                schema = json.loads(schema.removeprefix("\ufeff"))
            except ValueError as error:
                raise ValueError(f"it is not valid JSON: {error}") from None
        if schema is not True and not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        fields = {} if schema is True else schema
        return self._refer({"json_schema": fields | {"x-guidance": _JSON_OPTIONS}})

    def _tags(self, given: dict[str, Any]) -> str:
        """A structural tag: free text, in which each trigger starts one of its structures."""
        if not (given.get("structures") and (triggers := given.get("triggers"))):
            raise ValueError("a structural tag needs structures and triggers; format is not read")
        structures = []
        for each in msgspec.convert(given["structures"], list[_Structure]):
            trigger = next((t for t in triggers if t and each.begin.startswith(t)), None)
            if trigger is None:
                raise ValueError(f"{each.begin!r} starts with none of the triggers")
            rest, end = self._word(each.begin[len(trigger) :]), self._word(each.end)
            structures.append(f"{self._until(trigger)} {rest} {self._schema(each.schema)} {end}")
        return f"({' | '.join(structures)})* {self._without(*triggers)}"

    def _calls(self, layout: AnswerFormat, tools: dict[str, Any], opener: str = "") -> str:
        """`opener` stands for the first call's."""
        word, key = self._word, "parameters" if layout.tool_format == "llama3" else "arguments"
        ways = []
        for name, schema in tools.items():
            arguments = self._schema(schema)
            if layout.tool_format == "mistral_args":
                own_id = f"({word(marks.MISTRAL_ID)} /[a-zA-Z0-9]{{9}}/)?"
                ways.append(f"{_quoted(name)} {own_id} {word(marks.MISTRAL_ARGS)} {arguments}")
            else:
                head = f'{{"name": {_quoted(name)}, "{key}": '
                ways.append(f'{_quoted(head)} {arguments} "}}"')
        self._rules.append(f"call: {' | '.join(ways)}")
        opener = opener or word(layout.opener)

        def more(another: str) -> str:
            return "" if layout.single_call else f"({another})*"

        if layout.tool_format == "hermes":
            rest = rf'"\n" call "\n" {word(marks.END_HERMES)}'
            return f"{opener} {rest} " + more(rf'"\n" {word(marks.HERMES)} {rest}')
        if layout.tool_format == "mistral":
            return f'{opener} " "? "[" call ' + more('"," " "? call') + ' "]"'
        if layout.tool_format == "mistral_args":
            return f"{opener} call " + more(f"{word(marks.MISTRAL)} call")
        # Llama's templates refuse a turn with several calls.
        return f"{word(marks.LLAMA)}? call" if marks.LLAMA in self._specials else "call"

    def _until(self, marker: str) -> str:
        """Any text, and the first marker."""
        if marker in self._specials:
            return f"{self._without(marker)} {self._word(marker)}"
        self._rules.append(f"until{len(self._rules)}[lazy]: {_ANY} {_quoted(marker)}")
        return f"until{len(self._rules) - 1}"

    def _without(self, *markers: str) -> str:
        """Nor may ordinary tokens spell one: the reader would see it, and the grammar not."""
        spelt = " | ".join(map(_quoted, markers))
        return self._terminal(f"{_ANY} & ~({_ANY} ({spelt}) {_ANY})")

    def _word(self, text: str) -> str:
        """Exactly this text, with the special tokens in it."""
        found = sorted((name for name in self._specials if name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        words = (f"<[{self._specials[p]}]>" if p in found else _quoted(p) for p in parts if p)
        return " ".join(words)

    def _terminal(self, expression: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {expression}")
        return f"TEXT{len(self._rules) - 1}"

    def _refer(self, grammar: dict[str, Any]) -> str:
        self._inner.append(grammar | {"name": f"inner{len(self._inner)}"})
        return f"@inner{len(self._inner) - 1}"


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: Any = True


def _quoted(text: str) -> str:
    return json.dumps(text)
