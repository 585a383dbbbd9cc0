"""Takes a tool's JSON schema apart, for the formats whose arguments are not written as JSON.

llguidance enforces a schema only on JSON. So those formats write the rules for objects and strings
themselves, from *cases*: schemas of one type, without `$ref`, `anyOf`, `oneOf` or `allOf`. A value
that fits a case fits the schema. What cannot be enforced that way raises `ValueError`.
"""

import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from manylora.frontend.structured.grammar_writer import ANY_TEXT, quoted
from manylora.frontend.structured.schema_checks import Schema, SchemaDocument

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPE_NAMES = dict(zip((str, int, float, bool, type(None), list, dict), JSON_TYPES, strict=True))
#: These keywords say nothing of the value, so a case leaves them out.
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions", "$id")
_NOT_IN_THIS_FORMAT = "cannot be enforced in this model's format of calls"

# The days that every year has.
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


class Member(NamedTuple):
    """A property that an object's schema lists."""

    name: str
    schema: Any
    required: bool


def type_of(value: Any) -> str | None:
    """Return the JSON type of a Python value, if it has one."""
    return _TYPE_NAMES.get(type(value))


def stated_types(schema: Schema) -> list[Any]:
    """Return the types that a schema's own keywords name or suggest, which may be none."""
    if "type" in schema:
        return schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    if "const" in schema:
        return [type_of(schema["const"])]
    if isinstance(schema.get("enum"), list):
        return list(dict.fromkeys(map(type_of, schema["enum"])))
    if "properties" in schema:
        return ["object"]
    return ["array"] if "items" in schema else []


def cases_of(schema: Any, document: SchemaDocument) -> list[Schema]:
    """Return the cases of a subschema. A `const` becomes an `enum`, of the case's type only."""
    cases = []
    for plain in _without_combinators(schema, document):
        for kind in stated_types(plain) or JSON_TYPES:
            case = plain | {"type": kind}
            if "enum" in case:
                case["enum"] = [value for value in case["enum"] if _has_type(value, kind)]
            if case.get("enum") != []:
                cases.append(case)
    return cases


def _has_type(value: Any, kind: str) -> bool:
    return type_of(value) == kind or (kind == "number" and type_of(value) == "integer")


def _without_combinators(schema: Any, document: SchemaDocument) -> list[Schema]:
    """Return alternatives that have no `$ref`, `const`, `anyOf`, `oneOf` or `allOf` at the top.

    `oneOf` is read as `anyOf`. Callers first run `GrammarWriter.check`, which refuses a `oneOf`
    whose branches may overlap.
    """
    if not isinstance(schema, dict):
        return [] if schema is False else [{}]
    own = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    conditions = [[part] for part in own.pop("allOf", ())]  # one schema of each list must hold
    conditions += [own.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in own]
    if "const" in own:
        conditions.append([{"enum": [own.pop("const")]}])
    if "$ref" in own:
        target = document.target(own)
        if target is None:
            raise ValueError(f"$ref {own['$ref']!r:.100} {_NOT_IN_THIS_FORMAT}")
        conditions.append([target])
        del own["$ref"]

    results = [own]
    for branches in conditions:
        options = [each for branch in branches for each in _without_combinators(branch, document)]
        merged = [_both(result, option) for result in results for option in options]
        results = [each for each in merged if each.get("type") != []]
    return results


def _both(first: Schema, second: Schema) -> Schema:
    """Return a schema for the values that fit both."""
    for one, other in ((first, second), (second, first)):
        unlisted = other.get("properties", {}).keys() - one.get("properties", {}).keys()
        if unlisted and one.get("additionalProperties", True) is not True:
            raise ValueError(f"additionalProperties in a combined schema {_NOT_IN_THIS_FORMAT}")
    both = first | second
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if ours == theirs:
            continue
        if key == "type":
            both[key] = _common_types(stated_types(first), stated_types(second))
        elif key == "enum":
            both[key] = [value for value in ours if value in theirs]
        elif key == "required":
            both[key] = [*ours, *theirs]
        elif key == "properties":
            both[key] = ours | theirs
            for name in ours.keys() & theirs.keys():
                both[key][name] = {"allOf": [ours[name], theirs[name]]}
        else:
            raise ValueError(f"two values of {key!r:.40} for one argument {_NOT_IN_THIS_FORMAT}")
    return both


def _common_types(first: list[str], second: list[str]) -> list[str]:
    """Return the types in both lists. "integer" and "number" have the integers in common."""
    common = [kind for kind in first if kind in second]
    if "integer" not in common and all({"integer", "number"} & {*each} for each in (first, second)):
        common.append("integer")
    return common


def members_of(case: Schema) -> tuple[list[Member], Any]:
    """Return the properties that an object's case lists, and the schema of any others.

    That schema is False if the case lists properties and says nothing of others, because a model
    should not make up arguments.
    """
    for keyword in ("patternProperties", "minProperties", "maxProperties", "enum"):
        if keyword in case:
            raise ValueError(f"{keyword} of an object {_NOT_IN_THIS_FORMAT}")
    listed = case.get("properties", {})
    required = case.get("required", ())
    # A name that is required but not listed has the schema of `additionalProperties`.
    unlisted = {name: case.get("additionalProperties", True) for name in required}
    schemas = listed | {name: schema for name, schema in unlisted.items() if name not in listed}
    members = [
        Member(name, schema, name in required)
        for name, schema in schemas.items()
        if schema is not False
    ]
    return members, case.get("additionalProperties", not listed)


def other_names(case: Schema, pattern: str) -> str:
    """A terminal's expression for the names that match a regex and that a case does not list.

    These are the keys of additional properties. Leaving out the listed names keeps a listed
    property from being written under the schema of the others.
    """
    listed = [*case.get("properties", ()), *case.get("required", ())]
    if not listed:
        return f"/{pattern}/"
    return f"/{pattern}/ & ~({' | '.join(map(quoted, listed))})"


def string_conditions(case: Schema) -> list[str]:
    """Terminals' expressions that a string of this case must all match, written without quotes."""
    conditions = []
    if "enum" in case:
        conditions.append(f"({' | '.join(map(quoted, case['enum']))})")
    if "minLength" in case or "maxLength" in case:
        longest = int(case["maxLength"]) if "maxLength" in case else ""
        conditions.append(f"/(?s:.){{{int(case.get('minLength', 0))},{longest}}}/")
    if "format" in case:
        if case["format"] not in _STRING_FORMATS:
            raise ValueError(f"the format {case['format']!r:.40} {_NOT_IN_THIS_FORMAT}")
        conditions.append(_regex(_STRING_FORMATS[case["format"]]))
    if "pattern" in case:
        # A pattern may match anywhere in the string, except at an end for which it has an anchor.
        pattern = case["pattern"]
        before = "" if re.search(r"(?<![\[\\])\^", pattern) else ANY_TEXT
        after = "" if re.search(r"(?<!\\)\$", pattern) else ANY_TEXT
        conditions.append(f"({before} {_regex(pattern)} {after})")
    return conditions


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"  # as in JSON Schema, \d and \w are ASCII only


def standalone(case: Schema, document: SchemaDocument) -> Schema:
    """Return a case as a whole schema, with a copy of the document if it refers to that.

    `GrammarWriter.json` needs this, since it is given no document in which to look up a `$ref`.
    """
    moved = _with_moved_refs(case)
    if "$ref" not in str(case):
        return moved
    root = {key: value for key, value in document.root.items() if key != "$id"}
    return moved | {"$defs": {"root": _with_moved_refs(root)}}


def _with_moved_refs(value: Any) -> Any:
    """Return a copy whose pointers start at `#/$defs/root` where they started at `#`."""
    if isinstance(value, list):
        return [_with_moved_refs(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _with_moved_refs(item) for key, item in value.items()}
    ref = value.get("$ref")
    if isinstance(ref, str) and (ref == "#" or ref.startswith("#/")):
        moved["$ref"] = "#/$defs/root" + ref.removeprefix("#")
    return moved
