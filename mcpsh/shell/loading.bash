# shellcheck disable=SC2154  # the other .bash files set some variables
# Takes over when the script has been sourced: tells the host what it defined, and starts the fork server.
#
# The script is sourced at the top level, not by a function: there its `declare` would make locals.

__mcpsh_script=$2 __mcpsh_home=$3 __mcpsh_takeover=$4
__mcpsh_script_text=$2
[[ $2 == /* ]] || __mcpsh_script_text=$PWD/$2

# The host cannot choose the number of a descriptor that it passes.
eval "exec 55>&$5 $5>&-"

# Go to the working directory. A cleaned copy of the script is opened from another, and calls this first.
__mcpsh_come_home() { builtin cd -- "$__mcpsh_home" || builtin exit; }

# The script is about to call the function that would start its own main loop. Serve from there instead, and keep the
# loop's text, as a worker may have to run it.
__mcpsh_replace_takeover() {
  __mcpsh_text=$(builtin declare -f "$__mcpsh_takeover" || builtin :)
  [[ $__mcpsh_text != *__mcpsh_take_over* ]] || builtin return 0
  __mcpsh_loop=$__mcpsh_text
  __mcpsh_original=$(builtin shopt -s extdebug; builtin declare -F "$__mcpsh_takeover" || builtin :)
  builtin eval "function $__mcpsh_takeover { __mcpsh_take_over \"\$@\"; }"
}

__mcpsh_take_over() {
  { __mcpsh_stop_observing; } 2>/dev/null
  __mcpsh_taken_at=${BASH_LINENO[${#BASH_LINENO[@]} - 2]}
  __mcpsh_taken_depth=$((${#BASH_LINENO[@]} - 2))
  __mcpsh_loop_arguments=("$@") __mcpsh_stdout_copies=()
  for ((__mcpsh_index = 3; __mcpsh_index < 55; __mcpsh_index++)); do
    __mcpsh_name=/dev/fd/$__mcpsh_index
    [[ -p $__mcpsh_name && ($__mcpsh_name -ef /dev/fd/1 || $__mcpsh_name -ef /dev/fd/2) ]] || builtin continue
    __mcpsh_stdout_copies+=("$__mcpsh_index")
  done
  __mcpsh_finish_loading
}

# Stop the load, with a key of LOAD_ERRORS in errors.py. The trouble may be that we cannot use one of the two ways to say it.
__mcpsh_refuse() {
  builtin printf 'refused 0 %s\n' "$1" >&57 || builtin printf %s "$1" >|"$__mcpsh_folder/refused"
  builtin exit 1
}

# Only a call has a state folder. Anywhere else, `rm -r "$MCP_STATE_DIR/tmp"` must not mean /tmp.
__mcpsh_block_state_dir() { builtin : "${MCP_STATE_DIR:=/dev/null/MCP_STATE_DIR-is-only-for-calls}"; }

# Fail the load if its next command would use that variable while it is empty. A test of it, or a default, is fine.
__mcpsh_check_state_dir() {
  [[ -z ${MCP_STATE_DIR-} ]] || builtin return 0
  case $BASH_COMMAND in
    '[[ '* | '[ '* | 'test '* | 'case '* | *"<<'"* | *"<<-'"*) builtin return 0 ;;
  esac
  # shellcheck disable=SC2016
  __mcpsh_text="^([^'\\]|\\\\.|'[^']*')*"'\$(MCP_STATE_DIR([^[:alnum:]_]|$)|\{MCP_STATE_DIR})' # outside single quotes
  [[ $BASH_COMMAND =~ $__mcpsh_text ]] || builtin return 0
  __mcpsh_block_state_dir
  builtin printf 'refused 0 MCP_STATE_DIR\n' >&57
}

__mcpsh_is_read_only() { ! builtin local "$1"; } 2>/dev/null

# Undo, note or refuse whatever the script has set that we cannot work under.
__mcpsh_undo_settings() {
  builtin unset -f builtin exec
  builtin enable : break command continue declare disown eval exec exit export jobs kill local printf read return \
    set shift shopt test trap umask unset wait
  ((BASH_VERSINFO[0] < 4)) || builtin enable mapfile
  [[ ${-//[!r]/} != r ]] || __mcpsh_refuse restricted
  { builtin : <&56 && builtin : >&57 && builtin : 55<&56; } 2>/dev/null || __mcpsh_refuse descriptors
  [[ ${FUNCNEST-} != [1-6] ]] || __mcpsh_refuse FUNCNEST
  for __mcpsh_name in REPLY MCP_CALL_ID MCP_CALL_TMPDIR MCP_CALLER MCP_CALLER_SCOPES; do
    ! __mcpsh_is_read_only "$__mcpsh_name" || __mcpsh_refuse "$__mcpsh_name"
  done
  __mcpsh_traits= # what the host must know to set up a call
  for __mcpsh_name in SECONDS PS4; do
    ! __mcpsh_is_read_only "$__mcpsh_name" || __mcpsh_traits+=" readonly-$__mcpsh_name"
  done
  ! builtin shopt -q localvar_inherit 2>/dev/null || __mcpsh_traits+=' localvar_inherit'
  [[ -z ${__mcpsh_taken_at-} ]] || __mcpsh_traits+=' lenient'
  builtin export -n "${!__mcpsh_@}" # after `set -a`
}

# Find a background process that has closed the trace. Most show by keeping it open.
__mcpsh_find_last_background() {
  if [[ -o nounset ]]; then builtin set +u; __mcpsh_pid=$!; builtin set -u; else __mcpsh_pid=$!; fi
  ! builtin kill -0 "$__mcpsh_pid" 2>/dev/null || __mcpsh_holds=yes
}

__mcpsh_find_descriptors() {
  for __mcpsh_name in /dev/fd/*; do
    case ${__mcpsh_name##*/} in
      [012] | 5[5-7]) ;;
      *) [[ ! -e $__mcpsh_name ]] || __mcpsh_holds=yes ;; # the glob's own is closed by now
    esac
  done
}

__mcpsh_describe() {
  builtin declare -F >|"$__mcpsh_folder/variables" # only borrowed, for the list of names
  builtin shopt -s extdebug
  __mcpsh_describe_functions <"$__mcpsh_folder/variables" >|"$__mcpsh_folder/functions"
  for __mcpsh_initial in _ {a..z} {A..Z}; do
    builtin eval "builtin set -- \"\${!$__mcpsh_initial@}\""
    for __mcpsh_name; do
      [[ -z $__mcpsh_name ]] || builtin printf '%s\0%s\0' "$__mcpsh_name" "${!__mcpsh_name}"
    done
  done >|"$__mcpsh_folder/variables"
}

__mcpsh_describe_functions() {
  builtin shopt -u localvar_inherit 2>/dev/null
  builtin local REPLY
  while builtin read -r; do
    builtin declare -F -- "${REPLY##* }"
  done
}

__mcpsh_finish_loading() {
  __mcpsh_undo_settings
  exec 55>&-
  builtin trap -p EXIT >|"$__mcpsh_folder/exit-trap"
  __mcpsh_find_last_background
  __mcpsh_keep_stop_handler
  # A handler, not '': children would inherit an ignored signal.
  builtin trap 'builtin :' TERM INT HUP QUIT USR1 USR2
  # This subshell's end makes the fork server an orphan. Without -m, it would ignore INT and QUIT for good.
  (
    __mcpsh_take_orders_from "$__mcpsh_folder/orders"
    builtin set -m
    (__mcpsh_run_fork_server) >/dev/null 2>&1 &
    builtin set +fmu -B
    builtin trap - ERR
    builtin umask 077
    __mcpsh_find_descriptors
    __mcpsh_describe
    builtin exit 0
  )
  # shellcheck disable=SC2181
  (($? == 0)) || __mcpsh_refuse limits # not on the line above: errexit would be ignored in every call
  __mcpsh_block_state_dir # for the EXIT trap
  builtin printf 'ready 0 0\n' >&57
  __mcpsh_wait_for_shutdown
  __mcpsh_served=yes
}

__mcpsh_after_script() {
  { __mcpsh_stop_observing; } 2>/dev/null # if the script's last command took our RETURN trap
  [[ -n ${__mcpsh_served-} ]] || __mcpsh_finish_loading
  builtin exit 0
}
