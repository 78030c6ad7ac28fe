"""`Schema`: a JSON Schema with its validator.

jsonschema takes longer to import than all the rest of a start, so a quick check comes first. It accepts a value that
plainly fits a plain schema, as most arguments do. It never rejects: jsonschema judges the rest, and words every error.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import ExactNumber, Json, number_out_of_range
from mcpsh.schema import publishing
from mcpsh.schema.publishing import objects_in

if TYPE_CHECKING:
    from jsonschema import ValidationError

    from mcpsh.schema.keywords import Validator

Check = Callable[[Any], bool]

_NUMBERS = (int, float, ExactNumber)
_TYPES = {
    "string": (str,),
    "object": (dict,),
    "integer": (int,),
    "boolean": (bool,),
    "array": (list,),
    "number": _NUMBERS,
}
_ANNOTATIONS = {"title", "description", "default", "examples", "x-mcp-header"}


class Schema:
    def __init__(self, document: Json, checks_formats: bool = False) -> None:
        self.written = document  # what is enforced
        self._checks_formats = checks_formats

    @cached_property
    def document(self) -> Json:
        """The schema that clients are shown: as it was written, less whatever would make them drop it."""
        shown = publishing.without_invalid_headers(self.written)
        return publishing.with_ecma_patterns(shown) if self.has_patterns else shown

    @cached_property
    def has_patterns(self) -> bool:
        return any("pattern" in part or "patternProperties" in part for part in objects_in(self.written))

    @cached_property
    def surely_accepts(self) -> Check:
        """The quick check. A false answer means only that it cannot tell."""
        fits = _quick_check(self.written)
        return lambda value: fits(value) and not (ExactNumber.is_in_use and number_out_of_range(value) is not None)

    def errors(self, value: Any) -> "list[ValidationError]":
        return [] if self.surely_accepts(value) else self._validator.errors(value)

    def verify(self) -> None:
        """Raise ParseError unless this is a sound schema that refers to nothing outside itself."""
        if not _is_surely_sound(self.written):
            self._validator.verify()

    def withheld_patterns(self) -> list[ParseError]:
        """Return a warning for each pattern that is enforced but not shown."""
        return publishing.pattern_warnings(self.written) if self.has_patterns else []

    def ignored_headers(self) -> list[ParseError]:
        """Return a warning for each `x-mcp-header` that is neither enforced nor shown."""
        return publishing.header_warnings(self.written)

    @cached_property
    def _validator(self) -> "Validator":
        from mcpsh.schema.keywords import Validator

        return Validator(self.written, self._checks_formats)


def _quick_check(schema: Any) -> Check:
    if not isinstance(schema, dict):
        return lambda value: False
    checks = [_keyword_check(keyword, rule, schema) for keyword, rule in schema.items() if keyword not in _ANNOTATIONS]
    return checks[0] if len(checks) == 1 else lambda value: all([check(value) for check in checks])  # noqa: C419


def _keyword_check(keyword: str, rule: Any, schema: Json) -> Check:
    match keyword, rule:
        case "type", str() if rule in _TYPES:
            return lambda value: type(value) in _TYPES[rule]
        case "properties", dict():
            parts = [(name, _quick_check(part)) for name, part in rule.items()]
            return lambda value: type(value) is dict and all(fits(value[name]) for name, fits in parts if name in value)
        case "required", list():
            return lambda value: type(value) is dict and all(map(value.__contains__, rule))
        case "additionalProperties", _ if isinstance(schema.get("properties"), dict):
            return lambda value: type(value) is dict and value.keys() <= schema["properties"].keys()
        case "enum", list():  # to Python, though not to JSON Schema, 1 equals true, and [1] equals [true]
            choices = [(type(choice), choice) for choice in rule if not isinstance(choice, dict | list)]
            return lambda value: (type(value), value) in choices
        case "items", dict():
            item_fits = _quick_check(rule)
            return lambda value: type(value) is list and all(map(item_fits, value))
        case "minimum", int() | float():
            return lambda value: type(value) in _NUMBERS and value >= rule
        case "maximum", int() | float():
            return lambda value: type(value) in _NUMBERS and value <= rule
        case "minLength" | "minItems", int():
            return lambda value: type(value) in (str, list) and len(value) >= rule
        case "maxLength" | "maxItems", int():
            return lambda value: type(value) in (str, list) and len(value) <= rule
    return lambda value: False


def _is_surely_sound(schema: Any) -> bool:
    """Return whether a schema has only common keywords, each plainly right. If not, jsonschema must judge it."""
    return isinstance(schema, dict) and all(_is_sound_keyword(*each) for each in schema.items())


def _is_sound_keyword(keyword: str, rule: Any) -> bool:
    match keyword, rule:
        case "type", str():
            return rule in _TYPES
        case "properties", dict():
            return all(map(_is_surely_sound, rule.values()))
        case "items", dict():
            return _is_surely_sound(rule)
        case "required" | "enum", list():
            return all(isinstance(each, str) for each in rule) and len(set(rule)) == len(rule)
        case "minLength" | "maxLength" | "minItems" | "maxItems", int():
            return type(rule) is int and rule >= 0
        case "minimum" | "maximum", _:
            return type(rule) in _NUMBERS
        case ("title" | "description", str()) | ("additionalProperties", bool()) | ("default", _):
            return True
    return False
