#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# @server tickets 1.0.0
# @instructions Book seats at a small theatre. See what is on with list_shows, then use book_tickets.
# @env BOOKINGS_FILE default=~/theatre-bookings.tsv  Where bookings are kept
set -eu

# id, least age, price in pounds, seats, title
SHOWS='owl 0 6 40 The Owl Who Missed the Bus
tide 12 14 60 Low Tide at Harrow Point
cellar 18 19 25 What the Cellar Kept'

# Sets least_age, price, seats_left and title.
find_show() {
  local id seats
  while read -r id least_age price seats title; do
    if [[ $id == "$1" ]]; then
      seats_left=$((seats - $(seats_booked "$id")))
      return 0
    fi
  done <<<"$SHOWS"
  echo "There is no show '$1'. Use an id from list_shows."
  return 1
}

seats_booked() {
  [[ -f $BOOKINGS_FILE ]] || { echo 0; return; }
  awk -v show="$1" '$2 == show { seats += $3 } END { print seats + 0 }' "$BOOKINGS_FILE"
}

require_age() {
  if (($1 < least_age)); then
    echo "'$title' is for ages $least_age and over, and this guest is $1. Offer another show from list_shows."
    return 1
  fi
}

# List the shows, with their age limits, prices and free seats.
# @readonly
tool_list_shows() {
  local show_id
  while read -r show_id _; do
    find_show "$show_id"
    echo "$show_id: $title (age $least_age+, £$price, $seats_left seats left)"
  done <<<"$SHOWS"
}

# Check that a guest is old enough for a show.
# @param show string                 The show's id
# @param age  integer min=0 max=130  The guest's age
# @readonly
tool_check_age() {
  find_show "$show"
  require_age "$age"
  echo "A guest of $age may see '$title'."
}

# Book seats for a show.
# @param show       string                 The show's id
# @param numTickets integer min=1 max=10   How many seats
# @param age        integer min=0 max=130  The youngest guest's age
# @returns booking string   The booking's reference
# @returns total   integer  The price in pounds
# @additive
# @concurrency 1
tool_book_tickets() {
  find_show "$show"
  require_age "$age"
  if ((numTickets > seats_left)); then
    echo "'$title' has only $seats_left seats left. Book fewer, or choose another show."
    return 1
  fi
  printf '%s\t%s\t%s\n' "$MCP_CALL_ID" "$show" "$numTickets" >>"$BOOKINGS_FILE"
  mcp_set booking "$MCP_CALL_ID"
  mcp_set total $((numTickets * price))
}
