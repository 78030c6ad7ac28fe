"""Fixes arguments that clients send with the wrong type, such as "3" for 3, or null for an omitted one."""

from typing import Any

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.schema.params import has_type

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


def repair(value: Any, schema: Any, root: Json) -> Any:
    """Return `value`, converted wherever `schema` leaves no doubt. `root` is the document that `$ref` refers to."""
    if type(value) is bool or value is None or not isinstance(schema, dict):
        return value
    if (type(value), schema.get("type")) in ((str, "string"), (int, "integer")):
        return value
    forms = _alternatives(schema, root)
    types = _types(forms)
    if isinstance(value, int):
        return str(value) if "string" in types and not types & {"integer", "number"} else value
    if isinstance(value, str) and "string" not in types:
        value = _parse_string(value, types)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    if isinstance(value, dict) and (form := _only_alternative(forms, "object")):
        properties, required = form.get("properties", {}), form.get("required", ())
        return {
            name: repair(item, properties.get(name), root)
            for name, item in value.items()
            if item is not None or name in required or "null" in _types(_alternatives(properties.get(name), root))
        }
    if isinstance(value, list) and (form := _only_alternative(forms, "array")) and "prefixItems" not in form:
        return [repair(item, form.get("items"), root) for item in value]
    return value


def _alternatives(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    """Return the alternatives that a schema allows, following local references. {} allows anything."""
    if not isinstance(schema, dict) or depth > 8:
        return [{}]
    if "type" in schema:
        return [schema]
    if reference := schema.get("$ref"):
        target: Any = root if reference == "#" or reference.startswith("#/") else None
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _alternatives(target, root, depth + 1)
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return [form for each in alternatives for form in _alternatives(each, root, depth + 1)]
    return [schema]


def _types(forms: list[Json]) -> set[str]:
    types: set[str] = set()
    for form in forms:
        if "type" in form:
            types.update([form["type"]] if isinstance(form["type"], str) else form["type"])
        elif "enum" in form:
            types.update(next(t for t in _TYPES if has_type(choice, t)) for choice in form["enum"])
        else:
            types.update(_TYPES)
    return types


def _only_alternative(forms: list[Json], json_type: str) -> Json | None:
    matching = [form for form in forms if json_type in _types([form])]
    return matching[0] if len(matching) == 1 else None


def _parse_string(word: str, types: set[str]) -> Any:
    """Parse a string as JSON of one of `types`. Return it unchanged if that fails."""
    try:
        value = jsontext.parse(word, any_number=True)
    except ValueError:
        return word
    if isinstance(value, int | float) and word != word.strip():
        return word
    is_whole = isinstance(value, float) and value.is_integer() and "integer" in types
    return value if is_whole or any(has_type(value, json_type) for json_type in types - {"null"}) else word
