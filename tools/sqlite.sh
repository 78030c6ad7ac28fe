#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# @server sqlite 1.0.0
# @title SQLite
# @instructions One SQLite database. Start with sqlite_tables and sqlite_columns. The user confirms each change.
# @env SQLITE_DB default=data.db  The database file
# @requires sqlite3
set -eu

# -safe, from SQLite 3.37, forbids whatever reaches beyond the database: files, programs and extensions.
db() {
  [[ -f $SQLITE_DB ]] || {
    mcp_log error "SQLITE_DB is no file: $SQLITE_DB"
    mcp_fail not_configured "This server is not pointed at a database. Tell the user."
  }
  sqlite3 -safe -bail -batch -init /dev/null -cmd '.timeout 5000' "$@"
}

# SQL [OPTION…]. After a space, SQL cannot be taken for an option or a dot-command.
query() {
  if ! is_closed_wal; then
    db -readonly "${@:2}" "$SQLITE_DB" " $1"
    return
  fi
  # All of it is in the one file, so read that without locks, and check that nobody wrote to it meanwhile.
  : >"$MCP_CALL_TMPDIR/began"
  db -readonly "${@:2}" "file:$(sed 's/%/%25/g; s/?/%3F/g; s/#/%23/g' <<<"$SQLITE_DB")?immutable=1" " $1" || return
  [[ ! -e $SQLITE_DB-wal && -z $(find -L "$SQLITE_DB" -newer "$MCP_CALL_TMPDIR/began") ]] ||
    mcp_fail retryable_transient_error "The database changed during the query. Run it again."
}

# To read a WAL database that nobody has open, SQLite must create files, and in a sandbox `@readonly` forbids that.
is_closed_wal() {
  [[ -f $SQLITE_DB && $(od -An -j18 -N1 -tu1 "$SQLITE_DB" 2>/dev/null) == *2* && ! -e $SQLITE_DB-wal ]] &&
    ! db -readonly "$SQLITE_DB" 'PRAGMA schema_version' &>/dev/null
}

# List the tables and views.
# @returns tables[].name string
# @returns tables[].type string enum=table,view
# @readonly
# @closed-world
tool_sqlite_tables() {
  query "SELECT name, type FROM sqlite_schema WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY 1" -csv |
    mcp_rows tables --csv
}

# List the columns of a table or a view.
# @param table string max=1000  Its name, from sqlite_tables
# @returns columns[].name        string
# @returns columns[].type        string   As declared, so it may be empty
# @returns columns[].not_null    boolean
# @returns columns[].primary_key boolean
# @returns columns[].default?    string   An SQL expression
# @readonly
# @closed-world
tool_sqlite_columns() {
  local quote="'" columns
  columns=$(query "SELECT name, type, \"notnull\", pk > 0, dflt_value FROM pragma_table_info('${table//$quote/$quote$quote}')" -csv)
  [[ -n $columns ]] || mcp_fail resource_not_found "There is no table '$table'. Find its name with sqlite_tables."
  mcp_rows columns --csv <<<"$columns"
}

# Run a read-only query, and get typed rows. Wrap blobs in hex().
# @param sql string min=1 max=30000  The query, with a LIMIT if it may find many rows
# @returns rows object[]  One object a row
# @readonly
# @closed-world
tool_sqlite_query() {
  # As a subquery, columns of one name are told apart. What cannot be one, such as a PRAGMA, runs as it is.
  local subquery="SELECT * FROM (${sql%;}"$'\n)'
  if query "EXPLAIN $subquery LIMIT 0" &>/dev/null && [[ ${sql%;} != *\;* ]]; then sql=$subquery; fi
  query "$sql" -json -cmd '.explain off' | mcp_rows rows --json
}

# Run a read-only query with a long result, and get it as CSV with a header. A carriage return becomes \r.
# @param sql string min=1 max=30000  The query
# @readonly
# @closed-world
tool_sqlite_export() {
  set -o pipefail # for this call only: if the query fails, so does the call
  query "$sql" -csv -header | sed $'s/\r/\\\\r/g'
}

# Change the database. The statements run in one transaction, so leave out BEGIN and COMMIT.
# @param sql string min=1 max=30000  The statements
# @returns changes integer  How many rows were inserted, updated or deleted
# @confirm Change the database with: {sql}
# @destructive
# @closed-world
# @concurrency 1
tool_sqlite_execute() {
  local changes
  # If sqlite3 is stopped halfway, only a connection that may write can roll its work back.
  trap 'db "$SQLITE_DB" "PRAGMA schema_version" >/dev/null' EXIT
  changes=$(db "$SQLITE_DB" "PRAGMA foreign_keys = ON; BEGIN IMMEDIATE" " $sql" "COMMIT; SELECT total_changes()")
  mcp_set changes "${changes##*$'\n'}" # the last line, as the statements may print rows too
}
