"""Running mcpsh's commands as a user would."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import Caller
from mcpsh.calls.context import CallContext, Services
from mcpsh.calls.result import RunResult
from mcpsh.config import resolving
from mcpsh.config.resolving import Config
from mcpsh.config.settings import Settings
from mcpsh.loading.loader import Loader
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.loading.starting import StartedScript
from mcpsh.script.specs import Header, ScriptSpec
from mcpsh.shell.launch import Launch
from mcpsh.shell.manifest import Manifest

MCPSH = str(Path(sys.executable).with_name("mcpsh"))


def mcpsh(*words, status=0, env=None, stdin="", **options):
    done = subprocess.run(
        [MCPSH, *map(str, words)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, **(env or {})},
        timeout=100,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def listed(script, *flags, **options):
    return json.loads(mcpsh("list", script, "--json", *flags, **options).stdout)


def load(script, bash="bash", **environment):
    """In this process, which is quicker for tests of the spec."""

    async def load_and_close():
        config = resolving.resolve([script], {"cwd": script.parent, "bash": bash}, {**os.environ, **environment}, False)
        loaded = await Loader(config.scripts[0], config, Redactor()).load()
        await loaded.shell.close()
        return loaded

    return asyncio.run(load_and_close())


def in_terminal(*words, typed="", **env):
    ours, theirs = pty.openpty()
    environment = (
        {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        | {"TERM": "xterm", "COLUMNS": "120"}
        | env
    )
    with subprocess.Popen([MCPSH, *map(str, words)], stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        os.write(ours, typed.encode())
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode()


def run_without_bash(tool):
    """The empty RunResult of a call of this ToolSpec, for tests of the host's half of the helpers."""
    spec, shell = ScriptSpec(Header("test"), {tool.name: tool}, {}, {}, ()), SimpleNamespace(locate=Path)
    shell.launch = Launch(tool.where.file, b"", "bash", Path(), {}, "", False)
    declared = SimpleNamespace(config=Config([], Settings(), Path(), {}), script=None)
    started = StartedScript(None, None, None, declared, {})
    script = LoadedScript(spec, shell, Manifest({}, {}, [], None, [], [], False), {}, started, {}, None, None)
    ctx = CallContext(Services(Settings()), Caller(), {}, False, {})
    return RunResult(ctx, Tool(tool, script))
