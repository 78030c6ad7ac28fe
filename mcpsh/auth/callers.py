"""Authenticates against the --callers file, which has a table for each caller: their token's digest and scopes."""

import hashlib
import logging
import math
import os
import re
import time
import tomllib
from pathlib import Path

import anyio
from anyio import to_thread

from mcpsh.auth import BadToken
from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ParseError, ScriptError
from mcpsh.base.log import Log
from mcpsh.calls.caller import Grant
from mcpsh.config import kinds

_KEYS = ("token_sha256", "scopes")
_MAX_BYTES = 4 * 2**20
_RETRY_SECONDS = 0.25
_START_OF_A_TABLE = re.compile(r"^[ \t]*\[.*|\{", re.MULTILINE)


class Callers:
    """The Authority for a callers file. The constructor raises McpshError if the file is invalid."""

    def __init__(self, file: Path, log: Log) -> None:
        self._file = file.absolute()
        self._log = log
        self._lock = anyio.Lock()
        self._version = self._file_version()
        self._by_digest = self._last_good = self._parse(self._read())
        self._retry_at = math.inf

    async def grant_of(self, token: str) -> Grant:
        await self.refresh()
        if grant := self._by_digest.get(digest_of(token)):
            return grant
        raise BadToken("is not that of any caller")

    def is_revoked(self, grant: Grant) -> bool:
        current = self._by_digest.get(grant.digest)
        return not (current and current.name == grant.name and current.scopes >= grant.scopes)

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
                self._by_digest = self._last_good = await to_thread.run_sync(self._parse, content)
                self._log.write(logging.INFO, "read the callers again", callers=len(self._by_digest))
            except McpshError as error:
                self._by_digest = await to_thread.run_sync(_still_granted, self._last_good, content or "")
                if version != self._version:
                    message = "the callers file is broken; only the known callers who are still in it get in"
                    self._log.write(logging.ERROR, message, callers=len(self._by_digest), detail=str(error))
            self._version = version
            self._retry_at = time.monotonic() + _RETRY_SECONDS if content is None else math.inf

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

    def _parse(self, content: str) -> dict[str, Grant]:
        return {grant.digest: grant for grant in parse(self._file, content)}


def _still_granted(grants: dict[str, Grant], broken: str) -> dict[str, Grant]:
    """Return the grants whose digests are still in a file that cannot be parsed, less the scopes that are gone."""
    kept = {}
    for table in _START_OF_A_TABLE.split(re.sub("#.*", "", broken)):
        words = set(re.findall(r"""[^\s"'\u201c\u201d,=\[\]]+""", table))
        for digest in grants.keys() & map(str.lower, words):
            kept[digest] = grants[digest]._replace(scopes=grants[digest].scopes & words)
    return kept


def digest_of(token: str) -> str:
    """Hash a token, so that a lookup's timing reveals nothing. Our tokens are random, so a fast hash is enough."""
    return hashlib.sha256(token.encode("latin-1")).hexdigest()


def read(file: Path) -> str:
    content = text.read_text(file, "the callers file")
    if len(content) > _MAX_BYTES:
        cause = f"the callers file is over {_MAX_BYTES // 2**20} MiB"
        raise ScriptError(Diagnostic(Location(file), cause, "For so many callers, use --oauth-issuer."))
    return content


def parse(file: Path, content: str) -> list[Grant]:
    """Parse the file, or raise ScriptError. No message repeats a value, as someone may have pasted a token there."""
    try:
        tables = tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        fix = "Correct it there. Text goes in straight quotes, and a caller is given once."
        raise ScriptError(Diagnostic(Location(file), f"the callers file is not valid TOML: {error}", fix)) from None
    grants: dict[str, Grant] = {}
    for name, table in tables.items():
        try:
            grant = _parse_grant(name, table)
            if (other := grants.setdefault(grant.digest, grant)) is not grant:
                raise ParseError(f"it has the token of {other.name}", "Give each caller a token of their own.")
        except ParseError as error:
            cause = f"the caller {text.quoted(name)}: {error.cause}"
            raise ScriptError(Diagnostic(Location(file), cause, error.fix)) from None
    return list(grants.values())


def _parse_grant(name: str, table: object) -> Grant:
    if not isinstance(table, dict):
        raise ParseError("it is not a table", "Start each caller with a line such as [ada].")
    for key in table.keys() - _KEYS:
        dotted = f'Put a name that has a dot in quotes, as in ["{text.shorten(f"{name}.{key}")}"].'
        fix = dotted if isinstance(table[key], dict) else f"The keys are {' and '.join(_KEYS)}."
        raise ParseError(f"there is no key {text.quoted(key)}", fix)
    digest, scopes = table.get("token_sha256"), table.get("scopes", [])
    if not (isinstance(digest, str) and re.fullmatch("[0-9a-fA-F]{64}", digest)):
        raise ParseError("token_sha256 is not 64 hex digits", "Let `mcpsh token` write it. It is not the token itself.")
    if not (isinstance(scopes, list) and all(isinstance(scope, str) for scope in scopes)):
        raise ParseError("scopes is not a list of words", 'Write it like scopes = ["db:read", "db:write"].')
    granted = frozenset(scope for words in scopes for scope in kinds.parse_scopes(words))
    return Grant(kinds.check_caller(name), granted, digest.lower())
