"""What each adapter has answered lately, and how often guesses about its answers were right.

Tokens are kept as the characters of a `str`. Python then searches them in C, with no index to build
and four bytes for each. An adapter is named by its *digest*, the hash of its content.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from manylora.spec.messages import Request

NO_TOKEN = chr(0x10FFFF)  # the last character, which is beyond any vocabulary

_HISTORY_TOKENS = 2**14  # in one history; a search may read them all
_ALL_TOKENS = 2**22  # in all histories together
_MOST_HISTORIES = 4096
_LEAD_TOKENS = 4  # of its prompt, that go before an answer; they tell where an answer starts
# A hit rate starts as if so many guesses had met the expected one, and follows about the latest 32.
_PRIOR_GUESSES = 3
_RECENT_GUESSES = 32


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class History:
    """Belongs to the requests with the same adapters and the same cache salt."""

    def __init__(self) -> None:
        self.answers = ""  # oldest first, each followed by NO_TOKEN
        #: As long as `answers`. If an answer's token is also in its prompt, this has its *cue*:
        #: the token before it there. Otherwise it has NO_TOKEN. Where an earlier answer copied the
        #: token after a cue, the guess is that this one does so too, from its own prompt.
        self.cues = ""
        self._hit_rates: dict[Hashable, tuple[float, int]] = {}  # each with the guesses behind it

    def add(self, prompt: str, answer: str) -> None:
        answer = answer[:_HISTORY_TOKENS]
        cue_of = dict(zip(prompt[1:], prompt, strict=False))  # of a repeated token, the last one's
        lead = prompt[-_LEAD_TOKENS:]
        cues = NO_TOKEN * len(lead) + "".join([cue_of.get(token, NO_TOKEN) for token in answer])
        self.answers = (self.answers + lead + answer + NO_TOKEN)[-_HISTORY_TOKENS:]
        self.cues = (self.cues + cues + NO_TOKEN)[-_HISTORY_TOKENS:]

    def hit_rate(self, kind: Hashable, expected: float) -> float:
        """How often guesses of this kind have been right. `expected` holds until one is scored.

        A `kind` is a `guesser.Kind`: a guess's source, its match's length and how many agreed.
        """
        known = self._hit_rates.get(kind)
        return expected if known is None else known[0]

    def score(self, kind: Hashable, expected: float, was_right: bool) -> None:
        rate, guesses = self._hit_rates.get(kind, (expected, _PRIOR_GUESSES))
        guesses = min(guesses + 1, _RECENT_GUESSES)
        self._hit_rates[kind] = (rate + (was_right - rate) / guesses, guesses)


class Histories:
    """Keeps those that were used last, within a fixed amount of memory."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[tuple[tuple[tuple[str, float], ...], str | None], History]
        self._by_key = OrderedDict()  # the last used is last
        self.tokens = 0

    def of(self, request: Request) -> History:
        key = (request.adapters, request.salt)
        if key not in self._by_key:
            self._by_key[key] = History()
            self._drop_oldest()
        self._by_key.move_to_end(key)
        return self._by_key[key]

    def add_answer(self, request: Request, history: History, prompt: str, answer: str) -> None:
        """`history` is the one that the request was given. One that was dropped stays dropped."""
        if self._by_key.get((request.adapters, request.salt)) is not history:
            return
        self.tokens -= len(history.answers)
        history.add(prompt, answer)
        self.tokens += len(history.answers)
        self._drop_oldest()

    def forget(self, digest: str) -> None:
        """Drop all that an adapter has answered, alone or together with others."""
        for adapters, salt in list(self._by_key):
            if any(member == digest for member, _ in adapters):
                self.tokens -= len(self._by_key.pop((adapters, salt)).answers)

    def clear(self) -> None:
        """Drop all histories, as when a client resets the prefix cache."""
        self._by_key.clear()
        self.tokens = 0

    def _drop_oldest(self) -> None:
        while self.tokens > _ALL_TOKENS or len(self._by_key) > _MOST_HISTORIES:
            _, oldest = self._by_key.popitem(last=False)
            self.tokens -= len(oldest.answers)
