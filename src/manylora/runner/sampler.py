"""From logits to tokens. What each sequence needs for that is kept by slot, on the device."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manylora.ops import sampling_params
from manylora.ops.backend import Backend
from manylora.parallel.group import Group
from manylora.runner.batches import upload
from manylora.spec.messages import Logprob, Request
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Chunk, Start

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
_LAST_RESORT = -1e32  # finite, since a grammar may leave no other token
_LOGPROB_FLOOR = -9999.0  # JSON has no -Infinity


@dataclass(frozen=True)
class Logprobs:
    """On their way to the host: each row's token, its likeliest tokens, then the listed ones."""

    asked: Sequence[tuple[int, Sequence[int]]]  # for each row: how many alternatives, which ids
    ids: Tensor
    values: Tensor
    ranks: Tensor

    @classmethod
    def of(
        cls, pieces: Iterable[Tensor], tokens: Tensor, asked: Sequence[tuple[int, Sequence[int]]]
    ) -> "Logprobs":
        """`pieces` are the rows' logits, some at a time."""
        top, most = max(top for top, _ in asked), max(len(listed) for _, listed in asked)
        # Made first: small tensors that outlive a piece would keep a CPU from reusing its memory.
        lines = [[0] * (1 + top) + [*listed] + [0] * (most - len(listed)) for _, listed in asked]
        ids = upload(np.array(lines), tokens.device)
        values, ranks = ids.float(), torch.ones_like(ids[:, 0])
        ids[:, 0], start, found = tokens, 0, top
        for logits in pieces:
            rows, found = slice(start, start := start + len(logits)), min(top, logits.shape[1])
            logprobs = logits.log_softmax(1, dtype=torch.float32)
            ids[rows, 1 : 1 + found] = logprobs.topk(found).indices
            values[rows] = logprobs.gather(1, ids[rows])
            ranks[rows] += (logprobs > values[rows, :1]).sum(1, dtype=torch.int32)
        asked = [(min(top, found), listed) for top, listed in asked]
        return cls(
            asked,
            *map(download, (ids[:, : 1 + top].contiguous(), values.clamp(_LOGPROB_FLOOR), ranks)),
        )

    def read(self) -> list[Logprob]:
        ids = self.ids.int().numpy()  # [rows, 1 + top]
        values = self.values.numpy()  # [rows, 1 + top + listed], float32
        ranks = self.ranks.tolist()
        first_listed = ids.shape[1]
        return [
            Logprob(
                value=float(values[row, 0]),
                packed_top_ids=ids[row, 1 : 1 + top].tobytes(),
                packed_top_values=values[row, 1 : 1 + top].tobytes(),
                rank=ranks[row],
                packed_listed=values[row, first_listed : first_listed + len(listed)].tobytes(),
            )
            for row, (top, listed) in enumerate(self.asked)
        ]


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. On a GPU it is there once the step's event has passed."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


class Sampler:
    def __init__(self, ops: Backend, group: Group | None, vocab: int) -> None:
        slots = ops.config.limits.sequences
        self._ops, self._vocab = ops, vocab
        self._group = group
        self.requests: dict[int, Request] = {}
        self.last = torch.zeros(slots, dtype=torch.int32, device=ops.config.device)
        self._choices = np.zeros((slots, sampling_params.PARAM_WORDS), np.int32)
        self._edited = np.zeros(slots, np.bool_)  # whether `_edit` has anything to do
        # Twice a token's count in the output, plus one if the prompt has it.
        self._seen = torch.zeros(slots, vocab, dtype=torch.int32, device=ops.config.device)

    def start(self, start: Start) -> None:
        slot, request, sampling = start.slot, start.request, start.request.sampling
        self.requests[slot] = request
        self._edited[slot] = sampling.penalized or bool(sampling.logit_bias or sampling.min_tokens)
        choice, reals = self._choices[slot], self._choices[slot].view(np.float32)
        reals[sampling_params.TEMPERATURE] = sampling.temperature * (
            sampling.temperature >= _GREEDY_BELOW
        )
        reals[sampling_params.TOP_P], reals[sampling_params.MIN_P] = sampling.top_p, sampling.min_p
        choice[sampling_params.TOP_K] = min(max(sampling.top_k, 0), self._vocab)
        key = hashlib.sha256(f"{start.seed} {request.sample}".encode()).digest()
        choice[[sampling_params.KEY_LOW, sampling_params.KEY_HIGH]] = np.frombuffer(
            key, np.int32, 2
        )
        if sampling.penalized:
            seen = 2 * np.bincount(np.array(start.output, np.int64), minlength=self._vocab)
            seen[request.prompt] |= sampling.penalize_prompt
            self._seen[slot] = upload(seen.astype(np.int32), self._ops.config.device)

    def sample(self, logits: Tensor, chunks: Sequence[Chunk], masks: Mapping[int, bytes]) -> Tensor:
        """Each row's token, or -1. Randomness depends on seed, sample and position alone."""
        slots, ends = np.array([(c.slot, c.start + c.count) for c in chunks], np.int32).T
        choices = self._choices[slots]
        choices[choices[:, sampling_params.TOP_K] >= logits.shape[1], sampling_params.TOP_K] = 0
        choices[:, sampling_params.KEY_LOW] += ends * np.int32(0x3C6EF372)
        choices[:, sampling_params.KEY_HIGH] ^= ends * np.int32(0x27D4EB2F)
        words = upload(np.concatenate([choices.ravel(), slots]), logits.device)
        edited = [(int(row), chunks[row]) for row in np.flatnonzero(self._edited[slots])]
        if edited or masks:
            logits = logits.new_empty(logits.shape, dtype=torch.float32).copy_(logits)
            self._edit(logits, edited)
            _mask(logits, {row: masks[c.slot] for row, c in enumerate(chunks) if c.slot in masks})
        tokens = self._ops.sampling.sample(logits, words[: choices.size].view(choices.shape))
        if self._group:
            self._group.broadcast(tokens)
        where, valid = words[choices.size :], tokens.clamp(0)
        self.last[where] = valid
        if edited:  # a slot without penalties never reads its counts
            counted = np.array([2 * chunk.sample for chunk in chunks], np.int32)
            self._seen[where, valid] += upload(counted, logits.device)
        return tokens

    def _edit(self, logits: Tensor, edited: list[tuple[int, Chunk]]) -> None:
        cells, rows, penalties = [], [], []
        addends: list[float] = []
        for row, chunk in edited:
            request = self.requests[chunk.slot]
            sampling, changes = request.sampling, dict(request.sampling.logit_bias)
            if chunk.start + chunk.count - len(request.prompt) < sampling.min_tokens:
                changes |= dict.fromkeys(request.end_tokens, _LAST_RESORT)
            cells += [row * logits.shape[1] + token for token in changes]
            addends += changes.values()
            if sampling.penalized:
                rows.append((row, chunk.slot))
                penalties.append(
                    (
                        sampling.repetition_penalty,
                        sampling.frequency_penalty,
                        sampling.presence_penalty,
                    )
                )
        device = logits.device
        if cells:
            where = upload(np.array(cells, np.int64), device)
            logits.view(-1)[where] += upload(np.array(addends, np.float32), device)
        if rows:
            where, slots = upload(np.array(rows, np.int64), device).T
            repetition, frequency, presence = upload(np.array(penalties, np.float32), device).T[
                ..., None
            ]
            x, seen = logits[where], self._seen[slots, : logits.shape[1]]
            x = x.where(seen == 0, torch.where(x > 0, x / repetition, x * repetition))
            logits[where] = x - (seen >> 1) * frequency - (seen > 1) * presence


def _mask(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """`masks` are by row."""
    if not masks:
        return
    vocab, device = logits.shape[1], logits.device
    packed = np.zeros((len(masks), ceil_div(vocab, 8)), np.uint8)
    for row, mask in zip(packed, masks.values(), strict=True):
        row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
    bits = upload(packed, device)[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)
    rows = upload(np.array(list(masks)), device)
    logits[rows] = logits[rows].masked_fill_((bits & 1).flatten(1)[:, :vocab] == 0, -torch.inf)
