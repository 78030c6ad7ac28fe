"""Finds out whether the command that fed a helper has failed, as in `cat /missing | mcp_rows rows`.

Bash tells us only exit statuses, and 1 is also how `grep` says that it found nothing. So the judgement also rests on
what was written to stderr, and on the text of the statement that called the helper.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mcpsh.script.scanner import SourceFile

_SIGPIPE = 141  # a reader such as `head` had enough
_MAY_MEAN_NO = (1, 123)  # the second is what xargs makes of a 1
_ANSWERS_WITH_STATUS = r"(?<![\w-])(?:[efpz]?grep|rg|ag|diff|cmp|test|which|command -v|type|done)(?![\w-])|\[\[? |&&"
_SOUNDS_LIKE_AN_ERROR = (
    r"(?i)error|fatal|fail|cannot|can't|could not|unable|denied|refused|not found|no such|invalid|exception|is a dir"
)
_CONTINUES = ("\\", "|", "&&", "$(")
_MAX_STATEMENT_LINES = 50


class Feed(NamedTuple):
    """How a helper got its value."""

    statuses: Sequence[int] | None  # of the commands that made it. None if bash could not tell us
    statement: str  # the helper's, or "" if it is in no file
    is_empty: bool
    stderr: str  # the end of what the call had written by then

    def failed_status(self, ok_statuses: Collection[int]) -> int | None:
        """Return the status of the command that failed, if one did."""
        # Where there is a value, or no statement to go by, stderr may well be some other command's progress.
        has_complained = bool(
            self.stderr.strip()
            if self.is_empty and self.statement and self.statuses
            else re.search(_SOUNDS_LIKE_AN_ERROR, self.stderr)
        )
        if self.statuses is None:
            is_piped = self.is_empty and re.search(r"\||<\(", self.statement)
            return 1 if is_piped and has_complained and not re.search(_ANSWERS_WITH_STATUS, self.statement) else None
        failed = [status for status in self.statuses if status != _SIGPIPE and status not in ok_statuses]
        for status in failed:
            # An author who has redirected stderr expects the failure, as in `ls *.log 2>/dev/null`.
            if status not in _MAY_MEAN_NO and (has_complained or (self.is_empty and "2>" not in self.statement)):
                return status
        noes = [status for status in failed if status in _MAY_MEAN_NO]
        return noes[0] if has_complained and len(noes) > len(re.findall(_ANSWERS_WITH_STATUS, self.statement)) else None


def statement_at(source: SourceFile | None, line: int, words: Sequence[str]) -> str:
    """Return the text of the statement that has a helper's first `words`, around a line. It is a rough cut."""
    lines = source.lines if source else []
    first = last = min(line, len(lines)) - 1
    while first > max(0, last - _MAX_STATEMENT_LINES) and (
        lines[first - 1].rstrip().endswith(_CONTINUES) or lines[first].lstrip().startswith(("|", ")"))
    ):
        first -= 1
    while last < min(len(lines), line + _MAX_STATEMENT_LINES) - 1 and lines[last].rstrip().endswith(_CONTINUES):
        last += 1
    text = " ".join(lines[max(first, 0) : last + 1])
    # A semicolon in quotes or parentheses ends no statement, and nor does the one before `done` or a closing brace.
    statements = re.findall(
        r"""(?:\\.|'[^']*'|"(?:\\.|\$\([^()]*\)|[^"\\])*"|\([^()]*\)|; *(?:done|\} *\|)|[^;])+""", text
    )
    call = r"""["'\s]+""".join(map(re.escape, words)) + r"(?![\w.])"
    return next((each for pattern in (call, words[0]) for each in statements if re.search(pattern, each)), "")


def substitution_status(entry: Sequence[int], statement: str, helper: str) -> list[int]:
    """Return the status of the last `$(…)` in a helper's words, if it failed. `entry` is its $? and PIPESTATUS.

    A substitution sets $? and leaves PIPESTATUS alone. If the two agree, $? may be that of the command before.
    """
    status, *of_last_pipeline = entry or [0]
    is_substituted = re.search(r"\$\((?!\()|`", statement.partition(helper)[2])
    return [status] if status and (is_substituted or (status not in of_last_pipeline and not statement)) else []


def is_handled(statement: str) -> bool:
    """Return whether a statement looks at the status of its pipeline."""
    return bool(re.search(r"^\W*(?:\w+\W+\{\s*)?(?:if|elif|while|until)\s|mcp_rows\b.*\|\|", statement))
