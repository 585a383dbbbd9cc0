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
from manylora.bench.report import EngineCounters, Report, summarize
from manylora.bench.workload import Workload
from manylora.frontend.frontend import Frontend
from manylora.server.app import listening
from manylora.spec.errors import ManyloraError
from manylora.spec.options import ServerOptions

CLIENT_PROCESSES = 4
_LETTERS = string.ascii_lowercase * 2 + "éñжя語文"  # some tokens then end inside a character
_WORDS = "words.json"


def save_tokenizer(folder: Path) -> None:
    """Save a byte-level BPE, like Llama 3's and Qwen's, of the size of the model's vocabulary.

    Its merges spell random words, each of which is one token. The words are saved too, for the
    clients to make prompts of.
    """
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocab = {byte: i for i, byte in enumerate(sorted(split.alphabet()))}
    merges = []
    words = []
    rng = random.Random(0)
    while len(vocab) < size:
        word = " " + "".join(rng.choices(_LETTERS, k=rng.randint(2, 10)))
        [(spelt, _)] = split.pre_tokenize_str(word)
        # Each prefix of the word becomes a token: the prefix before it, merged with one byte.
        for end in range(2, len(spelt) + 1):
            if spelt[:end] not in vocab and len(vocab) < size:
                vocab[spelt[:end]] = len(vocab)
                merges.append((spelt[: end - 1], spelt[end - 1]))
        if spelt in vocab:
            words.append(word)
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.ByteLevel()
    assert len(tokenizer.encode("".join(words))) == len(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / _WORDS).write_text(json.dumps(words))


@dataclass(frozen=True)
class HttpRun:
    """A run's report, and what the run cost the server."""

    report: Report
    cpu_seconds: float  # of all threads of the server's process, and not the engine's
    loop_seconds: float  # of its event loop's thread alone
    chunks: int  # fewer than tokens if the server or a client fell behind


async def measure(frontend: Frontend, workload: Workload, adapters: list[str]) -> HttpRun:
    """Serve the frontend on a free port, and divide the workload between processes of clients."""
    words = json.loads((frontend.base.folder / _WORDS).read_text())
    count = min(CLIENT_PROCESSES, workload.concurrency, workload.requests)
    async with AsyncExitStack() as stack:
        url, _ = await stack.enter_async_context(listening(frontend, ServerOptions(port=0)))
        processes = [await stack.enter_async_context(_client_process()) for _ in range(count)]
        for i, process in enumerate(processes):
            share = msgspec.structs.replace(
                workload,
                requests=len(range(i, workload.requests, count)),
                concurrency=len(range(i, workload.concurrency, count)),
            )
            job = clients.ClientJob(url, words, share, adapters[i::count])
            process.stdin.write(msgspec.json.encode(job) + b"\n")
        for process in processes:
            if not await process.stdout.readline():
                raise ManyloraError("a process of clients did not start")
        before = await frontend.engine.stats()
        with frozen_heap(), _log_to_nowhere():
            cpu_before = time.process_time()
            loop_before = time.thread_time()
            for process in processes:
                process.stdin.write(b"go\n")
            outputs = await asyncio.gather(*(process.stdout.read() for process in processes))
            cpu_seconds = time.process_time() - cpu_before
            loop_seconds = time.thread_time() - loop_before
    after = await frontend.engine.stats()
    # `perf_counter` is one clock for all processes of a machine.
    traces = [each for data in outputs for each in msgspec.json.decode(data, type=list[Trace])]
    report = summarize(workload, traces)
    report.engine = frontend.engine.info
    report.counters = EngineCounters.between(before, after)
    chunks = sum(len(trace.deliveries) for trace in traces)
    return HttpRun(report, cpu_seconds, loop_seconds, chunks)


@asynccontextmanager
async def _client_process() -> AsyncIterator[asyncio.subprocess.Process]:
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
    """Send the request log to /dev/null, where each line still costs what it does in a server."""
    logger = logging.getLogger("manylora")
    with closing(logging.FileHandler(os.devnull)) as nowhere:
        handlers = logger.handlers
        logger.handlers = [nowhere, logging.lastResort]  # the second still shows warnings
        try:
            yield
        finally:
            logger.handlers = handlers
