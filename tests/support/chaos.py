"""What the tests of failing jobs share: a script, a worker, and a way into each store from behind."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager, nullcontext

import psutil
import psycopg

from mcpsh.jobs.postgres import SILENT_SECONDS
from tests.support.servers import EVERY_CAPABILITY, PATIENCE, SECRET, Result, Server, Stdio, eventually, of_each

TAKES_TASKS = {**EVERY_CAPABILITY, "extensions": {"io.modelcontextprotocol/tasks": {}}}
FINAL = ("completed", "cancelled", "failed")
SCRIPT = f"""\
# @server jobs 1
# @env JOB_SECRET default={SECRET} secret  Must never be stored

# @param code string
# @background
tool_run() {{ eval "$code"; }}

# @param code string
# @background
# @idempotent
tool_again() {{ eval "$code"; }}

# @param code string
tool_now() {{ eval "$code"; }}
"""


def until_exists(file):
    return f"until [[ -e {file} ]]; do sleep 0.05; done"


class Worker(Server):
    def __init__(self, script, *flags, **options):
        as_worker = ["bash", "-c", 'exec "$0" worker "${@:2}"']
        super().__init__(script, *flags, revision=None, wrapper=as_worker, **options)

    def connect(self):
        self.logged(message="working")

    def disconnect(self):
        """It has no client."""

    def kill(self):
        self.expected_status = -signal.SIGKILL
        self.process.kill()
        self.process.wait()


class Tasks(Stdio):
    """A client that has the tasks extension."""

    def __init__(self, script, *flags, **options):
        super().__init__(script, *flags, capabilities=TAKES_TASKS, **options)

    def begin(self, code, tool="run"):
        task = self.run(code, tool)
        assert "taskId" in task, task
        return task["taskId"]

    def task(self, id):
        return self.result("tasks/get", taskId=id)

    def when(self, id, *statuses):
        return eventually(lambda: (task := self.task(id))["status"] in statuses and task)

    def outcome(self, id):
        task = self.when(id, *FINAL)
        assert task["status"] == "completed", task
        return Result(task["result"])

    def kill_host(self):
        self.host().kill()
        self.expected_status = 1
        self.process.wait(PATIENCE)
        assert (self.folder / "stderr").read_text() == "mcpsh: the server's process has died\n"
        (self.folder / "stderr").write_text("")

    def kill_everything(self):
        """As a reboot does."""
        self.expected_status = -signal.SIGKILL
        self.host().suspend()
        self.process.kill()
        eventually(lambda: not list(of_each(self.processes(), psutil.Process.kill)))
        for each in self.temporary.iterdir():
            shutil.rmtree(each)


class Backdoor:
    """To a store, which is a folder or a URL."""

    def __init__(self, place):
        self.place = place
        self.flags = ["--store", str(place)]
        self.is_postgres = isinstance(place, str)

    def worked_by(self, script, **options):
        """A worker, if this store needs one."""
        return Worker(script, *self.flags, **options) if self.is_postgres else nullcontext()

    @contextmanager
    def connected(self):
        if self.is_postgres:
            connection = psycopg.connect(self.place, autocommit=True)
        else:
            connection = sqlite3.connect(self.place / "jobs.db", timeout=30, isolation_level=None)
        with closing(connection):
            yield connection

    def sql(self, statement, *values):
        with self.connected() as connection:
            cursor = connection.execute(statement.replace("?", "%s") if self.is_postgres else statement, values)
            return cursor.fetchall() if cursor.description else []

    def records(self):
        return {id: json.loads(record) for id, record in self.sql("SELECT id, record FROM mcpsh_jobs")}

    def set_uptime(self, seconds):
        """A database that has just started gives no worker up. Call this before anything connects to it."""
        self.sql(f"""CREATE OR REPLACE FUNCTION public.pg_postmaster_start_time() RETURNS timestamptz
            AS $$ SELECT clock_timestamp() - interval '{seconds} s' $$ LANGUAGE sql""")
        self.sql(f"ALTER DATABASE {self.place.rpartition('/')[2]} SET search_path = public, pg_catalog")

    def age(self, silent_for=0):
        """Make the jobs that have had no report for so long look as if their workers were lost."""
        self.sql(
            """UPDATE mcpsh_jobs SET record = jsonb_set(record::jsonb, '{updated}',
                to_jsonb((record::jsonb->'updated')::float - ?))::text
            WHERE expires IS NULL AND record::jsonb->>'holder' IS NOT NULL
                AND extract(epoch FROM clock_timestamp()) - (record::jsonb->'updated')::float BETWEEN ? AND ?""",
            SILENT_SECONDS,
            silent_for,
            SILENT_SECONDS,
        )
