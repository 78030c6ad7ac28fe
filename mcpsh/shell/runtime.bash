# shellcheck disable=SC2154  # the other .bash files set some variables
# The processes that serve calls. All are subshells of the resident shell, and none is its descendant:
# $$ names it in every call, and `pkill -P $$` must find nothing of ours.
#
# The fork server is an orphan that forks a slot for each order.
# A slot keeps one worker forked ahead of time, and waits for its exit status.
# A worker serves one call and exits.
#
# The .bash files run under whatever the script has set:
# - They are parsed before it, so no alias reaches them, and say `builtin`, as it may redefine any command.
# - `read` is given no variable, so IFS cannot affect it.
# - No argument looks like an assignment, as in `local a=b`: `set -k` would take it away.
# - They need nothing newer than bash 3.2.
#
# Descriptors: 55 the trace while loading, then a worker's request file; 56 orders from the host;
# 57 one-line events to the host.

exec 56<&0 57>&1 </dev/null >&2

__mcpsh_folder=$1
__mcpsh_call=-      # the id of the call that this process belongs to
__mcpsh_function=   # what that call runs, and its $1
__mcpsh_argument=
__mcpsh_worker=     # the pid of that call's worker, which is also its process group
__mcpsh_options=    # those of the script's options that only its functions may run under

# Aliases make the choices that depend on the version once, while this file is parsed, and not in every call.
# `__mcpsh_read -n COUNT -u DESCRIPTOR __mcpsh_lines` reads lines. mapfile is five times as fast as read, but is
# missing or reads too far before 4.4.
shopt -s expand_aliases
if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)); then
  alias __mcpsh_read='builtin mapfile -t' __mcpsh_before_4_4='#'
else
  alias __mcpsh_read=__mcpsh_read_without_mapfile __mcpsh_before_4_4=' '
fi

# Only a -t of our own overrides TMOUT, which may be read-only.
__mcpsh_read_without_mapfile() {
  builtin local REPLY
  __mcpsh_lines=()
  while ((${#__mcpsh_lines[@]} < $2)) && builtin read -r ${TMOUT:+"-t99999999"} -u "$4"; do
    __mcpsh_lines+=("$REPLY")
  done
}

# Read an array from the request: COUNT, then the index of each item that has escapes.
__mcpsh_read_array() {
  builtin local REPLY
  __mcpsh_read -n "$1" -u 55 __mcpsh_lines
  builtin shift
  for __mcpsh_index; do
    builtin printf -v REPLY %b "${__mcpsh_lines[__mcpsh_index]}"
    __mcpsh_lines[__mcpsh_index]=$REPLY
  done
}

# Wait for a line from the host, and fail at the end of its orders. Unlike mapfile, read lets a trap run.
__mcpsh_next_order() {
  builtin local REPLY
  builtin read -r ${TMOUT:+"-t99999999"} -u 56 && __mcpsh_order=$REPLY
}

# The host ends a worker with TERM, and mcp_fail with VTALRM. Their built-in handler runs the EXIT trap. A trap of
# ours would wait for the current command, which would then run with the empty output of a killed $(…).
#
# If the script has an EXIT trap of its own, bash 3.2 drops that handler in subshells. Trapping the signal makes the
# resident shell remember the handler, and makes a worker restore it.
__mcpsh_keep_stop_handler() {
  ((BASH_VERSINFO[0] >= 4)) || { builtin trap : TERM VTALRM; builtin trap - TERM VTALRM; }
}

# $! cannot be unset. This makes it a process that has ended, and that led no group.
__mcpsh_forget_last_background() {
  builtin : &
  builtin wait
}

# The name of a file in our folder, for the host to delete when the call has ended.
__mcpsh_will_leave() { builtin printf 'leaving %s %s\n' "$__mcpsh_call" "$1" >&57; }

# STATUS, which it returns. The host waits for process substitutions but not for background processes, and
# from outside they can look alike.
__mcpsh_list_background() {
  if [[ $! != "$__mcpsh_no_background" && $BASH_SUBSHELL == "$__mcpsh_level" ]]; then
    __mcpsh_will_leave "call-$__mcpsh_call.jobs"
    { builtin trap -p INT; builtin jobs -l; } >|"$__mcpsh_folder/call-$__mcpsh_call.jobs"
  fi
  builtin return "$1"
}

__mcpsh_fix_old_worker() {
  builtin set +m
  __mcpsh_pid=$! # bash 3.2 has no BASHPID, but sets a background process's $! to that process
  ((BASH_VERSINFO[0] >= 4)) || __mcpsh_forget_last_background
  __mcpsh_keep_stop_handler
}

# Run a function of a legacy server as its own main loop would: with errexit and the ERR trap suspended.
__mcpsh_run_leniently() { "$__mcpsh_lenient_function" "$1" || builtin exit; }

# Background processes still hold the call's output. Read it for as long as they live, or they would die
# of SIGPIPE. Opening a FIFO both ways first keeps the one-way open from blocking.
__mcpsh_discard_output() {
  # shellcheck disable=SC2094
  exec 3<>"$1.out" 4<"$1.out" 3<>"$1.err" 5<"$1.err" 3>&- 56<&- >/dev/null
  builtin printf 'discarding %s 0\n' "$__mcpsh_slot" >&57
  builtin command -p cat <&4 &
  builtin command -p cat <&5
  builtin wait
}

__mcpsh_take_orders_from() {
  exec 56<&- # on its own: bash 3.2 undoes an exec that replaces an open descriptor above 9
  # shellcheck disable=SC2094  # opened both ways for a moment, so that the one-way open cannot block
  exec 55<>"$1" 56<"$1" 55>&- && [[ -p $1 ]] || builtin exit 0
}

# Fork one worker after another, and report how each ends. Each command here costs every call. The worker is
# written out because bash copies a function whenever it is called, and after a fork each page that it writes to
# costs a fault.
__mcpsh_run_slot() {
  builtin set +m
  __mcpsh_find_pid
  exec >&57 # once, as a redirection on a builtin takes eight system calls
  builtin printf 'slot %s %s\n' "$__mcpsh_slot" "$__mcpsh_pid"
  __mcpsh_take_orders_from "$1.orders"
  __mcpsh_lines=(b) __mcpsh_level=$((BASH_SUBSHELL + 1))
  for (( ; ; )); do
    case ${__mcpsh_lines[0]-} in
      f) ;;
      b) __mcpsh_forget_last_background ;; # the worker inherits $!, whose group holds the processes of the call before
      d) __mcpsh_discard_output "$1"; builtin exit 0 ;;
      '') builtin exit 0 ;;
      *) __mcpsh_read -n 1 -u 56 __mcpsh_lines; builtin continue ;; # that was for a worker that was killed
    esac
    builtin set -m
    (
      # With exec: bash 3.2 would undo other redirections between an `exit` and the EXIT trap.
      # Where a cleaner has deleted a FIFO, the redirection makes a plain file in its place.
      exec 55<"$1.request" >|"$1.out" 2>|"$1.err" && [[ -p $1.out && -p $1.err ]] || builtin exit 0
      __mcpsh_before_4_4 __mcpsh_fix_old_worker
      __mcpsh_worker=${BASHPID:-$__mcpsh_pid} __mcpsh_no_background=$!
      builtin printf 'worker %s %s\n' "$__mcpsh_slot" "$__mcpsh_worker" >&57
      # The order says how many lines of the request come before its arrays. The first is code from the host that
      # assigns the others, and holds no value.
      __mcpsh_read -n 1 -u 56 __mcpsh_lines
      [[ -n ${__mcpsh_lines[0]-} ]] || builtin exit 0
      __mcpsh_read -n "${__mcpsh_lines[0]}" -u 55 __mcpsh_lines
      builtin eval "${__mcpsh_lines[0]}"
      exec 55<&- 56<&-
      builtin set +m "-$__mcpsh_options"
      "$__mcpsh_function" "$__mcpsh_argument" # bare, or errexit would be ignored inside it
      case $?/$! in
        "0/$__mcpsh_no_background") ;;
        *) { __mcpsh_list_background "$?" && builtin :; } 2>/dev/null ;; # && keeps a failure from the ERR trap
      esac
    ) &
    builtin set +m
    builtin wait "$!" && builtin : # && keeps a failure from the ERR trap
    builtin printf 'exit %s %s\n' "$__mcpsh_slot" "$?"
    __mcpsh_before_4_4 builtin wait # saved statuses pile up until a bare wait
    __mcpsh_read -n 1 -u 56 __mcpsh_lines
  done
}

# $$ is the resident shell in every subshell, but a tool that says `kill $$` means itself.
__mcpsh_kill() {
  builtin local __mcpsh_word __mcpsh_words
  __mcpsh_words=()
  for __mcpsh_word; do
    case $__mcpsh_word in
      "$$" | "-$$") __mcpsh_word=${__mcpsh_word%"$$"}${__mcpsh_worker:-$$} ;;
    esac
    __mcpsh_words[${#__mcpsh_words[@]}]=$__mcpsh_word
  done
  builtin kill ${__mcpsh_words[@]+"${__mcpsh_words[@]}"}
}

__mcpsh_run_fork_server() {
  builtin set +m
  builtin unset -v MCP_CALLER MCP_CALLER_SCOPES
  MCP_CALLER=owner MCP_CALLER_SCOPES= # a request sets these only if they differ
  # shellcheck disable=SC2034
  builtin export MCP_CALL_ID MCP_CALL_TMPDIR MCP_CALLER MCP_CALLER_SCOPES
  builtin declare -F kill || builtin eval 'function kill { __mcpsh_kill "$@"; }'
  builtin declare -F wait || __mcpsh_replace_wait
  # Before 5.2, and without /proc, only the list tells every `&` from a process substitution. So `exit` writes it too.
  if [[ ! -o posix ]] && ! builtin declare -F exit; then
    builtin eval 'function exit { { __mcpsh_list_background "$?" && builtin :; } 2>/dev/null; builtin exit "$@"; }'
  fi
  builtin shopt -u localvar_inherit || builtin : # our `local REPLY` would inherit a -i, and evaluate values
  while __mcpsh_next_order; do
    [[ -n $__mcpsh_order ]] || builtin continue
    __mcpsh_slot=$__mcpsh_order
    builtin set -m
    (__mcpsh_run_slot "$__mcpsh_folder/slot-$__mcpsh_slot") &
    builtin set +m
    builtin disown "$!" || builtin :
  done
}

# What the resident shell does while calls are served. It ends when the host closes the pipe.
__mcpsh_wait_for_shutdown() {
  while __mcpsh_next_order || (($? > 128)); do builtin :; done
}

unalias __mcpsh_read __mcpsh_before_4_4
[[ -o posix ]] || shopt -u expand_aliases
