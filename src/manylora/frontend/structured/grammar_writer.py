"""The pieces from which the compiler and each format write an answer's grammar, in Lark.

llguidance cuts text into *terminals* greedily and never takes a letter back, so a free text and
the marker that ends it must be one terminal, unless that marker is a special token. Schemas and
the user's grammars stay separate *subgrammars*, to which the main grammar refers by name.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from manylora.engine.grammar.matcher import make_matcher, plain_error
from manylora.frontend.structured.schema_checks import TOO_DEEP, check_schema

# Enough white space to indent, but too little for a model to run on in it. These options replace
# any that the schema brings, which could lift the bound or have keywords skipped.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
ANY_TEXT = "/(?s:.*)/"


class GrammarWriter:
    """Collects one grammar. Its methods return Lark expressions, and add the rules for those."""

    def __init__(self, tokenizer: LLTokenizer, special_ids: dict[str, int]) -> None:
        """`special_ids` has the tokens that llguidance matches only by their id."""
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._rules: dict[str, str] = {}  # the expression of each rule and terminal
        self._subgrammars: list[dict[str, Any]] = []
        self._json_by_schema: dict[str, str] = {}

    def finish(self, start: str) -> str:
        """Return the text of the whole grammar, in which an answer is `start`."""
        lines = [f"start: {start}"]
        lines += [f"{name}: {expression}" for name, expression in self._rules.items()]
        # With forcing, llguidance works out all text that must follow, which can take seconds at
        # any step. It also tokenizes that text, and then refuses a special token spelt in it.
        lines.append('%llguidance {"no_forcing": true}')
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._subgrammars]})

    def is_special(self, marker: str) -> bool:
        return marker in self._special_ids

    def rule(self, expression: str = "") -> str:
        """Add a rule. One that refers to itself is added empty, and then filled by `define`."""
        name = f"rule{len(self._rules)}"
        self.define(name, expression)
        return name

    def define(self, name: str, expression: str) -> None:
        self._rules[name] = expression

    def terminal(self, expression: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self.define(name, expression)
        return name

    def subgrammar(self, grammar: dict[str, Any]) -> str:
        """Add a grammar in llguidance's form, such as `{"lark_grammar": ...}`, and refer to it."""
        name = f"inner{len(self._subgrammars)}"
        self._subgrammars.append(grammar | {"name": name})
        return f"@{name}"

    def json(self, schema: Any) -> str:
        """JSON that fits a schema."""
        if isinstance(schema, str):
            schema = parse_json(schema)
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        key = json.dumps(schema)
        if key not in self._json_by_schema:
            check_schema(schema, self._allows_property)
            grammar = {"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}
            self._json_by_schema[key] = self.subgrammar(grammar)
        return self._json_by_schema[key]

    def check(self, schema: dict[str, Any]) -> None:
        """Refuse what `json` would refuse, without adding anything to the grammar.

        It is for a tool's schema that is not passed to `json` as it is, for example because the
        model writes its arguments in tags or as a Python call.
        """
        check_schema(schema, self._allows_property)
        grammar = {"grammars": [{"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}]}
        _, problems = LLMatcher.validate_grammar_with_warnings(json.dumps(grammar))
        if problems:
            raise ValueError(plain_error("; ".join(problems)))

    def _allows_property(self, keywords: dict[str, Any]) -> bool:
        """Ask llguidance whether an object with these keywords may have any property.

        `check_schema` needs this to refuse a closed object whose `patternProperties` match no
        further name. llguidance would allow a comma there, and then fail in mid-answer.
        """
        probe = {"grammars": [{"json_schema": {"type": "object", **keywords}}]}
        try:
            matcher = make_matcher(self._tokenizer, json.dumps(probe))
        except ValueError:
            # Either a `$ref` points out of this fragment, or the whole schema will be refused too.
            return True
        start_of_name = self._tokenizer.greedy_tokenize('{"')
        return matcher.validate_tokens(start_of_name) == len(start_of_name)

    def text_through(self, marker: str, forbidden: Sequence[str] = ()) -> str:
        """Any text without the `forbidden` markers, up to and including the first `marker`."""
        if self.is_special(marker):
            return self.text_then(without(marker, *forbidden), marker)
        text = without(*forbidden) if forbidden else ANY_TEXT
        name = f"until{len(self._rules)}"
        self.define(f"{name}[lazy]", self.text_then(text, marker))  # lazy: the shortest match
        return name

    def text_then(self, text: str, marker: str) -> str:
        """`text`, which is a terminal's expression, and then `marker`.

        This alone does not stop at the first marker. The caller must keep the marker out of `text`
        (see `without`), or, if the marker is no special token, put the result in a lazy rule.
        """
        if self.is_special(marker):
            return f"{self.terminal(text)} {self.literal(marker)}"
        return self.terminal(f"({text}) {quoted(marker)}")

    def text_without(self, *forbidden: str) -> str:
        """Any text that holds none of these markers."""
        return self.terminal(without(*forbidden))

    def literal(self, text: str) -> str:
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
                expressions.append(quoted(part))
        return " ".join(expressions)


def without(*forbidden: str) -> str:
    """A terminal's expression for any text that holds none of these markers.

    Ordinary tokens must not spell a special token either: the parser of the answer would see a
    marker there, and the grammar would not.
    """
    spelt = " | ".join(map(quoted, forbidden))
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({spelt}) {ANY_TEXT})"


def parse_json(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def quoted(text: str) -> str:
    """A Lark string, which is written as in JSON."""
    return json.dumps(text)
