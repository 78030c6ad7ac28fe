"""Shows that ten times the input takes at most about ten times as long, and that no request waits for another.

Run it as `python -m tests.benchmark.scaling`. It prints a Markdown table, and exits 1 on a miss.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmark.driver import StdioServer, ms_since
from tests.benchmark.report import echoes, print_table, write_large_script

ECHO = '# @param text string\ntool_echo() { printf %s "$text"; }\n'
ROUNDS = 3  # the best counts, as noise only ever adds
MAX_GROWTH = 12
MAX_LOOP_RATIO = 2
LONGEST_WAIT_MS = 100


class Client(StdioServer):
    def notify(self, method, params):
        self._outgoing += json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode() + b"\n"
        self._flush()


class Bench:
    def __init__(self, mcpsh, folder):
        self.mcpsh = mcpsh
        self.folder = Path(folder)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
        return path

    def serve(self, script, *flags):
        return Client([self.mcpsh, "serve", script, *flags])

    def first_list(self, script):
        with self.serve(script) as server:
            assert server.list_tools()
            return ms_since(server.started)

    def sourced_files(self, count):
        for file in range(count):
            tools = (f'# Tool {file}.{n}.\n# @param a string\ntool_t{file}_{n}() {{ echo "$a"; }}\n' for n in range(5))
            self.write(f"parts-{count}/{file:03}.sh", "\n".join(tools))
        return self.first_list(
            self.write("files.sh", f'for f in "$MCP_SCRIPT_DIR"/parts-{count}/*; do source "$f"; done')
        )

    def _with_secrets(self, count):
        tags = "".join(f"# @env KEY_{n} default=k{n}-{7919 * n:x}/fake+value secret\n" for n in range(count))
        return self.write("secrets.sh", f"{tags}\ntool_big() {{ seq 1000000 1125000; }}\n")

    def secrets_start(self, count):
        return self.first_list(self._with_secrets(count))

    def secrets_result(self, count):
        with self.serve(self._with_secrets(count)) as server:
            return min(server.run([("big", {}, "\n".join(map(str, range(1_000_000, 1_125_001))))] * 3))

    def check(self, count):
        tags = "".join(f"# @param p{n} string  Number {n}\n" for n in range(count))
        uses = "".join(f'  echo "$p{n}"\n' for n in range(count))
        return run([self.mcpsh, "check", self.write("check.sh", f"# Wide.\n{tags}tool_wide() {{\n{uses}}}\n")])

    def _with_loop(self, rounds):
        return self.write("loop.sh", f"for ((i = 0; i < {rounds}; i++)); do\n  sum=$((sum + i))\ndone\n{ECHO}")

    def loop_in_bash(self, rounds):
        return run(["bash", self._with_loop(rounds)])

    def loop_in_mcpsh(self, rounds):
        """From inside the script, as the start's own noise is larger than the loop."""
        script = self._with_loop(rounds)
        took = self.folder / "took"
        script.write_text(f"TIMEFORMAT=%R\n{{ time {{\n{script.read_text()}}}; }} 2>{took}\n")
        self.first_list(script)
        return float(took.read_text()) * 1000

    def wait_during_cancellations(self):
        tools = 'tool_leave() { sleep 300 & }\ntool_hang() { touch "$MCP_SCRIPT_DIR/$MCP_CALL_ID.hangs"; sleep 300; }\n'
        log = self.folder / "cancel.log"
        with self.serve(self.write("cancel.sh", tools + ECHO), "--log-file", log) as server:
            server.run([("leave", {}, "")] * 400, in_flight=30)
            ids = [server.send("tools/call", {"name": "hang", "arguments": {}}) for _ in range(30)]
            while len(list(self.folder.glob("*.hangs"))) < len(ids):
                server.run(echoes(1))
            for id in ids:
                server.notify("notifications/cancelled", {"requestId": id})
            return longest_wait(server, until=lambda: log.read_text().count("cancelled") >= len(ids))

    def wait_during_reload(self):
        script = write_large_script(self.folder, 4000)
        log = self.folder / "reload.log"
        with self.serve(script, "--watch", "--log-file", log) as server:
            server.run(echoes(10))
            with script.open("a") as file:
                file.write("\ntool_added() { :; }\n")
            return longest_wait(server, until=lambda: "reloaded" in log.read_text())


def run(command):
    started = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return ms_since(started)


def longest_wait(server, until):
    """Of calls made one after another, until a moment after the condition holds."""
    longest, deadline = 0, time.monotonic() + 120
    while not until():
        assert time.monotonic() < deadline, "waited in vain"
        longest = max(longest, *server.run(echoes(20)))
    return max(longest, *server.run(echoes(200)))


def best(measure, *arguments):
    return min(measure(*arguments) for _ in range(ROUNDS))


def rows(bench):
    for name, measure, count in (
        ("first list, {} sourced files", bench.sourced_files, 50),
        ("first list, {} secrets", bench.secrets_start, 30),
        ("1 MB result, {} secrets", bench.secrets_result, 30),
        ("`check`, {} parameters", bench.check, 100),
    ):
        small, large = best(measure, count), best(measure, 10 * count)
        target = f"at most {MAX_GROWTH} times"
        yield name.format(f"{count} and {10 * count:,}"), small, large, target, large <= MAX_GROWTH * small
    own, ours = best(bench.loop_in_bash, 30_000), best(bench.loop_in_mcpsh, 30_000)
    target = f"at most {MAX_LOOP_RATIO} times"
    yield "a top-level loop of 30,000 rounds, in bash and in mcpsh", own, ours, target, ours <= MAX_LOOP_RATIO * own
    for name, measure in (
        ("30 cancellations beside 400 background jobs", bench.wait_during_cancellations),
        ("a reload of 4,000 tools", bench.wait_during_reload),
    ):
        longest = measure()
        yield f"longest call during {name}", "", longest, f"at most {LONGEST_WAIT_MS}", longest <= LONGEST_WAIT_MS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mcpsh", default=str(Path(sys.executable).with_name("mcpsh")), help="the one to measure")
    with tempfile.TemporaryDirectory() as folder:
        table = list(rows(Bench(parser.parse_args().mcpsh, folder)))
    print_table(["Measure", "ms", "ms", "Target", "Met"], table)
    return not all(met for *_, met in table)


if __name__ == "__main__":
    sys.exit(main())
