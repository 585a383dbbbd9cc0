"""Measures a manylora engine, through the same frontend as the server but without HTTP.

A `Trace` records one request: its adapter, its token counts, and its *deliveries*, which are the
times at which chunks with tokens came.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import cached_property, partial

from manylora.bench.generated import AdapterMaker
from manylora.bench.load import Trace, drive
from manylora.bench.replace import replace_under_streams
from manylora.bench.report import EngineCounters, Report, summarize
from manylora.bench.workload import Workload
from manylora.frontend.frontend import Frontend
from manylora.frontend.progress import Progress
from manylora.frontend.query import Query
from manylora.spec.sampling import Sampling

logger = logging.getLogger("manylora")


class InProcessClient:
    """Loads generated adapters into a frontend that has started, and runs workloads on it."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.vocab = frontend.base.spec.vocab

    @cached_property
    def _maker(self) -> AdapterMaker:
        return AdapterMaker(self.frontend.base.spec, self.frontend.engine.info.dtype)

    async def stage(self, workload: Workload, adapter_set: str = "generated") -> list[str]:
        """Generate the adapters that the workload draws, and put them in the host cache.

        Returns the name of each request's adapter. Workloads share adapters only if they are staged
        with the same `adapter_set`.
        """
        draws = workload.draws()
        suffix = "-dora" if workload.dora else ""
        if not workload.routed_experts:
            suffix += "-dense"
        names = {i: f"{adapter_set}-{i}-r{workload.rank(i)}{suffix}" for i in sorted(set(draws))}
        make = partial(self._maker.make, dora=workload.dora, routed_experts=workload.routed_experts)
        loads = [
            self.frontend.load(name, partial(make, name, workload.rank(i)))
            for i, name in names.items()
            if name not in self.frontend.registry
        ]
        tasks = [asyncio.create_task(load) for load in loads]
        try:
            with Progress("Staging adapters", len(tasks)) as progress:
                for done, task in enumerate(tasks):
                    progress.update(done)
                    await task
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return [names[i] for i in draws]

    async def measure(self, workload: Workload, adapters: Sequence[str]) -> Report:
        """Run the workload. `adapters` names each request's adapter, or is empty for the base.

        With `workload.replacements`, all requests instead run on one adapter, which is replaced
        that many times while they stream.
        """
        engine = self.frontend.engine
        before = await engine.stats()
        # Names with equal weights have one digest, and share one copy in the host cache.
        loaded = len({entry.digest for entry in self.frontend.registry.entries()})
        if adapters and before.host_adapters < loaded:
            logger.warning(
                "The host cache holds %d of %d adapters, so the figures may include reading the "
                "others again; --host-cache changes that",
                before.host_adapters, loaded,
            )  # fmt: skip
        if workload.replacements:
            report = await replace_under_streams(self.frontend, self, workload)
        else:
            report = summarize(workload, await drive(self, workload, adapters))
        report.engine = engine.info
        if not engine.ended.done():  # an engine that died during the run has no statistics to give
            report.counters = EngineCounters.between(before, await engine.stats())
        return report

    async def send(self, prompt: list[int], sampling: Sampling, trace: Trace) -> None:
        """Run one request on `trace.adapter`, and fill in the trace. `drive` calls this."""
        async with self.frontend.stream([Query(prompt, sampling, trace.adapter)]) as generation:
            async for delta in generation:
                trace.deliveries.append(time.perf_counter())
                trace.tokens += len(delta.token_ids)
            trace.cached_tokens = generation.choices[0].cached_tokens
