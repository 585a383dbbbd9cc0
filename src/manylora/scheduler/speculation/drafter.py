"""Decides which guessed tokens a step checks, and counts how many it accepts.

A *chunk* is the tokens of one sequence in one step, and a *draft* is a token that is guessed to
follow it. The step computes a row for each draft, just as it would for that token later. The draft
is *accepted* if the row before it samples that very token, and then its own row's sample is the
next one. Sampling is a hash of the seed and the position, so drafts change no token.

A draft is sent if its chance of being accepted outweighs the time that its row takes. That gets
harder as the batch grows, and in a large batch nothing is even guessed.
"""

from dataclasses import dataclass, field

from manylora.scheduler.cache.kv_cache_manager import KVCacheManager
from manylora.scheduler.sequence import Sequence
from manylora.scheduler.speculation.guesser import Guesser
from manylora.scheduler.speculation.history import Histories, as_text
from manylora.spec.plan import MAX_DRAFTS, Chunk, DraftCosts, Limits

_FEWEST_ROWS = 4  # there is guessing only while each sequence could have so many rows
_WARM_STEPS = 4  # after an accepted draft, so many steps expect that there will be more


@dataclass
class DraftCounts:
    chunks: int = 0  # that had drafts
    drafts: int = 0
    # How often a chunk's first draft was accepted, how often its second, and so on.
    accepted: list[int] = field(default_factory=lambda: [0] * MAX_DRAFTS)


class Drafter:
    def __init__(self, limits: Limits, kv_cache: KVCacheManager, long_rope_after: int) -> None:
        """Drafts stop at `long_rope_after` tokens.

        A sequence that grows past that length is computed again with LongRoPE's second frequencies.
        """
        self.histories = Histories()
        self.counts = DraftCounts()
        self._limits = limits
        self._kv_cache = kv_cache
        self._long_rope_after = long_rope_after
        self._guessers: dict[Sequence, Guesser] = {}
        self._has_drafts = False  # the latest plan
        self._warm_steps = 0

    @property
    def needs_results(self) -> bool:
        """Whether the step in flight has to be committed before the next one is planned.

        After drafts, not even the next position is known. And while drafts are being accepted, it
        pays to know the token that they are to follow.
        """
        return self._has_drafts or self._warm_steps > 0

    def add_drafts(self, chunks: list[Chunk], running: dict[int, Sequence]) -> None:
        """Give drafts to the chunks of a new plan, where that pays. `running` is by slot."""
        self._has_drafts = False
        self._warm_steps = max(self._warm_steps - 1, 0)
        costs = self._limits.drafts
        if costs is None or not 0 < len(chunks) * _FEWEST_ROWS <= costs.most_rows:
            return
        if any(chunk.count > 1 for chunk in chunks):
            return  # a step with a prompt has no time to spare
        for chunk, drafts in self._choose(chunks, running, costs):
            self._kv_cache.plan_drafts(running[chunk.slot], chunk, drafts)
            self._has_drafts |= bool(chunk.drafts)

    def count(self, chunk: Chunk, accepted: int) -> None:
        """Record how many of a committed chunk's drafts were accepted.

        The counts go into the engine's stats, and an accepted draft keeps `needs_results` true.
        """
        self.counts.chunks += 1
        self.counts.drafts += len(chunk.drafts)
        for position in range(accepted):
            self.counts.accepted[position] += 1
        if accepted > 0:
            self._warm_steps = _WARM_STEPS

    def close(self, sequence: Sequence) -> None:
        """A sequence has ended. If it ever ran in a small batch, remember its answer.

        Drafts for later requests to the same adapters are guessed from such answers.
        """
        guesser = self._guessers.pop(sequence, None)
        if guesser is not None:
            request = sequence.request
            answer = as_text(sequence.tokens[len(request.prompt) :])
            self.histories.add_answer(request, guesser.history, guesser.prompt, answer)

    def _choose(
        self, chunks: list[Chunk], running: dict[int, Sequence], costs: DraftCosts
    ) -> list[tuple[Chunk, list[int]]]:
        """Return the chunks with drafts that pay for their rows, or none if the step gains nothing.

        Drafts also cost `costs.wait`, since the next plan must wait for this step's results. That
        is not charged just after an accepted draft, when the plan waits anyway.
        """
        ranks = sum(running[chunk.slot].rank for chunk in chunks)
        rows_each = min(costs.most_rows // len(chunks), self._limits.rank_tokens // max(ranks, 1))
        row_seconds = [costs.row + costs.key * chunk.start for chunk in chunks]
        tokens_per_second = len(chunks) / (costs.step + sum(row_seconds))  # without drafts

        # Times are weighed as the tokens that plain steps would have made in them.
        gain = 0.0 if self._warm_steps > 0 else -costs.wait * tokens_per_second
        chosen = []
        for chunk, seconds in zip(chunks, row_seconds, strict=True):
            break_even = seconds * tokens_per_second
            most = min(rows_each - 1, self._most_drafts(running[chunk.slot], chunk))
            drafts = self._likely_drafts(running[chunk.slot], chunk, most, break_even)
            if drafts:
                gain += sum(chance - break_even for _, chance in drafts)
                chosen.append((chunk, [token for token, _ in drafts]))
        return chosen if gain > 0 else []

    def _most_drafts(self, sequence: Sequence, chunk: Chunk) -> int:
        # After a preemption, a chunk of one token may be in the middle of the answer.
        is_decoding = chunk.sample and chunk.start >= len(sequence.request.prompt)
        if not is_decoding or not sequence.takes_drafts:
            return 0
        # The last token that is generated needs no row, since nothing follows it.
        end = sequence.max_length - 1
        if not sequence.long_rope:
            end = min(end, self._long_rope_after)
        return min(end - (chunk.start + 1), MAX_DRAFTS)

    def _likely_drafts(
        self, sequence: Sequence, chunk: Chunk, most: int, break_even: float
    ) -> list[tuple[int, float]]:
        """Up to `most` tokens that follow the chunk, each with a chance above `break_even`."""
        if most <= 0:
            return []
        if sequence not in self._guessers:
            self._guessers[sequence] = Guesser(sequence, self.histories.of(sequence.request))
        # If the chunk's own token is still on the device, the first guess is at that token.
        unknown = 0 if chunk.tokens else 1
        guesses: list[tuple[int, float]] = []
        for token, chance in self._guessers[sequence].guess(sequence):
            if chance <= break_even or token in sequence.request.end_tokens:
                break
            guesses.append((token, chance))
            if len(guesses) == unknown + most:
                break
        return guesses[unknown:]
