"""Gemma 2: Gemma 3's four norms a layer, with soft caps on the scores and on the logits."""

from manylora.models.config import ModelConfig
from manylora.models.families import gemma3
from manylora.models.family import Family
from manylora.spec.model import LayerSpec, ModelSpec

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}


def read_config(config: ModelConfig) -> ModelSpec:
    # Each of these refuses a config.json that has another value.
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", False)
    full_attention = config.attention(
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        soft_cap=config.number_or_none("attn_logit_softcapping"),
        **config.attention_biases(),
    )
    attentions = config.with_windows(full_attention, slides_by_default=lambda i: i % 2 == 0)
    mlp = config.mlp(function="gelu_tanh")
    return config.model(
        [LayerSpec(attention=attention, mlp=mlp, norms=gemma3.NORMS) for attention in attentions],
        norm_offset=1.0,  # its norms multiply by 1 + weight
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_soft_cap=config.number_or_none("final_logit_softcapping"),
        overflows_float16=True,
    )


FAMILIES = [
    Family(
        model_type="gemma2",
        architecture="Gemma2ForCausalLM",
        defaults=DEFAULTS,
        read_config=read_config,
        layer=gemma3.SandwichNormLayer,
    )
]
