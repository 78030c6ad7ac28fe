"""What only the stdio transport has: its ends, and a quick start."""

import json
import resource
import subprocess
from subprocess import PIPE

import psutil

from tests.support import needs
from tests.support.commands import MCPSH, mcpsh
from tests.support.servers import KIT, PATIENCE, Stdio, eventually, is_alive, meta, of_each, pid_in, request


def test_calls_in_flight_are_answered_after_stdin_ends():
    message = request("tools/call", name="run", arguments={"code": "sleep 0.3; echo late"}, _meta=meta())
    done = mcpsh("serve", KIT, stdin=json.dumps(message))
    assert json.loads(done.stdout)["result"]["content"][0]["text"] == "late"
    assert "chatter while loading" in done.stderr


def test_stdin_and_stdout_may_be_files(write, tmp_path):
    with write(json.dumps(request("ping")), "in").open() as source, (tmp_path / "out").open("w") as sink:
        subprocess.run([MCPSH, "serve", KIT], stdin=source, stdout=sink, stderr=subprocess.DEVNULL, check=True)
    assert json.loads((tmp_path / "out").read_text())["result"] == {}


def test_the_server_stops_when_its_reader_is_gone(tmp_path):
    with subprocess.Popen(
        [MCPSH, "serve", KIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
    ) as process:
        process.stdin.write(
            json.dumps(request("tools/call", name="hang", arguments={"file": f"{tmp_path}/pid"}, _meta=meta())).encode()
            + b"\n"
        )
        child = pid_in(tmp_path / "pid")
        process.stdout.close()
        assert process.wait(30) == 0
    assert not is_alive(child)


def test_a_stdio_start_imports_only_what_it_needs(write):
    listing = request("tools/list", _meta=meta())
    call = request("tools/call", name="a", arguments={"n": 2}, _meta=meta()) | {"id": "call"}
    done = mcpsh(
        "serve",
        write("# @param n integer default=1\ntool_a() { :; }"),
        stdin="\n".join(json.dumps(each) for each in (listing, call)),
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines() if "|" in line}
    assert "asyncio" in imported and '"isError":false' in done.stdout
    assert not imported & {"starlette", "uvicorn", "h11", "rich", "watchfiles", "jsonschema", "tree_sitter", "tomlkit"}
    assert not imported & {"pydantic_core", "anyio", "hashlib", "mimetypes", "regex", "regress", "sqlite3"}


def test_a_message_that_memory_cannot_hold_gets_an_error_or_ends_the_server():
    needs.linux()
    big = json.dumps(request("tools/call", name="echo", arguments={"text": "é" * 2_500_000}, _meta=meta())) + "\n"
    with subprocess.Popen([MCPSH, "serve", KIT], stdin=PIPE, stdout=PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(json.dumps(request("ping")).encode() + b"\n")
        process.stdin.flush()
        process.stdout.readline()
        limit = psutil.Process(process.pid).memory_info().vms + 5 * 2**20
        resource.prlimit(process.pid, resource.RLIMIT_AS, (limit, limit))
        replies = process.communicate(big.encode(), timeout=PATIENCE)[0]
    assert json.loads(replies)["id"] == 7 if replies else process.returncode != 0


def test_as_process_1_it_leaves_no_zombie_and_passes_signals_on():
    needs.linux()
    unshare = [needs.program("unshare"), "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    needs.namespaces(*unshare, "true")
    with Stdio(KIT, wrapper=unshare) as server:
        for _ in range(20):
            server.run("sleep 0.01 >/dev/null 2>&1 &")
        [first] = psutil.Process(server.process.pid).children()
        eventually(lambda: "sleep" not in of_each(first.children(recursive=True), psutil.Process.name))
        first.terminate()
        server.process.wait(PATIENCE)
