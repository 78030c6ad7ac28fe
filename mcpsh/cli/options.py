"""The flags and arguments that commands share: one flag for each setting, and the scripts."""

import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from mcpsh.config import kinds, resolving
from mcpsh.config.resolving import Config
from mcpsh.config.settings import OPTIONS, Limits, Settings, Topic, flag, variable

Command = Callable[..., Any]

FILE = click.Path(dir_okay=False, path_type=Path)
ANY_PATH = click.Path(path_type=Path, readable=False)

script_argument = click.argument("scripts", metavar="SCRIPT", type=ANY_PATH, callback=lambda _, __, path: (path,))
scripts_argument = click.argument("scripts", metavar="SCRIPT...", type=ANY_PATH, nargs=-1, required=True)


class ByTopic(click.Command):
    """A command whose help lists its own options first, and then the settings under their topics."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], **{topic.value: [] for topic in Topic}}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                option = OPTIONS.get(str(param.name))
                is_shared = option and (self.name == "serve" or not option.only_for_serving)  # unlike worker's --drain
                sections[option.topic.value if option and is_shared else "Options"].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=26)


def configured(
    is_serving: bool = False, also: Collection[str] = (), is_checking: bool = False
) -> Callable[[Command], Command]:
    """Add the settings' flags to a command. It gets them, and its scripts, as `config`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_config(scripts: tuple[Path, ...], **values: Any) -> Any:
            config = resolving.resolve(
                scripts, _given_settings(), os.environ, is_serving, also=also, is_checking=is_checking
            )
            os.environ.update(config.environment)  # the env file's TMPDIR and PATH hold for this process too
            return command(config=config, **{name: value for name, value in values.items() if name not in OPTIONS})

        decorated: Command = with_config
        for name, option in reversed(OPTIONS.items()):
            if is_serving or name in also or not option.only_for_serving:
                decorated = _option(name)(decorated)
        return decorated

    return decorate


def given_flags(config: Config) -> dict[str, list[str]]:
    """Return the words of each flag on this command line, with absolute paths, to pass on to another command."""
    given, flags = _given_settings(), {}
    for name in (name for name in OPTIONS if name in given):
        value, words = getattr(config.settings, name), []
        for each in given[name] if OPTIONS[name].kind.repeats else [value]:
            spelt = os.path.abspath(each) if isinstance(each, Path) else kinds.as_words(each)
            words += [flag(name)] if each is True else [flag(name), spelt]
        flags[flag(name)] = words
    return flags


def set_only_in_environment() -> list[str]:
    """Return the settings that come only from MCPSH_* variables, which a server started elsewhere would not get."""
    shared = (name for name, option in OPTIONS.items() if not option.only_for_serving)
    return [
        name for name in shared if os.environ.get(variable(name)) and name not in {*_given_settings(), "cwd", "bash"}
    ]


def refuse_a_second_script(word: str) -> None:
    """Raise a usage error if a script stands in place of a tool or a job. People try it, as `serve` takes several."""
    if (word.endswith((".sh", ".bash")) or resolving.source_kind(Path(word))) and os.path.isfile(word):
        raise click.UsageError(f"This command takes one script. Leave out {word}, or list them all in a .toml file.")


def _option(name: str) -> Callable[[Command], Command]:
    """Return the decorator for a setting's flag. Click only collects the words: its types serve shell completion."""
    kind, help = OPTIONS[name].kind, OPTIONS[name].help
    if kind is kinds.SWITCH:
        return click.option(flag(name), help=help, is_flag=True, default=None)
    help += " Repeatable." * kind.repeats + (f"  [default: {default}]" if (default := _default_of(name)) else "")
    is_path = kind in (kinds.FILE, kinds.FOLDER, kinds.PROGRAM)
    completed = click.Choice(list(kind.choices), False) if kind.choices else ANY_PATH if is_path else None
    if kind is kinds.PROGRAM:
        completed = click.Path(readable=False)  # as a string, so that ./bash stays a path
    return click.option(flag(name), help=help, metavar=kind.metavar, multiple=kind.repeats, type=completed)


def _default_of(name: str) -> str | None:
    limits = Limits()
    of_limits = {
        "timeout": limits.timeout,
        "max_output": f"{limits.max_output // 2**20}m",
        "max_concurrent": limits.concurrency,
        "stderr": limits.stderr,
    }
    default: Any = of_limits.get(name, Settings._field_defaults[name])
    if default and OPTIONS[name].kind is kinds.DURATION:
        return f"{default:g}s" if default % 3600 else f"{default / 3600:g}h"
    return kinds.as_words(default) if default else None


def _given_settings() -> dict[str, Any]:
    """Return the settings on this command line, in the order in which they were typed."""
    context = click.get_current_context()
    typed = click.core.ParameterSource.COMMANDLINE
    return {k: v for k, v in context.params.items() if k in OPTIONS and context.get_parameter_source(k) is typed}
