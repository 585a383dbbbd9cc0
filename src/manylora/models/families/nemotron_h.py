"""Nemotron-H, Nemotron Nano 2 and Nemotron 3 Nano: each layer is one norm and one block.

The block, which checkpoints call `mixer` whatever it is, is Mamba-2, attention without rotary
positions, an MLP or experts. MLPs and experts have a squared ReLU and no gate.

`config.one_of(key, *values)` refuses a config.json with any other value, and returns the field.
"""

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families.deepseek import read_v3_routing
from manylora.models.families.granite_hybrid import ATTENDS, NO_TIME_STEP_LIMIT, RECURS
from manylora.models.family import Family
from manylora.ops.batch import Batch
from manylora.ops.types import Pending
from manylora.spec.errors import ModelError
from manylora.spec.model import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    Mamba2Spec,
    MLPSpec,
    ModelSpec,
)
from manylora.spec.model.names import TensorNames
from manylora.spec.model.rope import Rope

NAMES = TensorNames(
    renames=(
        (r"^backbone\.", "model."),
        (r"^(model\.)?embeddings\.", "model.embed_tokens."),
        (r"^(model\.)?norm_f\.", "model.norm."),
        # What is in a `mixer` tells which block it is. Mamba-2 keeps that name.
        (r"\.mixer\.(?=[qkvo]_proj\.)", ".self_attn."),
        (r"\.mixer\.(?=(up_proj|down_proj|gate|experts|shared_experts)\.)", ".mlp."),
    ),
    unused=("mtp",),  # the layers that predict further tokens, which transformers does not run
    stacks=("up_proj", "down_proj"),
)
NORMS = ("norm",)
# The letters of `hybrid_override_pattern`, which older configs have in place of a list of names.
KINDS_BY_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# transformers lets each of these older fields win over the newer one.
OLDER_FIELDS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
# The op that stores keys also applies RoPE. It turns so many pairs of a head by an angle of 0.
STILL_PAIRS = 8


def read_kinds(config: ModelConfig) -> list[str]:
    """The name of each layer's block. As in transformers, `num_hidden_layers` does not count."""
    listed = config.get("layers_block_type") or config.get("layer_types")
    if listed:
        return list(listed)
    return [KINDS_BY_LETTER.get(letter, letter) for letter in config["hybrid_override_pattern"]]


def read_attention(config: ModelConfig) -> AttentionSpec:
    # transformers ignores both fields, although the code that comes with checkpoints has them.
    config.one_of("attention_bias", False)
    config.one_of("sliding_window", None)
    pairs = min(STILL_PAIRS, config.head_dim // 2)
    still = Rope.without_rotation(pairs, config.size("max_position_embeddings"))
    return config.attention(rope=still)


def read_mamba(config: ModelConfig) -> Mamba2Spec:
    config.one_of("mamba_hidden_act", "silu", "swish")
    config.one_of("time_step_limit", *NO_TIME_STEP_LIMIT)
    spec = Mamba2Spec(
        module="mixer",
        key_heads=config.size("n_groups"),
        value_heads=config.size("mamba_num_heads"),
        key_dim=config.size("ssm_state_size"),
        value_dim=config.size("mamba_head_dim"),
        conv_taps=config.size("conv_kernel"),
        bias=config.flag("use_bias"),
        conv_bias=config.flag("use_conv_bias"),
    )
    if spec.value_heads % spec.key_heads:
        raise ModelError("config.json: n_groups does not divide mamba_num_heads.")
    spec.check_sizes(key_dim="ssm_state_size", value_dim="mamba_head_dim", conv_taps="conv_kernel")
    return spec


def read_mlp(config: ModelConfig) -> MLPSpec:
    function = config.one_of("mlp_hidden_act", "relu2")
    return config.mlp(function=function, bias=config.flag("mlp_bias"))


def read_experts(config: ModelConfig) -> ExpertsSpec:
    """The router is DeepSeek-V3's."""
    config.one_of("moe_latent_size", None)
    config.one_of("mlp_bias", False)
    return config.experts(
        "n_routed_experts",
        "moe_intermediate_size",
        function=config.one_of("mlp_hidden_act", "relu2"),
        shared=config.size("moe_shared_expert_intermediate_size"),
        scale=config.number("routed_scaling_factor"),
        **read_v3_routing(config),
    )


def read_layer(config: ModelConfig, kind: str) -> LayerSpec:
    if kind in RECURS:
        return LayerSpec(recurrent=read_mamba(config), norms=NORMS)
    if kind in ATTENDS:
        return LayerSpec(attention=read_attention(config), norms=NORMS)
    if kind == "mlp":
        return LayerSpec(mlp=read_mlp(config), norms=NORMS)
    if kind == "moe":
        return LayerSpec(mlp=read_experts(config), norms=NORMS)
    raise ModelError(
        f"config.json: layers_block_type or hybrid_override_pattern has {kind!r}, which is no "
        "Mamba-2, attention, MLP or experts."
    )


def read_config(config: ModelConfig) -> ModelSpec:
    config.update({new: config[old] for old, new in OLDER_FIELDS.items() if old in config})
    config.one_of("tie_word_embeddings", False)  # transformers would not tie them
    layers = [read_layer(config, kind) for kind in read_kinds(config)]
    return config.model(layers, names=NAMES, norm_eps=config.number("layer_norm_epsilon"))


class OneBlockLayer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        [norm] = build.norm_paths(index)
        is_mlp = build.model.layers[index].mlp is not None
        self.block = build.mlp(index) if is_mlp else build.mixer(index)
        self.norm = build.norm(norm, before=self.block)

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        """x is the last block's output. The norm adds its LoRA term, and then the residual."""
        normed, residual = self.norm(x, residual)
        return self.block(normed, batch), residual


FAMILIES = [
    Family(
        model_type="nemotron_h",
        architecture="NemotronHForCausalLM",
        defaults={
            "max_position_embeddings": 4096,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "layer_norm_epsilon": 1e-5,
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
            "n_groups": 8,
            "conv_kernel": 4,
            "use_conv_bias": True,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 7688,
            "moe_shared_expert_intermediate_size": 7688,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        },
        read_config=read_config,
        layer=OneBlockLayer,
    )
]
