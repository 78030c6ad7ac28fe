"""JSON as the standard defines it. Python's own parser also takes NaN and infinities, and it rounds numbers."""

import json
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

Json = dict[str, Any]

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_DEPTH = 128
_MAX_EXPONENT = 400  # beyond that of any double
_MAX_NUMBER_LENGTH = 3000  # with its exponent, this stays under the 4,300 digits that int() takes


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested more than {MAX_DEPTH} levels deep")


def _exactly(compare: Callable[[Any, Any], bool]) -> Callable[["ExactNumber", object], bool]:
    def method(self: "ExactNumber", other: object) -> bool:
        from decimal import Decimal  # slow to import, and seldom needed

        if not isinstance(other, int | float):
            return NotImplemented  # type: ignore[no-any-return]
        if not (self.is_in_range and getattr(other, "is_in_range", True)):
            return compare(self.real, other.real)
        return compare(Decimal(self.text), Decimal(repr(other) if isinstance(other, float) else other))

    return method


class ExactNumber(float):
    """A number that a float would round, or would write with an exponent. It compares and encodes as it was written."""

    __slots__ = ("is_in_range", "shift", "text")
    is_in_use = False  # until a process has made one, no value is searched for them

    def __init__(self, text: str) -> None:
        ExactNumber.is_in_use = True
        self.text = text
        is_short = len(text) <= _MAX_NUMBER_LENGTH
        self.shift = abs(int(text.lower().partition("e")[2] or 0)) if is_short else 0  # how far the point moves
        self.is_in_range = is_short and math.isfinite(self) and self.shift <= _MAX_EXPONENT

    @property
    def digits(self) -> str:
        """Its value with no exponent, if it is in range."""
        from decimal import Decimal

        if not self.is_in_range:
            return self.text
        whole, _, fraction = f"{Decimal(self.text):f}".partition(".")
        return f"{whole}.{fraction}".rstrip("0").rstrip(".")

    def is_integer(self) -> bool:
        return self.is_in_range and "." not in self.digits

    def __int__(self) -> int:
        return int(self.digits.partition(".")[0])

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ExactNumber, (self.text,)

    __eq__, __ne__ = _exactly(operator.eq), _exactly(operator.ne)
    __lt__, __le__ = _exactly(operator.lt), _exactly(operator.le)
    __gt__, __ge__ = _exactly(operator.gt), _exactly(operator.ge)
    __hash__ = float.__hash__


def number(text: str) -> float:
    """Return the value of a JSON number that has a fraction or an exponent."""
    value = float(text)
    return value if "e" not in text and repr(value).rstrip("0") == text.rstrip("0") else ExactNumber(text)


def exact_numbers(value: Any) -> list[ExactNumber]:
    """Return each ExactNumber in a value, at any depth."""
    if not ExactNumber.is_in_use:
        return []
    parts = [value]
    for part in parts:  # which grows as it goes
        if isinstance(part, (dict, list, tuple)):
            parts += part.values() if isinstance(part, dict) else part
    return [part for part in parts if type(part) is ExactNumber]


def number_out_of_range(value: Any) -> ExactNumber | None:
    """Return the first number in a value that is too long to write in plain digits, alone or after the others."""
    room = MAX_MESSAGE_BYTES
    for each in exact_numbers(value):
        room -= each.shift
        if room < 0 or not each.is_in_range:
            return each
    return None


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a number that JSON can carry")


def _in_range(text: str) -> float:
    value = number(text)
    return value if getattr(value, "is_in_range", True) else _refuse(text)


def _encoder(ensure_ascii: bool, spell: Callable[[ExactNumber], str]) -> Callable[[Any], str]:
    """Return a function that writes compact JSON. Python's encoder cannot be told how to write a float."""
    stock = json.JSONEncoder(separators=(",", ":"), ensure_ascii=ensure_ascii, check_circular=False).encode

    def write(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join([f"{stock(str(name))}:{write(item)}" for name, item in value.items()]) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(write, value)) + "]"
        return spell(value) if type(value) is ExactNumber else stock(value)

    def encode(value: Any) -> str:
        text = stock(value)  # first, as it refuses what is circular or is not JSON
        return write(value) if ExactNumber.is_in_use and exact_numbers(value) else text

    return encode


_decode = json.JSONDecoder(parse_float=_in_range, parse_constant=_refuse).decode
_decode_any_number = json.JSONDecoder(parse_float=number, parse_constant=_refuse).decode
compact = _encoder(False, repr)
compact_ascii = _encoder(True, repr)  # ASCII survives lone surrogates, and any reader's idea of a line end
compact_digits = _encoder(False, operator.attrgetter("digits"))  # for bash, whose tools read no exponents


def parse(text: str, any_number: bool = False) -> Any:
    """Return the value of a JSON text. Raises ValueError, or its subclass TooDeep.

    With `any_number`, one that is out of range is kept, so that validation can say which argument it is.
    """
    try:
        value = _decode_any_number(text) if any_number else _decode(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


def parse_all(text: str) -> list[Any]:
    """Return one value after another, as in JSON Lines. A name that an object has twice is an error too."""
    decoder = json.JSONDecoder(parse_float=_in_range, parse_constant=_refuse, object_pairs_hook=_with_unique_names)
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


def indented(value: Any) -> str:
    """Return JSON for a person to read. It is on one line if Python's encoder would round one of its numbers."""
    return compact_ascii(value) if exact_numbers(value) else json.dumps(value, indent=2)
