"""Raw JSON-RPC clients that time a server and check every answer."""

import http.client
import json
import os
import select
import socket
import subprocess
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat

import psutil

VERSION = "2026-07-28"
META = {
    "io.modelcontextprotocol/protocolVersion": VERSION,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": {"name": "benchmark", "version": "1"},
}


def ms_since(started):
    return (time.perf_counter() - started) * 1000


def encode(id, method, params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": {**params, "_meta": META}}).encode()


def check(reply, expected):
    result = reply["result"]
    text = "".join(block["text"] for block in result["content"])
    assert not result.get("isError") and text.rstrip("\n") == expected.rstrip("\n"), f"wrong answer: {text:.200}"


class Server:
    def __init__(self, command):
        self.started = time.perf_counter()
        self._temporary = tempfile.TemporaryDirectory()
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"TMPDIR": self._temporary.name},
        )

    def tree(self):
        """By the TMPDIR that they inherit or the watchdog names, as some are orphans on purpose."""
        return [each for each in psutil.process_iter(["environ", "cmdline"]) if self._temporary.name in str(each.info)]

    def pss_mb(self):
        """Unlike RSS, this counts the pages that forked shells share only once."""
        return sum(process.memory_full_info().pss for process in self.tree()) / 1e6

    def peak_mb(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3

    def wakeups(self):
        tasks = [f"/proc/{process.pid}/task/{thread.id}" for process in self.tree() for thread in process.threads()]
        total = 0
        for task in tasks:
            with open(f"{task}/status") as status:
                total += sum(int(line.split()[1]) for line in status if "ctxt_switches" in line)
        return total

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=20)


class StdioServer(Server):
    """Single-threaded, and never blocks writing while replies are waiting."""

    def __init__(self, command):
        super().__init__(command)
        self._last_id = 0
        self._outgoing = bytearray()
        self._incoming = bytearray()
        self._replies = deque()
        os.set_blocking(self.process.stdin.fileno(), False)

    def send(self, method, params):
        self._last_id += 1
        self._outgoing += encode(self._last_id, method, params) + b"\n"
        self._flush()
        return self._last_id

    def receive(self):
        while not self._replies:
            readable, writable, _ = select.select(
                [self.process.stdout], [self.process.stdin] * bool(self._outgoing), [], 60
            )
            assert readable or writable, "no reply in 60 s"
            if writable:
                self._flush()
            if readable:
                chunk = os.read(self.process.stdout.fileno(), 1 << 20)
                assert chunk, "the server closed stdout"
                self._incoming += chunk
                if b"\n" in chunk:
                    *lines, self._incoming = self._incoming.split(b"\n")
                    self._replies += map(json.loads, lines)
        return self._replies.popleft()

    def _flush(self):
        del self._outgoing[: self.process.stdin.write(self._outgoing) or 0]

    def list_tools(self):
        self.send("tools/list", {})
        return self.receive()["result"]["tools"]

    def run(self, calls, in_flight=1):
        """`calls` are (tool, arguments, expected text). Returns each one's latency in ms."""
        calls, pending, latencies = iter(calls), {}, []
        while True:
            while len(pending) < in_flight and (call := next(calls, None)):
                started = time.perf_counter()
                pending[self.send("tools/call", {"name": call[0], "arguments": call[1]})] = started, call[2]
            if not pending:
                return latencies
            reply = self.receive()
            started, expected = pending.pop(reply["id"])
            latencies.append(ms_since(started))
            check(reply, expected)


class HttpServer(Server):
    def __init__(self, command):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        super().__init__([*command, str(self._port)])
        while ms_since(self.started) < 20_000:
            try:
                socket.create_connection(("127.0.0.1", self._port)).close()
                return
            except ConnectionRefusedError:
                time.sleep(0.02)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)

    def send(self, connection, id, tool, arguments, token):
        headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": VERSION,
            "Mcp-Method": "tools/call",
            "Mcp-Name": tool,
            **({"Authorization": f"Bearer {token}"} if token else {}),
        }
        connection.request("POST", "/mcp", encode(id, "tools/call", {"name": tool, "arguments": arguments}), headers)

    def run(self, calls, in_flight=1, token=None):
        calls = list(calls)
        with ThreadPoolExecutor(in_flight) as threads:
            shares = [calls[start::in_flight] for start in range(in_flight)]
            return list(chain(*threads.map(self._run_on_one_connection, shares, repeat(token))))

    def _run_on_one_connection(self, calls, token):
        connection, latencies = self.connect(), []
        for id, (tool, arguments, expected) in enumerate(calls):
            started = time.perf_counter()
            self.send(connection, id, tool, arguments, token)
            body = connection.getresponse().read()
            reply = json.loads(body[body.index(b"{") :])
            latencies.append(ms_since(started))
            check(reply, expected)
        connection.close()
        return latencies
