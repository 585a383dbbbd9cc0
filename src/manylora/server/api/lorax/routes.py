"""LoRAX's routes. `api.generate` has the one that it shares with SGLang."""

import string
from functools import partial
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from aiohttp import web
from msgspec.structs import replace

from manylora.frontend.choice import Choice
from manylora.server.api.lorax.reply import events, whole
from manylora.server.api.lorax.request import LoraxBody, make_query, read_body
from manylora.server.api.lorax.selection import selected
from manylora.server.errors import lorax_error
from manylora.server.http import FRONTEND, json_response, read_fields, send_events, send_json
from manylora.server.routes import Route
from manylora.server.serving import generating
from manylora.spec.errors import AdapterError, AdapterNotFoundError, GenerationError

#: Characters that a header shows as they are. All others, and so "%" too, are percent-encoded.
_PLAIN_IN_HEADERS = string.punctuation.replace("%", "") + " "


async def generate(request: web.Request, fields: dict[str, Any]) -> web.StreamResponse:
    """`/generate`, once its fields have turned out to be LoRAX's."""
    body = read_body(fields, request[FRONTEND])
    return await _answer(request, body, stream=False)


async def _generate_stream(request: web.Request) -> web.StreamResponse:
    body = read_body(await read_fields(request), request[FRONTEND])
    return await _answer(request, body, stream=True)


async def _generate_at_root(request: web.Request) -> web.StreamResponse:
    """`POST /`, which `lorax-client` calls. The body says whether to stream."""
    body = read_body(await read_fields(request), request[FRONTEND])
    return await _answer(request, body, body.stream, in_list=True)


async def _answer(
    request: web.Request, body: LoraxBody, stream: bool, in_list: bool = False
) -> web.StreamResponse:
    """Generate and reply. With `in_list`, a reply that is not streamed is a list of one."""
    query = make_query(body, stream)
    try:
        async with (
            selected(request, body.parameters) as (name, members),
            generating(request, [replace(query, adapter=name)], members=members) as generation,
        ):
            headers = _headers(request, members, generation.choices[0])
            if stream:
                # The engine may still refuse the request, and that must not follow a 200.
                # LoRAX's streams do not end in `[DONE]`, hence `done=False`.
                await generation.started()
                return await send_events(
                    request, events(body, generation), done=False, headers=headers
                )
            await generation.finish()
            reply, choice = whole(body, generation.choices)
    except AdapterNotFoundError:
        raise  # it stays a 404
    except AdapterError as error:
        # LoRAX loads and merges as a part of generating, so its clients expect that kind of error.
        raise GenerationError(str(error)) from error
    count = len(choice.token_ids)
    headers["x-generated-tokens"] = str(count)
    headers["x-total-tokens"] = str(len(choice.prompt) + count)
    return await send_json(request, [reply] if in_list else reply, headers)


def _headers(request: web.Request, members: list[str], choice: Choice) -> dict[str, str]:
    """The headers that are known before the answer. `members` are the adapters that it uses."""
    values = {
        "x-prompt-tokens": str(len(choice.prompt)),
        "x-model-id": request[FRONTEND].names[0],
        "x-adapter-id": ",".join(members),
        "x-adapter-digest": choice.adapter_digest,
    }
    return {
        key: quote(text, _PLAIN_IN_HEADERS, errors="replace")
        for key, text in values.items()
        if text
    }


async def _info(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    info = frontend.engine.info
    quotas = frontend.quotas
    return json_response(
        {
            "model_id": frontend.names[0],
            "model_sha": None,
            "model_dtype": f"torch.{info.dtype}",
            "model_device_type": info.device.partition(":")[0],
            "max_concurrent_requests": quotas.max_queued,
            "max_best_of": quotas.max_n,
            "max_stop_sequences": quotas.max_stops,
            "max_input_length": quotas.max_prompt_len or info.max_model_len - 1,
            "max_total_tokens": info.max_model_len,
            "version": version("manylora"),
        }
    )


_route = partial(Route, access="api", format_error=lorax_error)
ROUTES = [
    _route(
        "POST",
        "/",
        _generate_at_root,
        summary="Generate as in LoRAX, streamed or not",
        body=LoraxBody,
    ),
    _route(
        "POST", "/generate_stream", _generate_stream, summary="Stream as in LoRAX", body=LoraxBody
    ),
    _route("GET", "/info", _info, summary="The model and its limits, as LoRAX describes them"),
]
