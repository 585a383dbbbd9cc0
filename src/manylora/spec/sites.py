"""Where a model multiplies by a matrix.

Base weights are loaded and adapters are packed by the same sites, so the two cannot disagree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from manylora.spec.errors import ModelError
from manylora.spec.model import Experts, Latent, ModelSpec
from manylora.spec.shards import Cutter, Norm, Run, Shard, Site

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"
MAX_SLICES = 3
VOCAB_STEP = 64

#: By role. A layer has qkv and o, or with latent attention q (perhaps after q_a), kv_a, kv_b and o.
#: It has gate_up and down for a dense MLP or shared experts, and may have a router and experts.
Roles = dict[str, Site]


@dataclass(frozen=True)
class Sites:
    embedding: Site
    layers: tuple[Roles, ...]
    head: Site
    heads: int  # on this rank
    kv_heads: int
    norms: dict[str, Norm]
    vocab: int  # the base's, and a reserve for the tokens that adapters add
    shard: Shard
    tower: Roles = field(default_factory=dict)  # of the vision tower and its projector

    def __iter__(self) -> Iterator[Site]:
        yield self.embedding
        for roles in (*self.layers, self.tower):
            yield from roles.values()
        yield self.head

    def map(self, change: Callable[[Site], Site]) -> "Sites":
        *layers, tower = ({k: change(v) for k, v in r.items()} for r in (*self.layers, self.tower))
        ends = change(self.embedding), change(self.head)
        return replace(self, embedding=ends[0], layers=tuple(layers), head=ends[1], tower=tower)

    @property
    def entries(self) -> int:
        """In an adapter's directory."""
        return self.head.index + 1 + len(self.norms)

    @cached_property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of every module that an adapter may change; of one expert's."""
        return {part.module: part.shape for site in self for part in site.slices}


def model_sites(model: ModelSpec, shard: Shard = Shard()) -> Sites:
    cut, ranks = Cutter(shard.in_group), shard.in_group.size
    if ranks > model.heads:
        raise ModelError(
            f"this model's {model.heads} heads cannot be divided over {ranks} ranks. Lower --tp."
        )
    if (shard.groups > 1 or shard.whole_experts) and not model.experts:
        raise ModelError(
            "--enable-expert-parallel and --enable-dp-attention need a model with experts."
        )
    heads, kv_heads = cut.shard.heads(model.heads, model.kv_heads)
    vocab = _with_reserve(model.vocab)
    tokens = cut.shard.part(vocab, VOCAB_STEP)
    if ranks > 1:  # other ranks' tokens are looked up past the end, where all is zero
        tokens = replace(tokens, size=len(tokens) + VOCAB_STEP)

    def layer(index: int) -> Roles:
        attention, mlp = f"model.layers.{index}.self_attn.", f"model.layers.{index}.mlp."
        if model.latent:
            roles = _latent(cut, model, model.latent, attention, heads)
        else:
            roles = _attention(cut, model, attention, heads, kv_heads)
        if model.experts and index in model.experts.layers:
            return roles | _experts(cut, model, model.experts, mlp, shard)
        return roles | _mlp(cut, model, mlp, cut.inner(model.intermediate))

    embedding = cut.row(EMBEDDING, (model.vocab, tokens), model.hidden)
    layers = tuple(map(layer, range(model.layers)))
    tower = model.vision.sites(cut) if model.vision else {}
    head = cut.column(model.hidden, {HEAD: (model.vocab, tokens)})
    norms = {path: cut.norm(size) for path, size in _norms(model).items()}
    return Sites(embedding, layers, head, len(heads), len(kv_heads), norms, vocab, shard, tower)


def _attention(cut: Cutter, model: ModelSpec, path: str, heads: Run, kv_heads: Run) -> Roles:
    dim, fused = model.head_dim, f"{path}qkv_proj" * ("qkv_proj" in model.fused)
    queries, keys = (
        (model.heads * dim, heads.times(dim)),
        (model.kv_heads * dim, kv_heads.times(dim)),
    )
    qkv = {f"{path}{x}_proj": queries if x == "q" else keys for x in "qkv"}
    return {
        "qkv": cut.column(model.hidden, qkv, model.qkv_bias, fused),
        "o": cut.row(f"{path}o_proj", queries, model.hidden, model.o_bias),
    }


def _latent(cut: Cutter, model: ModelSpec, latent: Latent, path: str, heads: Run) -> Roles:
    def by_head(dim: int) -> tuple[int, Run]:
        return model.heads * dim, heads.times(dim)

    roles, hidden, bias, rank = {}, model.hidden, model.qkv_bias, latent.query_rank
    if rank:
        roles["q_a"] = cut.whole(f"{path}q_a_proj", hidden, rank, bias)
    query = {f"{path}q_b_proj" if rank else f"{path}q_proj": by_head(latent.nope + latent.rope)}
    return roles | {
        "q": cut.column(rank or hidden, query),
        "kv_a": cut.whole(f"{path}kv_a_proj_with_mqa", hidden, latent.rank + latent.rope, bias),
        "kv_b": cut.column(latent.rank, {f"{path}kv_b_proj": by_head(latent.nope + latent.value)}),
        "o": cut.row(f"{path}o_proj", by_head(latent.value), hidden, model.o_bias),
    }


def _mlp(cut: Cutter, model: ModelSpec, path: str, inner: tuple[int, Run]) -> Roles:
    gate_up = dict.fromkeys((f"{path}gate_proj", f"{path}up_proj"), inner)
    fused = f"{path}gate_up_proj" * ("gate_up_proj" in model.fused)
    return {
        "gate_up": cut.column(model.hidden, gate_up, model.mlp_bias, fused),
        "down": cut.row(f"{path}down_proj", inner, model.hidden, model.mlp_bias),
    }


def _experts(cut: Cutter, model: ModelSpec, experts: Experts, path: str, shard: Shard) -> Roles:
    roles = {"router": cut.whole(f"{path}gate", model.hidden, experts.count)}
    mine = (shard if shard.whole_experts else Shard()).part(experts.count)
    inner = cut.inner(experts.intermediate, Shard() if shard.whole_experts else shard)
    for role, site in _mlp(cut, model, f"{path}experts.", inner).items():
        roles[f"experts_{role}"] = replace(site, experts=mine)
    if experts.shared:
        roles |= _mlp(cut, model, f"{path}shared_experts.", cut.inner(experts.shared))
    return roles


def _norms(model: ModelSpec) -> dict[str, int]:
    sizes = dict.fromkeys(model.layer_norms, model.hidden)
    if model.qk_norm:  # in this order: kernels take the key's entry to follow the query's
        sizes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), model.head_dim)
    if latent := model.latent:
        sizes["self_attn.kv_a_layernorm"] = latent.rank
        sizes |= {"self_attn.q_a_layernorm": latent.query_rank} if latent.query_rank else {}
    layers = {
        f"model.layers.{i}.{k}": size for i in range(model.layers) for k, size in sizes.items()
    }
    return layers | {FINAL_NORM: model.hidden}


def _with_reserve(vocab: int) -> int:
    """Room for a 64th more tokens, and at least 256, costs a step well under 1%."""
    return -(-(vocab + max(vocab // 64, 256)) // VOCAB_STEP) * VOCAB_STEP
