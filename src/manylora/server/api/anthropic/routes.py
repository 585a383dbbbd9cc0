"""Anthropic's routes: answer a conversation, and count its tokens."""

from aiohttp import web

from manylora.server.api.anthropic.reply import MessageReply, anthropic_error
from manylora.server.api.anthropic.request import read_messages_call
from manylora.server.api.anthropic.schema import CountTokensBody, MessagesBody
from manylora.server.api.openai.routes import read_fields_and_headers
from manylora.server.api.via_chat.request import count_prompt_tokens
from manylora.server.http import (
    FRONTEND,
    OPTIONS,
    json_response,
    read_fields,
    send_events,
    send_json,
)
from manylora.server.routes import Route
from manylora.server.serving import generating


async def _messages(request: web.Request) -> web.StreamResponse:
    frontend = request[FRONTEND]
    fields = await read_fields_and_headers(request)
    call = read_messages_call(fields, MessagesBody, frontend, request.app[OPTIONS])
    assert isinstance(call.body, MessagesBody)
    async with generating(request, call.queries, call.ids) as generation:
        await generation.started()  # whatever refuses the call is raised here, before a 200
        reply = MessageReply(call, generation, frontend)
        if call.body.stream:
            # Anthropic's stream has an `event:` line before each event, and no `[DONE]` at its end.
            return await send_events(request, reply.events(), done=False, named=True)
        whole = await reply.whole()
    return await send_json(request, whole)


async def _count_tokens(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    fields = await read_fields(request)
    call = read_messages_call(fields, CountTokensBody, frontend, request.app[OPTIONS])
    return json_response({"input_tokens": await count_prompt_tokens(call.queries[0], frontend)})


ROUTES = [
    Route("POST", path, handler, "api", summary, body, format_error=anthropic_error)
    for path, handler, summary, body in (
        ("/v1/messages", _messages, "Answer a conversation, as Anthropic does", MessagesBody),
        ("/v1/messages/count_tokens", _count_tokens, "Count its tokens", CountTokensBody),
    )
]
