"""Who may call which route. Each route has one of four levels of `Access`:

- "open": anyone.
- "api": if the server has API keys, one of them or the admin key.
- "control": the admin key. If the server has none, as "api".
- "admin": the admin key. If the server has none, changing adapters needs `--open-admin`, or else a
  server on loopback without any key.

Web pages of other origins may call no "control" or "admin" route, whatever key they have.

A request's *owner* says whose stored data it may see. Today that is the key that admitted it.
"""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from ipaddress import ip_address

from aiohttp import web

from manylora.server.http import OPTIONS
from manylora.server.routes import Access

#: Whether every socket that the server listens on is a loopback one.
LOOPBACK_ONLY = web.AppKey("loopback_only", bool)
#: The hash of a key, or None for all requests that needed none.
Owner = str | None
OWNER: web.RequestKey[Owner] = web.RequestKey("owner")


def is_loopback(host: str) -> bool:
    if _is_address(host):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def require(request: web.Request, access: Access) -> None:
    """Raise a 401 or a 403 unless the client may call a route of this level. Set its owner."""
    request[OWNER] = None
    if access == "open":
        return
    options = request.app[OPTIONS]
    admin_keys = (options.admin_api_key,) if options.admin_api_key else ()
    if access in ("control", "admin"):
        _require_same_origin(request)
        if admin_keys:
            request[OWNER] = _require_key(request, admin_keys, "the admin key")
            return
    if options.api_keys:
        request[OWNER] = _require_key(request, options.api_keys + admin_keys, "an API key")
    if access == "admin":
        _require_open_admin(request)


def _require_key(request: web.Request, keys: Sequence[str], what: str) -> Owner:
    for given in _given_keys(request):
        if _is_one_of(given, keys):
            return _digest(given).hex()
    raise web.HTTPUnauthorized(
        text=f'Unauthorized: this route needs {what}, as "Authorization: Bearer KEY" or as '
        '"x-api-key: KEY".',
        headers={"WWW-Authenticate": "Bearer"},
    )


def _given_keys(request: web.Request) -> list[str]:
    """OpenAI's clients send a bearer token, and Anthropic's `x-api-key` or both."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return [key.strip() for key in (bearer, request.headers.get("X-Api-Key")) if key]


def _is_one_of(given: str, keys: Iterable[str]) -> bool:
    """Whether `given` is one of the keys, in a time that tells nothing about any of them."""
    # Digests are equally long, and the list makes sure that every one is compared.
    matches = [hmac.compare_digest(_digest(given), _digest(key)) for key in keys]
    return any(matches)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _require_same_origin(request: web.Request) -> None:
    """Refuse a request that a browser sends for a page of another origin."""
    # The browser's verdict in Sec-Fetch-Site comes first, as it also holds behind a proxy.
    site = request.headers.get("Sec-Fetch-Site")
    if site:
        same_origin = site in ("same-origin", "none")
    else:
        origin = request.headers.get("Origin")
        same_origin = origin in (None, f"http://{request.host}", f"https://{request.host}")
    if not same_origin:
        raise web.HTTPForbidden(text="a web page of another origin may not call this route.")


def _require_open_admin(request: web.Request) -> None:
    """Refuse a change of adapters on a server without an admin key, unless that is safe."""
    options = request.app[OPTIONS]
    if not options.open_admin and (options.api_keys or not request.app[LOOPBACK_ONLY]):
        raise web.HTTPForbidden(
            text="this server has an API key or listens beyond loopback, so adapters cannot be "
            "changed. Start it with --admin-api-key, or with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 "
            "to let everyone who may generate change them."
        )
    # DNS rebinding: a page can point its host name at this server, and is then of the same origin.
    # That is ruled out by a key, by a client that is no browser, or by an IP address as the host.
    host = _without_port(request.host)
    not_rebound = bool(options.api_keys) or "Origin" not in request.headers or _is_address(host)
    if not (is_loopback(host) or (options.open_admin and not_rebound)):
        raise web.HTTPForbidden(
            text="to change adapters without a key, address the server as localhost or 127.0.0.1."
        )


def _is_address(host: str) -> bool:
    """Whether `host` is an IP address, and not a name."""
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address, as in "[::1]:8000"
        return host.removeprefix("[").partition("]")[0]
    return host.partition(":")[0]
