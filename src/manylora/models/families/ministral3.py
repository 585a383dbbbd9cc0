"""Ministral 3, which is Llama with queries that grow with their position, and Mistral 3.

A `mistral3` checkpoint holds a vision tower and a text model, which is a Mistral or a Ministral 3.
Only the text model is run.
"""

from dataclasses import replace

from manylora.models.config import ModelConfig
from manylora.models.families import mistral
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope, rope_fields
from manylora.spec.errors import ModelError
from manylora.spec.model import LayerSpec, ModelSpec

DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def read_layers(config: ModelConfig) -> list[LayerSpec]:
    # The RoPE fields are wrapped only for the checks of `size`.
    scaling = ModelConfig(rope_fields(config), defaults={})
    rope = replace(
        read_rope(config, config.head_dim),
        query_growth=float(scaling["llama_4_scaling_beta"]),
        query_period=scaling.size("original_max_position_embeddings"),
    )
    window = config.size("sliding_window") if config.get("sliding_window") else None
    attention = config.attention(rope=rope, window=window)
    return [LayerSpec(attention=attention, mlp=config.mlp())] * config.num_layers


def read_ministral3(config: ModelConfig) -> ModelSpec:
    return config.model(read_layers(config), names=mistral.NAMES)


def read_mistral3(config: ModelConfig) -> ModelSpec:
    text_type = config.whole["text_config"].get("model_type", "mistral")
    if text_type == "mistral":
        text = ModelConfig(config.whole, mistral.DEFAULTS)
        layers = mistral.read_layers(text, text.mlp())
    elif text_type == "ministral3":
        text = ModelConfig(config.whole, DEFAULTS)
        layers = read_layers(text)
    else:
        raise ModelError(
            f"a mistral3 model whose text model is a {text_type!r} is not supported; only "
            "'mistral' and 'ministral3' are."
        )
    # Where config.json is silent, `config` ties the LM head by default, but `text` would not.
    return text.model(layers, tied=config.is_tied, names=mistral.NAMES)


FAMILIES = [
    Family(
        model_type="ministral3",
        architecture="Ministral3ForCausalLM",
        defaults=DEFAULTS,
        read_config=read_ministral3,
        layer=LlamaLayer,
    ),
    Family(
        model_type="mistral3",
        architecture="Mistral3ForConditionalGeneration",
        defaults={"max_position_embeddings": 131072, "tie_word_embeddings": True},
        read_config=read_mistral3,
        layer=LlamaLayer,
    ),
]
