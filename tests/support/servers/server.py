"""Starting a server, talking to it on any transport, and checking how it ends."""

import itertools
import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import schemas
from tests.support.commands import MCPSH
from tests.support.needs import ROOT
from tests.support.servers.messages import EVERY_CAPABILITY, STATELESS, Result, meta
from tests.support.servers.waiting import PATIENCE, eventually, is_alive, of_each

KIT = ROOT / "tests/fixtures/kit.sh"
SECRET = "hunter2-s3cret"
_recent_servers = deque(maxlen=8)


def shortened(module, **constants):
    """A wrapper that runs mcpsh with other values for some of a module's timeouts."""
    checks = "".join(f"assert module.{name}; module.{name} = {value}; " for name, value in constants.items())
    return [
        sys.executable,
        "-c",
        f"import sys, mcpsh.cli, {module} as module; {checks}del sys.argv[0]; mcpsh.cli.main()",
    ]


def logged_errors():
    """For the report of a failed test, as only the log has the traceback of a fault in the host."""
    found = ([json.dumps(r) for r in server.log() if r["level"] == "ERROR"][-3:] for server in _recent_servers)
    return ["\n".join(errors) for errors in found if errors]


class Server:
    def __init__(
        self,
        script,
        *flags,
        revision=STATELESS,
        capabilities=EVERY_CAPABILITY,
        env=None,
        wrapper=(),
        client="test",
        program=MCPSH,
        **options,
    ):
        self.revision = revision
        self.capabilities = capabilities
        self.client = {"name": client, "version": "1"}
        self.folder = Path(tempfile.mkdtemp(prefix="test-"))
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.expected_status = 0
        self.inbox = queue.Queue()
        self.unclaimed = []
        self._methods = {}
        self._ids = itertools.count(1)
        self._log_offset = 0
        self._records = []
        _recent_servers.append(self)
        command = [
            *wrapper,
            program,
            "serve",
            script,
            "--log-file",
            self.folder / "log",
            "--log-format",
            "json",
            *flags,
        ]
        environment = {
            name: value
            for name, value in {**os.environ, "TMPDIR": self.temporary, **(env or {})}.items()
            if value is not None
        }
        with open(self.folder / "stderr", "wb") as stderr:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=environment,
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        try:
            self.connect()
            return self.shake_hands()
        except BaseException:
            self.process.kill()
            raise

    def shake_hands(self):
        if self.revision and self.revision != STATELESS:
            hello = {"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": self.client}
            self.introduction = self.result("initialize", **hello)
            self.notify("notifications/initialized")
        return self

    def __exit__(self, error_type, *_):
        try:
            self.process.terminate()
            status = self.process.wait(PATIENCE)
            if not error_type:
                assert not (said := (self.folder / "stderr").read_text()), said
                assert status == self.expected_status
                eventually(lambda: not self.processes() and not list(self.temporary.iterdir()))
        finally:
            self.process.kill()
            self.disconnect()
            for pipe in (self.process.stdin, self.process.stdout):
                with suppress(BrokenPipeError):
                    pipe.close()
            self.log()
            shutil.rmtree(self.folder, ignore_errors=True)  # a process that lingers for its jobs may be opening the log

    def processes(self):
        """All that this server started, found by the TMPDIR that they inherit or the watchdog names."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("TMPDIR", "").startswith(str(self.temporary)) or str(
                    self.temporary
                ) in "".join(process.cmdline())
                if is_ours and process.pid != self.process.pid and is_alive(process.pid):
                    found.append(process)
        return found

    def host(self):
        """The process that serves. For a script with jobs, the one that was started is only its front."""
        is_python = of_each(self.processes(), lambda each: "serve" in each.cmdline() and each)
        return next(filter(None, is_python), None) or psutil.Process(self.process.pid)

    def programs(self):
        """The names of those that are not our own shells."""
        return [name for name in of_each(self.processes(), psutil.Process.name) if name != "bash"]

    def log(self):
        with suppress(FileNotFoundError), open(self.folder / "log", "rb") as file:
            file.seek(self._log_offset)
            # The server may be in the middle of a line. Leave that line, and all after it, for the next look.
            lines = list(itertools.takewhile(lambda line: line.endswith(b"\n"), file))
            self._log_offset += sum(map(len, lines))
            self._records += map(json.loads, lines)
        return self._records

    def forget(self):
        """Empty the log, and drop what is kept of past requests, which a long run has no room for."""
        os.truncate(self.folder / "log", 0)
        self._log_offset, self._records, self._methods = 0, [], {}

    def logged(self, **fields):
        return eventually(lambda: next((r for r in reversed(self.log()) if fields.items() <= r.items()), None))

    def record_of(self, result):
        return self.logged(message="call", id=result.failure["correlationId"], outcome=result.code)

    def message(self, method, **params):
        if self.revision == STATELESS:
            params["_meta"] = {
                **meta(self.capabilities),
                "io.modelcontextprotocol/clientInfo": self.client,
                **params.get("_meta", {}),
            }
        return {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}

    def start(self, method, **params):
        message = self.message(method, **params)
        self._methods[message["id"]] = method
        self.send(message)
        return message["id"]

    def start_call(self, tool, **arguments):
        return self.start("tools/call", name=tool, arguments=arguments)

    def notify(self, method, **params):
        self.send({"jsonrpc": "2.0", "method": method, "params": params})

    def receive(self, wanted=lambda message: True):
        message = next(filter(wanted, self.unclaimed), None)
        if message:
            self.unclaimed.remove(message)
        while not message:
            message = json.loads(self.inbox.get(timeout=PATIENCE))
            for each in message if isinstance(message, list) else [message]:
                schemas.check(self.revision or STATELESS, each, self._methods.get(each.get("id")))
            if not wanted(message):
                self.unclaimed.append(message)
                message = None
        return message

    def reply(self, id):
        return self.receive(lambda message: "method" not in message and message["id"] == id)

    def notification(self, method):
        return self.receive(lambda message: message.get("method") == method)["params"]

    def notifications(self, method):
        """Those that came before the last reply."""
        found = [message for message in self.unclaimed if message.get("method") == method]
        self.unclaimed = [message for message in self.unclaimed if message not in found]
        return [message["params"] for message in found]

    def finish(self, id):
        reply = self.reply(id)
        assert "result" in reply, reply
        return Result(reply["result"])

    def result(self, method, **params):
        return self.finish(self.start(method, **params))

    def error(self, method, **params):
        return self.reply(self.start(method, **params))["error"]

    def call(self, tool, /, **arguments):
        return self.result("tools/call", name=tool, arguments=arguments)

    def run(self, code, tool="run"):
        return self.call(tool, code=code)

    def converse(self, answer, method="tools/call", **params):
        """Make a request, and give each question to `answer`, in the manner of this era."""
        id = self.start(method, **params)
        while True:
            message = self.receive(lambda each, id=id: "id" in each and ("method" in each or each["id"] == id))
            if "method" in message:
                self.send({"jsonrpc": "2.0", "id": message["id"], "result": answer(message)})
            elif questions := message["result"].get("inputRequests"):
                responses = {key: answer(question) for key, question in questions.items()}
                id = self.start(
                    method, **params, inputResponses=responses, requestState=message["result"]["requestState"]
                )
            else:
                return Result(message["result"])
