"""What a base model computes, and how its matrices are divided over ranks, as plain data.

`manylora.models` reads a `ModelSpec` from a config.json.
"""

from manylora.spec.model.blocks import (
    AttentionSpec,
    ClampedSwiGLU,
    ExpertsSpec,
    GateFunction,
    LatentAttentionSpec,
    MLPFunction,
    MLPSpec,
)
from manylora.spec.model.files import QUANTIZATION_FILES, read_json
from manylora.spec.model.recurrent import DeltaNetSpec, Mamba2Spec, ShortConvSpec
from manylora.spec.model.structure import LayerSpec, ModelSpec

__all__ = [
    "QUANTIZATION_FILES",
    "AttentionSpec",
    "ClampedSwiGLU",
    "DeltaNetSpec",
    "ExpertsSpec",
    "GateFunction",
    "LatentAttentionSpec",
    "LayerSpec",
    "MLPFunction",
    "MLPSpec",
    "Mamba2Spec",
    "ModelSpec",
    "ShortConvSpec",
    "read_json",
]
