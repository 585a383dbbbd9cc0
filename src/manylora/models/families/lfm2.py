"""LFM2: gated short convolutions in most layers, and attention with query and key norms."""

from manylora.models.config import FULL, ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.spec.errors import ModelError
from manylora.spec.model import LayerSpec, MLPSpec, ModelSpec, ShortConvSpec
from manylora.spec.model.names import TensorNames

CONV = "conv"
NORMS = ("operator_norm", "ffn_norm")
NAMES = TensorNames(
    renames=(
        (r"\.feed_forward\.", ".mlp."),
        (r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
        (r"\b([qk])_layernorm\.", r"\1_norm."),
        (r"\bembedding_norm\.", "norm."),  # despite its name, it follows the last layer
    )
)


def read_mlp(config: ModelConfig) -> MLPSpec:
    """The config may give the width of an MLP without a gate, from which the real one follows."""
    width = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if config["block_ffn_dim_multiplier"] is not None:
            width = int(config.number("block_ffn_dim_multiplier") * width)
            width += -width % config.size("block_multiple_of")
    return MLPSpec(intermediate=width)


def read_layer_types(config: ModelConfig) -> list[str]:
    listed = config.get("layer_types")
    if listed is None:
        attending = config.get("full_attn_idxs")
        if attending is None:
            return [FULL] * config.num_layers
        return [FULL if index in attending else CONV for index in range(config.num_layers)]
    if len(listed) != config.num_layers or not set(listed) <= {CONV, FULL}:
        raise ModelError("layer_types must name conv or full_attention for each layer.")
    return listed


def read_config(config: ModelConfig) -> ModelSpec:
    conv = ShortConvSpec(
        channels=config.size("hidden_size"),
        conv_taps=config.size("conv_L_cache"),
        bias=config.flag("conv_bias"),
    )
    conv.check_sizes(conv_taps="conv_L_cache")
    mlp = read_mlp(config)
    layers = {
        CONV: LayerSpec(recurrent=conv, mlp=mlp, norms=NORMS),
        FULL: LayerSpec(attention=config.attention(qk_norm="head"), mlp=mlp, norms=NORMS),
    }
    config["rms_norm_eps"] = config.number("norm_eps")
    tied = bool(config.get("tie_embedding", config.is_tied))
    return config.model([layers[kind] for kind in read_layer_types(config)], tied=tied, names=NAMES)


FAMILIES = [
    Family(
        model_type="lfm2",
        architecture="Lfm2ForCausalLM",
        defaults={
            "max_position_embeddings": 128000,
            "num_key_value_heads": 8,
            "intermediate_size": 12288,
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "conv_L_cache": 3,
            "block_multiple_of": 256,
            "block_ffn_dim_multiplier": 1.0,
            "block_auto_adjust_ff_dim": True,
        },
        read_config=read_config,
        layer=LlamaLayer,
    )
]
