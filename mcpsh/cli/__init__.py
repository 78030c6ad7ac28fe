"""The `mcpsh` command. Each subcommand is imported only when it is asked for."""

import gc
import importlib
import os
import signal
import sys

import click

from mcpsh.base import __version__
from mcpsh.base.errors import McpshError
from mcpsh.cli import front

# Each command and the module of this package that defines it, under its heading in --help.
_BY_HEADING = {
    "Write tools": {
        "new": "authoring",
        "call": "call",
        "list": "listing",
        "check": "authoring",
        "migrate": "authoring",
    },
    "Give them to a client": {"install": "install", "uninstall": "install", "serve": "serve", "bundle": "install"},
    "Long jobs and teams": {"jobs": "jobs", "worker": "serve", "token": "token"},
}
COMMANDS = {name: module for commands in _BY_HEADING.values() for name, module in commands.items()}


class _LazyGroup(click.Group):
    """Imports only the command that is asked for, so that `serve` starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _imported(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in _BY_HEADING.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(9), _imported(name).get_short_help_str(100)) for name in names])


def _imported(name: str) -> click.Command:
    command: click.Command = getattr(importlib.import_module(f"mcpsh.cli.{COMMANDS[name]}"), f"{name}_command")
    return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="mcpsh %(version)s")
def group() -> None:
    """Serve the tool_* functions of a bash script to MCP clients.

    \b
    Start with:
      mcpsh new tools.sh
      mcpsh call tools.sh greet name=Ada
      mcpsh install tools.sh --client claude-desktop

    A .toml file that lists several scripts can stand for any SCRIPT.
    """


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8":  # scripts, settings and arguments are UTF-8, whatever the locale
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our parent ignores it, no child's status could be read
    if os.getpid() == 1:
        front.stay_behind_as_init()
    gc.disable()  # while importing, which makes no garbage; `running.run` turns it on again
    _fill_closed_descriptors()
    try:
        group(prog_name="mcpsh")
    except McpshError as error:
        click.echo(f"mcpsh: {error}", err=True)
        front.exit(2)
    except SystemExit as end:
        front.exit(int(end.code or 0))


def _fill_closed_descriptors() -> None:
    """Open /dev/null on 0, 1 and 2 if they are closed, or the next pipe would take that number and its traffic."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
