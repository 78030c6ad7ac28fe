"""What passes between the host and a worker: the request to run a function, and the messages of helpers."""

import enum
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from mcpsh.base.jsontext import MAX_MESSAGE_BYTES
from mcpsh.shell import files

_ALWAYS_EXPORTED = {"MCP_CALLER", "MCP_CALLER_SCOPES"}  # by runtime.bash
_PLAIN_BYTES = bytes(range(32, 127)).replace(b"\\", b"")


class RunRequest(NamedTuple):
    """One function to run in a worker, with its values."""

    id: str  # letters and digits
    setup: str  # from `setup_code`
    argument: str  # $1
    variables: Mapping[str, str | list[str]]  # the names must be identifiers, and no value may hold a NUL
    exports: Mapping[str, str]
    timeout: float


class Ending(enum.Enum):
    """Why a run ended."""

    EXITED = enum.auto()
    TIMED_OUT = enum.auto()
    INTERRUPTED = enum.auto()  # by the host, which is shutting down
    LOST = enum.auto()  # the worker's parent died, and the exit status with it


class HelperMessage(NamedTuple):
    """One use of a helper such as `mcp_log`, as bash passed it on."""

    helper: str
    file: str  # where the helper was called, as bash names it
    line: int
    arguments: list[bytes]
    attachment: bytes = b""
    fault: str | None = None  # why the message is not whole
    is_too_large: bool = False


class RunListener(Protocol):
    """Receives what a run produces, as it arrives."""

    def on_stdout(self, chunk: bytes) -> None: ...

    def on_stderr(self, chunk: bytes) -> None: ...

    def on_exit(self, ending: Ending, status: int | None, gave_up_output: bool) -> None:
        """Note the end. `gave_up_output` means that a filter, such as a `tee`, may still have held some output."""


def setup_code(
    function: str, settings: Iterable[str], read_only: Collection[str], merge_stderr: bool, trace: bool
) -> str:
    """Return the part of a request that is the same for every call of a function. `settings` are only exported."""
    code = [f"__mcpsh_function={shlex.quote(function)}" + " SECONDS=0" * ("SECONDS" not in read_only)]
    if names := " ".join(settings):
        code.append(f"builtin export {names}")
    if merge_stderr:
        code.append("exec 2>&1")
    if trace:
        code.append("__mcpsh_options+=x" + " PS4='+ ${BASH_SOURCE[0]##*/}:$LINENO: '" * ("PS4" not in read_only))
    return "; ".join(code)


def encode_request(request: RunRequest, scratch: str) -> tuple[bytes, int]:
    """Return the content of a request file, and how many of its lines come before the arrays.

    The first line is code that assigns each line after it. So values are only ever read, and never parsed.
    """
    # Unset first: assigning to a name declared with -i would evaluate the value, and an exported name would put it
    # in the environment.
    code = f"builtin unset -v {' '.join(request.variables)}; " if request.variables else ""
    # Each command costs the call some time, so the values that have no escapes are assigned in one.
    assignments = f"__mcpsh_call={request.id} MCP_CALL_ID={request.id} MCP_CALL_TMPDIR=$__mcpsh_folder/{scratch} "
    lines, arrays = [], {}
    for name, value in (("__mcpsh_argument", request.argument), *request.variables.items(), *request.exports.items()):
        if not isinstance(value, str):
            arrays[name] = value
            continue
        lines.append(line := _escape(value))
        if b"\\" in line:
            code += f'builtin printf -v {name} %b "${{__mcpsh_lines[{len(lines)}]}}"; '
        else:
            assignments += f"{name}=${{__mcpsh_lines[{len(lines)}]}} "
    code += assignments + request.setup
    first_lines = 1 + len(lines)
    for name, items in arrays.items():
        if items:
            lines += map(_escape, items)
            escaped = " ".join(str(index) for index, line in enumerate(lines[-len(items) :]) if b"\\" in line)
            code += f'; __mcpsh_read_array {len(items)} {escaped}; {name}=("${{__mcpsh_lines[@]}}")'
        else:
            code += f"; {name}=()"
    if unexported := request.exports.keys() - _ALWAYS_EXPORTED:
        code += f"; builtin export {' '.join(unexported)}"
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
            helper, place, line, *arguments = file.read(min(size, MAX_MESSAGE_BYTES)).split(b"\0")[:-1]
        message = HelperMessage(os.fsdecode(helper), os.fsdecode(place), int(line), arguments)
        if message.helper in ("mcp_attach", "mcp_rows"):
            with suppress(FileNotFoundError), files.take(f"{folder}/attachment-{name}") as file:
                size = max(size, copied := os.fstat(file.fileno()).st_size)
                message = message._replace(attachment=file.read(copied if size <= MAX_MESSAGE_BYTES else 0))
    except (OSError, ValueError) as error:
        return message._replace(fault=f"its message was lost: {error}")
    if size > MAX_MESSAGE_BYTES:
        return message._replace(fault=f"it was given more than {MAX_MESSAGE_BYTES // 2**20} MiB", is_too_large=True)
    return message
