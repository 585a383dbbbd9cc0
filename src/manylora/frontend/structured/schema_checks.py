"""Refuses JSON schemas that llguidance would compile, but fail on in the middle of an answer.

It also holds the limits on a schema's shape. Each check raises a `ValueError` that names the
keyword. Keywords of the wrong type are passed over here, since llguidance refuses them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

MAX_NESTING = 120  # levels of JSON; llguidance reads 128, and the grammar around it takes some
MAX_REF_CHAIN = 1000
MAX_OPTIONAL_RUN = 1024  # a mask's time grows with the square of this number
TOO_DEEP = f"its nesting is deeper than the recursion limit of {MAX_NESTING} levels"

Schema = dict[str, Any]
#: Whether an object with these keywords may have any property at all.
AllowsProperty = Callable[[Schema], bool]


def check_schema(root: Schema, allows_property: AllowsProperty) -> None:
    """Check every subschema that an answer can reach from the root."""
    document = SchemaDocument(root)
    reachable = document.reachable()
    _check_recursion_ends(document, reachable)
    for schema in reachable:
        _check_optional_run(schema)
    if any("patternProperties" in schema for schema in reachable):
        for schema in reachable:
            parts = document.conjuncts(schema)
            branches = [each for part in parts for each in _branches(part)]
            _check_patterns(parts, allows_property)
            for branch in branches:
                _check_patterns(parts + document.conjuncts(branch), allows_property)


class SchemaDocument:
    """A whole schema, in which `$ref`s can be followed."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._named: dict[str, Schema] = {}  # by the `$ref` that names its `$id` or `$anchor`
        self._index(root, level=1)

    def _index(self, value: Any, level: int) -> None:
        if not isinstance(value, dict | list):
            return
        if level > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if isinstance(value, dict):
            if isinstance(value.get("$id"), str):
                self._named[value["$id"]] = value
            if isinstance(value.get("$anchor"), str):
                self._named["#" + value["$anchor"]] = value
        for child in value.values() if isinstance(value, dict) else value:
            self._index(child, level + 1)

    def target(self, schema: Schema) -> Schema | None:
        """What a schema's `$ref` points to, or None if that is no object in this document."""
        ref = schema.get("$ref")
        if not isinstance(ref, str):
            return None
        if ref != "#" and not ref.startswith("#/"):
            return self._named.get(ref)
        found: Any = self.root
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(key) if isinstance(found, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return found if isinstance(found, dict) else None

    def reachable(self) -> list[Schema]:
        """The root and all subschemas that it uses, nearest first. Unused `$defs` are left out."""
        found: dict[int, Schema] = {}
        queue = deque([(self.root, 0)])  # a schema, and how many `$ref`s led to it
        while queue:
            schema, refs = queue.popleft()
            if id(schema) in found:
                continue
            if refs > MAX_REF_CHAIN:
                raise ValueError(
                    f"it has a chain of more than {MAX_REF_CHAIN:,} $refs, which is the limit"
                )
            found[id(schema)] = schema
            queue.extend((child, refs) for child in _children(schema))
            target = self.target(schema)
            if target is not None:
                queue.append((target, refs + 1))
        return list(found.values())

    def conjuncts(self, schema: Schema) -> list[Schema]:
        """A schema and those that hold for the same value, through `allOf` and `$ref`."""
        found: dict[int, Schema] = {}
        pending: list[Any] = [schema]
        while pending:
            part = pending.pop()
            if isinstance(part, dict) and id(part) not in found:
                found[id(part)] = part
                pending += [self.target(part), *_list(part, "allOf")]
        return list(found.values())


def _check_optional_run(schema: Schema) -> None:
    """Limit the optional properties between two required ones: any of them may come next."""
    required = set(_required(schema))
    run = 0
    for name in _mapping(schema, "properties"):
        run = 0 if name in required else run + 1
        if run > MAX_OPTIONAL_RUN:
            raise ValueError(
                f"an object has more than {MAX_OPTIONAL_RUN:,} optional properties in a row, "
                "which is the limit; list some of them in required, or split the object"
            )


def _check_patterns(parts: list[Schema], allows_property: AllowsProperty) -> None:
    """Refuse a closed object whose `patternProperties` leave no name for a further property.

    llguidance allows a comma after the listed properties whenever there is a pattern, and would
    then find no name to go on with. `parts` are the schemas that hold for the object together.
    """
    names = []
    for part in parts:
        names += [*_mapping(part, "properties"), *_required(part)]

    def has_value(schema: Any) -> bool:
        """Whether any value fits the schema. None fits `false`, or an empty `enum`, say."""
        return allows_property({"additionalProperties": schema})

    def matches_other_name(pattern: str) -> bool:
        return allows_property(
            {
                "properties": dict.fromkeys(names, False),
                "patternProperties": {pattern: True},
                "additionalProperties": False,
            }
        )

    for part in parts:
        schemas_by_pattern = _mapping(part, "patternProperties")
        if not schemas_by_pattern or has_value(part.get("additionalProperties", True)):
            continue
        patterns = [each for each, schema in schemas_by_pattern.items() if has_value(schema)]
        if patterns and not any(map(matches_other_name, patterns)):
            raise ValueError(
                f"patternProperties {patterns[0]!r:.100} matches no name beyond the listed "
                "properties; remove it, and put its schema into the properties that it matches"
            )


def _check_recursion_ends(document: SchemaDocument, reachable: list[Schema]) -> None:
    """Refuse a `$ref` that no finite value satisfies, such as a required property's to its object.

    All schemas start as endless. One is struck off when it has a value that needs no endless
    schema, until nothing changes.
    """
    if not any("$ref" in schema for schema in reachable):
        return
    endless = {id(schema): schema for schema in reversed(reachable)}  # leaves first: fewer rounds
    changed = True
    while changed:
        changed = False
        for schema in list(endless.values()):
            if _can_end(schema, document, lambda part: id(part) not in endless):
                del endless[id(schema)]
                changed = True
    for schema in endless.values():
        if id(document.target(schema)) in endless:
            raise ValueError(
                f"$ref {schema['$ref']!r:.100} always leads into itself, so no text can follow it "
                "to an end; make the recursion optional"
            )


def _can_end(schema: Schema, document: SchemaDocument, ends: Callable[[Any], bool]) -> bool:
    """Whether a schema has a finite value, given which other schemas are known to have one.

    `ends` is also true of None, which stands for a subschema that is absent.
    """
    if not all(map(ends, [document.target(schema), *_list(schema, "allOf")])):
        return False
    for keyword in ("anyOf", "oneOf"):
        branches = _list(schema, keyword)
        if branches and not any(map(ends, branches)):
            return False
    types = _list(schema, "type") or [schema.get("type")]
    return any(all(map(ends, _required_children(schema, kind))) for kind in types)


def _required_children(schema: Schema, kind: Any) -> list[Any]:
    """The schemas of the members that every value of this JSON type must have."""
    if kind == "object":
        properties = _mapping(schema, "properties")
        return [properties.get(name) for name in _required(schema)]
    min_items = schema.get("minItems")
    if kind == "array" and isinstance(min_items, int):
        return [*_list(schema, "prefixItems"), schema.get("items")][:min_items]
    return []


def _children(schema: Schema) -> Iterator[Schema]:
    """The subschemas that are written inside a schema, apart from its definitions."""
    children = [schema.get(key) for key in ("items", "additionalItems", "additionalProperties")]
    for keyword in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
        children += _list(schema, keyword)
    for keyword in ("properties", "patternProperties"):
        children += _mapping(schema, keyword).values()
    return (child for child in children if isinstance(child, dict))


def _branches(schema: Schema) -> list[Any]:
    return _list(schema, "anyOf") + _list(schema, "oneOf")


def _required(schema: Schema) -> list[str]:
    return [name for name in _list(schema, "required") if isinstance(name, str)]


def _list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _mapping(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}
