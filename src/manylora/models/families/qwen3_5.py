"""Qwen3.5 and Qwen3-Next: three gated delta nets to each layer of gated attention.

Qwen3.5's multimodal checkpoints have Qwen3-VL's tower, without DeepStack, and its interleaved
M-RoPE. On text that is plain RoPE, which the text-only classes therefore use.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from manylora.models.config import FULL, ModelConfig
from manylora.models.families import qwen3_vl
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope, with_interleaved_axes
from manylora.spec.errors import ModelError
from manylora.spec.model import DeltaNetSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec
from manylora.spec.model.names import TensorNames

LINEAR = "linear_attention"
NAMES = TensorNames(
    renames=((r"\.shared_expert\.", ".shared_experts."),),
    unused=("visual", "mtp"),  # mtp predicts further tokens; transformers does not run it either
)
DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_key_value_heads": 4,
}
SPARSE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
TOWER_DEFAULTS = qwen3_vl.TOWER_DEFAULTS | {"image_token_id": 248056, "video_token_id": 248057}
NEXT_DEFAULTS = SPARSE_DEFAULTS | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}


def read_delta_net(config: ModelConfig, grouped: bool) -> DeltaNetSpec:
    """`grouped` is for Qwen3-Next's checkpoints, which fuse the input projections.

    They have in_proj_qkvz and in_proj_ba, whose outputs are grouped by key head.
    """
    config.one_of("hidden_act", "silu", "swish")
    config.one_of("output_gate_type", "silu", "swish")
    spec = DeltaNetSpec(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        conv_taps=config.size("linear_conv_kernel_dim"),
        grouped=grouped,
    )
    if spec.value_heads % spec.key_heads:
        raise ModelError(
            f"config.json: linear_num_key_heads {spec.key_heads} does not divide "
            f"linear_num_value_heads {spec.value_heads}."
        )
    spec.check_sizes(
        key_dim="linear_key_head_dim",
        value_dim="linear_value_head_dim",
        conv_taps="linear_conv_kernel_dim",
    )
    return spec


def read_layer_types(config: ModelConfig) -> list[str]:
    listed = config.get("layer_types")
    if not listed:
        interval = config.size("full_attention_interval")
        return [LINEAR if (index + 1) % interval else FULL for index in range(config.num_layers)]
    if len(listed) != config.num_layers or not set(listed) <= {LINEAR, FULL}:
        raise ModelError("layer_types must name linear or full attention for each layer.")
    return listed


def read_hybrid(
    config: ModelConfig, mlps: list[MLPSpec | ExpertsSpec], grouped: bool = False
) -> ModelSpec:
    """Read the model, given each layer's MLP or experts. `grouped` is as in `read_delta_net`."""
    config.one_of("attn_output_gate", True)
    attention = config.attention(
        rope=read_rope(config, config.head_dim, partial=True),
        qk_norm="head",
        gated=True,
        **config.attention_biases(),
    )
    delta_net = read_delta_net(config, grouped)
    layers = []
    for kind, mlp in zip(read_layer_types(config), mlps, strict=True):
        if kind == LINEAR:
            layers.append(LayerSpec(recurrent=delta_net, mlp=mlp))
        else:
            layers.append(LayerSpec(attention=attention, mlp=mlp))
    return config.model(layers, norm_offset=1.0, names=NAMES)  # its norms multiply by 1 + weight


def read_experts(config: ModelConfig, normalized: bool) -> ExpertsSpec:
    """If `normalized`, the router's scores of the chosen experts are divided by their sum."""
    return config.experts(
        "num_experts",
        "moe_intermediate_size",
        shared=config.size("shared_expert_intermediate_size"),
        shared_gate=True,
        normalized=normalized,
    )


def read_dense(config: ModelConfig) -> ModelSpec:
    return read_hybrid(config, [config.mlp()] * config.num_layers)


def read_sparse(config: ModelConfig) -> ModelSpec:
    return read_hybrid(config, [read_experts(config, normalized=True)] * config.num_layers)


def read_next(config: ModelConfig) -> ModelSpec:
    """Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it."""
    experts = read_experts(config, normalized=config.flag("norm_topk_prob"))
    step = config.size("decoder_sparse_step", 1)
    dense_layers = config.get("mlp_only_layers") or ()
    mlps: list[MLPSpec | ExpertsSpec] = []
    for index in range(config.num_layers):
        is_sparse = (index + 1) % step == 0 and index not in dense_layers
        mlps.append(experts if is_sparse else config.mlp())
    return read_hybrid(config, mlps, grouped=True)


def family(
    model_type: str,
    architecture: str,
    defaults: Mapping[str, Any],
    read_config: Callable[[ModelConfig], ModelSpec],
) -> Family:
    return Family(
        model_type=model_type,
        architecture=architecture,
        defaults=defaults,
        read_config=read_config,
        layer=LlamaLayer,
    )


def with_tower(text_family: Family) -> Family:
    """The family that adds the tower and M-RoPE to the text model which `text_family` reads."""

    def read_config(config: ModelConfig) -> ModelSpec:
        text = text_family.read_config(config)
        rope = with_interleaved_axes(text.rope, config)
        attention = replace(text.first_attention, rope=rope)  # it is the same in all that attend
        layers = [
            replace(layer, attention=attention) if layer.attention else layer
            for layer in text.layers
        ]
        return replace(
            text,
            layers=tuple(layers),
            vision=qwen3_vl.read_vision(config, TOWER_DEFAULTS, has_deepstack=False),
            names=replace(NAMES, tower=("visual",), unused=("mtp",)),
        )

    return replace(text_family, read_config=read_config, tower=qwen3_vl.Qwen3Tower)


FAMILIES = [
    with_tower(family("qwen3_5", "Qwen3_5ForConditionalGeneration", DEFAULTS, read_dense)),
    family("qwen3_5_text", "Qwen3_5ForCausalLM", DEFAULTS, read_dense),
    with_tower(
        family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", SPARSE_DEFAULTS, read_sparse)
    ),
    family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", SPARSE_DEFAULTS, read_sparse),
    family("qwen3_next", "Qwen3NextForCausalLM", NEXT_DEFAULTS, read_next),
]
