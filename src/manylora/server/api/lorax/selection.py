"""From LoRAX's `adapter_id` or `merged_adapters` to a name that the frontend knows.

With `--fetch-adapters`, an id that is not loaded is *fetched*: loaded from the hub, S3 or a folder
on first use, as LoRAX does.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from manylora.adapters.merging import Method
from manylora.adapters.registry.registry import Entry
from manylora.adapters.storage.sources import S3
from manylora.server.api.lorax.request import MergedAdapters, Parameters
from manylora.server.auth.lora_roots import LoraRoots
from manylora.server.http import FRONTEND, OPTIONS
from manylora.server.model_names import MAX_FETCHED, resolve
from manylora.server.serving import load_adapter, unload_adapter
from manylora.spec.errors import AdapterError, AdapterNotFoundError, ConflictError, RequestError

#: The fetched adapters by name, from the least to the most recently used.
FETCHED = web.AppKey("fetched", dict[str, Entry])


@asynccontextmanager
async def selected(
    request: web.Request, parameters: Parameters
) -> AsyncIterator[tuple[str | None, list[str]]]:
    """Yield the name to generate with (None for the base model), and the adapters behind it.

    A merge has a temporary name, which is valid until the block ends.
    """
    merge = parameters.merged_adapters
    ids = [parameters.adapter_id or default_adapter(request)] if merge is None else merge.ids
    names = [await _resolve_or_fetch(request, each, parameters.adapter_source) for each in ids]
    members = [name for name in names if name is not None]
    if merge is None or len(ids) == 1:  # LoRAX ignores the weight of a single id
        yield names[0], members
        return
    if len(members) < len(ids):
        raise RequestError("merged_adapters takes adapters only, and not the base model.")
    async with request[FRONTEND].adapters.merged(members, _merge_method(merge)) as merged_name:
        yield merged_name, members


def default_adapter(request: web.Request) -> str:
    """`--default-adapter`, or "" for the base model.

    A tenant that cannot use that adapter gets a 404 here, since the usual one would tell its name.
    """
    name = request.app[OPTIONS].default_adapter or ""
    view = request[FRONTEND].adapters
    if name and view.tenant is not None and name not in view:
        raise AdapterNotFoundError("the server's default adapter is not shared. Name an adapter.")
    return name


def _merge_method(merge: MergedAdapters) -> Method:
    """How to merge, with LoRAX's defaults."""
    strategy = merge.merge_strategy or "linear"
    election = merge.majority_sign_method or "total"
    density = merge.density or 0.0  # at 0, every strategy but "linear" keeps nothing
    if strategy == "linear":
        density = 1.0  # it drops nothing, so merges that differ only in density are the same
    return Method(tuple(merge.weights), strategy, density, election)


async def _resolve_or_fetch(
    request: web.Request, adapter_id: str, source: str | None
) -> str | None:
    """The loaded adapter's name for an id, or None for the base model."""
    frontend = request[FRONTEND]
    fetched = request.app[FETCHED]
    # Fetching reads the server's folders and uses its credentials, which no tenant may.
    may_fetch = request.app[OPTIONS].fetch_adapters and frontend.adapters.tenant is None
    if may_fetch and adapter_id in fetched:
        fetched[adapter_id] = fetched.pop(adapter_id)  # now the most recently used
    try:
        return resolve(adapter_id, None, frontend.names, frontend.adapters)
    except AdapterNotFoundError:
        if not may_fetch:
            raise
    await _fetch(request, adapter_id, source)
    await _unload_least_recent(request)
    return adapter_id


async def _fetch(request: web.Request, adapter_id: str, source: str | None) -> None:
    """Load an adapter from the place that its id names, with that id as its name.

    `source` is LoRAX's `adapter_source`. It serves only to refuse what cannot be fetched here:
    Predibase's store ("pbase"), and an S3 key without its bucket.
    """
    if source == "pbase" or (source == "s3" and not adapter_id.startswith(S3)):
        raise RequestError("an adapter is fetched from a folder, the hub or a whole s3:// address.")

    def confine() -> str:
        # Whoever may generate gets here, so even on loopback a folder has to be in a --lora-root.
        reason = "--fetch-adapters lets whoever may generate load an adapter"
        return LoraRoots(request.app[OPTIONS].lora_roots, reason).confine(adapter_id)

    location = await asyncio.to_thread(confine)
    try:
        entry = await load_adapter(request, adapter_id, location, fetched=True)
        request.app[FETCHED][adapter_id] = entry
    except AdapterError:
        # If the name is there now, another request fetched it first, and all is well.
        if adapter_id not in request[FRONTEND].adapters:
            raise


async def _unload_least_recent(request: web.Request) -> None:
    """Keep `MAX_FETCHED` fetched adapters at most."""
    fetched = request.app[FETCHED]
    while len(fetched) > MAX_FETCHED:
        oldest = fetched.pop(next(iter(fetched)))
        # An adapter that an administrator has put under the same name stays.
        if _is_still_loaded(request, oldest):
            with suppress(AdapterNotFoundError, ConflictError):
                await unload_adapter(request, oldest.name)


def _is_still_loaded(request: web.Request, fetched: Entry) -> bool:
    present = request[FRONTEND].adapters.get(fetched.name)
    return isinstance(present, Entry) and present.version == fetched.version
