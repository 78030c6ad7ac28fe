# shellcheck disable=SC2154  # the host sets MCP_CALL_TMPDIR
# Runs a legacy server's hooks around a tool. `mcpsh migrate` copies these functions into a port.

# NAME ARGUMENTS: ends the call unless mcp_before_tool_call returns 0.
# What it prints is shown only then. The variables and the directory that it sets reach the tool.
mcp_hook_ask() {
  local mcp_hook_options mcp_hook_status=0
  declare -F mcp_before_tool_call >/dev/null || return 0
  mcp_hook_options=$(set +o; shopt -p || :)
  mcp_hook_said=$MCP_CALL_TMPDIR/.hook
  exec 58>&1 59>&2
  trap '[[ -z $mcp_hook_said ]] || mcp_hook_refuse 1' EXIT
  mcp_before_tool_call "$@" >|"$mcp_hook_said.out" 2>|"$mcp_hook_said.err" || mcp_hook_status=$?
  eval "$mcp_hook_options"
  [[ $mcp_hook_status == 0 ]] || mcp_hook_refuse "$mcp_hook_status"
  mcp_hook_said=
  exec 58>&- 59>&-
}

mcp_hook_refuse() {
  command -p cat "$mcp_hook_said.out" >&58
  command -p cat "$mcp_hook_said.err" >&59
  mcp_hook_said=
  exit "$1"
}

# FUNCTION ARGUMENTS: runs the tool in the background, so that a cancellation reaches FUNCTION_cancel at once.
mcp_hook_watch() {
  declare -F "$1_cancel" >/dev/null || return 0
  mcp_hook_tool=$1 mcp_hook_arguments=$2
  trap 'trap : TERM; "${mcp_hook_tool}_cancel" "$mcp_hook_arguments" >/dev/null; wait; exit 143' TERM
  (trap : TERM; trap - TERM; "$1" "$2") & # or bash 3.2 could skip the tool's EXIT trap
  wait "$!"
  exit
}
