"""The exceptions that cross layers, split by who has to act."""

from pathlib import Path
from typing import NamedTuple


class Location(NamedTuple):
    file: Path
    line: int = 0  # 0 stands for the file as a whole

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else str(self.file)


class Diagnostic(NamedTuple):
    """One thing wrong with a file, and how to mend it."""

    where: Location
    cause: str
    fix: str

    @property
    def sentence(self) -> str:
        """On one line, for the log."""
        return f"{self.where}: {self.cause}. {self.fix}"

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}\n  fix: {self.fix}"


class McpshError(Exception):
    """A fault that the person running mcpsh can mend. Its message gives the place, the cause and the fix."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{cause}\n  fix: {fix}" if fix else cause)


def missing_extra(feature: str, extra: str, error: ImportError) -> McpshError:
    fix = f'In a clone of mcpsh, run `pip install ".[{extra}]"`; or give pip "mcpsh-sdk[{extra}] @ git+URL".'
    return McpshError(f"{feature} needs the extra {extra}: {error}", fix)


class ScriptError(McpshError):
    """The script, or a file that goes with it, cannot be loaded."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics


class ParseError(Exception):
    """A wrong tag, setting or helper call, raised by code that does not know where it stands."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix

    def at(self, where: Location) -> Diagnostic:
        return Diagnostic(where, self.cause, self.fix)


class NotStarted(Exception):
    """The machine had no process, descriptor or disk space for a call. Its function did not run."""

    reason = "the server is short of resources"  # for the model


class ShuttingDown(NotStarted):
    reason = "the server is shutting down"
