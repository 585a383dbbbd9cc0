"""Gemma 4's decoder: Gemma 3's four norms a layer, with wider heads in layers with full attention.

Its sizes add different things. The E-series has per-layer embeddings, and its last layers read the
keys and values of earlier ones. In the larger sizes, `k_proj` of a full layer gives the values too.
One size has experts beside each MLP.

A `Pending` is a block's output, which the next norm finishes: it adds any LoRA term that is still
missing, and all-reduces unless the output is `replicated`, that is, whole on every rank.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.layers.experts import MixtureOfExperts
from manylora.layers.per_layer_embeddings import PerLayerBlock
from manylora.models.config import FULL, SLIDING, ModelConfig
from manylora.models.families import gemma3
from manylora.models.rope import read_rope_of_layer_type
from manylora.ops.batch import Batch
from manylora.ops.types import Activation, Pending
from manylora.spec.errors import ModelError
from manylora.spec.model import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec
from manylora.spec.model.names import LAYERS, TensorNames
from manylora.spec.model.per_layer_embeddings import PerLayerEmbeddingsSpec

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    "tie_word_embeddings": True,
}
TOWERS = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
EXPERT_NORMS = (
    "post_feedforward_layernorm_1",  # after the MLP
    "router_norm",
    "pre_feedforward_layernorm_2",  # before the experts
    "post_feedforward_layernorm_2",  # after the experts
)
# The MLP beside the experts counts as their shared expert, and `router.scale` as a norm's weight.
EXPERT_RENAMES = (
    (r"^(?!model\.vision_tower)(.*\.mlp)\.(gate|up|down)_proj\.", r"\1.shared_experts.\2_proj."),
    (r"(\.layers\.\d+)\.(moe\.)?experts\.", r"\1.mlp.experts."),
    (r"\.router\.proj\.", ".mlp.gate."),
    (r"\.router\.scale\.", ".router_norm.weight."),
)


def read_config(config: ModelConfig) -> ModelSpec:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", None, "vision")  # text is causal with either
    has_experts = config.flag("enable_moe_block")
    norms = gemma3.NORMS + EXPERT_NORMS if has_experts else gemma3.NORMS

    layers = []
    unused = list(TOWERS)
    for index, attention in enumerate(read_attentions(config)):
        width = config.size("intermediate_size")
        if attention.kv_from_layer is not None:
            # The published checkpoints and their adapters have these modules, which never run.
            unused += [f"layers.{index}.self_attn.{x}" for x in ("k_proj", "v_proj", "k_norm")]
            if config.flag("use_double_wide_mlp"):
                width *= 2
        layers.append(LayerSpec(attention=attention, mlp=read_mlp(config, width), norms=norms))

    return config.model(
        layers,
        embedding_scale=config.size("hidden_size") ** 0.5,
        per_layer_embeddings=read_per_layer_embeddings(config),
        logit_soft_cap=config.number_or_none("final_logit_softcapping"),
        overflows_float16=True,
        names=TensorNames(renames=EXPERT_RENAMES if has_experts else (), unused=tuple(unused)),
    )


def read_attentions(config: ModelConfig) -> list[AttentionSpec]:
    """Each layer's attention.

    The last `num_kv_shared_layers` layers store no keys and values. Each of them reads those of the
    last layer of its type that does.
    """
    kinds = config.layer_types(slides_by_default=lambda index: (index + 1) % 6 != 0)
    kinds = [*kinds[:-1], FULL]  # transformers makes the last layer full, whatever is listed
    first_shared = len(kinds) - (config.get("num_kv_shared_layers") or 0)
    attentions: list[AttentionSpec] = []
    sources = {}  # by layer type, the latest layer that stores keys and values
    for index, (kind, changes) in enumerate(zip(kinds, changed_fields(config, kinds), strict=True)):
        attention = read_attention(ModelConfig(changes, defaults=config), kind)
        if index < first_shared:
            sources[kind] = index
        elif kind in sources and attentions[sources[kind]].cache == attention.cache:
            attention = replace(attention, kv_from_layer=sources[kind])
        else:
            raise ModelError(
                f"config.json: by num_kv_shared_layers, layer {index} stores no keys and values, "
                "but no earlier layer of its type and head shape does."
            )
        attentions.append(attention)
    return attentions


def changed_fields(config: ModelConfig, kinds: list[str]) -> list[dict[str, Any]]:
    """For each layer, the fields in which its heads depart from the config's.

    transformers now saves them as `per_layer_config`. The published configs instead give the full
    layers' values as `global_head_dim` and `num_global_key_value_heads`.
    """
    if "per_layer_config" not in config:
        full = {"head_dim": config["global_head_dim"]}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config["num_global_key_value_heads"]
        return [full if kind == FULL else {} for kind in kinds]
    listed = {int(index): fields for index, fields in (config["per_layer_config"] or {}).items()}
    for fields in listed.values():
        if others := sorted(fields.keys() - {"head_dim", "num_key_value_heads"}):
            raise ModelError(f"config.json: {others[0]} in per_layer_config is not supported.")
    return [listed.get(index, {}) for index in range(len(kinds))]


def read_attention(config: ModelConfig, kind: str) -> AttentionSpec:
    theta = config["rope_parameters"][kind]["rope_theta"]
    is_bidirectional = config.get("use_bidirectional_attention") == "vision"
    return config.attention(
        rope=read_rope_of_layer_type(config, config.head_dim, kind, theta),
        scale=1.0,  # unlike Gemma 3, it does not scale the scores
        window=config.size("sliding_window") if kind == SLIDING else None,
        bidirectional_images=is_bidirectional and kind == SLIDING,  # full layers stay causal
        qk_norm="head",
        value_norm=True,
        values_from_keys=kind == FULL and config.flag("attention_k_eq_v"),
        **config.attention_biases(),
    )


def read_mlp(config: ModelConfig, width: int) -> MLPSpec | ExpertsSpec:
    if not config.flag("enable_moe_block"):
        return MLPSpec(intermediate=width, function="gelu_tanh")
    renamed = ModelConfig({"num_experts_per_tok": config.size("top_k_experts")}, defaults=config)
    return renamed.experts(
        "num_experts", "moe_intermediate_size", function="gelu_tanh", shared=width
    )


def read_per_layer_embeddings(config: ModelConfig) -> PerLayerEmbeddingsSpec | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    vocab = config.size("vocab_size_per_layer_input")
    if vocab < config.size("vocab_size"):
        raise ModelError("config.json: vocab_size_per_layer_input is less than vocab_size.")
    return PerLayerEmbeddingsSpec(vocab=vocab, width=config.size("hidden_size_per_layer_input"))


class ExpertsBesideMLP:
    """The sum of an MLP's and the experts' normed outputs. The router has its own norm too."""

    def __init__(self, build: LayerBuilder, index: int, experts: MixtureOfExperts) -> None:
        assert experts.shared is not None
        self.ops = build.ops
        self.experts = experts
        self.mlp = experts.shared
        path = f"{LAYERS}{index}"
        after_mlp, before_router, before_experts, after_experts = EXPERT_NORMS
        self.mlp_output_norm = build.norm(f"{path}.{after_mlp}")
        self.router_norm = build.norm(f"{path}.{before_router}")
        self.experts_norm = build.norm(f"{path}.{before_experts}", before=experts)
        self.experts_output_norm = build.norm(f"{path}.{after_experts}")
        self.logit_scale = build.model.hidden**-0.5
        scales = build.weights.reader.float32(f"{path}.router.per_expert_scale", experts.spec.count)
        self.expert_scales = build.weights.keep(scales)

    def __call__(self, normed: Activation, hidden: Tensor, batch: Batch) -> Pending:
        """The MLP reads `normed`. The router and the experts read the residual stream, `hidden`."""
        experts = self.experts
        # A `Pending` must name a linear layer, its *site*. The finished tensors below borrow one.
        site = experts.down.site
        router_input = self.router_norm.of_replicated(Pending(hidden, site, batch))
        logits = self.ops.lora.resolve(experts.router(router_input, batch)) * self.logit_scale
        routes = self.ops.experts.route(logits, None, experts.spec, batch)
        routes = replace(routes, weights=routes.weights * self.expert_scales[routes.experts])

        experts_input = self.experts_norm.of_replicated(Pending(hidden, site, batch))
        routed = Pending(experts.routed(experts_input, routes, batch), site, batch)
        from_experts, _ = self.experts_output_norm(routed, None)
        from_mlp, _ = self.mlp_output_norm(self.mlp(normed, batch), None)
        return Pending(from_mlp.value + from_experts.value, site, batch, replicated=True)


class Gemma4Layer:
    """A layer whose last step multiplies the whole hidden state by a stored number."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        before_attention, after_attention, before_mlp, after_mlp, *_ = build.norm_paths(index)
        self.outputs = build.outputs
        self.attention = build.attention(index)
        self.attention_norm = build.norm(before_attention, before=self.attention)
        self.attention_output_norm = build.norm(after_attention)

        mlp = build.mlp(index)
        self.experts = None
        if isinstance(mlp, MixtureOfExperts):
            self.experts = ExpertsBesideMLP(build, index, mlp)
            mlp = self.experts.mlp
        self.mlp = mlp
        self.mlp_norm = build.norm(before_mlp, before=self.mlp)
        self.mlp_output_norm = build.norm(after_mlp)

        self.per_layer = PerLayerBlock(build, index) if build.model.per_layer_embeddings else None
        self.scalar = build.weights.tensor(f"{LAYERS}{index}.layer_scalar", (1,))

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, None]:
        """The output is the whole hidden state, already scaled, so no residual is left to add."""
        normed, residual = self.attention_norm(x, residual)
        x = self.attention_output_norm.of_output(self.attention(normed, batch))
        normed, residual = self.mlp_norm(x, residual)
        x = self.experts(normed, residual, batch) if self.experts else self.mlp(normed, batch)
        hidden = self.outputs.added_to(residual, self.mlp_output_norm.of_output(x))
        if self.per_layer:
            hidden += self.per_layer(hidden, batch)
        hidden *= self.scalar
        return Pending(hidden, x.site, batch, replicated=True), None
