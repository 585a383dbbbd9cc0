"""SGLang's fields that hold one value for all prompts, or a list with one for each."""

from typing import TypeVar

from manylora.spec.errors import RequestError

T = TypeVar("T")


def for_each(value: T | list[T], count: int, name: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries, but there are {count} prompts.", name)
    return value


def joint_salt(salt: str | None, extra_key: str | None) -> str | None:
    """Two fields divide the cache. The length keeps their border apart."""
    return f"{len(salt or '')}:{salt or ''}{extra_key}" if extra_key else salt
