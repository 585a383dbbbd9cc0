"""A multipart body to an `Upload`, whose weights go straight to disk."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from manylora.adapters.formats.config import MAX_CONFIG_BYTES
from manylora.adapters.registry.registry import Upload
from manylora.adapters.storage.blobs import writing
from manylora.server.http import FRONTEND
from manylora.spec.errors import RequestError
from manylora.spec.settings import format_size

_CHUNK = 2**20
_PARTS = 'an upload has one part "config", one "weights" (safetensors), and at most one "pinned".'


async def receive_upload(request: web.Request, folder: Path) -> tuple[Upload, bool]:
    """Also whether it is to be pinned."""
    most = request.app[FRONTEND].quotas.max_upload_size
    limits = {"config": MAX_CONFIG_BYTES, "weights": most, "pinned": 16}
    parts: dict[str, bytes] = {}
    weights = folder / "weights"
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or part.name not in limits.keys() - parts:
                raise RequestError(_PARTS)
            name = str(part.name)
            parts[name] = b""
            async for chunk in _chunks(part, limits[name]):
                if name == "weights":
                    await asyncio.to_thread(_append, weights, chunk)
                else:
                    parts[name] += chunk
    except RequestError:
        raise
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:  # aiohttp's
        raise RequestError(f"the multipart body is malformed: {error!s:.300}") from error
    if "config" not in parts or not weights.exists():
        raise RequestError(_PARTS)
    if (pinned := parts.get("pinned", b"false").lower()) not in (b"true", b"false"):
        raise RequestError("pinned must be true or false.", "pinned")
    return Upload(parts["config"], weights), pinned == b"true"


async def _chunks(part: BodyPartReader, limit: int) -> AsyncIterator[bytes]:
    size = 0
    while not part.at_eof():
        size += len(chunk := await part.read_chunk(_CHUNK))
        if size > limit:
            text = f'the part "{part.name}" is larger than its limit of {format_size(limit)}.'
            raise web.HTTPRequestEntityTooLarge(limit, size, text=text)
        yield chunk


def _append(path: Path, chunk: bytes) -> None:
    with writing(), path.open("ab") as file:
        file.write(chunk)
