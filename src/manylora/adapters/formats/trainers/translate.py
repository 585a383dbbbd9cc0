"""Rewrites another trainer's config and tensors as PEFT would have saved the same update.

What has no single meaning is refused, with the trainer's name and a way to convert it.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from manylora.adapters.formats.tensors import same
from manylora.adapters.formats.trainers import mlx, tinker, unsloth
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec

logger = logging.getLogger("manylora")
_TORCHTUNE_KEY = re.compile(r"(^|\.)layers\.\d+\.(attn|mlp)\.(\w+_proj|w\d)\.lora_[ab]\.weight$")


def translate_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return PEFT's fields, and `from_mlx` and `expert_b_layouts`, which `Config` describes."""
    from_mlx = mlx.is_mlx_config(fields)
    if from_mlx:
        fields = mlx.to_peft_config(fields)
    else:
        _check_swift(fields)
        _warn_of_verl(fields)
    return {**fields, "from_mlx": from_mlx, "expert_b_layouts": unsloth.expert_b_layouts(fields)}


def translate_tensors(
    tensors: Mapping[str, Tensor], from_mlx: bool, model: ModelSpec
) -> dict[str, Tensor]:
    """Return the tensors under PEFT's keys and in PEFT's orientation, without copying any."""
    if from_mlx:
        return mlx.to_peft_tensors(tensors, model)
    _check_lowercase_factors(tensors)
    return tinker.rename_head(_without_tuft_aliases(tensors), model)


def _check_swift(fields: Mapping[str, Any]) -> None:
    """ms-swift's internal tuners write `swift_type`. Of those, plain LoRA has PEFT's tensors."""
    tuner = fields.get("swift_type")
    if tuner is None:
        return
    variants = [name for name in ("use_qa_lora", "use_merged_linear") if fields.get(name)]
    if tuner != "LORA" or variants:
        found = variants[0] if variants else f"swift_type {tuner!r:.40}"
        raise AdapterError(
            f"the config is for one of ms-swift's internal tuners ({found}), which ms-swift cannot "
            "convert to PEFT's format. Serve it with ms-swift, or train a plain LoRA adapter."
        )


def _warn_of_verl(fields: Mapping[str, Any]) -> None:
    """Warn of an alpha of 0, which turns the LoRA off. PEFT loads that, so it is not refused."""
    if fields.get("lora_alpha") == 0 and not fields.get("alpha_pattern"):
        logger.warning(
            "An adapter's lora_alpha is 0, so its A and B add nothing. verl's model_merger writes "
            "that when it finds no lora_train_meta.json. Set it to the value used in training."
        )


def _check_lowercase_factors(tensors: Mapping[str, Tensor]) -> None:
    """MLX and torchtune write `lora_a` where PEFT writes `lora_A`."""
    key = next((key for key in tensors if ".lora_a" in key), None)
    if key is None:
        return
    if _TORCHTUNE_KEY.search(key):
        raise AdapterError(
            f"{key!r:.200} is in torchtune's internal format, whose q_proj and k_proj may have "
            "their rows in another order. Convert the tensors with tune_to_peft_adapter_weights "
            "from torchtune.models.convert_weights."
        )
    if key.endswith(".lora_a"):
        raise AdapterError(
            f"{key!r:.200} is in MLX's format, but the config is PEFT's. Use the "
            "adapter_config.json that MLX wrote, which has lora_parameters and no r."
        )


def _without_tuft_aliases(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For models with a vision tower, TuFT saves each tensor again under `language_model`."""
    kept = {}
    for key, tensor in tensors.items():
        original = key.replace(".language_model.layers.", ".layers.", 1)
        is_alias = original != key and original in tensors and same(tensors[original], tensor)
        if not is_alias:
            kept[key] = tensor
    return kept
