"""Gets a script ready to be sourced: checks its syntax, and makes a copy if the file is not what to source.

Starts the bash that will source a script, and learns of its end.
"""

import asyncio
import fcntl
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.shell import waiting
from mcpsh.shell.manifest import SOURCE_THE_SCRIPT


class Staged(NamedTuple):
    name: str  # what to give `source`, and so what BASH_SOURCE holds
    start_in: Path


def stage(script: Path, content: bytes, folder: str, cwd: Path) -> Staged:
    cleaned = text.as_unix(content)
    if cleaned == content == text.read_bytes(script, "the script"):
        return Staged(str(script), cwd)
    # BASH_SOURCE must lead to the real script, or it could not find the files beside it. So the name climbs
    # through more `..` than any real folder has parents. From a folder just that deep it reaches the copy,
    # and from anywhere else it passes the root and reaches the original.
    depth = max(len(cwd.parts), len(script.parts)) + 16
    start_in = Path(folder, "clean", *["_"] * depth)
    name = "../" * depth + str(script.relative_to("/"))
    copy = Path(os.path.normpath(start_in / name))
    start_in.mkdir(parents=True)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(b"__mcpsh_come_home; " + cleaned)
    return Staged(name, start_in)


def check_syntax(bash: str, file: Path, content: bytes) -> None:
    command = [bash, "--norc", "-n", "-O", "extglob"]  # the script may turn extglob on itself
    with tempfile.TemporaryFile() as copy:  # bash reads a pipe one byte at a time
        copy.write(content)
        copy.seek(0)
        done = subprocess.run(command, stdin=copy, capture_output=True, env={"LC_ALL": "C"})
    if done.returncode != 0:
        said = text.readable(done.stderr)
        errors = re.findall(r"line (\d+): (?!warning: )(.*)", said)
        line, cause = errors[0] if errors else (0, said.strip() or "bash cannot read it")
        fix = f"Mend the syntax at or before that line; `bash -n {file.name}` checks it."
        raise ScriptError(Diagnostic(Location(file, int(line)), text.one_line(cause), fix))


RUNTIME = Path(__file__).resolve().parent
RUNTIME_FILES = [str(RUNTIME / f"{name}.bash") for name in ("runtime", "helpers", "loading", "trailing")]

# One line, so that bash has parsed all of it before the script can define an alias.
_BOOTSTRAP = (
    'for __mcpsh_file in "${@:7}"; do source "$__mcpsh_file"; done; set -T --; '
    'trap "$__mcpsh_on_return" RETURN; trap "$__mcpsh_on_command" DEBUG; '
    f"{SOURCE_THE_SCRIPT}; __mcpsh_after_script"
)
# These would change how bash starts, or hand it tools that the script never defined.
_WITHHELD = re.compile(r"BASH_ENV|SHELLOPTS|BASHOPTS|POSIXLY_CORRECT|(BASH_FUNC_|__BASH_FUNC<)(tool_|run_mcp_).*")
_OUR_DESCRIPTORS = range(55, 58)
_POLL_SECONDS = 0.05


class Confinement(Protocol):
    def wrap(
        self, command: list[str], environment: Mapping[str, str], folder: str
    ) -> tuple[list[str], Mapping[str, str]]: ...

    def close(self) -> None: ...


class Launch(NamedTuple):
    script: Path  # absolute
    content: bytes
    bash: str
    cwd: Path
    environment: Mapping[str, str]
    takeover: str  # a function that the script may call to start a main loop; we serve from there instead
    helpers: Sequence[str]  # the functions that pass their words on to the host
    as_main: bool  # whether $0 equals BASH_SOURCE, so that main guards fire
    confinement: Confinement | None = None


def find_bash(name: str, path: str | None) -> str:
    found = shutil.which(name, path=path) or (name == "bash" and shutil.which(name, path=os.defpath))
    if not found:
        raise McpshError(f"cannot find bash as {name!r}", "Install bash 3.2 or later, or name it with --bash.")
    return os.path.abspath(found)


class Ends(NamedTuple):
    """Bash's ends of its pipes."""

    lifeline: int
    events: int
    output: int
    trail: int


def name_as_zero(launch: Launch, staged: Staged) -> str:
    folder, _, name = staged.name.rpartition("/")
    return staged.name if launch.as_main else f"{folder}/./{name}"


def stop_passing_on_ignored_signals() -> None:
    """A host started with `&` ignores these. Bash could never undo that, and everything would look like a job."""
    for number in (signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            with suppress(ValueError):  # not the main thread
                signal.signal(number, lambda *_: None)


def spawn(launch: Launch, staged: Staged, folder: str, ends: Ends) -> subprocess.Popen[bytes]:
    """This blocks."""
    is_in_the_way = ends.trail in _OUR_DESCRIPTORS
    passed = fcntl.fcntl(ends.trail, fcntl.F_DUPFD_CLOEXEC, _OUR_DESCRIPTORS.stop) if is_in_the_way else ends.trail
    arguments = [folder, staged.name, str(launch.cwd), launch.takeover, " ".join(launch.helpers), str(passed)]
    command = [launch.bash, "--norc", "--noprofile", "-c", _BOOTSTRAP, name_as_zero(launch, staged)]
    command += [*arguments, *RUNTIME_FILES]
    env: Mapping[str, str] = {
        name: value for name, value in launch.environment.items() if not _WITHHELD.fullmatch(name)
    }
    try:
        if launch.confinement:
            command, env = launch.confinement.wrap(command, env, folder)
        return subprocess.Popen(
            command,
            stdin=ends.lifeline,
            stdout=ends.events,
            stderr=ends.output,
            pass_fds=[passed],
            cwd=staged.start_in,
            env=env,
            start_new_session=True,
        )
    finally:
        if is_in_the_way:
            os.close(passed)


def watch(process: subprocess.Popen[bytes]) -> asyncio.Future[int]:
    """Its exit status."""

    async def poll() -> int:
        while (status := process.poll()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return status

    return waiting.start_thread(process.wait) or asyncio.create_task(poll())
