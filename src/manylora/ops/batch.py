"""What the ops know about one step.

A *row* is one token of the step. A *mix* is the list of adapters that a sequence uses, each with a
weight; most have one *member*. An adapter's *extras* are all that it has besides A and B: DoRA's
gains, biases, norm weights, and replaced rows of the embedding or the LM head. An adapter is named
by its *address*: where it starts in the *pool*, the paged device memory that also holds KV.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]


class GraphKey(NamedTuple):
    """All that a step's kernel launches depend on, and so the key of its CUDA graph."""

    rows: int  # padding included
    has_adapters: bool  # some row has an adapter
    has_prefill: bool  # some sequence has several rows
    has_mixes_or_extras: bool = False  # some row has several adapters, or one with extras
    has_drafts: bool = False  # some row is a guessed token; never together with `has_prefill`
    # Whether routers and routed experts get LoRA terms, which most adapters have none for. It is
    # always true together with `has_mixes_or_extras`.
    has_expert_adapters: bool = False


class Segments(NamedTuple):
    """Runs of rows that get one adapter's LoRA term, in row order. Each field is [segments].

    A mix has one segment for each member. These are neighbours, and have the same rows.
    """

    adapter: Ints  # its address
    rank: Ints  # its largest in any linear layer
    weight: Ints  # the bits of a float32
    member: Ints  # its place in the mix
    row: Ints  # the first
    size: Ints
    is_prefill: NDArray[Any]  # whether the rows belong to sequences with several rows
    mix_size: NDArray[Any]


class Spans(NamedTuple):
    """Each sequence's run of rows, on the host. All fields but the last are [sequences].

    Kernels rely on this *row order*:

    1. Sequences with one row (decode) come before those with several (prefill).
    2. Within both kinds, sequences with the same mix are neighbours, and those without any adapter
       come last. So the decode rows with adapters are exactly the first rows of the batch.
    3. Within a mix, decode rows that start with the same cached tokens are neighbours.
    4. Padding rows follow the last sequence, and belong to no span.

    A *draft*, a token that is guessed to follow a decode row, counts as a sequence of one row. It
    comes directly after the row that it follows, and reads the KV and the state that this writes.
    """

    row: Ints  # the first
    size: Ints
    start: Ints  # the first row's position: how many tokens the sequence already has in the cache
    sequence: Ints  # its index in each of `Batch.table_starts`, and in `Batch.state_pages`
    draft: Ints  # 1 for a sequence's first draft, 2 for its second and so on; otherwise 0
    shared: Ints  # for a decode row, how many first tokens lie in the previous sequence's pages
    mix: Ints  # a number for its list of adapters, or -1
    members: Ints  # [members, (mix, address, rank, bits of the float32 weight)], sorted by mix

    def runs(self) -> Ints:
        """Return the first four fields as [sequences, (row, size, start, sequence)].

        Attention and recurrent ops loop over these, or cut them into their kernels' tiles.
        """
        return np.array((self.row, self.size, self.start, self.sequence)).T

    def segments(self) -> Segments:
        """Join neighbouring spans of one kind and one mix, and list each run for each member."""
        is_prefill = self.size > 1
        differs = (self.mix[1:] != self.mix[:-1]) | (is_prefill[1:] != is_prefill[:-1])
        starts_run = np.concatenate(([True], differs))[: len(self.row)]  # the batch may be empty
        first_span = np.flatnonzero(starts_run)  # [runs]
        run_sizes = np.add.reduceat(self.size, first_span)

        run_mixes = self.mix[first_span]
        first_member = np.searchsorted(self.members[:, 0], run_mixes)
        mix_sizes = np.searchsorted(self.members[:, 0], run_mixes + 1) - first_member
        run, member = expand_counts(mix_sizes)  # a run without adapters drops out here
        _, adapter, rank, weight = self.members[first_member[run] + member].T
        span = first_span[run]
        return Segments(
            adapter=adapter,
            rank=rank,
            weight=weight,
            member=member,
            row=self.row[span],
            size=run_sizes[run],
            is_prefill=is_prefill[span],
            mix_size=mix_sizes[run],
        )


def expand_counts(counts: NDArray[Any]) -> tuple[Ints, Ints]:
    """Give parent i `counts[i]` children, and return each child's parent and its index in it.

    For [2, 0, 1] that is [0, 0, 2] and [0, 1, 0].
    """
    parent = np.arange(len(counts), dtype=np.int32).repeat(counts)
    first_child = (counts.cumsum() - counts).astype(np.int32)
    return parent, np.arange(len(parent), dtype=np.int32) - first_child[parent]


@dataclass(frozen=True)
class Batch:
    """One step's metadata, which all layers share. `runner/batches.py` builds it.

    Lifetime: every tensor is an int32 view of one device buffer, which the next batch overwrites
    (in stream order, so launched kernels are safe). Ops only read them.

    CUDA graphs: for a given `key`, each tensor always has the same address and shape. Code that a
    graph captures may branch on `key` and pass the tensors to kernels. It must not read `spans`,
    or a tensor's values on the host, since it is captured once with an empty batch.

    Rows are in the order that `Spans` describes. Padding rows go through all layers, where they
    may come to hold anything, NaN too. An op must keep that out of other rows and of the cache.

    The LM head gets a batch with one decode span for each row. In it only `key`, `spans`,
    `extras_adapters` and the work lists for LoRA are valid. A vision tower's has the first two.
    """

    key: GraphKey
    spans: Spans
    tokens: Tensor  # [rows]; `~slot` stands for a sequence's last token, still on the device
    positions: Tensor  # [rows], each token's row in the rotary table
    # The next two have a tensor for each block table. A layer uses number `LayerCache.table`.
    slot_mappings: tuple[Tensor, ...]  # [rows], page * 16 + offset in the cache; -1 for padding
    # [sequences]. Block b of sequence s is in the page `block_tables[table_starts[s] + b]`. Blocks
    # that have left a layer's window are not listed, and their entries must not be read.
    table_starts: tuple[Tensor, ...]
    block_tables: Tensor  # the page numbers of all tables of all sequences, flat
    # [sequences, source or destination, pages]: where recurrent layers read each sequence's state,
    # and where they write it. The entries past this step's sequences hold anything.
    state_pages: Tensor
    # [rows], the address of the row's adapter if that has extras, or -1. The members of a mix
    # never have extras. Valid only if `key.has_mixes_or_extras`.
    extras_adapters: Tensor
    # [rows, members of a mix, (address or -1, bits of the float32 weight)]. Empty unless the step
    # may have LoRA on routed experts or in MLA, which goes row by row.
    row_adapters: Tensor
    # The same for the rows of all ranks under data-parallel attention, as the experts see them.
    gathered_row_adapters: Tensor
    work_lists: dict[str, Tensor]  # from the back end's `WorkLists`; only its own ops read them
    # [rows, layers, width], in a model with per-layer embeddings. The decoder computes and adds it.
    per_layer_inputs: Tensor | None = None
    # Each is [rows, hidden]: what a vision tower adds to the hidden states after one of the first
    # layers (DeepStack), with zeros in the rows of text. The image encoder puts them here.
    deepstack_features: tuple[Tensor, ...] = ()
    # [rows], in a model whose images attend in both directions: how many rows of the same image
    # follow each row. It is 0 in the rows of text. The image encoder puts it here.
    lookahead: Tensor | None = None
