"""A legacy server with an edited core answers through its own main loop, so whatever that does still holds."""

import json

import pytest

from mcpsh.authoring import migrate
from mcpsh.base.errors import ScriptError
from tests.support.commands import load, mcpsh
from tests.support.legacy_gates import ASKS_HOOK, CALLS, DROP, WRAP, install, ran_in_bash, ran_in_mcpsh
from tests.support.servers import Stdio, eventually

NOT_DROP = 'allowed() { [[ $1 != drop ]] || { echo "not that" >&2; return 1; }; }'


def hook(body):
    return {"call": ASKS_HOOK, "server": f"mcp_before_tool_call() {{ {body}; }}"}


def drop(body):
    return f"tool_drop() {{ {body}\n}}"


@pytest.fixture(params=["served", "ported"])
def either(request, write):
    def make(**slots):
        script = install(write, **slots)
        if request.param == "ported":
            mcpsh("migrate", script, "--without-core")
        return script.with_name("server.mcpsh.sh") if request.param == "ported" else script

    return make


@pytest.fixture
def call(write, bash):
    """Call the tool `drop` of a server with these slots."""

    def call(*flags, **slots):
        with Stdio(install(write, **slots), "--bash", bash, *flags, env={"RAN": "/dev/null"}) as server:
            return server.call("drop")

    return call


def test_a_hook_refuses_with_its_words_or_prepares_the_call(either, bash, tmp_path):
    body = 'echo "asked $1 $2"; MARK=" once"; case $1$2 in drop*) return 3 ;; esac'
    script = either(**hook(body) | {"between": "MARK="}, drop=DROP + "\ntool_unlisted() { :; }")
    with Stdio(script, "--bash", bash, env={"RAN": str(tmp_path / "ran")}) as server:
        assert server.call("look").text == "looked once"
        refused = server.call("drop")
        assert refused["isError"] and refused.texts == ["asked drop {}"]
    assert (tmp_path / "ran").read_text() == "look {}\n"


def test_a_hook_that_exits_refuses_too(either, tmp_path):
    with Stdio(either(**hook("exit 0")), env={"RAN": str(tmp_path / "ran")}) as server:
        assert server.call("look")["isError"] and not (tmp_path / "ran").exists()


def test_one_tool_calling_another_asks_no_hook(either):
    script = either(**hook("[[ $1 == drop ]]"), drop='tool_drop() (\n  tool_look "$1"\n)')
    assert mcpsh("call", script, "drop", env={"RAN": "/dev/null"}).stdout == "looked\n"
    mcpsh("call", script, "look", status=1)


def test_a_hook_needs_no_core_and_leaves_tools_their_names(write):
    script = install(write, server="mcp_before_tool_call() { [[ $1 == look ]]; }", run="")
    script.write_text(script.read_text().replace("source ", ": "))
    assert {call.split()[0] for call in ran_in_mcpsh(script)} == {"look"}
    assert not ran_in_mcpsh(script, "--disable", "tool_look")


def test_functions_that_the_core_never_asks_are_no_hooks(either):
    script = either(server="mcp_before_tool_call() { false; }\ntool_look_cancel() { :; }")
    assert len(ran_in_mcpsh(script)) == len(CALLS) and "mcp_hooks" not in script.read_text()


@pytest.mark.parametrize("startup", ["", "trap on_cancel TERM"])
def test_the_cancel_hook_runs_once_and_on_cancellation_only(either, bash, tmp_path, startup):
    script = either(
        core='on_cancel() { "tool_${name}_cancel" "$arguments"; }',
        startup=startup,
        drop=f"""tool_drop() {{
          [[ $1 == *slow* ]] || {{ echo quick; return 4; }}
          trap '' TERM; echo job >"$MCP_CALL_TMPDIR/id"; touch {tmp_path}/started; sleep 600
        }}
        tool_drop_cancel() {{ echo "$1 $(<"$MCP_CALL_TMPDIR/id")" >>{tmp_path}/cancelled; }}""",
    )
    with Stdio(script, "--bash", bash) as server:
        assert server.call("drop").texts == ["quick"] and server.call("drop")["isError"]
        id = server.start_call("drop", slow=1)
        eventually((tmp_path / "started").exists)
        server.cancel(id)
        eventually((tmp_path / "cancelled").exists)
    assert (tmp_path / "cancelled").read_text() == '{"slow":1} job\n'


@pytest.mark.parametrize(
    "slots",
    [
        {"core": NOT_DROP, "call": 'if ! allowed "$name"; then refuse; return; fi'},
        {"core": NOT_DROP, "dispatch": 'allowed "$name" && reply=$("tool_$name" "$arguments")'},
        {"server": WRAP + NOT_DROP + '\nhandle_tools_call() { allowed "$@" || return; old_handle_tools_call "$@"; }'},
        {"server": "eval 'handle_tools_call() { refuse; }'"},
        {"core": "guard() { [[ $1 == drop ]] && exit 1; }", "call": 'guard "$name"'},
        {"call": "[[ $arguments == *force* ]] && { refuse; return; }"},
        {"call": 'grep -qx "$name" "$here/denied.txt" && { refuse; return; }'},
        {"call": "[[ $OFF ]] && arguments='{\"dry\":true}'"},
        {"loop": '[[ " $OFF " == *" $name "* ]] && continue'},
        {"server": "set -e", "call": "[[ $name != drop ]]"},
        {"dispatch": 'case $name in look) reply=$(tool_look "$2") ;; esac'},
        {"startup": "local dry_run=1", "drop": drop('[[ $dry_run ]] || echo "drop $1" >>"$RAN"')},
        {"startup": 'source "$here/more.sh"', "more": "SAFE=1", "drop": drop('[[ $SAFE ]] || echo drop >>"$RAN"')},
        {"startup": "unset -f tool_drop"},
        {"startup": "MCP_TOOLS_LIST_FILE=$here/none.json"},
        {"listing": 'respond <<<\'{"tools": [{"name": "look"}]}\''},
        {
            "server": 'eval "old_$(declare -f run_mcp_server)"\nrun_mcp_server() { grep --line-buffered -v drop | old_run_mcp_server; }'
        },
    ],
)
def test_exactly_the_calls_run_that_run_under_plain_bash(write, slots):
    script = install(write, **slots)
    allowed = ran_in_bash(script, OFF="drop")
    assert "drop {}" not in allowed or 'look {"force":true}' not in allowed
    assert ran_in_mcpsh(script, OFF="drop") == allowed


@pytest.mark.parametrize(
    ("slots", "text"),
    [
        ({"startup": 'mkdir -p "$here/logs" || exit 1; ((BASH_VERSINFO[0] >= 3)) || exit 1'}, "dropped"),
        ({"startup": "cd /usr; umask 027", "drop": drop("pwd; umask")}, "/usr\n0027"),
        ({"startup": "MARK=${BASH_SOURCE[0]##*/}", "drop": drop('echo "$MARK ${BASH_SOURCE[0]##*/} $FUNCNAME"')}, "mcpserver_core.sh server.sh tool_drop"),
        ({"startup": "MARK=$1", "run": "run_mcp_server safe", "drop": drop("echo $MARK")}, "safe"),
        ({"answer": 'respond_with_text "$(echo $reply)"', "drop": drop("printf 'a\\n  b\\n'")}, "a\n  b"),
        ({"answer": 'respond_with_text "${reply//hush/xxx}"', "drop": drop("echo a hush")}, "a xxx"),
        ({"answer": 'respond <<<"$reply"', "drop": drop("""echo '{"a": 1}'""")}, '{"a": 1}'),
        ({"dispatch": 'reply=$("tool_$1" "$2" 2>&1)', "drop": drop("echo a; echo b >&2; echo c")}, "a\nb\nc"),
        ({"dispatch": 'reply=$("tool_$1" <<<"$2")', "drop": drop("cat")}, "{}"),
        ({"dispatch": 'export -f "tool_$1"; reply=$("$BASH" -c "tool_$1")'}, "dropped"),
        ({"drop": drop("exec 7> >(sed s/a/b/ >/dev/null); [[ $1 ]] || exec > >(sed s/a/b/); echo a")}, "a"),
        ({"drop": drop("cat; echo b >&2; cat <<'E'\n$BASH_SOURCE\nE")}, "$BASH_SOURCE"),
        ({"core": "exec 7>&1 >&2", "loop": "exec >&7"}, "dropped"),
        ({"loop": 'echo; echo "debug: got one"; echo \'{"method":"notifications/message"}\''}, "dropped"),
        ({"shutdown": "while :; do sleep 0.1; done"}, "dropped"),
        ({"request": "[[ $method != initialize ]] || { ready=1; respond <<<{}; }; [[ $ready ]] || { refuse; return; }"}, "dropped"),
        ({"call": "[[ $initialized ]] || { refuse; return; }", "loop": "[[ $method != initialize ]] || initialized=1"}, "dropped"),
        # This one runs its calls in the background, and stops them when its stdin ends.
        ({"loop": "process_request & continue", "shutdown": "kill $!", "drop": drop("sleep 1.5; echo late")}, "late"),
    ],
)  # fmt: skip
def test_what_a_loop_does_around_the_tool_holds(call, slots, text):
    assert call(**slots).text == text


@pytest.mark.parametrize(
    ("slots", "code", "said"),
    [
        ({"call": "refuse 'not today'; return"}, "tool_error", "not today"),
        ({"call": "respond_with_text 'only pretending'; return"}, "tool_error", "only pretending"),
        ({"answer": "refuse 'that is secret'"}, "tool_error", "that is secret"),
        ({"answer": 'respond_with_text "$reply"', "drop": drop("echo no; exit 3")}, "tool_error", "no"),
        ({"answer": 'refuse "Error: $(echo $reply)"', "drop": drop("echo a; echo b; false")}, "tool_error", "Error: a b"),
        ({"answer": "refuse 'it failed'", "drop": drop("echo hush; false")}, "tool_error", "it failed"),
        ({"drop": drop("mcp_fail stale_state Reload.")}, "stale_state", "Reload."),
        ({"drop": drop("no-such-program")}, "internal_error", "drop failed because of a fault"),
        ({"call": "exit 7"}, "internal_error", "drop did not run, because the server's main loop exited with status 7"),
        ({"answer": ":"}, "internal_error", "drop ran, but the server's main loop gave no answer"),
        ({"call": "echo 'Go away'; return"}, "internal_error", "drop did not run, because the server's main loop answered with something other than JSON-RPC: Go away"),
    ],
)  # fmt: skip
def test_a_call_that_the_loop_does_not_answer_well_fails_with_the_cause(call, slots, code, said):
    result = call(**slots)
    assert result.code == code and result.texts[0].startswith(said) and "hush" not in json.dumps(result)


def test_a_loop_that_hangs_times_the_call_out(call):
    assert call("--timeout", "300ms", call="sleep 600").code == "timeout"


def test_the_stderr_flag_outranks_the_core(call):
    both = drop("echo a; echo b >&2")
    assert call("--stderr", "merge", drop=both).text == "a\nb"
    assert call("--stderr", "hide", drop=both, dispatch='reply=$("tool_$1" 2>&1)').text == "a"


def test_an_image_or_a_resource_in_the_loops_answer_is_passed_on(call):
    blocks = [
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "notes://a", "text": "A note"}},
        {"type": "resource", "resource": {"uri": "notes://b", "blob": "AAAA"}},
    ]
    assert call(answer=f"respond <<<'{json.dumps({'content': blocks})}'")["content"] == blocks


def test_large_values_pass_both_ways(write):
    with Stdio(install(write, drop=drop('echo "$1"'))) as server:
        assert server.call("drop", text="é" * 100_000).text == '{"text":"' + "é" * 100_000 + '"}'


@pytest.mark.parametrize(
    ("slots", "said"),
    [
        ({"startup": "echo 'switched off' >&2; exit 3"}, "exited with status 3 and gave no answer\n  | switched off"),
        ({"listing": "echo look drop"}, "something other than JSON-RPC: look drop"),
        ({"listing": ":"}, "the main loop gave no answer"),
        ({"listing": "refuse 'not for you'"}, "refused to list its tools: not for you"),
        ({"listing": "respond <<<'{}'"}, "the main loop's tool list is wrong"),
        ({"core": "exec > >(sed s/hush/xxx/)"}, "pass a filter"),
        ({"run": "main() { exec < <(grep -v drop); run_mcp_server; }\nmain"}, "pass a filter"),
        ({"run": "grep -v drop | run_mcp_server"}, "pass a filter"),
        ({"run": "run_mcp_server < <(grep -v drop)"}, "pass a filter"),
        ({"run": 'run_mcp_server "$@" 2>&1 | sed s/a/b/'}, "pass a filter"),
    ],
)
def test_a_loop_that_gives_no_list_stops_the_load(write, slots, said):
    with pytest.raises(ScriptError) as raised:
        load(install(write, **slots))
    assert said in str(raised.value)


def test_a_loop_that_hangs_stops_the_load(write, monkeypatch):
    monkeypatch.setattr("mcpsh.shell.process.LOAD_SECONDS", 3)
    with pytest.raises(ScriptError, match="gave no answer in time"):
        load(install(write, startup="sleep 600"))


@pytest.mark.parametrize(
    "run", ["run_mcp_server | tee /dev/null", "run_mcp_server || exit", "run_mcp_server 2> >(sed s/a/b/)"]
)
def test_a_copy_of_the_messages_is_no_filter(write, run):
    assert list(load(install(write, run=run)).spec.tools) == ["look", "drop"]


def test_an_empty_list_is_served(write):
    script = install(write, server="[[ $ON ]] || MCP_TOOLS_LIST_FILE=$here/none.json")
    with Stdio(script) as server:
        assert server.result("tools/list")["tools"] == []
        assert server.error("tools/call", name="look")["code"] == -32602


@pytest.mark.parametrize(
    "slots",
    [
        hook("[[ $1 != $OFF ]]"),
        {"call": ASKS_HOOK, "server": "if [[ $OFF ]]; then\nmcp_before_tool_call() { [[ $1 != drop ]]; }\nfi"},
        {"between": "if [[ $OFF ]]; then unset -f tool_drop; fi"},
        {"between": "if [[ $OFF ]]; then MCP_TOOLS_LIST_FILE=$here/none.json; fi"},
        {"drop": f"if ! [[ $OFF ]]; then\n{DROP}\nfi"},
        {"drop": '[[ $OFF ]] || source "$here/more.sh"', "more": DROP},
        {"drop": 'source "$here/more.sh"', "more": f"[[ $OFF ]] && return\n{DROP}"},
        {"run": "[[ $OFF ]] || run_mcp_server"},
        {"run": "main() {\n[[ $OFF ]] && return\nrun_mcp_server\n}\nmain"},
    ],
)
def test_a_port_runs_no_call_that_a_gate_outside_the_core_refuses(write, slots):
    """The server is ported with its gate open, and both then run with it shut. Refusing to port or to load will do."""
    original = install(write, **slots)
    port, allowed = original.with_name("port.sh"), ran_in_bash(original, OFF="drop")
    assert len(allowed) < len(CALLS)
    try:
        port.write_text(migrate.rewrite(load(original), port, without_core=True).script)
        load(port, OFF="drop")
    except ScriptError as error:
        assert "run time" in str(error) or "skip the rest" in str(error) or "switched off" in str(error)
    else:
        assert ran_in_mcpsh(port, OFF="drop") == allowed
