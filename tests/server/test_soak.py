"""Mixed calls for a long time, on three scripts: the kit, a sandboxed one, and one whose shells are killed.

The full form is: TEST_SOAK_CALLS=1000000 pytest -s tests/server/test_soak.py -k Stdio
"""

import json
import os
import random
import time
from contextlib import suppress
from typing import NamedTuple

import psutil
import pytest

from tests.support import needs
from tests.support.servers import KIT, PATIENCE, Result, eventually, meet, of_each

CALLS = int(os.environ.get("TEST_SOAK_CALLS", 1200))
IN_FLIGHT = 16
AGENT = "opencode"  # a client whose audience is a model
REPORT_EVERY = 10_000
CAN_CONFINE = not needs.what_a_sandbox_lacks()
SCRIPTS = ("run", "boxed", "victim")  # a tool of each
PROCESSES_AT_REST, FILES_AT_REST = 7 * len(SCRIPTS), 8 * len(SCRIPTS)
LONG = "".join(f"{n}\n" for n in range(1, 20_001))  # 109 kB, so the spool is full after 5,000 of them


class Kind(NamedTuple):
    weight: int
    tool: str
    code: str  # N is the call's own number
    failure: str | None = None
    then: str | None = None  # what the client does: cancel, page or kill
    client: str = "test"


MIX = [
    Kind(480, "run", "echo N"),
    Kind(50, "run", "echo N", client=AGENT),
    Kind(50, "run", "mcp_progress 1; mcp_log debug N; touch $MCP_CALL_TMPDIR/f; echo N"),
    Kind(70, "run", "echo N; false", "tool_error"),
    Kind(25, "run", "echo N; no_such_program", "internal_error"),
    Kind(35, "run", "x=$(mcp_fail stale_state N)", "stale_state"),
    Kind(10, "brief", "sleep 100", "timeout"),
    Kind(25, "run", "sleep 100", then="cancel"),
    Kind(20, "run", "echo N", then="cancel"),
    Kind(10, "capped", "echo N; seq 100000"),
    Kind(15, "run", "sleep 0.3 & echo N"),
    Kind(15, "run", "echo N; seq 20000", then="page", client=AGENT),
    Kind(5, "run", "echo N; kill -KILL $BASHPID", "internal_error"),
    Kind(100, "boxed", "echo N >$MCP_CALL_TMPDIR/f; echo $(<$MCP_CALL_TMPDIR/f)"),
    Kind(10, "boxed", "echo N; cat $MCP_SCRIPT_DIR/../outside", "policy_blocked" if CAN_CONFINE else None),
    Kind(5, "boxed", "sleep 100", then="cancel"),
    Kind(5, "boxed", "echo N; seq 20000", then="page", client=AGENT),
    Kind(45, "victim", "echo N"),
    Kind(20, "victim", "echo N; sleep 0.1; true"),
    Kind(5, "victim", "echo N; echo $$", then="kill"),
]


def others_in_session(leader):
    """The fork server is no child of the resident shell."""
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != leader and os.getsid(pid) == leader:
                yield psutil.Process(pid)


class Soak:
    def __init__(self, server):
        self.server = server
        self.host = psutil.Process(server.process.pid)
        self.chance = random.Random(7)
        self.waiting = {}  # what checks each reply, by its id
        self.cancelled = set()
        self.calls = self.pages = self.kills = self.hit = 0
        self.began = time.monotonic()

    def drive(self, count):
        weights = [kind.weight for kind in MIX]
        for _ in range(count):
            self.start(*self.chance.choices(MIX, weights))
            self.calls += 1
            if self.calls % REPORT_EVERY == 0:
                print(self, flush=True)
                self.server.forget()
        self.wait_for_all_but(0)

    def start(self, kind):
        number = str(self.chance.getrandbits(48))
        self.server.client["name"] = kind.client
        id = self.server.start_call(kind.tool, code=kind.code.replace(" N", f" {number}"))
        if kind.then == "cancel":
            self.cancelled.add(id)
        else:
            self.waiting[id] = lambda result: self.check(kind, number, result)
        self.wait_for_all_but(IN_FLIGHT - 1)
        if kind.then == "cancel":
            self.server.cancel(id)

    def wait_for_all_but(self, count):
        while len(self.waiting) > count:
            reply = json.loads(self.server.inbox.get(timeout=PATIENCE + 20))
            if reply["id"] in self.cancelled:
                self.cancelled.remove(reply["id"])  # it finished first
            else:
                assert "result" in reply, reply
                self.waiting.pop(reply["id"])(Result(reply["result"]))

    def check(self, kind, number, result):
        failure = result.code if result["isError"] else None
        if kind.tool == "victim" and failure in ("internal_error", "retryable_transient_error"):
            self.hit += 1
            return
        assert failure == kind.failure, result
        assert failure == "timeout" or result.texts[0].split("\n")[0] == number, result
        if kind.then == "page":
            self.page(result["_meta"]["mcpsh/output"]["id"], f"{number}\n{LONG}", number)
        elif kind.then == "kill":
            self.kill_one_of(int(result.text.split()[1]))

    def page(self, output, whole, number):
        """Read from anywhere in an output, and search it for the line that only it has."""
        offset = self.chance.randrange(len(whole) - 10)

        def check_page(result):
            assert whole.startswith(result.text, offset) and f"from byte {offset} " in result.texts[1], result

        def check_match(result):
            assert result.text == f"0: {number}\n"

        self.server.client["name"] = AGENT
        self.waiting[self.server.start_call("mcpsh_read", id=output, offset=offset)] = check_page
        self.waiting[self.server.start_call("mcpsh_read", id=output, pattern=r"^\d{6,}$")] = check_match
        self.pages += 1

    def kill_one_of(self, resident):
        """The resident shell, its fork server, a slot, a worker or its program, whatever that is doing."""
        with suppress(psutil.NoSuchProcess):  # an earlier kill may have ended them
            shell = psutil.Process(resident)
            if shell.ppid() == self.host.pid:
                self.chance.choice([shell, *others_in_session(resident)]).kill()
                self.kills += 1

    def come_to_rest(self):
        """Leave each script with a sound shell and two idle slots. Gives the MB of the host and the largest shell."""
        self.start(next(kind for kind in MIX if kind.then == "page"))
        self.wait_for_all_but(0)
        self.replace_the_victim()
        for tool in SCRIPTS:
            code = f'{meet("$MCP_CALL_TMPDIR/..", 2)}; echo "$PWD"'
            (folder,) = {self.server.finish(id).text for id in [self.server.start_call(tool, code=code) for _ in "12"]}
            assert not self.server.run(f"rm {folder}/*.here", tool)["isError"]
        eventually(lambda: len(self.server.processes()) <= PROCESSES_AT_REST)
        eventually(lambda: len(list(self.server.temporary.glob("*/*"))) <= FILES_AT_REST)
        shells = of_each(self.server.processes(), lambda shell: shell.memory_info().rss)
        return self.host.memory_info().rss / 1e6, max(shells) / 1e6

    def replace_the_victim(self):
        def resident():
            result = self.server.run("echo $$", "victim")
            return not result["isError"] and int(result.text)

        old = eventually(resident)
        for shell in self.host.children():
            if shell.pid == old:
                with suppress(psutil.NoSuchProcess):
                    shell.kill()
        eventually(lambda: resident() not in (False, old))

    def __str__(self):
        return (
            f"{self.calls} calls, {self.calls / (time.monotonic() - self.began):.0f} a second; "
            f"{self.pages} outputs paged; {self.kills} shells killed, which hit {self.hit} calls; "
            f"the host has {self.host.num_fds()} descriptors and {self.host.memory_info().rss / 1e6:.1f} MB"
        )


@pytest.mark.timeout(300 + CALLS // 20)
def test_soak(transport, write):
    tool = '# @param code string\ntool_{}() {{ eval "$code"; }}\n'
    write("private", "outside")
    boxed = write("# @sandbox\n\n" * CAN_CONFINE + tool.format("boxed"), "box/boxed.sh")
    with transport(KIT, boxed, write(tool.format("victim"), "victim.sh")) as server:
        soak = Soak(server)
        soak.drive(CALLS // 5)
        warm_host, warm_shell = soak.come_to_rest()
        descriptors = soak.host.num_fds()
        print(f"Warm: {soak}, and the largest shell {warm_shell:.1f} MB")
        soak.drive(CALLS - CALLS // 5)
        host, shell = soak.come_to_rest()
        print(f"At the end: {soak}, and the largest shell {shell:.1f} MB")
        eventually(lambda: soak.host.num_fds() <= descriptors)
    assert host < warm_host + 8 and shell < warm_shell + 1
