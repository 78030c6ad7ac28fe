"""Scripts that cannot be loaded, and scripts as people save them."""

import codecs
import os
import subprocess

import pytest

from mcpsh.base.errors import ScriptError
from mcpsh.shell import process
from tests.support.commands import MCPSH, listed, load, mcpsh
from tests.support.servers import Stdio, is_alive

TOOL = "tool_a() { :; }\n"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (TOOL + "if then\n", "tools.sh:2: syntax error"),
        (TOOL + "echo giving up\nexit 3\n", "tools.sh:3: the script exited with status 3 while loading\n  | giving up"),
        ("set -e\nfalse\n" + TOOL, "tools.sh:2: the script exited with status 1"),
        (TOOL + "source ./broken.sh\n", "broken.sh:2: syntax error"),
        (TOOL + "source ./windows.sh\n", "windows.sh:1: bash cannot source a file with CRLF"),
        (TOOL + "source ./missing.sh\n", "tools.sh:2: cannot source ./missing.sh"),
        ("helper() { :; }\n", "tools.sh: the script defines no tools"),
        ("", "tools.sh: the script defines no tools"),
        ("# @parma a string\n" + TOOL, "tools.sh:1: @parma is not a tag"),
        (b"\x7fELF\0\0(\x01", "tools.sh"),
    ],
)
def test_a_script_that_cannot_load(bash, write, tmp_path, content, said):
    write("tool_b() { :; }\nfi\n", "broken.sh")
    write("tool_b() {\r\n:\r\n}\r\n", "windows.sh")
    done = mcpsh("serve", write(content), "--bash", bash, status=2, cwd=tmp_path)
    assert said in done.stderr and "fix: " in done.stderr and not done.stdout


def test_a_missing_script_folder_or_bash(write, tmp_path):
    assert "cannot read the script: No such file" in mcpsh("serve", tmp_path / "none.sh", status=2).stderr
    assert "there is no task to serve" in mcpsh("list", tmp_path, status=2).stderr
    assert "cannot find bash" in mcpsh("serve", write(TOOL), "--bash", "/no/bash", status=2).stderr
    assert "not a duration" in mcpsh("serve", write(TOOL), env={"MCPSH_TIMEOUT": "soon"}, status=2).stderr


def test_a_load_error_holds_no_secret(write):
    script = write('set -x\n# @env PIN secret\ntool_a() { :; }\nexit "$PIN"')
    said = mcpsh("serve", script, env={"PIN": "pin-4711"}, status=2).stderr
    assert "exit ***" in said and "4711" not in said


def test_a_load_error_holds_no_secret_that_the_script_computed(write):
    said = mcpsh("serve", write("# @env PIN? secret\n\nPIN=pin-$((4700 + 11))\necho $PIN"), status=2).stderr
    assert "| ***" in said and "4711" not in said


@pytest.mark.parametrize("ending", ['[[ $BASH_SOURCE == "$0" ]] && main', "set_up", "trap : RETURN"])
@pytest.mark.parametrize("handler", ["ORDER+=' trap'", "ORDER+=' trap'; trap - RETURN"])
def test_a_return_trap_of_the_scripts_own(serve, write, handler, ending):
    script = write(f"""set -ea
nested() {{ :; }}
set_up() {{ ORDER=; trap "{handler}" RETURN; nested; ORDER+=body; }}
set_up
SEEN=$ORDER
# @param text string
tool_a() {{ nested; echo "$SEEN ${{-//[^aeT]}}$(trap)"; }}
{ending}
""")
    with serve(script) as server:
        said = server.call("a", text="x").text
    assert said.startswith("body trap ae") and "DEBUG" not in said and "RETURN" not in said and "aeT" not in said


def test_a_functions_setting_may_be_read_only(bash, write):
    script = write("readonly A=fixed B=\n# @env A\n# @env B?\n# @env C default=c\ntool_a() { printenv A B C; }")
    assert mcpsh("call", script, "a", "--bash", bash).stdout == "fixed\n\nc\n"


def test_a_locale_that_is_not_utf_8(write):
    script = write('# @env A default=é\n# @env B\n\n# @param text string\ntool_a() { echo "$A$B$text"; }', "é.sh")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = mcpsh("call", script, "a", "text=ü", "--env-file", write("B=日", ".env"), env=ascii_only)
    assert done.stdout == "é日ü\n"


def test_a_script_that_hangs(write, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "LOAD_SECONDS", 2)
    with pytest.raises(ScriptError, match=r"tools\.sh:3: the script was still loading after 2 s"):
        load(write(TOOL + "sleep 1000 & echo $! >pid\nwait\n"))
    assert not is_alive((tmp_path / "pid").read_text())


def test_extglob_and_an_optional_source_are_fine(bash, write):
    script = write("shopt -s extglob\nsource ./optional.sh || true\ntool_a() { case $1 in @(a|b)) ;; esac; }\n")
    assert list(load(script, bash).spec.tools) == ["a"]


CLEAN = """#!/usr/bin/env bash
# @server café 1.0
set -euo pipefail
cd /
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$HERE/lib.sh"

# Grüße.
# @param name string default=wörld
tool_greet() {
  cat "$HERE/beside" "$MCP_SCRIPT_DIR/beside" "${BASH_SOURCE[0]%/*}/beside" - <<EOF
$(shout "$name")
EOF
}
tool_crash() { no_such_program; }
"""

SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "both, no final newline": codecs.BOM_UTF8 + CLEAN.rstrip().replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "no final newline": CLEAN.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_script_as_people_save_it(bash, write, tmp_path, saved):
    folder = "Mes données $x (1)"
    write('shout() { echo "$1!"; }', f"{folder}/lib.sh")
    write("found\n", f"{folder}/beside")
    (tmp_path / "link.sh").symlink_to(write(SAVED[saved], f"{folder}/tools.sh"))
    bare = dict.fromkeys(os.environ) | {"LANG": "C", "PATH": os.environ["PATH"] if bash == "bash" else None}
    bare.pop("TMPDIR", None)
    with Stdio(tmp_path / "link.sh", "--bash", bash, env=bare, cwd="/") as server:
        assert server.result("tools/list")["tools"] == listed(write(CLEAN, f"{folder}/clean.sh"))["tools"]
        assert server.call("greet").text == "found\nfound\nfound\nwörld!"
        assert "line 15: no_such_program" in server.record_of(server.call("crash"))["detail"]


def test_a_script_is_its_own_server(write):
    script = write("#!/usr/bin/env -S mcpsh serve\n" + TOOL)
    script.chmod(0o755)
    path = f"{os.path.dirname(MCPSH)}:{os.environ['PATH']}"
    done = subprocess.run(
        [script, "--log-level", "error"],
        input=b'{"jsonrpc":"2.0","id":1,"method":"ping"}',
        capture_output=True,
        env={"PATH": path},
    )
    assert (done.stdout, done.stderr) == (b'{"jsonrpc":"2.0","id":1,"result":{}}\n', b"")
