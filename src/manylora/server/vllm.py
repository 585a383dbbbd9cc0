"""vLLM's routes for loading and unloading adapters."""

import logging
from typing import Annotated

import msgspec
from aiohttp import web

from manylora.adapters.blobs import StorageError
from manylora.server.access import require_admin
from manylora.server.bodies import convert
from manylora.server.http import FRONTEND, json_response, read_fields
from manylora.server.openai.errors import error_body
from manylora.spec.errors import AdapterError, AdapterNotFoundError

logger = logging.getLogger("manylora")
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class _Unload(msgspec.Struct):
    lora_name: _Text


class _Load(_Unload):
    lora_path: _Text
    load_inplace: bool = False


def add_routes(app: web.Application) -> None:
    app.router.add_post("/v1/load_lora_adapter", _load)
    app.router.add_post("/v1/unload_lora_adapter", _unload)


async def _load(request: web.Request) -> web.Response:
    require_admin(request)
    body = convert(await read_fields(request), _Load)
    try:
        await request.app[FRONTEND].load(body.lora_name, body.lora_path, body.load_inplace)
    except AdapterError as error:
        return _refusal(error, "lora_path")
    logger.info("Loaded adapter %r from %r", body.lora_name, body.lora_path)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def _unload(request: web.Request) -> web.Response:
    require_admin(request)
    body = convert(await read_fields(request), _Unload)
    try:
        await request.app[FRONTEND].unload(body.lora_name)
    except AdapterError as error:
        return _refusal(error, "lora_name")
    logger.info("Unloaded adapter %r", body.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _refusal(error: AdapterError, missing: str) -> web.Response:
    if isinstance(error, StorageError):  # the server's fault, and not the user's input
        raise error
    if isinstance(error, AdapterNotFoundError):
        return json_response(error_body(404, "NotFoundError", str(error), missing), 404)
    return json_response(error_body(400, "InvalidUserInput", str(error)), 400)
