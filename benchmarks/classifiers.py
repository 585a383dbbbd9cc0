"""Measures classifying over many adapters, beside the base model's speed on the same prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace as vary

from manylora.adapters.canonical import Adapter
from manylora.adapters.formats.task_heads import with_head
from manylora.bench.generated import AdapterMaker
from manylora.bench.in_process_client import InProcessClient
from manylora.bench.load import BenchClient, Trace, drive
from manylora.bench.workload import Workload
from manylora.frontend.frontend import Frontend
from manylora.frontend.query import NO_NEW_TOKENS, PoolingOptions, Query
from manylora.spec.errors import ManyloraError
from manylora.spec.pooling import TaskHead
from manylora.spec.sampling import Sampling

_LABEL_COUNTS = (1, 2, 5, 100)  # the classifiers take these in turn


@dataclass
class _ClassifyingClient:
    frontend: Frontend
    vocab: int

    async def send(self, prompt: list[int], sampling: Sampling, trace: Trace) -> None:
        query = Query(prompt, NO_NEW_TOKENS, trace.adapter, pooling=PoolingOptions("classify"))
        async with self.frontend.stream([query]) as generation:
            await generation.finish()
            [choice] = generation.choices
            choice.values()
            trace.cached_tokens = choice.cached_tokens


async def prompt_speeds(
    client: InProcessClient, workload: Workload, adapters: list[str]
) -> tuple[float, float]:
    """Prompt tokens a second when classifying, and on the base model with one new token.

    Each classifier is one of `adapters` with a head, and is on the device when the clock starts.
    """
    frontend = client.frontend
    maker = AdapterMaker(frontend.base.spec, frontend.engine.info.dtype)

    def make(name: str, index: int) -> Adapter:
        outputs = _LABEL_COUNTS[index % len(_LABEL_COUNTS)]
        labels = tuple(map(str, range(outputs)))
        head = TaskHead(kind="classify", outputs=outputs, labels=labels, activation="softmax")
        noise = torch.Generator().manual_seed(index)
        matrix = 0.02 * torch.randn(outputs, frontend.base.spec.hidden, generator=noise)
        return with_head(maker.make(name, workload.rank(index)), head, matrix)

    for index, name in enumerate(dict.fromkeys(adapters)):
        await frontend.load(f"{name}-classifier", partial(make, name, index), replace=True)
    classifiers = [f"{name}-classifier" for name in adapters]
    classifying = _ClassifyingClient(frontend, client.vocab)
    await _speed(classifying, vary(workload, input_len=1, output_len=0), classifiers)
    return (
        await _speed(classifying, vary(workload, output_len=0), classifiers),
        await _speed(client, vary(workload, output_len=1), []),
    )


async def _speed(client: BenchClient, workload: Workload, adapters: Sequence[str]) -> float:
    traces = await drive(client, workload, adapters)
    if errors := {trace.error for trace in traces if trace.error}:
        raise ManyloraError(f"requests failed: {errors}")
    if any(trace.cached_tokens for trace in traces):
        raise ManyloraError("prompts hit the prefix cache")
    seconds = max(trace.end for trace in traces) - min(trace.start for trace in traces)
    return workload.requests * workload.input_len / seconds
