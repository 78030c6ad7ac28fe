"""The clients that pass results to a model, and the arguments that they add of their own accord.

They are known by the name in their `clientInfo`. A name that programs send too, such as an MCP SDK's default, does
not belong here. The paths and issues in the comments are on GitHub.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from mcpsh.base.jsontext import Json
from mcpsh.schema.publishing import objects_in


class Agent(NamedTuple):
    names: tuple[str, ...]  # `*` stands for any text
    added_arguments: tuple[str, ...] = ()  # what it sends to a tool that has no such parameter


AGENTS: dict[str, Agent] = {
    # Reported in commonmeasure/commonmeasure, docs/knowledge-base/host-surfaces.md. The `*` is the server's name.
    "Claude Desktop": Agent(("claude-ai", "local-agent-mode-*")),
    # Measured with @anthropic-ai/claude-code-linux-x64 2.1.358.
    "Claude Code": Agent(("claude-code",)),
    # Reported in kitepon/aiterm-steer-delivery, src/cursor-receiver.ts: the editor, then the command.
    "Cursor": Agent(("cursor-vscode", "Cursor")),
    # The `nameLong` of the build: microsoft/vscode, src/vs/workbench/contrib/mcp/common/mcpServerRequestHandler.ts
    # and product.json. The names of Microsoft's own builds, Insiders among them, are reported.
    "VS Code": Agent(("Visual Studio Code", "Visual Studio Code - *", "Code - OSS")),
    # Measured with @openai/codex 0.177.3. The second name is reported in apify/mcp-client-capabilities.
    "Codex": Agent(("codex-mcp-client", "Codex")),
    # Measured with @google/gemini-cli 0.72.0.
    "Gemini CLI": Agent(("gemini-cli-mcp-client",), ("wait_for_previous",)),
    # Measured with opencode-ai 1.19.5.
    "opencode": Agent(("opencode",)),
    # @qwen-code/qwen-code 0.24.4, in chunks/. The `*` is the server's name.
    "Qwen Code": Agent(("qwen-cli-mcp-client-*",)),
    # cline/cline, apps/vscode/src/services/mcp/McpHub.ts and sdk/packages/core/src/extensions/mcp/client.ts.
    # The argument is reported in cline/cline#10426.
    "Cline": Agent(("Cline", "@cline/core"), ("task_progress",)),
    # zed-industries/zed, crates/context_server/src/context_server.rs.
    "Zed": Agent(("Zed",)),
    # The node's type: @n8n/n8n-nodes-langchain 2.41.1, dist/nodes/mcp/shared/utils.js. Its `mcpClient` node is a step
    # of a workflow, so a program. The arguments are reported in n8n-io/n8n#21500 and sansan0/TrendRadar#768.
    "n8n": Agent(
        ("@n8n/n8n-nodes-langchain.mcpClientTool", "@n8n/n8n-nodes-langchain.mcpRegistryClientTool"),
        ("toolCallId", "sessionId", "action", "chatInput"),
    ),
}

ADDED_ARGUMENTS: frozenset[str] = frozenset(name for agent in AGENTS.values() for name in agent.added_arguments)

_PROXY_SUFFIX = " (via mcp-remote "  # and its version: geelen/mcp-remote, src/lib/utils.ts


@lru_cache(256)  # a stateless client sends its name with every request
def is_agent(client_name: str) -> bool:
    own_name = client_name.partition(_PROXY_SUFFIX)[0]
    return any(fnmatchcase(own_name, name) for agent in AGENTS.values() for name in agent.names)


_PLAIN_WORDS = {"action", "sessionId"}  # a tool that takes any argument may well read these from $1
_INDIRECT = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}


def without_added(arguments: Json, schema: Json, ignored: Collection[str]) -> Json:
    """Return the arguments less those that a client added, and those `ignored`, unless the tool declares them."""
    if not ignored and ADDED_ARGUMENTS.isdisjoint(arguments):
        return arguments
    added = {name for name in arguments if name in ADDED_ARGUMENTS}
    refuses_others = schema.get("additionalProperties", schema.get("unevaluatedProperties")) is False
    if added <= _PLAIN_WORDS and not refuses_others:
        added = set()
    if not (unwanted := added | (arguments.keys() & ignored)):
        return arguments
    for part in objects_in(schema) if _INDIRECT & schema.keys() else [schema]:
        unwanted.difference_update(*(part[key] for key in ("properties", "required") if _has_names(part.get(key))))
    return {name: value for name, value in arguments.items() if name not in unwanted}


def _has_names(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and all(isinstance(each, str) for each in value))
