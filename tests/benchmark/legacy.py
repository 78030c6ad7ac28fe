"""Measures a legacy server three ways: directly, through its own main loop, and under plain bash.

Run it as `python -m tests.benchmark.legacy CORE`, where CORE is the newest mcpserver_core.sh of the old SDK.
"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.benchmark.driver import StdioServer
from tests.benchmark.report import FLOOR, MCPSH, SERVERS, echoes, measure_starts, print_table, summarise

ROUNDS, BATCHES = 2, 10
SERVER = """\
MCP_CONFIG_FILE=${0%/*}/config.json MCP_TOOLS_LIST_FILE=${0%/*}/tools.json
source "${0%/*}/mcpserver_core.sh"
tool_echo() { local text=${1#*:\\"}; text=${text%\\"*}; printf %s "${text//\\\\/}"; }
run_mcp_server
"""


def install(folder, core):
    folder.mkdir()
    (folder / "mcpserver_core.sh").write_bytes(core)
    (folder / "config.json").write_text("{}")
    (folder / "tools.json").write_text(json.dumps({"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]}))
    (folder / "server.sh").write_text(SERVER)
    return folder / "server.sh"


def main():
    core, samples = Path(sys.argv[1]).read_bytes(), defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as name:
        upstream, edited = install(Path(name, "upstream"), core), install(Path(name, "edited"), core + b"# edited\n")
        commands = {
            "The floor": FLOOR,
            "A tagged script": [*MCPSH, SERVERS / "mcpsh_tools.sh"],
            "Upstream's core": [*MCPSH, upstream],
            "An edited core": [*MCPSH, edited],
            "The same, under plain bash": ["bash", edited],
        }
        for _ in range(ROUNDS):
            measure_starts(commands, samples)
            with ExitStack() as stack:
                servers = {name: stack.enter_context(StdioServer(command)) for name, command in commands.items()}
                for _ in range(BATCHES):
                    for name, server in servers.items():
                        is_slow = name in list(commands)[3:]
                        samples[name]["call"] += server.run(echoes(2 if is_slow else 50))
    figures = {name: summarise(each) for name, each in samples.items()}
    rows = ([name, each["first result"], each["call"]] for name, each in figures.items())
    print_table(["Server", "Start to the first result, ms", "Median call, ms"], rows)


if __name__ == "__main__":
    main()
