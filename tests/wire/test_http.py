"""What only the HTTP transport has: guards, headers, status codes, sessions and the drain."""

import base64
import http.client
import json
import socket
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from tests.support.commands import mcpsh
from tests.support.servers import KIT, PATIENCE, Http, Result, eventually, is_alive, pid_in, shortened

TOKEN = "a-token-for-tests"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
LISTENING = "mcpsh.transports.http_listener"
HUGE = "# @max-output 10m\ntool_a() { head -c 9000000 /dev/zero | tr '\\0' x; }"


@pytest.fixture(scope="module")
def server():
    with Http(
        KIT,
        "--allow-host",
        "mcp.example",
        "--allow-origin",
        "https://app.example",
        capabilities={},
        env={"MCPSH_TOKEN": TOKEN},
    ) as server:
        yield server


def call(server, tool, **arguments):
    return server.message("tools/call", name=tool, arguments=arguments)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Authorization": None}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Authorization": f"Basic {TOKEN}"}, 401),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://app.example"}, 200),
        *(
            ({"Origin": origin}, 403)
            for origin in ("https://evil.example", "http://localhost.evil.example", "null", "http://[")
        ),
        ({"Host": "MCP.example:8443"}, 200),
        *(({"Host": host}, 403) for host in ("evil.example", "evil.example@localhost", "0.0.0.0")),
        ({"Content-Type": "text/plain"}, 415),
        ({"Accept": "application/json"}, 200),
        ({"Mcp-Session-Id": "ignored in a stateless request"}, 200),
    ],
)
def test_guards(server, headers, status):
    got, _, body = server.http(call(server, "count"), AUTH | headers)
    assert got == status and ("result" in body if status == 200 else body["error"]["message"])


def test_the_token_is_hidden_from_tools(server):
    environment = Result(server.http(call(server, "run", code="env"), AUTH)[2]["result"]).text
    assert "MCP_CALL_ID=" in environment and "MCPSH" not in environment


def wrapped(value):
    return f"=?base64?{base64.b64encode(value.encode()).decode()}?="


@pytest.mark.parametrize(
    ("region", "headers", "status"),
    [
        ("eu", {"Mcp-Param-Region": "eu"}, 200),
        (" é\n", {"Mcp-Param-Region": wrapped(" é\n")}, 200),
        ("eu", {}, 400),
        ("eu", {"Mcp-Param-Region": "us"}, 400),
        ("é", {"Mcp-Param-Region": "é"}, 400),
        (None, {"Mcp-Param-Region": "eu"}, 400),
        *(
            (None, {name: value}, 400)
            for name in ("Mcp-Method", "Mcp-Name", "MCP-Protocol-Version")
            for value in (None, "other")
        ),
    ],
)
def test_headers_must_agree_with_the_body(server, region, headers, status):
    message = call(server, "book", numTickets=1, region=region)
    got, _, body = server.http(message, AUTH | headers)
    assert (got, body["id"], body.get("error", {}).get("code")) == (
        status,
        message["id"],
        -32020 if status == 400 else None,
    )


def test_status_codes(server):
    assert server.http(server.message("nonsense"), AUTH)[0] == 404
    assert server.http(b"{", AUTH)[0] == 400
    assert server.http(call(server, "run", code="sleep 0.1; mcp_ask x Q"), AUTH)[0] == 400
    assert server.http(call(server, "run", code="false"), AUTH)[0] == 200
    assert server.http({"jsonrpc": "2.0", "method": "notifications/initialized"}, AUTH)[::2] == (202, b"")
    assert server.http(None, AUTH, "GET")[0] == server.http(None, AUTH, "DELETE")[0] == 405
    assert server.http(None, {"Host": "10.0.0.1"}, "GET", "/healthz")[::2] == (200, b"ok\n")


def test_progress_turns_the_response_into_a_stream(server):
    message = server.message("tools/call", name="run", arguments={"code": "mcp_progress 1"}, _meta={"progressToken": 1})
    _, headers, body = server.http(message, AUTH)
    assert (headers["Content-Type"], headers["X-Accel-Buffering"], body.count(b"data: ")) == (
        "text/event-stream",
        "no",
        2,
    )


HEAD = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\n".encode()


def test_an_offer_to_upgrade_keeps_the_body(server):
    """Java's client makes one with each request."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    status, _, body = server.http(call(server, "echo", text="whole"), AUTH | offer)
    assert (status, Result(body["result"]).text) == (200, "whole")


def test_oversized_stalled_and_idle_connections():
    cases = [
        (HEAD + b"Content-Length: 20000000\r\n\r\n", b"413"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n1000001\r\n" + b" " * (2**24 + 1), b"413"),
        (HEAD + b"Content-Length: 10\r\n\r\n{", b"408"),
        (HEAD, b""),
        (b"", b""),
    ]
    with (
        Http(KIT, env={"MCPSH_TOKEN": TOKEN}, wrapper=shortened(LISTENING, _IDLE_SECONDS=2)) as server,
        ExitStack() as stack,
    ):
        connections = []
        for sent, _ in cases:
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=40)))
            connections[-1].sendall(sent)
        assert [connection.recv(12)[9:] for connection in connections] == [status for _, status in cases]


def test_refusals_to_start(server, write, monkeypatch):
    assert "already in use" in mcpsh("serve", KIT, "--http", server.port, status=2).stderr
    monkeypatch.delenv("MCPSH_NO_AUTH", raising=False)
    assert "--no-auth" in mcpsh("serve", KIT, "--http", "0.0.0.0:0", status=2).stderr
    assert "is empty" in mcpsh("serve", KIT, "--http", "0", "--token-file", write("\n", "token"), status=2).stderr
    assert "not an address" in mcpsh("serve", KIT, "--http", "localhost", status=2).stderr


def test_a_token_file(write):
    with Http(KIT, "--token-file", write(f"{TOKEN}\r\n", "token")) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert [server.http(call(server, "count"), headers)[0] for headers in (AUTH, {})] == [200, 401]


def test_sessions_are_bounded_and_can_be_deleted():
    with Http(KIT, "--max-sessions", "2", revision="2025-11-25") as server:
        ping, initialize = server.message("ping"), server.message("initialize", protocolVersion="2025-11-25")
        sessions = [server.session] + [server.http(initialize)[1]["Mcp-Session-Id"] for _ in range(2)]
        assert server.http(None, {"Mcp-Session-Id": sessions[1]}, "DELETE")[0] == 200
        assert [server.http(ping, {"Mcp-Session-Id": id})[0] for id in sessions] == [404, 404, 200]
        assert server.http(ping, {"Mcp-Session-Id": sessions[2], "MCP-Protocol-Version": "1"})[0] == 400
        assert server.http(server.message("tools/list"), {"Mcp-Session-Id": None})[0] == 400


def test_a_handshake_clients_disconnect_is_no_cancellation(tmp_path):
    with Http(KIT, revision="2025-11-25") as server:
        id = server.start_call("run", code=f"cd {tmp_path}; touch began; sleep 0.5; touch ended")
        eventually((tmp_path / "began").exists)
        server.hang_up(id)
        eventually((tmp_path / "ended").exists)


def test_term_drains_and_then_stops_what_is_left(tmp_path, revision):
    with Http(KIT, "--drain", "2s", revision=revision) as server:
        quick = server.start_call(
            "run", code=f"cd {tmp_path}; touch began; until [ -e go ]; do sleep 0.02; done; echo done"
        )
        endless = server.start_call("hang", file=str(tmp_path / "pid"))
        child = pid_in(tmp_path / "pid")
        eventually((tmp_path / "began").exists)
        server.process.terminate()
        server.logged(message="draining")
        (tmp_path / "go").touch()
        assert server.finish(quick).text == "done"
        assert server.finish(endless).code == "retryable_transient_error"
        server.process.wait()
    assert not is_alive(child)


def test_a_stream_reopened_during_the_drain_does_not_hold_it_up():
    with (
        Http(KIT, revision="2025-11-25") as server,
        closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client,
    ):
        client.request("GET", "/mcp", headers=server.headers_for(None))
        stream = client.getresponse()
        server.process.terminate()
        stream.read()
        with suppress(ConnectionError):  # if it came too late for an answer
            client.request("GET", "/mcp", headers=server.headers_for(None))
            assert client.getresponse().status == 503
        server.process.wait(PATIENCE)


def test_a_slow_reader_gets_all_of_its_reply(write):
    with Http(write(HUGE), wrapper=shortened(LISTENING, _IDLE_SECONDS=2)) as server:
        message = server.message("tools/call", name="a")
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
            client.request("POST", "/mcp", json.dumps(message), server.headers_for(message))
            response = client.getresponse()
            with socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE) as idle:
                assert not idle.recv(1)  # so the reader has paused for longer than a connection may be idle
            assert json.loads(response.read())["result"]["content"][0]["text"] == "x" * 9_000_000


def test_a_reader_that_takes_nothing_is_dropped(write):
    with Http(write(HUGE), wrapper=shortened(LISTENING, _STALL_SECONDS=0.2)) as server:
        message = server.message("tools/call", name="a")
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
            client.request("POST", "/mcp", json.dumps(message), server.headers_for(message))
            response = client.getresponse()
            eventually(lambda: len(psutil.Process(server.process.pid).net_connections("tcp")) == 1)
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                response.read()


def test_a_client_that_accepts_only_events_gets_events(server):
    initialize = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-11-25"}}
    for message in (call(server, "count"), server.message("tools/list"), initialize):
        _, headers, body = server.http(message, AUTH | {"Accept": "text/event-stream"})
        assert headers["Content-Type"].startswith("text/event-stream")
        assert "result" in json.loads(body.partition(b"data: ")[2])


@pytest.mark.parametrize("content", ["one\ntwo\n", "one\x1b"])
def test_a_token_that_no_client_could_send_stops_the_start(write, content):
    stderr = mcpsh("serve", KIT, "--http", "0", "--token-file", write(content, "token"), status=2).stderr
    assert "more than one line" in stderr and "two" not in stderr
