"""Measures an engine through the real server, with a tokenizer, from clients in other processes."""

import asyncio
import json
import logging
import os
import random
import string
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import clients
from manylora.bench.load import Trace, frozen_heap
from manylora.bench.report import Counters, Report, summarize
from manylora.bench.workload import Workload
from manylora.frontend.frontend import Frontend
from manylora.server.app import listening
from manylora.spec.errors import ManyloraError
from manylora.spec.options import ServerOptions

PROCESSES = 4
_LETTERS = string.ascii_lowercase * 2 + "éñжя語文"  # some tokens then end inside a character
_WORDS = "words.json"


def save_tokenizer(folder: Path) -> None:
    """A byte-level BPE that fills the model's vocabulary, as Llama 3's and Qwen's do.

    Its merges spell random words, each of which is one token.
    """
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocab = {byte: i for i, byte in enumerate(sorted(split.alphabet()))}
    merges, words, stream = [], [], random.Random(0)
    while len(vocab) < size:
        word = " " + "".join(stream.choices(_LETTERS, k=stream.randint(2, 10)))
        [(spelt, _)] = split.pre_tokenize_str(word)
        for end in range(2, len(spelt) + 1):
            if spelt[:end] not in vocab and len(vocab) < size:
                vocab[spelt[:end]] = len(vocab)
                merges.append((spelt[: end - 1], spelt[end - 1]))
        if spelt in vocab:
            words.append(word)
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    assert len(tokenizer.encode("".join(words))) == len(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / _WORDS).write_text(json.dumps(words))


@dataclass(frozen=True)
class Served:
    report: Report
    cpu_seconds: float  # of all threads of the server's process, and not the engine's
    loop_seconds: float  # of its event loop's thread alone
    chunks: int  # fewer than tokens if the server or a client fell behind


async def measure(frontend: Frontend, workload: Workload, adapters: list[str]) -> Served:
    words = json.loads((frontend.base.folder / _WORDS).read_text())
    count = min(PROCESSES, workload.concurrency, workload.requests)
    async with AsyncExitStack() as stack:
        url, _ = await stack.enter_async_context(listening(frontend, ServerOptions(port=0)))
        processes = [await stack.enter_async_context(_client()) for _ in range(count)]
        for i, process in enumerate(processes):
            share = msgspec.structs.replace(
                workload,
                requests=len(range(i, workload.requests, count)),
                concurrency=len(range(i, workload.concurrency, count)),
            )
            job = clients.Job(url, words, share, adapters[i::count])
            process.stdin.write(msgspec.json.encode(job) + b"\n")
        for process in processes:
            if not await process.stdout.readline():
                raise ManyloraError("a process of clients did not start")
        before = await frontend.engine.stats()
        with frozen_heap(), _log_to_nowhere():
            cpu, loop = time.process_time(), time.thread_time()
            for process in processes:
                process.stdin.write(b"go\n")
            outputs = await asyncio.gather(*(process.stdout.read() for process in processes))
            cpu, loop = time.process_time() - cpu, time.thread_time() - loop
    after = await frontend.engine.stats()
    # `perf_counter` is one clock for all processes of a machine.
    traces = [each for data in outputs for each in msgspec.json.decode(data, type=list[Trace])]
    report = summarize(workload, traces)
    report.engine, report.counters = frontend.engine.info, Counters.between(before, after)
    return Served(report, cpu, loop, sum(len(trace.deliveries) for trace in traces))


@asynccontextmanager
async def _client() -> AsyncIterator[asyncio.subprocess.Process]:
    command = sys.executable, clients.__file__
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@contextmanager
def _log_to_nowhere() -> Iterator[None]:
    """Each request's line is still written, so that it costs what it does in a server."""
    logger = logging.getLogger("manylora")
    with closing(logging.FileHandler(os.devnull)) as nowhere:
        shown, logger.handlers = logger.handlers, [nowhere, logging.lastResort]
        try:
            yield
        finally:
            logger.handlers = shown
