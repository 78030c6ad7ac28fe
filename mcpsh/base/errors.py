"""The exceptions that every layer shares, and the diagnostics that they carry."""

from pathlib import Path
from typing import NamedTuple


class Location(NamedTuple):
    """A line of a file."""

    file: Path
    line: int = 0  # 0 stands for the file as a whole

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else str(self.file)


class Diagnostic(NamedTuple):
    """One problem in a file, with its location and its fix."""

    where: Location
    cause: str
    fix: str

    @property
    def sentence(self) -> str:
        """Return the diagnostic on one line, for the log."""
        return f"{self.where}: {self.cause}. {self.fix}"

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}\n  fix: {self.fix}"


class McpshError(Exception):
    """An error that the person running mcpsh can fix. Its message gives the place, the cause and the fix."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{cause}\n  fix: {fix}" if fix else cause)


def missing_extra(feature: str, extra: str, error: ImportError) -> McpshError:
    """Return the error for a feature whose optional dependencies are not installed."""
    fix = f'In a clone of mcpsh, run `pip install ".[{extra}]"`; or give pip "mcpsh-sdk[{extra}] @ git+URL".'
    return McpshError(f"{feature} needs the extra {extra}: {error}", fix)


class ScriptError(McpshError):
    """An error that stops a script, or a file that goes with it, from loading."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics


class SandboxWidened(McpshError):
    """A script was not loaded again, because it now asks for more than its sandbox allows."""


class ParseError(Exception):
    """An invalid tag, setting or helper call. The code that catches it adds the location, with `at`."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix

    def at(self, where: Location) -> Diagnostic:
        return Diagnostic(where, self.cause, self.fix)


class NotStarted(Exception):
    """A call did not run, because the machine had no process, descriptor or disk space for it."""

    reason = "the server is short of resources"  # shown to the model


class NoRoomForShell(McpshError, NotStarted):
    """The machine had no room for a new shell. That stops a load, but a call that needed it may be tried again."""


class ShuttingDown(NotStarted):
    reason = "the server is shutting down"
