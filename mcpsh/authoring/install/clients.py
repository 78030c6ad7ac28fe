"""The clients that `install` knows: where each keeps its servers, and how it wants them written."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json

_WSL = "wsl.exe"
_CLINE_FILE = "settings/cline_mcp_settings.json"
_WINDOWS_PATH = re.compile(r"^/mnt/[a-z]/|/AppData/")

# What a config file may have beyond plain UTF-8 and strict JSON
BOM, COMMENTS, TRAILING_COMMAS = "a byte order mark", "comments", "trailing commas"


class ClientTimeout(NamedTuple):
    """The key of an entry that says how long the client waits for a call."""

    key: str
    per_second: int
    default: int  # in seconds, when the key is absent


class ClientApp(NamedTuple):
    """One client's config format."""

    config: Callable[[], Path]  # gives the user's own file
    in_project: str | None = None  # the file that a project commits
    table: str = "mcpServers"  # the key that holds the servers
    local_type: str | None = None  # the `type` of an entry that has a command
    remote_type: str | None = None  # the `type` of an entry that has a URL
    url_key: str | None = "url"  # None if the file takes only commands
    joins_command: bool = False  # whether `command` is a list with the arguments, beside `environment`
    reference: str | None = None  # how a value can name one of the user's own variables
    forwards: bool = False  # whether it lists the variables to pass on instead, as `env_vars`
    inherits: bool = False  # whether it has no such syntax, but passes on all of its environment
    expands: str | None = None  # a pattern for what it would replace in a value
    workspace: str | None = None  # how it names the project's folder, if it may start a server elsewhere
    timeout: ClientTimeout | None = None
    gives_up_at: int | None = None  # the most seconds that it can be made to wait
    splits_names: bool = False  # whether it splits a server's name at a _
    on_windows: str | None = None  # its file, if it is a Windows program that does not look inside WSL
    package: str | None = None  # a glob for its Windows package, which has a private copy of %APPDATA%
    accepts: tuple[str, ...] = ()  # those of BOM, COMMENTS and TRAILING_COMMAS that it can read

    @property
    def is_toml(self) -> bool:
        return self.config().suffix == ".toml"

    def name_for(self, name: str) -> str:
        return plain_name(name.replace("_", "-") if self.splits_names else name)

    def refuse_expansions(self, words: Iterable[str]) -> None:
        """Raise McpshError if a word has text that the client would expand, such as `${`."""
        for found in filter(None, map(self.expansion_in, words)):
            fix = "Rename it, or use --env-file."
            raise McpshError(f"a path or a value has a {found} that this client would expand", fix)

    def expansion_in(self, word: str) -> str | None:
        found = self.expands and re.search(self.expands, word)
        return found[0] if found else None


CLIENTS = {
    "claude-desktop": ClientApp(
        lambda: _app_config() / "Claude/claude_desktop_config.json",
        url_key=None,
        gives_up_at=60,
        on_windows=r"%LOCALAPPDATA%\Packages\Claude_*\LocalCache\Roaming\Claude\claude_desktop_config.json"
        r" if you have that folder, or else into %APPDATA%\Claude\claude_desktop_config.json",
        package="Claude_*",
    ),
    "claude-code": ClientApp(
        lambda: _folder("CLAUDE_CONFIG_DIR", Path.home()) / ".claude.json",
        ".mcp.json",
        local_type="stdio",
        remote_type="http",
        reference="${%s:-}",  # without the default, an unset variable would arrive as this very text
        expands=r"\$\{",
    ),
    "cursor": ClientApp(
        lambda: Path.home() / ".cursor/mcp.json",
        ".cursor/mcp.json",
        local_type="stdio",
        reference="${env:%s}",
        expands=r"\$\{",
        workspace="${workspaceFolder}",
        on_windows=r"%USERPROFILE%\.cursor\mcp.json",
        accepts=(COMMENTS,),
    ),
    "vscode": ClientApp(
        lambda: _app_config() / "Code/User/mcp.json",
        ".vscode/mcp.json",
        table="servers",
        local_type="stdio",
        remote_type="http",
        reference="${env:%s}",
        expands=r"\$\{",
        workspace="${workspaceFolder}",
        on_windows=r"%APPDATA%\Code\User\mcp.json",
        accepts=(BOM, COMMENTS, TRAILING_COMMAS),
    ),
    "codex": ClientApp(
        lambda: _folder("CODEX_HOME", Path.home() / ".codex") / "config.toml",
        ".codex/config.toml",
        table="mcp_servers",
        forwards=True,
        timeout=ClientTimeout("tool_timeout_sec", 1, 300),
    ),
    "gemini": ClientApp(
        lambda: _folder("GEMINI_CLI_HOME", Path.home()) / ".gemini/settings.json",
        ".gemini/settings.json",
        url_key="httpUrl",
        reference="${%s}",
        expands=r"\$(?=[{\w])",
        timeout=ClientTimeout("timeout", 1000, 600),
        splits_names=True,  # its policies then silently miss the server's tools
        accepts=(COMMENTS,),
    ),
    "opencode": ClientApp(
        lambda: _xdg_config() / "opencode/opencode.json",
        "opencode.json",
        table="mcp",
        local_type="local",
        remote_type="remote",
        joins_command=True,
        reference="{env:%s}",
        expands=r"\{(?:env|file):",
        timeout=ClientTimeout("timeout", 1000, 60),
        accepts=(COMMENTS, TRAILING_COMMAS),
    ),
    "zed": ClientApp(
        lambda: (Path.home() / ".config" if sys.platform == "darwin" else _xdg_config()) / "zed/settings.json",
        ".zed/settings.json",
        table="context_servers",
        inherits=True,
        timeout=ClientTimeout("timeout", 1, 60),
        gives_up_at=600,
        on_windows=r"%APPDATA%\Zed\settings.json",
        accepts=(COMMENTS, TRAILING_COMMAS),
    ),
    "windsurf": ClientApp(
        lambda: Path.home() / ".codeium/windsurf/mcp_config.json",
        url_key="serverUrl",
        reference="${env:%s}",
        expands=r"\$\{",
        on_windows=r"%USERPROFILE%\.codeium\windsurf\mcp_config.json",
    ),
    "cline": ClientApp(
        lambda: _folder("CLINE_DATA_DIR", _folder("CLINE_DIR", Path.home() / ".cline") / "data") / _CLINE_FILE,
        local_type="stdio",
        remote_type="streamableHttp",
        expands=r"\$\{env:",  # no use as a reference: its CLI does not expand it, and an unset one stays as this text
        timeout=ClientTimeout("timeout", 1, 60),
        gives_up_at=3600,
    ),
}


class InstallTarget(NamedTuple):
    """Where an entry goes, and so how it is written: for this user, for a project, or for Windows from inside WSL."""

    client: ClientApp
    file: Path | None  # None if the file is on Windows, and the user has not said where
    project: Path | None = None  # the folder of a portable entry
    distribution: str | None = None  # the WSL distribution, if the client runs outside it
    replaces: Path | None = None  # a file that `file` will hide from the client, and whose content it starts with

    def word_for(self, path: Path) -> str:
        """Return the path as the entry spells it: absolute, or from the project's folder if the entry is portable."""
        path = Path(os.path.abspath(path))
        if not self.project:
            self.client.refuse_expansions([str(path)])
            return str(path)
        if not path.is_relative_to(self.project):
            fix = "Run this in the project's folder, and keep the file in there."
            raise McpshError(f"{path} is outside {self.project}, so a portable entry cannot name it", fix)
        inside = [*path.relative_to(self.project).parts]
        self.client.refuse_expansions(inside)
        return "/".join([self.client.workspace or ".", *inside])

    def path_of(self, word: str) -> str:
        return word.replace(self.client.workspace, ".") if self.project and self.client.workspace else word

    def to_client_form(self, entry: Json) -> Json:
        """Convert an entry with `command`, `args` and `env`, the form that the rest of `install` uses."""
        entry = dict(entry)
        if self.distribution:
            # With --exec no shell parses the arguments. Any process can see them, so values go through WSLENV.
            env = dict(entry["env"])
            inside = ["--exec", "/usr/bin/env", f"PATH={env.pop('PATH')}", entry["command"], *entry["args"]]
            entry |= {"command": _WSL, "args": ["--distribution", self.distribution, *inside]}
            entry["env"] = env | ({"WSLENV": ":".join(f"{name}/u" for name in env)} if env else {})
        if self.client.joins_command:
            entry |= {"command": [entry["command"], *entry.pop("args")], "environment": entry.pop("env")}
        return entry

    def from_client_form(self, written: Json) -> Json:
        """Undo `to_client_form`, as far as the entry has that form."""
        entry = dict(written)
        if self.client.joins_command and isinstance(words := entry.get("command"), list) and words:
            entry |= {"command": words[0], "args": words[1:], "env": entry.pop("environment", {})}
        match entry.get("command") == _WSL and entry.get("args"), entry.get("env"):
            case [_, _, "--exec", "/usr/bin/env", str(path), command, *args], dict(env) if path.startswith("PATH="):
                env = {name: value for name, value in env.items() if name != "WSLENV"}
                entry |= {"command": command, "args": args, "env": env | {"PATH": path.removeprefix("PATH=")}}
        return entry


def choose_target(name: str, file: Path | None, is_portable: bool) -> InstallTarget:
    """Return the target for the client called `name`. Symlinks are followed, as dotfile managers make them."""
    client = CLIENTS[name]
    if is_portable:
        if not client.in_project:
            fix = "Leave out --portable. To share the server, use `mcpsh bundle`."
            raise McpshError(f"{name} reads no file of a project", fix)
        return InstallTarget(client, (file or _existing_variant(Path(client.in_project))).resolve(), project=Path.cwd())
    file = file and file.resolve()
    distribution = client.on_windows and os.environ.get("WSL_DISTRO_NAME")
    # An editor that is connected to WSL reads a project's file in there, and starts its servers in there.
    if distribution and not (file and client.in_project and not _WINDOWS_PATH.search(str(file))):
        if file and (private := _in_package(file, client)):
            return InstallTarget(
                client, private, distribution=distribution, replaces=None if private.exists() else file
            )
        return InstallTarget(client, file, distribution=distribution)
    return InstallTarget(client, file or _existing_variant(client.config()).resolve())


def _in_package(file: Path, client: ClientApp) -> Path | None:
    """Return the file that a client from the Microsoft Store reads in place of one under %APPDATA%."""
    found = re.fullmatch(r"(.*/AppData)/Roaming/(.+)", str(file), re.IGNORECASE)
    if not (found and client.package):
        return None
    packages = sorted(Path(found[1], "Local/Packages").glob(f"{client.package}/LocalCache"))
    files = [package / "Roaming" / found[2] for package in packages]
    files = [each for each in files if each.exists()] or files
    if len(files) > 1:
        fix = f"Give one of these with --config: {', '.join(map(str, files))}"
        raise McpshError("the client has several packages, and each has a file of its own", fix)
    return files[0].resolve() if files else None


def plain_name(name: str) -> str:
    """Return the name with only the characters that every client accepts."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-") or "mcpsh"


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default)


def _xdg_config() -> Path:
    return _folder("XDG_CONFIG_HOME", Path.home() / ".config")


def _app_config() -> Path:
    return Path.home() / "Library/Application Support" if sys.platform == "darwin" else _xdg_config()


def _existing_variant(file: Path) -> Path:
    """Return the file, or opencode.jsonc if only that exists: opencode reads either."""
    other = file.with_suffix(".jsonc")
    return other if file.name == "opencode.json" and other.exists() and not file.exists() else file
