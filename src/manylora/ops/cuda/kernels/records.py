"""The int32 records that kernels read: a step's work lists, and adapters' directories in the pool.

`ops/cuda/work_lists.py` and `query_lists.py` write the work lists. `spec/pages.py` defines the
directory, which has one entry for each site (a linear layer) and norm, and points at the weights.

The *pool* is the paged device memory that holds adapters and KV, and an *address* counts units of
UNIT_WORDS words from its start. A *mix* is the weighted adapters that one sequence uses.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value
from manylora.spec import cache, pages
from manylora.spec.model import sites

# A LoRA tile is a few neighbouring rows that use one adapter. A list of tiles starts with a header.
HEADER_WORDS = tl.constexpr(4)
NUM_TILES = tl.constexpr(0)
NUM_TILED_ROWS = tl.constexpr(1)  # how many rows the tiles cover

TILE_WORDS = tl.constexpr(6)
TILE_ADAPTER = tl.constexpr(0)  # the address of the adapter's directory
TILE_ROW = tl.constexpr(1)  # the first row
TILE_SIZE = tl.constexpr(2)  # the number of rows
TILE_SHRUNK = tl.constexpr(3)  # where the tile's x @ A.T starts in the scratch buffer `shrunk`
TILE_WEIGHT = tl.constexpr(4)  # the bits of the adapter's float32 weight in its mix
# A mix of adapters has one tile for each member, and these are neighbours in the list. The first
# of them holds the number of members here, and the others hold 0.
TILE_MEMBERS = tl.constexpr(5)

PREFILL_TILE_ROWS = tl.constexpr(64)  # no tile of a prompt crosses a multiple of so many rows

# The shrink is LoRA's first product, x @ A.T. A shrink item is one block of ranks of one tile. Its
# other fields are those of the tile.
ITEM_WORDS = tl.constexpr(6)
ITEM_RANK_BLOCK = tl.constexpr(5)

# A query tile is the work of one attention program for each KV head. One word is padding.
QUERY_WORDS = tl.constexpr(8)
QUERY_ROW = tl.constexpr(0)  # the first row
QUERY_SIZE = tl.constexpr(1)  # the number of rows; 0 in a record that is not in use
QUERY_POSITION = tl.constexpr(2)  # the first row's position in its sequence
QUERY_SEQUENCE = tl.constexpr(3)  # the sequence's index in `table_starts`
QUERY_SPLIT = tl.constexpr(4)  # in decode, which part of the context this tile covers
QUERY_SPLITS = tl.constexpr(5)  # in decode, how many parts the context is split into
QUERY_FIRST_KEY = tl.constexpr(6)  # in decode, the length of a prefix that is read with other rows

# The constants of `spec/cache.py` and `spec/pages.py`, in the form that Triton allows for globals.
BLOCK_TOKENS = tl.constexpr(cache.BLOCK_TOKENS)
UNIT_WORDS = tl.constexpr(pages.UNIT // 4)
RANK_STEP = tl.constexpr(pages.RANK_STEP)
ENTRY_WORDS = tl.constexpr(pages.ENTRY_WORDS)
A_ROWS = tl.constexpr(pages.A_ROWS)
B_ROWS = tl.constexpr(pages.B_ROWS)
SCALES = tl.constexpr(pages.SCALES)
RANK_BOUNDS = tl.constexpr(pages.RANK_BOUNDS)
TOTAL_RANK = tl.constexpr(pages.RANK_BOUNDS + sites.MAX_SLICES)  # the last bound: all slices' ranks
GAINS = tl.constexpr(pages.GAINS)
SHIFTS = tl.constexpr(pages.SHIFTS)
REPLACED_ROWS = tl.constexpr(pages.REPLACED_ROWS)
EXPERT_BOUNDS = tl.constexpr(pages.EXPERT_BOUNDS)


class PoolPointers(NamedTuple):
    """The start of the pool, as a pointer of each type that adapters are stored in."""

    weights: Value  # in the model's dtype
    words: Value  # int32


@triton.jit
def words_at(pool: PoolPointers, address: Value) -> Value:
    """Turn a pool address into a pointer to int32."""
    return pool.words + address.to(tl.int64) * UNIT_WORDS


@triton.jit
def directory_entry(pool: PoolPointers, adapter: Value, index: Value) -> Value:
    """Return a pointer to the entry of a site or norm in the directory at address `adapter`."""
    return words_at(pool, adapter) + index * ENTRY_WORDS


@triton.jit
def load_rank(entry: Value, field: Value) -> Value:
    """Load a rank bound of a directory entry. Knowing its alignment lets Triton use wide loads.

    A site may fuse several modules, its *slices*, such as q, k and v. The bounds say where each
    slice's ranks start and end among the site's.
    """
    return tl.multiple_of(tl.load(entry + field), RANK_STEP)


@triton.jit
def row_pointers(pool: PoolPointers, addresses: Value, mask: Value) -> Value:
    """Load the pool addresses of rows of weights, and return a pointer to the start of each row."""
    per_unit: tl.constexpr = UNIT_WORDS * 32 // pool.weights.dtype.element_ty.primitive_bitwidth
    return pool.weights + tl.load(addresses, mask, 0).to(tl.int64) * per_unit
