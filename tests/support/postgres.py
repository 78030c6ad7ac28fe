"""A real PostgreSQL on loopback, in a temporary folder."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support import needs
from tests.support.servers import eventually


class Postgres:
    def __init__(self):
        found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
        self._pg_ctl = found or needs.missing("PostgreSQL")
        self._user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
        self._numbers = itertools.count(1)
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port = spare.getsockname()[1]

    def __enter__(self):
        if self._user:
            shutil.chown(self.folder, self._user)
        self._control("init", "-o", "--no-sync --auth=trust --username=test --encoding=UTF8 --no-locale")
        self.start()
        return self

    def __exit__(self, *_):
        self._control("stop", "-m", "immediate", check=False)
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c fsync=off"
        self._control("start", "-l", self.folder / "log", "-o", options)

    def stop(self):
        """As in a crash."""
        self._control("stop", "-m", "immediate")

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_database(self):
        """Its URL."""
        name, server = f"test{next(self._numbers)}", f"postgresql://test@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    @contextmanager
    def pooled(self, url):
        """The URL of a PgBouncer, in transaction mode, in front of a database."""
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        (settings := self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        )
        command = [needs.program("pgbouncer"), settings]
        with subprocess.Popen(command, user=self._user, stderr=subprocess.DEVNULL) as pooler:
            try:
                eventually(lambda: _is_listening(port))
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def _control(self, *words, check=True):
        command = [self._pg_ctl, "-s", "-D", self.folder / "data", *words]
        subprocess.run(command, check=check, user=self._user, cwd=self.folder, stdin=subprocess.DEVNULL)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
