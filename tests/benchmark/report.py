"""Measures each server in interleaved rounds, and prints the figures and the targets as Markdown."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.benchmark.driver import HttpServer, StdioServer, ms_since

SERVERS = Path(__file__).with_name("servers")
MCPSH = [str(Path(sys.executable).with_name("mcpsh")), "serve"]
PYTHON_SDK = [sys.executable, SERVERS / "peer_python_sdk.py"]
FLOOR = [sys.executable, SERVERS / "floor/host.py", SERVERS / "mcpsh_tools.sh"]
NAP = "nap", {}, "ok"
BIG = "big", {}, "".join(f"{n:099d}\n" for n in range(1, 10_001))
CALLS, BATCHES, STARTS = 400, 8, 3
FOR_A_MODEL = ["--audience", "model", "--max-output", "1m"]  # so that the large result comes whole
SIZES = {
    "argument, bytes": (1_000_000, lambda n: ("argument", {"text": "x" * n}, str(n))),
    "array, items": (10_000, lambda n: ("array", {"items": ["an item"] * n}, str(n))),
    "result, bytes": (1_000_000, lambda n: ("result", {"bytes": n}, "x" * n)),
}


def echoes(count):
    """All different, so that crossed replies are caught."""
    return (("echo", {"text": text}, text) for text in (f'héllo "wörld" {n}' for n in range(count)))


def measure_calls(kind, commands, samples):
    """The servers run side by side and take turns in small batches, so that other load falls on all of them alike."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(kind(command)) for name, command in commands.items()}
        for server in servers.values():
            server.run(echoes(1))
        for _ in range(BATCHES):
            for name, server in servers.items():
                samples[name]["call"] += server.run(echoes(CALLS // BATCHES))
        for name, server in servers.items():
            started = time.perf_counter()
            server.run(echoes(2 * CALLS), in_flight=16)
            samples[name]["calls a second"].append(2 * CALLS / ms_since(started) * 1000)


def measure_starts(commands, samples):
    for _ in range(STARTS):
        for name, command in commands.items():
            with StdioServer(command) as server:
                assert server.list_tools()
                samples[name]["first list"].append(ms_since(server.started))
                server.run(echoes(1))
                samples[name]["first result"].append(ms_since(server.started))


def measure_alone(command, samples):
    """Another Python would share this one's pages, and lower its PSS."""
    with StdioServer(command) as server:
        server.run(echoes(CALLS), in_flight=16)
        started = time.perf_counter()
        server.run([NAP] * 32, in_flight=32)
        samples["32 sleeps"].append(ms_since(started))
        samples["1 MB result"] += server.run([BIG] * 10)
        time.sleep(2)
        samples["idle PSS, MB"].append(server.pss_mb())
        before = server.wakeups()
        time.sleep(1)
        samples["idle wake-ups a second"].append(server.wakeups() - before)


def measure_large_script(script, samples):
    with StdioServer([*MCPSH, script]) as server:
        assert server.list_tools()
        samples["first list"].append(ms_since(server.started))
        server.run(echoes(1))
        samples["call"] += server.run(echoes(CALLS))


def measure_sizes(samples):
    with StdioServer([*MCPSH, SERVERS / "sizes.sh"]) as server:
        for _ in range(10):
            for name, (usual, call) in SIZES.items():
                samples[name] += server.run([call(usual)])


def write_large_script(folder, tools):
    """Ten lines a tool."""
    body = """
# Tool number {0}.
# @param name  string             Some text
# @param count integer default=1  A number
tool_filler_{0}() {{
  local line="$name {0}"
  if ((count > 1)); then line+=" again"; fi
  printf '%s\\n' "$line"
  return 0
}}
"""
    script = Path(folder, f"tools-{tools}.sh")
    script.write_text((SERVERS / "mcpsh_tools.sh").read_text() + "".join(map(body.format, range(tools - 3))))
    return script


def summarise(samples):
    figures = {name: statistics.median(values) for name, values in samples.items()}
    return figures | ({"call p99": statistics.quantiles(samples["call"], n=100)[-1]} if "call" in samples else {})


def size_rows():
    for name, (usual, call) in SIZES.items():
        for size in (usual, 10 * usual):
            with StdioServer([*MCPSH, SERVERS / "sizes.sh"]) as server:
                server.run([call(1)])
                yield f"{name}: {size:,}", statistics.median(server.run([call(size)] * 5)), server.peak_mb()


def at_most(name, ratio, limit):
    return name, ratio, f"at most {limit}", ratio <= limit


def at_least(name, ratio, limit):
    return name, ratio, f"at least {limit}", ratio >= limit


def target_rows(figures):
    ours, floor, python, typescript = (figures[name] for name in ("mcpsh", "The floor", "Python SDK", "TypeScript SDK"))
    rate, sizes = "calls a second", figures["mcpsh, large values"]
    for name, limit in (("call", 1.4), ("first result", 1.5)):
        yield at_most(f"{name}, to the floor", ours[name] / floor[name], limit)
    for name, limit in (("call p99", 0.5), ("32 sleeps", 1.1), ("1 MB result", 1.1)):
        yield at_most(f"{name}, to the better SDK", ours[name] / min(python[name], typescript[name]), limit)
    yield at_least(f"{rate}, to the better SDK", ours[rate] / max(python[rate], typescript[rate]), 3)
    yield at_most("1 MB argument, to a 1 MB result", sizes["argument, bytes"] / sizes["result, bytes"], 2.5)
    over_http = figures["mcpsh, HTTP"][rate] / figures["Python SDK, HTTP"][rate]
    yield at_least(f"HTTP {rate}, to the Python SDK", over_http, 2)
    yield at_most("idle PSS, to the Python SDK", ours["idle PSS, MB"] / python["idle PSS, MB"], 0.4)
    yield at_most("call with 1,000 tools, to 3 tools", figures["mcpsh, 1,000 tools"]["call"] / ours["call"], 1.5)
    large, larger = (
        figures[f"mcpsh, {count} tools"]["first list"] - ours["first list"] for count in ("1,000", "4,000")
    )
    yield at_most("added load time, 4,000 tools to 1,000", larger / large, 5)
    yield at_most("idle wake-ups a second", ours["idle wake-ups a second"], 0)


def print_table(headings, rows):
    def cell(value):
        if isinstance(value, bool):
            return "yes" if value else "NO"
        return value if isinstance(value, str) else f"{value:,.0f}" if value >= 10 or not value else f"{value:.2f}"

    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(cell, row)) + " |")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often to measure everything (5)")
    parser.add_argument("--beside", metavar="MCPSH", help="the executable of another version, to measure as well")
    options = parser.parse_args()
    tools = SERVERS / "mcpsh_tools.sh"
    stdio = {
        "mcpsh": [*MCPSH, tools],
        "mcpsh, for a model": [*MCPSH, tools, *FOR_A_MODEL],
        "The floor": FLOOR,
        "Python SDK": PYTHON_SDK,
        "TypeScript SDK": ["node", SERVERS / "peer_typescript_sdk.mjs"],
    }
    http = {"mcpsh, HTTP": [*MCPSH, tools, "--http"], "Python SDK, HTTP": PYTHON_SDK}
    if options.beside:
        stdio["the other mcpsh"] = [options.beside, "serve", tools]
        http["the other mcpsh, HTTP"] = [options.beside, "serve", tools, "--http"]
    samples = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(options.rounds):
            print(f"round {turn + 1} of {options.rounds}", file=sys.stderr)
            measure_starts(stdio, samples)
            measure_calls(StdioServer, stdio, samples)
            measure_calls(HttpServer, http, samples)
            for name, command in stdio.items():
                measure_alone(command, samples[name])
            for count in (1000, 4000):
                measure_large_script(write_large_script(folder, count), samples[f"mcpsh, {count:,} tools"])
            measure_sizes(samples["mcpsh, large values"])
    figures = {name: summarise(each) for name, each in samples.items()}
    columns = [
        "first list",
        "first result",
        "call",
        "call p99",
        "calls a second",
        "32 sleeps",
        "1 MB result",
        "idle PSS, MB",
    ]
    rows = ([name, *(each.get(column, "") for column in columns)] for name, each in figures.items() if "call" in each)
    print_table(["Server", *columns], rows)
    targets = list(target_rows(figures))
    print_table(["Measure", "Result", "Target", "Met"], targets)
    print_table(["Size", "call", "host's peak RSS, MB"], size_rows())
    return not all(met for *_, met in targets)


if __name__ == "__main__":
    sys.exit(main())
