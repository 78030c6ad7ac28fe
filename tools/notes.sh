#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# @server notes 1.0.0
# @instructions Plain-text notes. Read a note before you edit it, and pass on the version that you got.
# @env NOTES_DIR default=~/notes  The folder that holds the notes
set -eu

version_of() {
  local sum
  sum=$(cksum <"$NOTES_DIR/$1.md") && echo "${sum%% *}"
}

require_note() {
  [[ -f $NOTES_DIR/$1.md ]] || mcp_fail resource_not_found "There is no note '$1'. Find its name with notes_search."
}

# Written beside the note and then renamed, so that a failed write leaves the old text.
save() {
  local draft saved
  if ! { mkdir -p "$NOTES_DIR" && draft=$(mktemp "$NOTES_DIR/.draft.XXXXXX") && printf '%s\n' "$2" >"$draft"; }; then
    mcp_log warning "cannot write to $NOTES_DIR"
    mcp_fail not_configured "The notes folder cannot be written, so nothing was saved. Tell the user."
  fi
  mv "$draft" "$NOTES_DIR/$1.md"
  saved=$(version_of "$1")
  mcp_set version "$saved"
  mcp_notify "notes://$1"
}

# Find the notes whose name or text contains a phrase.
# @param phrase string default=""  What to look for, in any case; empty lists every note
# @returns names string[]          The notes that match
# @readonly
tool_notes_search() {
  local file note found=()
  for file in "$NOTES_DIR"/*.md; do
    note=${file##*/}
    if [[ -f $file ]] && { grep -qiF -e "$phrase" <<<"${note%.md}" || grep -qiF -e "$phrase" "$file"; }; then
      found+=("${note%.md}")
    fi
  done
  mcp_set names ${found[@]+"${found[@]}"} # finding nothing is a success
}

# Read a note.
# @param name string max=100 pattern=^[[:alnum:]][[:alnum:]_-]*$  The note's name
# @returns text    string  Its text
# @returns version string  What notes_edit needs
# @readonly
tool_notes_read() {
  require_note "$name"
  local version text
  version=$(version_of "$name")
  text=$(cat "$NOTES_DIR/$name.md")
  mcp_set version "$version"
  mcp_set text "$text"
}

# Write a new note.
# @param name string max=100 pattern=^[[:alnum:]][[:alnum:]_-]*$  A name for it
# @param text string                                              Its text
# @returns version string  What notes_edit needs
# @additive
# @concurrency 1
tool_notes_create() {
  [[ ! -e $NOTES_DIR/$name.md ]] ||
    mcp_fail already_exists "The note '$name' exists. Choose another name, or change it with notes_edit."
  save "$name" "$text"
}

# Replace a note's text.
# @param name    string max=100 pattern=^[[:alnum:]][[:alnum:]_-]*$  The note's name
# @param text    string                                              Its whole new text
# @param version string                                              From notes_read
# @returns version string  The new version
# @destructive
# @concurrency 1
tool_notes_edit() {
  require_note "$name"
  [[ $(version_of "$name") == "$version" ]] ||
    mcp_fail stale_state "The note '$name' has changed since you read it. Read it again, then redo your edit."
  save "$name" "$text"
}

# A note's text.
# @resource notes://{name} text/markdown
# @param name string max=100 pattern=^[[:alnum:]][[:alnum:]_-]*$
# @complete name note_names
# @readonly
resource_note() {
  require_note "$name"
  cat "$NOTES_DIR/$name.md"
}

note_names() {
  local file
  for file in "$NOTES_DIR"/*.md; do
    [[ ! -f $file ]] || basename "$file" .md
  done
}
