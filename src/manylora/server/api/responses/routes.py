"""The routes of OpenAI's Responses API: answer, count tokens, and retrieve or delete an answer."""

from functools import partial

import msgspec
from aiohttp import web

from manylora.server.api.openai.routes import read_fields_and_headers
from manylora.server.api.responses.errors import responses_error
from manylora.server.api.responses.reply import ResponseReply, SaveResponse
from manylora.server.api.responses.request import ResponsesCall, read_responses_call
from manylora.server.api.responses.schema import LOGPROBS, ResponsesBody
from manylora.server.api.responses.store import RESPONSE_STORE, not_stored
from manylora.server.api.via_chat.request import count_prompt_tokens
from manylora.server.auth.access import OWNER
from manylora.server.http import FRONTEND, OPTIONS, json_response, send_events, send_json
from manylora.server.relayed import IN_CLUSTER
from manylora.server.routes import ERROR_FORMATTER, Route
from manylora.server.serving import generating
from manylora.spec.errors import RequestError


async def _create(request: web.Request) -> web.StreamResponse:
    call = await _read_call(request)
    save = _saver(request, call.body)
    async with generating(request, call.queries, call.ids) as generation:
        await generation.started()  # whatever refuses the call is raised here, before a 200
        reply = ResponseReply(call, generation, request[FRONTEND], save)
        if call.body.stream:
            request[ERROR_FORMATTER] = reply.error_event
            return await send_events(request, reply.events(), done=False, named=True)
        whole = await reply.whole()
    return await send_json(request, whole)


async def _count_tokens(request: web.Request) -> web.Response:
    call = await _read_call(request)
    count = await count_prompt_tokens(call.queries[0], request[FRONTEND])
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def _retrieve(request: web.Request) -> web.Response:
    query = request.query
    if query.get("stream", "false").lower() != "false":
        raise RequestError("a stored response cannot be streamed.", "stream")
    if LOGPROBS in (*query.getall("include", ()), *query.getall("include[]", ())):
        raise RequestError("logprobs are not stored with a response.", "include")
    response_id = request.match_info["id"]
    stored = request.app[RESPONSE_STORE].find(request[OWNER], response_id)
    if stored is None:
        raise not_stored("response", response_id)
    return json_response(msgspec.Raw(stored.body))


async def _delete(request: web.Request) -> web.Response:
    response_id = request.match_info["id"]
    was_here = request.app[RESPONSE_STORE].delete(request[OWNER], response_id)
    # A cluster asks every replica, and the 404 of those that never had it would be its answer.
    if not was_here and not request.app[IN_CLUSTER]:
        raise not_stored("response", response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _read_call(request: web.Request) -> ResponsesCall:
    app = request.app
    fields = await read_fields_and_headers(request)
    # The input may refer to the caller's stored responses, by `previous_response_id` or an item id.
    find_response = partial(app[RESPONSE_STORE].find, request[OWNER])
    return read_responses_call(fields, find_response, request[FRONTEND], app[OPTIONS])


def _saver(request: web.Request, body: ResponsesBody) -> SaveResponse | None:
    """What stores this request's response, or None if it is not to be stored."""
    store = request.app[RESPONSE_STORE]
    if body.store and not store.is_on:
        raise RequestError("this server stores no responses; set store to false.", "store")
    if body.store is False or not store.is_on:
        return None
    return partial(store.put, request[OWNER])


_route = partial(Route, access="api", format_error=responses_error)
ROUTES = [
    _route("POST", "/v1/responses", _create, summary="Make a response", body=ResponsesBody),
    _route(
        "POST",
        "/v1/responses/input_tokens",
        _count_tokens,
        summary="Count the tokens of a response's input",
        body=ResponsesBody,
    ),
    _route("GET", "/v1/responses/{id}", _retrieve, summary="A stored response"),
    _route("DELETE", "/v1/responses/{id}", _delete, summary="Delete that", broadcast=True),
]
