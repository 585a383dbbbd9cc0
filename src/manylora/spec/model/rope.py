"""A layer's rotary position embedding (RoPE), as plain numbers."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Pair i of a head turns by `position * frequencies[i]`. Dimensions past the pairs do not."""

    frequencies: tuple[float, ...]
    context: int = 0  # the longest sequence that it is meant for
    magnitude: float = 1.0  # multiplies cos and sin
    interleaved: bool = False  # whether pairs are neighbours (2i, 2i + 1) or halves (i, i + pairs)
    # LongRoPE: a sequence longer than `long_after` uses other frequencies at all its positions.
    long_after: int | None = None
    long_frequencies: tuple[float, ...] = ()
    # M-RoPE, for images: for each pair, whether time (0), row (1) or column (2) turns it.
    axes: tuple[int, ...] = ()
    # Queries are multiplied by 1 + query_growth * log(1 + position // query_period).
    query_growth: float = 0.0
    query_period: int = 1

    @classmethod
    def without_rotation(cls, pairs: int, context: int = 0) -> Self:
        """For a layer without RoPE. With frequencies of 0 every angle is 0, so one op serves."""
        return cls(frequencies=(0.0,) * pairs, context=context)
