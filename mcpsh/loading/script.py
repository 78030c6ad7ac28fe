"""A loaded script, and each of its tools with all that is the same for every call."""

import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeVar

from mcpsh.base.errors import Location
from mcpsh.config.settings import JOB_SECONDS, STDERR_MODES, StatedLimits
from mcpsh.loading.starting import StartedScript
from mcpsh.schema import params
from mcpsh.schema.validation import Schema
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ScriptSpec, ToolSpec
from mcpsh.shell.errors import bash_error_pattern
from mcpsh.shell.manifest import Manifest
from mcpsh.shell.process import BashProcess
from mcpsh.shell.request import setup_code, watching_code
from mcpsh.wire.content import is_textual

if TYPE_CHECKING:
    from mcpsh.loading.main_loop import MainLoop
    from mcpsh.sandbox.confinement import Sandbox
    from mcpsh.script.syntax import SyntaxTree

Number = TypeVar("Number", int, float)
_ERREXIT = r"\bset\b.*\s(?:-[a-zA-Z]*e|errexit)"
_FUNCTIONS = r"(?s)(?:\(\s*\)|\bfunction\s).*"
_SETS_ANY_VARIABLE = r"(?m)(?:^[ \t]+|[{(;&|] *|then |else |do )(?:source|\.|eval)\s"  # below the top level
_MAX_WHOLE_OUTPUT = 2**30  # so that a tool that prints for ever cannot take all the memory


class Missing(NamedTuple):
    """A setting or a program that a script declares and this machine lacks."""

    kind: Literal["setting", "program"]
    name: str
    where: Location  # of its tag

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"


class LoadedScript:
    """One load of a script: what it offers, and the resident shell that runs it.

    A call holds a lease on it, as a context manager. When a reload has replaced it, it closes after its last lease.
    """

    def __init__(
        self,
        spec: ScriptSpec,
        shell: BashProcess,
        manifest: Manifest,
        sources: Mapping[Path, SourceFile],
        started: StartedScript,
        sandboxes: Mapping[str, "Sandbox"],
        identity: object,
        main_loop: "MainLoop | None",
    ) -> None:
        self.spec = spec
        self.shell = shell
        self.manifest = manifest
        self.sources = sources  # the entry script comes first
        sandbox = self.sandbox = started.sandbox  # that of its own shell
        self.sandboxes = sandboxes  # by function
        self.declared = started.declared
        self.withheld = started.withheld
        self.loaded_at = time.time()
        # A job runs only under the terms that it was accepted under.
        self.sandbox_terms = [sandbox.terms] if sandbox else []
        self.config = started.declared.config
        self.served = started.declared.script
        self.identity = identity  # the same for every load of one script of a server
        self.main_loop = main_loop  # that of a legacy server, if calls go through it
        self.path = shell.launch.script
        self.content = shell.launch.content
        self.environment = shell.launch.environment  # what it inherited
        self.bash = shell.launch.bash
        self.cwd = Path(manifest.variables.get("PWD") or shell.launch.cwd)  # where calls run: it may have moved
        self._cwd_at_load = None
        with suppress(OSError):
            self._cwd_at_load = _identity_of(self.cwd)
        is_taken = manifest.variables.get("MCP_STATE_DIR") or any(
            env.name == "MCP_STATE_DIR" and (env.required or env.default or env.command) for env in spec.env
        )
        self.keeps_state = not is_taken and any(source.names_state_dir for source in sources.values())
        self.leases = 0
        self.on_unused: Callable[[], None] | None = None  # called when its last lease ends
        self._tools: dict[tuple[str, str], Tool] = {}
        self._found_programs: set[str] = set()

    def __enter__(self) -> Self:
        self.leases += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.leases -= 1
        if self.on_unused and not self.leases:
            self.on_unused()

    def tool(self, kind: str, key: str) -> "Tool | None":
        """Return a tool, prompt or resource. It is prepared once, on first use, so a large script starts quickly."""
        tool = self._tools.get((kind, key))
        if not tool and (spec := self.spec.of_kind(kind).get(key)):
            tool = self._tools[kind, key] = Tool(spec, self)
        return tool

    def cwd_was_replaced(self) -> bool:
        """Return whether the working directory's name now leads to another folder. Raises OSError if to none."""
        return _identity_of(self.cwd) != self._cwd_at_load

    def mentions(self, pattern: str) -> bool:
        """Return whether any of its code matches a pattern."""
        return any(re.search(pattern, code) for code in self._code_of_files)

    @cached_property
    def _code_of_files(self) -> list[str]:
        return ["\n".join(line for _, line in source.code) for source in self.sources.values()]

    @cached_property
    def syntax_tree(self) -> "SyntaxTree":
        from mcpsh.script.syntax import SyntaxTree  # few calls need the parser

        return SyntaxTree(self.sources)

    @cached_property
    def traits(self) -> set[str]:
        """What `setup_code` has to know. A script that has an ERR trap of its own keeps it."""
        uses_errexit = not self.spec.is_legacy and self.mentions(_ERREXIT) and not self.mentions(r"\btrap\b.*\bERR\b")
        # In bash 3 a signal's trap overwrites PIPESTATUS.
        uses_rows = self.mentions(r"mcp_rows|\beval\b") and not (
            self.manifest.is_bash_3 and self.mentions("PIPESTATUS")
        )
        return {*self.manifest.traits, *["errexit"] * uses_errexit, *["rows"] * uses_rows}

    @cached_property
    def assigned_secrets(self) -> list[str]:
        """The secret settings to which a call may give another value. Watching them slows each command."""
        names = sorted({env.name for env in self.spec.env if env.secret and not env.routes})
        # No call runs the code above a file's first function.
        code = "\n".join(found[0] for each in self._code_of_files if names and (found := re.search(_FUNCTIONS, each)))
        return [name for name in names if re.search(rf"{_SETS_ANY_VARIABLE}|(?<![\w${{]){name}\b|\{{{name}:?=", code)]

    @cached_property
    def bash_error(self) -> re.Pattern[str]:
        """A pattern for what bash itself says about this script."""
        sourced_later = {name for source in self.sources.values() for name in source.sourced_names()}
        return bash_error_pattern(self.shell.file_names, sourced_later)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its code, with all that it sourced, and of its sandbox."""
        import hashlib  # only jobs pay for the import

        code = "\0".join([*("\n".join(source.lines) for source in self.sources.values()), *self.sandbox_terms])
        return hashlib.sha256(code.encode(errors="replace")).hexdigest()

    def settings_of(self, tool: ToolSpec) -> dict[str, str]:
        """Return the value of each `@env` that applies to `tool`, as the load left it."""
        values = self.manifest.variables
        return {env.name: values.get(env.name) or env.default or "" for env in self.spec.env_of(tool)}

    def missing_for(self, tool: ToolSpec) -> list[Missing]:
        values = self.settings_of(tool) | {env.name: env.command for env in self.spec.env_of(tool) if env.command}
        unset = (env for env in self.spec.env_of(tool) if env.required and not values[env.name])
        absent = (each for each in self.spec.requires_of(tool) if not self._has_program(each.name))
        return [
            *(Missing("setting", env.name, env.where) for env in unset),
            *(Missing("program", *program) for program in absent),
        ]

    def all_missing(self) -> list[Missing]:
        """Return each missing setting and program once, at its first tag."""
        first: dict[str, Missing] = {}
        for tool in {(each.env, each.requires): each for each in self.spec.entries}.values():
            for missing in self.missing_for(tool):
                first.setdefault(str(missing), missing)
        return list(first.values())

    def find_program(self, name: str) -> str | None:
        """Find a program as a call would: on the script's PATH, and from its working directory."""
        folders = self.manifest.variables.get("PATH", os.defpath).split(os.pathsep)
        path = os.pathsep.join(str(self.cwd / folder) for folder in folders)
        return shutil.which(str(self.cwd / name) if "/" in name else name, path=path)

    def _has_program(self, name: str) -> bool:
        """Return whether a program exists. A missing one is looked for each time, so installing it is enough."""
        if name not in self._found_programs and self.find_program(name):
            self._found_programs.add(name)
        return name in self._found_programs


class Tool:
    """A served function of a loaded script, with all that is the same for every call of it."""

    def __init__(self, spec: ToolSpec, script: LoadedScript) -> None:
        self.spec = spec
        self.script = script
        self.name = spec.name
        tags, flags, defaults = script.spec.tagged_limits(spec), script.config.settings.limits, script.spec.defaults
        stated = StatedLimits(  # between a tag and a flag, the stricter wins
            _stricter(tags.timeout, flags.timeout),
            _stricter(tags.max_output, flags.max_output),
            _stricter(tags.concurrency, flags.concurrency),
            min(filter(None, (tags.stderr, flags.stderr)), key=STDERR_MODES.index, default=None),
        )
        self.limits = stated.over(defaults)
        self.stated_max_output = stated.max_output
        self._job_timeout = stated.timeout or JOB_SECONDS
        # The functions under one `@concurrency` tag share its slots. The tag is the function's, its file's or neither.
        tagged = spec.function if spec.limits.concurrency else spec.file_limits.concurrency and spec.where.file
        self.limited_by = script.identity, tagged
        self.settings = script.settings_of(spec)
        self.routed = [env for env in script.spec.env_of(spec) if env.routes]
        commands = {env.name: env for env in script.spec.env_of(spec) if env.command}
        self.fetched = [env for name, env in commands.items() if not script.withheld.get(name, self.settings[name])]
        self.sandbox = script.sandboxes.get(spec.function)
        # A setting that the shell already holds is only exported, since the script may have made it read-only. Those
        # of the header are in the environment from the start.
        held = {env.name for env in spec.env if script.manifest.variables.get(env.name) == self.settings[env.name]}
        self.exports = {env.name: self.settings[env.name] for env in spec.env if env.name not in held}
        function, merges = "eval" if spec.wrapper else spec.function, self.limits.stderr == "merge"
        self.setup = setup_code(function, held, script.traits, merges, script.config.trace)
        self.setup += watching_code(script.assigned_secrets)
        self.owner_scopes = " ".join(script.spec.scopes)
        self.prints_text = is_textual(spec.mime_type or "text/plain")
        self._missing = script.missing_for(spec)

    def timeout(self, as_job: bool) -> float:
        return self._job_timeout if as_job else self.limits.timeout

    def max_text(self, as_job: bool) -> int:
        """Return how many bytes of its stdout a program gets."""
        is_whole = self.script.config.shows_all_output and not (self.stated_max_output or as_job)
        return _MAX_WHOLE_OUTPUT if is_whole else self.limits.max_output

    def completer(self, name: str) -> "Tool":
        """Return the `@complete` function of a parameter. It takes the same ones, all optional, and that as text."""
        spec, unfinished = self.spec, params.build(name, "string", {}, "")
        optional = tuple(unfinished if each.name == name else each._replace(required=False) for each in spec.params)
        spec = spec._replace(
            function=spec.completers[name],
            scopes=spec.completer_scopes.get(name, spec.scopes),
            input=Schema(params.object_schema(optional)),
            params=optional,
            output=None,
            confirm=None,
            asks=(),
            mime_type=None,
        )
        completer = Tool(spec, self.script)
        completer.sandbox = self.sandbox
        return completer

    def missing(self) -> list[Missing]:
        """Return the settings and programs that it still lacks."""
        if self._missing:
            self._missing = self.script.missing_for(self.spec)
        return self._missing


def _identity_of(folder: Path) -> tuple[int, int]:
    found = os.stat(folder)
    return found.st_dev, found.st_ino


def _stricter(tag: Number | None, flag: Number | None) -> Number | None:
    return min(tag, flag) if tag and flag else tag or flag
