"""vLLM's own routes, and the probes."""

from importlib.metadata import version

import msgspec
from aiohttp import web

from manylora.server.bodies import Name, convert
from manylora.server.errors import ErrorFormatter, ErrorInfo, openai_error
from manylora.server.http import FRONTEND, json_response, read_fields
from manylora.server.routes import Route
from manylora.server.serving import load_adapter, unload_adapter


class _Unload(msgspec.Struct):
    lora_name: Name
    lora_int_id: int | None = None  # no effect: the name decides


class _Load(msgspec.Struct):
    lora_name: Name
    lora_path: Name
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # no effect: the tensors tell their layout


async def _load(request: web.Request) -> web.Response:
    body = convert(await read_fields(request), _Load)
    await load_adapter(request, body.lora_name, body.lora_path, body.load_inplace)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def _unload(request: web.Request) -> web.Response:
    body = convert(await read_fields(request), _Unload)
    await unload_adapter(request, body.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _health(request: web.Request) -> web.Response:
    return web.Response()


async def _version(request: web.Request) -> web.Response:
    return json_response({"version": version("manylora")})


async def _reset(request: web.Request) -> web.Response:
    request.app[FRONTEND].engine.flush()
    return web.Response()


def _errors(missing: str) -> ErrorFormatter:
    """`missing` is the field that a 404 is about."""

    def render(info: ErrorInfo) -> tuple[int, dict[str, object]]:
        changes = {400: {"kind": "InvalidUserInput"}, 404: {"param": missing}}
        return openai_error(msgspec.structs.replace(info, **changes.get(info.status, {})))

    return render


_NO_PATH, _NO_NAME = _errors("lora_path"), _errors("lora_name")
ROUTES = [
    Route("POST", "/v1/load_lora_adapter", _load, "admin", "Load an adapter", _Load, _NO_PATH),
    Route("POST", "/v1/unload_lora_adapter", _unload, "admin", "Unload one", _Unload, _NO_NAME),
    Route(
        "POST", "/reset_prefix_cache", _reset, "control", "Drop the cached prefixes", broadcast=True
    ),
    Route("GET", "/version", _version, "api", "manylora's version"),
    *(
        Route("GET", path, _health, "open", "200 while the server takes requests, else 503")
        for path in ("/health", "/health_generate", "/ready")
    ),
]
