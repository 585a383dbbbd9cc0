"""vLLM's `/sleep`, `/wake_up` and `/is_sleeping`, with which a trainer shares the server's GPU.

Level 1 gives up the pool of KV and adapters, and moves the base weights to the host. Level 2 drops
those too. Level 0 only stops the engine. The modes are those of `pausing.py`.
"""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web

from manylora.server.api.trainers.pausing import wait_for_open_requests
from manylora.server.bodies import convert
from manylora.server.http import FRONTEND, json_response
from manylora.server.routes import Route
from manylora.server.serving import abort
from manylora.server.tracking.open_requests import OPEN_REQUESTS, PauseMode
from manylora.spec.errors import RequestError

logger = logging.getLogger("manylora")
_TAGS = ("weights", "kv_cache", "scheduling")


class SleepQuery(msgspec.Struct):
    level: Annotated[int, msgspec.Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


async def _sleep(request: web.Request) -> web.Response:
    query = convert(dict(request.query), SleepQuery)
    engine = request[FRONTEND].engine
    open_requests = request.app[OPEN_REQUESTS]
    is_stopped = engine.is_asleep or open_requests.pause_mode == "keep"
    if query.mode == "wait" and is_stopped and open_requests.trackers:
        raise web.HTTPConflict(text="requests stand still, so the mode wait would never end.")
    # From here until the engine wakes, new requests are refused, or in the mode "keep" they wait.
    open_requests.sleep_mode = query.mode
    if query.mode == "abort":
        abort(request, None)  # None stands for all open requests
    if query.mode != "keep":
        await wait_for_open_requests(open_requests)
    await engine.sleep(query.level)
    logger.info("Asleep at level %d, until POST /wake_up", query.level)
    return json_response({"is_sleeping": True})


async def _wake_up(request: web.Request) -> web.Response:
    """Take back what `tags` names, or everything. The engine runs again once nothing is missing.

    "kv_cache" is the pool. "scheduling" takes nothing back, so alone it ends only a level 0 sleep.
    """
    tags = request.query.getall("tags", _TAGS)
    if not set(tags) <= set(_TAGS):
        raise RequestError(f"each of tags must be one of {', '.join(_TAGS)}.", "tags")
    # It goes on if the client leaves, or the engine would be awake behind a server that refuses.
    await asyncio.shield(_wake(request, "weights" in tags, "kv_cache" in tags))
    return await _is_sleeping(request)


async def _wake(request: web.Request, weights: bool, pool: bool) -> None:
    engine = request[FRONTEND].engine
    await engine.wake(weights, pool)
    if not engine.is_asleep:
        request.app[OPEN_REQUESTS].sleep_mode = None
        logger.info("Awake")


async def _is_sleeping(request: web.Request) -> web.Response:
    return json_response({"is_sleeping": request[FRONTEND].engine.is_asleep})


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
