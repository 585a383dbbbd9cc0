"""Qwen3, dense or with experts: Qwen2 with an RMSNorm on each query and key head."""

from manylora.models.config import ModelConfig
from manylora.models.families import qwen2
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.spec.model import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec


def read_attention(config: ModelConfig) -> AttentionSpec:
    return config.attention(qk_norm="head", **config.attention_biases())


def read_dense(config: ModelConfig) -> ModelSpec:
    return config.model(qwen2.read_layers(config, read_attention(config)))


def read_experts(config: ModelConfig) -> ExpertsSpec:
    # transformers 5 has renamed the field with their number.
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    normalized = config.flag("norm_topk_prob")
    return config.experts(count_key, "moe_intermediate_size", normalized=normalized)


def read_sparse_mlps(config: ModelConfig) -> list[MLPSpec | ExpertsSpec]:
    """Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it."""
    step = config.size("decoder_sparse_step", 1)
    dense_layers = config.get("mlp_only_layers") or ()
    mlps: list[MLPSpec | ExpertsSpec] = []
    for index in range(config.num_layers):
        is_sparse = (index + 1) % step == 0 and index not in dense_layers
        mlps.append(read_experts(config) if is_sparse else config.mlp())
    return mlps


def read_sparse(config: ModelConfig) -> ModelSpec:
    attentions = [read_attention(config)] * config.num_layers
    if config.flag("use_sliding_window"):
        attentions = config.with_windows(attentions[0], slides_by_default=lambda index: True)
    blocks = zip(attentions, read_sparse_mlps(config), strict=True)
    return config.model(LayerSpec(attention=attention, mlp=mlp) for attention, mlp in blocks)


FAMILIES = [
    Family(
        model_type="qwen3",
        architecture="Qwen3ForCausalLM",
        defaults={**qwen2.DEFAULTS, "head_dim": 128},
        read_config=read_dense,
        layer=LlamaLayer,
    ),
    Family(
        model_type="qwen3_moe",
        architecture="Qwen3MoeForCausalLM",
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "sliding_window": 4096,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        },
        read_config=read_sparse,
        layer=LlamaLayer,
    ),
]
