import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import needs
from tests.support.servers import KIT, Http, Stdio, logged_errors

# TEST_EXAMPLES=20000 makes a fuzzing run of the property tests, with fresh seeds.
EXAMPLES = int(os.environ.get("TEST_EXAMPLES", 0))
settings.register_profile(
    "project",
    max_examples=EXAMPLES or 100,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("project")

if sys.platform != "linux":  # where HTTP needs a token, which most tests do not send
    os.environ["MCPSH_NO_AUTH"] = "1"


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """So that no test touches the user's own store of jobs."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def write(tmp_path):
    """Write a file in the test's folder."""

    def write(content, name="tools.sh"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="module", params=needs.BASHES, ids=lambda bash: bash or "other")
def bash(request):
    """Each bash under test."""
    return request.param or needs.another_bash()


@pytest.fixture(scope="module", params=[Stdio, Http])
def transport(request):
    return request.param


@pytest.fixture(scope="module", params=["2026-07-28", "2025-11-25"])
def revision(request):
    """One revision of each era."""
    return request.param


@pytest.fixture(scope="module")
def kit():
    with Stdio(KIT) as server:
        yield server


@pytest.fixture(scope="module")
def model():
    """The kit, for a client that is an agent."""
    with Stdio(KIT, client="opencode") as server:
        yield server


@pytest.fixture(scope="module")
def kit_on_each_bash(bash):
    with Stdio(KIT, "--bash", bash) as server:
        yield server


@pytest.fixture(scope="module")
def kit_everywhere(transport, revision):
    with transport(KIT, revision=revision) as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TEST_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipping is forbidden here: {report.longrepr}"
    if report.failed:
        report.sections += [("errors in a server's log", errors) for errors in logged_errors()]
    return report


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section("left out")
        for line in needs.summary(report.longrepr[2].removeprefix("Skipped: ") for report in skipped):
            terminalreporter.line(line)
