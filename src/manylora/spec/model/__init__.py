"""What a base model computes, as plain data. `manylora.models` reads it from a config.json."""

from manylora.spec.model.blocks import (
    AttentionSpec,
    Experts,
    GateFunction,
    LatentAttentionSpec,
    MLPSpec,
)
from manylora.spec.model.files import QUANTIZATION_FILES, read_json
from manylora.spec.model.structure import LayerSpec, ModelSpec

__all__ = [
    "QUANTIZATION_FILES",
    "AttentionSpec",
    "Experts",
    "GateFunction",
    "LatentAttentionSpec",
    "LayerSpec",
    "MLPSpec",
    "ModelSpec",
    "read_json",
]
