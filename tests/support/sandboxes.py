"""Folders and listeners to try a sandbox on. Every denial is tried on one of these."""

import http.server
import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support import needs, sandbox_kernel
from tests.support.commands import MCPSH, mcpsh
from tests.support.servers import Stdio

RUN = '# @param code string\ntool_run() { eval "$code"; }\n'
PRIVATE = "what the script must never see"
IS_SANDBOXED = bool(os.environ.get("TEST_SANDBOX"))  # whether the engine's tests are running under one
_NOBODY = 65534


class Place:
    """A script's folder `app`, and beside it `in`, `out` and `outside`, each with a `file`."""

    def __init__(self, folder, as_nobody=False, landlock=None):
        self.folder = folder
        self.landlock = landlock  # the version to stand in for the kernel's own
        self.as_user = []
        if as_nobody:
            self.as_user = [needs.program("setpriv"), f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
        for name in ("app", "in", "out", "outside", "tmp", "home"):
            (folder / name).mkdir()
        for name, content in (("in", "given"), ("out", "old"), ("outside", PRIVATE)):
            (folder / name / "file").write_text(content)
        self.env = {"HOME": str(folder / "home")}
        if as_nobody:  # whose shell may be unable to enter the checkout
            shutil.copytree(needs.ROOT / "mcpsh", folder / "lib/mcpsh", ignore=shutil.ignore_patterns("*.pyc.*"))
            path = os.pathsep.join(filter(None, [str(folder / "lib"), os.environ.get("PYTHONPATH")]))
            self.env |= {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": path}

    def __truediv__(self, name):
        return self.folder / name

    def script(self, header="# @sandbox", body=RUN, name="tools.sh"):
        path = self / "app" / name
        if self.landlock and "@sandbox" in header:
            header += "\n# @sandbox signals"
        path.write_text(f"{header}\n\n{body}")
        return path

    def _wrapper(self):
        wrapper = sandbox_kernel.wrapper(self.landlock) if self.landlock else []
        if self.as_user:
            subprocess.run(["chown", "-R", f"{_NOBODY}:{_NOBODY}", self.folder], check=True)
            # The host needs this to reach a Python under /root. The shell does not inherit it.
            wrapper += [*self.as_user, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
        return wrapper

    def serve(self, script, *flags, env=None, wrapper=(), **options):
        wrapper = [*self._wrapper(), *wrapper]
        return Stdio(script, *flags, env=self.env | (env or {}), wrapper=wrapper, cwd=self.folder, **options)

    def run_as_user(self, wrapper, *words):
        command = [*self._wrapper(), *wrapper, MCPSH, *words]
        return subprocess.run(command, env=os.environ | self.env, cwd=self.folder, capture_output=True, text=True)

    def command(self, *words, env=None, **options):
        return mcpsh(*words, env=self.env | (env or {}), cwd=self.folder, **options)

    def refusal(self, header, *flags, **options):
        """What a load says that must fail before any of the script has run."""
        said = self.command(
            "list", self.script(header, f"echo it-$((6 * 7)); exit 1\n{RUN}"), *flags, status=2, **options
        )
        assert "it-42" not in said.stderr and "fix: " in said.stderr
        return said.stderr


@contextmanager
def open_place(as_nobody=False, landlock=None):
    """Outside pytest's own folder, which another user cannot enter."""
    with tempfile.TemporaryDirectory(prefix="test-") as folder:
        yield Place(Path(folder).resolve(), as_nobody and os.getuid() == 0, landlock)


@contextmanager
def web_server(tls=None):
    """On loopback. Its `hits` are the paths that were asked for, with their `headers`. /echo gives a token back."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.hits.append(self.path)
            server.headers.append(self.headers)
            body = self.headers["Authorization"].encode() if self.path == "/echo" else b"hello"
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits, server.headers = [], []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
