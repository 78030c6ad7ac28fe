"""Reads the files in which helpers pass their arguments to the host.

What the host asks of a worker, how that is written down for bash, and what comes back.
"""

import enum
import os
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from mcpsh.base.jsontext import MAX_MESSAGE_BYTES
from mcpsh.shell.files import take


class HelperMessage(NamedTuple):
    helper: str
    file: str  # where the helper was called, as bash names it
    line: int
    arguments: list[bytes]
    attachment: bytes = b""
    fault: str | None = None  # why the message is not whole
    is_too_large: bool = False


def read_message(folder: str, name: str) -> HelperMessage:
    """Read the message that a helper announced as `name`, and delete its files."""
    message = HelperMessage("a helper", "", 0, [])
    try:
        if not re.fullmatch(r"\d+-\d+", name):
            raise OSError("it could not be written")
        with take(f"{folder}/message-{name}") as file:
            size = os.fstat(file.fileno()).st_size
            helper, place, line, *arguments = file.read(min(size, MAX_MESSAGE_BYTES)).split(b"\0")[:-1]
        message = HelperMessage(os.fsdecode(helper), os.fsdecode(place), int(line), arguments)
        if message.helper in ("mcp_attach", "mcp_rows"):
            with suppress(FileNotFoundError), take(f"{folder}/attachment-{name}") as file:
                size = max(size, copied := os.fstat(file.fileno()).st_size)
                message = message._replace(attachment=file.read(copied if size <= MAX_MESSAGE_BYTES else 0))
    except (OSError, ValueError) as error:
        return message._replace(fault=f"its message was lost: {error}")
    if size > MAX_MESSAGE_BYTES:
        return message._replace(fault=f"it was given more than {MAX_MESSAGE_BYTES // 2**20} MiB", is_too_large=True)
    return message


Variables = Mapping[str, str | list[str]]

_UNESCAPED = bytes(range(32, 127)).replace(b"\\", b"")


class Command(NamedTuple):
    id: str  # letters and digits
    function: str
    argument: str  # $1
    variables: Variables  # the names must be identifiers, and no value may hold a NUL
    exports: Mapping[str, str]
    timeout: float
    merge_stderr: bool = False
    trace: bool = False


class Receiver(NamedTuple):
    """Takes what a command produces, as it arrives."""

    stdout: Callable[[bytes], None]
    stderr: Callable[[bytes], None]
    message: Callable[[HelperMessage], None]


class Ending(enum.StrEnum):
    EXITED = enum.auto()
    TIMED_OUT = enum.auto()
    INTERRUPTED = enum.auto()  # by the host, which is shutting down
    LOST = enum.auto()  # the lane died, and the exit status with it


class Exit(NamedTuple):
    ending: Ending
    status: int | None
    gave_up_output: bool = False  # a filter, such as a `tee`, may still have held some


class EncodedRequest(NamedTuple):
    content: bytes
    first_lines: int  # how many come before the arrays


def encode_request(command: Command, worker: int) -> EncodedRequest:
    """A line of code that assigns each line after it. Values are only ever read, never parsed."""
    code = [
        f"__mcpsh_worker={worker} __mcpsh_call={command.id} __mcpsh_function={shlex.quote(command.function)}"
        f" MCP_CALL_ID={command.id} MCP_CALL_TMPDIR=$__mcpsh_folder/call-{command.id}",
    ]
    lines, arrays = [], {}
    if command.variables:
        # Unset first: assigning to a name declared with -i would evaluate the value, and an exported
        # name would put it in the environment.
        code.append("builtin unset -v " + " ".join(command.variables))
    for name, value in (("__mcpsh_argument", command.argument), *command.variables.items(), *command.exports.items()):
        if not isinstance(value, str):
            arrays[name] = value
            continue
        lines.append(_escape(value))
        word = f"${{__mcpsh_values[{len(lines)}]}}"
        if b"\\" in lines[-1]:
            code.append(f'builtin printf -v REPLY %b "{word}"')
            word = "$REPLY"
        # The script may have made a setting read-only.
        unless_same = f'builtin test "${{{name}+x}}${{{name}-}}" = "x{word}" || ' if name in command.exports else ""
        code.append(f"{unless_same}{name}={word}")
    first_lines = 1 + len(lines)
    for name, items in arrays.items():
        if items:
            lines += map(_escape, items)
            escaped = " ".join(str(index) for index, line in enumerate(lines[-len(items) :]) if b"\\" in line)
            code.append(f'__mcpsh_next_values {len(items)} {escaped}; {name}=("${{__mcpsh_values[@]}}")')
        else:
            code.append(f"{name}=()")
    code.append("builtin export MCP_CALL_ID MCP_CALL_TMPDIR " + " ".join(command.exports))
    if command.merge_stderr:
        code.append("exec 2>&1")
    if command.trace:
        code.append("[[ $__mcpsh_read_only == *PS4* ]] || PS4='+ ${BASH_SOURCE[0]##*/}:$LINENO: '")
        code.append("__mcpsh_options+=x")
    return EncodedRequest(b"\n".join(["; ".join(code).encode(errors="surrogateescape"), *lines, b""]), first_lines)


def _escape(value: str) -> bytes:
    r"""To an ASCII line, which bash reads in blocks, and no locale can misread.

    Only \\, \n, \r, \t and \xHH come out of this, and `printf %b` undoes them all.
    """
    data = value.encode(errors="surrogateescape")
    return data.decode("latin-1").encode("unicode_escape") if data.translate(None, _UNESCAPED) else data
