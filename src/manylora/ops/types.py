"""What ops take and return."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from manylora.ops.quantized import Rounding
from manylora.spec.shards import Site

Ints = NDArray[np.int32]

# The fields of a row's record for `Ops.sample`: three float32, then int32.
TEMPERATURE, TOP_P, MIN_P, TOP_K, KEY_LOW, KEY_HIGH = range(6)
CHOICE_WORDS = 6
#: With these a and b, GELU with tanh is x * sigmoid(x * (a + b * x * x)).
GELU = (8 / math.pi) ** 0.5, 0.044715 * (8 / math.pi) ** 0.5


class Shape(NamedTuple):
    """All that a step's kernel launches depend on, and so the key of its CUDA graph."""

    rows: int  # padding included
    adapted: bool  # some token has an adapter
    prefill: bool  # some sequence has several tokens
    special: bool = False  # some token has a mix, or an adapter with more than A and B


class Segments(NamedTuple):
    """Runs of rows that get one adapter's term. The members of a mix have the same rows."""

    adapter: Ints  # the address of its directory
    rank: Ints
    weight: Ints  # the bits of a float32
    member: Ints  # its place in the mix
    row: Ints
    size: Ints
    prefill: NDArray[Any]
    members: NDArray[Any]


class Spans(NamedTuple):
    """Each sequence's run of rows, on the host.

    Runs of one token come first. Within both kinds, runs of the same adapters are neighbours and
    those without any come last.
    """

    row: Ints
    size: Ints
    start: Ints  # the tokens that the sequence has before this run
    sequence: Ints  # its index in each of `Batch.table_starts`
    group: Ints  # a number for its list of adapters, or -1
    members: Ints  # [(group, adapter's address, rank, bits of its float32 weight)], by group

    def segments(self) -> Segments:
        """Neighbours of one kind and one group are joined, and listed once for each member."""
        prefill = self.size > 1
        changes = (self.group[1:] != self.group[:-1]) | (prefill[1:] != prefill[:-1])
        first = np.flatnonzero(np.concatenate(([True], changes))[: len(self.row)])
        sizes = np.add.reduceat(self.size, first)
        start, end = (np.searchsorted(self.members[:, 0], self.group[first] + i) for i in (0, 1))
        owner, member = spread(end - start)
        _, adapter, rank, weight = self.members[start[owner] + member].T
        joined: tuple[NDArray[Any], ...] = (self.row[first], sizes, prefill[first], end - start)
        return Segments(adapter, rank, weight, member, *(each[owner] for each in joined))


def spread(counts: NDArray[Any]) -> tuple[Ints, Ints]:
    """For [2, 1]: the owners [0, 0, 1], and the indices [0, 1, 0] within them."""
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owner, np.arange(len(owner), dtype=np.int32) - (counts.cumsum() - counts)[owner]


@dataclass(frozen=True)
class Batch:
    """One step. Code that a graph captures reads its tensors and its shape, never its spans."""

    shape: Shape
    spans: Spans
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], each token's row in the rotary table
    # These two have a tensor for each block table; a layer's `LayerCache` says which is its own.
    slot_mappings: tuple[Tensor, ...]  # [rows], page * 16 + offset in the cache; -1 for padding
    # [sequences]. Block b of sequence s is in the page `pages[table_starts[s] + b]`. Blocks that
    # have left a layer's window are not listed, and their entries must not be read.
    table_starts: tuple[Tensor, ...]
    owners: Tensor  # [rows], the address of its special adapter, or -1; in special steps only
    # For experts and latent attention, in adapted steps: [rows, members of a mix, (address or -1,
    # bits of its weight)]. `everyone` has all attention groups' rows, and `members` ours.
    members: Tensor
    everyone: Tensor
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
    own: bool = False  # whether adapters' gains and shifts are still to be applied
    whole: bool = False  # whether it has been summed over the ranks already


@dataclass(frozen=True)
class Routes:
    """Where each row goes."""

    experts: Tensor  # [rows, per token], int32; -1 for padding
    weights: Tensor  # likewise, float32
    of: int  # how many experts there are
    lists: Any = None  # each of this rank's experts' pairs, from `Ops.sort`


class Rounded(NamedTuple):
    """A product's inputs in FP8."""

    codes: Tensor  # [rows, inputs]
    scales: Tensor  # [rows, groups], float32
    how: Rounding


class Activation(NamedTuple):
    """A projection's input. Adapters read the value, and the base weight perhaps its copy."""

    value: Tensor
    rounded: Rounded | None = None


@dataclass(frozen=True)
class Rotation:
    """What happens to queries and keys between their projection and attention."""

    table: Tensor  # [positions, cos or sin, pairs], float32
    interleaved: bool
    norms: Tensor | None = None  # [query or key, head_dim], the weights of an RMSNorm before it
    eps: float = 0.0
    entry: int = 0  # of the query's norm in adapters' directories; the key's is the next
