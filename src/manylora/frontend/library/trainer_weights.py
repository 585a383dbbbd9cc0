"""Takes an adapter from a trainer in this process, as the config and tensors that it would save."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor

from manylora.adapters.formats.task_heads import ClassifierFields
from manylora.spec.errors import AdapterError


@dataclass(frozen=True)
class Weights:
    """An adapter that has no files. The tensors are the trainer's, not copies."""

    config: Mapping[str, Any]  # as in adapter_config.json
    tensors: Mapping[str, Tensor]  # named as PEFT saves them, on any device


def from_trainer(source: Any, config: Any, vocab: int) -> Weights:
    """Take a `PeftModel`, or tensors with their config.

    `vocab` is the base model's vocabulary size. A `PeftModel` with another has been resized, so its
    whole embedding and head are taken too.
    """
    of_classifier = {}
    if hasattr(source, "peft_config"):
        if config is not None:
            raise AdapterError("a PeftModel brings its own config; leave config out.")
        of_classifier = _classifier_fields(source.config)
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
    if fields.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
        fields = {**fields, **of_classifier}
    return Weights(_as_saved(fields), dict(source))


def _classifier_fields(model_config: Any) -> dict[str, Any]:
    """The labels and the pad token of a live model, which PEFT's config does not have."""
    fields = {
        name: getattr(model_config, name, None) for name in ClassifierFields.__struct_fields__
    }
    fields["pad_token_id"] = getattr(model_config.get_text_config(), "pad_token_id", None)
    return fields


def _from_model(model: Any, vocab: int) -> tuple[Mapping[str, Tensor], Any]:
    """The state dict and the config of a PEFT model's one active adapter."""
    active = model.active_adapters
    names = active() if callable(active) else active  # a method in transformers, a list in PEFT
    if len(names) != 1:
        raise AdapterError(f"the model has {len(names)} active adapters; choose with set_adapter.")
    tensors = sys.modules["peft"].get_peft_model_state_dict(  # the caller has imported it
        model, adapter_name=names[0], save_embedding_layers=_save_embedding_layers(model, vocab)
    )
    return tensors, model.peft_config[names[0]]


def _save_embedding_layers(model: Any, vocab: int) -> bool | str:
    """Whether the state dict has the whole embedding and head, as `save_pretrained` decides it.

    Left to itself, PEFT would ask the hub for the base's vocabulary at every call. So it is left
    to decide ("auto") only if the embedding or the head has an adapter, where its answer depends on
    the kind of adapter.
    """
    if model.config.vocab_size != vocab:
        return True
    modules = model.get_input_embeddings(), model.get_output_embeddings()
    has_adapter = any(hasattr(module, "base_layer") for module in modules)
    return "auto" if has_adapter else False


def _as_saved(value: Any) -> Any:
    """Copy a config's value into the types that JSON has."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: _as_saved(inner) for key, inner in value.items()}
    if isinstance(value, set):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return [_as_saved(inner) for inner in value]
    return value
