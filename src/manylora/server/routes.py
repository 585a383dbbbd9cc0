"""How a route is declared. The router, the key check and the OpenAPI document are made from it.

A *dialect* is the API that a route imitates: OpenAI's, vLLM's, SGLang's or LoRAX's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from manylora.server.errors import ErrorFormatter, openai_error

#: Who may call a route. `auth/access.py` explains the levels.
Access = Literal["open", "api", "control", "owner", "admin", "tenants"]
#: The format of this request's errors. It starts as the route's, and the handler of a route that
#: two API dialects share changes it once it knows which one the client speaks.
ERROR_FORMATTER: web.RequestKey[ErrorFormatter] = web.RequestKey("error_formatter")
#: Where today's dialects name an adapter in a body, the likeliest first.
ADAPTER_FIELDS = (
    "adapters",
    "lora_path",
    "adapter_id",
    "parameters.adapter_id",
    "parameters.merged_adapters.ids",
    "model",
)


@dataclass(frozen=True)
class Route:
    """One method on one path.

    Its handler refuses a request by raising a `ManyloraError` or one of aiohttp's `HTTPError`s.
    """

    method: str
    path: str  # as aiohttp's router takes it
    handler: Handler
    access: Access
    summary: str  # for the OpenAPI document
    body: Any = None  # the msgspec type of its JSON, or a union of several
    format_error: ErrorFormatter = openai_error
    always: bool = False  # if set, it gives no 503 while the model loads or the server drains

    # The remaining fields tell a cluster how to pass a request on to its replicas.
    #: Send the request to every replica. The client gets the reply with the highest status.
    broadcast: bool = False
    #: For a broadcast that all replicas answer with 200: makes one body of theirs, by replica.
    join_replies: Callable[[Mapping[str, bytes]], bytes] | None = None
    #: Requests with the same name in one of these fields go to the same replica, for its caches.
    adapter_fields: tuple[str, ...] = ADAPTER_FIELDS
    #: If two dialects share the route: a field that only the second has, and its errors' format.
    second_dialect: tuple[str, ErrorFormatter] | None = None
