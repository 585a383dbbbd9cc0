"""Encodes a long JSON reply piece by piece, so that the event loop can do other work in between.

A reply is ordinary JSON data in which any list may be given as an iterator. Its items are then
made only as they are encoded, and dropped at once. So the millions of logprobs of a scored prompt
never exist together, and neither one call of the encoder nor the garbage collector is slowed by
them.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

SLICE_BYTES = 2**16  # of JSON; making this much takes a few milliseconds
_MARK = b"\0"  # JSON has this byte only in escaped form, so it can mark the place of an iterator


def encode_in_pieces(value: Any) -> Iterator[bytes]:
    """The JSON of `value` in pieces, with every iterator in it written as a list."""
    iterators: list[Iterator[Any]] = []

    def mark(unknown: Any) -> msgspec.Raw:
        if not isinstance(unknown, Iterator):
            raise TypeError(f"a {type(unknown).__name__} cannot be written as JSON")
        iterators.append(unknown)
        return msgspec.Raw(_MARK)

    data = msgspec.json.encode(value, enc_hook=mark)
    if not iterators:
        yield data
        return
    start, *after_each = data.split(_MARK)
    yield start
    for items, after in zip(iterators, after_each, strict=True):
        yield b"["
        for position, item in enumerate(items):
            if position:
                yield b","
            yield from encode_in_pieces(item)
        yield b"]" + after


def join_into_slices(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in slices of at least `SLICE_BYTES`. Only the last may be shorter."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        if len(pending) >= SLICE_BYTES:
            yield bytes(pending)
            pending.clear()
    if pending:
        yield bytes(pending)


class GrowingList:
    """A JSON list that a stream sends again in every event, longer each time.

    Each item is encoded once, and its bytes are kept for the later events.
    """

    def __init__(self) -> None:
        self._blocks: list[bytearray] = []  # each holds several items, with commas between them

    def extended_by(self, items: Iterable[Any]) -> Iterator[msgspec.Raw]:
        """The whole list, for `encode_in_pieces`. Read it to its end before the next call."""
        for block in self._blocks:
            yield msgspec.Raw(bytes(block))
        for item in items:
            data = msgspec.json.encode(item)
            if self._blocks and len(self._blocks[-1]) < SLICE_BYTES:
                self._blocks[-1] += b"," + data
            else:
                self._blocks.append(bytearray(data))
            yield msgspec.Raw(data)
