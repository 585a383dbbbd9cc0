"""Keeps the runs of tokens of a request's `bad_words` out of its output.

A run's last token is banned whenever the output ends with the rest of it. The latest token is known
only on the device, so the comparison is made there.

A *slot* is a running sequence's row in the sampler's state, and a *chunk* is its tokens in one
step. A chunk's `assumed` tokens are the guesses of speculative decoding, which count as the end of
its output.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manylora.runner.transfers import upload
from manylora.spec.plan import Chunk, Start
from manylora.spec.sampling import MAX_BAD_WORD_TOKENS

_RING = 2 * MAX_BAD_WORD_TOKENS  # holds the longest run, and the guesses that are written past it
_ANY = -1  # pads a short run on the left
_BEFORE_OUTPUT = -2


class _Bans(NamedTuple):
    starts: Tensor  # [runs, tokens of the longest - 1]
    last_tokens: Tensor  # [runs]
    recent: Tensor  # [_RING], the output's latest tokens, each at its position modulo _RING


class BannedRuns:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_slot: dict[int, _Bans] = {}

    def start(self, start: Start) -> None:
        """Set up a slot for the sequence that takes it. After a preemption it has output too."""
        runs = start.request.banned
        if not runs:
            self._by_slot.pop(start.slot, None)
            return
        padded = np.full((len(runs), max(map(len, runs))), _ANY, np.int64)
        for row, run in zip(padded, runs, strict=True):
            row[-len(run) :] = run
        recent = np.full(_RING, _BEFORE_OUTPUT, np.int64)
        end = len(start.request.prompt) + len(start.output)
        latest = start.output[-_RING:]
        recent[np.arange(end - len(latest), end) % _RING] = latest
        tokens = upload(padded, self._device)
        self._by_slot[start.slot] = _Bans(
            tokens[:, :-1], tokens[:, -1], upload(recent, self._device)
        )

    def apply(self, logits: Tensor, chunks: Mapping[int, Chunk], bias: float) -> None:
        """Add `bias` to the logits of the banned tokens, in place. `chunks` are by row.

        The bias is hugely negative but finite, since a grammar may allow no other token.
        """
        for row, chunk in chunks.items():
            bans = self._by_slot.get(chunk.slot)
            if bans is None:
                continue
            end = chunk.start + chunk.count  # the position of the token that is to be sampled
            if chunk.assumed:
                assumed = upload(np.array(chunk.assumed, np.int64), self._device)
                bans.recent[self._places(end, len(assumed))] = assumed
            output_end = bans.recent[self._places(end, bans.starts.shape[1])]
            is_begun = ((bans.starts == output_end) | (bans.starts == _ANY)).all(1)
            logits[row].index_add_(0, bans.last_tokens, is_begun.float() * bias)

    def record(self, tokens: Tensor, chunks: Mapping[int, Chunk]) -> None:
        """Note each row's sampled token. One that is not kept is overwritten before it is read."""
        for row, chunk in chunks.items():
            if chunk.slot in self._by_slot:
                self._by_slot[chunk.slot].recent[(chunk.start + chunk.count) % _RING] = tokens[row]

    def _places(self, end: int, count: int) -> Tensor:
        return torch.arange(end - count, end, device=self._device) % _RING
