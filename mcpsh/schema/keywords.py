"""Sets up jsonschema so that it never fetches a `$ref` and no value can keep it busy for long.

It replaces the stock keywords that are wrong or slow on some values. Like them, the replacements use the private
`validator._resolver`, since jsonschema has no public way to follow a reference. Each format check takes linear time.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import date
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema
from jsonschema import ValidationError

from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import ExactNumber, Json, number_out_of_range
from mcpsh.schema import patterns
from mcpsh.schema.messages import NO_FORM_FITS, OUT_OF_RANGE
from mcpsh.schema.patterns import Matcher

_MINUTES_A_DAY = 24 * 60
_TIME = re.compile(
    r"[Tt]([01]\d|2[0-3]):([0-5]\d):([0-5]\d|60)(?:\.\d++)?(?:[Zz]|([+-])([01]\d|2[0-3]):([0-5]\d))", re.ASCII
)
_URI_SET = r"\w.~!$&'()*+,;=%\-"  # allowed in every part of a URI
_URI = re.compile(
    rf"""[A-Za-z][A-Za-z0-9+.-]*+:
    (?: // (?:[{_URI_SET}:]*+@)? (?:\[(?P<address>[{_URI_SET}:]++)\]|[{_URI_SET}]*+) (?::\d*+)? (?![^/?\#]) | (?!//) )
    [{_URI_SET}:@/?]*+ (?:\#[{_URI_SET}:@/?]*+)?""",
    re.ASCII | re.VERBOSE,
)

_MAX_ERRORS = 50


class _State:
    """The state that the keywords share while they validate one value."""

    def __init__(self) -> None:
        self.matcher = Matcher()
        self.results: dict[tuple[object, ...], bool] = {}


_state: ContextVar[_State] = ContextVar("validation")


class Validator:
    """A validator for one schema, in the dialect that its `$schema` names, or else 2020-12."""

    def __init__(self, document: Json, checks_formats: bool) -> None:
        self._document = document
        default = None if "$schema" in document else jsonschema.Draft202012Validator
        self._dialect: Any = jsonschema.validators.validator_for(document, default)  # type: ignore[arg-type]
        if self._dialect is None:
            fix = "Remove $schema, or name draft 4, 6, 7, 2019-09 or 2020-12."
            raise ParseError(f"the schema's dialect {document['$schema']} is not supported", fix)
        checker = jsonschema.FormatChecker(()) if checks_formats else None  # only a switch for our own keyword
        self._validator = _validator_class(self._dialect)(
            document, registry=referencing.Registry(), format_checker=checker
        )

    def errors(self, value: Any) -> list[ValidationError]:
        """Return the first errors in `value`. A regex timeout ends the check, as a mismatch would satisfy a `not`."""
        if (number := number_out_of_range(value)) is not None:  # no keyword could judge it exactly
            return [ValidationError(OUT_OF_RANGE, instance=number, path=_path_to(number, value) or ())]
        errors = []
        token = _state.set(_State())
        try:
            for error in islice(self._validator.iter_errors(value), _MAX_ERRORS):
                errors.append(error)
        except patterns.MatchTimeout as cause:
            path = _path_to(cause.value, value) or ()
            errors.append(ValidationError(str(cause), cause=cause, instance=cause.value, path=path))
        finally:
            _state.reset(token)
        return errors

    def verify(self) -> None:
        """Raise ParseError unless the schema is valid, and all its patterns and references work."""
        try:
            self._dialect.check_schema(self._document, format_checker=None)
        except jsonschema.SchemaError as error:
            raise ParseError(f"the schema is wrong at {error.json_path}: {error.message}", "Mend the schema.") from None
        root = referencing.Resource.from_contents(self._document, referencing.jsonschema.DRAFT202012)
        _verify_parts(root, referencing.Registry().resolver_with_root(root))


@cache
def _validator_class(dialect: Any) -> Any:
    """Return the validator class of `dialect`, with our keywords in place of the stock ones."""
    replacements = {name: check for name, check in _REPLACEMENTS.items() if name in dialect.VALIDATORS}
    extended = jsonschema.validators.extend(dialect, replacements)  # type: ignore[no-untyped-call]
    stock_evolve = extended.evolve

    def evolve(self: Any, **changes: Any) -> Any:
        """Keep our keywords in a subschema that has its own `$schema`, which would switch back to the stock ones."""
        new = stock_evolve(self, **changes)
        if type(new) is extended:
            return new
        other: Any = type(new)
        return _validator_class(other)(new.schema, format_checker=new.format_checker, _resolver=new._resolver)

    extended.evolve = evolve
    return extended


def _verify_parts(resource: referencing.Resource[Any], resolver: Any) -> None:
    part = resource.contents
    if not isinstance(part, dict):
        return
    for pattern in filter(None, [part.get("pattern"), *part.get("patternProperties", ())]):
        patterns.compiled(pattern)
    if "$ref" in part:
        try:
            resolver.lookup(part["$ref"])
        except referencing.exceptions.Unresolvable:
            fix = "Put its target under $defs. References to other documents are never fetched."
            raise ParseError(f"the schema's $ref {part['$ref']} leads nowhere", fix) from None
    for child in resource.subresources():
        _verify_parts(child, resolver.in_subresource(child))


def _path_to(word: object, value: Any) -> list[str | int] | None:
    """Return the path to `word`, as a value or a key. It compares by identity."""
    if value is word:
        return []
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if (rest := [] if key is word else _path_to(word, child)) is not None:
            return [key, *rest]
    return None


def _matches(pattern: str, value: str) -> bool:
    return _state.get().matcher.matches(pattern, value)


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("does not match")


def _pattern_properties(validator: Any, rules: Json, value: Any, schema: Json) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        for pattern, rule in rules.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], rule, path=name, schema_path=pattern)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Yield one error for each property, with its name in the path. The stock keyword gives one for all."""
    for name in value if isinstance(value, dict) else ():
        if name in schema.get("properties", ()) or any(_matches(p, name) for p in schema.get("patternProperties", ())):
            continue
        if rule is False:
            yield ValidationError("is not known", path=[name])
        else:
            yield from validator.descend(value[name], rule, path=name)


def _unique_items(validator: Any, is_required: bool, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Check for repeats in linear time. The stock keyword compares every pair."""
    if is_required and isinstance(value, list) and len(set(map(_canonical, value))) < len(value):
        yield ValidationError("has an item twice")


def _canonical(value: Any) -> str:
    """Return a key that equal values share. It is text, because a client could choose numbers whose hashes collide."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name!r}:{_canonical(value[name])}" for name in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return value.digits if isinstance(value, ExactNumber) else repr(value)


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Check for a multiple in decimal, as the numbers were written. In binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError("is not a multiple")


def _format(validator: Any, name: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if (
        validator.format_checker
        and isinstance(value, str)
        and name in _FORMAT_CHECKS
        and not _FORMAT_CHECKS[name](value)
    ):
        yield ValidationError("is not in the format")


def _matching(validator: Any, forms: list[Any], value: Any, limit: int | None = None) -> list[Any]:
    """Return the forms that accept `value`. Without the cache, a recursive schema doubles the work at each level."""
    results = _state.get().results if isinstance(value, dict | list) else {}
    scope = tuple(uri for uri, _ in validator._resolver.dynamic_scope())
    matching = []
    for form in forms:
        key = (id(form), id(value), scope)
        if key not in results:
            results[key] = next(validator.descend(value, form), None) is None
        if results[key]:
            matching.append(form)
        if len(matching) == limit:
            break
    return matching


def _any_of(validator: Any, forms: list[Any], value: Any, schema: Json) -> list[ValidationError]:
    return [] if _matching(validator, forms, value, limit=1) else [ValidationError(NO_FORM_FITS)]


def _one_of(validator: Any, forms: list[Any], value: Any, schema: Json) -> list[ValidationError]:
    count = len(_matching(validator, forms, value, limit=2))
    return [] if count == 1 else [ValidationError("fits several forms" if count else NO_FORM_FITS)]


def _applicable_schemas(validator: Any, schema: Any, value: Any) -> Iterator[tuple[Any, Json]]:
    """Yield `schema` and each subschema that applies to the same value, with their validators.

    A subschema that must hold is yielded unchecked: if it fails, its own keyword reports that.
    """
    if not isinstance(schema, dict):
        return
    yield validator, schema
    resolver = validator._resolver
    targets = [resolver.lookup(schema[key]) for key in ("$ref", "$dynamicRef") if key in schema]
    if "$recursiveRef" in schema:
        targets.append(referencing.jsonschema.lookup_recursive_ref(resolver))
    for target in targets:
        yield from _applicable_schemas(
            validator.evolve(schema=target.contents, _resolver=target.resolver), target.contents, value
        )
    parts = [
        *schema.get("allOf", ()),
        *_matching(validator, [*schema.get("anyOf", ()), *schema.get("oneOf", ())], value),
    ]
    if "if" in schema:
        parts += (
            [schema["if"], schema.get("then")] if _matching(validator, [schema["if"]], value) else [schema.get("else")]
        )
    if isinstance(value, dict):
        parts += [part for name, part in schema.get("dependentSchemas", {}).items() if name in value]
    for part in (part for part in parts if isinstance(part, dict)):
        inner = resolver.in_subresource(referencing.jsonschema.DRAFT202012.create_resource(part))
        yield from _applicable_schemas(validator.evolve(schema=part, _resolver=inner), part, value)


def _unevaluated_properties(validator: Any, rule: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Check the properties that no other keyword covers. The stock keyword matches with `re`, and is quadratic."""
    if not isinstance(value, dict):
        return
    names = list(value)
    for _, part in _applicable_schemas(validator, schema, value):
        if "additionalProperties" in part or ("unevaluatedProperties" in part and part is not schema):
            return
        known, patterns = part.get("properties", ()), part.get("patternProperties", ())
        names = [name for name in names if name not in known and not any(_matches(each, name) for each in patterns)]
    if not all(_matching(validator, [rule], value[name]) for name in names):
        yield ValidationError("has a field that nothing allows")


def _unevaluated_items(validator: Any, rule: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Check the items that no other keyword covers. The stock keyword is quadratic."""
    if not isinstance(value, list):
        return
    indexes = list(range(len(value)))
    for inner, part in _applicable_schemas(validator, schema, value):
        is_tuple = isinstance(part.get("items"), list)  # as 2019-09 writes prefixItems
        if ("additionalItems" if is_tuple else "items") in part or ("unevaluatedItems" in part and part is not schema):
            return
        covered = len(part.get("items" if is_tuple else "prefixItems", ()))
        indexes = [index for index in indexes if index >= covered]
        if "contains" in part:
            indexes = [index for index in indexes if not _matching(inner, [part["contains"]], value[index])]
    if not all(_matching(validator, [rule], value[index]) for index in indexes):
        yield ValidationError("has an item that nothing allows")


_REPLACEMENTS = {
    "additionalProperties": _additional_properties,
    "anyOf": _any_of,
    "format": _format,
    "multipleOf": _multiple_of,
    "oneOf": _one_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
    "uniqueItems": _unique_items,
}


def _is_date(word: str) -> bool:
    """Check a date by RFC 3339, section 5.6."""
    found = re.fullmatch(r"(\d{4})-(\d\d)-(\d\d)", word, re.ASCII)
    if not found:
        return False
    year, month, day = map(int, found.groups())
    try:
        date(year or 400, month, day)  # Python has no year 0, which was a leap year too
    except ValueError:
        return False
    return True


def _is_date_time(word: str) -> bool:
    """Check a timestamp by RFC 3339, section 5.6. A leap second can only end a day in UTC."""
    found = _TIME.fullmatch(word, 10)
    if not found or not _is_date(word[:10]):
        return False
    hour, minute, second, sign, hours_ahead, minutes_ahead = found.groups("0")
    offset = (int(hours_ahead) * 60 + int(minutes_ahead)) * (-1 if sign == "-" else 1)
    return second != "60" or (int(hour) * 60 + int(minute) + 1 - offset) % _MINUTES_A_DAY == 0


def _is_email(word: str) -> bool:
    """Check an address by the Mailbox rule of RFC 5321, section 4.1.2."""
    local, _, domain = word.rpartition("@")
    if local.startswith('"'):
        has_local = bool(re.fullmatch(r'"[ !#-\[\]-~]*+"', re.sub(r"\\[ -~]", "", local)))
    else:
        has_local = bool(re.fullmatch(r"[\w.!#$%&'*+/=?^`{|}~-]++", local, re.ASCII)) and ".." not in f".{local}."
    return has_local and _is_mail_domain(domain)


def _is_mail_domain(word: str) -> bool:
    if word.startswith("[") and word.endswith("]"):
        return _is_ipv6(word[6:-1]) if word[1:6].lower() == "ipv6:" else _is_ipv4(word[1:-1])
    has_bad_label = any(pair in f".{word}." for pair in ("..", ".-", "-."))
    return bool(re.fullmatch(r"[A-Za-z0-9.-]++", word)) and not has_bad_label


def _is_uri(word: str) -> bool:
    """Check a URI by RFC 3986, section 3."""
    found = _URI.fullmatch(word)
    if not found or re.search(r"%(?![0-9A-Fa-f]{2})", word):
        return False
    address = found["address"]
    return not address or _is_ipv6(address) or bool(re.fullmatch(r"[Vv][0-9A-Fa-f]++\.[^%]++", address))


def _is_uuid(word: str) -> bool:
    return bool(re.fullmatch(r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}", word))


def _is_ipv4(word: str) -> bool:
    return _is_address(word, ipaddress.IPv4Address)


def _is_ipv6(word: str) -> bool:
    return _is_address(word, ipaddress.IPv6Address)


def _is_address(word: str, parse: Callable[[str], object]) -> bool:
    if not re.fullmatch(r"[0-9A-Fa-f:.]{2,45}", word):  # Python would also take a zone, as in %eth0
        return False
    try:
        parse(word)
    except ValueError:
        return False
    return True


_FORMAT_CHECKS: dict[str, Callable[[str], bool]] = {
    "date": _is_date,
    "date-time": _is_date_time,
    "email": _is_email,
    "uri": _is_uri,
    "uuid": _is_uuid,
    "ipv4": _is_ipv4,
    "ipv6": _is_ipv6,
}
