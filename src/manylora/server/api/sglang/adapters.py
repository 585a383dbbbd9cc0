"""SGLang's routes for loading and unloading adapters."""

import asyncio
import binascii
import hashlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import msgspec
import safetensors
from aiohttp import web

from manylora.adapters.registry.loader import UPLOADED
from manylora.adapters.registry.registry import Upload
from manylora.server.bodies import Name, convert
from manylora.server.errors import ErrorInfo, error_info
from manylora.server.http import FRONTEND, json_response, printable, read_fields
from manylora.server.routes import Route
from manylora.server.serving import load_adapter, unload_adapter
from manylora.server.tracking.request_log import note_error
from manylora.spec.errors import ManyloraError, RequestError

_Change = Callable[[web.Request], Awaitable[None]]


class _Unload(msgspec.Struct):
    lora_name: Name


class _Load(_Unload):
    lora_path: Name
    pinned: bool = False


class _Tensors(_Unload):
    config_dict: dict[str, Any]
    serialized_named_tensors: Annotated[list[str], msgspec.Meta(min_length=1)]
    pinned: bool = False
    expected_checksums: dict[str, str] | None = None  # SHA-256 of each tensor's bytes


async def _load(request: web.Request) -> None:
    body = convert(await read_fields(request), _Load)
    await load_adapter(request, body.lora_name, body.lora_path, pinned=body.pinned)


async def _unload(request: web.Request) -> None:
    await unload_adapter(request, convert(await read_fields(request), _Unload).lora_name)


async def _load_tensors(request: web.Request) -> None:
    fields = await read_fields(request, upload=True)
    for name in ("load_format", "added_tokens_config"):
        if fields.get(name):
            raise RequestError(f"{name} is not supported; leave it out.", name)
    body = convert(fields, _Tensors)
    upload = Upload(msgspec.json.encode(body.config_dict), await asyncio.to_thread(_weights, body))
    await load_adapter(request, body.lora_name, upload, pinned=body.pinned)


def _weights(body: _Tensors) -> bytes:
    first, *others = body.serialized_named_tensors
    try:
        data = binascii.a2b_base64("".join(first.split()), strict_mode=True)
    except ValueError as error:
        raise RequestError(f"serialized_named_tensors is not base64: {error}.") from None
    if data[8:9] != b"{" or int.from_bytes(data[:8], "little") > len(data):
        raise RequestError(
            "serialized_named_tensors does not hold safetensors. A pickle can run code, so none "
            "is ever read: send [base64(safetensors.torch.save(tensors))]."
        )
    if any(other != first for other in others):
        raise RequestError("serialized_named_tensors takes one whole adapter, for all ranks.")
    if body.expected_checksums is not None:
        _verify(data, body.expected_checksums)
    return data


def _verify(data: bytes, expected: dict[str, str]) -> None:
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise RequestError(f"serialized_named_tensors is broken: {error!s:.300}.") from None
    found = {name: hashlib.sha256(tensor["data"]).hexdigest() for name, tensor in tensors}
    if wrong := found.items() ^ expected.items():
        raise RequestError(f"expected_checksums and the tensors differ at {min(wrong)[0]!r:.200}.")


async def _report(change: _Change, request: web.Request) -> web.Response:
    """SGLang has one status for all that is wrong with a request, and always lists the names."""
    status, reply = 200, {"success": True, "error_message": ""}
    try:
        await change(request)
    except ManyloraError as error:
        note_error(request, error)
        status, reply = _refusal(error_info(error))
    listing = await request.app[FRONTEND].registry.listing()
    loaded = await asyncio.to_thread(lambda: {each.name: _path(each.source) for each in listing})
    return json_response(reply | {"loaded_adapters": loaded}, status)


def _path(source: str) -> str:
    return "__tensor__" if source == UPLOADED else printable(source)


def _refusal(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    status = 400 if info.status == 404 else info.status
    return status, {"success": False, "error_message": info.message}


ROUTES = [
    Route("POST", path, partial(_report, change), "admin", summary, body, _refusal)
    for path, change, summary, body in (
        ("/load_lora_adapter", _load, "Load an adapter, as in SGLang", _Load),
        ("/load_lora_adapter_from_tensors", _load_tensors, "Load base64 safetensors", _Tensors),
        ("/unload_lora_adapter", _unload, "Unload an adapter, as in SGLang", _Unload),
    )
]
