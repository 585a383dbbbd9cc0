"""`/v1/adapters`: list, describe, create, replace and delete adapters.

An adapter is an `Entry` once this server has read its files, and `Unread` before. Its *digest* is
the hash of its content, and its *place* is the nearest of device, host and source that has it. The
*pool* is the device memory that adapters share with the KV cache.
"""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from manylora.adapters.registry.registry import Entry, Unread
from manylora.server.api.uploads import receive_upload
from manylora.server.bodies import Name, convert
from manylora.server.http import FRONTEND, json_list, json_response, printable, read_fields
from manylora.server.metrics.counters import COUNTERS, Usage
from manylora.server.metrics.prometheus import pool_bytes
from manylora.server.routes import Route
from manylora.server.serving import load_adapter, unload_adapter
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from manylora.spec.errors import AdapterNotFoundError
from manylora.spec.messages import Activity, Place, Stats


# Unknown fields are refused, or a misspelt `pinned` would do nothing.
class _Put(msgspec.Struct, forbid_unknown_fields=True):
    source: Name
    pinned: bool = False


async def _list(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    adapters, places, stats = await asyncio.gather(
        frontend.registry.listing(), frontend.engine.places(), frontend.engine.stats()
    )
    cards = (
        _card(adapter, places) | {"traffic": _traffic(request.app, adapter, stats)}
        for adapter in adapters
    )
    base_traffic = _usage_counts(request.app[COUNTERS].base)
    pool = pool_bytes(stats, frontend.engine.info)
    return await json_list(
        cards,
        base={"id": printable(frontend.names[0]), "traffic": base_traffic},
        pool={"bytes": sum(pool.values()), **pool},
    )


async def _get(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    name = request.match_info["name"]
    adapter = frontend.registry.get(name)
    if adapter is None:
        raise AdapterNotFoundError(f"no adapter has the name {name!r:.300}.")
    return json_response(_card(adapter, await frontend.engine.places()))


async def _put(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    name = request.match_info["name"]
    if request.content_type == "multipart/form-data":
        with frontend.registry.scratch() as folder:
            upload, pinned = await receive_upload(request, folder)
            entry = await load_adapter(request, name, upload, replace=True, pinned=pinned)
    else:
        body = convert(await read_fields(request), _Put)
        entry = await load_adapter(request, name, body.source, replace=True, pinned=body.pinned)
    return json_response(_card(entry, await frontend.engine.places()))


async def _delete(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    await unload_adapter(request, name)
    # A subfolder of --lora-dir keeps its name for as long as it exists.
    deleted = name not in request.app[FRONTEND].registry
    return json_response({"id": name, "object": "adapter", "deleted": deleted})


def _card(adapter: Entry | Unread, places: dict[str, Place]) -> dict[str, Any]:
    """An adapter as these routes describe it. `places` are the engine's, by digest."""
    place = places.get(adapter.digest) if isinstance(adapter, Entry) else None
    return {
        "id": adapter.name,
        "object": "adapter",
        "source": printable(adapter.source),
        "created": adapter.created,
        "pinned": adapter.pinned,
        "digest": adapter.digest,
        "rank": adapter.rank,
        "kind": adapter.kind,
        "bytes": place.bytes if place else None,
        "place": place.tier if place else "source",
    }


def _traffic(app: web.Application, adapter: Entry | Unread, stats: Stats) -> dict[str, int]:
    """An adapter's counts. Requests are counted by its name, and pool copies by its weights."""
    open_requests = app[OPEN_REQUESTS]
    activity = stats.adapters.get(adapter.digest) if isinstance(adapter, Entry) else None
    activity = activity or Activity()
    return _usage_counts(app[COUNTERS].adapters.get(adapter.name)) | {
        "running": open_requests.running_by_name[adapter.name],
        "waiting": open_requests.queue.waiting_by_name[adapter.name],
        "loads": activity.loads,
        "evictions": activity.evictions,
    }


def _usage_counts(usage: Usage | None) -> dict[str, int]:
    """None stands for an adapter that has had no request yet."""
    fields = ("requests", "prompt_tokens", "generated_tokens")
    return {field: getattr(usage, field) if usage else 0 for field in fields}


_ONE = "/v1/adapters/{name:.+}"
ROUTES = [
    Route("GET", "/v1/adapters", _list, "api", "List the adapters, and the pool's use"),
    Route("GET", _ONE, _get, "api", "Describe an adapter"),
    Route("PUT", _ONE, _put, "admin", "Create or replace an adapter, also by multipart", _Put),
    Route("DELETE", _ONE, _delete, "admin", "Remove an adapter"),
]
