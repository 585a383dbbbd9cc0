"""SGLang's routes for flushing, aborting, and asking about the server."""

import asyncio
import time
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from aiohttp import web

from manylora.server.api.sglang import adapters
from manylora.server.api.trainers.probes import vllm_config
from manylora.server.bodies import convert
from manylora.server.errors import sglang_error
from manylora.server.http import FRONTEND, OPTIONS, read_fields
from manylora.server.routes import Route
from manylora.server.serving import abort
from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.errors import RequestError
from manylora.spec.model import read_json
from manylora.spec.options import ServerOptions

_POLL_SECONDS = 0.05


class FlushQuery(msgspec.Struct):
    timeout: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0  # seconds


class AbortBody(msgspec.Struct):
    rid: str = ""
    abort_all: bool = False


async def _flush(request: web.Request) -> web.Response:
    """Drop the cached prefixes, once no request is active.

    The pages of active requests would stay, so a 200 before that would not be true.
    """
    engine = request[FRONTEND].engine
    deadline = time.monotonic() + convert(dict(request.query), FlushQuery).timeout
    while True:
        stats = await engine.stats()
        if not stats.running and not stats.waiting:
            break
        if time.monotonic() >= deadline:
            text = "Cache not flushed: requests are active. Set ?timeout=SECONDS to wait.\n"
            return web.Response(status=400, text=text)
        await asyncio.sleep(_POLL_SECONDS)
    engine.flush()
    return web.Response(text="Cache flushed.\n")


async def _abort(request: web.Request) -> web.Response:
    body = convert(await read_fields(request), AbortBody)
    if not (body.rid or body.abort_all):
        raise RequestError("give rid, or set abort_all.", "rid")
    abort(request, None if body.abort_all else body.rid)
    return web.Response()


async def _model_info(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    config = await asyncio.to_thread(read_json, frontend.base.folder / "config.json")
    return web.json_response(
        {
            **_model_names(request),
            "model_type": config.get("model_type"),
            "architectures": config.get("architectures"),
            "is_generation": True,
            "weight_version": "default",
            "preferred_sampling_params": None,
            "has_image_understanding": frontend.base.spec.vision is not None,
            "has_audio_understanding": False,
        }
    )


async def _server_info(request: web.Request) -> web.Response:
    """Every setting under manylora's name, and under SGLang's where that differs, and as vLLM's."""
    frontend = request[FRONTEND]
    options = request.app[OPTIONS]
    settings = frontend.settings
    info = frontend.engine.info
    flat: dict[str, Any] = {}
    for group in (settings, frontend.quotas, frontend.text, options, info):
        flat |= msgspec.structs.asdict(group)
    flat |= _model_names(request) | {
        "api_key": options.api_keys,
        "tp_size": settings.tp,
        "dp_size": settings.dp,
        "pp_size": 1,
        "context_length": info.max_model_len,
        "max_req_input_len": frontend.quotas.max_prompt_len or info.max_model_len - 1,
        "max_running_requests": info.max_num_seqs,
        "max_queued_requests": frontend.quotas.max_queued,
        "chunked_prefill_size": info.max_num_batched_tokens,
        "max_total_num_tokens": info.pool_tokens,
        "page_size": BLOCK_TOKENS,
        "mem_fraction_static": settings.memory_fraction,
        "disable_radix_cache": not settings.prefix_caching,
        "random_seed": settings.seed,
        "enable_lora": True,
        "incremental_streaming_output": options.incremental_streaming,
        "version": version("manylora"),
    }
    # Of an API key, show only whether there is one.
    flat |= {name: "***" if value else None for name, value in flat.items() if "key" in name}
    flat["vllm_config"] = vllm_config(frontend, options)
    if frontend.adapters.tenant is not None:
        # The caller is a tenant: a customer with its own key. The server's paths, addresses and
        # traffic are only for those who run it.
        hidden = {"model", "tokenizer", "image_hosts", *ServerOptions.__struct_fields__}
        return web.json_response({key: value for key, value in flat.items() if key not in hidden})
    stats = msgspec.structs.asdict(await frontend.engine.stats())
    del stats["adapters"]  # it has an entry for each adapter; /v1/adapters lists those
    return web.json_response(flat | {"internal_states": [stats]})


def _model_names(request: web.Request) -> dict[str, Any]:
    frontend = request[FRONTEND]
    return {
        "model_path": frontend.shown_path(frontend.settings.model),
        "served_model_name": frontend.names[0],
        "tokenizer_path": frontend.shown_path(frontend.text.tokenizer or frontend.settings.model),
    }


_route = partial(Route, format_error=sglang_error)
_broadcast = partial(_route, broadcast=True)  # a cluster sends these to every replica
ROUTES = [
    *adapters.ROUTES,
    _broadcast("GET", "/flush_cache", _flush, "control", "Drop the cached prefixes, once idle"),
    _broadcast("POST", "/flush_cache", _flush, "control", "Drop the cached prefixes, once idle"),
    _broadcast("POST", "/abort_request", _abort, "control", "End requests", AbortBody, always=True),
    _route("GET", "/model_info", _model_info, "api", "The base model, as SGLang describes it"),
    _route("GET", "/get_model_info", _model_info, "api", "The same as /model_info"),
    _route("GET", "/server_info", _server_info, "api", "The settings in force"),
    _route("GET", "/get_server_info", _server_info, "api", "The same as /server_info"),
]
