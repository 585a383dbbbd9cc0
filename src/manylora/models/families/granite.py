"""Granite: Llama with multipliers on the embedding, attention scores, block outputs and logits."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.ops.batch import Batch
from manylora.ops.types import Pending
from manylora.spec.model import ExpertsSpec, LayerSpec, MLPSpec, ModelSpec
from manylora.spec.model.names import TensorNames

# Granite MoE's checkpoints hold the matrices of all of a layer's experts in two 3-D tensors,
# input_linear and output_linear. These renames give them the names that other families use.
MOE_NAMES = TensorNames(
    renames=(
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
        (r"\.mlp\.input_linear\.", ".mlp.experts.gate_up_proj."),
        (r"\.mlp\.output_linear\.", ".mlp.experts.down_proj."),
    )
)


@dataclass(frozen=True, kw_only=True)
class GraniteLayerSpec(LayerSpec):
    residual_scale: float  # multiplies each block's output


def read_with_mlp(config: ModelConfig, mlp: MLPSpec | ExpertsSpec, **changes: Any) -> ModelSpec:
    scale = config.number("attention_multiplier")
    layer = GraniteLayerSpec(
        attention=config.attention(scale=scale, **config.attention_biases()),
        mlp=mlp,
        residual_scale=config.number("residual_multiplier"),
    )
    return config.model(
        [layer] * config.num_layers,
        embedding_scale=config.number("embedding_multiplier"),
        logit_scale=1 / config.number("logits_scaling"),
        **changes,
    )


def read_dense(config: ModelConfig) -> ModelSpec:
    return read_with_mlp(config, config.mlp(bias=config.flag("mlp_bias")))


def read_sparse(config: ModelConfig) -> ModelSpec:
    experts = config.experts("num_local_experts", "intermediate_size")
    return read_with_mlp(config, experts, names=MOE_NAMES)


class GraniteLayer(LlamaLayer):
    def __init__(self, build: LayerBuilder, index: int) -> None:
        super().__init__(build, index)
        spec = build.model.layers[index]
        assert isinstance(spec, GraniteLayerSpec)
        self.residual_scale = spec.residual_scale
        self.outputs = build.outputs  # ops on a linear layer's unfinished (`Pending`) output

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        normed, residual = self.attention_norm(x, residual)
        x = self.outputs.scaled(self.attention(normed, batch), self.residual_scale)
        normed, residual = self.mlp_norm(x, residual)
        return self.outputs.scaled(self.mlp(normed, batch), self.residual_scale), residual


FAMILIES = [
    Family(
        model_type="granite",
        architecture="GraniteForCausalLM",
        defaults={"max_position_embeddings": 2048},
        read_config=read_dense,
        layer=GraniteLayer,
    ),
    Family(
        model_type="granitemoe",
        architecture="GraniteMoeForCausalLM",
        defaults={
            "max_position_embeddings": 2048,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        read_config=read_sparse,
        layer=GraniteLayer,
    ),
]
