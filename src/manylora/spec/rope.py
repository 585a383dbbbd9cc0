"""A model's rotary position embedding, as transformers 4 and 5 write it in config.json."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from manylora.spec.errors import ModelError


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Pair i of a head turns by `position * frequencies[i]`; dimensions past the pairs do not."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies cos and sin
    interleaved: bool = False  # pairs are neighbours (2i, 2i + 1), not halves (i, i + pairs)
    # LongRoPE: a sequence longer than `long_after` uses other frequencies at all its positions.
    long_after: int | None = None
    long_frequencies: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()  # with images: for each pair, whether time, row or column turns it


def rope_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError("rope_parameters that differ by layer type are not supported.")
    return {key: value for key, value in given.items() if value is not None}


def read_rope(config: Mapping[str, Any], head_dim: int, partial: bool) -> tuple[Rope, int]:
    """Return the embedding and the longest context that it reaches."""
    given = rope_fields(config)
    kind = given.get("rope_type", given.get("type", "default"))
    theta = float(given.get("rope_theta", config.get("rope_theta", 10000.0)))
    if not 1 < theta < math.inf:
        raise ModelError(f"config.json: rope_theta is {theta}, not a number above 1.")
    share = given.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1.0)
    dims = int(head_dim * share)
    if dims % 2 or not 0 < dims <= head_dim or (dims != head_dim and not partial):
        raise ModelError(f"a partial_rotary_factor of {share} is not supported for this model.")
    context = config["max_position_embeddings"]
    name = "original_max_position_embeddings"
    trained = config.get(name) or given.get(name, context)
    plain = [theta ** (-i / dims) for i in range(0, dims, 2)]

    if kind in ("default", "mrope"):
        return Rope(frequencies=tuple(plain)), context
    if kind == "linear":
        return Rope(frequencies=tuple(f / given["factor"] for f in plain)), context
    if kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        kept = [(trained * f / (2 * math.pi) - low) / (high - low) for f in plain]
        return Rope(frequencies=_blend(plain, kept, given["factor"])), context
    factor = given.get("factor", context / trained)
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in given):
        return _longrope(given, plain, trained, factor), context
    if kind == "yarn":
        return _yarn(given, plain, theta, trained, factor), max(context, int(trained * factor))
    raise ModelError(
        f"rope type {kind!r} is not supported; default, linear, llama3, yarn and longrope are."
    )


def with_axes(rope: Rope, sections: list[int]) -> Rope:
    """Runs of pairs follow time, row and column in turn."""
    pairs = len(rope.frequencies)
    if sum(sections) != pairs or min(sections) < 0:
        raise ModelError(
            f"config.json: mrope_section is {sections}, which does not add up to the {pairs} "
            "rotary pairs of a head."
        )
    axes = (index % 3 for index, size in enumerate(sections) for _ in range(size))
    return msgspec.structs.replace(rope, axes=tuple(axes))


def yarn_gain(factor: float, weight: float) -> float:
    return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0


def _blend(plain: list[float], kept: list[float], factor: float) -> tuple[float, ...]:
    """Keep each frequency by its share of `kept`, and slow the rest of it by `factor`."""
    shares = (min(max(share, 0.0), 1.0) for share in kept)
    return tuple(f * (s + (1 - s) / factor) for f, s in zip(plain, shares, strict=True))


def _yarn(
    given: dict[str, Any], plain: list[float], theta: float, trained: int, factor: float
) -> Rope:
    def pair_with(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * 2 * math.pi)) / math.log(theta)

    low, high = pair_with(given.get("beta_fast") or 32), pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    kept = [1 - (i - low) / (high - low or 0.001) for i in range(len(plain))]
    magnitude = yarn_gain(factor, 1)
    if given.get("mscale") and given.get("mscale_all_dim"):
        magnitude = yarn_gain(factor, given["mscale"]) / yarn_gain(factor, given["mscale_all_dim"])
    return Rope(
        frequencies=_blend(plain, kept, factor), magnitude=given.get("attention_factor", magnitude)
    )


def _longrope(given: dict[str, Any], plain: list[float], trained: int, factor: float) -> Rope:
    def slowed(name: str) -> tuple[float, ...]:
        if len(given[name]) != len(plain):
            raise ModelError(f"{name} has {len(given[name])} entries, not {len(plain)}.")
        return tuple(f / by for f, by in zip(plain, given[name], strict=True))

    magnitude = math.sqrt(1 + math.log(factor) / math.log(trained)) if factor > 1 else 1.0
    return Rope(
        frequencies=slowed("short_factor"),
        magnitude=given.get("attention_factor", magnitude),
        long_after=trained,
        long_frequencies=slowed("long_factor"),
    )
