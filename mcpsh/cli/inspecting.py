"""Loads scripts only to see what they define, and closes their shells again."""

import logging
from collections.abc import Iterable

from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import unmatched_globs
from mcpsh.cli import running, terminal
from mcpsh.config.resolving import Config
from mcpsh.loading.loader import Loader, close_together, load_together
from mcpsh.loading.script import LoadedScript
from mcpsh.script.registry import Registry


def inspect_scripts(config: Config) -> tuple[list[LoadedScript], Registry]:
    warn_of(config.warnings)
    scripts = load_scripts(config, Redactor())
    return scripts, registry_of(config, scripts)


def registry_of(config: Config, scripts: list[LoadedScript]) -> Registry:
    """Return all that the scripts offer, and warn of an --enable or a --disable that misses. Raises NameClash."""
    registry = Registry([script.spec for script in scripts], config.identity)
    warn_of(unmatched_globs(config.settings, registry))
    return registry


def load_scripts(config: Config, redactor: Redactor, despite_wrong_tags: bool = False) -> list[LoadedScript]:
    log = Log(redactor)

    def on_output(said: object) -> None:
        if isinstance(said, str):
            log.write(logging.INFO, "script", text=said)

    async def load_and_close(_: running.Signals) -> list[LoadedScript]:
        loaders = [Loader(script, config, redactor) for script in config.scripts]
        scripts = await load_together(loader.load(despite_wrong_tags=despite_wrong_tags) for loader in loaders)
        for script in scripts:
            script.shell.listen(on_output)
            log.write(logging.INFO, "loaded", script=str(script.path), tools=len(script.spec.tools))
        await close_together(scripts)
        return scripts

    with running.logging_to(log, config.settings, None):
        return running.run(load_and_close)


def warn_of(warnings: Iterable[str]) -> None:
    for warning in warnings:
        terminal.remark(f"warning: {warning}", "yellow")


def show_sandbox(script: LoadedScript) -> None:
    """Show a script's sandbox on stderr, so that what the command prints can still be parsed."""
    if script.sandbox:
        terminal.remark(f"{script.path.name}: sandbox: {script.sandbox}")
    for function, sandbox in script.sandboxes.items():
        if sandbox is not script.sandbox:
            terminal.remark(f"{script.path.name}: sandbox of {function}: {sandbox}")
