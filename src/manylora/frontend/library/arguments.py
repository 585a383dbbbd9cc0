"""Checks the arguments that `LLM`'s calls share, and makes a `Query` of each prompt.

A *mix* is several adapters applied at once, each with a weight.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from manylora.frontend.query import Chat, Query, for_each, read_mix
from manylora.spec.errors import RequestError
from manylora.spec.sampling import Sampling

AdapterChoice = str | Mapping[str, float] | None  # a name, a mix with weights, or the base model


def as_list(value: Any, what: str) -> str | list[Any]:
    """Copy a sequence, an array or a tensor to a list, so the caller may change the original.

    A string is returned as it is. `what` names the argument in an error.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return value
    if not isinstance(value, Sequence) or isinstance(value, bytes):
        raise RequestError(f"{what} must be a string or a list, not {type(value).__name__}.")
    return [item if type(item) is int else _unboxed(item) for item in value]


def _unboxed(item: Any) -> Any:
    """Turn a NumPy or torch scalar into a Python number, and leave anything else as it is."""
    return item.item() if getattr(item, "ndim", None) == 0 else item


def make_queries(
    prompts: Sequence[str | list[int] | Chat],
    sampling: Sampling | Sequence[Sampling] | None,
    adapter: AdapterChoice | Sequence[AdapterChoice],
    cache_salt: str | None,
) -> list[Query]:
    """Pair each prompt with its sampling and adapter, which are one for all or one for each."""
    samplings = for_each(Sampling() if sampling is None else sampling, len(prompts), "sampling")
    named = for_each(adapter, len(prompts), "adapter")
    adapters = [read_mix(one) if isinstance(one, Mapping) else one for one in named]
    if not all(isinstance(one, Sampling) for one in samplings):
        raise RequestError("sampling must be a Sampling, or one for each prompt.", "sampling")
    if not all(isinstance(name, str | dict | None) for name in adapters):
        raise RequestError(
            "adapter must be a name, a dict of names to weights or None, or one for each prompt.",
            "adapter",
        )
    return [Query(*parts, cache_salt) for parts in zip(prompts, samplings, adapters, strict=True)]
