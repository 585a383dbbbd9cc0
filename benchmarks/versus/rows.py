"""What the comparison measures. A *row* is one workload on one model, and gives one figure."""

import math
from dataclasses import dataclass, replace

from msgspec.structs import replace as vary

from benchmarks.suite_rows import ROLLOUT
from manylora.bench.workload import MIXED_RANKS, Popularity, Workload


@dataclass(frozen=True)
class Model:
    """A shape of `manylora.bench.shapes`, and the `--quantization` that both servers get."""

    shape: str
    quantization: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    model: Model
    workload: Workload
    #: The figure of a cold row is the time from loading an adapter that the server has never seen
    #: to its first token. That of any other row is its output tokens a second.
    cold: bool = False
    beside_ceiling: bool = False  # whether to note how near it comes to what memory allows

    def adapter_name(self, index: int) -> str:
        kind = "cold" if self.cold else "lora"
        return f"{kind}-{index}-r{self.workload.rank(index)}"

    def adapters(self) -> dict[str, int]:
        """The index of each adapter that the row's requests draw, by name."""
        return {self.adapter_name(index): index for index in sorted(set(self.workload.draws()))}

    @property
    def max_rank(self) -> int:
        return max(self.workload.ranks)

    @property
    def sequences(self) -> int:
        """The most sequences that run at once."""
        return self.workload.concurrency * self.workload.n


LLAMA = Model("llama-3.1-8b")
SMALL = Model("qwen3-0.6b")

STREAM = Workload(requests=2, input_len=128, output_len=512, concurrency=1)
STREAM_R16 = vary(STREAM, adapters=1)
# The first of these requests only warms up.
FIRST_COLD = vary(
    STREAM, requests=8, input_len=512, output_len=1, adapters=8, popularity=Popularity.CYCLE
)
BATCH = Workload(requests=1024, input_len=512, output_len=128, concurrency=256)
BATCH_8 = vary(BATCH, adapters=8, popularity=Popularity.CYCLE)
ZIPF = vary(BATCH, adapters=1000, ranks=MIXED_RANKS)  # its requests draw 343 of them
LONG = vary(BATCH_8, requests=16, concurrency=16, input_len=16384)


def stream_and_batch(name: str, model: Model) -> list[Row]:
    return [Row(f"{name}-stream-r16", model, STREAM_R16), Row(f"{name}-batch-8", model, BATCH_8)]


ROWS = [
    Row("stream-r16", LLAMA, STREAM_R16, beside_ceiling=True),
    Row("first-cold", LLAMA, FIRST_COLD, cold=True),
    Row("batch", LLAMA, BATCH),
    Row("batch-8", LLAMA, BATCH_8),
    Row("long", LLAMA, LONG),
    Row("rollout", LLAMA, ROLLOUT),
    Row("zipf", LLAMA, ZIPF),
    Row("0.6b-stream", SMALL, STREAM),
    Row("0.6b-stream-r16", SMALL, STREAM_R16),
    *stream_and_batch("fp8", replace(LLAMA, quantization="fp8")),
    *stream_and_batch("4bit", Model("llama-3.1-8b-gptq")),
    *stream_and_batch("qwen3.5", Model("qwen3.5-9b")),
    *stream_and_batch("gpt-oss", Model("gpt-oss-20b")),
    *stream_and_batch("moe", Model("qwen3-30b-a3b")),
]


def scaled_down(row: Row) -> Row:
    """The row on the `tiny` shape, with a workload that suits a CPU."""
    full = row.workload
    small = vary(
        full,
        requests=min(full.requests, 12),
        concurrency=min(full.concurrency, 4),
        input_len=full.input_len // 32,
        output_len=math.ceil(full.output_len / 64),
    )
    return replace(row, model=Model("tiny"), workload=small)
