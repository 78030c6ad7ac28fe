"""Legacy servers in the manner of those seen in the wild. Each is a set of files, and what `probe` answers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import Stdio

# The wire side of a core of our own. It reads compact requests with `_meta` last, which saves the time of jq.
PROTOCOL = r"""
parse() {
  local request='"id":([0-9]+),"method":"([^"]*)"' call='"name":"([^"]*)","arguments":(.*),"_meta"'
  id= method= name= arguments=
  [[ $1 =~ $request ]] || return 0
  id=${BASH_REMATCH[1]} method=${BASH_REMATCH[2]}
  [[ ! $1 =~ $call ]] || name=${BASH_REMATCH[1]} arguments=${BASH_REMATCH[2]}
}
respond() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$(tr -d '\r\n')"; }
respond_with_text() {
  local text=$(printf '%s\n' "$1" | sed 's/[\\"]/\\&/g; $!s/$/\\n/')
  respond <<<"{\"content\":[{\"type\":\"text\",\"text\":\"$text\"}],\"isError\":${2:-false}}"
}
refuse() { printf '{"jsonrpc":"2.0","id":%s,"error":{"code":-32000,"message":"%s"}}\n' "$id" "${1:-refused}"; }
"""
LOOP = """\
handle_tools_call() {
  local reply failed=false
  reply=$(trap - ERR; tool_$1 "$2") || failed=true
  respond_with_text "$reply" $failed
}
run_mcp_server() {
  local line id method name arguments
  while read -r line; do
    parse "$line"
    case $method in
      tools/list) respond <"$MCP_TOOLS_LIST_FILE" ;;
      tools/call) handle_tools_call "$name" "$arguments" ;;
    esac
  done
}
"""
# Like upstream's core, it has a log, and finds its files through two variables.
CORE = f"""\
#!/bin/bash
SCRIPT_DIR=$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)
MCP_CONFIG_FILE=${{MCP_CONFIG_FILE:-$SCRIPT_DIR/default/config.json}}
MCP_TOOLS_LIST_FILE=${{MCP_TOOLS_LIST_FILE:-$SCRIPT_DIR/default/tools.json}}
MCP_LOG_FILE=${{MCP_LOG_FILE:-$SCRIPT_DIR/old.log}}

log() {{ echo "$1 $2" >>"$MCP_LOG_FILE"; }}
read_json_file() {{ tr -d '\\n' <"$1"; }}
{PROTOCOL}{LOOP}"""
CORE_0_1 = 'SCRIPT_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n' + PROTOCOL
CORE_0_1 += LOOP.replace("$MCP_TOOLS_LIST_FILE", "$SCRIPT_DIR/assets/tools_list.json")
CONFIG = json.dumps(
    {
        "protocolVersion": "0.1.0",
        "serverInfo": {"name": "Old Server", "version": "0.2"},
        "instructions": "Be brief.",
        "ttlMs": 5,
    }
)
SEATS = {
    "type": "object",
    "properties": {"seats": {"type": "integer", "minimum": 1, "description": "How many"}},
    "required": ["seats"],
}
TOOLS = json.dumps(
    {
        "tools": [
            {"name": "probe", "description": "Probe it.", "parameters": {}},
            {"name": "book", "description": "Book.\nTwo lines.", "inputSchema": SEATS},
        ]
    },
    indent=1,
)
PATHS = (
    'HERE=$(dirname "${BASH_SOURCE[0]}")\nMCP_CONFIG_FILE="$HERE/config.json"\nMCP_TOOLS_LIST_FILE="$HERE/tools.json"\n'
)
SOURCE = 'source "$HERE/mcpserver_core.sh"\n'
OTHERS = """\
# Tool: book seats
tool_book() {
  echo "token=abc123" >&2
  if [[ $1 == *13* ]]; then
    printf 'Unlucky.\\nPick another number.\\n'
    return 1
  fi
  echo "booked $1"
}

tool_drop_everything() { echo "must never be callable"; }
"""
RUN = 'run_mcp_server "$@"\n'


def probe(body):
    return f"tool_probe() {{ {body}; }}\n"


OK = probe("echo ok")
COMMON = {"app/mcpserver_core.sh": CORE, "app/config.json": CONFIG, "app/tools.json": TOOLS}

SERVERS = {
    "plain": ({"app/server.sh": "#!/bin/bash\n" + PATHS + SOURCE + OTHERS + OK + RUN}, "ok"),
    "core in a sibling folder": (
        {
            "sdk/core.sh": CORE,
            "app/server.sh": PATHS
            + '. "$HERE/../sdk/core.sh"\n'
            + OTHERS
            + probe('log INFO hi; tail -n 1 "$MCP_LOG_FILE"; basename "$SCRIPT_DIR"')
            + RUN,
        },
        "INFO hi\nsdk",
    ),
    "rewritten core": (
        {
            "app/rpc.bash": 'extra() { echo "from the fork"; }'
            + PROTOCOL
            + LOOP.replace('"$2")', '"$2" 2>&1)').replace("run_mcp_server()", "function run_mcp_server"),
            "app/server.sh": PATHS
            + 'source "$HERE/rpc.bash"\n'
            + OTHERS.replace('echo "token=abc123" >&2', ":")
            + probe("extra; echo merged >&2")
            + RUN,
        },
        "from the fork\nmerged",
    ),
    "core in the same file": ({"app/server.sh": PATHS + CORE + OTHERS + OK + RUN}, "ok"),
    "core sourced last, inside if": (
        {
            "app/server.sh": PATHS
            + OTHERS
            + OK
            + 'if source "$HERE/mcpserver_core.sh"; then\n  '
            + RUN
            + 'else\n  echo "no core" >&2\n  exit 1\nfi\n'
        },
        "ok",
    ),
    "main guard": (
        {
            "app/server.sh": PATHS
            + SOURCE
            + OTHERS
            + probe("echo $STATE")
            + 'main() {\n  STATE=ready\n  run_mcp_server "$@"\n  STATE=over\n}\nif [[ "${BASH_SOURCE[0]}" == "$0" ]]; then\n  main "$@"\n  exit $?\nfi\n'
        },
        "ready",
    ),
    "a choice of transport": (
        {
            "app/http.sh": "run_mcp_http_server() { echo listening; }\n",
            "app/server.sh": PATHS
            + SOURCE
            + 'source "$HERE/http.sh"\n'
            + OTHERS
            + OK
            + 'case "${1:-}" in\n--http) shift; run_mcp_http_server "$@" ;;\n*) run_mcp_server "$@" ;;\nesac\n',
        },
        "ok",
    ),
    "strict mode with traps": (
        {
            "app/server.sh": "set -Eeuo pipefail\ntrap 'echo ERR; exit 70' ERR\ntrap 'echo bye' EXIT\n"
            + PATHS
            + SOURCE
            + OTHERS
            + probe('local n=0; ((n++)); false; echo "n=$n"')
            + RUN
            + "echo after\nexit 0\n"
        },
        "n=1",
    ),
    "associative arrays": (
        {
            "app/prices.sh": "declare -A PRICE=([tea]=2)\n",
            "app/server.sh": PATHS
            + SOURCE
            + 'source "$HERE/prices.sh"\nPRICE[cake]=5\n'
            + OTHERS
            + probe('echo "${PRICE[tea]} ${PRICE[cake]}"')
            + RUN,
        },
        "2 5",
    ),
    "tools in lib": (
        {
            "app/lib/a.sh": "#!/bin/bash\n" + OTHERS,
            "app/lib/b.sh": 'LIB=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n' + probe('basename "$LIB"'),
            "app/server.sh": PATHS + SOURCE + 'for file in "$HERE"/lib/*.sh; do\n  source "$file"\ndone\n' + RUN,
        },
        "lib",
    ),
    "chatter at start-up": (
        {"app/server.sh": 'echo "Starting…"\n' + PATHS + SOURCE + OTHERS + OK + "echo Ready\n" + RUN},
        "ok",
    ),
    "relative paths": (
        {
            "app/server.sh": 'cd "$(dirname "$0")"\nMCP_CONFIG_FILE=config.json\nexport MCP_TOOLS_LIST_FILE=./tools.json\nsource ./mcpserver_core.sh\n'
            + OTHERS
            + probe('read_json_file "$MCP_CONFIG_FILE" | grep -o "Be brief"; grep -c Probe "$MCP_TOOLS_LIST_FILE"')
            + RUN
        },
        "Be brief\n1",
    ),
    "version 0.1": (
        {
            "app/mcpserver_core.sh": CORE_0_1,
            "app/assets/mcpserverconfig.json": CONFIG,
            "app/assets/tools_list.json": TOOLS,
            "app/server.sh": 'source "$(dirname "${BASH_SOURCE[0]}")/mcpserver_core.sh"\n' + OTHERS + OK + RUN,
        },
        "ok",
    ),
    "no core": ({"app/server.sh": PATHS + OTHERS + OK}, "ok"),
    "nothing legacy in the entry script": (
        {
            "app/all.sh": PATHS + SOURCE + "start() { run_mcp_server; }\n",
            "app/server.sh": 'source "${0%/*}/all.sh"\n' + OTHERS + OK + '[[ $0 == "$BASH_SOURCE" ]] && start\n',
        },
        "ok",
    ),
    "a global with a parameter's name": (
        {"app/server.sh": PATHS + SOURCE + "seats=80\n" + OTHERS + probe("echo $seats") + RUN},
        "80",
    ),
    "saved on Windows": (
        {
            "app/tools.json": TOOLS.replace("\n", "\r\n"),
            "app/config.json": CONFIG.encode("utf-16"),
            "app/server.sh": (PATHS + SOURCE + OTHERS + OK + '[[ ${BASH_SOURCE[0]} == "$0" ]] && ' + RUN).replace(
                "\n", "\r\n"
            ),
        },
        "ok",
    ),
    "comments that look like tags": (
        {"app/server.sh": "# @timeout whenever\n\n" + PATHS + SOURCE + OTHERS + "# @param $1 the JSON\n" + OK + RUN},
        "ok",
    ),
}


def install(write, name="plain", **changed):
    """Write a server's files, and return its entry script."""
    paths = {
        path: write(content, path)
        for path, content in (COMMON | SERVERS[name][0] | {f"app/{k}": v for k, v in changed.items()}).items()
    }
    return paths["app/server.sh"]


def upstream(commit):
    """The text of one of the old SDK's own cores, which are not in this repository."""
    if not (folder := os.environ.get("TEST_LEGACY_CORES")):
        pytest.skip("set TEST_LEGACY_CORES to a folder of the old SDK's cores, as COMMIT.sh")
    return Path(folder, f"{commit}.sh").read_bytes()


def skip_if_too_old(name, bash="bash"):
    if name == "associative arrays" and subprocess.run([bash, "-c", "declare -A a"], capture_output=True).returncode:
        pytest.skip("this bash has no associative arrays")


def answers(script, revision, *flags):
    with Stdio(script, *flags, revision=revision, cwd="/") as server:
        tools = [
            (tool["name"], tool["description"], tool["inputSchema"]["properties"])
            for tool in server.result("tools/list")["tools"]
        ]
        return {
            "tools": tools,
            "probe": server.call("probe").text,
            "booked": server.call("book", seats="2").text,
            "refused": server.call("book", seats=13).texts,
            "invalid": server.call("book", seats=0).texts[0],
            "unlisted": server.error("tools/call", name="drop_everything")["code"],
        }


def expected(name):
    return {
        "tools": [("probe", "Probe it.", {}), ("book", "Book.\nTwo lines.", SEATS["properties"])],
        "probe": SERVERS[name][1],
        "booked": 'booked {"seats":2}',
        "refused": ["Unlucky.\nPick another number."],
        "invalid": "Invalid input: book. seats: got 0, expected an integer, at least 1. Correct this and call book again.",
        "unlisted": -32602,
    }
