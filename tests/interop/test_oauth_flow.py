"""The official client, as it is, against oidc-provider as a real authorization server."""

import json
import socket
import subprocess
from urllib.parse import parse_qs

import anyio
import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth, ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client

from tests.support import needs
from tests.support.servers import Http

SCRIPT = """# @scope base

tool_who() { echo "$MCP_CALLER: $MCP_CALLER_SCOPES"; }
# @scope db:read db:write
tool_drop() { tool_who; }
"""
RULE = '[operators]\nclaims = { email = "*@ops.example.com" }\nscopes = ["db:read", "db:write", "operator"]\n'


@pytest.fixture
def site(write, tmp_path, request):
    """The resource's address has to be known first. A socket that is bound, but does not listen, keeps its port."""
    script = needs.node_modules(22).parent / "issuer.mjs"
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        resource = f"http://127.0.0.1:{port}/mcp"
        with subprocess.Popen(["node", script, resource], stdout=subprocess.PIPE, text=True) as provider:
            try:
                issuer = next(line.split()[1] for line in provider.stdout if line.startswith("issuer "))
                flags = "--oauth-issuer", issuer, "--resource", resource, "--audit-log", tmp_path / "audit"
                write(RULE, "callers.toml")
                with Http(write(SCRIPT), *flags, *getattr(request, "param", ()), address=str(port), cwd=tmp_path):
                    yield issuer, resource
            finally:
                provider.terminate()


async def call_both(resource, auth, mode):
    async with (
        httpx2.AsyncClient(auth=auth, timeout=60) as http,
        Client(streamable_http_client(resource, http_client=http), mode=mode) as client,
    ):
        assert [tool.name for tool in (await client.list_tools()).tools] == ["who", "drop"]
        return [(await client.call_tool(tool)).content[0].text for tool in ("who", "drop")]


def sign_in_and_call(resource, mode="auto"):
    """The results of both tools, and the addresses that the browser visited."""
    visited = []

    async def browse(url):
        async with httpx2.AsyncClient(follow_redirects=True, timeout=60) as browser:
            visited.extend(response.url for response in (await browser.get(url)).history)

    async def drive():
        async with anyio.create_task_group() as tasks:

            async def open_url(url):
                tasks.start_soon(browse, url)

            return await call_both(resource, BrowserAuth("test", open_url=open_url), mode)

    return anyio.run(drive), visited


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_discovery_registration_pkce_a_call_and_a_step_up(site, tmp_path, mode):
    issuer, resource = site
    results, visited = sign_in_and_call(resource, mode)
    assert results == ["ada: base", "ada: base db:read db:write"]
    asked = [parse_qs(url.query.decode()) for url in visited if str(url).startswith(f"{issuer}/auth?")]
    assert [(each["code_challenge_method"], each["resource"]) for each in asked] == [(["S256"], [resource])] * 2
    records = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert [each["outcome"] for each in records if each.get("status") == 401 or "tool" in each] == [
        "refused", "started", "ok", "permission_denied", "started", "ok",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "site", [["--callers=callers.toml", "--oauth-scope=base", "--oauth-name-claim=email"]], indirect=True
)
def test_a_rule_gives_scopes_that_the_client_never_asks_for(site):
    assert sign_in_and_call(site[1])[0] == ["ada@ops.example.com: base db:read db:write operator"] * 2


def test_client_credentials(site):
    issuer, resource = site
    scopes = ["base", "db:read", "db:write"]
    auth = ClientCredentialsAuth(resource, issuer=issuer, client_id="robot", client_secret="its secret", scopes=scopes)
    assert anyio.run(call_both, resource, auth, "auto") == ["robot: base db:read db:write"] * 2
