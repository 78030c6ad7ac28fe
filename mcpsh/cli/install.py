"""The commands that give a server to a client, or take it away: `install`, `uninstall` and `bundle`."""

import os
import shlex
from pathlib import Path
from urllib.parse import urlsplit

import click

from mcpsh.authoring import bundle
from mcpsh.authoring.bundle.archive import is_bundle
from mcpsh.authoring.bundle.contents import BundleContents
from mcpsh.authoring.install import (
    LocalServer,
    RemoteServer,
    client_file,
    clients,
    find_entries,
    refuse_part_of_an_entry,
)
from mcpsh.authoring.install.client_file import ClientFile
from mcpsh.authoring.install.clients import CLIENTS, InstallTarget, plain_name
from mcpsh.base import __version__, text
from mcpsh.base.errors import McpshError
from mcpsh.base.redactor import Redactor
from mcpsh.cli import files, options, terminal
from mcpsh.cli.inspecting import inspect_scripts, load_scripts
from mcpsh.config.resolving import Config, real_path
from mcpsh.config.settings import flag, variable

_TOKEN = variable("token")


def _one_client(ctx: click.Context, _: click.Parameter, names: tuple[str, ...]) -> str | None:
    """Return the client that was named. Left to itself, click would keep the last of several in silence."""
    if len(set(names)) > 1:
        raise click.UsageError("Give one --client, and run the command again for each other client.", ctx)
    return names[0] if names else None


_scripts_argument = click.argument("scripts", metavar="SCRIPT...", type=options.ANY_PATH, nargs=-1)
_client_option = click.option(
    "--client",
    "client_name",
    type=click.Choice(list(CLIENTS)),
    required=True,
    multiple=True,
    callback=_one_client,
    help="The client whose file to edit.",
)
_config_option = click.option(
    "--config", "path", type=options.FILE, help="The file to edit.  [default: the client's, for this user]"
)


@click.command("install", cls=options.ByTopic)
@_scripts_argument
@_client_option
@click.option("--print", "only_prints", is_flag=True, help="Print the config snippet, and change nothing.")
@click.option("--name", help="The entry's name.  [default: the server's]")
@click.option(
    "--env", "env_options", multiple=True, metavar="NAME[=VALUE]", help="Store this value, even a secret's. Repeatable."
)
@_config_option
@click.option("--portable", is_flag=True, help="Write the project's file, with nothing of this machine in the entry.")
@click.option("--url", metavar="URL", help="Register the HTTP server at this address. SCRIPT is then optional.")
@click.option("--token-env", metavar="NAME", help=f"The variable with its token.  [default: {_TOKEN}, if that is set]")
@click.option("--force", is_flag=True, help="Replace an entry of that name, and keep nothing of it.")
@options.configured(also=["watch"])
def install_command(
    config: Config,
    client_name: str,
    only_prints: bool,
    name: str | None,
    env_options: tuple[str, ...],
    path: Path | None,
    portable: bool,
    url: str | None,
    token_env: str | None,
    force: bool,
) -> None:
    """Register the scripts as one server with an MCP client.

    The entry starts from any folder with an empty environment. Flags such as --read-only are passed on to
    `mcpsh serve`, and --cwd defaults to the present folder. The client's file is backed up before it changes.
    """
    target = clients.choose_target(client_name, path, portable)
    client, server = target.client, _server_to_install(target, config, env_options, url, token_env)
    if isinstance(server, LocalServer) and not (force or only_prints):
        server.load_as_installed(name)
    scripts, registry = inspect_scripts(server.config) if config.scripts else ([], None)
    given_name, name = name, client.name_for(name or (registry.name if registry else str(urlsplit(url).hostname)))
    fresh = server.draft(scripts, {})
    snippet = client_file.snippet(client, name, fresh.content)
    if only_prints or not target.file:
        click.echo(snippet)
        if not target.file:
            terminal.remark(f"Nothing was written: {client_name} runs on Windows, outside WSL.", "yellow")
            _advise([f"Paste this into {client.on_windows}. Or give that file's path with --config.", *fresh.advice])
        return
    try:
        file = ClientFile(target)
        if name not in file.servers:  # the server may be there under another name
            name = _only_entry(target, find_entries(target, file.servers, config.paths, url), given_name) or name
        old = file.servers.get(name, {})
        if not (force or old == {} or server.matches(old)):
            fix = "Choose a --name, or replace it with --force."
            raise McpshError(f"{target.file} has another server called {name}", fix)
        draft = fresh if force else server.draft(scripts, old)
        if draft.content == old and not (file.repairs or target.replaces):
            click.echo(f"{name} is already in {target.file}. Nothing changed.")
        else:
            content = file.with_server(name, draft.content)
            _save(target.file, file, content, f"Wrote {name} to", client_name, draft.has_secret)
    except (OSError, ValueError) as error:
        click.echo(snippet)
        fix = "Mend the file, or paste the snippet above into it."
        raise McpshError(f"{target.replaces or target.file} was left untouched: {error}", fix) from None
    if draft.kept:
        click.echo(f"Kept from the earlier entry: {shlex.join(draft.kept)}. --force starts afresh.")
    _advise(draft.advice)


@click.command("uninstall")
@_scripts_argument
@_client_option
@click.option("--name", help="The entry's name. SCRIPT is then optional.")
@_config_option
@click.option("--portable", is_flag=True, help="Edit the project's file.")
@click.option("--url", metavar="URL", help="Remove the entry of the HTTP server at this address.")
def uninstall_command(
    scripts: tuple[Path, ...], client_name: str, name: str | None, path: Path | None, portable: bool, url: str | None
) -> None:
    """Remove the scripts' server from an MCP client.

    The entry is found by what it runs, and the scripts need no longer exist. The client's file is backed up first.
    """
    if not (scripts or name or url):
        raise click.UsageError("Missing argument 'SCRIPT...'. Give a script, --name or --url.")
    target = clients.choose_target(client_name, path, portable)
    if not target.file:
        fix = f"Give its file with --config. It is {target.client.on_windows}."
        raise McpshError(f"{client_name} runs on Windows, outside WSL", fix)
    paths = list(map(real_path, scripts))
    try:
        file = ClientFile(target)
        if entry := _only_entry(target, find_entries(target, file.servers, paths, url), name):
            _save(target.file, file, file.without_server(entry), f"Removed {entry} from", client_name)
            return
    except (OSError, ValueError) as error:
        fix = "Mend the file, or remove the entry by hand."
        raise McpshError(f"{target.replaces or target.file} was left untouched: {error}", fix) from None
    if not (name or url):
        refuse_part_of_an_entry(target, file.servers, paths)
    wanted = "has that URL" if url else f"runs `{shlex.join(['mcpsh', 'serve', *map(str, scripts)])}`"
    click.echo(f"{target.file} has no entry {f'called {name} ' if name else ''}that {wanted}. Nothing changed.")
    if ours := find_entries(target, file.servers, (), None):
        click.echo(f"These entries run mcpsh, and --name removes one: {text.one_line(', '.join(ours))}.")


def _only_entry(target: InstallTarget, found: list[str], name: str | None) -> str | None:
    """Return the one of these entries that has this name, as the client spells it. With no name, any will do."""
    spelt = target.client.name_for
    found = [name] if name in found else [each for each in found if not name or spelt(each) == spelt(name)]
    if len(found) > 1:
        cause = f"{target.file} has several entries for this server: {text.one_line(', '.join(found))}"
        raise McpshError(cause, "Choose one with --name.")
    return found[0] if found else None


def _save(path: Path, file: ClientFile, content: bytes, done: str, client_name: str, has_secret: bool = False) -> None:
    backup = files.replace_with_backup(path, content, is_private=has_secret)
    click.echo(f"{done} {path}. Restart {client_name}.")
    if file.repairs:
        click.echo(f"Also {' and '.join(file.repairs)}, as {client_name} could not have read the file.")
    if backup:
        click.echo(f"The old file is kept as {backup}.")


def _server_to_install(
    target: InstallTarget, config: Config, env_options: tuple[str, ...], url: str | None, token_env: str | None
) -> LocalServer | RemoteServer:
    typed = options.given_flags(config)
    if url is not None:
        given = [*typed, *(["--env"] if env_options else [])]
        if for_serve := [each for each in given if each not in ("--timeout", "--job-wait")]:
            raise click.UsageError(f"{for_serve[0]} cannot go with --url. Set it where that server is started.")
        return RemoteServer(
            target.client, config, url, _TOKEN if token_env is None and os.environ.get(_TOKEN) else token_env
        )
    if token_env is not None:
        raise click.UsageError("--token-env goes only with --url.")
    if not config.scripts:
        raise click.UsageError("Missing argument 'SCRIPT...'. Give a script, or --url.")
    stored = dict(map(_parse_env_option, env_options))
    for name in (name for name in options.set_only_in_environment() if variable(name) not in stored):
        _advise([f"{variable(name)} is set here, but is not passed on. For that, give {flag(name)}."])
    return LocalServer(target, config, typed, stored)


def _advise(advice: list[str]) -> None:
    for words in advice:
        terminal.remark(words, "yellow")


def _parse_env_option(words: str) -> tuple[str, str]:
    name, sign, value = words.partition("=")
    if not name.isidentifier() or not (sign or os.environ.get(name)):
        raise click.UsageError(f"--env {name} has no value. Write NAME=VALUE, or export NAME first.")
    return name, value if sign else os.environ[name]


@click.command("bundle", cls=options.ByTopic)
@options.scripts_argument
@click.option("-o", "--output", type=options.FILE, help="The bundle.  [default: NAME.mcpb, after the server]")
@click.option("--include", type=options.ANY_PATH, multiple=True, help="Another file or folder to put in. Repeatable.")
@click.option(
    "--exclude", type=options.ANY_PATH, multiple=True, help="Leave this out, even if a script names it. Repeatable."
)
@click.option("--author", metavar="NAME", help="Who the client says made it.  [default: the server's name]")
@options.configured()
def bundle_command(
    config: Config, output: Path | None, include: tuple[Path, ...], exclude: tuple[Path, ...], author: str | None
) -> None:
    """Pack the scripts and mcpsh as one file, for a desktop client.

    Flags such as --read-only hold for the bundle's server. A copy of its files is loaded first, to prove it whole.
    """
    given = options.given_flags(config)
    config = bundle.bundle_config(config, given)
    scripts, registry = inspect_scripts(config)
    contents = BundleContents(config, scripts, include, exclude)
    bundle.verify(config, contents, scripts, lambda moved: load_scripts(moved, Redactor()))
    output = output or Path(f"{plain_name(registry.name)}.mcpb")
    if os.path.lexists(output) and not is_bundle(output):
        raise McpshError(f"{output} already exists, and is no bundle", "Choose another name with -o, or move it away.")
    packed = bundle.pack(config, given, scripts, registry, contents, author)
    with files.reporting_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(output, packed, mode=0o666)
    click.echo(f"Wrote {output}, with mcpsh {__version__} and:")
    for file in contents.files:
        click.echo(f"  {file.relative_to(contents.root)}")
    for path in contents.left_out:
        terminal.remark(f"Left out {text.one_line(os.path.relpath(path))}.", "yellow")
    for path in (path for path in exclude if not os.path.lexists(path)):
        terminal.remark(f"--exclude {text.one_line(str(path))} matches nothing. Check the list above.", "yellow")
    for name in options.set_only_in_environment():
        terminal.remark(f"{variable(name)} is set here, but does not hold for the bundle.", "yellow")
    if programs := [name for script in scripts for name in script.spec.requires if not name.startswith(".")]:
        click.echo(f"Whoever installs it needs: {', '.join(dict.fromkeys(programs))}.")
