#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# The server that the official suite expects for the tasks extension. Its names are fixed by the suite.
# @server conformance-tasks 1.0.0
# @requires ps
set -euo pipefail

# Greet someone, at once.
# @param name string  Whom
tool_greet() { echo "Hello, $name!"; }

# Take some time.
# @background
# @param seconds number min=0  How long
# @param label?  string        What to call the work
tool_slow_compute() {
  sleep "$seconds"
  echo "Computed ${label:-it}."
}

# Fail after a second.
# @background required
tool_failing_job() {
  sleep 1
  echo "This job fails on purpose."
  return 1
}

# Kill the shell that waits for this job, so that nobody can learn how it ends.
# @background
tool_protocol_error_job() {
  local own
  own=$(exec sh -c 'echo "$PPID"')
  kill -KILL "$(($(ps -o ppid= -p "$own")))"
}

# Ask inside the task. Nothing is deleted.
# @background
# @param filename string  Which file
tool_confirm_delete() {
  mcp_ask confirm "Delete $filename?" boolean
  echo "Delete $filename: $confirm"
}

# Ask two things at once inside the task.
# @background
tool_multi_input() {
  local form='{"message": "%s", "requestedSchema": {"type": "object", "properties": {"%s": {"type": "%s"}}}}'
  # shellcheck disable=SC2059
  mcp_request name elicitation/create "$(printf "$form" "What is your name?" name string)" \
    confirm elicitation/create "$(printf "$form" "Go on?" confirm boolean)"
  printf '%s\n' "$name" "$confirm"
}

# Ask before the task exists.
# @background required
# @ask name string  What is your name?
tool_test_tool_with_task() { echo "Hello, $name!"; }
