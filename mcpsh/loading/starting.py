"""The first half of a load: reads the entry script, decides how it must be sourced, and starts bash on it.

Everything here blocks and nothing imports asyncio, so `serve` can do it before its slow imports.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.config import kinds
from mcpsh.config.resolving import Config, ScriptConfig, real_path, source_kind
from mcpsh.script import guards, legacy, reader
from mcpsh.script.scanner import SourceFile, defined_on
from mcpsh.script.specs import PLACEHOLDER, ScriptSpec
from mcpsh.script.tags import PARAM_TAGS
from mcpsh.shell.launch import Launch, Spawned, find_bash

if TYPE_CHECKING:
    from mcpsh.sandbox.confinement import Sandbox

NO_TOOLS = "the script defines no tools"
NO_TOOLS_FIX = "Define a function whose name starts with tool_, such as: tool_hello() { echo hello; }"
# A call sets these. The values that the server inherited would pass for a request's.
REQUEST_VARIABLES = {"MCP_CALLER", "MCP_CALLER_SCOPES", "TRACEPARENT", "TRACESTATE"}
_INTERACTIVE = ("VISUAL", "_EDITOR", "_PAGER", "MANPAGER")  # these would outrank EDITOR and PAGER
_NOT_RUN_FIX = (
    f"{NO_TOOLS_FIX}. If its tools come from code that is only known when it runs, add the line `# @server NAME`."
)
_JOB_TAG = "@(?i:background|approve)"
_TOOL_FUNCTION = r"(?:\b|\\n)tool_\S*\s*\(\s*\)|\bfunction\s+[\"']?tool_"


class StartedScript(NamedTuple):
    """A script whose bash has begun to source it."""

    source: SourceFile
    spawned: Spawned
    sandbox: "Sandbox | None"
    declared: guards.Declaration
    withheld: dict[str, str]  # the values of the `to=` secrets, for which shells have a placeholder


def script_text(script: ScriptConfig, config: Config) -> bytes:
    """Return a script's text. For a Makefile or the like, that is a `Translation`. None of the user's code is run."""
    if not source_kind(script.path):
        return text.read_bytes(script.path.absolute(), "the script")
    from mcpsh import sources

    return sources.translate(script.path, config.environment_of(script))


def start_script(
    script: ScriptConfig,
    config: Config,
    content: bytes | None = None,
    as_legacy: bool | None = None,
    previous: "Sandbox | None" = None,
) -> StartedScript:
    """Start bash on a script, or on `content` in its place. Raises McpshError, and then nothing has run.

    Main guards must fire in a legacy server and in no other. Without `as_legacy`, that is guessed from the text.
    A reload may not have a wider sandbox than the `previous` one.
    """
    content = script_text(script, config) if content is None else content
    source = SourceFile(real_path(script.path), text.decode(content))
    inherited = config.environment_of(script)
    if not (_is_for_us(source) or any(map(_is_for_us, _sourced_by(source, config, inherited)))):
        raise ScriptError(Diagnostic(Location(source.path), f"{NO_TOOLS}, so it was not run", _NOT_RUN_FIX))
    if (state_dir := inherited.get("MCP_STATE_DIR")) and Path(state_dir).is_relative_to(config.state_root.resolve()):
        del inherited["MCP_STATE_DIR"]  # a tool has started us, and that is its own caller's folder
    inherited |= _expanded_roots(source, config, inherited)
    if as_legacy is None:
        as_legacy = not source_kind(script.path) and legacy.looks_legacy(source)
    routed = reader.routed_settings(source)
    withheld = {env.name: inherited.get(env.name, "") for env in routed}
    inherited |= {env.name: PLACEHOLDER for env in routed if withheld[env.name] or env.command}
    environment = _environment(source, inherited, as_legacy)
    bash = find_bash(config.settings.bash, environment.get("PATH"))
    sandbox, declared = None, guards.Declaration(guards.sandbox_tags(source), source, script, config, environment, bash)
    if declared.tags or declared.operator_policies:
        from mcpsh.sandbox.confinement import Sandbox
        from mcpsh.script import state

        sandbox = Sandbox(declared)
        sandbox.injections = sandbox.injections_for(reader.read_header(source).env if routed else (), withheld)
        if source.names_state_dir and not environment.get("MCP_STATE_DIR"):  # saves the owner a second shell
            with suppress(McpshError):  # a call reports it
                sandbox.state = state.make_folder(declared, kinds.OWNER)
        environment = sandbox.environment
    if previous:
        previous.check_successor(sandbox, source.path)
    environment = unattended(environment, source, script)
    launch = Launch(source.path, content, bash, config.cwd, environment, legacy.MAIN_LOOP, as_legacy, sandbox)
    return StartedScript(source, Spawned(launch), sandbox, declared, withheld)


def guess_spec(script: ScriptConfig, config: Config) -> ScriptSpec:
    """Return what a script seems to offer, without running it. It lacks the functions that the script generates."""
    source = SourceFile(real_path(script.path), text.decode(script_text(script, config)))
    sources = {each.path: each for each in (source, *_sourced_by(source, config, config.environment_of(script)))}
    lines = ((file, number, line) for file, each in sources.items() for number, line in each.code)
    functions = {name: Location(file, number) for file, number, line in lines if (name := defined_on(line))}
    return reader.read_spec(sources, functions, (), script.prefix)


def seems_to_have_jobs(script: ScriptConfig, config: Config) -> bool:
    """Return whether a script, or a file that it plainly sources, has a tag that makes jobs. Nothing is run."""
    if source_kind(script.path):  # every task is a job
        return True
    try:
        code = text.read_text(script.path, "the script")
    except ScriptError:
        return False
    if re.search(_JOB_TAG, code):
        return True
    if not re.search(r"(?:\bsource|(?<!\S)\.)[ \t]", code):
        return False
    source = SourceFile(script.path.resolve(), code)
    sourced = () if legacy.looks_legacy(source) else _sourced_by(source, config, config.environment_of(script))
    return any(re.search(_JOB_TAG, "\n".join(each.lines)) for each in sourced)


def _is_for_us(source: SourceFile) -> bool:
    """Return whether a file has a `tool_` function, a tag of ours or a legacy main loop. Others are never run."""
    if any(tag.is_ours for block in source.blocks for tag in block.tags):
        return True
    code = "\n".join(line for line in source.lines if not line.lstrip().startswith("#"))
    is_generated = "eval " in code and re.search(r"\btool_[\"']?[$%]", code)  # as in name=tool_$each
    return bool(re.search(_TOOL_FUNCTION, code) or is_generated or legacy.looks_legacy(source))


def _sourced_by(source: SourceFile, config: Config, environment: dict[str, str]) -> Iterator[SourceFile]:
    from mcpsh.script import sourcing  # an ordinary script does without it

    return sourcing.sourced_files(source, config.cwd, environment)


def _expanded_roots(source: SourceFile, config: Config, environment: dict[str, str]) -> dict[str, str]:
    """Return the variables in a `root=` that hold a path such as ~/notes, expanded, as the script must see them too."""
    unexpanded = {name: value for name, value in environment.items() if value.startswith(("~", "$", "file:"))}
    if not unexpanded:
        return {}
    files = (source, *_sourced_by(source, config, environment))
    said = " ".join(tag.text for file in files for block in file.blocks for tag in block.tags if tag.name in PARAM_TAGS)
    roots = unexpanded.keys() & re.findall(r"\broot=\W?\$\{?(\w+)", said)
    return {name: kinds.local_path(os.path.expanduser(unexpanded[name])) or unexpanded[name] for name in roots}


def _environment(source: SourceFile, inherited: dict[str, str], is_legacy: bool) -> dict[str, str]:
    """Return the environment for a script's top-level code, with the `@env` settings of its header."""
    environment = {**inherited, "MCP_SCRIPT_DIR": str(source.path.parent)}
    for name in REQUEST_VARIABLES & environment.keys():
        if all(env.name != name for env in reader.settings_anywhere(source)):
            del environment[name]
    if not is_legacy:
        for env in reader.read_header(source).env:  # wrong tags are reported after the load, all together
            environment[env.name] = environment.get(env.name) or env.default or ""
    return environment


def unattended(environment: Mapping[str, str], source: SourceFile, script: ScriptConfig) -> dict[str, str]:
    """Return an environment in which no editor or pager starts, and Python holds back no output.

    What the script declares, or the .toml file gives it, stays. So does whatever its code assigns later.
    """
    own = {*script.env, *(env.name for env in reader.settings_anywhere(source))}
    ours = {"EDITOR": "false", "PAGER": "cat", "PYTHONUNBUFFERED": "1"}
    if not any("core.editor" in line for line in source.lines):
        ours["GIT_EDITOR"] = "${VISUAL:-$EDITOR}"  # this outranks the user's core.editor, and git's shell expands it
    kept = {name: value for name, value in environment.items() if name in own or not name.endswith(_INTERACTIVE)}
    return kept | {name: value for name, value in ours.items() if name not in own}
