# shellcheck disable=SC2154  # the host and loading.bash set the variables that begin with __mcpsh_
# shellcheck disable=SC2016  # these strings are code for later
# Runs a legacy server's own main loop in a worker. main_loop.py has the host's side, and has this text evaluated.
#
# The loop reads $__mcpsh_requests on stdin, and answers on the worker's stdout. The function $__mcpsh_wrapped, if
# there is one, leaves its output and its status in files for the host.

# FUNCTION CODE: evaluates CODE in place of the function's body. Bash then takes the functions that CODE defines to be
# in that function's file, so BASH_SOURCE is right in them.
__mcpsh_define_beside() {
  __mcpsh_beside=$1 __mcpsh_code=$2
  builtin set -T
  builtin trap '[[ ${FUNCNAME[0]-} != "$__mcpsh_beside" ]] || {
    builtin trap - DEBUG; builtin eval "$__mcpsh_code" || builtin exit; builtin return 0; }' DEBUG
  "$1"
  builtin trap - DEBUG
  builtin set +T
}

# FUNCTION BEFORE AFTER: redefines a function as its old self between two pieces of code. The result needs no other
# function, because a core may export it to another bash.
__mcpsh_wrap() {
  __mcpsh_define_beside "$1" "function $1 { ( $2; $(builtin declare -f "$1")
    $3 ); }"
}

__mcpsh_prepare_loop() {
  builtin local __mcpsh_files __mcpsh_shopts __mcpsh_before __mcpsh_descriptor
  builtin printf -v __mcpsh_files %q "$__mcpsh_folder/call-$__mcpsh_call"
  # Bash has printed these functions with their aliases expanded, and they may have been parsed under extglob.
  __mcpsh_shopts=$(builtin shopt -p expand_aliases extglob || builtin :)
  builtin shopt -u expand_aliases
  builtin shopt -s extglob
  __mcpsh_define_beside "${__mcpsh_beside_loop:-__mcpsh_find_pid}" "$__mcpsh_loop"
  if [[ -n $__mcpsh_watch ]]; then # we and the loop may both see a cancellation, and only the first runs its hook
    __mcpsh_wrap "${__mcpsh_wrapped}_cancel" \
      "(builtin set -C; builtin : >$__mcpsh_files.cancelled) 2>/dev/null || builtin exit 0" \
      "${__mcpsh_wrapped}_cancel \"\$@\""
  fi
  if [[ -n $__mcpsh_wrapped ]]; then
    # A trap reports, so that errexit stays as the loop has it. The tool must not read the loop's stdin.
    __mcpsh_before="__mcpsh_files=$__mcpsh_files __mcpsh_errors=$__mcpsh_errors"'
      builtin trap '\''builtin printf %s "$?" >|"$__mcpsh_files.status"; builtin command -p cat "$__mcpsh_files.output"'\'' EXIT
      [[ ! /dev/fd/0 -ef /dev/fd/55 ]] || exec </dev/null
      [[ -n $__mcpsh_errors || ! /dev/fd/1 -ef /dev/fd/2 ]] || __mcpsh_errors=1'
    __mcpsh_wrap "$__mcpsh_wrapped" "$__mcpsh_before" "( $__mcpsh_watch
      $__mcpsh_wrapped \"\$@\" ) >|$__mcpsh_files.output 2>&\${__mcpsh_errors:-2} 55<&- 58>&-
      builtin exit" # or bash would run the last subshell in this process, and the trap under its redirections
  fi
  builtin eval "$__mcpsh_shopts"
  # A core may have copied its stdout to another descriptor while it loaded.
  for __mcpsh_descriptor in ${__mcpsh_stdout_copies[@]+"${__mcpsh_stdout_copies[@]}"}; do
    builtin eval "exec $__mcpsh_descriptor>&-; exec $__mcpsh_descriptor>&1"
  done
}

__mcpsh_prepare_loop
# Opening the FIFO both ways first keeps the one-way open from blocking. The host holds it open for writing too.
# shellcheck disable=SC2094
exec 56<>"$__mcpsh_folder/call-$__mcpsh_call.stdin" 55<"$__mcpsh_folder/call-$__mcpsh_call.stdin" 56>&- 58>&2 <&55
(exec >|"$__mcpsh_folder/call-$__mcpsh_call.stdin" 2>/dev/null 55<&- 58>&-; builtin printf %s "$__mcpsh_requests" &)
"$__mcpsh_takeover" ${__mcpsh_loop_arguments[@]+"${__mcpsh_loop_arguments[@]}"}
