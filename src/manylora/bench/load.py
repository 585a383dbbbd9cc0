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
    """What one request brought, and when. Times are from `time.perf_counter`."""

    adapter: str | None
    start: float = 0.0
    end: float = 0.0
    # When each chunk of the stream came. A chunk brings one token or more.
    deliveries: list[float] = field(default_factory=list)
    tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


class BenchClient(Protocol):
    """Sends requests to whatever is measured."""

    vocab: int  # prompts take their token ids from below this

    async def send(self, prompt: list[int], sampling: Sampling, trace: Trace) -> None:
        """Run one request and fill in what it brought. A failure is a `ManyloraError`."""


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hide all existing objects from the garbage collector while a run is timed.

    Otherwise a full collection walks the prompts and torch's objects, and that pause shows as a gap
    between tokens.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


async def drive(client: BenchClient, workload: Workload, adapters: Sequence[str]) -> list[Trace]:
    """Send the workload's requests, each when it is due and the concurrency allows.

    `adapters` names each request's adapter, or is empty for the base model.
    """
    sampling = workload.sampling()
    prompts = workload.prompts(client.vocab)
    traces = [Trace(adapters[i] if adapters else None) for i in range(workload.requests)]
    free_slots = asyncio.Semaphore(workload.concurrency or workload.requests)
    finished = 0

    async def request(prompt: list[int], trace: Trace) -> None:
        nonlocal finished
        try:
            await client.send(prompt, sampling, trace)
        except ManyloraError as error:
            trace.error = str(error)
        trace.end = time.perf_counter()
        if trace.error is None and trace.tokens != workload.n * workload.output_len:
            trace.error = (
                f"the answer does not have {workload.output_len} tokens: the context is too "
                "short, or the server does not honour ignore_eos."
            )
        free_slots.release()
        finished += 1
        progress.update(finished)

    with frozen_heap(), Progress("Requests", workload.requests) as progress:
        async with asyncio.TaskGroup() as tasks:
            began = time.perf_counter()
            for prompt, trace, arrival in zip(prompts, traces, workload.arrivals(), strict=True):
                due = began + arrival
                while time.perf_counter() < due:  # a sleep may end a little early
                    await asyncio.sleep(due - time.perf_counter())
                await free_slots.acquire()
                # At a fixed rate, a request that is sent late has waited since it was due.
                trace.start = due if workload.rate else time.perf_counter()
                tasks.create_task(request(prompt, trace))
    return traces
