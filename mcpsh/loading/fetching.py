"""Runs the command of a `from=` setting, in a shell of its own that has none of the script's code."""

import os
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack

from mcpsh.base import text
from mcpsh.base.errors import McpshError, NotStarted
from mcpsh.base.redactor import Redactor
from mcpsh.base.waiting import in_thread, uninterrupted
from mcpsh.loading.script import LoadedScript
from mcpsh.loading.starting import unattended
from mcpsh.script.specs import Env
from mcpsh.shell import RUNTIME
from mcpsh.shell.errors import BASH_ERROR_PLACE
from mcpsh.shell.launch import Spawned
from mcpsh.shell.process import BashProcess
from mcpsh.shell.request import Ending, OutputEnd, RunRequest, setup_code

COMMAND_SECONDS = 30.0
_MAX_BYTES = 65536
_LOGGED_STDERR = 2000
_OUR_PLACE = rf"{re.escape(str(RUNTIME))}/\w+\.bash: {BASH_ERROR_PLACE}"  # bash blames the line that ran the command


class _Output:
    """What the command printed, and how it ended."""

    ending = Ending.LOST
    status: int | None = None
    stdout = stderr = b""

    def on_stdout(self, chunk: bytes) -> None:
        self.stdout += chunk[: _MAX_BYTES + 1 - len(self.stdout)]

    def on_stderr(self, chunk: bytes) -> None:
        self.stderr = (self.stderr + chunk)[-_MAX_BYTES:]

    def on_exit(self, ending: Ending, status: int | None, output: OutputEnd) -> None:
        self.ending, self.status = ending, status

    def fault(self) -> str | None:
        if self.ending is Ending.TIMED_OUT:
            return f"did not finish in {COMMAND_SECONDS:g} s"
        if self.status != 0:
            return f"failed with status {self.status}"
        if len(self.stdout) > _MAX_BYTES or b"\0" in self.stdout:
            return f"printed a NUL, or more than {_MAX_BYTES} bytes"
        return None if self.stdout.strip() else "printed nothing"


async def run_command(env: Env, caller: str, script: LoadedScript, redactor: Redactor) -> str:
    """Return what a setting's command prints, less its last line end. Raises McpshError, with its masked stderr."""
    output, setup = _Output(), setup_code("eval", (), (), merge_stderr=False, trace=False)
    request = RunRequest(os.urandom(8).hex(), setup, env.command or "", {}, {"MCP_CALLER": caller}, COMMAND_SECONDS)
    async with AsyncExitStack() as stack:

        async def start() -> BashProcess:
            shell = BashProcess(await in_thread(_spawn, script), redactor)
            stack.push_async_callback(shell.close)
            return shell

        try:
            shell = await uninterrupted(start())
            await shell.wait_until_loaded()
            await shell.run(request, output, lambda _: None)
        except (McpshError, NotStarted) as error:
            raise McpshError(f"the setting {env.name}: its command could not be run: {error}") from None
    value = os.fsdecode(output.stdout).rstrip("\r\n")
    if fault := output.fault():
        redactor = Redactor(redactor, for_stderr=True)
        redactor.add(value)
        said = redactor.mask(re.sub(_OUR_PLACE, "", text.readable(output.stderr))).strip()[-_LOGGED_STDERR:]
        raise McpshError(f"the setting {env.name}: its command {fault}" + f": {said}" * bool(said))
    return value


def _spawn(script: LoadedScript) -> Spawned:
    """Start an empty shell, outside the script's own sandbox and inside the operator's."""
    declared, sandbox = script.declared, None
    environment: Mapping[str, str] = declared.environment
    if declared.operator_policies:
        from mcpsh.sandbox.confinement import Sandbox

        sandbox = Sandbox(declared._replace(tags=[]))
        environment = sandbox.environment
    environment = unattended(environment, declared.source, declared.script)
    return Spawned(script.shell.launch._replace(content=b"", environment=environment, confinement=sandbox))
