"""Where a model multiplies by a matrix, and which part of each matrix one rank holds.

Base weights are loaded and adapters are packed by the same sites, so the two cannot disagree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from math import gcd

from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"
MAX_SLICES = 3
VOCAB_STEP = 64
_BLOCK = 128  # the MLP is divided at multiples of this, which suits tiles and quantized groups


@dataclass(frozen=True)
class Run:
    """A matrix's rows or columns from `start` to `stop`, and zeros up to a length of `size`."""

    start: int
    stop: int
    size: int

    @classmethod
    def whole(cls, size: int) -> "Run":
        return cls(0, size, size)

    def __len__(self) -> int:
        return self.size

    def at(self, start: int) -> "Run":
        return Run(start, start + self.stop - self.start, self.size)

    def times(self, unit: int) -> "Run":
        return Run(self.start * unit, self.stop * unit, self.size * unit)


@dataclass(frozen=True)
class Shard:
    """One of the ranks that a model's matrices are divided over. All get parts of one size."""

    rank: int = 0
    size: int = 1

    def part(self, total: int, unit: int = 1) -> Run:
        each = -(-total // (unit * self.size)) * unit
        return Run(min(self.rank * each, total), min((self.rank + 1) * each, total), each)

    def heads(self, heads: int, kv_heads: int) -> tuple[Run, Run]:
        """Whole groups of query heads. With more ranks than groups, several ranks divide one."""
        group, sharing = heads // kv_heads, max(self.size // kv_heads, 1)
        if sharing == 1:
            keys = self.part(kv_heads)
            return keys.times(group), keys
        index, place = divmod(self.rank, sharing)
        queries = Shard(place, sharing).part(group)
        if index >= kv_heads:
            return Run(0, 0, len(queries)), Run(0, 0, 1)
        return queries.at(index * group + queries.start), Run(index, index + 1, 1)


@dataclass(frozen=True)
class Slice:
    """A run of one checkpoint module's outputs. Outputs and inputs past its shape are zeros."""

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    outputs: Run


@dataclass(frozen=True)
class Site:
    """One matrix product, whose output is its slices side by side.

    The embedding counts as one: its inputs are the vocabulary, its outputs the hidden state.
    """

    index: int  # its entry in each adapter's directory
    slices: tuple[Slice, ...]
    inputs: Run
    bias: bool = False
    shifts: bool = True  # whether biases, adapters' too, apply: to a sum, only one rank adds them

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

    def map(self, change: Callable[[Site], Site]) -> "Sites":
        layers = tuple(
            LayerSites(each.path, *map(change, (each.qkv, each.o, each.gate_up, each.down)))
            for each in self.layers
        )
        return replace(
            self, embedding=change(self.embedding), layers=layers, head=change(self.head)
        )

    @property
    def entries(self) -> int:
        """In an adapter's directory."""
        return self.head.index + 1 + len(self.norms)

    @cached_property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of every module that an adapter may change."""
        return {part.module: part.shape for site in self for part in site.slices}


def model_sites(model: ModelSpec, shard: Shard = Shard()) -> Sites:
    if shard.size > model.heads:
        raise ModelError(
            f"this model's {model.heads} heads cannot be divided over {shard.size} ranks. "
            "Lower --tp."
        )
    indices, hidden, dim = count(), Run.whole(model.hidden), model.head_dim
    heads, kv_heads = shard.heads(model.heads, model.kv_heads)
    # Each is a module's whole size, and this rank's part of it.
    queries, keys = (
        (model.heads * dim, heads.times(dim)),
        (model.kv_heads * dim, kv_heads.times(dim)),
    )
    inner = model.intermediate, shard.part(model.intermediate, gcd(model.intermediate, _BLOCK))
    vocab = _with_reserve(model.vocab)
    tokens = shard.part(vocab, VOCAB_STEP)
    if shard.size > 1:  # other ranks' tokens are looked up past the end, where all is zero
        tokens = replace(tokens, size=len(tokens) + VOCAB_STEP)

    def column(parts: dict[str, tuple[int, Run]], bias: bool = False, fused: str = "") -> Site:
        slices, before, whole = [], 0, sum(size for size, _ in parts.values())
        for module, (size, run) in parts.items():
            if fused and model.fused_checkpoint:
                slices.append(Slice(fused, (whole, model.hidden), run.at(before + run.start)))
            else:
                slices.append(Slice(module, (size, model.hidden), run))
            before += size
        return Site(next(indices), tuple(slices), hidden, bias)

    def row(module: str, inputs: tuple[int, Run], bias: bool = False) -> Site:
        whole = Slice(module, (model.hidden, inputs[0]), hidden)
        return Site(next(indices), (whole,), inputs[1], bias, shifts=shard.rank == 0)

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

    embedding = row(EMBEDDING, (model.vocab, tokens))
    layers = tuple(layer(f"model.layers.{i}") for i in range(model.layers))
    head = column({HEAD: (model.vocab, tokens)})
    sizes = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), model.hidden)
    if model.qk_norm:  # in this order: kernels take the key's entry to follow the query's
        sizes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), model.head_dim)
    norms = {
        f"{each.path}.{name}": Norm(next(indices), size)
        for each in layers
        for name, size in sizes.items()
    }
    norms[FINAL_NORM] = Norm(next(indices), model.hidden)
    return Sites(embedding, layers, head, len(heads), len(kv_heads), norms, vocab)


def _with_reserve(vocab: int) -> int:
    """Room for a 64th more tokens, and at least 256, costs a step well under 1%."""
    return -(-(vocab + max(vocab // 64, 256)) // VOCAB_STEP) * VOCAB_STEP
