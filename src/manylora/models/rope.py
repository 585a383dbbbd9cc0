"""Reads a rotary embedding from config.json, as transformers 4 and 5 write it.

Version 4 has `rope_theta` and `rope_scaling`. Version 5 has both inside `rope_parameters`.

A *pair* is two dimensions of a head that RoPE rotates together, at one frequency. The *trained*
context is the one that the model had before RoPE scaling.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from manylora.spec.errors import ModelError
from manylora.spec.model.rope import Rope

Fields = Mapping[str, Any]
_TRAINED_CONTEXT = "original_max_position_embeddings"


def rope_fields(config: Fields) -> dict[str, Any]:
    """The config's fields about RoPE scaling, wherever it has them, without nulls."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError("rope_parameters that differ by layer type are not supported.")
    return {key: value for key, value in given.items() if value is not None}


def read_rope(
    config: Fields, head_dim: int, partial: bool = False, interleaved: bool = False
) -> Rope:
    """`partial` says that the family honours a `partial_rotary_factor`, which is else refused.

    `interleaved` says that a pair is neighbouring dimensions, as in GPT-J, and not one dimension
    from each half of those that rotate.
    """
    given = rope_fields(config)
    given.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    given.setdefault("partial_rotary_factor", config.get("partial_rotary_factor") or 1.0)
    theta = float(given["rope_theta"])
    if not 1 < theta < math.inf:
        raise ModelError(f"config.json: rope_theta is {theta}, not a number above 1.")
    share = given["partial_rotary_factor"]
    kind = given.get("rope_type", given.get("type", "default"))
    context = config["max_position_embeddings"]
    if kind == "proportional" and 0 < share <= 1 and head_dim % 2 == 0:
        frequencies = _proportional(head_dim, share, theta, given.get("factor", 1.0))
        return Rope(frequencies=frequencies, context=context, interleaved=interleaved)
    dims = int(head_dim * share)
    if dims % 2 or not 0 < dims <= head_dim or (dims != head_dim and not partial):
        raise ModelError(f"a partial_rotary_factor of {share} is not supported for this model.")

    frequencies = tuple(theta ** (-i / dims) for i in range(0, dims, 2))
    unscaled = Rope(frequencies=frequencies, context=context, interleaved=interleaved)
    trained = config.get(_TRAINED_CONTEXT) or given.get(_TRAINED_CONTEXT) or context

    if kind in ("default", "mrope"):
        return unscaled
    if kind == "linear":
        return replace(unscaled, frequencies=tuple(f / given["factor"] for f in frequencies))
    if kind == "llama3":
        return _wavelength_scaling(unscaled, given, trained)
    factor = given.get("factor", context / trained)
    # Early LongRoPE checkpoints call it "su" or "yarn".
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in given):
        return _longrope(unscaled, given, trained, factor)
    if kind == "yarn":
        return _yarn(unscaled, given, theta, trained, factor)
    raise ModelError(
        f"rope type {kind!r} is not supported; default, linear, llama3, yarn, longrope and "
        "proportional are."
    )


def read_rope_of_layer_type(config: Fields, head_dim: int, layer_type: str, theta: float) -> Rope:
    """For a family whose "sliding_attention" and "full_attention" layers rotate differently.

    `theta` applies unless `rope_parameters` has one for this layer type. Version 4's
    `rope_scaling` is for the layers with full attention only.
    """
    given = dict((config.get("rope_parameters") or {}).get(layer_type) or {})
    if layer_type == "full_attention":
        given |= config.get("rope_scaling") or {}
    flat = {**config, "rope_parameters": given, "rope_scaling": None, "rope_theta": theta}
    return read_rope(flat, head_dim)


def with_axes(rope: Rope, config: Fields) -> Rope:
    """Make it M-RoPE: by `mrope_section`, runs of pairs follow time, row and column in turn."""
    sections = rope_fields(config).get("mrope_section") or config["mrope_section"]
    pairs = len(rope.frequencies)
    if sum(sections) != pairs or min(sections) < 0:
        raise ModelError(
            f"config.json: mrope_section is {sections}, which does not add up to the {pairs} "
            "rotary pairs of a head."
        )
    axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    return replace(rope, axes=axes)


def with_interleaved_axes(rope: Rope, config: Fields) -> Rope:
    """Make it M-RoPE in which single pairs follow time, row and column in turn.

    Once the row or the column has as many pairs as `mrope_section` says, time takes its turns.
    """
    sections = rope_fields(config).get("mrope_section") or config["mrope_section"]
    if len(sections) != 3 or min(sections) < 0:
        raise ModelError(f"config.json: mrope_section is {sections}, not three counts of pairs.")
    axes = []
    for pair in range(len(rope.frequencies)):
        turn, axis = divmod(pair, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return replace(rope, axes=tuple(axes))


def yarn_magnitude(factor: float, mscale: float) -> float:
    """How much YaRN sharpens attention in a context that is `factor` times as long."""
    if factor <= 1:
        return 1.0
    return 0.1 * mscale * math.log(factor) + 1


def _proportional(head_dim: int, share: float, theta: float, factor: float) -> tuple[float, ...]:
    """The pairs and frequencies of a whole head, of which only the fastest `share` turn."""
    turning = int(share * head_dim // 2)
    frequencies = tuple(theta ** (-2 * pair / head_dim) / factor for pair in range(turning))
    return frequencies + (0.0,) * (head_dim // 2 - turning)


def _wavelength_scaling(rope: Rope, given: Fields, trained: int) -> Rope:
    """The "llama3" type: slow those pairs that turned only a few times in the trained context."""
    low = given["low_freq_factor"]
    high = given["high_freq_factor"]
    turns = [trained * frequency / (2 * math.pi) for frequency in rope.frequencies]
    kept = [(count - low) / (high - low) for count in turns]
    return replace(rope, frequencies=_blend(rope.frequencies, kept, given["factor"]))


def _yarn(rope: Rope, given: Fields, theta: float, trained: int, factor: float) -> Rope:
    """Keep the fast pairs, slow the slow ones by `factor`, and ramp linearly in between."""
    pairs = len(rope.frequencies)

    def pair_with(turns: float) -> float:
        """The index of the pair that turns so many times in the trained context."""
        return pairs * math.log(trained / (turns * 2 * math.pi)) / math.log(theta)

    low = pair_with(given.get("beta_fast") or 32)
    high = pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    # transformers clamps to the last dimension, not to the last pair, and that sets the slope.
    high = min(high, 2 * pairs - 1)
    ramp_length = (high - low) or 0.001  # never 0, since it is a divisor
    kept = [1 - (pair - low) / ramp_length for pair in range(pairs)]

    magnitude = yarn_magnitude(factor, 1)
    if given.get("mscale") and given.get("mscale_all_dim"):
        magnitude = yarn_magnitude(factor, given["mscale"])
        magnitude /= yarn_magnitude(factor, given["mscale_all_dim"])
    return replace(
        rope,
        frequencies=_blend(rope.frequencies, kept, factor),
        magnitude=given.get("attention_factor", magnitude),
        context=max(rope.context, int(trained * factor)),
    )


def _longrope(rope: Rope, given: Fields, trained: int, factor: float) -> Rope:
    """Slow each pair by its own factor: one set up to the trained context, and another beyond."""

    def slowed(name: str) -> tuple[float, ...]:
        divisors = given[name]
        if len(divisors) != len(rope.frequencies):
            raise ModelError(f"{name} has {len(divisors)} entries, not {len(rope.frequencies)}.")
        return tuple(f / divisor for f, divisor in zip(rope.frequencies, divisors, strict=True))

    magnitude = 1.0
    if factor > 1:
        magnitude = math.sqrt(1 + math.log(factor) / math.log(trained))
    return replace(
        rope,
        frequencies=slowed("short_factor"),
        magnitude=given.get("attention_factor", magnitude),
        long_after=trained,
        long_frequencies=slowed("long_factor"),
    )


def _blend(frequencies: tuple[float, ...], kept: list[float], factor: float) -> tuple[float, ...]:
    """Keep each frequency by its share in `kept`, from 0 to 1, and slow the rest by `factor`."""
    blended = []
    for frequency, share in zip(frequencies, kept, strict=True):
        share = min(max(share, 0.0), 1.0)
        blended.append(frequency * (share + (1 - share) / factor))
    return tuple(blended)
