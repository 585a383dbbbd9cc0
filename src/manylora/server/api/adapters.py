"""`/v1/adapters`: list, describe, create, replace, roll back, split and delete adapters.

The *pool* is the device memory that adapters share with the KV cache. A *split* is a name that
divides its traffic between *arms*, which are adapters. The *view* has the adapters that the caller
may see, and an adapter's *place* says whether it is on the device, in host memory or at its source.
"""

import asyncio
import logging

import msgspec
from aiohttp import web

from manylora.adapters.names.rules import unknown_name
from manylora.adapters.registry.registry import Entry
from manylora.server.api.adapter_cards import Cards, usage_counts
from manylora.server.api.tenants import tenant_summary
from manylora.server.api.uploads import receive_upload
from manylora.server.bodies import Name, convert
from manylora.server.hosting.rates import RATE_LIMITER
from manylora.server.http import (
    FRONTEND,
    WHOLE_FRONTEND,
    json_list,
    json_response,
    printable,
    read_fields,
)
from manylora.server.metrics.counters import COUNTERS
from manylora.server.metrics.prometheus import pool_bytes
from manylora.server.routes import Route
from manylora.server.serving import editor, load_adapter, unload_adapter
from manylora.spec.errors import AdapterNotFoundError, RequestError

logger = logging.getLogger("manylora")


# Unknown fields are refused, or a misspelt `pinned` would do nothing.
class _Put(msgspec.Struct, forbid_unknown_fields=True):
    """It has one of `source`, `version` and `split`, or only `shared`."""

    source: Name | None = None
    version: Name | None = None  # the digest to roll back to
    split: dict[str, float] | None = None  # the weight of each arm, by its model name
    # Whether the adapter stays on the device. None: a load is not pinned, and a rollback stays as
    # it is.
    pinned: bool | None = None
    shared: bool | None = None  # whether every tenant may use the name; None: as it is


async def _list(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    view = frontend.adapters
    adapters, places, stats = await asyncio.gather(
        view.listing(), frontend.engine.places(), frontend.engine.stats()
    )
    cards = Cards(request, view, places)
    listed = (cards.listed(adapter, stats) for adapter in adapters)
    base_name = printable(frontend.names[0])
    if view.tenant is not None:  # the base model's traffic and the pool would tell of the others
        summary = tenant_summary(view.tenant, request.app[WHOLE_FRONTEND].registry.catalog)
        base = {"id": base_name, "traffic": None}
        return await json_list(listed, base=base, pool=None, tenant=summary)
    pool = pool_bytes(stats, frontend.engine.info)
    return await json_list(
        listed,
        base={"id": base_name, "traffic": usage_counts(request.app[COUNTERS].base)},
        pool={"bytes": sum(pool.values()), **pool},
        tenant=None,
    )


async def _get(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    name = request.match_info["name"]
    cards = Cards(request, frontend.adapters, await frontend.engine.places())
    adapter = frontend.adapters.get(name)
    if adapter is None:
        raise AdapterNotFoundError(f"no adapter has the name {name!r:.300}.")
    return json_response(await cards.detailed(adapter))


async def _put(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    entry: Entry | None
    if request.content_type == "multipart/form-data":
        entry = await _upload(request, name)
    else:
        entry = await _change(request, name, convert(await read_fields(request), _Put))
    frontend = request[FRONTEND]
    view = frontend.adapters
    cards = Cards(request, view, await frontend.engine.places())
    # The reply to a load describes that very load, whatever has replaced it since.
    adapter = view.get(name) if entry is None else view.shown(entry, name)
    if adapter is None:
        raise unknown_name(name)
    return json_response(await cards.detailed(adapter))


async def _upload(request: web.Request, name: str) -> Entry:
    """Load the files of a multipart body, replacing any adapter that has this name."""
    editor(request).check_may_load(name)
    with (
        request.app[RATE_LIMITER].uploading(request[FRONTEND].adapters.tenant),
        request.app[WHOLE_FRONTEND].registry.scratch() as folder,
    ):
        upload, switches = await receive_upload(request, folder)
        pinned = switches.get("pinned", False)
        return await load_adapter(request, name, upload, True, pinned, switches.get("shared"))


async def _change(request: web.Request, name: str, body: _Put) -> Entry | None:
    """Do what a JSON body asks for. Returns the new entry if that is a load."""
    given = [each for each in (body.source, body.version, body.split) if each is not None]
    if len(given) > 1 or (not given and body.shared is None):
        raise RequestError("give one of source, version and split.", "source")
    if body.source is not None:
        pinned = bool(body.pinned)
        return await load_adapter(request, name, body.source, True, pinned, body.shared)
    full_name = request[FRONTEND].adapters.own_name(name)
    if body.version is not None:
        await editor(request).roll_back(name, body.version, body.pinned, body.shared)
        logger.info("Rolled adapter %r back to %.64r", full_name, body.version)
    elif body.pinned is not None:
        raise RequestError("pinned goes with a source or a version.", "pinned")
    elif body.split is not None:
        await editor(request).split(name, body.split, body.shared)
        logger.info("Split %r between %d arms", full_name, len(body.split))
    else:
        await editor(request).share(name, bool(body.shared))
    return None


async def _delete(request: web.Request) -> web.Response:
    """Delete a name with all its versions, or with `NAME@DIGEST` one earlier version."""
    name = request.match_info["name"]
    await unload_adapter(request, name)
    # A subfolder of --lora-dir keeps its name for as long as it exists.
    view = request[FRONTEND].adapters
    remains = view.find(name)
    deleted = remains is None or not view.owns(remains.name)
    return json_response({"id": name, "object": "adapter", "deleted": deleted})


_ONE = "/v1/adapters/{name:.+}"
ROUTES = [
    Route("GET", "/v1/adapters", _list, "api", "List the adapters, and the pool's use"),
    Route("GET", _ONE, _get, "api", "Describe an adapter and its versions"),
    Route("PUT", _ONE, _put, "owner", "Load, upload (multipart), roll back or split", _Put),
    Route("DELETE", _ONE, _delete, "owner", "Remove an adapter, or one earlier version"),
]
