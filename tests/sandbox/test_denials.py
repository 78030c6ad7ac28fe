"""What the kernel denies and grants to a tool that evals its argument, for each user and each Landlock that we accept."""

import shlex
import socket
import subprocess

import psutil
import pytest

from tests.support import needs
from tests.support.sandboxes import PRIVATE, RUN, open_place, web_server
from tests.support.servers import PATIENCE, eventually

PLACES = {
    "as ourselves": {},
    "as an ordinary user": {"as_nobody": True},
    "Landlock 5": {"landlock": 5},
    "Landlock 4 as an ordinary user": {"landlock": 4, "as_nobody": True},
    "Landlock 3": {"landlock": 3},
}


@pytest.fixture(scope="module", params=PLACES)
def place(request):
    with open_place(**PLACES[request.param]) as place:
        yield place


@pytest.fixture(params=[name for name, options in PLACES.items() if options.get("landlock") != 3])
def place_with_ports(request):
    with open_place(**PLACES[request.param]) as place:
        yield place


@pytest.fixture(scope="module")
def server(place, bash):
    script = place.script(
        "# @sandbox read=in\n# @sandbox write=./out\n# @env DECLARED?", f"early=$(cat outside/file)\n{RUN}"
    )
    if place.as_user and subprocess.run([*place.as_user, "env", bash, "-c", ":"], capture_output=True).returncode:
        bash = "bash"  # the other one lies where that user cannot go
    with place.serve(script, "--bash", bash, env={"DECLARED": "yes", "UNDECLARED": PRIVATE}) as server:
        yield server


def perl(code):
    """Perl has every socket call, and is one of the system's programs."""
    return f"{needs.program('perl')} -MSocket -e {shlex.quote(code)}"


def assert_nothing_came(listener):
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept() if listener.type == socket.SOCK_STREAM else listener.recv(1)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("cat in/file", "given"),
        ("ls in", "file"),
        ("head -n 1 app/tools.sh", "# @sandbox read=in"),
        ("mkdir out/d && echo new >out/d/a && mv out/d/a out/b && cat out/b && rm -r out/b out/d", "new"),
        ('f=$(mktemp) && echo kept >"$f" && [[ $TMPDIR == "$MCP_CALL_TMPDIR" ]] && mv "$f" out/t && cat out/t', "kept"),
        ("cat <(echo a) - <<<b >/dev/stdout 2>/dev/null", "a\nb"),
        ("echo $DECLARED ${UNDECLARED-unset} ${early:-nothing}", "yes unset nothing"),
        ("sleep 1000 & kill -9 $!; wait $!; echo $?", "137"),
        ("yes | head -n 1; echo ${PIPESTATUS[0]}", "y\n141"),
    ],
)
def test_grants(server, code, said):
    if "<<<" in code and server.run("echo $BASH_VERSINFO").text == "3":
        pytest.skip("bash 3.2 writes here-documents to /tmp, which only the sandbox for macOS makes up for")
    assert server.run(code).text == said


@pytest.mark.parametrize(
    "code",
    [
        "cat outside/file",
        "ls outside",
        "cat in/../outside/file",
        "ln -sf ../outside/file out/link && cat out/link",
        "ln -sf ../outside/file out/link && echo changed >out/link",
        "ln outside/file out/hard",
        "ln in/file out/hard",
        "mv outside/file out/moved",
        "rm outside/file",
        "echo changed >outside/file",
        "echo changed >in/file",
        "echo changed >>app/tools.sh",
        "touch outside/new",
        "perl -e 'truncate \"outside/file\", 0 or die $!'",
        "cat /proc/self/root$PWD/outside/file",
        "cat /proc/self/cwd/outside/file",
        "exec 3<in/file; echo changed >/proc/self/fd/3",
        "setsid -w cat outside/file",
        "env -i /bin/sh -c 'cat outside/file'",
        "mknod out/null c 1 3",
    ],
)
def test_files(server, place, code):
    result = server.run(code)
    assert result["isError"] and PRIVATE not in str(result)
    assert [(each.name, each.read_text()) for each in (place / "outside").iterdir()] == [("file", PRIVATE)]
    assert (place / "in/file").read_text() == "given"


def test_other_processes(server, place):
    with subprocess.Popen(
        [*place.as_user, "sleep", "1000"], env={"PATH": "/usr/bin:/bin", "KEY": PRIVATE}, cwd=place / "outside"
    ) as other:
        try:
            eventually(lambda: psutil.Process(other.pid).name() == "sleep")
            # Before Landlock 6 signals get through, which also shows that the older version is in force.
            assert server.run(f"kill -0 {other.pid}")["isError"] == (not place.landlock)
            codes = ["cat /proc/PID/environ", "cat /proc/PID/cwd/file", "prlimit --pid PID --cpu=0"]
            for code in codes + ["kill PID"] * (not place.landlock):
                result = server.run(code.replace("PID", str(other.pid)))
                assert result["isError"] and PRIVATE not in str(result), code
            assert server.run(f"cat /proc/{server.process.pid}/environ")["isError"]
            assert other.poll() is None
        finally:
            other.kill()


def test_no_network(server):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        for kind, listener in (("tcp", tcp), ("udp", udp)):
            assert server.run(f"echo x >/dev/{kind}/127.0.0.1/{listener.getsockname()[1]}").code == "policy_blocked"
            assert_nothing_came(listener)


def test_unix_sockets(server, place):
    connect = perl('socket(S, AF_UNIX, SOCK_STREAM, 0) and connect(S, pack_sockaddr_un("stream")) or die "socket: $!"')
    send = perl('socketpair(A, B, AF_UNIX, SOCK_DGRAM, 0) and send(A, "x", 0, pack_sockaddr_un("datagram")) or die $!')
    with socket.socket(socket.AF_UNIX) as stream, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram:
        for name, listener, code in (("stream", stream, connect), ("datagram", datagram, send)):
            (place / name).unlink(missing_ok=True)
            listener.bind(str(place / name))
            (place / name).chmod(0o777)
            if listener is stream:
                listener.listen()
            assert server.run(code)["isError"]
            assert_nothing_came(listener)
        assert server.run(perl("socketpair(A, B, AF_UNIX, SOCK_STREAM, 0) and print 1")).text == "1"
        with place.serve(place.script("# @sandbox unix", name="unix.sh")) as allowed:
            assert allowed.run(f"{connect} && {send} && echo done").text == "done"


def test_hosts(place_with_ports):
    place = place_with_ports
    curl = f"{needs.program('curl')} -fsS"
    with web_server() as web, place.serve(place.script("# @sandbox net=localhost", name="hosts.sh")) as server:
        for tunnel in ("", "--proxytunnel"):
            assert server.run(f"{curl} {tunnel} http://localhost:{web.server_port}/listed").text == "hello"
            refused = server.run(f"{curl} {tunnel} http://127.0.0.1:{web.server_port}/unlisted")
            assert refused.code == "policy_blocked" and server.record_of(refused)["detail"].endswith(" net=127.0.0.1")
        assert server.run(f"{curl} --noproxy '*' http://localhost:{web.server_port}/direct")["isError"]
        assert web.hits == ["/listed"] * 2


def test_ports(place_with_ports):
    place = place_with_ports
    with (
        web_server() as web,
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as spare,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        udp_port = udp.getsockname()[1]
        other = next(each for each in (one, spare) if each.getsockname()[1] != udp_port)  # TCP may have that number too
        port = other.getsockname()[1]
        script = place.script(f"# @sandbox net=:{web.server_port} net=:{udp_port}", name="ports.sh")
        with place.serve(script) as server:
            assert server.run(f"curl -fsS http://127.0.0.1:{web.server_port}/").text == "hello"
            refused = server.run(f"curl -fsS http://127.0.0.1:{port}/")
            assert server.record_of(refused)["detail"].endswith(f" net=:{port}")
            fast_open = f'send(S, "x", 0x20000000, pack_sockaddr_in({port}, INADDR_LOOPBACK))'
            for call in (fast_open, "listen(S, 1)"):
                assert server.run(perl(f"socket(S, AF_INET, SOCK_STREAM, 0) or die; {call} or print $!+0")).text == "1"
            assert server.run(f"echo x >/dev/udp/127.0.0.1/{udp_port}")["isError"]
        assert_nothing_came(other)
        assert_nothing_came(udp)


def test_any_network(place):
    with (
        web_server() as web,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        place.serve(place.script("# @sandbox net=*", name="any.sh")) as server,
    ):
        udp.bind(("127.0.0.1", 0))
        udp.settimeout(PATIENCE)
        code = f"echo x >/dev/udp/127.0.0.1/{udp.getsockname()[1]}; curl -fsS http://localhost:{web.server_port}/"
        assert (server.run(code).text, udp.recv(1)) == ("hello", b"x")
        assert server.run("cat outside/file").code == "policy_blocked"


def test_the_calls_of_another_script(place):
    other = place.script("# The other.", "tool_where() { echo $__mcpsh_folder $$; }", "other.sh")
    with place.serve(place.script(name="one.sh"), other) as server:
        folder, shell = server.call("where").text.split()
        for code in (
            f"ls {folder}",
            f"cat {folder}/slot-1.request",
            f"echo x >>{folder}/slot-1.request",
            f"echo f 1<>{folder}/slot-1.orders",
            f"echo x >{folder}/message-1-1",
            f"echo ready 0 0 >/proc/{shell}/fd/57",
            *[f"kill -0 {shell}"] * (not place.landlock),
        ):
            assert server.run(code)["isError"], code
        assert server.call("where").text == f"{folder} {shell}"
