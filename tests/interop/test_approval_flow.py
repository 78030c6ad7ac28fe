"""The manual's example of `@approve`, with the official client as requester and as approver."""

import re
from contextlib import asynccontextmanager

import anyio
import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from tests.support.commands import mcpsh
from tests.support.team import Team

SCRIPT = """\
# Deploy a version to production.
# @param version word
# @scope deploy
# @approve deploy:approve
tool_deploy() { echo "$MCP_CALLER deployed $version"; }
"""


def test_one_caller_asks_and_another_decides(write, tmp_path):
    callers = tmp_path / "callers.toml"
    tokens = {
        name: mcpsh("token", name, "--callers", callers, "--scope", scope).stdout.strip()
        for name, scope in (("ada", "deploy"), ("bob", "deploy:approve"))
    }
    shown, answers = [], []

    async def ask_bob(context, params):
        shown.append(params.message)
        return types.ElicitResult(action="accept", content={"approve": answers.pop()})

    @asynccontextmanager
    async def client(name, **options):
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {tokens[name]}"}, trust_env=False) as http,
            Client(streamable_http_client(server.url, http_client=http), **options) as connected,
        ):

            async def call(tool, **arguments):
                return (await connected.call_tool(tool, arguments)).content[0].text

            await connected.list_tools()
            yield call

    async def drive(requesters_era, approvers_era):
        async with (
            client("ada", mode=requesters_era) as ada,
            client("bob", mode=approvers_era, elicitation_callback=ask_bob) as bob,
        ):
            for answer, expected in ((True, "ada deployed 1.2"), (False, "bob denied this call")):
                handle = await ada("deploy", version="1.2")
                [id] = re.findall(r"Request: (\w+)", await bob("mcpsh_jobs"))
                assert id in handle and "waiting for approval" in handle
                answers.append(answer)
                await bob("mcpsh_approve", id=id)
                assert shown.pop().endswith('Requester: ada\nTool: deploy\nArguments: {"version":"1.2"}')
                assert expected in await ada("mcpsh_wait", id=id)

    with Team(tmp_path, "--callers", callers, script=write(SCRIPT)) as server:
        anyio.run(drive, "auto", "legacy")
        anyio.run(drive, "legacy", "auto")
