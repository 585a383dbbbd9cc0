"""From a plan's chunks to the tensors that a step reads."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.ops.plain import Ops
from manylora.ops.types import Batch, Ints, Shape, Spans
from manylora.spec.cache import pages_held
from manylora.spec.messages import MAX_MIX
from manylora.spec.pages import PAGE_TOKENS, ceil_div
from manylora.spec.plan import Chunk, Limits, Resident

_ALIGN = 4  # words; Triton compiles another kernel for a pointer that is not aligned to 16 bytes
_COLUMNS = ("tokens", "positions", "owners")
_NOTHING = np.zeros(0, np.int32)

Adapters = tuple[Resident, ...]
T = TypeVar("T")


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy an array to the device without waiting for the work that is queued there."""
    host = torch.from_numpy(values)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def in_row_order(chunks: Sequence[Chunk]) -> list[Chunk]:
    """The order that `Spans` asks for."""
    return sorted(by_adapters(chunks, lambda chunk: chunk.adapters), key=lambda c: c.count > 1)


def by_adapters(items: Sequence[T], adapters: Callable[[T], Adapters]) -> list[T]:
    """Those of equal adapters together, and those without any last."""
    groups: dict[Adapters, list[T]] = {}
    for item in items:
        groups.setdefault(adapters(item), []).append(item)
    bare = groups.pop((), [])
    return [*chain(*groups.values()), *bare]


class Shapes:
    """The sizes that steps are padded to. Without graphs, they are not padded."""

    def __init__(self, limits: Limits, padded: bool) -> None:
        self._sequences = limits.sequences
        #: The most rows that the head takes at once. Scoring a prompt uses it up in any case.
        self.head_rows = min(max(limits.sequences, 64), limits.tokens)
        self.decode = _sizes(1, self.head_rows) if padded else []
        self.prefill = _sizes(16, limits.tokens) if padded else []

    def fit(self, rows: int, prefill: bool, adapters: Sequence[Adapters]) -> Shape:
        sizes = self.prefill if prefill else self.decode
        special = any(len(each) > 1 or each[0].footprint.special for each in adapters if each)
        rows = sizes[bisect_left(sizes, rows)] if sizes else rows
        return Shape(rows, any(adapters), prefill, special)

    def all(self) -> list[Shape]:
        """Largest first, so that the others' graphs reuse its memory."""
        kinds = (
            (True, self.prefill),
            (False, self.decode[: bisect_left(self.decode, self._sequences) + 1]),
        )
        shapes = [
            Shape(rows, adapted, prefill, special)
            for prefill, sizes in kinds
            for rows in sizes
            for adapted, special in ((False, False), (True, False), (True, True))
        ]
        return sorted(shapes, reverse=True)


def _sizes(least: int, most: int) -> list[int]:
    """Padding is free while a GEMM's time is its weights'; later the sizes follow its tiles."""
    sizes = [least]
    while (size := sizes[-1]) < most:
        step = size if size < 32 else 32 if size < 256 else 64 if size < 512 else 128
        sizes.append(size + (step if size < 2048 else size // 1024 * 256))
    return [*sizes[:-1], most]


class Batches:
    """One device buffer, filled by one copy, in which each shape finds its lists at fixed places.

    Two parts vary widely in size. Page numbers end where the lists start, and the long list comes
    last, so what a step uses is in one piece.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops, limits = ops, ops.limits
        self._lone = any("router" in roles or "kv_b" in roles for roles in ops.sites.layers)
        self._tables = range(ops.layout.tables)
        most_pages = pages_held(ops.layout.groups, limits.length, limits.tokens)
        self._start = _aligned(limits.sequences * most_pages)
        largest = (Shape(limits.tokens, True, prefill, True) for prefill in (False, True))
        size = max(sum(map(_aligned, self._room(shape).values())) for shape in largest)
        self._buffer = torch.zeros(self._start + size, dtype=torch.int32, device=ops.device)
        self._places: dict[Shape, dict[str, tuple[int, Tensor]]] = {}

    def step(self, shape: Shape, *groups: Sequence[Chunk]) -> Batch:
        """The batch for each group's chunks in row order. A token still on the device is ~slot."""
        chunks = groups[self._ops.sites.shard.group] if groups[1:] else groups[0]
        fields = [(c.count, c.start, c.long) for c in chunks]
        size, start, long = np.array(fields, np.int32).reshape(-1, 3).T
        row = size.cumsum(dtype=np.int32) - size
        sequence = np.arange(len(chunks), dtype=np.int32)
        owner = np.repeat(sequence, size)
        index = np.arange(len(owner)) + (start - row)[owner]
        columns = np.zeros((2, shape.rows), np.int32)
        columns[0, : len(owner)] = [t for chunk in chunks for t in chunk.tokens or (~chunk.slot,)]
        columns[1, : len(owner)] = index + long[owner] * self._ops.limits.length
        adapters = [chunk.adapters for chunk in chunks]
        spans = Spans(row, size, start, sequence, *_groups(self._ops, adapters))
        lists = dict(zip(_COLUMNS, columns, strict=False)) | self._owners(shape, adapters, size)

        pages, table_starts = self._block_tables(chunks)
        block, offset = np.divmod(index, PAGE_TOKENS)
        for table, starts in enumerate(table_starts):
            slots = np.full(shape.rows, -1, np.int32)
            slots[: len(owner)] = pages[starts[owner] + block] * PAGE_TOKENS + offset
            lists[f"slot_mapping {table}"] = slots
            lists[f"table_starts {table}"] = starts + (self._start - len(pages))
        if self._lone and shape.adapted:
            lists["members"] = self._members(shape, groups)
        return self._upload(shape, spans, lists, pages)

    def rows(self, shape: Shape, adapters: Sequence[Adapters]) -> Batch:
        """A batch that only says which adapters each row has, for the head."""
        row = np.arange(len(adapters), dtype=np.int32)
        spans = Spans(row, np.ones_like(row), row * 0, row * 0, *_groups(self._ops, adapters))
        if not shape.adapted:
            return self._batch(shape, spans)
        return self._upload(shape, spans, self._owners(shape, adapters, spans.size), _NOTHING)

    def _block_tables(self, chunks: Sequence[Chunk]) -> tuple[Ints, list[Ints]]:
        """All block tables in one array, and for each table where each chunk's block 0 would be.

        A cache group whose blocks take several pages becomes as many tables.
        """
        parts = []
        table_starts = []
        used = 0
        for number, group in enumerate(self._ops.layout.groups):
            tables = [chunk.block_tables[number] for chunk in chunks]
            blocks = np.frombuffer(b"".join(tables), np.int32).reshape(-1, group.pages_per_block)
            counts = np.array([*map(len, tables)], np.int32) // (4 * group.pages_per_block)
            starts = counts.cumsum(dtype=np.int32) - counts
            if group.window:
                starts -= np.array([group.first_block(c.start) for c in chunks], np.int32)
            for pages in blocks.T:
                parts.append(pages)
                table_starts.append(starts + used)
                used += len(pages)
        return np.concatenate(parts), table_starts

    def _owners(self, shape: Shape, adapters: Sequence[Adapters], size: Ints) -> dict[str, Ints]:
        if not shape.special:
            return {}
        units, owners = self._ops.layout.page_units, np.full(shape.rows, -1, np.int32)
        first = [a[0].page * units if a and a[0].footprint.special else -1 for a in adapters]
        owners[: size.sum()] = np.repeat(first, size)
        return {"owners": owners}

    def _members(self, shape: Shape, groups: Sequence[Sequence[Chunk]]) -> Ints:
        most, units = MAX_MIX if shape.special else 1, self._ops.layout.page_units
        table = np.full((self._ops.sites.shard.groups, shape.rows, most, 2), -1, np.int32)
        for rows, chunks in zip(table, groups, strict=False):
            listed = [
                (i, j, a.page * units, a.weight)
                for i, c in enumerate(chunks)
                for j, a in enumerate(c.adapters)
            ]
            chunk, member, address, weight = np.array(listed, np.float64).reshape(-1, 4).T
            each = np.full((len(chunks), most, 2), -1, np.int32)
            fields = address.astype(np.int32), weight.astype(np.float32).view(np.int32)
            each[chunk.astype(int), member.astype(int)] = np.stack(fields, 1)
            counts = [c.count for c in chunks]
            rows[: sum(counts)] = each.repeat(counts, 0)
        return table.ravel()

    def _upload(self, shape: Shape, spans: Spans, lists: dict[str, Ints], pages: Ints) -> Batch:
        lists, places = lists | self._ops.work(shape, spans), self._place(shape)
        end = max((places[name][0] + len(words) for name, words in lists.items()), default=0)
        pinned = self._buffer.is_cuda
        host = torch.empty(len(pages) + end, dtype=torch.int32, pin_memory=pinned)
        view = host.numpy()
        view[: len(pages)] = pages
        for name, words in lists.items():
            at, room = places[name]
            assert len(words) <= room.numel(), name
            view[len(pages) + at :][: len(words)] = words
        self._buffer[self._start - len(pages) : self._start + end].copy_(host, non_blocking=pinned)
        return self._batch(shape, spans)

    def _batch(self, shape: Shape, spans: Spans) -> Batch:
        views = {name: view for name, (_, view) in self._place(shape).items()}
        tokens, positions, owners = map(views.pop, _COLUMNS)
        slots = tuple(views.pop(f"slot_mapping {table}") for table in self._tables)
        starts = tuple(views.pop(f"table_starts {table}") for table in self._tables)
        members = everyone = views.pop("members")
        if len(everyone):
            shard = self._ops.sites.shard
            everyone = everyone.view(shard.groups * shape.rows, -1, 2)
            members = everyone[shard.group * shape.rows :][: shape.rows]
        return Batch(
            shape, spans, tokens, positions, slots, starts, owners, members, everyone,
            self._buffer, views,
        )  # fmt: skip

    def _room(self, shape: Shape) -> dict[str, int]:
        rows = self._ops.sites.shard.groups * shape.rows * (self._lone and shape.adapted)
        members = {"members": 2 * rows * (MAX_MIX if shape.special else 1)}
        words = dict.fromkeys(_COLUMNS, shape.rows)
        for table in self._tables:
            words[f"slot_mapping {table}"] = shape.rows
            words[f"table_starts {table}"] = shape.rows
        return words | members | self._ops.capacity(shape)

    def _place(self, shape: Shape) -> dict[str, tuple[int, Tensor]]:
        if shape not in self._places:
            self._places[shape], at = {}, 0
            for name, words in self._room(shape).items():
                self._places[shape][name] = at, self._buffer[self._start + at :][:words]
                at += _aligned(words)
        return self._places[shape]


def of_one_sequence(ops: Ops, adapters: Adapters, rows: int) -> Batch:
    """For plain ops, which read no more than this. `rows` has no limit."""
    shape = Shapes(ops.limits, padded=False).fit(rows, True, [adapters])
    zero, none = np.zeros(1, np.int32), torch.empty(0)
    spans = Spans(zero, zero + rows, zero, zero, *_groups(ops, [adapters]))
    return Batch(shape, spans, none, none, (), (), none, none, none, none, {})


def _groups(ops: Ops, adapters: Sequence[Adapters]) -> tuple[Ints, Ints]:
    groups: dict[Adapters, int] = {}
    numbers = [groups.setdefault(each, len(groups)) if each else -1 for each in adapters]
    units = ops.layout.page_units
    listed = [(n, a.page * units, a.footprint.rank, 0) for each, n in groups.items() for a in each]
    members = np.array(listed, np.int32).reshape(-1, 4)
    members.view(np.float32)[:, 3] = [a.weight for each in groups for a in each]
    return np.array(numbers, np.int32), members


def _aligned(words: int) -> int:
    return ceil_div(words, _ALIGN) * _ALIGN
