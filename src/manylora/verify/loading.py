"""Loads a base model with transformers and an adapter with PEFT, as their own users would."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor

from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import weight_files
from manylora.ops.quantized import FP8
from manylora.spec.errors import AdapterError, ManyloraError, ModelError
from manylora.spec.model import ModelSpec

#: The bytes that a model may take on each GPU, by its index, and on the "cpu". Empty without GPUs.
Memory = Mapping[int | str, int]

# In every format, a quantized module has a tensor with one of these names.
_QUANTIZED = re.compile(r"(.+)\.(qweight|weight_packed|weight\.absmax|weight_scale(_inv)?)")


@contextmanager
def raising_as(kind: type[ManyloraError], what: str) -> Iterator[None]:
    """Turn whatever transformers or PEFT raises into an error of one line that starts `what`."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        raise kind(f"{what}: {type(error).__name__}: {cause:.400}") from error


def load_base(
    folder: Path, spec: ModelSpec, dtype: torch.dtype, memory: Memory, needs_tower: bool
) -> Any:
    """Load a model, dequantizing its weights. `needs_tower` prefers its multimodal class.

    A `converted` model, which the engine quantizes as it loads, is read from its 16-bit files.
    """
    with raising_as(ModelError, "transformers cannot read its config"):
        config: Any = transformers.AutoConfig.from_pretrained(folder)
        classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if type(config) not in classes or (needs_tower and hasattr(config, "vision_config")):
            classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        model_class: Any = classes[type(config)]
    if model_class.config_class is not type(config):  # the text model of a multimodal checkpoint
        config = config.get_text_config()

    # Only eager attention computes sinks and soft caps on every device.
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "eager"}
    if memory:
        options |= {"device_map": "auto", "max_memory": dict(memory)}
    source: Path | None = folder
    quantization = spec.quantization
    if quantization and quantization.method == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    elif quantization and not quantization.converted:
        # The other formats' libraries may not be installed, and do not all compute in float32.
        vars(config).pop("quantization_config", None)
        options["state_dict"] = _dequantized_tensors(folder, spec, dtype)
        source = None

    with raising_as(ModelError, f"transformers cannot load it in {dtype}"):
        model, report = model_class.from_pretrained(
            source, config=config, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"transformers finds no {missing[0]} in this checkpoint.")
    return model


def load_adapter(model: Any, folder: Path, memory: Memory, unused: Collection[str]) -> Any:
    """Put an adapter on a model, and refuse it if PEFT would leave any of its factors out.

    `unused` has the adapter's keys in modules that the engine does not run either.
    """
    options: dict[str, Any] = {"torch_device": "cpu", "max_memory": dict(memory) or None}
    with raising_as(AdapterError, "PEFT cannot load it"):
        adapted = PeftModel.from_pretrained(model, folder, **options)
        # Only this second call says which tensors were found.
        report = adapted.load_adapter(folder, "default", **options)
    # Other keys may be left over without harm: PEFT itself saves some embeddings twice.
    factors = [key.replace(".default", "") for key in report.unexpected_keys if ".lora_" in key]
    if ignored := [key for key in factors if key not in unused]:
        raise AdapterError(f"PEFT would ignore its {ignored[0]}.")
    if report.missing_keys:
        raise AdapterError(f"PEFT looks for {report.missing_keys[0]}, which it lacks.")
    return adapted


def _dequantized_tensors(folder: Path, spec: ModelSpec, dtype: torch.dtype) -> dict[str, Tensor]:
    """A checkpoint's tensors under their own names, with each quantized matrix as a `weight`."""
    stored: dict[str, Tensor] = {}
    for name in weight_files(folder):
        stored |= load_file(folder / name)
    quantized = {found[1] for found in map(_QUANTIZED.fullmatch, stored) if found}

    tensors = {}
    for key, tensor in stored.items():
        # bitsandbytes keeps a matrix's scales under its weight, as in "q_proj.weight.absmax".
        module = re.sub(r"\.weight\..*", ".weight", key).rpartition(".")[0]
        if module in quantized and not key.endswith(".bias"):
            continue
        if tensor.dtype == FP8:
            raise ModelError(f"{key} is a stack of experts in FP8, which cannot be verified.")
        tensors[key] = tensor
    checkpoint = Checkpoint.of(spec, folder)
    for module in quantized:
        weight = checkpoint.module_weight(spec.names.canonical(module))
        tensors[f"{module}.weight"] = weight.to(dtype)
    return tensors
