"""What a base model computes, whatever its family."""

import msgspec

from manylora.spec.quantization import Quantization
from manylora.spec.rope import Rope
from manylora.spec.vision import Vision


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    """A token takes the `per_token` best experts of the `kept_groups` best groups."""

    count: int
    per_token: int
    intermediate: int
    layers: frozenset[int]  # the others have a dense MLP
    shared: int = 0  # the width of the shared experts together
    sigmoid: bool = False  # else scores are a softmax over all experts
    biased: bool = False  # a stored bias is added to scores to choose, and not to weigh
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # a group's score is the sum of so many of its best: 1 or 2
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this


class Latent(msgspec.Struct, frozen=True, kw_only=True):
    """Latent attention. As it is cached, it has one KV head of `rope + rank` dimensions."""

    query_rank: int | None
    rank: int
    nope: int
    rope: int
    value: int
    norm_eps: float = 1e-6


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a token sees, itself included
    context: int
    rope: Rope
    norm_eps: float
    tied: bool
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    qk_norm: bool
    fused: frozenset[str]  # which of qkv_proj and gate_up_proj are stored as one module
    # A layer's norms, in order of use. With four, each block's output is normed too.
    layer_norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    norm_offset: float = 0.0  # added to the stored weights of every norm
    gelu: bool = False  # with tanh, in place of SiLU
    local_rope: Rope | None = None  # for layers with a window, if it differs
    attention_scale: float | None = None  # if not head_dim ** -0.5
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's output
    logit_scale: float = 1.0
    experts: Experts | None = None
    latent: Latent | None = None
    vision: Vision | None = None
    dtype: str | None  # what the checkpoint says that it holds
    quantization: Quantization | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def gpu_dtype(self) -> str:
        """What `--dtype auto` means on a GPU."""
        return "float16" if self.dtype == "float16" else "bfloat16"
