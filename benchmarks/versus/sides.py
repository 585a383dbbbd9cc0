"""The command line of each *side*, manylora and vLLM, for the rows that one server is to run.

manylora runs with its defaults. vLLM gets the flags that suit each row, so it takes more servers.
A *slot* is vLLM's place on the GPU for one adapter. Its LoRA kernels start programs for every
slot, and compute each at the largest rank, so it is fastest with no more of either than a row uses.
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from benchmarks.versus.files import ModelFiles
from benchmarks.versus.rows import Row
from manylora.spec.errors import ManyloraError

BASE_NAME = "base"
MAX_SLOTS = 64  # more slow every prompt step down; with fewer, more requests wait for a slot
_STEP_TOKENS = 8192  # vLLM's own choice on an H100 or H200; docs/benchmarks.md compares others
# vLLM captures 51 sizes by default. These hold the steps that rows mostly take, and start sooner.
_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256, 384, 512)
_ASK_VLLM = """
import importlib.metadata, importlib.util, json
has_flashinfer = importlib.util.find_spec("flashinfer") is not None
print(json.dumps([importlib.metadata.version("vllm"), has_flashinfer]))
"""


@dataclass(frozen=True)
class Launch:
    """How one server is started, apart from its model's folder and its port."""

    flags: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def as_line(self) -> str:
        assignments = [f"{name}={value}" for name, value in self.environment.items()]
        return shlex.join([*assignments, *self.flags])


class Side(Protocol):
    name: str
    version: str
    program: Sequence[str]  # the command line up to the model's folder
    extra: Launch  # what the user has added to every server's flags and environment

    def server_key(self, row: Row) -> Hashable:
        """Rows with equal keys share a server."""

    def launch(self, rows: list[Row], files: ModelFiles, cache_bytes: int | None) -> Launch:
        """`cache_bytes` bounds the KV cache and the adapters. None leaves it all of the GPU."""


class Manylora:
    name = "manylora"
    program = (sys.executable, "-m", "manylora", "serve")

    def __init__(self, extra: Launch) -> None:
        self.version = version("manylora")
        self.extra = extra

    def server_key(self, row: Row) -> Hashable:
        return row.model

    def launch(self, rows: list[Row], files: ModelFiles, cache_bytes: int | None) -> Launch:
        # Random weights repeat themselves, so that nearly every draft would be accepted.
        flags = [*_common_flags(rows), "--speculation", "off", "--no-log-requests"]
        if cache_bytes:
            flags += ["--pool-size", str(cache_bytes)]
        return Launch([*flags, *self.extra.flags], self.extra.environment)


class Vllm:
    name = "vllm"

    def __init__(self, python: Path, extra: Launch) -> None:
        self.program = (str(python), "-m", "vllm.entrypoints.openai.api_server", "--model")
        self.extra = extra
        try:
            answer = subprocess.run([python, "-c", _ASK_VLLM], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise ManyloraError(
                f"{python} is no Python that has vLLM. Install it as docs/benchmarks.md shows, "
                "name another with --vllm-python, or pass --only manylora."
            ) from error
        self.version, self._has_flashinfer = json.loads(answer.stdout)

    def server_key(self, row: Row) -> Hashable:
        kind = (row.cold, _is_one_stream(row), _shares_prompts(row))
        return row.model, _slots(row), row.max_rank, kind

    def launch(self, rows: list[Row], files: ModelFiles, cache_bytes: int | None) -> Launch:
        flags = [*_common_flags(rows), *_size_flags(rows), *_lora_flags(rows, files)]
        flags += ["--disable-uvicorn-access-log", "--disable-log-stats"]
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
            "VLLM_HOST_IP": "127.0.0.1",
        }
        row = rows[0]  # the others have its `server_key`

        if _slots(row):
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if row.cold:
            environment["OMP_NUM_THREADS"] = "1"  # its quickest loads had one thread
        if _is_one_stream(row):
            # LoRA then runs beside the base product. That takes more passes over the outputs,
            # which is nothing for one token and much for a step of prompts.
            environment["VLLM_LORA_ENABLE_DUAL_STREAM"] = "1"
            if row.model.shape.endswith("-gptq"):
                flags += ["--linear-backend", "marlin"]  # its 4-bit kernel for few tokens
        else:
            flags += ["--stream-interval", "8"]  # which takes load off its HTTP process
        if not _shares_prompts(row):
            flags += ["--no-enable-prefix-caching"]
        if files.spec.vision:
            flags += ["--language-model-only"]
        if not self._has_flashinfer:  # it would not fall back by itself
            environment["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
            environment["VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"] = "0"
            flags += ["--gdn-prefill-backend", "triton"]

        if cache_bytes:
            # With a size given, the utilization is only the share that must be free at the start.
            kv_bytes = cache_bytes - _slots(row) * files.adapter_bytes(row.max_rank)
            flags += ["--kv-cache-memory-bytes", str(kv_bytes), "--gpu-memory-utilization", "0.02"]
        else:
            flags += ["--gpu-memory-utilization", "0.95"]
        # Of a flag that is given twice, the last counts.
        return Launch([*flags, *self.extra.flags], environment | self.extra.environment)


def _common_flags(rows: list[Row]) -> list[str]:
    flags = ["--load-format", "dummy", "--dtype", "bfloat16", "--served-model-name", BASE_NAME]
    quantization = rows[0].model.quantization
    if quantization:
        flags += ["--quantization", quantization]
    return flags


def _size_flags(rows: list[Row]) -> list[str]:
    context = max(row.workload.input_len + row.workload.output_len for row in rows)
    sequences = max(row.sequences for row in rows)
    return [
        *("--max-model-len", str(max(context, 2048))),
        *("--max-num-seqs", str(max(sequences, 16))),
        *("--max-num-batched-tokens", str(_STEP_TOKENS)),
        *("--cudagraph-capture-sizes", *map(str, _graph_sizes(rows))),
    ]


def _graph_sizes(rows: list[Row]) -> Sequence[int]:
    """With one sequence at a time, a step has either a whole prompt or a single token."""
    if all(row.sequences == 1 for row in rows):
        return sorted({1, *(row.workload.input_len for row in rows)})
    return _GRAPH_SIZES


def _lora_flags(rows: list[Row], files: ModelFiles) -> list[str]:
    names = {name for row in rows for name in row.adapters()}
    if not names:
        return []
    return [
        "--enable-lora",
        *("--max-loras", str(_slots(rows[0]))),
        *("--max-lora-rank", str(rows[0].max_rank)),
        *("--max-cpu-loras", str(len(names))),
        # Otherwise it also runs LoRA kernels for the embedding, the head and the experts.
        *("--lora-target-modules", *files.target_names()),
    ]


def _slots(row: Row) -> int:
    return min(len(row.adapters()), row.workload.concurrency, MAX_SLOTS)


def _is_one_stream(row: Row) -> bool:
    """A cold row has one request at a time too, but its only step is a prompt."""
    return row.sequences == 1 and not row.cold


def _shares_prompts(row: Row) -> bool:
    """vLLM's choices of one prompt share its KV only through the prefix cache."""
    return row.workload.n > 1
