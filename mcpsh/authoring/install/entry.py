"""Builds a local server's entry in a client's config: a command that starts from any folder with no environment."""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mcpsh import authoring
from mcpsh.authoring.install.clients import ClientApp, InstallTarget
from mcpsh.base.errors import McpshError, ParseError
from mcpsh.base.jsontext import Json, present
from mcpsh.config import kinds, resolving
from mcpsh.config.resolving import Config, read_env_file
from mcpsh.config.settings import OPTIONS, Limits, flag, variable
from mcpsh.loading.script import LoadedScript
from mcpsh.script.specs import Env, sounds_secret

Flags = dict[str, list[str]]  # the words of each flag, with all its repetitions

_PATH_FLAGS = ("--cwd", "--bash", "--env-file")
_SWITCHES = {flag(name) for name, option in OPTIONS.items() if option.kind is kinds.SWITCH}

_SYSTEM_PATH = ["/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
_INTERPRETER = re.compile(rb"#!\s*\S*/env\s+(?:(?:-\S+|\w+=\S*)\s+)*([^\s\0]+)")

_TIMEOUT_MARGIN = 30  # seconds, for the queue and for stopping the tool
_MAX_TIMEOUT = 2_000_000  # seconds. A JavaScript timer of over 2**31 ms fires at once

_PROTECTED_ON_MACOS = ("Documents", "Desktop", "Downloads", "Library/Mobile Documents", "Library/CloudStorage")


class ExistingEntry:
    """An entry that is already in the config, perhaps edited by hand. Raises ValueError if no client would take it."""

    def __init__(self, written: object, target: InstallTarget) -> None:
        if not isinstance(written, dict):
            raise ValueError("the server's entry is not an object")
        content = target.from_client_form(written)
        for key, kind in (("args", list), ("env", dict), ("env_vars", list)):
            if not isinstance(content.get(key, kind()), kind):
                raise ValueError(f"the {key} of the server's entry is not {'an object' if kind is dict else 'a list'}")
        self.content = content
        self.env: dict[str, str] = content.get("env", {})
        words = [str(word) for word in (content.get("command"), *content.get("args", ()))]
        serve = next((n for n, word in enumerate(words) if word == "serve" and Path(words[n - 1]).name == "mcpsh"), 0)
        self.runs_mcpsh = bool(serve)
        operands, flags = _parse_arguments(words[serve + 1 :]) if serve else (words, {})
        folder = str(content.get("cwd") or "")
        # Its scripts. If it does not run mcpsh, each of its words may be one, as in `bash server.sh`.
        self.paths = {resolving.real_path(Path(target.path_of(os.path.join(folder, word)))) for word in operands}
        # A path that is gone would only keep the server from starting.
        self.flags = {
            flag: its_words
            for flag, its_words in flags.items()
            if flag not in _PATH_FLAGS or _path_of_flag(flags, flag) or _is_reference(its_words[-1])
        }

    def applied_to(self, config: Config, given: Flags) -> Config:
        """Return the config with the entry's folder, bash and variables, which the script may need in order to load."""
        kept = {flag: words for flag, words in self.flags.items() if flag not in given}
        values = _env_file_values(kept) | {
            name: str(value) for name, value in self.env.items() if value and not _is_reference(str(value))
        }
        return config._replace(
            cwd=_path_of_flag(kept, "--cwd") or config.cwd,
            settings=config.settings._replace(bash=str(_path_of_flag(kept, "--bash") or config.settings.bash)),
            environment=resolving.for_scripts({**values, **config.environment}),
        )


class ServerEntry:
    """A new entry. It keeps what an existing one holds, such as --read-only or a value that the user filled in."""

    def __init__(
        self,
        target: InstallTarget,
        config: Config,
        scripts: list[LoadedScript],
        defaults: Flags,
        given: Flags,
        stored: Mapping[str, str],
        existing: ExistingEntry,
    ) -> None:
        self._target, self._client, self._scripts = target, target.client, scripts
        self._declared = authoring.declared_settings(config, scripts)
        secret_names = {variable("store"), *(env.name for env in self._declared if env.secret)}
        self.stored_secrets = [name for name in stored if name in secret_names or sounds_secret(name)]
        flags, fresh_flags = defaults | existing.flags | given, defaults | given
        if disabled := [*existing.flags.get("--disable", ()), *given.get("--disable", ())]:  # or a tool would come back
            flags["--disable"] = _flag_words(["--disable", glob] for glob in dict.fromkeys(disabled[1::2]))
        self.kept = _flag_words(words for name, words in flags.items() if words != fresh_flags.get(name))
        self._in_file = _env_file_values(flags, config.settings.env_file if "env_file" in config.in_file else None)
        self._settings = {env.name: env for env in self._declared if env.name not in self._in_file}
        needed = [Path(sys.prefix), *config.paths, *(script.path for script in scripts)]
        self._protected = _in_protected_folders([*needed, _path_of_flag(flags, "--cwd") or config.cwd])
        self._seconds = longest_call(config, scripts, flags)
        # -P: clients start servers in the user's project, whose files must not shadow our modules.
        command, *args = ["mcpsh"] if target.project else [sys.executable, "-P", "-m", "mcpsh"]
        self._client.refuse_expansions([command])
        args += ["serve", *map(target.word_for, config.paths), *_flag_words(flags.values())]
        content = {**present(type=self._client.local_type), **existing.content, "command": command, "args": args}
        self._values = self._environment(existing) | self._fresh_values(stored)
        forwarded = [name for name, env in self._settings.items() if self._is_forwarded(env)]
        if forwarded and self._client.forwards:
            content["env_vars"] = list(dict.fromkeys([*content.get("env_vars", ()), *forwarded]))
        content["env"] = self._values = {name: value for name, value in self._values.items() if name not in forwarded}
        self.content: Json = target.to_client_form(
            content | timeout_setting(self._client, self._seconds, existing.content)
        )

    def _is_per_user(self, env: Env) -> bool:
        """Return whether the setting's value stays out of the entry, unless --env gives one."""
        return bool(self._target.project) or env.may_be_secret

    def _is_forwarded(self, env: Env) -> bool:
        """Return whether the client passes on the user's own value, which an empty one in the entry would hide."""
        passes_on = self._client.forwards or self._client.inherits
        return passes_on and self._is_per_user(env) and not self._values[env.name]

    def _fresh_values(self, stored: Mapping[str, str]) -> dict[str, str]:
        for name in self.stored_secrets if self._target.project else ():
            fix = f"Leave out --env {name}. Each user sets it where their client starts."
            raise McpshError(f"{name} is a secret, and a portable entry is for committing", fix)
        names = (name for name, env in self._settings.items() if not self._is_per_user(env))
        values = {**{name: os.environ[name] for name in names if os.environ.get(name)}, **stored}
        self._client.refuse_expansions(values.values())
        return values

    def _placeholder(self, env: Env) -> str:
        """Return what stands for a value that was not given. An empty one lets the script's own default hold."""
        return self._client.reference % env.name if self._is_per_user(env) and self._client.reference else ""

    def _environment(self, existing: ExistingEntry) -> dict[str, str]:
        """Return the entry's variables, without old placeholders that would hide the env file's values."""
        in_file = [env for env in self._declared if env.name in self._in_file]
        hiding = {(env.name, value) for env in in_file for value in (self._placeholder(env), env.default)}
        kept = {name: value for name, value in existing.env.items() if (name, str(value)) not in hiding}
        values = {name: self._placeholder(env) for name, env in self._settings.items() if not env.command} | kept
        if not self._target.project:
            values["PATH"] = _search_path(self._client, self._scripts, str(kept.get("PATH") or ""))
        return values

    def advice(self) -> Iterator[str]:
        client, values = self._client, self._values
        for name, env in self._settings.items():
            if name not in values or (client.reference and values[name] == client.reference % name):
                other_way = "" if self._target.project else f", or store it with --env {name}"
                if (env.required or env.may_be_secret) and not env.command:
                    yield f"{name} was not stored. Set it where the client starts{other_way}."
            elif env.required and not values[name]:
                yield f"{name} has no value yet. Fill it in there, or store it with --env {name}=VALUE."
        for name in (name for name in self._in_file if values.get(name)):
            yield f"{name} is in the entry, so the env file's value is not used."
        for missing in (each for script in self._scripts for each in script.all_missing() if each.kind == "program"):
            yield f"Cannot find {missing}. Install it, then run this again."
        if self._target.project:
            yield "Each user of the project needs mcpsh on their client's PATH."
        if client.gives_up_at and self._seconds > client.gives_up_at:
            yield (
                f"A tool may run for {self._seconds:g} s, but this client gives up after about {client.gives_up_at} s. "
                "Tag a slow tool @background."
            )
        for path, folder in self._protected.items():
            yield (
                f'{path} is in {folder}, where macOS may give a desktop client "Operation not permitted". '
                "Move it out, or allow the client under Privacy & Security, Files and Folders."
            )


def longest_call(config: Config, scripts: list[LoadedScript], flags: Flags) -> float:
    """Return how many seconds a call can take. A call that starts a job lasts only until it gives a handle."""
    flagged = _duration(flags, "--timeout") or config.settings.timeout
    job_wait = _duration(flags, "--job-wait") or config.settings.job_wait
    seconds = [
        job_wait
        if tool.background
        else min(filter(None, (spec.tagged_limits(tool).timeout, flagged)), default=spec.defaults.timeout)
        for spec in (script.spec for script in scripts)
        for tool in spec.entries
    ]
    return max(seconds, default=flagged or Limits().timeout)


def timeout_setting(client: ClientApp, seconds: float, existing: Json) -> Json:
    """Return a client timeout above `seconds`, so that the model reads our error. It never lowers a timeout."""
    if not client.timeout:
        return {}
    key, per_second, default = client.timeout
    wanted = min(max(math.ceil(seconds) + _TIMEOUT_MARGIN, default), client.gives_up_at or _MAX_TIMEOUT) * per_second
    return {key: max(existing[key], wanted) if isinstance(existing.get(key), int | float) else wanted}


def _search_path(client: ClientApp, scripts: list[LoadedScript], existing: str) -> str:
    """Return the entry's PATH. It has all of the present one, as nobody can tell what a program will call.

    An existing PATH is kept whole, as it may hold ${env:PATH}. Only folders known to be needed go before it.
    """
    needed = _needed_folders(scripts)
    folders = [
        folder
        for written in os.get_exec_path()
        if (folder := os.path.abspath(written)) not in existing.split(os.pathsep)
        if folder in needed or (os.path.isabs(written) and os.path.isdir(folder) and not client.expansion_in(folder))
    ]
    client.refuse_expansions(folders)
    first = [folder for folder in folders if folder in needed]
    path = [*first, existing, *folders] if existing else folders + _SYSTEM_PATH
    return os.pathsep.join(dict.fromkeys(path))


def _needed_folders(scripts: list[LoadedScript]) -> set[str]:
    """Return the folders of the programs that the scripts declare or run, and of their interpreters."""
    names = [name for each in scripts for name in (*each.spec.requires, *each.syntax_tree.external_commands())]
    folders = set()
    for program in filter(None, map(shutil.which, names)):  # the list grows during the loop
        folders.add(os.path.dirname(os.path.abspath(program)))
        with suppress(OSError), open(program, "rb") as file:
            if (found := _INTERPRETER.match(file.read(256))) and os.fsdecode(found[1]) not in names:
                names.append(os.fsdecode(found[1]))
    return folders


def _parse_arguments(words: list[str]) -> tuple[list[str], Flags]:
    """Split the arguments of `mcpsh serve` into its scripts and its flags."""
    operands: list[str] = []
    flags: Flags = {}
    rest = iter(words)
    for word in rest:
        name, sign, value = word.partition("=")
        if not word.startswith("--"):
            operands.append(word)
        else:
            flags.setdefault(name, []).extend(
                [name] if name in _SWITCHES else [name, value if sign else next(rest, "")]
            )
    return operands, flags


def _path_of_flag(flags: Flags, flag: str) -> Path | None:
    """Return the flag's path, or None if there is no such file, as when it has ${workspaceFolder} in it."""
    return Path(flags[flag][-1]) if flag in flags and os.path.exists(flags[flag][-1]) else None


def _env_file_values(flags: Flags, otherwise: Path | None = None) -> dict[str, str]:
    file = _path_of_flag(flags, "--env-file") or otherwise
    return read_env_file(file) if file else {}


def _is_reference(word: str) -> bool:
    return "$" in word or "{env:" in word or "{file:" in word


def _duration(flags: Flags, flag: str) -> float | None:
    with suppress(KeyError, ParseError):  # in an existing entry, it may be a variable
        return kinds.parse_duration(flags[flag][-1])
    return None


def _in_protected_folders(paths: list[Path]) -> dict[Path, str]:
    folders = _PROTECTED_ON_MACOS if sys.platform == "darwin" else ()
    home = Path.home().resolve()
    return {path: folder for path in paths for folder in folders if path.resolve().is_relative_to(home / folder)}


def _flag_words(flags: Iterable[list[str]]) -> list[str]:
    return [word for words in flags for word in words]
