"""Who may call which route."""

import hashlib
import hmac
from collections.abc import Iterable
from ipaddress import ip_address

from aiohttp import web

from manylora.server.http import OPTIONS
from manylora.server.routes import Access

#: Whether every socket that the server listens on is a loopback one.
LOOPBACK_ONLY = web.AppKey("loopback_only", bool)


def is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback if _is_address(host) else host.lower() == "localhost"


def require(request: web.Request, access: Access) -> None:
    if access == "open":
        return
    options = request.app[OPTIONS]
    admin = (options.admin_api_key,) if options.admin_api_key else ()
    if access != "api":
        _require_own_origin(request)
        if admin:
            return _require_key(request, admin, "the admin key")
    if options.api_keys:
        _require_key(request, options.api_keys + admin, "an API key")
    if access == "admin":
        _require_open_admin(request)


def _require_key(request: web.Request, keys: Iterable[str], what: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if not _is_one_of(given.strip(), keys) or scheme.lower() != "bearer":
        raise web.HTTPUnauthorized(
            text=f'Unauthorized: this route needs {what}, as "Authorization: Bearer KEY".',
            headers={"WWW-Authenticate": "Bearer"},
        )


def _is_one_of(given: str, keys: Iterable[str]) -> bool:
    """Digests are equally long, and all are compared, so the time tells nothing of any key."""
    return sum(hmac.compare_digest(_digest(given), _digest(key)) for key in keys) > 0


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _require_own_origin(request: web.Request) -> None:
    """A browser's own verdict comes first, as it holds behind a proxy too."""
    if site := request.headers.get("Sec-Fetch-Site"):
        own = site in ("same-origin", "none")
    else:
        origin = request.headers.get("Origin")
        own = origin in (None, f"http://{request.host}", f"https://{request.host}")
    if not own:
        raise web.HTTPForbidden(text="a web page of another origin may not call this route.")


def _require_open_admin(request: web.Request) -> None:
    options = request.app[OPTIONS]
    if not options.open_admin and (options.api_keys or not request.app[LOOPBACK_ONLY]):
        raise web.HTTPForbidden(
            text="this server has an API key or listens beyond loopback, so adapters cannot be "
            "changed. Start it with --admin-api-key, or with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 "
            "to let everyone who may generate change them."
        )
    # A page can point its own host name at this server, and is then of the same origin.
    host = _without_port(request.host)
    no_page = options.api_keys or "Origin" not in request.headers or _is_address(host)
    if not (is_loopback(host) or (options.open_admin and no_page)):
        raise web.HTTPForbidden(
            text="to change adapters without a key, address the server as localhost or 127.0.0.1."
        )


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
