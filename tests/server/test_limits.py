"""Queues, concurrency, memory and the order of tags and flags."""

import pytest

from tests.support.servers import KIT, Stdio, eventually, pid_in, shortened

OVERLAPS = 'touch "running-$MCP_CALL_ID"; sleep 0.1; ls running-* | wc -l; rm "running-$MCP_CALL_ID"'


@pytest.mark.parametrize(
    ("header", "tag", "flags", "tools"),
    [
        ("", "# @concurrency 1", [], "aaaa"),
        ("# @concurrency 1", "", [], "abab"),
        ("", "# @concurrency 9", ["--max-concurrent", "1"], "abab"),
    ],
)
def test_one_call_at_a_time(write, tmp_path, header, tag, flags, tools):
    script = write(f"# A server.\n{header}\n\n{tag}\ntool_a() {{ {OVERLAPS}; }}\ntool_b() {{ tool_a; }}\n")
    with Stdio(script, "--cwd", tmp_path, *flags) as server:
        ids = [server.start_call(tool) for tool in tools]
        assert [int(server.finish(id).text) for id in ids] == [1] * 4


@pytest.mark.parametrize(
    ("header", "tag", "flag", "kept"),
    [(None, None, 30, 30), (20, None, None, 20), (20, 40, None, 40), (20, 40, 30, 30), (None, 10, 30, 10)],
)
def test_the_nearest_tag_counts_and_the_stricter_of_tag_and_flag_wins(write, header, tag, flag, kept):
    header, tag = (f"# @max-output {size}\n" if size else "" for size in (header, tag))
    script = write(f"# A server.\n{header}\n{tag}tool_a() {{ printf %0100d 0; }}\n")
    with Stdio(script, env={"MCPSH_MAX_OUTPUT": flag and str(flag)}) as server:
        assert f"[… {100 - kept} of 100 bytes cut …]" in server.call("a").text


def test_a_cancelled_call_leaves_the_queue_and_never_runs(tmp_path):
    with Stdio(KIT, "--max-concurrent", "1", "--max-queued", "1") as server:
        running = server.start_call("hang", file=str(tmp_path / "pid"))
        pid_in(tmp_path / "pid")
        queued = server.start_call("run", code=f"touch {tmp_path}/ran")
        assert server.call("count").code == "server_busy"
        server.cancel(queued)
        server.logged(tool="run", outcome="cancelled")
        later = server.start_call("count")
        server.cancel(running)
        assert server.finish(later).text == "1"
    assert not (tmp_path / "ran").exists()


def test_one_cap_holds_for_all_calls_together(write, tmp_path):
    body = "{ touch $MCP_CALL_ID.began; until [ -e go ]; do sleep 0.5; done; }"
    script = write(f"# @concurrency 33\ntool_a() {body}\n# @concurrency 34\ntool_b() {body}\ntool_c() {body}")
    with Stdio(script, "--cwd", tmp_path, "--max-queued", "0") as server:
        ids = [server.start_call(tool) for tool in "abc" * 20]
        assert {server.finish(id).code for id in ids[34:]} == {"server_busy"}
        eventually(lambda: len(list(tmp_path.glob("*.began"))) == 34)
        (tmp_path / "go").touch()
        assert {server.finish(id).text for id in ids[:34]} == {""}


def test_the_concurrency_of_a_sourced_header_is_shared_by_its_functions(write, tmp_path):
    write(f"# @concurrency 1\n\ntool_a() {{ {OVERLAPS}; }}\ntool_b() {{ tool_a; }}", "lib.sh")
    with Stdio(write("source ./lib.sh"), "--cwd", tmp_path) as server:
        assert [int(server.finish(id).text) for id in [server.start_call(tool) for tool in "abab"]] == [1] * 4


@pytest.mark.parametrize("tags", ["", "# @stderr merge\n# @progress lines\n"])
def test_a_result_is_freed_without_waiting_for_the_garbage_collector(write, tags):
    script = write(f"{tags}tool_big() {{ printf %01000000d 0; }}")
    never_collects = shortened("gc", enable="lambda: None")
    with Stdio(script, "--max-output", "1m", "--audience", "model", wrapper=never_collects) as server:
        assert len(server.call("big").text) == 10**6
        before = server.host().memory_info().rss
        assert all(len(server.call("big").text) == 10**6 for _ in range(40))
        assert server.host().memory_info().rss - before < 20e6
