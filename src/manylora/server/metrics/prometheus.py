"""`/metrics`: the rivals' names for the whole server, and manylora's own for each adapter."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, islice

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from manylora.frontend.frontend import Frontend
from manylora.server.http import FRONTEND, printable
from manylora.server.metrics.joining import join_pages
from manylora.server.metrics.traffic import BOUNDS, TRAFFIC, Durations, Traffic, Usage
from manylora.server.routes import Route
from manylora.spec.messages import Activity, EngineInfo, Stats
from manylora.spec.pages import PAGE_TOKENS

MAX_ADAPTERS = 256  # that have series in one scrape: those used last
# Routers scrape twenty times a second, and the adapters' series are many. They are reused for
# this long for each adapter, which holds their cost near 1% of the server's time.
_SECONDS_PER_ADAPTER = 0.02
Labels = dict[str, str]


@dataclass
class Rendered:
    text: bytes = b""
    expires: float = 0


ADAPTER_SERIES = web.AppKey("adapter_series", Rendered)


def pool_bytes(stats: Stats, info: EngineInfo) -> dict[str, int]:
    rest = {"cached": stats.cached_pages, "adapters": stats.adapter_pages, "free": stats.free_pages}
    parts = {"kv": stats.pool_pages - sum(rest.values()), **rest}
    return {part: pages * info.page_bytes for part, pages in parts.items()}


async def _metrics(request: web.Request) -> web.Response:
    frontend, traffic = request.app[FRONTEND], request.app[TRAFFIC]
    frontend.check_health()
    stats, series = await frontend.engine.stats(), request.app[ADAPTER_SERIES]
    digests = {entry.name: entry.digest for entry in frontend.registry.entries()}
    active = {
        name: stats.adapters[each] for name, each in digests.items() if each in stats.adapters
    }
    if (now := time.monotonic()) >= series.expires:
        traffic.keep(digests)
        usages = dict(islice(reversed(traffic.adapters.items()), MAX_ADAPTERS))
        series.expires = now + _SECONDS_PER_ADAPTER * len(usages)
        usages[printable(frontend.names[0])] = traffic.base
        series.text = await asyncio.to_thread(_text, _of_adapters(usages, active))
    text = _text(_of_server(frontend, traffic, stats, active)) + series.text
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})


def _of_server(
    frontend: Frontend, traffic: Traffic, stats: Stats, active: Mapping[str, Activity]
) -> Iterator[Metric]:
    info, total, pool = frontend.engine.info, traffic.total, pool_bytes(stats, frontend.engine.info)
    model = {"model_name": printable(frontend.names[0]), "engine": "0"}
    # As a router means it: what a new request could not take.
    kv = pool["kv"] / max(1, pool["kv"] + pool["cached"] + pool["free"])
    for kind, names, about, value in (
        (Gauge, "vllm:num_requests_waiting sglang:num_queue_reqs", "Queued", stats.waiting),
        (Gauge, "vllm:num_requests_running sglang:num_running_reqs", "Running", stats.running),
        (Gauge, "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc", "Share of KV in use", kv),
        (Gauge, "sglang:token_usage", "Share of KV in use", kv),
        (Counter, "vllm:prompt_tokens", "Prompt tokens", total.prompt_tokens),
        (Counter, "vllm:generation_tokens", "Generated tokens", total.generated_tokens),
        (Counter, "vllm:prefix_cache_queries", "Prompt tokens", total.prompt_tokens),
        (Counter, "vllm:prefix_cache_hits", "Prompt tokens from the cache", total.cached_tokens),
        (Counter, "vllm:num_preemptions", "Preemptions", stats.preemptions),
        (Counter, "manylora:pool_loads", "Adapters copied to the pool", stats.adapter_loads),
        (Counter, "manylora:pool_evictions", "Adapters evicted", stats.adapter_evictions),
    ):
        for name in names.split():
            yield _family(kind(name, about), [(model, value)])
    for name, about, durations in (
        ("time_to_first_token", "From arrival to the first token", total.first_token),
        ("inter_token_latency", "Between two tokens", traffic.gaps),
        ("e2e_request_latency", "From arrival to the last token", total.whole),
        ("request_queue_time", "In the engine's queue", traffic.queue_time),
    ):
        yield _histogram(f"vllm:{name}_seconds", about, model.keys(), [(model.values(), durations)])
    yield _family(
        Counter("vllm:request_success", "Sequences that have ended"),
        [(model | {"finished_reason": why}, count) for why, count in traffic.finishes.items()],
    )
    lora = {
        "max_lora": str(info.max_num_seqs),
        "running_lora_adapters": ",".join(name for name in active if active[name].running),
        "waiting_lora_adapters": ",".join(name for name in active if active[name].waiting),
    }
    yield _family(Gauge("vllm:lora_requests_info", "Adapters in use"), [(lora, time.time())])
    cache = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(stats.pool_pages)}
    yield _family(Gauge("vllm:cache_config_info", "The pool's pages"), [(cache, 1)])
    yield _family(
        Gauge("manylora:pool_bytes", "The pool, by what it holds"),
        [(model | {"part": part}, size) for part, size in pool.items()],
    )
    yield _family(
        Counter("manylora:http_requests", "HTTP requests"),
        [
            ({"route": route, "status": str(code)}, n)
            for (route, code), n in traffic.replies.items()
        ],
    )


def _of_adapters(usages: Mapping[str, Usage], active: Mapping[str, Activity]) -> Iterator[Metric]:
    activities = {name: active[name] for name in usages if name in active}
    for field, about, holders in (
        ("requests", "Sequences that have begun", usages),
        ("prompt_tokens", "Prompt tokens", usages),
        ("generated_tokens", "Generated tokens", usages),
        ("loads", "Copies to the pool", activities),
        ("evictions", "Evictions from the pool", activities),
    ):
        values = [({"adapter": name}, getattr(each, field)) for name, each in holders.items()]
        yield _family(Counter(f"manylora:adapter_{field}", about), values)
    for metric, field, about in (
        ("time_to_first_token", "first_token", "From arrival to the first token"),
        ("request_latency", "whole", "From arrival to the last token"),
    ):
        rows = [([name], getattr(usage, field)) for name, usage in usages.items()]
        yield _histogram(f"manylora:adapter_{metric}_seconds", about, ["adapter"], rows)


def _family(family: Metric, values: Iterable[tuple[Labels, float]]) -> Metric:
    for labels, value in values:
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)
    return family


def _histogram(
    name: str, about: str, labels: Iterable[str], rows: Iterable[tuple[Iterable[str], Durations]]
) -> Metric:
    family, bounds = (
        HistogramMetricFamily(name, about, labels=[*labels]),
        [*map(str, BOUNDS), "+Inf"],
    )
    for values, durations in rows:
        buckets = [*zip(bounds, accumulate(durations.counts), strict=True)]
        family.add_metric([*values], buckets, durations.sum)
    return family


def _text(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Scrape(families))


@dataclass
class _Scrape:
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
