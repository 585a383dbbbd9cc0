"""Measures how much one demanding client, the *neighbour*, delays the others on a real server.

    python -m benchmarks.neighbours [--scenario NAME ...] [--list]

It starts `manylora serve` on loopback with a tiny random model and three adapters. In each scenario
the neighbour uses one adapter. Meanwhile a *stream* runs on the second, and *probes*, which are
5-token requests on new connections, go to the third one after another. It prints the slowest probe
and the stream's longest gap, in seconds, and exits with 1 if a probe failed.

The neighbour has a process of its own, so its large bodies do not delay the measuring.
"""

import argparse
import asyncio
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import starmap
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import psutil

Json = dict[str, Any]
COMPLETIONS = "/v1/completions"
PROBE_TIMEOUT_SECONDS = 30
PROBE_PAUSE_SECONDS = 0.05
MAX_QUEUED = 512
MAX_NUM_SEQS = 512
CONTEXT = 32_768
ENDLESS = {"model": "neighbour", "prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@dataclass(frozen=True)
class Scenario:
    about: str
    bodies: Callable[[], list[Json]]  # of the neighbour's requests
    path: str = COMPLETIONS
    probe: Json = field(default_factory=dict)  # more fields for the probes
    new_regexes: bool = False  # each probe brings a small regex that no cache has seen
    ramp_seconds: float = 0  # over which the requests are spread; else they go all at once
    front_share: float = 1  # of the time; for the rest, the server's process is stopped


def _scored(**fields: Any) -> list[Json]:
    prompts = [[5 + prompt] * 500 for prompt in range(40)]
    return [{"model": "neighbour", "prompt": prompts, "max_tokens": 1, **fields}]


def _scored_by_sglang() -> list[Json]:
    [body] = _scored()
    logprobs = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 100}
    sampling = {"sampling_params": {"max_new_tokens": 1}}
    return [{"input_ids": body["prompt"], "lora_path": "neighbour", **logprobs, **sampling}]


def _mixes() -> list[Json]:
    mixes = [{"neighbour": 1 + number / 1000} for number in range(1, 301)]
    return [ENDLESS | {"model": "base", "adapters": mix, "n": 3} for mix in mixes]


def _long_prompts() -> list[Json]:
    return [body for token in range(5, 13) for body in _short(prompt=[token] * 32_000)]


def _large_schemas() -> list[Json]:
    return [body for prefix in "abcdefgh" for body in _large_schema(prefix)]


def _large_schema(prefix: str = "p") -> list[Json]:
    properties = {f"{prefix}{number}": {"type": "integer"} for number in range(6000)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    response_format = {"type": "json_schema", "json_schema": {"name": "large", "schema": schema}}
    return _short(n=32, response_format=response_format)


def _many_streams() -> list[Json]:
    return [ENDLESS | {"stream": True}] * 500


def _short(**fields: Any) -> list[Json]:
    return [{"model": "neighbour", "prompt": "a", "max_tokens": 16, **fields}]


SCENARIOS = {
    "alone": Scenario("no neighbour", list),
    "long-prompt": Scenario("a prompt of 32,000 tokens", lambda: _short(prompt=[5] * 32_000)),
    "long-prompts": Scenario("eight such prompts", _long_prompts),
    "same-adapter": Scenario(
        "the same, with probes on its own adapter", _long_prompts, probe={"model": "neighbour"}
    ),
    "full-queue": Scenario("fills --max-queued", lambda: [ENDLESS | {"n": 8}] * 200),
    "mixes": Scenario("300 mixes that differ in a weight", _mixes),
    "schema": Scenario(
        "6,000 properties with n=32",
        _large_schema,
        new_regexes=True,
    ),
    "schemas": Scenario("eight different ones of those", _large_schemas, new_regexes=True),
    "echo": Scenario("logprobs=100 on 40 x 500 tokens", lambda: _scored(echo=True, logprobs=100)),
    "echo-stream": Scenario(
        "the same, streamed", lambda: _scored(echo=True, logprobs=100, stream=True)
    ),
    "prompt-logprobs": Scenario("the same in vLLM's form", lambda: _scored(prompt_logprobs=100)),
    "sglang-logprobs": Scenario("the same in SGLang's form", _scored_by_sglang, "/generate"),
    "empty-lists": Scenario("14 MB of []", lambda: _short(ignored=[[]] * 4_700_000)),
    "token-ids": Scenario(
        "15 MB of token ids, truncated",
        lambda: _short(prompt=[[255] * 30_000] * 128, truncate_prompt_tokens=10),
    ),
    "logit-bias": Scenario(
        "a logit_bias of a million entries",
        lambda: _short(logit_bias=dict.fromkeys(range(1_000_000), 1)),
    ),
    "truncation": Scenario(
        "15 MB of text, truncated",
        lambda: _short(prompt="in the night " * 1_150_000, truncate_prompt_tokens=100),
    ),
    "burst": Scenario("500 streams that start at once", _many_streams),
    "many-streams": Scenario(
        "500 streams that start within 5 s, and a server that runs 1/4 of the time",
        _many_streams,
        ramp_seconds=5,
        front_share=0.25,
    ),
    "starved-burst": Scenario("the same, all at once", _many_streams, front_share=0.25),
}


# The neighbour's process


def run_neighbour(url: str, name: str, seconds: float, parent: Connection) -> None:
    """Make the bodies, say so, send them, and report how many replies had each status."""
    scenario = SCENARIOS[name]
    bodies = [json.dumps(body, separators=(",", ":")).encode() for body in scenario.bodies()]
    parent.send("ready")
    parent.recv()
    parent.send(asyncio.run(_send_all(url + scenario.path, bodies, scenario.ramp_seconds, seconds)))


async def _send_all(
    url: str, bodies: list[bytes], ramp_seconds: float, seconds: float
) -> dict[str, int]:
    """A request that is not answered in full after `seconds` counts as "open", and is dropped."""

    async def chunks(body: bytes) -> AsyncIterator[bytes]:
        for start in range(0, len(body), 2**20):
            yield body[start : start + 2**20]

    async def send(number: int, body: bytes) -> str:
        await asyncio.sleep(ramp_seconds * number / len(bodies))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), session.post(url, data=chunks(body)) as response:
                while await response.content.readany():
                    pass
                return str(response.status)
        return "open"

    async with _session() as session:
        return dict(Counter(await asyncio.gather(*starmap(send, enumerate(bodies)))))


# The measuring process


@dataclass
class Measured:
    probes: list[float] = field(default_factory=list)  # the seconds of each
    failures: Counter[str] = field(default_factory=Counter)  # of probes, by status
    longest_gap: float = 0
    last_chunk: float | None = None  # when the stream last had one

    def note_gap(self) -> None:
        now = time.monotonic()
        if self.last_chunk is not None:
            self.longest_gap = max(self.longest_gap, now - self.last_chunk)
        self.last_chunk = now


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


async def _stream(session: aiohttp.ClientSession, url: str, measured: Measured) -> None:
    """Keep one stream running. The wait between one answer and the next counts as a gap too."""
    body = ENDLESS | {"model": "stream", "stream": True}
    while True:
        async with session.post(url + COMPLETIONS, json=body) as response:
            response.raise_for_status()
            while await response.content.readany():
                measured.note_gap()


async def _probe(
    session: aiohttp.ClientSession, url: str, scenario: Scenario, measured: Measured
) -> None:
    body = {"model": "probe", "prompt": "in the", "max_tokens": 5, "ignore_eos": True}
    body |= scenario.probe
    if scenario.new_regexes:
        body["structured_outputs"] = {"regex": f"[ab]{{4}}|{time.time_ns()}"}
    start = time.monotonic()
    try:
        async with (
            asyncio.timeout(PROBE_TIMEOUT_SECONDS),
            session.post(url + COMPLETIONS, json=body) as response,
        ):
            await response.read()
            if response.status != 200:
                measured.failures[str(response.status)] += 1
    except TimeoutError:
        measured.failures["timeout"] += 1
    measured.probes.append(time.monotonic() - start)


async def _starve(front: psutil.Process, share: float) -> None:
    """Let the server's process, but not its engine, run for only this share of every 40 ms."""
    while share < 1:
        await asyncio.sleep(0.04 * share)
        front.suspend()
        try:
            await asyncio.sleep(0.04 * (1 - share))
        finally:
            front.resume()


async def _wait_until_idle(session: aiohttp.ClientSession, url: str) -> None:
    """Also empties the prefix cache, so that no scenario gains from an earlier one."""
    async with session.post(f"{url}/flush_cache?timeout=60") as response:
        response.raise_for_status()


async def measure(
    url: str, front: psutil.Process, scenario: Scenario, neighbour: Connection
) -> Measured:
    """Let the neighbour go, and probe until it has finished, but at least ten times."""
    measured = Measured()
    async with _session() as session:
        await _wait_until_idle(session, url)
        await _probe(session, url, scenario, Measured())  # a first grammar starts a process
        async with asyncio.TaskGroup() as tasks:
            stream = tasks.create_task(_stream(session, url, measured))
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                while measured.last_chunk is None:
                    await asyncio.sleep(0.01)
            starving = tasks.create_task(_starve(front, scenario.front_share))
            neighbour.send("go")
            while not neighbour.poll() or (len(measured.probes) < 10 and not measured.failures):
                await _probe(session, url, scenario, measured)
                await asyncio.sleep(PROBE_PAUSE_SECONDS)
            measured.note_gap()  # the stream may be silent right now
            stream.cancel()
            starving.cancel()
    return measured


def run_scenario(url: str, front: psutil.Process, name: str, seconds: float) -> bool:
    """Print the scenario's row, and return whether every probe was answered."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_neighbour, args=(url, name, seconds, theirs))
    process.start()
    theirs.close()  # so that `recv` fails, and does not hang, if the neighbour dies
    try:
        ours.recv()
        measured = asyncio.run(measure(url, front, SCENARIOS[name], ours))
        statuses = ours.recv()
    finally:
        process.kill()
        process.join()
    probes = sorted(measured.probes)
    replies = " ".join(f"{status}x{count}" for status, count in sorted(statuses.items()))
    failures = f"  probes failed: {dict(measured.failures)}" if measured.failures else ""
    print(
        f"{name:16} {len(probes):6} {probes[len(probes) // 2]:8.3f} {probes[-1]:8.3f}"
        f" {measured.longest_gap:8.3f}  {replies}{failures}",
        flush=True,
    )
    return not measured.failures


@contextmanager
def tiny_server() -> Iterator[tuple[str, psutil.Process]]:
    """The URL and the process of a server on a new random model."""
    # These import torch, which the neighbour's process has no use for.
    from tests.support.launcher import serving
    from tests.support.text import save_tokenizer
    from tests.support.tiny import save_adapter, save_model

    with tempfile.TemporaryDirectory() as folder:
        base = save_tokenizer(save_model(Path(folder, "base"), max_position_embeddings=CONTEXT))
        flags = ["--served-model-name", "base", "--pool-size", "1GiB", "--no-log-requests"]
        flags += ["--max-queued", str(MAX_QUEUED), "--max-num-seqs", str(MAX_NUM_SEQS)]
        for seed, name in enumerate(("neighbour", "stream", "probe")):
            flags += ["--lora", f"{name}={save_adapter(Path(folder, name), base, seed=seed)}"]
        with serving(base, *flags) as server:
            yield server.url, psutil.Process(server.process.pid)
            server.process.terminate()
            server.wait()  # also for the thread that reads its log, before that pipe is closed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=[*SCENARIOS])
    parser.add_argument("--seconds", type=float, default=15, help="a neighbour gives up after it")
    parser.add_argument("--list", action="store_true", help="describe the scenarios")
    arguments = parser.parse_args()
    if arguments.list:
        for name, scenario in SCENARIOS.items():
            print(f"{name:16} {scenario.about}")
        return 0
    with tiny_server() as (url, front):
        print(f"{'':16} {'probes':>6} {'median':>8} {'slowest':>8} {'gap':>8}  neighbour")
        served = [run_scenario(url, front, name, arguments.seconds) for name in arguments.scenario]
    return 0 if all(served) else 1


if __name__ == "__main__":
    sys.exit(main())
