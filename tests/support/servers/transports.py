"""The two ways to reach a server."""

import base64
import http.client
import json
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.servers.messages import STATELESS
from tests.support.servers.server import Server
from tests.support.servers.waiting import PATIENCE


class Stdio(Server):
    def connect(self):
        self._reader = threading.Thread(
            target=lambda: [self.inbox.put(line) for line in self.process.stdout], daemon=True
        )
        self._reader.start()

    def disconnect(self):
        self._reader.join(PATIENCE)

    @property
    def is_reading(self):
        return self._reader.is_alive()

    def send(self, message):
        self.send_bytes(json.dumps(message).encode() + b"\n")

    def send_bytes(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def cancel(self, id):
        self.notify("notifications/cancelled", requestId=id)

    def listen(self):
        """Messages that belong to no request already arrive."""


class Http(Server):
    def __init__(self, script, *flags, address="0", **options):
        super().__init__(script, "--http", address, *flags, **options)
        self.session = None
        self._connections = {}
        self._threads = []

    def connect(self):
        self.url = self.logged(message="listening")["url"]
        self.port = urlsplit(self.url).port

    def disconnect(self):
        for thread in self._threads:
            thread.join(PATIENCE)

    def headers_for(self, message):
        headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        params = message.get("params") if isinstance(message, dict) else None
        params = params if isinstance(params, dict) else {}
        if self.session:
            headers |= {"Mcp-Session-Id": self.session, "MCP-Protocol-Version": self.revision}
        if version := params.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion"):
            headers |= {"MCP-Protocol-Version": version, "Mcp-Method": message["method"]}
            if isinstance(name := params.get("name", params.get("uri", params.get("taskId"))), str):
                headers["Mcp-Name"] = f"=?base64?{base64.b64encode(name.encode()).decode()}?="
        return headers

    def http(self, message=None, headers=None, method="POST", path="/mcp", port=None):
        """One plain exchange: the status, the headers and the body. A header set to None is left out."""
        connection = http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=PATIENCE)
        try:
            body = message if message is None or isinstance(message, bytes) else json.dumps(message)
            sent = {
                name: value
                for name, value in (self.headers_for(message) | (headers or {})).items()
                if value is not None
            }
            connection.request(method, path, body, sent)
            response = connection.getresponse()
            body = response.read()
            return response.status, response.headers, json.loads(body) if body.startswith((b"{", b"[")) else body
        finally:
            connection.close()

    def send(self, message):
        id = message.get("id") if isinstance(message, dict) and "method" in message else None
        self._open("POST", json.dumps(message).encode(), self.headers_for(message), id if isinstance(id, int) else None)

    def send_bytes(self, data):
        self._open("POST", data, self.headers_for(None), None)

    def listen(self):
        self._open("GET", None, self.headers_for(None), id := next(self._ids)).wait(PATIENCE)
        return id

    def cancel(self, id):
        if self.revision == STATELESS:
            self.hang_up(id)
        else:
            self.notify("notifications/cancelled", requestId=id)

    def hang_up(self, id):
        with suppress(KeyError, OSError):  # it may have finished
            self._connections[id].shutdown(socket.SHUT_RDWR)

    def _open(self, method, body, headers, id):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(method, "/mcp", body, headers)
        self._connections[id] = connection.sock
        started = threading.Event()

        def read():
            with suppress(OSError, http.client.HTTPException), connection.getresponse() as response:
                self.session = response.headers.get("Mcp-Session-Id", self.session)
                started.set()
                for line in response:
                    if line.startswith((b"data: ", b"{", b"[")):
                        self.inbox.put(line.removeprefix(b"data: "))
            self._connections.pop(id, None)
            connection.close()

        self._threads = [*filter(threading.Thread.is_alive, self._threads), threading.Thread(target=read, daemon=True)]
        self._threads[-1].start()
        return started
