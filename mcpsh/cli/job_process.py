"""The process that runs the jobs of a server that is not detached itself. `mcpsh.jobs.process` starts it.

Its stdin is a socket. It reads its config there, answers with one line of JSON, and then reads a line for each job.
"""

import asyncio
import json
import pickle
import socket
from contextlib import suppress

from mcpsh.base.errors import McpshError
from mcpsh.cli import front, running
from mcpsh.jobs.local import LocalStore
from mcpsh.jobs.record import Job
from mcpsh.jobs.versions import version_of
from mcpsh.server.server import McpServer


def main() -> None:
    line = socket.socket(fileno=0)
    with line.makefile("rb") as stream:
        config, contents = pickle.load(stream)
    front.detach(own=0)
    front.release(0, config.settings.audit_log, config.settings.log_file)
    server = McpServer(config, is_detached=True)

    async def serve(signals: running.Signals) -> None:
        reader, writer = await asyncio.open_connection(sock=line)

        def end() -> None:
            server.end_jobs()
            writer.close()

        signals.on_direct_signal, signals.is_handled = end, True
        try:
            async with server.running(contents):
                jobs, tools = server.jobs, {version_of(tool): tool for tool in server.jobs.tools()}
                assert isinstance(jobs.store, LocalStore)
                writer.write(json.dumps({"lock": str(jobs.store.own_lock()), "versions": [*tools]}).encode() + b"\n")
                with suppress(ConnectionError):
                    async for fields in reader:
                        job = Job(*json.loads(fields))
                        jobs.runner.run(job, tools[job.version])
        except McpshError as error:
            writer.write(json.dumps({"error": str(error)}).encode() + b"\n")
        finally:
            writer.close()

    with running.logging_to(server.log, config.settings, None):
        running.run(serve)


if __name__ == "__main__":
    main()
