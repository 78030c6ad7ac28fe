"""With no token, only the server's own user and root get in."""

import http.client
import json
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from mcpsh import McpshError, asgi_app
from mcpsh.auth import peers
from tests.support import needs
from tests.support.commands import MCPSH
from tests.support.servers import KIT, PATIENCE, Http, meta

STRANGER = 54321
LIST = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta()}})
HEADERS = {"Content-Type": "application/json", "MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/list"}


def patched(code):
    return [sys.executable, "-c", f"import os, sys, mcpsh.cli; {code}; del sys.argv[0]; mcpsh.cli.main()"]


def connect(address, user=None):
    """Connect to a server. A socket belongs to the user who made it."""
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    ours = os.geteuid()
    if user is not None and ours != 0:
        pytest.skip("needs root, to act as another user")
    os.seteuid(ours if user is None else user)
    try:
        connection = socket.socket(family)
    finally:
        os.seteuid(ours)
    connection.settimeout(PATIENCE)
    connection.connect(address)
    return connection


def status(address, user=None, **headers):
    with closing(http.client.HTTPConnection("localhost")) as client:
        client.sock = connect(address, user)
        client.request("POST", "/mcp", LIST, HEADERS | {name.replace("_", "-"): headers[name] for name in headers})
        return client.getresponse().status


@contextmanager
def asgi_server(name, listener, folder, settings=""):
    (folder / "app.py").write_text(f"import mcpsh; app = mcpsh.asgi_app({str(KIT)!r}, {settings})")
    descriptor = listener.fileno()
    flags = ["--fd", str(descriptor)] if name == "uvicorn" else ["--bind", f"fd://{descriptor}", "--workers", "0"]
    command = [sys.executable, "-m", name, "app:app", *flags]
    with listener, subprocess.Popen(command, cwd=folder, pass_fds=[descriptor]) as process:
        try:
            yield listener.getsockname()
        finally:
            process.terminate()


def need_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")


@pytest.mark.parametrize(
    ("address", "host"),
    [("0", "127.0.0.1"), ("0", "::ffff:127.0.0.1"), ("127.0.0.2:0", "127.0.0.2"), ("[::1]:0", "::1")],
)
def test_another_user_is_refused(address, host):
    needs.linux()
    if ":" in host:
        need_ipv6()
    with Http(KIT, address=address) as server:
        assert [status((host, server.port), user) for user in (None, STRANGER)] == [200, 403]
        assert server.logged(message="listening")["auth"] == "user"


def test_a_server_of_an_ordinary_user_admits_that_user_and_root():
    needs.linux()
    with Http(
        KIT,
        wrapper=patched(
            "import mcpsh.transports.http_access as a, types; a.os = types.SimpleNamespace(geteuid=lambda: 1234)"
        ),
    ) as server:
        assert [status(("127.0.0.1", server.port), user) for user in (1234, 0, STRANGER)] == [200, 200, 403]


def test_a_token_or_no_auth_admits_another_user_and_a_proxy():
    with Http(KIT, "--no-auth") as open_to_all, Http(KIT, env={"MCPSH_TOKEN": "the-token"}) as guarded:
        for server in (open_to_all, guarded):
            headers = {"Authorization": "Bearer the-token", "X-Forwarded-For": "192.0.2.1"}
            assert status(("127.0.0.1", server.port), STRANGER, **headers) == 200


def test_a_proxy_does_not_lend_its_user_to_its_clients():
    needs.linux()
    with Http(KIT) as server:
        for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "CF-Connecting-IP", "Via"):
            assert status(("127.0.0.1", server.port), **{name: "192.0.2.1"}) == 403


def test_a_closed_socket_is_nobodys():
    """The kernel reports it as root's, or reports a listener that has taken its port."""
    needs.linux()
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as other:
        server = listener.getsockname()
        with connect(server) as connection, listener.accept()[0]:
            client = connection.getsockname()
            connection.shutdown(socket.SHUT_WR)
            assert peers.user_of(client, server) == os.geteuid()
            connection.close()
            assert peers.user_of(client, server) is None
        for nobody in (other.getsockname(), ("127.0.0.1", 0), ("testclient", 1), ("::1", 1), ("127.0.0.1", None)):
            assert peers.user_of(nobody, server) is None


@pytest.mark.parametrize("name", ["uvicorn", "hypercorn"])
@pytest.mark.parametrize("is_dual_stack", [False, True])
def test_under_an_asgi_server(tmp_path, name, is_dual_stack):
    needs.linux()
    if is_dual_stack:
        need_ipv6()
        listener = socket.create_server(("::ffff:127.0.0.1", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("127.0.0.1", 0))
    with asgi_server(name, listener, tmp_path) as (_, port, *_), connect(address := ("127.0.0.1", port)) as ours:
        assert [status(address, user) for user in (None, STRANGER)] == [200, 403]
        # uvicorn takes the client's address from this header, if the request comes from loopback.
        assert status(address, STRANGER, X_Forwarded_For="{}:{}".format(*ours.getsockname())) == 403


@pytest.mark.parametrize(("settings", "expected"), [("", 403), ("no_auth=True", 200)])
def test_on_a_unix_socket_nobody_can_be_identified(tmp_path, monkeypatch, settings, expected):
    needs.linux()
    monkeypatch.chdir(tmp_path)  # the path of a socket must be short
    with asgi_server("uvicorn", socket.create_server("socket", family=socket.AF_UNIX), tmp_path, settings) as address:
        assert status(address) == expected


def test_a_system_that_does_not_tell_needs_a_token(monkeypatch):
    monkeypatch.delenv("MCPSH_NO_AUTH", raising=False)
    as_on_macos = patched("import mcpsh.auth.peers as p, types; p.sys = types.SimpleNamespace(platform='darwin')")
    done = subprocess.run(
        [*as_on_macos, MCPSH, "serve", KIT, "--http", "0"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 2 and all(word in done.stderr for word in ("needs a token", "MCPSH_TOKEN", "--no-auth"))
    with Http(KIT, wrapper=as_on_macos, env={"MCPSH_TOKEN": "the-token"}) as server:
        assert status(("127.0.0.1", server.port), Authorization="Bearer the-token") == 200
    monkeypatch.setattr(peers, "user_of", lambda client, server: None)
    with pytest.raises(McpshError, match="needs a token"):
        asgi_app(KIT)
    assert asgi_app(KIT, no_auth=True)
