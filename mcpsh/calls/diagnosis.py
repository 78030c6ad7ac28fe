"""Says in plain words what went wrong in a run, from its status and from bash's own errors.

Bash's errors name our files and lines, which a model can do nothing with and should not learn.
"""

import os
import re
import resource
import time
from collections.abc import Iterator
from typing import Any

from mcpsh.calls.result import RunResult
from mcpsh.shell.errors import BASH_ERROR_PLACE

_SIGKILL, _SIGPIPE, _SIGXCPU, _SIGXFSZ = 137, 141, 152, 153
_ABOUT_A_FILE = (
    r"(?P<cd>(?:cd|pushd): )?(?P<file>.*): "
    r"(?P<fault>No such file or directory|(?:Not|Is) a directory|Permission denied|File name too long|invalid option)"
)
_LIMITS_PROCESSOR_TIME = r"\bulimit\b[^;&|#]*\s-[A-Za-z]*t"


def explain_status(run: RunResult) -> str | None:
    """Return what a failure's status means, if a pipe or a resource limit is to blame."""
    said = " ".join(run.bash_errors)
    if run.status == _SIGPIPE and not said:
        return (
            "Status 141 means that a program was still writing when its reader, such as `head`, had read enough. "
            "The output above may well be complete, but the tool stopped there."
        )
    if run.status == _SIGXFSZ or "File size limit exceeded" in said:
        return "It was stopped at its limit on the size of a file (`ulimit -f`)."
    if run.status == _SIGXCPU or re.search("CPU ?time limit exceeded", said, re.IGNORECASE):
        return "It was stopped at its limit of processor time (`ulimit -t`)."
    if run.status == _SIGKILL and time.time() - run.began >= 1 and _has_processor_limit(run):
        return "It was killed, most likely at its limit of processor time (`ulimit -t`)."
    return None


def wrong_files(run: RunResult) -> list[str]:
    """Return a sentence for each of bash's errors, if all are about files that the arguments name."""
    sentences = []
    for error in dict.fromkeys(map(_without_place, run.bash_errors)):
        found = re.fullmatch(_ABOUT_A_FILE, error)
        value = found and next((each for each in _strings(run.ctx.arguments) if _names(each, found["file"])), None)
        if not (found and value):
            return []
        is_missing = found["fault"].startswith("No such")
        what = f"There is no such {'folder' if found['cd'] else 'file or folder'}" if is_missing else found["fault"]
        sentences.append(f"{what}: {run.ctx.redactor.mask(value)}")
    return sentences


def readable_bash_errors(run: RunResult) -> list[str]:
    """Return bash's errors without our files and lines. One that may quote the script is only mentioned."""
    if not run.bash_errors:
        return []
    ours = "|".join(
        re.escape(f"{folder}/") for folder in (run.tool.script.path.parent, run.tool.script.shell.folder.path)
    )
    errors = []
    for error in map(_without_place, run.bash_errors):
        is_plain = re.fullmatch(_ABOUT_A_FILE, error) or error.endswith(": command not found")
        errors.append(re.sub(ours, "", error) if is_plain else "bash reported an error in the tool's own code")
    return list(dict.fromkeys(errors))


def _without_place(error: str) -> str:
    return re.sub(rf"^.*?: {BASH_ERROR_PLACE}", "", error, count=1)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str | int):
        yield str(value)


def _names(value: str, file: str) -> bool:
    """Return whether an argument is what made this path, which the script may have added to at either end."""
    inner = os.path.normpath(value).lstrip("./~")
    return bool(inner) and any(f"/{inner}{after}" in f"/{file}/" for after in "/.")


def _has_processor_limit(run: RunResult) -> bool:
    """Return whether there may be one. Linux ends a process at a hard limit with KILL, which says nothing of why."""
    is_inherited = resource.getrlimit(resource.RLIMIT_CPU)[1] != resource.RLIM_INFINITY
    return is_inherited or run.tool.script.mentions(_LIMITS_PROCESSOR_TIME)
