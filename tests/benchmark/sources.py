"""Measures a large Makefile beside a large script, and a task's call beside running it by hand.

Run it as `python -m tests.benchmark.sources`. It prints Markdown tables, and exits 1 on a miss.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.benchmark.driver import StdioServer, ms_since
from tests.benchmark.report import print_table, write_large_script
from tests.support.commands import MCPSH

TARGETS, STARTS, CALLS = 500, 11, 40
MAX_START_RATIO, MAX_EXTRA_CALL_MS = 1.5, 20
TARGET = ".PHONY: task-{0}\ntask-{0}: ## Task number {0}\n\t@echo one {0}\n\t@echo $(NAME) two\n\n"
# Each source, its file, that file's text and the command that runs its task by hand
SOURCES = [
    ("Makefile", "Makefile", "hello: ## Greet\n\t@echo hello\n", ["make", "hello"]),
    ("justfile", "justfile", "hello:\n  @echo hello\n", ["just", "hello"]),
    ("package.json", "package.json", '{"scripts": {"hello": "echo hello"}}', ["npm", "run", "hello"]),
    ("scripts", "scripts/hello", "#!/bin/sh\necho hello\n", ["scripts/hello"]),
]


def starts(folder):
    """The servers take turns, so that other load falls on all of them alike."""
    paths = {"A script": write_large_script(folder, TARGETS)}
    for name, tag in (("A Makefile", ""), ("A Makefile, with a parameter for each target", "# @param NAME word Who\n")):
        paths[name] = Path(folder, f"{len(paths)}.mk")
        paths[name].write_text("".join(tag + TARGET.format(number) for number in range(TARGETS)))
    times = {name: [] for name in paths}
    for _ in range(STARTS):
        for name, path in paths.items():
            with StdioServer([MCPSH, "serve", path]) as server:
                assert len(server.list_tools()) >= TARGETS
                times[name].append(ms_since(server.started))
    return [(name, median(each), median(each) / median(times["A script"])) for name, each in times.items()]


def calls(folder, source, file, content, command):
    Path(folder, file).parent.mkdir(exist_ok=True)
    Path(folder, file).write_text(content)
    Path(folder, file).chmod(0o755)
    by_hand, served = [], []
    with StdioServer([MCPSH, "serve", Path(folder, source)]) as server:
        for _ in range(CALLS):
            started = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            by_hand.append(ms_since(started))
            served += server.run([("hello", {}, "hello")])
    return source, median(by_hand), median(served), median(served) - median(by_hand)


def main():
    with tempfile.TemporaryDirectory() as folder:
        # No job goes into the user's store, and npm neither reads their settings nor looks for an update.
        os.environ |= {"XDG_STATE_HOME": folder, "HOME": folder, "npm_config_update_notifier": "false"}
        start_rows = starts(folder)
        call_rows = [calls(folder, *each) for each in SOURCES if "/" in each[3][0] or shutil.which(each[3][0])]
    print_table([f"With {TARGETS} tools", "Start to the first list, ms", "Times the script"], start_rows)
    print_table(["Source", "By hand, ms", "Median call, ms", "Longer by, ms"], call_rows)
    sys.exit(
        any(row[2] > MAX_START_RATIO for row in start_rows) or any(row[3] > MAX_EXTRA_CALL_MS for row in call_rows)
    )


if __name__ == "__main__":
    main()
