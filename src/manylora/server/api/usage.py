"""`/v1/usage`: requests and tokens by hour, tenant and adapter."""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from manylora.adapters.registry.view import AdapterView
from manylora.adapters.storage.records import (
    UsageCounts,
    UsageFilter,
    UsageKey,
    UsageRows,
    add_usage_row,
)
from manylora.server.bodies import convert
from manylora.server.hosting.ledger import HOUR, LEDGER
from manylora.server.http import FRONTEND, WHOLE_FRONTEND, send_json
from manylora.server.routes import Route
from manylora.spec.errors import RequestError

MAX_ROWS = 200_000
_LATEST = 2**40  # seconds; a time in milliseconds is beyond it


class UsageQuery(msgspec.Struct, forbid_unknown_fields=True):
    """An empty value is the same as none."""

    tenant: str = ""
    adapter: str = ""
    start: str = ""
    end: str = ""


async def read_usage(request: web.Request, wanted: UsageFilter) -> UsageRows:
    """The stored rows, with all that this server has counted up to now.

    An adapter's card uses this too, to count the traffic of a name that is split between adapters.
    """
    store = request.app[WHOLE_FRONTEND].registry.store
    await request.app[LEDGER].write(store)
    rows = await store.read_usage(wanted, MAX_ROWS + 1)
    if len(rows) > MAX_ROWS:
        raise RequestError(f"there are over {MAX_ROWS} rows. Narrow start and end, or the tenant.")
    return rows


async def _usage(request: web.Request) -> web.StreamResponse:
    """The *operator*, who has the admin key, sees all tenants' usage, and others only their own."""
    frontend = request[FRONTEND]
    view = frontend.adapters
    query = convert(dict(request.query), UsageQuery)
    tenant = query.tenant or None
    if not view.is_operator:
        own = view.tenant.id if view.tenant else ""
        if tenant not in (None, own):
            raise web.HTTPForbidden(text="only the admin key shows another tenant's usage.")
        tenant = own
    start = _unix_time(query.start, "start") if query.start else 0
    end = _unix_time(query.end, "end") if query.end else _LATEST
    rows = await read_usage(request, UsageFilter(start // HOUR * HOUR, end, tenant))
    adapter = "" if query.adapter in frontend.names else query.adapter or None
    data = await asyncio.to_thread(_as_listed, rows, view, adapter)
    return await send_json(request, {"object": "list", "data": iter(data)})


def _as_listed(rows: UsageRows, view: AdapterView, adapter: str | None) -> list[dict[str, Any]]:
    """The rows that the caller may see, under its names. An `adapter` of "" is the base model.

    A tenant's adapters are stored as `TENANT/NAME`, and it sees them without that prefix. A mix of
    adapters is counted under its members' names, with commas between them.
    """
    sums: UsageRows = {}
    for key, counts in rows.items():
        full_names = key.adapter.split(",")
        if view.tenant is not None:
            is_visible = key.tenant_uid == view.tenant.uid  # and not a former one with that id
        else:
            is_visible = all(map(view.owns, full_names))
        name = ",".join(map(view.short_name, full_names))
        if is_visible and adapter in (None, name, name.removeprefix(f"{key.tenant}/")):
            add_usage_row(sums, UsageKey(key.hour, key.tenant, "", name, ""), counts)
    return [
        {"hour": key.hour, "tenant": key.tenant or None, "adapter": key.adapter or None}
        | counts._asdict()
        for key, counts in sorted(sums.items())
    ]


def _unix_time(text: str, param: str) -> int:
    """Read seconds since 1970, or an ISO 8601 time, which is in UTC unless it says otherwise."""
    try:
        if text.replace(".", "", 1).isdecimal():
            seconds = float(text)
        else:
            time = datetime.fromisoformat(text)
            seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        seconds = -1
    if not 0 <= seconds <= _LATEST:
        raise RequestError(
            f"{param} is {text!r:.100}; give seconds since 1970, or a time like 2026-01-31T08:00Z.",
            param,
        )
    return int(seconds)


class _Reply(msgspec.Struct):
    data: list[dict[str, Any]]


def _latest_reply(bodies: Mapping[str, bytes]) -> bytes:
    """A cluster's answer: the replica's reply with the largest counts.

    Each replica writes its own counts and then reads everyone's, so the last to read has them all.
    """

    def total(body: bytes) -> int:
        rows = msgspec.json.decode(body, type=_Reply).data
        return sum(row[field] for row in rows for field in UsageCounts._fields)

    return max(bodies.values(), key=total)


ROUTES = [
    Route(
        "GET",
        "/v1/usage",
        _usage,
        "api",
        "Requests and tokens by hour, tenant and adapter",
        broadcast=True,
        join_replies=_latest_reply,
    )
]
