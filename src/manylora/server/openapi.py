"""The table of routes as an OpenAPI document."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from manylora.server.routes import Route

_PATH_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")  # aiohttp's `{name}` or `{name:regex}`
_KEY_DESCRIPTIONS = {
    "api": "The --api-key or the --admin-api-key. Needed if the server has an --api-key.",
    "admin": "The --admin-api-key. Needed if the server has one.",
    "tenant": "A tenant's key. Once a tenant has existed, all but the open routes need a key.",
}
#: For each `Route.access`, the keys of which a request needs one.
_ACCEPTED_KEYS = {
    "open": [],
    "api": ["api", "admin", "tenant"],
    "control": ["admin", "api"],
    "owner": ["admin", "tenant"],
    "admin": ["admin"],
    "tenants": ["admin"],
}


def document(routes: Sequence[Route], root_path: str = "") -> dict[str, Any]:
    """The OpenAPI 3.1 document of these routes, as JSON values."""
    # A union's structs are described one by one, because msgspec takes no union of untagged ones.
    structs = list(dict.fromkeys(struct for route in routes for struct in _body_structs(route)))
    references, schemas = msgspec.json.schema_components(
        structs, ref_template="#/components/schemas/{name}"
    )
    reference_by_struct = dict(zip(structs, references, strict=True))

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = _PATH_PARAMETER.sub(r"{\1}", route.path)
        body_schemas = [reference_by_struct[struct] for struct in _body_structs(route)]
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, body_schemas)

    security_schemes = {
        key: {"type": "http", "scheme": "bearer", "description": description}
        for key, description in _KEY_DESCRIPTIONS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "manylora", "version": version("manylora")},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": security_schemes},
    }


def _operation(route: Route, body_schemas: list[dict[str, Any]]) -> dict[str, Any]:
    """OpenAPI's description of one method on one path."""
    operation: dict[str, Any] = {
        "summary": route.summary,
        "security": [{key: []} for key in _ACCEPTED_KEYS[route.access]],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PATH_PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "Success"},
            "default": {"description": "An error, as JSON in the route's dialect"},
        },
    }
    if body_schemas:
        schema = body_schemas[0] if len(body_schemas) == 1 else {"anyOf": body_schemas}
        content = {"application/json": {"schema": schema}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _body_structs(route: Route) -> tuple[Any, ...]:
    """The structs that a route's body may be: none, one, or the members of a union."""
    if route.body is None:
        return ()
    return get_args(route.body) or (route.body,)
