"""Log-probabilities in OpenAI's two shapes, and in vLLM's for a prompt."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from manylora.frontend.results import TokenLogprob
from manylora.frontend.text.detokenizer import Detokenizer, TokenBytes


class Spelling:
    """How a reply writes single tokens."""

    def __init__(self, pieces: TokenBytes | None, as_ids: bool) -> None:
        self._pieces = pieces
        self._as_ids = as_ids

    def raw(self, token_id: int) -> bytes:
        return b"" if self._pieces is None else self._pieces[token_id]

    def name(self, token_id: int) -> str:
        if self._as_ids or not (piece := self.raw(token_id)):
            return f"token_id:{token_id}"
        try:
            return piece.decode()
        except UnicodeDecodeError:  # as OpenAI does; U+FFFD would give many tokens one name
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Offsets:
    """The character at which each new token starts in one choice's text."""

    def __init__(self, pieces: TokenBytes | None, skip_special_tokens: bool, start: int) -> None:
        self._text = None if pieces is None else Detokenizer(pieces, skip_special_tokens)
        self._reached = start

    def add(self, token_id: int) -> int:
        start = self._reached
        if self._text is not None:
            self._reached += len(self._text.add(token_id))
        return start


def chat_logprobs(positions: Sequence[TokenLogprob], spelling: Spelling) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        raw = list(spelling.raw(token_id))
        return {"token": spelling.name(token_id), "logprob": logprob, "bytes": raw}

    return {
        "content": [
            entry(at.token_id, at.logprob)
            | {"top_logprobs": [entry(*x) for x in _others(at).items()]}
            for at in positions
        ]
    }


def completion_logprobs(
    token_ids: Sequence[int],
    positions: Sequence[TokenLogprob | None],
    offsets: list[int],
    spelling: Spelling,
    count: int,
) -> dict[str, Any]:
    """A position is None for a prompt's first token, which nothing predicts."""

    def top(at: TokenLogprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, logprob in (*_others(at, count).items(), (at.token_id, at.logprob)):
            named.setdefault(spelling.name(token_id), logprob)  # of two with one name, the best
        return named

    return {
        "tokens": [spelling.name(token_id) for token_id in token_ids],
        "token_logprobs": [at.logprob if at else None for at in positions],
        "top_logprobs": [top(at) if at else None for at in positions],
        "text_offset": offsets,
    }


def prompt_logprobs(
    positions: Sequence[TokenLogprob], spelling: Spelling, count: int
) -> list[dict[int, Any] | None]:
    def entries(at: TokenLogprob) -> dict[int, Any]:
        top = enumerate(islice(at.top.items(), count), 1)
        ranked = [(at.rank, (at.token_id, at.logprob)), *top]
        return {
            token_id: {"logprob": logprob, "rank": rank, "decoded_token": spelling.name(token_id)}
            for rank, (token_id, logprob) in ranked
        }

    return [None, *map(entries, positions)]


def _others(at: TokenLogprob, count: int | None = None) -> dict[int, float]:
    """The likeliest tokens, and then those of `logprob_token_ids`."""
    return dict(islice(at.top.items(), count)) | at.listed
