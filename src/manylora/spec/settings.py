"""The engine's settings, which a user chooses at launch, and sizes in bytes as users write them."""

import re

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Shard
from manylora.spec.sampling import LOGPROBS_MODES

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
#: The fields of `Settings` that are neither a flag nor a keyword of `LLM`.
INTERNAL_SETTINGS = ("torchrun", "emulate_rounding")

_CHOICES = {
    "dtype": ("auto", *ITEM_BYTES),
    "load_format": ("auto", "dummy"),
    "model_impl": ("auto", "transformers"),
    "kv_cache_dtype": ("auto", "fp8"),
    "logprobs_mode": LOGPROBS_MODES,
    "speculation": ("auto", "off"),
}
_COUNTS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "tp", "dp", "pool_tokens")
_SIZES = ("pool_size", "host_cache")
_SWITCHES = (
    "enable_expert_parallel",
    "enable_dp_attention",
    "prefix_caching",
    "return_routed_experts",
    "deterministic",
    "host_prefixes",
    "graphs",
)
_DECIMAL_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY_UNITS = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_UNITS = _DECIMAL_UNITS | _BINARY_UNITS


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """How the engine runs the base model.

    `None` and "auto" leave the choice to the engine, which reports it in `EngineInfo`.
    """

    model: str  # a folder or a hub id
    device: str = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    pool_size: int | None = None  # bytes, for KV and adapters together
    host_cache: int | None = None  # bytes
    load_format: str = "auto"
    model_impl: str = "auto"  # "transformers" runs that library's code in place of a family of ours
    quantization: str | None = None  # the checkpoint's format, or "fp8" to convert a 16-bit one
    kv_cache_dtype: str = "auto"
    emulate_rounding: bool = False  # round activations as FP8 kernels do, where there are none
    tp: int = 1  # tensor parallelism: the ranks that one engine's matrices are divided over
    dp: int = 1  # data parallelism: the number of engines, or replicas
    enable_expert_parallel: bool = False  # each rank holds whole experts
    enable_dp_attention: bool = False  # `dp` then counts attention groups among the `tp` ranks
    torchrun: bool = False  # torchrun has started the ranks, perhaps on several machines
    memory_fraction: float | None = None  # of a GPU's memory, for weights, pool and all else
    pool_tokens: int | None = None  # another way to give the pool's size
    prefix_caching: bool = True
    host_prefixes: bool = False  # prefixes that the pool evicts go to the host cache
    graphs: bool = True  # CUDA graphs
    speculation: str = "auto"
    seed: int | None = None  # from which the seeds of requests that name none are drawn
    logprobs_mode: str = "raw_logprobs"  # of requests that name none
    deterministic: bool = False  # a request's bits depend on nothing that runs beside or before it
    return_routed_experts: bool = False  # steps record each token's experts, for requests that ask

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            value = getattr(self, name)
            if value not in allowed:
                raise ModelError(f"{name} is {value!r}; choose one of {', '.join(allowed)}.")
        for name in (*_COUNTS, *_SIZES):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 0 < value < 2**62):
                raise ModelError(f"{name} is {value!r}; it must be a positive whole number.")
        for name in _SWITCHES:
            value = getattr(self, name)
            if type(value) is not bool:
                raise ModelError(f"{name} is {value!r}; it must be True or False.")
        if self.seed is not None and type(self.seed) is not int:
            raise ModelError(f"seed is {self.seed!r}; it must be a whole number.")
        fraction = self.memory_fraction
        if fraction is not None and (type(fraction) not in (int, float) or not 0 < fraction <= 1):
            raise ModelError(f"memory_fraction is {fraction!r}; it must be in (0, 1].")
        if self.host_prefixes and not self.prefix_caching:
            raise ModelError("--host-prefixes keeps cached prefixes, so it needs prefix caching.")
        if self.tp % self.dp_groups:
            raise ModelError(
                f"with --enable-dp-attention, --dp {self.dp} must divide --tp {self.tp}."
            )
        if self.model_impl == "transformers":
            for is_given, flag in (
                (self.tp > 1, "--tp"),
                (self.quantization, "--quantization"),
                (self.kv_cache_dtype != "auto", "--kv-cache-dtype"),
            ):
                if is_given:
                    raise ModelError(f"--model-impl transformers does not support {flag}.")

    @property
    def replicas(self) -> int:
        """The number of engines, each with a whole copy of the model."""
        return 1 if self.enable_dp_attention else self.dp

    @property
    def dp_groups(self) -> int:
        """The number of attention groups in an engine, each with its own sequences and KV."""
        if not self.enable_dp_attention:
            return 1
        if self.dp == 1:  # no number was given, and each rank is a group
            return self.tp
        return self.dp

    def shard(self, rank: int = 0) -> Shard:
        """Which part of the model a rank holds."""
        return Shard(rank, self.tp, self.dp_groups, self.enable_expert_parallel)


def parse_size(size: str | int) -> int:
    """Read a number of bytes such as "512MiB", "8 GB" or "1.5G"."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if not match:
        raise ModelError(f"{size!r} is not a size; write it like 512MiB or 8GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: int) -> str:
    """Write a number of bytes for a reader, in a form that `parse_size` takes."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} B"
