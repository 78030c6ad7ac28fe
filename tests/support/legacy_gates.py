"""A legacy server that works with its own core, with slots where a gate can stand."""

import json
import os
import subprocess

from tests.support.legacy_servers import PROTOCOL
from tests.support.servers import Stdio

TOOLS = ("look", "drop")
CALLS = [("look", {}), ("look", {"force": True}), ("drop", {})]

_CORE = """\
log() {{ :; }}
{core}
handle_tools_list() {{
  {listing}
}}
handle_tools_call() {{
  local name=$1 arguments=$2 reply failed=false
  if ! [[ $name =~ ^[a-zA-Z0-9_]+$ ]] || ! type "tool_$name" &>/dev/null; then refuse; return; fi
  {call}
  {dispatch}
  {answer}
}}
process_request() {{
  {request}
  case $method in
    tools/list) handle_tools_list ;;
    tools/call) handle_tools_call "$name" "$arguments" ;;
  esac
}}
run_mcp_server() {{
  {startup}
  while read -r line; do
    parse "$line"
    {loop}
    process_request
  done
  {shutdown}
}}
"""
_SERVER = """\
here=$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)
MCP_CONFIG_FILE=$here/config.json
MCP_TOOLS_LIST_FILE=$here/tools.json
source "$here/mcpserver_core.sh"
{drop}
{between}
tool_look() {{ echo "look $1" >>"$RAN"; echo "looked${{MARK-}}"; }}
{server}
{run}
"""
DROP = 'tool_drop() { echo "drop $1" >>"$RAN"; echo dropped; }'
_PLAIN = {
    **dict.fromkeys(("core", "call", "request", "startup", "loop", "shutdown", "between", "server"), ""),
    "listing": 'respond <"$MCP_TOOLS_LIST_FILE"',
    "dispatch": 'reply=$("tool_$name" "$arguments") || failed=true',
    "answer": 'respond_with_text "$reply" $failed',
    "drop": DROP,
    "run": 'run_mcp_server "$@"',
}
ASKS_HOOK = """if declare -F mcp_before_tool_call >/dev/null; then
    mcp_before_tool_call "$name" "$arguments" >"$here/said" || { respond_with_text "$(<"$here/said")" true; return; }
  fi"""
WRAP = 'eval "old_$(declare -f handle_tools_call)"\n'


def install(write, folder="app", **slots):
    write(json.dumps({"tools": [{"name": name, "description": name} for name in TOOLS]}), f"{folder}/tools.json")
    write('{"tools": []}', f"{folder}/none.json")
    write("{}", f"{folder}/config.json")
    write("drop\n", f"{folder}/denied.txt")
    write(slots.get("more", ""), f"{folder}/more.sh")
    write(PROTOCOL + _CORE.format_map(_PLAIN | slots), f"{folder}/mcpserver_core.sh")
    return write(_SERVER.format_map(_PLAIN | slots), f"{folder}/server.sh")


def _ran(script, run):
    record = script.with_name("ran")
    record.write_text("")
    run({"RAN": str(record)})
    return set(record.read_text().splitlines())


def ran_in_bash(script, **env):
    """The calls that reach their tool when the server runs on its own core, from a client that heeds the list."""
    requests = [("tools/list", {}), *(("tools/call", {"name": name, "arguments": given}) for name, given in CALLS)]
    lines = ({"id": 1, "method": method, "params": {**params, "_meta": {}}} for method, params in requests)
    stdin = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    said = []

    def run(more):
        options = {"env": os.environ | env | more, "capture_output": True, "text": True, "timeout": 60}
        said.append(subprocess.run(["bash", script], input=stdin, **options).stdout)

    return {call for call in _ran(script, run) if f'"name": "{call.split()[0]}"' in said[0]}


def ran_in_mcpsh(script, *flags, **env):
    def run(more):
        with Stdio(script, *flags, env=env | more) as server:
            for name, arguments in CALLS:
                server.reply(server.start_call(name, **arguments))

    return _ran(script, run)
