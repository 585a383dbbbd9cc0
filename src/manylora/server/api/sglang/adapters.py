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
from manylora.server.hosting.rates import RATE_LIMITER
from manylora.server.http import FRONTEND, json_response, printable, read_fields
from manylora.server.routes import Access, Route
from manylora.server.serving import load_adapter, unload_adapter
from manylora.server.tracking.request_log import note_error
from manylora.spec.errors import ManyloraError, RequestError

_Change = Callable[[web.Request], Awaitable[None]]  # loads or unloads what a request names


class _UnloadBody(msgspec.Struct):
    lora_name: Name


class _LoadBody(_UnloadBody):
    lora_path: Name
    pinned: bool = False
    load_inplace: bool = False  # as in vLLM, whose body prime-rl sends to this route


class _LoadTensorsBody(_UnloadBody):
    config_dict: dict[str, Any]
    serialized_named_tensors: Annotated[list[str], msgspec.Meta(min_length=1)]  # one for each rank
    pinned: bool = False
    expected_checksums: dict[str, str] | None = None  # SHA-256 of each tensor's bytes


async def _load(request: web.Request) -> None:
    body = convert(await read_fields(request), _LoadBody)
    await load_adapter(request, body.lora_name, body.lora_path, body.load_inplace, body.pinned)


async def _unload(request: web.Request) -> None:
    await unload_adapter(request, convert(await read_fields(request), _UnloadBody).lora_name)


async def _load_tensors(request: web.Request) -> None:
    with request.app[RATE_LIMITER].uploading(request[FRONTEND].adapters.tenant):
        await _load_fields(request, await read_fields(request, upload=True))


async def _load_fields(request: web.Request, fields: dict[str, Any]) -> None:
    for name in ("load_format", "added_tokens_config"):
        if fields.get(name):
            raise RequestError(f"{name} is not supported; leave it out.", name)
    body = convert(fields, _LoadTensorsBody)
    weights = await asyncio.to_thread(_decode_weights, body)
    upload = Upload(msgspec.json.encode(body.config_dict), weights)
    await load_adapter(request, body.lora_name, upload, pinned=body.pinned)


def _decode_weights(body: _LoadTensorsBody) -> bytes:
    """Return the safetensors file in a request. SGLang itself takes a pickle there."""
    first, *others = body.serialized_named_tensors
    try:
        data = binascii.a2b_base64("".join(first.split()), strict_mode=True)
    except ValueError as error:
        raise RequestError(f"serialized_named_tensors is not base64: {error}.") from None
    header_length = int.from_bytes(data[:8], "little")  # safetensors: a length, and then JSON
    if header_length > len(data) or data[8:9] != b"{":
        raise RequestError(
            "serialized_named_tensors does not hold safetensors. A pickle can run code, so none "
            "is ever read: send [base64(safetensors.torch.save(tensors))]."
        )
    if any(other != first for other in others):
        raise RequestError("serialized_named_tensors takes one whole adapter, for all ranks.")
    if body.expected_checksums is not None:
        _verify_checksums(data, body.expected_checksums)
    return data


def _verify_checksums(data: bytes, expected: dict[str, str]) -> None:
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise RequestError(f"serialized_named_tensors is broken: {error!s:.300}.") from None
    found = {name: hashlib.sha256(tensor["data"]).hexdigest() for name, tensor in tensors}
    differing = [name for name, _ in found.items() ^ expected.items()]
    if differing:
        raise RequestError(f"expected_checksums and the tensors differ at {min(differing)!r:.200}.")


async def _handle(change: _Change, request: web.Request) -> web.Response:
    """Make the change, and reply as SGLang does: with all loaded names, even after a failure."""
    status = 200
    reply = {"success": True, "error_message": ""}
    try:
        await change(request)
    except ManyloraError as error:
        note_error(request, error)
        status, reply = _refusal(error_info(error))
    listing = await request[FRONTEND].adapters.listing()
    loaded = await asyncio.to_thread(
        lambda: {each.name: _lora_path(each.source) for each in listing}
    )
    return json_response(reply | {"loaded_adapters": loaded}, status)


def _lora_path(source: str) -> str:
    """An adapter's source as SGLang shows it."""
    return "__tensor__" if source == UPLOADED else printable(source)


def _refusal(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    """The status and body of an error. SGLang answers an unknown name or path with a 400."""
    status = 400 if info.status == 404 else info.status
    return status, {"success": False, "error_message": info.message}


_CHANGES: tuple[tuple[str, _Change, Access, str, type], ...] = (
    ("/load_lora_adapter", _load, "admin", "Load an adapter, as in SGLang", _LoadBody),
    (
        "/load_lora_adapter_from_tensors",
        _load_tensors,
        "owner",
        "Load base64 safetensors",
        _LoadTensorsBody,
    ),
    ("/unload_lora_adapter", _unload, "owner", "Unload an adapter, as in SGLang", _UnloadBody),
)
ROUTES = [
    Route("POST", path, partial(_handle, change), access, summary, body, _refusal)
    for path, change, access, summary, body in _CHANGES
]
