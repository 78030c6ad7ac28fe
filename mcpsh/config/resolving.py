"""Builds a server's Config. A flag or a keyword overrides MCPSH_*, which overrides the .toml file."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ParseError, ScriptError
from mcpsh.config import kinds
from mcpsh.config.settings import OPTIONS, SECRETS, Settings, flag, variable

_IDENTITY_KEYS = ("name", "version", "instructions", "title", "website")
_TOP_KEYS = (*_IDENTITY_KEYS, "scripts", *OPTIONS)
_SCRIPT_KEYS = ("path", "prefix", "env", "sandbox")
_SCRIPTS_TABLE = r"\s*\[\[\s*scripts\s*\]\]"
_SCRIPTS_FIX = 'For each script, write a line [[scripts]] and under it path = "FILE".'
# In a script's `env`: $$ before what would be a reference, ${NAME} or ${NAME:-DEFAULT}, or a reference written wrongly.
_REFERENCE = r"""(?x)
      (?P<literal> \$\$(?=\{) | (?<![\w$])\$\$(?=[A-Z_][A-Z0-9_]*\b) )
    | \$\{ (?P<name>[A-Za-z_][A-Za-z0-9_]*) (?: :- (?P<default>[^${}]*) )? \}
    | (?P<wrong> \$\{ | (?<![\w$])\$[A-Z_][A-Z0-9_]*\b )"""

_MIN_KEY_LENGTH = 16
_SETTINGS_BY_LETTERS = {name.replace("_", "").upper(): name for name in (*OPTIONS, *SECRETS)}


class ScriptConfig(NamedTuple):
    """The configuration of one of a server's scripts."""

    path: Path
    prefix: str = ""  # put before the name of everything that it serves
    env: Mapping[str, str] = {}  # as written, with any ${NAME}
    sandbox: str | None = None

    def references(self) -> list[tuple[str, str]]:
        """Return each name in `env` with each variable that its value needs."""
        found = ((name, each) for name, value in self.env.items() for each in re.finditer(_REFERENCE, value))
        return [(name, each["name"]) for name, each in found if each["name"] and each["default"] is None]


class Config(NamedTuple):
    """A server's whole configuration."""

    scripts: Sequence[ScriptConfig]
    settings: Settings
    cwd: Path
    environment: Mapping[str, str]  # what scripts inherit, before their own `env`
    file: Path | None = None  # the .toml
    in_file: frozenset[str] = frozenset()  # the names of the settings in that file
    identity: Mapping[str, str] = {}
    secrets: Mapping[str, str] = {}  # the values of the SECRETS that are set
    warnings: Sequence[str] = ()
    in_env_file: frozenset[str] = frozenset()  # the names of the variables in --env-file
    trace: bool = False  # whether bash shows each command of a call, for `mcpsh call --trace`
    shows_all_output: bool = False  # whether text has no default limit, for `mcpsh call`
    is_checking: bool = False  # whether to do without the paths and variables that are missing, for `mcpsh check`

    @property
    def typed_paths(self) -> list[Path]:
        """Return the .toml file, or else the scripts, as they were named."""
        return [self.file] if self.file else [script.path for script in self.scripts]

    @property
    def paths(self) -> list[Path]:
        """Return the paths to put on a command line that starts this server from any folder."""
        return list(map(real_path, self.typed_paths))

    @property
    def default_store(self) -> Path:
        """Return the default folder for jobs."""
        state = self.environment.get("XDG_STATE_HOME", "")
        return (Path(state) if os.path.isabs(state) else Path.home() / ".local/state") / "mcpsh"

    @property
    def state_root(self) -> Path:
        """Return the folder that holds every $MCP_STATE_DIR."""
        return self.default_store / "state"

    def environment_of(self, script: ScriptConfig) -> dict[str, str]:
        def expand(found: re.Match[str]) -> str:
            return "$" if found["literal"] else self.environment.get(found["name"]) or found["default"] or ""

        own = {name: re.sub(_REFERENCE, expand, value) for name, value in script.env.items()}
        # Half a value, such as the /data of ${TOP}/data, would be a wrong one.
        own |= {name: "" for name, needed in script.references() if not self.environment.get(needed)}
        return {**self.environment, **own, "PWD": str(self.cwd)}

    def unset_for(self, script: ScriptConfig) -> list[str]:
        """Return the variables that a script's `env` needs and the server's environment lacks."""
        return sorted({needed for _, needed in script.references() if not self.environment.get(needed)})


class ConfigFile(NamedTuple):
    """The contents of a .toml file."""

    scripts: list[ScriptConfig]
    identity: dict[str, str]  # the values of the _IDENTITY_KEYS that the file has
    settings: dict[str, Any]
    warnings: list[str]


def resolve(
    paths: Sequence[Path],
    given: Mapping[str, object],
    environ: Mapping[str, str],
    is_serving: bool,
    spell: Callable[[str], str] = flag,
    also: Collection[str] = (),
    is_checking: bool = False,
) -> Config:
    """Merge all the sources of settings, or raise McpshError.

    `given` holds the unparsed flags or keywords, and `spell` turns a setting's name into the form that the user typed.
    Settings that are only for serving are ignored unless `is_serving` is true or `also` names them.
    """
    file = next(filter(is_toml, paths), None)
    if file and len(paths) > 1:
        raise McpshError(f"{file} must stand alone", "List all the scripts in it, each under [[scripts]].")
    from_file = read_toml(file, is_checking) if file else ConfigFile([ScriptConfig(path) for path in paths], {}, {}, [])
    chosen = {name: _read_setting(name, value, spell(name)) for name, value in given.items()}
    env_file = chosen.get("env_file") or environ.get(variable("env_file")) or from_file.settings.get("env_file")
    from_env_file = read_env_file(kinds.FILE.read(env_file)) if env_file else {}
    environ = {**environ, **{name: value for name, value in from_env_file.items() if not environ.get(name)}}
    variables, warnings = _read_variables(environ)
    values: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if option.only_for_serving and not (is_serving or name in also):
            continue
        if name in chosen:
            values[name] = chosen[name]
        elif name in variables:
            words = variables[name]
            values[name] = _read_setting(name, words.split() if option.kind.repeats else words, variable(name))
        elif name in from_file.settings and not any(SECRETS.get(secret) == name for secret in variables):
            values[name] = from_file.settings[name]
    settings = Settings(**values)
    # Whoever stores or runs a job needs the state key.
    secrets = _read_secrets(settings, {name: each for name, each in variables.items() if is_serving or name != "token"})
    _check_auth(settings, "token" in secrets, spell)
    return Config(
        from_file.scripts,
        settings,
        _working_directory(settings.cwd),
        for_scripts(environ),
        file,
        frozenset(from_file.settings),
        from_file.identity,
        secrets,
        [*from_file.warnings, *warnings],
        frozenset(from_env_file),
        is_checking=is_checking,
    )


def for_scripts(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without mcpsh's own variables."""
    return {name: value for name, value in environ.items() if not name.startswith("MCPSH_")}


def _read_setting(name: str, value: object, place: str) -> Any:
    if name not in OPTIONS:
        raise McpshError(f"{place}: there is no such setting", f"The nearest is {text.nearest(name, OPTIONS, 0)}.")
    try:
        return OPTIONS[name].kind.read(value)
    except ParseError as error:
        raise McpshError(f"{place}: {error.cause}", error.fix) from None


def _read_variables(environ: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the MCPSH_* values by setting, and a warning for each unknown name. Underscores are optional."""
    values, warnings = {}, []
    for written, value in environ.items():
        if written.startswith("MCPSH_") and value:
            name = _SETTINGS_BY_LETTERS.get(written.removeprefix("MCPSH_").replace("_", "").upper())
            if not name:
                nearest = text.nearest(written, map(variable, _SETTINGS_BY_LETTERS.values()), 0)
                warnings.append(f"{text.shorten(written)} is no setting, and is ignored. The nearest is {nearest}.")
            elif written == variable(name) or not environ.get(variable(name)):
                values[name] = value
    return values, warnings


def _read_secrets(settings: Settings, variables: Mapping[str, str]) -> dict[str, str]:
    secrets = {}
    for name, setting in SECRETS.items():
        file = getattr(settings, setting)
        value = (text.read_text(file, "the file") if file else variables.get(name, "")).strip()
        if file and not value:
            raise McpshError(f"{file} is empty", "Put the secret in it, such as from `openssl rand -hex 32`.")
        if name == "token" and not value.replace("\t", " ").isprintable():
            cause = "holds more than one line, or a control character, so no client could send it"
            raise McpshError(f"{file or variable(name)} {cause}", "Keep only the token, on one line.")
        if name == "state_key" and 0 < len(value) < _MIN_KEY_LENGTH:
            fix = "Make one with `openssl rand -hex 32`."
            raise McpshError(f"the state key is under {_MIN_KEY_LENGTH} characters", fix)
        if value:
            secrets[name] = value
    return secrets


def _check_auth(settings: Settings, has_token: bool, spell: Callable[[str], str]) -> None:
    """Refuse auth settings that conflict or are incomplete."""
    ways = [spell(name) for name in ("callers", "oauth_issuer") if getattr(settings, name)]
    if ways and has_token:
        shared = f"the shared token of {variable('token')} or {spell('token_file')}"
        raise McpshError(f"{ways[0]} and {shared} would each decide who may call", "Keep one.")
    for given in ("resource", *(name for name in OPTIONS if name.startswith("oauth_"))):
        needed = "resource" if given == "oauth_issuer" else "oauth_issuer"
        if getattr(settings, given) and not getattr(settings, needed):
            fix = f"Give {spell('oauth_issuer')} the issuer's address, and {spell('resource')} that of this server."
            raise McpshError(f"{spell(given)} needs {spell(needed)}", fix)


def _working_directory(cwd: Path | None) -> Path:
    try:
        return Path(os.path.abspath(cwd or "."))
    except FileNotFoundError:
        fix = "Change to one that does, or pass --cwd."
        raise McpshError("the working directory no longer exists", fix) from None


def read_env_file(file: Path) -> dict[str, str]:
    """Read a file of NAME=VALUE lines."""
    from dotenv.parser import parse_stream  # dotenv_values would only log a line that it cannot read

    values = {}
    for binding in parse_stream(io.StringIO(text.read_text(file, "the env file"))):
        written = binding.original.string
        if (
            binding.error
            or (binding.key and (binding.value is None or not binding.key.isidentifier()))
            or "\0" in written
        ):
            line = binding.original.line + written[: len(written) - len(written.lstrip())].count("\n")
            fix = "Write NAME=VALUE, and close any quote."  # the line itself may hold a secret
            raise ScriptError(Diagnostic(Location(file, line), "this line of the env file cannot be read", fix))
        if binding.key and binding.value is not None:
            values[binding.key] = binding.value
    return values


def source_kind(path: Path) -> str | None:
    """Return the module of `mcpsh.sources` that translates a path, or None if the path is a script already."""
    name = path.name.lower()
    if name in ("justfile", ".justfile") or name.endswith(".just"):
        return "justfile"
    if name in ("makefile", "gnumakefile") or name.endswith(".mk"):
        return "makefile"
    return "package" if name == "package.json" else "folder" if os.path.isdir(path) else None


def real_path(path: Path) -> Path:
    """Resolve a script's path. A link to a Makefile or the like stays, as its tasks run in the link's folder."""
    is_kept = source_kind(path) and not os.path.isdir(path)
    return Path(os.path.realpath(path.parent), path.name) if is_kept else Path(os.path.realpath(path))


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def read_toml(file: Path, is_checking: bool = False) -> ConfigFile:
    """Read a config file, or raise a ScriptError that lists all its problems."""
    import tomllib

    content = text.read_text(file, "the config file")
    try:
        document = tomllib.loads(content)
        repr(document)  # fails here, and not in a message, for a hex number of thousands of digits
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        where = Location(file, int(line[1]) if line else content.rstrip().count("\n") + 1)
        fix = 'Correct it there. Text goes in straight quotes, as in timeout = "30s", and a key is given once.'
        raise ScriptError(Diagnostic(where, f"the config file is not valid TOML: {error}", fix)) from None
    return _TomlReader(file, content).read(document, is_checking)


class _TomlReader:
    """A validator of a parsed config file, which collects a Diagnostic for each wrong key."""

    def __init__(self, file: Path, content: str) -> None:
        self._file = file
        self._folder = file.resolve().parent
        self._lines = content.split("\n")
        self._diagnostics: list[Diagnostic] = []

    def read(self, document: dict[str, Any], is_checking: bool) -> ConfigFile:
        found = ConfigFile([], {}, {}, [])
        seen = set()
        for key, value in document.items():
            with self._collect_errors(key, 0):
                name = _known_key(key, _TOP_KEYS)
                if name in seen:
                    raise ParseError("it is given twice", "Keep one.")
                seen.add(name)
                if name == "scripts":
                    found.scripts.extend(self._scripts(value))
                elif name in _IDENTITY_KEYS:
                    found.identity[name] = kinds.parse_website(_text(value)) if name == "website" else _text(value)
                elif name != "sandbox" and re.search(r"\$\{\w+\}|^\$[A-Z_]", str(value)):
                    raise ParseError("a variable is not expanded here", f"Write the value, or set {variable(name)}.")
                elif is_checking and self._is_missing(name, value):
                    found.warnings.append(f"{self._file}: the {key} {value} is not here, so check does without it")
                else:
                    found.settings[name] = OPTIONS[name].kind.read(value, self._folder)
        if not (found.scripts or self._diagnostics):
            self._diagnostics.append(Diagnostic(Location(self._file), "the config file names no script", _SCRIPTS_FIX))
        if self._diagnostics:
            raise ScriptError(*sorted(self._diagnostics))
        return found

    def _is_missing(self, name: str, value: object) -> bool:
        """Return whether a setting that a load needs names a path that does not exist."""
        is_needed = name in ("cwd", "env_file", "log_file") and isinstance(value, str)
        return is_needed and not os.path.exists(kinds.FILE.read(value, self._folder))

    def _scripts(self, tables: object) -> Iterator[ScriptConfig]:
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise ParseError("it is not a list of tables", _SCRIPTS_FIX)
        starts = [number for number, line in enumerate(self._lines) if re.match(_SCRIPTS_TABLE, line)]
        for index, table in enumerate(tables):
            start = starts[index] if index < len(starts) else 0
            fields, earlier_errors = {}, len(self._diagnostics)
            for key, value in table.items():
                with self._collect_errors(key, start):
                    if key.replace("-", "_") in _TOP_KEYS and key not in _SCRIPT_KEYS:
                        raise ParseError("it is a key of the whole server", "Move it above the first [[scripts]].")
                    fields[key] = self._script_field(_known_key(key, _SCRIPT_KEYS), value)
            if "path" in fields:
                yield ScriptConfig(**fields)
            elif len(self._diagnostics) == earlier_errors:
                self._diagnostics.append(
                    Diagnostic(Location(self._file, start + 1), "this script has no path", _SCRIPTS_FIX)
                )

    def _script_field(self, key: str, value: object) -> Any:
        if key == "env":
            return _environment(value)
        if key == "sandbox":
            return kinds.POLICY.read(value, self._folder)
        if key == "prefix":
            if not re.fullmatch(r"[A-Za-z0-9_.-]*", _text(value)):
                raise ParseError(f"{value!r} cannot start a tool's name", "Use letters, digits, _ and -, as in db_.")
            return value
        path: Path = kinds.FILE.read(value, self._folder)
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise ParseError(f"there is no script {path}", "Correct the path. It is relative to this file.")
        if is_toml(path):
            raise ParseError("a config file cannot hold another", "List that file's scripts here.")
        return path

    @contextmanager
    def _collect_errors(self, key: str, start: int) -> Iterator[None]:
        """Record a ParseError at the line of `key`. tomllib keeps no positions, so search from line `start`."""
        try:
            yield
        except ParseError as error:
            written = re.compile(rf"""(?:^[\s\[]*(?:scripts\.)?|[{{,]\s*)["']?{re.escape(key)}["']?\s*[=.\]]""")
            line = next((n for n in range(start, len(self._lines)) if written.search(self._lines[n])), -1) + 1
            cause = f"{text.shorten(key)}: {error.cause}"
            self._diagnostics.append(Diagnostic(Location(self._file, line), cause, error.fix))


def _known_key(key: str, names: Collection[str]) -> str:
    if key.replace("-", "_") not in names:
        keys = [name.replace("_", "-") for name in names]
        raise ParseError("there is no such key", f"The nearest is {text.nearest(key, keys, 0)}.")
    return key.replace("-", "_")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ParseError(f"{text.shorten(repr(value))} is not text", "Put it in quotes.")
    return value


def _environment(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ParseError("it is not a table", 'Write it like env = { PGHOST = "db1" }.')
    for name, value in table.items():
        if not (name.isascii() and name.isidentifier()) or name.startswith("MCPSH_"):
            fix = "Use letters, digits and underscores. Give mcpsh's own settings as keys, at the top."
            raise ParseError(f"{text.quoted(name)} cannot be the name of a script's variable", fix)
        if not isinstance(value, str | int) or "\0" in str(value):  # 1.10 would arrive as 1.1
            raise ParseError(f"the value of {name} is not plain text", "Put it in quotes.")  # it may be a secret
        if any(found["wrong"] for found in re.finditer(_REFERENCE, str(value))):
            fix = "Write ${NAME} or ${NAME:-DEFAULT} for a variable. If the text itself is meant, double that $."
            raise ParseError(f"the value of {name} has a $ that may be meant as a variable", fix)
    return {name: kinds.as_words(value) for name, value in table.items()}
