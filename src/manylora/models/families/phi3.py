"""Phi-3 and Phi-4: Llama with fused projections, and a rotation that may cover part of a head."""

from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope
from manylora.spec.model import LayerSpec, ModelSpec


def read_config(config: ModelConfig) -> ModelSpec:
    rope = read_rope(config, config.head_dim, partial=True)
    full_attention = config.attention(rope=rope, fused=True)
    attentions = config.with_windows(full_attention, slides_by_default=lambda index: True)
    mlp = config.mlp(fused=True)
    return config.model(LayerSpec(attention=attention, mlp=mlp) for attention in attentions)


FAMILIES = [
    Family(
        model_type="phi3",
        architecture="Phi3ForCausalLM",
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        read_config=read_config,
        layer=LlamaLayer,
    )
]
