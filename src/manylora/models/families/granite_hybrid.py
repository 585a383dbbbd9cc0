"""Granite 4: Granite with Mamba-2 in some layers or in none, and a shared MLP in every layer."""

import math
from dataclasses import replace

from manylora.models.config import FULL, ModelConfig
from manylora.models.families.granite import MOE_NAMES, GraniteLayer, GraniteLayerSpec
from manylora.models.family import Family
from manylora.spec.errors import ModelError
from manylora.spec.model import AttentionSpec, ExpertsSpec, Mamba2Spec, MLPSpec, ModelSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.rope import Rope

# Published configs have the first name of each pair, and transformers 5 writes the second.
ATTENDS = ("attention", FULL)
RECURS = ("mamba", "linear_attention")
# The spellings of a range that clamps no time step. transformers 5 writes an infinity as an object.
NO_TIME_STEP_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}], (0, math.inf))


def read_attention(config: ModelConfig) -> AttentionSpec:
    scale = config.number("attention_multiplier")
    attention = config.attention(scale=scale, **config.attention_biases())
    if config.one_of("position_embedding_type", "nope", "rope") == "rope":
        return attention
    still = Rope.without_rotation(len(attention.rope.frequencies), attention.rope.context)
    return replace(attention, rope=still)


def read_mamba(config: ModelConfig) -> Mamba2Spec:
    """Describe Mamba-2 as linear attention: B is the key, x the value, and a group a key head.

    `one_of` refuses any value but those listed, so some calls of it are only checks.
    """
    heads = config.size("mamba_n_heads")
    head_dim, left_over = divmod(config.size("mamba_expand") * config.size("hidden_size"), heads)
    if left_over:
        raise ModelError("config.json: mamba_n_heads does not divide mamba_expand * hidden_size.")
    config.one_of("mamba_d_head", "auto", head_dim)
    config.one_of("time_step_limit", *NO_TIME_STEP_LIMIT)
    spec = Mamba2Spec(
        key_heads=config.one_of("mamba_n_groups", 1),
        value_heads=heads,
        key_dim=config.size("mamba_d_state"),
        value_dim=head_dim,
        conv_taps=config.size("mamba_d_conv"),
        bias=config.flag("mamba_proj_bias"),
        conv_bias=config.flag("mamba_conv_bias"),
    )
    spec.check_sizes(key_dim="mamba_d_state", value_dim="mamba_d_head", conv_taps="mamba_d_conv")
    return spec


def read_mlp(config: ModelConfig) -> MLPSpec | ExpertsSpec:
    """Without routed experts, the shared MLP is the layer's only one."""
    config.one_of("hidden_act", "silu", "swish")
    shared = config.size("shared_intermediate_size")
    if config["num_local_experts"] == 0:
        return MLPSpec(intermediate=shared, fused=True)
    return config.experts(
        "num_local_experts", "intermediate_size", shared=shared, shared_fused=True
    )


def read_config(config: ModelConfig) -> ModelSpec:
    kinds = config["layer_types"] or ()
    if len(kinds) != config.num_layers or not set(kinds) <= {*ATTENDS, *RECURS}:
        raise ModelError("layer_types must name attention or mamba for each layer.")
    mlp = read_mlp(config)
    layer = GraniteLayerSpec(mlp=mlp, residual_scale=config.number("residual_multiplier"))
    layers = []
    for kind in kinds:
        if kind in ATTENDS:
            layers.append(replace(layer, attention=read_attention(config)))
        else:
            layers.append(replace(layer, recurrent=read_mamba(config)))

    shared = ".mlp.shared_experts" if isinstance(mlp, ExpertsSpec) else ".mlp"
    renames = (
        (r"\.shared_mlp\.input_linear\.", f"{shared}.gate_up_proj."),
        (r"\.shared_mlp\.output_linear\.", f"{shared}.down_proj."),
    )
    return config.model(
        layers,
        embedding_scale=config.number("embedding_multiplier"),
        logit_scale=1 / config.number("logits_scaling"),
        names=TensorNames(renames=(*MOE_NAMES.renames, *renames)),
    )


FAMILIES = [
    Family(
        model_type="granitemoehybrid",
        architecture="GraniteMoeHybridForCausalLM",
        defaults={
            "max_position_embeddings": 2048,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 1024,
            "mamba_n_heads": 128,
            "mamba_d_state": 256,
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_conv_bias": True,
        },
        read_config=read_config,
        layer=GraniteLayer,
    )
]
