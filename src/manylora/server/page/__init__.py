"""The page at `/`. Its files hold no data, so they need no key; the page asks for one."""

from importlib.resources import files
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


async def _file(request: web.Request) -> web.Response:
    name = request.match_info.get("file", "index.html")
    content_type = _CONTENT_TYPES.get(PurePath(name).suffix)
    # The name is looked for in the folder's listing, so a request's text never becomes a path.
    for file in files(__name__).iterdir():
        if content_type and file.name == name:
            return web.Response(
                body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS
            )
    raise web.HTTPNotFound(text="the page has no such file.")


ROUTES = [
    Route("GET", "/", _file, "open", "A page to compare and manage adapters", always=True),
    Route("GET", "/page/{file}", _file, "open", "A file of that page", always=True),
]
