"""A base model's architecture, from its config.json alone."""

from manylora.spec.model.parser import QUANTIZATION_FILES, parse_config, read_json, read_model
from manylora.spec.model.structure import Experts, Latent, ModelSpec

__all__ = [
    "QUANTIZATION_FILES",
    "Experts",
    "Latent",
    "ModelSpec",
    "parse_config",
    "read_json",
    "read_model",
]
