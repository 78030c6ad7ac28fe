"""Measures what a sandbox adds to a call and to a start, beside bubblewrap started for each call.

Run it as `python -m tests.benchmark.sandbox`. It prints a Markdown table, and exits 1 on a miss.
"""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.benchmark.driver import StdioServer, ms_since
from tests.benchmark.report import echoes, print_table
from tests.support.commands import MCPSH

ROUNDS, CALLS, BATCH = 11, 200, 10
MAX_CALL_RATIO, MAX_EXTRA_START_MS = 1.1, 150
ECHO = 'printf %s "$text"'
WRAPPED = f"bwrap --ro-bind / / --dev /dev --unshare-all {ECHO}"
SERVERS = {
    "No sandbox": ("", ECHO),
    "`@sandbox`": ("# @sandbox", ECHO),
    "`@sandbox net=HOST`": ("# @sandbox net=localhost", ECHO),
    **({"bubblewrap for each call": ("", WRAPPED)} if shutil.which("bwrap") else {}),
}


def measure(folder):
    """The servers take turns in small batches, so that other load falls on all of them alike."""
    starts, calls = {name: [] for name in SERVERS}, {name: [] for name in SERVERS}
    for _ in range(ROUNDS):
        with ExitStack() as stack:
            running = {}
            for number, (name, (header, body)) in enumerate(SERVERS.items()):
                script = Path(folder, f"{number}.sh")
                script.write_text(f"{header}\n\n# @param text string\ntool_echo() {{ {body}; }}\n")
                server = running[name] = stack.enter_context(StdioServer([MCPSH, "serve", script]))
                server.run(echoes(1))
                starts[name].append(ms_since(server.started))
            for _ in range(CALLS // BATCH):
                for name, server in running.items():
                    calls[name] += server.run(echoes(BATCH))
    return [(name, median(calls[name]), median(starts[name])) for name in SERVERS]


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(folder)
    _, plain_call, plain_start = rows[0]
    rows = [(name, call, call / plain_call, start, start - plain_start) for name, call, start in rows]
    print_table(["Server", "Median call, ms", "Times plain", "Start to first result, ms", "Longer by, ms"], rows)
    sys.exit(any(row[2] > MAX_CALL_RATIO or row[4] > MAX_EXTRA_START_MS for row in rows if "@sandbox" in row[0]))


if __name__ == "__main__":
    main()
