"""`/v1/tenants`: the admin creates, changes and deletes tenants and their keys."""

import logging
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web

from manylora.adapters.names.catalog import Catalog
from manylora.adapters.storage.records import Tenant, TenantLimits
from manylora.server.bodies import convert
from manylora.server.http import WHOLE_FRONTEND, json_response, read_fields
from manylora.server.metrics.counters import COUNTERS
from manylora.server.routes import Route

logger = logging.getLogger("manylora")


class TenantBody(msgspec.Struct, forbid_unknown_fields=True):
    """A field that is left out stays as it is."""

    limits: TenantLimits | None = None
    # The tenant's share of a busy engine, relative to other tenants'.
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1000)] | None = None


async def _list(request: web.Request) -> web.Response:
    registry = request.app[WHOLE_FRONTEND].registry
    cards = [_card(tenant, registry.catalog) for tenant in registry.tenants.listing()]
    return json_response({"object": "list", "data": cards})


async def _get(request: web.Request) -> web.Response:
    registry = request.app[WHOLE_FRONTEND].registry
    return json_response(_card(registry.tenants.get(request.match_info["id"]), registry.catalog))


async def _put(request: web.Request) -> web.Response:
    registry = request.app[WHOLE_FRONTEND].registry
    body = convert(await read_fields(request, may_be_empty=True), TenantBody)
    tenant = await registry.tenants.put(request.match_info["id"], body.limits, body.weight)
    if not registry.store.durable:
        logger.warning("Tenant %r will be lost at exit, as there is no --state-dir", tenant.id)
    return json_response(_card(tenant, registry.catalog))


async def _delete(request: web.Request) -> web.Response:
    id = request.match_info["id"]
    names = await request.app[WHOLE_FRONTEND].registry.tenants.remove(id)
    for name in names:
        request.app[COUNTERS].adapters.pop(name, None)
    logger.info("Deleted tenant %r and its %d adapters", id, len(names))
    return json_response({"id": id, "object": "tenant", "deleted": True, "adapters": names})


async def _add_key(request: web.Request) -> web.Response:
    id = request.match_info["id"]
    stored, key = await request.app[WHOLE_FRONTEND].registry.tenants.add_key(id)
    card = {"id": stored.id, "object": "key", "tenant": id, "created": stored.created, "key": key}
    response = json_response(card)
    response.headers["Cache-Control"] = "no-store"
    return response


async def _delete_key(request: web.Request) -> web.Response:
    key_id = request.match_info["key_id"]
    await request.app[WHOLE_FRONTEND].registry.tenants.remove_key(request.match_info["id"], key_id)
    return json_response({"id": key_id, "object": "key", "deleted": True})


def tenant_summary(tenant: Tenant, catalog: Catalog) -> dict[str, Any]:
    """What a tenant may know of itself. It gets this with the listing of its adapters."""
    return {
        "id": tenant.id,
        "limits": msgspec.structs.asdict(tenant.limits),
        "adapters": len(catalog.names_under(tenant.id)),
        "bytes": catalog.bytes_under(tenant.id),
    }


def _card(tenant: Tenant, catalog: Catalog) -> dict[str, Any]:
    return tenant_summary(tenant, catalog) | {
        "object": "tenant",
        "created": tenant.created,
        "weight": tenant.weight,
        "keys": [{"id": key.id, "created": key.created} for key in tenant.keys],
    }


_ONE = "/v1/tenants/{id}"
_route = partial(Route, access="tenants")
ROUTES = [
    _route("GET", "/v1/tenants", _list, summary="List the tenants"),
    _route("GET", _ONE, _get, summary="Describe a tenant"),
    _route("PUT", _ONE, _put, summary="Create or change a tenant", body=TenantBody),
    _route("DELETE", _ONE, _delete, summary="Delete a tenant, with its keys and adapters"),
    _route("POST", _ONE + "/keys", _add_key, summary="Make a key, which is shown only now"),
    _route("DELETE", _ONE + "/keys/{key_id}", _delete_key, summary="Revoke a key"),
]
