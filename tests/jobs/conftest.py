import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import chaos
from tests.support.commands import MCPSH, mcpsh
from tests.support.needs import ROOT
from tests.support.postgres import Postgres
from tests.support.servers import EVERY_CAPABILITY, PATIENCE, Stdio, eventually

SCRIPT = ROOT / "tests/fixtures/jobs.sh"
TAKES_TASKS = EVERY_CAPABILITY | {"extensions": {"io.modelcontextprotocol/tasks": {}}}


class Site(NamedTuple):
    """One store, with whatever runs its jobs, and the folder in which they run."""

    store: str
    folder: Path

    @property
    def flags(self):
        return "--store", self.store, "--cwd", self.folder

    def serve(self, *flags, transport=Stdio, takes_tasks=False, **options):
        # A server that lingers for its jobs has TMPDIR, by which the test would wait for it.
        options = {"capabilities": TAKES_TASKS} | options if takes_tasks else options
        return transport(SCRIPT, *self.flags, *flags, env={"TMPDIR": self.folder}, **options)

    def run(self, command, *words, **options):
        return mcpsh(command, SCRIPT, *words, *self.flags, **options)

    def pid_of(self, name):
        """Once the job is in `hold NAME`."""
        file = self.folder / f"{name}.pid"
        return int(eventually(lambda: file.exists() and file.read_text()))

    def release(self, name):
        (self.folder / f"{name}.go").touch()


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def script(write):
    return write(chaos.SCRIPT)


@pytest.fixture
def folder(tmp_path):
    return chaos.Backdoor(tmp_path / "store")


@pytest.fixture
def database(postgres):
    return chaos.Backdoor(postgres.new_database())


@pytest.fixture(params=["folder", "database"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        site = Site(str(folder / "store"), folder)
        if request.param == "postgres":
            site = Site(stack.enter_context(Postgres()).new_database(), folder)
            worker = subprocess.Popen([MCPSH, "worker", SCRIPT, *site.flags, "--drain", "1", "--log-level", "error"])
            stack.callback(worker.wait, PATIENCE)
            stack.callback(worker.terminate)
        yield site
        for held in folder.glob("*.pid"):
            site.release(held.stem)
