"""Saved parameters of the base model that no adapter can replace, such as a convolution's bias.

`bias="all"` and a whole state dict save them, trained or not. Each must equal the checkpoint's.
A *stack* is one parameter that holds a matrix, or a bias, of every routed expert.
"""

import re
from collections.abc import Iterator

from torch import Tensor

from manylora.adapters.formats.advice import MERGE
from manylora.adapters.formats.replaced import BaseWeight, differing_rows
from manylora.adapters.formats.saved import SavedAdapter
from manylora.spec.errors import AdapterError, MissingTensorError
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import ROUTED, STACKS
from manylora.spec.model.per_layer_embeddings import PER_LAYER_TABLE

_STACK = re.compile(rf"(.+\.experts)\.({'|'.join(STACKS)})(?:\.weight|(_bias))?")


def check_fixed_parameters(saved: SavedAdapter, base_weight: BaseWeight) -> None:
    """Refuse such a parameter if the base's checkpoint lacks it, or has other values for it.

    If the base's weights are not at hand, `base_weight` gives None, and all are accepted.
    """
    for key, name in saved.roles.fixed.items():
        for path, parameter, tensor in _parts(name, saved.unchecked(key), saved.model):
            try:
                # "original" asks for the weight as it was before any quantization at load.
                base = base_weight(path, "original" if parameter == "weight" else parameter)
            except MissingTensorError:
                raise saved.advice.unknown_tensor_error(key) from None
            if base is not None and _differs(tensor, base):
                raise AdapterError(
                    f"{key!r:.200} {_what_it_changes(name, saved.model)}. "
                    f"{saved.advice.or_wrong_base(MERGE)}"
                )


def _parts(name: str, tensor: Tensor, model: ModelSpec) -> Iterator[tuple[str, str, Tensor]]:
    """Yield a module's path, a parameter's name and its value: for a stack, of each expert."""
    found = _STACK.fullmatch(name)
    if not found or tensor.ndim != (2 if found[3] else 3) or not tensor.numel():
        path, _, parameter = name.rpartition(".")
        yield path, parameter, tensor
        return
    owner, stack, is_bias = found.groups()
    if not is_bias and model.names.is_transposed(stack, tensor.shape):
        tensor = tensor.mT
    for expert, of_expert in enumerate(tensor):
        for module, outputs in model.names.stack_outputs(stack, len(of_expert)).items():
            yield f"{owner}.{expert}.{module}", "bias" if is_bias else "weight", of_expert[outputs]


def _differs(tensor: Tensor, base: Tensor) -> bool:
    if tensor.shape != base.shape:
        return True
    rows = len(base) if base.ndim > 1 else 1
    return bool(differing_rows(tensor.reshape(rows, -1), base.reshape(rows, -1)).any())


def _what_it_changes(name: str, model: ModelSpec) -> str:
    if model.names.in_tower(name):
        return (
            "differs from this model's, and a vision tower's convolutions, norms and position "
            "tables cannot be changed"
        )
    if ROUTED in name:
        return "would replace a part of the routed experts, which take LoRA only"
    if name.startswith(f"{PER_LAYER_TABLE}."):
        return "would change the per-layer embeddings, which adapters cannot"
    return (
        "differs from this model's, and only the embedding, the head, norms and linear layers' "
        "biases can be replaced"
    )
