"""Replaces an adapter from tensors in memory, as a trainer does, while streams run on it."""

import asyncio
import time
from collections.abc import Callable

from manylora.bench.generated import trained_versions
from manylora.bench.load import BenchClient, Trace, frozen_heap
from manylora.bench.report import Report, summarize, summarize_replacing
from manylora.bench.workload import Workload
from manylora.frontend.frontend import Frontend
from manylora.spec.errors import GenerationError

_NAME = "replaced"
_CALM_TOKENS = 48  # that each stream gets before the first replacement: they give the usual gap
_POLL_SECONDS = 0.005


async def replace_under_streams(
    frontend: Frontend, target: BenchClient, workload: Workload
) -> Report:
    """All requests start at once, and are cut off when the last replacement is over."""
    first, *versions = await asyncio.to_thread(
        trained_versions, frontend.base.spec, workload.rank(0), workload.replacements + 1
    )
    await frontend.load(_NAME, first, replace=True)
    sampling, prompts = workload.sampling(), workload.prompts(target.vocab)
    traces = [Trace(_NAME, time.perf_counter()) for _ in prompts]
    sends = (target.send(p, sampling, trace) for p, trace in zip(prompts, traces, strict=True))
    streams = [asyncio.create_task(send) for send in sends]

    async def until(reached: Callable[[Trace], bool]) -> None:
        while not all(map(reached, traces)):
            for stream in streams:
                if stream.done():
                    stream.result()
                    raise GenerationError(
                        "a stream ended before the replacements did. Raise --output-len, and "
                        "send no more --requests than run at once."
                    )
            await asyncio.sleep(_POLL_SECONDS)

    spans = []
    try:
        with frozen_heap():
            await until(lambda trace: len(trace.deliveries) >= _CALM_TOKENS)
            for version in versions:
                began = time.perf_counter()
                await frontend.load(_NAME, version, replace=True)
                spans.append((began, time.perf_counter()))
            # The gap in which the last one ends counts, and so does freeing the one before it.
            await until(lambda trace: trace.deliveries[-3] > spans[-1][1])
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.gather(*streams, return_exceptions=True)
    await frontend.unload(_NAME)
    for trace in traces:
        trace.end = trace.deliveries[-1]
    report = summarize(workload, traces)
    report.replacing = summarize_replacing(traces, spans)
    return report
