"""Tenants' limits on requests and tokens a minute, and on requests at once.

Each rate is a leaky bucket that holds one minute's worth and drains evenly. An answer's length is
not known in advance, so a call is admitted while its tenant has any tokens left, and is never cut
short. What it uses beyond the limit delays the tenant's next calls.

The servers of a cluster tell each other every second what they have admitted.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from aiohttp import web

from manylora.adapters.names.store import NameStore
from manylora.adapters.storage.records import Tenant, TenantLimits
from manylora.server.tracking.queue_limiter import count_down

MAX_UPLOADS = 4  # of one tenant at once; each takes disk space before it counts in `max_bytes`
#: OpenAI's rate headers for this request's reply, whatever its status.
RATE_HEADERS = web.RequestKey("rate_headers", dict[str, str])


class _Spent(NamedTuple):
    """One server's totals for one tenant, as it reports them."""

    requests: int = 0
    tokens: int = 0
    open: int = 0


@dataclass(slots=True)
class TenantRates:
    """One tenant's buckets, which count the calls on all servers.

    A call counts as open while it is in a `with` block of these.
    """

    limits: TenantLimits
    open: int = 0  # calls on this server
    open_elsewhere: int = 0
    # What has been spent and had not drained by `drained_at`. Without a limit it is not looked at.
    requests: float = 0.0
    tokens: float = 0.0
    drained_at: float = 0.0
    total_requests: int = 0  # on this server
    total_tokens: int = 0

    def __enter__(self) -> None:
        self.open += 1

    def __exit__(self, *_: object) -> None:
        self.open -= 1

    def drain(self) -> None:
        now = time.monotonic()
        minutes = (now - self.drained_at) / 60
        self.drained_at = now
        self.requests = _drained(self.requests, self.limits.requests_per_minute, minutes)
        self.tokens = _drained(self.tokens, self.limits.tokens_per_minute, minutes)

    def spend_tokens(self, tokens: int) -> None:
        """The usage ledger charges a call's prompts at its start, and its answers as they grow."""
        self.drain()
        self.tokens += tokens
        self.total_tokens += tokens

    def refusal(self) -> tuple[str, float] | None:
        """Which limit keeps out another call, and for how many seconds. Call `drain` first."""
        limit = self.limits.tokens_per_minute
        if limit is not None and self.tokens + 1 > limit:
            return "tokens_per_minute", _seconds_to_drain(self.tokens + 1 - limit, limit)
        limit = self.limits.requests_per_minute
        if limit is not None and self.requests + 1 > limit:
            return "requests_per_minute", _seconds_to_drain(self.requests + 1 - limit, limit)
        if self.open + self.open_elsewhere >= (self.limits.max_concurrent or math.inf):
            return "max_concurrent", 1.0
        return None

    def headers(self) -> dict[str, str]:
        headers = {}
        limit = self.limits.requests_per_minute
        if limit is not None:
            headers["x-ratelimit-limit-requests"] = str(limit)
            headers["x-ratelimit-remaining-requests"] = _remaining(self.requests, limit)
            headers["x-ratelimit-reset-requests"] = _time_to_reset(self.requests, limit)
        limit = self.limits.tokens_per_minute
        if limit is not None:
            headers["x-ratelimit-limit-tokens"] = str(limit)
            headers["x-ratelimit-remaining-tokens"] = _remaining(self.tokens, limit)
            headers["x-ratelimit-reset-tokens"] = _time_to_reset(self.tokens, limit)
        return headers

    def is_idle(self, now: float) -> bool:
        """Whether it has had no call for a minute, and its buckets are empty."""
        minutes = (now - self.drained_at) / 60
        if self.open or self.open_elsewhere or minutes < 1:
            return False
        return _drained(self.tokens, self.limits.tokens_per_minute, minutes) == 0


def _drained(level: float, per_minute: int | None, minutes: float) -> float:
    if per_minute is None or level <= per_minute * minutes:
        return 0.0
    return level - per_minute * minutes


def _seconds_to_drain(amount: float, per_minute: int) -> float:
    return amount * 60 / per_minute


def _remaining(level: float, limit: int) -> str:
    return str(int(limit - level)) if level < limit else "0"


def _time_to_reset(level: float, limit: int) -> str:
    return f"{_seconds_to_drain(level, limit):.3f}s"


#: What this request's tokens are to be spent from, if it is a tenant's.
TENANT_RATES = web.RequestKey("tenant_rates", TenantRates)


class RateLimiter:
    def __init__(self) -> None:
        self._by_tenant: dict[str, TenantRates] = {}  # by id
        self._uploads: Counter[str] = Counter()
        self._heard: dict[str, dict[str, _Spent]] = {}  # other servers' last reports

    def admit(self, request: web.Request, tenant: Tenant) -> TenantRates:
        """Count a call, or raise a 429. Answer the call in a `with` block of the result."""
        rates = self._rates_of(tenant)
        refusal = rates.refusal()
        if refusal is not None:
            name, seconds = refusal
            request[RATE_HEADERS] = rates.headers()
            raise _too_many(f"the tenant's {name} is {getattr(tenant.limits, name)}", seconds)
        rates.requests += 1
        rates.total_requests += 1
        request[RATE_HEADERS] = rates.headers()
        request[TENANT_RATES] = rates
        return rates

    @contextmanager
    def uploading(self, tenant: Tenant | None) -> Iterator[None]:
        """Count an upload while the block runs, or raise a 429."""
        if tenant is None:
            yield
            return
        if self._uploads[tenant.id] >= MAX_UPLOADS:
            raise _too_many(f"a tenant may send {MAX_UPLOADS} uploads at once", 1)
        self._uploads[tenant.id] += 1
        try:
            yield
        finally:
            count_down(self._uploads, [tenant.id])

    async def maintain(self, store: NameStore) -> None:
        """Forget idle tenants, and exchange reports with other servers. Call it every second."""
        now = time.monotonic()
        for id in [id for id, rates in self._by_tenant.items() if rates.is_idle(now)]:
            del self._by_tenant[id]
        if not store.is_shared or not store.catalog.tenants:
            return
        report = {
            id: _Spent(rates.total_requests, rates.total_tokens, rates.open)
            for id, rates in self._by_tenant.items()
        }
        try:
            replies = await store.exchange_rates(msgspec.msgpack.encode(report))
            # The reports may be of calls under limits that are new to this server. Under the old
            # limits, what those calls spent would drain away.
            await store.refresh()
        finally:
            for rates in self._by_tenant.values():
                rates.open_elsewhere = 0
        heard = {
            server: msgspec.msgpack.decode(reply, type=dict[str, _Spent])
            for server, reply in replies.items()
        }
        for server, totals in heard.items():
            # A server's first report is only a baseline: its totals may be of hours.
            self._take_in(store, totals, before=self._heard.get(server, totals))
        self._heard = heard

    def _take_in(self, store: NameStore, now: dict[str, _Spent], before: dict[str, _Spent]) -> None:
        """Spend here what another server has spent between two of its reports."""
        for id, spent in now.items():
            tenant = store.catalog.tenant(id)
            earlier = before.get(id, _Spent())
            if tenant is None or (spent == earlier and not spent.open):
                continue
            rates = self._rates_of(tenant)
            rates.open_elsewhere += spent.open
            rates.requests += max(spent.requests - earlier.requests, 0)
            rates.tokens += max(spent.tokens - earlier.tokens, 0)

    def _rates_of(self, tenant: Tenant) -> TenantRates:
        """A tenant's buckets as they are now, with its present limits."""
        rates = self._by_tenant.get(tenant.id)
        if rates is None:
            rates = TenantRates(tenant.limits)
            self._by_tenant[tenant.id] = rates
        rates.drain()
        rates.limits = tenant.limits
        return rates


async def add_rate_headers(request: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`, which sees streams and errors too."""
    response.headers.update(request.get(RATE_HEADERS, {}))


def _too_many(limit: str, seconds: float) -> web.HTTPTooManyRequests:
    whole_seconds = math.ceil(seconds)
    return web.HTTPTooManyRequests(
        text=f"{limit}. Try again in {whole_seconds} s.",
        headers={"Retry-After": str(whole_seconds)},
    )


RATE_LIMITER = web.AppKey("rate_limiter", RateLimiter)
