"""Lays this rank's share of an adapter out in pages, in the form that `spec.pages` describes."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.adapters.canonical import Adapter, Rows
from manylora.adapters.pacing import paced
from manylora.spec.errors import AdapterError
from manylora.spec.pages import (
    A_ROWS,
    B_ROWS,
    ENTRY_WORDS,
    EXPERT_BOUNDS,
    GAINS,
    OWN_ROWS,
    RANK_BOUNDS,
    RANK_STEP,
    SCALES,
    SHIFTS,
    UNIT,
    PageLayout,
    ceil_div,
)
from manylora.spec.plan import Footprint
from manylora.spec.shards import Run, Site
from manylora.spec.sites import HEAD, MAX_SLICES, Sites

Page = NDArray[np.uint8]
Addresses = NDArray[np.int64]
_THREADS = 3


@dataclass(frozen=True)
class Relocation:
    """The addresses in an adapter's tables, which depend on the pages that it is loaded into."""

    page_units: int
    words: dict[int, tuple[Addresses, Addresses]]  # by page: which words, and their first values

    def apply(self, image: Mapping[int, Page], destination: Sequence[int]) -> None:
        shifts = (np.array(destination) - np.arange(len(destination))) * self.page_units
        for page, (where, addresses) in self.words.items():
            image[page].view(np.int32)[where] = addresses + shifts[addresses // self.page_units]


class Packing:
    """Finds everything a place, as if the adapter's pages began the pool, and puts it there."""

    def __init__(self, adapter: Adapter, sites: Sites, layout: PageLayout) -> None:
        self._layout, self._sites, self._end = layout, sites, 0
        self._copies: list[tuple[int, NDArray[np.uint8]]] = []  # an address, and rows of bytes
        self._pointers: list[tuple[int, Sequence[int] | Addresses]] = []  # from a word on
        self._placed: dict[tuple[int, ...], Addresses] = {}
        self._directory = np.zeros((sites.entries, ENTRY_WORDS), np.int32)
        self._directory[:, [GAINS, SHIFTS, OWN_ROWS, EXPERT_BOUNDS]] = -1
        self._place(self._directory.reshape(1, -1).view(np.uint8))
        if adapter.special:
            self._place_own(adapter)
        # These tables follow all weights, so that few pages need relocating.
        tables = [(site, self._place_weights(adapter, site)) for site in paced(sites)]
        for site, lists in paced(tables):
            if lists:
                self._place_lists(site, *lists)
        ranks = np.diff(self._directory[:, RANK_BOUNDS : RANK_BOUNDS + MAX_SLICES + 1])
        pages = ceil_div(self._end, layout.page_units)
        parts = adapter.modules, adapter.gains, adapter.shifts, adapter.rows
        head = bool(adapter.vocab) or any(HEAD in part for part in parts)
        towers = {part.module for site in sites.tower.values() for part in site.slices}
        tower = any(not towers.isdisjoint(part) for part in parts)
        rank = int(ranks.max())
        self.footprint = Footprint(pages, rank, head, adapter.special, adapter.vocab or 0, tower)

    def write(self, image: Sequence[Page]) -> Relocation:
        """Fill `footprint.pages` pages, but for the addresses."""
        units = self._layout.page_units

        def copy(first: int) -> None:
            for address, rows in paced(self._copies[first::_THREADS]):
                stride, start = ceil_div(rows.shape[1], UNIT) * UNIT, address % units * UNIT
                room = image[address // units][start : start + len(rows) * stride]
                room.reshape(len(rows), stride)[:, : rows.shape[1]] = rows

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(copy, range(_THREADS)))
        none = np.zeros(0, np.int64)
        where = np.concatenate([none, *(np.arange(at, at + len(x)) for at, x in self._pointers)])
        addresses = np.concatenate([none, *(targets for _, targets in self._pointers)])
        where, addresses = where[addresses >= 0], addresses[addresses >= 0]
        pages, offsets = np.divmod(where, self._layout.page_bytes // 4)
        words = {int(p): (offsets[pages == p], addresses[pages == p]) for p in np.unique(pages)}
        return Relocation(units, words)

    def _place_weights(
        self, adapter: Adapter, site: Site
    ) -> tuple[Addresses, Addresses, NDArray[np.float32]] | None:
        if site.experts is not None:
            return self._place_experts(adapter, site, site.experts)
        a, b, scales, bounds = [], [], [], [0] * (MAX_SLICES + 1)
        for index, part in enumerate(site.slices):
            if lora := adapter.modules.get(part.module):
                a.append(self._share(lora.a, site.inputs, site is self._sites.embedding))
                b.append(self._share(lora.b, part.outputs, site is self._sites.head))
                rank = a[-1].shape[1]
                if repeats := -rank % RANK_STEP:
                    rows = np.arange(rank + repeats) % rank
                    a[-1], b[-1] = a[-1][:, rows], b[-1][:, rows]
                scales += [lora.scale] * rank + [0.0] * repeats
                bounds[index + 1 :] = [len(scales)] * (MAX_SLICES - index)
        if not scales:
            return None
        self._directory[site.index, RANK_BOUNDS : RANK_BOUNDS + MAX_SLICES + 1] = bounds
        return np.concatenate(a, 1), np.concatenate(b, 1), np.array(scales, np.float32)

    def _place_experts(
        self, adapter: Adapter, site: Site, mine: Run
    ) -> tuple[Addresses, Addresses, NDArray[np.float32]] | None:
        """Rows are listed by expert, and then by slice. Experts without any take no room."""
        a, b, scales, owners, slices = [], [], [], [], len(site.slices)
        for index, part in enumerate(site.slices):
            if (whole := adapter.modules.get(part.module)) and any(
                whole.ranks[mine.start : mine.stop]
            ):
                lora = whole.of_experts(mine.start, mine.stop)
                a.append(self._share(lora.a, site.inputs, False))
                b.append(self._share(lora.b, part.outputs, False))
                scales.append(np.full(len(lora.a), lora.scale, np.float32))
                owners.append(np.repeat(np.arange(len(lora.ranks)) * slices + index, lora.ranks))
        if not owners:
            return None
        order = np.argsort(joined := np.hstack(owners), kind="stable")
        bounds = np.searchsorted(joined[order], np.arange(len(mine) * slices + 1)).astype(np.int32)
        self._link(site.index, EXPERT_BOUNDS, self._place(bounds[None].view(np.uint8)))
        return np.hstack(a)[:, order], np.hstack(b)[:, order], np.hstack(scales)[order]

    def _share(self, matrix: Tensor, columns: Run, in_pieces: bool) -> Addresses:
        """Place some columns of a matrix, once: a fused module's slices have one A."""
        key = matrix.data_ptr(), *matrix.shape, columns.start, columns.stop, len(columns)
        if key not in self._placed:
            size = self._layout.item_bytes
            rows = matrix.contiguous().view(torch.uint8).numpy()
            rows = rows[:, columns.start * size : columns.stop * size]
            if missing := len(columns) * size - rows.shape[1]:
                rows = np.pad(rows, ((0, 0), (0, missing)))
            width = self._layout.piece * size if in_pieces else rows.shape[1]
            starts = range(0, rows.shape[1], width)
            self._placed[key] = np.array([self._place(rows[:, at : at + width]) for at in starts])
        return self._placed[key]  # [piece, row]

    def _place_lists(
        self, site: Site, a: Addresses, b: Addresses, scales: NDArray[np.float32]
    ) -> None:
        if max(a.size, b.size) * 4 > self._layout.page_bytes:
            most = self._layout.page_bytes // 4 // max(len(a), len(b))
            raise AdapterError(
                f"{site.slices[0].module} and the modules fused with it have a rank of "
                f"{len(scales)} together, but this model's pages can list only {most}."
            )
        self._link(site.index, A_ROWS, self._place_addresses(a.ravel()))
        self._link(site.index, B_ROWS, self._place_addresses(b.ravel()))
        self._link(site.index, SCALES, self._place(scales[None].view(np.uint8)))

    def _place_own(self, adapter: Adapter) -> None:
        for site in paced(self._sites):
            for field, vectors, neutral in ((GAINS, adapter.gains, 1), (SHIFTS, adapter.shifts, 0)):
                applies = field == GAINS or site.shifts
                if applies and any(part.module in vectors for part in site.slices):
                    values = np.full(site.bounds[-1], neutral, np.float32)
                    for start, part in zip(site.bounds, site.slices, strict=False):
                        if part.module in vectors:
                            mine = vectors[part.module][part.outputs.start : part.outputs.stop]
                            values[start : start + len(mine)] = mine.numpy()
                    self._place_vector(site.index, field, values, site is self._sites.head)
            if rows := adapter.rows.get(site.slices[0].module):
                tokens = site.slices[0].outputs if site is self._sites.head else site.inputs
                self._place_vector(site.index, OWN_ROWS, self._place_rows(rows, tokens), True)
        for path, weight in adapter.norms.items():
            self._place_vector(self._sites.norms[path].index, GAINS, weight.numpy(), False)

    def _place_rows(self, rows: Rows, tokens: Run) -> Addresses:
        """Each token's own row, or -1. Tied ends have the same rows, which are placed once."""
        key = (id(rows.values), tokens.start, tokens.stop)
        if key not in self._placed:
            ids = rows.ids.numpy()
            mine = slice(*np.searchsorted(ids, [tokens.start, tokens.stop]))
            addresses = self._placed[key] = np.full(len(tokens), -1)
            values = rows.values[mine].contiguous().view(torch.uint8).numpy()
            addresses[ids[mine] - tokens.start] = self._place(values)
        return self._placed[key]

    def _place_vector(self, index: int, field: int, values: NDArray[Any], in_pieces: bool) -> None:
        width = self._layout.piece if in_pieces else len(values)
        pieces = [
            self._place_addresses(piece)
            if field == OWN_ROWS
            else self._place(piece[None].view(np.uint8))
            for piece in np.split(values, range(width, len(values), width))
        ]
        self._link(index, field, self._place_addresses(np.concatenate(pieces)))

    def _place_addresses(self, addresses: Addresses) -> list[int]:
        place = self._place(addresses.astype(np.int32)[None].view(np.uint8))
        self._pointers.append((place[0] * UNIT // 4, addresses))
        return place

    def _link(self, index: int, field: int, address: list[int]) -> None:
        self._pointers.append((index * ENTRY_WORDS + field, address))

    def _place(self, rows: NDArray[np.uint8]) -> list[int]:
        """Give each row an address, skipping the end of a page where one does not fit."""
        units, stride = self._layout.page_units, ceil_div(rows.shape[1], UNIT)
        addresses: list[int] = []
        while len(rows):
            left = units - self._end % units
            if fitting := min(len(rows), left // stride):
                self._copies.append((self._end, rows[:fitting]))
                addresses += range(self._end, self._end + fitting * stride, stride)
            self._end += fitting * stride or left
            rows = rows[fitting:]
        return addresses
