"""Jobs while servers and workers are killed and frozen at random, the script is edited, and Postgres crashes.

Two sites, with different code and variables, share the script's path and the store.

TEST_JOBS=1000 makes it a long run, TEST_SEED gives another one, and `pytest -s` shows its figures.
"""

import os
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPException

import psutil
import psycopg
import pytest

from tests.support.chaos import FINAL, SCRIPT, TAKES_TASKS, Backdoor, Tasks, Worker
from tests.support.commands import mcpsh
from tests.support.postgres import Postgres
from tests.support.servers import PATIENCE, Http, eventually

JOBS = int(os.environ.get("TEST_JOBS", 30))
SEED = int(os.environ.get("TEST_SEED", 1))
UNFINISHED = 12  # at a time
JOBS_PER_BLOW = 3
JOBS_PER_CRASH = 200
SITES = ("staging", "production")
SOURCING = SCRIPT.replace("# @env", "# @env TARGET\n# @env") + 'source "$MCP_SCRIPT_DIR/lib.sh"\n'

pytestmark = pytest.mark.timeout(300 + 3 * JOBS)


class Chaos:
    """A client hands jobs in from one thread, and blows fall from another."""

    def __init__(self, script, store, postgres):
        self.script, self.store, self.postgres = script, store, postgres
        self.starts = script.with_name("starts")
        self.accepted = {}  # by its id, each job's number
        self.seen = {}  # the first final state of each
        self.blows = Counter()
        self.everyone = []
        self.thaws = []
        self.random = random.Random(SEED)
        self.is_over = threading.Event()

    def __enter__(self):
        self.servers = list(map(self.new_server, SITES))
        self.workers = list(map(self.new_worker, SITES)) if self.postgres else []
        return self

    def __exit__(self, *_):
        for thaw in self.thaws:
            thaw.join()
        for each in self.everyone:
            each.process.kill()
            each.process.communicate()
        for process in self.left():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for each in self.everyone:
            shutil.rmtree(each.folder, ignore_errors=True)

    def edit(self, site):
        self.script.with_name("lib.sh").write_text(f"code_of() {{ echo {site}; }}\n")

    def new_server(self, site):
        self.edit(site)
        flags = *self.store.flags, "--max-jobs", str(UNFINISHED)
        return self.started(Http(self.script, *flags, capabilities=TAKES_TASKS, env={"TARGET": site}))

    def new_worker(self, site):
        self.edit(site)
        return self.started(Worker(self.script, *self.store.flags, env={"TARGET": site}))

    def started(self, each):
        self.everyone.append(each)
        each.connect()
        return each

    def left(self):
        """What has inherited the TMPDIR of a server or a worker, or names it as a watchdog does."""
        folders = [str(each.temporary) for each in self.everyone]
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = " ".join([process.environ().get("TMPDIR", ""), *process.cmdline()])
                found += [process] * any(folder in words for folder in folders)
        return found

    def ask(self, server, method, **params):
        """None if the server died."""
        with suppress(OSError, HTTPException, ValueError):
            name = {"Mcp-Name": params.get("taskId", params.get("name"))}
            reply = server.http(server.message(method, **params), name)[2]
            return reply.get("result") if isinstance(reply, dict) else None

    def hand_in(self):
        """A number is never sent twice, as a call that got no reply may have become a job."""
        dice, number, deadline = random.Random(SEED), 0, time.monotonic() + 2 * PATIENCE
        while len(self.accepted) < JOBS and not self.is_over.is_set():
            assert time.monotonic() < deadline, "no job gets in"
            eventually(lambda: len(self.accepted) <= (self.blows.total() + 1) * JOBS_PER_BLOW)
            number += 1
            tool, index = dice.choice(["run", "run", "again"]), dice.randrange(2)
            server, site = self.servers[index], SITES[index]
            code = f"echo {tool} {number} $MCP_CALL_ID {site} $TARGET $(code_of) >>{self.starts}; echo begun; "
            code += f"sleep {2 * dice.random():.2f}; echo {number}"
            reply = self.ask(server, "tools/call", name=tool, arguments={"code": code}) or {}
            if id := reply.get("taskId"):
                self.accepted[id], deadline = number, time.monotonic() + 2 * PATIENCE
                if dice.random() < 0.1:
                    self.ask(server, "tasks/cancel", taskId=dice.choice(list(self.accepted)[-UNFINISHED:]))
            else:
                self.look()
                time.sleep(0.2)

    def look(self):
        for id in [id for id in self.accepted if id not in self.seen]:
            task = self.ask(random.choice(self.servers), "tasks/get", taskId=id)
            if task and task["status"] in FINAL:
                self.seen[id] = task
        return len(self.seen) == len(self.accepted)

    def strike(self):
        kinds = ["kill a server", "freeze a server", "edit a script", "list a store"]
        kinds += 2 * ["kill a worker", "freeze a worker"] if self.postgres else 2 * ["kill a front"]
        deck = []
        while not self.is_over.wait(0.05):
            if self.postgres and len(self.accepted) >= 5 + JOBS_PER_CRASH * self.blows["crash Postgres"]:
                self.postgres.stop()
                self.postgres.start()
                self.blows["crash Postgres"] += 1
            elif self.blows.total() * JOBS_PER_BLOW < len(self.accepted):
                deck = deck or self.random.sample(kinds, len(kinds))
                kind = deck.pop()
                self.deal(*kind.split(" a "))
                self.blows[kind] += 1

    def deal(self, harm, victim):
        if harm == "edit":
            return self.edit(self.random.choice([*SITES, "neither", "a syntax error ("]))
        if harm == "list":
            return mcpsh("jobs", self.script, *self.store.flags, env={"TARGET": "neither"})
        group = self.workers if victim == "worker" else self.servers
        index = self.random.randrange(len(group))
        process = group[index].host() if victim == "server" else psutil.Process(group[index].process.pid)
        if harm == "freeze":
            process.suspend()
            self.thaws.append(
                threading.Timer(self.random.uniform(0.1, 6 if victim == "worker" else 1.5), thaw, [process])
            )
            return self.thaws[-1].start()
        process.kill()
        group[index] = (self.new_worker if victim == "worker" else self.new_server)(SITES[index])
        return None

    def age(self):
        """Three seconds of silence are enough here. A live worker that is so slow is given up too, which must be safe."""
        while self.postgres and not self.is_over.wait(0.5):
            with suppress(psycopg.OperationalError):
                self.store.age(silent_for=3)


def thaw(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_each_job_ends_once_and_starts_at_most_once(kind, write, tmp_path):
    began = time.monotonic()
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if kind == "postgres" else None
        store = Backdoor(postgres.new_database() if postgres else tmp_path / "store")
        if postgres:
            store.set_uptime(3600)
        chaos = stack.enter_context(Chaos(write(SOURCING), store, postgres))
        with ThreadPoolExecutor() as threads:
            helpers = [threads.submit(chaos.strike), threads.submit(chaos.age)]
            try:
                chaos.hand_in()
                eventually(lambda: time.sleep(0.2) or chaos.look())
            finally:
                chaos.is_over.set()
            for helper in helpers:
                helper.result()

        chaos.edit("neither")
        with Tasks(chaos.script, *store.flags) as witness:
            # With those that were stored though their server died before it could say so.
            final = {id: witness.when(id, *FINAL) for id in store.records()}
        for each in (*chaos.servers, *chaos.workers):
            each.process.terminate()
        assert not any(each.process.wait(PATIENCE) for each in (*chaos.servers, *chaos.workers))
        eventually(lambda: not chaos.left())
        records = store.records()
        faults = [line for each in chaos.everyone for line in each.log() if line["level"] == "ERROR"]
        said = {(each.folder / "stderr").read_text() for each in chaos.everyone}
        assert not faults and said <= {"", "mcpsh: the server's process has died\n"}

    lines = [line.split() for line in chaos.starts.read_text().splitlines()]
    starts = Counter(id for _, _, id, *_ in lines)
    assert all(accepted_at == target == code for *_, accepted_at, target, code in lines)
    assert len(chaos.accepted) == JOBS and set(starts) <= set(records)
    assert max(Counter(number for tool, number, *_ in lines if tool == "run").values()) == 1
    for id, number in chaos.accepted.items():
        assert final[id] == chaos.seen[id]
        assert starts[id] <= records[id]["tries"]
        if final[id]["status"] == "completed":
            assert final[id]["result"]["content"][0]["text"] == f"begun\n{number}"
        elif "never started" in final[id].get("error", {}).get("message", ""):
            assert not starts[id]
    outcomes = Counter(final[id]["status"] for id in chaos.accepted)
    assert outcomes["completed"]
    print(
        f"\n{kind}: {JOBS} jobs in {time.monotonic() - began:.0f} s: {dict(outcomes)}, {len(records) - JOBS} more stored "
        f"without a reply, {sum(count > 1 for count in starts.values())} idempotent ones rerun; {dict(chaos.blows)}"
    )
