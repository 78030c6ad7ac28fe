"""Background jobs: `python -m tests.benchmark.jobs`. Needs Linux, bash 5 and PostgreSQL."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import repeat, takewhile
from pathlib import Path

from tests.benchmark.driver import StdioServer
from tests.support.commands import MCPSH
from tests.support.postgres import Postgres
from tests.support.releases import RELEASE_0_2_0, install_release
from tests.support.servers import eventually

ROUNDS, IN_FLIGHT, WAITING = 5, 16, 64
SCRIPT = """tool_call() { echo done; }

# @background
tool_job() { echo done; }

# @background
# @concurrency 1
# @param gate string
tool_hold() { read -r <"$gate"; }
"""


def median_ms(server, tool, count):
    return statistics.median(server.run(repeat((tool, {}, "done"), count), 1))


def job_to_call(server):
    median_ms(server, "job", 1)  # which makes the store
    rounds = [(median_ms(server, "job", 40), median_ms(server, "call", 100)) for _ in range(ROUNDS)]
    job, call = map(statistics.median, zip(*rounds, strict=True))
    return f"a job {job:.2f} ms, a call {call:.2f} ms: {job / call:.1f} times"


def cost_of_waiting(server, folder):
    """The memory and the processor time that jobs add while they wait behind one that is blocked."""

    def hold():
        server.send("tools/call", {"name": "hold", "arguments": {"gate": str(gate)}})
        return server.receive()["result"]["_meta"]["mcpsh/job"]["id"]

    def seconds_used():
        return sum(sum(each.cpu_times()[:2]) for each in server.tree())

    os.mkfifo(gate := folder / "gate")
    ids = [hold()]
    time.sleep(1)
    before = server.pss_mb()
    ids += [hold() for _ in range(WAITING)]
    time.sleep(2)
    memory, used = server.pss_mb() - before, seconds_used()
    time.sleep(10)
    used = seconds_used() - used
    for id in reversed(ids):
        server.send("tools/call", {"name": "mcpsh_cancel", "arguments": {"id": id}})
        server.receive()
    return f"{memory:.1f} MB PSS, {used / 10:.3f} of a core"


def rate(server, seconds=5):
    started = time.perf_counter()
    calls = takewhile(lambda _: time.perf_counter() - started < seconds, repeat(("job", {}, "done")))
    jobs = len(server.run(calls, IN_FLIGHT))
    return jobs / (time.perf_counter() - started)


@contextmanager
def worker(script, url, log):
    with subprocess.Popen([MCPSH, "worker", script, "--store", url, "--log-file", log]) as process:
        try:
            eventually(lambda: log.exists() and "working" in log.read_text())
            yield
        finally:
            process.terminate()


def main(folder):
    (script := folder / "jobs.sh").write_text(SCRIPT)
    (folder / "release").mkdir()
    released = install_release(RELEASE_0_2_0, folder / "release")
    with (
        StdioServer([MCPSH, "serve", script, "--store", folder / "store"]) as server,
        StdioServer([released, "serve", script, "--store", folder / "old-store"]) as old,
    ):
        print("SQLite:", job_to_call(server))
        rounds = [(rate(server, 2), rate(old, 3)) for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"SQLite: {ours:.0f} jobs a second, and 0.2.0 {theirs:.1f}: {ours / theirs:.0f} times")
    flags = "--store", folder / "store", "--job-wait", "1ms", "--max-jobs", str(WAITING + 1)
    with StdioServer([MCPSH, "serve", script, *flags]) as server:
        print(f"SQLite, {WAITING} waiting jobs:", cost_of_waiting(server, folder))
    with ExitStack() as stack:
        url = stack.enter_context(Postgres()).new_database()
        stack.enter_context(worker(script, url, folder / "first.log"))
        server = stack.enter_context(StdioServer([MCPSH, "serve", script, "--store", url]))
        print("Postgres (fsync off), one worker:", job_to_call(server))
        print("Postgres (fsync off), one worker:", round(rate(server)), "jobs a second")
        stack.enter_context(worker(script, url, folder / "second.log"))
        rate(server, 1)  # the new worker is still connecting
        print("Postgres (fsync off), two workers:", round(rate(server)), "jobs a second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
