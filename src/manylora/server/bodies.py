"""JSON from a stranger, to a checked struct."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

T = TypeVar("T")
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]  # or a path
_CONTAINERS = frozenset((dict, list))


def read_object(data: bytes | bytearray, quotas: Quotas = Quotas()) -> dict[str, Any]:
    """A body's fields, without those that are null: clients send null for "not set"."""
    try:
        fields = msgspec.json.decode(memoryview(data)[3 * data.startswith(BOM_UTF8) :])
    except RecursionError:
        raise _too_deep(quotas.max_json_depth) from None
    except UnicodeDecodeError:
        raise RequestError("the request is not valid UTF-8.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"the request is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the request must be a JSON object.")
    _check_depth(fields, quotas.max_json_depth)
    return {name: value for name, value in fields.items() if value is not None}


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        # Not strict: the other servers take 4.0 and "4" for 4, and tables get exported that way.
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise RequestError(f"{error!s:.500}", named[1] if named else None) from None
    except (OverflowError, SystemError):  # msgspec 0.19, at an integer too large for a float
        raise RequestError("a number in the request is out of range.") from None


def refuse(fields: Mapping[str, Any], unsupported: Mapping[str, tuple[Any, ...]]) -> None:
    """`unsupported` has fields that would change the answer, and their values that would not."""
    for name, harmless in unsupported.items():
        if name in fields and fields[name] not in harmless:
            raise RequestError(f"{name} is not supported; leave it out.", name)


def _check_depth(fields: dict[str, Any], limit: int) -> None:
    level: list[Any] = [fields]
    for _ in range(limit):
        inner: list[Any] = []
        for container in level:
            values = container.values() if type(container) is dict else container
            if not _CONTAINERS.isdisjoint(map(type, values)):  # passes token ids at C's speed
                inner += (value for value in values if type(value) in _CONTAINERS)
        if not (level := inner):
            return
    raise _too_deep(limit)


def _too_deep(limit: int) -> RequestError:
    return RequestError(f"the JSON is nested more than {limit} levels deep (--max-json-depth).")
