"""The figures of one run, and their table."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from manylora.bench.load import Trace
from manylora.bench.workload import Workload
from manylora.spec.messages import EngineInfo, Stats

_ERRORS_SHOWN = 5


class Spread(msgspec.Struct, frozen=True):
    """Milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Counters(msgspec.Struct, frozen=True):
    """By how much these fields of the engine's `Stats` grew."""

    steps: int
    preemptions: int
    adapter_loads: int
    adapter_evictions: int
    late_compiles: int

    @classmethod
    def between(cls, before: Stats, after: Stats) -> "Counters":
        return cls(*(getattr(after, f) - getattr(before, f) for f in cls.__struct_fields__))


class Replacing(msgspec.Struct, frozen=True):
    """How long replacing an adapter took, and what it did to the streams that ran meanwhile."""

    replace_ms: Spread
    gap_before_ms: Spread
    gap_meanwhile_ms: Spread
    gap_ratio: float  # the largest gap meanwhile, over the median one before


class Report(msgspec.Struct, kw_only=True):
    """Tokens and times are those of the requests that succeeded."""

    workload: Workload
    seconds: float
    completed: int
    failed: int
    errors: dict[str, int]  # how many requests failed with each message
    adapters_used: int
    output_tokens: int
    cached_tokens: int
    output_tokens_per_s: float
    requests_per_s: float
    first_token_ms: Spread | None
    inter_token_ms: Spread | None
    per_token_ms: Spread | None  # each request's mean, which tokens that come in bunches leave true
    request_ms: Spread | None
    replacing: Replacing | None = None
    counters: Counters | None = None  # these two are known in process only
    engine: EngineInfo | None = None


def summarize(workload: Workload, traces: Sequence[Trace]) -> Report:
    good = [trace for trace in traces if trace.error is None]
    seconds = max(trace.end for trace in traces) - min(trace.start for trace in traces)
    tokens = sum(trace.tokens for trace in good)
    return Report(
        workload=workload,
        seconds=seconds,
        completed=len(good),
        failed=len(traces) - len(good),
        errors=dict(Counter(t.error for t in traces if t.error is not None).most_common()),
        adapters_used=len({trace.adapter for trace in traces} - {None}),
        output_tokens=tokens,
        cached_tokens=sum(trace.cached_tokens for trace in good),
        output_tokens_per_s=tokens / seconds,
        requests_per_s=len(good) / seconds,
        first_token_ms=_spread([t.deliveries[0] - t.start for t in good]),
        inter_token_ms=_spread([b - a for t in good for a, b in pairwise(t.deliveries)]),
        per_token_ms=_spread(
            [(t.deliveries[-1] - t.deliveries[0]) / (t.tokens - 1) for t in good if t.tokens > 1]
        ),
        request_ms=_spread([t.end - t.start for t in good]),
    )


def summarize_replacing(traces: Sequence[Trace], spans: list[tuple[float, float]]) -> Replacing:
    """`spans` are when each replacement began and ended."""
    gaps = [(b, b - a) for trace in traces for a, b in pairwise(trace.deliveries)]
    took = _spread([end - start for start, end in spans])
    before = _spread([gap for end, gap in gaps if end <= spans[0][0]])
    meanwhile = _spread([gap for end, gap in gaps if end > spans[0][0]])
    assert took and before and meanwhile
    return Replacing(took, before, meanwhile, meanwhile.max / before.p50)


def table(report: Report) -> str:
    facts = {
        "requests": f"{report.completed:,} completed, {report.failed:,} failed",
        "seconds": f"{report.seconds:,.2f}",
        "output tokens/s": f"{report.output_tokens_per_s:,.1f}",
        "requests/s": f"{report.requests_per_s:,.2f}",
        "adapters used": f"{report.adapters_used:,}",
        "cached tokens": f"{report.cached_tokens:,}",
    }
    if report.counters:
        for name, count in msgspec.structs.asdict(report.counters).items():
            facts[name.replace("_", " ")] = f"{count:,}"
    if report.replacing:
        facts["largest gap"] = f"{report.replacing.gap_ratio:.2f} times the usual"
    lines = [f"{name:<20}{value}" for name, value in facts.items()]
    spreads = {
        "first token": report.first_token_ms,
        "between tokens": report.inter_token_ms,
        "per token": report.per_token_ms,
        "whole request": report.request_ms,
    }
    if report.replacing:
        spreads["replacement"] = report.replacing.replace_ms
        spreads["gap before"] = report.replacing.gap_before_ms
        spreads["gap meanwhile"] = report.replacing.gap_meanwhile_ms
    if report.completed:
        lines += ["", f"{'ms':<16}" + "".join(f"{name:>11}" for name in Spread.__struct_fields__)]
    for name, spread in spreads.items():
        if spread:
            figures = msgspec.structs.astuple(spread)
            lines.append(f"{name:<16}" + "".join(f"{figure:>11,.2f}" for figure in figures))
    for message, count in list(report.errors.items())[:_ERRORS_SHOWN]:
        lines += ["", f"{count:,} failed: {message}"]
    return "\n".join(lines)


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    times = np.array(seconds) * 1000
    return Spread(float(times.mean()), *np.percentile(times, [50, 90, 99, 100]).tolist())
