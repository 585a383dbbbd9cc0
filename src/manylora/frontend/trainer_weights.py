"""An adapter in a trainer's memory."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor

from manylora.spec.errors import AdapterError


@dataclass(frozen=True)
class Weights:
    config: Mapping[str, Any]  # as in adapter_config.json
    tensors: Mapping[str, Tensor]  # named as PEFT saves them, on any device


def from_trainer(source: Any, config: Any, vocab: int) -> Weights:
    """Take a `PeftModel`, or tensors with their config. `vocab` is the base model's."""
    if hasattr(source, "peft_config"):
        if config is not None:
            raise AdapterError("a PeftModel brings its own config; leave config out.")
        source, config = _from_model(source, vocab)
    if not isinstance(source, Mapping):
        raise AdapterError(
            "an adapter is a folder, a hub id, a PeftModel or a dict of tensors, not "
            f"{type(source).__name__}."
        )
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise AdapterError(
            "tensors need config=, a LoraConfig or the dict of adapter_config.json: their scale "
            "cannot be told without it."
        )
    return Weights(_as_saved(fields), dict(source))


def _from_model(model: Any, vocab: int) -> tuple[Mapping[str, Tensor], Any]:
    active = model.active_adapters
    names = active() if callable(active) else active  # a method on transformers' own models
    if len(names) != 1:
        raise AdapterError(f"the model has {len(names)} active adapters; choose with set_adapter.")
    # As `save_pretrained` decides, but without asking the hub for the base's vocabulary each time.
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(hasattr(end, "base_layer") for end in ends)
    with_ends = model.config.vocab_size != vocab or ("auto" if adapted else False)
    tensors = sys.modules["peft"].get_peft_model_state_dict(  # the caller has imported it
        model, adapter_name=names[0], save_embedding_layers=with_ends
    )
    return tensors, model.peft_config[names[0]]


def _as_saved(value: Any) -> Any:
    """A copy in JSON's types."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: _as_saved(inner) for key, inner in value.items()}
    if isinstance(value, set | list | tuple):
        return [*map(_as_saved, sorted(value) if isinstance(value, set) else value)]
    return value
