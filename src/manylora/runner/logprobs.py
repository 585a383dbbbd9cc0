"""Computes the log-probabilities that requests ask for, and carries them to the host."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.runner.transfers import download, upload
from manylora.spec.messages import Logprob

_FLOOR = -9999.0  # stands for minus infinity, which JSON does not have
_NUMBER_BYTES = 4  # of a packed id or value


class LogprobsWanted(NamedTuple):
    """What one row reports besides its own token's log-probability."""

    top: int  # how many of the likeliest tokens
    listed: Sequence[int]  # and these token ids


class PendingLogprobs:
    """Making one launches the work. `read` may be called once the step has ended.

    A row's columns are its own token, the likeliest tokens, and the listed ones. Every row has as
    many of each as the row that asks for most.
    """

    def __init__(
        self, logits: Iterable[Tensor], tokens: Tensor, wanted: Sequence[LogprobsWanted]
    ) -> None:
        """`logits` yields the rows' logits some rows at a time. `tokens` is [rows]."""
        most_top = max(row.top for row in wanted)
        most_listed = max(len(row.listed) for row in wanted)
        first_listed = 1 + most_top
        columns = np.zeros((len(wanted), first_listed + most_listed), np.int64)
        for number, row in enumerate(wanted):
            if row.listed:
                columns[number, first_listed : first_listed + len(row.listed)] = row.listed

        # The results are allocated first. On a CPU, a small tensor that outlived a piece of the
        # logits would keep that piece's memory from being reused.
        ids = upload(columns, tokens.device)
        ids[:, 0] = tokens
        values = ids.float()
        ranks = torch.ones_like(ids[:, 0])

        start = 0
        top = most_top
        for piece in logits:
            rows = slice(start, start + len(piece))
            start = rows.stop
            top = min(most_top, piece.shape[1])  # a toy vocabulary may have fewer
            logprobs = piece.log_softmax(1, dtype=torch.float32)
            ids[rows, 1 : 1 + top] = logprobs.topk(top).indices
            values[rows] = logprobs.gather(1, ids[rows])
            ranks[rows] += (logprobs > values[rows, :1]).sum(1, dtype=torch.int32)

        self._wanted = wanted
        self._top = top
        self._ids = download(ids[:, :first_listed].contiguous())  # [rows, 1 + top]
        self._values = download(values.clamp(_FLOOR))  # [rows, 1 + top + listed]
        self._ranks = download(ranks)

    @property
    def has_nan(self) -> bool:
        """Whether some logits were broken, in which case the runner has the request fail."""
        return bool(self._values.isnan().any())

    def read(self) -> list[Logprob]:
        ids = self._ids.int().numpy()
        values = self._values.numpy()
        ranks = self._ranks.tolist()
        first_listed = ids.shape[1]
        # Equally likely tokens, which are common in 16 bits, are listed by id. Torch's order of
        # them follows from the batch's shape.
        likeliest = slice(1, 1 + self._top)
        order = np.lexsort((ids[:, likeliest], -values[:, likeliest]))
        ids[:, likeliest] = np.take_along_axis(ids[:, likeliest], order, 1)
        rows = zip(
            self._wanted,
            values[:, 0].tolist(),
            ranks,
            _row_bytes(ids[:, likeliest]),
            _row_bytes(values[:, likeliest]),
            _row_bytes(values[:, first_listed:]),
            strict=True,
        )
        return [
            Logprob(
                value=value,
                packed_top_ids=top_ids[: _NUMBER_BYTES * wanted.top],
                packed_top_values=top_values[: _NUMBER_BYTES * wanted.top],
                rank=rank,
                packed_listed=listed[: _NUMBER_BYTES * len(wanted.listed)],
            )
            for wanted, value, rank, top_ids, top_values, listed in rows
        ]


def _row_bytes(table: NDArray[np.generic]) -> list[bytes]:
    """The bytes of each row. Slicing bytes takes a fraction of the time of indexing an array."""
    packed = table.tobytes()
    size = _NUMBER_BYTES * table.shape[1]
    return [packed[row * size : (row + 1) * size] for row in range(len(table))]
