# shellcheck disable=SC2154  # runtime.bash sets the variables that say which call this is
# The helpers that scripts call. They pass their arguments to the host, which checks them and builds
# all JSON. Each hides its own stderr, so that a trace shows the helper and not its insides.

__mcpsh_sent=0
__mcpsh_capabilities=
__mcpsh_questions=() __mcpsh_answers=() __mcpsh_statuses=()

__mcpsh_find_pid() {
  # shellcheck disable=SC2016  # sh expands it; BASHPID is new in 4.0
  __mcpsh_pid=${BASHPID:-$(exec /bin/sh -c 'echo $PPID')}
}

# Every helper calls this first, while $? and PIPESTATUS still tell how the commands that fed it ended.
__mcpsh_next_message() {
  builtin printf -v __mcpsh_entry '%s ' "$?" ${PIPESTATUS[@]+"${PIPESTATUS[@]}"}
  __mcpsh_find_pid
  __mcpsh_sent=$((__mcpsh_sent + 1))
  __mcpsh_message=$__mcpsh_pid-$__mcpsh_sent
}

# Send a message to the host, as a file that one short line announces: pipes keep only short writes whole
# when several processes write at once. The file names the helper, and the line that called it.
__mcpsh_post() {
  builtin printf '%s\0' "${FUNCNAME[1]}" "${BASH_SOURCE[2]-}" "${BASH_LINENO[1]}" "$__mcpsh_entry" "$@" \
    >|"$__mcpsh_folder/message-$__mcpsh_message" || __mcpsh_message=lost
  builtin printf 'message %s %s\n' "$__mcpsh_call" "$__mcpsh_message" >&57
}

# Copy stdin to the message's attachment. One byte past 16 MiB is enough for the host to refuse it.
__mcpsh_copy_attachment() {
  __mcpsh_will_leave "attachment-$__mcpsh_message" # if the copy is cut short
  builtin command -p head -c 16777217 >|"$__mcpsh_folder/attachment-$__mcpsh_message"
}

# End the call's other shells, before an `exit`. A subshell cannot make its parents exit, so it kills
# them with a signal that scripts leave alone; bash still runs EXIT traps. It outlives the worker, so
# that even a parent that survives the signal keeps waiting for it and never runs its next command.
__mcpsh_stop_parents() {
  if [[ -n $__mcpsh_worker && $__mcpsh_pid != "$__mcpsh_worker" ]]; then
    builtin trap '' VTALRM
    builtin printf 'stopping %s 0\n' "$__mcpsh_call" >&57
    builtin kill -VTALRM -- "-$__mcpsh_worker" || builtin :
    # Bash 3.2 acts on the signal only once a command substitution has ended, though before it uses it.
    ((BASH_VERSINFO[0] >= 4)) || builtin return 0
    while builtin kill -0 "$__mcpsh_worker"; do
      builtin command -p sleep 1 || builtin :
      # Bash 4.4 sleeps through a signal that comes just before it reads our output. A second one leaves
      # its EXIT trap alone, but would cut short that of 5.2.
      ((BASH_VERSINFO[0] > 4)) || builtin kill -VTALRM "$__mcpsh_worker" || builtin :
    done
  fi
}

# Find an answer to exactly this question that this run has not used yet. A file says which those are,
# because a subshell may have used one.
__mcpsh_find_answer() {
  builtin local __mcpsh_used __mcpsh_file
  __mcpsh_used='' __mcpsh_file=$__mcpsh_folder/call-$__mcpsh_call.answered
  [[ ! -e $__mcpsh_file ]] || __mcpsh_used=$(<"$__mcpsh_file")
  builtin printf -v __mcpsh_question '%s\n' "$@"
  for ((__mcpsh_found = 0; __mcpsh_found < ${#__mcpsh_questions[@]}; __mcpsh_found++)); do
    [[ $__mcpsh_used != *"($__mcpsh_found)"* ]] || builtin continue
    if builtin test "${__mcpsh_questions[__mcpsh_found]}" = "$__mcpsh_question"; then # [[ obeys nocasematch
      __mcpsh_will_leave "call-$__mcpsh_call.answered"
      (builtin umask 077 && builtin printf '(%s)' "$__mcpsh_found" >>"$__mcpsh_file")
      builtin return 0
    fi
  done
  builtin return 1
}

# Set the variable NAME, which the host has checked, to the answer. A variable declared with -i would
# evaluate the answer as arithmetic, so it gets only digits.
__mcpsh_assign_answer() {
  builtin eval "$1=1+1"
  if [[ ${!1} == 2 && ${__mcpsh_answers[__mcpsh_found]#-} == *[!0-9]* ]]; then
    builtin eval "$1=0"
    builtin return 1
  fi
  builtin eval "$1=\${__mcpsh_answers[__mcpsh_found]}"
  builtin return "${__mcpsh_statuses[__mcpsh_found]}"
}

# Define every helper to pass its arguments on. Those that do more are defined again below.
__mcpsh_helpers='mcp_ask mcp_attach mcp_fail mcp_link mcp_log mcp_message mcp_notify mcp_progress mcp_request'
__mcpsh_helpers+=' mcp_rows mcp_secret mcp_set mcp_supports'
for __mcpsh_name in $__mcpsh_helpers; do
  eval "$__mcpsh_name"'() { __mcpsh_next_message; __mcpsh_post "$@"; } 2>/dev/null'
done

mcp_supports() { [[ " $__mcpsh_capabilities " == *" ${1-?} "* ]]; } 2>/dev/null

# Output takes another way to the host, and could overtake the message. So wait until the host has taken that.
mcp_secret() {
  __mcpsh_next_message
  __mcpsh_post "$@"
  [[ $__mcpsh_message != lost ]] || { __mcpsh_stop_parents; builtin exit 1; }
  while [[ -e $__mcpsh_folder/message-$__mcpsh_message ]]; do builtin command -p sleep 0.001 || builtin :; done
} 2>/dev/null

# The DEBUG trap has found that secret settings have changed: ALL_JOINED VALUE… LAST_WORD. "$_" keeps its value.
__mcpsh_on_new_secrets() { __mcpsh_secrets=$1; mcp_secret "${@:2:$#-2}"; }

# Only the shell that runs a pipeline learns how its commands ended. So mcp_rows signals the worker, whose trap runs
# just after the pipeline. A subshell has no such trap, and ignores that signal.
mcp_rows() {
  __mcpsh_next_message
  __mcpsh_copy_attachment || __mcpsh_message=lost
  __mcpsh_post "$@"
  [[ -z $__mcpsh_worker || $__mcpsh_pid == "$__mcpsh_worker" ]] || builtin kill -URG "$__mcpsh_worker" || builtin :
} 2>/dev/null

__mcpsh_after_pipeline() { __mcpsh_next_message; __mcpsh_post; __mcpsh_was_signalled=yes; } 2>/dev/null

# That signal would end a `wait` for a pipeline in the background too early. Before 5.0, `builtin wait` lets no trap run.
__mcpsh_wait() {
  builtin unset -f wait
  until __mcpsh_was_signalled='' __mcpsh_waited=0; wait "$@"; do
    __mcpsh_waited=$?
    [[ -n $__mcpsh_was_signalled && $__mcpsh_waited -gt 128 ]] || builtin break
  done
  __mcpsh_replace_wait
  builtin return "$__mcpsh_waited"
}

# shellcheck disable=SC2317,SC2329  # the script calls it
__mcpsh_replace_wait() { function wait { __mcpsh_wait "$@"; }; }

# The ERR trap of a script that uses `set -e`: COMMAND LAST_WORD. Passing "$_" last keeps its value.
__mcpsh_on_error() {
  __mcpsh_next_message
  [[ ! -o errexit ]] || __mcpsh_post "$1"
} 2>/dev/null

# Those that end the call exit outside the redirection, so that an EXIT trap keeps its stderr.
mcp_fail() {
  { __mcpsh_next_message; __mcpsh_post "$@"; __mcpsh_stop_parents; } 2>/dev/null
  builtin exit 1
}

mcp_attach() {
  {
    __mcpsh_next_message
    if [[ ! -d ${1-} ]] && __mcpsh_copy_attachment <"${1-}"; then
      __mcpsh_post copied "$@"
      builtin return 0
    fi
    __mcpsh_post unreadable "$@"
    __mcpsh_stop_parents
  } 2>/dev/null
  builtin exit 1
}

mcp_ask() {
  {
    if __mcpsh_find_answer mcp_ask "$@"; then
      __mcpsh_assign_answer "$1" || builtin return 1
      builtin return 0
    fi
    __mcpsh_next_message; __mcpsh_post "$@"; __mcpsh_stop_parents
  } 2>/dev/null
  builtin exit 1
}

mcp_request() {
  {
    builtin local __mcpsh_open __mcpsh_refused
    __mcpsh_open=() __mcpsh_refused=0
    (($#)) || builtin set -- ''
    while (($#)); do
      if __mcpsh_find_answer mcp_request "$1" "${2-}" "${3-}"; then
        __mcpsh_assign_answer "$1" || __mcpsh_refused=1
      else
        __mcpsh_open+=("$1" "${2-}" "${3-}")
      fi
      builtin shift 3 || builtin break
    done
    ((${#__mcpsh_open[@]})) || builtin return "$__mcpsh_refused"
    __mcpsh_next_message; __mcpsh_post "${__mcpsh_open[@]}"; __mcpsh_stop_parents
  } 2>/dev/null
  builtin exit 1
}
