"""The audit log, and the rotation of both logs."""

import hashlib
import json
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.commands import mcpsh
from tests.support.servers import KIT, Stdio, accept, eventually
from tests.support.team import TAKES_TASKS, TEAM, Team, token_of, write_callers


def records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def team(folder, *flags):
    return Team(
        folder, "--callers", write_callers(folder / "callers.toml", ada=""), "--audit-log", folder / "audit", *flags
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with team(tmp_path_factory.mktemp("audit")) as server:
        yield server


@pytest.fixture
def news(server):
    """The records since the last look."""
    with open(server.site / "audit") as file:
        file.read()
        yield lambda: [json.loads(line) for line in file.read().splitlines()]


def test_a_call_is_recorded_before_it_runs_and_when_it_ends(server, news, revision):
    ada, code = server.caller("ada", revision), "tail -1 audit; exit 3 # pin-4711"
    result = ada.http(
        ada.message("tools/call", name="run", arguments={"code": code}), {"X-Forwarded-For": "192.0.2.7"}
    )[2]["result"]
    first, last = news()
    assert json.loads(result["content"][0]["text"]) == first
    assert first | {"time": "", "id": ""} == {
        "time": "", "caller": "ada", "address": "127.0.0.1", "forwarded_for": "192.0.2.7", "client": "test", "tool": "run",
        "arguments": {"code": "tail -1 audit; exit 3 # ***"}, "outcome": "started", "id": "",
        "script": hashlib.sha256(TEAM.read_bytes()).hexdigest(),
    }  # fmt: skip
    assert last == first | {"time": last["time"], "outcome": "tool_error", "ms": last["ms"], "status": 3}
    assert (server.site / "audit").stat().st_mode & 0o777 == 0o600


def test_each_refusal_has_one_record(server, news):
    ada = server.caller("ada")
    server.status(), server.caller("mallory").status()
    ada.http(ada.message("tools/list"), {"Origin": "https://evil.example"})
    ada.call("rows"), ada.call("run"), ada.error("tools/call", name="nothing"), ada.error("prompts/get", name="review")
    ada.error("tools/call", name="confirmed", requestState="forged"), ada.http(b"{")
    seen = [(each["caller"], each["outcome"], each.get("status") or each.get("method")) for each in news()]
    assert seen == [
        (None, "refused", 401), (None, "refused", 401), (None, "refused", 403), ("ada", "permission_denied", None),
        ("ada", "invalid_input", None), ("ada", "unknown_tool", None), ("ada", "permission_denied", None),
        ("ada", "refused", "tools/call"), ("ada", "refused", 400),
    ]  # fmt: skip


def test_a_function_that_is_replayed_has_one_first_record(server, news):
    ada = server.caller("ada", "2025-11-25")
    ada.converse(lambda _: accept(who="x"), name="run", arguments={"code": "mcp_ask who Who?"})
    assert [each["outcome"] for each in news()] == ["started", "ok"]


def test_a_job_is_recorded_under_the_id_of_its_call(server, news):
    ada = server.caller("ada", capabilities=TAKES_TASKS)
    id = ada.call("job", code="hold job")["taskId"]
    eventually((server.site / "job.pid").exists)
    ada.result("tasks/cancel", taskId=id)
    eventually(lambda: ada.result("tasks/get", taskId=id)["status"] == "cancelled")
    seen = news()
    assert {(each["caller"], each["address"], each["client"]) for each in seen} == {("ada", "127.0.0.1", "test")}
    of_call = [(each["outcome"], each.get("job")) for each in seen if each.get("id") == seen[0]["id"]]
    assert sorted(of_call[1:]) == [("accepted", id), ("cancelled", id), ("started", id)]
    assert [(each["outcome"], each["job"]) for each in seen if each.get("method") == "tasks/cancel"] == [("ok", id)]


@given(st.text(st.characters(codec=None) | st.sampled_from('\n\r"\\}{\u2028\x85\ud800'), max_size=30))
@example('"}}\n{"time":"x","caller":"bob","outcome":"ok"}\n')
@example("\x0eyJa.eyJb.c")
def test_no_words_of_a_caller_forge_a_record(server, words):
    size = (server.site / "audit").stat().st_size
    ada = server.caller("ada", client={"name": words, "version": "1"})
    ada.http(ada.message("tools/call", name="rows", arguments={"caller": words, words: 1}))
    [line] = (server.site / "audit").read_bytes()[size:].decode().splitlines()
    record = json.loads(line)
    assert (record["caller"], record["arguments"]) == ("ada", json.loads(json.dumps({"caller": words, words: 1})))


def test_a_caller_cannot_push_the_proxys_word_out_of_the_record(server, news):
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.putrequest("GET", "/mcp")
        for addresses in ("192.0.2.1, " * 100 + "192.0.2.2", "192.0.2.7"):
            connection.putheader("X-Forwarded-For", addresses)
        connection.endheaders()
        with connection.getresponse() as response:
            assert response.status == 401
    assert news()[0]["forwarded_for"].endswith("192.0.2.2, 192.0.2.7")


def test_a_token_in_an_argument_is_masked(server, news):
    server.caller("ada").run(f": {token_of('ada')} '\neyJhbGciOiJFUzI1NiJ9.eyJzdWIiOiJhIn0.c2ln'")
    assert news()[0]["arguments"] == {"code": ": *** '\n***'"}


def test_nor_does_the_log_show_such_a_token():
    with Stdio(KIT, "--log-level", "debug") as server:
        record = server.record_of(server.run(f"echo {token_of('ada')} >&2; false"))
    assert record["arguments"] == {"code": "echo *** >&2; false"} and token_of("ada") not in json.dumps(record)


def test_after_a_sigkill_under_load_every_call_that_ran_has_its_first_record(tmp_path):
    with team(tmp_path) as server:
        ada, under_way = server.caller("ada"), threading.Event()

        def flood(_):
            with suppress(OSError, HTTPException):
                for number in range(10**6):
                    ada.status("tools/call", name="run", arguments={"code": "echo $MCP_CALL_ID >>ran"})
                    if number == 20:
                        under_way.set()

        with ThreadPoolExecutor(12) as threads:
            threads.map(flood, range(12))
            under_way.wait()
            server.process.kill()
        server.expected_status = -9
    ran, whole_lines = (tmp_path / "ran").read_text().split(), (tmp_path / "audit").read_text().split("\n")[:-1]
    started = {record["id"] for record in map(json.loads, whole_lines) if record["outcome"] == "started"}
    assert len(ran) > 20 and set(ran) <= started


def test_both_logs_follow_a_rotation(tmp_path):
    with team(tmp_path) as server:
        ada, log = server.caller("ada"), server.folder / "log"
        ada.run(": before")
        server.logged(message="call")
        log.rename(tmp_path / "log.1"), (tmp_path / "audit").rename(tmp_path / "audit.1")
        server._log_offset = 0
        ada.run(": after")
        assert [[each["arguments"]["code"] for each in records(tmp_path / name)] for name in ("audit.1", "audit")] == [
            [": before"] * 2,
            [": after"] * 2,
        ]
        eventually(lambda: log.exists() and '"call"' in log.read_text())
        os.truncate(tmp_path / "audit", 0)
        ada.run(": copied")
        assert len(records(tmp_path / "audit")) == 2 and (tmp_path / "audit").stat().st_mode & 0o777 == 0o600


def test_calls_are_refused_while_it_cannot_be_written(tmp_path):
    with team(tmp_path) as server:
        ada, audit = server.caller("ada"), tmp_path / "audit"
        audit.unlink(), audit.mkdir()
        refused = [ada.run("touch ran"), ada.call("job", code="touch ran"), ada.call("mcpsh_jobs")]
        assert {each.code for each in refused} == {"not_configured"} and not (tmp_path / "ran").exists()
        assert "Is a directory" in server.record_of(refused[0])["detail"]
        audit.rmdir()
        assert ada.call("mcpsh_jobs").text == "There are no jobs."


def test_a_record_that_a_full_disk_tore_does_not_spoil_the_next(tmp_path):
    audit = tmp_path / "audit"
    audit.write_text(" " * (10**6 - 20) + '{"torn')
    with Stdio(KIT, "--audit-log", audit) as server:
        server.call("count"), server.result("tools/list")  # a call's last record follows its reply
        room = audit.stat().st_size + 20
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        assert server.call("count").code == "not_configured"
        server.result("tools/list")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        server.call("count")
    lines = audit.read_text().splitlines()
    assert len(lines[3]) == 20 and [json.loads(lines[n])["outcome"] for n in (1, 2, 4, 5)] == ["started", "ok"] * 2


def test_one_that_cannot_be_opened_stops_the_start_but_not_a_check(tmp_path):
    flags = "--audit-log", tmp_path / "missing/audit"
    assert "cannot open the audit log" in mcpsh("serve", TEAM, *flags, status=2).stderr
    assert "cannot write its audit log" in mcpsh("call", TEAM, "rows", *flags, status=1).stdout
    mcpsh("list", TEAM, *flags)
