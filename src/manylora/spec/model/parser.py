"""From config.json to a `ModelSpec`, or to a refusal that names the field."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.model.families import FAMILIES, Family
from manylora.spec.model.fields import Fields
from manylora.spec.model.structure import ModelSpec
from manylora.spec.quantization import choose_quantization, parse_quantization
from manylora.spec.vision import PROCESSOR_FILES, read_vision

MAX_HEAD_DIM = 256
# Where older GPTQ and AWQ saves, and ModelOpt, keep what others put in config.json.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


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
    if "vision_config" in config:
        present = (name for name in PROCESSOR_FILES if (folder / name).is_file())
        config["processors"] = {name: read_json(folder / name) for name in present}
    model = parse_config(config)
    chosen = choose_quantization(model.quantization, quantization)
    return msgspec.structs.replace(model, quantization=chosen)


def parse_config(config: Mapping[str, Any]) -> ModelSpec:
    try:
        return _parse(config)
    except KeyError as error:
        raise ModelError(f"config.json has no {error.args[0]!r}.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"config.json holds a value of the wrong kind: {error}") from error


def _parse(whole: Mapping[str, Any]) -> ModelSpec:
    name = whole["model_type"]
    if (family := FAMILIES.get(name)) is None:
        raise ModelError(f"model type {name!r} is not supported; {', '.join(FAMILIES)} are.")
    if family.architecture not in (found := whole.get("architectures") or [family.architecture]):
        raise ModelError(f"architecture {found[0]!r} is not supported; {family.architecture} is.")
    config = Fields({**family.defaults, **(whole.get("text_config") or whole)})
    config.size("max_position_embeddings")
    own = family.own(config)
    if not own.get("gelu"):
        config.one_of("hidden_act", "silu", "swish")
    if "latent" not in own:
        own = _attention(config, family, own) | own

    def bias(rule: bool | str) -> bool:
        return bool(config.get(rule)) if isinstance(rule, str) else rule

    tied = whole.get("tie_word_embeddings", family.defaults.get("tie_word_embeddings"))
    quantized = whole.get("quantization_config") or whole.get("compression_config")
    return ModelSpec(
        family=name,
        vocab=config.size("vocab_size"),
        hidden=config.size("hidden_size"),
        intermediate=config.size("intermediate_size"),
        heads=config.size("num_attention_heads"),
        windows=_windows(config, family),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied=bool(own.pop("tied", False) or tied),
        qkv_bias=bias(family.qkv_bias),
        o_bias=bias(family.o_bias),
        mlp_bias=bias(family.mlp_bias),
        qk_norm=family.qk_norm,
        fused=frozenset(family.fused),
        vision=read_vision(whole) if family.sees else None,
        dtype=whole.get("dtype") or whole.get("torch_dtype"),
        quantization=parse_quantization(quantized) if quantized else None,
        **own,
    )


def _attention(config: Fields, family: Family, own: dict[str, Any]) -> dict[str, Any]:
    heads, head_dim = config.size("num_attention_heads"), config.head_dim
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"{kv_heads} key-value heads do not divide {heads} attention heads.")
    if head_dim > MAX_HEAD_DIM:
        raise ModelError(f"heads of size {head_dim} are not supported; {MAX_HEAD_DIM} is the most.")
    rotary = {} if "rope" in own else config.rotary(head_dim, partial=family.partial_rotary)
    return {"kv_heads": kv_heads, "head_dim": head_dim} | rotary


def _windows(config: Fields, family: Family) -> tuple[int | None, ...]:
    """A family reads only the keys that it has defaults for."""
    layers, known = config.size("num_hidden_layers"), family.defaults
    off = "use_sliding_window" in known and not config["use_sliding_window"]
    if off or "sliding_window" not in known or config["sliding_window"] is None:
        return (None,) * layers
    window = config.size("sliding_window")
    if kinds := config.get("layer_types"):
        if len(kinds) != layers or not set(kinds) <= {"sliding_attention", "full_attention"}:
            raise ModelError("layer_types must name sliding or full attention for each layer.")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if "sliding_window_pattern" in known:
        period = config.size("sliding_window_pattern")
        return tuple(window if (i + 1) % period else None for i in range(layers))
    first = config["max_window_layers"] if "max_window_layers" in known else 0
    return tuple(window if i >= first else None for i in range(layers))
