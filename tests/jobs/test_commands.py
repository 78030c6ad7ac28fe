"""Jobs from the command line and from Python."""

import json
import signal
import subprocess
from functools import partial
from subprocess import PIPE

import pytest

import mcpsh as api
from tests.support.commands import MCPSH, mcpsh
from tests.support.needs import ROOT

SCRIPT = ROOT / "tests/fixtures/jobs.sh"


def test_call_shows_each_line_once_and_as_it_comes(site):
    command = [MCPSH, "call", SCRIPT, "run", "code=echo first; hold live; printf last", *site.flags]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as call:
        assert call.stdout.readline() == "first\n"
        site.release("live")
        assert (call.stdout.read(), call.wait()) == ("last\n", 0)


def test_call_keeps_stdout_for_json_asks_and_explains(site):
    assert site.run("call", "typed", """code=echo '{ "n": 1 }'""").stdout == '{"n":1}\n'
    assert json.loads(site.run("call", "insisting", "--json").stdout)["content"][0]["text"] == "ran"
    assert site.run("call", "run", "code=mcp_ask n Which?; echo $n", stdin="this\n").stdout == "this\n"
    failed = site.run("call", "run", "code=no_such_program", status=1)
    assert "command not found" in failed.stderr and "not found" not in failed.stdout


@pytest.mark.parametrize("flag", ["--follow", "--cancel"])
def test_a_job_goes_on_after_ctrl_c_and_jobs_takes_it_up(site, flag):
    command = [MCPSH, "call", SCRIPT, "run", f"code=echo begun; hold job{flag}; echo ended", *site.flags]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as call:
        assert call.stdout.readline() == "begun\n"
        call.send_signal(signal.SIGINT)
        id = call.stderr.readline().split()[1].rstrip(":")
    assert site.run("jobs").stdout.split("\n")[0].split("\t")[::3] == [id, "running"]
    assert site.run("jobs", id).stdout == "begun\n"
    if flag == "--follow":
        site.release("job--follow")
        assert site.run("jobs", id, flag).stdout == site.run("jobs", id).stdout == "begun\nended\n"
    else:
        assert site.run("jobs", id, flag).stderr.endswith("\tcancelled\n")
        assert "was cancelled" in site.run("jobs", id, status=1).stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["jobs", SCRIPT, "job1"], "there is no job job1"),
        (["jobs", SCRIPT, "--follow"], "need a job's ID"),
        (["jobs", ROOT / "tools/git.sh"], "no @background tool"),
        (["worker", SCRIPT], "needs a Postgres store"),
        (["serve", SCRIPT, "--store", "redis://me:hush@host"], "that is no store"),
        (["serve", SCRIPT, "--store", "postgresql://me:hush@[host"], "cannot be read"),
    ],
)
def test_wrong_commands(words, said):
    stderr = mcpsh(*words, status=2).stderr
    assert said in stderr and "hush" not in stderr


@pytest.mark.parametrize("tag", ["@background on why this exists", "@ask Bob", "@ask who object Who?"])
def test_prose_that_starts_with_one_of_these_tags_stops_the_load(write, tag):
    assert "tools.sh:1: " in mcpsh("list", write(f"# {tag}\ntool_a() {{ :; }}"), status=2).stderr


def test_a_parent_that_ignores_its_children_is_no_obstacle(tmp_path):
    command = [MCPSH, "call", SCRIPT, "run", "code=echo ran", "--store", tmp_path]
    ignore = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    assert subprocess.run(command, stdout=PIPE, preexec_fn=ignore, check=True).stdout == b"ran\n"


def test_our_tools_names_are_taken_only_where_there_are_jobs(write):
    own = "tool_mcpsh_wait() { echo mine; }\n"
    assert mcpsh("call", write(own), "mcpsh_wait").stdout == "mine\n"
    assert "mcpsh's own tool" in mcpsh("list", write(own + "# @background\ntool_a() { :; }"), status=2).stderr


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_the_api_waits_for_the_result(site):
    async with api.Server(SCRIPT, store=site.store, cwd=site.folder, job_wait="1ms") as server:
        result = await server.call("guarded", answers={"who": "Al", "confirm": True})
        for answers, said in (
            ({"who": "Al", "confirm": "yes"}, "expected true or false"),
            (True, "answers are a bool"),
        ):
            with pytest.raises(api.McpshError, match=said):
                await server.call("guarded", answers=answers)
    assert result["content"][0]["text"] == "for Al"
