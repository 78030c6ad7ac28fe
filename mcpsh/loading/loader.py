"""Bash carries on after a file that it could not source. These turn what it said then into load errors.

Checks an edited script as far as that can be done without running it.

Loads a script: starts a resident shell on it, and builds the catalogue from what that defined.

Loads scripts: has the shell source each one, and reads its catalogue from what that defined.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio import to_thread

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import REQUEST_VARIABLES
from mcpsh.calls.helpers import HELPERS
from mcpsh.calls.loaded import LoadedScript
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.script import guards, legacy, reader
from mcpsh.script.scanner import SourceFile, defined_on
from mcpsh.script.specs import Env, ScriptSpec
from mcpsh.script.tags import KNOWN_TAGS
from mcpsh.shell import launch
from mcpsh.shell.launch import RUNTIME, Launch, find_bash
from mcpsh.shell.manifest import BASH_ERROR_PLACE, Manifest, bash_error_pattern
from mcpsh.shell.process import BashProcess

if TYPE_CHECKING:
    from mcpsh.sandbox.confinement import Sandbox

_DIAGNOSTIC = re.compile(rf"(?P<file>.+?): {BASH_ERROR_PLACE}(?P<said>.*)")
_SOURCE = re.compile(r".*(?:\bsource|(?<!\S)\.)\s")
_UNGUARDED_SOURCE = re.compile(r"\s*(?:source|\.)\s(?!.*\|\|)")


def _complaints(shell: BashProcess) -> list[tuple[Location, str]]:
    matches = filter(None, (_DIAGNOSTIC.match(line) for line in shell.backlog if isinstance(line, str)))
    said = [(Location(shell.locate(found["file"]), int(found["line"] or 0)), found["said"]) for found in matches]
    return [(where, words) for where, words in said if where.file.is_file()]


def check_sourced_files_parse(shell: BashProcess) -> None:
    for file in dict.fromkeys(where.file for where, _ in _complaints(shell) if where.file != shell.launch.script):
        content = text.read_bytes(file, "the sourced file")
        if text.as_unix(content) != content:
            cause = "bash cannot source a file with CRLF line ends or a byte order mark"
            raise ScriptError(Diagnostic(Location(file, 1), cause, "Save it as UTF-8 with LF line ends."))
        launch.check_syntax(shell.launch.bash, file, content)


def check_sourced_files_exist(shell: BashProcess, even_optional: bool) -> None:
    command = _SOURCE if even_optional else _UNGUARDED_SOURCE
    for where, said in _complaints(shell):
        lines = text.read_text(where.file, "the script").split("\n")
        if 0 < where.line <= len(lines) and command.match(lines[where.line - 1]):
            fix = 'Restore that file, or correct the path. "$MCP_SCRIPT_DIR" is the script\'s own folder.'
            raise ScriptError(Diagnostic(where, f"cannot source {text.one_line(said)}", fix))


def check_edits(old: LoadedScript) -> None:
    """Raises ScriptError for wrong syntax or a wrong tag in the files that `old` was made from."""
    with text.reading_with(old.sandbox.read if old.sandbox else None):
        _check_edits(old)


def _check_edits(old: LoadedScript) -> None:
    entry = SourceFile(old.path)
    was = old.sources[old.path]
    sources = {old.path: entry}
    for file in list(old.sources)[1:]:
        is_dropped = _mentions(was, file) and not _mentions(entry, file)
        if file.is_file() and not is_dropped:
            sources[file] = SourceFile(file)
    for file, now in sources.items():
        if now.lines != old.sources[file].lines:
            launch.check_syntax(old.bash, file, text.as_unix(text.read_bytes(file, "the script")))
    if not old.spec.is_legacy:
        unreached = _definitions(old.sources).keys() - old.manifest.functions.keys()  # as in an `if` that was false
        functions = {name: Location(Path()) for name in old.manifest.functions}  # `eval` may have made a completer
        functions |= {name: where for name, where in _definitions(sources).items() if name not in unreached}
        if errors := guards.with_scopes(reader.read_spec(sources, functions, ()), sources, functions).errors:
            raise ScriptError(*errors)


def _mentions(script: SourceFile, file: Path) -> bool:
    return any(file.name in line for _, line in script.code)


def _definitions(sources: Mapping[Path, SourceFile]) -> dict[str, Location]:
    return {
        name: Location(file, number)
        for file, each in sources.items()
        for number, line in each.code
        if (name := defined_on(line))
    }


_MAY_DEFINE_TOOLS = re.compile(
    r"tool_|mcp_|MCP_|\b(?:source|eval)\b|(?:^|[;&|({!)]|\b(?:if|then|else|do|builtin|command))\s*\.\s"
)
_NO_TOOLS = "the script defines no tools"
_NO_TOOLS_FIX = "Define a function whose name starts with tool_, such as: tool_hello() { echo hello; }"


class _WrongGuess(Exception):
    """The script was sourced as a legacy server and is none, or the other way round."""


class Loader:
    """Whoever gets a LoadedScript must close its shell."""

    def __init__(self, script: ScriptConfig, config: Config, redactor: Redactor) -> None:
        self.path = script.path.absolute()
        self._script = script
        self._config = config
        self._environment = config.environment_of(script)
        self._cwd = config.cwd
        self._bash = config.settings.bash
        self._redactor = redactor

    async def load(self, content: bytes | None = None) -> LoadedScript:
        """`content` stands in for what the entry script now holds."""
        loaded = await self.load_despite_wrong_tags(content)
        if loaded.spec.errors:
            await loaded.shell.close()
            raise self._masked(ScriptError(*loaded.spec.errors))
        return loaded

    async def load_despite_wrong_tags(self, content: bytes | None = None) -> LoadedScript:
        content = text.read_bytes(self.path, "the script") if content is None else content
        # Main guards must fire in a legacy server and in no other, but only sourcing it shows which this is. If
        # the guess from its text was wrong, the guards went the wrong way, and it has to be sourced again.
        entry, guess = await to_thread.run_sync(self._read_entry_script, content)
        try:
            return await self._source(entry, content, as_legacy=guess, is_a_guess=True)
        except _WrongGuess:
            return await self._source(entry, content, as_legacy=not guess, is_a_guess=False)

    def _read_entry_script(self, content: bytes) -> tuple[SourceFile, bool]:
        entry = SourceFile(self.path.resolve(), text.decode(content))
        code = (line for line in entry.lines if not line.lstrip().startswith("#"))
        has_tags = any(block.has_any(KNOWN_TAGS) for block in entry.blocks)
        if not (has_tags or any(map(_MAY_DEFINE_TOOLS.search, code))):
            raise ScriptError(Diagnostic(Location(entry.path), f"{_NO_TOOLS}, so it was not run", _NO_TOOLS_FIX))
        return entry, legacy.looks_legacy(entry)

    async def _source(self, entry: SourceFile, content: bytes, as_legacy: bool, is_a_guess: bool) -> LoadedScript:
        launch = await to_thread.run_sync(self._launch, entry, content, as_legacy)
        if sandbox := await to_thread.run_sync(self._sandbox, entry, launch):
            launch = launch._replace(environment=sandbox.environment, confinement=sandbox)
        shell = BashProcess(launch, self._redactor)
        try:
            with text.reading_with(sandbox.read if sandbox else None):
                try:
                    manifest = await shell.start()
                finally:  # the likelier cause, if the start failed
                    await to_thread.run_sync(check_sourced_files_parse, shell)
                return await to_thread.run_sync(self._read, entry, launch, shell, manifest, is_a_guess, sandbox)
        except BaseException as error:
            await shell.close()
            if isinstance(error, ScriptError):
                diagnostics = map(sandbox.explain_load, error.diagnostics) if sandbox else error.diagnostics
                raise self._masked(ScriptError(*diagnostics)) from None
            raise

    def _sandbox(self, entry: SourceFile, launch: Launch) -> "Sandbox | None":
        tags = guards.sandbox_tags(entry)
        if not tags and self._script.sandbox is None and self._config.settings.sandbox is None:
            return None
        from mcpsh.sandbox.confinement import Sandbox

        try:
            return Sandbox(tags, entry, self._script, self._config, launch.environment, launch.bash)
        except ScriptError as error:
            raise self._masked(error) from None

    def _launch(self, entry: SourceFile, content: bytes, as_legacy: bool) -> Launch:
        environment = {**self._environment, "MCP_SCRIPT_DIR": str(entry.path.parent)}
        for name in REQUEST_VARIABLES & environment.keys():  # the server's own would pass for a request's
            if all(env.name != name for env in reader.settings_anywhere(entry)):
                del environment[name]
        if not as_legacy:
            for env in reader.read_header(entry).env:  # wrong tags are reported after the load, all together
                environment[env.name] = environment.get(env.name) or env.default or ""
            self._add_secrets(reader.settings_anywhere(entry), environment)  # now, for the sake of load errors
        bash = find_bash(self._bash, environment.get("PATH"))
        return Launch(entry.path, content, bash, self._cwd, environment, legacy.MAIN_LOOP, list(HELPERS), as_legacy)

    def _read(
        self,
        entry: SourceFile,
        launch: Launch,
        shell: BashProcess,
        manifest: Manifest,
        is_a_guess: bool,
        sandbox: "Sandbox | None",
    ) -> LoadedScript:
        sources = _read_sources(entry, manifest)
        for source in list(sources.values())[1:]:
            guards.refuse_stray_sandbox(source)
        own = {name for name, value in manifest.variables.items() if launch.environment.get(name) != value}
        is_legacy = legacy.is_legacy(manifest, own, sources.values())
        if is_a_guess and is_legacy != launch.as_main and not manifest.takeover:
            raise _WrongGuess
        spec = (
            self._legacy_spec(shell, sources, manifest)
            if is_legacy
            else self._tagged_spec(shell, sources, manifest, own)
        )
        spec = guards.with_scopes(spec, sources, manifest.functions)
        if sandbox:
            sandbox.check_settings(spec)
        warnings = [diagnostic for tool in spec.tools.values() for diagnostic in tool.schema_warnings()]
        warnings += [] if is_legacy else _replaced_helpers(manifest)
        spec = spec._replace(warnings=(*spec.warnings, *warnings))
        sourced_later = {name for source in sources.values() for name in source.sourced_names()}
        diagnostic = bash_error_pattern(shell.file_names, sourced_later)
        return LoadedScript(spec, launch, shell, manifest, sources, diagnostic, sandbox)

    def _tagged_spec(
        self, shell: BashProcess, sources: Mapping[Path, SourceFile], manifest: Manifest, own: set[str]
    ) -> ScriptSpec:
        for source in sources.values():  # the script may have computed a secret, and printed it
            self._add_secrets(reader.settings_anywhere(source), manifest.variables)
            own |= source.plain_globals() & manifest.variables.keys()  # as in ROOT=${ROOT:-/srv}, if inherited
        check_sourced_files_exist(shell, even_optional=False)
        spec = reader.read_spec(sources, manifest.functions, own, self._script.prefix)
        self._add_secrets(spec.env, manifest.variables)  # also those in blocks that we took for quoted text
        if not spec.entries:
            raise ScriptError(Diagnostic(Location(spec.files[0]), _NO_TOOLS + shell.last_words(), _NO_TOOLS_FIX))
        return spec

    def _legacy_spec(self, shell: BashProcess, sources: Mapping[Path, SourceFile], manifest: Manifest) -> ScriptSpec:
        from mcpsh.script.legacy import translating  # it imports pydantic's models, which are slow to load

        if not (manifest.takeover and manifest.takeover.original):  # no core ran: was one meant to?
            check_sourced_files_exist(shell, even_optional=True)
        if not manifest.takeover and legacy.MAIN_LOOP in manifest.functions:
            cause = f"the script loads a core but never reaches {legacy.MAIN_LOOP}" + shell.last_words()
            fix = f"End it with `{legacy.MAIN_LOOP}`, or serve the entry script that does."
            raise ScriptError(Diagnostic(Location(next(iter(sources))), cause, fix))
        return translating.read_spec(sources, manifest, self._script.prefix)

    def _add_secrets(self, declared: Iterable[Env], values: Mapping[str, str]) -> None:
        for env in declared:
            if env.secret:
                self._redactor.add(values.get(env.name) or env.default or "")

    def _masked(self, error: ScriptError) -> ScriptError:
        mask = self._redactor.mask
        return ScriptError(*(Diagnostic(where, mask(cause), mask(fix)) for where, cause, fix in error.diagnostics))


def _replaced_helpers(manifest: Manifest) -> list[Diagnostic]:
    places = {name: manifest.functions.get(name) for name in (*HELPERS, "mcp_supports")}
    return [
        Diagnostic(where, f"this replaces the helper {name}, for every tool of the script", "Rename it.")
        for name, where in places.items()
        if where and where.file.parent != RUNTIME
    ]


def _read_sources(entry: SourceFile, manifest: Manifest) -> dict[Path, SourceFile]:
    files = [inclusion.file for inclusion in manifest.inclusions]
    files += [where.file for where in manifest.functions.values()]
    others = [file for file in dict.fromkeys(files) if file != entry.path and file.parent != RUNTIME]
    return {entry.path: entry, **{file: SourceFile(file) for file in others if file.is_file()}}


async def load_together(loads: Sequence[Callable[[], Awaitable[LoadedScript]]]) -> list[LoadedScript]:
    """All of them or none. The error has the problems of every script."""
    loaded: dict[int, LoadedScript] = {}
    errors: dict[int, McpshError] = {}

    async def load(index: int) -> None:
        try:
            loaded[index] = await loads[index]()
        except McpshError as error:
            errors[index] = error

    try:
        async with anyio.create_task_group() as tasks:
            for index in range(len(loads)):
                tasks.start_soon(load, index)
        if errors:
            raise _joined([errors[index] for index in sorted(errors)])
    except BaseException:
        await close_together(list(loaded.values()))
        raise
    return [loaded[index] for index in range(len(loads))]


async def close_together(scripts: Sequence[LoadedScript]) -> None:
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as tasks:
            for script in scripts:
                tasks.start_soon(script.shell.close)


def _joined(errors: list[McpshError]) -> McpshError:
    diagnostics: list[Diagnostic] = []
    for error in errors:
        if not isinstance(error, ScriptError):
            return error  # such as no bash, which is no one script's fault
        diagnostics += error.diagnostics
    return ScriptError(*dict.fromkeys(diagnostics))
