"""Log-probabilities in OpenAI's two formats, and in vLLM's format for a prompt.

The lists in them can have millions of entries, so they are iterators, which `json_stream` writes.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from manylora.frontend.results import TokenLogprob
from manylora.frontend.text.detokenizer import Detokenizer, TokenBytes


class TokenNames:
    """How a reply writes single tokens: as their text, or with `as_ids` as "token_id:123"."""

    def __init__(self, token_bytes: TokenBytes | None, as_ids: bool) -> None:
        self._token_bytes = token_bytes
        self._as_ids = as_ids
        self._names: dict[int, str] = {}  # the same tokens come up at most positions

    def raw(self, token_id: int) -> bytes:
        """The token's bytes, which are empty if the model has no tokenizer."""
        return b"" if self._token_bytes is None else self._token_bytes[token_id]

    def name(self, token_id: int) -> str:
        if token_id not in self._names:
            self._names[token_id] = self._spell(token_id)
        return self._names[token_id]

    def _spell(self, token_id: int) -> str:
        data = b"" if self._as_ids else self.raw(token_id)
        if not data:
            return f"token_id:{token_id}"
        try:
            return data.decode()
        except UnicodeDecodeError:  # as OpenAI does; U+FFFD would give many tokens one name
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextOffsets:
    """Finds the character at which each generated token starts in one choice's text."""

    def __init__(
        self, token_bytes: TokenBytes | None, skip_special_tokens: bool, start: int
    ) -> None:
        """`start` is the offset of the first token: the length of an echoed prompt, or 0."""
        self._next_offset = start
        self._detokenizer: Detokenizer | None = None
        if token_bytes is not None:
            self._detokenizer = Detokenizer(token_bytes, skip_special_tokens)

    def add(self, token_id: int) -> int:
        """Take the choice's next token, and return the offset at which that token starts."""
        offset = self._next_offset
        if self._detokenizer is not None:
            self._next_offset += len(self._detokenizer.add(token_id))
        return offset


def chat_logprobs(positions: Iterable[TokenLogprob], names: TokenNames) -> dict[str, Any]:
    """The `logprobs` of a chat's choice."""

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        raw = list(names.raw(token_id))
        return {"token": names.name(token_id), "logprob": logprob, "bytes": raw}

    def entry_with_alternatives(position: TokenLogprob) -> dict[str, Any]:
        top = [entry(token_id, logprob) for token_id, logprob in _alternatives(position).items()]
        return entry(position.token_id, position.logprob) | {"top_logprobs": top}

    return {"content": map(entry_with_alternatives, positions)}


def completion_logprobs(
    token_ids: Sequence[int],
    values: Iterator[float | None],
    positions: Iterable[TokenLogprob | None],
    offsets: Iterator[int],
    names: TokenNames,
    count: int,
) -> dict[str, Any]:
    """The `logprobs` of a completion's choice, with `count` alternatives for each token.

    The first four arguments have an entry for each token. `values` are the tokens' logprobs. A
    value and a position are None where there is no logprob, as for a prompt's first token.
    """

    def top(position: TokenLogprob) -> dict[str, float]:
        by_name: dict[str, float] = {}
        chosen = (position.token_id, position.logprob)
        for token_id, logprob in (*_alternatives(position, count).items(), chosen):
            by_name.setdefault(names.name(token_id), logprob)  # of two with one name, the likelier
        return by_name

    return {
        "tokens": map(names.name, token_ids),
        "token_logprobs": values,
        "top_logprobs": (top(position) if position else None for position in positions),
        "text_offset": offsets,
    }


def prompt_logprobs(
    positions: Iterable[TokenLogprob], names: TokenNames, count: int
) -> Iterator[dict[int, Any] | None]:
    """vLLM's `prompt_logprobs`: for each token, itself and the `count` likeliest, by token id."""

    def entry(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
        return {"logprob": logprob, "rank": rank, "decoded_token": names.name(token_id)}

    def entries(position: TokenLogprob) -> dict[int, Any]:
        by_id = {position.token_id: entry(position.token_id, position.logprob, position.rank)}
        for rank, (token_id, logprob) in enumerate(islice(position.top.items(), count), 1):
            by_id[token_id] = entry(token_id, logprob, rank)
        return by_id

    return chain([None], map(entries, positions))  # nothing predicts the first token


def _alternatives(position: TokenLogprob, count: int | None = None) -> dict[int, float]:
    """The `count` likeliest tokens, and then those that the request's `logprob_token_ids` lists.

    Without `count`, it takes all the likeliest tokens that the engine sent.
    """
    return dict(islice(position.top.items(), count)) | position.listed
