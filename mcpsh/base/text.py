"""Reads text files, and makes untrusted bytes and strings safe to show."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mcpsh.base import jsontext
from mcpsh.base.errors import Diagnostic, Location, ScriptError

_TERMINAL_ESCAPE = r"""(?x)
    \x1b(?: \[ [0-?]* [ -/]* [@-~]                       # colours and cursor movement
          | [\]PX^_] [^\x07\x1b\n]* (?:\x07|\x1b\\)      # titles and links
          | [ -/]* [0-~]
          | )"""
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"

READER: ContextVar[Callable[[Path], bytes] | None] = ContextVar("reader", default=None)


def readable(data: bytes | bytearray) -> str:
    """Decode a program's output, leaving no invalid UTF-8, NUL or terminal escapes."""
    return plain(data.decode(errors="replace"))


def plain(text: str) -> str:
    """Remove terminal escapes, and replace NUL."""
    text = text.replace("\0", "\ufffd")
    return re.sub(_TERMINAL_ESCAPE, "", text) if "\x1b" in text else text


def one_line(text: str) -> str:
    """Escape the characters that could end a line, move a cursor or reorder what is shown."""
    return text if text.isprintable() else re.sub(_UNPRINTABLE, lambda found: f"\\u{ord(found[0]):04x}", text)


def shorten(text: str, limit: int = 80) -> str:
    """Truncate text and keep it on one line. Mask secrets first, or the cut could leave half of one."""
    return one_line(text if len(text) <= limit else text[:limit] + "…")


def quoted(value: Any) -> str:
    """Return a value as short JSON, for an error message."""
    return shorten(jsontext.compact(value))


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known word that is most like `word`, if any is close enough."""
    import difflib  # slow to import, and needed only for error messages

    by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:200].lower(), by_lowercase, 1, cutoff)
    return by_lowercase[matches[0]] if matches else None


def as_unix(data: bytes) -> bytes:
    """Return a file's content with LF line ends and no byte order mark. UTF-16 becomes UTF-8."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    return data.replace(b"\r\n" if b"\n" in data else b"\r", b"\n")


@contextmanager
def reading_with(reader: Callable[[Path], bytes] | None) -> Iterator[None]:
    """Read files through `reader`, which may refuse them, in this block and in the threads that it starts."""
    token = READER.set(reader)
    try:
        yield
    finally:
        READER.reset(token)


def read_bytes(path: Path, what: str) -> bytes:
    """Read a file, or raise a ScriptError that calls it `what`."""
    try:
        return (READER.get() or Path.read_bytes)(path)
    except OSError as error:
        cause = f"cannot read {what}: {error.strerror}"
        raise ScriptError(Diagnostic(Location(path), cause, "Check the path and its permissions.")) from None


def decode(content: bytes) -> str:
    """Decode a file's content as UTF-8, falling back to Windows-1252."""
    data = as_unix(content)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_text(path: Path, what: str) -> str:
    return decode(read_bytes(path, what))


def read_json(path: Path, what: str) -> Any:
    try:
        return jsontext.parse(read_text(path, what))
    except ValueError as error:
        where = Location(path, getattr(error, "lineno", 0))
        fix = "Correct it there. JSON allows no comments, single quotes or trailing commas."
        raise ScriptError(Diagnostic(where, f"{what} is not valid JSON: {error}", fix)) from None
