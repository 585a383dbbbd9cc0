"""The one way in which every dialect generates, aborts, loads and unloads."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

import msgspec
from aiohttp import web

from manylora.adapters.registry.registry import Entry, Upload
from manylora.frontend.generation import Generation
from manylora.frontend.query import Chat, Query
from manylora.server.auth.access import is_relay
from manylora.server.auth.lora_roots import LoraRoots
from manylora.server.http import FRONTEND, OPTIONS
from manylora.server.metrics.traffic import FLIGHT, TRAFFIC, Flight
from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas
from manylora.spec.sampling import MAX_N

logger = logging.getLogger("manylora")
LORA_ROOTS = web.AppKey("roots", LoraRoots)
MAX_PROMPT_SIZE = 2**25  # characters or token ids of all prompts, times n
MAX_SCORES = 2**23  # logprobs of prompts in one reply; each is an object, made on the event loop


@asynccontextmanager
async def generating(
    request: web.Request,
    queries: Sequence[Query],
    ids: Sequence[str] = (),
    members: Sequence[str] = (),
) -> AsyncIterator[Generation]:
    """`Frontend.stream` under the server's rules. Each `priority` is as the client sent it.

    `ids` are for `abort` and the log: one for the whole request, or one for each query.
    The metrics and the log name `members`, if given, in place of the queries' adapters.
    """
    frontend, traffic = request.app[FRONTEND], request.app[TRAFFIC]
    queries = admitted(queries, frontend.quotas, request.app[OPTIONS].priority)
    limit = frontend.quotas.max_queued
    # An empty queue takes any request, or a large one could be told to retry for ever.
    if traffic.queued and traffic.queued + sum(query.sampling.n for query in queries) > limit:
        raise web.HTTPTooManyRequests(
            text=f"{traffic.queued} sequences are waiting, and the limit is {limit} "
            "(--max-queued). Try again shortly.",
            headers={"Retry-After": "1"},
        )
    request[FLIGHT] = flight = Flight(traffic, queries, ids, members)
    with closing(flight):
        async with frontend.stream(queries) as generation:
            check_scores(generation)
            flight.follow(generation)
            yield generation


def abort(request: web.Request, id: str | None) -> None:
    """Finish the sequences that have this id, or all, with the reason "abort"."""
    for flight in request.app[TRAFFIC].flights:
        flight.abort(id)


async def load_adapter(
    request: web.Request,
    name: str,
    source: str | Upload,
    replace: bool = False,
    pinned: bool = False,
    fetched: bool = False,
) -> Entry:
    """A path outside `--lora-root` raises `web.HTTPForbidden`."""
    if isinstance(source, str) and not is_relay(request):
        source = await asyncio.to_thread(request.app[LORA_ROOTS].confine, source)
    entry = await request.app[FRONTEND].registry.load(name, source, replace, pinned, fetched)
    logger.info("Loaded adapter %r from %r", name, entry.source)
    return entry


async def unload_adapter(request: web.Request, name: str) -> None:
    await request.app[FRONTEND].unload(name)
    request.app[TRAFFIC].adapters.pop(name, None)
    logger.info("Unloaded adapter %r", name)


def check_prompt_count(count: int, quotas: Quotas) -> None:
    """Call it before making a query of each: a body has room for millions."""
    _at_most("the number of prompts", count, quotas.max_prompts, "prompt", "--max-prompts")


def admitted(queries: Sequence[Query], quotas: Quotas, order: str | None = None) -> list[Query]:
    """The queries, if within the quotas, with their priorities as the engine takes them."""
    check_prompt_count(len(queries), quotas)
    for sampling in (query.sampling for query in queries):
        _at_most("n", sampling.n, quotas.max_n, "n", "--max-n")
        _at_most(
            "the number of stops", len(sampling.stops), quotas.max_stops, "stop", "--max-stops"
        )
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(sampling, name) or 0
            _at_most(name, count, quotas.max_logprobs, name, "--max-logprobs")
    most = max(MAX_N, quotas.max_prompts)
    _at_most("prompts times n", sum(query.sampling.n for query in queries), most, "prompt")
    size = sum(q.sampling.n * len(q.prompt) for q in queries if not isinstance(q.prompt, Chat))
    _at_most("the prompts' length times n", size, MAX_PROMPT_SIZE, "prompt")
    return _prioritized(queries, order)


def check_scores(generation: Generation) -> None:
    """Only now are the prompts tokens."""
    count = sum(
        len(choice.prompt) * (1 + asked.prompt_logprobs + len(asked.logprob_token_ids))
        for choice in generation.choices
        if (asked := choice.query.sampling).prompt_logprobs is not None
    )
    _at_most("the prompts' tokens times n times logprobs", count, MAX_SCORES, "prompt_logprobs")


def _at_most(what: str, value: int, limit: int, param: str, flag: str = "") -> None:
    if value > limit:
        raise RequestError(
            f"{what} is {value}; the limit is {limit}{flag and f' ({flag})'}.", param
        )


def _prioritized(queries: Sequence[Query], order: str | None) -> list[Query]:
    sign = {"low_first": 1, "high_first": -1, None: 0}[order]
    if any(abs(query.priority) >= 2**63 for query in queries):
        raise RequestError("priority must fit in 64 bits.", "priority")
    return [
        msgspec.structs.replace(query, priority=sign * query.priority) if query.priority else query
        for query in queries
    ]
