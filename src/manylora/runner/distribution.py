"""Rebuilds the distribution that a token was drawn from, for the requests that ask to see it.

The sampling op draws a token without ever forming that distribution. A trainer needs it for its
importance ratios: as *processed* log-probabilities, and as the *sampling mask*, which is the tokens
that top-k, top-p and min-p have kept.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.runner.transfers import download, upload
from manylora.spec.sampling import Sampling

_SORT_ROWS = 32  # sorted at once, since a sort takes several times the memory of its input
_MASS_SCALE = 2.0**40  # of the likeliest token; int64 holds the sum of eight million such


def processed_logits(logits: Tensor, tokens: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Apply each row's temperature, and set what its filters drop to minus infinity.

    `logits` have had their bias, penalties and grammar mask, and `tokens` were drawn from them. A
    greedy row has no temperature and no filters, so it stays as it is.
    """
    vocab = logits.shape[1]
    settings = np.array([_settings(sampling, vocab) for sampling in samplings], np.float32)
    device_settings = upload(settings, logits.device)
    temperature = device_settings[:, :1]
    x = logits.float()
    x = (x - x.amax(1, keepdim=True)) / temperature
    for first in range(0, len(x), _SORT_ROWS):
        rows = slice(first, first + _SORT_ROWS)
        _, top_k, top_p, _ = settings[rows].T
        is_filtered = (top_k < vocab) | (top_p < 1)
        width = int(top_k[is_filtered].max(initial=0))
        lowest = _lowest_kept(x[rows], device_settings[rows], width)
        # The sampling op adds up in another order. At the very edge of top-p, its choice counts.
        lowest = lowest.minimum(x[rows].gather(1, tokens[rows, None].long()))
        x[rows].masked_fill_(x[rows] < lowest, -torch.inf)
    return x


def _settings(sampling: Sampling, vocab: int) -> tuple[float, int, float, float]:
    """The temperature, top-k, top-p and min-p. A top-k that is off keeps the whole vocabulary."""
    if sampling.is_greedy:
        return 1, vocab, 1, 0
    top_k = min(sampling.top_k, vocab) if sampling.top_k > 0 else vocab
    return sampling.temperature, top_k, sampling.top_p, sampling.min_p


def _lowest_kept(x: Tensor, settings: Tensor, width: int) -> Tensor:
    """The lowest value of each row that all filters keep: [rows, 1]. Each row's highest is 0.

    Top-k and top-p keep no more than `width` tokens of any row, apart from ties.
    """
    _, top_k, top_p, min_p = settings.T[..., None]  # each [rows, 1]
    if width == 0:
        return min_p.log()
    highest = x.topk(width).values  # [rows, width], in descending order
    kth_highest = highest.gather(1, top_k.long().clamp(max=width) - 1)
    by_top_k = kth_highest.where(top_k < x.shape[1], -torch.inf)

    total_mass = _mass(x).where(x >= by_top_k, 0).sum(1, keepdim=True)
    mass = _mass(highest)
    likelier_mass = mass.cumsum(1) - mass
    # The likeliest token is always in the nucleus, even at a top-p of 0.
    nucleus_size = (likelier_mass < top_p * total_mass).sum(1, keepdim=True).clamp(min=1)
    by_top_p = highest.gather(1, nucleus_size - 1).where(top_p < 1, -torch.inf)
    return by_top_k.maximum(by_top_p).maximum(min_p.log())


def _mass(x: Tensor) -> Tensor:
    """Return `exp(x)` scaled to integers, whose sum is the same in any order.

    Torch chooses the order of a sum by the tensor's shape. With floats, the edge of a row's top-p
    could therefore depend on the other rows of its batch.
    """
    return (x.exp() * _MASS_SCALE).long()


class PendingMasks:
    """The sampling masks of the rows that `processed_logits` returned, on their way to the host.

    Making one launches the work, and `read` may be called once the step has ended. The host does
    not know yet how many tokens a mask has, so it gets a bit for each token.
    """

    def __init__(self, processed: Tensor) -> None:
        is_kept = F.pad(processed > -torch.inf, (0, -processed.shape[1] % 8))
        shifts = torch.arange(8, dtype=torch.uint8, device=processed.device)
        bits = is_kept.view(torch.uint8).unflatten(1, (-1, 8)) << shifts
        self._bits = download(bits.sum(2, dtype=torch.uint8))  # [rows, vocabulary / 8]

    def read(self) -> list[bytes]:
        """Each row's token ids as int32, in ascending order."""
        masks = []
        for row in self._bits.numpy():
            used = np.flatnonzero(row)  # most of a row's bytes are 0
            byte, bit = np.unpackbits(row[used, None], 1, bitorder="little").nonzero()
            masks.append((8 * used[byte] + bit).astype(np.int32).tobytes())
        return masks
