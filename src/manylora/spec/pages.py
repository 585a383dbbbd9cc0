"""What a page of the pool holds: 16 tokens of KV for some layers, or part of an adapter or a state.

The *pool* is the device memory that the KV cache, recurrent states and adapters share.

KV is laid out as [layer, KV head, key or value, token, dimension]. The layers in a page belong to
one cache group, and so have one shape. In latent attention (MLA) the key is the value too,
and is stored once.

A sequence's *state*, in a model with recurrent layers, is a list of pages that may lie anywhere. It
is made of float32 *pieces*, such as one head's matrix, none of which crosses a page.

An adapter is stored as *rank rows*: the rows of its A matrices, and of its B matrices transposed.
No row crosses a page, so the adapter's pages may lie anywhere in the pool. A row that is as long
as the vocabulary would not fit a page, and is cut into *pieces* of equal length.

An adapter's first page starts with its *directory*. That has an *entry* for each norm and for each
*site*, which is a linear layer as the engine runs it. A site may fuse several of the checkpoint's
modules, its *slices*. An entry points to lists of the rows' addresses. An *address* is an int32
that counts `UNIT` bytes from the start of the pool.
"""

import math
from dataclasses import dataclass, field, replace

from manylora.spec.cache import BLOCK_TOKENS, CacheGroup, CacheSpec
from manylora.spec.model import AttentionSpec, LatentAttentionSpec, ModelSpec
from manylora.spec.model.recurrent import PieceKind
from manylora.spec.model.sites import MAX_SLICES, Sites

UNIT = 128  # bytes
MAX_POOL_BYTES = UNIT * 2**31
MIN_PIECE = 1024  # elements; no kernel's tile is wider, so no tile straddles two pieces
# A list of rank rows is padded to a multiple of this, with repeats of a row at scale 0. That lets
# kernels use wide loads at any rank, and stores no further weights.
RANK_STEP = 8
_EXPERT_RANK = 32  # a page has space for the addresses of at least this rank on each expert

# The int32 fields of a directory entry. A site's rows are those of all its slices, joined.
A_ROWS = 0  # the address of a list, [piece, rank row], of the addresses of A's rows
B_ROWS = 1  # the address of a list, [piece, rank row], of the addresses of B's transposed rows
SCALES = 2  # the address of a float32 scale for each rank row
RANK_BOUNDS = 3  # slice s has the rank rows from field RANK_BOUNDS + s up to the next field
# Each of the next three stands for a vector. The field is -1 if the adapter has no such vector, and
# otherwise the address of a list of the addresses of the vector's pieces.
# DoRA's float32 factor for each output. In a norm's entry, the norm's new weight.
GAINS = RANK_BOUNDS + MAX_SLICES + 1
SHIFTS = GAINS + 1  # what is added to each output, as float32: a change of the bias
# For each token, the address of the row that replaces the embedding's or the head's, or -1.
REPLACED_ROWS = GAINS + 2
# At a site of routed experts, the RANK_BOUNDS are all 0, and this is the address of a list of the
# bounds for each slice of each expert. It is -1 if the adapter leaves those experts alone.
EXPERT_BOUNDS = GAINS + 3
# In the LM head's entry, if the adapter has a linear layer in that head's place: the address of a
# list of the addresses of that layer's float32 rows.
TASK_ROWS = GAINS + 4
ENTRY_WORDS = 16  # the length of an entry


@dataclass(frozen=True)
class LayerCache:
    """Where in the pool the keys and values are that one layer reads, and which heads read them."""

    table: int  # which of a step's block tables lists its pages
    offset: int  # elements from the start of a page
    shape: tuple[int, int, int, int]  # [KV heads, key or value, token, head dimension]
    heads: int  # the layer's query heads on this rank
    rope_dim: int = 0  # in MLA, so many first dimensions of the key are not in the value
    is_borrowed: bool = False  # whether another layer writes here, and this one only reads

    @property
    def written_kv_heads(self) -> int:
        """The KV heads that this layer's projection yields, for `rotate_store` to cache."""
        return 0 if self.is_borrowed else self.shape[0]


@dataclass(frozen=True)
class StatePieces:
    """Where in a state one layer's pieces of one kind are.

    Its piece i is in the state's page `(first + i) // per_page`, at the float32 with the index
    `(first + i) % per_page * words`.
    """

    first: int
    count: int
    words: int  # in each piece
    per_page: int


@dataclass(frozen=True)
class PageLayout:
    """The size of a page, and where each layer's KV lies in one."""

    page_bytes: int
    item_bytes: int  # of one element of an adapter's matrices
    piece: int  # the elements in one piece of a vocabulary row
    kv_bytes: int  # of one element of KV; 1 is FP8
    groups: tuple[CacheGroup, ...]
    layers: dict[int, LayerCache]  # those that attend, by index
    states: dict[int, tuple[StatePieces, ...]] = field(default_factory=dict)  # the recurrent ones
    state_pages: int = 0  # that one sequence's state takes, in all recurrent layers together

    @property
    def page_items(self) -> int:
        """The elements of KV's type that a page holds."""
        return self.page_bytes // self.kv_bytes

    @property
    def page_units(self) -> int:
        """How far apart the addresses of two neighbouring pages are."""
        return self.page_bytes // UNIT

    @property
    def tables(self) -> int:
        """How many block tables the device sees: one for each page of each group's block."""
        return sum(group.pages_per_block for group in self.groups)

    def tokens_in(self, pages: int) -> int:
        """How many tokens fit in so many pages, if no sliding window frees any."""
        return pages // self.tables * BLOCK_TOKENS


def page_layout(model: ModelSpec, sites: Sites, item_bytes: int, fp8: bool = False) -> PageLayout:
    """Sort the layers into cache groups, choose the page's size, and give each layer its place.

    `item_bytes` is the size of the model's dtype, and `fp8` says that KV is stored in FP8 instead.
    """
    kv_bytes = 1 if fp8 else item_bytes
    caches = {index: _unplaced_cache(spec, sites) for index, spec in model.attentions.items()}
    layers_by_spec: dict[CacheSpec, list[int]] = {}
    sources = {}  # for each layer that stores nothing, the one whose keys and values it reads
    for index, attention in model.attentions.items():
        if isinstance(attention, AttentionSpec) and attention.kv_from_layer is not None:
            sources[index] = attention.kv_from_layer
        else:
            layers_by_spec.setdefault(attention.cache, []).append(index)
    sizes = [
        _GroupSize(len(layers), math.prod(caches[layers[0]].shape))
        for layers in layers_by_spec.values()
    ]
    kv_page_bytes = _kv_page_items(sizes) * kv_bytes
    state = _state_pieces(model, sites)
    piece_bytes = [4 * kind.words for kinds in state.values() for kind in kinds]
    page_bytes = ceil_div(max(kv_page_bytes, _smallest_page(sites), *piece_bytes), UNIT) * UNIT

    groups = []
    first_table = 0
    for (spec, layers), size in zip(layers_by_spec.items(), sizes, strict=True):
        layers_per_page = page_bytes // (size.layer_items * kv_bytes)
        for number, layer in enumerate(layers):
            page, place = divmod(number, layers_per_page)
            offset = place * size.layer_items
            caches[layer] = replace(caches[layer], table=first_table + page, offset=offset)
        pages = ceil_div(len(layers), layers_per_page)
        groups.append(CacheGroup(window=spec.window, pages_per_block=pages, layers=tuple(layers)))
        first_table += pages
    for layer, source in sources.items():
        caches[layer] = replace(caches[source], heads=caches[layer].heads, is_borrowed=True)

    # A piece of a vocabulary row is short enough to pack well, and fits a page even as float32.
    longest_piece = min(sum(size.items for size in sizes) // 8, page_bytes // 4)
    piece = max(MIN_PIECE, 1 << (longest_piece.bit_length() - 1))
    states, state_pages = _place_state(state, page_bytes)
    return PageLayout(
        page_bytes, item_bytes, piece, kv_bytes, tuple(groups), caches, states, state_pages
    )


def _state_pieces(model: ModelSpec, sites: Sites) -> dict[int, tuple[PieceKind, ...]]:
    """What this rank keeps of a sequence in each recurrent layer."""
    return {
        index: layer.recurrent.state(sites.shard.in_dp_group)
        for index, layer in enumerate(model.layers)
        if layer.recurrent
    }


def _place_state(
    state: dict[int, tuple[PieceKind, ...]], page_bytes: int
) -> tuple[dict[int, tuple[StatePieces, ...]], int]:
    """Give each kind of piece a run of pages, which all layers share. Returns their number too."""
    places: dict[int, tuple[StatePieces, ...]] = dict.fromkeys(state, ())
    pages = 0
    for kind_in_each_layer in zip(*state.values(), strict=True):
        [kind] = set(kind_in_each_layer)  # all recurrent layers have the same sizes
        per_page = page_bytes // (4 * kind.words)
        for number, layer in enumerate(state):
            first = pages * per_page + number * kind.pieces
            places[layer] += (StatePieces(first, kind.pieces, kind.words, per_page),)
        pages += ceil_div(len(state) * kind.pieces, per_page)
    return places, pages


def _unplaced_cache(attention: AttentionSpec | LatentAttentionSpec, sites: Sites) -> LayerCache:
    """A layer's heads on this rank. Its table and offset are still to be chosen."""
    heads, kv_heads = sites.shard.in_dp_group.heads(attention.heads, attention.kv_heads)
    shape = (len(kv_heads), attention.cache.planes, BLOCK_TOKENS, attention.head_dim)
    rope_dim = attention.rope_dim if isinstance(attention, LatentAttentionSpec) else 0
    return LayerCache(table=0, offset=0, shape=shape, heads=len(heads), rope_dim=rope_dim)


@dataclass(frozen=True)
class _GroupSize:
    """The size of one block of a cache group."""

    layers: int
    layer_items: int  # the elements of KV in one layer

    @property
    def items(self) -> int:
        return self.layers * self.layer_items

    def padding(self, page_items: int) -> float:
        """The part of its pages that a block leaves empty, as a share of what it fills."""
        pages = ceil_div(self.layers, page_items // self.layer_items)
        return pages * page_items / self.items - 1


def _kv_page_items(groups: list[_GroupSize]) -> int:
    """The elements in the largest page with which no group's block is padded by over an eighth.

    Large pages mean few block tables, and few copies when an adapter is loaded. If the groups'
    shapes allow no such page, this is the one that pads least.
    """
    least = max(group.layer_items for group in groups)
    most = max(least, min(group.items for group in groups))
    whole_layers = {n * group.layer_items for group in groups for n in range(1, group.layers + 1)}
    largest_first = sorted((n for n in whole_layers if least <= n <= most), reverse=True)

    def worst_padding(page_items: int) -> float:
        # All sizes that pad by at most an eighth tie, and `min` takes the first, or largest, one.
        return max(1 / 8, *(group.padding(page_items) for group in groups))

    return min(largest_first, key=worst_padding)


def _smallest_page(sites: Sites) -> int:
    """The bytes that an adapter needs in one page: for its directory, and for its widest row.

    Only on a toy model is that more than the KV takes.
    """
    # The lengths, in words of 4 bytes, of all that must not cross a page.
    words = [MIN_PIECE, sites.entries * ENTRY_WORDS]
    for site in sites:
        if site is not sites.embedding and site is not sites.head:  # their rows are in pieces
            words += [site.bounds[-1], len(site.inputs)]
        if site.experts:
            words.append(len(site.experts) * 2 * _EXPERT_RANK)
    return 4 * max(words)


def ceil_div(count: int, per: int) -> int:
    return -(-count // per)
