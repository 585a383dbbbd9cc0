"""Completions, chat and the list of models."""

import time
from collections.abc import AsyncIterator

from aiohttp import web

from manylora.server.http import FRONTEND, json_response, read_fields, send_events
from manylora.server.names import resolve
from manylora.server.openai.errors import describe
from manylora.server.openai.reply import Json, Reply, answer
from manylora.server.openai.request import read_call
from manylora.server.openai.schema import Body, ChatBody, CompletionBody
from manylora.spec.errors import ManyloraError

_STARTED = web.AppKey("started", int)


def add_routes(app: web.Application) -> None:
    app[_STARTED] = int(time.time())
    app.router.add_post("/v1/completions", _completions)
    app.router.add_post("/v1/chat/completions", _chat)
    app.router.add_get("/v1/models", _models)
    app.router.add_get("/v1/models/{name:.+}", _model)


async def _completions(request: web.Request) -> web.StreamResponse:
    return await _generate(request, CompletionBody)


async def _chat(request: web.Request) -> web.StreamResponse:
    return await _generate(request, ChatBody)


async def _generate(request: web.Request, kind: type[Body]) -> web.StreamResponse:
    frontend = request.app[FRONTEND]
    call = read_call(await read_fields(request), kind, frontend)
    async with answer(call, frontend) as reply:
        if call.body.stream:
            return await send_events(request, _events(reply))
        return json_response(await reply.whole())


async def _events(reply: Reply) -> AsyncIterator[Json]:
    try:
        async for chunk in reply.chunks():
            yield chunk
    except ManyloraError as error:  # the status has gone out already
        yield describe(error)


async def _models(request: web.Request) -> web.Response:
    return json_response({"object": "list", "data": _cards(request.app)})


async def _model(request: web.Request) -> web.Response:
    frontend, given = request.app[FRONTEND], request.match_info["name"]
    name = resolve(given, None, frontend.names, frontend.registry) or given
    return json_response(next(card for card in _cards(request.app) if card["id"] == name))


def _cards(app: web.Application) -> list[Json]:
    frontend = app[FRONTEND]

    def card(name: str, created: int, root: str, parent: str | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "manylora",
            "root": root,
            "parent": parent,
            "max_model_len": None if parent else frontend.engine.info.max_model_len,
        }

    return [
        *(card(name, app[_STARTED], frontend.settings.model, None) for name in frontend.names),
        *(
            card(e.name, e.created, e.source, frontend.names[0])
            for e in frontend.registry.entries()
        ),
    ]
