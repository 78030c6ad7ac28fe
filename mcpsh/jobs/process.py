"""Hands jobs to a separate process, for a server that is not detached itself, such as one inside a Python program.

That process is `mcpsh.cli.job_process`. It loads the same scripts with the same settings, and outlives the server.
"""

import asyncio
import json
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mcpsh.base.errors import McpshError
from mcpsh.base.waiting import in_thread
from mcpsh.calls.context import Services
from mcpsh.calls.failures import Failed
from mcpsh.config.resolving import Config
from mcpsh.jobs.record import Job, outdated
from mcpsh.jobs.store import Store


class JobProcess:
    """The server's line to the process. When it is closed, the process finishes its jobs and exits."""

    _line: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
    _lock: Path
    _versions: list[str]  # those that it can run

    def __init__(self, server: Services, config: Config) -> None:
        self._config = config._replace(settings=config.settings._replace(watch=False), warnings=(), trace=False)
        self._server = server
        self._turn = asyncio.Lock()

    async def run(self, job: Job, store: Store, write: Callable[[], Job]) -> Job:
        """Have `write` queue a job under the process's lock, and hand the job over. Raises McpshError or Failed."""
        async with self._turn:
            # It may have died, its lock goes if the store is deleted, and a reload may have changed the version.
            is_fit = self._line and not (self._line[0].at_eof() or self._line[1].is_closing()) and self._lock.exists()
            if not (is_fit and job.version in self._versions):
                await self.start()
            if not (self._line and job.version in self._versions):
                raise Failed(outdated(job)._replace(detail="the script was edited after the server loaded it"))
            job = await store.run(store.linked, job.id, write, self._lock)
            self._line[1].write(json.dumps(job).encode() + b"\n")
            return job

    def close(self) -> None:
        if self._line:
            self._line[1].close()

    async def start(self) -> None:
        """Start a process in place of the last one, and wait until it has loaded the scripts. Raises McpshError."""
        contents = [mount.script.content for mount in self._server.mounts]
        command = [sys.executable, "-P", "-X", "utf8", "-m", "mcpsh.cli.job_process"]
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        try:
            writer.write(pickle.dumps((self._config, contents)))  # not in argv: it holds secrets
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
        self.close()
        self._line, self._lock, self._versions = (reader, writer), Path(answer["lock"]), answer["versions"]
