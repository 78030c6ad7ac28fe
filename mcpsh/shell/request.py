"""What passes between the host and a worker: the request to run a function, and the messages of helpers."""

import enum
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from mcpsh.base.jsontext import MAX_MESSAGE_BYTES
from mcpsh.shell import files

_PRESET = {"MCP_CALLER": "owner", "MCP_CALLER_SCOPES": ""}  # what runtime.bash has already exported
_PLAIN_BYTES = bytes(range(32, 127)).replace(b"\\", b"")


class RunRequest(NamedTuple):
    """One function to run in a worker, with its values."""

    id: str  # letters and digits
    setup: str  # from `setup_code`
    argument: str  # $1
    variables: Mapping[str, str | list[str]]  # the names must be identifiers, and no value may hold a NUL
    exports: Mapping[str, str]
    timeout: float
    changes_folder: bool = False  # whether the working directory's name now leads to another folder


class Ending(enum.Enum):
    """Why a run ended."""

    EXITED = enum.auto()
    TIMED_OUT = enum.auto()
    INTERRUPTED = enum.auto()  # by the host, which is shutting down
    LOST = enum.auto()  # the worker's parent died, and the exit status with it


class OutputEnd(enum.Enum):
    """How a run's output ended."""

    WHOLE = enum.auto()
    GIVEN_UP = enum.auto()  # a filter, such as a `tee`, may still have held some
    STILL_OPEN = enum.auto()  # a background process may write more, which is discarded


class HelperMessage(NamedTuple):
    """One use of a helper such as `mcp_log`, as bash passed it on."""

    helper: str
    file: str  # where the helper was called, as bash names it
    line: int
    arguments: list[bytes]
    statuses: Sequence[int] = ()  # $? and then PIPESTATUS, as they were when it was called
    attachment: bytes = b""
    fault: str | None = None  # why the message is not whole
    is_too_large: bool = False


class RunListener(Protocol):
    """Receives what a run produces, as it arrives."""

    def on_stdout(self, chunk: bytes) -> None: ...

    def on_stderr(self, chunk: bytes) -> None: ...

    def on_exit(self, ending: Ending, status: int | None, output: OutputEnd) -> None: ...


def setup_code(function: str, settings: Iterable[str], traits: Collection[str], merge_stderr: bool, trace: bool) -> str:
    """Return the part of a request that is the same for every call of a function. `settings` are only exported.

    It begins with an assignment, so that it can go on from the assignments before it.
    """
    code = "__mcpsh_function=" + "__mcpsh_run_leniently __mcpsh_lenient_function=" * ("lenient" in traits)
    code += shlex.quote(function) + " SECONDS=0" * ("readonly-SECONDS" not in traits)
    if trace:
        code += " __mcpsh_options+=x" + " PS4='+ ${BASH_SOURCE[0]##*/}:$LINENO: '" * ("readonly-PS4" not in traits)
    if names := " ".join(settings):
        code += f"; builtin export {names}"
    if "errexit" in traits:  # so that the log can say where `set -e` ended it
        code += """; builtin set -E; builtin trap '{ __mcpsh_on_error "$BASH_COMMAND" "$_"; } 2>/dev/null' ERR"""
    if "rows" in traits:  # so that mcp_rows can learn how its pipeline ended
        code += """; builtin trap '{ __mcpsh_after_pipeline "$_"; } 2>/dev/null' URG"""
    if "localvar_inherit" in traits:
        code += "; builtin shopt -s localvar_inherit"
    return code + "; exec 2>&1" * merge_stderr


def watching_code(secrets: Collection[str]) -> str:
    """Return setup code that passes each new value of these variables to `mcp_secret`, before the next command runs."""
    if not secrets:
        return ""
    values = [f'"${{{name}-}}"' for name in secrets]
    joined = "/".join(values)
    # Only `case` leaves bash 3's PIPESTATUS alone. Under -T, the script's RETURN trap would run for each function.
    report = f'__mcpsh_on_new_secrets {joined} {" ".join(values)} "$_"'
    check = f'case {joined} in "$__mcpsh_secrets") ;; *) {report} ;; esac; '
    check += "case $BASH_COMMAND in *trap\\ *\\ RETURN*) builtin set +T ;; esac"
    return f"; __mcpsh_secrets={joined}; builtin set -T; builtin trap '{{ {check}; }} 2>/dev/null' DEBUG"


def encode_request(request: RunRequest, scratch: str) -> tuple[bytes, int]:
    """Return the content of a request file, and how many of its lines come before the arrays.

    The first line is code that assigns each line after it. So values are only ever read, and never parsed.
    """
    # Unset first: assigning to a name declared with -i would evaluate the value, and an exported name would put it
    # in the environment.
    code = f"builtin unset -v {' '.join(request.variables)}; " if request.variables else ""
    code += 'builtin cd -- "$PWD" || builtin exit 126; ' * request.changes_folder
    # Each command costs the call some time, so the values that have no escapes are assigned in one.
    assignments = f"__mcpsh_call={request.id} MCP_CALL_ID={request.id} MCP_CALL_TMPDIR=$__mcpsh_folder/{scratch}"
    values = {"__mcpsh_argument": request.argument, **request.variables}
    lines, arrays, exported = [], [], ""
    for name, value in request.exports.items():
        if value != _PRESET.get(name):
            values[name] = value
            exported += f" {name}" * (name not in _PRESET)
    for name, scalar_or_array in values.items():
        if not isinstance(scalar_or_array, str):
            arrays.append((name, scalar_or_array))
            continue
        lines.append(line := _escape(scalar_or_array))
        if b"\\" in line:
            code += f'builtin printf -v {name} %b "${{__mcpsh_lines[{len(lines)}]}}"; '
        else:
            assignments += f" {name}=${{__mcpsh_lines[{len(lines)}]}}"
    first_lines = 1 + len(lines)
    for name, items in arrays:
        lines += map(_escape, items)
        escaped = " ".join(str(index) for index, line in enumerate(lines[len(lines) - len(items) :]) if b"\\" in line)
        read = f'; __mcpsh_read_array {len(items)} {escaped}; {name}=("${{__mcpsh_lines[@]}}")'
        assignments += read if items else f" {name}=()"
    code += f"{assignments} {request.setup}" + f"; builtin export{exported}" * bool(exported)
    return b"\n".join([code.encode(errors="surrogateescape"), *lines, b""]), first_lines


def _escape(value: str) -> bytes:
    r"""Return a value as one ASCII line, which bash reads in blocks and no locale can misread.

    Only \\, \n, \r, \t and \xHH come out of this, and `printf %b` undoes them all.
    """
    data = value.encode(errors="surrogateescape")
    return data.decode("latin-1").encode("unicode_escape") if data.translate(None, _PLAIN_BYTES) else data


def read_message(folder: str, name: str) -> HelperMessage:
    """Read the message that a helper announced as `name`, and delete its files."""
    message = HelperMessage("a helper", "", 0, [])
    try:
        if not re.fullmatch(r"\d+-\d+", name):
            raise OSError("it could not be written")
        with files.take(f"{folder}/message-{name}") as file:
            size = os.fstat(file.fileno()).st_size
            helper, place, line, entry, *arguments = file.read(min(size, MAX_MESSAGE_BYTES)).split(b"\0")[:-1]
        message = HelperMessage(
            os.fsdecode(helper), os.fsdecode(place), int(line), arguments, [*map(int, entry.split())]
        )
        if message.helper in ("mcp_attach", "mcp_rows"):
            with suppress(FileNotFoundError), files.take(f"{folder}/attachment-{name}") as file:
                size = max(size, copied := os.fstat(file.fileno()).st_size)
                message = message._replace(attachment=file.read(copied if size <= MAX_MESSAGE_BYTES else 0))
    except (OSError, ValueError) as error:
        return message._replace(fault=f"its message was lost: {error}")
    if size > MAX_MESSAGE_BYTES:
        return message._replace(fault=f"it was given more than {MAX_MESSAGE_BYTES // 2**20} MiB", is_too_large=True)
    return message
