"""How a sandbox is declared, and all that stops the load."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mcpsh.base.errors import ParseError, ScriptError
from mcpsh.sandbox import kernel, policy
from mcpsh.script import guards
from mcpsh.script.scanner import SourceFile
from tests.support import sandbox_kernel
from tests.support.sandboxes import PRIVATE, RUN
from tests.support.team import Issuer


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("raed=in", "The nearest is read"),
        ("read", "cannot read"),
        ("unix=no", "cannot read"),
        ('read="in', "not closed"),
        ("read=$UNSET", "$UNSET, which is unset or empty"),
        ("read=$EMPTY/in", "$EMPTY, which is unset or empty"),
        ("write=nowhere", "does not exist"),
        ("net=https://localhost", "no host and no port"),
        ("net=localhost:80", "no host and no port"),
        ("net=:70000", "no host and no port"),
        ("write=app", "a script of this server"),
        ("write=app/tools.sh", "a script of this server"),
        ("read=/", "the store of jobs"),
        ("read=tmp", "every script's calls"),
    ],
)
def test_wrong_policies(place, words, said):
    assert said in place.refusal(f"# @sandbox {words}", env={"EMPTY": "", "TMPDIR": str(place / "tmp")})


def test_protected_files(place):
    for name in ("in/token", "app/key"):
        (place / name).write_text("0123456789abcdef")
    for name in ("in/callers.toml", "app/callers.toml"):
        (place / name).touch()
    (place / "outside/callers.toml").symlink_to(place / "in/callers.toml")
    (place / "in/env").write_text("MCPSH_TOKEN=x")
    (place / "out/env").write_text("A=b")
    (place / "out/link.sh").symlink_to(place.script("# Plain.", "tool_other() { :; }", "other.sh"))
    script = place.script("# @sandbox read=in write=out")
    (place / "out/keys.json").write_text(Issuer().key_set())
    oauth = "--oauth-issuer", "http://127.0.0.1/issuer", "--resource", "http://127.0.0.1/mcp"
    (place / "out/server.toml").write_text(f'[[scripts]]\npath = "{script}"')
    for words, named in (
        ([script, "--token-file", "in/token"], "in/token"),
        ([script, "--state-key-file", "app/key"], "app/key"),
        ([script, "--http", "0", "--callers", "app/callers.toml"], "app/callers.toml"),
        ([script, "--http", "0", "--callers", "outside/callers.toml"], "outside/callers.toml"),
        ([script, "--http", "0", *oauth, "--oauth-jwks", "out/keys.json"], "out/keys.json"),
        ([script, "--audit-log", "in/audit"], "in/audit"),
        ([script, "--audit-log", "out/audit"], "out/audit"),
        ([script, "--env-file", "in/env"], "in/env"),
        ([script, "--env-file", "out/env"], "out/env"),
        ([script, "--store", "in/not-made-yet"], "in/not-made-yet"),
        ([script, "out/link.sh"], "out/link.sh"),
        (["out/server.toml"], "out/server.toml"),
    ):
        said = place.command("serve", *words, status=2).stderr
        assert "would let the script" in said and f"{named}, " in said


def test_an_audit_log_that_is_a_pipe(place):
    forge = "code=echo forged-$((6 * 7)) >/proc/$PPID/fd/1"
    said = place.command("call", place.script(), "run", forge, "--audit-log", "/dev/stdout", status=1).stdout
    assert '"outcome":"started"' in said and "forged-42" not in said


def test_a_folder_from_which_the_server_imports(place):
    command = [sys.executable, "-m", "mcpsh", "list", place.script("# @sandbox write=.")]
    done = subprocess.run(command, cwd=place / "out", capture_output=True, text=True)
    assert done.returncode == 2 and "from which the server imports code" in done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "# @server a\n# @sandbox\ntool_a() { :; }",
        "# Mine.\n\ntool_a() { :; }\n\n# @sandbox\n\ntool_b() { :; }",
        "tool_a() {\n  # @sandbox net=*\n  :\n}",
        "# @sandbx\n\n",
        "# @sandboxed\n\n",
        "# @ sandbox\n\n",
        "# sandbox read=.\n\n",
        "# @env A  Text\n#     @sanbox\n\n",
        "# My tools. @sandbox\n\n",
        "# My tools @sandbox read=.\n\n",
        "set -e # @sandbox\n\n",
    ],
)
def test_a_tag_that_would_be_missed(code):
    with pytest.raises(ScriptError, match="first comment"):
        guards.sandbox_tags(SourceFile(Path("a.sh"), code))


@pytest.mark.parametrize(
    "code",
    [
        "# Deploys to the @sandbox account.\n# Logs in as me@sandbox\n# Or to @sandbox\n\n",
        "# Sandbox tools. Use `@sandbox read=.` one day.\n# sandbox\n\n",
        "cat <<EOF\n# @sandbox\nEOF\n",
        'tool_a() {\n  echo "\n# @sandbox\n"\n}',
        "ssh root@sandbox 'echo @sandbox read=x'",
    ],
)
def test_prose(code):
    assert guards.sandbox_tags(SourceFile(Path("a.sh"), code)) == []


def test_sourced_files(place):
    script = place.script("# Mine.", 'source "$MCP_SCRIPT_DIR/lib.sh"')
    place.script("# @sandbox", "", "lib.sh")
    assert "lib.sh:1: this @sandbox would not be applied" in place.command("list", script, status=2).stderr
    place.script("# @sandbox", name="lib.sh")
    computed = place.script("# Mine.", 'for file in app/l*; do source "$file"; done', "computed.sh")
    assert "lib.sh:1: this @sandbox would not be applied" in place.command("list", computed, status=2).stderr
    place.script("# @env MODE default=open", name="lib.sh")
    assert "keeps MODE" in place.command("list", script, "--sandbox", "on", env={"MODE": "shut"}, status=2).stderr


@pytest.mark.parametrize(
    ("one", "other", "both"),
    [
        ("net=*", "net=a.test net=:5", "net=a.test net=:5"),
        (
            "net=*.a.test net=b.test",
            "net=x.a.test net=*.y.a.test net=a.test net=xa.test",
            "net=*.y.a.test net=x.a.test",
        ),
        ("net=:1 net=:2 unix", "net=:2 net=a.test signals", "net=:2"),
        ("net=* unix", "", ""),
        ("write=. read=in", "read=in write=out", "read=./in write=./out"),
        ("write=out", "read=. write=outside", "read=./out"),
    ],
)
def test_only_what_both_allow(place, one, other, both):
    first, second = (policy.parse(words, {}, place.folder) for words in (one, other))
    for found in (first.within(second), second.within(first)):
        assert " ".join(found.words()).replace(str(place.folder), ".") == both


def test_the_tag_the_key_and_the_flag_together(place):
    place.script("# @sandbox read=outside write=$OUT write=in net=*\n# @env OUT default=out")
    config = place / "app/server.toml"
    config.write_text('[[scripts]]\npath = "tools.sh"\nsandbox = "read=../in write=\'../out\' net=:1 net=:2"')
    read = f"tools.sh: sandbox: read={place / 'app'} read={place / 'in'}"
    for command, status in (("list", 0), ("check", 1)):  # which finds the eval
        assert f"{read} write={place / 'out'} net=:1 net=:2\n" in place.command(command, config, status=status).stderr
    assert f"{read} net=:2\n" in place.command("list", config, "--sandbox", "read=in net=:2").stderr
    assert f"{read} read={place / 'out'} net" in place.command("list", config, "--read-only").stderr


def test_roots_are_granted_and_the_home_folder_is_not(place):
    script = place / "home/tools.sh"
    script.write_text(
        f'# @sandbox\n# @env ROOT default=in\n\n# @param file path root=$ROOT\ntool_a() {{ cat "$file"; }}\n{RUN}'
    )
    with place.serve(script) as server:
        assert server.call("a", file="file").text == "given"
        assert server.run("ls home").code == "policy_blocked"


def test_a_legacy_server(place):
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("in", "outside")]
    (place / "app/tools.json").write_text(json.dumps({"tools": tools}))
    body = "tool_in() { cat in/file; }\ntool_outside() { cat outside/file; }\nrun_mcp_server"
    place.env["MCP_TOOLS_LIST_FILE"] = "app/tools.json"
    for header, flags in (("# Old.", ["--sandbox", "read=in"]), ("# @sandbox read=in", [])):
        with place.serve(place.script(header, body), *flags) as server:
            assert (server.call("in").text, server.call("outside").code) == ("given", "policy_blocked")
    assert "which the port would lose" in place.command("migrate", "app/tools.sh", status=2).stderr


@pytest.mark.parametrize(
    ("abi", "words", "said"),
    [
        (0, "signals", "needs Landlock"),
        (2, "signals", "Linux 6.2 "),
        (3, "signals net=:1", "Linux 6.7 "),
        (3, "signals net=localhost", "Linux 6.7 "),
        (5, "", "the key signals"),
    ],
)
def test_older_kernels(place, abi, words, said):
    done = place.run_as_user(sandbox_kernel.wrapper(abi), "list", place.script(f"# @sandbox {words}"))
    assert done.returncode == 2 and said in done.stderr


def test_a_kernel_that_claims_to_confine_signals_and_cannot(place):
    if os.getuid() and Path("/proc/sys/kernel/yama").exists():
        pytest.skip("needs root, to read the rules that another process gives the kernel")

    def run(words):
        script = place.script(f"# @sandbox {words}")
        return place.run_as_user(
            sandbox_kernel.wrapper(sandbox_kernel.RHEL), "call", script, "run", "code=cat {in,out}/file"
        )

    assert "`# @sandbox signals`" in run("read=in").stderr
    done = run("read=in signals")
    assert "given" in done.stdout and "policy_blocked" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("release", "version", "abi", "said"),
    [
        ("6.8.0-51-generic", "#52-Ubuntu SMP", 4, ["kernel of Ubuntu", "linux-generic-hwe-24.04"]),
        ("6.6.87.2-microsoft-standard-WSL2", "#1 SMP", 3, ["kernel of WSL2", "wsl --update"]),
        ("5.14.0-611.5.1.el9_7.x86_64", "#1 SMP", 5, ["kernel of RHEL 9", "RHEL 10"]),
        ("6.10.0", "#1 SMP", 5, ["Linux 6.10.0", "Linux 6.12 or later"]),
    ],
)
def test_a_refusal_names_the_system_and_the_way_on(monkeypatch, release, version, abi, said):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "host", release, version, "x86_64")))
    monkeypatch.setattr(kernel, "landlock_abi", lambda: abi)
    with pytest.raises(ParseError) as refused:
        kernel.check_kernel(policy.Policy())
    assert said[0] in refused.value.cause and said[1] in refused.value.fix and "@sandbox signals" in refused.value.fix
    kernel.check_kernel(policy.Policy(signals=True))


def test_without_the_extra_and_without_a_sandbox(place):
    def run(before, script):
        code = f"import sys, mcpsh.cli; sys.modules[{before!r}] = None; mcpsh.cli.main()"
        return subprocess.run(
            [sys.executable, "-c", code, "call", script, "run", "code=:"], capture_output=True, text=True
        )

    missing = run("nono_py", place.script())
    assert missing.returncode == 2 and "[sandbox]" in missing.stderr
    assert run("mcpsh.sandbox", place.script("# Plain.")).returncode == 0


def test_check_leaves_out_the_grants_that_this_machine_lacks_and_still_confines(place):
    header = "# @env REPO\n# @sandbox read=$REPO write=absent net=$HOST_OF_API read=in"
    script = place.script(header, "cat in/file outside/file >&2\n# Does it.\ntool_a() { :; }")
    said = place.command("check", script, "--strict", "--log-level", "info", "--sandbox", "read=. read=$UNSET")
    assert "no findings" in said.stdout and "given" in said.stderr and PRIVATE not in said.stderr
    assert "unset or empty" in place.command("list", script, status=2).stderr
    assert "no key" in place.command("check", place.script("# @sandbox raed=$REPO"), status=1).stdout


def test_a_variable_that_a_grant_names_reaches_the_tools(place):
    script, env = place.script("# @sandbox write=$DATA"), {"DATA": str(place / "out"), "OTHER": "x"}
    assert place.command("call", script, "run", 'code=cat "$DATA/file"; echo "$OTHER"', env=env).stdout == "old\n"
