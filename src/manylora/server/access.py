"""Who may change the adapters: a program on this machine, but no web page that it shows."""

from ipaddress import ip_address

from aiohttp import web

#: Whether every socket that the server listens on is a loopback one.
LOOPBACK_ONLY = web.AppKey("loopback_only", bool)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_admin(request: web.Request) -> None:
    if not request.app[LOOPBACK_ONLY]:
        raise web.HTTPForbidden(
            text="adapters can be loaded and unloaded only on a server that listens on loopback "
            "alone. Start it with --host 127.0.0.1, or name the adapters with --lora."
        )
    # A page can point its own host name at 127.0.0.1, and is then of the same origin.
    if not is_loopback(_without_port(request.host)):
        raise web.HTTPForbidden(
            text="to load or unload adapters, address the server as localhost or 127.0.0.1."
        )
    if request.headers.get("Origin") not in (None, f"{request.scheme}://{request.host}"):
        raise web.HTTPForbidden(text="a web page of another origin may not change the adapters.")


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
