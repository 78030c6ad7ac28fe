"""Measures each server in interleaved rounds, and prints the figures and the targets as Markdown."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from tests.benchmark.driver import HttpServer, StdioServer, ms_since

SERVERS = Path(__file__).with_name("servers")
MCPSH = [str(Path(sys.executable).with_name("mcpsh")), "serve"]
PYTHON_SDK = [sys.executable, SERVERS / "peer_python_sdk.py"]
FLOOR = [sys.executable, SERVERS / "floor/host.py", SERVERS / "mcpsh_tools.sh"]
NAP = "nap", {}, "ok"
BIG = "big", {}, "".join(f"{n:099d}\n" for n in range(1, 10_001))
CALLS = 400
FOR_A_MODEL = ["--audience", "model", "--max-output", "1m"]  # so that the large result comes whole
SIZES = {
    "argument, bytes": (1_000_000, lambda n: ("argument", {"text": "x" * n}, str(n))),
    "array, items": (10_000, lambda n: ("array", {"items": ["an item"] * n}, str(n))),
    "result, bytes": (1_000_000, lambda n: ("result", {"bytes": n}, "x" * n)),
}


def echoes(count):
    """All different, so that crossed replies are caught."""
    return (("echo", {"text": text}, text) for text in (f'héllo "wörld" {n}' for n in range(count)))


def measure_calls(server, samples):
    samples["call"] += server.run(echoes(CALLS))
    started = time.perf_counter()
    server.run(echoes(2 * CALLS), in_flight=16)
    samples["calls a second"].append(2 * CALLS / ms_since(started) * 1000)


def measure_stdio(command, samples):
    with StdioServer(command) as server:
        assert server.list_tools()
        samples["first list"].append(ms_since(server.started))
        server.run(echoes(1))
        samples["first result"].append(ms_since(server.started))
        measure_calls(server, samples)
        started = time.perf_counter()
        server.run([NAP] * 32, in_flight=32)
        samples["32 sleeps"].append(ms_since(started))
        samples["1 MB result"] += server.run([BIG] * 10)
        time.sleep(2)
        samples["idle PSS, MB"].append(server.pss_mb())
        before = server.wakeups()
        time.sleep(1)
        samples["idle wake-ups a second"].append(server.wakeups() - before)


def measure_http(command, samples):
    with HttpServer(command) as server:
        server.run(echoes(1))
        measure_calls(server, samples)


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
    parser.add_argument("--rounds", type=int, default=5, help="fresh starts of each server (5)")
    parser.add_argument("--beside", metavar="MCPSH", help="the executable of another version, to measure as well")
    options = parser.parse_args()
    rounds = options.rounds
    with tempfile.TemporaryDirectory() as folder:
        subjects = {
            "mcpsh": partial(measure_stdio, [*MCPSH, SERVERS / "mcpsh_tools.sh"]),
            "mcpsh, for a model": partial(measure_stdio, [*MCPSH, SERVERS / "mcpsh_tools.sh", *FOR_A_MODEL]),
            "The floor": partial(measure_stdio, FLOOR),
            "Python SDK": partial(measure_stdio, PYTHON_SDK),
            "TypeScript SDK": partial(measure_stdio, ["node", SERVERS / "peer_typescript_sdk.mjs"]),
            "mcpsh, 1,000 tools": partial(measure_large_script, write_large_script(folder, 1000)),
            "mcpsh, 4,000 tools": partial(measure_large_script, write_large_script(folder, 4000)),
            "mcpsh, HTTP": partial(measure_http, [*MCPSH, SERVERS / "mcpsh_tools.sh", "--http"]),
            "Python SDK, HTTP": partial(measure_http, PYTHON_SDK),
            "mcpsh, large values": measure_sizes,
        }
        if options.beside:
            other = [options.beside, "serve", SERVERS / "mcpsh_tools.sh"]
            subjects["the other mcpsh"] = partial(measure_stdio, other)
            subjects["the other mcpsh, HTTP"] = partial(measure_http, [*other, "--http"])
        samples = {name: defaultdict(list) for name in subjects}
        names = list(subjects)
        for turn in range(rounds):
            print(f"round {turn + 1} of {rounds}", file=sys.stderr)
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                subjects[name](samples[name])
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
