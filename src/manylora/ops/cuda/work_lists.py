"""The lists that tell the kernels' fixed grids what to do. They are built once a step, on the host.

A LoRA *tile* is a few neighbouring rows that use one adapter. Decode rows and prefill rows have
tiles of different sizes. For decode tiles the whole LoRA term is computed beside the base GEMM.
Prefill tiles stop after the shrink, x @ A.T, and the kernel that reads the output next does their
expand.

A *site* is a linear layer, and its *slices* are the modules fused in it, such as q, k and v. A
*mix* is the weighted adapters, or *members*, that one sequence uses; most have one. A *span* is
one sequence's rows, and a *segment* is neighbouring spans' rows with one member of their mix.

`kernels/records.py` gives the fields of each record, in int32 *words*. The lists are:

    decode_tiles, prefill_tiles       a header, then LoRA tiles in row order
    prefill_tile_index                for each block of 64 rows, its first prefill tile
    shrink_items                      a header for each kind of tile, then blocks of tiles' ranks

Attention's lists are in `query_lists.py`, and those of recurrent layers in `state_lists.py`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from manylora.ops.batch import GraphKey, Ints, Segments, Spans, expand_counts
from manylora.ops.cuda.kernels import records
from manylora.ops.cuda.list_records import as_records, ceil_divide
from manylora.ops.cuda.query_lists import QueryTiling
from manylora.ops.cuda.state_lists import StateLists
from manylora.ops.interfaces import WorkLists
from manylora.spec.messages import MAX_MIX
from manylora.spec.model.sites import MAX_SLICES
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Limits

HEADER_WORDS: int = records.HEADER_WORDS.value
TILE_WORDS: int = records.TILE_WORDS.value
ITEM_WORDS: int = records.ITEM_WORDS.value


@dataclass(frozen=True)
class TileKind:
    list_name: str
    header_offset: int  # where its header is in `shrink_items`
    rows: int  # the most in a tile
    ranks: int  # the most in a shrink item


DECODE_TILES = TileKind("decode_tiles", header_offset=0, rows=16, ranks=16)
PREFILL_TILES = TileKind(
    "prefill_tiles", header_offset=HEADER_WORDS, rows=records.PREFILL_TILE_ROWS.value, ranks=64
)


def tile_kinds(key: GraphKey) -> tuple[TileKind, ...]:
    """Return the kinds of LoRA tile that a step may have. One with prefill may decode too."""
    return (DECODE_TILES, PREFILL_TILES) if key.has_prefill else (DECODE_TILES,)


class CudaWorkLists(WorkLists):
    def __init__(
        self, limits: Limits, tilings: Iterable[QueryTiling], state_lists: StateLists | None
    ) -> None:
        """`tilings` say how attention cuts a step into query tiles, one for each shape of heads.

        `state_lists` is None unless the model has recurrent layers.
        """
        self._state_lists = state_lists
        self._limits = limits
        self._tilings = sorted(set(tilings))
        self._capacities: dict[GraphKey, dict[str, int]] = {}
        # The latest LoRA lists, and all that they follow from. While no request starts or ends,
        # every decode step has the same ones.
        self._lora_inputs: tuple[GraphKey | bytes, ...] = ()
        self._lora_lists: dict[str, Ints] = {}

    def max_decode_rows(self, key: GraphKey) -> int:
        """Return the most decode rows in a step that runs the CUDA graph with this key."""
        # `limits.chunks` is the most spans in a step, where each draft token is a span of its own.
        # Without prefill, the rows may outnumber the sequences: the LM head scores whole prompts.
        return min(key.rows, self._limits.chunks) if key.has_prefill else key.rows

    def max_tiles(self, key: GraphKey, kind: TileKind) -> int:
        """Return the most LoRA tiles of one kind, counting a mix of adapters as one."""
        if kind is DECODE_TILES:
            return self.max_decode_rows(key)
        return self._max_prefill_tiles(key, kind.rows)

    def _max_prefill_tiles(self, key: GraphKey, tile_rows: int) -> int:
        # Each prefill sequence has at least two rows, and may add one tile that is not full.
        return ceil_div(key.rows, tile_rows) + min(key.rows // 2, self._limits.sequences)

    def capacity(self, key: GraphKey) -> dict[str, int]:
        words = self._state_lists.capacity(key) if self._state_lists else {}
        for tiling in self._tilings:
            prefill_tiles = self._max_prefill_tiles(key, tiling.tile_rows)
            words |= tiling.capacity(key, self.max_decode_rows(key), prefill_tiles)
        if key.has_adapters:
            members = MAX_MIX if key.has_mixes_or_extras else 1
            for kind in (DECODE_TILES, PREFILL_TILES):
                tiles = members * self.max_tiles(key, kind)
                words[kind.list_name] = HEADER_WORDS + tiles * TILE_WORDS
            words["prefill_tile_index"] = ceil_div(key.rows, PREFILL_TILES.rows) + 1
            # The scheduler bounds the sum of all tokens' ranks, and so the number of full items.
            full_items = self._limits.rank_tokens * MAX_SLICES // DECODE_TILES.ranks
            # A tile may add one item that is not full. Each of the two kinds has at most one tile
            # for each row and member.
            partial_items = members * 2 * key.rows
            words["shrink_items"] = 2 * HEADER_WORDS + (full_items + partial_items) * ITEM_WORDS
        return words

    def build(self, key: GraphKey, spans: Spans) -> dict[str, Ints]:
        if key not in self._capacities:
            self._capacities[key] = self.capacity(key)
        capacity = self._capacities[key]
        lists = self._state_lists.build(key, spans) if self._state_lists else {}
        for tiling in self._tilings:
            for name, tiles in tiling.build(key, spans).items():
                # Attention has a program for every record, so the unused ones must be zero.
                lists[name] = np.zeros(capacity[name], np.int32)
                lists[name][: tiles.size] = tiles.ravel()
        if key.has_adapters:
            inputs = (key, spans.size.tobytes(), spans.mix.tobytes(), spans.members.tobytes())
            if inputs != self._lora_inputs:
                self._lora_lists = _lora_lists(key, spans.segments())
                self._lora_inputs = inputs
            lists |= self._lora_lists
        return lists


def _lora_lists(key: GraphKey, segments: Segments) -> dict[str, Ints]:
    """Build the LoRA tiles of both kinds, their shrink items, and the index of prefill tiles."""
    lists = {}
    item_headers = np.zeros((2, HEADER_WORDS), np.int32)
    item_lists = [item_headers.ravel()]  # a view, so the headers can still be filled in
    shrunk_used = 0
    for item_header, kind in zip(item_headers, tile_kinds(key), strict=False):
        is_of_kind = segments.is_prefill == (kind is PREFILL_TILES)
        chosen = Segments(*(field[is_of_kind] for field in segments))
        segment, first_row, size = _cut_into_tiles(chosen, kind, key.has_mixes_or_extras)

        # Each tile gets enough of the scratch buffer `shrunk` for the site with the most ranks.
        rank = chosen.rank[segment]
        shrunk_sizes = size * rank * MAX_SLICES
        shrunk_offsets = shrunk_used + shrunk_sizes.cumsum() - shrunk_sizes
        shrunk_used += int(shrunk_sizes.sum())

        # A mix's first tile holds the number of members and the others 0, so rows count once.
        members = np.where(chosen.member == 0, chosen.mix_size, 0)[segment]
        adapter = chosen.adapter[segment]
        weight = chosen.weight[segment]
        tiles = as_records(TILE_WORDS, adapter, first_row, size, shrunk_offsets, weight, members)
        tiled_rows = size[members > 0].sum()
        # The header is the number of tiles, the rows that they cover, and two unused words.
        lists[kind.list_name] = np.append([len(tiles), tiled_rows, 0, 0], tiles)

        counts, items = _shrink_items(kind, tiles, rank)
        item_header[0] = sum(map(len, item_lists))  # the word at which this kind's items start
        item_header[1:] = counts
        item_lists.append(items.ravel())
        if kind is PREFILL_TILES:
            block_starts = np.arange(0, key.rows + kind.rows, kind.rows)
            lists["prefill_tile_index"] = np.searchsorted(first_row, block_starts).astype(np.int32)
    lists["shrink_items"] = np.concatenate(item_lists)
    return lists


def _cut_into_tiles(segments: Segments, kind: TileKind, has_mixes: bool) -> tuple[Ints, Ints, Ints]:
    """Cut runs of rows into tiles, and return each tile's segment, first row and size."""
    start = segments.row
    end = start + segments.size
    # Prefill tiles are cut at multiples of their size, so that none crosses from one program of the
    # kernels that do their expand into the next. Decode tiles are cut from the segment's start.
    origin = start - start % kind.rows if kind is PREFILL_TILES else start
    segment, tile = expand_counts(ceil_divide(end - origin, kind.rows))
    if has_mixes:  # The tiles of a mix's members for the same rows must be neighbours.
        # Members share `start`, and a segment has no more tiles than rows, so row order is kept.
        order = np.argsort(start[segment] + tile, kind="stable")
        segment = segment[order]
        tile = tile[order]
    cut = origin[segment] + tile * kind.rows
    first_row = np.maximum(cut, start[segment])
    size = np.minimum(cut + kind.rows, end[segment]) - first_row
    return segment, first_row, size


def _shrink_items(kind: TileKind, tiles: Ints, rank: Ints) -> tuple[Ints, Ints]:
    """Cut each tile's ranks into blocks, and return three counts and the items.

    A site with n slices has at most n times the adapter's rank. The items are sorted so that such a
    site needs only the first `counts[n - 1]`, which lets one list serve all sites.
    """
    tile, rank_block = expand_counts(ceil_divide(rank * MAX_SLICES, kind.ranks))
    first_slice = rank_block * kind.ranks // rank[tile]  # the earliest that can reach this block
    order = np.argsort(first_slice, kind="stable")
    counts = np.bincount(first_slice, minlength=MAX_SLICES).cumsum(dtype=np.int32)
    # An item is a copy of its tile, with the block of ranks in place of the last field, `members`.
    return counts, as_records(ITEM_WORDS, *tiles[tile, :-1].T, rank_block)[order]
