"""The lists that divide a step's attention and LoRA into tasks.

    query_tiles   (row, size, position, sequence): a few rows of one sequence
    lora_tiles    (adapter, row, size, bits of its weight): a few rows with one adapter

Both have a record for each row of the step, of which those not needed have size 0. Tasks of one
launch must not write the same rows, so `lora_tiles` is one such list for each place in a mix of
adapters: all first members, then all second members, and so on.

A *mix* is the weighted adapters, or *members*, that one sequence uses; most have one. A *span* is
one sequence's rows, and a *segment* is neighbouring spans' rows with one member of their mix.
"""

from collections.abc import Sequence

import numpy as np

from manylora.ops.batch import Batch, GraphKey, Ints, Spans
from manylora.ops.cpu.kernels.arguments import RECORD_WORDS
from manylora.ops.cpu.kernels.attention import QUERY_TILE_ROWS
from manylora.ops.cpu.kernels.lora import LORA_TILE_ROWS
from manylora.ops.interfaces import WorkLists
from manylora.spec.messages import MAX_MIX


class CpuWorkLists(WorkLists):
    def capacity(self, key: GraphKey) -> dict[str, int]:
        words = RECORD_WORDS * key.rows
        lora_lists = 0
        if key.has_adapters:
            # Only mixes need several lists, but the key has one flag for them and for an adapter's
            # extras, such as DoRA's gains.
            lora_lists = MAX_MIX if key.has_mixes_or_extras else 1
        return {"query_tiles": words, "lora_tiles": words * lora_lists}

    def build(self, key: GraphKey, spans: Spans) -> dict[str, Ints]:
        # A sequence's last rows see the most keys. They come first, so that threads end together.
        query_tiles = [
            (row + skipped, min(QUERY_TILE_ROWS, size - skipped), start + skipped, sequence)
            for row, size, start, sequence in spans.runs().tolist()
            for skipped in reversed(range(0, size, QUERY_TILE_ROWS))
        ]
        lists = {"query_tiles": _padded(query_tiles, key.rows)}
        if key.has_adapters:
            by_member: list[list[tuple[int, ...]]] = [[] for _ in range(largest_mix(spans))]
            segments = np.transpose(spans.segments()).tolist()
            for adapter, _, weight, member, row, size, *_ in segments:
                by_member[member] += [
                    (adapter, row + skipped, min(LORA_TILE_ROWS, size - skipped), weight)
                    for skipped in range(0, size, LORA_TILE_ROWS)
                ]
            lists["lora_tiles"] = np.concatenate([_padded(tiles, key.rows) for tiles in by_member])
        return lists


def largest_mix(spans: Spans) -> int:
    """Return the most adapters that one sequence of the step has, and at least 1."""
    return int(np.bincount(spans.members[:, 0], minlength=1).max(initial=1))


def max_tiles(batch: Batch, tile_rows: int) -> int:
    """Return a bound on the records in use in a list of tiles of at most `tile_rows` rows.

    The attention and LoRA launches make tasks for only so many records, and not for the padding.
    """
    # Each sequence's first row starts a tile, and so does at most one in `tile_rows` of the rest.
    sequences = len(batch.spans.row)
    return sequences + (batch.key.rows - sequences) // tile_rows


def _padded(records: Sequence[tuple[int, ...]], count: int) -> Ints:
    """Return the records as a flat array, followed by zeros up to `count` records."""
    padded = np.zeros((count, RECORD_WORDS), np.int32)
    padded[: len(records)] = np.reshape(records, (-1, RECORD_WORDS))
    return padded.ravel()
