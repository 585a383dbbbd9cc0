"""What one server of a cluster makes of another's report of what tenants have spent."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web

from manylora.adapters.storage.records import TenantLimits
from manylora.server.hosting.rates import RateLimiter


class LaggingStore:
    """It learns of the tenant's latest limits only when it is refreshed."""

    is_shared = True

    def __init__(self):
        self.latest = self._known = SimpleNamespace(id="acme", limits=TenantLimits())
        self.tokens_elsewhere = 0
        self.catalog = SimpleNamespace(tenants=["acme"], tenant=lambda id: self._known)

    async def refresh(self):
        self._known = self.latest

    async def exchange_rates(self, report):
        return {"other": msgspec.msgpack.encode({"acme": (1, self.tokens_elsewhere, 0)})}


def test_what_was_spent_under_a_new_limit_counts_before_that_limit_is_polled():
    store, limiter = LaggingStore(), RateLimiter()
    asyncio.run(limiter.maintain(store))
    store.latest = SimpleNamespace(id="acme", limits=TenantLimits(tokens_per_minute=1))
    store.tokens_elsewhere = 18
    asyncio.run(limiter.maintain(store))
    with pytest.raises(web.HTTPTooManyRequests):
        limiter.admit({}, store.latest)
