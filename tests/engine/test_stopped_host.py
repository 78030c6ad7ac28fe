"""Time for which the host was stopped counts against no deadline. Each stop here outlasts the deadline."""

import signal
import sys
import time
from contextlib import contextmanager

import psutil

from tests.support.servers import KIT, Stdio, eventually, meet

WAIT = "touch began; until [ -e go ]; do sleep 0.02; done"


@contextmanager
def stopped(server, seconds):
    server.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED)
        yield
        time.sleep(seconds)
    finally:
        server.process.send_signal(signal.SIGCONT)


def with_constant(module, name, value):
    code = f"import sys, {module} as it, mcpsh.cli; it.{name} = {value}; del sys.argv[0]; sys.exit(mcpsh.cli.main())"
    return [sys.executable, "-c", code]


def test_a_call(write, tmp_path):
    bodies = {
        "quiet": "echo done",
        "held_up": "seq 100000 >&2; echo done",
        "filtered": "exec > >(sleep 0.2; cat); echo done",
    }
    script = "".join(
        f"# @timeout 4s\ntool_{name}() {{ mkdir {name}; cd {name}; {WAIT}; {body}; }}\n"
        for name, body in bodies.items()
    )
    with Stdio(write(script), "--cwd", tmp_path) as server:
        ids = [server.start_call(name) for name in bodies]
        eventually(lambda: len(list(tmp_path.glob("*/began"))) == len(bodies))
        with stopped(server, 4.2):
            for name in bodies:
                (tmp_path / name / "go").touch()
        assert [server.finish(id).texts for id in ids] == [["done"]] * len(bodies)


def test_a_load(write, tmp_path):
    script = write(f"{WAIT}; seq 100000 | tr -d '\\n'\ntool_a() {{ echo loaded; }}")
    with Stdio(script, "--cwd", tmp_path, wrapper=with_constant("mcpsh.shell.process", "LOAD_SECONDS", 4)) as server:
        eventually((tmp_path / "began").exists)
        with stopped(server, 4.2):
            (tmp_path / "go").touch()
        assert server.call("a").text == "loaded"


def test_a_fork(tmp_path):
    with Stdio(KIT) as server:
        fork_server = psutil.Process(int(server.run("sh -c 'ps -o ppid= -p $PPID'; true").text)).parent()
        for id in [server.start_call("run", code=meet(tmp_path, 2)) for _ in range(2)]:
            server.finish(id)
        eventually(lambda: len(fork_server.children()) == 2 and len(fork_server.children(recursive=True)) == 4)
        slots = set(server.temporary.glob("*/*.orders"))
        fork_server.suspend()
        for _ in range(2):
            server.start_call("run", code="sleep 1000")
        id = server.start_call("count")
        eventually(lambda: set(server.temporary.glob("*/*.orders")) - slots)
        with stopped(server, 5.2):
            fork_server.resume()
        assert server.finish(id).text == "1"
