"""The lists that tell a fixed grid what to do. They are built once a step, for all layers.

Adapter work comes in two plans. Rows of single tokens are cut into *short* tiles, whose terms are
computed beside the base GEMM. Rows of prompts are cut into *long* tiles, which stop at x @ A.T and
leave the product with B to the kernel that reads the output next.
"""

from dataclasses import dataclass

import numpy as np

from manylora.ops.types import Ints, Segments, Shape, Spans, spread
from manylora.spec.messages import MAX_MIX
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Limits
from manylora.spec.sites import MAX_SLICES

# A list of tiles starts with their number and their rows' number. The list of items starts with a
# header for each plan: where its records start, then the counts from `_items`.
HEADER = 4
TILE_WORDS = 6  # adapter, row, size, offset in `low`, weight, a mix's members (0 in later ones)
ITEM_WORDS = 6  # a tile's first five words, and a block of its rank rows
QUERY_WORDS = 8  # row, size, start, sequence, part, parts
_LEAST_PART = 128  # tokens of context


@dataclass(frozen=True)
class Plan:
    name: str
    header: int  # its place in the list of items
    tokens: int  # in a tile
    ranks: int  # rank rows in an item


SHORT, LONG = Plan("short", 0, 16, 16), Plan("long", HEADER, 64, 64)


class Work:
    def __init__(self, limits: Limits, query_tokens: int, spare_parts: int) -> None:
        self._limits = limits
        self._query_tokens = query_tokens  # in a prefill tile of attention
        self._spare_parts = spare_parts  # how many more decode tiles splitting contexts may make

    def singles(self, shape: Shape) -> int:
        """The most sequences with one token, and so the most short tiles."""
        return min(shape.rows, self._limits.sequences) if shape.prefill else shape.rows

    def tiles(self, shape: Shape, plan: Plan) -> int:
        return self.singles(shape) if plan is SHORT else self._runs(shape, plan.tokens)

    def _runs(self, shape: Shape, tokens: int) -> int:
        return ceil_div(shape.rows, tokens) + min(shape.rows // 2, self._limits.sequences)

    def capacity(self, shape: Shape) -> dict[str, int]:
        words = {"decode": (self.singles(shape) + self._spare_parts) * QUERY_WORDS}
        if shape.prefill:
            words["prefill"] = self._runs(shape, self._query_tokens) * QUERY_WORDS
        if shape.adapted:
            most = MAX_MIX if shape.special else 1
            words |= {
                f"{plan.name}_tiles": HEADER + most * self.tiles(shape, plan) * TILE_WORDS
                for plan in (SHORT, LONG)
            }
            words["long_index"] = ceil_div(shape.rows, LONG.tokens) + 1
            items = most * 2 * shape.rows + self._limits.rank_tokens * MAX_SLICES // SHORT.ranks
            words["items"] = 2 * HEADER + items * ITEM_WORDS
        return words

    def build(self, shape: Shape, spans: Spans) -> dict[str, Ints]:
        runs, room = np.stack(spans[:4], 1), self.capacity(shape)
        tiles = {"decode": self._decode(runs[spans.size == 1])}
        if shape.prefill:
            tiles["prefill"] = self._prefill(runs[spans.size > 1])
        lists = {kind: np.zeros(room[kind], np.int32) for kind in tiles}  # size 0: nothing to do
        for kind, records in tiles.items():
            lists[kind][: records.size] = records.ravel()
        return lists | (_adapter_lists(shape, spans.segments()) if shape.adapted else {})

    def _decode(self, runs: Ints) -> Ints:
        """Long contexts are split into parts, so that a few sequences still fill the GPU."""
        runs = runs[np.argsort(-runs[:, 2], kind="stable")]  # the longest work starts first
        lengths = runs[:, 2] + 1
        per_part = max(_LEAST_PART, ceil_div(int(lengths.sum()), self._spare_parts))
        parts = np.maximum((lengths + per_part // 2) // per_part, 1)
        owner, part = spread(parts)
        return _records(QUERY_WORDS, *runs[owner].T, part, parts[owner])

    def _prefill(self, runs: Ints) -> Ints:
        owner, tile = spread(-(-runs[:, 1] // self._query_tokens))
        row, size, start, sequence = runs[owner].T
        skip = tile * self._query_tokens
        size = np.minimum(size - skip, self._query_tokens)
        records = _records(QUERY_WORDS, row + skip, size, start + skip, sequence)
        return records[np.argsort(-records[:, 2], kind="stable")]


def _adapter_lists(shape: Shape, segments: Segments) -> dict[str, Ints]:
    lists, used = {}, 0
    headers, items = np.zeros((2, HEADER), np.int32), [np.zeros(0, np.int32)]
    for header, plan in zip(headers, (SHORT, LONG)[: 1 + shape.prefill], strict=False):
        mine = segments.prefill == (plan is LONG)
        adapter, rank, weight, member, row, size, _, members = (each[mine] for each in segments)
        # Long tiles keep within the blocks of rows that the fused kernels take.
        origin = row - row % plan.tokens if plan is LONG else row
        owner, tile = spread(-(-(row + size - origin) // plan.tokens))
        if shape.special:  # a mix's tiles for the same rows must be neighbours
            order = np.argsort(row[owner] + tile, kind="stable")
            owner, tile = owner[order], tile[order]
        edge = origin[owner] + tile * plan.tokens
        first = np.maximum(edge, row[owner])
        count = np.minimum(edge + plan.tokens, (row + size)[owner]) - first
        needs = count * rank[owner] * MAX_SLICES
        leads = np.where(member == 0, members, 0)[owner]
        low = used + needs.cumsum() - needs
        tiles = _records(TILE_WORDS, adapter[owner], first, count, low, weight[owner], leads)
        used += int(needs.sum())
        lists[f"{plan.name}_tiles"] = np.append([len(tiles), count[leads > 0].sum(), 0, 0], tiles)
        header[0] = headers.size + len(items[-1])
        header[1:], records = _items(plan, tiles, rank[owner])
        items.append(records.ravel())
        if plan is LONG:
            edges = np.arange(0, shape.rows + plan.tokens, plan.tokens)
            lists["long_index"] = np.searchsorted(first, edges).astype(np.int32)
    return lists | {"items": np.concatenate([headers.ravel(), *items])}


def _items(plan: Plan, tiles: Ints, rank: Ints) -> tuple[Ints, Ints]:
    """How many items a site of 1, 2 and 3 slices can need, and the items, those for 1 first."""
    owner, block = spread(-(-rank * MAX_SLICES // plan.ranks))
    level = block * plan.ranks // rank[owner]
    order = np.argsort(level, kind="stable")
    counts = np.bincount(level, minlength=MAX_SLICES).cumsum(dtype=np.int32)
    return counts, _records(ITEM_WORDS, *tiles[owner, :-1].T, block)[order]


def _records(words: int, *fields: Ints) -> Ints:
    records = np.zeros((len(fields[0]), words), np.int32)
    records[:, : len(fields)] = np.array(fields).T
    return records
