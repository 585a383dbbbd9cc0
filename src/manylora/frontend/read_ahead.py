"""Reads the adapters that are given at launch while the engine starts.

A bad one then fails the launch at once, and the others are ready when the engine is. They have to
be held in memory until then, so only the first are read. The rest are only looked for.
"""

import asyncio
from collections.abc import Mapping

from manylora.adapters.names.rules import naming_errors
from manylora.adapters.registry.loader import AlreadyRead
from manylora.adapters.storage.sources import S3, locate, pin
from manylora.frontend.base_model import Base

MAX_ADAPTERS = 64  # each may hold files open
MAX_BYTES = 2 * 2**30  # no further adapter is read once those before it take this much


async def read_ahead(base: Base, sources: Mapping[str, str]) -> dict[str, AlreadyRead]:
    """Return the adapters that were read, by name. Raises `AdapterError`.

    `sources` gives each name's folder, hub id or `s3://` prefix. Once the engine runs, the registry
    loads an `AlreadyRead` in place of that source, without reading its files again.
    """
    locations = {}
    for name, source in sources.items():
        if source.startswith(S3):  # the registry downloads it to a place where it is kept
            continue
        with naming_errors(name):
            locations[name] = await asyncio.to_thread(pin, source)
            await asyncio.to_thread(locate, locations[name])
    if not locations:
        return {}

    dtype = await asyncio.to_thread(base.engine_dtype)
    read: dict[str, AlreadyRead] = {}
    held_bytes = 0
    for name, location in locations.items():
        if len(read) >= MAX_ADAPTERS or held_bytes >= MAX_BYTES:
            break
        with naming_errors(name):
            adapter = await asyncio.to_thread(base.read_adapter, location, dtype)
        read[name] = AlreadyRead(sources[name], location, adapter)
        held_bytes += sum(tensor.nbytes for tensor in adapter.tensors())
    return read
