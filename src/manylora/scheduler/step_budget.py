"""Divides what one step can hold among the running sequences.

Decoding sequences get their one token first. Prompts share the rest: half of it goes to those with
the fewest tokens left, so that a short prompt never waits for a long one. All that remains goes to
the oldest, so that a long prompt always advances.

An image that attends in both directions is computed whole or not at all. If the oldest prompt has
come to one, that is set aside before anything else, or the others might never leave enough for it.

A step has three limits: on its tokens, on the sum of their LoRA ranks (`rank_tokens`), and on the
sum of the keys that its prompt tokens attend to (`attended_keys`).
"""

from dataclasses import dataclass

from manylora.scheduler.sequence import Sequence
from manylora.spec.cache import CacheGroup
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Limits

# A step with a single sequence delays only requests that arrive during it, so it may attend to this
# many times more keys.
_LONE_STEP_FACTOR = 4


@dataclass(slots=True)
class _Amounts:
    """What is left of each of the `Limits` of a step."""

    tokens: list[int]  # for each DP group, since each computes its own rows
    rank_tokens: int
    attended_keys: int

    def split_off_half(self) -> "_Amounts":
        half = _Amounts(
            [n // 2 for n in self.tokens], self.rank_tokens // 2, self.attended_keys // 2
        )
        self.add(half, times=-1)
        return half

    def add(self, other: "_Amounts", times: int = 1) -> None:
        for dp_group, tokens in enumerate(other.tokens):
            self.tokens[dp_group] += times * tokens
        self.rank_tokens += times * other.rank_tokens
        self.attended_keys += times * other.attended_keys


class StepBudget:
    def __init__(
        self, limits: Limits, groups: tuple[CacheGroup, ...], dp_groups: int, num_running: int
    ) -> None:
        """`groups` are the KV cache's groups of layers, whose windows bound a token's keys.

        `dp_groups` is the number of data-parallel attention groups. Each has `limits.tokens`.
        """
        self._groups = groups
        attended_keys = limits.attended_keys
        if num_running == 1:
            attended_keys *= _LONE_STEP_FACTOR
        self._left = _Amounts([limits.tokens] * dp_groups, limits.rank_tokens, attended_keys)
        self._set_aside: dict[Sequence, int] = {}

    def set_aside_image(self, oldest_prompt: Sequence) -> None:
        """Spend the tokens of the whole image that this prompt has come to, if it has. Call first.

        They fit an empty step, or the request was refused. The limit on keys gives way to them.
        """
        count = oldest_prompt.smallest_chunk
        if count > 1:
            self._spend(self._left, oldest_prompt, count)
            self._set_aside[oldest_prompt] = count

    def take_one_token(self, sequence: Sequence) -> bool:
        """Spend a single token on a sequence, if the step still holds it."""
        left = self._left
        rank = _next_rank(sequence)
        if left.tokens[sequence.dp_group] == 0 or left.rank_tokens < rank:
            return False
        left.tokens[sequence.dp_group] -= 1
        left.rank_tokens -= rank
        return True

    def share_among(self, prompts: list[Sequence]) -> dict[Sequence, int]:
        """Spend the rest on these sequences, given oldest first. Returns each one's tokens.

        A sequence gets at most its `largest_chunk`: its pending tokens up to the next place where a
        step must stop, such as an activated LoRA's invocation or a snapshot of a recurrent state.
        """
        counts = dict.fromkeys(prompts, 0) | self._set_aside
        half = self._left.split_off_half()
        for sequence in sorted(prompts, key=lambda sequence: sequence.num_pending):
            counts[sequence] += self._take(half, sequence, counts[sequence])
        self._left.add(half)
        for sequence in prompts:
            counts[sequence] += self._take(self._left, sequence, counts[sequence])
        return counts

    def _take(self, left: _Amounts, sequence: Sequence, taken: int) -> int:
        """Spend more tokens on a sequence that has `taken` some already, and return how many."""
        wanted = sequence.largest_chunk - taken
        rank = _next_rank(sequence)
        keys = self._keys_per_token(sequence.num_computed)
        # Rounding up lets a sequence advance even if one token of it is over the limit on keys.
        count = min(wanted, left.tokens[sequence.dp_group], ceil_div(left.attended_keys, keys))
        if rank > 0:
            count = min(count, left.rank_tokens // rank)
        start = sequence.num_computed + taken
        # A chunk may not end inside an image that attends in both directions.
        count = sequence.cut_at_or_before(start + count) - start
        self._spend(left, sequence, count)
        return count

    def _spend(self, left: _Amounts, sequence: Sequence, count: int) -> None:
        # Each token is charged like the sequence's next one. That is exact for the rank, which is
        # the same throughout a chunk. It undercounts the keys, since later tokens attend to more.
        keys = self._keys_per_token(sequence.num_computed)
        left.tokens[sequence.dp_group] -= count
        left.rank_tokens -= count * _next_rank(sequence)
        left.attended_keys = max(left.attended_keys - count * keys, 0)

    def _keys_per_token(self, position: int) -> int:
        """How many keys the token at this position attends to, summed over all layers."""
        keys = 0
        for group in self._groups:
            visible = position + 1 if group.window is None else min(position + 1, group.window)
            keys += visible * len(group.layers)
        return keys


def _next_rank(sequence: Sequence) -> int:
    """The LoRA rank of the next token. Before an activated LoRA's invocation, it is 0."""
    return sequence.rank if sequence.num_computed >= sequence.request.adapters_from else 0
