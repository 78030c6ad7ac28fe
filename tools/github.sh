#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash
# api.sh, with the token of the GitHub CLI. Its tools never see that token, and can reach only GitHub's API.
# @server issues 1.0.0
# @env API_TOKEN secret from='gh auth token' ttl=10m to=api.github.com  A token that may read and write issues
# @requires curl jq
# @sandbox net=api.github.com

# shellcheck source=/dev/null
source "$MCP_SCRIPT_DIR/api.sh"
