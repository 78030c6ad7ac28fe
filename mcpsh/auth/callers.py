"""Authenticates against the --callers file, whose tables give scopes to a named token or by a rule on claims."""

import hashlib
import json
import logging
import math
import os
import re
import time
import tomllib
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import anyio
from anyio import to_thread

from mcpsh.auth import BadToken
from mcpsh.auth.rules import Rule, parse_claims
from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ParseError, ScriptError
from mcpsh.base.log import Log
from mcpsh.calls.caller import Grant
from mcpsh.config import kinds

_KEYS = ("token_sha256", "claims", "scopes")
_MAX_BYTES = 4 * 2**20
_RETRY_SECONDS = 0.25
_START_OF_A_TABLE = re.compile(r"^[ \t]*\[.*|\{", re.MULTILINE)
_START_OF_A_RULE = re.compile(r"^(?=[ \t]*\[(?!.*\.claims\b))", re.MULTILINE)

Table = Grant | Rule


class Callers:
    """The Authority for a callers file. The constructor raises McpshError if the file is invalid."""

    def __init__(self, file: Path, log: Log, issuer: str | None = None) -> None:
        self._file = file.absolute()
        self._log = log
        self._issuer = issuer
        self._lock = anyio.Lock()
        self._version = self._file_version()
        self._admitted_by: dict[str, set[str]] = {}  # for each caller, the names of the tables that have let them in
        self._latest_claims: dict[str, str] = {}
        self._only_from_rules: dict[str, set[str]] = {}  # for each caller, the scopes that their tokens did not carry
        self._last_good = self._parse(self._read())
        self._use(self._last_good, self._last_good)
        self._retry_at = math.inf

    async def grant_of(self, token: str) -> Grant:
        await self.refresh()
        if grant := self._by_digest.get(digest_of(token)):
            return grant
        raise BadToken("is not that of any caller")

    async def admit(self, grant: Grant) -> Grant:
        """Return the grant of a valid OAuth token with the scopes of the rules that it matches, or raise BadToken."""
        await self.refresh()
        if not (rules := self._rules_for(grant.claims)):
            raise BadToken("matches no rule of the callers file")
        if grant.name in self._token_names:  # the two would own each other's sessions and jobs
            raise BadToken("has a subject that is the name of another caller")
        self._admitted_by.setdefault(grant.name, set()).update(rule.name for rule in rules)
        self._latest_claims[grant.name] = grant.claims
        added = _scopes_of(rules)
        self._only_from_rules.setdefault(grant.name, set()).update(added - grant.scopes)
        display_name = "" if grant.display_name in self._token_names else grant.display_name
        return grant._replace(scopes=grant.scopes | added, from_rules=added, display_name=display_name)

    def is_revoked(self, grant: Grant) -> bool:
        if grant.claims:
            rules = self._rules_for(grant.claims)
            return not (rules and _scopes_of(rules) >= grant.from_rules)
        current = self._by_digest.get(grant.digest)
        return not (current and current.name == grant.name and current.scopes >= grant.scopes)

    def is_removed(self, name: str, seen_at: float = 0) -> bool:
        if name not in self._admitted_by:
            # It may be the subject of a token that we have not seen, or be in a newer copy of the file than ours.
            return not self._issuer and self._was_edited_since(seen_at)
        is_gone = self._present.isdisjoint(self._admitted_by[name])
        return is_gone and not self._rules_for(self._latest_claims.get(name, "{}"))  # a rule may have been renamed

    def has_lost(self, name: str, scopes: Set[str], seen_at: float = 0) -> bool:
        # In a broken file a scope may only be mistyped, so the last good one counts.
        tables = [self._by_name[each] for each in self._admitted_by.get(name, ()) if each in self._by_name]
        left = _scopes_of([*tables, *self._rules_for(self._latest_claims.get(name, "{}"))])
        had = scopes if name in self._token_names else scopes & self._only_from_rules.get(name, set())
        return not had <= left and self._was_edited_since(seen_at)

    def may_grant(self, scope: str) -> bool:
        return any(isinstance(table, Rule) or scope in table.scopes for table in self._last_good)

    async def refresh(self) -> None:
        """Read the file again if it has changed, or could not be read. A broken file can only take rights away."""
        if not self._is_due():
            return
        async with self._lock:
            if not self._is_due():
                return
            version, content = self._file_version(), None
            try:
                content = await to_thread.run_sync(self._read)
                self._last_good = await to_thread.run_sync(self._parse, content)
                self._use(self._last_good, self._last_good)
                self._log.write(logging.INFO, "read the callers again", callers=len(self._last_good))
            except McpshError as error:
                kept = await to_thread.run_sync(_still_granted, self._last_good, content or "")
                self._use(kept, await to_thread.run_sync(_still_named, self._last_good, kept, content))
                if version != self._version:
                    message = "the callers file is broken; only the known callers who are still in it get in"
                    self._log.write(logging.ERROR, message, callers=len(kept), detail=str(error))
            self._version = version
            self._retry_at = time.monotonic() + _RETRY_SECONDS if content is None else math.inf

    def _use(self, tables: list[Table], present: list[Table]) -> None:
        """Admit by `tables`. In a broken file more are `present`: they admit nobody, but have not been removed."""
        self._by_digest = {table.digest: table for table in tables if isinstance(table, Grant)}
        self._rules_for = lru_cache(1000)(partial(_matching, [table for table in tables if isinstance(table, Rule)]))
        self._present = {table.name for table in present}
        self._by_name = {table.name: table for table in self._last_good}
        self._token_names = {table.name for table in self._last_good if isinstance(table, Grant)}
        self._admitted_by |= {name: {name} for name in self._token_names}

    def _was_edited_since(self, seconds: float) -> bool:
        return bool(self._version and seconds < self._version[-1] / 1e9)

    def _is_due(self) -> bool:
        return self._file_version() != self._version or time.monotonic() >= self._retry_at

    def _file_version(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self._file)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> str:
        if not os.path.isfile(self._file):
            fix = f"Make it with `mcpsh token NAME --callers {self._file}`."
            raise ScriptError(Diagnostic(Location(self._file), "the callers file is missing, or out of reach", fix))
        return read(self._file)

    def _parse(self, content: str) -> list[Table]:
        tables = parse(self._file, content, self._issuer)
        if not self._issuer and (rule := next((table for table in tables if isinstance(table, Rule)), None)):
            cause = f"the caller {text.quoted(rule.name)} has claims, but no issuer vouches for them"
            raise ScriptError(Diagnostic(Location(self._file), cause, "Give the server --oauth-issuer."))
        return tables


def _matching(rules: list[Rule], claims: str) -> list[Rule]:
    parsed = json.loads(claims)
    return [rule for rule in rules if rule.matches(parsed)]


def _scopes_of(tables: Iterable[Table]) -> frozenset[str]:
    return frozenset(scope for table in tables for scope in table.scopes)


def _still_granted(tables: list[Table], broken: str) -> list[Table]:
    """Return the tables whose digests or claims are still in a file that cannot be parsed, less the lost scopes."""
    grants = {table.digest: table for table in tables if isinstance(table, Grant)}
    rules = {table.name: table for table in tables if isinstance(table, Rule)}
    kept: dict[str, Table] = {}
    for part in _START_OF_A_TABLE.split(re.sub("#.*", "", broken)):
        words = set(re.findall(r"""[^\s"'\u201c\u201d,=\[\]]+""", part))
        for grant in map(grants.__getitem__, grants.keys() & map(str.lower, words)):
            kept[grant.name] = grant._replace(scopes=grant.scopes & words)
    # A rule must still parse by itself, since the mistake may be in a claim that was meant to narrow it.
    for part in _START_OF_A_RULE.split(broken) if rules else ():
        with suppress(ScriptError):
            for new in parse(Path(), part):
                if isinstance(new, Rule) and (old := rules.get(new.name)) and old.patterns == new.patterns:
                    kept[old.name] = old._replace(scopes=old.scopes & new.scopes)
    return list(kept.values())


def _still_named(tables: list[Table], kept: list[Table], broken: str | None) -> list[Table]:
    """Return the tables that are kept or named outside the comments of a broken file, or all if it is unreadable."""
    if broken is None:
        return tables
    names, uncommented = {table.name for table in kept}, re.sub(r"(?m)^[ \t]*#.*", "", broken)
    return [t for t in tables if t.name in names or re.search(rf"(?<!\w){re.escape(t.name)}(?!\w)", uncommented)]


def digest_of(token: str) -> str:
    """Hash a token, so that a lookup's timing reveals nothing. Our tokens are random, so a fast hash is enough."""
    return hashlib.sha256(token.encode("latin-1")).hexdigest()


def read(file: Path) -> str:
    content = text.read_text(file, "the callers file")
    if len(content) > _MAX_BYTES:
        cause = f"the callers file is over {_MAX_BYTES // 2**20} MiB"
        raise ScriptError(Diagnostic(Location(file), cause, "For so many callers, use --oauth-issuer."))
    return content


def parse(file: Path, content: str, issuer: str | None = None) -> list[Table]:
    """Parse the file, or raise ScriptError. No message repeats a value, as someone may have pasted a token there."""
    try:
        tables = tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        fix = "Correct it there. Text goes in straight quotes, and a caller is given once."
        raise ScriptError(Diagnostic(Location(file), f"the callers file is not valid TOML: {error}", fix)) from None
    parsed: list[Table] = []
    names_by_digest: dict[str, str] = {}
    for name, table in tables.items():
        try:
            parsed.append(new := _parse_table(name, table, issuer))
            if isinstance(new, Grant) and (other := names_by_digest.setdefault(new.digest, name)) != name:
                raise ParseError(f"it has the token of {other}", "Give each caller a token of their own.")
        except ParseError as error:
            cause = f"the caller {text.quoted(name)}: {error.cause}"
            raise ScriptError(Diagnostic(Location(file), cause, error.fix)) from None
    return parsed


def _parse_table(name: str, table: object, issuer: str | None) -> Table:
    if not isinstance(table, dict):
        raise ParseError("it is not a table", "Start each caller with a line such as [ada].")
    for key in table.keys() - _KEYS:
        dotted = f'Put a name that has a dot in quotes, as in ["{text.shorten(f"{name}.{key}")}"].'
        is_dotted = isinstance(table[key], dict) and table[key].keys() & _KEYS
        fix = dotted if is_dotted else "The keys are scopes, and either token_sha256 or claims."
        raise ParseError(f"there is no key {text.quoted(key)}", fix)
    digest, scopes = table.get("token_sha256"), table.get("scopes", [])
    if not (isinstance(scopes, list) and all(isinstance(scope, str) for scope in scopes)):
        raise ParseError("scopes is not a list of words", 'Write it like scopes = ["db:read", "db:write"].')
    granted = frozenset(scope for words in scopes for scope in kinds.parse_scopes(words))
    if ("claims" in table) == ("token_sha256" in table):
        raise ParseError("it needs either token_sha256 or claims", "Give it one of the two.")
    if "claims" in table:
        return Rule(name, granted, parse_claims(table["claims"], issuer))
    if not (isinstance(digest, str) and re.fullmatch("[0-9a-fA-F]{64}", digest)):
        raise ParseError("token_sha256 is not 64 hex digits", "Let `mcpsh token` write it. It is not the token itself.")
    return Grant(kinds.check_caller(name), granted, digest.lower())
