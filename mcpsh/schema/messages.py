"""Turns validation errors into messages that say which value is wrong, what it was, and what to send instead."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mcpsh.base import text
from mcpsh.schema.patterns import MatchTimeout

if TYPE_CHECKING:
    from jsonschema import ValidationError

NO_FORM_FITS = "fits none of the forms"  # the message of an anyOf or oneOf error when no alternative matches
OUT_OF_RANGE = "a number that is short enough to write in plain digits"

_TYPES = {
    "string": "a string",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "array": "an array",
    "object": "an object",
    "null": "null",
}
_RULES = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "greater than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "of length {} or more",
    "maxLength": "of length {} or less",
    "minItems": "with {} or more items",
    "maxItems": "with {} or fewer items",
    "minProperties": "with {} or more fields",
    "maxProperties": "with {} or fewer fields",
    "pattern": "matching {}",
    "format": "in {} format",
}
_OTHER_RULES = {
    "not": "a value that the schema does not rule out",
    "contains": "an array with at least one item of the kind that the schema asks for",
    "unevaluatedProperties": "an object with only the fields that the schema names",
    "unevaluatedItems": "an array with only the items that the schema provides for",
    "oneOf": "exactly one of the forms that the schema allows",
}


class Violation(NamedTuple):
    """One way in which a value breaks its schema."""

    path: Sequence[str | int]
    sentence: str  # the text that follows the path

    def __str__(self) -> str:
        parts = (f"[{part}]" if isinstance(part, int) else f".{text.shorten(part)}" for part in self.path)
        return f"{''.join(parts).removeprefix('.') or 'The object'}{self.sentence}"


def wrong_value(path: Sequence[str | int], value: Any, expected: str) -> Violation:
    return Violation(path, f": got {text.quoted(value)}, expected {expected}.")


def faults_of(errors: Iterable["ValidationError"], noun: str = "parameter") -> list[Violation]:
    """Convert jsonschema's errors to Violations, without repeats. `noun` is what to call an unknown property."""
    return list({str(fault): fault for error in errors for fault in _faults(error, noun)}.values())


def _faults(error: "ValidationError", noun: str) -> Iterator[Violation]:
    path: list[str | int] = list(error.absolute_path)
    value: Any = error.instance
    rule: Any = error.validator_value
    properties = error.schema.get("properties", {}) if isinstance(error.schema, dict) else {}
    if isinstance(error.cause, MatchTimeout):
        yield Violation(path, f": got {text.quoted(value)}, and {error.cause}. It needs to be shorter or simpler.")
    elif error.message == OUT_OF_RANGE:
        yield wrong_value(path, value, OUT_OF_RANGE)
    elif error.validator in ("required", "dependentRequired"):
        needed = rule if isinstance(rule, list) else [name for key in rule if key in value for name in rule[key]]
        for name in (name for name in needed if name not in value):
            yield Violation([*path, name], f": missing, expected {describe_schema(properties.get(name, {}))}.")
    elif error.validator == "additionalProperties":
        near = text.nearest(str(path[-1]), properties)
        known = (
            f"Did you mean {near}?"
            if near
            else f"The known ones are: {text.shorten(', '.join(properties), 400) or 'none'}."
        )
        yield Violation(path, f": unknown {noun}, with the value {text.quoted(value[path[-1]])}. {known}")
    elif error.message == NO_FORM_FITS:
        yield wrong_value(path, value, describe_schema({"anyOf": rule}))
    else:
        yield wrong_value(path, value, _OTHER_RULES.get(str(error.validator)) or describe_schema(error.schema))


def describe_schema(schema: Any) -> str:
    """Return a phrase for what a schema accepts, such as "an integer, at most 3"."""
    if not isinstance(schema, dict):
        return "any value" if schema else "no value here"
    if "const" in schema:
        return text.quoted(schema["const"])
    if choices := schema.get("enum"):
        return "one of " + ", ".join(map(text.quoted, choices[:20])) + (", …" if len(choices) > 20 else "")
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        return ", or ".join(map(describe_schema, forms))
    types = schema.get("type", [])
    kinds = " or ".join(_TYPES.get(kind, "a value") for kind in ([types] if isinstance(types, str) else types))
    rules = [phrase.format(schema[key]) for key, phrase in _RULES.items() if key in schema]
    if schema.get("uniqueItems"):
        rules.append("with no item twice")
    if schema.get("required"):
        rules.append("with " + " and ".join(schema["required"]))
    if isinstance(schema.get("items"), dict) and schema["items"]:
        rules.append(f"each item {describe_schema(schema['items'])}")
    return ", ".join([kinds or "a value", *rules]) if kinds or rules else "a value that fits the schema"
