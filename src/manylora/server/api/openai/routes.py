"""Completions, chat and the list of models."""

from aiohttp import web

from manylora.adapters.registry.registry import Entry, Unread
from manylora.server.api.openai.reply import Json, answer
from manylora.server.api.openai.request import read_call
from manylora.server.api.openai.schema import ChatBody, CompletionBody, OpenAIBody
from manylora.server.errors import ErrorInfo, openai_error
from manylora.server.http import (
    FRONTEND,
    OPTIONS,
    STARTED,
    json_list,
    json_response,
    printable,
    read_fields,
    send_events,
    send_json,
)
from manylora.server.model_names import resolve
from manylora.server.routes import Route
from manylora.server.serving import generating
from manylora.spec.errors import AdapterNotFoundError

_HEADERS = {"X-Request-Id": "request_id", "X-Vllm-Priority": "priority"}  # they win over the body


async def _completions(request: web.Request) -> web.StreamResponse:
    return await _generate(request, CompletionBody)


async def _chat(request: web.Request) -> web.StreamResponse:
    return await _generate(request, ChatBody)


async def _generate(request: web.Request, kind: type[OpenAIBody]) -> web.StreamResponse:
    frontend, fields = request.app[FRONTEND], await read_fields(request)
    fields |= {name: value for key, name in _HEADERS.items() if (value := request.headers.get(key))}
    call = read_call(fields, kind, frontend, request.app[OPTIONS])
    async with generating(request, call.queries, call.ids) as generation:
        reply = await answer(call, generation, frontend)
        if call.body.stream:
            return await send_events(request, reply.chunks())
        whole = await reply.whole()
    return await send_json(request, whole)


async def _models(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    models: list[str | Entry | Unread] = [*frontend.names, *await frontend.registry.listing()]
    return await json_list(_card(request.app, model) for model in models)


async def _model(request: web.Request) -> web.Response:
    frontend, given = request.app[FRONTEND], request.match_info["name"]
    name = resolve(given, None, frontend.names, frontend.registry)
    model = given if name is None else frontend.registry.get(name)
    if model is None:  # its folder went away just now
        raise AdapterNotFoundError(f"the model {name!r:.300} does not exist.")
    return json_response(_card(request.app, model))


def _model_error(info: ErrorInfo) -> tuple[int, Json]:
    status, body = openai_error(info)
    if status == 404:
        body["error"]["code"] = "model_not_found"
    return status, body


def _card(app: web.Application, model: str | Entry | Unread) -> Json:
    """A string is one of the base model's names."""
    frontend, parent = app[FRONTEND], None
    if isinstance(model, str):
        name, created, root = model, app[STARTED], frontend.settings.model
    else:
        name, created, root = model.name, model.created or app[STARTED], model.source
        parent = frontend.names[0]
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "manylora",
        "root": printable(root),
        "parent": parent,
        "permission": [],
        "max_model_len": None if parent else frontend.engine.info.max_model_len,
    }


ROUTES = [
    Route("POST", "/v1/completions", _completions, "api", "Continue prompts", CompletionBody),
    Route("POST", "/v1/chat/completions", _chat, "api", "Answer a conversation", ChatBody),
    Route("GET", "/v1/models", _models, "api", "List the base model's names and the adapters"),
    Route(
        "GET",
        "/v1/models/{name:.+}",
        _model,
        "api",
        "Describe one of those",
        format_error=_model_error,
    ),
]
