"""Tasks run by the real make, just and npm, through a server and through the commands."""

import json
import os
import re
import shlex
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mcpsh.schema.params import WORD
from tests.support import needs
from tests.support.chaos import Tasks
from tests.support.commands import listed, mcpsh
from tests.support.servers import Stdio, accept, eventually

# Prints each of its arguments in hex, so that nothing on the way back changes one.
SHOW = "#!/bin/sh\nfor each; do printf '<%s>' \"$(printf %s \"$each\" | od -An -v -tx1 | tr -d ' \\n')\"; done\n"
FILES = {
    "show": SHOW,
    "Makefile": """\
# @param V string
# @param ENV? word[]
m-word: ## M
\t@./show $(V) $(ENV)
m-fail: ## M
\t@pwd; echo oops >&2; read line || echo no input; exit 3
other: ## Must never run
\t@touch ran
""",
    "justfile": """\
set positional-arguments
v := 'kept'

j-word V:
    @./show {{V}}
j-quoted V:
    @./show {{quote(V)}}
j-exported $V:
    @./show "$V"
j-list *V:
    @./show "$@"
j-defaults dry-run='a b' command='./show' c=v d='d':
    @{{command}} '{{dry-run}}' {{c}} {{d}}
# @param command word enum=echo,printf
j-choice command:
    @{{command}} chosen
[arg('n', long='number')]
[arg('force', short='f', value='yes')]
[arg('mode', pattern='-a|b')]
j-options mode n='1' force='no':
    @./show {{mode}} {{n}} {{force}}
[confirm('Wipe {it}?')]
_wipe:
    @echo wiped
j-reset: _wipe
j-nested:
    @task=_wipe; just $task
j-fail:
    @pwd; echo oops >&2; read line || echo no input; exit 3
another:
    @touch ran
""",
    "package.json": json.dumps(
        {"name": "p", "version": "1.0.0", "scripts": {"n:fail": "pwd; read line || echo no input; npm run oops"}}
    ),
    "scripts/x-text": f"{SHOW[:10]}# @param V string\n{SHOW[10:]}",
    "scripts/x-order": f"{SHOW[:10]}# @param a? string\n# @param b? integer\n# @param v boolean flag=-v\n# @param n? integer[] N\n{SHOW[10:]}",
    "scripts/x-fail": "#!/bin/sh\npwd; echo oops >&2; read line || echo no input; read line </dev/tty; exit 3\n",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    for runner in ("make", "just", "npm"):
        needs.runner(runner)
    folder = tmp_path_factory.mktemp("a project")
    (folder / "scripts").mkdir()
    for name, content in FILES.items():
        (folder / name).write_text(content)
        (folder / name).chmod(0o755 if content.startswith("#!") else 0o644)
    return folder


@pytest.fixture(scope="module")
def server(project):
    paths = [project / name for name in ("Makefile", "justfile", "package.json", "scripts")]
    with Stdio(
        *paths, env={"JUST_YES": "true", "npm_config_update_notifier": "false", "NODE_DISABLE_COMPILE_CACHE": "1"}
    ) as server:
        yield server


def shown(result):
    assert re.fullmatch("(<[0-9a-f]*>)*", result.text), result.text
    return [bytes.fromhex(each).decode() for each in re.findall("<(.*?)>", result.text)]


PIECES = [
    *"a 1 . / : , = @ + % - -- ; & | ' \" \\ ` $ ( ) { } # * ~ ! < > é other another v=x V=x SHELL=x --version".split(),
    *(" ", "\t", "\n", "\r", "$(touch ran)", "`touch ran`", "; touch ran", "$(shell touch ran)", "{{`touch ran`}}"),
]


@settings(max_examples=settings().max_examples // 2)
@given(value=st.lists(st.sampled_from(PIECES), max_size=4).map("".join))
@example(value="other")
@example(value="another")
@example(value="v=x")
@example(value="=a:=b,%")
@example(value="'; touch ran; '")
def test_a_value_arrives_unchanged_or_is_refused(server, project, value):
    is_word, is_text = bool(re.fullmatch(WORD, value)), not value.startswith("-")
    for tool, is_accepted in (
        *((tool, is_word) for tool in ("m-word", "j-word")),
        *((tool, is_text) for tool in ("j-quoted", "j-exported", "j-list", "x-text")),
    ):
        values = [value] * (1 + (tool == "j-list"))
        result = server.call(tool, V=values if tool == "j-list" else value)
        assert shown(result) == values if is_accepted else result.code == "invalid_input"
    assert not (project / "ran").exists()


def test_parameters(server):
    assert shown(server.call("m-word", V="a", env=["b", "c"])) == ["a", "b", "c"]
    assert server.call("other", dry_run=True).code == server.call("n_fail", args="x").code == "invalid_input"
    assert shown(server.call("j-defaults")) == ["a b", "kept", "d"]
    assert shown(server.call("j-defaults", c="x", d="y")) == ["a b", "x", "y"]
    assert shown(server.call("j-defaults", dry_run="z")) == ["z", "kept", "d"]
    assert "give c too" in server.call("j-defaults", d="y").texts[0]
    assert server.call("j-defaults", command="ls").code == server.call("j-choice", command="ls").code == "invalid_input"
    assert server.call("j-choice", command="echo").text == "chosen"
    assert shown(server.call("j-options", mode="-a", n="2", force=True)) == ["-a", "2", "yes"]
    assert shown(server.call("j-options", mode="b")) == ["b", "1", "no"]
    assert shown(server.call("x-order", a="x y", b=2, v=True)) == ["-v", "x y", "2"]
    assert shown(server.call("x-order", a="x", b=2, v=False, n=[3, 4])) == ["x", "2", "3", "4"]
    assert server.call("x-order", a="x", b=2, v=False, n=[-3]).code == "invalid_input"
    assert server.call("x-order", b=2, v=False).code == "invalid_input"
    assert server.call("x-order", a="x", b=-2, v=False).code == "invalid_input"


@pytest.mark.parametrize("tool", ["m-fail", "j-fail", "n_fail", "x-fail"])
def test_a_failure_has_all_the_output_and_waits_for_no_input(server, project, tool):
    result = server.call(tool)
    output = re.sub(r"(?m)^npm warn.*\n", "", result.texts[0])
    assert result.code == "tool_error" and output.startswith(f"{project}\n"), result
    assert "oops" in output and "no input" in output


def test_confirm(server):
    def answer(question):
        assert question["params"]["message"] == "j-reset also runs _wipe. Wipe it?"
        return answers.pop()

    answers = [accept(), {"action": "decline"}]
    assert server.converse(answer, name="j-reset", arguments={}).code == "permission_denied"
    assert server.converse(answer, name="j-reset", arguments={}).text == "wiped"
    assert "not confirmed" in server.call("j-nested").texts[0]


def test_check_finds_only_what_the_author_can_mend(project, source):
    findings = json.loads(mcpsh("check", "justfile", "package.json", "scripts", "--json", cwd=project).stdout)
    assert {(each["rule"], os.path.basename(each["file"]), each["line"]) for each in findings} == {
        ("load-warning", "justfile", 12),
        *(("missing-description", "x-order", line) for line in (2, 3, 4)),
        ("missing-description", "x-text", 2),
    }


def test_new_from_a_source(project, tmp_path, bash):
    script = tmp_path / "elsewhere/tools.sh"
    assert "command would be run" in mcpsh("new", script, "--from", project / "justfile").stderr
    assert listed(script)["tools"] == listed(project / "justfile")["tools"]
    assert mcpsh("call", script, "j-list", "--bash", bash).stdout.strip() == ""


def test_new_refuses_what_it_cannot_translate(write, tmp_path):
    assert "is no justfile" in mcpsh("new", "a.sh", "--from", write(""), status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "a.sh").exists()


def test_two_sources_with_one_name(source, write, tmp_path):
    paths = source("Makefile", "\n\ntest: ## T\n\t@echo make"), source("ci/test", "#!/bin/sh\npwd")
    said = mcpsh("list", paths[0], paths[1].parent, status=2).stderr
    assert f"{paths[1]}: the tool test is already served from {paths[0]}:3" in said and 'prefix = "' in said
    config = write(said[said.index("scripts = [") :].replace("FIRST", "Makefile").replace("SECOND", "ci"), "both.toml")
    assert mcpsh("call", config, "other_test").stdout == f"{tmp_path}/ci\n"


@pytest.mark.parametrize("flags", [[], ["--store", "my store"]])
def test_a_call_gives_the_command_that_finds_its_job(source, tmp_path, flags):
    said = mcpsh("call", source("my tasks/Makefile", "test: ## T\n\t@echo make"), "test", *flags, cwd=tmp_path).stderr
    _, *command, flag = shlex.split(said.partition("To stop it: ")[2].splitlines()[0])
    assert flag == "--cancel" and "succeeded" in mcpsh(*command, flag).stderr


def test_a_setting_above_the_first_task_is_its_own(source):
    path = source("Makefile", "# @env NOT_SET_ANYWHERE\ndeploy: ## D\n\t@:\ntest: ## T\n\t@echo make")
    assert mcpsh("call", path, "test").stdout == "make\n"


def test_jobs_and_completion_run_nothing(source, tmp_path):
    path = source("Makefile", "# @server shop\n\nA := $(shell echo >>reads)\nbuild: ## B\n\t@echo built")
    mcpsh("call", path, "build")
    assert "\tbuild\t" in mcpsh("jobs", path).stdout
    typed = {"_MCPSH_COMPLETE": "bash_complete", "COMP_WORDS": f"mcpsh call {path} bu", "COMP_CWORD": "3"}
    assert mcpsh(env=typed).stdout == "plain,build\n" and (tmp_path / "reads").read_text() == "\n"


def test_a_linked_makefile_runs_in_the_folder_of_the_link(source, tmp_path):
    (tmp_path / "Makefile").symlink_to(source("shared/common.mk", "where: ## W\n\t@pwd"))
    assert mcpsh("call", tmp_path / "Makefile", "where").stdout == f"{tmp_path}\n"


def test_any_text_never_reaches_an_edited_recipe(source, tmp_path):
    with Stdio(source("justfile", "say x:\n  @echo {{quote(x)}}\nplain:\n  @echo old")) as server:
        assert server.call("say", x="a b").text == "a b"
        source("justfile", "say x:\n  @echo {{x}}\nplain:\n  @echo new")
        assert server.call("say", x="; touch ran").code == "user_action_required"
        assert server.call("plain").text == "new" and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("served", "edited", "text"),
    [
        ("Makefile", "Makefile", "# @concurrency 1\nwork: ## W\n\t@{}\n"),
        ("Makefile", "more.mk", "# @concurrency 1\nwork: ## W\n\t@{}\n"),
        ("justfile", "justfile", "# @concurrency 1\nwork:\n  @{}\n"),
        ("scripts", "scripts/work", "#!/bin/sh\n# @concurrency 1\n{}\n"),
    ],
)
def test_a_queued_job_never_runs_an_edited_recipe(source, tmp_path, served, edited, text):
    source("Makefile", "include more.mk")
    old = text.format("touch begun; until [ -e go ]; do sleep 0.02; done; echo old")
    source(edited, old)
    with Tasks(tmp_path / served, "--job-wait", "10ms") as server:
        running = server.call("work")["taskId"]
        eventually((tmp_path / "begun").exists)
        accepted_before = server.call("work")["taskId"]
        (tmp_path / edited).unlink()  # as an editor does, or sh would read on in the new text
        source(edited, text.format("echo new"))
        accepted_after = server.call("work")["taskId"]
        (tmp_path / "go").touch()
        assert [server.outcome(id).text for id in (running, accepted_after)] == ["old", "new"]
        failed = server.outcome(accepted_before)
        assert failed.code == "stale_state" and "safe to call it again" in failed.texts[0]


def test_a_shell_that_starts_after_an_edit_refuses_any_text_too(source):
    needs.sandbox()
    with Stdio(source("p/justfile", "# @sandbox net=localhost\nsay x:\n  @echo {{quote(x)}}")) as server:
        server.result("tools/list")
        source("p/justfile", "say x:\n  @echo {{x}}")
        assert server.call("say", x="; echo ran").code == "user_action_required"


def test_a_recipe_has_its_settings_when_another_runs_it(source):
    text = """# @env TOKEN secret from='echo token-of-$MCP_CALLER'
# @env REGION default=eu
deploy:
  @echo "$REGION $TOKEN ${#TOKEN} {{env('TOKEN')}}"
release: deploy
# @env REGION default=us
abroad: deploy
"""
    with Stdio(source("justfile", text)) as server:
        assert server.call("deploy").text == server.call("release").text == "eu *** 14 ***"
        assert server.call("abroad").text == "us *** 14 ***"


def test_watch(source, tmp_path):
    source("mk/a.mk", "a: ## A\n")
    first = source("scripts/first", "#!/bin/sh\n")
    with Stdio(source("Makefile", "include mk/a.mk"), first.parent, "--watch") as server:
        assert server.call("first").text == ""
        source("mk/a.mk", "b: ## B\n")
        source("scripts/second", "#!/bin/sh\n")
        eventually(
            lambda: [each["name"] for each in server.result("tools/list")["tools"]][:3] == ["b", "first", "second"]
        )


def test_bundle(source, tmp_path):
    source("p/a.mk", "a: ## A\n"), source("p/Makefile", "include a.mk"), source("p/scripts/b", "#!/bin/sh\n")
    mcpsh("bundle", "scripts", "Makefile", "-o", tmp_path / "p.mcpb", cwd=tmp_path / "p")
    with zipfile.ZipFile(tmp_path / "p.mcpb") as bundle:
        assert {"scripts/a.mk", "scripts/Makefile", "scripts/scripts/b"} <= set(bundle.namelist())


def test_secrets_shared_parameters_and_a_sandbox_for_one_target(source, write):
    needs.sandbox()
    text = f"""# @shared-param KEY string secret

# @env TOKEN secret from='echo hunter2-fetched'
# @param KEY
free: ## F
\t@echo $$TOKEN $(KEY); cat {write("seen", "outside")}
# @sandbox
confined: ## C
\t@cat ../outside
"""
    with Stdio(source("p/Makefile", text)) as server:
        assert server.call("free", KEY="a-long-password").text == "*** ***\nseen"
        assert server.call("free", KEY="a b").code == "invalid_input"
        assert server.call("confined").code == "policy_blocked"


def test_a_sandbox(source, write, tmp_path):
    needs.sandbox()
    secret = write("hidden", "secret")
    write("", "p/out/keep")
    path = source("p/Makefile", f"# @sandbox write=$MCP_SCRIPT_DIR/out\n\nt: ## T\n\t@touch out/a; cat {secret}")
    folder = source("q/t", f"#!/bin/sh\ncat .env {secret}").parent
    write("hidden", "q/.env")
    for words in ([path, "t"], [folder, "t", "--sandbox", "on"]):
        said = mcpsh("call", *words, status=1)
        assert "Permission denied" in said.stdout and "hidden" not in said.stdout and "policy_blocked" in said.stderr
    assert (tmp_path / "p/out/a").exists()


@pytest.mark.parametrize("name", [r"db\:drop", r"db\ drop", r"db\#drop"])
def test_a_target_with_an_escape_in_its_name(source, name):
    drop = f"# @confirm Drop?\n{name}: ## Drop\n\t@echo dropped\n"
    path = source("Makefile", f"{drop}db\\:seed: ## Seed\n\t@echo seeded\nreset: {name} ## Reset\n")
    assert mcpsh("call", path, "db_seed").stdout == "seeded\n"
    for tool in ("db_drop", "reset"):
        assert "dropped" not in mcpsh("call", path, tool, status=1).stdout
        assert mcpsh("call", path, tool, stdin="y\n").stdout == "dropped\n"


def test_an_operand_never_slips_into_the_place_of_an_absent_one(source, tmp_path):
    source("s/gap", "#!/bin/sh\n# @param opt? string O\n# @param last string L\n")
    source("s/filled", '#!/bin/sh\n# @param opt string default="" O\n# @param last string L\necho "$1|$2"\n')
    done = mcpsh("list", tmp_path / "s")
    assert "gap is left out: without its optional opt" in done.stderr and "gap" not in done.stdout
    assert mcpsh("call", tmp_path / "s", "filled", "last=z").stdout == "|z\n"


def test_jobs_can_be_reached_after_a_bad_edit(source):
    path = source("Makefile", "build: ## B\n\t@echo built\n")
    mcpsh("call", path, "build")
    source("Makefile", "build: ## B\n\n# @confirm Sure?\n")
    done = mcpsh("jobs", path)
    assert "\tbuild\t" in done.stdout and "belongs to no task" in done.stderr
    assert "succeeded" in mcpsh("jobs", path, done.stdout.split()[0], "--cancel").stderr
    assert "cannot read" in mcpsh("jobs", path.with_name("missing.mk"), status=2).stderr


def test_a_confirmed_recipe_can_start_just_on_one_that_asks(source):
    path = source("justfile", "[confirm]\ndeploy:\n  @echo deployed\nwrap:\n  @just deploy\n")
    assert "deployed" not in mcpsh("call", path, "wrap", status=1).stdout
    assert mcpsh("call", path, "wrap", stdin="y\n").stdout == "deployed\n"


@pytest.mark.parametrize("glob", ["db/drop", "db/*", "db_drop"])
def test_disable_takes_a_tasks_own_name(source, glob):
    done = mcpsh("list", source("Makefile", "db/drop: ## D\ntest: ## T\n"), "--disable", glob)
    assert "db_drop" not in done.stdout and "matches no tool" not in done.stderr


@pytest.mark.parametrize(
    ("name", "line", "added", "tool"),
    [
        ("Makefile", "-include mk/*.mk", "mk/new.mk", "new"),
        ("justfile", 'import? "new.just"', "new.just", "new"),
        ("justfile", "mod? m", "m.just", "m__new"),
    ],
)
def test_watch_sees_an_include_appear(source, name, line, added, tool):
    with Stdio(source(name, f"{line}\n## Old\nold:\n\t@echo old\n"), "--watch") as server:
        assert server.call("old").text == "old"
        source(added, "## New\nnew:\n")
        eventually(lambda: tool in [each["name"] for each in server.result("tools/list")["tools"]])
