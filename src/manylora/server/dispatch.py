"""Tells a cluster's ingress where a request goes, from the route table alone.

The *ingress* is the cluster's HTTP entry, which passes requests on to the replicas. It knows no
path, field or reply of any *dialect* (OpenAI's, vLLM's, SGLang's or LoRAX's API). A request that
matches no route goes to one replica like any other, whose server then refuses it.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from manylora.adapters.names.rules import MAX_NAME_CHARS
from manylora.adapters.names.tenants import tenant_id_in
from manylora.server.auth.access import given_keys
from manylora.server.errors import ErrorFormatter, openai_error
from manylora.server.routes import Route

_Fields = dict[str, msgspec.Raw]  # a JSON object whose values are not decoded yet
_PLACEHOLDER = re.compile(r"\{\w+(?::([^{}]+))?\}")  # aiohttp's `{name}` and `{name:regex}`


@dataclass(frozen=True)
class Dispatch:
    """How a cluster handles one request. The defaults are for a request without a route."""

    #: A guess at the adapter that it will use, or "". It only chooses among the replicas, all of
    #: which can serve every adapter.
    adapter: str = ""
    broadcast: bool = False  # it goes to every replica
    join_replies: Callable[[Mapping[str, bytes]], bytes] | None = None  # makes one body of theirs
    #: It changes adapters. Its body may be a large upload, and it goes on if its client leaves.
    is_admin: bool = False
    #: It needs no key, as a health probe does, and is better refused than kept waiting.
    is_probe: bool = False
    format_error: ErrorFormatter = openai_error  # for errors that the cluster itself reports


class Dispatcher:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes = [(route, _path_pattern(route.path)) for route in routes]

    def dispatch(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] = {}
    ) -> Dispatch:
        """Decide about a request. `path` is decoded, and `body` may be any bytes."""
        route = self._match(method, path)
        if route is None:
            return Dispatch()
        is_admin = route.access in ("owner", "admin")
        fields = {} if is_admin else _split_object(body.removeprefix(BOM_UTF8))
        format_error = route.format_error
        if route.second_dialect is not None:  # two dialects share the route; a field tells which
            marker, second_format = route.second_dialect
            if marker in fields:
                format_error = second_format
        adapter = _guess_adapter(fields, route.adapter_fields)
        for tenant in filter(None, map(tenant_id_in, given_keys(headers))):
            # Each tenant has its own adapter of this name, and so its own replica for it.
            adapter = adapter and f"{tenant}/{adapter}"
        return Dispatch(
            adapter=adapter,
            broadcast=route.broadcast,
            join_replies=route.join_replies,
            is_admin=is_admin,
            is_probe=route.access == "open",
            format_error=format_error,
        )

    def _match(self, method: str, path: str) -> Route | None:
        if method == "HEAD":  # every GET route answers it
            method = "GET"
        for route, pattern in self._routes:
            if route.method == method and pattern.fullmatch(path):
                return route
        return None


def _path_pattern(path: str) -> re.Pattern[str]:
    """The regular expression for a route's path."""
    pattern = ""
    end = 0
    for placeholder in _PLACEHOLDER.finditer(path):
        pattern += re.escape(path[end : placeholder.start()])
        pattern += f"(?:{placeholder[1] or '[^/]+'})"
        end = placeholder.end()
    return re.compile(pattern + re.escape(path[end:]))


def _guess_adapter(fields: _Fields, dotted_paths: Iterable[str]) -> str:
    """The first name at one of these paths: a string, a list's item or an object's key."""
    for dotted_path in dotted_paths:
        value = _value_at(fields, dotted_path)
        candidates = value if isinstance(value, dict | list) else [value]
        for candidate in candidates:
            if isinstance(candidate, str) and candidate:
                return candidate[:MAX_NAME_CHARS]
    return ""


def _value_at(fields: _Fields, dotted_path: str) -> Any:
    """Decode one value, such as that of `parameters.adapter_id`. None if there is none."""
    *parents, last = dotted_path.split(".")
    for parent in parents:
        if parent not in fields:
            return None
        fields = _split_object(bytes(fields[parent]))
    try:
        return msgspec.json.decode(fields.get(last, b"null"))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _split_object(data: bytes) -> _Fields:
    """A JSON object's fields. Anything else has none here, and the server says what is wrong."""
    try:
        return msgspec.json.decode(data, type=_Fields)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}
