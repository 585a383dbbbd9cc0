"""OpenAI's routes: completions, chat and the list of models.

An adapter is an `Entry` once this server has read its files, and `Unread` before.
"""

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

#: Headers that stand for a field of the body, and win over it.
_FIELD_BY_HEADER = {"X-Request-Id": "request_id", "X-Vllm-Priority": "priority"}


async def _completions(request: web.Request) -> web.StreamResponse:
    return await _generate(request, CompletionBody)


async def _chat(request: web.Request) -> web.StreamResponse:
    return await _generate(request, ChatBody)


async def read_fields_and_headers(request: web.Request) -> Json:
    """The body's fields, with those that the request gives as headers."""
    fields = await read_fields(request)
    for header, field in _FIELD_BY_HEADER.items():
        if request.headers.get(header):
            fields[field] = request.headers[header]
    return fields


async def _generate(request: web.Request, kind: type[OpenAIBody]) -> web.StreamResponse:
    frontend = request[FRONTEND]
    fields = await read_fields_and_headers(request)
    call = read_call(fields, kind, frontend, request.app[OPTIONS])
    async with generating(request, call.queries, call.ids) as generation:
        reply = await answer(call, generation, frontend)
        if call.body.stream:
            return await send_events(request, reply.chunks())
        whole = await reply.whole()
    return await send_json(request, whole)


async def _list_models(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    models: list[str | Entry | Unread] = [*frontend.names, *await frontend.adapters.listing()]
    return await json_list(_model_card(request, model) for model in models)


async def _get_model(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    given = request.match_info["name"]
    name = resolve(given, None, frontend.names, frontend.adapters)
    model = given if name is None else frontend.adapters.get(name)
    if model is None:  # its folder under --lora-dir was removed just now
        raise AdapterNotFoundError(f"the model {name!r:.300} does not exist.")
    return json_response(_model_card(request, model))


def _model_error(info: ErrorInfo) -> tuple[int, Json]:
    """On this route, OpenAI and SGLang give a 404 a word as its code."""
    status, body = openai_error(info)
    if status == 404:
        body["error"]["code"] = "model_not_found"
    return status, body


def _model_card(request: web.Request, model: str | Entry | Unread) -> Json:
    """OpenAI's description of an adapter, or of the base model under one of its names."""
    app = request.app
    frontend = request[FRONTEND]
    if isinstance(model, str):
        name = model
        created = app[STARTED]
        root = frontend.shown_path(frontend.settings.model)
        parent = None
    else:
        name = model.name
        created = model.created or app[STARTED]  # 0 means that the time of its load is unknown
        root = model.source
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
    Route("GET", "/v1/models", _list_models, "api", "List the base model's names and the adapters"),
    Route(
        "GET",
        "/v1/models/{name:.+}",
        _get_model,
        "api",
        "Describe the base model or an adapter",
        format_error=_model_error,
    ),
]
