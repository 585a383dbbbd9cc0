"""vLLM's `/pause`, `/resume` and `/is_paused`, which trainers call around a change of weights.

| Mode    | Open requests                        | New requests |
|---------|--------------------------------------|--------------|
| `abort` | end at once, with the reason "abort" | get a 503    |
| `wait`  | run to their end                     | get a 503    |
| `keep`  | stand still, and go on when resumed  | wait         |

In every mode, `/pause` answers once the engine has sent its last token. Adapters can be loaded and
unloaded meanwhile. No load needs a pause here: a request keeps the adapter that it began with.
"""

import asyncio
import logging
from collections.abc import Mapping

import msgspec
from aiohttp import web

from manylora.server.bodies import convert
from manylora.server.http import FRONTEND, json_response
from manylora.server.routes import Route
from manylora.server.serving import abort, resume
from manylora.server.tracking.open_requests import OPEN_REQUESTS, OpenRequests, PauseMode

logger = logging.getLogger("manylora")
_POLL_SECONDS = 0.01


class PauseQuery(msgspec.Struct):
    mode: PauseMode = "abort"
    #: Drop the cached prefixes. Requests that stand still keep their KV, which cannot go stale.
    clear_cache: bool = True


async def _pause(request: web.Request) -> web.Response:
    query = convert(dict(request.query), PauseQuery)
    engine = request[FRONTEND].engine
    open_requests = request.app[OPEN_REQUESTS]
    open_requests.pause_mode = query.mode
    logger.info("Paused in the mode %r, until POST /resume", query.mode)
    if query.mode == "abort":
        abort(request, None)
    elif query.mode == "wait":
        engine.set_paused(False)  # an earlier pause may have stopped the requests that must end
    if query.mode != "keep":
        await wait_for_open_requests(open_requests)
    engine.set_paused(True)
    if query.clear_cache:
        engine.flush()
    await engine.stats()  # commands are handled in order, so this waits for the engine to stop
    return json_response({"status": "paused"})


async def wait_for_open_requests(open_requests: OpenRequests) -> None:
    """Return once nothing generates. Raises a 409 if new requests are let in before that.

    `/pause` and `/sleep` call it in the modes `abort` and `wait`, once they keep new requests out.
    """
    while open_requests.refuses_new:
        if not any(tracker.is_generating for tracker in open_requests.trackers):
            return
        await asyncio.sleep(_POLL_SECONDS)
    raise web.HTTPConflict(
        text="the server let new requests in again before its open ones had ended."
    )


async def _resume(request: web.Request) -> web.Response:
    resume(request.app)
    logger.info("Resumed")
    return json_response({"status": "resumed"})


async def _is_paused(request: web.Request) -> web.Response:
    return json_response({"is_paused": request.app[OPEN_REQUESTS].pause_mode is not None})


def _all_are_paused(replies: Mapping[str, bytes]) -> bytes:
    """A cluster's answer, from its replicas'. One that started after the pause is not paused."""
    paused = [msgspec.json.decode(reply)["is_paused"] for reply in replies.values()]
    return msgspec.json.encode({"is_paused": all(paused)})


ROUTES = [
    Route("POST", "/pause", _pause, "control", "Stop generating", broadcast=True),
    Route("POST", "/resume", _resume, "control", "Generate again", broadcast=True),
    Route(
        "GET",
        "/is_paused",
        _is_paused,
        access="api",
        summary="Whether the server is paused",
        broadcast=True,
        join_replies=_all_are_paused,
    ),
]
