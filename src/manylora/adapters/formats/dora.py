"""DoRA scales each output to a trained magnitude. That factor does not depend on the input."""

from collections.abc import Iterator

import torch
from torch import Tensor

from manylora.adapters.canonical import Lora, Rows
from manylora.adapters.formats.replaced import PIECE_ROWS
from manylora.spec.sites import EMBEDDING


def gain(path: str, magnitude: Tensor, lora: Lora, base: Tensor, rows: Rows | None) -> Tensor:
    """`magnitude` over the norm of each output's weights in `W + s B A`, in float32."""
    a, b = lora.a.float(), lora.scale * lora.b.float()
    if path == EMBEDDING:  # its outputs are the columns, so each norm runs down the vocabulary
        squares = torch.zeros(len(magnitude))
        for run, piece in _pieces(base, rows, a.shape[1]):
            squares += piece.addmm_(a[:, run].T, b).square_().sum(0)
    else:  # |w + b A|² = |w|² + b (2 A w + A Aᵀ b), which is thin throughout
        squares, gram = torch.empty(len(magnitude)), a @ a.T
        for run, piece in _pieces(base, rows, len(magnitude)):
            mixed = (b[:, run] * (2 * a @ piece.T + gram @ b[:, run])).sum(0)
            squares[run] = piece.square_().sum(1) + mixed
    # Padding rows of a head are all zero, and give zero at any gain.
    return torch.where(squares <= 0, 1.0, magnitude / squares.sqrt())


def _pieces(base: Tensor, rows: Rows | None, length: int) -> Iterator[tuple[slice, Tensor]]:
    """The matrix with the adapter's own rows in it. Each piece overwrites the one before."""
    room = torch.empty(min(PIECE_ROWS, length), base.shape[1])
    for start in range(0, length, PIECE_ROWS):
        run = slice(start, min(start + PIECE_ROWS, length))
        piece = room[: run.stop - start]
        piece[: len(base[run])] = base[run]
        if rows:
            inside = (rows.ids >= start) & (rows.ids < run.stop)
            piece[rows.ids[inside] - start] = rows.values[inside].float()
        yield run, piece
