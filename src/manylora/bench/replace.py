"""Replaces an adapter from tensors in memory, as a trainer does, while streams run on it.

A `Trace` records one stream. Its *deliveries* are the times at which chunks with tokens came.
"""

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
# Each stream gets so many tokens before the first replacement, to show the usual gap between two.
_BASELINE_TOKENS = 48
_POLL_SECONDS = 0.005


async def replace_under_streams(
    frontend: Frontend, client: BenchClient, workload: Workload
) -> Report:
    """Time the workload's replacements, and the gaps in its streams before and during them.

    All requests start at once, and are cut off when the last replacement is over.
    """
    first, *versions = await asyncio.to_thread(
        trained_versions, frontend.base.spec, workload.rank(0), workload.replacements + 1
    )
    await frontend.load(_NAME, first, replace=True)
    sampling = workload.sampling()
    prompts = workload.prompts(client.vocab)
    traces = [Trace(_NAME, time.perf_counter()) for _ in prompts]
    streams = [
        asyncio.create_task(client.send(prompt, sampling, trace))
        for prompt, trace in zip(prompts, traces, strict=True)
    ]

    async def until(reached: Callable[[Trace], bool]) -> None:
        """Wait until `reached` holds for every stream. No stream may end before that."""
        while not all(map(reached, traces)):
            for stream in streams:
                if stream.done():
                    stream.result()  # raises the stream's error, if it had one
                    raise GenerationError(
                        "a stream ended before the replacements did. Raise --output-len, and "
                        "send no more --requests than run at once."
                    )
            await asyncio.sleep(_POLL_SECONDS)

    spans = []  # when each replacement began and ended
    try:
        with frozen_heap():
            await until(lambda trace: len(trace.deliveries) >= _BASELINE_TOKENS)
            for version in versions:
                began = time.perf_counter()
                await frontend.load(_NAME, version, replace=True)
                spans.append((began, time.perf_counter()))
            # Three more tokens, so that the figures cover the gap in which the last replacement
            # ends, and the freeing of the version that it replaced.
            _, last_end = spans[-1]
            await until(lambda trace: trace.deliveries[-3] > last_end)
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
