"""What a user may choose at launch."""

import re

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.shards import Shard

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_UNITS = {"": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("i", 1024))
}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """`None` and "auto" leave the choice to the engine, which reports it in `EngineInfo`."""

    model: str  # a folder or a hub id
    device: str = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    pool_size: int | None = None  # bytes, for KV and adapters together
    host_cache: int | None = None  # bytes
    load_format: str = "auto"
    quantization: str | None = None  # "fp8" converts a 16-bit checkpoint; others must be its own
    kv_cache_dtype: str = "auto"
    emulate_rounding: bool = False  # round activations as FP8 kernels do, where there are none
    tp: int = 1  # ranks that one engine's matrices are divided over
    dp: int = 1  # engines
    enable_expert_parallel: bool = False  # each rank holds whole experts
    enable_dp_attention: bool = False  # then `dp` is not engines, but groups of the `tp` ranks
    torchrun: bool = False  # it has started the ranks, perhaps on several machines
    memory_fraction: float | None = None  # of a GPU's memory, for weights, pool and all else
    pool_tokens: int | None = None  # another way to give the pool's size
    prefix_caching: bool = True
    graphs: bool = True
    seed: int | None = None  # from which the seeds of requests that name none are drawn

    def __post_init__(self) -> None:
        choices = {
            "dtype": ("auto", *ITEM_BYTES),
            "load_format": ("auto", "dummy"),
            "kv_cache_dtype": ("auto", "fp8"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise ModelError(f"{name} is {value!r}; choose one of {', '.join(allowed)}.")
        counts = "max_model_len", "max_num_seqs", "max_num_batched_tokens", "tp", "dp"
        for name in (*counts, "pool_size", "pool_tokens", "host_cache"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 0 < value < 2**62):
                raise ModelError(f"{name} is {value!r}; it must be a positive whole number.")
        if self.memory_fraction is not None and not 0 < self.memory_fraction <= 1:
            raise ModelError(f"memory_fraction is {self.memory_fraction}; it must be in (0, 1].")
        if self.tp % self.groups:
            raise ModelError(
                f"with --enable-dp-attention, --dp {self.dp} must divide --tp {self.tp}."
            )

    @property
    def replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.dp

    @property
    def groups(self) -> int:
        """Without a `dp`, each rank is one."""
        return (self.tp if self.dp == 1 else self.dp) if self.enable_dp_attention else 1

    def shard(self, rank: int = 0) -> Shard:
        return Shard(rank, self.tp, self.groups, self.enable_expert_parallel)


def parse_size(size: str | int) -> int:
    """Read a number of bytes such as "512MiB", "8 GB" or "1.5G"."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if not match:
        raise ModelError(f"{size!r} is not a size; write it like 512MiB or 8GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} B"
