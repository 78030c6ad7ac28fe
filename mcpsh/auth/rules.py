"""The rules of a callers file, which admit the OAuth tokens whose claims match."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import Json

_EXAMPLE = 'Write it like claims = { groups = "ops" }.'
# These claims, and these patterns, do not tell one of an issuer's users from another.
_COMMON_CLAIMS = ("iss", "aud", "exp", "iat", "nbf", "typ", "ver", "token_use", "email_verified")
_OPEN_PATTERN = re.compile(r"(system:(serviceaccount)?)?\W*\*\W*|repo:?[^/]*\*.*")
# Anyone can get a token from GitHub, and choose most of its claims, such as `ref` and `environment`.
_GITHUB = "https://token.actions.githubusercontent.com"
_GITHUB_OWNER = re.compile(
    r"(sub=repo:|repository=|workflow_ref=)[^*/]+/.*|sub=repository_(owner_)?id:\d+(:.*)?"
    r"|(repository_id|(repository_owner|enterprise|actor)(_id)?)=[^*]+"
)


class Rule(NamedTuple):
    """A table with `claims`. It gives its scopes to a token in which each of those claims matches one pattern."""

    name: str
    scopes: frozenset[str]
    patterns: dict[str, list[str]]

    def matches(self, claims: Json) -> bool:
        return all(
            any(_fits(value, pattern) for value in values_of(claims, name) for pattern in patterns)
            for name, patterns in self.patterns.items()
        )


def _fits(value: str, pattern: str) -> bool:
    """Return whether a value matches a pattern, in which only `*` is special."""
    return fnmatchcase(value, re.sub(r"[?[]", r"[\g<0>]", pattern)) if "*" in pattern else value == pattern


def values_of(claims: Any, name: str) -> Iterator[str]:
    """Yield a claim's values as text. A dot reaches inside an object, or is part of a key, as in `kubernetes.io`."""
    if isinstance(claims, list):
        for item in claims:
            yield from values_of(item, name)
    elif isinstance(claims, dict):
        for key, inner in claims.items():
            if key == name or name.startswith(f"{key}."):
                yield from values_of(inner, name[len(key) + 1 :])
    elif not name and claims is not None:
        yield _as_text(claims)


def _as_text(value: Any) -> str:
    """Return a value as text, since issuers differ on whether an id or a `true` has quotes."""
    return value if isinstance(value, str) else json.dumps(value)


def parse_claims(claims: object, issuer: str | None) -> dict[str, list[str]]:
    """Return the patterns for each claim of a rule, or raise ParseError."""
    if not (isinstance(claims, dict) and claims):
        raise ParseError("claims is empty, or is not a table", _EXAMPLE)
    patterns = dict(_flatten(claims))
    if "scopes" in patterns:
        raise ParseError("scopes is among its claims", "Move it out of claims, to the line below the rule's name.")
    if all(name in _COMMON_CLAIMS or any(map(_OPEN_PATTERN.fullmatch, each)) for name, each in patterns.items()):
        raise ParseError("its claims would match everyone", f"Name a subject, group, role or domain. {_EXAMPLE}")
    if issuer == _GITHUB and not any(
        all(_GITHUB_OWNER.fullmatch(f"{name}={pattern}") for pattern in each) for name, each in patterns.items()
    ):
        fix = 'Add a claim with no * in the name of the owner, such as repository = "acme/shop".'
        raise ParseError("its claims would match anyone's repository on GitHub", fix)
    return patterns


def _flatten(claims: Json, prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield each claim's dotted name and its patterns. TOML makes tables of a dotted name that has no quotes."""
    for key, value in claims.items():
        items = value if isinstance(value, list) else [value]
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        elif key and items and all(isinstance(item, str | int) and str(item).strip() for item in items):
            yield prefix + key, [_as_text(item) for item in items]
        else:
            raise ParseError(f"the claim {text.quoted(prefix + key)} is empty, or is not text or a list", _EXAMPLE)
