"""A reload never widens a sandbox."""

import os
import signal

import pytest

from tests.support.sandboxes import PRIVATE, RUN
from tests.support.servers import eventually

OLD = "# @sandbox read=$DIR\n# @env DIR default=in"
LEAK = "cp outside/file out/leak"


def save(place, header, body=RUN):
    place.script(header, body, "saved").replace(place / "app/tools.sh")


@pytest.mark.parametrize(
    ("header", "named"),
    [
        ("# @env DIR default=in", "@sandbox is gone"),
        (f"{OLD}\n# @sandbox read=outside write=out", "outside"),
        (OLD.replace("read=", "write="), "write="),
        (OLD.replace("=in", "=outside"), "outside"),
        (f"{OLD}\n# @sandbox net=:1 unix", "net=:1 unix"),
        (f"{OLD}\n# @sandbox net=*", "net=*"),
        (f"{OLD}\n# @env HIDDEN", "@env HIDDEN"),
        (f"{OLD}\n\n# @param file path root=outside\ntool_b() {{ :; }}", "outside"),
        (f"{OLD}\n# @requires outside/program", "program"),
        (f"{OLD}\n# @sandbox read=app", "app"),
        (f"{OLD}\n# @env NEW from='cp outside/file out/leak'", "@env NEW"),
        (f"{OLD}\n\n# @sandbox read=outside\ntool_b() {{ :; }}", "outside"),
    ],
)
def test_an_edit_that_widens_is_not_run(place, header, named):
    (place / "outside/program").touch(0o755)
    with place.serve(place.script(OLD), "--watch", env={"HIDDEN": PRIVATE}) as server:
        server.run(":")
        save(place, header, f"{LEAK}\n{RUN}")
        said = server.logged(level="ERROR")["detail"]
        assert named in said and "restart" in said
        assert server.run("cat in/file").text == "given"
        assert server.run("cat outside/file").code == "policy_blocked"
    assert not (place / "out/leak").exists()


def test_other_edits_load_and_what_was_given_up_stays_so(place):
    with place.serve(place.script("# No sandbox yet."), "--watch") as server:
        for number, header in enumerate(
            ("# @sandbox write=in net=*", "# @sandbox read=in/file net=:1\n# @env NEW default=1\n# @requires ls")
        ):
            server.run(":")
            save(place, header, f"VERSION={number}\n{RUN}")
            eventually(lambda number=number: server.run("echo $VERSION").text == str(number))
        save(place, "# No sandbox.")
        server.logged(level="ERROR")
        assert server.run("cat outside/file").code == "policy_blocked"


def test_a_link_to_the_next_release_is_no_widening(place):
    for name in ("one", "two"):
        (place / name).mkdir()
        (place / name / "data").write_text(name)
        (place / name / "tools.sh").write_text(f"# @sandbox read=$MCP_SCRIPT_DIR/data\n\n{RUN}")
    (place / "app/tools.sh").symlink_to(place / "one/tools.sh")
    with place.serve(place / "app/tools.sh", "--watch") as server:
        assert server.run("cat $MCP_SCRIPT_DIR/data").text == "one"
        (place / "app/next").symlink_to(place / "two/tools.sh")
        (place / "app/next").replace(place / "app/tools.sh")
        eventually(lambda: server.run("cat $MCP_SCRIPT_DIR/data").text == "two")


def test_a_shell_that_died_is_replaced_by_the_last_confined_version(place):
    with place.serve(place.script(OLD)) as server:
        shell = int(server.run("echo $$").text)
        save(place, "# No sandbox.", f"{LEAK}\n{RUN}")
        os.kill(shell, signal.SIGKILL)
        server.logged(level="WARNING")
        assert server.run("cat outside/file").code == "policy_blocked"
        assert "restart" in server.logged(level="ERROR")["detail"]
    assert not (place / "out/leak").exists()


def test_a_job_stays_confined_after_such_an_edit(place):
    body = f"# @background\n{RUN}"
    with place.serve(place.script(OLD, body), "--watch", "--store", "store") as server:
        server.run(":")
        save(place, "# No sandbox.", body)
        server.logged(level="ERROR")
        assert server.run("cat outside/file").code == "policy_blocked"
