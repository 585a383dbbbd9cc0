"""Gives a model the module names that an adapter was trained with, since PEFT goes by those.

A multimodal class *nests* its decoder, as `model.language_model`, where the text class has it as
`model`. The engine serves an adapter of either class on a checkpoint of the other. Only names
change here: the model still computes as its checkpoint's class does.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from manylora.spec.model.names import TensorNames

_DECODER_NAMES = ("language_model", "text_model")


def is_of_multimodal_class(keys: Iterable[str], names: TensorNames) -> bool:
    """Whether an adapter's keys name a nested decoder or a vision tower."""
    for key in keys:
        is_nested = any(part in _DECODER_NAMES for part in key.split("."))
        if is_nested or names.in_tower(names.canonical(key.removeprefix("base_model.model."))):
            return True
    return False


def rename_decoder(model: Any, nested: bool) -> None:
    """Show PEFT the decoder where a multimodal class has it, or else where the text class does."""
    body = getattr(model, "model", None)
    if body is None:  # as in GPT-2; such a family has no multimodal class
        return
    decoders = [module for name, module in body.named_children() if name in _DECODER_NAMES]
    if nested and not decoders:
        model.model = _Renamed(body, {"language_model": body})
    elif decoders and not nested:
        # The dict is shared, so that a module which PEFT replaces is replaced in the decoder too.
        model.model = _Renamed(body, decoders[0]._modules)


class _Renamed(nn.Module):
    """Runs `body` and has its attributes, but lists other children."""

    def __init__(self, body: nn.Module, children: dict[str, nn.Module | None]) -> None:
        super().__init__()
        vars(self).update(_body=body, _modules=children)  # plain assignment would add a child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._body(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self._modules:
            return self._modules[name]
        return getattr(self._body, name)
