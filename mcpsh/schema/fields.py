"""Handles the nested fields of a structured result: `owner.name`, and `rows[].id` for each item of a list."""

import re
from collections.abc import Iterator
from typing import Any

from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import Json
from mcpsh.schema.params import Param

_STEP = r"([^.\[\]?]+)(\??)(\[\])?(\??)"  # a name, then [] for a list, with ? on either side if optional
_MAX_DEPTH = 32


class Fields:
    """A builder of a result's schema from its `@returns` tags."""

    def __init__(self) -> None:
        self.schema: Json = {"type": "object", "properties": {}}
        self._is_required: dict[tuple[str, ...], bool] = {}  # by path, for the fields that a tag decides
        self._added: list[Param] = []
        self._scalars: set[str] = set()

    def add(self, field: Param) -> None:
        self._added.append(field)
        if field.schema["type"] not in ("object", "array"):
            self._scalars.add(field.name)
            if "properties" in self.schema["properties"].get(field.name, ()):  # earlier NAME.x tags were not nested
                self.schema["properties"], self._is_required = {}, {}
                for earlier in self._added[:-1]:
                    self._place(earlier)
        self._place(field)

    def _place(self, field: Param) -> None:
        *parents, name = field.name.split(".")
        steps = [re.fullmatch(_STEP, parent) for parent in parents]
        # Some names have a dot but are not nested: p99.9, or disk.free beside a number called disk.
        if not (name and all(steps)) or name[0].isdigit() or self._scalars.intersection(parents[:1]):
            steps, name = [], field.name
        if len(steps) > _MAX_DEPTH:
            raise ParseError(f"the field is nested more than {_MAX_DEPTH} levels deep", "Flatten the result.")
        owner, path = self.schema, []
        for step in filter(None, steps):
            path.append(step[1])
            implied: Json = {"type": "array", "items": {"type": "object"}} if step[3] else {"type": "object"}
            part = _merge(owner, step[1], implied)
            if step[2] or step[4]:
                self._is_required[tuple(path)] = False
            owner = part.get("items", part)
        _merge(owner, name, field.schema)
        self._is_required[(*path, name)] = field.required

    def finished(self) -> Json:
        self._mark_required(self.schema, ())
        return self.schema

    def _mark_required(self, owner: Json, path: tuple[str, ...]) -> bool:
        """Fill in `required`. A parent with no tag of its own is required if it is a list or has a required child."""
        required = []
        for name, part in owner.get("properties", {}).items():
            is_implied = self._mark_required(part.get("items", part), (*path, name)) or "items" in part
            required += [name] if self._is_required.get((*path, name), is_implied) else []
        if required:
            owner["required"] = required
        return bool(required)


def _merge(owner: Json, name: str, new: Json) -> Json:
    """Add or update the property `name` of `owner`, and return its schema."""
    part: Json = owner.setdefault("properties", {}).setdefault(name, new)
    if _type_of(part) != _type_of(new):
        fix = f"Write {name}.FIELD for an object, and {name}[].FIELD for a list of objects."
        raise ParseError(f"{name} is both {_type_of(part)} and {_type_of(new)}", fix)
    part |= {key: value for key, value in new.items() if key != "items"}
    return part


def _type_of(part: Json) -> str:
    return f"{part['items']['type']}[]" if "items" in part else str(part["type"])


def leaf_fields(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Json, bool]]:
    """Yield the path and schema of each field that has no children, and whether it is required."""
    for name, part in schema.get("properties", {}).items() if isinstance(schema, dict) else ():
        required, part = name in schema.get("required", ()), part if isinstance(part, dict) else {}
        if part.get("properties"):
            yield from ((where, leaf, required and needed) for where, leaf, needed in leaf_fields(part, (*path, name)))
        else:
            yield (*path, name), part, required


def field_path(name: str, schema: Json) -> tuple[tuple[str, ...], Json] | None:
    """Return the path and schema of the field `name` or `owner.name`, or None if there is none."""
    path = (name,) if name in schema.get("properties", {}) else tuple(name.split("."))
    part: Any = schema
    for step in path:
        if not isinstance(part, dict) or step not in part.get("properties", {}):
            return None
        part = part["properties"][step]
    return path, part if isinstance(part, dict) else {}


def put_field(target: Json, path: tuple[str, ...], value: Any) -> None:
    """Set a nested value, creating the objects on its path."""
    for step in path[:-1]:
        if not isinstance(target.get(step), dict):
            target[step] = {}
        target = target[step]
    target[path[-1]] = value


def tidy_result(value: Any, schema: Any) -> Any:
    """Nest keys such as "owner.name", and drop the nulls of optional fields that do not allow null."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list) and "prefixItems" not in schema:
        return [tidy_result(item, schema.get("items")) for item in value]
    if not (isinstance(value, dict) and (properties := schema.get("properties"))):
        return value
    nested: Json = {}
    for name, item in value.items():
        found = field_path(name, schema) if "." in name else None
        put_field(nested, found[0] if found else (name,), item)
    required = schema.get("required", ())
    return {
        name: tidy_result(item, properties.get(name))
        for name, item in nested.items()
        if item is not None or name in required or not _rejects_null(properties.get(name))
    }


def _rejects_null(part: Any) -> bool:
    return isinstance(part, dict) and "null" not in part.get("type", "null")
