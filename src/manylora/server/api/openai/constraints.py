"""The many fields with which a request can constrain its answer, to one field of `Sampling`.

`Sampling` has no field for a structural tag. Its `grammar` takes one as JSON, besides Lark or GBNF.
"""

import json
from typing import Any

from manylora.server.api.openai.schema import OpenAIBody, ResponseFormat, StructuredOutputs
from manylora.spec.errors import RequestError

_ANY_OBJECT = {"type": "object"}

#: The name of a field of `Sampling`, and its value. The value is None if the request sets none.
_Constraint = tuple[str, Any]


def read_constraint(body: OpenAIBody) -> dict[str, Any]:
    """The argument of `Sampling` for the body's constraint; empty if it has none."""
    by_field: dict[str, _Constraint] = {
        "response_format": _from_response_format(body.response_format),
        **structured_constraints(body.structured_outputs),
        "guided_json": ("json_schema", body.guided_json),
        "guided_regex": ("regex", body.guided_regex),
        "guided_choice": ("choice", body.guided_choice),
        "guided_grammar": ("grammar", body.guided_grammar),
        "json_schema": ("json_schema", body.json_schema),
        "regex": ("regex", body.regex),
        "ebnf": ("grammar", body.ebnf),
        "structural_tag": ("grammar", body.structural_tag),
    }
    return one_constraint(by_field)


def structured_constraints(outputs: StructuredOutputs) -> dict[str, _Constraint]:
    """What each field of vLLM's `structured_outputs` asks for, by its path."""
    any_object = _ANY_OBJECT if outputs.json_object else None
    return {
        "structured_outputs.json": ("json_schema", outputs.json),
        "structured_outputs.json_object": ("json_schema", any_object),
        "structured_outputs.regex": ("regex", outputs.regex),
        "structured_outputs.choice": ("choice", outputs.choice),
        "structured_outputs.grammar": ("grammar", outputs.grammar),
        "structured_outputs.structural_tag": ("grammar", outputs.structural_tag),
    }


def one_constraint(by_field: dict[str, _Constraint]) -> dict[str, Any]:
    """The argument of `Sampling` for the field that is set, if one is. Two are refused."""
    given = [field for field, (_, value) in by_field.items() if value is not None]
    if len(given) > 1:
        first, second = given[:2]
        raise RequestError(f"give {first} or {second}, not both.", second.split(".")[0])
    return dict(by_field[field] for field in given)


def _from_response_format(form: ResponseFormat | None) -> _Constraint:
    if form is None or form.type == "text":
        return "json_schema", None
    if form.type == "structural_tag":
        return "grammar", json.dumps({"structures": form.structures, "triggers": form.triggers})
    if form.type == "json_schema" and form.json_schema is None and form.schema is None:
        raise RequestError("response_format needs json_schema.schema.", "response_format")
    if form.json_schema is not None and form.json_schema.schema is not None:
        return "json_schema", form.json_schema.schema
    # OpenAI's `json_schema` needs only a name. Without a schema, any object will do.
    return "json_schema", _ANY_OBJECT if form.schema is None else form.schema
