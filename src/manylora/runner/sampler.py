"""From logits to tokens: bias, bans, penalties and masks, and then the sampling op.

Each running sequence has a *slot*, its row in the state that is kept here between steps. A
*chunk* is the tokens of one sequence in one step. A *draft* is a guessed token, which has a chunk
of its own here. That is sampled as if its `assumed` tokens had been generated.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.ops import sampling_params as params
from manylora.ops.backend import Backend
from manylora.parallel.group import Group
from manylora.runner.banned_runs import BannedRuns
from manylora.runner.samples import PendingSamples
from manylora.runner.transfers import upload
from manylora.spec.messages import Request
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Chunk, Start

# The bias on bad words, and on end tokens before min_tokens. It is finite, since a grammar may
# leave no other token.
_LAST_RESORT = -1e32
# Arbitrary constants that mix a token's position into the two halves of its random key.
_POSITION_LOW = np.int32(0x3C6EF372)
_POSITION_HIGH = np.int32(0x27D4EB2F)

#: By slot, a bit for each token that its grammar allows: after its own token, and after each draft.
Masks = Mapping[int, Sequence[bytes]]


class Sampler:
    def __init__(self, ops: Backend, group: Group | None) -> None:
        """If there is a `group` of ranks, all of them go on with the tokens that rank 0 draws."""
        slots = ops.config.limits.sequences
        self._ops = ops
        self._group = group
        self._device = ops.config.device
        self._vocab = ops.config.sites.vocab
        self.requests: dict[int, Request] = {}  # by slot
        #: [slots], on the device. The next step reads its input here, before the host knows it.
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=self._device)
        self._params = np.zeros((slots, params.PARAM_WORDS), np.int32)
        self._changes_logits = np.zeros(slots, np.bool_)  # by any of the means here
        self._banned_runs = BannedRuns(self._device)
        self._allowed: dict[int, bytes] = {}  # by slot, a bit for each of its `allowed_token_ids`
        # For penalties: twice a token's count in the output, plus one if the prompt has it.
        self._seen = torch.zeros(slots, self._vocab, dtype=torch.int32, device=self._device)

    def start(self, start: Start) -> None:
        """Set up the slot of a sequence that starts, or starts again after a preemption."""
        request = start.request
        sampling = request.sampling
        self.requests[start.slot] = request
        is_biased = sampling.logit_bias or sampling.min_tokens or request.banned
        self._changes_logits[start.slot] = bool(
            is_biased or sampling.penalized or sampling.allowed_token_ids
        )
        self._banned_runs.start(start)
        self._allowed.pop(start.slot, None)
        if sampling.allowed_token_ids:
            is_allowed = np.bincount(np.array(sampling.allowed_token_ids)) > 0
            self._allowed[start.slot] = np.packbits(is_allowed, bitorder="little").tobytes()

        integers = self._params[start.slot]
        floats = integers.view(np.float32)
        floats[params.TEMPERATURE] = 0 if sampling.is_greedy else sampling.temperature
        floats[params.TOP_P] = sampling.top_p
        floats[params.MIN_P] = sampling.min_p
        integers[params.TOP_K] = min(max(sampling.top_k, 0), self._vocab)
        key = hashlib.sha256(f"{start.seed} {request.sample}".encode()).digest()
        integers[[params.KEY_LOW, params.KEY_HIGH]] = np.frombuffer(key, np.int32, 2)

        if sampling.penalized:
            seen = 2 * np.bincount(np.array(start.output, np.int64), minlength=self._vocab)
            if sampling.penalize_prompt:
                seen[request.prompt] |= 1
            self._seen[start.slot] = upload(seen.astype(np.int32), self._device)

    def sample(self, raw_logits: Tensor, chunks: Sequence[Chunk], masks: Masks) -> PendingSamples:
        """Choose a token after each chunk, or -1 where its row of logits is not finite.

        The random key depends only on the seed, the sample's index and the position. So neither the
        batch, nor a preemption, nor a draft changes what is drawn.
        """
        logits = raw_logits
        fields = [(chunk.slot, chunk.start + chunk.count) for chunk in chunks]
        slots, positions = np.array(fields, np.int32).T
        row_params = self._params[slots]  # [rows, PARAM_WORDS], a copy
        # The logits may be narrower than `_vocab`, which has a reserve for adapters' tokens. A
        # top-k that keeps all of them becomes 0, which turns the filter off.
        keeps_all = row_params[:, params.TOP_K] >= logits.shape[1]
        row_params[keeps_all, params.TOP_K] = 0
        row_params[:, params.KEY_LOW] += positions * _POSITION_LOW
        row_params[:, params.KEY_HIGH] ^= positions * _POSITION_HIGH
        uploaded = upload(np.concatenate([row_params.ravel(), slots]), self._device)
        device_params = uploaded[: row_params.size].view(row_params.shape)
        device_slots = uploaded[row_params.size :]

        changed = {int(row): chunks[row] for row in np.flatnonzero(self._changes_logits[slots])}
        if changed or masks:
            # A copy, because the log-probabilities are taken from the raw logits afterwards.
            logits = logits.new_empty(logits.shape, dtype=torch.float32).copy_(logits)
            self._add_biases(logits, changed)
            self._apply_penalties(logits, changed)
            self._banned_runs.apply(logits, changed, _LAST_RESORT)
            row_masks = {
                row: masks[chunk.slot][len(chunk.assumed)]
                for row, chunk in enumerate(chunks)
                if len(chunk.assumed) < len(masks.get(chunk.slot, ()))
            }
            for row, chunk in changed.items():
                if chunk.slot in self._allowed:  # such a request has no grammar
                    row_masks[row] = self._allowed[chunk.slot]
            _apply_masks(logits, row_masks)

        tokens = self._ops.sampling.sample(logits, device_params)
        if self._group:
            self._group.broadcast(tokens)  # only rank 0 has the masks
        valid_tokens = tokens.clamp(0)
        # A slot with drafts is written several times, but its next token will come from the host.
        self.last_tokens[device_slots] = valid_tokens
        if changed:  # a slot without penalties never reads its counts
            # A chunk whose grammar's mask came too late will sample again, and must not count
            # twice. `_seen` holds twice the count, since its lowest bit is the prompt's.
            counts = np.array([chunk.sample and not chunk.assumed for chunk in chunks], np.int32)
            self._add_to_seen(device_slots, valid_tokens, upload(2 * counts, self._device))
            self._banned_runs.record(valid_tokens, changed)
        samplings = [self.requests[chunk.slot].sampling for chunk in chunks]
        return PendingSamples(tokens, raw_logits, logits, samplings)

    def count(self, slot: int, tokens: list[int]) -> None:
        """Count the tokens that accepted drafts' rows have sampled, for the slot's penalties."""
        if self.requests[slot].sampling.penalized:
            entries = np.array([(slot, token, 2) for token in tokens], np.int32)
            self._add_to_seen(*upload(entries, self._device).T)

    def _add_to_seen(self, slots: Tensor, tokens: Tensor, increments: Tensor) -> None:
        """The same slot and token may come several times."""
        self._seen.view(-1).index_add_(0, slots.long() * self._vocab + tokens, increments)

    def _add_biases(self, logits: Tensor, chunks: Mapping[int, Chunk]) -> None:
        """Apply `logit_bias` and `min_tokens` in place. `chunks` are by row."""
        flat_indices = []
        biases: list[float] = []
        for row, chunk in chunks.items():
            request = self.requests[chunk.slot]
            by_token = dict(request.sampling.logit_bias)
            generated = chunk.start + chunk.count - len(request.prompt)
            if generated < request.sampling.min_tokens:
                by_token |= dict.fromkeys(request.end_tokens, _LAST_RESORT)
            flat_indices += [row * logits.shape[1] + token for token in by_token]
            biases += by_token.values()
        if flat_indices:
            indices = upload(np.array(flat_indices, np.int64), self._device)
            logits.view(-1)[indices] += upload(np.array(biases, np.float32), self._device)

    def _apply_penalties(self, logits: Tensor, chunks: Mapping[int, Chunk]) -> None:
        """Apply the repetition, frequency and presence penalties in place. `chunks` are by row."""
        rows_and_slots = []
        penalties: list[tuple[float, float, float]] = []
        assumed = []  # a place in `seen` below, for each draft that a row follows
        for row, chunk in chunks.items():
            sampling = self.requests[chunk.slot].sampling
            if sampling.penalized:
                assumed += [len(penalties) * logits.shape[1] + token for token in chunk.assumed]
                rows_and_slots.append((row, chunk.slot))
                penalties.append(
                    (
                        sampling.repetition_penalty,
                        sampling.frequency_penalty,
                        sampling.presence_penalty,
                    )
                )
        if not penalties:
            return
        rows, slots = upload(np.array(rows_and_slots, np.int64), self._device).T
        by_kind = upload(np.array(penalties, np.float32), self._device).T[..., None]
        repetition, frequency, presence = by_kind  # each [rows, 1]
        x = logits[rows]
        seen = self._seen[slots, : logits.shape[1]]  # [rows, vocabulary]
        if assumed:
            places = upload(np.array(assumed, np.int64), self._device)
            seen.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=seen.dtype))
        output_counts = seen >> 1
        repeated = torch.where(x > 0, x / repetition, x * repetition)
        x = torch.where(seen > 0, repeated, x)
        logits[rows] = x - output_counts * frequency - (output_counts > 0) * presence


def _apply_masks(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """Set the logits of tokens whose bit is 0 to minus infinity, in place. `masks` are by row."""
    if not masks:
        return
    vocab = logits.shape[1]
    device = logits.device
    # A mask may be shorter or longer than the logits: adapters differ in their vocabulary.
    packed = np.zeros((len(masks), ceil_div(vocab, 8)), np.uint8)
    for target, mask in zip(packed, masks.values(), strict=True):
        target[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(target)]
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (upload(packed, device)[..., None] >> shifts) & 1  # [rows, bytes, 8]
    forbidden = bits.flatten(1)[:, :vocab] == 0
    rows = upload(np.array(list(masks)), device)
    logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)
