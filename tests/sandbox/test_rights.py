"""Rights for each function and each caller, and the files that a sandbox hides."""

import os
import shutil
import signal

import pytest

from tests.support.sandboxes import PRIVATE, RUN
from tests.support.servers import eventually, is_alive, shortened
from tests.support.team import Team, write_callers


def tool(name, *tags):
    return "".join(f"# {tag}\n" for tag in tags) + RUN.replace("tool_run", f"tool_{name}")


def test_each_function_has_its_own_rights(place):
    (place / "out/cache").mkdir()
    tools = [
        RUN,
        tool("look", "@readonly"),
        tool("cached", "@readonly", "@sandbox write=out/cache"),
        tool("far", "@sandbox read=outside"),
        tool("bounded", "@sandbox write=in"),
    ]
    script = place.script("# @sandbox write=out", "\n".join(tools))
    tries = ["cat out/file", "tee out/new", "tee out/cache/new", "cat outside/file", "tee in/new"]
    code = "; ".join(f"{each} &>/dev/null && printf y || printf n" for each in tries)
    with place.serve(script, "--sandbox", "write=out read=outside read=in") as server:
        found = {name: server.run(code, name).text for name in ("run", "look", "cached", "far", "bounded")}
        assert found == {"run": "yyynn", "look": "ynnnn", "cached": "ynynn", "far": "yyyyn", "bounded": "yyynn"}
        denied = server.run("touch out/other", "look")
        assert denied.code == "policy_blocked" and "write=" in server.record_of(denied)["detail"]
    assert "sandbox of tool_far: " in place.command("list", script).stderr


def test_readonly_holds_under_an_operators_policy(place):
    script = place.script("# Plain.", f"{RUN}\n{tool('look', '@readonly')}")
    with place.serve(script, "--sandbox", "write=out") as server:
        assert server.run("cat out/file; touch out/new", "look").code == "policy_blocked"
        assert "as it is @readonly" in server.logged(outcome="policy_blocked")["detail"]
        assert server.run("touch out/new; cat out/file").text == "old"


def test_with_no_header_only_that_function_is_confined(place):
    script = place.script("# Plain.", f"{RUN}\n{tool('confined', '@sandbox read=in')}")
    with place.serve(script, "--watch", env={"OTHER": "inherited"}) as server:
        assert server.run("cat outside/file; echo $OTHER").text == f"{PRIVATE}inherited"
        assert server.run("cat in/file; echo $OTHER", "confined").text == "given"
        place.script("# Plain.", f"{RUN}\n{tool('confined')}", "saved").replace(script)
        assert "@sandbox is gone" in server.logged(level="ERROR")["detail"]
        assert server.run("cat outside/file", "confined").code == "policy_blocked"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (f"# @sandbox\nhelper() {{ :; }}\n{RUN}", "would not be applied"),
        (tool("a", "@sandbox read=nowhere"), "does not exist"),
        (tool("a", "@sandbox write=app"), "a script of this server"),
        (tool("a", "@sandbox write=out") + tool("b", "@sandbox read=out/link"), "goes through the link"),
        (f"source app/lib.sh\n{tool('a', '@sandbox')}", "only in the entry script"),
    ],
)
def test_rights_that_cannot_be_honoured_stop_the_load(place, body, said):
    (place / "out/link").symlink_to(place / "in")
    place.script("# @env A from='echo a'", "tool_lib() { :; }", "lib.sh")
    assert said in place.command("list", place.script("# Plain.", body), status=2).stderr


def test_a_function_that_this_kernel_cannot_confine_stops_the_load(place):
    script = place.script("# @sandbox signals", tool("a", "@sandbox net=localhost"))
    place.landlock = 3
    done = place.run_as_user([], "list", script)
    assert done.returncode == 2 and "cannot limit the network" in done.stderr


def test_callers_cannot_read_each_other_and_share_a_limit(place):
    callers = write_callers(place / "outside/callers.toml", ada="", bob="")
    script = place.script("# @sandbox write=out", f"{RUN}\n{tool('single', '@concurrency 1')}")
    with Team(place.folder, "--callers", callers, script=script, env={"TMPDIR": str(place / "tmp")}) as team:
        ada, bob = team.caller("ada"), team.caller("bob")
        wait = "until [[ -e out/go ]]; do sleep 0.01; done; touch out/done"
        held = ada.start_call("single", code=f'echo mine >"$TMPDIR/note"; echo "$TMPDIR" >out/at; {wait}')
        folder = eventually(lambda: (place / "out/at").exists() and (place / "out/at").read_text().strip())
        queued = bob.start_call("single", code="ls out/done")
        look = f"cat {folder}/note {folder}/../slot-1.request"
        assert "out/go" in ada.run(look).text
        assert bob.run(f"{look} 2>&1 | grep -c 'Permission denied'").text == "2"
        (place / "out/go").touch()
        assert not ada.finish(held)["isError"] and bob.finish(queued).text == "out/done"


def readers(count):
    return [tool(f"t{number}", f"@sandbox net=:{number + 1}") for number in range(count)]


def test_shells_are_bounded_and_only_the_first_runs_the_exit_trap(place):
    body = "\n".join(["trap 'echo ran >>out/trap' EXIT", "[[ ! -e out/broken ]] || exit", *readers(4)])
    wrapper = shortened("mcpsh.loading.shells", MAX_SHELLS=2)
    with place.serve(place.script("# @sandbox write=out", body), wrapper=wrapper) as server:
        first, second, third = (int(server.run("echo $$", f"t{number}").text) for number in range(3))
        eventually(lambda: not is_alive(first))
        assert server.run("echo $$", "t1").text == str(second)
        os.kill(third, signal.SIGKILL)
        eventually(lambda: server.run("echo $$", "t2").text != str(third))
        (place / "out/broken").touch()
        failed = server.run(":", "t3")
        assert failed.code == "not_configured" and "while loading" in server.record_of(failed)["detail"]
        (place / "out/broken").unlink()
        assert server.run("echo again", "t3").text == "again" and not (place / "out/trap").exists()
    assert (place / "out/trap").read_text() == "ran\n"


def test_an_idle_shell_ends_unless_something_still_runs_in_it(place):
    wrapper = shortened("mcpsh.loading.shells", IDLE_SECONDS=0.05)
    with place.serve(place.script("# @sandbox", "\n".join(readers(2))), wrapper=wrapper) as server:
        kept, child = map(int, server.run("sleep 100 &>/dev/null & echo $$ $!", "t0").text.split())
        idle = int(server.run("sleep 0.2; echo $$", "t1").text)
        eventually(lambda: not is_alive(idle))
        assert is_alive(child)
        os.kill(child, signal.SIGKILL)
        eventually(lambda: not is_alive(kept))


def test_another_shell_has_the_code_of_the_load_or_does_not_start(place):
    library = place.script("# A library.", "version() { echo 1; }", "lib.sh")
    made = 'made=$(mktemp); echo "two() { echo 2; }" >"$made"; source "$made"'
    script = place.script("# @sandbox write=out", "\n".join(["source app/lib.sh", made, *readers(2)]))
    with place.serve(script) as server:
        server.result("tools/list")
        script.write_text("touch out/ran")
        assert server.run("version; two", "t0").text == "1\n2"
        library.write_text("touch out/ran; version() { echo 3; }")
        refused = server.run("version", "t1")
        assert refused.code == "not_configured" and "lib.sh" in server.record_of(refused)["detail"]
    assert not (place / "out/ran").exists()


def test_a_file_that_is_saved_beside_the_script_can_be_read(place):
    library = place.script("# A library.", "version() { echo 1; }", "lib.sh")
    (place / "app/data").write_text("old")
    with place.serve(place.script("# @sandbox", f"source app/lib.sh\n{RUN}")) as server:
        first = server.run("echo $$").text
        (place / "app/.swap").write_text("new")
        assert server.run("echo $$").text == first
        (place / "app/.swap").rename(place / "app/data")
        assert server.run("cat app/data").text == "new"
        daemon = server.run("sleep 1000 &>/dev/null & echo $!").text
        (place / "app/added").touch()
        assert server.run(f"kill {daemon} && echo stopped").text == "stopped"
        eventually(lambda: not is_alive(int(daemon)))
        library.write_text("version() { echo 2; }")
        assert server.run("version").text == "1"


def test_the_hidden_files_of_the_scripts_folder(place):
    (place / "app/.git").mkdir()
    (place / "app/etc").mkdir()
    hidden, shown = (
        [".env", ".git/config", "etc/env", "server.toml", "link", ".later"],
        ["data", "etc/data", ".granted"],
    )
    for name in (".env", ".git/config", "etc/env", *shown):
        (place / "app" / name).write_text("A=b\n")
    (place / "app/link").symlink_to(".env")
    script = place.script("# @sandbox read=app/.granted write=out")
    (place / "app/server.toml").write_text('[[scripts]]\npath = "tools.sh"')
    code = f"cd app; for name in {' '.join(hidden + shown)}; do cat $name &>/dev/null && echo $name; done; :"
    with place.serve(place / "app/server.toml", "--env-file", "app/etc/env") as server:
        assert server.run("echo app/*.sh; mkdir out/a; mv out/file out/a; cat out/a/file").text == "app/tools.sh\nold"
        (place / "app/.later").touch()
        assert server.run(code).text.split() == shown
        assert "app/.env" in server.record_of(server.run("cat app/.env"))["detail"]
    assert place.command("call", script, "run", "code=cat app/.env", "--sandbox", "read=app", status=1)
    assert place.command("call", place.script("# @sandbox read=app"), "run", "code=cat app/.env").stdout == "A=b\n"


def test_a_command_runs_outside_the_scripts_sandbox_and_inside_the_operators(place):
    script = place.script("# @sandbox\n# @env A from='cat outside/file'")
    call = ("call", script, "run", "code=echo $A; ! cat outside/file")
    assert place.command(*call).stdout == place.command(*call, "--sandbox", "read=outside").stdout == f"{PRIVATE}\n"
    assert "Permission denied" in place.command(*call, "--sandbox", "on", status=1).stderr


@pytest.mark.parametrize("is_sourced", [False, True])
def test_each_caller_can_write_their_own_state_folder_and_no_other(place, is_sourced):
    callers = write_callers(place / "outside/callers.toml", ada="", bob="")
    code = f"{RUN}\n{tool('look', '@readonly')}\nstate() {{ echo $MCP_STATE_DIR; }}\n"
    (place / "app/lib.sh").write_text(code)
    body = 'source "$MCP_SCRIPT_DIR/lib.sh"' if is_sourced else code
    script = place.script("# @sandbox write=out", f"echo >>out/loads || :\n{body}")
    env = {"TMPDIR": str(place / "tmp"), "XDG_STATE_HOME": str(place / "state")}
    keep = 'echo "$MCP_CALLER" >>"$(state)/note"; cat "$(state)/note"'
    with place.serve(script, env=env) as server:
        assert server.run(keep).text == "owner" and (place / "out/loads").read_text() == "\n" * (1 + is_sourced)
        shutil.rmtree(of_owner := server.run("state").text)
        assert server.run(keep).text == "owner"
    with Team(place.folder, "--callers", callers, script=script, env=env) as team:
        ada, bob = team.caller("ada"), team.caller("bob")
        assert (ada.run(keep).text, ada.run(keep, "look").text, bob.run(keep).text) == ("ada", "ada\nada", "bob")
        assert ada.run('mcp_attach "$(state)/note"')["content"][0]["resource"]["text"] == "ada\nada\n"
        of_ada = ada.run("state").text
        tries = f"cat {of_ada}/note {of_owner}/note; touch {of_ada}/new; ls {of_ada}/.."
        assert bob.run(f"({tries}) 2>&1 | grep -c 'Permission denied'").text == "4"
    wider = place.script("# @sandbox read=state", body)
    assert "the store of jobs" in place.command("list", wider, env=env, status=2).stderr


def test_the_root_of_a_shared_parameter_can_be_read(place):
    script = place.script("# @sandbox\n# @shared-param file path root=in", '# @param file\ntool_a() { cat "$file"; }')
    assert place.command("call", script, "a", "file=file").stdout == "given\n"
