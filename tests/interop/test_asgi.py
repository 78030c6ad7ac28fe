"""`asgi_app` on stock ASGI servers, with the official client."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import anyio
import httpx2
import pytest
from mcp import Client, types

import mcpsh
from tests.support import docs, needs
from tests.support.servers import KIT, PATIENCE, eventually, is_alive, meta

APP = docs.blocks("python.md")[-1][1] + 'lazy = Starlette(routes=[Mount("/tools", mcpsh.asgi_app("tools.sh"))])\n'
SERVERS = {
    "uvicorn": lambda descriptor: ["--fd", str(descriptor)],
    "hypercorn": lambda descriptor: ["--bind", f"fd://{descriptor}", "--workers", "0"],
}


@contextmanager
def serving(name, application, folder):
    (folder / "app.py").write_text(APP)
    (folder / "tmp").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", name, f"app:{application}", *SERVERS[name](listener.fileno())]
        environment = {**os.environ, "TMPDIR": str(folder / "tmp")}
        with (folder / "said").open("w") as said:
            process = subprocess.Popen(command, cwd=folder, env=environment, pass_fds=[listener.fileno()], stderr=said)
        try:
            yield process, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.wait(PATIENCE)


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize(("application", "path"), [("app", "/tools/mcp"), ("lazy", "/tools/mcp"), ("tools", "/mcp")])
def test_mounted_or_alone(write, tmp_path, name, application, path):
    write(f"trap 'touch ended' EXIT; source {KIT}")

    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"who": "Ann"})

    async def drive(url, mode):
        async with Client(url, mode=mode, elicitation_callback=answer) as client:
            assert (await client.list_tools()).tools[0].name == "echo"
            result = await client.call_tool("run", {"code": "mcp_progress 1; mcp_ask who Who?; echo $who $$"})
            return result.content[0].text.split()

    with serving(name, application, tmp_path) as (_, url):
        (who, shell), again = (anyio.run(drive, url + path, mode) for mode in ("auto", "legacy"))
        assert who == "Ann" and again == [who, shell]
    eventually(lambda: not is_alive(shell) and not list((tmp_path / "tmp").iterdir()))
    assert (tmp_path / "ended").exists() and "Traceback" not in (tmp_path / "said").read_text()


def test_a_wrong_script_stops_the_start(write, tmp_path):
    write("tool_a() {")
    with serving("uvicorn", "tools", tmp_path) as (process, _):
        assert process.wait(PATIENCE) != 0
    assert "tools.sh:2: syntax error" in (tmp_path / "said").read_text()


@pytest.mark.parametrize(
    ("address", "settings", "status"),
    [("127.0.0.1", {}, 403), ("192.0.2.1", {}, 403), ("192.0.2.1", {"no_auth": True}, 200)],
)
def test_with_no_token_a_request_with_no_socket_behind_it_is_refused(address, settings, status):
    """In this process, with no socket: the address is only what the ASGI scope says."""
    needs.linux()
    application = mcpsh.asgi_app(KIT, **settings)
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta()}}
    headers = {"Host": "localhost", "MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/list"}

    async def ask():
        async with application.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(application)) as client:
            return await client.post(f"http://{address}:8000/mcp", json=message, headers=headers)

    assert anyio.run(ask).status_code == status
