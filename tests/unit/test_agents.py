import pytest
from mcp.client.session import DEFAULT_CLIENT_INFO

from mcpsh.calls.agents import ADDED_ARGUMENTS, AGENTS, is_agent
from tests.support.needs import ROOT

PROXIED = ["", " (via mcp-remote 0.1.37)"]


@pytest.mark.parametrize("suffix", PROXIED)
@pytest.mark.parametrize(
    "name",
    [
        "claude-ai",
        "local-agent-mode-My Tools",
        "Visual Studio Code",
        "Visual Studio Code - Insiders",
        "qwen-cli-mcp-client-git",
        "@n8n/n8n-nodes-langchain.mcpClientTool",
    ],
)
def test_an_agent_is_known_by_its_name(name, suffix):
    assert is_agent(name + suffix)


@pytest.mark.parametrize("suffix", PROXIED)
@pytest.mark.parametrize(
    "name",
    [
        "",
        "*",
        DEFAULT_CLIENT_INFO.name,
        "mcpsh",
        "mcp-remote-fallback-test",
        "@n8n/n8n-nodes-langchain.mcpClient",
        "opencode-monitor",
        "my-claude-code",
        "cursor",
    ],
)
def test_any_other_name_is_a_program(name, suffix):
    assert not is_agent(name + suffix)


def test_added_arguments_are_those_of_every_agent():
    assert {"wait_for_previous", "task_progress", "toolCallId"} <= ADDED_ARGUMENTS


@pytest.mark.parametrize("product", AGENTS)
def test_the_manual_has_each_row(product):
    table = (ROOT / "docs/agents.md").read_text().partition("## Known clients")[2]
    (row,) = (line for line in table.splitlines() if line.startswith(f"| {product} |"))
    names, arguments = (cell.split("`")[1::2] for cell in row.split("|")[2:4])
    assert (tuple(names), tuple(arguments)) == AGENTS[product]
