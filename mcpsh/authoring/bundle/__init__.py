"""`mcpsh bundle`: packs a server and mcpsh itself into one MCPB file, which a desktop client installs."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mcpsh import authoring
from mcpsh.authoring.bundle import archive
from mcpsh.authoring.bundle.contents import MOVE_FIX, BundleContents
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.config.resolving import Config, ScriptConfig, read_toml
from mcpsh.config.settings import FILES, NEED_HTTP, flag
from mcpsh.loading.script import LoadedScript
from mcpsh.script.registry import Registry
from mcpsh.script.specs import Env
from mcpsh.server.server import McpServer

_SCRIPTS = Path("scripts")

_LOAD_ONLY_FLAGS = ("--env-file", "--bash", "--log-file", "--cwd")  # flags that are not passed on to the bundle
_LOCAL_SETTINGS = (*FILES, *NEED_HTTP, "store", "bash")
_VARIABLE = re.compile(r"\$\{?(\w+)")
_CLIENT_VARIABLES = re.compile("HOME|LOGNAME|PATH|SHELL|TERM|TMPDIR|USER|LANG|LC_[A-Z]+")


def bundle_config(config: Config, given: Mapping[str, list[str]]) -> Config:
    """Return the config as the bundle will have it. By default, tools run in the script's folder."""
    cause = "is of this machine, and cannot go into a bundle"
    for name in _LOCAL_SETTINGS:
        if name in config.in_file:
            fix = "Bundle a copy without that key. If the load needs an env file, give it with --env-file."
            raise McpshError(f"{config.file}: its {flag(name)[2:]} {cause}", fix)
        if flag(name) in given and flag(name) not in _LOAD_ONLY_FLAGS:
            raise McpshError(f"{flag(name)} {cause}", f"Leave out {flag(name)}.")
    return config if "--cwd" in given or "cwd" in config.in_file else config._replace(cwd=config.paths[0].parent)


def verify(
    config: Config, contents: BundleContents, scripts: list[LoadedScript], load: Callable[[Config], list[LoadedScript]]
) -> None:
    """Load a copy with only the bundle's files and a client's variables. Raise McpshError unless it serves the same."""
    asked = {env.name for env in _user_settings(config, scripts)}
    passed_on = [name for name in config.environment if name in asked or _CLIENT_VARIABLES.fullmatch(name)]
    config = config._replace(environment={name: config.environment[name] for name in passed_on})
    with tempfile.TemporaryDirectory(prefix="mcpsh bundle ", ignore_cleanup_errors=True) as temporary:
        stage = Path(temporary).resolve() / "scripts"
        for file, content in contents.files.items():
            copy = stage / file.relative_to(contents.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(0o700 if os.access(file, os.X_OK) else 0o600)
        try:
            diagnostics = list(_differences(scripts, load(_staged_config(config, contents, stage)), contents, stage))
        except ScriptError as error:
            diagnostics = list(error.diagnostics)
    if diagnostics:
        details = str(ScriptError(*dict.fromkeys(diagnostics))).replace(str(stage), str(contents.root).rstrip("/"))
        heading = "a copy with only the bundle's files and the @env settings does not serve the same"
        fix = "--include files, declare variables with @env, and quote paths: a client's folder may have a space."
        raise McpshError(heading, f"{fix}\n{details}")


def pack(
    config: Config,
    given: Mapping[str, list[str]],
    scripts: list[LoadedScript],
    registry: Registry,
    contents: BundleContents,
    author: str | None,
) -> bytes:
    """Return the bundle's bytes. `given` has the flags of the command line."""
    owner = McpServer(config).owner
    tools = [tool for tool in registry.tools.values() if not owner.refusal(tool)]
    described = archive.build_manifest(registry, scripts, tools, _user_settings(config, scripts), author)
    start = {"folder": str(_SCRIPTS / _start_folder(config, contents)), "arguments": _serve_arguments(config, given)}
    names = {file: str(_SCRIPTS / file.relative_to(contents.root)) for file in contents.files}
    files = {
        **archive.runtime_files(["sandbox"] if any(script.sandboxes for script in scripts) else []),
        **{names[file]: content for file, content in contents.files.items()},
        archive.MANIFEST: archive.as_json(described),
        "serve.json": archive.as_json(start),
    }
    if icon := archive.manifest_icon(registry):
        files[archive.ICON] = icon
    return archive.zipped(files, programs={name for file, name in names.items() if os.access(file, os.X_OK)})


def _start_folder(config: Config, contents: BundleContents) -> Path:
    """Return the folder where tools run, relative to the root of the bundled files."""
    cwd = config.cwd.resolve()
    if not cwd.is_relative_to(contents.root) or not any(file.is_relative_to(cwd) for file in contents.files):
        fix = "Leave out cwd, or --include a file in that folder. For a folder of each user's, declare an @env setting."
        raise McpshError(f"the working directory {cwd} would not be in the bundle", fix)
    return cwd.relative_to(contents.root)


def _serve_arguments(config: Config, given: Mapping[str, list[str]]) -> list[str]:
    flags = ({} if "audience" in config.in_file else {"--audience": ["--audience", "model"]}) | dict(given)
    paths = [f"./{os.path.relpath(path, config.cwd.resolve())}" for path in config.paths]
    kept = (word for name, words in flags.items() if name not in _LOAD_ONLY_FLAGS for word in words)
    return [*paths, "--cwd", ".", *kept]


def _user_settings(config: Config, scripts: list[LoadedScript]) -> list[Env]:
    """Return the settings that the client asks its user for.

    A client starts no server that lacks a required one, so what only some tools need is not required.
    """
    for_all = {env.name for script in scripts for env in script.spec.header.env if env.required}
    asked = {
        env.name: env._replace(required=env.name in for_all) for env in authoring.declared_settings(config, scripts)
    }
    for script in config.scripts:  # an operator's sandbox takes no default from a tag
        for name in sorted({*_VARIABLE.findall(f"{config.settings.sandbox} {script.sandbox}")} - {*script.env}):
            env = asked.get(name) or Env(name, True, None, False, "A path for the tools", Location(script.path))
            asked[name] = env._replace(required=True, default=None)
    return [env for name, env in asked.items() if not _CLIENT_VARIABLES.fullmatch(name)]


def _staged_config(config: Config, contents: BundleContents, stage: Path) -> Config:
    paths = [stage / path.relative_to(contents.root) for path in config.paths]
    cwd = stage / _start_folder(config, contents)
    if not config.file:
        return config._replace(scripts=[ScriptConfig(path) for path in paths], cwd=cwd)
    described = read_toml(paths[0])
    anchored = config.settings._replace(sandbox=described.settings.get("sandbox", config.settings.sandbox))
    return config._replace(scripts=described.scripts, file=paths[0], settings=anchored, cwd=cwd)


def _differences(
    originals: list[LoadedScript], copies: list[LoadedScript], contents: BundleContents, stage: Path
) -> Iterator[Diagnostic]:
    for original, copy in zip(originals, copies, strict=True):
        sourced_at = {inclusion.file: inclusion.at for inclusion in copy.manifest.inclusions}
        for file in (file.resolve() for file in copy.spec.files):
            if not (file.is_relative_to(stage) or contents.excludes(file)):
                where = sourced_at.get(file, Location(copy.path))
                yield Diagnostic(where, f"it reads {file}, which is a path of this machine", MOVE_FIX)
        for one, other, fate in ((original, copy, "is lost"), (copy, original, "would be served too")):
            for tool in (each for each in one.spec.entries if each.key not in other.spec.of_kind(each.kind)):
                fix = "Look for the file or the variable that decides this."
                yield Diagnostic(tool.where, f"the {tool.kind} {tool.key} {fate}", fix)
