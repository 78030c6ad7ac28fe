"""No caller can starve the others."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpsh.calls.limiter import FairSemaphore
from tests.support.servers import eventually, is_alive, pid_in, shortened
from tests.support.team import TAKES_TASKS, Team, write_callers


@pytest.fixture
def serve(tmp_path):
    callers = write_callers(tmp_path / "callers.toml", ada="", bob="")
    return lambda *flags, **options: Team(tmp_path, "--callers", callers, "--metrics", *flags, **options)


def has(caller, line):
    return f"\n{line}.0\n" in caller.http(method="GET", path="/metrics")[2].decode()


def test_a_flood_fills_only_its_own_queue_and_another_caller_gets_the_next_slot(serve):
    with serve("--max-concurrent", "8", "--max-queued", "3") as server:
        ada, bob = server.caller("ada"), server.caller("bob")
        flood = [ada.start_call("run", code="hold first; echo ada")]
        eventually(lambda: has(bob, "mcpsh_calls_running 1"))
        flood += [ada.start_call("run", code="hold all; echo ada") for _ in range(10)]
        eventually(lambda: has(bob, "mcpsh_calls_running 8") and has(bob, "mcpsh_calls_queued 3"))
        assert ada.run("echo more").code == "server_busy"
        waiting = bob.start_call("run", code="echo bob")
        eventually(lambda: has(bob, "mcpsh_calls_queued 4"))
        server.release("first")
        assert bob.finish(waiting).text == "bob"
        server.release("all")
        assert {ada.finish(id).text for id in flood} == {"ada"}


def test_callers_take_turns_at_one_slot(serve, tmp_path):
    with serve() as server:
        ada, bob = server.caller("ada"), server.caller("bob")
        ada.start_call("alone", code="hold first")
        pid_in(tmp_path / "first.pid")
        calls = []
        for queued, caller in enumerate([ada, ada, ada, bob, bob], 1):
            calls.append((caller, caller.start_call("alone", code="echo $MCP_CALLER >>order")))
            eventually(lambda queued=queued: has(bob, f"mcpsh_calls_queued {queued}"))
        server.release("first")
        for caller, id in calls:
            caller.finish(id)
        assert (tmp_path / "order").read_text().split() == ["bob", "ada", "bob", "ada", "ada"]


def test_each_has_a_rate_of_their_own_and_a_refusal_uses_up_nobody_elses(serve):
    with serve("--caller-rate-limit", "1/h", "--rate-limit", "1000") as server:
        ada, bob = server.caller("ada"), server.caller("bob")
        assert ada.run("echo one").text == "one"
        assert ada.run(":").code == "rate_limited" and "your rate limit" in ada.run(":").texts[0]
        assert bob.run("echo one").text == "one"


def test_a_flood_of_sessions_ends_only_its_own(serve):
    with serve("--max-sessions", "3") as server:
        bob = server.caller("bob", "2025-11-25")
        flood = [server.caller("ada", "2025-11-25") for _ in range(5)]
        assert [each.status() for each in (bob, flood[0], flood[-1])] == [200, 404, 200]


def test_a_flood_of_streams_leaves_connections(serve):
    with serve(wrapper=shortened("mcpsh.transports.http", _MAX_OPEN=2)) as server:
        ada = server.caller("ada")
        for _ in range(2):
            stream = ada.start("subscriptions/listen", notifications={})
            ada.notification("notifications/subscriptions/acknowledged")
        assert (ada.status(), server.caller("bob").status()) == (429, 200)
        ada.hang_up(stream)
        eventually(lambda: ada.status() == 200)


def test_a_flooding_callers_cancellation_is_acted_on_while_its_other_calls_wait(serve, tmp_path):
    with serve("--max-concurrent", "2") as server:
        ada, bob = server.caller("ada", "2025-11-25"), server.caller("bob")
        held = [ada.start_call("run", code=f"hold {name}") for name in "ab"]
        pids = [pid_in(tmp_path / f"{name}.pid") for name in "ab"]
        flood = [ada.start_call("run", code="hold all") for _ in range(50)]
        eventually(lambda: has(bob, "mcpsh_calls_queued 50"))
        waiting = bob.start_call("run", code="echo bob")
        eventually(lambda: has(bob, "mcpsh_calls_queued 51"))
        ada.cancel(held[0])
        assert bob.finish(waiting).text == "bob"  # he gets the slot that came free, before all fifty
        assert [is_alive(pid) for pid in pids] == [False, True]
        for name in ("b", "all"):
            server.release(name)
        assert not any(ada.finish(id)["isError"] for id in flood)


def test_a_flood_of_jobs_leaves_room_and_a_turn(serve, tmp_path):
    with serve("--max-jobs", "3") as server:
        ada, bob = (server.caller(name, capabilities=TAKES_TASKS) for name in ("ada", "bob"))
        ada.call("job", code="hold first")
        pid_in(tmp_path / "first.pid")
        last = [ada.call("job", code="echo ada >>order") for _ in range(2)][-1]["taskId"]
        assert ada.call("job", code=":").code == "server_busy"
        bob.call("job", code="echo bob >>order")
        assert has(bob, 'mcpsh_jobs{state="queued"} 3') and has(bob, 'mcpsh_jobs{state="running"} 1')
        server.release("first")
        eventually(lambda: ada.result("tasks/get", taskId=last)["status"] == "completed")
        assert (tmp_path / "order").read_text().split() == ["bob", "ada", "ada"]


@given(
    st.integers(1, 20), st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(0, 30)), max_size=60)
)
def test_no_slot_is_lost_or_given_twice(total, calls):
    slots, inside = FairSemaphore(total), []

    async def call(caller, steps):
        if not slots.try_acquire(caller):
            await slots.wait(caller)
        inside.append(caller)
        try:
            assert len(inside) <= total
            for _ in range(steps):
                await anyio.sleep(0)
        finally:
            inside.remove(caller)
            slots.release(caller)

    async def give_up_after(patience, *arguments):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, *arguments)
            for _ in range(patience):
                await anyio.sleep(0)
            if patience < 15:
                tasks.cancel_scope.cancel()

    async def main():
        async with anyio.create_task_group() as tasks:
            for caller, steps, patience in calls:
                tasks.start_soon(give_up_after, patience, caller, steps)

    anyio.run(main)
    assert slots.in_use == 0
