"""vLLM's `/sleep`, `/wake_up` and `/is_sleeping`, with which a trainer shares the server's GPU.

Level 1 gives up the pool of KV and adapters, and moves the base weights to the host. Level 2 drops
those too. Level 0 only stops the engine. The modes are those of `pausing.py`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web

from manylora.server.api.trainers.arguments import read_arguments
from manylora.server.http import json_response
from manylora.server.routes import Route
from manylora.server.suspension import SUSPENSION, PauseMode
from manylora.spec.errors import RequestError

_TAGS = ("weights", "kv_cache", "scheduling")


class SleepQuery(msgspec.Struct):
    level: Annotated[int, msgspec.Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


class WakeQuery(msgspec.Struct):
    tags: frozenset[str] = frozenset()  # the parts to take back; none stands for all


async def _sleep(request: web.Request) -> web.Response:
    query = await read_arguments(request, SleepQuery)
    await request.app[SUSPENSION].sleep(query.mode, query.level)
    return json_response({"is_sleeping": True})


async def _wake_up(request: web.Request) -> web.Response:
    query = await read_arguments(request, WakeQuery, lists=("tags",))
    tags = query.tags or frozenset(_TAGS)
    if not tags.issubset(_TAGS):
        raise RequestError(f"each of tags must be one of {', '.join(_TAGS)}.", "tags")
    is_asleep = await request.app[SUSPENSION].wake("weights" in tags, "kv_cache" in tags)
    return json_response({"is_sleeping": is_asleep})


async def _is_sleeping(request: web.Request) -> web.Response:
    return json_response({"is_sleeping": request.app[SUSPENSION].is_asleep})


def _any_sleeps(replies: Mapping[str, bytes]) -> bytes:
    """A cluster's answer, from its replicas'."""
    sleeping = [msgspec.json.decode(reply)["is_sleeping"] for reply in replies.values()]
    return msgspec.json.encode({"is_sleeping": any(sleeping)})


_route = partial(Route, broadcast=True, join_replies=_any_sleeps)
ROUTES = [
    _route("POST", "/sleep", _sleep, "control", "Give up the device's memory"),
    _route("POST", "/wake_up", _wake_up, "control", "Take it back, and generate again"),
    _route("GET", "/is_sleeping", _is_sleeping, "api", "Whether the server is asleep"),
]
