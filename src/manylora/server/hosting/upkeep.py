"""The server's periodic work for tenants: writing usage, and exchanging rates in a cluster.

To *exchange rates* is to tell the other servers how many requests and tokens each tenant has used
here, and to hear the same from them, so that a tenant's rate limits hold across the cluster.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from manylora.adapters.names.store import NameStore
from manylora.server.hosting.ledger import LEDGER
from manylora.server.hosting.rates import RATE_LIMITER
from manylora.server.http import WHOLE_FRONTEND
from manylora.spec.errors import ManyloraError

logger = logging.getLogger("manylora")
_USAGE_SECONDS = 2  # a crash loses the usage of this long, and of the write that was under way
_RATES_SECONDS = 1
_Job = Callable[[NameStore], Awaitable[None]]


@asynccontextmanager
async def upkeep(app: web.Application) -> AsyncIterator[None]:
    """Write usage and exchange rates while the block runs, and write the last usage at its end.

    Enter it only after the frontend has started, since it needs the frontend's store.
    """
    store = app[WHOLE_FRONTEND].registry.store
    tasks = [
        asyncio.create_task(_repeat(app[LEDGER].write, store, _USAGE_SECONDS)),
        asyncio.create_task(_repeat(app[RATE_LIMITER].maintain, store, _RATES_SECONDS)),
    ]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await _run(app[LEDGER].write, store)


async def _repeat(job: _Job, store: NameStore, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await _run(job, store)


async def _run(job: _Job, store: NameStore) -> None:
    try:
        await job(store)
    except ManyloraError as error:
        logger.error("Cannot store usage or exchange rates: %s", error)
