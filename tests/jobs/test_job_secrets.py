"""A job has the secrets and the rights of a call, and its store has none of the secrets."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

from mcpsh.jobs.versions import version_of
from tests.support import needs
from tests.support.commands import MCPSH, load, mcpsh
from tests.support.servers import PATIENCE, Stdio, eventually

SCRIPT = r"""
# @env TOKEN secret from='echo fetched/$((6 * 7))-value'
# @env ROUTED to=localhost
# @sandbox write=. net=localhost

# @param password string secret
# @readonly
# @background
tool_work() {
  echo "${#password} $password $TOKEN $ROUTED"
  printf %s "$TOKEN" | base64 >&2
  printf 'half %s' "${password:0:9}"
  until [[ -e go ]]; do sleep 0.01; done
  echo "${password:9}"
  touch written 2>/dev/null || echo read-only
}
"""
PASSWORD, ROUTED = "sesame-seeds-012", "routed-value"
KEY = {"MCPSH_STATE_KEY": "k" * 64}


def all_stored(store):
    if not store.is_postgres:
        return b"".join(file.read_bytes() for file in store.place.glob("jobs.db*")).decode("latin-1")
    tables = store.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return repr([store.sql(f"SELECT * FROM {table}") for (table,) in tables])


def test_nothing_that_is_stored_or_shown_holds_a_secret(store, write, tmp_path):
    needs.sandbox()
    script, folder = write(SCRIPT, "app/tools.sh"), write("", "cwd/keep").parent
    flags, env = (*store.flags, "--cwd", folder), {"ROUTED": ROUTED}
    with ExitStack() as stack:
        if store.is_postgres:
            refused = mcpsh("call", script, "work", "password=x", *flags, env=env, status=1).stderr
            assert "MCPSH_STATE_KEY" in refused
            env |= KEY
            worker = subprocess.Popen([MCPSH, "worker", script, *flags, "--log-level", "error"], env=os.environ | env)
            stack.callback(worker.wait, PATIENCE)
            stack.callback(worker.terminate)
        server = stack.enter_context(Stdio(script, *flags, "--job-wait", "10ms", env=env))
        stack.callback((folder / "go").touch)
        id = re.search("job[0-9a-f]+", server.call("work", password=PASSWORD).text)[0]
        live = eventually(lambda: "half" in (said := server.call("mcpsh_wait", id=id).text) and said)
        stored = all_stored(store)
        assert "sealed" in stored and "16 *** *** placeholder" in live
        (folder / "go").touch()
        done = eventually(lambda: "read-only" in (said := server.call("mcpsh_wait", id=id).text) and said)
        assert "half ***" in done
        everything = live + done + stored + all_stored(store) + json.dumps(server.log())
        assert not [part for part in ("sesam", "seeds", "42-value", "ZmV0Y2hl", ROUTED) if part in everything]


def test_a_process_for_jobs_gets_the_secret_argument(write):
    script = write("# @param pin integer secret\n# @background\ntool_add() { echo $pin $((pin + 1)); }")
    assert mcpsh("call", script, "add", "pin=4711").stdout == "*** 4712\n"


def test_another_routed_value_is_another_version(write, tmp_path):
    needs.sandbox()
    script = write(SCRIPT.replace("write=. ", ""), "app/tools.sh")
    versions = [version_of(load(script, ROUTED=value).tool("tool", "work")) for value in ("staging", "live", "live")]
    assert versions[0] != versions[1] == versions[2]
