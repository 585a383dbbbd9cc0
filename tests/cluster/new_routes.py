"""Routes that no release has, with paths, fields and replies of their own."""

import json
import os
from pathlib import Path

from aiohttp import web

from manylora.frontend.query import Query
from manylora.server.http import FRONTEND, json_response, read_fields
from manylora.server.routes import Route
from manylora.server.serving import generating, load_adapter, unload_adapter
from manylora.spec.sampling import Sampling

_SITECUSTOMIZE = """
import sys
if sys.orig_argv[1:4] == ["-m", "manylora", "serve"]:
    from manylora.server import app
    from tests.cluster import new_routes
    app.ROUTES += new_routes.ROUTES
"""


def python_path(folder):
    """A PYTHONPATH under which every `python -m manylora serve` has these routes."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(_SITECUSTOMIZE)
    paths = [folder / "site", Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(path) for path in paths if path)


async def rollout(request):
    body = await read_fields(request)
    sampling = Sampling(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    query = Query(body["ids"], sampling, body["policy"])
    async with generating(request, [query]) as generation:
        [result] = await generation.results()
    logprobs = {"token_logprobs": [each.logprob for each in result.logprobs]}
    return json_response({"choices": [{"token_ids": result.token_ids, "logprobs": logprobs}]})


async def add_policy(request):
    body = await read_fields(request)
    await load_adapter(request, body["policy"], body["folder"], replace=True)
    return web.Response(text=f"<loaded>{body['policy']}</loaded>")


async def drop_policy(request):
    await unload_adapter(request, request.match_info["policy"])
    return web.Response()


async def census(request):
    return json_response([each.name for each in await request[FRONTEND].adapters.listing()])


def by_replica(bodies):
    return json.dumps({replica: json.loads(body) for replica, body in bodies.items()}).encode()


ROUTES = [
    Route("POST", "/rollout", rollout, "api", "Generate", adapter_fields=("policy",)),
    Route("POST", "/policies", add_policy, "admin", "Load"),
    Route("DELETE", "/policies/{policy}", drop_policy, "admin", "Unload"),
    Route("POST", "/census", census, "control", "List", broadcast=True, join_replies=by_replica),
]
