"""Mistral, which is Llama with a sliding window, and Mixtral, which has experts for its MLP."""

from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.spec.model import ExpertsSpec, LayerSpec, MLPSpec, ModelSpec
from manylora.spec.model.names import TensorNames

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
# An adapter may come from a `mistral3` model, which has this text model and a tower.
NAMES = TensorNames(unused=("vision_tower", "multi_modal_projector"))
MIXTRAL_NAMES = TensorNames(renames=((r"\.block_sparse_moe\.", ".mlp."),))


def read_layers(config: ModelConfig, mlp: MLPSpec | ExpertsSpec) -> list[LayerSpec]:
    attentions = config.with_windows(config.attention(), slides_by_default=lambda index: True)
    return [LayerSpec(attention=attention, mlp=mlp) for attention in attentions]


def read_mistral(config: ModelConfig) -> ModelSpec:
    return config.model(read_layers(config, config.mlp()), names=NAMES)


def read_mixtral(config: ModelConfig) -> ModelSpec:
    experts = config.experts("num_local_experts", "intermediate_size")
    return config.model(read_layers(config, experts), names=MIXTRAL_NAMES)


FAMILIES = [
    Family(
        model_type="mistral",
        architecture="MistralForCausalLM",
        defaults=DEFAULTS,
        read_config=read_mistral,
        layer=LlamaLayer,
    ),
    Family(
        model_type="mixtral",
        architecture="MixtralForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
        },
        read_config=read_mixtral,
        layer=LlamaLayer,
    ),
]
