"""Reads the arguments of `/pause`, `/sleep` and `/wake_up`.

vLLM takes them from the query string alone. A JSON body counts here too, since ignoring its
`"mode": "keep"` would abort the very requests that the caller wants to keep.
"""

from typing import Any, TypeVar

import msgspec
from aiohttp import web

from manylora.server.bodies import convert
from manylora.server.http import read_fields
from manylora.spec.errors import RequestError

T = TypeVar("T", bound=msgspec.Struct)


async def read_arguments(request: web.Request, kind: type[T], lists: tuple[str, ...] = ()) -> T:
    """The query string and the body as one struct. Raises a 400 where the two disagree.

    The fields named in `lists` may be repeated in the query string.
    """
    query: dict[str, Any] = dict(request.query)
    for name in lists:
        if name in query:
            query[name] = request.query.getall(name)
    body = await read_fields(request, may_be_empty=True)
    query_first = convert(body | query, kind)
    body_first = convert(query | body, kind)
    for name in kind.__struct_fields__:
        if getattr(query_first, name) != getattr(body_first, name):
            raise RequestError(f"{name} differs between the query string and the body.", name)
    return query_first
