"""Real programs run under the defaults, and a denial names the key that would allow it."""

import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.sandboxes import RUN, web_server

TOOLS = needs.ROOT / "tools"


def test_usual_programs(place):
    (place / "home/.gitconfig").write_text("[user]\nname = Ann\nemail = ann@example.com")
    programs = [Path(needs.program(name)).name for name in ("git", "sqlite3", "jq", "node")]
    script = place.script(f"# @sandbox write=out\n# @requires python {' '.join(programs)}")
    with place.serve(script, env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}) as server:
        for code, said in (
            ("cd out && git init -q && git add . && git commit -qm First && git log --format=%an", "Ann"),
            ("sqlite3 out/a.db 'CREATE TABLE t(a); INSERT INTO t VALUES (7); SELECT a FROM t'", "7"),
            ("jq .a <<<'{\"a\": 1}'", "1"),
            ("python -c 'import anyio, asyncio, ssl, sqlite3; print(asyncio.run(asyncio.sleep(0, 2)))'", "2"),
            ('node -p \'require("child_process").execSync("echo 3").toString().trim()\'', "3"),
            ("whoami >/dev/null && date -d @0 -u +%Y", "1970"),
        ):
            assert server.run(code).text == said


def test_https_through_the_proxy(place):
    key, certificate = place / "outside/key", place / "in/certificate"
    request = [needs.program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with web_server(context) as web, place.serve(place.script("# @sandbox read=in net=localhost")) as server:
        assert server.run(f"curl -fsS --cacert {certificate} https://localhost:{web.server_port}/").text == "hello"
        assert "(60)" in str(server.run(f"curl -fsS https://localhost:{web.server_port}/"))  # the system's were read


def test_layouts_of_package_managers(place):
    def install(program, library, link=None):
        for name, content in ((program, f"#!/bin/sh\ncat {place / library}"), (library, "ok")):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_text(content)
        (place / program).chmod(0o755)
        if link:
            (place / link).parent.mkdir(parents=True)
            (place / link).symlink_to(place / program)
        return str((place / (link or program)).parent)

    folders = [
        install("brew/Cellar/a/1/bin/a", "brew/Cellar/dependency/2/lib/x", "brew/bin/a"),
        install("home/.nvm/versions/node/v22/bin/b", "home/.nvm/versions/node/v22/lib/x"),
        install("home/.pyenv/shims/c", "home/.pyenv/versions/3/lib/x"),
        install("home/.local/bin/d", "home/.local/share/keyring"),
    ]
    with place.serve(
        place.script("# @sandbox\n# @requires a b c d"), env={"PATH": ":".join([*folders, os.defpath])}
    ) as server:
        assert server.run("a; b; c").text == "okokok"
        assert server.record_of(server.run("d"))["detail"].endswith("share/keyring")


def test_a_denial_names_its_key(place):
    (place / "outside/mine").write_text("#!/bin/sh")
    (place / "outside/mine").chmod(0o755)
    subprocess.run([needs.program("git"), "init", "-q", place / "home/repo"], check=True)
    node = Path(needs.program("node")).name
    script = place.script(f"# @sandbox read=in\n# @requires {node}\n# @env REPO default=home/repo")
    with place.serve(script, env={"PATH": f"{place / 'outside'}:{os.environ['PATH']}"}) as server:
        for code, key in (
            ("cat outside/file", "read=./outside/file"),
            ("ls outside", "read=./outside"),
            ("read -r <outside/file", "read=./outside/file"),
            ("echo 'awk: cannot open outside/file (Permission denied)' >&2; false", "read=./outside/file"),
            ("cd outside && cat file", "read= for the folder that the tool changed to"),
            ('git -C "$REPO" status', "read=./home/repo"),
            ('mv out/file "$TMPDIR"', "write=./out"),
            ("echo x >in/file", "write=./in/file"),
            ("echo x >out/new", "write=./out"),
            ("mkdir out/new", "write=./out"),
            ("rm out/file", "write=./out"),
            ("echo x >'out/a b'", "write=./out"),
            ("tar cf out/a.tar in/file", "write=./out"),
            (f"{needs.program('git')} init -q out/new", "write=./out"),
            ("""node -e 'fs.writeFileSync("out/new", "")'""", "write=./out"),
            ("mine", "@requires mine"),
            (f"touch {server.temporary}/new", '"$TMPDIR" in place of the temporary folder'),
            (f"{needs.program('sqlite3')} outside/file 'SELECT * FROM t'", "read=./outside/file"),
        ):
            result = server.run(code)
            assert result.code == "policy_blocked" and key not in str(result)
            assert server.record_of(result)["detail"].replace(str(place.folder), ".").endswith(f" with {key}")
        assert server.run("cat in/missing").code == server.run("false").code == "tool_error"
        assert server.run("cat outside/file || mcp_fail stale_state Mine").code == "stale_state"
    assert (
        f"read={place / 'out/file'}"
        in place.command("call", "app/tools.sh", "run", "code=cat out/file", status=1).stderr
    )
    script = place.script(body=f"source outside/file\n{RUN}")
    assert f"read={place / 'outside/file'}" in place.command("list", script, status=2).stderr


@pytest.mark.parametrize(
    ("name", "call", "said"),
    [
        ("git", ["git_status"], "?? file"),
        ("files", ["files_read", "file=file"], "given"),
        ("notes", ["notes_create", "name=a", "text=b"], "version"),
        ("backup", ["backup_create"], ".tar.gz"),
        ("sqlite", ["sqlite_execute", "sql=CREATE TABLE t(a)"], "changes"),
        ("tickets", ["check_age", "show=cellar", "age=30"], ""),
    ],
)
def test_examples(place, name, call, said):
    if name == "sqlite":
        needs.program("sqlite3")
    subprocess.run([needs.program("git"), "init", "-q", place / "in"], check=True)
    (place / "out/db").touch()
    env = dict.fromkeys(["GIT_REPO", "FILES_ROOT", "BACKUP_SOURCE"], "in") | {
        "SQLITE_DB": "out/db",
        "BOOKINGS_FILE": "out/db",
    }
    env |= dict.fromkeys(["NOTES_DIR", "BACKUP_DIR", "SQLITE_DIR"], "out")
    assert said in place.command("call", TOOLS / f"{name}.toml", *call, env=env, stdin="y\n").stdout


def test_the_sqlite_example_reads_a_wal_database_without_writing(place):
    sql = "PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 42 AS a"
    subprocess.run([needs.program("sqlite3"), place / "out/a?b.db", sql], check=True, capture_output=True)
    env = {"SQLITE_DIR": "out", "SQLITE_DB": "out/a?b.db"}
    done = place.command("call", TOOLS / "sqlite.toml", "sqlite_query", "sql=SELECT * FROM t", env=env)
    assert done.stdout == '{"rows":[{"a":42}]}\n' and sorted(os.listdir(place / "out")) == ["a?b.db", "file"]
