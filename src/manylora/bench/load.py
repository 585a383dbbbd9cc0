"""The load generator: sends a workload's requests, and notes when their tokens come."""

import asyncio
import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from manylora.bench.workload import Workload
from manylora.frontend.progress import Progress
from manylora.spec.errors import ManyloraError
from manylora.spec.sampling import Sampling


@dataclass
class Trace:
    """One request. Times are from `time.perf_counter`."""

    adapter: str | None
    start: float = 0.0
    end: float = 0.0
    deliveries: list[float] = field(default_factory=list)  # each brings one token or more
    tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


class BenchClient(Protocol):
    vocab: int

    async def send(self, prompt: list[int], sampling: Sampling, trace: Trace) -> None:
        """Run one request and fill in what it brought. A failure is a `ManyloraError`."""


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Or a full collection walks the prompts and torch, and shows as a token gap."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


async def drive(target: BenchClient, workload: Workload, adapters: Sequence[str]) -> list[Trace]:
    """`adapters` has each request's, or is empty for the base model."""
    sampling, prompts = workload.sampling(), workload.prompts(target.vocab)
    traces = [Trace(adapters[i] if adapters else None) for i in range(workload.requests)]
    room = asyncio.Semaphore(workload.concurrency or workload.requests)
    finished = 0

    async def request(prompt: list[int], trace: Trace) -> None:
        nonlocal finished
        try:
            await target.send(prompt, sampling, trace)
        except ManyloraError as error:
            trace.error = str(error)
        trace.end = time.perf_counter()
        if trace.error is None and trace.tokens != workload.output_len:
            trace.error = (
                f"the answer does not have {workload.output_len} tokens: the context is too "
                "short, or the server does not honour ignore_eos."
            )
        room.release()
        finished += 1
        progress.update(finished)

    with frozen_heap(), Progress("Requests", workload.requests) as progress:
        async with asyncio.TaskGroup() as tasks:
            began = time.perf_counter()
            for prompt, trace, due in zip(prompts, traces, workload.arrivals(), strict=True):
                while (early := began + due - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                await room.acquire()
                # A request that is sent late has still waited since it was due.
                trace.start = began + due if workload.rate else time.perf_counter()
                tasks.create_task(request(prompt, trace))
    return traces
