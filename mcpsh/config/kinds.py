"""Parses the values of settings and tags: durations, sizes, addresses, scopes and so on. Errors are ParseErrors."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import ParseError

_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
    "ms": 0.001,
}
_BYTES = {"": 1.0, "b": 1.0} | {
    prefix + suffix: 1024.0**power for power, prefix in enumerate("kmg", 1) for suffix in ("", "b", "ib")
}
_PER_SECOND = {"": 1.0} | {f"/{unit}": 1 / seconds for unit, seconds in _SECONDS.items() if unit}
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "off"), False
)

OWNER = "owner"  # the caller's name over stdio, with the shared token, and on the command line
_MAX_NAME_LENGTH = 255


class Kind(NamedTuple):
    """The type of a setting: its parser, and its placeholder in --help."""

    metavar: str
    parse: Callable[[str], Any]
    choices: Collection[str] = ()
    repeats: bool = False

    def read(self, value: object, folder: Path | None = None) -> Any:
        """Parse a value, or raise ParseError. Relative paths start at `folder`, if it is given."""
        if self.repeats:
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(item for each in values for item in self.parse(as_words(each)))
        if isinstance(value, bool) and self is not SWITCH:
            raise ParseError("it takes a value, not true or false", f"Give it a {self.metavar}, or leave it out.")
        words = as_words(value)
        is_path = self in (FILE, FOLDER) or (self in (STORE, FILE_OR_URL) and "://" not in words)
        if folder and (is_path or (self is PROGRAM and "/" in words)):
            words = str(folder / os.path.expanduser(words))
        return self.parse(_with_absolute_paths(words, folder) if folder and self is POLICY else words)


def one_of(choices: Collection[str]) -> Kind:
    def parse(words: str) -> str:
        if words.strip().lower() not in choices:
            raise ParseError(f"{words!r} is not one of its choices", f"Write one of {', '.join(choices)}.")
        return words.strip().lower()

    return Kind("|".join(choices), parse, choices)


def list_of(metavar: str) -> Kind:
    return Kind(metavar, _parse_list, repeats=True)


def as_words(value: object) -> str:
    """Return a value from a .toml file or from Python as it would be typed after a flag."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")  # never with an exponent
    if isinstance(value, str | int | os.PathLike) and "\0" not in str(value):
        return str(value)
    raise ParseError(f"{text.shorten(repr(value))} is not one word or number", "Give a single value, such as a string.")


def _with_absolute_paths(policy: str, folder: Path) -> str:
    """Return a sandbox policy with `folder` put before each relative path."""
    import shlex

    relative = r"""(?<!\S)(["']?)(read|write)=(?=["']?[^/$~"'\s])"""
    return re.sub(relative, lambda found: f"{found[2]}={shlex.quote(f'{folder}/')}{found[1]}", policy)


def _parse_amount(words: str, units: Mapping[str, float], what: str, examples: str, minimum: float) -> float:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) ?(\S*)", words.strip().lower())
    if not found or found[2] not in units or float(found[1]) * units[found[2]] < minimum:
        raise ParseError(f"{words!r} is not {what} above zero", f"Write it like {examples}.")
    return float(found[1]) * units[found[2]]


def parse_duration(words: str) -> float:
    return _parse_amount(words, _SECONDS, "a duration", "500ms, 30s, 5m or 2h", 0.001)


def parse_size(words: str) -> int:
    return int(_parse_amount(words, _BYTES, "a size", "4096, 50k or 2m", 1))


def _parse_rate(words: str) -> float:
    return _parse_amount(words, _PER_SECOND, "a rate", "5 (calls a second) or 100/m", 1e-6)


def parse_count(words: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,8}", words.strip()):
        raise ParseError(f"{words!r} is not a whole number above zero", "Write it like 1 or 8.")
    return int(words)


def _parse_count_or_zero(words: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", words.strip()):
        raise ParseError(f"{words!r} is not a whole number", "Write it like 0 or 100.")
    return int(words)


def parse_website(words: str) -> str:
    if not re.fullmatch(r"https?://[!-~]+", words):
        raise ParseError(f"{words!r} is not a web address", "Write it like https://example.com.")
    return words


def parse_secure_url(words: str) -> str:
    """Accept an https URL that is safe between quotes in a header. Only loopback may use http."""
    host = r"https://[\w.:\[\]-]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
    if not re.fullmatch(rf"({host})(/[!$-\[\]-~]*)?", words, re.ASCII):
        fix = "Write it like https://example.com/path. Only localhost may have http://."
        raise ParseError(f"{text.quoted(words)} is not an https address", fix)
    return words


def _parse_switch(words: str) -> bool:
    if words.strip().lower() not in _BOOLEANS:
        raise ParseError(f"{words!r} is neither on nor off", "Write true or false.")
    return _BOOLEANS[words.strip().lower()]


def _parse_address(words: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[(.+)\]|([^:]*)):)?([0-9]{1,5})", words)
    if not found or int(found[3]) > 65535:
        raise ParseError(f"{words!r} is not an address", "Write it like 8000, 127.0.0.1:8000 or [::1]:8000.")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def local_path(words: str) -> str | None:
    """Return the path that is meant by `~/a`, `$HOME/a`, a file URI or a plain path. None means another machine's."""
    if found := re.match(r"(?i)file:(?://(?:localhost)?|(?!//))(/[^?#]*)\Z", words):
        from urllib.parse import unquote

        path = unquote(found[1], errors="surrogateescape")
        return None if re.search("[\0\ud800-\udfff]", path) else path
    if found := re.match(r"(?:~|\$HOME|\$\{HOME\})(?=/|\Z)", words):
        return os.path.expanduser("~" + words[found.end() :])
    is_elsewhere = re.match(r"(?i)[a-z][a-z0-9+.-]*://|file:/|[a-z]:\\|~[a-z_][\w.-]*/", words)
    return None if is_elsewhere else words


def _parse_file(words: str) -> Path:
    return Path(os.path.expanduser(words))  # no shell has expanded a value from a client's config, or `--flag=~/a`


def _parse_folder(words: str) -> Path:
    words = os.path.expanduser(words)
    if not os.path.isdir(words):
        raise ParseError(f"{words!r} is not a folder that exists", "Correct the path, or make the folder.")
    return Path(words)


def _parse_store(words: str) -> Path | str:
    """Parse a folder or a Postgres URL. No error repeats the URL, as it may hold a password."""
    if words.startswith(("postgresql://", "postgres://")):
        return words
    if "://" in words or not words.strip():
        raise ParseError("that is no store", "Give a folder, or postgresql://USER@HOST:PORT/DATABASE.")
    return Path(os.path.expanduser(words))


def _parse_file_or_url(words: str) -> Path | str:
    return parse_secure_url(words) if "://" in words else _parse_file(words)


def _parse_header_name(words: str) -> str:
    if not re.fullmatch(r"[\w-]+", words, re.ASCII):
        raise ParseError(f"{text.quoted(words)} is not the name of a header", "Write it like Cf-Access-Jwt-Assertion.")
    return words


def _parse_scope_prefix(words: str) -> str:
    if not is_scope(words):
        raise ParseError(f"{text.quoted(words)} cannot be the start of a scope", "Write it like api://app/.")
    return words


def _parse_list(words: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in words.split(",") if item.strip())


def check_caller(name: str) -> str:
    """Return `name` if a caller may have it."""
    if name == OWNER:
        raise ParseError(f"the name {OWNER} is that of whoever runs the server", "Choose another.")
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        fix = f"Use up to {_MAX_NAME_LENGTH} printable characters, with no space at either end."
        raise ParseError(f"{text.quoted(name)} cannot be the name of a caller", fix)
    return name


def is_scope(word: object) -> bool:
    """Return whether `word` is a scope by RFC 6749, 3.3. Commas are excluded, as people put them between scopes."""
    return isinstance(word, str) and bool(re.fullmatch(r"[!#-+\--\[\]-~]+", word))


def parse_scopes(words: str) -> tuple[str, ...]:
    scopes = tuple(words.replace(",", " ").split())
    if not scopes:
        raise ParseError("no scope is named", "Give one, such as db:write.")
    for scope in scopes:
        if not is_scope(scope) or "'" in scope:
            raise ParseError(f"{text.quoted(scope)} cannot be a scope", "Use ASCII with no quotes, as in db:write.")
        if "*" in scope:
            raise ParseError(f"{text.quoted(scope)} is no scope, as there are no wildcards", "Name each one.")
    return scopes


SWITCH = Kind("", _parse_switch)
DURATION = Kind("DURATION", parse_duration)
SIZE = Kind("SIZE", parse_size)
RATE = Kind("RATE", _parse_rate)
COUNT = Kind("N", parse_count)
COUNT_OR_ZERO = Kind("N", _parse_count_or_zero)
ADDRESS = Kind("[HOST:]PORT", _parse_address)
FILE = Kind("FILE", _parse_file)
FOLDER = Kind("FOLDER", _parse_folder)
STORE = Kind("FOLDER|URL", _parse_store)
PROGRAM = Kind("PATH", str)
POLICY = Kind("POLICY", str)
URL = Kind("URL", parse_secure_url)
FILE_OR_URL = Kind("FILE|URL", _parse_file_or_url)
HEADER = Kind("NAME", _parse_header_name)
CLAIM = Kind("CLAIM", str)
SCOPES = Kind("SCOPE", parse_scopes, repeats=True)
SCOPE_PREFIX = Kind("TEXT", _parse_scope_prefix)
WORD = Kind("TEXT", str)
