"""One row of the table from which the router, the key check and the OpenAPI document are made."""

from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from manylora.server.errors import ErrorFormatter, openai_error

#: "control" takes the admin key if there is one, and else is like "api". See `access`.
Access = Literal["open", "api", "control", "admin"]
#: How this request's errors are shown. A route that two dialects share sets it once it knows.
ERROR_FORMATTER: web.RequestKey[ErrorFormatter] = web.RequestKey("render")


@dataclass(frozen=True)
class Route:
    """A handler refuses by raising a `ManyloraError` or one of aiohttp's `HTTPError`s."""

    method: str
    path: str  # as aiohttp's router takes it
    handler: Handler
    access: Access
    summary: str
    body: Any = None  # the msgspec type of its JSON, or a union of several
    format_error: ErrorFormatter = openai_error
    always: bool = False  # no 503 while the model loads or the server drains
