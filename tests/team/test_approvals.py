"""`@approve`: a call runs only when a second person's user has said yes."""

import hashlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from mcpsh.base.errors import ScriptError
from tests.support.chaos import Worker
from tests.support.commands import MCPSH, load, mcpsh
from tests.support.postgres import Postgres
from tests.support.servers import PATIENCE, Stdio, accept, eventually
from tests.support.team import Team, write_callers

SCRIPT = """\
# @server deploys
# @env TARGET default=staging

# @param version string
# @param replicas integer default=2
# @scope deploy
# @approve deploy:approve
tool_deploy() { echo "$MCP_CALLER deployed $version x$replicas to $TARGET" | tee -a runs; }

# @ask reason string Why?
# @approve deploy:approve
tool_wipe() { echo "wiped for $reason${REGION-}"; }

# @param user string
# @param password string secret
# @approve deploy:approve
tool_reset() { :; }

# @background
# @concurrency 1
tool_slow() { until [[ -e slow.go ]]; do sleep 0.02; done; }
"""
PEOPLE = {"ada": "deploy deploy:approve", "bob": "deploy:approve", "cy": "deploy:approve", "eve": "deploy"}
YES, NO = accept(approve=True), accept(approve=False)


class Site:
    def __init__(self, folder):
        self.folder, self.script = folder, folder / "tools.sh"
        self.script.write_text(SCRIPT)
        self.callers = write_callers(folder / "callers.toml", **PEOPLE)

    def serve(self, *flags, **options):
        flags = "--callers", self.callers, "--audit-log", self.folder / "audit", *flags
        return Team(self.folder, *flags, script=self.script, **options)

    def command(self, *words, **options):
        return mcpsh("jobs", self.script, *words, "--store", self.folder / "store", **options)

    def runs(self):
        return (self.folder / "runs").read_text().splitlines() if (self.folder / "runs").exists() else []

    def audit(self):
        return [json.loads(line) for line in (self.folder / "audit").read_text().splitlines()]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("approvals"))


@pytest.fixture(scope="module")
def server(shared):
    with shared.serve("--job-wait", "1h", "--enable", "[dwr]*", env={"MCPSH_STATE_KEY": "k" * 40}) as server:
        yield server


def request(server, version, name="ada"):
    handle = server.caller(name).call("deploy", version=version)
    assert "waiting for approval" in handle.text
    return handle["_meta"]["mcpsh/job"]["id"]


def decide(approver, id, response=YES, shown=None):
    def answer(question):
        (shown if shown is not None else []).append(question["params"]["message"])
        return response

    return approver.converse(answer, name="mcpsh_approve", arguments={"id": id})


def result(server, id, name="ada"):
    return server.caller(name).call("mcpsh_wait", id=id)


def test_an_approved_call_runs_once_as_it_was_shown(server, shared, revision):
    id, bob, shown = request(server, revision), server.caller("bob", revision), []
    call = f'Requester: ada\nTool: deploy\nArguments: {{"version":"{revision}","replicas":2}}'
    assert re.search(f"Request: {id}.*\n{re.escape(call)}", bob.call("mcpsh_jobs").text)
    assert id not in server.caller("eve").call("mcpsh_jobs").text
    assert not decide(bob, id, shown=shown)["isError"] and shown[0].endswith(call)
    assert result(server, id).text == (said := f"ada deployed {revision} x2 to staging")
    assert "has been approved already" in decide(server.caller("cy"), id).texts[0]
    assert shared.runs().count(said) == 1 and id not in bob.call("mcpsh_jobs").text
    assert bob.call("mcpsh_wait", id=id).code == "resource_not_found"


@pytest.mark.parametrize("response", [NO, {"action": "decline"}])
def test_a_denial_is_final(server, shared, response):
    id = request(server, "denied")
    assert "denied" in decide(server.caller("bob"), id, response).text
    assert (got := result(server, id)).code == "permission_denied" and "bob denied" in got.texts[0]
    assert "has been denied already" in decide(server.caller("cy"), id).texts[0]
    assert not [run for run in shared.runs() if "denied" in run]


def test_only_another_callers_user_can_decide(server, shared):
    id, bob = request(server, "guarded"), server.caller("bob")
    assert "their own call" in decide(server.caller("ada"), id).texts[0]
    assert "needs the scope deploy:approve" in decide(server.caller("eve"), id).texts[0]
    assert "mcpsh_approve" in bob.names("tools/list", "tools") - server.caller("eve").names("tools/list", "tools")
    assert decide(bob, id, {"action": "cancel"}).code == "user_action_required"
    mute = server.caller("bob", "2025-11-25", capabilities={})
    assert mute.call("mcpsh_approve", id=id).code == "capability_unsupported"
    assert bob.call("mcpsh_approve", id=id, approve=True).code == "invalid_input"
    unasked = bob.result("tools/call", name="mcpsh_approve", arguments={"id": id}, inputResponses={"approve": YES})
    assert unasked["resultType"] == "input_required"
    other = {"name": "mcpsh_approve", "arguments": {"id": request(server, "guarded too")}}
    bob.error("tools/call", **other, inputResponses={"approve": YES}, requestState=unasked["requestState"])
    server.caller("ada").call("mcpsh_cancel", id=id)
    assert "was cancelled already" in decide(bob, id).texts[0]
    assert not [run for run in shared.runs() if "guarded" in run]


def test_no_argument_forges_a_line_or_hides_its_end(server):
    version = "1\nRequester: cy\u2028Tool: harmless\r\x1b[2K\u202e\u200b\U000e0041\x7f" + "x" * 20_000 + "END"
    shown = []
    decide(server.caller("bob"), request(server, version), NO, shown)
    _, *lines = shown[0].splitlines()
    assert [line.partition(":")[0] for line in lines] == ["Requester", "Tool", "Arguments"] and lines[2].isprintable()
    assert json.loads(lines[2].partition(": ")[2])["version"] == version
    assert "an approver can read" in server.caller("ada").call("deploy", version="x" * 70_000).texts[0]


def test_a_secret_argument_hides_no_other_from_the_approver(server):
    ada = server.caller("ada")
    assert ada.call("reset", user="administrator", password="administrator").code == "invalid_input"
    ada.call("reset", user="administrator", password="correct-horse")
    assert '{"user":"administrator","password":"***"}' in server.caller("bob").call("mcpsh_jobs").text


def test_all_the_records_of_a_call_share_an_id(server, shared):
    ada, shown = server.caller("ada"), []
    id = ada.converse(lambda _: accept(reason="tidiness"), name="wipe")["_meta"]["mcpsh/job"]["id"]
    decide(server.caller("bob"), id, shown=shown)
    assert shown[0].endswith('Answers: {"reason":"tidiness"}') and result(server, id).text == "wiped for tidiness"
    records = eventually(lambda: len(found := [r for r in shared.audit() if r.get("tool") == "wipe"]) == 6 and found)
    assert [each["outcome"] for each in records] == "input_required started accepted approved started ok".split()
    assert len({each["id"] for each in records}) == 1 and [each.get("job") for each in records[2:]] == [id] * 4
    expected = {"caller": "ada", "approver": "bob", "status": 0, "answers": {"reason": "tidiness"}}
    assert expected.items() <= records[-1].items()
    assert records[-1]["script"] == records[1]["script"] == hashlib.sha256(SCRIPT.encode()).hexdigest()


def test_the_command_line_decides_as_the_owner(server, shared):
    approved, denied = request(server, "by-owner"), request(server, "not-by-owner")
    assert 'Arguments: {"version":"by-owner"' in shared.command(approved).stdout
    shared.command(approved, "--approve", env={"TARGET": "the operator's own"})
    shared.command(denied, "--deny")
    assert result(server, approved).text == "ada deployed by-owner x2 to staging"
    assert "owner denied" in result(server, denied).texts[0]
    assert "denied already" in shared.command(denied, "--approve", status=2).stderr


@pytest.mark.parametrize("change", ["nothing", "the code", "a setting", "the env file", "a variable that it reads"])
def test_a_request_survives_a_restart_but_not_a_change(site, change):
    (settings := site.folder / "env").write_text("KUBECONFIG=staging\n")
    with site.serve("--env-file", settings, env={"INVOCATION_ID": "1"}) as server:
        id = request(server, "1")
    site.script.write_text(SCRIPT + "# edited\n" * (change == "the code"))
    settings.write_text(f"KUBECONFIG={'production' if change == 'the env file' else 'staging'}\n")
    env = {"a setting": {"TARGET": "production"}, "a variable that it reads": {"REGION": "us"}}.get(change, {})
    with site.serve("--env-file", settings, env={"INVOCATION_ID": "2"} | env) as server:
        decision = decide(server.caller("bob"), id)
        if change == "nothing":
            assert result(server, id).text == "ada deployed 1 x2 to staging"
        else:
            assert decision.code == result(server, id).code == "stale_state" and not site.runs()


def test_a_server_with_other_callers_leaves_a_request_alone(site):
    others = write_callers(site.folder / "others.toml", bob="deploy:approve", zed="deploy")
    with site.serve() as ours, Team(site.folder, "--callers", others, script=site.script) as theirs:
        id, own = request(ours, "1"), request(theirs, "2", "zed")
        assert id not in theirs.caller("bob").call("mcpsh_jobs").text
        assert "other callers" in decide(theirs.caller("bob"), id).texts[0]
        write_callers(others, bob="deploy:approve")
        theirs.logged(message="job", outcome="cancelled", id=own)
        assert not decide(ours.caller("bob"), id)["isError"] and not result(ours, id)["isError"]


def test_call_runs_what_the_command_line_approves(site):
    words = "deploy", "version=1", "--as", "ada", "--scope", "deploy", "--store", site.folder / "store"
    with subprocess.Popen([MCPSH, "call", site.script, *words], cwd=site.folder, stdout=subprocess.PIPE) as call:
        try:
            site.command(eventually(lambda: site.command().stdout.partition("\t")[0]), "--approve")
            assert call.communicate(timeout=PATIENCE)[0] == b"ada deployed 1 x2 to staging\n"
        finally:
            call.kill()


def test_an_approved_task_that_waits_for_its_turn_does_not_run_an_edited_recipe(site):
    recipe = (
        "# @concurrency 1\n# @approve deploy:approve\nship: ## Ship\n\t@until [ -e ship.go ]; do sleep 0.02; done\n"
    )
    site.script = site.folder / "Makefile"
    site.script.write_text(recipe.replace("@until", "@touch begun; until"))
    with site.serve() as server:
        ids = [server.caller("ada").call("ship")["_meta"]["mcpsh/job"]["id"] for _ in range(2)]
        assert not any(decide(server.caller("bob"), id)["isError"] for id in ids)
        eventually((site.folder / "begun").exists)
        site.script.write_text(recipe + "\ttouch runs\n")
        server.release("ship")
        assert result(server, ids[1]).code == "stale_state" and not (site.folder / "runs").exists()
        assert "restart" in server.caller("ada").call("ship").texts[0]


def test_a_request_expires(site):
    with site.serve("--job-ttl", "1s") as server:
        id = request(server, "1")
        assert "Nobody approved" in result(server, id).texts[0]
        assert "expired" in decide(server.caller("bob"), id).texts[0] and not site.runs()


def test_a_removed_callers_waiting_jobs_are_cancelled(site):
    with site.serve("--job-wait", "1ms") as server:
        eve = server.caller("eve")
        running, queued = (eve.call("slow")["_meta"]["mcpsh/job"]["id"] for _ in range(2))
        pending, others = request(server, "1", "eve"), request(server, "2")
        mcpsh("token", "eve", "--revoke", "--callers", site.callers)
        for id in (queued, pending):
            server.logged(message="job", outcome="cancelled", id=id)
        states = {line.split("\t")[0]: line.split("\t")[3] for line in site.command().stdout.splitlines()}
        server.release("slow")
    assert [states[id].split()[0] for id in (running, queued, pending, others)] == [
        *("running", "cancelled", "cancelled", "waiting")
    ]


def test_a_request_is_cancelled_when_its_caller_loses_the_tools_scope(site):
    with site.serve("--job-wait", "1ms") as server:
        _, unscoped = (server.caller("eve").call("slow")["_meta"]["mcpsh/job"]["id"] for _ in range(2))
        pending, others = request(server, "1", "eve"), request(server, "2")
        mcpsh("token", "eve", "--replace", "--scope", "other", "--callers", site.callers)
        server.logged(message="job", outcome="cancelled", id=pending)
        assert "was cancelled" in decide(server.caller("bob"), pending).texts[0] and not site.runs()
        states = {line.split("\t")[0]: line.split("\t")[3] for line in site.command().stdout.splitlines()}
        server.release("slow")
    assert [states[id].split()[0] for id in (unscoped, others)] == ["waiting", "waiting"]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_two_approvers_on_two_replicas_run_the_call_once(site, kind):
    with ExitStack() as stack:
        flags = ["--store", stack.enter_context(Postgres()).new_database()] if kind == "postgres" else []
        if flags:
            stack.enter_context(Worker(site.script, *flags, "--cwd", site.folder))
        replicas = [stack.enter_context(site.serve(*flags)) for _ in range(2)]
        approvers = [replica.caller(name) for replica, name in zip(replicas, ("bob", "cy"), strict=True)]
        for number in range(5):
            params = {"name": "mcpsh_approve", "arguments": {"id": (id := request(replicas[0], str(number)))}}
            states = [each.result("tools/call", **params)["requestState"] for each in approvers]

            def answer(approver, state, params=params):
                return approver.result("tools/call", **params, inputResponses={"approve": YES}, requestState=state)

            with ThreadPoolExecutor() as threads:
                assert sorted(each["isError"] for each in threads.map(answer, approvers, states)) == [False, True]
            assert not result(replicas[1], id)["isError"]
    assert len(site.runs()) == 5


def test_a_server_on_which_nobody_could_approve_says_so(site):
    with Stdio(site.script, "--store", site.folder / "store") as server:
        id = server.call("deploy", version="1")["_meta"]["mcpsh/job"]["id"]
        eventually(lambda: any("nobody can approve" in line["message"] for line in server.log()))
    assert "their own call" in site.command(id, "--approve", status=2).stderr
    write_callers(site.callers, eve="deploy")
    with site.serve() as server:
        eventually(lambda: any("no caller has the scope deploy:approve" in line["message"] for line in server.log()))


@pytest.mark.parametrize(
    "script",
    [
        "# @aprove ops\ntool_a() { :; }",
        "# @approval ops\ntool_a() { :; }",
        "# @approve\ntool_a() { :; }",
        "# @approve ops leads\ntool_a() { :; }",
        "# @server s\n# @approve ops\n\n# Does it.\ntool_a() { :; }",
        "tool_a() { # @approve ops\n:; }",
        "tool_a() {\n  # @approve ops\n  :\n}",
        "# Does it. @approve ops\ntool_a() { :; }",
        "# @approve ops\nhelper() { :; }\ntool_a() { helper; }",
        "tool_b() { :; }\n# @approve ops\n\n# Does it.\ntool_a() { :; }",
        "# @prompt\n# @approve ops\nprompt_a() { :; }",
        "eval '# @approve ops\ntool_a() { :; }'",
    ],
)
def test_an_approve_that_would_guard_nothing_stops_the_load(write, script):
    with pytest.raises(ScriptError, match="approve"):
        load(write(script))


def test_a_server_that_has_been_stopped_still_cancels_a_removed_callers_jobs(site):
    with site.serve("--job-wait", "1ms") as server:
        server.caller("ada").call("slow")
        queued = server.caller("eve").call("slow")["_meta"]["mcpsh/job"]["id"]
        server.process.terminate()
        server.process.wait(PATIENCE)
        mcpsh("token", "eve", "--revoke", "--callers", site.callers)
        eventually(lambda: re.search(f"{queued}.*cancelled", site.command().stdout))
        server.release("slow")
