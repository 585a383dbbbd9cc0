"""SmolLM3: Llama in which every fourth layer has no rotary positions (NoPE)."""

from dataclasses import replace

from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.spec.errors import ModelError
from manylora.spec.model import LayerSpec, ModelSpec
from manylora.spec.model.rope import Rope


def read_uses_rope(config: ModelConfig) -> list[bool]:
    """For each layer. Despite its name, `no_rope_layers` has a 1 where a layer does use RoPE."""
    listed = config.get("no_rope_layers")
    if listed is None:
        interval = config.size("no_rope_layer_interval")
        return [(index + 1) % interval != 0 for index in range(config.num_layers)]
    if len(listed) < config.num_layers:
        raise ModelError("config.json: no_rope_layers must have an entry for each layer.")
    return [bool(entry) for entry in listed]


def read_config(config: ModelConfig) -> ModelSpec:
    uses_rope = read_uses_rope(config)
    rotating = config.attention(**config.attention_biases())
    # LongRoPE must be the same in every layer of a model, and the layers without RoPE would differ.
    if rotating.rope.long_after is not None:
        raise ModelError("config.json: rope type 'longrope' is not supported for this model.")
    no_rotation = Rope.without_rotation(len(rotating.rope.frequencies), rotating.rope.context)

    # If a window is used at all, it is by default in the layers without RoPE.
    attentions = [rotating] * config.num_layers
    if config.flag("use_sliding_window"):
        attentions = config.with_windows(rotating, lambda index: not uses_rope[index])
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    layers = []
    for index, attention in enumerate(attentions):
        if not uses_rope[index]:
            attention = replace(attention, rope=no_rotation)
        layers.append(LayerSpec(attention=attention, mlp=mlp))
    return config.model(layers)


FAMILIES = [
    Family(
        model_type="smollm3",
        architecture="SmolLM3ForCausalLM",
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "tie_word_embeddings": True,
        },
        read_config=read_config,
        layer=LlamaLayer,
    )
]
