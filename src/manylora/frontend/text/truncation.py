"""Finds the first or last tokens of a huge text without tokenizing all of it.

Only a *window* at the wanted end is tokenized. Tokens next to the window's cut may be wrong, but in
ordinary text the error dies out within a word or two. That is tested, not assumed: the cut is moved
through as many characters as a long token has, so that one of these cuts is a true token boundary.
If the tokens a little further in are the same for every cut, the cut is *stable*, and from there on
the window's tokens are those of the whole text.

No cut is stable inside a *run* like "aaaa...", where the last tokens depend on where the run began.
A run is shortened instead, by a length that leaves its tokens in step.
"""

from collections.abc import Callable
from typing import Literal, TypeVar

End = Literal["first", "last"]
Sliceable = TypeVar("Sliceable", str, list[int])

_CUTS = 128  # neighbouring cuts that are tried
_EDGE = 384  # characters next to the cut, within which they must come to agree
_AGREEING = 16  # tokens that they must agree on
_MIN_SAVING = 2**16  # characters; to leave out fewer saves less than testing a cut costs
_RUN_SAMPLE = 8192  # characters from which a run's period is found
_MAX_PERIOD = 512  # characters


class Truncator:
    def __init__(self, encode_batch: Callable[[list[str]], list[list[int]]], end: End) -> None:
        """`encode_batch` tokenizes without special tokens. `end` names the tokens to be kept."""
        self._encode_batch = encode_batch
        self._end = end

    def shorten(self, text: str, count: int) -> str:
        """Return a text, short if possible, that has the same `count` tokens at the kept end."""
        size = 4 * count + 4096
        has_enough = False  # whether the window holds `count` tokens, apart from its edge
        while size + _MIN_SAVING < len(text):
            window = self._keep(text, size)
            edge = self._drop(window, size - _EDGE)
            is_stable = self._is_stable(edge)
            if is_stable or not has_enough:
                window_ids, edge_ids = self._encode_batch([window, edge])
                has_enough = len(window_ids) - len(edge_ids) >= count + _AGREEING
            if has_enough and is_stable:
                return window
            if has_enough:
                text = self._shorten_run(text, size)
            size *= 2
        return text

    def _keep(self, items: Sliceable, count: int) -> Sliceable:
        """Return the `count` items at the kept end."""
        return items[:count] if self._end == "first" else items[-count:]

    def _drop(self, text: str, count: int) -> str:
        """Return all but the `count` characters at the kept end."""
        return text[count:] if self._end == "first" else text[:-count]

    def _is_stable(self, edge: str) -> bool:
        """Whether the tokens at the inner end of `edge` are the same wherever the cut is."""
        if edge.isspace():  # a special token beyond the cut may swallow any amount of white space
            return False
        variants = [self._keep(edge, len(edge) - shift) for shift in range(_CUTS)]
        endings = {tuple(self._keep(ids, _AGREEING)) for ids in self._encode_batch(variants)}
        return len(endings) == 1

    def _shorten_run(self, text: str, window_size: int) -> str:
        """Take most of a run out of the text, if one begins just outside the window."""
        if self._end == "first":
            sample = text[window_size : window_size + _RUN_SAMPLE]
        else:
            sample = text[-window_size - _RUN_SAMPLE : -window_size]
        period = self._token_period(sample)
        if period is None:
            return text

        # A block is a whole number of periods, so any number of blocks can go. Two of them stay,
        # to keep the text on both sides of the run apart.
        block = self._keep(sample, _RUN_SAMPLE // period * period)
        if self._end == "first":
            start = stop = window_size
            while text.startswith(block, stop):
                stop += len(block)
        else:
            start = stop = len(text) - window_size
            while text.endswith(block, 0, start):
                start -= len(block)
        if stop - start <= 2 * len(block):
            return text
        return text[:start] + 2 * block + text[stop:]

    def _token_period(self, sample: str) -> int | None:
        """Return after how many characters a run's tokens repeat, or None if this is no run."""
        text_period = sample.find(sample[: len(sample) // 2], 1)
        if text_period < 0:
            return None
        [whole] = self._encode_batch([sample])
        for period in range(text_period, _MAX_PERIOD + 1, text_period):
            [shorter] = self._encode_batch([self._keep(sample, len(sample) - period)])
            if self._keep(shorter, _AGREEING) == self._keep(whole, _AGREEING):
                return period
        return None
