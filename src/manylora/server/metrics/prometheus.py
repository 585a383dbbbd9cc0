"""`/metrics`: vLLM's and SGLang's names for the whole server, and manylora's for each adapter.

The *pool* is the device memory that adapters share with the KV cache. The server counts an
adapter's `Usage` by its name, and the engine its `Activity` by its *digest*, a hash of its content.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, islice

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from manylora.server.http import FRONTEND, WHOLE_FRONTEND, printable
from manylora.server.metrics.counters import (
    BOUNDS,
    COUNTERS,
    LatencyHistogram,
    ServerCounters,
    Usage,
)
from manylora.server.metrics.joining import join_pages
from manylora.server.routes import Route
from manylora.server.tracking.open_requests import OPEN_REQUESTS, OpenRequests
from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.messages import Activity, EngineInfo, Stats

MAX_ADAPTERS = 256  # only this many have series in a scrape: those that were used last
# Routers scrape twenty times a second, and the adapters' series are many. Their text is reused
# this long for each adapter in it, which holds its cost near 1% of the server's time.
_SECONDS_PER_ADAPTER = 0.02
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Labels = dict[str, str]


@dataclass
class CachedSeries:
    """The text of the per-adapter series, and the `time.monotonic()` until which it is reused."""

    text: bytes = b""
    expires: float = 0


#: By whether they are for the operator, who sees every adapter.
ADAPTER_SERIES = web.AppKey("adapter_series", dict[bool, CachedSeries])


def pool_bytes(stats: Stats, info: EngineInfo) -> dict[str, int]:
    """The pool's bytes by use: KV of running requests, cached prefixes, adapters, and free."""
    kv_pages = stats.pool_pages - stats.cached_pages - stats.adapter_pages - stats.free_pages
    pages = {
        "kv": kv_pages,
        "cached": stats.cached_pages,
        "adapters": stats.adapter_pages,
        "free": stats.free_pages,
    }
    return {part: count * info.page_bytes for part, count in pages.items()}


async def _metrics(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    counters = request.app[COUNTERS]
    frontend.check_health()
    stats = await frontend.engine.stats()
    info = frontend.engine.info
    base_name = printable(frontend.names[0])
    registry = request.app[WHOLE_FRONTEND].registry
    digests = {entry.name: entry.digest for entry in registry.entries()}
    # A split is a name that divides its traffic among adapters, so it has no digest of its own.
    names = digests.keys() | registry.catalog.splits
    # Once there are tenants, only the admin key shows an adapter that is not shared with them all.
    is_operator = frontend.adapters.is_operator
    shown = names if is_operator else names & registry.catalog.shared.keys()

    cached = request.app[ADAPTER_SERIES].setdefault(is_operator, CachedSeries())
    now = time.monotonic()
    if now >= cached.expires:
        # Drop the counts of adapters that have been unloaded, and take the most recently used.
        counters.keep_only(names)
        latest_first = (name for name in reversed(counters.adapters) if name in shown)
        usages = {name: counters.adapters[name] for name in islice(latest_first, MAX_ADAPTERS)}
        cached.expires = now + _SECONDS_PER_ADAPTER * len(usages)
        activities = {
            name: stats.adapters[digests[name]]
            for name in usages
            if digests.get(name) in stats.adapters
        }
        usages.setdefault(base_name, counters.base)  # an adapter may have taken that name
        cached.text = await asyncio.to_thread(_render, _adapter_metrics(usages, activities))

    labels = {"model_name": base_name, "engine": "0"}
    families = [
        *_engine_metrics(stats, info, labels),
        *_request_metrics(counters, labels),
        _adapters_in_use(request.app[OPEN_REQUESTS], shown, info),
    ]
    text = _render(families) + cached.text
    return web.Response(body=text, headers={"Content-Type": _CONTENT_TYPE})


def _engine_metrics(stats: Stats, info: EngineInfo, labels: Labels) -> Iterator[Metric]:
    """What the engine reports of its queue and its pool."""
    pool = pool_bytes(stats, info)
    # A router takes this for the share that a new request could not have.
    kv_usage = pool["kv"] / max(1, pool["kv"] + pool["cached"] + pool["free"])
    for name in ("vllm:num_requests_waiting", "sglang:num_queue_reqs"):
        yield _gauge(name, "Queued", [(labels, stats.waiting)])
    for name in ("vllm:num_requests_running", "sglang:num_running_reqs"):
        yield _gauge(name, "Running", [(labels, stats.running)])
    for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"):
        yield _gauge(name, "Share of KV in use", [(labels, kv_usage)])
    for name, about, count in (
        ("vllm:num_preemptions", "Preemptions", stats.preemptions),
        ("manylora:pool_loads", "Adapters copied to the pool", stats.adapter_loads),
        ("manylora:pool_evictions", "Adapters evicted", stats.adapter_evictions),
        ("manylora:host_prefix_tokens", "Tokens copied back from the host", stats.restored_tokens),
        ("vllm:spec_decode_num_drafts", "Runs of guessed tokens", stats.draft_chunks),
        ("vllm:spec_decode_num_draft_tokens", "Guessed tokens", stats.drafts),
        ("vllm:spec_decode_num_accepted_tokens", "Right guesses", sum(stats.accepted_drafts)),
    ):
        yield _counter(name, about, [(labels, count)])
    accepted = [
        (labels | {"position": str(position)}, count)
        for position, count in enumerate(stats.accepted_drafts)
    ]
    yield _counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Right guesses", accepted)
    config = {
        "block_size": str(BLOCK_TOKENS),
        "num_gpu_blocks": str(stats.pool_pages),
        # TRL sizes its concurrency by this. Each data-parallel group or engine has its own pool:
        # `info` describes one pool, and `stats` all of them.
        "kv_cache_size_tokens": str(info.pool_tokens * stats.pool_pages // info.pool_pages),
    }
    yield _gauge("vllm:cache_config_info", "The pool's pages", [(config, 1)])
    parts = [(labels | {"part": part}, size) for part, size in pool.items()]
    yield _gauge("manylora:pool_bytes", "The pool, by what it holds", parts)


def _request_metrics(counters: ServerCounters, labels: Labels) -> Iterator[Metric]:
    """What the server has counted over all requests."""
    total = counters.total
    for name, about, count in (
        ("vllm:prompt_tokens", "Prompt tokens", total.prompt_tokens),
        ("vllm:generation_tokens", "Generated tokens", total.generated_tokens),
        ("vllm:prefix_cache_queries", "Prompt tokens", total.prompt_tokens),
        ("vllm:prefix_cache_hits", "Prompt tokens from the cache", total.cached_tokens),
    ):
        yield _counter(name, about, [(labels, count)])
    for name, about, histogram in (
        ("time_to_first_token", "From arrival to the first token", total.time_to_first_token),
        ("inter_token_latency", "Between two tokens", counters.inter_token_latency),
        ("e2e_request_latency", "From arrival to the last token", total.request_latency),
        ("request_queue_time", "In the engine's queue", counters.queue_time),
    ):
        yield _histogram(f"vllm:{name}_seconds", about, [(labels, histogram)])
    finished = [
        (labels | {"finished_reason": reason}, count)
        for reason, count in counters.finish_reasons.items()
    ]
    yield _counter("vllm:request_success", "Sequences that have ended", finished)
    answered = [
        ({"route": route, "status": str(status)}, count)
        for (route, status), count in counters.http_requests.items()
    ]
    yield _counter("manylora:http_requests", "HTTP requests", answered)


def _adapters_in_use(
    open_requests: OpenRequests, loaded: Container[str], info: EngineInfo
) -> Metric:
    """The series from which routers learn which adapters have requests. Its value is the time.

    It names only the adapters in `loaded`, which are those that the caller may see.
    """

    def listed(counts: Counter[str]) -> str:
        return ",".join(name for name in counts if name in loaded)

    labels = {
        # vLLM's limit on the adapters in a batch. Here every sequence may have its own.
        "max_lora": str(info.max_num_seqs),
        "running_lora_adapters": listed(open_requests.running_by_name),
        "waiting_lora_adapters": listed(open_requests.queue.waiting_by_name),
    }
    return _gauge("vllm:lora_requests_info", "Adapters in use", [(labels, time.time())])


def _adapter_metrics(
    usages: Mapping[str, Usage], activities: Mapping[str, Activity]
) -> Iterator[Metric]:
    """The series with the label `adapter`. Both arguments are by name."""
    for field, about, by_name in (
        ("requests", "Sequences that have begun", usages),
        ("prompt_tokens", "Prompt tokens", usages),
        ("generated_tokens", "Generated tokens", usages),
        ("loads", "Copies to the pool", activities),
        ("evictions", "Evictions from the pool", activities),
    ):
        counts = [({"adapter": name}, getattr(each, field)) for name, each in by_name.items()]
        yield _counter(f"manylora:adapter_{field}", about, counts)
    for field, about in (
        ("time_to_first_token", "From arrival to the first token"),
        ("request_latency", "From arrival to the last token"),
    ):
        histograms = [({"adapter": name}, getattr(each, field)) for name, each in usages.items()]
        yield _histogram(f"manylora:adapter_{field}_seconds", about, histograms)


def _gauge(name: str, about: str, series: Iterable[tuple[Labels, float]]) -> Metric:
    family = GaugeMetricFamily(name, about)
    for labels, value in series:
        family.add_sample(name, labels, value)
    return family


def _counter(name: str, about: str, series: Iterable[tuple[Labels, float]]) -> Metric:
    family = CounterMetricFamily(name, about)
    for labels, value in series:
        family.add_sample(f"{name}_total", labels, value)
    return family


def _histogram(name: str, about: str, series: list[tuple[Labels, LatencyHistogram]]) -> Metric:
    """One family of histograms. Give it at least one series, all with the same label names."""
    first_labels, _ = series[0]
    family = HistogramMetricFamily(name, about, labels=list(first_labels))
    bounds = [*map(str, BOUNDS), "+Inf"]
    for labels, histogram in series:
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric(list(labels.values()), buckets, histogram.sum)
    return family


def _render(families: Iterable[Metric]) -> bytes:
    """The families in Prometheus's text format."""
    return generate_latest(_FixedCollector(families))


@dataclass
class _FixedCollector:
    """Hands ready-made families to prometheus_client, which reads only from collectors."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


ROUTES = [
    Route(
        "GET",
        "/metrics",
        _metrics,
        "open",
        "Metrics in Prometheus's format",
        always=True,
        broadcast=True,
        join_replies=join_pages,
    )
]
