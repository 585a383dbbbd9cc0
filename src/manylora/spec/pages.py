"""What a page of the pool holds: 16 tokens of KV for all layers, or a piece of an adapter.

KV is laid out as [layer, kv head, key or value, token, dimension]. In latent attention the
key is the value too.

An adapter is stored as *rank rows*: rows of A, and rows of B transposed. No row crosses a page,
so its pages may lie anywhere. Rows as long as the vocabulary are cut into pieces. Its first page
starts with a directory, one entry for each site and norm, that points at lists of row addresses. An
address is an int32 that counts `UNIT` bytes from the start of the pool.
"""

import math
from dataclasses import dataclass

from manylora.spec.model import ModelSpec
from manylora.spec.sites import MAX_SLICES, Sites

PAGE_TOKENS = 16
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
OWN_ROWS = GAINS + 2  # for each token, the address of the adapter's own row, or -1
# At a site of experts, RANK_BOUNDS are 0. This is -1, or the address of a list like theirs, for
# each slice of each expert.
EXPERT_BOUNDS = GAINS + 3
ENTRY_WORDS = 16


@dataclass(frozen=True)
class PageLayout:
    page_bytes: int
    item_bytes: int
    piece: int  # the elements in one piece of a vocabulary row
    kv_shape: tuple[int, int, int, int, int]
    kv_bytes: int  # of one element of KV; 1 is FP8

    @property
    def page_items(self) -> int:
        """Of KV's type."""
        return self.page_bytes // self.kv_bytes

    @property
    def page_units(self) -> int:
        return self.page_bytes // UNIT


def page_layout(model: ModelSpec, sites: Sites, item_bytes: int, fp8: bool = False) -> PageLayout:
    kv_bytes = 1 if fp8 else item_bytes
    kv_shape = (model.layers, sites.kv_heads, 1 if model.latent else 2, PAGE_TOKENS, model.head_dim)
    kv_items = math.prod(kv_shape)
    piece = max(MIN_PIECE, 1 << (kv_items // 8).bit_length() - 1)
    # Only on a toy model is a row or the directory larger than the KV.
    inner = list(sites)[1:-1]
    widest = max(piece, *(max(site.bounds[-1], len(site.inputs)) for site in inner))
    widest = max(widest, *(len(site.experts or ()) * 2 * _EXPERT_RANK for site in inner))
    size = max(kv_items * kv_bytes, widest * 4, sites.entries * ENTRY_WORDS * 4)
    return PageLayout(ceil_div(size, UNIT) * UNIT, item_bytes, piece, kv_shape, kv_bytes)


def ceil_div(count: int, per: int) -> int:
    return -(-count // per)
