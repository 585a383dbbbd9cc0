"""The CORS headers, which let a browser show replies to the web pages of `--allowed-origins`.

Before most calls a browser sends a *preflight*, an `OPTIONS` request without a key, to ask whether
the page may use the call's method and headers.

These headers admit nobody. The call still passes `access.py`, which needs its key, and which
refuses every route that changes the server to pages of every other origin, listed or not.
"""

from aiohttp import web

from manylora.server.http import OPTIONS
from manylora.spec.options import ServerOptions

_ANY = ("*",)
_EXPOSED_HEADERS = "X-Request-Id, Request-Id, Retry-After"
_PREFLIGHT_SECONDS = 600  # for which a browser may remember the answer


async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`, which sees streams and errors too."""
    options = request.app[OPTIONS]
    headers = response.headers
    headers.add("Vary", "Origin")
    origin = request.headers.get("Origin")
    if origin is None or not _is_listed(origin, options.allowed_origins):
        return
    method = request.headers.get("Access-Control-Request-Method")
    if request.method == "OPTIONS" and method is not None:
        # A browser takes GET and POST as granted, so a method is refused by granting nothing.
        if not _is_listed(method, options.allowed_methods or _ANY):
            return
        headers["Access-Control-Allow-Methods"] = method
        headers["Access-Control-Allow-Headers"] = ", ".join(_granted_headers(request, options))
        headers["Access-Control-Max-Age"] = str(_PREFLIGHT_SECONDS)
    headers["Access-Control-Allow-Origin"] = origin
    headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
    if options.allow_credentials:
        headers["Access-Control-Allow-Credentials"] = "true"


def _granted_headers(preflight: web.Request, options: ServerOptions) -> list[str]:
    """The headers that the preflight asks about and that `--allowed-headers` allows.

    The browser makes its call only if every header that it asked about is granted.
    """
    asked = preflight.headers.get("Access-Control-Request-Headers", "").replace(",", " ").split()
    # Every body here is JSON, and a browser asks about that content type.
    allowed = (*(options.allowed_headers or _ANY), "Content-Type")
    return [name for name in asked if _is_listed(name, allowed)]


def _is_listed(value: str, allowed: tuple[str, ...]) -> bool:
    if not (value.isascii() and value.isprintable()):  # it is about to be written into a header
        return False
    return any(entry == "*" or entry.lower() == value.lower() for entry in allowed)
