"""GLM-4.5 and its successors, whose experts and router are DeepSeek-V3's.

`glm4_moe` has grouped-query attention with partial rotary, and `glm4_moe_lite` latent attention.
"""

from manylora.models.config import ModelConfig
from manylora.models.families import deepseek
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope
from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec

_COMMON_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}


def read_with_gqa(config: ModelConfig) -> ModelSpec:
    attention = config.attention(
        rope=read_rope(config, config.head_dim, partial=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm="head" if config.flag("use_qk_norm") else None,
    )
    return deepseek.read_with_routing(config, attention, deepseek.read_v3_routing(config))


def read_with_mla(config: ModelConfig) -> ModelSpec:
    """`mlp_layer_types` says which layers have experts; by default all but the first."""
    kinds = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (config.num_layers - 1)
    if len(kinds) != config.num_layers or not set(kinds) <= {"dense", "sparse"}:
        raise ModelError("mlp_layer_types must say 'dense' or 'sparse' for each layer.")
    return deepseek.read_with_routing(
        config,
        deepseek.read_attention(config, interleaved=config.flag("rope_interleave")),
        deepseek.read_v3_routing(config),
        dense_layers=[index for index, kind in enumerate(kinds) if kind == "dense"],
    )


FAMILIES = [
    Family(
        model_type="glm4_moe",
        architecture="Glm4MoeForCausalLM",
        defaults={
            **_COMMON_DEFAULTS,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1,
            "num_experts_per_tok": 8,
        },
        read_config=read_with_gqa,
        layer=LlamaLayer,
    ),
    Family(
        model_type="glm4_moe_lite",
        architecture="Glm4MoeLiteForCausalLM",
        defaults={
            **_COMMON_DEFAULTS,
            "max_position_embeddings": 202752,
            "q_lora_rank": 768,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "rope_interleave": True,
            "num_experts_per_tok": 4,
            "routed_scaling_factor": 1.8,
        },
        read_config=read_with_mla,
        layer=LlamaLayer,
    ),
]
