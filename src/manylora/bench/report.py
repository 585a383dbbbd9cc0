"""The figures of one run, and their table.

A `Trace` records one request. Its *deliveries* are the times at which chunks with tokens came.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from manylora.bench.load import Trace
from manylora.bench.workload import Workload
from manylora.spec.messages import EngineInfo, Stats

_ERRORS_SHOWN = 5


class Latencies(msgspec.Struct, frozen=True):
    """The mean and percentiles of some durations, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class EngineCounters(msgspec.Struct, frozen=True):
    """By how much these fields of the engine's `Stats` grew during a run."""

    steps: int
    preemptions: int
    adapter_loads: int
    adapter_evictions: int
    late_compiles: int  # kernels that were compiled after the engine's start

    @classmethod
    def between(cls, before: Stats, after: Stats) -> "EngineCounters":
        growth = {
            name: getattr(after, name) - getattr(before, name) for name in cls.__struct_fields__
        }
        return cls(**growth)


class ReplacementReport(msgspec.Struct, frozen=True):
    """How long replacing an adapter took, and what it did to the streams that ran meanwhile.

    A gap is the time between two chunks of a stream.
    """

    replace_ms: Latencies
    gap_before_ms: Latencies
    gap_meanwhile_ms: Latencies
    gap_ratio: float  # the largest gap meanwhile, over the median one before


class Report(msgspec.Struct, kw_only=True):
    """The figures of one run. Tokens and latencies are those of the requests that succeeded."""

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
    first_token_ms: Latencies | None
    inter_token_ms: Latencies | None  # every gap between two chunks of a stream
    # Each request's mean time for a token. Unlike the gaps, it holds if chunks have several tokens.
    per_token_ms: Latencies | None
    request_ms: Latencies | None
    replacing: ReplacementReport | None = None
    # The next two are None for a server that is measured over HTTP.
    counters: EngineCounters | None = None
    engine: EngineInfo | None = None


def summarize(workload: Workload, traces: Sequence[Trace]) -> Report:
    succeeded = [trace for trace in traces if trace.error is None]
    seconds = max(trace.end for trace in traces) - min(trace.start for trace in traces)
    tokens = sum(trace.tokens for trace in succeeded)
    errors = Counter(trace.error for trace in traces if trace.error is not None)
    per_token = [
        (trace.deliveries[-1] - trace.deliveries[0]) / (trace.tokens - 1)
        for trace in succeeded
        if trace.tokens > 1
    ]
    return Report(
        workload=workload,
        seconds=seconds,
        completed=len(succeeded),
        failed=len(traces) - len(succeeded),
        errors=dict(errors.most_common()),
        adapters_used=len({trace.adapter for trace in traces} - {None}),
        output_tokens=tokens,
        cached_tokens=sum(trace.cached_tokens for trace in succeeded),
        output_tokens_per_s=tokens / seconds,
        requests_per_s=len(succeeded) / seconds,
        first_token_ms=_latencies([trace.deliveries[0] - trace.start for trace in succeeded]),
        inter_token_ms=_latencies([end - start for start, end in _gaps(succeeded)]),
        per_token_ms=_latencies(per_token),
        request_ms=_latencies([trace.end - trace.start for trace in succeeded]),
    )


def summarize_replacing(
    traces: Sequence[Trace], spans: list[tuple[float, float]]
) -> ReplacementReport:
    """Compare the gaps before and during the replacements. `spans` has each one's start and end.

    Every gap that ends after the first replacement began counts as during them. The caller stops
    the streams a few tokens after the last one.
    """
    first_start, _ = spans[0]
    gaps = _gaps(traces)
    replacements = _latencies([end - start for start, end in spans])
    before = _latencies([end - start for start, end in gaps if end <= first_start])
    meanwhile = _latencies([end - start for start, end in gaps if end > first_start])
    assert replacements and before and meanwhile
    return ReplacementReport(replacements, before, meanwhile, meanwhile.max / before.p50)


def table(report: Report) -> str:
    """The report as text for a terminal."""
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
    latencies = {
        "first token": report.first_token_ms,
        "between tokens": report.inter_token_ms,
        "per token": report.per_token_ms,
        "whole request": report.request_ms,
    }
    if report.replacing:
        latencies["replacement"] = report.replacing.replace_ms
        latencies["gap before"] = report.replacing.gap_before_ms
        latencies["gap meanwhile"] = report.replacing.gap_meanwhile_ms
    if report.completed:
        lines += [
            "",
            f"{'ms':<16}" + "".join(f"{name:>11}" for name in Latencies.__struct_fields__),
        ]
    for name, row in latencies.items():
        if row:
            figures = msgspec.structs.astuple(row)
            lines.append(f"{name:<16}" + "".join(f"{figure:>11,.2f}" for figure in figures))
    for message, count in list(report.errors.items())[:_ERRORS_SHOWN]:
        lines += ["", f"{count:,} failed: {message}"]
    return "\n".join(lines)


def _gaps(traces: Sequence[Trace]) -> list[tuple[float, float]]:
    """The start and end of every gap between two chunks of a stream."""
    return [gap for trace in traces for gap in pairwise(trace.deliveries)]


def _latencies(seconds: list[float]) -> Latencies | None:
    if not seconds:
        return None
    times = np.array(seconds) * 1000
    return Latencies(float(times.mean()), *np.percentile(times, [50, 90, 99, 100]).tolist())
