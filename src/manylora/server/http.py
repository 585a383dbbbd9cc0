"""What every route needs of aiohttp: the frontend, JSON in, and JSON or events out."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from manylora.frontend.frontend import Frontend
from manylora.server.bodies import read_object
from manylora.server.errors import error_info
from manylora.server.relayed import IN_CLUSTER, LAST_EVENTS_HEADER, REPLICA_ENDED
from manylora.server.routes import ERROR_FORMATTER
from manylora.spec.errors import ManyloraError
from manylora.spec.options import ServerOptions
from manylora.spec.resources import total_memory

FRONTEND = web.AppKey("frontend", Frontend)
OPTIONS = web.AppKey("options", ServerOptions)
STARTED = web.AppKey("started", int)  # Unix time
_LARGE_BODY = 2**18  # checking more bytes than this would delay the running streams


async def read_fields(request: web.Request, upload: bool = False) -> dict[str, Any]:
    """An `upload` carries weights, and has their limit."""
    quotas, data = request.app[FRONTEND].quotas, bytearray()
    limit, cause = quotas.max_body_size, "--max-body-size"
    if upload:  # decoding it takes several copies
        limit, cause = min(
            (quotas.max_upload_size, "--max-upload-size"),
            (total_memory() // 16, "1/16 of the memory; use PUT /v1/adapters"),
        )
    while chunk := await request.content.readany():
        data += chunk
        if (size := max(len(data), request.content_length or 0)) > limit:
            text = f"the body is larger than its limit of {limit} bytes ({cause})."
            raise web.HTTPRequestEntityTooLarge(limit, size, text=text)
    if len(data) > _LARGE_BODY:
        return await asyncio.to_thread(read_object, data, quotas)
    return read_object(data, quotas)


def printable(path: str) -> str:
    """A path may be any bytes, and JSON may not."""
    return path.encode(errors="backslashreplace").decode()


def json_response(body: Any, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json")


async def json_list(items: Iterable[dict[str, Any]], **more: Any) -> web.Response:
    """In a thread: thousands of items would delay the running streams."""
    data = await asyncio.to_thread(lambda: [*items])
    return json_response({"object": "list", "data": data, **more})


async def send_events(
    request: web.Request,
    events: AsyncIterator[Any],
    done: bool = True,
    headers: Mapping[str, str] | None = None,
) -> web.StreamResponse:
    """Server-sent events, one line of JSON each. A failure is the last; `[DONE]` may follow."""
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",  # or nginx holds the tokens back
            **(headers or {}),
        }
    )
    ending = b"data: [DONE]\n\n" if done else b""
    if request.app[IN_CLUSTER]:
        _, failure = request[ERROR_FORMATTER](REPLICA_ENDED)
        response.headers[LAST_EVENTS_HEADER] = quote(_event(failure) + ending)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        try:
            async for event in events:
                await response.write(_event(event))
        except ManyloraError as error:  # the status has gone out already
            await response.write(_event(request[ERROR_FORMATTER](error_info(error))[1]))
        await response.write_eof(ending)
    return response


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)
