"""The adapters of mlx-lm, which Unsloth also writes on a Mac.

A module computes `base(x) + scale * (x @ lora_a) @ lora_b`. So its factors are PEFT's transposed,
and the config gives the scale itself instead of an alpha.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from torch import Tensor

from manylora.adapters.formats.advice import FUSE
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec

_LINEAR_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EMBEDDING_NAMES = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}


class _LoraParameters(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=1, le=2**31)]
    scale: Annotated[float, msgspec.Meta(ge=-1e20, le=1e20)]
    alpha: float | None = None


class _MlxConfig(msgspec.Struct):
    """The file holds all arguments of the training run. These are the ones that matter here."""

    lora_parameters: _LoraParameters
    fine_tune_type: Literal["lora", "dora"] = "lora"
    use_dora: bool = False  # what older versions wrote instead of `fine_tune_type`
    model: str | None = None
    base_model_name_or_path: str | None = None  # what Unsloth writes instead of `model`


def is_mlx_config(fields: Mapping[str, Any]) -> bool:
    """`peft_type` does not tell, since Unsloth writes it for MLX's tensors too."""
    return "r" not in fields and ("lora_parameters" in fields or "fine_tune_type" in fields)


def to_peft_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("fine_tune_type") == "full":
        raise AdapterError(f"the config is MLX's, for a full fine-tune and no adapter. {FUSE}")
    if fields.get("unsloth_mlx_lora_module_scales"):
        raise AdapterError(
            "the config is Unsloth's for MLX, with a scale for each module. Save the adapter with "
            "model.save_lora_adapters(path, adapter_format='peft')."
        )
    try:
        config = msgspec.convert(fields, _MlxConfig)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AdapterError(f"the config is MLX's, and holds a wrong value: {error}.") from error
    lora = config.lora_parameters
    if lora.alpha not in (None, lora.rank):
        raise AdapterError(
            "the config is MLX's, and lora_parameters has both alpha and scale. mlx-lm 0.10 "
            "multiplied the scale by alpha / rank, and today's ignores alpha. Remove alpha, and "
            "set scale to the factor that applied in training."
        )
    return {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "use_dora": config.use_dora or config.fine_tune_type == "dora",
        "base_model_name_or_path": config.base_model_name_or_path or config.model,
    }


def to_peft_tensors(tensors: Mapping[str, Tensor], model: ModelSpec) -> dict[str, Tensor]:
    translated = {}
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        if name not in _LINEAR_NAMES:
            raise AdapterError(
                f"the config is MLX's, but {key!r:.200} is none of lora_a, lora_b and m. If it is "
                f"a weight that was trained: {FUSE}"
            )
        is_embedding = module.endswith("embed_tokens")
        # MLX's DoRA takes an embedding's norms along the other axis. And whether its LoRA there
        # reaches a tied head depends on the MLX checkpoint, which may hold a copy of the head.
        if is_embedding and (name == "m" or model.tied):
            raise AdapterError(
                f"{key!r:.200} is MLX's DoRA on an embedding or its LoRA on a tied one, which "
                f"differ from PEFT's. {FUSE}"
            )
        names = _EMBEDDING_NAMES if is_embedding else _LINEAR_NAMES
        module = module.replace(".switch_mlp.", ".experts.")
        # Routed experts are 3-D, and already in PEFT's orientation: A is [experts, rank, inputs].
        translated[f"{module}.{names[name]}"] = tensor.T if tensor.ndim == 2 else tensor
    return translated
