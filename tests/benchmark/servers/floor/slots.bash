# The floor's resident shell: FOLDER COUNT SCRIPT. Each slot forks one worker ahead of time, in its own process group.
folder=$1
# shellcheck disable=SC1090
source "$3"
exec 57>&1 >/dev/null

run_slot() {
  exec 56<"$folder/$1.orders"
  while :; do
    set -m
    (
      read -r -u 56 || exit 99 # the host has gone
      mapfile -t -n 2 -u 55 values
      # shellcheck disable=SC2034  # the tool reads it
      printf -v text %b "${values[1]}"
      exec 56<&-
      "tool_${values[0]}"
    ) 55<"$folder/$1.request" >"$folder/$1.out" 2>"$folder/$1.err" </dev/null &
    set +m
    wait $!
    status=$?
    ((status != 99)) || exit
    printf '%s %s\n' "$1" "$status" >&57
  done
}

for ((number = 0; number < $2; number++)); do run_slot "$number" & done
wait
