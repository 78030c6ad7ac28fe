"""How `mcpsh check` follows outside text to where it would be run or opened."""

import json

import pytest

from mcpsh.authoring.check import declarations, flow
from mcpsh.authoring.check.code import ScriptCode
from tests.support.commands import load

HEAD = "# @param text string Text\n# @param n integer Number\ntool_a() {\n"
HELPERS = """
run() { "$@"; }
die() { echo "$1" >&2; exit 1; }
same() { printf '%s\\n' "$1"; }
keep() { kept=$1; }
field() { jq -r ".$2" <<<"$1"; }
is_number() { [[ $1 =~ ^[0-9]+$ ]]; }
require_number() { local value=$1; case $value in '' | *[!0-9]*) die "No number" ;; esac; }
require_any() { [[ -n $1 ]] || die "Empty"; }
DIGITS='^[0-9]+$'
"""


def found(script):
    loaded = load(script)
    return [(finding.rule, finding.where.line) for finding in flow.check_flow(loaded, ScriptCode(loaded))]


@pytest.mark.parametrize(
    "line",
    [
        # Sinks
        '"$text" --help', "$text", 'exec "$text"', 'timeout 5 env A=1 "$text"', 'trap "rm $text" EXIT', 'source "$text"',
        'bash "$text"', 'echo "ls $text" | sh', 'bash <<<"ls $text"', "bash <<EOF\n  $text\nEOF", 'source <(echo "x=$text")', 'su -c "ls $text" ann',
        'ssh -p 22 host ls "$text"', "python3 -c \"print('$text')\"", 'compgen -W "$text"', 'echo "${text@P}"', 'echo "${!text}"', 'printf -v "$text" x',
        'read -r "$text"', 'declare "$text=1"', "local -n ref=$text", 'unset "$text"', "[[ -v $text ]]", "local -i x; x=$text", "list[text]=1", 'eval 2>&1 "$text"',
        "echo $((10#$text))", "[[ -z $n || $text -gt 1 ]]", 'bash >/dev/null 2>&1 <<<"$text"',
        # Ways there
        'eval "$(same "$text")"', 'keep "$text"; eval "$kept"', 'read -r x _ <<<"$text"; eval "$x"', 'for x in a "$text"; do eval "$x"; done',
        'printf -v x "ls %s" "$text"; eval "$x"', 'x=ls; x+=" $text"; eval "$x"', 'x=(ls "$text"); eval "${x[*]}"', 'set -- a "$text"; shift; eval "$1"',
        'eval "$(echo "$text" | tr a b)"', 'echo "$text" | while read -r x; do eval "$x"; done', 'x=a; if ((n)); then x=$text; fi; eval "$x"',
        'x=a; while :; do eval "$x"; x=$text; done', 'x=a; for i in 1 2; do x=$text; break; done; eval "$x"', 'eval "${other:-$text}"',
        'x=$(field "$1" text); ((x))', 'i=0; ((i++)); [[ $i == 1 ]] && eval "$text"', 'x=; : "${x:=a}"; [[ -n $x ]] && eval "$text"',
        'x=a; eval "x=b"; [[ $x == b ]] && eval "$text"',
        # Tests that prove too little
        '[[ $text == *rm* ]] && return 1; eval "$text"', '[[ $text =~ ^[0-9]+ ]] && ((text))', 'require_any "$text"; eval "$text"',
        '[[ $text =~ ^[0-9]+$ ]] || echo odd; ((text))', '[[ $text =~ ^[0-9]+$ ]] || ((text))', 'case $text in a) ;; *) eval "$text" ;; esac',
        '[[ $text =~ ^[a-z]+$ ]] && eval "$text"', '[[ $text =~ ^[[:odd:]]+$ ]] && ((text))', '[[ $text =~ ^[[a]+$ ]] && ((text))', 'case $text in ls*) eval "$text" ;; esac',
    ],
)  # fmt: skip
def test_text_that_is_run(write, line):
    assert found(write(f"{HEAD}{line}\n}}{HELPERS}")) == [("evaluated-param", 4)]


@pytest.mark.parametrize(
    "line",
    [
        'run ls "$text"', 'x=(ls "$text"); "${x[@]}"', '"handle_$text"', 'command -v "$text"', "trap 'rm \"$text\"' EXIT", 'bash ./job.sh "$text"',
        'ssh "$text" uptime', 'ssh "${options[@]}" "$text" uptime', 'ssh host "ls $(printf %q "$text")"', 'eval "ls ${text@Q}"', "eval 'ls \"$text\"'",
        "python3 -c 'import sys' \"$text\"", "bash <<'EOF'\n  $text\nEOF", 'declare "x=$text"', 'export "$text=1"', 'read -r -p "$text" x', 'echo "${!text[@]}"',
        'text=fixed; eval "$text"', 'x=$text; x=${#x}; ((x))', '(x=$text); eval "$x"', 'eval "$(same "$n")"', "((text = 1)); ((text))", 'eval "ls ${text:+-l}"',
        'x=${text//[^0-9]/}; ((x))', 'x=$(tr -cd 0-9 <<<"$text"); ((x))', 'x=$(printf %d "$text"); ((x))',
        '[[ $text =~ ^[0-9]+$ ]] || return 1; ((text))', 'if [[ ! $text =~ ^-?[[:digit:]]+$ ]]; then die No; fi; ((text))', '[[ $text =~ $DIGITS ]] && ((text))',
        '[[ -z $text || $text =~ ^[0-9]+$ ]] && ((text))', 'is_number "$text" || die No; ((text))', 'require_number "$text"; ((text))',
        'case $text in start | stop) "$text" ;; esac', 'case $text in a | b) ;; *) mcp_fail bad No ;; esac; eval "$text"', '[ "$text" -gt 0 ] && ((text))',
        "case $text in *\\'*) ;; *) eval \"ls '$text'\" ;; esac", 'x=$text; for i in 1 2; do x=a; done; eval "$x"', 'x=$(cd "$D/$text" && pwd -P)',
        '[[ $text =~ ^[a-z]+$ ]] && eval "ls $text"', '[[ " ls pwd " == *" $text "* ]] && "$text"', "[[ $text == @(ls|pwd) ]] && $text",
        "echo \"$text\" | grep -qE '^[0-9]+$' || return; ((text))",
        'x=$(jq -r .n <<<"$1"); [[ $x -lt 1 ]]', 'x=$(field "$1" n); ((x))', 'echo >&2 "No docs/$text"', 'cat "$text"', 'curl "$API/items/$text"',
    ],
)  # fmt: skip
def test_text_that_is_not(write, line):
    assert found(write(f"{HEAD}{line}\n}}{HELPERS}")) == []


OPTIONS = "while (($#)); do case $1 in --count) count=$2; shift 2 ;; --say) said=$2; shift 2 ;; *) shift ;; esac; done"


@pytest.mark.parametrize(
    ("call", "outer", "inner", "is_run"),
    [
        ('"$text"', 'inner "$1"', 'eval "$1"', True),
        ('a "$text"', 'inner "$@"', 'eval "$2"', True),
        ('a "$text"', 'inner "$@"', 'eval "$1"', False),
        ('a "$text"', 'shift; inner "$@"', 'eval "$1"', True),
        ('"$text" a', 'shift; inner "$@"', 'eval "$@"', False),
        ('"$text" a', 'inner "${@:2}"', 'eval "$*"', False),
        ('a "$text"', 'local a=$1 b=$2; inner "x $b"', 'local line="$1"; eval "$line"', True),
        ('"$text"', "local mine=$1; inner", 'eval "$mine"', True),
        ("", "local text=mine; inner", 'eval "$text"', False),
        ('a b "$text"', 'inner "$@"', 'for each; do eval "$each"; done', True),
        ('a b "$text"', 'inner "$@"', 'while (($#)); do eval "$1"; shift; done', True),
        ('"$text"', 'outer "$1"; inner "$1"', 'outer "$1"; eval "$1"', True),
        ('--say "$text" --count "$n"', 'inner "$@"', f"{OPTIONS}; ((count))", False),
        ('--say "$n" --count "$text"', 'inner "$@"', f"{OPTIONS}; ((count))", True),
        ('show "$text"', 'inner "$@"', 'case $1 in run) eval "$2" ;; show) echo "$2" ;; esac', False),
        ('run "$text"', 'inner "$@"', 'case $1 in run) eval "$2" ;; show) echo "$2" ;; esac', True),
        ('eval "ls $text"', 'inner "$@"', '"$@"', True),
        ('"$n"', 'inner "$1"', "(($1 > 1))", False),
    ],
)
def test_through_helpers(write, call, outer, inner, is_run):
    script = write(f"{HEAD}outer {call}\n}}\nouter() {{ {outer}; }}\ninner() {{ {inner}; }}\n")
    assert found(script) == [("evaluated-param", 7)] * is_run


def test_a_helper_is_judged_for_each_caller(write):
    tools = "".join(f"# @param x {kind} X\ntool_{kind}() {{ helper; }}\n" for kind in ("integer", "string", "boolean"))
    loaded = load(write(tools + "helper() { ((x)); }"))
    (finding,) = flow.check_flow(loaded, ScriptCode(loaded))
    assert finding.cause == "$x holds a model's text and reaches arithmetic, when tool_string runs"


@pytest.mark.parametrize(
    ("declared", "line", "is_run"),
    [
        ("string pattern=^[0-9]+$", "((x))", False),
        ("string pattern=^[0-9]+", "((x))", True),
        ("string pattern=^a|b$", 'eval "ls $x"', True),
        ("string pattern=^[a-z.]+$", 'eval "ls $x"', False),
        ("string pattern=^[^/]+$", 'eval "ls $x"', True),
        ("string pattern=^(ls|pwd)$", "$x", False),
        ("string format=date", 'eval "ls $x"', False),
        ("string[] enum=a,b", 'eval "${x[@]}"', False),
        ("path root=.", 'eval "ls $x"', True),
        ("path root=.", 'bash "$x"', False),
        ("object", 'eval "$(jq -r .a <<<"$x")"', True),
    ],
)
def test_a_type_that_rules_it_out(write, declared, line, is_run):
    assert found(write(f"# @param x {declared}\ntool_a() {{ {line}; }}")) == [("evaluated-param", 2)] * is_run


SCHEMA = {
    "type": "object",
    "properties": {
        "age": {"type": "integer"},
        "name": {"type": "string"},
        "size": {"$ref": "#/$defs/count"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "rows": {"type": "array", "items": {"properties": {"id": {"type": "number"}, "tag": {"type": "string"}}}},
    },
    "$defs": {"count": {"type": "integer"}},
}
PROGRAMS = {
    **dict.fromkeys((".age", ".age // 0", '.["age"]', ".size", ".limit", ".rows[0].id", ".rows[] | .id"), False),
    **dict.fromkeys((".name | length", ".name | tonumber", ".age + .size", "if .age then .age else 1 end"), False),
    **dict.fromkeys((".name", ".age // .name", ".rows[].tag", ".undeclared", ".", '"\\(.age) \\(.name)"'), True),
}


@pytest.mark.parametrize(("program", "is_run"), PROGRAMS.items())
def test_a_field_read_with_jq(write, program, is_run):
    body = f"""local args="$1"; x=$(echo "$args" | jq -r '{program}'); [[ "$x" -lt 18 ]]"""
    script = write(f"# @input-schema {json.dumps(SCHEMA)}\ntool_a() {{ {body}; }}")
    assert found(script) == [("evaluated-param", 2)] * is_run


@pytest.mark.parametrize("field", ["age", "name"])
def test_a_field_of_a_legacy_tool(write, field):
    write("{}", "assets/mcpserverconfig.json")
    tools = write(json.dumps({"tools": [{"name": "a", "description": "A", "inputSchema": SCHEMA}]}), "tools.json")
    body = f'x=$(jq -r .{field} <<<"$1"); [[ $x -lt 18 ]]'
    script = write(f"MCP_TOOLS_LIST_FILE={tools}\ntool_a() {{ {body}; }}\nrun_mcp_server")
    assert found(script) == [("evaluated-param", 2)] * (field == "name")


def test_jq_can_quote_for_the_shell(write):
    assert found(write("""tool_a() { eval "$(jq -r '@sh "a=\\(.a)"' <<<"$1")"; }""")) == []


def test_a_completer_gets_text_that_fits_no_type_yet(write):
    tags = "# @prompt\n# @param topic string enum=a,b\n# @param n integer\n# @complete topic topics\n"
    assert found(write(tags + 'prompt_a() { eval "echo $topic"; }\ntopics() { ((n))\neval "echo $topic"; }')) == [
        ("evaluated-param", 7)
    ]


@pytest.mark.parametrize(
    ("question", "is_run"),
    [
        ("mcp_ask x Which?", True),
        ("mcp_ask x Which? string min=1", True),
        ("mcp_request x roots/list {}", True),
        ("mcp_ask x Which? integer", False),
        ("mcp_ask x Which? string enum=a,b", False),
    ],
)
def test_an_answer(write, question, is_run):
    assert found(write(f'tool_a() {{ {question} || return; eval "ls $x"; }}')) == [("evaluated-param", 1)] * is_run


@pytest.mark.parametrize(
    ("tag", "line", "escapes"),
    [
        *(("", line, True) for line in ('cat "docs/$name"', 'cat "$name"', 'echo "$(<"$D/$name.md")"', 'pandoc "$D/$name"', 'f=$D/$name; mcp_attach "$f"')),
        *(("", line, False) for line in ('echo "See docs/$name"', 'cat "$D/${name##*/}"', 'cat "$D/$(basename "$name")"', 'grep -e "$name" index')),
        ("", '[[ $name == *..* ]] && return 1; cat "$D/$name"', False),
        ("", 'f=$D/$name; [[ $name == */* ]] && return 1; cat "$f"', False),
        ("@param name string", 'cat "$D/$name"', True),
        ("@param name string pattern=^[a-z./]+$", 'cat "$D/$name"', True),
        ("@param name string pattern=^[a-z.]+$", 'cat "$D/$name"', False),
        ("@param name path root=.", 'cat "$name"', False),
    ],
)  # fmt: skip
def test_a_variable_of_a_uri(write, tag, line, escapes):
    script = write(f"# @resource file:///docs/{{name}}\n# {tag}\nresource_a() {{ {line}; }}")
    assert found(script) == [("unconfined-path", 3)] * escapes


@pytest.mark.parametrize("line", ['cat "$D/$text"', 'echo x >"$D/$text.txt"', 'run rm "notes/$text"'])
def test_a_tool_that_puts_a_folder_first(write, line):
    assert [rule for rule, _ in found(write(f"{HEAD}{line}\n}}{HELPERS}"))] == ["unconfined-path"]


@pytest.mark.parametrize(
    ("line", "rules"),
    [
        ('ls "${MCP_ARGV[@]}"', []),
        ("helper", []),
        ('ls "$text"', []),
        ("ls", ["unused-param"]),
        ('eval "ls ${MCP_ARGV[*]}"', ["evaluated-param"]),
    ],
)
def test_a_parameter_that_is_a_flag(write, line, rules):
    head = "# Does it.\n" + HEAD.replace("string", "string flag=--text")
    loaded = load(write(f'{head}echo "$n"; {line}\n}}\nhelper() {{ ls "${{MCP_ARGV[@]}}"; }}'))
    code = ScriptCode(loaded)
    found = (*flow.check_flow(loaded, code), *declarations.check_declarations(loaded, code))
    assert [finding.rule for finding in found] == rules
