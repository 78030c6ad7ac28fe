"""Jobs for a client without the tasks extension, on both stores."""

import json
import re
import signal

import pytest

from tests.support.servers import KIT, Http, Stdio, eventually, is_alive

BRIEFLY = ("--job-wait", "0.05")


@pytest.fixture(scope="module")
def patient(site, revision):
    with site.serve(revision=revision) as server:
        yield server


@pytest.fixture(scope="module")
def hasty(site):
    with site.serve(*BRIEFLY) as server:
        yield server


def id_of(handle):
    return handle["_meta"]["mcpsh/job"]["id"]


def next_call(handle):
    """From the words alone, as a model has to."""
    found = re.search(r"call (\w+) with (\{.*?\})\. ", handle.text)
    return found[1], json.loads(found[2])


def result_of(server, id):
    return eventually(lambda: "mcpsh/job" not in (got := server.call("mcpsh_wait", id=id)).get("_meta", {}) and got)


def test_a_job_that_ends_in_time_gives_the_ordinary_result(patient):
    assert patient.run("echo done $PIN").text == "done ***"
    failed = patient.run("echo out; echo err >&2; exit 3")
    assert (failed.code, failed.texts) == ("tool_error", ["out", "err"])
    assert patient.run("mcp_set n 2", "typed")["structuredContent"] == {"n": 2}
    assert patient.call("limited").code == "timeout"


def test_the_list_has_our_tools_and_no_schema_that_a_handle_would_break(patient):
    tools = {tool["name"]: tool for tool in patient.result("tools/list")["tools"]}
    assert list(tools)[-3:] == ["mcpsh_wait", "mcpsh_cancel", "mcpsh_jobs"] and "outputSchema" not in tools["typed"]


def test_the_handles_words_lead_through_the_output_to_the_result(site, hasty):
    handle = hasty.run("echo one $PIN; hold one; echo two; hold two; echo three")
    for name, new in (("one", "Output so far:\none ***"), ("two", "New output:\ntwo")):
        site.pid_of(name)
        while not handle.text.endswith(new):
            tool, arguments = next_call(handle)
            handle = hasty.call(tool, **arguments)
        site.release(name)
    assert result_of(hasty, id_of(handle)).text == "one ***\ntwo\nthree"
    assert re.search(f"(?m)^{id_of(handle)}  run  .*  succeeded$", hasty.call("mcpsh_jobs").text)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("echo begun; printf ...", "Output so far:\nbegun\n..."),
        (r"printf '\r10%%'; printf '\r55%%'", "Output so far:\n55%"),
        ("echo one >&2; printf 'two %s' $PIN >&2", "The end of its stderr so far:\none\ntwo ***"),
        ('printf "half of %s" ${PIN:0:6}', "Output so far:\nhalf of"),
    ],
    ids=["dots", "a bar", "stderr", "half a secret"],
)
def test_a_handle_shows_stderr_and_an_unfinished_line(hasty, code, shown):
    id = id_of(hasty.run(f"{code}; sleep 1000"))
    eventually(lambda: hasty.call("mcpsh_wait", id=id).text.endswith(shown))
    hasty.call("mcpsh_cancel", id=id)


def test_a_tag_can_set_the_wait_and_hide_stderr(write, tmp_path):
    script = write("# @background wait=0.5s\n# @stderr hide\ntool_serve() { echo private >&2; echo up; sleep 1000; }")
    with Stdio(script, "--store", tmp_path / "store", "--job-wait", "1h") as server:
        id = id_of(server.call("serve"))
        handle = eventually(lambda: (got := server.call("mcpsh_wait", id=id, seconds=0.05)).text.endswith("up") and got)
        assert "private" not in handle.text
        server.call("mcpsh_cancel", id=id)


def test_a_wait_may_run_out_at_any_moment(site, hasty):
    id = id_of(hasty.run("hold moment"))
    for step in range(300):
        assert id_of(hasty.call("mcpsh_wait", id=id, seconds=step / 2e7)) == id
    site.release("moment")


def test_progress_reaches_a_client_that_waits(site, patient, revision):
    arguments = {"code": f"mcp_progress 1 2 half; hold {revision}"}
    call = patient.start("tools/call", name="run", arguments=arguments, _meta={"progressToken": 7})
    assert patient.notification("notifications/progress")["message"] == "half"
    site.release(revision)
    assert patient.finish(call).text == ""


def test_cancelling_stops_the_tool_and_lets_it_clean_up(site, hasty):
    id = id_of(hasty.run("trap 'touch cleaned' EXIT; hold cancelled"))
    pid = site.pid_of("cancelled")
    assert "cancelled" in hasty.call("mcpsh_cancel", id=id).text
    assert result_of(hasty, id).code == "job_cancelled"
    assert not is_alive(pid) and (site.folder / "cleaned").exists()
    assert "already over" in hasty.call("mcpsh_cancel", id=id).text


def test_concurrency_holds_across_servers(site, hasty):
    first = id_of(hasty.run("hold first; touch ended", "alone"))
    site.pid_of("first")
    with site.serve(*BRIEFLY) as other:
        second, third = (other.run(code, "alone") for code in ("ls ended", "touch third"))
        assert "waiting for its turn" in second.text
        assert other.call("mcpsh_cancel", id=id_of(third)).text == f"The job {id_of(third)} was cancelled."
    site.release("first")
    assert [result_of(hasty, id).text for id in (first, id_of(second))] == ["", "ended"]
    assert not (site.folder / "third").exists()


@pytest.mark.parametrize("ending", ["the client leaves", "the client cancels", "SIGKILL"])
def test_a_job_outlives_its_request_and_its_server(site, ending):
    name = ending.replace(" ", "-")
    with site.serve(*BRIEFLY * (ending == "the client leaves")) as server:
        call = server.start_call("run", code=f"hold {name}; echo survived")
        site.pid_of(name)
        id = server.call("mcpsh_jobs").text.split()[0]
        if ending == "SIGKILL":
            server.expected_status = -signal.SIGKILL
            server.process.kill()
        else:
            server.cancel(call) if ending == "the client cancels" else server.finish(call)
            server.process.stdin.close()
        server.process.wait(20)
    site.release(name)
    with site.serve(transport=Http, revision="2025-11-25") as server:
        assert result_of(server, id).text == "survived"


def test_a_server_that_is_stopped_leaves_the_handle(site):
    with site.serve() as server:
        call = server.start_call("run", code="hold stopped")
        site.pid_of("stopped")
        server.process.terminate()
        assert next_call(server.finish(call))[0] == "mcpsh_wait"
        server.process.wait(20)
    site.release("stopped")


def test_checks_and_questions_come_before_the_job_exists(patient):
    def answer(content):
        return lambda _: {"action": "accept", "content": content}

    before = patient.call("mcpsh_jobs").text.split()[0]
    assert patient.call("run").code == "invalid_input"
    assert patient.converse(answer({"who": "Al", "confirm": False}), name="guarded").code == "permission_denied"
    assert patient.converse(lambda _: {"action": "decline"}, name="guarded").code == "permission_denied"
    assert patient.call("mcpsh_jobs").text.split()[0] == before
    assert patient.converse(answer({"who": "Al", "confirm": True}), name="guarded").text == "for Al"


def test_a_question_inside_the_job_starts_no_second_one(patient):
    arguments = {"code": "mcp_ask n 'How many?' integer; echo $n $MCP_CALL_ID"}
    before = patient.call("mcpsh_jobs").text.count("  run  ")
    result = patient.converse(lambda _: {"action": "accept", "content": {"n": 4}}, name="run", arguments=arguments)
    jobs = patient.call("mcpsh_jobs").text
    assert result.text == f"4 {jobs.split()[0]}" and jobs.count("  run  ") == before + 1


def test_a_tool_that_insists_on_a_task(patient):
    if patient.revision == "2026-07-28":
        assert patient.error("tools/call", name="insisting")["code"] == -32021
    else:
        assert patient.call("insisting").code == "capability_unsupported"


@pytest.mark.parametrize("id", ["job" + "0" * 20, "", "../x", "\0", "\ud800"], ids=ascii)
def test_an_unknown_id(hasty, id):
    for tool in ("mcpsh_wait", "mcpsh_cancel"):
        assert hasty.call(tool, id=id).code in ("resource_not_found", "invalid_input")


def test_a_job_is_hidden_from_other_scripts_and_where_its_tool_is_not_served(site, hasty, write):
    id = id_of(hasty.run("hold hidden"))
    other = write("# @background\ntool_run() { :; }")
    with Stdio(other, *site.flags) as of_another, site.serve("--disable", "run") as restricted:
        for server in (of_another, restricted):
            assert server.call("mcpsh_cancel", id=id).code == "resource_not_found"
            assert id not in server.call("mcpsh_jobs").text
    with site.serve("--read-only") as server:
        assert [tool["name"] for tool in server.result("tools/list")["tools"]] == ["quick"]
    site.release("hidden")


def test_a_result_expires(site):
    with site.serve("--job-ttl", "1s", *BRIEFLY) as server:
        id = id_of(server.run("hold expiring"))
        site.release("expiring")
        eventually(lambda: "There is no job" in server.call("mcpsh_wait", id=id).texts[0])


def test_a_long_result_is_paged_through_a_later_server(site):
    with site.serve("--audience", "model") as server:
        id = server.run("seq 100000")["_meta"]["mcpsh/output"]["id"]
    with site.serve("--audience", "model") as server:
        assert server.call("mcpsh_read", id=id, pattern="^54321$").text.endswith("54321\n")


def test_a_server_with_no_background_tool_has_no_store_and_no_tasks(tmp_path):
    with Stdio(KIT, "--store", tmp_path / "store") as server:
        assert server.run("echo a").text == "a"
        assert server.error("tasks/get", taskId="x")["code"] == -32601
        assert server.error("tools/call", name="mcpsh_jobs")["code"] == -32602
    assert not (tmp_path / "store").exists()
