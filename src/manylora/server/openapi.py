"""The table of routes as an OpenAPI document."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from manylora.server.routes import Route

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_KEYS = {
    "api": "The --api-key or the --admin-api-key. Needed if the server has an --api-key.",
    "admin": "The --admin-api-key. Needed if the server has one.",
}
_SECURITY = {"open": [], "api": ["api", "admin"], "control": ["admin", "api"], "admin": ["admin"]}


def document(routes: Sequence[Route]) -> dict[str, Any]:
    # One by one, because msgspec takes no union of structs that have no tags.
    kinds = [*dict.fromkeys(kind for route in routes for kind in _bodies(route))]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation: dict[str, Any] = {
            "summary": route.summary,
            "security": [{key: []} for key in _SECURITY[route.access]],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in _PARAMETER.findall(route.path)
            ],
            "responses": {
                "200": {"description": "Success"},
                "default": {"description": "An error, as JSON in the route's dialect"},
            },
        }
        if forms := [references[kinds.index(kind)] for kind in _bodies(route)]:
            content = {"schema": {"anyOf": forms} if len(forms) > 1 else forms[0]}
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    keys = {key: {"type": "http", "scheme": "bearer", "description": _KEYS[key]} for key in _KEYS}
    return {
        "openapi": "3.1.0",
        "info": {"title": "manylora", "version": version("manylora")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _bodies(route: Route) -> tuple[Any, ...]:
    return () if route.body is None else get_args(route.body) or (route.body,)
