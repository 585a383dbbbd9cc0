"""DeepSeek-V2 and V3: latent attention (MLA), and routed experts beside shared ones.

`config.one_of(key, *values)` refuses a config.json with any other value, and returns the field.
"""

from collections.abc import Container
from typing import Any

from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope, rope_fields, yarn_magnitude
from manylora.spec.model import AttentionSpec, LatentAttentionSpec, LayerSpec, ModelSpec
from manylora.spec.model.names import TensorNames

# The layer with an eh_proj predicts further tokens. transformers does not run it either.
NAMES = TensorNames(unused_layer_mark="eh_proj")


def read_attention(config: ModelConfig, interleaved: bool) -> LatentAttentionSpec:
    """`interleaved` says that RoPE pairs neighbouring dimensions, and not the two halves."""
    heads = config.size("num_attention_heads")
    config.one_of("num_key_value_heads", heads)
    nope_dim = config.size("qk_nope_head_dim", 128)
    rope_dim = config.size("qk_rope_head_dim", 64)

    # YaRN's correction goes into the scale here, so that the unrotated dimensions get it too.
    scale = (nope_dim + rope_dim) ** -0.5
    yarn = rope_fields(config)
    if yarn.get("mscale_all_dim") and yarn.get("rope_type", yarn.get("type")) == "yarn":
        scale *= yarn_magnitude(yarn["factor"], yarn["mscale_all_dim"]) ** 2

    return LatentAttentionSpec(
        heads=heads,
        q_lora_rank=None if config["q_lora_rank"] is None else config.size("q_lora_rank"),
        kv_lora_rank=config.size("kv_lora_rank", 512),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim", 128),
        rope=read_rope(config, rope_dim, interleaved=interleaved),
        scale=scale,
        bias=config.flag("attention_bias"),
    )


def read_groups(config: ModelConfig) -> dict[str, int]:
    """The fields of `ExpertsSpec` for a router that first chooses groups of experts."""
    return {"groups": config.size("n_group"), "kept_groups": config.size("topk_group")}


def read_with_routing(
    config: ModelConfig,
    attention: AttentionSpec | LatentAttentionSpec,
    routing: dict[str, Any],
    dense_layers: Container[int] | None = None,
) -> ModelSpec:
    """All layers have experts but `dense_layers`, by default the first `first_k_dense_replace`.

    `routing` holds the fields of `ExpertsSpec` that describe the router.
    """
    config.one_of("moe_layer_freq", 1)
    config.one_of("mlp_bias", False)
    if dense_layers is None:
        dense_layers = range(config["first_k_dense_replace"])
    layers = []
    for index in range(config.num_layers):
        if index in dense_layers:
            layers.append(LayerSpec(attention=attention, mlp=config.mlp()))
            continue
        experts = config.experts(
            "n_routed_experts",
            "moe_intermediate_size",
            shared=config.size("moe_intermediate_size") * config.size("n_shared_experts"),
            scale=config.number("routed_scaling_factor"),
            **routing,
        )
        layers.append(LayerSpec(attention=attention, mlp=experts))
    return config.model(layers, names=NAMES)


def read_v2(config: ModelConfig) -> ModelSpec:
    config.one_of("scoring_func", "softmax")
    config.one_of("norm_topk_prob", False)  # DeepSeek's code follows it, and transformers does not
    method = config.one_of("topk_method", "greedy", "group_limited_greedy")
    groups = read_groups(config) if method == "group_limited_greedy" else {}
    attention = read_attention(config, interleaved=True)
    return read_with_routing(config, attention, {"normalized": False, **groups})


def read_v3_routing(config: ModelConfig) -> dict[str, Any]:
    config.one_of("scoring_func", "sigmoid")
    config.one_of("topk_method", "noaux_tc")
    return {
        "sigmoid": True,
        "biased": True,
        "group_best": 2,
        "normalized": config.flag("norm_topk_prob"),
        **read_groups(config),
    }


def read_v3(config: ModelConfig) -> ModelSpec:
    attention = read_attention(config, interleaved=config.flag("rope_interleave"))
    return read_with_routing(config, attention, read_v3_routing(config))


FAMILIES = [
    Family(
        model_type="deepseek_v2",
        architecture="DeepseekV2ForCausalLM",
        defaults={
            "max_position_embeddings": 2048,
            "q_lora_rank": 1536,
            "first_k_dense_replace": 0,
            "n_shared_experts": 2,
        },
        read_config=read_v2,
        layer=LlamaLayer,
    ),
    Family(
        model_type="deepseek_v3",
        architecture="DeepseekV3ForCausalLM",
        defaults={
            "max_position_embeddings": 4096,
            "q_lora_rank": 1536,
            "first_k_dense_replace": 3,
            "n_shared_experts": 1,
            "n_group": 8,
            "topk_group": 4,
            "num_experts_per_tok": 8,
            "routed_scaling_factor": 2.5,
            "norm_topk_prob": True,
            "rope_interleave": True,
        },
        read_config=read_v3,
        layer=LlamaLayer,
    ),
]
