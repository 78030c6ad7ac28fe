#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# @server files 1.0.0
# @instructions Read-only access to the files under one folder. Paths are relative to it.
# @env FILES_ROOT default=.  The folder to serve

# A `path` arrives absolute and already checked. The model gets relative ones back.
ROOT=$(cd "$FILES_ROOT" && pwd -P) || exit
relative() { if [[ $1 == "$ROOT" ]]; then echo .; else printf '%s\n' "./${1#"${ROOT%/}"/}"; fi; }

require() {
  test "$1" "$3" || mcp_fail resource_not_found "There is no $2 $(relative "$3"). See what there is with files_list."
  [[ -r $3 ]] || mcp_fail permission_denied "The server may not read $(relative "$3"). Tell the user."
}

# List what is in a folder. Folders end in a slash.
# @param folder path root=$FILES_ROOT default=.  The folder
# @param depth  integer default=1 min=1 max=10   How many levels
# @readonly
# @closed-world
tool_files_list() {
  require -d folder "$folder"
  cd "$ROOT" || return
  find -H "$(relative "$folder")" -mindepth 1 -maxdepth "$depth" -name .git -prune -o \
    -type d -exec printf '%s/\n' {} + -o -print | sed 's|^\./||' | sort
}

# Read part of a text file.
# @param file  path root=$FILES_ROOT                    The file
# @param start integer default=1 min=1 max=1000000000   The first line
# @param count integer default=500 min=1 max=5000       How many lines
# @readonly
# @closed-world
tool_files_read() {
  require -f file "$file"
  sed -n "$start,$((start + count - 1))p" "$file"
}

# Search text files for a phrase. No output means no match.
# @param phrase string min=1                     The exact text
# @param folder path root=$FILES_ROOT default=.  Where to look
# @readonly
# @closed-world
tool_files_search() {
  require -d folder "$folder"
  cd "$ROOT" || return
  # -H follows only the link that was named, which is checked. Some greps would follow others out of the folder.
  find -H "$(relative "$folder")" -name .git -prune -o -type f -exec grep -IHnF -e "$phrase" {} + | sed 's|^\./||'
}

# Get an image, a PDF or any other whole file of up to 10 MB.
# @param file path root=$FILES_ROOT  The file
# @readonly
# @closed-world
tool_files_get() {
  require -f file "$file"
  (($(wc -c <"$file") <= 10000000)) || mcp_fail too_large "That file is over 10 MB. Read part of it with files_read."
  mcp_attach "$file"
}
