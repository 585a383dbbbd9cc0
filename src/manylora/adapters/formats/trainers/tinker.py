"""Tinker's adapters, which are PEFT's but for the name of the head and the shape of the experts.

Its routed experts are 3-D, one matrix for each expert, and `formats/experts.py` reads those.
"""

import re
from collections.abc import Mapping

from torch import Tensor

from manylora.adapters.formats.advice import duplicate_error
from manylora.spec.model import ModelSpec

_HEAD = re.compile(r"\bmodel\.(language_model\.)?unembed_tokens\.")
_EMBEDDING = re.compile(r"\bmodel\.(language_model\.)?embed_tokens\.(?=lora_[AB]\.weight$)")


def rename_head(tensors: Mapping[str, Tensor], model: ModelSpec) -> dict[str, Tensor]:
    """Give LoRA on the head, which Tinker calls `model.unembed_tokens`, the name `lm_head`.

    It changes the head alone, as it did in training, even if the head is tied to the embedding.
    """
    renamed: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        new_key = key
        if "embed_tokens" in key:
            pattern = _EMBEDDING if _is_exported_head(key, tensor, model) else _HEAD
            new_key = pattern.sub("lm_head.", key)
        if new_key != key and (new_key in tensors or new_key in renamed):
            raise duplicate_error(key, new_key)
        renamed[new_key] = tensor
    return renamed


def _is_exported_head(key: str, tensor: Tensor, model: ModelSpec) -> bool:
    """On a tied model, tinker-cookbook's export files the head's factors under the embedding.

    They keep the names and the shapes of a linear layer's factors, which PEFT never gives to an
    embedding.
    """
    if not model.tied or tensor.ndim != 2 or not _EMBEDDING.search(key):
        return False
    if key.endswith("lora_A.weight"):
        return tensor.shape[1] == model.hidden  # [rank, hidden]
    return len(tensor) == model.vocab  # [vocab, rank]
