"""What a page of the pool holds: 16 tokens of KV for some layers, or part of an adapter or a state.

KV is laid out as [layer, KV head, key or value, token, dimension]. The layers in a page belong to
one cache group. In latent attention (MLA) the key is the value too, and is stored once.

A sequence's *state*, in a model with recurrent layers, is a list of pages that may lie anywhere. It
is made of float32 *pieces*, such as one head's matrix, none of which crosses a page.

An adapter is stored as *rank rows*: rows of A, and rows of B transposed. No row crosses a page,
so its pages may lie anywhere. Rows as long as the vocabulary are cut into pieces. Its first page
starts with a directory, one entry for each site and norm, that points at lists of row addresses. An
address is an int32 that counts `UNIT` bytes from the start of the pool.
"""

import math
from dataclasses import dataclass, field

from manylora.spec.cache import BLOCK_TOKENS, CacheGroup, CacheSpec
from manylora.spec.model import ModelSpec
from manylora.spec.model.recurrent import PieceKind
from manylora.spec.model.sites import MAX_SLICES, Sites

UNIT = 128
MAX_POOL_BYTES = UNIT * 2**31
MIN_PIECE = 1024  # no kernel's tile is wider, so none straddles two pieces
# Lists are filled up to a multiple of this with repeats of a row at scale 0, which lets kernels
# use wide loads at any rank and costs no weights.
RANK_STEP = 8
_EXPERT_RANK = 32  # a page can list at least so many rows for each expert

# The int32 fields of a directory entry. A site's rows are those of all its slices, joined.
A_ROWS = 0  # the address of [piece, row] addresses
B_ROWS = 1  # likewise
SCALES = 2  # the address of [row] float32
RANK_BOUNDS = 3  # slice s has the rows from field RANK_BOUNDS + s up to the next field
# Each of the next three is -1, or the address of a list of a vector's pieces' addresses.
GAINS = RANK_BOUNDS + MAX_SLICES + 1  # float32 for each output. In a norm's entry, its weight
SHIFTS = GAINS + 1  # float32 for each output
REPLACED_ROWS = GAINS + 2  # for each token, the address of the adapter's own row, or -1
# At a site of experts, RANK_BOUNDS are 0. This is -1, or the address of a list like theirs, for
# each slice of each expert.
EXPERT_BOUNDS = GAINS + 3
ENTRY_WORDS = 16


@dataclass(frozen=True)
class LayerCache:
    """Where in the pool one layer's keys and values are."""

    table: int  # which of a step's block tables lists its pages
    offset: int  # elements from the start of a page
    shape: tuple[int, int, int, int]  # [KV heads, key or value, token, head dimension]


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
        return self.page_bytes // UNIT

    @property
    def tables(self) -> int:
        """How many block tables the device sees: one for each page of each group's block."""
        return sum(group.pages_per_block for group in self.groups)

    def tokens_in(self, pages: int) -> int:
        """The tokens that so many pages hold in all layers, as when no window has been left yet."""
        return pages // self.tables * BLOCK_TOKENS


def page_layout(model: ModelSpec, sites: Sites, item_bytes: int, fp8: bool = False) -> PageLayout:
    """Sort the layers into cache groups, choose the page's size, and give each layer its place."""
    kv_bytes = 1 if fp8 else item_bytes
    layers_by_spec: dict[CacheSpec, list[int]] = {}
    for index, attention in model.attentions.items():
        layers_by_spec.setdefault(attention.cache, []).append(index)
    # The attention ops take one size of head for the whole model.
    [shape] = {(sites.kv_heads, x.planes, BLOCK_TOKENS, x.head_dim) for x in layers_by_spec}
    layer_items = math.prod(shape)

    group_sizes = [len(layers) for layers in layers_by_spec.values()]
    kv_page_bytes = _layers_per_page(group_sizes) * layer_items * kv_bytes
    state = _state_pieces(model, sites)
    piece_bytes = [4 * kind.words for kinds in state.values() for kind in kinds]
    page_bytes = ceil_div(max(kv_page_bytes, _smallest_page(sites), *piece_bytes), UNIT) * UNIT
    layers_per_page = page_bytes // (layer_items * kv_bytes)

    groups = []
    places = {}
    first_table = 0
    for spec, layers in layers_by_spec.items():
        for number, layer in enumerate(layers):
            page, place = divmod(number, layers_per_page)
            places[layer] = LayerCache(first_table + page, place * layer_items, shape)
        pages = ceil_div(len(layers), layers_per_page)
        groups.append(CacheGroup(window=spec.window, pages_per_block=pages, layers=tuple(layers)))
        first_table += pages

    # A piece is short enough to pack well, and fits a page even as float32.
    longest_piece = min(len(model.layers) * layer_items // 8, page_bytes // 4)
    piece = max(MIN_PIECE, 1 << (longest_piece.bit_length() - 1))
    states, state_pages = _place_state(state, page_bytes)
    return PageLayout(
        page_bytes, item_bytes, piece, kv_bytes, tuple(groups), places, states, state_pages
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


def _layers_per_page(group_sizes: list[int]) -> int:
    """The most layers in a page with which no group's block is padded by more than an eighth.

    Large pages mean few block tables, and few copies when an adapter is loaded.
    """

    def pads_little(count: int) -> bool:
        return all(8 * (-size % count) <= size for size in group_sizes)

    return max(filter(pads_little, range(1, min(group_sizes) + 1)))


def _smallest_page(sites: Sites) -> int:
    """The bytes that an adapter needs in one page: for its directory, and for its widest row.

    Only on a toy model is that more than the KV takes.
    """
    words = [MIN_PIECE, sites.entries * ENTRY_WORDS]
    for site in sites:
        if site is not sites.embedding and site is not sites.head:  # their rows are in pieces
            words += [site.bounds[-1], len(site.inputs)]
        if site.experts:
            words.append(len(site.experts) * 2 * _EXPERT_RANK)
    return 4 * max(words)


def ceil_div(count: int, per: int) -> int:
    return -(-count // per)
