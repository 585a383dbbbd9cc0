"""vLLM's `/pause`, `/resume` and `/is_paused`, which trainers call around a change of weights.

| Mode    | Open requests                        | New requests |
|---------|--------------------------------------|--------------|
| `abort` | end at once, with the reason "abort" | get a 503    |
| `wait`  | run to their end                     | get a 503    |
| `keep`  | stand still, and go on when resumed  | wait         |

In every mode, `/pause` answers once the engine has sent its last token. Adapters can be loaded and
unloaded meanwhile. No load needs a pause here: a request keeps the adapter that it began with.
"""

from collections.abc import Mapping

import msgspec
from aiohttp import web

from manylora.server.api.trainers.arguments import read_arguments
from manylora.server.http import json_response
from manylora.server.routes import Route
from manylora.server.suspension import SUSPENSION, PauseMode


class PauseQuery(msgspec.Struct):
    mode: PauseMode = "abort"
    #: Drop the cached prefixes. Requests that stand still keep their KV, which cannot go stale.
    clear_cache: bool = True
    #: vLLM's older way to ask for the mode `wait`. As there, it overrides `mode`.
    wait_for_inflight_requests: bool = False


async def _pause(request: web.Request) -> web.Response:
    query = await read_arguments(request, PauseQuery)
    mode = "wait" if query.wait_for_inflight_requests else query.mode
    await request.app[SUSPENSION].pause(mode, query.clear_cache)
    return json_response({"status": "paused"})


async def _resume(request: web.Request) -> web.Response:
    await request.app[SUSPENSION].resume()
    return json_response({"status": "resumed"})


async def _is_paused(request: web.Request) -> web.Response:
    return json_response({"is_paused": request.app[SUSPENSION].is_paused})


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
