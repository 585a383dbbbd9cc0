"""The many ways in which a body can constrain its answer, to one field of `Sampling`."""

import json
from typing import Any

from manylora.server.api.openai.schema import OpenAIBody, ResponseFormat
from manylora.spec.errors import RequestError

_ANY_OBJECT = {"type": "object"}


def read_constraint(body: OpenAIBody) -> dict[str, Any]:
    outputs = body.structured_outputs
    every = {
        "response_format": _response_format(body.response_format),
        "structured_outputs.json": ("json_schema", outputs.json),
        "structured_outputs.json_object": ("json_schema", outputs.json_object and _ANY_OBJECT),
        "structured_outputs.regex": ("regex", outputs.regex),
        "structured_outputs.choice": ("choice", outputs.choice),
        "structured_outputs.grammar": ("grammar", outputs.grammar),
        "structured_outputs.structural_tag": ("grammar", outputs.structural_tag),
        "guided_json": ("json_schema", body.guided_json),
        "guided_regex": ("regex", body.guided_regex),
        "guided_choice": ("choice", body.guided_choice),
        "guided_grammar": ("grammar", body.guided_grammar),
        "json_schema": ("json_schema", body.json_schema),
        "regex": ("regex", body.regex),
        "ebnf": ("grammar", body.ebnf),
        "structural_tag": ("grammar", body.structural_tag),
    }
    given = [name for name, (_, value) in every.items() if value not in (None, False)]
    if len(given) > 1:
        raise RequestError(f"give {given[0]} or {given[1]}, not both.", given[1].split(".")[0])
    for name in ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
        if getattr(outputs, name):
            raise RequestError(f"{name} is not supported; leave it out.", "structured_outputs")
    return dict(every[name] for name in given)


def _response_format(given: ResponseFormat | None) -> tuple[str, Any]:
    if given is None or given.type == "text":
        return "json_schema", None
    if given.type == "structural_tag":
        return "grammar", json.dumps({"structures": given.structures, "triggers": given.triggers})
    schema = given.json_schema.schema if given.json_schema else given.schema
    if schema is None and given.type == "json_schema":
        raise RequestError("response_format needs json_schema.schema.", "response_format")
    return "json_schema", _ANY_OBJECT if schema is None else schema
