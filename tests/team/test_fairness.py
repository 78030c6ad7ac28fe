"""No caller can starve the others."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpsh.calls.caller import Caller, Grant
from mcpsh.calls.limiter import Slots
from mcpsh.transports.http_access import Shares
from tests.support.servers import eventually, pid_in, shortened
from tests.support.team import TAKES_TASKS, Team, write_callers

SHARES = "mcpsh.transports.http_access"
ONE_AN_HOUR = 1 / 3600


@pytest.fixture
def serve(tmp_path):
    callers = write_callers(tmp_path / "callers.toml", ada="", bob="")
    return lambda *flags, **options: Team(tmp_path, "--callers", callers, "--metrics", *flags, **options)


def has(caller, line):
    return f"\n{line}.0\n" in caller.http(method="GET", path="/metrics")[2].decode()


def keep_busy(caller):
    for _ in range(4):
        caller.start_call("run", code="hold all")
    eventually(lambda: has(caller, "mcpsh_calls_running 4"))


def test_a_flood_leaves_a_slot_and_a_queue_for_others(serve):
    with serve("--max-concurrent", "8", "--max-queued", "3") as server:
        ada, bob = server.caller("ada"), server.caller("bob")
        flood = [ada.start_call("run", code="hold all; echo ada") for _ in range(10)]
        eventually(lambda: has(bob, "mcpsh_calls_running 7") and has(bob, "mcpsh_calls_queued 3"))
        assert ada.run("echo more").code == "server_busy"
        assert bob.run("echo bob").text == "bob"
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
    with serve(wrapper=shortened(SHARES, _MOST_OPEN=2)) as server:
        ada = server.caller("ada")
        for _ in range(2):
            stream = ada.start("subscriptions/listen", notifications={})
            ada.notification("notifications/subscriptions/acknowledged")
        assert (ada.status(), server.caller("bob").status()) == (429, 200)
        ada.hang_up(stream)
        eventually(lambda: ada.status() == 200)


def test_a_busy_caller_is_paced_only_once_another_has_come(serve, tmp_path):
    with serve("--drain", "0.1", wrapper=shortened(SHARES, _PACE=ONE_AN_HOUR)) as server:
        ada, bob = server.caller("ada"), server.caller("bob")
        keep_busy(ada)
        assert has(bob, "mcpsh_calls_running 4")  # a scraper is no company
        assert [ada.run("echo alone").text for _ in range(3)] == ["alone"] * 3
        assert bob.run("echo bob").text == "bob"
        assert ada.run("echo this hour").text == "this hour"
        waiting = ada.start_call("run", code="touch next-hour")
        assert [bob.run("echo bob").text for _ in range(20)] == ["bob"] * 20
        assert not (tmp_path / "next-hour").exists()
        ada.hang_up(waiting)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [(("--caller-rate-limit", "1000"), {}), ((), {"_COMPANY_SECONDS": 1e-9})],
    ids=["rate", "gone"],
)
def test_the_pace_yields_to_a_higher_rate_and_ends_when_the_others_have_gone(serve, flags, changes):
    with serve(*flags, wrapper=shortened(SHARES, _PACE=ONE_AN_HOUR, **changes)) as server:
        ada = server.caller("ada")
        keep_busy(ada)
        assert server.caller("bob").run("echo bob").text == "bob"
        assert [ada.run("echo ada").text for _ in range(3)] == ["ada"] * 3
        server.release("all")


def test_paced_requests_keep_their_order_and_let_another_callers_pass():
    shares, served = Shares(caller_rate=1000), []

    async def request(name, number):
        with shares.open_request(caller := Caller(Grant(name, frozenset()))):
            await shares.wait_for_turn(caller)
            served.append((name, number))
            await anyio.sleep(0)

    async def main():
        await request("bob", 0)
        async with anyio.create_task_group() as tasks:
            for number in range(50):
                tasks.start_soon(request, "ada", number)
            tasks.start_soon(request, "bob", 1)

    anyio.run(main)
    assert [number for name, number in served if name == "ada"] == list(range(50))
    assert served.index(("bob", 1)) < served.index(("ada", 10))


def test_a_flood_of_jobs_leaves_room_and_a_turn(serve, tmp_path):
    with serve("--max-jobs", "4") as server:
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
    slots, inside = Slots(total, has_many_callers=True), []

    async def call(caller, steps):
        if not slots.take_now(caller):
            await slots.wait_for_one(caller)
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
    assert slots.taken == 0
