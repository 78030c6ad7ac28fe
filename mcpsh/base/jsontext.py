"""JSON as the standard defines it: Python's own parser also takes NaN and infinities."""

import json
import math
import re
from typing import Any, NoReturn

Json = dict[str, Any]

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_DEPTH = 128


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested more than {MAX_DEPTH} levels deep")


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a number that JSON can carry")


def _finite(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _refuse(text)


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse).decode
compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
# ASCII survives lone surrogates, and any reader's idea of a line end.
compact_ascii = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def parse(text: str) -> Any:
    """Return the value of a JSON text. Raises ValueError, or its subclass TooDeep."""
    try:
        value = _decode(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


def parse_all(text: str) -> list[Any]:
    """Return one value after another, as in JSON Lines. A name that an object has twice is an error too."""
    decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse, object_pairs_hook=_with_unique_names)
    values, position, anything = [], 0, re.compile(r"\S")
    try:
        while start := anything.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except RecursionError:
        raise TooDeep from None
    _check_depth(values)
    return values


def _with_unique_names(pairs: list[tuple[str, Any]]) -> Json:
    members: Json = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"the name {compact(name[:80])} is there twice")
        members[name] = value
    return members


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise TooDeep


def present(**fields: Any) -> Json:
    """Return an object without the fields that are None."""
    return {name: value for name, value in fields.items() if value is not None}
