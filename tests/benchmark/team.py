"""Measures what a team's features add to an HTTP call, and what one caller's flood does to other requests.

Run it as `python -m tests.benchmark.team`. It prints Markdown tables, and exits 1 on a miss.
"""

import multiprocessing
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from tests.benchmark.driver import HttpServer
from tests.benchmark.report import echoes, print_table
from tests.support.commands import MCPSH
from tests.support.servers import eventually
from tests.support.team import Issuer, token_of, write_callers

ROUNDS, BATCHES, BATCH, FLOOD_WIDTH = 5, 30, 20, 200
CANCELLATIONS, REQUESTS = 9, 1000
MAX_COST, MAX_ADDED_MS = 1.15, 300
BY_CLAIMS, MAX_COST_BY_CLAIMS = "OAuth, 100 rules on claims and audit", 1.2
RULES = "".join(
    f'[{role}]\nclaims.realm_access.roles = "{role}"\nscopes = ["{role}"]\n' for role in [*range(99), "ops"]
)
SCRIPT = """# @param text string
tool_echo() { printf %s "$text"; }

tool_nap() { sleep 0.1; }

# @param file string
tool_hold() { trap 'echo "$EPOCHREALTIME" >"$file"' EXIT; touch "$file"; sleep 1000; }
"""
NAP = ("nap", {}, "")


def serve(folder, *flags):
    return HttpServer([MCPSH, "serve", folder / "tools.sh", *flags, "--http"])


def costs(folder, issuer):
    """The servers take turns in small batches, so that other load falls on all of them alike."""
    recorded = "--audit-log", folder / "audit", "--metrics"
    by_claims = "--callers", folder / "rules.toml", "--oauth-name-claim", "email", "--audit-log", folder / "audit"
    kinds = {
        "No token": ((), None),
        "Named callers, audit and metrics": (("--callers", folder / "callers.toml", *recorded), token_of("ada")),
        "OAuth, audit and metrics": ((*issuer.flags, *recorded), issuer.token()),
        BY_CLAIMS: ((*issuer.flags, *by_claims), issuer.token(realm_access={"roles": ["dev", "ops"]}, email="a@b.c")),
    }
    calls = {name: [] for name in kinds}
    for _ in range(ROUNDS):
        with ExitStack() as stack:
            servers = {name: stack.enter_context(serve(folder, *flags)) for name, (flags, _) in kinds.items()}
            for _ in range(BATCHES):
                for name, (_, token) in kinds.items():
                    calls[name] += servers[name].run(echoes(BATCH), token=token)
    return [(name, median(each), median(each) / median(calls["No token"])) for name, each in calls.items()]


def beside_requests(folder):
    """Return the median call with none and with many requests that wait for approval, and the processes that they add."""
    (script := folder / "approving.sh").write_text(f"{SCRIPT}\n# @approve ops\ntool_deploy() {{ :; }}\n")
    flags = "--callers", folder / "callers.toml", "--max-jobs", str(REQUESTS)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(HttpServer([MCPSH, "serve", script, *flags, "--store", folder / name, "--http"]))
            for name in ("none", "many")
        ]
        connection = servers[1].connect()
        for number in range(REQUESTS):
            servers[1].send(connection, number, "deploy", {}, token_of("ada"))
            assert b"waiting for approval" in connection.getresponse().read()
        calls = [[], []]
        for _ in range(ROUNDS * BATCHES):
            for server, times in zip(servers, calls, strict=True):
                times += server.run(echoes(BATCH), token=token_of("bob"))
        return *map(median, calls), len(servers[1].tree()) - len(servers[0].tree())


@contextmanager
def flooded(server, flood):
    flooding = multiprocessing.get_context("fork").Process(
        target=server.run, args=(flood, FLOOD_WIDTH, token_of("ada"))
    )
    flooding.start()
    time.sleep(2)
    yield
    assert flooding.is_alive(), "the flood ended too early"
    flooding.kill()


def alone_and_flooded(folder, flood, measure):
    with serve(folder, "--callers", folder / "callers.toml") as server:
        alone = median(measure(server))
        with flooded(server, flood):
            return alone, median(measure(server))


def calls_of_another(calls, server):
    return server.run(calls, token=token_of("bob"))


def own_cancellations(file, server):
    """Yield the time from closing a request of the flooding caller until its tool's EXIT trap runs."""
    for _ in range(CANCELLATIONS):
        file.unlink(missing_ok=True)
        connection = server.connect()
        server.send(connection, 1, "hold", {"file": str(file)}, token_of("ada"))
        eventually(file.exists)
        cancelled = time.time()
        connection.close()
        yield (float(eventually(file.read_text)) - cancelled) * 1000


def main():
    with tempfile.TemporaryDirectory() as name, Issuer().running() as issuer:
        folder = Path(name)
        (folder / "tools.sh").write_text(SCRIPT)
        write_callers(folder / "callers.toml", ada="", bob="")
        (folder / "rules.toml").write_text(RULES)
        added = costs(folder, issuer)
        approving = beside_requests(folder)
        naps, quick = [NAP] * 50_000, list(echoes(100_000))
        measures = {
            "Another caller's echo": partial(calls_of_another, quick[:200]),
            "Another caller's sleep of 0.1 s": partial(calls_of_another, naps[:30]),
            "Its own cancellation": partial(own_cancellations, folder / "held"),
        }
        slowed = [
            (kind, what, *alone_and_flooded(folder, flood, measure))
            for kind, flood in (("Sleeps of 0.1 s", naps), ("Echoes", quick))
            for what, measure in measures.items()
        ]
    print_table(["Server", "Median call, ms", "Times plain"], added)
    print_table(["A call, ms", f"Beside {REQUESTS} requests for approval, ms", "Processes added"], [approving])
    print_table(["The flood", "Measure", "Alone, ms", "During the flood, ms"], slowed)
    is_costly = any(times > (MAX_COST_BY_CLAIMS if name == BY_CLAIMS else MAX_COST) for name, _, times in added)
    sys.exit(is_costly or any(row[3] - row[2] > MAX_ADDED_MS for row in slowed))


if __name__ == "__main__":
    main()
