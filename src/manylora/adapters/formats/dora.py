"""DoRA scales the weights of each output to a trained magnitude.

That factor, the *gain*, does not depend on the input, so it is computed once, at load.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from manylora.adapters.canonical import Lora, Rows
from manylora.adapters.formats.replaced import PIECE_ROWS
from manylora.spec.model.names import EMBEDDING


def gain(path: str, magnitude: Tensor, lora: Lora, base: Tensor, rows: Rows | None) -> Tensor:
    """Return `magnitude` over the norm of each output's weights in `W + s B A`, in float32.

    W is `base`, with the token rows that the adapter replaces or adds (`rows`) put in. It is
    [outputs, inputs], except for the embedding's, which is [inputs, outputs].
    """
    a = lora.a.float()  # [rank, inputs]
    b = lora.scale * lora.b.float()  # [rank, outputs]
    if path == EMBEDDING:  # each output is a column, so its norm runs down the vocabulary
        squares = torch.zeros(len(magnitude))
        for tokens, piece in _pieces(base, rows, a.shape[1]):
            squares += piece.addmm_(a[:, tokens].T, b).square_().sum(0)
    else:  # |w + b A|² = |w|² + b (2 A w + A Aᵀ b), which never forms the full product B A
        squares = torch.empty(len(magnitude))
        gram = a @ a.T  # [rank, rank]
        for outputs, piece in _pieces(base, rows, len(magnitude)):
            lora_terms = (b[:, outputs] * (2 * a @ piece.T + gram @ b[:, outputs])).sum(0)
            squares[outputs] = piece.square_().sum(1) + lora_terms
    # Padding rows of a head are all zero, and give zero at any gain.
    return torch.where(squares <= 0, 1.0, magnitude / squares.sqrt())


def _pieces(base: Tensor, rows: Rows | None, length: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield runs of W's first `length` rows in float32. Each overwrites the one before."""
    buffer = torch.empty(min(PIECE_ROWS, length), base.shape[1])
    for start in range(0, length, PIECE_ROWS):
        run = slice(start, min(start + PIECE_ROWS, length))
        piece = buffer[: run.stop - start]
        piece[: len(base[run])] = base[run]  # tokens past the base's are all among `rows`
        if rows:
            inside = (rows.ids >= start) & (rows.ids < run.stop)
            piece[rows.ids[inside] - start] = rows.values[inside].float()
        yield run, piece
