# shellcheck disable=SC2154  # the other .bash files set some variables
# shellcheck disable=SC2016  # traps expand when they run
# Follows the script with a DEBUG trap while it is sourced, and leaves a trace on descriptor 55 for manifest.py.
#
# Even an empty trap makes a loop five times slower. So once the script has gone round often enough, we
# look away until the file that has the loop returns: wholly if nothing that is left of it could matter,
# and otherwise by skimming for the commands that do.

__mcpsh_lent_at=     # the call depth at which the script has set a RETURN trap of its own
__mcpsh_away_at=0    # the depth of the file from which we have looked away
__mcpsh_last_lines=() # by depth
__mcpsh_rounds=0 __mcpsh_most_rounds=200

# Passing "$_" last keeps its value. The traps set each other: bash 3.2 would undo what a function did.
__mcpsh_rewire='{ builtin trap -- "$__mcpsh_trap" "$__mcpsh_signal"; builtin : "$__mcpsh_last_word"; }'
__mcpsh_on_command='{ __mcpsh_observe "${BASH_SOURCE[0]-}" "$LINENO" "$_" || '$__mcpsh_rewire'; } 2>/dev/null'
__mcpsh_on_return='{ __mcpsh_returned "${#BASH_SOURCE[@]}" "$_" || '$__mcpsh_rewire'; } 2>/dev/null'
__mcpsh_on_skim='case $BASH_COMMAND:$_ in *#\ @*|*#@*|*source\ *|.\ *|*\ .\ *|trap*|set\ *|exit*|*MCP_STATE_DIR*|*'$4'*)'
__mcpsh_on_skim+='builtin eval "$__mcpsh_on_command";builtin : "$__mcpsh_last_word";esac'

# Ask the running trap to set another, by failing: SIGNAL TRAP.
__mcpsh_want_trap() {
  __mcpsh_signal=$1 __mcpsh_trap=$2
  builtin return 1
}

# The DEBUG trap: FILE LINE LAST_WORD.
__mcpsh_observe() {
  # Our own functions count towards FUNCNEST.
  case ${FUNCNEST-} in [1-9] | [12][0-9]) builtin printf -v FUNCNEST 32 ;; esac
  [[ -n $1 && $1 != "${BASH_SOURCE[0]%/*}"/* ]] || builtin return 0
  __mcpsh_depth=$((${#BASH_SOURCE[@]} - 1)) __mcpsh_last_word=$3 __mcpsh_frame_file='' __mcpsh_frame_line=0
  case $BASH_COMMAND in
    "$__mcpsh_takeover" | "$__mcpsh_takeover "* | *=*" $__mcpsh_takeover"*) __mcpsh_replace_takeover ;;
    'source '* | '. '* | *' source '* | *' . '*) __mcpsh_find_frame "$2" ;;
  esac
  [[ $BASH_COMMAND != *MCP_STATE_DIR* ]] || __mcpsh_check_state_dir
  # An extra copy of a script never runs an EXIT trap, even if its load fails, as the first copy is still serving.
  [[ -z ${__mcpsh_is_extra-} ]] || ((BASH_SUBSHELL)) || builtin trap - EXIT
  ((BASH_SUBSHELL)) || __mcpsh_note "$1" "$2" "${FUNCNAME[1]-}" "$3" "$BASH_COMMAND"
  if [[ -n $__mcpsh_lent_at ]]; then
    __mcpsh_reclaim_return_trap
  elif [[ $BASH_COMMAND == 'trap '*' RETURN'* ]]; then
    __mcpsh_lend_return_trap
  elif ((__mcpsh_away_at)); then
    __mcpsh_look_again
  else
    (($2 > ${__mcpsh_last_lines[__mcpsh_depth]-0})) || __mcpsh_rounds=$((__mcpsh_rounds + 1))
    __mcpsh_last_lines[__mcpsh_depth]=$2
    ((__mcpsh_rounds < __mcpsh_most_rounds)) || [[ -n $__mcpsh_frame_file || $- == *[xv]* ]] || {
      __mcpsh_find_frame "$2"
      __mcpsh_look_away "$1" "$2"
    }
  fi
}

# Write one step of the trace: FILE LINE FUNCTION LAST_WORD COMMAND.
__mcpsh_note() {
  builtin enable printf
  case $4 in *'# @'* | *'#@'*) __mcpsh_cut= ;; *) __mcpsh_cut=.1024 ;; esac # the host looks for tags in evaluated text
  builtin printf '%s\0%s\0%s\0%'"$__mcpsh_cut"'s\0%.256s\0%s\0%s\0%s\0%s\0' \
    "$@" "$__mcpsh_depth" "${PWD-}" "$__mcpsh_frame_file" "$__mcpsh_frame_line" >&55 || builtin :
}

# Find how far the innermost sourced file has come, given the LINE of the command that is observed. That
# command may be in a function that the file called.
__mcpsh_find_frame() {
  __mcpsh_frame_line=$1
  for ((__mcpsh_frame = 2; __mcpsh_frame < ${#BASH_SOURCE[@]} - 1; __mcpsh_frame++)); do
    [[ ${FUNCNAME[__mcpsh_frame]} != source ]] || builtin break
    __mcpsh_frame_line=${BASH_LINENO[__mcpsh_frame]}
  done
  __mcpsh_frame_file=${BASH_SOURCE[__mcpsh_frame]} __mcpsh_frame_depth=$((${#BASH_SOURCE[@]} - __mcpsh_frame))
}

# Stop tracing a long loop: FILE LINE. The count doubles, so that deciding cannot cost more than it saves.
__mcpsh_look_away() {
  __mcpsh_rounds=0 __mcpsh_most_rounds=$((2 * __mcpsh_most_rounds))
  # Only a command substitution leaves alone a pipeline that bash 3.2 is in the middle of starting.
  if [[ -n $(__mcpsh_rest_needs_no_trace && builtin printf yes) ]]; then
    builtin set +T
    __mcpsh_trap=-
  else
    __mcpsh_trap=$__mcpsh_on_skim
  fi
  __mcpsh_away_at=$__mcpsh_frame_depth __mcpsh_frame_file=''
  ((BASH_SUBSHELL)) || __mcpsh_note "$1" "$2" '' '' ''
  __mcpsh_want_trap DEBUG "$__mcpsh_trap"
}

__mcpsh_look_again() {
  __mcpsh_away_at=0
  builtin set -T
  __mcpsh_want_trap DEBUG "$__mcpsh_on_command"
}

# Succeed if no function, and nothing in the file that can still run, could source a file, take over, take our traps
# or read $MCP_STATE_DIR. Whatever follows the file's first loop can run again.
__mcpsh_rest_needs_no_trace() {
  [[ $__mcpsh_frame_file != "$__mcpsh_script" ]] || __mcpsh_frame_file=$__mcpsh_script_text
  [[ $__mcpsh_frame_file == /* && -f $__mcpsh_frame_file ]] || builtin return 1
  builtin declare -f | builtin command -p awk -v "from=$__mcpsh_frame_line" -v "takeover=$__mcpsh_takeover" '
    NR == FNR && /^__mcpsh_/ { is_ours = 1 }
    is_ours { is_ours = !/^[})]/; next }
    /^[ \t]*#/ { next }
    NR != FNR && !is_ahead { is_ahead = FNR >= from || /(for|while|until)([ \t(]|$)/; if (!is_ahead) next }
    index($0, takeover) || /(^|[^A-Za-z0-9_])(source|eval|RETURN|DEBUG|FUNCNEST|MCP_STATE_DIR)([^A-Za-z0-9_]|$)/ { exit 1 }
    /(^|[;&|(){!]|if|then|else|do|while|until|builtin|command|=[^ ]*)[ \t]*\.[ \t]/ { exit 1 }
  ' - "$__mcpsh_frame_file"
}

# Let the script have its own RETURN trap. Under -T that would fire whenever a nested function returns, so we
# turn -T off, and cannot see into those functions.
__mcpsh_lend_return_trap() {
  __mcpsh_lent_at=$__mcpsh_depth
  builtin set +T
  ! builtin declare -F "$__mcpsh_takeover" >/dev/null || __mcpsh_replace_takeover
}

__mcpsh_reclaim_return_trap() {
  [[ $__mcpsh_depth -lt $__mcpsh_lent_at || ${FUNCNAME[2]-} == source ]] || builtin return 0
  __mcpsh_lent_at=
  builtin set -T
  __mcpsh_want_trap RETURN "$__mcpsh_on_return"
}

# The RETURN trap: DEPTH LAST_WORD. Under errexit, a last line such as `[[ … ]] && main` would end the shell.
__mcpsh_returned() {
  if [[ $1 == 0 ]]; then
    ((BASH_SUBSHELL)) || __mcpsh_note '' 0 '' "$2" ''
    __mcpsh_stop_observing
  elif (($1 < __mcpsh_away_at)); then
    __mcpsh_last_word=$2
    __mcpsh_look_again
  fi
}

__mcpsh_stop_observing() {
  builtin trap - DEBUG RETURN ${__mcpsh_is_extra:+EXIT}
  [[ ! -o errexit ]] || __mcpsh_options+=e
  [[ ! -o allexport ]] || __mcpsh_options+=a
  [[ ! -o xtrace ]] || __mcpsh_options+=x
  [[ ! -o verbose ]] || __mcpsh_options+=v
  builtin set +eaxvT
}
