"""All of a model's linear layers and norms, as one rank holds them.

A *site* describes one linear layer, and its *slices* are the checkpoint's modules fused in it, such
as q, k and v. A layer finds its sites by *role*, a short name such as "qkv". An adapter's
*directory* is its table of contents in device memory. A *traced* model runs transformers' own code.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from manylora.spec.errors import ModelError
from manylora.spec.model.names import EMBEDDING, FINAL_NORM, HEAD, LAYERS
from manylora.spec.model.shards import Cut, Norm, Roles, Shard, Site, SiteMaker
from manylora.spec.model.structure import ModelSpec

MAX_SLICES = 3  # q, k and v
VOCAB_STEP = 64  # the vocabulary is padded to a multiple of this, and divided at multiples of it


@dataclass(frozen=True)
class Sites:
    embedding: Site
    layers: tuple[Roles, ...]
    head: Site
    norms: dict[str, Norm]  # by canonical name
    vocab: int  # the base's, and a reserve for the tokens that adapters add
    shard: Shard
    tower: Roles = field(default_factory=dict)  # of the vision tower and its projector

    def __iter__(self) -> Iterator[Site]:
        """In the order of their indices."""
        yield self.embedding
        for roles in (*self.layers, self.tower):
            yield from roles.values()
        yield self.head

    def map(self, change: Callable[[Site], Site]) -> "Sites":
        """A copy with `change` applied to every site."""

        def changed(roles: Roles) -> Roles:
            return {role: change(site) for role, site in roles.items()}

        return replace(
            self,
            embedding=change(self.embedding),
            layers=tuple(changed(roles) for roles in self.layers),
            head=change(self.head),
            tower=changed(self.tower),
        )

    @property
    def entries(self) -> int:
        """The length of an adapter's directory, which has an entry for each site and each norm."""
        return self.head.index + 1 + len(self.norms)

    @cached_property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The shape, as (outputs, inputs), of every module that an adapter may change.

        Routed experts appear once, without a number, with the shape of one expert's matrix.
        """
        return {part.module: part.shape for site in self for part in site.slices}


def model_sites(model: ModelSpec, shard: Shard = Shard()) -> Sites:
    """Divide a model over the ranks, and return the part of `shard`."""
    _check_division(model, shard)
    has_scale_groups = model.quantization is not None and model.quantization.has_scale_groups
    make = SiteMaker(shard, has_scale_groups)

    vocab = _with_reserve(model.vocab)
    my_tokens = make.shard.part(vocab, VOCAB_STEP)
    if make.shard.size > 1:
        # The embedding looks other ranks' tokens up in this extra padding, and so gives zeros.
        my_tokens = replace(my_tokens, size=len(my_tokens) + VOCAB_STEP)
    tokens = Cut(model.vocab, my_tokens)

    embedding = make.row_parallel(EMBEDDING, tokens, model.hidden)
    layers = _layer_sites(model, make)
    tower = model.vision.sites(make) if model.vision else {}
    head_bias = model.traced is not None and model.traced.head.bias
    head = make.column_parallel(model.hidden, {HEAD: tokens}, head_bias)
    norms = {path: make.norm(size) for path, size in _norm_sizes(model).items()}

    return Sites(
        embedding=embedding,
        layers=tuple(layers),
        head=head,
        norms=norms,
        vocab=vocab,
        shard=shard,
        tower=tower,
    )


def _layer_sites(model: ModelSpec, make: SiteMaker) -> list[Roles]:
    if model.traced:  # its linear layers are not sorted into layers
        return [model.traced.sites(make, model.names)]
    layers = []
    for index, layer in enumerate(model.layers):
        path = f"{LAYERS}{index}"
        roles: Roles = {}
        if layer.attention:
            roles |= layer.attention.sites(make, f"{path}.self_attn", model.hidden)
        if layer.recurrent:
            roles |= layer.recurrent.sites(make, f"{path}.{layer.recurrent.module}", model.hidden)
        if layer.mlp:
            roles |= layer.mlp.sites(make, f"{path}.mlp", model.hidden)
        if model.per_layer_embeddings:
            roles |= model.per_layer_embeddings.sites(make, index, len(model.layers), model.hidden)
        layers.append(roles)
    return layers


def _check_division(model: ModelSpec, shard: Shard) -> None:
    heads = min(attention.heads for attention in model.attentions.values())
    ranks = shard.in_dp_group.size  # those that attend to the same sequences
    if ranks > heads:
        raise ModelError(
            f"this model's {heads} heads cannot be divided over {ranks} ranks. Lower --tp."
        )
    if (shard.dp_groups > 1 or shard.whole_experts) and not model.experts:
        raise ModelError(
            "--enable-expert-parallel and --enable-dp-attention need a model with experts."
        )


def _norm_sizes(model: ModelSpec) -> dict[str, int]:
    if model.traced:  # its norms are run by its own code
        return {}
    sizes = {}
    for index, layer in enumerate(model.layers):
        for name in layer.norms:
            sizes[f"{LAYERS}{index}.{name}"] = model.hidden
        if layer.attention:
            for name, size in layer.attention.norm_sizes().items():
                sizes[f"{LAYERS}{index}.self_attn.{name}"] = size
        if layer.recurrent:
            for name, size in layer.recurrent.norm_sizes().items():
                sizes[f"{LAYERS}{index}.{layer.recurrent.module}.{name}"] = size
    if model.per_layer_embeddings:
        sizes |= model.per_layer_embeddings.norm_sizes(len(model.layers), model.hidden)
    sizes[FINAL_NORM] = model.hidden
    return sizes


def _with_reserve(vocab: int) -> int:
    """Add a 64th more tokens, and at least 256, for adapters. That costs a step well under 1%."""
    wanted = vocab + max(vocab // 64, 256)
    return -(-wanted // VOCAB_STEP) * VOCAB_STEP
