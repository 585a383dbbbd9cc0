"""`/v1/adapters`: list, create, replace and delete."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from manylora.adapters.registry.registry import Entry, Unread
from manylora.server.api.uploads import receive_upload
from manylora.server.bodies import Name, convert
from manylora.server.http import FRONTEND, json_list, json_response, printable, read_fields
from manylora.server.metrics.prometheus import pool_bytes
from manylora.server.metrics.traffic import TRAFFIC, Traffic, Usage
from manylora.server.routes import Route
from manylora.server.serving import load_adapter, unload_adapter
from manylora.spec.errors import AdapterNotFoundError
from manylora.spec.messages import Activity, Place, Stats


class _Put(msgspec.Struct, forbid_unknown_fields=True):  # or a misspelt pin would do nothing
    source: Name
    pinned: bool = False


async def _list(request: web.Request) -> web.Response:
    frontend, traffic = request.app[FRONTEND], request.app[TRAFFIC]
    engine = frontend.engine
    listing, places, stats = await asyncio.gather(
        frontend.registry.listing(), engine.places(), engine.stats()
    )
    pool = pool_bytes(stats, engine.info)
    return await json_list(
        (_card(each, places) | {"traffic": _traffic(each, traffic, stats)} for each in listing),
        base={"id": printable(frontend.names[0]), "traffic": _counts(traffic.base)},
        pool={"bytes": sum(pool.values()), **pool},
    )


async def _get(request: web.Request) -> web.Response:
    frontend, name = request.app[FRONTEND], request.match_info["name"]
    if (found := frontend.registry.get(name)) is None:
        raise AdapterNotFoundError(f"no adapter has the name {name!r:.300}.")
    return json_response(_card(found, await frontend.engine.places()))


async def _put(request: web.Request) -> web.Response:
    frontend, name = request.app[FRONTEND], request.match_info["name"]
    if request.content_type == "multipart/form-data":
        with frontend.registry.scratch() as folder:
            upload, pinned = await receive_upload(request, folder)
            entry = await load_adapter(request, name, upload, replace=True, pinned=pinned)
    else:
        body = convert(await read_fields(request), _Put)
        entry = await load_adapter(request, name, body.source, replace=True, pinned=body.pinned)
    return json_response(_card(entry, await frontend.engine.places()))


async def _delete(request: web.Request) -> web.Response:
    frontend, name = request.app[FRONTEND], request.match_info["name"]
    await unload_adapter(request, name)
    # A subfolder of --lora-dir keeps its name for as long as it exists.
    return json_response(
        {"id": name, "object": "adapter", "deleted": name not in frontend.registry}
    )


def _card(adapter: Entry | Unread, places: dict[str, Place]) -> dict[str, Any]:
    entry = adapter if isinstance(adapter, Entry) else None
    place = places.get(entry.digest) if entry else None
    return {
        "id": adapter.name,
        "object": "adapter",
        "source": printable(adapter.source),
        "created": adapter.created,
        "pinned": adapter.pinned,
        "digest": adapter.digest,
        "rank": adapter.rank,
        "bytes": place.bytes if place else None,
        "place": place.tier if place else "source",
    }


def _traffic(adapter: Entry | Unread, traffic: Traffic, stats: Stats) -> dict[str, int]:
    activity = stats.adapters.get(adapter.digest) if isinstance(adapter, Entry) else None
    counts = _counts(traffic.adapters.get(adapter.name))
    return counts | msgspec.structs.asdict(activity or Activity())


def _counts(usage: Usage | None) -> dict[str, int]:
    fields = "requests", "prompt_tokens", "generated_tokens"
    return {field: getattr(usage, field) if usage else 0 for field in fields}


_ONE = "/v1/adapters/{name:.+}"
ROUTES = [
    Route("GET", "/v1/adapters", _list, "api", "List the adapters, and the pool's use"),
    Route("GET", _ONE, _get, "api", "Describe an adapter"),
    Route("PUT", _ONE, _put, "admin", "Create or replace an adapter, also by multipart", _Put),
    Route("DELETE", _ONE, _delete, "admin", "Remove an adapter"),
]
