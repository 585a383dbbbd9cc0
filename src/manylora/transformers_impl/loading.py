"""Has transformers build a model from a folder, with or without weights. No remote code is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from manylora.spec.errors import ModelError
from manylora.spec.model import QUANTIZATION_FILES, AttentionSpec, ModelSpec, read_json
from manylora.transformers_impl.quiet import quiet_libraries

_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration")


def refusal(reason: str) -> ModelError:
    return ModelError(f"--model-impl transformers cannot serve this model: {reason}.")


@contextmanager
def refusing_errors(when: str) -> Iterator[None]:
    """Turn whatever transformers' code raises into a refusal."""
    try:
        yield
    except (ModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300].removesuffix(".")
        raise refusal(f"{when}, its code raises {type(error).__name__}: {cause}") from error


def read_config(folder: Path) -> Any:
    """transformers' config of a causal language model that is not quantized."""
    fields = read_json(folder / "config.json")
    model_type = str(fields.get("model_type"))
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise refusal(
            f"transformers {transformers.__version__} has no causal language model of type "
            f"{model_type!r:.100}, and code in a model's folder is never run"
        )
    has_quantization_file = any((folder / name).is_file() for name in QUANTIZATION_FILES)
    if fields.get("quantization_config") or has_quantization_file:
        raise refusal("its checkpoint is quantized")
    with refusing_errors("reading config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise refusal("it has an encoder")
    # A classifier, or a class from the model's folder, would be loaded as something that it is not.
    expected = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    for name in config.architectures or ():
        generates = name.endswith(_GENERATING_CLASSES) and name in dir(transformers)
        if name != expected and not generates:
            raise refusal(f"its architecture is {name!r:.100}, and not {expected}")
    return config


def build_without_weights(config: Any) -> Any:
    """The model on the meta device, in float32, which `tracing.py` runs to find its spec."""
    with refusing_errors("building it"), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        )
    return model.eval()


@quiet_libraries()
def load_untouched(
    spec: ModelSpec, folder: Path, device: torch.device, dtype: torch.dtype, dummy: bool
) -> Any:
    """The model as transformers runs it, before `TransformersDecoder` replaces its layers.

    `dummy` gives it random weights, the same on every run.
    """
    config = read_config(folder)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
    attentions = [each for each in spec.attentions.values() if isinstance(each, AttentionSpec)]
    if any(each.soft_cap or each.sinks for each in attentions):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves those two out
    with refusing_errors("loading its weights"):
        if dummy:
            torch.manual_seed(0)
            with device:
                model = AutoModelForCausalLM.from_config(config, **options)  # type: ignore[no-untyped-call]
        else:
            model = _read_checkpoint(folder, config, options)
        return model.to(device).eval().requires_grad_(False)


def _read_checkpoint(folder: Path, config: Any, options: dict[str, Any]) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=config, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):  # transformers would make these up
        raise ModelError(f"the checkpoint has no {missing[0]}, which its config.json calls for.")
    return model
