"""A base model's architecture, from its config.json alone."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.quantization import Quantization, choose_quantization, parse_quantization
from manylora.spec.rope import Rope, read_rope
from manylora.spec.vision import Vision

MAX_HEAD_DIM = 256
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # older GPTQ and AWQ saves


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    """A token takes the `per_token` best experts of the `kept_groups` best groups."""

    count: int
    per_token: int
    intermediate: int
    layers: frozenset[int]  # the others have a dense MLP
    shared: int = 0  # the width of the shared experts together
    sigmoid: bool = False  # else scores are a softmax over all experts
    biased: bool = False  # a stored bias is added to scores to choose, and not to weigh
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # a group's score is the sum of so many of its best: 1 or 2
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this


class Latent(msgspec.Struct, frozen=True, kw_only=True):
    """Latent attention. As it is cached, it has one KV head of `rope + rank` dimensions."""

    query_rank: int | None
    rank: int
    nope: int
    rope: int
    value: int
    norm_eps: float = 1e-6


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a token sees, itself included
    context: int
    rope: Rope
    norm_eps: float
    tied: bool
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    qk_norm: bool
    fused: frozenset[str]  # which of qkv_proj and gate_up_proj are stored as one module
    # A layer's norms, in order of use. With four, each block's output is normed too.
    layer_norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    norm_offset: float = 0.0  # added to the stored weights of every norm
    gelu: bool = False  # with tanh, in place of SiLU
    local_rope: Rope | None = None  # for layers with a window, if it differs
    attention_scale: float | None = None  # if not head_dim ** -0.5
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's output
    logit_scale: float = 1.0
    experts: Experts | None = None
    latent: Latent | None = None
    vision: Vision | None = None
    dtype: str | None  # what the checkpoint says that it holds
    quantization: Quantization | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)


class _Family(msgspec.Struct, frozen=True):
    """How a family departs from Llama. Biases are fixed, or named by a key of the config."""

    architecture: str
    defaults: dict[str, Any]  # what transformers assumes where the file is silent
    qkv_bias: bool | str = False
    o_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    fused: tuple[str, ...] = ()
    partial_rotary: bool = False


_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM",
        {"max_position_embeddings": 2048},
        qkv_bias="attention_bias",
        o_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": _Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        qkv_bias="attention_bias",
        o_bias="attention_bias",
        qk_norm=True,
    ),
    "phi3": _Family(
        "Phi3ForCausalLM",
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        fused=("qkv_proj", "gate_up_proj"),
        partial_rotary=True,
    ),
}


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def read_model(folder: Path, quantization: str | None = None) -> ModelSpec:
    """`quantization` is "fp8" to convert a 16-bit checkpoint, or else names its own format."""
    config = read_json(folder / "config.json")
    for name in QUANTIZATION_FILES:
        if not config.get("quantization_config") and (folder / name).is_file():
            config["quantization_config"] = read_json(folder / name)
    model = parse_config(config)
    chosen = choose_quantization(model.quantization, quantization)
    return msgspec.structs.replace(model, quantization=chosen)


def parse_config(config: Mapping[str, Any]) -> ModelSpec:
    try:
        return _parse(config)
    except KeyError as error:
        raise ModelError(f"config.json has no {error.args[0]!r}.") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(f"config.json holds a value of the wrong kind: {error}") from error


def _parse(config: Mapping[str, Any]) -> ModelSpec:
    name = config["model_type"]
    if (family := _FAMILIES.get(name)) is None:
        raise ModelError(f"model type {name!r} is not supported; {', '.join(_FAMILIES)} are.")
    config = {**family.defaults, **config}
    if family.architecture not in (found := config.get("architectures") or [family.architecture]):
        raise ModelError(f"architecture {found[0]!r} is not supported; {family.architecture} is.")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"activation {activation!r} is not supported; silu is.")

    def size(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if type(value) is not int or value < 1:
            raise ModelError(f"config.json: {key} is {value!r}, not a positive whole number.")
        return value

    def bias(rule: bool | str) -> bool:
        return bool(config.get(rule)) if isinstance(rule, str) else rule

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    if heads % kv_heads:
        raise ModelError(f"{kv_heads} key-value heads do not divide {heads} attention heads.")
    if head_dim > MAX_HEAD_DIM:
        raise ModelError(f"heads of size {head_dim} are not supported; {MAX_HEAD_DIM} is the most.")
    size("max_position_embeddings")
    rope, context = read_rope(config, head_dim, family.partial_rotary)
    quantized = config.get("quantization_config") or config.get("compression_config")
    return ModelSpec(
        family=name,
        vocab=size("vocab_size"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config, family, size("num_hidden_layers")),
        context=context,
        rope=rope,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        tied=bool(config.get("tie_word_embeddings")),
        qkv_bias=bias(family.qkv_bias),
        o_bias=bias(family.o_bias),
        mlp_bias=bias(family.mlp_bias),
        qk_norm=family.qk_norm,
        fused=frozenset(family.fused),
        dtype=config.get("dtype") or config.get("torch_dtype"),
        quantization=parse_quantization(quantized) if quantized else None,
    )


def _windows(config: Mapping[str, Any], family: _Family, layers: int) -> tuple[int | None, ...]:
    window = config["sliding_window"] if "sliding_window" in family.defaults else None
    switched = "use_sliding_window" in family.defaults
    if window is None or (switched and not config["use_sliding_window"]):
        return (None,) * layers
    if type(window) is not int or window < 1:
        raise ModelError(f"config.json: sliding_window is {window!r}, not a positive whole number.")
    if kinds := config.get("layer_types"):
        if len(kinds) != layers or not set(kinds) <= {"sliding_attention", "full_attention"}:
            raise ModelError("layer_types must name sliding or full attention for each layer.")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = config["max_window_layers"] if switched else 0
    return tuple(window if i >= first else None for i in range(layers))
