"""Accepts a value that plainly fits a plain schema, as most calls' arguments do, with no need of jsonschema.

It never rejects: jsonschema judges whatever this is not sure of, and words every error.

A JSON Schema with its validator. jsonschema is slow to import, so that waits until it is needed.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import Json
from mcpsh.schema import publishing
from mcpsh.schema.publishing import objects_in

if TYPE_CHECKING:
    from jsonschema import ValidationError

    from mcpsh.schema.keywords import Validator

_TYPES = (
    ("string", str),
    ("object", dict),
    ("integer", int),
    ("boolean", bool),
    ("array", list),
    ("number", int),
    ("number", float),
)
_ANNOTATIONS = {"title", "description", "default", "examples", "x-mcp-header"}


def surely_fits(value: Any, schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    for keyword, rule in schema.items():
        if keyword == "additionalProperties":
            if not (isinstance(value, dict) and _has_names(schema.get("properties"), list(value))):
                return False
        elif keyword not in _ANNOTATIONS and not (keyword in _CHECKS and _CHECKS[keyword](value, rule)):
            return False
    return True


def _are_numbers_in_order(low: Any, high: Any) -> bool:
    return type(low) in (int, float) and type(high) in (int, float) and low <= high


def _has_properties(value: Any, rules: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(rules, dict)):
        return False
    return all(surely_fits(value[name], rule) for name, rule in rules.items() if name in value)


def _has_names(value: Any, names: Any) -> bool:
    return isinstance(value, dict) and isinstance(names, list) and all(name in value for name in names)


def _is_a_choice(value: Any, choices: Any) -> bool:
    """To Python, though not to JSON Schema, 1 equals true, and [1] equals [true]."""
    if isinstance(value, dict | list) or not isinstance(choices, list):
        return False
    return any(type(choice) is type(value) and choice == value for choice in choices)


_CHECKS: dict[str, Callable[[Any, Any], bool]] = {
    "type": lambda value, name: (name, type(value)) in _TYPES,
    "properties": _has_properties,
    "required": _has_names,
    "enum": _is_a_choice,
    "items": lambda value, rule: isinstance(value, list) and all(surely_fits(item, rule) for item in value),
    "minimum": lambda value, least: _are_numbers_in_order(least, value),
    "maximum": lambda value, most: _are_numbers_in_order(value, most),
    "minLength": lambda value, least: isinstance(value, str) and _are_numbers_in_order(least, len(value)),
    "maxLength": lambda value, most: isinstance(value, str) and _are_numbers_in_order(len(value), most),
    "minItems": lambda value, least: isinstance(value, list) and _are_numbers_in_order(least, len(value)),
    "maxItems": lambda value, most: isinstance(value, list) and _are_numbers_in_order(len(value), most),
}


class Schema:
    def __init__(self, document: Json, checks_formats: bool = False) -> None:
        self.written = document  # what is enforced
        self._checks_formats = checks_formats

    @cached_property
    def document(self) -> Json:
        """What clients are shown: the schema as written, less whatever would make them drop it."""
        shown = publishing.without_invalid_headers(self.written)
        return publishing.with_ecma_patterns(shown) if self.has_patterns else shown

    def withheld_patterns(self) -> list[ParseError]:
        """A warning for each pattern that is enforced but not shown."""
        return publishing.pattern_warnings(self.written) if self.has_patterns else []

    def ignored_headers(self) -> list[ParseError]:
        """A warning for each `x-mcp-header` that is neither enforced nor shown."""
        return publishing.header_warnings(self.written)

    @cached_property
    def has_patterns(self) -> bool:
        return any("pattern" in part or "patternProperties" in part for part in objects_in(self.written))

    @cached_property
    def _validator(self) -> "Validator":
        from mcpsh.schema.keywords import Validator

        return Validator(self.written, self._checks_formats)

    def errors(self, value: Any) -> "list[ValidationError]":
        return [] if surely_fits(value, self.written) else self._validator.errors(value)

    def verify(self) -> None:
        """Raise Mistake unless this is a sound schema that refers to nothing outside itself."""
        self._validator.verify()
