"""Who may call which route. Each route has one of these levels of `Access`:

- "open": anyone.
- "api": if the server has API keys, one of them or the admin key.
- "control": the admin key. If the server has none, as "api".
- "admin": the admin key. If the server has none, changing adapters needs `--open-admin`, or else a
  server on loopback without any key.
- "owner": as "admin", but a tenant's key may call it too, for that tenant's own adapters.
- "tenants": the admin key, always.

A *tenant* is a customer of the server, with its own keys and adapters. Once a tenant has existed,
nothing above "open" works without a key, a tenant's key also passes for "api", and "control" and
"admin" need the admin key.

Web pages of other origins may call only "open" and "api" routes, whatever key they have.
"""

import hashlib
import hmac
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from aiohttp import web

from manylora.adapters.names.tenants import tenant_id_in
from manylora.adapters.storage.records import Tenant
from manylora.server.http import OPTIONS, WHOLE_FRONTEND
from manylora.server.routes import Access
from manylora.server.tracking.request_log import LOG_ENTRY
from manylora.spec.options import ServerOptions

#: Whether every socket that the server listens on is a loopback one.
LOOPBACK_ONLY = web.AppKey("loopback_only", bool)
#: Whose stored responses a request sees: its tenant's, its key's, or with None those without a key.
Owner = str | None
OWNER: web.RequestKey[Owner] = web.RequestKey("owner")


@dataclass(frozen=True)
class Caller:
    owner: Owner
    tenant: Tenant | None = None
    is_operator: bool = False  # it sees every adapter: it has the admin key, or there is no tenant


def is_loopback(host: str) -> bool:
    if _is_address(host):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def identify(request: web.Request, access: Access) -> Caller:
    """Find out who is calling. Raise a 401 or a 403 unless they may call a route of this level."""
    if access not in ("open", "api"):
        _require_same_origin(request)
    options = request.app[OPTIONS]
    frontend = request.app[WHOLE_FRONTEND]
    keys = given_keys(request.headers)
    if access != "open" and any(map(tenant_id_in, keys)):
        # A tenant must get a 503 and not a 401 while its key cannot be checked.
        frontend.check_health()
        frontend.registry.check_refreshed()
    if frontend.has_started and frontend.registry.catalog.tenants:
        return _identify_beside_tenants(request, access, keys)

    admin_keys = _admin_keys(options)
    if access == "open":
        return Caller(None, is_operator=True)
    if access != "api" and admin_keys:
        return Caller(_require_key(keys, admin_keys, "the admin key"), is_operator=True)
    if access == "tenants":
        raise _no_admin_key()
    owner = None
    if options.api_keys:
        owner = _require_key(keys, options.api_keys + admin_keys, "an API key")
    if access in ("owner", "admin"):
        _require_open_admin(request)
    return Caller(owner, is_operator=True)


def _identify_beside_tenants(request: web.Request, access: Access, keys: list[str]) -> Caller:
    """`identify` on a server that has, or once had, a tenant. `keys` are the request's."""
    options = request.app[OPTIONS]
    admin_keys = _admin_keys(options)
    for key in keys:
        tenant = request.app[WHOLE_FRONTEND].registry.tenants.authenticate(key)
        if tenant is not None:
            request[LOG_ENTRY].tenant = tenant.id
            if access not in ("open", "api", "owner"):
                raise web.HTTPForbidden(text="this route needs the admin key, not a tenant's.")
            return Caller(tenant.uid, tenant=tenant)
        if _is_one_of(key, admin_keys):
            return Caller(_digest(key).hex(), is_operator=True)
    if access == "open":
        return Caller(None)
    if access == "api":
        return Caller(_require_key(keys, options.api_keys, "an API key"))
    if not admin_keys:
        raise _no_admin_key()
    raise _unauthorized("the admin key or a tenant's" if access == "owner" else "the admin key")


def _admin_keys(options: ServerOptions) -> tuple[str, ...]:
    return (options.admin_api_key,) if options.admin_api_key else ()


def _require_key(given: Sequence[str], accepted: Sequence[str], what: str) -> Owner:
    """Return the hash of the first given key that is accepted, as the caller's `Owner`.

    If there is none, raise a 401 that asks for `what`.
    """
    for key in given:
        if _is_one_of(key, accepted):
            return _digest(key).hex()
    raise _unauthorized(what)


def _unauthorized(what: str) -> web.HTTPUnauthorized:
    return web.HTTPUnauthorized(
        text=f'Unauthorized: this route needs {what}, as "Authorization: Bearer KEY" or as '
        '"x-api-key: KEY".',
        headers={"WWW-Authenticate": "Bearer"},
    )


def _no_admin_key() -> web.HTTPForbidden:
    return web.HTTPForbidden(
        text="a server with tenants is managed with an admin key. Start it with --admin-api-key."
    )


def given_keys(headers: Mapping[str, str]) -> list[str]:
    """OpenAI's clients send a bearer token, and Anthropic's `x-api-key` or both.

    `headers` must ignore the case of their names.
    """
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return [key.strip() for key in (bearer, headers.get("X-Api-Key")) if key]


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
