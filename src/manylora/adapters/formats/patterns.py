"""Matches modules against `rank_pattern` and `alpha_pattern`, within limits of time and size.

The keys of those maps are regular expressions, and come from whoever made the adapter.
"""

import math
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import regex

from manylora.spec.errors import AdapterError

MAX_SECONDS = 2.0  # of processor time, for all keys of one map
MAX_UNROLLED = 20_000  # characters in one key, with its repeats written out

Value = TypeVar("Value")


def look_up(field: str, patterns: Mapping[str, Value], paths: list[str]) -> dict[str, Value]:
    """Give each path the value of the first key that matches it, or a tail of it after a dot.

    Paths that no key matches are left out. `field` is the map's name, for errors.
    """
    found: dict[str, Value] = {}
    deadline = time.thread_time() + MAX_SECONDS
    for key, value in patterns.items():
        if _unrolled_size(key) > MAX_UNROLLED:
            raise _too_costly(field, key)
        try:
            seconds_left = deadline - time.thread_time()
            if seconds_left <= 0:
                raise TimeoutError
            matches = _compile(key, seconds_left)
            for path in paths:
                if path not in found and matches(path):
                    found[path] = value
                if time.thread_time() > deadline:
                    raise TimeoutError
        except (TimeoutError, RecursionError, MemoryError) as error:
            raise _too_costly(field, key) from error
        except (regex.error, ValueError) as error:
            raise AdapterError(
                f"the key {key!r:.80} of {field} is not a regular expression: {error}."
            ) from error
    return found


def _too_costly(field: str, key: str) -> AdapterError:
    return AdapterError(
        f"{field} is too costly to match, at the key {key!r:.80}. Use fewer or simpler keys."
    )


def _compile(key: str, seconds: float) -> Callable[[str], object]:
    """Return a function that matches a path as PEFT does, and may take `seconds` for it."""
    pattern = rf"(.*\.)?({key})$"
    # EVA writes a key for each module. Plain paths cannot backtrack, and `re` is quicker on them.
    if re.fullmatch(r"[\w.]*", key):
        return re.compile(pattern).match
    return partial(regex.compile(pattern, cache_pattern=False).match, timeout=seconds)


def _unrolled_size(key: str) -> float:
    """An upper bound on a key's compiled size: `regex` writes repeats out, with no time limit."""
    if len(key) > MAX_UNROLLED or re.search(r"\(\?(#|[\w-]*x)", key):
        return math.inf  # comments and verbose mode could hide a repeat from the count below
    # Each {n} makes up to n + 1 copies and each (...)+ makes two, and they may all be nested.
    counts = [int(count) + 1 for count in re.findall(r"\{0*(\d{1,9})", key)]
    return len(key) * math.prod(counts) * 2 ** key.count(")+")
