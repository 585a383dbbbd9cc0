"""The one way in which every dialect generates, aborts, loads and unloads."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from manylora.adapters.registry import Entry, Upload
from manylora.frontend.generation import Generation
from manylora.frontend.query import Chat, Query
from manylora.server.http import FRONTEND, OPTIONS
from manylora.server.roots import Roots
from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

logger = logging.getLogger("manylora")
ROOTS = web.AppKey("roots", Roots)
MAX_SEQUENCES = 4096  # prompts times n, unless the quota for either is higher
MAX_PROMPT_SIZE = 2**25  # characters or token ids of all prompts, times n


@asynccontextmanager
async def generating(
    request: web.Request, queries: Sequence[Query], ids: Sequence[str] = ()
) -> AsyncIterator[Generation]:
    """`Frontend.stream` under the server's rules. Each `priority` is as the client sent it.

    `ids` are for `abort` and the log: one for the whole request, or one for each query.
    """
    frontend = request.app[FRONTEND]
    _check_quotas(queries, frontend.quotas)
    async with frontend.stream(_prioritized(queries, request.app[OPTIONS].priority)) as generation:
        yield generation


async def load_adapter(
    request: web.Request,
    name: str,
    source: str | Upload,
    replace: bool = False,
    pinned: bool = False,
) -> Entry:
    """A path outside `--lora-root` raises `web.HTTPForbidden`."""
    if isinstance(source, str):
        source = await asyncio.to_thread(request.app[ROOTS].confine, source)
    entry = await request.app[FRONTEND].registry.load(name, source, replace, pinned)
    logger.info("Loaded adapter %r from %r", name, entry.source)
    return entry


async def unload_adapter(request: web.Request, name: str) -> None:
    await request.app[FRONTEND].unload(name)
    logger.info("Unloaded adapter %r", name)


def check_prompt_count(count: int, quotas: Quotas) -> None:
    """Call it before making a query of each: a body has room for millions."""
    _at_most("the number of prompts", count, quotas.max_prompts, "prompt", "--max-prompts")


def _check_quotas(queries: Sequence[Query], quotas: Quotas) -> None:
    check_prompt_count(len(queries), quotas)
    for sampling in (query.sampling for query in queries):
        _at_most("n", sampling.n, quotas.max_n, "n", "--max-n")
        _at_most(
            "the number of stops", len(sampling.stops), quotas.max_stops, "stop", "--max-stops"
        )
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(sampling, name) or 0
            _at_most(name, count, quotas.max_logprobs, name, "--max-logprobs")
    most = max(MAX_SEQUENCES, quotas.max_prompts, quotas.max_n)
    _at_most("prompts times n", sum(query.sampling.n for query in queries), most, "prompt")
    size = sum(q.sampling.n * len(q.prompt) for q in queries if not isinstance(q.prompt, Chat))
    _at_most("the prompts' length times n", size, MAX_PROMPT_SIZE, "prompt")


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
