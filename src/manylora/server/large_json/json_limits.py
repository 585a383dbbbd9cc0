"""Refuses JSON that is too deep or has too many parts, before it is decoded.

Decoding is one call that holds the GIL, so it pauses every stream even from a thread. Its time
goes mostly into *parts*: arrays, objects and the keys of objects. Numbers and strings in an array
are cheap, so only the size of the body limits them, and long lists of token ids pass.
"""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from manylora.spec.errors import RequestError

MAX_PARTS = 2**19
_BLOCK_BYTES = 2**18  # scanned at a time; each call on so few bytes is short
_LONGEST_FIELD = 100  # bytes before a colon in which a field's name is looked for


def _table(values: dict[str, int]) -> NDArray[np.int8]:
    """A look-up table by byte, with 0 for the bytes that `values` lacks."""
    table = np.zeros(256, np.int8)
    for character, value in values.items():
        table[ord(character)] = value
    return table


_IS_MARK = _table(dict.fromkeys('"[]{}:', 1)).astype(bool)
_DEPTH_CHANGE = _table({"[": 1, "{": 1, "]": -1, "}": -1})
_STARTS_PART = _table({"[": 1, "{": 1, ":": 1})


def check_json_limits(data: bytes | bytearray, max_depth: int) -> None:
    """Raise `RequestError` if `data` nests deeper than `max_depth` or has over `MAX_PARTS` parts.

    Whether it is valid JSON is left to the decoder.
    """
    if len(data) <= _BLOCK_BYTES and data.count(b"[") + data.count(b"{") <= max_depth:
        return  # as most requests do: too short and too flat to break either limit
    depth = 0
    parts = 0
    field_colon = 0  # the position of the colon after the latest top-level key
    for positions, marks in _punctuation(data):
        depths = depth + np.cumsum(_DEPTH_CHANGE[marks])
        if depths.max() > max_depth:
            raise RequestError(
                f"the JSON is nested more than {max_depth} levels deep (--max-json-depth)."
            )
        counts = parts + np.cumsum(_STARTS_PART[marks])
        field_colons = positions[(marks == ord(":")) & (depths == 1) & (counts <= MAX_PARTS)]
        if len(field_colons):
            field_colon = int(field_colons[-1])
        depth = int(depths[-1])
        parts = int(counts[-1])
        if parts > MAX_PARTS:
            raise _too_many_parts(data[max(field_colon - _LONGEST_FIELD, 0) : field_colon])


def _punctuation(data: bytes | bytearray) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint8]]]:
    """For each block that has any: the positions and bytes of `[]{}:` outside of strings."""
    in_string = False
    start = 0
    while start < len(data):
        block = data[start : start + _BLOCK_BYTES]
        # Blank out the escapes that could be taken for the end of a string.
        block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        values = np.frombuffer(block, np.uint8)
        positions = np.flatnonzero(_IS_MARK[values])
        marks = values[positions]
        is_quote = marks == ord('"')
        inside = np.logical_xor.accumulate(is_quote) ^ in_string
        outside = ~(inside | is_quote)
        if outside.any():
            yield start + positions[outside], marks[outside]
        if len(inside):
            in_string = bool(inside[-1])
        start += len(block)
        if block.endswith(b"\\"):
            start += 1  # skip the byte that this backslash escapes


def _too_many_parts(before_colon: bytes | bytearray) -> RequestError:
    """The error, with the name of the field in which the limit was passed."""
    message = f"the JSON has too many arrays, objects and keys; the limit is {MAX_PARTS}"
    key = re.search(rb'"(\w+)"\s*$', before_colon)
    if key is None:
        return RequestError(f"{message}.")
    field = key[1].decode()
    return RequestError(f"{message}, and it is passed in {field}.", field)
