"""What the host learns while a script loads: order, files, the place of a failure, and what the script holds."""

import pytest

from mcpsh.base.errors import ScriptError
from mcpsh.shell import process
from mcpsh.shell.errors import bash_error_pattern
from tests.support import needs
from tests.support.commands import load
from tests.support.servers import eventually

LOOP = "for ((i = 0; i < 3000; i++)); do x=$i; done"
TOOL = "tool_a() { :; }"


def tool(name):
    return f"tool_{name}() {{ :; }}\n"


@pytest.mark.parametrize("before", ["", LOOP, f"f() {{ {LOOP}; }}; f", "source ./loop.sh"])
def test_the_order_of_tools_and_the_sourced_files(bash, write, before):
    write(LOOP, "loop.sh")
    write("A=1", "values.sh")
    write(f"{tool('z')}source ./inner.sh\n{tool('x')}source ./last.sh", "outer.sh")
    for name in "inner last called given p q found".split():
        write(tool(name), f"{name}.sh")
    write(tool("below"), "sub/inner.sh")
    write(tool("end"), "end.sh")
    script = write(f"""{before}
use() {{ . "./$1.sh"; }}
{tool("first")}source ./outer.sh
{tool("middle")}use called; use values
source "$PWD/given.sh" values.sh
for each in q p; do source "$PWD/$each.sh"; done
source ./absent.sh 2>/dev/null || :
PATH=$PWD:$PATH source found.sh
{tool("late")}cd sub; builtin source ../sub/inner.sh; cd ..
name=end; source "./$name.sh"
""")
    loaded = load(script, bash)
    assert list(loaded.spec.tools) == "first z inner x last middle called given q p found late below end".split()
    found = [
        (str(file.relative_to(script.parent))[:-3], at.file.stem, at.line) for file, at in loaded.manifest.inclusions
    ]
    assert found[-11:] == [
        ("outer", "tools", 4),
        ("inner", "outer", 2),
        ("last", "outer", 4),
        ("called", "tools", 2),
        ("values", "tools", 2),
        ("given", "tools", 7),
        ("q", "tools", 8),
        ("p", "tools", 8),
        ("found", "tools", 10),
        ("sub/inner", "tools", 12),
        ("end", "tools", 13),
    ]
    assert len(found) == 11 + ("loop.sh" in before)


def test_many_files_in_a_loop(bash, write):
    names = [f"n{number:03}" for number in range(450)]
    for name in names:
        write(tool(name), f"parts/{name}.sh")
    for arguments in ("", "word"):
        loaded = load(write(f'for part in "$PWD"/parts/*.sh; do source "$part" {arguments}; done'), bash)
        assert list(loaded.spec.tools) == [each.file.stem for each in loaded.manifest.inclusions] == names


def test_a_long_loop_runs_untrapped_and_sees_what_it_would_in_bash(bash, write):
    loop = 'for ((i = 0; i < 3000; i++)); do : $i; [[ $_ == "$i" ]] || exit; done'
    script = write(f"set -eu\n{loop}\ntrap >traps\n{TOOL}")
    load(script, bash)
    assert "DEBUG" not in script.with_name("traps").read_text()
    with pytest.raises(ScriptError, match=r"tools\.sh:4: the script exited with status 7"):
        load(write(f'{TOOL}\n{loop}\n: 7; source /dev/null "$_"\nexit "$_"'), bash)


@pytest.mark.parametrize("padding", ["", ":;", ":; :;"])
def test_looking_away_disturbs_no_pipeline(bash, write, padding):
    loop = "for i in {1..120}; do yes | read -r _; echo a | (read -r _ && exit 3); (($? == 3)) || exit; done"
    load(write(f"{padding} {loop}\n{TOOL}"), bash)


def test_a_function_from_the_environment_does_not_hide_the_line(write):
    with pytest.raises(ScriptError, match=r"tools\.sh:3: "):
        load(write(f"{TOOL}\nimported\nexit 1"), **{"BASH_FUNC_imported%%": "() { :; }"})


MAIN = """run_mcp_server() { echo '{"id": 2, "result": {"tools": [{"name": "a"}]}}'; }\n"""


@pytest.fixture
def legacy(write):
    """The environment that a legacy server needs."""
    listed = write('{"tools": [{"name": "a", "inputSchema": {"type": "object"}}]}', "list.json")
    config = write('{"serverInfo": {"name": "old", "version": "1"}}', "config.json")
    return {"MCP_TOOLS_LIST_FILE": str(listed), "MCP_CONFIG_FILE": str(config)}


@pytest.mark.parametrize(
    "code",
    [
        f"{LOOP}\n{MAIN}run_mcp_server",
        f"{MAIN}main() {{ run_mcp_server; }}\n{LOOP}\nmain",
        f"{LOOP}\n. ./core.sh",
        f"go() {{ . ./core.sh; }}\n{LOOP}\ngo",
        f'{LOOP}\neval "$(<core.sh)"',
        f"for turn in 1 2; do\n((turn == 1)) || source ./core.sh\n{LOOP}\ndone",
        'source "$PWD/loop.sh"\nsource ./core.sh',
    ],
)
def test_no_loop_hides_a_takeover(bash, write, legacy, code):
    write(LOOP, "loop.sh")
    write(f"{MAIN}run_mcp_server", "core.sh")
    script = write(f"{TOOL}\n{code}")
    assert load(script, bash, **legacy).manifest.takeover


@pytest.mark.parametrize(
    "trap", ["trap 'echo bye' EXIT", "bye() { echo a; echo b; }; trap bye EXIT", "trap $'x=1\\ny=2' EXIT"]
)
@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("exit 1", "tools.sh:3"),
        ("set -e; false", "tools.sh:3"),
        ("f() {\n  exit 1\n}\nf", "tools.sh:4"),
        ("set -e; f() {\n  false\n  :\n}\nf", "tools.sh:4"),
        ("source ./lib.sh", "lib.sh:2"),
        (': "${UNSET:?}"', "tools.sh:3"),
    ],
)
def test_the_line_of_an_exit_is_not_that_of_the_exit_trap(bash, write, trap, code, place):
    write("x=1\nexit 1", "lib.sh")
    with pytest.raises(ScriptError, match=f"{place}: the script exited"):
        load(write(f"{TOOL}\n{trap}\n{code}\nx=2"), bash)


def test_the_place_of_a_failure_after_a_long_loop(bash, write, monkeypatch):
    write(LOOP, "loop.sh")
    with pytest.raises(ScriptError, match=r"tools\.sh:3: the script exited with status 1 while loading\n"):
        load(write(f'{TOOL}\nsource "$PWD/loop.sh"\nexit 1'), bash)
    with pytest.raises(ScriptError, match=r"tools\.sh:2: the script exited .* in or after the loop"):
        load(write(f"{TOOL}\n{LOOP}\nexit 1"), bash)
    monkeypatch.setattr(process, "LOAD_SECONDS", 2)
    with pytest.raises(ScriptError, match=r"tools\.sh:2: the script was still loading"):
        load(write(f"{TOOL}\nwhile :; do :; done"), bash)


@pytest.mark.parametrize(
    ("code", "holds"),
    [
        ("set -uo posix; x=$(echo a | cat); sleep 0 & wait; cat <<<a; exec 9>lock 9>&-", False),
        ("trap : EXIT; trap - EXIT; trap : TERM", False),
        ("trap 'rm -f x' EXIT", True),
        ("set -f; exec 9>lock", True),
        ("exec 200>lock", True),
        ("sleep 1000 &", True),
        ("(sleep 1000 >/dev/null 2>&1 &)", True),
        ("sleep 1000 55>&- &", True),
        (f'{MAIN}run_mcp_server "$@" # serve\n', False),
        (f"{MAIN}if true; then\n  run_mcp_server\nfi\nexit 0", False),
        (f"{MAIN}run_mcp_server\nrm -f x", True),
        (f"{MAIN}run_mcp_server; rm -f x", True),
        (f"{MAIN}main() {{ run_mcp_server; rm -f x; }}\nmain", True),
    ],
)
def test_what_a_second_copy_could_clash_with(bash, write, legacy, code, holds):
    environment = legacy if MAIN in code else {}
    assert load(write(f"{TOOL}\n{code}"), bash, **environment).manifest.holds_resources is holds


def test_a_lock_is_free_for_the_next_version(serve, write, tmp_path):
    needs.program("flock")
    code = "exec 9>lock; flock -n 9 || exit\ntool_a() { (trap '' TERM; sleep 1000) & echo VERSION; }"
    with serve(write(code.replace("VERSION", "1")), "--watch", "--cwd", tmp_path) as server:
        assert server.call("a").text == "1"
        write(code.replace("VERSION", "22") + "\ntool_b() { :; }")
        eventually(lambda: len(server.result("tools/list")["tools"]) == 2)
        assert server.call("a").text == "22"


def test_diagnostics_name_exactly_the_scripts_files():
    files = ["/a/b.sh", "/a/b.sh.d/c", "/a/b+", "./b.sh", *(f"/many/{number}.sh" for number in range(500))]
    pattern = bash_error_pattern(files, ["late.sh", "later.sh"])
    for name in [*files, "late.sh", "/x/later.sh"]:
        assert pattern.fullmatch(f"{name}: line 3: oops\n")
    for name in ["/a/b", "/many/500.sh", "/a/bb", "plate.sh"]:
        assert not pattern.search(f"{name}: line 3: oops\n")
