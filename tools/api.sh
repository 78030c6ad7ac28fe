#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash disable=SC2154  # mcpsh binds the parameters
# @server issues 1.0.0
# @instructions The issues of GitHub repositories.
# @env API_URL default=https://api.github.com  The API's address
# @env API_TOKEN secret                        A token that may read and write issues
# @requires curl jq
# @shared-param repo string pattern=^[\w-]+/(?!\.\.?$)[\w.-]+$  The repository, as owner/name
set -eu

# Prints a header of the last answer, or nothing.
header() {
  tr -d '\r' <"$MCP_CALL_TMPDIR/headers" | awk -v name="$1" 'tolower($1) == name ":" { sub(/^[^:]*: */, ""); print }'
}

# api METHOD PATH [CURL OPTION]... prints the answer's body. Any status but 2xx ends the call.
api() {
  local method=$1 path=$2 body=$MCP_CALL_TMPDIR/body status
  shift 2
  # The token goes in on stdin, because other users can read a command line.
  status=$(printf 'Authorization: Bearer %s\n' "$API_TOKEN" |
    curl --silent --show-error --max-time 30 --request "$method" --header @- --header 'Accept: application/json' \
      --dump-header "$MCP_CALL_TMPDIR/headers" --output "$body" --write-out '%{http_code}' "$@" "$API_URL$path") ||
    status=none
  case $status in
    2??) cat "$body" ;;
    none | 5??) fail_unanswered "$method" "$status" ;;
    *) fail_refused "$status" "$(jq -r '.message // empty' "$body" 2>/dev/null)" ;;
  esac
}

# A write that got no proper answer may have happened all the same, so a blind retry could do it twice.
fail_unanswered() {
  [[ $1 == GET ]] || mcp_fail stale_state "The service failed, but may have made the change. Check that before you retry."
  [[ $2 != none ]] || mcp_fail retryable_transient_error "The service did not answer. Try again shortly."
  mcp_fail retryable_transient_error "The service failed with status $2." --retry-after "$(header retry-after)"
}

fail_refused() {
  local status=$1 reason=${2:-status $1} wait
  wait=$(header retry-after)
  # GitHub also gives 403 for a rate limit.
  if [[ $status == 403 && ($wait || $(header x-ratelimit-remaining) == 0) ]]; then status=429; fi
  case $status in
    400 | 422) mcp_fail invalid_input "The service rejected the request ($reason). Correct it." ;;
    401) mcp_fail auth_required "The service does not accept the server's token. Ask the user to renew it." ;;
    403) mcp_fail permission_denied "The server's token does not allow this ($reason). Tell the user." ;;
    301 | 404 | 410) mcp_fail resource_not_found "There is no such repository or issue, or it has moved. Check its name." ;;
    409 | 412) mcp_fail stale_state "It has changed meanwhile ($reason). Read it again." ;;
    429) mcp_fail rate_limited "The service has had too many requests." --retry-after "$wait" ;;
    *) mcp_fail internal_error "The service gave an unexpected answer ($reason). Tell the user." ;;
  esac
}

# List a repository's issues and pull requests, newest first, a page at a time.
# @param repo
# @param state string enum=open,closed,all default=open  Which ones
# @param page  integer min=1 default=1                   Which page
# @returns issues[].number integer  What issue_read needs
# @returns issues[].title  string   Its title
# @returns next_page?      integer  The page to ask for next, if there is one
# @readonly
tool_issue_list() {
  api GET "/repos/$repo/issues?state=$state&page=$page" | jq 'map({number, title})' | mcp_rows issues --json
  if [[ $(header link) == *'rel="next"'* ]]; then mcp_set next_page $((page + 1)); fi
}

# Read one issue.
# @param repo
# @param number integer min=1  The issue's number
# @readonly
tool_issue_read() {
  api GET "/repos/$repo/issues/$number" | jq -r '"\(.title) (\(.state))\n\n\(.body // "")"'
}

# Open a new issue.
# @param repo
# @param title string min=1       Its title
# @param body  string default=""  Its text, in Markdown
# @returns number integer  The new issue's number
# @additive
tool_issue_create() {
  # $1 has the arguments as JSON, so no text has to be quoted by hand.
  jq '{title, body}' <<<"$1" >"$MCP_CALL_TMPDIR/request"
  api POST "/repos/$repo/issues" --header 'Content-Type: application/json' --data-binary "@$MCP_CALL_TMPDIR/request" |
    jq '{number}'
}
