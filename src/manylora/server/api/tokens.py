"""`/tokenize` and `/detokenize`, in vLLM's, SGLang's and LoRAX's shapes."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat
from manylora.frontend.results import Tokens
from manylora.server.bodies import convert, refuse
from manylora.server.errors import lorax_error
from manylora.server.http import FRONTEND, OPTIONS, json_response, read_fields
from manylora.server.model_names import resolve
from manylora.server.routes import ERROR_FORMATTER, Route
from manylora.server.serving import check_prompt_count
from manylora.spec.errors import RequestError


class _Tokenize(msgspec.Struct, kw_only=True):
    model: str = ""
    prompt: str | list[str] | None = None
    inputs: str | None = None  # LoRAX's
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _Detokenize(msgspec.Struct):
    tokens: list[int | list[int]]
    model: str = ""
    skip_special_tokens: bool = True


async def _tokenize(request: web.Request) -> web.Response:
    frontend, fields = request.app[FRONTEND], await read_fields(request)
    if len(fields.keys() & {"prompt", "messages", "inputs"}) != 1:
        raise RequestError("give one of prompt, messages and inputs.", "prompt")
    if "inputs" in fields:
        request[ERROR_FORMATTER] = lorax_error
    refuse(fields, {"chat_template": ()})
    body = convert(fields, _Tokenize)
    if body.inputs is not None:
        adapter = _adapter(body.model or request.app[OPTIONS].default_adapter or "", frontend)
        found = await frontend.tokenize(body.inputs, adapter, body.add_special_tokens, detail=True)
        return json_response(await asyncio.to_thread(_with_spans, found))
    adapter, given = _adapter(body.model, frontend), body.prompt
    prompts = given if isinstance(given, list) else [_chat(body) if given is None else given]
    check_prompt_count(len(prompts), frontend.quotas)
    options = adapter, body.add_special_tokens, body.return_token_strs
    each = [await frontend.tokenize(prompt, *options) for prompt in prompts]
    reply: dict[str, Any] = {"tokens": [x.ids for x in each], "count": [len(x.ids) for x in each]}
    if body.return_token_strs:
        reply["token_strs"] = [x.names for x in each]
    if not isinstance(given, list):
        reply = {"token_strs": None} | {name: value for name, [value] in reply.items()}
    return json_response(reply | {"max_model_len": frontend.engine.info.max_model_len})


async def _detokenize(request: web.Request) -> web.Response:
    frontend, fields = request.app[FRONTEND], await read_fields(request)
    body = convert(fields, _Detokenize)
    adapter = _adapter(body.model, frontend)
    if len(kinds := set(map(type, body.tokens))) > 1:
        raise RequestError("tokens mixes token ids with lists of them.", "tokens")
    lists: Any = body.tokens if list in kinds else [body.tokens]
    check_prompt_count(len(lists), frontend.quotas)

    async def decode(skip_special_tokens: bool) -> str | list[str]:
        texts = [await frontend.detokenize(ids, adapter, skip_special_tokens) for ids in lists]
        return texts if list in kinds else texts[0]

    # Unless the request decides, vLLM's field keeps special tokens and SGLang's does not.
    skip, decided = body.skip_special_tokens, "skip_special_tokens" in fields
    text = await decode(skip)
    return json_response({"prompt": text if decided else await decode(False), "text": text})


def _adapter(model: str, frontend: Frontend) -> str | None:
    return resolve(model, None, frontend.names, frontend.registry)


def _chat(body: _Tokenize) -> Chat:
    opens, continues = body.add_generation_prompt, body.continue_final_message
    opens = not continues if opens is None else opens
    return Chat(body.messages or (), opens, continues, body.chat_template_kwargs, body.tools)


def _with_spans(found: Tokens) -> list[dict[str, Any]]:
    return [
        {"id": token_id, "text": found.text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in zip(found.ids, found.spans, strict=True)
    ]


ROUTES = [
    Route(
        "POST", prefix + path, handler, "api", summary, body, second_dialect=("inputs", lorax_error)
    )
    for prefix in ("", "/v1")
    for path, handler, summary, body in (
        ("/tokenize", _tokenize, "A text's or a chat's tokens", _Tokenize),
        ("/detokenize", _detokenize, "The text of tokens", _Detokenize),
    )
]
