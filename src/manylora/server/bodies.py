"""Turns a request's JSON into fields, and those into a checked struct."""

import re
from codecs import BOM_UTF8
from typing import Annotated, Any, TypeVar

import msgspec

from manylora.server.large_json.json_limits import check_json_limits
from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

T = TypeVar("T")
#: The type of a field that holds an adapter's name or a path.
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


def read_object(data: bytes | bytearray, quotas: Quotas = Quotas()) -> dict[str, Any]:
    """A body's fields, without those that are null: clients send null for "not set"."""
    check_json_limits(data, quotas.max_json_depth)
    start = len(BOM_UTF8) if data.startswith(BOM_UTF8) else 0
    try:
        fields = msgspec.json.decode(memoryview(data)[start:])
    except UnicodeDecodeError:
        raise RequestError("the request is not valid UTF-8.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"the request is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the request must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    """The fields as the struct `kind`. The `RequestError` for a wrong field names that field."""
    try:
        # Not strict: the other servers take 4.0 and "4" for 4, and tables get exported that way.
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise RequestError(f"{error!s:.500}", field[1] if field else None) from None
    except (OverflowError, SystemError):  # msgspec 0.19, at an integer too large for a float
        raise RequestError("a number in the request is out of range.") from None
