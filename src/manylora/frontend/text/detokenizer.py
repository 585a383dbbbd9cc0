"""Tokens to text, one at a time: whole characters only, and nothing of a stop string."""

import json
import re
from codecs import utf_8_decode
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

from manylora.spec.errors import GenerationError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's token for one raw byte


class TokenBytes(dict[int, bytes]):
    """Maps a token id to the bytes that the token adds to a text, worked out on first use.

    Decoding by bytes costs one look-up a token, keeps a first token's leading space, and treats
    broken UTF-8 the same whether it is streamed or not. An id without a token has no bytes.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added_tokens.items() if token.special)
        self._decoder_types: set[str] = set()
        if tokenizer.decoder:
            self._decoder_types = decoder_types(json.loads(tokenizer.decoder.__getstate__()))
        self._byte_of_letter = _byte_level_alphabet()

    def ids_of(self, words: Iterable[str]) -> set[int]:
        """Return the ids of those words that are single tokens."""
        ids = map(self._tokenizer.token_to_id, words)
        return {token_id for token_id in ids if token_id is not None}

    def __missing__(self, token_id: int) -> bytes:
        try:
            data = self._decode(token_id)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in tokenizers' Rust code is no `Exception`
            message = f"the tokenizer cannot decode token {token_id}: {error!s:.200}"
            raise GenerationError(message) from error
        self[token_id] = data
        return data

    def _decode(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoder_types:
            in_alphabet = set(token) <= self._byte_of_letter.keys()
            if token_id in self._added_tokens or not in_alphabet:
                return token.encode()
            return bytes(self._byte_of_letter[letter] for letter in token)
        byte_token = _BYTE_TOKEN.fullmatch(token)
        if byte_token and "ByteFallback" in self._decoder_types:
            return bytes.fromhex(byte_token[1])
        decoder = self._tokenizer.decoder
        if decoder is None:  # tokenizers then joins tokens with spaces
            return f" {token}".encode()
        # Decoders strip a space from the start of a text, so put another token there.
        return decoder.decode(["a", token]).removeprefix("a").encode()


def decoder_types(decoder: dict[str, Any]) -> set[str]:
    """Return the types in a tokenizer.json's `decoder`, which may be a nested sequence."""
    types = {decoder["type"]}
    for inner in decoder.get("decoders", ()):
        types |= decoder_types(inner)
    return types


def _byte_level_alphabet() -> dict[str, int]:
    """Map GPT-2's letters to bytes: printable bytes are themselves, the rest start at U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(0x100 + i): byte for i, byte in enumerate(others)}


class Detokenizer:
    """Decodes one sequence as it grows. The bytes of an unfinished character wait for the rest."""

    def __init__(
        self, token_bytes: TokenBytes, skip_special_tokens: bool, keep: Sequence[str] = ()
    ) -> None:
        """`keep` names special tokens that stay in the text even if the others are skipped.

        They are the markers that the parser of reasoning and tool calls has to see.
        """
        self._token_bytes = token_bytes
        self._skipped = token_bytes.special_ids if skip_special_tokens else frozenset()
        if keep:
            self._skipped -= token_bytes.ids_of(keep)
        self._unfinished = b""

    def add(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        if token_id in self._skipped:
            return ""
        data = self._unfinished + self._token_bytes[token_id]
        text, used = utf_8_decode(data, "replace", False)  # False: more bytes may follow
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """End the text. An unfinished character becomes U+FFFD."""
        text = self._unfinished.decode(errors="replace")
        self._unfinished = b""
        return text


class StopStrings:
    """Passes text through up to the first stop string, and holds back what may start one."""

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        """With `keep_match`, the stop string itself is passed through too."""
        self._stops = stops
        self._keep_match = keep_match
        self._first_letters = {stop[0] for stop in stops}
        self._held = ""
        self.match: str | None = None  # the stop string, once one was found

    def add(self, text: str) -> str:
        """Take more text, and return what can now be sent."""
        text = self._held + text
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            # The match that ends first wins, so the outcome does not depend on where tokens end.
            end, start = min(matches)
            self.match = text[start:end]
            self._held = ""
            return text[:end] if self._keep_match else text[:start]
        held_from = self._first_possible_start(text)
        self._held = text[held_from:]
        return text[:held_from]

    def flush(self) -> str:
        """End the text, and return what was held back."""
        text = self._held
        self._held = ""
        return text

    def _first_possible_start(self, text: str) -> int:
        """Return where the text's tail may be the start of a stop string, or else its length."""
        for index, letter in enumerate(text):
            if letter in self._first_letters:
                tail = text[index:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return index
        return len(text)
