"""Turns the scheduler's chunks into the `Batch` that a step's layers read.

A *chunk* is the tokens of one sequence in one step, and a *row* is one token. `ops/batch.py`
defines the fields of a batch and the order of its rows. A *draft* is a guessed token, which follows
a decode row as a chunk of its own. A *graph key* is a step's padded size and its kind.

A *mix* is the weighted adapters, or *members*, that one sequence uses. An adapter's *extras* are
all that it has besides A and B, such as DoRA's gains. Kernels find an adapter by its *address* in
the paged device memory, which is its first page times `page_units`. *Work lists* divide the step
among a back end's kernels, and a *word* is an int32.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from manylora.ops.backend import Backend
from manylora.ops.batch import Batch, GraphKey, Ints, Spans, expand_counts
from manylora.ops.config import BackendConfig
from manylora.runner.graph_keys import Adapters, GraphKeys
from manylora.spec.cache import BLOCK_TOKENS, CacheGroup, pages_held
from manylora.spec.messages import MAX_MIX
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Chunk

# Triton compiles another variant of a kernel for a pointer that is not aligned to 16 bytes.
_ALIGN_WORDS = 4
_EMPTY = np.zeros(0, np.int32)
_NO_SPANS = Spans(_EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY.reshape(0, 4))

T = TypeVar("T")


def in_row_order(chunks: Sequence[Chunk], groups: Sequence[CacheGroup] = ()) -> list[Chunk]:
    """Sort chunks as `Spans` requires: decode before prefill, and within both by adapters.

    Given the cache groups, decode rows are also sorted by their pages, so that those with a common
    prefix are neighbours. A draft has the pages of the row before it, and stays where it is.
    """
    whole = _first_whole_group(groups)
    if whole is not None:
        chunks = sorted(chunks, key=lambda c: c.block_tables[whole] if c.count == 1 else b"")
    grouped = by_adapters(chunks, lambda chunk: chunk.adapters)
    return sorted(grouped, key=lambda chunk: chunk.count > 1)


def _first_whole_group(groups: Sequence[CacheGroup]) -> int | None:
    """Return the number of a cache group that keeps all tokens, if there is one."""
    return next((number for number, group in enumerate(groups) if not group.window), None)


def by_adapters(items: Sequence[T], adapters: Callable[[T], Adapters]) -> list[T]:
    """Bring items with equal adapters together, and put those without any last."""
    groups: dict[Adapters, list[T]] = {}
    for item in items:
        groups.setdefault(adapters(item), []).append(item)
    without_adapters = groups.pop((), [])
    return [*chain(*groups.values()), *without_adapters]


class _ListPlace(NamedTuple):
    """The part of the device buffer that one list has under one graph key."""

    offset: int  # in words, from where the lists start
    view: Tensor


class _KeyViews(NamedTuple):
    """What all steps with one graph key have in common."""

    places: dict[str, _ListPlace]  # by the list's name
    batch: Batch  # with views of those places, and no spans


class BatchBuilder:
    """Builds batches in one device buffer, which one copy a step fills.

        [ ... unused | block tables ][ tokens, positions, ... | work lists | unused ... ]
                                     ^ _lists_start

    Under a given graph key each list has a fixed place, as a CUDA graph needs. Two parts vary
    widely in size: the block tables, which end where the lists start, and the last work list. So
    what a step uses is always in one piece.
    """

    def __init__(self, ops: Backend) -> None:
        self._config = ops.config
        self._work_lists = ops.work_lists
        sites = ops.config.sites
        limits = ops.config.limits
        self._has_experts = any("router" in roles for roles in sites.layers)
        self._has_mla = any("kv_b" in roles for roles in sites.layers)
        self._tables = range(ops.config.layout.tables)
        pages_per_sequence = pages_held(ops.config.layout.groups, limits.length, limits.tokens)
        self._lists_start = _aligned(limits.chunks * pages_per_sequence)
        # The lists get room for the largest step of each kind. No step has both prefill and drafts.
        list_words = 0
        for has_prefill, has_drafts in ((False, False), (True, False), (False, True)):
            largest = GraphKey(
                rows=limits.tokens,
                has_adapters=True,
                has_prefill=has_prefill,
                has_mixes_or_extras=True,
                has_drafts=has_drafts,
                has_expert_adapters=True,
            )
            list_words = max(list_words, sum(map(_aligned, self._capacity(largest).values())))
        size = self._lists_start + list_words
        self._buffer = torch.zeros(size, dtype=torch.int32, device=ops.config.device)
        self._views_by_key: dict[GraphKey, _KeyViews] = {}

    def for_step(self, key: GraphKey, *groups: Sequence[Chunk]) -> Batch:
        """Build the batch for chunks that are in row order.

        With data-parallel attention there is a list of chunks for each group of ranks.
        """
        chunks = groups[self._config.sites.shard.dp_group] if len(groups) > 1 else groups[0]
        fields = [
            (chunk.count, chunk.start, chunk.long_rope, len(chunk.assumed)) for chunk in chunks
        ]
        size, start, is_long, draft = np.array(fields, np.int32).reshape(-1, 4).T  # each [chunks]
        first_row = size.cumsum(dtype=np.int32) - size
        sequence = np.arange(len(chunks), dtype=np.int32)
        adapters = [chunk.adapters for chunk in chunks]
        pages, table_starts = self._block_tables(chunks)
        shared = self._shared_tokens(key, pages, table_starts, start * (size == 1))
        mixes = _number_mixes(self._config, adapters)
        spans = Spans(first_row, size, start, sequence, draft, shared, *mixes)

        row_chunk = sequence.repeat(size)  # [tokens]
        count = len(row_chunk)
        position = np.arange(count) + (start - first_row)[row_chunk]
        tokens, positions = np.zeros((2, key.rows), np.int32)
        # A chunk without tokens continues with its sequence's last sample, which is still on the
        # device. The negative number ~slot tells the runner in which sampler slot to find it.
        tokens[:count] = [token for chunk in chunks for token in chunk.tokens or (~chunk.slot,)]
        # LongRoPE's second set of frequencies follows the first in the rotary table.
        positions[:count] = position + is_long[row_chunk] * self._config.limits.length
        lists = {"tokens": tokens, "positions": positions}

        block, offset = np.divmod(position, BLOCK_TOKENS)
        for table, starts in enumerate(table_starts):
            slots = np.full(key.rows, -1, np.int32)
            slots[:count] = pages[starts[row_chunk] + block] * BLOCK_TOKENS + offset
            lists[f"slot_mapping {table}"] = slots
            lists[f"table_starts {table}"] = starts + (self._lists_start - len(pages))
        if self._config.layout.state_pages:
            state_pages = b"".join(chunk.state_pages for chunk in chunks)
            assert len(state_pages) == len(chunks) * 2 * 4 * self._config.layout.state_pages
            lists["state_pages"] = np.frombuffer(state_pages, np.int32)
        if key.has_mixes_or_extras:
            lists["extras_adapters"] = self._extras_adapters(key, adapters, size)
        if self._needs_row_adapters(key):
            lists["row_adapters"] = self._row_adapters(key, groups)
        self._upload(key, spans, lists, pages)
        return replace(self._views(key).batch, spans=spans)

    def for_head(self, key: GraphKey, adapters: Sequence[Adapters]) -> Batch:
        """Build a batch for the LM head, which only says which adapters each row has."""
        if not key.has_adapters:
            return self._views(key).batch
        row = np.arange(len(adapters), dtype=np.int32)
        size = np.ones_like(row)
        zeros = row * 0
        spans = Spans(row, size, zeros, zeros, zeros, zeros, *_number_mixes(self._config, adapters))
        lists = {}
        if key.has_mixes_or_extras:
            lists["extras_adapters"] = self._extras_adapters(key, adapters, size)
        self._upload(key, spans, lists, pages=_EMPTY)
        return replace(self._views(key).batch, spans=spans)

    def _block_tables(self, chunks: Sequence[Chunk]) -> tuple[Ints, list[Ints]]:
        """Return all block tables in one array, and for each where every chunk's block 0 would be.

        A cache group whose blocks take several pages becomes as many tables.
        """
        parts = []
        table_starts = []
        used = 0
        for number, group in enumerate(self._config.layout.groups):
            tables = [chunk.block_tables[number] for chunk in chunks]
            blocks = np.frombuffer(b"".join(tables), np.int32).reshape(-1, group.pages_per_block)
            # Each chunk's number of blocks. A table is bytes, four for each page.
            counts = np.array([*map(len, tables)], np.int32) // (4 * group.pages_per_block)
            starts = counts.cumsum(dtype=np.int32) - counts
            if group.window:  # A table then starts at the first block that its chunk reads.
                starts -= np.array([group.first_block(c.start) for c in chunks], np.int32)
            for pages in blocks.T:
                parts.append(pages)
                table_starts.append(starts + used)
                used += len(pages)
        return np.concatenate(parts), table_starts

    def _shared_tokens(
        self, key: GraphKey, pages: Ints, table_starts: list[Ints], cached: Ints
    ) -> Ints:
        """Return `Spans.shared`: how many first tokens each chunk has in the previous one's pages.

        With it, attention can read a common prefix once for several decode rows. `cached` is each
        decode row's number of earlier tokens, and 0 for a prefill chunk, which shares none.
        Nothing is shared in a step with drafts either.
        """
        layout = self._config.layout
        shared_blocks = np.zeros(len(cached), np.int32)
        whole = _first_whole_group(layout.groups)
        if whole is None or len(cached) < 2 or key.has_drafts:
            return shared_blocks
        starts = table_starts[sum(group.pages_per_block for group in layout.groups[:whole])]
        # Each chunk is compared with the one before it. Most differ in their first page already.
        may_share = pages[starts[1:]] == pages[starts[:-1]]
        shared_blocks[1:] = may_share * np.minimum(cached[1:], cached[:-1]) // BLOCK_TOKENS
        chunk, block = expand_counts(shared_blocks)
        differs = pages[starts[chunk] + block] != pages[starts[chunk - 1] + block]
        np.minimum.at(shared_blocks, chunk[differs], block[differs])
        return shared_blocks * BLOCK_TOKENS

    def _extras_adapters(self, key: GraphKey, adapters: Sequence[Adapters], size: Ints) -> Ints:
        """Return `Batch.extras_adapters`, given each chunk's adapters and size.

        Only an adapter that is used alone can have extras, so the first member decides.
        """
        page_units = self._config.layout.page_units
        addresses = [
            mix[0].page * page_units if mix and mix[0].footprint.has_extras else -1
            for mix in adapters
        ]
        by_row = np.full(key.rows, -1, np.int32)
        by_row[: size.sum()] = np.repeat(addresses, size)
        return by_row

    def _needs_row_adapters(self, key: GraphKey) -> bool:
        """The LoRA of routed experts and of MLA's kv_b_proj looks each row's adapters up."""
        on_experts = self._has_experts and key.has_expert_adapters
        return on_experts or (self._has_mla and key.has_adapters)

    def _row_adapters(self, key: GraphKey, groups: Sequence[Sequence[Chunk]]) -> Ints:
        """Return `Batch.gathered_row_adapters`, flat."""
        page_units = self._config.layout.page_units
        members = _max_members(key)
        table = np.full((self._config.sites.shard.dp_groups, key.rows, members, 2), -1, np.int32)
        for by_row, chunks in zip(table, groups, strict=False):
            listed = [
                (index, member, adapter.page * page_units, adapter.weight)
                for index, chunk in enumerate(chunks)
                for member, adapter in enumerate(chunk.adapters)
            ]
            index, member, address, weight = np.array(listed, np.float64).reshape(-1, 4).T
            weight_bits = weight.astype(np.float32).view(np.int32)
            records = np.stack([address.astype(np.int32), weight_bits], 1)
            by_chunk = np.full((len(chunks), members, 2), -1, np.int32)
            by_chunk[index.astype(int), member.astype(int)] = records
            counts = [chunk.count for chunk in chunks]
            by_row[: sum(counts)] = by_chunk.repeat(counts, 0)
        return table.ravel()

    def _upload(self, key: GraphKey, spans: Spans, lists: dict[str, Ints], pages: Ints) -> None:
        """Copy the block tables, these lists and the back end's work lists to the device buffer."""
        lists = lists | self._work_lists.build(key, spans)
        places = self._views(key).places
        end = max((places[name].offset + len(words) for name, words in lists.items()), default=0)
        pinned = self._buffer.is_cuda
        host = torch.empty(len(pages) + end, dtype=torch.int32, pin_memory=pinned)
        host_words = host.numpy()
        host_words[: len(pages)] = pages
        for name, words in lists.items():
            offset, view = places[name]
            assert len(words) <= view.numel(), name
            start = len(pages) + offset
            host_words[start : start + len(words)] = words
        target = self._buffer[self._lists_start - len(pages) : self._lists_start + end]
        target.copy_(host, non_blocking=pinned)

    def _views(self, key: GraphKey) -> _KeyViews:
        if key not in self._views_by_key:
            places = self._place_lists(key)
            self._views_by_key[key] = _KeyViews(places, self._batch_of_views(key, places))
        return self._views_by_key[key]

    def _batch_of_views(self, key: GraphKey, places: dict[str, _ListPlace]) -> Batch:
        views = {name: place.view for name, place in places.items()}
        gathered_row_adapters = views.pop("row_adapters")
        row_adapters = gathered_row_adapters
        if len(gathered_row_adapters):
            shard = self._config.sites.shard
            gathered_row_adapters = gathered_row_adapters.view(shard.dp_groups * key.rows, -1, 2)
            row_adapters = gathered_row_adapters.narrow(0, shard.dp_group * key.rows, key.rows)
        sequences = min(key.rows, self._config.limits.chunks)
        state_shape = (sequences, 2, self._config.layout.state_pages)
        return Batch(
            key=key,
            spans=_NO_SPANS,
            tokens=views.pop("tokens"),
            positions=views.pop("positions"),
            slot_mappings=tuple(views.pop(f"slot_mapping {table}") for table in self._tables),
            table_starts=tuple(views.pop(f"table_starts {table}") for table in self._tables),
            block_tables=self._buffer,
            state_pages=views.pop("state_pages").view(state_shape),
            extras_adapters=views.pop("extras_adapters"),
            row_adapters=row_adapters,
            gathered_row_adapters=gathered_row_adapters,
            work_lists=views,  # all that is left
        )

    def _capacity(self, key: GraphKey) -> dict[str, int]:
        """Return the most words in each list, in their order in the buffer."""
        words = {"tokens": key.rows, "positions": key.rows, "extras_adapters": key.rows}
        for table in self._tables:
            words[f"slot_mapping {table}"] = key.rows
            words[f"table_starts {table}"] = key.rows
        sequences = min(key.rows, self._config.limits.chunks)
        words["state_pages"] = sequences * 2 * self._config.layout.state_pages
        words["row_adapters"] = 0
        if self._needs_row_adapters(key):
            rows = self._config.sites.shard.dp_groups * key.rows
            words["row_adapters"] = rows * _max_members(key) * 2
        return words | self._work_lists.capacity(key)

    def _place_lists(self, key: GraphKey) -> dict[str, _ListPlace]:
        places = {}
        offset = 0
        for name, words in self._capacity(key).items():
            start = self._lists_start + offset
            places[name] = _ListPlace(offset, self._buffer[start : start + words])
            offset += _aligned(words)
        return places


def host_only_batch(config: BackendConfig, adapters: Adapters, rows: int) -> Batch:
    """Build a batch of one sequence with any number of rows, and with no tensors.

    That is enough for the reference back end's linear layers, on which a vision tower runs.
    """
    key = GraphKeys(config.limits, padded=False).fit(rows, True, [adapters])
    zero = np.zeros(1, np.int32)
    spans = Spans(zero, zero + rows, zero, zero, zero, zero, *_number_mixes(config, [adapters]))
    empty = torch.empty(0)
    return Batch(key, spans, empty, empty, (), (), empty, empty, empty, empty, empty, {})


def _number_mixes(config: BackendConfig, adapters: Sequence[Adapters]) -> tuple[Ints, Ints]:
    """Number the distinct lists of adapters, and return `Spans.mix` and `Spans.members`."""
    mixes: dict[Adapters, int] = {}
    numbers = [mixes.setdefault(mix, len(mixes)) if mix else -1 for mix in adapters]
    page_units = config.layout.page_units
    listed = [
        (number, adapter.page * page_units, adapter.footprint.rank, 0)
        for mix, number in mixes.items()
        for adapter in mix
    ]
    members = np.array(listed, np.int32).reshape(-1, 4)
    members.view(np.float32)[:, 3] = [adapter.weight for mix in mixes for adapter in mix]
    return np.array(numbers, np.int32), members


def _max_members(key: GraphKey) -> int:
    return MAX_MIX if key.has_mixes_or_extras else 1


def _aligned(words: int) -> int:
    return ceil_div(words, _ALIGN_WORDS) * _ALIGN_WORDS
