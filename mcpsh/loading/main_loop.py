"""Asks a legacy server's own main loop, where its core may do something that mcpsh cannot stand in for.

Each question starts the loop afresh in a worker, with main_loop.bash. So whatever the loop checks, sets up or masks
is done by the server's own code.
"""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import __version__, jsontext, text
from mcpsh.base.errors import Diagnostic, NotStarted, ScriptError
from mcpsh.base.jsontext import MAX_MESSAGE_BYTES, Json
from mcpsh.base.redactor import Redactor
from mcpsh.base.waiting import uninterrupted
from mcpsh.script.legacy import MAIN_LOOP
from mcpsh.script.legacy.hooks import WATCH, Hooks
from mcpsh.script.scanner import SourceFile
from mcpsh.shell import files, process
from mcpsh.shell.manifest import Manifest
from mcpsh.shell.pipes import LineSplitter
from mcpsh.shell.process import BashProcess
from mcpsh.shell.request import Ending, HelperMessage, OutputEnd, RunRequest, setup_code
from mcpsh.wire import jsonrpc, protocol

_CODE = Path(__file__).with_suffix(".bash").read_text()
_ID = 2  # of the request whose answer counts. Some cores take only numbers
_CLIENT = {"name": "mcpsh", "version": __version__}
# The newest core wants this in every request, and the older ones ignore it.
_META = {protocol.VERSION_KEY: protocol.STATELESS.name, protocol.CAPABILITIES_KEY: {}}
_INITIALIZE = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": _CLIENT}
_HANDSHAKE = [
    {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": _INITIALIZE},
    {"jsonrpc": "2.0", "method": "notifications/initialized"},
]
_REMEMBERS_HANDSHAKE = r"(?i)initiali[sz]ed\w*="
# How long a loop may neither answer nor run the tool before its stdin ends. That shows whether it has dropped the
# request. A core that can cancel calls does so at the end of its stdin, so it gets longer.
_IDLE_SECONDS, _IDLE_SECONDS_IF_CANCELLING = 1.0, 30.0
_EXIT_SECONDS = 1.0  # for a loop that has answered. Some never notice that their stdin has ended
_POLL_SECONDS = 0.05
_KEPT_BYTES = 65536


class Exchange:
    """One run of the loop: its answer, and what the tool did if the loop reached it."""

    ending = Ending.EXITED
    status: int | None = None  # the loop's
    answer: Json | None = None  # the JSON-RPC response
    is_too_large = False  # whether a line was over the limit of a message
    tool_output: bytes | None = None  # None if the tool was not reached
    tool_status: int | None = None

    def __init__(self, on_stderr: Callable[[bytes], None]) -> None:
        self.on_stderr = on_stderr
        self.stray = ""  # the first lines of its stdout that are not JSON-RPC
        self.has_answered = asyncio.get_running_loop().create_future()
        self._framer = jsonrpc.LineFramer()

    def on_stdout(self, chunk: bytes) -> None:
        for line in self._framer.feed(chunk):
            if isinstance(line, bytes):
                self._on_line(line)
            else:
                self.is_too_large = True

    def on_exit(self, ending: Ending, status: int | None, output: OutputEnd) -> None:
        self.on_stdout(b"\n")
        self.ending, self.status = ending, status

    def why_no_answer(self, redactor: Redactor) -> str:
        """Return the end of a sentence that begins "the main loop"."""
        if self.stray:
            said = text.shorten(redactor.mask(self.stray).strip().replace("\n", " "), 500)
            return f"answered with something other than JSON-RPC: {said}"
        if self.is_too_large:
            return f"gave an answer of over {MAX_MESSAGE_BYTES // 2**20} MiB"
        if self.ending is Ending.TIMED_OUT:
            return "gave no answer in time"
        return f"exited with status {self.status} and gave no answer" if self.status else "gave no answer"

    def _on_line(self, line: bytes) -> None:
        said, message = line.decode(errors="replace"), None
        with suppress(ValueError):
            message = jsontext.parse(said)
        if not isinstance(message, dict) or not message.keys() & {"method", "result", "error"}:
            self.on_stderr(line + b"\n")
            self.stray += f"{text.plain(said)}\n" if len(self.stray) < _KEPT_BYTES else ""
            return
        # A core that cannot read a request gives its error a null id.
        is_ours = str(message.get("id")) == str(_ID) or (message.get("id") is None and message.get("error"))
        if is_ours and "method" not in message and not self.answer:
            self.answer = message
            self.has_answered.set_result(None)


class MainLoop(NamedTuple):
    """How to ask the main loop of one loaded script."""

    shell: BashProcess
    setup: str  # for its RunRequest
    beside: str  # a function from the same file as the loop, if there is one
    hooks: Hooks
    functions: Mapping[str, object]
    needs_handshake: bool

    async def ask(
        self,
        request: RunRequest,
        method: str,
        params: Json,
        exchange: Exchange,
        on_message: Callable[[HelperMessage], None],
        function: str = "",
        stderr: str | None = None,
    ) -> None:
        """Give the loop one request, and fill in `exchange`. Raises NotStarted.

        `function` is the tool's. Its stderr goes where the core sends it, unless `stderr` is one of the modes.
        """
        asked = {"jsonrpc": "2.0", "id": _ID, "method": method, "params": {**params, "_meta": _META}}
        is_watched = self.hooks.among(self.functions, [function]).on_cancel
        variables = {
            **request.variables,
            "__mcpsh_requests": "".join(
                f"{jsontext.compact(each)}\n" for each in [*_HANDSHAKE * self.needs_handshake, asked]
            ),
            "__mcpsh_beside_loop": self.beside,
            "__mcpsh_wrapped": function,
            "__mcpsh_watch": f'{WATCH}\nmcp_hook_watch {function} "$1"' if is_watched else "",
            "__mcpsh_errors": {None: "", "merge": "1"}.get(stderr, "58"),  # a descriptor of main_loop.bash
        }
        path = f"{self.shell.folder.path}/call-{request.id}"
        with ExitStack() as leftovers, ExitStack() as stdin:
            for kind in ("stdin", "output", "status", "cancelled"):
                leftovers.callback(files.unlink, f"{path}.{kind}")
            try:
                self.shell.folder.restore()
                files.make_fifo_to_write(f"{path}.stdin", stdin, keep_name=True)
            except OSError as error:
                raise NotStarted(str(error)) from error
            request = request._replace(setup=self.setup, argument=_CODE, variables=variables)
            running = asyncio.create_task(self.shell.run(request, exchange, on_message))
            try:
                await self._hold_stdin(path, running, exchange)
                stdin.close()
                await asyncio.wait([running, exchange.has_answered], return_when=asyncio.FIRST_COMPLETED)
                await asyncio.wait([running], timeout=_EXIT_SECONDS)
            finally:
                running.cancel()
                await uninterrupted(asyncio.wait([running]))
            if not running.cancelled():
                running.result()
            with suppress(OSError, ValueError), files.take(f"{path}.output") as output:
                exchange.tool_output = output.read(MAX_MESSAGE_BYTES)
                exchange.tool_status = int(files.take_text(f"{path}.status") or "")

    async def _hold_stdin(self, path: str, running: asyncio.Task[None], exchange: Exchange) -> None:
        """Wait until the loop has answered or ended, or has been idle for too long."""
        idle, patience = 0.0, _IDLE_SECONDS_IF_CANCELLING if self.hooks.on_cancel else _IDLE_SECONDS
        while idle < patience and not (running.done() or exchange.answer):
            await asyncio.wait([running, exchange.has_answered], timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")
            tool_is_running = os.path.exists(f"{path}.output") and not os.path.exists(f"{path}.status")
            idle = 0 if tool_is_running else idle + _POLL_SECONDS


async def list_tools(
    shell: BashProcess, sources: Mapping[Path, SourceFile], manifest: Manifest, redactor: Redactor
) -> tuple[MainLoop, Any]:
    """Return a server's loop, and the result of its `tools/list`. Raises ScriptError."""
    assert manifest.takeover and manifest.takeover.original
    where = manifest.takeover.original
    beside = [name for name, place in manifest.functions.items() if place.file == where.file and name != MAIN_LOOP]
    remembers = any(re.search(_REMEMBERS_HANDSHAKE, line) for each in sources.values() for _, line in each.code)
    # Unlike a tool that is served directly, the loop runs under the script's errexit.
    setup = setup_code("eval", (), set(manifest.traits) - {"lenient"}, merge_stderr=False, trace=False)
    loop = MainLoop(shell, setup, "".join(beside[:1]), Hooks.asked_for(sources, manifest), manifest.functions, False)
    fix = "Run the server with plain bash, send it a `tools/list` request, and mend what goes wrong."
    for needs_handshake in (True,) if remembers else (False, True):
        loop = loop._replace(needs_handshake=needs_handshake)
        stderr = LineSplitter(lambda line: shell.backlog.append(text.readable(line)))
        exchange = Exchange(stderr.feed)
        request = RunRequest(os.urandom(8).hex(), loop.setup, "", {}, {}, process.LOAD_SECONDS)
        try:
            await loop.ask(request, "tools/list", {}, exchange, shell.backlog.append)
        except NotStarted as error:
            raise ScriptError(Diagnostic(where, f"cannot run the main loop: {error}", "Try again.")) from None
        stderr.flush()
        if not exchange.answer:
            cause = f"when it was asked for its tools, the main loop {exchange.why_no_answer(redactor)}"
            raise ScriptError(Diagnostic(where, cause + shell.last_words(), fix))
        if not exchange.answer.get("error"):
            return loop, exchange.answer.get("result")
    assert exchange.answer
    cause = f"the main loop refused to list its tools: {text.shorten(redactor.mask(error_text(exchange.answer)), 500)}"
    raise ScriptError(Diagnostic(where, cause, fix))


def error_text(answer: Json) -> str:
    """Return the message of a JSON-RPC error, with its data if it has any."""
    error = answer["error"] if isinstance(answer["error"], dict) else {"message": answer["error"]}
    parts = (error[key] for key in ("message", "data") if error.get(key))
    return "\n".join(each if isinstance(each, str) else jsontext.compact(each) for each in parts)
