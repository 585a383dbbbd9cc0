"""The wording that refusals share: what a module is called, and what the user can do."""

import re
from dataclasses import dataclass

from manylora.spec.errors import AdapterError
from manylora.spec.model.names import ROUTER, in_text_model

MERGE = "Merge the adapter into its base with PEFT's merge_and_unload(), and serve that model."
RETRAIN = "Serve it with PEFT, or train a plain LoRA adapter."
CONVERT = (
    "Convert it to plain LoRA with save_pretrained(path_initial_model_for_weight_conversion=...), "
    "which needs the adapter as it was before training."
)
FUSE = "Fuse it into its base with `mlx_lm.fuse --dequantize`, and serve that model."  # MLX's merge
SAVE_AGAIN = "Save the adapter again; under FSDP or DeepSpeed, gather its weights first."
MATCHING_CONFIG = "Use the config that was saved with these weights."

_HUB_CACHE_FOLDER = re.compile(r"models--[^/]+?--([^/]+)/snapshots/")
# What publishers add to the name of a copy that has the same shapes.
_COPY_SUFFIXES = re.compile(
    r"([-_](unsloth|bnb|mlx|awq|gptq|hf|fp8|bf16|fp16|int[48]|w\d+a\d+|\dbit)){1,8}$"
)


@dataclass(frozen=True)
class BaseAdvice:
    """What to say about the base model when an adapter does not fit it.

    A folder can have any name, so two different names do not prove two different models. Only the
    adapter's shapes can do that.
    """

    trained_on: str | None  # the base that the adapter's config names
    served: str = ""  # a folder or a hub id

    def wrong_base(self) -> str:
        """For a misfit that shows that the adapter was made for another model."""
        if not self.trained_on:
            return "Serve the model that the adapter was trained on."
        if self._names_match():
            return (
                f"The config names {self.trained_on:.200}, which is also the name of the served "
                "model. So the config is wrong, or one of the two is a changed copy."
            )
        return f"The adapter was trained on {self.trained_on:.200}; serve that model instead."

    def or_wrong_base(self, advice: str) -> str:
        """For a misfit with a likelier cause: add the other base as a possibility, if it is one."""
        if self._names_match():
            return advice
        if self.trained_on:
            return f"{advice} If this model is not {self.trained_on:.200}, serve that one instead."
        return f"{advice} If the adapter is for another model, serve that one instead."

    def unknown_tensor_error(self, key: str) -> AdapterError:
        advice = self.or_wrong_base("If inference does not need it, remove it.")
        return AdapterError(
            f"{key!r:.200} is neither a LoRA tensor nor a parameter of this model. {advice}"
        )

    def _names_match(self) -> bool:
        return bool(self.trained_on) and _model_name(self.trained_on) == _model_name(self.served)


def _model_name(location: str | None) -> str:
    """A model's name without its publisher, folder, revision or quantization."""
    location = (location or "")[-1000:].replace("\\", "/").lower()
    if in_cache := _HUB_CACHE_FOLDER.search(location):
        name = in_cache[1]
    else:
        name = location.partition("@")[0].rstrip("/").rpartition("/")[2]
    return _COPY_SUFFIXES.sub("", name.removeprefix("meta-"))


def describe(path: str, tensor: str = "") -> str:
    """Name a module, or one of its tensors, as in "q_proj.lora_A in layer 0"."""
    name = "router" if path.endswith(ROUTER) else path.rpartition(".")[2]
    if tensor:
        name += f".{tensor}"
    if expert := re.search(r"\.experts\.(\d+)", path):
        name += f" of expert {expert[1]}"
    elif ".experts." in path:
        name += " of the experts"
    elif ".shared_experts." in path:
        name += " of the shared experts"
    if layer := re.search(r"\.(?:layers|blocks)\.(\d+)\.", path):
        name += f" in layer {layer[1]}"
    if not in_text_model(path):
        name += " of the vision tower"
    return name


def duplicate_error(first: str, second: str) -> AdapterError:
    return AdapterError(f"{first!r:.200} and {second!r:.200} name one tensor. Keep one.")
