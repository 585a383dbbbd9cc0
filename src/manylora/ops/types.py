"""What ops take and return."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from manylora.spec.sites import Site

Ints = NDArray[np.int32]

# The fields of a row's record for `Ops.sample`: three float32, then int32.
TEMPERATURE, TOP_P, MIN_P, TOP_K, KEY_LOW, KEY_HIGH = range(6)
CHOICE_WORDS = 6


class Shape(NamedTuple):
    """All that a step's kernel launches depend on, and so the key of its CUDA graph."""

    rows: int  # padding included
    adapted: bool  # some token has an adapter
    prefill: bool  # some sequence has several tokens


class Spans(NamedTuple):
    """Each sequence's run of rows, on the host.

    Runs of one token come first. Within both kinds, an adapter's runs are neighbours and those
    without one come last.
    """

    row: Ints
    size: Ints
    start: Ints  # the tokens that the sequence has before this run
    table: Ints  # where its pages start in `Batch.pages`
    adapter: Ints  # the address of the adapter's directory, or -1
    rank: Ints

    def segments(self) -> Ints:
        """Neighbours of one kind and one adapter, joined: [(adapter, row, size, rank, prefill)]."""
        prefill = self.size > 1
        changes = (self.adapter[1:] != self.adapter[:-1]) | (prefill[1:] != prefill[:-1])
        first = np.flatnonzero(np.concatenate(([True], changes))[: len(self.row)])
        sizes = np.add.reduceat(self.size, first)
        joined = (self.adapter[first], self.row[first], sizes, self.rank[first], prefill[first])
        return np.stack(joined, 1).astype(np.int32)[self.adapter[first] >= 0]


@dataclass(frozen=True)
class Batch:
    """One step. Code that a graph captures reads its tensors and its shape, never its spans."""

    shape: Shape
    spans: Spans
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], each token's row in the rotary table
    cells: Tensor  # [rows], its place in the cache as page * 16 + offset; -1 for padding
    pages: Tensor  # all sequences' page numbers
    work: dict[str, Tensor]  # the lists from `Ops.work`


@dataclass(frozen=True)
class Pending:
    """A projection's output. The op that reads it next adds the adapters' terms and the bias."""

    base: Tensor  # [rows, outputs]
    site: Site
    batch: Batch
    bias: Tensor | None = None
    delta: Tensor | None = None  # the terms of the first rows
    low: Tensor | None = None  # x @ A.T of the other rows, still to be multiplied by B


@dataclass(frozen=True)
class Rotation:
    """What happens to queries and keys between their projection and attention."""

    table: Tensor  # [positions, cos or sin, pairs], float32
    interleaved: bool
    norms: Tensor | None = None  # [query or key, head_dim], the weights of an RMSNorm before it
    eps: float = 0.0
