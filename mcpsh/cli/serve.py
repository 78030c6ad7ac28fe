"""`mcpsh serve`

`mcpsh worker`
"""

import logging
import os
from collections.abc import Awaitable, Callable

import click

from mcpsh.base import __version__
from mcpsh.base.errors import McpshError
from mcpsh.cli import options, running
from mcpsh.cli.running import logging_to
from mcpsh.config.resolving import Config
from mcpsh.config.settings import NEED_HTTP, flag
from mcpsh.server.server import Server
from mcpsh.transports import stdio

Transport = Callable[[Server, running.Signals], Awaitable[None]]


@click.command("serve", cls=options.ByTopic)
@options.scripts_argument
@options.configured(is_serving=True)
def serve_command(config: Config) -> None:
    """Serve the scripts as one MCP server, over stdio or HTTP.

    No option is needed. Each is also read from MCPSH_<NAME>, such as MCPSH_MAX_OUTPUT, and then from a .toml file
    that is given in place of the scripts.
    """
    for name in NEED_HTTP if not config.settings.http else ():
        if getattr(config.settings, name):
            raise McpshError(f"{flag(name)} does nothing over stdio", "Add --http, such as --http 8000.")
    transport = _over_http(config) if config.settings.http else _over_stdio()
    server = Server(config)

    async def serve(signals: running.Signals) -> None:
        async with server.running(is_serving=True):
            tools = len(server.listed_for(server.owner, "tools"))
            server.log.write(logging.INFO, "serving", server=server.registry.name, tools=tools, mcpsh=__version__)
            signals.is_handled = True
            await transport(server, signals)

    with logging_to(server.log, config.settings, "info"):
        running.run(serve)


def _over_stdio() -> Transport:
    if os.isatty(0):
        click.echo("mcpsh: waiting for an MCP client on stdin. To try a tool yourself, use `mcpsh call`.", err=True)
    wire = stdio.take_wire()
    return lambda server, signals: stdio.serve(server, wire, signals.stop)


def _over_http(config: Config) -> Transport:
    from mcpsh.transports import http_listener

    listener = http_listener.listen(config.settings, has_token="token" in config.secrets)
    return lambda server, signals: http_listener.serve(server, listener, signals.stop, signals.hurry)


@click.command("worker", cls=options.ByTopic)
@options.scripts_argument
@options.configured(also=["drain"])
def worker_command(config: Config) -> None:
    """Run background jobs from a Postgres store.

    On TERM it takes no more jobs, and gives those that are running the --drain time.
    """
    if not isinstance(config.settings.store, str):
        fix = "Give it --store postgresql://…, or MCPSH_STORE. On one machine, jobs need no worker."
        raise McpshError("a worker needs a Postgres store", fix)
    server = Server(config)
    if server.audit:
        server.audit.open()

    async def work(signals: running.Signals) -> None:
        async with server.running():
            if not server.has_jobs_for(server.owner):
                raise McpshError("there is no @background tool to work for", "Tag the tools that take long.")
            from mcpsh.server.worker import Worker

            signals.is_handled = True
            await Worker(server, signals.stop, signals.hurry).work()

    # They would report each lost connection, and each job that outlives their loop. We say what matters.
    for name in ("procrastinate", "psycopg"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with logging_to(server.log, config.settings, "info"):
        running.run(work)
