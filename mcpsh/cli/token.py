"""`mcpsh token`: adds a caller to a callers file."""

import fcntl
import os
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
    "--callers", "file", type=options.FILE, required=True, envvar=variable("callers"), help="The file to add them to."
)
@click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope that they get. Repeatable.")
@click.option("--replace", is_flag=True, help="Give a caller a new token. Their scopes stay, unless others are given.")
def token_command(name: str, file: Path, scopes: tuple[str, ...], replace: bool) -> None:
    """Add the caller NAME to a callers file, and print their token. Only its digest is kept."""
    token, file = f"mcpsh_{secrets.token_urlsafe(32)}", file.resolve()
    try:
        granted = list(dict.fromkeys(scope for words in scopes for scope in kinds.parse_scopes(words)))
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # lock the folder, because the file gets replaced
            files.write_atomically(file, _with_caller(file, kinds.check_caller(name), token, granted, replace).encode())
        finally:
            os.close(folder)
    except ParseError as error:
        raise McpshError(error.cause, error.fix) from None
    except OSError as error:
        fix = "Choose a folder that exists, and that you may write to."
        raise McpshError(f"cannot write {file}: {error.strerror}", fix) from None
    click.echo(token)


def _with_caller(file: Path, name: str, token: str, scopes: list[str], replace: bool) -> str:
    content = callers.read(file) if file.exists() else ""
    callers.parse(file, content)
    document = tomlkit.parse(content)
    if name in document and not replace:
        raise ParseError(f"{name} is already a caller in {file}", "To give them a new token, add --replace.")
    if replace and name not in document:
        raise ParseError(f"{name} is no caller in {file}", "Correct the name, or leave out --replace.")
    table = document.setdefault(name, tomlkit.table())
    table["token_sha256"] = callers.digest_of(token)
    if scopes or not replace:
        table["scopes"] = scopes
    return tomlkit.dumps(document)
