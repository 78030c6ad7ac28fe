"""Hands jobs to a separate process, for a server that is not detached itself, such as one inside a Python program.

That process is `mcpsh.cli.job_process`. It loads the same scripts with the same settings, and outlives the server.
"""

import asyncio
import json
import pickle
import socket
import subprocess
import sys
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from mcpsh.base.errors import McpshError
from mcpsh.base.waiting import in_thread
from mcpsh.config.resolving import Config
from mcpsh.jobs.record import Job
from mcpsh.loading.script import LoadedScript

_MAX_LINE_BYTES = 2**24


class JobProcess(NamedTuple):
    """The server's line to the process. When it is closed, the process finishes its jobs and exits."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    lock_name: str
    versions: Collection[str]  # those that it can run

    def can_run(self, version: str) -> bool:
        return version in self.versions and not (self.reader.at_eof() or self.writer.is_closing())

    def send(self, job: Job) -> None:
        self.writer.write(json.dumps(job).encode() + b"\n")


async def start_job_process(config: Config, scripts: list[LoadedScript]) -> JobProcess:
    """Start the process, and wait until it has loaded the scripts. Raises McpshError."""
    config = config._replace(settings=config.settings._replace(watch=False), warnings=(), trace=False)
    command = [sys.executable, "-P", "-X", "utf8", "-m", "mcpsh.cli.job_process"]
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_LINE_BYTES)
    try:
        writer.write(pickle.dumps((config, [script.content for script in scripts])))  # not in argv: it holds secrets
        with theirs:
            await in_thread(partial(subprocess.run, command, stdin=theirs, start_new_session=True))
        answer = json.loads(await reader.readline() or '{"error": "it exited"}')
        if "error" in answer:
            raise OSError(answer["error"])
    except BaseException as error:
        writer.close()
        if isinstance(error, OSError):
            raise McpshError(f"cannot start the process that runs jobs: {error}") from None
        raise
    return JobProcess(reader, writer, answer["lock"], set(answer["versions"]))
