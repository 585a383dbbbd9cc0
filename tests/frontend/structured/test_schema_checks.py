"""Random walks through random schemas: what is not refused up front never reaches a dead end."""

import random

import pytest

from manylora.engine.grammar.matcher import make_matcher, make_tokenizer
from manylora.frontend.structured import compiler, grammar_writer
from manylora.frontend.structured.answer_format import AnswerFormat
from tests.support.text import byte_ids, make_backend

TOKENIZER = make_tokenizer(make_backend(), 300)
STRUCTURE = byte_ids(b'{}[],":')
BYTES = byte_ids(bytes(range(256)))
PATTERNS = ["^a$", "^(a|b)$", "^a", "^c$", "^[ab]?$", ".*", "^.+$", r"[^\s\S]"]
LEAVES = [
    *(True, False, {"const": 1}, {"enum": []}, {"enum": ["a", None]}, {"type": "boolean"}),
    *({"$ref": "#"}, {"$ref": "#/$defs/x"}, {"$ref": "#/$defs/y"}),
    {"type": "integer", "minimum": 1, "maximum": 6, "multipleOf": 7},
    {"type": "number", "minimum": 0.1, "exclusiveMaximum": 0.7, "multipleOf": 0.3},
    {"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 4},
    {"type": "string", "format": "date", "maxLength": 9},
]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    kind = rng.choice(["leaf", "object", "object", "array", "anyOf", "allOf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(LEAVES)
    if kind == "array":
        return {"type": kind, "items": inner(), "minItems": rng.randrange(2), "maxItems": 2}
    if kind != "object":
        return {kind: [inner(), inner()]}
    keywords = {
        "properties": {name: inner() for name in rng.sample(["a", "b", ""], 2)},
        "required": rng.sample(["a", "b"], rng.randrange(2)),
        "patternProperties": {rng.choice(PATTERNS): rng.choice([True, True, inner()])},
        "additionalProperties": rng.choice([False, False, True, inner()]),
    }
    return {"type": kind} | {key: value for key, value in keywords.items() if rng.random() < 0.8}


def dead_end(matcher, rng):
    """Walk on, preferring JSON's punctuation. Returns the text after which nothing may follow."""
    tokens = []
    for _ in range(80):
        allowed = matcher.compute_logit_bias()
        if matcher.is_error():
            return TOKENIZER.decode_str(tokens)
        if matcher.is_accepting():
            break
        options = [i for i in STRUCTURE if allowed[i]] or [i for i in BYTES[33:] if allowed[i]]
        tokens.append(rng.choice(options or [i for i in BYTES if allowed[i]]))
        matcher.consume_token(tokens[-1])
    return None


def compile_schema(schema):
    writer = grammar_writer.GrammarWriter(TOKENIZER, {})
    grammar = compiler.write_grammar(writer, AnswerFormat(), "json_schema", schema, {})
    return make_matcher(TOKENIZER, grammar)


def walk_schemas(count):
    """How many random schemas were served, and those among them that have a dead end."""
    served, dead_ends = 0, []
    for seed in range(count):
        rng = random.Random(seed)
        definitions = {"x": random_schema(rng, 1), "y": random_schema(rng, 2)}
        schema = {"allOf": [random_schema(rng, rng.choice([1, 2]))], "$defs": definitions}
        try:
            matcher = compile_schema(schema)
        except ValueError:
            continue
        served += 1
        texts = [dead_end(matcher.deep_copy(), rng) for _ in range(4)]
        dead_ends += [(seed, text, schema) for text in texts if text is not None][:1]
    return served, dead_ends


def test_no_schema_that_is_served_has_a_dead_end():
    served, dead_ends = walk_schemas(300)
    assert served > 100 and dead_ends == []


def test_the_walk_finds_dead_ends_without_the_checks(monkeypatch):
    monkeypatch.setattr(grammar_writer, "check_schema", lambda *_: None)
    assert walk_schemas(100)[1]


@pytest.mark.parametrize("nothing", [{"enum": []}, {"type": "integer", "minimum": 2, "maximum": 1}])
def test_a_schema_without_a_value_counts_as_false(nothing):
    listed = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    closed = {"patternProperties": {"^n$": True}, "additionalProperties": nothing}
    no_other_name = {"patternProperties": {"^n$": True, "^x": nothing}}
    for keywords in (closed, closed | no_other_name | {"additionalProperties": False}):
        with pytest.raises(ValueError, match=r"patternProperties '\^n\$' matches no name beyond"):
            compile_schema(listed | keywords)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"next": {"$ref": "#"}}},
        {"type": ["object", "null"], "properties": {"next": {"$ref": "#"}}, "required": ["next"]},
        {"type": "array", "items": {"$ref": "#"}},
        {"const": 1, "$defs": {"unused": {"$ref": "#/$defs/unused"}}},
        {"properties": {"n": {}}, "patternProperties": {"^n": {}}, "additionalProperties": False},
        {"properties": {"n": {}}, "patternProperties": {"^n$": {}}},
        {"properties": {f"p{i}": {"const": 1} for i in range(1100)}, "required": ["p550"]},
    ],
)
def test_schemas_that_only_resemble_the_refused_ones_are_served(schema):
    assert dead_end(compile_schema(schema), random.Random(0)) is None
