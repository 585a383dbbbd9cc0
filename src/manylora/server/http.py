"""What every route needs of aiohttp: the app's parts, JSON in, and JSON or events out.

All requests share one event loop, so whatever is large is read in a thread or written in *slices*,
which are runs of about `SLICE_BYTES` between which other requests get a turn.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from manylora.frontend.frontend import Frontend
from manylora.server.bodies import read_object
from manylora.server.errors import ErrorInfo, error_info
from manylora.server.large_json.json_stream import SLICE_BYTES, encode_in_pieces, join_into_slices
from manylora.server.relayed import IN_CLUSTER, LAST_EVENTS_HEADER, REPLICA_ENDED
from manylora.server.routes import ERROR_FORMATTER
from manylora.server.tracking import request_log
from manylora.spec.errors import ManyloraError
from manylora.spec.options import ServerOptions
from manylora.spec.resources import total_memory

#: The frontend as this request's caller sees it. Routes use this one.
FRONTEND = web.RequestKey("frontend", Frontend)
#: The frontend with every tenant's adapters, for what the server does by itself.
WHOLE_FRONTEND = web.AppKey("whole_frontend", Frontend)
OPTIONS = web.AppKey("options", ServerOptions)
STARTED = web.AppKey("started", int)  # Unix time
#: Large bodies are decoded one at a time. The decoder holds the GIL, and with several threads
#: waiting for it too, the event loop would hardly get it.
LARGE_BODY_LOCK = web.AppKey("large_body_lock", asyncio.Lock)
#: Long replies queue here after each slice, so that one round of the event loop makes one slice
#: however many such replies there are.
LONG_REPLY_LOCK = web.AppKey("long_reply_lock", asyncio.Lock)

_LARGE_BODY = 2**18  # checking more bytes than this on the event loop would delay the streams
_TENANT_JSON_UPLOAD = 2**28  # many tenants may send one at once, and each is held in memory
# Without a charset, some clients take text for Latin-1.
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}


async def read_fields(
    request: web.Request, upload: bool = False, may_be_empty: bool = False
) -> dict[str, Any]:
    """The fields of a request's JSON body. An `upload` carries weights, and has their limit.

    It also notes the fields for the request log, and the end user for the choice of an adapter.
    """
    quotas = request[FRONTEND].quotas
    data = await _read_body(request, upload)
    if may_be_empty and not data:
        return {}
    if len(data) > _LARGE_BODY:
        async with request.app[LARGE_BODY_LOCK]:
            fields = await asyncio.to_thread(read_object, data, quotas)
    else:
        fields = read_object(data, quotas)
    request_log.note_fields(request, fields)
    if request[FRONTEND].has_started:
        request[FRONTEND].adapters.user = _end_user(fields)
    return fields


def _end_user(fields: Mapping[str, Any]) -> str | None:
    """The end user that a body names on any route, in OpenAI's or Anthropic's fields.

    Where a name's traffic is split between adapters, the same user always gets the same one.
    """
    metadata = fields.get("metadata")
    in_metadata = metadata.get("user_id") if isinstance(metadata, dict) else None
    for value in (fields.get("user"), fields.get("safety_identifier"), in_metadata):
        if isinstance(value, str | int) and value != "":
            return str(value)
    return None


async def _read_body(request: web.Request, upload: bool) -> bytearray:
    """The body, decompressed. Raises a 413 as soon as it is known to be too large."""
    quotas = request[FRONTEND].quotas
    if not upload:
        limit = quotas.max_body_size
        cause = "--max-body-size"
    elif quotas.max_upload_size <= total_memory() // 16:
        limit = quotas.max_upload_size
        cause = "--max-upload-size"
    else:  # decoding weights from JSON takes several copies of them
        limit = total_memory() // 16
        cause = "1/16 of the memory; use PUT /v1/adapters"
    if upload and request[FRONTEND].adapters.tenant and limit > _TENANT_JSON_UPLOAD:
        limit = _TENANT_JSON_UPLOAD
        cause = "for a tenant; use PUT /v1/adapters"
    data = bytearray()
    while chunk := await request.content.readany():
        data += chunk
        size = max(len(data), request.content_length or 0)
        if size > limit:
            text = f"the body is larger than its limit of {limit} bytes ({cause})."
            raise web.HTTPRequestEntityTooLarge(limit, size, text=text)
    return data


def printable(path: str) -> str:
    """Escape the bytes that are not UTF-8 in a path or other text from outside.

    Replies, metrics and traces show such text, such as an adapter's source, and must be UTF-8.
    """
    return path.encode(errors="backslashreplace").decode()


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=_JSON_HEADERS)


async def json_list(items: Iterable[dict[str, Any]], **more: Any) -> web.Response:
    """OpenAI's list object. The items are made in a thread: thousands would delay the streams."""
    data = await asyncio.to_thread(lambda: list(items))
    return json_response({"object": "list", "data": data, **more})


async def send_json(
    request: web.Request, body: Any, headers: Mapping[str, str] | None = None
) -> web.StreamResponse:
    """Reply with JSON that may be long. `body` may hold iterators, as `json_stream` explains."""
    headers = {**_JSON_HEADERS, **(headers or {})}
    slices = join_into_slices(encode_in_pieces(body))
    first = next(slices)
    if len(first) < SLICE_BYTES:  # it is the only slice
        return web.Response(body=first, headers=headers)
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        for data in chain([first], slices):
            await response.write(data)
            await _let_others_run(request)
        await response.write_eof()
    return response


async def send_events(
    request: web.Request,
    batches: AsyncIterator[Iterable[Any]],
    done: bool = True,
    headers: Mapping[str, str] | None = None,
    named: bool = False,
) -> web.StreamResponse:
    """Reply with server-sent events of one line of JSON each, and then `[DONE]` if `done`.

    The events of one batch share a write, which costs more than making them. They may hold
    iterators, as `json_stream` explains. If `batches` fails, its error is the last event.
    If `named`, a line before each event repeats its field `type`.
    """
    response = web.StreamResponse(headers={**_EVENT_HEADERS, **(headers or {})})
    ending = b"data: [DONE]\n\n" if done else b""
    if request.app[IN_CLUSTER]:  # tell the ingress how to end this stream if the replica dies
        last_events = _error_event(request, REPLICA_ENDED, named) + ending
        response.headers[LAST_EVENTS_HEADER] = quote(last_events)
    bytes_since_pause = 0
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        try:
            async for events in batches:
                for data in join_into_slices(_encode_events(events, named)):
                    await response.write(data)
                    bytes_since_pause += len(data)
                    if bytes_since_pause >= SLICE_BYTES:
                        bytes_since_pause = 0
                        await _let_others_run(request)
        except ManyloraError as error:  # the status 200 has gone out already
            request_log.note_error(request, error)
            await response.write(_error_event(request, error_info(error), named))
        await response.write_eof(ending)
    return response


def _error_event(request: web.Request, info: ErrorInfo, named: bool) -> bytes:
    _, body = request[ERROR_FORMATTER](info)
    return b"".join(_encode_events([body], named))


def _encode_events(events: Iterable[Any], named: bool) -> Iterator[bytes]:
    for event in events:
        if named:
            yield f"event: {event['type']}\n".encode()
        yield b"data: "
        yield from encode_in_pieces(event)
        yield b"\n\n"


async def _let_others_run(request: web.Request) -> None:
    """Give up the event loop, which a write does only when the client reads too slowly."""
    async with request.app[LONG_REPLY_LOCK]:
        await asyncio.sleep(0)
