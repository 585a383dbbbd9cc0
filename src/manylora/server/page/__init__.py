"""The page at `/`. Its files hold no data, so they need no key; the page asks for one."""

from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from aiohttp import web

from manylora.server.routes import Route

_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With Trusted Types and no policy, the browser lets no script turn a string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_NO_SUCH_FILE = "the page has no such file."


async def _file(request: web.Request) -> web.Response:
    name = request.match_info.get("file", "index.html")
    content_type = _CONTENT_TYPES.get(PurePath(name).suffix)
    folder = files(__name__)
    if "folder" in request.match_info:
        folder = _child(folder, request.match_info["folder"])
    file = _child(folder, name)
    if content_type is None:
        raise web.HTTPNotFound(text=_NO_SUCH_FILE)
    return web.Response(
        body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS
    )


def _child(folder: Traversable, name: str) -> Traversable:
    """The name is looked for in the folder's listing, so a request's text never becomes a path."""
    if folder.is_dir():
        for child in folder.iterdir():
            if child.name == name:
                return child
    raise web.HTTPNotFound(text=_NO_SUCH_FILE)


ROUTES = [
    Route("GET", "/", _file, "open", "A page to compare and manage adapters", always=True),
    Route("GET", "/page/{file}", _file, "open", "A file of that page", always=True),
    Route("GET", "/page/{folder}/{file}", _file, "open", "A file of that page", always=True),
]
