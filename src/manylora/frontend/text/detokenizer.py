"""Tokens to text, one at a time: whole characters only, and nothing of a stop string."""

import json
import re
from codecs import utf_8_decode
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds to a text, worked out on first use.

    Decoding by bytes costs one look-up a token, keeps a first token's leading space, and treats
    broken UTF-8 the same whether it is streamed or not. An id without a token has no bytes.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(i for i, token in self._added.items() if token.special)
        decoder = tokenizer.decoder
        self._steps = set(_steps(json.loads(decoder.__getstate__()))) if decoder else set()
        self._alphabet = _byte_alphabet()

    def ids_of(self, words: Iterable[str]) -> set[int]:
        """Of those words that are single tokens."""
        return {i for word in words if (i := self._tokenizer.token_to_id(word)) is not None}

    def __missing__(self, token_id: int) -> bytes:
        piece = self[token_id] = self._spell(token_id)
        return piece

    def _spell(self, token_id: int) -> bytes:
        if (token := self._tokenizer.id_to_token(token_id)) is None:
            return b""
        if "ByteLevel" in self._steps:
            if token_id in self._added or not set(token) <= self._alphabet.keys():
                return token.encode()
            return bytes(self._alphabet[letter] for letter in token)
        if "ByteFallback" in self._steps and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if (decoder := self._tokenizer.decoder) is None:
            return f" {token}".encode()
        # Decoders treat the start of a text specially, so put another token there.
        return decoder.decode(["a", token]).removeprefix("a").encode()


def _steps(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for inner in decoder.get("decoders", ()):
        yield from _steps(inner)


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: printable ones as themselves, the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    rest = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(rest)}


class Detokenizer:
    """One sequence's text. The bytes of an unfinished character wait for the rest of it."""

    def __init__(
        self, pieces: TokenBytes, skip_special_tokens: bool, keep: Sequence[str] = ()
    ) -> None:
        self._pieces = pieces
        self._skipped = pieces.special if skip_special_tokens else frozenset()
        if keep:
            self._skipped -= pieces.ids_of(keep)
        self._unfinished = b""

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._unfinished + self._pieces[token_id]
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")


class StopStrings:
    """Passes text through up to the first stop string, holding back what may be its start."""

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.match: str | None = None

    def add(self, text: str) -> str:
        text = self._held + text
        # The match that ends first wins, so the outcome does not depend on where tokens end.
        found = [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            end, start = min(found)
            self.match, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe = self._first_possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _first_possible_start(self, text: str) -> int:
        for at, letter in enumerate(text):
            if letter in self._initials:
                tail = text[at:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return at
        return len(text)
