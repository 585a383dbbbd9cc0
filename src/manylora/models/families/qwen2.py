"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and an optional window in later layers."""

from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.spec.model import AttentionSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def read_layers(config: ModelConfig, attention: AttentionSpec) -> list[LayerSpec]:
    """With `use_sliding_window`, the layers from `max_window_layers` on have the window.

    Qwen3 and Qwen2.5-VL call this too, each with its own `attention`.
    """
    attentions = [attention] * config.num_layers
    if config.flag("use_sliding_window"):
        first_sliding = config["max_window_layers"]
        attentions = config.with_windows(attention, lambda index: index >= first_sliding)
    mlp = config.mlp()
    return [LayerSpec(attention=attention, mlp=mlp) for attention in attentions]


def read_config(config: ModelConfig) -> ModelSpec:
    return config.model(read_layers(config, config.attention(qkv_bias=True)))


FAMILIES = [
    Family(
        model_type="qwen2",
        architecture="Qwen2ForCausalLM",
        defaults=DEFAULTS,
        read_config=read_config,
        layer=LlamaLayer,
    )
]
