"""Idle connections, and clients that do not read their responses."""

import http.client
import json
import select
import signal
import socket
import sys
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.servers import KIT, PATIENCE, Http, eventually, shortened

LISTENING = "mcpsh.transports.http_listener"
SIZE = 10_000_000
HUGE = (
    f"# @max-output 11m\ntool_a() {{ mcp_progress 1; head -c {SIZE} /dev/zero | tr '\\0' x; }}\ntool_b() {{ echo b; }}"
)
# The event loop's clock jumps by 61 s at each SIGUSR1.
JUMPING_CLOCK = """\
import asyncio, signal, sys, time, mcpsh.cli
jumps = []
signal.signal(signal.SIGUSR1, lambda *_: jumps.append(61))
asyncio.BaseEventLoop.time = lambda self: time.monotonic() + sum(jumps)
del sys.argv[0]
mcpsh.cli.main()
"""


def connect(server, stack):
    client = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)))
    client.connect()
    return client


def health(client):
    client.request("GET", "/healthz")
    with client.getresponse() as response:
        response.read()
        return response.status


def ask_and_do_not_read(server, stack, **params):
    client, message = connect(server, stack), server.message("tools/call", name="a", **params)
    client.request("POST", "/mcp", json.dumps(message), server.headers_for(message))
    return client


def wait_for_calls(server, count):
    eventually(lambda: sum(record.get("tool") == "a" for record in server.log()) == count)
    assert server.call("b").text == "b"


def text_of(client):
    return json.loads(client.getresponse().read().rpartition(b"data: ")[2])["result"]["content"][0]["text"]


def test_an_idle_connection_is_kept_for_over_a_minute_and_then_closed():
    with Http(KIT, wrapper=[sys.executable, "-c", JUMPING_CLOCK]) as server, ExitStack() as stack:
        unused, used, left = (connect(server, stack) for _ in range(3))
        assert health(used) == health(left) == 200
        server.process.send_signal(signal.SIGUSR1)
        assert server.call("count").text == "1"  # by now the timers that are due have run
        assert health(unused) == health(used) == 200
        server.process.send_signal(signal.SIGUSR1)
        assert not left.sock.recv(1)


@pytest.mark.parametrize(("patience", "status"), [(0, 200), (600, 503)])
def test_at_the_limit_a_connection_that_has_long_been_idle_makes_room(patience, status):
    wrapper = shortened(LISTENING, _MAX_CONNECTIONS=3, _CROWDED_IDLE_SECONDS=patience)
    with Http(KIT, wrapper=wrapper) as server, ExitStack() as stack:
        clients = [connect(server, stack) for _ in range(3)]
        assert [health(client) for client in reversed(clients)] == [200] * 3
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as late:
            assert select.select([late, clients[2].sock], [], [], PATIENCE)[0] == [
                late if patience else clients[2].sock
            ]
            if not patience:
                late.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert int(late.recv(12)[9:]) == status
        assert health(clients[0]) == health(clients[1]) == 200


@pytest.mark.parametrize("params", [{}, {"_meta": {"progressToken": 1}}], ids=["json", "events"])
def test_clients_that_do_not_read_cost_little_memory_and_lose_nothing(write, params):
    with Http(write(HUGE), "--max-concurrent", "2") as server, ExitStack() as stack:
        process = psutil.Process(server.process.pid)
        assert server.call("b").text == "b"
        before, descriptors = process.memory_info().rss, process.num_fds()
        clients = [ask_and_do_not_read(server, stack, **params) for _ in range(30)]
        wait_for_calls(server, 30)
        assert process.memory_info().rss - before < 200e6
        assert all(text_of(client) == "x" * SIZE for client in clients[::2])
        stack.close()
        eventually(lambda: len(process.net_connections("tcp")) == 1)
        eventually(lambda: process.num_fds() <= descriptors + 15)  # a second worker slot may be left
        assert sys.platform != "linux" or eventually(lambda: process.memory_info().rss - before < 50e6)


def test_past_the_bound_the_response_that_has_waited_longest_is_cut_off(write):
    wrapper = shortened("mcpsh.transports.http_backlog", _MAX_BYTES=2.5 * SIZE, _MEMORY_BYTES=0)
    with Http(write(HUGE), wrapper=wrapper) as server, ExitStack() as stack:
        clients = []
        for count in (1, 2, 3):
            clients.append(ask_and_do_not_read(server, stack))
            wait_for_calls(server, count)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            text_of(clients[0])
        assert text_of(clients[1]) == text_of(clients[2]) == "x" * SIZE
