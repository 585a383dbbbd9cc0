"""How llguidance is set up, alike for the front's trial compile and for the engine.

A *matcher* is llguidance's compiled grammar together with a position in it. It says which tokens
may come next. After an error it stays in that error, which `plain_error` puts into plain words.

The *front* is the process of the HTTP server or of `LLM`, which sends the engine its requests.
"""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

#: llguidance's compiler recurses along a grammar's references. This stack holds the longest chain
#: of them that the default --max-schema-size allows. Only the part that is used takes memory.
COMPILER_STACK_BYTES = 2**28
_PLACEHOLDER_END = "<|manylora-end|>"
#: Of partly matched rules at one point of an answer. An optional property takes four.
_MAX_ALTERNATIVES = 20_000
_LIMITS = LLParserLimits(
    max_items_in_row=_MAX_ALTERNATIVES, step_max_items=1_000_000, verbose_errors=False
)
_TOO_COMPLEX = "it is too complex; use fewer parts, smaller bounds or simpler patterns"
#: If llguidance's message has the pattern, the text beside it is the whole explanation.
_EXPLANATIONS = {
    r"NoExtension": "no text can follow it",
    r"Current row has": (
        f"it leaves more than {_MAX_ALTERNATIVES:,} alternatives open at one point of the answer, "
        "which is the limit; use fewer branches or optional properties"
    ),
    r"Too many items|TooComplex|fuel|lexer error|too many (states|expressions)": _TOO_COMPLEX,
    r"too big|[Ss]chema too large|Unable to determine|^panic": _TOO_COMPLEX,
    r"intersection stack level": (
        "it combines a chain of more than 128 $refs or subschemas with other keywords, "
        "which is the limit"
    ),
    r"patternProperty regexes": "two patterns of patternProperties must not match the same name",
    r"Regex is empty": "no string fits the pattern, format and length that it asks for together",
    r"oneOf constraints are not supported": (
        "oneOf cannot be enforced where its branches may overlap; use anyOf"
    ),
    r"Default retriever does not fetch": "a $ref must point into the schema itself",
    r"lark grammar too deeply nested": "its brackets are nested too deeply; the limit is 28 levels",
}
#: Other messages quote the user's text helpfully, and only these parts of them are replaced.
_REPLACEMENTS = {
    r"Unimplemented keys": "these keywords cannot be enforced",
    r"\n<non-verbose/>": "",
    r"json-schema:///": "",
    r"^Parser Error: ": "",
    r"^(?:at )?(\d+)\((\d+)\): ": r"line \1, column \2: ",
    r"lookarounds not supported yet; \w+": "look-around and boundaries cannot be enforced",
}


def make_tokenizer(tokenizer: Tokenizer, vocab: int) -> LLTokenizer:
    """Convert a tokenizer for llguidance, adding a placeholder end token to the given one.

    llguidance fixes its end token here, but each request has end tokens of its own choice.
    """
    tokenizer.add_special_tokens([_PLACEHOLDER_END])
    size = max(vocab, tokenizer.get_vocab_size())
    end_token = tokenizer.token_to_id(_PLACEHOLDER_END)
    return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=end_token)


def make_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar, without the GIL. Raises `ValueError` if no answer can even start."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    # The mask is not needed. Computing it reveals a grammar that allows no first token.
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(plain_error(matcher.get_error()))
    return matcher


def plain_error(message: str) -> str:
    """Reword llguidance's message for someone who knows their constraint but not the parser."""
    bad_regex = re.search(r"regex parse error:\n\s*(.*)\n(?s:.*?)\berror: (.*)", message)
    if bad_regex:
        return f"{bad_regex[2]}, in the regex {bad_regex[1]:.100}"
    first_line = message.partition("\n")[0]  # later lines quote the user's text
    for pattern, explanation in _EXPLANATIONS.items():
        if re.search(pattern, first_line):
            return explanation
    for pattern, replacement in _REPLACEMENTS.items():
        message = re.sub(pattern, replacement, message)
    return message.strip()
