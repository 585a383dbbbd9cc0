"""Where a model multiplies by a matrix, and which part of each matrix one rank holds.

Base weights are loaded and adapters are packed by the same sites, so the two cannot disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count

from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"
MAX_SLICES = 3


@dataclass(frozen=True)
class Shard:
    """One of the ranks that a model's matrices are divided over."""

    rank: int = 0
    size: int = 1

    def part(self, units: int, unit: int = 1, start: int = 0) -> range:
        """This rank's indices among `units` runs of `unit`. Fewer runs than ranks are repeated."""
        if units % self.size and self.size % units:
            raise ModelError(f"{units} rows or heads cannot be divided over {self.size} ranks.")
        first = start + self.rank * units // self.size * unit
        return range(first, first + max(units // self.size, 1) * unit)


@dataclass(frozen=True)
class Slice:
    """A run of one checkpoint module's outputs. Outputs and inputs past its shape are zeros."""

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    outputs: range


@dataclass(frozen=True)
class Site:
    """One matrix product, whose output is its slices side by side.

    The embedding counts as one: its inputs are the vocabulary, its outputs the hidden state.
    """

    index: int  # its entry in each adapter's directory
    slices: tuple[Slice, ...]
    inputs: range
    bias: bool = False

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """Where each slice starts in the output, and where the last one ends."""
        return (0, *accumulate(len(part.outputs) for part in self.slices))


@dataclass(frozen=True)
class Norm:
    index: int  # its entry in each adapter's directory
    size: int


@dataclass(frozen=True)
class LayerSites:
    path: str
    qkv: Site
    o: Site
    gate_up: Site
    down: Site


@dataclass(frozen=True)
class Sites:
    embedding: Site
    layers: tuple[LayerSites, ...]
    head: Site
    heads: int  # on this rank
    kv_heads: int
    norms: dict[str, Norm]
    vocab: int  # the base's, and a reserve for the tokens that adapters add

    def __iter__(self) -> Iterator[Site]:
        yield self.embedding
        for layer in self.layers:
            yield from (layer.qkv, layer.o, layer.gate_up, layer.down)
        yield self.head

    @property
    def entries(self) -> int:
        """In an adapter's directory."""
        return self.head.index + 1 + len(self.norms)

    @cached_property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of every module that an adapter may change."""
        return {part.module: part.shape for site in self for part in site.slices}


def model_sites(model: ModelSpec, shard: Shard = Shard()) -> Sites:
    if model.heads % shard.size:  # repeated ones would each add their share of o_proj
        raise ModelError(f"{model.heads} heads cannot be divided over {shard.size} ranks.")
    indices, hidden = count(), range(model.hidden)
    queries, keys = (model.heads, model.head_dim), (model.kv_heads, model.head_dim)
    inner, vocab = (model.intermediate, 1), _with_reserve(model.vocab)

    def column(parts: dict[str, tuple[int, int]], bias: bool = False, fused: str = "") -> Site:
        sizes = [units * unit for units, unit in parts.values()]
        slices = []
        for i, (module, runs) in enumerate(parts.items()):
            if fused and model.fused_checkpoint:
                outputs = shard.part(*runs, start=sum(sizes[:i]))
                slices.append(Slice(fused, (sum(sizes), model.hidden), outputs))
            else:
                slices.append(Slice(module, (sizes[i], model.hidden), shard.part(*runs)))
        return Site(next(indices), tuple(slices), hidden, bias)

    def row(module: str, runs: tuple[int, int], bias: bool = False) -> Site:
        whole = Slice(module, (model.hidden, runs[0] * runs[1]), hidden)
        return Site(next(indices), (whole,), shard.part(*runs), bias and shard.rank == 0)

    def layer(path: str) -> LayerSites:
        attention, mlp = f"{path}.self_attn.", f"{path}.mlp."
        qkv = {f"{attention}{x}_proj": queries if x == "q" else keys for x in "qkv"}
        gate_up = {f"{mlp}gate_proj": inner, f"{mlp}up_proj": inner}
        return LayerSites(
            path,
            column(qkv, model.qkv_bias, f"{attention}qkv_proj"),
            row(f"{attention}o_proj", queries, model.o_bias),
            column(gate_up, model.mlp_bias, f"{mlp}gate_up_proj"),
            row(f"{mlp}down_proj", inner, model.mlp_bias),
        )

    table = Slice(EMBEDDING, (model.hidden, model.vocab), hidden)
    embedding = Site(next(indices), (table,), shard.part(vocab))
    layers = tuple(layer(f"model.layers.{i}") for i in range(model.layers))
    scores = Slice(HEAD, (model.vocab, model.hidden), shard.part(vocab))
    head = Site(next(indices), (scores,), hidden)
    sizes = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), model.hidden)
    if model.qk_norm:  # in this order: kernels take the key's entry to follow the query's
        sizes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), model.head_dim)
    norms = {
        f"{each.path}.{name}": Norm(next(indices), size)
        for each in layers
        for name, size in sizes.items()
    }
    norms[FINAL_NORM] = Norm(next(indices), model.hidden)
    heads = len(shard.part(model.heads)), len(shard.part(model.kv_heads))
    return Sites(embedding, layers, head, *heads, norms, vocab)


def _with_reserve(vocab: int) -> int:
    """Room for a 64th more tokens, and at least 256, costs a step well under 1%."""
    return (vocab + max(vocab // 64, 256) + 63) // 64 * 64
