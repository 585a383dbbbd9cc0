"""Finds a model's family by its `model_type`, and reads its spec without touching any weights."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from manylora.models import families
from manylora.models.config import ModelConfig
from manylora.models.family import Family
from manylora.spec.errors import ModelError
from manylora.spec.model import QUANTIZATION_FILES, ModelSpec, read_json
from manylora.spec.model.quantization import choose_quantization
from manylora.spec.model.vision import PROCESSOR_FILES


@cache
def all_families() -> dict[str, Family]:
    """By model type. Each module in `families/` lists its own in `FAMILIES`."""
    found = {}
    for module in pkgutil.iter_modules(families.__path__):
        for family in import_module(f"{families.__name__}.{module.name}").FAMILIES:
            found[family.model_type] = family
    return found


def find_family(model_type: str) -> Family:
    known = all_families()
    if model_type not in known:
        raise ModelError(
            f"model type {model_type!r} is not supported; {', '.join(known)} are. Many other "
            "decoders run with --model-impl transformers."
        )
    return known[model_type]


def read_model(folder: Path, quantization: str | None = None) -> ModelSpec:
    """Read the spec of the model in a folder.

    `quantization` is "fp8" to convert a 16-bit checkpoint, or else names the checkpoint's format.
    """
    config = read_json(folder / "config.json")
    for name in QUANTIZATION_FILES:
        if not config.get("quantization_config") and (folder / name).is_file():
            config["quantization_config"] = read_json(folder / name)
    if "vision_config" in config:
        # `models/vision/config.py` reads from these files how pictures and videos are resized.
        present = [name for name in PROCESSOR_FILES if (folder / name).is_file()]
        config["processors"] = {name: read_json(folder / name) for name in present}
    model = parse_config(config)
    return replace(model, quantization=choose_quantization(model.quantization, quantization))


def parse_config(config: Mapping[str, Any]) -> ModelSpec:
    """From the content of config.json to a spec, or to a refusal that names the field."""
    try:
        family = find_family(config["model_type"])
        architectures = config.get("architectures") or [family.architecture]
        if family.architecture not in architectures:
            raise ModelError(
                f"architecture {architectures[0]!r} is not supported; {family.architecture} is."
            )
        fields = ModelConfig(config, family.defaults)
        fields.size("max_position_embeddings")  # checked here, before RoPE computes with it
        fields.one_of("is_causal", True)  # some embedding models turn it off
        return family.read_config(fields)
    except KeyError as error:
        raise ModelError(f"config.json has no {error.args[0]!r}.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"config.json holds a value of the wrong kind: {error}") from error
