"""The one way in which the routes of all APIs generate, abort, load and unload.

A `Query` is one prompt with its sampling parameters and its adapter. A `Generation` is a request's
running sequences, which are its *choices*.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain

import msgspec
from aiohttp import web

from manylora.adapters.registry.editor import AdapterEditor
from manylora.adapters.registry.registry import Entry, Upload
from manylora.adapters.registry.view import AdapterView
from manylora.engine.front.round_robin import lane_of
from manylora.frontend.generation import Generation
from manylora.frontend.query import Chat, Query
from manylora.server.auth.lora_roots import LoraRoots
from manylora.server.hosting.ledger import LEDGER, Meter
from manylora.server.hosting.rates import TENANT_RATES
from manylora.server.http import FRONTEND, OPTIONS, WHOLE_FRONTEND
from manylora.server.metrics.counters import COUNTERS
from manylora.server.tracking.open_requests import OPEN_REQUESTS, RequestTracker
from manylora.server.tracking.request_log import LOG_ENTRY
from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas
from manylora.spec.sampling import MAX_N

logger = logging.getLogger("manylora")
LORA_ROOTS = web.AppKey("lora_roots", LoraRoots)
MAX_PROMPT_SIZE = 2**25  # characters or token ids of all prompts, times n
MAX_PROMPT_LOGPROBS = 2**23  # in one reply, which holds them in memory until it is sent
# The engine starts lower priorities first. Without --priority, those of requests have no effect.
_PRIORITY_SIGN = {"low_first": 1, "high_first": -1, None: 0}


@asynccontextmanager
async def generating(
    request: web.Request,
    queries: Sequence[Query],
    ids: Sequence[str] = (),
    members: Sequence[str] = (),
) -> AsyncIterator[Generation]:
    """`Frontend.stream`, with the server's quotas and limits, its usage, metrics and log.

    Each query's `priority` is as the client sent it. `ids` are for `abort` and the log: one for the
    whole request, or one for each query. If the queries use a merged adapter, `members` are the
    adapters that it was made of, and the request counts against those.
    """
    app = request.app
    frontend = request[FRONTEND]
    view = frontend.adapters
    log_entry = request[LOG_ENTRY]
    if ids:
        log_entry.id = ids[0]
    queries = check_queries(queries, frontend.quotas, app[OPTIONS].priority)
    names = _full_names(queries, members, view)
    tracker = RequestTracker(app[OPEN_REQUESTS], app[COUNTERS], queries, ids, names)
    tenant = view.tenant.id if view.tenant else None
    tracker.admit(frontend.quotas.max_queued, tenant)
    try:
        await app[OPEN_REQUESTS].starts.wait_for_turn(lane_of(tenant, chain.from_iterable(names)))
        async with frontend.stream(queries) as generation:
            check_prompt_logprobs(generation)
            tracker.follow(generation)
            meter = Meter(generation.choices, names, view, request.get(TENANT_RATES))
            with app[LEDGER].metering(meter):
                yield generation
    finally:
        log_entry.usage = tracker.close()


def _full_names(
    queries: Sequence[Query], members: Sequence[str], view: AdapterView
) -> list[list[str]]:
    """The adapters under which each query is counted. A mix's members of weight 0 are not.

    A *full* name includes its tenant's prefix `ID/`, which the tenant itself does not see.
    """
    used = [members or _names_in_use(query) for query in queries]
    full = {name: view.counted_name(name) for name in set().union(*used)}
    return [list(dict.fromkeys(full[name] for name in names)) for names in used]


def _names_in_use(query: Query) -> list[str]:
    if isinstance(query.adapter, dict):
        return [name for name, weight in query.adapter.items() if weight]
    return query.names


def abort(request: web.Request, id: str | None) -> None:
    """Finish the sequences that have this id, or all, with the reason "abort"."""
    for tracker in request.app[OPEN_REQUESTS].trackers:
        tracker.abort(id)


def editor(request: web.Request) -> AdapterEditor:
    """What changes adapters on behalf of this request's caller."""
    return AdapterEditor(request.app[WHOLE_FRONTEND].registry, request[FRONTEND].adapters)


async def load_adapter(
    request: web.Request,
    name: str,
    source: str | Upload,
    replace: bool = False,
    pinned: bool = False,
    shared: bool | None = None,
    fetched: bool = False,
) -> Entry:
    """Load an adapter for a client. A path outside `--lora-root` raises `web.HTTPForbidden`.

    Every tenant may use a `shared` name; None leaves the name's sharing as it is.
    `fetched` marks a name that `--fetch-adapters` adds, and that may be dropped again.
    """
    if request.app[OPTIONS].load_inplace and not fetched:
        replace = True
    if isinstance(source, str):
        editor(request).check_may_read_sources()  # before an error can tell which paths exist
        source = await asyncio.to_thread(request.app[LORA_ROOTS].confine, source)
    elif request[FRONTEND].adapters.tenant is not None:
        # A tokenizer runs in this process, so a tenant's could stall it, as with a slow regex.
        await request[FRONTEND].tokenizers.check_tenants_files(source.optional_files)
    entry = await editor(request).load(name, source, replace, pinned, shared, fetched)
    logger.info("Loaded adapter %r from %r", entry.name, entry.source)
    return entry


async def unload_adapter(request: web.Request, name: str) -> None:
    """Unload an adapter for a client, and drop its metrics."""
    await editor(request).remove(name)
    full_name = request[FRONTEND].adapters.own_name(name)
    request.app[COUNTERS].adapters.pop(full_name, None)
    logger.info("Unloaded adapter %r", full_name)


def check_prompt_count(count: int, quotas: Quotas) -> None:
    """Refuse a request with more prompts than `--max-prompts`."""
    _at_most("the number of prompts", count, quotas.max_prompts, "prompt", "--max-prompts")


def check_queries(
    queries: Sequence[Query], quotas: Quotas, priority_order: str | None = None
) -> list[Query]:
    """Refuse queries beyond the quotas. Return them with priorities as the engine takes them."""
    check_prompt_count(len(queries), quotas)
    sequences = 0
    prompt_size = 0
    for query in queries:
        sampling = query.sampling
        _at_most("n", sampling.n, quotas.max_n, "n", "--max-n")
        stops = len(sampling.stops)
        _at_most("the number of stops", stops, quotas.max_stops, "stop", "--max-stops")
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(sampling, name) or 0
            _at_most(name, count, quotas.max_logprobs, name, "--max-logprobs")
        if sampling.return_sampling_mask:  # the engine bounds the masks' size for each prompt
            what = "with return_sampling_mask, the number of prompts"
            _at_most(what, len(queries), 1, "return_sampling_mask")
        sequences += sampling.n
        if not isinstance(query.prompt, Chat):
            prompt_size += sampling.n * len(query.prompt)
    _at_most("prompts times n", sequences, max(MAX_N, quotas.max_prompts), "prompt")
    _at_most("the prompts' length times n", prompt_size, MAX_PROMPT_SIZE, "prompt")
    return [_with_engine_priority(query, priority_order) for query in queries]


def check_prompt_logprobs(generation: Generation) -> None:
    """Refuse a reply with too many prompt logprobs, which is known only after tokenizing."""
    count = 0
    for choice in generation.choices:
        sampling = choice.query.sampling
        if sampling.prompt_logprobs is not None:
            for_each_token = 1 + sampling.prompt_logprobs + len(sampling.logprob_token_ids)
            count += len(choice.prompt) * for_each_token
    what = "the prompts' tokens times n times logprobs"
    _at_most(what, count, MAX_PROMPT_LOGPROBS, "prompt_logprobs")


def _at_most(what: str, value: int, limit: int, param: str, flag: str = "") -> None:
    """Refuse a `value` above `limit`. The error names the field `param` and the limit's `flag`."""
    if value > limit:
        set_by = f" ({flag})" if flag else ""
        raise RequestError(f"{what} is {value}; the limit is {limit}{set_by}.", param)


def _with_engine_priority(query: Query, priority_order: str | None) -> Query:
    if query.priority == 0:
        return query
    if abs(query.priority) >= 2**63:
        raise RequestError("priority must fit in 64 bits.", "priority")
    priority = _PRIORITY_SIGN[priority_order] * query.priority
    return msgspec.structs.replace(query, priority=priority)
