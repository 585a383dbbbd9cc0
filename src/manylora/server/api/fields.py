"""Reads a request's fields into its route's struct, so that none that matters is lost.

Every generating and tokenizing route goes through `read_struct`. `field_table` lists the fields
with which any server changes an answer, and for each the *harmless* values, which change nothing.
For the body and for each object in it that has a struct of its own:

- A field that the struct declares is kept, if its size is within the limit (`field_sizes`).
- A field of `field_table` that the struct declares under a synonym is renamed.
- Any other field of `field_table` is refused, unless its value is harmless.
- The remaining fields are ignored, unless the struct forbids unknown fields.
"""

from collections.abc import Mapping
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.server.api.field_sizes import check_size
from manylora.server.api.field_table import ADVICE, GENERATION_FIELDS, SYNONYMS, FieldTable
from manylora.server.bodies import convert
from manylora.spec.errors import RequestError

StructT = TypeVar("StructT", bound=msgspec.Struct)


class _DeclaredField(NamedTuple):
    nullable: bool
    struct: type[msgspec.Struct] | None  # of its value, if that is an object with a struct
    takes_list: bool  # of such objects, too


def read_struct(
    fields: Mapping[str, Any],
    struct: type[StructT],
    frontend: Frontend,
    table: FieldTable = GENERATION_FIELDS,
) -> StructT:
    """Check `fields` and convert them. `table` has the fields that matter on this route."""
    logprobs_mode = (frontend.settings.logprobs_mode,)
    if table.get("logprobs_mode", logprobs_mode) != logprobs_mode:
        table = table | {"logprobs_mode": logprobs_mode}  # only the server's own mode is harmless
    return convert(_screen(fields, struct, table, frontend, prefix=""), struct)


def refuse_fields(fields: Mapping[str, Any], table: FieldTable, prefix: str) -> None:
    """Refuse each field of `table` that is set, in an object that has no struct."""
    for name in _set_fields(fields, table):
        path = prefix + name
        advice = ADVICE.get(name, "leave it out")
        raise RequestError(f"{path} is not supported; {advice}.", path)


def _screen(
    fields: Mapping[str, Any],
    struct: type[msgspec.Struct],
    table: FieldTable,
    frontend: Frontend,
    prefix: str,
) -> dict[str, Any]:
    """The fields that `struct` takes, under its names. `prefix` is the path to this object."""
    declared = _declared_fields(struct)
    # Clients send null for "not set". It is kept only where the struct can hold it.
    kept = {
        name: fields[name]
        for name, field in declared.items()
        if name in fields and (fields[name] is not None or field.nullable)
    }

    is_strict = struct.__struct_config__.forbid_unknown_fields
    for name in _set_fields(fields, table, except_for=declared):
        path = prefix + name
        synonym = _declared_name(name, struct)
        if synonym is None:
            advice = _advice(name, struct)
            raise RequestError(f"{path} is not supported on this route; {advice}.", path)
        if is_strict:
            raise RequestError(f"unknown field `{name}` in {prefix[:-1]}; use {synonym}.", path)
        synonym_is_set = not _is_harmless(kept.get(synonym), table[synonym])
        if synonym_is_set and kept[synonym] != fields[name]:
            raise RequestError(f"{path} means {synonym}, which has another value; give one.", path)
        kept[synonym] = fields[name]
    if is_strict:
        for name, value in fields.items():
            if value is not None and name not in declared and name not in table:
                raise RequestError(f"unknown field `{name:.100}` in {prefix[:-1]}.", prefix[:-1])

    for name, value in kept.items():
        path = prefix + name
        inner = declared[name].struct
        if inner is not None and isinstance(value, dict):
            kept[name] = _screen(value, inner, table, frontend, f"{path}.")
            continue
        check_size(name, value, path, frontend)
        if inner is not None and isinstance(value, list) and declared[name].takes_list:
            entries = list(value)
            for index, entry in enumerate(value):
                if isinstance(entry, dict):  # anything else is for `convert` to refuse
                    entries[index] = _screen(entry, inner, table, frontend, f"{path}[{index}].")
            kept[name] = entries
    return kept


def _set_fields(
    fields: Mapping[str, Any], table: FieldTable, except_for: Mapping[str, Any] = {}
) -> list[str]:
    """The names of the table's fields that hold a value which is not harmless."""
    names = sorted(table.keys() & fields.keys())
    return [
        name
        for name in names
        if name not in except_for and not _is_harmless(fields[name], table[name])
    ]


def _is_harmless(value: Any, harmless: tuple[Any, ...]) -> bool:
    if value is None or value in harmless:
        return True
    # SGLang takes a list with one value for each prompt. A list of token ids is no such list,
    # even if all of them are 0.
    return isinstance(value, list) and not any(value) and int not in set(map(type, value))


def _declared_name(name: str, struct: type[msgspec.Struct]) -> str | None:
    """The name under which `struct` declares this field, if it does."""
    synonyms = next((group for group in SYNONYMS if name in group), ())
    declared = _declared_fields(struct)
    return next((each for each in (name, *synonyms) if each in declared), None)


def _advice(name: str, struct: type[msgspec.Struct]) -> str:
    """What to do about a field that `struct` lacks. An object inside `struct` may have it."""
    for outer_name, field in _declared_fields(struct).items():
        inner_name = _declared_name(name, field.struct) if field.struct else None
        if inner_name:
            return f"use {outer_name}.{inner_name}"
    return ADVICE.get(name, "leave it out")


@cache
def _declared_fields(struct: type[msgspec.Struct]) -> dict[str, _DeclaredField]:
    """The struct's fields, by their names in JSON."""
    declared = {}
    for field in msgspec.structs.fields(struct):
        types = (field.type, *get_args(field.type))  # with the members of a union
        structs = (each for each in types if hasattr(each, "__struct_fields__"))
        declared[field.encode_name] = _DeclaredField(
            nullable=NoneType in types,
            struct=next(structs, None),
            takes_list=any(get_origin(each) is list for each in types),
        )
    return declared
