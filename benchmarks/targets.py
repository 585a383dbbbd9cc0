"""The whole engine against its targets for an H100, with default flags and dummy weights.

    python benchmarks/targets.py --list
    python benchmarks/targets.py --json targets.json            # every row
    python benchmarks/targets.py 'stream*' adapters-1000        # some, by name or pattern
    python benchmarks/targets.py --tiny                         # scaled down, to try on a CPU

Rows run in the order of the list, and share an engine where their flags are equal. The exit status
is 1 if a row could not be measured; a missed target is only marked.
"""

# ruff: noqa: E402
import time

LAUNCHED = time.perf_counter()  # a server's start includes these imports

import argparse
import asyncio
import logging
import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

# In place of this folder, whose kernels.py transformers would take for the package of that name.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import through_http
from manylora.bench.local import Local
from manylora.bench.report import Report
from manylora.bench.serve import check_warm_up
from manylora.bench.shapes import with_shape
from manylora.bench.workload import MIXED_RANKS, Popularity, Workload
from manylora.cli.process import run
from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Query
from manylora.spec.errors import ManyloraError
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings

IMPORT_SECONDS = time.perf_counter() - LAUNCHED
READY_SECONDS = 45  # for the 8B shape, with a warm compile cache
RESIDENT = "resident"  # the family of the warm-up's adapter, which one-stream rows use again
REPLACED: WeakKeyDictionary[Local, Report] = WeakKeyDictionary()  # one run gives two rows
vary = msgspec.structs.replace


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str
    report: Report | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Goal:
    """A bound of `number`, plus `share` of the figure of the row `of`."""

    at_least: bool
    number: float = 0
    of: str | None = None
    share: float = 1


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Local, Workload, list[str]], Awaitable[Figure]]
    workload: Workload
    goal: Goal | None = None
    family: str = RESIDENT
    shape: str = "llama-3.1-8b"
    pool_size: int | None = None
    tokenizer: bool = False
    fp8: bool = False  # weights and KV


# How rows are measured


async def checked(local: Local, workload: Workload, adapters: list[str]) -> Report:
    return sound(await local.measure(workload, adapters))


def sound(report: Report) -> Report:
    require(not report.failed, f"requests failed: {report.errors}")
    require(not report.cached_tokens, "prompts hit the prefix cache")
    return report


async def throughput(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    report = await checked(local, workload, adapters)
    return Figure(report.output_tokens_per_s, "tokens/s", report)


async def first_token(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    report = await checked(local, workload, adapters)
    return Figure(report.first_token_ms.p50, "ms", report)


async def cold_throughput(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    return require_cold(await throughput(local, workload, adapters))


async def cold_first_token(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    return require_cold(await first_token(local, workload, adapters))


async def hosted_first_token(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    figure = await first_token(local, workload, adapters)
    hosted = (await local.frontend.engine.stats()).host_adapters
    require(hosted >= len(local.frontend.registry.entries()), "the host cache is too small")
    return figure


async def warm_throughput(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    await checked(local, vary(workload, input_len=1, output_len=1), adapters)
    return await throughput(local, workload, adapters)


async def http_throughput(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    await checked(local, vary(workload, input_len=1, output_len=1), adapters)
    served = await through_http.measure(local.frontend, workload, adapters)
    report = sound(served.report)
    notes = (
        f"server CPU {1e6 * served.cpu_seconds / report.output_tokens:.0f} us a token",
        f"{1e6 * served.loop_seconds / report.output_tokens:.0f} of them in its loop",
        f"{report.output_tokens / served.chunks:.2f} tokens a chunk",
    )
    return Figure(report.output_tokens_per_s, "tokens/s", report, notes)


async def replace_time(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    report = REPLACED[local] = await checked(local, workload, adapters)
    return Figure(report.replacing.replace_ms.p50, "ms", report)


async def replace_gap(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    report = REPLACED.get(local) or await checked(local, workload, adapters)
    return Figure(report.replacing.gap_ratio, "times", report)


async def beside_idle_adapter(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    touch = vary(workload.warm_up(), ranks=(256,))
    idle = await local.stage(touch, "idle")
    await checked(local, touch, idle)
    figure = await throughput(local, workload, adapters)
    again = await checked(local, touch, idle)
    require(not again.counters.adapter_loads, "the idle adapter did not stay in the pool")
    return figure


async def differing_bits(local: Local, workload: Workload, adapters: list[str]) -> Figure:
    [prompt], differing = workload.prompts(local.vocab), 0
    sampling = Sampling(max_tokens=workload.output_len, ignore_eos=True, seed=0, logprobs=5)
    for adapter in (None, *adapters):
        # Each run has a salt of its own, so that both find nothing in the cache.
        [first], [second] = [
            await local.frontend.generate([Query(prompt, sampling, adapter, salt)]) for salt in "ab"
        ]
        require(first.cached_tokens == second.cached_tokens, "the cache states differed")
        differing += sum(a != b for a, b in zip(first.logprobs, second.logprobs, strict=True))
    return Figure(differing, "differ")


def require_cold(figure: Figure) -> Figure:
    loads, used = figure.report.counters.adapter_loads, figure.report.adapters_used
    require(loads >= used, f"only {loads} of {used} adapters started off the device")
    return figure


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ManyloraError(problem)


# The rows

GPTQ, LARGE, SPARSE = "llama-3.1-8b-gptq", "llama-3.1-70b-gptq", "qwen3-30b-a3b"
STREAM = Workload(requests=1, input_len=128, output_len=512, concurrency=1)
STREAM_R16 = vary(STREAM, adapters=1)
BATCH = Workload(requests=1024, input_len=512, output_len=128, concurrency=256, ranks=MIXED_RANKS)


def all_rows() -> list[Row]:
    def least(number: float) -> Goal:
        return Goal(True, number)

    def most(number: float, over: str | None = None) -> Goal:
        return Goal(False, number, over)

    def near(row: str, share: float = 0.95) -> Goal:
        return Goal(True, of=row, share=share)

    def sampled(workload: Workload) -> Workload:
        return vary(workload, temperature=0.8, top_p=0.9)

    def other_shape(name: str, shape: str, stream: Workload, batch: Workload) -> list[Row]:
        return [
            Row(f"{name}-stream", throughput, stream, shape=shape),
            Row(f"{name}-stream-r16", throughput, vary(stream, adapters=1), shape=shape),
            Row(f"{name}-batch", throughput, vary(batch, adapters=0), shape=shape),
            Row(f"{name}-adapters", cold_throughput, batch, family="zipf", shape=shape),
        ]

    def over_http(name: str, workload: Workload) -> list[Row]:
        direct = Row(f"{name}-direct", warm_throughput, workload, family="zipf", tokenizer=True)
        return [direct, replace(direct, name=name, measure=http_throughput, goal=near(direct.name))]

    first = vary(STREAM_R16, requests=21, output_len=1)
    cold = vary(first, adapters=first.requests, popularity=Popularity.CYCLE)
    long = vary(STREAM, requests=3, input_len=32768, output_len=1)
    thousand = vary(BATCH, adapters=1000)
    # The streams are cut off once the replacements are over.
    swap = Workload(requests=4, input_len=128, output_len=3900, replacements=10)
    few = vary(STREAM_R16, requests=200, input_len=512, output_len=128, concurrency=None, rate=20)
    few = vary(few, adapters=8, popularity=Popularity.UNIFORM)
    many, cliff = vary(few, requests=400, adapters=400), Goal(False, of="rate-8", share=1.6)
    # 32B's weights leave about 12 GB: 5 for this batch's KV, and 5 for its adapters.
    narrow = vary(BATCH, requests=96, concurrency=32, adapters=16)
    hundred = vary(BATCH, requests=200, concurrency=100, adapters=100, ranks=(8,))
    hundred = vary(hundred, popularity=Popularity.CYCLE)
    streams = vary(STREAM, requests=64, concurrency=64)
    eight = vary(streams, adapters=8, ranks=(8,), popularity=Popularity.CYCLE)
    return [
        Row("stream", throughput, STREAM, least(160)),
        Row("stream-sampled", throughput, sampled(STREAM), near("stream")),
        Row("stream-r16", throughput, STREAM_R16, least(155)),
        Row("stream-r16-sampled", throughput, sampled(STREAM_R16), near("stream-r16")),
        Row("stream-r16-idle-r256", beside_idle_adapter, STREAM_R16, near("stream-r16", 0.99)),
        Row("stream-dora", throughput, vary(STREAM_R16, dora=True)),
        Row("first-token", first_token, first, most(15)),
        Row("first-token-cold", cold_first_token, cold, most(5, over="first-token"), "cold"),
        Row("replace", replace_time, swap, most(250)),
        Row("replace-gap", replace_gap, swap, most(2)),
        Row("same-bits", differing_bits, vary(STREAM_R16, input_len=512, output_len=32), most(0)),
        Row("long-prompt", first_token, long, most(1700)),
        Row("batch", throughput, BATCH, least(6400)),
        Row("batch-sampled", throughput, sampled(BATCH), near("batch")),
        # It comes before the sweep, which brings the same adapters onto the device.
        Row("adapters-1000", cold_throughput, thousand, least(5000), "zipf"),
        *(
            Row(f"sweep-{count}", throughput, vary(BATCH, adapters=count), family="zipf")
            for count in (8, 64)
        ),
        Row("pool-32gib", cold_throughput, thousand, family="zipf", pool_size=32 * 2**30),
        Row("rate-8", hosted_first_token, few, family="rate", pool_size=8 * 2**30),
        Row("rate-400", hosted_first_token, many, cliff, "rate", pool_size=8 * 2**30),
        *over_http("http", BATCH),
        *over_http("http-adapters", vary(BATCH, adapters=64)),
        Row("4bit-stream-r16", throughput, STREAM_R16, near("stream-r16", 1.8), shape=GPTQ),
        Row("fp8-stream-r16", throughput, STREAM_R16, near("stream-r16", 1.35), fp8=True),
        Row(
            "fp8-adapters-1000",
            cold_throughput,
            thousand,
            near("adapters-1000", 1.25),
            "zipf",
            fp8=True,
        ),
        Row(
            "70b-stream-r8",
            throughput,
            vary(STREAM_R16, output_len=128, ranks=(8,)),
            None,
            "r8",
            LARGE,
        ),
        Row("70b-adapters", throughput, hundred, None, "r8", LARGE),
        Row("moe-stream", throughput, STREAM, least(170), shape=SPARSE),
        Row("moe-streams", throughput, streams, shape=SPARSE),
        Row("moe-adapters", warm_throughput, eight, near("moe-streams", 0.8), "r8", SPARSE),
        *other_shape("0.6b", "qwen3-0.6b", STREAM, thousand),
        *other_shape("32b", "qwen2.5-32b", vary(STREAM, output_len=128), narrow),
    ]


def scaled_down(row: Row) -> Row:
    if row.workload.replacements:
        return replace(row, workload=vary(row.workload, replacements=3))
    workload = vary(
        row.workload,
        requests=min(row.workload.requests, 24),
        input_len=row.workload.input_len // 16,
        output_len=-(-row.workload.output_len // 32),
        concurrency=row.workload.concurrency and min(row.workload.concurrency, 8),
    )
    return replace(row, workload=workload, pool_size=row.pool_size and row.pool_size // 2**14)


# Running and recording


@dataclass
class Results:
    path: Path | None
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    shape: str = ""  # of the engine that runs now

    def add(self, name: str, figure: Figure, goal: Goal | None, **seconds: float) -> None:
        bound, met, verdict = self._bound(goal), None, ""
        if bound is not None:
            met = figure.value >= bound if goal.at_least else figure.value <= bound
            verdict = f"{'>=' if goal.at_least else '<='} {bound:,.1f} {'ok' if met else 'MISSED'}"
        elif goal:
            verdict = f"(needs {goal.of})"
        notes = [*figure.notes, *(describe(figure.report) if figure.report else [])]
        notes += [f"{what} {took:.1f} s" for what, took in seconds.items() if took >= 0.05]
        line = f"{figure.value:>9,.1f} {figure.unit:<9} {verdict:<18} {'; '.join(notes)}"
        record = {"value": figure.value, "unit": figure.unit, "target": bound, "met": met}
        self._record(
            name,
            line,
            record | {"seconds": seconds, "report": figure.report, "notes": figure.notes},
        )

    def fail(self, name: str, error: Exception) -> None:
        if not isinstance(error, ManyloraError | TimeoutError):
            traceback.print_exception(error)
        self._record(name, f"FAILED: {error!r:.600}", {"error": repr(error)})

    def save(self) -> None:
        if self.path:
            self.path.write_bytes(msgspec.json.format(msgspec.json.encode(self.rows)) + b"\n")

    def _bound(self, goal: Goal | None) -> float | None:
        if goal is None or goal.of is None:
            return goal and goal.number
        other = self.rows.get(goal.of, {}).get("value")
        return None if other is None else goal.number + goal.share * other

    def _record(self, name: str, line: str, record: dict[str, Any]) -> None:
        print(f"{name:<33}{line}".rstrip(), flush=True)
        self.rows[name] = {"shape": self.shape} | record
        self.save()


def describe(report: Report) -> list[str]:
    notes = [f"{report.seconds:.1f} s", f"first token p50 {report.first_token_ms.p50:,.1f} ms"]
    if gaps := report.inter_token_ms:
        notes.append(f"gap p50 {gaps.p50:.2f} p99 {gaps.p99:.1f} ms")
    if swaps := report.replacing:
        before, meanwhile = swaps.gap_before_ms, swaps.gap_meanwhile_ms
        notes.append(f"gap before p50 {before.p50:.2f} max {before.max:.1f} ms")
        notes.append(
            f"meanwhile max {meanwhile.max:.1f} ms; replace max {swaps.replace_ms.max:.0f} ms"
        )
    counts = {"adapters": report.adapters_used} | msgspec.structs.asdict(report.counters)
    return [*notes, " ".join(f"{name}={count}" for name, count in counts.items() if count)]


async def run_row(local: Local, row: Row, results: Results) -> None:
    began = time.perf_counter()
    adapters = await local.stage(row.workload, row.family)
    staging = time.perf_counter() - began
    figure = await row.measure(local, row.workload, adapters)
    results.add(row.name, figure, row.goal, staging=staging)


async def run_engine(
    label: str, settings: Settings, rows: list[Row], results: Results, patience: float
) -> None:
    began = time.perf_counter()
    async with Frontend(settings) as frontend:
        ready = Figure(IMPORT_SECONDS + time.perf_counter() - began, "s")
        goal = Goal(False, READY_SECONDS) if rows[0].shape == Row.shape else None
        results.add(f"ready:{label}", ready, goal, imports=IMPORT_SECONDS)
        local = Local(frontend)
        async with asyncio.timeout(patience):
            for warm_up in (STREAM.warm_up(), STREAM_R16.warm_up()):
                check_warm_up(await local.measure(warm_up, await local.stage(warm_up, RESIDENT)))
        for row in rows:
            try:
                async with asyncio.timeout(patience):
                    await run_row(local, row, results)
            except Exception as error:
                results.fail(row.name, error)
                # Raises if the engine has died or hangs, when its other rows would fare no better.
                await asyncio.wait_for(frontend.engine.stats(), 10)
        late = Figure((await frontend.engine.stats()).late_compiles, "kernels")
        results.add(f"late-compiles:{label}", late, Goal(False, 0))


async def run_all(rows: list[Row], results: Results, tiny: bool, patience: float) -> None:
    logging.getLogger("manylora").addFilter(lambda line: "no tokenizer" not in line.getMessage())
    engines = groupby(rows, lambda row: (row.shape, row.pool_size, row.tokenizer, row.fp8))
    for (shape, pool_size, tokenizer, fp8), group in engines:
        shared = list(group)
        label = (
            f"{shape}-{shared[0].name.partition('-')[0]}"
            if pool_size or tokenizer or fp8
            else shape
        )
        results.shape = "tiny" if tiny else shape
        flags = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if fp8 else {}
        try:
            with with_shape(
                Settings(model=results.shape, pool_size=pool_size, **flags)
            ) as settings:
                if tokenizer:
                    through_http.save_tokenizer(Path(settings.model))
                await run_engine(label, settings, shared, results, patience)
        except Exception as error:
            results.fail(f"engine:{label}", error)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns (default: all)")
    parser.add_argument("--list", action="store_true", help="show the rows and run nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="written anew after each row")
    parser.add_argument("--tiny", action="store_true", help="a toy model and small workloads")
    parser.add_argument("--timeout", type=float, default=240, help="seconds that a row may take")
    args = parser.parse_args()
    rows = [scaled_down(row) if args.tiny else row for row in all_rows()]
    for pattern in args.rows:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            parser.error(f"no row is called {pattern!r}; see --list")
    rows = [row for row in rows if any(fnmatchcase(row.name, pattern) for pattern in args.rows)]
    if args.list:
        for row in rows:
            load = row.workload
            print(
                f"{row.name:<22}{row.shape:<20}requests={load.requests} in={load.input_len} "
                f"out={load.output_len} concurrency={load.concurrency} adapters={load.adapters}"
            )
        return
    results = Results(args.json)
    results.save()  # a bad path shows before any engine starts
    run(run_all(rows, results, args.tiny, args.timeout))
    sys.exit(any("error" in record for record in results.rows.values()))


if __name__ == "__main__":
    main()
