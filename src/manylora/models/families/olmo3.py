"""OLMo 3: norms after the blocks and none before, and three sliding layers to each full one."""

from dataclasses import replace

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import FULL, SLIDING, ModelConfig
from manylora.models.family import Family
from manylora.models.rope import read_rope_of_layer_type
from manylora.ops.batch import Batch
from manylora.ops.types import Activation, Pending
from manylora.spec.model import LayerSpec, ModelSpec

NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
ROPE_THETA = 500000.0


def read_config(config: ModelConfig) -> ModelSpec:
    # Another theta is refused: transformers 4 applies it to all layers, and 5 only to full ones.
    config.one_of("rope_theta", ROPE_THETA)
    global_rope = read_rope_of_layer_type(config, config.head_dim, FULL, ROPE_THETA)
    local_rope = read_rope_of_layer_type(config, config.head_dim, SLIDING, ROPE_THETA)
    full_attention = config.attention(
        rope=global_rope, qk_norm="projection", **config.attention_biases()
    )
    mlp = config.mlp()
    layers = []
    for attention in config.with_windows(full_attention, lambda index: (index + 1) % 4 != 0):
        if attention.window:
            attention = replace(attention, rope=local_rope)
        layers.append(LayerSpec(attention=attention, mlp=mlp, norms=NORMS))
    return config.model(layers)


class PostNormLayer:
    """Each block reads the residual stream as it is, and its output is normed."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        after_attention, after_mlp = build.norm_paths(index)
        self.attention = build.attention(index)
        self.mlp = build.mlp(index)
        self.attention_output_norm = build.norm(after_attention)
        self.mlp_output_norm = build.norm(after_mlp)
        # Ops on a `Pending`, a linear layer's output that may still lack its LoRA term and bias.
        self.outputs = build.outputs

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        """x is the last block's output, which has yet to join the residual stream."""
        residual = self.outputs.added_to(residual, x)
        x = self.attention_output_norm.of_output(self.attention(Activation(residual), batch))
        residual = self.outputs.added_to(residual, x)
        return self.mlp_output_norm.of_output(self.mlp(Activation(residual), batch)), residual


FAMILIES = [
    Family(
        model_type="olmo3",
        architecture="Olmo3ForCausalLM",
        defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096},
        read_config=read_config,
        layer=PostNormLayer,
    )
]
