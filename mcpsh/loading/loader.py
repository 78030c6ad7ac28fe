"""The second half of a load: waits for bash to source a script, and reads its `ScriptSpec` from what that defined."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.base.redactor import Redactor
from mcpsh.base.waiting import in_thread, uninterrupted
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.loading.script import LoadedScript
from mcpsh.loading.starting import NO_TOOLS, NO_TOOLS_FIX, StartedScript, script_text, start_script, unattended
from mcpsh.script import guards, legacy, reader
from mcpsh.script.scanner import SourceFile, Translation, defined_on
from mcpsh.script.specs import PLACEHOLDER, Env, ScriptSpec
from mcpsh.shell import RUNTIME
from mcpsh.shell.errors import BASH_ERROR_PLACE
from mcpsh.shell.launch import Spawned, check_syntax
from mcpsh.shell.manifest import Manifest
from mcpsh.shell.process import BashProcess

if TYPE_CHECKING:
    from mcpsh.loading.main_loop import MainLoop
    from mcpsh.sandbox.confinement import Sandbox

_BASH_ERROR = rf"(?P<file>.+?): {BASH_ERROR_PLACE}(?P<said>.*)"
_ANY_SOURCE = r".*(?:\bsource|(?<!\S)\.)\s"
_UNGUARDED_SOURCE = r"\s*(?:source|\.)\s(?!.*\|\|)"


class _WrongGuess(Exception):
    """The script was sourced as a legacy server and is none, or the other way round."""


class Loader:
    """Loads one script, as often as it is asked to. Whoever gets a `LoadedScript` must close its shell."""

    def __init__(self, script: ScriptConfig, config: Config, redactor: Redactor) -> None:
        self.path = script.path.absolute()
        self.in_service: LoadedScript | None = None  # the next load may not widen its sandboxes
        self._script = script._replace(path=self.path)
        self._config = config
        self.redactor = redactor

    async def load(
        self, content: bytes | None = None, started: StartedScript | None = None, despite_wrong_tags: bool = False
    ) -> LoadedScript:
        """Load the script, or `content` in its place, or finish the load that is `started`. Raises McpshError."""
        with self._masking_errors():
            try:
                loaded = await self._source(started or partial(self._start, content, None), is_a_guess=True)
            except _WrongGuess as wrong:  # its main guards went the wrong way, so it has to be sourced again
                loaded = await self._source(partial(self._start, *wrong.args))
            if loaded.spec.errors and not despite_wrong_tags:
                await loaded.shell.close()
                raise ScriptError(*loaded.spec.errors)
        return loaded

    async def load_copy(self, script: LoadedScript, sandbox: "Sandbox") -> LoadedScript:
        """Load the code of `script` into another shell, under `sandbox`. Raises McpshError."""
        source, *others = script.sources.values()

        def start() -> StartedScript:
            with text.reading_with(script.sandbox.read if script.sandbox else None):
                _check_unchanged(others, [SourceFile(each.path) if each.path.is_file() else each for each in others])
            environment = unattended(sandbox.environment, source, self._script) | {"__mcpsh_is_extra": "yes"}
            launch = script.shell.launch._replace(environment=environment, confinement=sandbox)
            return StartedScript(source, Spawned(launch), sandbox, script.declared, script.withheld)

        with self._masking_errors():
            return await self._source(start, copy_of=script)

    @contextmanager
    def _masking_errors(self) -> Iterator[None]:
        try:
            yield
        except ScriptError as error:
            mask = Redactor(self.redactor, for_stderr=True).mask
            masked = (Diagnostic(where, mask(cause), mask(fix)) for where, cause, fix in error.diagnostics)
            raise ScriptError(*masked) from None

    async def _source(
        self,
        begin: StartedScript | Callable[[], StartedScript],
        is_a_guess: bool = False,
        copy_of: LoadedScript | None = None,
    ) -> LoadedScript:
        started = None
        shell = None

        async def start() -> None:
            nonlocal started, shell
            started = begin if isinstance(begin, StartedScript) else await in_thread(begin)
            self.redactor.add(*started.withheld.values())
            self._add_secrets(reader.settings_anywhere(started.source), started.spawned.launch.environment)
            shell = BashProcess(started.spawned, self.redactor)

        try:
            await uninterrupted(start())  # or nobody would know of what the thread has started
            assert shell and started
            source, sandbox = started.source, started.sandbox
            with text.reading_with(sandbox.read if sandbox else None):
                try:
                    manifest = await shell.wait_until_loaded()
                finally:
                    for said in shell.backlog:
                        if not isinstance(said, str) and said.helper == "mcp_secret":
                            self.redactor.add(*(value.decode(errors="replace") for value in said.arguments))
                    if shell.backlog:  # if the load failed, this is the likelier cause
                        await in_thread(_check_sourced_files_parse, shell)
                sources, is_legacy = await in_thread(_read_sources, source, shell, manifest, is_a_guess)
                if copy_of:
                    _check_unchanged(list(copy_of.sources.values()), list(sources.values()))
                loop = None
                if is_legacy:
                    spec, loop = await self._legacy_spec(shell, sources, manifest)
                else:
                    spec = await in_thread(self._tagged_spec, shell, sources, manifest)
                spec = spec._replace(errors=(*spec.errors, *_replaced_variables(spec, shell, sources, manifest)))
                sandboxes: Mapping[str, Sandbox] = {}
                if not copy_of and (sandbox or source.blocks_with("sandbox") or any(env.routes for env in spec.env)):
                    with text.reading_with(None):
                        sandboxes = await in_thread(self._sandboxes, spec, started, manifest)
                if not copy_of and self.in_service and self.in_service.sandboxes:
                    await in_thread(self._check_not_widened, sandboxes, spec)
                spec = reader.with_required_settings(spec, self._config.unset_for(self._script), self._config.file)
                if isinstance(shell.launch.content, Translation):
                    spec = _with_origins(spec, shell.launch.content)
                loaded = LoadedScript(spec, shell, manifest, sources, started, sandboxes, self, loop)
                if manifest.exit_trap and any(tool.background for tool in spec.tools.values()):
                    from mcpsh.loading.exit_trap import share_exit_trap

                    await in_thread(share_exit_trap, loaded, self._config.default_store)
                return loaded
        except BaseException as error:
            if shell:
                await shell.close()
            if isinstance(error, ScriptError) and started:
                if started.sandbox:
                    error = ScriptError(*map(started.sandbox.explain_load, error.diagnostics))
                raise _restated(error, started.spawned.launch.content) from None
            raise

    def _sandboxes(self, spec: ScriptSpec, started: StartedScript, manifest: Manifest) -> "Mapping[str, Sandbox]":
        from mcpsh.sandbox.functions import sandboxes_of

        return sandboxes_of(spec, manifest, started.declared, started.sandbox)

    def _check_not_widened(self, new: Mapping[str, "Sandbox"], spec: ScriptSpec) -> None:
        """Raise SandboxWidened if a function has more rights than before. A new one may have those of the header."""
        if old := self.in_service:
            pairs = {(old.sandboxes.get(each.function, old.sandbox), new.get(each.function)) for each in spec.entries}
            for before, after in pairs:
                if before:
                    before.check_successor(after, spec.files[0])

    def _start(self, content: bytes | None, as_legacy: bool | None) -> StartedScript:
        content = script_text(self._script, self._config) if content is None else content
        try:
            return start_script(
                self._script, self._config, content, as_legacy, self.in_service.sandbox if self.in_service else None
            )
        except ScriptError as error:  # its message may quote a secret
            source = SourceFile(self.path, text.decode(content))
            self._add_secrets(reader.settings_anywhere(source), self._config.environment_of(self._script))
            raise _restated(error, content) from None

    def _tagged_spec(self, shell: BashProcess, sources: Mapping[Path, SourceFile], manifest: Manifest) -> ScriptSpec:
        own = _own_variables(shell, manifest)
        for source in sources.values():  # the script may have computed a secret, and printed it
            self._add_secrets(reader.settings_anywhere(source), manifest.variables)
            own |= source.plain_globals() & manifest.variables.keys()  # as in ROOT=${ROOT:-/srv}, if inherited
        _check_sourced_files_exist(shell, _UNGUARDED_SOURCE)
        spec = reader.read_spec(sources, manifest.functions, own, self._script.prefix, manifest.tagged_texts)
        self._add_secrets(spec.env, manifest.variables)  # also those in blocks that we took for quoted text
        if not spec.entries:
            no_tools = Diagnostic(Location(spec.files[0]), NO_TOOLS + shell.last_words(), NO_TOOLS_FIX)
            raise ScriptError(*spec.errors, *spec.warnings, no_tools)
        return _with_warnings(spec, _replaced_helpers(manifest))

    async def _legacy_spec(
        self, shell: BashProcess, sources: Mapping[Path, SourceFile], manifest: Manifest
    ) -> tuple[ScriptSpec, "MainLoop | None"]:
        """Return what a legacy server offers, and its main loop if calls have to go through that."""
        from mcpsh.script.legacy import cores, translating

        if not (manifest.takeover and manifest.takeover.original):  # no core ran, so one may have failed to load
            _check_sourced_files_exist(shell, _ANY_SOURCE)
        if not manifest.takeover and legacy.MAIN_LOOP in manifest.functions:
            cause = f"the script loads a core but never reaches {legacy.MAIN_LOOP}" + shell.last_words()
            fix = f"End it with `{legacy.MAIN_LOOP}`, or serve the entry script that does."
            raise ScriptError(Diagnostic(Location(next(iter(sources))), cause, fix))
        if filters := list(cores.filters_around_loop(sources)):
            raise ScriptError(*filters)
        loop, answered = None, None
        if cores.needs_own_loop(sources, manifest):
            from mcpsh.loading import main_loop

            loop, result = await main_loop.list_tools(shell, sources, manifest, self.redactor)
            answered = (result,)

        def read() -> ScriptSpec:
            spec = _with_warnings(translating.read_spec(sources, manifest, self._script.prefix, answered), [])
            return spec._replace(errors=(*spec.errors, *guards.in_legacy_server(sources.values())))

        return await in_thread(read), loop

    def _add_secrets(self, declared: Iterable[Env], values: Mapping[str, str]) -> None:
        for env in declared:
            if env.secret and values.get(env.name) != PLACEHOLDER:
                self.redactor.add(values.get(env.name) or env.default or "")


async def load_together(loads: Iterable[Awaitable[LoadedScript]]) -> list[LoadedScript]:
    """Load all the scripts or none. The error has the diagnostics of every one."""
    tasks = [asyncio.ensure_future(load) for load in loads]
    try:
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        diagnostics: list[Diagnostic] = []
        for error in (each for each in outcomes if isinstance(each, BaseException)):
            if not isinstance(error, ScriptError):
                raise error  # such as no bash, which is no one script's fault
            diagnostics += error.diagnostics
        if diagnostics:
            raise ScriptError(*dict.fromkeys(diagnostics))
    except BaseException:
        await close_together([task.result() for task in tasks if not (task.cancelled() or task.exception())])
        raise
    return [task.result() for task in tasks]


async def close_together(scripts: Sequence[LoadedScript]) -> None:
    await uninterrupted(asyncio.gather(*(script.shell.close() for script in scripts)))


def check_edits(old: LoadedScript) -> None:
    """Raise ScriptError for wrong syntax or a wrong tag in the files that `old` was made from. Nothing is run."""
    with text.reading_with(old.sandbox.read if old.sandbox else None):
        sources = {old.path: SourceFile(old.path)}
        for file in list(old.sources)[1:]:
            is_dropped = _mentions(old.sources[old.path], file) and not _mentions(sources[old.path], file)
            if file.is_file() and not is_dropped:
                sources[file] = SourceFile(file)
        for file, now in sources.items():
            if now.lines != old.sources[file].lines:
                check_syntax(old.bash, file, text.as_unix(text.read_bytes(file, "the script")))
        if not old.spec.is_legacy:
            unreached = _definitions(old.sources).keys() - old.manifest.functions.keys()  # as in a false `if`
            functions = {name: Location(Path()) for name in old.manifest.functions}  # `eval` may have made a completer
            functions |= {name: where for name, where in _definitions(sources).items() if name not in unreached}
            if errors := reader.read_spec(sources, functions, ()).errors:
                raise ScriptError(*errors)


def _check_unchanged(loaded: Sequence[SourceFile], now: Sequence[SourceFile]) -> None:
    """Raise ScriptError unless the same code is sourced. A file that the script generates may have another name."""
    for old, new in zip_longest(loaded, now):
        if not (old and new and old.lines == new.lines):
            cause = "this file is not what the server loaded, and a new shell would serve other code"
            raise ScriptError(Diagnostic(Location((old or new).path), cause, "Restart the server, or use --watch."))


def _with_origins(spec: ScriptSpec, script: Translation) -> ScriptSpec:
    """Return the spec of a translated script, with the user's own files and lines."""
    return spec._replace(
        files=tuple(dict.fromkeys([*spec.files, *script.files])),
        errors=tuple(dict.fromkeys(map(script.restate, spec.errors))),
        warnings=(*script.warnings, *map(script.restate, spec.warnings)),
        locate=script.locate,
    )


def _restated(error: ScriptError, content: bytes) -> ScriptError:
    return ScriptError(*map(content.restate, error.diagnostics)) if isinstance(content, Translation) else error


def _mentions(script: SourceFile, file: Path) -> bool:
    return any(file.name in line for _, line in script.code)


def _definitions(sources: Mapping[Path, SourceFile]) -> dict[str, Location]:
    lines = ((file, number, line) for file, source in sources.items() for number, line in source.code)
    return {name: Location(file, number) for file, number, line in lines if (name := defined_on(line))}


def _read_sources(
    script: SourceFile, shell: BashProcess, manifest: Manifest, is_a_guess: bool
) -> tuple[dict[Path, SourceFile], bool]:
    """Return the script's files, and whether it is a legacy server. Raises _WrongGuess."""
    files = [inclusion.file for inclusion in manifest.inclusions]
    files += [where.file for where in manifest.functions.values()]
    files += [manifest.takeover.original.file] if manifest.takeover and manifest.takeover.original else []
    others = [file for file in dict.fromkeys(files) if file != script.path and file.parent != RUNTIME]
    sources = {script.path: script, **{file: SourceFile(file) for file in others if file.is_file()}}
    for sourced in list(sources.values())[1:]:
        guards.refuse_sandbox_tags(sourced)
    is_legacy = legacy.is_legacy(manifest, _own_variables(shell, manifest), sources.values())
    if is_a_guess and is_legacy != shell.launch.as_main and not manifest.takeover:
        raise _WrongGuess(shell.launch.content, is_legacy)
    return sources, is_legacy


def _own_variables(shell: BashProcess, manifest: Manifest) -> set[str]:
    """Return the variables that the script has set, and not just inherited."""
    return {name for name, value in manifest.variables.items() if shell.launch.environment.get(name) != value}


def _with_warnings(spec: ScriptSpec, others: list[Diagnostic]) -> ScriptSpec:
    of_schemas = [warning for tool in spec.tools.values() for warning in tool.schema_warnings()]
    return spec._replace(warnings=(*spec.warnings, *of_schemas, *others))


def _replaced_variables(
    spec: ScriptSpec, shell: BashProcess, sources: Mapping[Path, SourceFile], manifest: Manifest
) -> Iterator[Diagnostic]:
    """Yield an error for each variable of the script's own that every call would replace."""
    declared = {env.name: env.where for env in spec.env}
    for name in ("MCP_CALLER", "MCP_CALLER_SCOPES", "MCP_CALL_ID"):
        if name in declared or manifest.variables.get(name) != shell.launch.environment.get(name):
            lines = ((file, number) for file, source in sources.items() for number, line in source.code if name in line)
            where = declared.get(name) or Location(*next(lines, (spec.files[0], 0)))
            yield Diagnostic(where, f"mcpsh sets {name} for each call", "Give your variable another name.")


def _replaced_helpers(manifest: Manifest) -> list[Diagnostic]:
    return [
        Diagnostic(where, f"this replaces the helper {name}, for every tool of the script", "Rename it.")
        for name in manifest.helpers
        if (where := manifest.functions.get(name)) and where.file.parent != RUNTIME
    ]


def _bash_errors(shell: BashProcess) -> list[tuple[Location, str]]:
    """Return the errors that bash printed during the load. It carries on after a file that it could not source."""
    matches = filter(None, (re.match(_BASH_ERROR, line) for line in list(shell.backlog) if isinstance(line, str)))
    said = [(Location(shell.locate(found["file"]), int(found["line"] or 0)), found["said"]) for found in matches]
    return [(where, words) for where, words in said if where.file.is_file()]


def _check_sourced_files_parse(shell: BashProcess) -> None:
    for file in dict.fromkeys(where.file for where, _ in _bash_errors(shell) if where.file != shell.launch.script):
        content = text.read_bytes(file, "the sourced file")
        if text.as_unix(content) != content:
            cause = "bash cannot source a file with CRLF line ends or a byte order mark"
            raise ScriptError(Diagnostic(Location(file, 1), cause, "Save it as UTF-8 with LF line ends."))
        check_syntax(shell.launch.bash, file, content)


def _check_sourced_files_exist(shell: BashProcess, command: str) -> None:
    """Raise ScriptError if bash complained of a line that matches the pattern `command`."""
    for where, said in _bash_errors(shell):
        lines = text.read_text(where.file, "the script").split("\n")
        if 0 < where.line <= len(lines) and re.match(command, lines[where.line - 1]):
            fix = 'Restore that file, or correct the path. "$MCP_SCRIPT_DIR" is the script\'s own folder.'
            raise ScriptError(Diagnostic(where, f"cannot source {text.one_line(said)}", fix))
