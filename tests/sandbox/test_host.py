"""A confined shell cannot have the host act for it, nor widen its own next sandbox."""

import json
import os
import stat
import subprocess

import pytest

from mcpsh.jobs.versions import version_of
from mcpsh.sandbox import paths
from mcpsh.shell import files
from tests.support.commands import MCPSH, load
from tests.support.postgres import Postgres
from tests.support.sandboxes import PRIVATE, RUN
from tests.support.servers import eventually, is_alive, shortened

ANNOUNCE = 'echo "message $MCP_CALL_ID 1-1" >&57'


def test_messages_that_are_links_or_pipes(place):
    (place / "outside/message").write_bytes(b"\0".join([b"mcp_fail", b"x", b"1", b"tool_error", PRIVATE.encode(), b""]))
    attach = r"printf '%s\0' mcp_attach x 1 copied a.txt >$__mcpsh_folder/message-1-1"
    with place.serve(place.script()) as server:
        for code in (
            "ln -s $PWD/outside/message $__mcpsh_folder/message-1-1",
            f"{attach}; ln -s $PWD/outside/file $__mcpsh_folder/attachment-1-1",
            "mkfifo $__mcpsh_folder/message-1-1",
        ):
            result = server.run(f"{code}; {ANNOUNCE}")
            assert "its message was lost" in server.record_of(result)["detail"] and PRIVATE not in str(result)
        assert server.run('echo "message $MCP_CALL_ID ../../outside/file" >&57')["isError"]
        assert server.run("mcp_attach outside/file")["isError"]
        assert PRIVATE not in str(server.log())
    assert (place / "outside/file").read_text() == PRIVATE


def test_forged_leftovers_are_not_deleted(place):
    with place.serve(place.script()) as server:
        for name in (place / "outside/file", f"../../../..{place / 'outside/file'}", "..", r"a\0b"):
            assert server.run(f'printf "leaving $MCP_CALL_ID {name}\\n" >&57; echo on').text == "on"
    assert (place / "outside/file").read_text() == PRIVATE


def test_a_link_that_came_after_the_check_is_not_followed(place):
    (place / "in/folder").symlink_to(place / "outside")
    (place / "in/link").symlink_to(place / "outside/file")
    os.mkfifo(place / "in/pipe")
    for name in ("folder/file", "link", "pipe"):
        with pytest.raises(OSError):
            paths.open_plainly(place / "in" / name)


def test_a_pipe_that_was_swapped_is_not_opened(place):
    os.mkfifo(place / "outside/pipe")
    (place / "link").symlink_to(place / "outside/pipe")
    for name in ("link", "outside/file"):
        with pytest.raises(OSError):
            files.open_as(stat.S_ISFIFO, str(place / name), os.O_RDONLY)


def test_links_in_the_run_folder_lead_to_no_write_and_no_deletion(place):
    with place.serve(place.script()) as server:
        for code in (
            "ln -s $PWD/outside $TMPDIR/link",
            "rmdir $TMPDIR && ln -s $PWD/outside $TMPDIR",
            "ln -s $PWD/outside/file $__mcpsh_folder/call-$MCP_CALL_ID.jobs",
            "for each in $__mcpsh_folder/tmp-*; do rm -r $each; ln -s $PWD/outside $each; done",
            "for n in {3..9}; do ln -s $PWD/outside/file $__mcpsh_folder/slot-$n.request; done",
        ):
            server.run(code)
        server.run("sleep 1000 & echo so that a new slot is needed")
        assert server.run("echo on").text == "on"
        assert server.run("mv $__mcpsh_folder $__mcpsh_folder.gone")["isError"]
    assert [(each.name, each.read_text()) for each in (place / "outside").iterdir()] == [("file", PRIVATE)]


def test_forged_pids_get_no_signal(place):
    """The script keeps bash from starting its slots, and announces another process as each slot, or as its worker."""
    with subprocess.Popen(["sleep", "1000"], start_new_session=True) as other:
        try:
            for events in ("slot", "slot worker"):
                forge = "; ".join(f'echo "{event} $__mcpsh_slot {other.pid}" >&57' for event in events.split())
                huge = 'echo "slot $__mcpsh_slot 99999999999999999999" >&57'
                body = f'__mcpsh_run_slot() {{ exec 9<>"$1.orders"; {huge}; {forge}; sleep 1000; }}\n{RUN}'
                wrapper = shortened("mcpsh.shell.pool", _FORK_SECONDS=1)
                with place.serve(place.script(body=body), "--timeout", "200ms", wrapper=wrapper) as server:
                    assert server.run(":")["isError"]
                assert other.poll() is None
        finally:
            other.kill()


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("icon", "# @icon ../outside/icon.svg\ntool_a() { :; }"),
        ("linked icon", "ln -s ../outside/icon.svg out/icon.svg\n# @icon ../out/icon.svg\ntool_a() { :; }"),
        ("schema", "# @input-schema ../outside/schema.json\ntool_a() { :; }"),
        (
            "swapped source",
            "echo 'tool_a() { :; }' >out/lib.sh; source out/lib.sh; ln -sf ../outside/lib.sh out/lib.sh; tool_b() { :; }",
        ),
        ("forged complaint", 'echo "$PWD/outside/broken.sh: line 1: x" >&2; tool_a() { :; }'),
        (
            "forged manifest",
            '__mcpsh_describe() { ln -s "$PWD/outside/file" "$__mcpsh_folder/functions"; }; tool_a() { :; }',
        ),
        ("tool list", "MCP_TOOLS_LIST_FILE=outside/tools.json; tool_a() { :; }; run_mcp_server"),
    ],
)
def test_the_host_reads_only_what_the_script_may(place, name, body):
    for file, content in {
        "icon.svg": f"<svg>{PRIVATE}</svg>",
        "schema.json": json.dumps({"type": "object", "description": PRIVATE}),
        "lib.sh": f"# {PRIVATE}\ntool_a() {{ :; }}",
        "broken.sh": f"fi {PRIVATE}",
        "tools.json": json.dumps({"tools": [{"name": "a", "description": PRIVATE, "inputSchema": {"type": "object"}}]}),
    }.items():
        (place / "outside" / file).write_text(content)
    script = place.script("# @sandbox write=out", body)
    done = place.command("list", script, "--json", status=2)
    assert PRIVATE not in done.stdout + done.stderr and "data:" not in done.stdout
    assert "cannot " in done.stderr


def test_a_link_that_the_script_made_does_not_become_a_grant(place):
    (place / "out/data").mkdir()
    script = place.script("# @sandbox write=out read=out/data")
    place.command("call", script, "run", "code=rmdir out/data && ln -s ../outside out/data")
    assert "which the script can change" in place.command("list", script, status=2).stderr


def test_a_new_shell_is_confined_too(place):
    with place.serve(place.script("# @sandbox read=in"), "--watch") as server:
        shell, folder = server.run("echo $$ $__mcpsh_folder").text.split()
        os.rename(folder, server.folder / "gone")  # what a system cleaner does, but in one step
        assert server.run("cat outside/file").code == "policy_blocked"
        eventually(lambda: not is_alive(shell))
        (place / "app/new").write_text(f"# @sandbox\n\n{RUN}")
        (place / "app/new").replace(place / "app/tools.sh")
        eventually(lambda: server.run("cat in/file")["isError"])
        assert server.run("cat outside/file").code == "policy_blocked"


def test_a_job_is_confined(place):
    script = place.script("# It has no tag.", f"# @background\n{RUN}")
    call = ["call", script, "run", "--sandbox", "read=in", "--store", "store"]
    assert "given" in place.command(*call, "code=cat in/file").stdout
    denied = place.command(*call, "code=cat outside/file", status=1)
    assert "policy_blocked" in denied.stdout + denied.stderr and PRIVATE not in denied.stdout


def test_a_worker_is_confined(place):
    script = place.script("# @sandbox read=in", f"# @background\n{RUN}")
    with Postgres() as postgres:
        store = ["--store", postgres.new_database()]
        with subprocess.Popen([MCPSH, "worker", script, *store], cwd=place.folder) as worker:
            try:
                done = place.command("call", script, "run", "code=cat in/file outside/file", *store, status=1)
            finally:
                worker.terminate()
    assert "given" in done.stdout and "policy_blocked" in done.stdout + done.stderr and PRIVATE not in done.stdout


def test_a_job_is_not_taken_under_another_policy(place):
    script = place.script("# It has no tag.", f"# @background\n{RUN}")
    loads = [load(script, MCPSH_SANDBOX=words) for words in ("", "on", "net=*", "on")]
    versions = [version_of(each.tool("tool", "run")) for each in loads]
    assert len(set(versions)) == 3 and versions[1] == versions[3]
