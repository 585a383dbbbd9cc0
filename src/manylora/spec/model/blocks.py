"""The kinds of block that a decoder layer is made of: attention, MLA, an MLP, and experts.

Each spec holds its block's sizes, and names its matrices and norms. That is all that loading,
tensor parallelism, quantization and adapters need to know of it. `layers/` has the computation.

`sites` returns a block's linear layers by *role*, a short name such as "qkv" by which the layer
finds each. `path` is the block's module in the checkpoint, such as "model.layers.0.mlp".

A *site* describes one linear layer: the modules that it fuses, and this rank's part of them. A
`Cut` is one dimension of a matrix, with this rank's range of it. `make.world` is this rank among
all ranks, which divide the routed experts. `make.shard` is this rank in its data-parallel group,
which divides the rest.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from manylora.spec.cache import CacheSpec
from manylora.spec.model.rope import Rope
from manylora.spec.model.shards import Cut, Roles, Run, Shard, SiteMaker


@dataclass(frozen=True)
class ClampedSwiGLU:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with gate <= limit and -limit <= up <= limit."""

    alpha: float
    limit: float


#: How an MLP joins its gate and up projections. A name stands for `function(gate) * up`.
GateFunction: TypeAlias = Literal["silu", "gelu_tanh"] | ClampedSwiGLU
#: An MLP's activation. With "relu2" it has no gate projection, and computes `relu(up) ** 2`.
MLPFunction: TypeAlias = GateFunction | Literal["relu2"]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Multi-head or grouped-query attention (GQA) with rotary positions."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # multiplies the scores
    window: int | None = None  # the tokens that a token sees, itself included; None for all
    # Whether an image's token also sees the later tokens of that image, however far they are.
    bidirectional_images: bool = False
    soft_cap: float | None = None  # a scaled score s becomes soft_cap * tanh(s / soft_cap)
    # Whether each head's softmax has one more score, learned and without a value: its `sinks`.
    sinks: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    # An RMSNorm on queries and keys before the rotation: over each head, or over all heads at once.
    qk_norm: Literal["head", "projection"] | None = None
    fused: bool = False  # whether the checkpoint has one qkv_proj in place of three modules
    # Whether q_proj gives a gate after each query, whose sigmoid multiplies that head's result.
    gated: bool = False
    value_norm: bool = False  # with `qk_norm` "head": values are normed too, without a weight
    values_from_keys: bool = False  # whether there is no v_proj, and k_proj gives the values too
    # An earlier layer with the same `cache`, whose keys and values this one reads. It then has no
    # k_proj, v_proj or k_norm, and stores nothing.
    kv_from_layer: int | None = None

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(
            window=self.window, kv_heads=self.kv_heads, head_dim=self.head_dim, planes=2
        )

    def sites(self, make: SiteMaker, path: str, hidden: int) -> Roles:
        my_heads, my_kv_heads = make.shard.heads(self.heads, self.kv_heads)
        queries = Cut(self.heads, my_heads).times(self.head_dim)
        keys = Cut(self.kv_heads, my_kv_heads).times(self.head_dim)
        qkv = [(f"{path}.q_proj", queries.times(2) if self.gated else queries)]
        if self.kv_from_layer is None:
            values_module = "k_proj" if self.values_from_keys else "v_proj"
            qkv += [(f"{path}.k_proj", keys), (f"{path}.{values_module}", keys)]
        fused = f"{path}.qkv_proj" if self.fused else None
        return {
            "qkv": make.column_parallel(hidden, qkv, self.qkv_bias, fused),
            "o": make.row_parallel(f"{path}.o_proj", queries, hidden, self.o_bias),
        }

    def norm_sizes(self) -> dict[str, int]:
        """By name within the block. Kernels expect the key's norm right after the query's."""
        if self.qk_norm == "head" and self.kv_from_layer is not None:
            return {"q_norm": self.head_dim}
        if self.qk_norm == "head":
            return {"q_norm": self.head_dim, "k_norm": self.head_dim}
        if self.qk_norm == "projection":
            return {"q_norm": self.heads * self.head_dim, "k_norm": self.kv_heads * self.head_dim}
        return {}


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA). It caches one vector a token, which all heads share."""

    heads: int
    q_lora_rank: int | None  # the width to which queries are compressed first, if they are
    kv_lora_rank: int  # the width of the cached latent
    nope_dim: int  # of a query or key head, the dimensions that are not rotated
    rope_dim: int  # and those that are
    value_dim: int
    rope: Rope
    scale: float
    bias: bool = False
    norm_eps: float = 1e-6  # of the two norms inside the block

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_dim(self) -> int:
        """Of the one head that is cached: the rotated key, followed by the latent."""
        return self.rope_dim + self.kv_lora_rank

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(window=None, kv_heads=1, head_dim=self.head_dim, planes=1)

    def sites(self, make: SiteMaker, path: str, hidden: int) -> Roles:
        my_heads, _ = make.shard.heads(self.heads, self.kv_heads)
        heads = Cut(self.heads, my_heads)
        queries = heads.times(self.nope_dim + self.rope_dim)
        roles = {}
        if self.q_lora_rank:
            roles["q_a"] = make.replicated(f"{path}.q_a_proj", hidden, self.q_lora_rank, self.bias)
            roles["q"] = make.column_parallel(self.q_lora_rank, {f"{path}.q_b_proj": queries})
        else:
            roles["q"] = make.column_parallel(hidden, {f"{path}.q_proj": queries})
        kv_a = f"{path}.kv_a_proj_with_mqa"
        roles["kv_a"] = make.replicated(kv_a, hidden, self.head_dim, self.bias)
        kv_b = {f"{path}.kv_b_proj": heads.times(self.nope_dim + self.value_dim)}
        roles["kv_b"] = make.column_parallel(self.kv_lora_rank, kv_b)
        values = heads.times(self.value_dim)
        roles["o"] = make.row_parallel(f"{path}.o_proj", values, hidden, self.bias)
        return roles

    def norm_sizes(self) -> dict[str, int]:
        sizes = {"kv_a_layernorm": self.kv_lora_rank}
        if self.q_lora_rank:
            sizes["q_a_layernorm"] = self.q_lora_rank
        return sizes


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    """`down(function(gate(x)) * up(x))`, or without a gate `down(function(up(x)))`."""

    intermediate: int
    function: MLPFunction = "silu"
    bias: bool = False
    fused: bool = False  # whether the checkpoint has one gate_up_proj in place of two modules

    def sites(self, make: SiteMaker, path: str, hidden: int, over: Shard | None = None) -> Roles:
        """`over` are the ranks that divide the width, if not those of `make`."""
        width = make.mlp_width(self.intermediate, over)
        modules = ["up_proj"] if self.function == "relu2" else ["gate_proj", "up_proj"]
        gate_up = {f"{path}.{module}": width for module in modules}
        fused = f"{path}.gate_up_proj" if self.fused else None
        return {
            "gate_up": make.column_parallel(hidden, gate_up, self.bias, fused),
            "down": make.row_parallel(f"{path}.down_proj", width, hidden, self.bias),
        }


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts. A token takes the `per_token` best of the `kept_groups` best groups."""

    count: int
    per_token: int
    intermediate: int  # the width of one routed expert
    function: MLPFunction = "silu"
    shared: int = 0  # the width of the shared experts together, which every token takes
    linear_bias: bool = False  # whether the router and the routed experts' projections have biases
    shared_fused: bool = False  # whether the checkpoint has the shared ones' gate_up_proj
    shared_gate: bool = False  # whether a token's sigmoid gate scales the shared experts' output
    sigmoid: bool = False  # whether scores are sigmoids, or else a softmax over all experts
    biased: bool = False  # whether a stored bias is added to the scores to choose, but not to weigh
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # a group's score is the sum of so many of its best: 1 or 2
    normalized: bool = True  # whether the chosen scores are divided by their sum
    scale: float = 1.0  # multiplies the chosen scores last

    def sites(self, make: SiteMaker, path: str, hidden: int) -> Roles:
        """All routed experts are one site for each projection."""
        roles = {"router": make.replicated(f"{path}.gate", hidden, self.count, self.linear_bias)}
        # The ranks divide either the experts, or each expert's width.
        if make.world.whole_experts:
            local_experts, width_over = make.world.part(self.count), Shard()
        else:
            local_experts, width_over = Shard().part(self.count), make.world
        expert = MLPSpec(
            intermediate=self.intermediate, function=self.function, bias=self.linear_bias
        )
        sites = expert.sites(make, f"{path}.experts", hidden, width_over)
        roles["experts_gate_up"] = replace(sites["gate_up"], experts=local_experts)
        # Of the ranks that each have a part of an expert's sum, only the first adds its bias.
        adds_bias = width_over.rank == 0
        roles["experts_down"] = replace(sites["down"], experts=local_experts, shifts=adds_bias)
        if self.shared:
            shared = MLPSpec(
                intermediate=self.shared, function=self.function, fused=self.shared_fused
            )
            roles |= shared.sites(make, f"{path}.shared_experts", hidden)
        if self.shared_gate:
            one_output = Cut(1, Run(0, 1, size=16))  # the kernels' tiles are at least so wide
            gate = {f"{path}.shared_expert_gate": one_output}
            roles["shared_gate"] = make.column_parallel(hidden, gate)
        return roles
