"""Gathers adapters' weights from the pool into ordinary tensors.

`spec/pages.py` defines the format. An adapter's *directory* has an entry for each site (a linear
layer) and norm. An entry lists the addresses of the rows of A and of B.T, and points at the
adapter's *extras* there: gains, biases, norm weights and replaced rows. Anything as long as the
vocabulary is stored in *pieces*.

The *pool* is the paged device memory, and an *address* counts UNIT bytes from its start. A site's
*slices* are the modules fused in it, such as q, k and v.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from manylora.ops.batch import Batch, Ints
from manylora.ops.config import BackendConfig
from manylora.ops.pool import DevicePool
from manylora.spec.model.shards import Site
from manylora.spec.pages import (
    A_ROWS,
    B_ROWS,
    ENTRY_WORDS,
    EXPERT_BOUNDS,
    GAINS,
    RANK_BOUNDS,
    SCALES,
    UNIT,
    ceil_div,
)


class DirectoryReader:
    def __init__(self, config: BackendConfig, pool: DevicePool) -> None:
        self._pool = pool
        self._piece = config.layout.piece
        self._weights_per_unit = UNIT // config.dtype.itemsize

    def words(self, address: int, skip: int, count: int) -> Tensor:
        """Return `count` int32 words that start `skip` words after a pool address."""
        start = address * UNIT // 4 + skip
        return self._pool.words[start : start + count]

    def entry(self, adapter: int, index: int) -> list[int]:
        """Return the fields of one entry of the directory at the address `adapter`."""
        return self.words(adapter, index * ENTRY_WORDS, ENTRY_WORDS).tolist()

    def gather(self, addresses: Tensor, width: int) -> Tensor:
        """Copy the rows of weights that start at these pool addresses: [addresses, width]."""
        # `unfold` is a view whose row i is the `width` weights that start at address i.
        return self._pool.weights.unfold(0, width, self._weights_per_unit)[addresses]

    def rank_rows(
        self, list_address: int, total_rank: int, ranks: slice, width: int, in_pieces: bool
    ) -> Tensor:
        """Copy some rows of A or B.T, [ranks, width], given their list, [pieces, total_rank].

        `total_rank` is the sum of the ranks of the site's slices. `in_pieces` is for rows as long
        as the vocabulary: the embedding's A and the LM head's B.T.
        """
        piece = self._piece if in_pieces else width
        pieces = []
        for index, start in enumerate(range(0, width, piece)):
            addresses = self.words(list_address, index * total_rank, total_rank)[ranks]
            pieces.append(self.gather(addresses, min(piece, width - start)))
        return torch.cat(pieces, 1)

    def factors(self, adapter: int, site: Site, index: int) -> tuple[Tensor, Tensor] | None:
        """Return the scaled A, [rank, inputs], and B.T, [rank, outputs]; or None at rank 0.

        At a site of experts, `index` is `expert * slices + slice`. Other sites must have one slice.
        """
        entry = self.entry(adapter, site.index)
        if entry[EXPERT_BOUNDS] >= 0:
            start, stop = self.words(entry[EXPERT_BOUNDS], index, 2).tolist()
        else:
            start, stop = entry[RANK_BOUNDS : RANK_BOUNDS + 2]
        rank = stop - start
        if not rank:
            return None
        a = self.gather(self.words(entry[A_ROWS], start, rank), len(site.inputs))
        outputs = len(site.slices[0].outputs)  # an expert's slices are equally wide
        b = self.gather(self.words(entry[B_ROWS], start, rank), outputs)
        scales = self.words(entry[SCALES], start, rank).view(torch.float32)
        return a * scales[:, None], b

    def extras(
        self, batch: Batch, index: int, field: int, width: int, in_pieces: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield each run of rows whose adapter has a vector in this field of entry `index`.

        With the rows comes the vector, [width], as int32 words.
        """
        if not batch.key.has_mixes_or_extras:
            return
        segments = batch.spans.segments()
        piece = self._piece if in_pieces else width
        runs = np.stack([segments.adapter, segments.row, segments.size], 1)
        for adapter, row, size in runs.tolist():
            list_address = int(self.words(adapter, index * ENTRY_WORDS + field, 1))
            if list_address < 0:
                continue
            piece_addresses = self.words(list_address, 0, ceil_div(width, piece)).tolist()
            pieces = [
                self.words(address, 0, min(piece, width - number * piece))
                for number, address in enumerate(piece_addresses)
            ]
            yield slice(row, row + size), torch.cat(pieces)

    def norm_weights(self, weight: Tensor, index: int, batch: Batch) -> Tensor:
        """Return each row's weight for a norm, its adapter's or the base's: [rows or 1, width]."""
        replacements = list(self.extras(batch, index, GAINS, len(weight)))
        if not replacements:
            return weight[None]
        weights = weight.float().repeat(batch.key.rows, 1)
        for rows, bits in replacements:
            weights[rows] = bits.view(torch.float32)
        return weights


def rows_by_adapter(row_adapters: Ints) -> Iterator[tuple[int, list[int], Tensor]]:
    """Yield each adapter in `Batch.row_adapters`, its rows, and its weight in each: [rows, 1]."""
    addresses = row_adapters[..., 0]
    weight_bits = row_adapters[..., 1]
    for adapter in np.unique(addresses).tolist():
        if adapter >= 0:
            uses = addresses == adapter  # [rows, members of a mix]
            weights = torch.from_numpy(weight_bits[uses].view(np.float32))
            yield adapter, uses.nonzero()[0].tolist(), weights[:, None]
