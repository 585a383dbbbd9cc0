"""vLLM's routes for loading adapters and resetting the cache, and the health probes."""

from importlib.metadata import version

import msgspec
from aiohttp import web

from manylora.server.bodies import Name, convert
from manylora.server.errors import ErrorFormatter, ErrorInfo, openai_error
from manylora.server.http import FRONTEND, json_response, read_fields
from manylora.server.routes import Route
from manylora.server.serving import load_adapter, unload_adapter

_VLLM_VERSION = "0.36.0"  # whose routes these follow


class VllmUnloadBody(msgspec.Struct):
    lora_name: Name
    lora_int_id: int | None = None  # no effect: the name decides


class VllmLoadBody(msgspec.Struct):
    lora_name: Name
    lora_path: Name
    load_inplace: bool = False  # whether it may replace an adapter of that name
    is_3d_lora_weight: bool = False  # no effect: the tensors tell their layout


async def _load(request: web.Request) -> web.Response:
    body = convert(await read_fields(request), VllmLoadBody)
    await load_adapter(request, body.lora_name, body.lora_path, body.load_inplace)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def _unload(request: web.Request) -> web.Response:
    body = convert(await read_fields(request), VllmUnloadBody)
    await unload_adapter(request, body.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _health(request: web.Request) -> web.Response:
    """Always a 200: the middleware answers 503 in its place while the server takes no requests."""
    return web.Response()


async def _version(request: web.Request) -> web.Response:
    """manylora's version. A server that was started for trainers puts vLLM's before it.

    TRL takes this number for vLLM's. Below 0.28 it does without the sampling mask, and trains on
    biased importance ratios. It asks only a server with processed log-probabilities.
    """
    own = version("manylora")
    if request[FRONTEND].settings.logprobs_mode == "processed_logprobs":
        return json_response({"version": f"{_VLLM_VERSION}+manylora.{own}"})
    return json_response({"version": own})


async def _reset_prefix_cache(request: web.Request) -> web.Response:
    """Drop the cached prefixes. It always succeeds, though the blocks of running requests stay.

    Those cannot be stale after a load, since prefixes are keyed by an adapter's content.
    """
    request[FRONTEND].engine.flush()
    return json_response({"success": True})


def _vllm_errors(not_found_param: str) -> ErrorFormatter:
    """Errors as vLLM's adapter routes write them. A 404 blames the field `not_found_param`."""

    def format_error(info: ErrorInfo) -> tuple[int, dict[str, object]]:
        if info.status == 400:
            info = msgspec.structs.replace(info, kind="InvalidUserInput")
        elif info.status == 404:
            info = msgspec.structs.replace(info, param=not_found_param)
        return openai_error(info)

    return format_error


ROUTES = [
    Route(
        "POST",
        "/v1/load_lora_adapter",
        _load,
        access="admin",
        summary="Load an adapter",
        body=VllmLoadBody,
        format_error=_vllm_errors("lora_path"),
    ),
    Route(
        "POST",
        "/v1/unload_lora_adapter",
        _unload,
        access="owner",
        summary="Unload an adapter",
        body=VllmUnloadBody,
        format_error=_vllm_errors("lora_name"),
    ),
    Route(
        "POST",
        "/reset_prefix_cache",
        _reset_prefix_cache,
        access="control",
        summary="Drop the cached prefixes",
        broadcast=True,
    ),
    Route("GET", "/version", _version, "api", "manylora's version"),
    *(
        Route("GET", path, _health, "open", "200 while the server takes requests, else 503")
        for path in ("/health", "/health_generate", "/ready")
    ),
]
