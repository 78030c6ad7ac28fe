"""`mcpsh install` and `mcpsh uninstall`: drafts a server's entry for a client's config file, and finds it again."""

import ipaddress
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from mcpsh.authoring.install.client_file import ClientFile
from mcpsh.authoring.install.clients import ClientApp, InstallTarget
from mcpsh.authoring.install.entry import ExistingEntry, Flags, ServerEntry, longest_call, timeout_setting
from mcpsh.base import text
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json, present
from mcpsh.config.resolving import Config
from mcpsh.config.settings import NEED_HTTP, flag
from mcpsh.loading.script import LoadedScript
from mcpsh.shell.launch import find_bash


class EntryDraft(NamedTuple):
    """An entry that is ready to be written, and what to tell the user then."""

    content: Json
    advice: list[str]
    kept: list[str]  # the flags that only the existing entry gave
    has_secret: bool = False  # whether --env has put one in it


def find_entries(target: InstallTarget, servers: Json, paths: Collection[Path], url: str | None) -> list[str]:
    """Return the names of the entries that have this URL, or run `mcpsh serve` on exactly these scripts.

    With neither, return every entry that runs `mcpsh serve`.
    """
    names = []
    for name, written in servers.items():
        with suppress(ValueError):  # a malformed entry is not ours
            entry = ExistingEntry(written, target)
            if url:
                names += [name] * (entry.content.get(str(target.client.url_key)) == _with_path(url))
            elif entry.runs_mcpsh and (not paths or entry.paths == set(paths)):
                names.append(name)
    return names


def refuse_part_of_an_entry(target: InstallTarget, servers: Json, paths: Collection[Path]) -> None:
    """Raise McpshError if an entry serves one of these scripts with others, whose flags and values it shares."""
    for name in find_entries(target, servers, (), None):
        served = ExistingEntry(servers[name], target).paths
        if not served.isdisjoint(paths):
            scripts = ", ".join(sorted(map(os.path.relpath, served)))
            cause = f"nothing was removed, as the entry {name} in {target.file} serves {scripts}"
            fix = f"Give --name {shlex.quote(name)} in place of the scripts. Then install any that you want to keep."
            raise McpshError(text.one_line(cause), text.one_line(fix))


class LocalServer:
    """A server that the client starts itself, over stdio."""

    def __init__(self, target: InstallTarget, config: Config, typed: Flags, stored: Mapping[str, str]) -> None:
        for name in (name for name in NEED_HTTP if name in config.in_file):
            fix = "Start it with `mcpsh serve`, and give its address here with --url."
            raise McpshError(f"{config.file} has {flag(name)[2:]}, so no client can start it over stdio", fix)
        self._target, self._stored = target, stored
        self._defaults, self._given = _default_flags(target, config), _given_flags(target, config, typed)
        self.config = config._replace(environment={**config.environment, **stored})  # to load the scripts with

    def load_as_installed(self, name: str | None) -> None:
        """Use the folder and settings of the entry that already has this script, which may need them to load."""
        client, file = self._target.client, self._target.file
        with suppress(OSError, ValueError):  # reported later, where there is a snippet to go with it
            for key, old in ClientFile(self._target).servers.items() if file else ():
                if (not name or client.name_for(key) == client.name_for(name)) and self.matches(old):
                    self.config = ExistingEntry(old, self._target).applied_to(self.config, self._given)
                    return

    def matches(self, old: object) -> bool:
        """Return whether an existing entry is for this server, also from before its scripts were moved."""
        entry = ExistingEntry(old, self._target)
        gone = {path.name for path in entry.paths if entry.runs_mcpsh and not os.path.exists(path)}
        return any(path in entry.paths or path.name in gone for path in self.config.paths)

    def draft(self, scripts: list[LoadedScript], old: object) -> EntryDraft:
        existing = ExistingEntry(old, self._target)
        if self._target.project and os.path.isabs(str(existing.content.get("command"))):
            fix = "Replace it with --force, and give its flags again."
            raise McpshError(f"the entry in {self._target.file} has this machine's paths and values", fix)
        entry = ServerEntry(self._target, self.config, scripts, self._defaults, self._given, self._stored, existing)
        return EntryDraft(entry.content, list(entry.advice()), entry.kept, bool(entry.stored_secrets))


class RemoteServer:
    """A server that already runs at a URL. No message repeats the URL, as it may hold a secret."""

    def __init__(self, client: ClientApp, config: Config, url: str, token_variable: str | None) -> None:
        if not client.url_key:
            fix = "Add the URL in the client, under Settings, Connectors."
            raise McpshError("this client's file takes only commands", fix)
        self._client, self._key, self._variable = client, client.url_key, token_variable
        self.config, self._host = config, ""
        with suppress(ValueError):
            parts = urlsplit(url)
            if re.fullmatch("https?://[!-~]+", url) and parts.port != 0:
                self._host = parts.hostname or ""
        if not self._host:
            raise McpshError("--url is not a web address", "Write it like http://127.0.0.1:8000/mcp.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            fix = "Give only the host and the path, and name the token's variable with --token-env."
            raise McpshError("--url has a user, a ? or a #, which could put a secret in the file", fix)
        if token_variable is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", token_variable):
            fix = "Give a name in capitals, such as MCPSH_TOKEN, and not the token."
            raise McpshError("--token-env is not the name of a variable", fix)
        client.refuse_expansions([url])
        self._url = _with_path(url)

    def matches(self, old: object) -> bool:
        return isinstance(old, dict) and old.get(self._key) == self._url

    def draft(self, scripts: list[LoadedScript], old: object) -> EntryDraft:
        client, existing = self._client, old if isinstance(old, dict) else {}
        entry = {**present(type=client.remote_type), **existing, self._key: self._url}
        if self._variable and client.reference:
            headers = existing["headers"] if isinstance(existing.get("headers"), dict) else {}
            entry["headers"] = headers | {"Authorization": f"Bearer {client.reference % self._variable}"}
        elif self._variable and client.forwards:
            entry["bearer_token_env_var"] = self._variable
        entry |= timeout_setting(client, longest_call(self.config, scripts, {}), existing)
        return EntryDraft(entry, list(self._advice(entry)), [])

    def _advice(self, entry: Json) -> Iterator[str]:
        reads_variables = self._client.reference or self._client.forwards
        if self._variable and reads_variables:
            yield f"The token was not stored. Set {self._variable} where the client starts."
        elif (self._variable or self._may_need_token()) and not entry.keys() & {"headers", "bearer_token_env_var"}:
            by_hand = 'add "headers": {"Authorization": "Bearer TOKEN"} to it, as this client reads no variable'
            fix = "name its variable with --token-env" if reads_variables else by_hand
            yield f"The entry sends no token. If the server wants one, {fix}."
        if self._variable and self._url.startswith("http:") and not self._is_local():
            yield "The token will cross the network unencrypted. Use an https address."

    def _may_need_token(self) -> bool:
        """Return whether the entry probably needs a token. Under OAuth the client gets its own."""
        keys = self.config.in_file
        return "oauth_issuer" not in keys and bool(keys & {"callers", "token_file"} or not self._is_local())

    def _is_local(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self._host).is_loopback
        return self._host == "localhost"


def _with_path(url: str) -> str:
    return url if url.count("/") > 2 else f"{url}/mcp"


def _given_flags(target: InstallTarget, config: Config, typed: Flags) -> Flags:
    """Return the flags of the command line, with each path as the entry names it."""
    flags = dict(typed)
    for name, value in config.settings._asdict().items():
        if (its_flag := flag(name)) not in typed:
            continue
        if isinstance(value, Path) or name == "bash":
            flags[its_flag] = [its_flag, target.word_for(_bash(config) if name == "bash" else value)]
        elif name == "store" and not target.project and re.search("://[^/]*:[^/]*@|password=", value):
            fix = "Put it in an --env-file as MCPSH_STORE, or export that and store it with --env MCPSH_STORE."
            raise McpshError("the store's URL has a password, which a flag shows to every user", fix)
        elif name == "store" and target.project:
            fix = "Have each user set MCPSH_STORE, or put it in an --env-file that is not committed."
            raise McpshError("a store's URL may hold a password, and a portable entry is for committing", fix)
        elif target.project and str(target.project) + "/" in " ".join(f"{word}/" for word in typed[its_flag]):
            fix = "Write its paths from the project's folder, as in ./data."
            raise McpshError(f"{its_flag} names {target.project}, so the entry would not be portable", fix)
        else:
            target.client.refuse_expansions(typed[its_flag])
    return flags


def _default_flags(target: InstallTarget, config: Config) -> Flags:
    """Return the flags that every entry gets, except those that would override the .toml file."""
    defaults: dict[str, Path | str] = {"cwd": target.project or config.cwd}
    defaults |= {} if target.project else {"bash": _bash(config)}
    return {
        flag(name): [flag(name), target.word_for(value) if isinstance(value, Path) else value]
        for name, value in (defaults | {"audience": "model"}).items()
        if name not in config.in_file
    }


def _bash(config: Config) -> Path:
    return Path(find_bash(config.settings.bash, os.environ.get("PATH")))
