"""Llama. Most other families use its layer too, which has a norm before each block."""

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.family import Family
from manylora.ops.batch import Batch
from manylora.ops.types import Pending
from manylora.spec.model import LayerSpec, ModelSpec


def read_layers(config: ModelConfig) -> list[LayerSpec]:
    attention = config.attention(**config.attention_biases())
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    return [LayerSpec(attention=attention, mlp=mlp)] * config.num_layers


def read_config(config: ModelConfig) -> ModelSpec:
    return config.model(read_layers(config))


class LlamaLayer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        attention_norm, mlp_norm = build.norm_paths(index)
        self.attention = build.mixer(index)  # or a recurrent block in its place
        self.mlp = build.mlp(index)
        # A norm is told which block reads its result, so that it can quantize for that block.
        self.attention_norm = build.norm(attention_norm, before=self.attention)
        self.mlp_norm = build.norm(mlp_norm, before=self.mlp)

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        """x is the last block's output. Each norm adds its LoRA term, and then the residual."""
        normed, residual = self.attention_norm(x, residual)
        x = self.attention(normed, batch)
        normed, residual = self.mlp_norm(x, residual)
        return self.mlp(normed, batch), residual


FAMILIES = [
    Family(
        model_type="llama",
        architecture="LlamaForCausalLM",
        defaults={"max_position_embeddings": 2048},
        read_config=read_config,
        layer=LlamaLayer,
    )
]
