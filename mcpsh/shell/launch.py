"""Starts the bash that sources a script, and the watchdog that cleans up if the host dies.

Everything here blocks, and nothing imports asyncio. So `serve` can start bash first, and do its slow imports while
the script loads.
"""

import errno
import fcntl
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, NoRoomForShell, ScriptError
from mcpsh.shell import RUNTIME, RUNTIME_FILES, SOURCE_THE_SCRIPT, files

# This is one line, so that bash has parsed all of it before the script can define an alias.
_BOOTSTRAP = (
    'for __mcpsh_file in "${@:6}"; do source "$__mcpsh_file"; done; set -T --; '
    'trap "$__mcpsh_on_return" RETURN; trap "$__mcpsh_on_command" DEBUG; '
    f"{SOURCE_THE_SCRIPT}; __mcpsh_after_script"
)
# These variables would change how bash starts, or hand it tools that the script never defined.
_WITHHELD_NAMES = ("BASH_ENV", "SHELLOPTS", "BASHOPTS", "POSIXLY_CORRECT")
_WITHHELD_PREFIXES = tuple(way + name for way in ("BASH_FUNC_", "__BASH_FUNC<") for name in ("tool_", "run_mcp_"))
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_OUR_DESCRIPTORS = range(55, 58)

_WATCHDOG_BASH = 'trap "" INT HUP TERM; { read -r || exec "$@"; } <&0 &'
_WATCHDOG_PYTHON = (
    "import sys; sys.path.append(sys.argv[1]); import mcpsh.shell.process_tree as it; it.clean_up(*sys.argv[2:])"
)
_WATCHDOG_EXIT_SECONDS = 2.0


class Confinement(Protocol):
    """A sandbox, as far as starting bash needs to know it."""

    def wrap(
        self, command: list[str], environment: Mapping[str, str], folder: str
    ) -> tuple[list[str], Mapping[str, str]]: ...

    def close(self) -> None: ...


class Launch(NamedTuple):
    """How to start the bash for one script."""

    script: Path  # absolute
    content: bytes
    bash: str
    cwd: Path
    environment: Mapping[str, str]
    takeover: str  # a function that the script may call to start a main loop; we serve from there instead
    as_main: bool  # whether $0 equals BASH_SOURCE, so that main guards fire
    confinement: Confinement | None = None


class Spawned:
    """A bash that has begun to source its script, with the host's ends of its pipes. `BashProcess` takes it over."""

    def __init__(self, launch: Launch) -> None:
        """Start it. Raises McpshError, and then leaves nothing behind."""
        self.launch = launch
        self.resources = ExitStack()  # all that the host holds, which includes the next two
        self.lifeline = self.resources.enter_context(ExitStack())  # closing it lets the shell run its EXIT trap
        self.fork_server_line = self.resources.enter_context(ExitStack())  # closing it lets the fork server exit
        try:
            self.folder = os.path.abspath(tempfile.mkdtemp(prefix="mcpsh-"))
        except OSError as error:
            fix = "Free some space, or set TMPDIR."
            raise _error_type(error)(f"cannot make a temporary folder: {error}", fix) from None
        try:
            check_syntax(launch.bash, launch.script, text.as_unix(launch.content))
            self._spawn()
        except BaseException as error:
            self.resources.close()
            files.remove_folder(self.folder)
            if isinstance(error, OSError):
                raise _error_type(error)(f"cannot start {launch.bash}: {error}") from None
            raise

    def _spawn(self) -> None:
        launch = self.launch
        source_name, start_in = _stage(launch, self.folder)
        parent, _, name = source_name.rpartition("/")
        zero = source_name if launch.as_main else f"{parent}/./{name}"
        self.script_names = (zero, source_name)  # what bash calls the script
        self.fork_orders = files.make_fifo_to_write(f"{self.folder}/orders", self.fork_server_line)
        with ExitStack() as theirs:
            their_lifeline, lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            self.lifeline.callback(os.close, lifeline)
            self.output, their_output = self._open_pipe(theirs)
            self.events, their_events = self._open_pipe(theirs)
            self.trace, their_trace = self._open_pipe(theirs)
            if their_trace in _OUR_DESCRIPTORS:
                their_trace = fcntl.fcntl(their_trace, fcntl.F_DUPFD_CLOEXEC, _OUR_DESCRIPTORS.stop)
                theirs.callback(os.close, their_trace)
            arguments = [self.folder, source_name, str(launch.cwd), launch.takeover, str(their_trace)]
            command = [launch.bash, "--norc", "--noprofile", "-c", _BOOTSTRAP, zero, *arguments, *RUNTIME_FILES]
            environment: Mapping[str, str] = {
                name: value
                for name, value in launch.environment.items()
                if name not in _WITHHELD_NAMES and not name.startswith(_WITHHELD_PREFIXES)
            }
            if launch.confinement:
                self.resources.callback(launch.confinement.close)
                command, environment = launch.confinement.wrap(command, environment, self.folder)
            is_deaf = signal.SIG_IGN in map(signal.getsignal, _KEYBOARD_SIGNALS)
            self.process = subprocess.Popen(
                command,
                stdin=their_lifeline,
                stdout=their_events,
                stderr=their_output,
                pass_fds=[their_trace],
                cwd=start_in,
                env=environment,
                start_new_session=True,
                preexec_fn=_restore_keyboard_signals if is_deaf else None,  # it makes the start slower
            )
        try:
            self.watchdog = Watchdog(launch.bash, self.process.pid, self.folder)
        except BaseException:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            raise

    def _open_pipe(self, theirs: ExitStack) -> tuple[int, int]:
        reading, writing = os.pipe()
        theirs.callback(os.close, writing)
        self.resources.callback(os.close, reading)
        os.set_blocking(reading, False)
        return reading, writing


class Watchdog:
    """A process that ends a shell's processes and removes its folder if the host dies.

    It waits as a small bash, an orphan in a session of its own, so that what kills the host's group or tree misses
    it. Only when it has work does it become a Python, which has nothing but the standard library and this package.
    """

    def __init__(self, bash: str, session: int, folder: str) -> None:
        clean_up = [sys.executable, "-I", "-S", "-c", _WATCHDOG_PYTHON, str(RUNTIME.parents[1]), str(session), folder]
        self._line, theirs = socket.socketpair()
        self._pocket, their_pocket = socket.socketpair()  # it never reads this, so what we send there stays open
        self._held: set[int] = set()  # by inode
        with theirs, their_pocket:
            try:
                subprocess.run(
                    [bash, "--norc", "-c", _WATCHDOG_BASH, "mcpsh-watchdog", *clean_up],
                    stdin=theirs.fileno(),
                    stdout=their_pocket.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    start_new_session=True,
                )
            except OSError:
                self._line.close()
                self._pocket.close()
                raise

    def hold(self, descriptor: int) -> None:
        """Have it keep a copy of a descriptor, and so any lock on that, until it exits."""
        with suppress(OSError):
            if (inode := os.fstat(descriptor).st_ino) not in self._held:
                self._held.add(inode)
                socket.send_fds(self._pocket, [b"."], [descriptor])

    def dismiss(self) -> None:
        """Tell it to exit without cleaning up, and wait until it has."""
        with self._line, self._pocket, suppress(OSError):
            self._line.settimeout(_WATCHDOG_EXIT_SECONDS)
            self._line.sendall(b"\n")
            self._line.recv(1)


def _error_type(error: OSError) -> type[McpshError]:
    shortages = errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM
    return NoRoomForShell if error.errno in shortages else McpshError


def find_bash(name: str, path: str | None) -> str:
    found = shutil.which(name, path=path) or (name == "bash" and shutil.which(name, path=os.defpath))
    if not found:
        raise McpshError(f"cannot find bash as {name!r}", "Install bash 3.2 or later, or name it with --bash.")
    return os.path.abspath(found)


def check_syntax(bash: str, file: Path, content: bytes) -> None:
    """Raise ScriptError if bash cannot parse `content`. Nothing in it is run."""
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


def _stage(launch: Launch, folder: str) -> tuple[str, Path]:
    """Return the name to give `source`, and the folder to start in.

    If the file has CRLF line ends or a BOM, or no longer holds `launch.content`, the name leads to a clean copy.
    """
    script, cleaned = launch.script, text.as_unix(launch.content)
    if not script.is_dir() and cleaned == launch.content == text.read_bytes(script, "the script"):
        return str(script), launch.cwd
    # BASH_SOURCE must lead to the real script, or it could not find the files beside it. So the name climbs
    # through more `..` than any real folder has parents. From a folder just that deep it reaches the copy,
    # and from anywhere else it passes the root and reaches the original.
    depth = max(len(launch.cwd.parts), len(script.parts)) + 16
    start_in = Path(folder, "clean", *["_"] * depth)
    name = "../" * depth + str(script.relative_to("/"))
    copy = Path(os.path.normpath(start_in / name))
    start_in.mkdir(parents=True)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(b"__mcpsh_come_home; " + cleaned)
    return name, start_in


def _restore_keyboard_signals() -> None:
    """Stop ignoring INT and QUIT, in the child. A host that was started with `&` does, and bash could never undo it."""
    for number in _KEYBOARD_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
