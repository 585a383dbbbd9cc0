"""From `adapter_id` or `merged_adapters` to a name that the frontend knows."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from manylora.adapters.merging import Method
from manylora.adapters.registry.registry import Entry
from manylora.adapters.storage.sources import S3
from manylora.server.api.lorax.request import Parameters
from manylora.server.auth.lora_roots import LoraRoots
from manylora.server.http import FRONTEND, OPTIONS
from manylora.server.model_names import MAX_FETCHED, resolve
from manylora.server.serving import load_adapter, unload_adapter
from manylora.spec.errors import AdapterError, AdapterNotFoundError, RequestError

#: What `--fetch-adapters` has loaded; the one used last is last.
FETCHED = web.AppKey("fetched", dict[str, Entry])


@asynccontextmanager
async def selected(
    request: web.Request, given: Parameters
) -> AsyncIterator[tuple[str | None, list[str]]]:
    """The name to generate with, or None for the base model; and the adapters behind it."""
    merge = given.merged_adapters
    ids = merge.ids if merge else [given.adapter_id or request.app[OPTIONS].default_adapter or ""]
    found = [await _find(request, each, given.adapter_source) for each in ids]
    names = [name for name in found if name is not None]
    if merge is None or len(ids) == 1:
        yield found[0], names
        return
    if len(names) < len(ids):
        raise RequestError("merged_adapters takes adapters only, and not the base model.")
    strategy, election = merge.merge_strategy or "linear", merge.majority_sign_method or "total"
    density = 1.0 if strategy == "linear" else merge.density or 0.0
    method = Method(tuple(merge.weights), strategy, density, election)
    async with request.app[FRONTEND].registry.merged(names, method) as merged:
        yield merged, names


async def _find(request: web.Request, given: str, source: str | None) -> str | None:
    frontend, options, fetched = request.app[FRONTEND], request.app[OPTIONS], request.app[FETCHED]
    if given in fetched:
        fetched[given] = fetched.pop(given)
    try:
        return resolve(given, None, frontend.names, frontend.registry)
    except AdapterNotFoundError:
        if not options.fetch_adapters:
            raise
    if source == "pbase" or (source == "s3" and not given.startswith(S3)):
        raise RequestError("an adapter is fetched from a folder, the hub or a whole s3:// address.")
    # Whoever may generate gets here, so even on loopback a folder has to be in a root.
    path = await asyncio.to_thread(
        lambda: LoraRoots(options.lora_roots, required=True).confine(given)
    )
    try:
        fetched[given] = await load_adapter(request, given, path, fetched=True)
    except AdapterError:
        if given not in frontend.registry:  # else another request was first
            raise
    while len(fetched) > MAX_FETCHED:
        oldest = fetched.pop(next(iter(fetched)))
        if frontend.registry.get(oldest.name) is oldest:  # else an administrator has replaced it
            with suppress(AdapterNotFoundError):
                await unload_adapter(request, oldest.name)
    return given
