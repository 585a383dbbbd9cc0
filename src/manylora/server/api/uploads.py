"""Receives the multipart body of an adapter's upload. Large parts go straight to disk."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from manylora.adapters.formats.config import MAX_CONFIG_BYTES
from manylora.adapters.storage.adapter_files import (
    DENSE_WEIGHTS,
    HEAD_FILES,
    MAX_TEXT_BYTES,
    NEW_EMBEDDINGS,
    OPTIONAL_FILES,
    TEXT_FILES,
)
from manylora.adapters.storage.blobs import writing
from manylora.adapters.storage.uploads import Upload
from manylora.server.http import FRONTEND
from manylora.spec.errors import NotAllowedError, RequestError
from manylora.spec.settings import format_size

_CHUNK_BYTES = 2**20
_SWITCHES = ("pinned", "shared")
_SMALL_PARTS = ("config", *_SWITCHES)  # which are kept in memory
_EXPECTED_PARTS = (
    'an upload has one part "config", one "weights" (safetensors), and at most one of each of '
    f"these: pinned, shared, {', '.join(OPTIONAL_FILES + HEAD_FILES)}."
)


@dataclass
class _SizeLimit:
    """The bytes that one or several parts may take together."""

    what: str
    limit: int
    used: int = 0

    def count(self, size: int) -> None:
        self.used += size
        if self.used > self.limit:
            text = f"the limit for {self.what} is {format_size(self.limit)}."
            raise web.HTTPRequestEntityTooLarge(self.limit, self.used, text=text)


async def receive_upload(request: web.Request, folder: Path) -> tuple[Upload, dict[str, bool]]:
    """Return the upload, whose files are written to `folder`, and its `pinned` and `shared`.

    These ask to keep the adapter on the device, and to let every tenant use it. The dict has only
    those that the client sent.
    """
    tenant = request[FRONTEND].adapters.tenant
    max_bytes = tenant.limits.max_bytes if tenant else None
    received = 0
    limits = _size_limits(request[FRONTEND].quotas.max_upload_size)
    in_memory: dict[str, bytes] = {}
    on_disk: dict[str, Path] = {}
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or part.name not in limits:
                raise RequestError(_EXPECTED_PARTS)
            name = str(part.name)
            chunks = _read_chunks(part, limits.pop(name))  # so a repeated name is unknown
            if name in _SMALL_PARTS:
                in_memory[name] = b"".join([chunk async for chunk in chunks])
            else:
                on_disk[name] = folder / f"part-{len(on_disk)}"
                async for chunk in chunks:
                    received += len(chunk)
                    if max_bytes is not None and received > max_bytes:
                        raise NotAllowedError(f"the upload is over the max_bytes of {max_bytes}.")
                    await asyncio.to_thread(_append, on_disk[name], chunk)
    except RequestError:  # it is a `ValueError` too, and must keep its own message
        raise
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:  # aiohttp's
        raise RequestError(f"the multipart body is malformed: {error!s:.300}") from error
    if "config" not in in_memory or "weights" not in on_disk:
        raise RequestError(_EXPECTED_PARTS)
    switches = {name: _switch(name, in_memory[name]) for name in _SWITCHES if name in in_memory}
    weights = on_disk.pop("weights")
    return Upload(in_memory["config"], weights, optional_files=on_disk), switches


def _switch(name: str, text: bytes) -> bool:
    if text.lower() not in (b"true", b"false"):
        raise RequestError(f"{name} must be true or false.", name)
    return text.lower() == b"true"


def _size_limits(max_upload_size: int) -> dict[str, _SizeLimit]:
    """The limit that each part counts against, by the part's name."""
    tensors = _SizeLimit("the weights (--max-upload-size)", max_upload_size)
    text = _SizeLimit("the tokenizer's and the templates' files together", MAX_TEXT_BYTES)
    return {
        "config": _SizeLimit('the part "config"', MAX_CONFIG_BYTES),
        **{name: _SizeLimit(f'the part "{name}"', 16) for name in _SWITCHES},
        "weights": tensors,
        NEW_EMBEDDINGS: tensors,
        **dict.fromkeys(TEXT_FILES, text),
        **{name: tensors if name.endswith(DENSE_WEIGHTS) else text for name in HEAD_FILES},
    }


async def _read_chunks(part: BodyPartReader, limit: _SizeLimit) -> AsyncIterator[bytes]:
    """Yield a part's content. An empty part gives one empty chunk, so that its file is made."""
    while True:
        chunk = await part.read_chunk(_CHUNK_BYTES)
        limit.count(len(chunk))
        yield chunk
        if part.at_eof():
            return


def _append(path: Path, chunk: bytes) -> None:
    with writing(), path.open("ab") as file:
        file.write(chunk)
