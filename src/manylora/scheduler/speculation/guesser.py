"""Guesses how one sequence goes on, a token at a time.

A fine-tune is narrow: it repeats its formats, and fills them from its prompt. So a guess has one of
these sources:

    forced    The request's grammar allows nothing else.
    history   The latest tokens were followed by this one in the adapter's earlier answers.
    own       They were followed by it earlier in this sequence, its prompt included.
    copy      At this point, earlier answers copied what came after a certain *cue* in their
              prompts. This is what comes after that cue in this prompt.

Every guess is scored once the true token is known, whether or not a step has checked it. So each
kind of guess has a measured hit rate, and the guess with the best rate is taken. Tokens are the
characters of a `str` here, since Python searches those in C.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from manylora.scheduler.sequence import Sequence
from manylora.scheduler.speculation.history import NO_TOKEN, History, as_text

_CONTEXT_TOKENS = 2**14  # the end of a sequence that is searched
_MOST_MATCHES = 8  # the latest so many vote
_SURE = 0.8  # after a guess with this hit rate, no other source is asked
#: By source and the number of tokens that match, the hit rate until one has been measured.
_EXPECTED = {
    "forced": {1: 1.0},
    "history": {1: 0.55, 2: 0.65, 3: 0.7, 4: 0.75, 8: 0.85},
    "own": {1: 0.3, 2: 0.5, 3: 0.6, 4: 0.7, 8: 0.85},
    "copy": {1: 0.45},
}
_MATCH_LENGTHS = tuple(_EXPECTED["own"])


class Kind(NamedTuple):
    """What is known about a guess before it is scored."""

    source: str
    matched: int  # so many of the latest tokens were found
    votes: Literal["one", "all", "most", "few"]  # of the places where they were found

    @property
    def expected_rate(self) -> float:
        """The hit rate to assume until one is measured. It is higher where the matches agree."""
        rate = _EXPECTED[self.source][self.matched]
        if self.votes == "all":
            return rate + rate * (1 - rate)
        return rate / 2 if self.votes == "few" else rate


class Guess(NamedTuple):
    token: str
    kind: Kind


class Guesser:
    def __init__(self, sequence: Sequence, history: History) -> None:
        # When the sequence ends, the drafter adds its answer to `history`, along with `prompt`.
        self.history = history
        self.prompt = as_text(sequence.request.prompt[-_CONTEXT_TOKENS:])
        self._context = self.prompt
        self._length = len(sequence.request.prompt)  # of the sequence, where `_context` ends
        # For each position from `_length` on: the token that was taken, and all guesses at it.
        self._unscored: list[tuple[str, list[Guess]]] = []

    def guess(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        """Yield what may follow `sequence.tokens`, each with the chance that all so far are right.

        It may never end, so the caller stops when the chance is too low.
        """
        self._catch_up(sequence.tokens)
        context = self._context
        forced = self._forced_continuations(sequence)
        chance = 1.0
        while guesses := self._guess_next(context, forced):
            best = max(guesses, key=self._hit_rate)
            self._unscored.append((best.token, guesses))
            chance *= self._hit_rate(best)
            yield ord(best.token), chance
            context += best.token
            forced = [each[1:] for each in forced if each.startswith(best.token)]

    def _catch_up(self, tokens: list[int]) -> None:
        """Take in the sequence's new tokens, and score the last guesses against them."""
        new = as_text(tokens[self._length :])
        for token, (taken, guesses) in zip(new, self._unscored, strict=False):
            for guess in guesses:
                self.history.score(guess.kind, guess.kind.expected_rate, guess.token == token)
            if taken != token:
                break  # the later guesses were made for another text
        self._unscored = []
        self._context = (self._context + new)[-_CONTEXT_TOKENS:]
        self._length = len(tokens)

    def _forced_continuations(self, sequence: Sequence) -> list[str]:
        """Those of the grammar's continuations that the sequence has followed, from its end on."""
        start, continuations = sequence.forced
        if not continuations:
            return []
        since = as_text(sequence.tokens[start:])
        return [
            text[len(since) :] for text in map(as_text, continuations) if text.startswith(since)
        ]

    def _guess_next(self, context: str, forced: list[str]) -> list[Guess]:
        for continuation in forced:
            if continuation:
                return [Guess(continuation[0], Kind("forced", 1, "one"))]
        guesses = self._from_history(context)
        if guesses and self._hit_rate(guesses[0]) >= _SURE:
            return guesses
        return guesses + self._copy(context[-1]) + _from_own(context)

    def _from_history(self, context: str) -> list[Guess]:
        answers = self.history.answers
        matched, positions = _longest_match(answers, context)
        candidates = []
        for position in positions:
            token = answers[position]
            was_copied = self.history.cues[position] != NO_TOKEN
            # What an answer copied from its prompt, such as a name, is no guess for another prompt.
            is_foreign = was_copied and token not in self.prompt
            if token != NO_TOKEN and not is_foreign:  # NO_TOKEN ends each answer
                candidates.append(token)
        return _vote("history", matched, candidates)

    def _copy(self, last_token: str) -> list[Guess]:
        candidates = []
        for position in _positions_after(self.history.answers, last_token):
            cue = self.history.cues[position]
            found = self.prompt.rfind(cue, 0, -1)
            if found >= 0:
                candidates.append(self.prompt[found + 1])
        return _vote("copy", 1, candidates)

    def _hit_rate(self, guess: Guess) -> float:
        return self.history.hit_rate(guess.kind, guess.kind.expected_rate)


def _from_own(context: str) -> list[Guess]:
    matched, positions = _longest_match(context, context)
    return _vote("own", matched, [context[position] for position in positions])


def _longest_match(text: str, context: str) -> tuple[int, list[int]]:
    """Find the longest end of `context` in `text`. Return its length and the positions after it."""
    matched = 0
    for length in _MATCH_LENGTHS:
        if text.rfind(context[-length:], 0, -1) < 0:
            break
        matched = length
    if matched == 0:
        return 0, []
    return matched, _positions_after(text, context[-matched:])


def _positions_after(text: str, pattern: str) -> list[int]:
    """Where the tokens after the pattern's last few occurrences are, the latest first."""
    positions: list[int] = []
    end = len(text) - 1
    while len(positions) < _MOST_MATCHES and (start := text.rfind(pattern, 0, end)) >= 0:
        positions.append(start + len(pattern))
        end = start + len(pattern) - 1
    return positions


def _vote(source: str, matched: int, candidates: list[str]) -> list[Guess]:
    """A list of one guess, the commonest candidate (in a tie, the first). Empty without any."""
    if not candidates:
        return []
    winner = max(candidates, key=candidates.count)
    count = candidates.count(winner)
    if count == len(candidates):
        kind = Kind(source, matched, "one" if count == 1 else "all")
    else:
        kind = Kind(source, matched, "most" if 2 * count > len(candidates) else "few")
    return [Guess(winner, kind)]
