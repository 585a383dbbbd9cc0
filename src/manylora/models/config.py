"""A model's config.json, with checked access to its fields and readers for the usual blocks.

A reader returns a *spec*, the frozen description of a block or a model, and follows transformers'
Llama. A *family*, the code for one `model_type`, passes in as keyword arguments the fields of the
spec in which it departs from that.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from manylora.models.rope import read_rope
from manylora.spec.errors import ModelError
from manylora.spec.model import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec
from manylora.spec.model.quantization import parse_quantization

MAX_HEAD_DIM = 512
SLIDING = "sliding_attention"
FULL = "full_attention"


class ModelConfig(dict[str, Any]):
    """The text model's fields, on top of the family's defaults. A missing one raises `KeyError`."""

    def __init__(self, whole: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        super().__init__({**defaults, **(whole.get("text_config") or whole)})
        #: All of config.json. A multimodal model has its text model's fields one level down.
        self.whole = whole
        self._tied_by_default = defaults.get("tie_word_embeddings")

    # Single fields

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number. With a `default`, the field may be missing or null."""
        value = self[key] if default is None else (self.get(key) or default)
        if type(value) is not int or value < 1:
            raise ModelError(f"config.json: {key} is {value!r}, not a positive whole number.")
        return value

    def number(self, key: str, default: float = 1.0) -> float:
        """A positive number. Unlike for `size`, a missing field is no error, but a null one is."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ModelError(f"config.json: {key} is {value!r}, not a positive number.")
        return float(value)

    def number_or_none(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def one_of(self, key: str, *supported: Any) -> Any:
        """Refuse any other value of a field. The first also stands for a missing or null one."""
        value = self.get(key)
        if value is None:
            return supported[0]
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise ModelError(f"config.json: {key} {value!r} is not supported, only {choices}.")
        return value

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers")

    # Blocks

    def attention(self, **changes: Any) -> AttentionSpec:
        """Full attention without biases, unless `changes` say otherwise."""
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        head_dim = self.head_dim
        if heads % kv_heads:
            raise ModelError(f"{kv_heads} key-value heads do not divide {heads} attention heads.")
        if head_dim > MAX_HEAD_DIM:
            raise ModelError(
                f"heads of size {head_dim} are not supported; {MAX_HEAD_DIM} is the most."
            )
        if "rope" not in changes:
            changes["rope"] = read_rope(self, head_dim)
        changes.setdefault("scale", head_dim**-0.5)
        return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **changes)

    def attention_biases(self) -> dict[str, bool]:
        """The changes to `attention` of a family that honours `attention_bias`."""
        bias = self.flag("attention_bias")
        return {"qkv_bias": bias, "o_bias": bias}

    def layer_types(self, slides_by_default: Callable[[int], bool]) -> list[str]:
        """`SLIDING` or `FULL` for each layer: as `layer_types` lists them, or else by the rule."""
        listed = self.get("layer_types")
        if not listed:
            return [SLIDING if slides_by_default(i) else FULL for i in range(self.num_layers)]
        if len(listed) != self.num_layers or not set(listed) <= {SLIDING, FULL}:
            raise ModelError("layer_types must name sliding or full attention for each layer.")
        return listed

    def with_windows(
        self, attention: AttentionSpec, slides_by_default: Callable[[int], bool]
    ) -> list[AttentionSpec]:
        """Each layer's attention, with `sliding_window` in those layers that slide."""
        if self.get("sliding_window") is None:
            return [attention] * self.num_layers
        sliding = replace(attention, window=self.size("sliding_window"))
        kinds = self.layer_types(slides_by_default)
        return [sliding if kind == SLIDING else attention for kind in kinds]

    def mlp(self, **changes: Any) -> MLPSpec:
        """A gated MLP. Its activation must be SiLU, unless `changes` name another `function`."""
        if "function" not in changes:
            self.one_of("hidden_act", "silu", "swish")
        return MLPSpec(intermediate=self.size("intermediate_size"), **changes)

    def experts(self, count_key: str, width_key: str, **changes: Any) -> ExpertsSpec:
        """The keys name the fields with the number of routed experts, and with one's width."""
        if "function" not in changes:
            self.one_of("hidden_act", "silu", "swish")
        experts = ExpertsSpec(
            count=self.size(count_key),
            per_token=self.size("num_experts_per_tok"),
            intermediate=self.size(width_key),
            **changes,
        )
        # Grouped routing, as in DeepSeek-V3, scores each group by its `group_best` best experts,
        # and picks a token's experts from the `kept_groups` best groups.
        group_size, left_over = divmod(experts.count, experts.groups)
        if left_over or group_size < experts.group_best or experts.kept_groups > experts.groups:
            raise ModelError(
                f"config.json: {experts.count} experts do not make n_group {experts.groups} equal "
                f"groups of at least {experts.group_best}, with topk_group {experts.kept_groups} "
                "of them to keep."
            )
        candidates = group_size * experts.kept_groups
        if experts.per_token > candidates:
            raise ModelError(
                f"config.json: num_experts_per_tok is {experts.per_token}, but a token has "
                f"{candidates} experts to choose from."
            )
        return experts

    # The whole

    def model(self, layers: Iterable[LayerSpec], **changes: Any) -> ModelSpec:
        layers = tuple(layers)
        # RoPE scaling may reach beyond the context that the config names.
        contexts = [layer.attention.rope.context for layer in layers if layer.attention]
        if not contexts:
            raise ModelError("a model without any attention layer is not supported.")
        quantization = self.whole.get("quantization_config") or self.whole.get("compression_config")
        changes.setdefault("tied", self.is_tied)
        if "norm_eps" not in changes:
            changes["norm_eps"] = self.number("rms_norm_eps", 1e-6)
        return ModelSpec(
            family=self.whole["model_type"],
            vocab=self.size("vocab_size"),
            hidden=self.size("hidden_size"),
            layers=layers,
            context=max(contexts),
            dtype=self.whole.get("dtype") or self.whole.get("torch_dtype"),
            quantization=parse_quantization(quantization) if quantization else None,
            **changes,
        )

    @property
    def is_tied(self) -> bool:
        """Whether the LM head is the embedding. transformers asks the outer config."""
        return bool(self.whole.get("tie_word_embeddings", self._tied_by_default))
