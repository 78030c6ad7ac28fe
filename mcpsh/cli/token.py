"""`mcpsh token`: adds a caller to a callers file, or removes one."""

import fcntl
import os
import re
import secrets
from pathlib import Path

import click
import tomlkit

from mcpsh.auth import callers
from mcpsh.base.errors import McpshError, ParseError
from mcpsh.cli import files, options
from mcpsh.config import kinds
from mcpsh.config.settings import variable


@click.command("token")
@click.argument("name")
@click.option(
    "--callers", "file", type=options.FILE, required=True, envvar=variable("callers"), help="The file to change."
)
@click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope that they get. Repeatable.")
@click.option("--replace", is_flag=True, help="Give a caller a new token. Their scopes stay, unless others are given.")
@click.option("--revoke", is_flag=True, help="Remove a caller, or a rule, from the file.")
def token_command(name: str, file: Path, scopes: tuple[str, ...], replace: bool, revoke: bool) -> None:
    """Add the caller NAME to a callers file, and print their token. Only its digest is kept."""
    if revoke and (replace or scopes):
        raise click.UsageError("--revoke removes the whole caller. Leave out --replace and --scope.")
    token, file = f"mcpsh_{secrets.token_urlsafe(32)}", file.resolve()
    try:
        granted = list(dict.fromkeys(scope for words in scopes for scope in kinds.parse_scopes(words)))
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # lock the folder, because the file gets replaced
            content = callers.read(file) if file.exists() else ""
            callers.parse(file, content)
            document = tomlkit.parse(content)
            if (replace or revoke) and name not in document:
                raise ParseError(f"{name} is no caller in {file}", "Correct the name.")
            if name in document and not (replace or revoke):
                raise ParseError(f"{name} is already a caller in {file}", "To give them a new token, add --replace.")
            if revoke:
                _remove(document, name)
            else:
                _set_token(document, kinds.check_caller(name), token, granted)
            files.write_atomically(file, tomlkit.dumps(document).encode())
        finally:
            os.close(folder)
    except ParseError as error:
        raise McpshError(error.cause, error.fix) from None
    except OSError as error:
        fix = "Choose a folder that exists, and that you may write to."
        raise McpshError(f"cannot write {file}: {error.strerror}", fix) from None
    if not revoke:
        click.echo(token)


def _set_token(document: tomlkit.TOMLDocument, name: str, token: str, scopes: list[str]) -> None:
    is_new = name not in document
    table = document.setdefault(name, tomlkit.table())
    if "claims" in table:
        raise ParseError(f"{name} is a rule on claims, which has no token", "Edit it in the file.")
    table["token_sha256"] = callers.digest_of(token)
    if scopes or is_new:
        table["scopes"] = scopes


def _remove(document: tomlkit.TOMLDocument, name: str) -> None:
    """Remove a table, but not the comments at its end, which are about the next one."""
    for index, (key, item) in enumerate(document.body):
        if key and key.key == name:
            comments = re.search(r"(?m)^[ \t]*#.*(\n[ \t]*(#.*)?)*\Z", item.as_string())
            document.body[index] = None, tomlkit.ws(comments[0] if comments else "")
