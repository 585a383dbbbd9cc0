"""Gemma 3: a norm before and after each block, and five sliding layers to each full one.

Of the multimodal checkpoints, only the text model is run.
"""

from dataclasses import replace

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import FULL, SLIDING, ModelConfig
from manylora.models.family import Family
from manylora.models.rope import read_rope_of_layer_type
from manylora.ops.batch import Batch
from manylora.ops.types import Pending
from manylora.spec.model import LayerSpec, ModelSpec
from manylora.spec.model.names import TensorNames

# The published multimodal configs leave out even some of the sizes.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


def read_config(config: ModelConfig) -> ModelSpec:
    # Each of these refuses a config.json that has another value.
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", False)
    config.one_of("attn_logit_softcapping", None)
    config.one_of("final_logit_softcapping", None)

    head_dim = config.head_dim
    global_rope = read_rope_of_layer_type(config, head_dim, FULL, config["rope_theta"])
    local_rope = read_rope_of_layer_type(config, head_dim, SLIDING, config["rope_local_base_freq"])
    full_attention = config.attention(
        rope=global_rope,
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        qk_norm="head",
        **config.attention_biases(),
    )
    mlp = config.mlp(function="gelu_tanh")

    def slides(index: int) -> bool:
        return (index + 1) % config.size("sliding_window_pattern") != 0

    layers = []
    for attention in config.with_windows(full_attention, slides):
        if attention.window:
            attention = replace(attention, rope=local_rope)
        layers.append(LayerSpec(attention=attention, mlp=mlp, norms=NORMS))
    return config.model(
        layers,
        norm_offset=1.0,  # its norms multiply by 1 + weight
        embedding_scale=config.size("hidden_size") ** 0.5,
        overflows_float16=True,
        names=TensorNames(unused=("vision_tower", "multi_modal_projector")),
    )


class SandwichNormLayer:
    """Each block's output is normed too, before it joins the residual stream."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        before_attention, after_attention, before_mlp, after_mlp = build.norm_paths(index)
        self.attention = build.attention(index)
        self.mlp = build.mlp(index)
        self.attention_norm = build.norm(before_attention, before=self.attention)
        self.attention_output_norm = build.norm(after_attention)
        self.mlp_norm = build.norm(before_mlp, before=self.mlp)
        self.mlp_output_norm = build.norm(after_mlp)

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        normed, residual = self.attention_norm(x, residual)
        x = self.attention_output_norm.of_output(self.attention(normed, batch))
        normed, residual = self.mlp_norm(x, residual)
        return self.mlp_output_norm.of_output(self.mlp(normed, batch)), residual


FAMILIES = [
    Family(
        model_type=model_type,
        architecture=architecture,
        defaults=DEFAULTS,
        read_config=read_config,
        layer=SandwichNormLayer,
    )
    for model_type, architecture in (
        ("gemma3_text", "Gemma3ForCausalLM"),
        ("gemma3", "Gemma3ForConditionalGeneration"),
    )
]
