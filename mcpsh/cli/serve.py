"""`mcpsh serve` and `mcpsh worker`.

Their imports come late, so that `serve` can start bash first and let the script load meanwhile.
"""

import importlib
import logging
import os
import signal
import sys

import click

from mcpsh.base import __version__
from mcpsh.base.errors import McpshError
from mcpsh.cli import front, options
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.config.settings import NEED_HTTP, flag
from mcpsh.loading.starting import StartedScript, seems_to_have_jobs, start_script


@click.command("serve", cls=options.ByTopic)
@options.scripts_argument
@options.configured(is_serving=True)
def serve_command(config: Config) -> None:
    """Serve the scripts as one MCP server, over stdio or HTTP.

    No option is needed. Each is also read from MCPSH_<NAME>, such as MCPSH_MAX_OUTPUT, and then from a .toml file
    that is given in place of the scripts.
    """
    settings = config.settings
    for name in NEED_HTTP if not settings.http else ():
        if getattr(settings, name):
            raise McpshError(f"{flag(name)} does nothing over stdio", "Add --http, such as --http 8000.")
    is_detached = detach_for_jobs(config)
    # These settings can still stop the start, and then none of the script's code may have run.
    may_start_early = not (settings.http or settings.audit_log or settings.store)
    started = [_start_early(script, config) for script in config.scripts] if may_start_early else []
    if may_start_early:
        _import_asyncio_without_tls()

    from mcpsh.cli import running
    from mcpsh.server.server import McpServer
    from mcpsh.transports import stdio

    if settings.http:
        from mcpsh.transports import http_listener

        listener = http_listener.listen(settings, has_token="token" in config.secrets)
    else:
        if os.isatty(0):
            click.echo("mcpsh: waiting for an MCP client on stdin. To try a tool yourself, use `mcpsh call`.", err=True)
        wire = stdio.take_wire()
    server = McpServer(config, is_detached)

    async def serve(signals: running.Signals) -> None:
        running.outlive_front(server, signals)
        async with server.running(started=started, is_serving=True):
            tools = len(server.listed_for(server.owner, "tools"))
            server.log.write(logging.INFO, "serving", server=server.registry.name, tools=tools, mcpsh=__version__)
            signals.is_handled = True
            if settings.http:
                await http_listener.serve(server, listener, signals.stop, signals.hurry)
            else:
                await stdio.serve(server, wire, signals.stop)

    with running.logging_to(server.log, settings, "info"):
        running.run(serve)


def detach_for_jobs(config: Config) -> bool:
    """Detach from whoever started us if there will be jobs to run on this machine. Return whether we did."""
    if isinstance(config.settings.store, str) or not any(seems_to_have_jobs(each, config) for each in config.scripts):
        return False
    front.detach()
    return True


def _import_asyncio_without_tls() -> None:
    """Keep asyncio from loading OpenSSL, which takes a twentieth of the start. A library that needs it still can."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        importlib.import_module("asyncio")
        del sys.modules["ssl"]


def _start_early(script: ScriptConfig, config: Config) -> StartedScript | None:
    """Start a script's bash before there is an event loop. If we exit meanwhile, its watchdog cleans up."""
    for number in front.SIGNALS:  # bash must not inherit one as ignored
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        return start_script(script, config)
    except McpshError:
        return None  # nothing has run. The load tries again, and reports the errors of all scripts together


@click.command("worker", cls=options.ByTopic)
@options.scripts_argument
@options.configured(also=["drain", "state_key_file"])
def worker_command(config: Config) -> None:
    """Run background jobs from a Postgres store.

    On TERM it takes no more jobs, and gives those that are running the --drain time.
    """
    from mcpsh.cli import running
    from mcpsh.server.server import McpServer

    if not isinstance(config.settings.store, str):
        fix = "Give it --store postgresql://…, or MCPSH_STORE. On one machine, jobs need no worker."
        raise McpshError("a worker needs a Postgres store", fix)
    server = McpServer(config)
    if server.audit:
        server.audit.open()

    async def work(signals: running.Signals) -> None:
        async with server.running():
            if not server.has_jobs_for(server.owner):
                raise McpshError("there is no @background tool to work for", "Tag the tools that take long.")
            from mcpsh.server.worker import Worker

            signals.is_handled = True
            await Worker(server, signals.stop, signals.hurry).work()

    # These would report each lost connection, and each job that outlives their loop. We say what matters.
    for name in ("procrastinate", "psycopg"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with running.logging_to(server.log, config.settings, "info"):
        running.run(work)
