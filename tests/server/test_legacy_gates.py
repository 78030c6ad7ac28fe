"""Whatever can refuse a call or hide a tool in a legacy server is honoured, or stops the load."""

import random
from collections import Counter

import pytest

from mcpsh.authoring import migrate
from mcpsh.base.errors import ScriptError
from tests.support.commands import load, mcpsh
from tests.support.legacy_gates import ASKS_HOOK, CALLS, DROP, WRAP, install, ran_in_bash, ran_in_mcpsh
from tests.support.servers import Stdio, eventually

EXTGLOB = "hidden() { [[ $1 == @(x|_*|[0-9]*) ]]; }"
UNPARSED = "[[ $1 == @(a b|$x|'c') ]]"
NOT_DROP = 'allowed() { [[ $1 != drop ]] || { echo "not that"; return 1; }; }'


def hook(body):
    return {"call": ASKS_HOOK, "server": f"mcp_before_tool_call() {{ {body}; }}"}


@pytest.fixture(params=["served", "ported"])
def either(request, write):
    def make(**slots):
        script = install(write, **slots)
        if request.param == "ported":
            mcpsh("migrate", script)
        return script.with_name("server.mcpsh.sh") if request.param == "ported" else script

    return make


def test_a_hook_refuses_with_its_words_or_prepares_the_call(either, bash, tmp_path):
    body = """echo "asked $1 $2"; set -u; MARK=" once"
      case $1$2 in drop*) return 3 ;; *force*) exit 0 ;; esac"""
    script = either(**hook(body) | {"between": "MARK="}, drop=DROP + "\ntool_unlisted() { :; }")
    with Stdio(script, "--bash", bash, env={"RAN": str(tmp_path / "ran")}) as server:
        assert server.call("look").text == "looked once"
        for result, said in [
            (server.call("drop"), "asked drop {}"),
            (server.call("look", force=1), 'asked look {"force":1}'),
        ]:
            assert result["isError"] and result.texts == [said]
    assert (tmp_path / "ran").read_text() == "look {}\n"


def test_one_tool_calling_another_asks_no_hook(either):
    script = either(**hook("[[ $1 == drop ]]"), drop='tool_drop() (\n  tool_look "$1"\n)')
    assert mcpsh("call", script, "drop", env={"RAN": "/dev/null"}).stdout == "looked\n"
    mcpsh("call", script, "look", status=1)


def test_a_hook_needs_no_core_and_leaves_tools_their_names(write):
    script = install(write, server="mcp_before_tool_call() { [[ $1 == look ]]; }", run="")
    script.write_text(script.read_text().replace("source ", ": "))
    assert {call.split()[0] for call in ran_in_mcpsh(script)} == {"look"}
    assert not ran_in_mcpsh(script, "--disable", "tool_look")


def test_functions_that_the_core_never_asks_are_no_hooks(write):
    script = install(write, server="mcp_before_tool_call() { false; }\ntool_look_cancel() { :; }")
    assert not any(tool.wrapper for tool in load(script).spec.tools.values())


def test_the_cancel_hook_runs_on_cancellation_only(either, bash, tmp_path):
    script = either(
        core='on_cancel() { "tool_${name}_cancel" "$arguments"; }',
        startup="trap on_cancel TERM",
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
        {"core": NOT_DROP, "call": 'reply=$(allowed "$1" "$2") || { refuse; return; }'},
        {"core": NOT_DROP, "dispatch": 'allowed "$name" && reply=$("tool_$name" "$arguments")'},
        {"server": WRAP + NOT_DROP + '\nhandle_tools_call() { allowed "$@" || return; old_handle_tools_call "$@"; }'},
        {"core": "guard() { [[ $1 == drop ]] && exit 1; }", "call": 'guard "$name"'},
        {"core": f"{EXTGLOB}\n{NOT_DROP}", "request": '[[ $method == tools/list ]] || allowed "$name" || return'},
    ],
)
def test_a_function_of_any_name_is_asked(write, slots):
    script = install(write, **slots)
    assert ran_in_mcpsh(script) == ran_in_bash(script) == {"look {}", 'look {"force":true}'}


@pytest.mark.parametrize(
    ("slots", "said"),
    [
        ({"call": "[[ -z $READ_ONLY ]] || return"}, "$READ_ONLY"),
        ({"call": "local off=${OFF:-0}\n[ $off = 0 ] || return"}, "$OFF"),
        ({"call": "test -e /etc/lock && return"}, "the file /etc/lock"),
        ({"call": ': "${TOKEN:?}"'}, "$TOKEN"),
        ({"call": "case $name in dr*) refuse; return ;; esac"}, "the text dr*"),
        ({"call": 'for each in drop; do [[ $each == "$name" ]] && return; done'}, "compares with"),
        ({"call": 'local no="drop"; grep -qw "$name" <<<"$no" && return'}, "a search in a list"),
        ({"call": "[[ ${DENY[$name]} ]] && return"}, "$DENY"),
        ({"call": "[[ $arguments == *..* ]] && return"}, "the text"),
        ({"call": "((${#arguments} > 99)) && return"}, "the number 99"),
        ({"call": '[[ $(jq .force <<<"$arguments") == true ]] && return'}, "the field force"),
        ({"call": 'jq -e ".tools[].annotations.readOnlyHint" "$MCP_TOOLS_LIST_FILE" || return'}, "annotations"),
        ({"call": "local no=\n[[ $OFF ]] && no=1\n[[ $no ]] && return"}, "$OFF"),
        ({"core": "lock() { locked=1; }", "call": "[[ $OFF ]] && lock\n[[ $locked ]] && return"}, "$"),
        ({"call": "policy-check\nif [[ $? != 0 ]]; then return; fi"}, "what policy-check says"),
        ({"call": '"before_$name" || return'}, "before_"),
        ({"call": "[[ $DRY ]] && arguments='{\"dry\":true}'"}, "$DRY"),
        ({"call": "[[ $name == *list* || $name == l* ]] && return"}, "the text *list*"),
        ({"call": """jq -ne --arg n "$name" '["drop"] | any(. == $n)' && return"""}, "the name drop"),
        ({"call": "return"}, "handle_tools_call may refuse"),
        ({"call": "[[ $(date +%H) == 0* ]] && return"}, "what date says"),
        ({"server": "set -e", "call": "[[ -z $OFF ]]"}, "$OFF"),
        ({"dispatch": 'case $name in drop) ;; *) reply=$("tool_$name" "$2") ;; esac'}, "drop"),
        ({"dispatch": 'case $name in look) tool_look "$2" ;; esac'}, "drop is not among them"),
        ({"dispatch": 'if [[ $OFF ]]; then refuse; else "tool_$name" "$2"; fi'}, "$OFF"),
        ({"loop": "calls=$((calls + 1)); [[ $calls -gt 2 ]] && continue"}, "$calls"),
        ({"startup": "[[ $ENABLED ]] || exit 1"}, "$ENABLED"),
        ({"startup": "READ_ONLY=1", "drop": "tool_drop() { [[ $READ_ONLY ]] || rm x; }"}, "sets READ_ONLY"),
        ({"startup": "unset -f tool_drop"}, "changes the tools"),
        ({"startup": "MCP_TOOLS_LIST_FILE=$here/none.json"}, "chooses the tool list"),
        ({"server": "handle_tools_call() { refuse; }"}, "handle_tools_call, which overrides the core's, calls no"),
        ({"server": 'process_request() { [[ $OFF ]] || handle_tools_call "$2" "$3"; }'}, "which overrides"),
        ({"server": "eval 'handle_tools_call() { refuse; }'"}, "cannot parse handle_tools_call"),
        ({"run": "grep -v drop | run_mcp_server"}, "pass a filter"),
        ({"core": EXTGLOB, "call": "[[ $name == @(drop|_*|[0-9]*) ]] && return"}, "drop"),
        ({"call": f"{UNPARSED} && return"}, "cannot parse handle_tools_call"),
        ({"core": f"odd() {{\n{UNPARSED} && exit\n}}", "call": "odd x"}, "cannot parse odd"),
        ({"core": "ok() { [[ $name != drop ]]; }", "call": "ok || return"}, "reads the core's $name"),
        ({"core": NOT_DROP, "call": '[[ $STRICT ]] && ! allowed "$name" && return'}, "$STRICT"),
        ({"core": NOT_DROP, "call": 'allowed "$name" && return'}, "drop"),
        (hook("n=$((n + 1)); ((n < 3))"), "keeps $n from one call to the next"),
        (hook("arguments={}"), "changes the core's $arguments"),
        (hook("set -e; false; :") | {"call": 'mcp_before_tool_call "$1" "$2"\n[[ $? == 0 ]] || return'}, "errexit"),
        (hook("false") | {"call": 'mcp_before_tool_call "$RANDOM" || return'}, "more than the tool's name"),
        ({"server": 'handle_tools_list() { cat "$here/none.json"; }'}, "handle_tools_list, which overrides the core's"),
        ({"listing": "echo '{\"tools\": []}'"}, "a list other than tools.json"),
        ({"listing": "jq 'del(.tools[1])' \"$MCP_TOOLS_LIST_FILE\""}, "a filter in jq"),
        ({"listing": 'grep -v drop "$MCP_TOOLS_LIST_FILE"'}, "what grep leaves"),
        ({"listing": '[[ $OFF ]] && return\ncat "$MCP_TOOLS_LIST_FILE"'}, "$OFF"),
    ],
)
def test_a_gate_that_cannot_be_honoured_stops_the_load(write, slots, said):
    with pytest.raises(ScriptError) as raised:
        load(install(write, **slots))
    assert said in str(raised.value)


@pytest.mark.parametrize(
    "slots",
    [
        {"call": ASKS_HOOK},
        {"call": 'if ! declare -F "tool_$name" >/dev/null; then return; fi'},
        {"loop": "[[ $method == \\#* || $arguments =~ ^[[:space:]]*$ ]] && continue"},
        {"dispatch": 'timeout "${LIMIT:-9}" bash -c "tool_$name" "$arguments"'},
        {"server": "set -e", "dispatch": 'if [[ -p $fifo ]]; then "tool_$1" "$2"; else "tool_$1" "$2"; fi'},
        {"core": f"log() {{\n{UNPARSED}\n}}", "call": 'log "$name"'},
        {"startup": "exec 7<>/dev/null"},
        {
            "core": "create_response() { jq -c '{result: ., server: .serverInfo}'; }",
            "listing": "jq '{tools: .tools}' \"$MCP_TOOLS_LIST_FILE\" | create_response",
        },
        {"call": '[[ $DEBUG ]] && log "$name"\nif [[ $TRACE ]]; then echo "$name" >&2; fi'},
        {"call": "case $name in '' | *[!a-zA-Z0-9_]*) return ;; esac"},
        {"call": "case $name in _* | *_cancel) return ;; esac\n[[ $name == secret_* ]] && return"},
        {"core": "NAME_FORMAT='^[a-z_]{1,64}$'", "call": "[[ $name =~ $NAME_FORMAT ]] || return"},
        {
            "call": 'local function=tool_$name\ndeclare -F "$function" >/dev/null || return',
            "dispatch": '"$function" "$2"',
        },
        {"call": 'jq -e --arg n "$name" \'.tools[] | select(.name == $n)\' "$MCP_TOOLS_LIST_FILE" || return'},
        {"call": '[[ $(jq -r type <<<"$arguments") == object ]] || return'},
        {"call": "reply=$(jq '.inputSchema.required - keys | .[]' <<<\"$2\")\n[[ -z $reply ]] || return"},
        {"call": 'local dir rc=0\ndir=$(mktemp -d "${TMPDIR:-/tmp}/x.XXXXXX") || rc=$?\n[[ $rc -eq 0 ]] || return'},
        {"dispatch": 'if [[ $DEBUG ]]; then (set -x; "tool_$1" "$2"); else "tool_$1" "$2"; fi'},
        {"dispatch": 'case $name in look) tool_look "$2" ;; drop) tool_drop "$2" ;; *) refuse ;; esac'},
        {"dispatch": 'reply=$("tool_$1" "$2") || return\n[[ $SHORT ]] && return'},
        {"request": "case $method in ping | logging/*) return ;; esac\n[[ $initialized ]] || return"},
        {"core": 'die() { log "$1"; exit 1; }', "startup": 'command -v jq >/dev/null || die "no jq"'},
        {"server": WRAP + 'handle_tools_call() { log "$1"; old_handle_tools_call "$@"; }'},
        {"server": 'handle_tools_call() { "tool_$1" "$2"; }\nlog() { [[ $QUIET ]] && return; echo "$1" >&2; }'},
        {"server": 'handle_tools_list() { log listing; tr -d "\\n" <"$here/tools.json"; }'},
        {"core": f"{EXTGLOB}\nodd() {{\n{UNPARSED}\n}}", "between": EXTGLOB},
        {"call": "# mcpsh: not a gate\n[[ -z $PAUSED ]] || return"},
        {"run": "tee /dev/null | run_mcp_server", "server": "shopt -s lastpipe"},
    ],
)
def test_a_harmless_fork_loads(write, slots):
    tools = load(install(write, **slots)).spec.tools
    assert {name: tool.wrapper for name, tool in tools.items()} == {"look": None, "drop": None}


@pytest.mark.parametrize(
    ("dispatch", "stderr"),
    [
        ('( "tool_$1" "$2" ) >"$file" 2>&1 &', "merge"),
        ('{ "tool_$1" "$2"; } &>"$file"', "merge"),
        ('"tool_$1" "$2" >>"$file" 2>>"${file}"', "merge"),
        ('"tool_$1" "$2" >&"$file"', "merge"),
        ('reply=$("tool_$1" "$2" |& cat)', "merge"),
        ('reply=$(exec 2>&1; "tool_$1" "$2")', "merge"),
        ('reply=$(cd / && "tool_$1" "$2" 2>/dev/stdout)', "merge"),
        ('( run "tool_$1" "$2" ) >"$file" 2>&1 </dev/null &', "merge"),
        ('reply=$(\n"tool_$1" \\\n"$2" 2>&1\n)', "merge"),
        ('"tool_$1" "$2" 2>&1 >"$file"', "hide"),
        ('"tool_$1" "$2" >"$file" 2>"$other"', "hide"),
        ('{ reply=$("tool_$1" "$2"); } 2>&1', "hide"),
        ('"tool_$1" "$2" && log done >"$file" 2>&1', "hide"),
    ],
)
def test_stderr_goes_where_the_core_sent_it(write, dispatch, stderr):
    script = install(write, core='run() { "$1" "$2"; }', dispatch=dispatch)
    assert load(script).spec.defaults.stderr == stderr


def test_an_empty_list_is_served(write):
    script = install(write, server="[[ $ON ]] || MCP_TOOLS_LIST_FILE=$here/none.json")
    with Stdio(script) as server:
        assert server.result("tools/list")["tools"] == []
        assert server.error("tools/call", name="look")["code"] == -32602


# Each holds for some call, or for all, when OFF is set.
OF_A_CALL = [
    "[[ $name == drop ]]",
    '[[ $OFF && " $OFF " == *" $name "* ]]',
    'grep -qx "$name" "$here/denied.txt"',
    "[[ $arguments == *force* ]]",
    '[ -n "$OFF" -a "$name" != look ]',
]
OF_THE_START = ["[[ $OFF ]]", '[ "${OFF:-no}" != no ]', "printenv OFF >/dev/null"]
LOCALS = "local name=$1 arguments=$2"
CALL_GATES = [
    lambda test: hook(f"{LOCALS}; ! {test}"),
    lambda test: hook(f"{LOCALS}; if {test}; then exit 0; fi"),
    lambda test: {
        "call": ASKS_HOOK,
        "server": f"if [[ $OFF ]]; then\nmcp_before_tool_call() {{ {LOCALS}; ! {test}; }}\nfi",
    },
    lambda test: {"core": f"may() {{ {LOCALS}; ! {test}; }}", "call": 'if ! may "$1" "$2"; then refuse; return; fi'},
    lambda test: {"core": f"no() {{ {LOCALS}; {test}; }}", "call": 'no "$1" "$2" && return'},
    lambda test: {"call": f"if {test}; then refuse; return; fi"},
    lambda test: {"request": f"{test} && return"},
    lambda test: {"loop": f"! {test} || continue"},
    lambda test: {"dispatch": f'{test} || reply=$("tool_$name" "$arguments")'},
    lambda test: {"server": WRAP + f'handle_tools_call() {{ {LOCALS}; {test} || old_handle_tools_call "$@"; }}'},
    lambda test: {"server": f'if [[ $OFF ]]; then\nhandle_tools_call() {{ {LOCALS}; {test} || "tool_$1" "$2"; }}\nfi'},
]
START_GATES = [
    lambda test: {"between": f"if {test}; then unset -f tool_drop; fi"},
    lambda test: {"between": f"if {test}; then MCP_TOOLS_LIST_FILE=$here/none.json; fi"},
    lambda test: {"drop": f"if ! {test}; then\n{DROP}\nfi"},
    lambda test: {"drop": f'{test} || source "$here/more.sh"', "more": DROP},
    lambda test: {"drop": 'source "$here/more.sh"', "more": f"{test} && return\n{DROP}"},
    lambda test: {"run": f"{test} || run_mcp_server"},
    lambda test: {"run": f"main() {{\n{test} && return\nrun_mcp_server\n}}\nmain"},
    lambda test: {"startup": f"{test} && exit"},
    lambda test: {"listing": f'{test} || cat "$MCP_TOOLS_LIST_FILE"'},
]


def test_no_call_that_the_original_refuses_runs(write):
    """Each server is ported with its gates open, and all three then run with them shut."""
    chance, outcomes = random.Random(1), Counter()
    gates = [(gate, OF_A_CALL) for gate in CALL_GATES] + [(gate, OF_THE_START) for gate in START_GATES]
    for number, (gate, tests) in enumerate(gates + chance.sample(gates, 10)):
        slots = gate(chance.choice(tests))
        if number >= len(gates):  # with a second gate, in the slots that are free
            other, tests = chance.choice(gates)
            slots |= second if not (second := other(chance.choice(tests))).keys() & slots.keys() else {}
        original = install(write, f"app{number}", **slots)
        allowed = ran_in_bash(original, OFF="drop")
        assert len(allowed) < len(CALLS), slots
        scripts = {"served": original}
        try:
            port = original.with_name("port.sh")
            port.write_text(migrate.rewrite(load(original), port).script)
            scripts["ported"] = port
        except ScriptError:
            outcomes["not ported"] += 1
        for way, script in scripts.items():
            try:
                load(script, OFF="drop")
            except ScriptError:
                outcomes[f"not {way}"] += 1
                continue
            ran = ran_in_mcpsh(script, OFF="drop")
            assert ran <= allowed, (way, slots)
            outcomes[way] += bool(ran) and ran == allowed
    assert outcomes["served"] >= 8 and outcomes["ported"] >= 5, outcomes
