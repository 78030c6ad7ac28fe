"""Adapts a schema for clients, which drop a tool or a constraint that they cannot handle.

What is published never rejects a value that the original allows, because clients check results against it.
The functions here accept invalid schemas too, and import jsonschema only to check a rewritten `$ref`.
"""

import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from mcpsh.base import jsontext, text
from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import ExactNumber, Json
from mcpsh.schema import patterns

SchemaPath = tuple[str | int, ...]

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# The keywords whose value is a map of schemas, a schema or a list of them, or plain data.
_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_SCHEMA_KEYWORDS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_DATA_KEYWORDS = {"const", "enum", "default", "examples"}

_HEADER_KEY = "x-mcp-header"

# Loosening a schema under one of these keywords can make the keywords listed beside it reject more.
_DEPENDING_ON = {"not": ["not"], "if": ["if", "then", "else"], "contains": ["maxContains"], "oneOf": ["oneOf"]}

_SENTENCES = {
    "minimum": "At least {}.",
    "exclusiveMinimum": "Greater than {}.",
    "maximum": "At most {}.",
    "exclusiveMaximum": "Less than {}.",
    "multipleOf": "A multiple of {}.",
    "minLength": "Least length: {}.",
    "maxLength": "Greatest length: {}.",
    "minItems": "Fewest items: {}.",
    "maxItems": "Most items: {}.",
    "pattern": "Must match /{}/.",
    "format": "Format: {}.",
}


def without_invalid_headers(document: Json) -> Json:
    """Remove each invalid `x-mcp-header`. An HTTP client must drop a tool with one (2026-07-28, Streamable HTTP)."""
    if not header_warnings(document):
        return document
    document = deepcopy(document)
    for part, _, _ in list(_invalid_headers(document)):
        part.pop(_HEADER_KEY, None)
    return document


def header_warnings(document: Json) -> list[ParseError]:
    return [
        ParseError(f"{_HEADER_KEY} {text.quoted(part[_HEADER_KEY])} is ignored, because {why}", fix)
        for part, why, fix in _invalid_headers(document)
    ]


def header_error(name: Any, json_type: Any) -> tuple[str, str] | None:
    """Return the cause and the fix, if `name` is not a valid `x-mcp-header` for a property of this type."""
    if not isinstance(name, str) or not re.fullmatch(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", name):
        return "it is not a header's name", "Use letters, digits and hyphens."
    if json_type not in ("string", "integer", "boolean"):
        return "its property is not a string, an integer or a boolean", 'Give the property one of these as its "type".'
    return None


def _invalid_headers(document: Json) -> Iterator[tuple[Json, str, str]]:
    """Yield each subschema that has an invalid header, with the cause and the fix."""
    if not any(_HEADER_KEY in part for part in objects_in(document)):
        return
    taken = set()
    for path, part in _schemas_in(document):
        if _HEADER_KEY not in part:
            continue
        if set(path[::2]) != {"properties"}:
            yield part, "it is not on a property that only `properties` lead to", "Move it to one, or remove it."
        elif found := header_error(part[_HEADER_KEY], part.get("type")):
            yield part, *found
        elif part[_HEADER_KEY].lower() in taken:
            yield part, "an earlier property has the same header", "Give each its own."
        else:
            taken.add(part[_HEADER_KEY].lower())


def with_ecma_patterns(document: Json) -> Json:
    """Translate each pattern to ECMA-262, or remove it. An invalid one costs a TypeScript client its tool list."""
    if all(patterns.for_clients(pattern) == pattern for pattern in _all_patterns(document)):
        return document
    shown = _translated_copy(document, keeps_references=True)
    return _translated_copy(document, keeps_references=False) if _has_broken_reference(shown) else shown


def pattern_warnings(document: Json) -> list[ParseError]:
    fix = "Write it as JavaScript reads it with the u flag: for example [Aa] for (?i)a, and + for ++."
    return [
        ParseError(f"the pattern {pattern} is enforced, but clients are not shown it, because it is not ECMA-262", fix)
        for pattern in _all_patterns(document)
        if patterns.for_clients(pattern) is None
    ]


def _all_patterns(document: Json) -> list[str]:
    return list(dict.fromkeys(pattern for _, part in _schemas_in(document) for pattern in _patterns_of(part)))


def _patterns_of(part: Json) -> Iterator[str]:
    if isinstance(part.get("pattern"), str):
        yield part["pattern"]
    if isinstance(part.get("patternProperties"), dict):
        yield from part["patternProperties"]


def _translated_copy(document: Json, keeps_references: bool) -> Json:
    shown = deepcopy(document)
    parts = _schemas_in(shown)
    loosened = [path for path, part in parts if None in map(patterns.for_clients, _patterns_of(part))]
    if loosened or not keeps_references:
        loosened += [path for path, part in parts if part.keys() & _REFERENCES]  # any might lead to a loosened part
    affected: set[SchemaPath] = {path[:length] for path in loosened for length in range(len(path) + 1)}
    for path, part in parts:
        _translate_patterns(part)
        if path in affected:
            _loosen(part, [key for key in _DEPENDING_ON if (*path, key) in affected])
        for key in () if keeps_references else _REFERENCES:
            part.pop(key, None)
    return shown


def _translate_patterns(part: Json) -> None:
    if isinstance(part.get("pattern"), str):
        part["pattern"] = patterns.for_clients(part["pattern"])
        if part["pattern"] is None:
            del part["pattern"]
    if isinstance(part.get("patternProperties"), dict):
        rules: Json = {}
        for written, rule in part["patternProperties"].items():
            if (pattern := patterns.for_clients(written)) is None:
                part.pop("additionalProperties", None)  # it would now apply to the names that the pattern matched
            else:
                rules[pattern] = {"allOf": [rules[pattern], rule]} if pattern in rules else rule
        part["patternProperties"] = rules


def _loosen(part: Json, loosened_keywords: list[str]) -> None:
    """Remove the keywords that could reject more now that a schema below `part` allows more."""
    if "oneOf" in loosened_keywords:
        part.setdefault("anyOf", part["oneOf"])
    dependents = [key for keyword in loosened_keywords for key in _DEPENDING_ON[keyword]]
    for key in ("unevaluatedProperties", "unevaluatedItems", *dependents):
        part.pop(key, None)


def _has_broken_reference(document: Json) -> bool:
    """Return whether a `$ref` points to a part that has been renamed or removed."""
    if not any("$ref" in part for _, part in _schemas_in(document)):
        return False
    from mcpsh.schema.keywords import Validator

    try:
        Validator(document, checks_formats=False).verify()
    except ParseError:
        return True
    return False


def with_constraints_described(document: Json) -> Json:
    """Repeat each parameter's constraints in its description, since some clients strip them from the schema."""
    shown = deepcopy(document)
    for path, part in _schemas_in(shown):
        if path and path[-1] != "items" and (words := _description_of(part)):
            part["description"] = words
    return shown


def _description_of(part: Json) -> str:
    own, constraints = str(part.get("description", "")), _sentences(part)
    if of_items := _sentences(part.get("items")):
        constraints += ["For each item:", *of_items]
    if own and constraints and not own.endswith((".", "!", "?")):
        own += "."
    return " ".join(filter(None, [own, *constraints]))


def _sentences(part: Any) -> list[str]:
    if not isinstance(part, dict):
        return []
    default = [f"Default: {jsontext.compact(part['default'])}."] if "default" in part else []
    # In draft 4 an exclusive bound is a boolean beside the bound itself.
    return default + [
        words.format(part[key])
        for key, words in _SENTENCES.items()
        if type(part.get(key)) in (int, float, ExactNumber, str)
    ]


def objects_in(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from objects_in(child)


def _schemas_in(document: Json) -> list[tuple[SchemaPath, Json]]:
    """Return each subschema with its path, outermost first. An unknown keyword counts if a `$ref` goes through it."""
    from urllib.parse import unquote

    references = (part["$ref"] for part in objects_in(document) if isinstance(part.get("$ref"), str))
    steps = {step for reference in references for step in unquote(reference).split("/")}
    keywords = {step.replace("~1", "/").replace("~0", "~") for step in steps} - _DATA_KEYWORDS
    return list(_walk(document, (), keywords | _SCHEMA_KEYWORDS))


def _walk(value: Any, path: SchemaPath, keywords: Collection[str]) -> Iterator[tuple[SchemaPath, Json]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _walk(item, (*path, index), keywords)
    elif isinstance(value, dict):
        yield path, value
        for key, child in value.items():
            if key in _MAP_KEYWORDS and isinstance(child, dict):
                for name, part in child.items():
                    yield from _walk(part, (*path, key, name), keywords)
            elif key in keywords:
                yield from _walk(child, (*path, key), keywords)
