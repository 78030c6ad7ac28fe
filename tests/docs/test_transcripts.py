"""The manual's examples run, and print what it shows."""

import http.server
import json
import os
import re
import subprocess
import threading
import urllib.request

import pytest

from tests.support import docs, needs
from tests.support.commands import MCPSH, mcpsh
from tests.support.legacy_servers import upstream
from tests.support.servers import Stdio, eventually


@pytest.fixture
def follow(write, tmp_path):
    """Return a function that follows a page or a section, as a reader would, and returns how many commands it ran.

    A block of code goes to the file that its first line names, or to `script`. In the output, `…` stands for any text.
    """

    def follow(text, script=None, **variables):
        json_files = iter(["config.json", "tools.json"])
        path = f"{os.path.dirname(MCPSH)}:{os.environ['PATH']}"
        env = {**os.environ, "HOME": str(tmp_path), "PATH": path, **variables}
        commands = 0
        for language, code in docs.blocks_in(text):
            if language in ("bash", "toml", "python"):
                with (tmp_path / (script or code.split()[1])).open("a") as file:
                    file.write(code + "\n")
            elif language in ("make", "just"):
                needs.program(language)
                write(code, code.split()[1])
            elif language == "json":
                write(code, next(json_files))
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                    if (program := command.split()[0]) in ("bats", "sqlite3"):
                        needs.program(program)
                    done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
                    expected = re.escape(shown).replace("…", ".*")
                    assert re.fullmatch(expected, done.stdout, re.DOTALL), command + done.stdout + done.stderr
                    commands += 1
        return commands

    return follow


@pytest.mark.parametrize(
    ("page", "script"),
    [
        ("../README.md", "tools.sh"),
        ("tutorial.md", "todo.sh"),
        *((page, None) for page in ("reference.md", "bundles.md", "tasks.md", "secrets.md")),
        *((page, None) for page in ("migrating.md", "servers.md", "python.md", "testing.md")),
    ],
)
def test_pages(follow, write, page, script):
    if page == "migrating.md":
        write(upstream("e4fd19c"), "mcpserver_core.sh")
    assert follow(docs.read(page), script)


API, SERVER = "Call an HTTP API", "Start a development server"
RECIPES = re.findall(r"^## (.*)", docs.read("cookbook.md"), re.MULTILINE)


@pytest.mark.parametrize("recipe", [each for each in RECIPES if each not in (API, SERVER)])
def test_recipes(follow, recipe):
    assert follow(docs.section("cookbook.md", recipe))


def test_the_recipe_for_an_api(follow, tmp_path):
    needs.program("curl"), needs.program("jq")
    requests = []
    answers = [
        (200, {"orders": [{"id": 1}, {"id": 2}], "next_page": 2}),
        (200, {"orders": [{"id": 3}]}),
        *((status, {}) for status in (429, 401, 503)),
    ]

    class Shop(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            status, body = answers.pop(0)
            self.send_response(status)
            self.send_header("Retry-After", "30")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Shop) as shop:
        threading.Thread(target=shop.serve_forever, args=(0.01,), daemon=True).start()
        env = {"API_URL": f"http://127.0.0.1:{shop.server_port}", "API_TOKEN": "t0ken-4711", "no_proxy": "*"}
        try:
            assert follow(docs.section("cookbook.md", API), **env)
            with Stdio(tmp_path / "orders.sh", env=env) as server:
                assert [server.call("orders").code for _ in range(2)] == ["auth_required", "retryable_transient_error"]
        finally:
            shop.shutdown()
    assert requests[:2] == [(f"/orders?page={page}", "Bearer t0ken-4711") for page in (1, 2)]


def test_the_recipe_for_a_development_server(follow, write, tmp_path):
    follow(docs.section("cookbook.md", SERVER))
    write("Welcome", "site/index.html")
    script, opener = tmp_path / "preview.sh", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with Stdio(script, "--cwd", tmp_path) as server:
        id = server.call("preview", port=0)["_meta"]["mcpsh/job"]["id"]
        try:
            url = eventually(lambda: re.search(r"http://[\d.:]+/", server.call("mcpsh_wait", id=id, seconds=0.1).text))
            with opener.open(url[0]) as page:
                assert page.read() == b"Welcome"
        finally:
            server.call("mcpsh_cancel", id=id)
        eventually(lambda: "cancelled" in mcpsh("jobs", script).stdout)
        with pytest.raises(OSError, match="refused"):
            opener.open(url[0])
