"""An answer is used once: by one server, after its restart, and by replicas that share a store."""

import time

import pytest

from mcpsh.calls import elicitation
from mcpsh.calls.elicitation import StateId, UsedStates
from mcpsh.jobs.database import Sqlite
from mcpsh.jobs.store import Store
from tests.support.servers import Http, Stdio, accept

KEY = {"MCPSH_STATE_KEY": "a shared signing key"}
YES, NO = accept(confirm=True), {"action": "decline"}
SCRIPT = """\
# @server guarded 1

# @confirm Really?
tool_confirmed() { echo >>runs; }

# @ask confirm boolean Really?
tool_tagged() { echo >>runs; }

tool_asking() { mcp_ask confirm Really? boolean && echo >>runs; }

# @confirm Really?
# @background
tool_confirmed_job() { echo >>runs; }

# @background
tool_asking_job() { mcp_ask confirm Really? boolean && echo >>runs; }
"""


@pytest.fixture
def serve(write, tmp_path):
    def serve(*flags, transport=Stdio, env=None):
        # Runners inherit TMPDIR, by which a test's server would wait for them.
        return transport(script, "--cwd", tmp_path, *flags, env={"TMPDIR": tmp_path, **(env or {})})

    script = write(SCRIPT)
    return serve


@pytest.fixture
def runs(write):
    file = write("", "runs")
    return lambda: len(file.read_text())


def retry(asked, name="confirmed", response=YES):
    responses = dict.fromkeys(asked["inputRequests"], response)
    return {"name": name, "requestState": asked["requestState"], "inputResponses": responses}


def is_refused(reply):
    return "error" in reply and reply["error"]["code"] == -32602 and "used already" in reply["error"]["message"]


def send(server, params):
    return server.reply(server.start("tools/call", **params))


@pytest.mark.parametrize("name", ["confirmed", "tagged", "asking", "confirmed_job"])
def test_a_yes_counts_once_and_a_no_stands(serve, runs, transport, folder, name):
    with serve(*folder.flags, transport=transport) as server:
        accepted, declined = server.call(name), server.call(name)
        ids = [server.start("tools/call", **retry(accepted, name)) for _ in range(3)]
        assert sorted(is_refused(server.reply(id)) for id in ids) == [False, True, True]
        assert "result" in send(server, retry(declined, name, NO))
        assert is_refused(send(server, retry(declined, name)))
        without_state = server.result("tools/call", name=name, inputResponses={"confirm": YES})
        assert list(without_state["inputRequests"]) == ["confirm"]
    assert runs() == 1


def test_another_spelling_of_a_state_is_the_same_state(serve, runs, folder):
    with serve(*folder.flags) as server:
        states = (server.call("confirmed") for _ in range(1000))
        params = retry(next(each for each in states if "-" in each["requestState"].partition(".")[2]))
        assert "result" in send(server, params)
        assert "error" in send(server, params | {"requestState": params["requestState"].replace("-", "+")})
    assert runs() == 1


def test_replicas_and_a_restart(serve, runs, store):
    with serve(*store.flags, env=KEY, transport=Http) as one, serve(*store.flags, env=KEY, transport=Http) as two:
        used, unused = retry(one.call("confirmed")), retry(one.call("confirmed"))
        started = [(replica, replica.start("tools/call", **used)) for replica in (one, two) * 4]
        assert sum(is_refused(replica.reply(id)) for replica, id in started) == 7
    with serve(*store.flags, env=KEY) as restarted:
        assert is_refused(send(restarted, used)) and runs() == 1
        assert "result" in send(restarted, unused) and runs() == 2


def test_nothing_runs_while_the_store_is_broken(serve, runs, folder):
    folder.place.write_text("a file, where the folder should be")
    with serve(*folder.flags, env=KEY) as server:
        params = retry(server.call("confirmed"))
        assert server.result("tools/call", **params).code == "not_configured" and runs() == 0
        folder.place.unlink()
        assert not server.result("tools/call", **params)["isError"] and runs() == 1


def test_a_retry_that_follows_a_job_finds_it_however_often_and_late(serve, runs, folder, monkeypatch):
    key, subject = KEY["MCPSH_STATE_KEY"].encode(), {"server": "guarded", "caller": "owner", "arguments": {}}
    subject["tool"] = "asking_job"
    with serve(*folder.flags, env=KEY) as server:
        params = retry(server.call("asking_job"), "asking_job")
        monkeypatch.setattr(elicitation, "LIFETIME_SECONDS", -2)
        old = elicitation.seal(elicitation.unseal(params["requestState"], key, subject)[0], key, subject)
        for state in (params["requestState"], params["requestState"], old):
            assert not server.result("tools/call", **params | {"requestState": state})["isError"]
    assert runs() == len(folder.records()) == 1


def test_a_state_that_was_forgotten_for_room_is_still_refused(monkeypatch):
    monkeypatch.setattr(elicitation, "_MAX_USED_STATES", 10)
    used, states = UsedStates(), [StateId(str(n), int(time.time()) + 600 + n) for n in range(100)]
    assert all(map(used.use, states)) and not any(map(used.use, states))
    assert len(used._expiries) == 10


def test_the_store_forgets_expired_states_and_refuses_them(folder):
    store = Store(Sqlite(folder.place))
    assert store.use_state("old", time.time() + 600)
    folder.sql("UPDATE mcpsh_used_states SET expires = 1")
    assert not store.use_state("old", 1)
    store.database.close()
    assert not folder.sql("SELECT * FROM mcpsh_used_states")
