"""Gemma 4: its decoder is in `text.py`, and its vision tower in `vision.py`. Audio is not run."""

from dataclasses import replace

from manylora.models.config import ModelConfig
from manylora.models.families.gemma4 import text, vision
from manylora.models.family import Family
from manylora.spec.model import ModelSpec


def read_multimodal_config(config: ModelConfig) -> ModelSpec:
    """The text model, with the vision tower if config.json has one.

    The text model lists the tower's modules as `unused`, which means that their tensors are skipped
    in checkpoints and adapters. Here they are run, so they leave that list.
    """
    model = text.read_config(config)
    if config.whole.get("vision_config") is None:
        return model
    unused = tuple(module for module in model.names.unused if module not in vision.MODULES)
    names = replace(model.names, tower=vision.MODULES, unused=unused)
    return replace(model, vision=vision.read_vision(config), names=names)


FAMILIES = [
    Family(
        model_type="gemma4_text",
        architecture="Gemma4ForCausalLM",
        defaults=text.DEFAULTS,
        read_config=text.read_config,
        layer=text.Gemma4Layer,
    ),
    Family(
        model_type="gemma4",
        architecture="Gemma4ForConditionalGeneration",
        defaults=text.DEFAULTS,
        read_config=read_multimodal_config,
        layer=text.Gemma4Layer,
        tower=vision.Gemma4Tower,
    ),
]
