"""Measures rows on one running server. Both sides get the very same requests.

Every prompt is new, so a prefix cache helps only where the choices of one request share a prompt.
"""

import asyncio
import time
from dataclasses import dataclass
from itertools import product

import aiohttp
from msgspec.structs import replace as vary

from benchmarks.versus.files import ModelFiles
from benchmarks.versus.rows import Row
from benchmarks.versus.servers import Server
from benchmarks.versus.sides import BASE_NAME
from manylora.bench.http_client import HttpClient
from manylora.bench.load import Trace, drive
from manylora.bench.report import Report, summarize
from manylora.bench.workload import Workload
from manylora.spec.errors import ManyloraError

_PROMPT_VOCAB = 32_000  # prompts stay below the ids that stand for images
_LOADS_AT_ONCE = 8
_WARM_UP_TOKENS = 4
_WARM_UP_PROMPTS = (1, 2, 3, 5, 9)  # how many arrive at once, in the steps that are not full


@dataclass(frozen=True)
class Figure:
    value: float
    report: Report
    # The share of a core that each of these processes took. Near 1, it may have been the limit.
    client_cpu: float
    http_cpu: float


class Measurer:
    """Measures rows on a server, and remembers which adapters it has loaded there."""

    def __init__(self, server: Server, files: ModelFiles) -> None:
        self._server = server
        self._files = files
        self._loaded: set[str] = set()
        self._load_slots = asyncio.Semaphore(_LOADS_AT_ONCE)

    async def measure(self, row: Row) -> Figure:
        names = [row.adapter_name(index) for index in row.workload.draws()]
        if not row.cold:
            await self._warm_up(row, names)
        client_before = time.process_time()
        http_before = self._server.cpu_seconds()
        began = time.perf_counter()
        if row.cold:
            traces = await self._load_and_ask_each(row.workload, names)
            report = summarize(row.workload, traces[1:])  # the first has warmed the server up
            value = report.first_token_ms.p50
        else:
            report = summarize(row.workload, await self._send(row.workload, names))
            value = report.output_tokens_per_s
        seconds = time.perf_counter() - began
        client_cpu = (time.process_time() - client_before) / seconds
        http_cpu = (self._server.cpu_seconds() - http_before) / seconds
        return Figure(value, report, client_cpu, http_cpu)

    async def _warm_up(self, row: Row, names: list[str]) -> None:
        """Load and use every adapter, and then have the row's kernels compiled."""
        workload = row.workload
        distinct = list(row.adapters())
        if distinct:
            async with aiohttp.ClientSession() as session:
                await asyncio.gather(*(self._load(session, name) for name in distinct))
            one_each = vary(workload, requests=len(distinct), input_len=16, output_len=2, n=1)
            await self._send(one_each, distinct)
        full_batch = vary(
            workload,
            requests=workload.concurrency,
            input_len=min(workload.input_len, 512),
            output_len=_WARM_UP_TOKENS,
        )
        await self._send(full_batch, names)
        # vLLM compiles a kernel when a step first needs it. Which one depends on the size of the
        # step, and on whether 16 divides it.
        counts = [count for count in _WARM_UP_PROMPTS if count <= workload.concurrency]
        lengths = [full_batch.input_len, full_batch.input_len + 1]
        for count, input_len in product(counts, lengths):
            few = vary(full_batch, requests=count, input_len=input_len, output_len=1)
            await self._send(few, names)

    async def _load_and_ask_each(self, workload: Workload, names: list[str]) -> list[Trace]:
        """One after the other, load an adapter and send a request. Its time includes the load."""
        traces = []
        async with aiohttp.ClientSession() as session, self._client() as client:
            for name, prompt in zip(names, workload.prompts(client.vocab), strict=True):
                trace = Trace(name, start=time.perf_counter())
                await self._load(session, name)
                await client.send(prompt, workload.sampling(), trace)
                trace.end = time.perf_counter()
                traces.append(trace)
        return traces

    async def _load(self, session: aiohttp.ClientSession, name: str) -> None:
        if name in self._loaded:
            return
        body = {"lora_name": name, "lora_path": str(self._files.adapter(name))}
        url = f"{self._server.url}/v1/load_lora_adapter"
        async with self._load_slots, session.post(url, json=body) as reply:
            text = await reply.text()
        if reply.status != 200:
            raise ManyloraError(f"cannot load {name}: status {reply.status}: {text:.300}")
        self._loaded.add(name)

    async def _send(self, workload: Workload, names: list[str]) -> list[Trace]:
        # A new client each time, since vLLM closes connections that have idled for 5 seconds.
        async with self._client() as client:
            traces = await drive(client, workload, names)
        errors = [trace.error for trace in traces if trace.error]
        if errors:
            raise ManyloraError(f"{len(errors)} requests failed. The first: {errors[0]}")
        return traces

    def _client(self) -> HttpClient:
        return HttpClient(self._server.url, BASE_NAME, min(self._files.spec.vocab, _PROMPT_VOCAB))
