"""Turns a step's final hidden states into the vectors that pooling requests ask for.

A *chunk* is the tokens of one sequence in one step, and a *slot* is that sequence's row in the
runner's state. A request's `Pooling` names a range of positions, and a chunk's *span* is the part
of the chunk within that range. A *task matrix* is the linear layer that a classifier or embedding
adapter puts on top. It lies in the adapter's pages of the *pool*, as float32 rows.

The number of launches does not grow with the number of requests or adapters, and nothing waits for
the device before `PendingVectors.read`. No sum runs over the rows of two requests, not even with a
weight of zero, so one request's NaN cannot reach another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from manylora.ops.backend import Backend
from manylora.ops.batch import expand_counts
from manylora.runner.transfers import download, upload
from manylora.spec.pages import ENTRY_WORDS, TASK_ROWS, UNIT
from manylora.spec.plan import Chunk, Resident, StepResult
from manylora.spec.pooling import Pooling

_WORDS_PER_UNIT = UNIT // 4  # a pool address counts units, and the pool's views count words
# One product takes several requests' vectors and the rows of all their task matrices. It is closed
# when a further request would take it past one of these sizes.
_MAX_MATRIX_ROWS = 4096
_MAX_PRODUCT_VALUES = 2**22


class _Span(NamedTuple):
    slot: int
    pooling: Pooling
    position: int  # of its first token
    size: int
    row: int  # of its first token, in the step's hidden states
    adapter: Resident | None  # if that has a task matrix

    @property
    def is_last(self) -> bool:
        return self.position + self.size == self.pooling.end

    @property
    def num_vectors(self) -> int:
        return self.size if self.pooling.reduction == "none" else 1


@dataclass
class _Product:
    """Some spans' vectors, times the stacked task matrices of their adapters if they have any."""

    first_vector: int
    num_vectors: int = 0
    num_columns: int = 0
    first_columns: dict[Resident, int] = field(default_factory=dict)  # of each adapter's outputs
    #: By slot, the rows and the columns of the product that are that request's result.
    parts: dict[int, tuple[slice, slice]] = field(default_factory=dict)

    def has_space_for(self, span: _Span) -> bool:
        if (span.adapter is None) != (self.num_columns == 0):
            return False
        columns = self.num_columns
        if span.adapter is not None and span.adapter not in self.first_columns:
            columns += span.adapter.footprint.task_outputs
        values = (self.num_vectors + span.num_vectors) * columns
        return columns <= _MAX_MATRIX_ROWS and values <= _MAX_PRODUCT_VALUES

    def add(self, span: _Span) -> None:
        rows = slice(self.num_vectors, self.num_vectors + span.num_vectors)
        self.num_vectors = rows.stop
        columns = slice(None)
        if span.adapter is not None:
            outputs = span.adapter.footprint.task_outputs
            if span.adapter not in self.first_columns:
                self.first_columns[span.adapter] = self.num_columns
                self.num_columns += outputs
            first = self.first_columns[span.adapter]
            columns = slice(first, first + outputs)
        self.parts[span.slot] = rows, columns


class PendingVectors(NamedTuple):
    """A product that is on its way to the host."""

    values: Tensor
    parts: dict[int, tuple[slice, slice]]

    def read(self, result: StepResult) -> None:
        """Give each request its part. Call it once the step has ended."""
        values = self.values.numpy()
        for slot, part in self.parts.items():
            vectors = values[part]
            result.pooled[slot] = vectors.tobytes()
            if not np.isfinite(vectors).all():
                result.broken.add(slot)


class Pooler:
    """Only rank 0 needs one: it has the hidden states of all rows, and every task matrix whole."""

    def __init__(self, ops: Backend, hidden_size: int) -> None:
        config = ops.config
        self._pool = ops.pool
        self._device = config.device
        self._hidden_size = hidden_size
        self._page_words = config.layout.page_bytes // 4
        # The word of an adapter's first page that has the address of its task matrix's row list.
        self._task_rows_word = config.sites.head.index * ENTRY_WORDS + TASK_ROWS
        # By slot, the sum or the maximum of the spans so far: [slots, hidden].
        self._so_far = torch.zeros(config.limits.sequences, hidden_size, device=config.device)

    def launch(self, placed: Sequence[tuple[Chunk, int]], hidden: Tensor) -> list[PendingVectors]:
        """Start computing the vectors that this step completes, and their copy to the host.

        `placed` has the step's chunks, each with its first row in `hidden`. The reduction "none"
        gives a vector for each token, and the others give one vector after the request's last span.
        """
        spans = list(_spans(placed))
        if not spans:
            return []
        for by_maximum in (False, True):
            reduced = [
                span
                for span in spans
                if span.pooling.reduction != "none"
                and (span.pooling.reduction == "max") == by_maximum
            ]
            if reduced:
                self._accumulate(reduced, hidden, by_maximum)

        pending: list[PendingVectors] = []
        spans.sort(key=lambda span: span.adapter is None)  # those with a matrix share products
        by_token = [span for span in spans if span.pooling.reduction == "none"]
        if by_token:
            rows, _ = _rows_and_positions(by_token)
            pending += self._project(by_token, hidden[upload(rows, self._device)].float())
        complete = [span for span in spans if span.pooling.reduction != "none" and span.is_last]
        if complete:
            slots = upload(np.array([span.slot for span in complete]), self._device)
            pending += self._project(complete, self._so_far[slots])
        return pending

    def _accumulate(self, spans: list[_Span], hidden: Tensor, by_maximum: bool) -> None:
        """Reduce each span's rows, and join the result to that of its sequence's earlier spans."""
        rows, positions = _rows_and_positions(spans)
        counts = np.array([span.size for span in spans])
        by_span = [
            counts.cumsum() - counts,
            [span.slot for span in spans],
            [span.position == span.pooling.start for span in spans],
        ]
        offsets, slots, is_first = upload(np.array(by_span), self._device)
        states = hidden[upload(rows, self._device)].float()  # [rows, hidden]
        indices = torch.arange(len(rows), device=self._device)
        # An embedding bag reduces runs of rows, each in a fixed order.
        if by_maximum:
            new = F.embedding_bag(indices, states, offsets, mode="max")
            joined = torch.maximum(new, self._so_far[slots])
        else:
            weights = upload(_weights(spans, positions), self._device)
            new = F.embedding_bag(indices, states, offsets, mode="sum", per_sample_weights=weights)
            joined = new + self._so_far[slots]
        # Before a sequence's first span, its slot holds what another has left there.
        self._so_far[slots] = torch.where(is_first.bool()[:, None], new, joined)

    def _project(self, spans: list[_Span], vectors: Tensor) -> Iterator[PendingVectors]:
        """Apply the task matrices to `vectors`, which has those of each span in turn."""
        products: list[_Product] = []
        first_vector = 0
        for span in spans:
            if not products or not products[-1].has_space_for(span):
                products.append(_Product(first_vector))
            products[-1].add(span)
            first_vector += span.num_vectors
        for product in products:
            values = vectors.narrow(0, product.first_vector, product.num_vectors)
            if product.first_columns:
                # Each vector meets the other adapters' matrices too. That is a small waste.
                values = F.linear(values, self._stacked_matrices(list(product.first_columns)))
            yield PendingVectors(download(values), product.parts)

    def _stacked_matrices(self, adapters: list[Resident]) -> Tensor:
        """Copy these adapters' task matrices out of the pool: [all their outputs, hidden]."""
        outputs = np.array([adapter.footprint.task_outputs for adapter in adapters])
        pages = np.array([adapter.page for adapter in adapters])
        owner, row = expand_counts(outputs)
        field_words = pages[owner] * self._page_words + self._task_rows_word
        fields, rows = upload(np.stack([field_words, row]), self._device)
        words = self._pool.words
        lists = words[fields].long()  # for each row, the address of its matrix's list of rows
        addresses = words[lists * _WORDS_PER_UNIT + rows]
        # `unfold` is a view whose row i is the values that start at address i.
        return words.view(torch.float32).unfold(0, self._hidden_size, _WORDS_PER_UNIT)[addresses]


def _spans(placed: Sequence[tuple[Chunk, int]]) -> Iterator[_Span]:
    for chunk, row in placed:
        if chunk.pooling is None:
            continue
        start = max(chunk.start, chunk.pooling.start)
        end = min(chunk.start + chunk.count, chunk.pooling.end)
        if start < end:
            with_matrix = [each for each in chunk.adapters if each.footprint.task_outputs]
            # An adapter with a task matrix is never combined with others in one request.
            adapter = with_matrix[0] if with_matrix else None
            first_row = row + start - chunk.start
            yield _Span(chunk.slot, chunk.pooling, start, end - start, first_row, adapter)


def _rows_and_positions(spans: list[_Span]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For every token of these spans, its row in the step and its position in its sequence."""
    counts, rows, positions = np.array([(s.size, s.row, s.position) for s in spans]).T
    span, offset = expand_counts(counts)
    return rows[span] + offset, positions[span] + offset


def _weights(spans: list[_Span], positions: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each token's factor in its request's sum. Those of a mean add up to 1 over all its spans."""
    counts = [span.size for span in spans]
    divisors = np.repeat([_divisor(span.pooling) for span in spans], counts)
    by_position = np.repeat([span.pooling.reduction == "weightedmean" for span in spans], counts)
    return (np.where(by_position, positions + 1, 1) / divisors).astype(np.float32)


def _divisor(pooling: Pooling) -> float:
    count = pooling.end - pooling.start
    if pooling.reduction == "weightedmean":  # the token at position p has the weight p + 1
        return count * (pooling.start + 1 + pooling.end) / 2
    if pooling.reduction == "mean_sqrt_len_tokens":
        return count**0.5
    return count
