#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# @server backup 1.0.0
# @instructions Back up a folder as a .tar.gz archive. The user confirms each backup.
# @env BACKUP_SOURCE default=.        Only folders under this one can be backed up
# @env BACKUP_DIR default=~/backups   Where archives go
set -eu

# List the archives, with their sizes.
# @readonly
tool_backup_list() {
  local file
  for file in "$BACKUP_DIR"/*.tar.gz; do
    [[ ! -f $file ]] || echo "${file##*/} ($(($(wc -c <"$file"))) bytes)"
  done
}

# Back up a folder. This can take minutes.
# @param folder path root=$BACKUP_SOURCE default=.  The folder, relative to the served one
# @returns archive string   The new archive's name
# @returns entries integer  How many files and folders it holds
# @confirm Back up {folder}?
# @additive
# @background
# @concurrency 1
tool_backup_create() {
  set -o pipefail # for this call only: if tar fails, so does the backup
  [[ -d $folder ]] || mcp_fail resource_not_found "That is not a folder. Ask the user which folder they mean."
  mkdir -p "$BACKUP_DIR"
  local total archive entries
  total=$(find -H "$folder" | wc -l)
  archive=${folder##*/}-$(date +%Y%m%d-%H%M%S)-${MCP_CALL_ID:0:4}.tar.gz

  # The trap also runs after a cancellation or a timeout, so no half-written archive is left.
  unfinished=$BACKUP_DIR/.$MCP_CALL_ID.unfinished
  trap 'rm -f "$unfinished"' EXIT
  tar -czvf "$unfinished" --exclude '*.unfinished' -C "$folder" . 2>&1 | report_progress "$total"
  mv "$unfinished" "$BACKUP_DIR/$archive"
  mcp_progress "$total" "$total" "Done"
  entries=$(tar -tzf "$BACKUP_DIR/$archive" | wc -l)
  mcp_set archive "$archive"
  mcp_set entries "$entries"
}

# Reads tar's list of files, and reports about a hundred times in all. Its complaints go on to stderr.
report_progress() {
  local line count=0
  while IFS= read -r line; do
    if [[ $line == tar:* ]]; then
      printf '%s\n' "$line" >&2
    elif ((++count < $1 && count % ($1 / 100 + 1) == 0)); then
      mcp_progress "$count" "$1" "$line"
    fi
  done
}
