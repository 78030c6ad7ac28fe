"""Each rule of `mcpsh check`: what it finds, and what it leaves alone."""

import json

import pytest

from mcpsh.authoring import check
from tests.support import needs
from tests.support.commands import load, mcpsh

HEAD = '# @env HOST default=x\n# @requires git\n\n# Does it.\n# @param text string Text\n# @param n integer Number\ntool_a() {\n  echo "$text $n"\n'


def rules(script):
    return [
        (finding.rule, finding.where.line)
        for finding in check.check_script(load(script))
        if not finding.rule.startswith("SC")
    ]


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        *(
            (line, "evaluated-param")
            for line in (
                'eval "ls $text"', 'bash -c "echo ${text}"', 'env sh -ec "$text"', "echo $((text + 1))", "(( $text > 1 ))", '[[ $text -gt 1 ]]',
                'let "x = $text"', 'local copy="x$text"; eval "$copy"', 'echo "${PWD:$text}"', 'echo "${list[$text]}"', 'local -i x=$text',
                'for ((i = 0; i < text; i++)); do :; done', 'eval "$(echo "$1")"',
            )
        ),
        ('echo >"/tmp/x.$$"', "pid-in-path"),
        ("echo >/tmp/x.$$", "pid-in-path"),
        ("file=/tmp/out-$$.txt", "pid-in-path"),
        ('echo "Error: no such user"; return 0', "hidden-failure"),
        ('[[ -f x ]] || { echo "File not found" >&2; exit 0; }', "hidden-failure"),
        ('mcp_fail auth_required "Set API_TOKEN first."', "failure-wording"),
        ('echo "HOST is wrong"; return 1', "failure-wording"),
        ('mcp_fail bad "See the description."', "failure-wording"),
        ("mcp_progres 1", "unknown-helper"),
        ('local text="$1"', "misused-param"),
        ("local other n", "misused-param"),
        ('local n=$n; local text; text=$(cat)', None),
        ("x=$(sqlite3 db)", "missing-requires"),
        ('echo "${REGION:-eu}"', "missing-env"),
        *(
            (line, None)
            for line in (
                'echo $((n + ${#text}))', 'bash -c \'echo "$1"\' _ "$text"', '[ "$text" -gt 1 ]', 'size=$(wc -c <"$text"); echo $((size))',
                'declare -A map; echo "${map[$text]}"', 'echo "${text:$n:2} ${PWD:-$text}"', 'kill $$', 'echo "pid $$"', 'echo "No errors"; return 0',
                'mcp_fail gone "No $HOST here. Use an ID from the URL."', 'git log | sed 1d; mcp_log info "$HOME $MCP_CALL_ID"', 'LOCAL=1; echo $LOCAL', 'x=$HOST/.$HOST.y',
            )
        ),
    ],
)  # fmt: skip
def test_a_line_of_a_function(write, line, rule):
    assert rules(write(f"{HEAD}  {line}\n}}\n")) == [(rule, 9)] * bool(rule)


def schema(**properties):
    return f"# Does it.\n# @input-schema {json.dumps({'type': 'object', 'properties': properties})}\ntool_a() {{ :; }}"


@pytest.mark.parametrize(
    ("script", "rule", "line"),
    [
        ("tool_a() { :; }", "missing-description", 1),
        ('# @shared-param x string X\n\n# Does it.\ntool_a() {\n  echo "$x"\n  echo "$x"\n}', "misused-param", 5),
        (f"# @server {'s' * 60}\n\n# Does it.\ntool_a() {{ :; }}\n# Does it.\ntool_ab() {{ :; }}", "client-name", 6),
        ("# Does it.\n# @param x string\ntool_a() { echo $x; }", "missing-description", 2),
        (
            "# @shared-param x string\n"
            + "".join(f"\n# Does it.\n# @param x\ntool_{a}() {{ echo $x; }}" for a in "ab"),
            "missing-description",
            1,
        ),
        (
            "# Does it.\n# @param x string X\n# @param y string Y\ntool_a() { helper; }\nhelper() { echo $x; }",
            "unused-param",
            3,
        ),
        ("# Does it.\ntool_a() { :; }\n# @param x string X\ntol_b() { :; }", "unserved-tags", 3),
        ("# Does it. Errors: not_found.\ntool_a() { :; }", "failures-in-description", 2),
        ("# Does it.\n# @param x integer How many default=3\ntool_a() { echo $x; }", "key-in-text", 2),
        ("tool_a() { :; }\n# Does it.\ntool_a() { :; }", "defined-twice", 1),
        ("# Does it.\n# @env API_KEY? The key\n# @env KEY_FILE? Its file\ntool_a() { :; }", "unmasked-secret", 2),
        *(
            (f"# Does it.\n# @param all boolean All\ntool_a() {{\n[[ $all == true ]]\n{line}\n}}", "misused-param", 5)
            for line in ("ls ${all:+-a}", '[ -n "$all" ]', "[[ $all ]]")
        ),
        ("# Does it.\ntool_a.b() { :; }", "client-name", 2),
        (f"# Does it.\ntool_{'a' * 56}() {{ :; }}", "client-name", 2),
        (f"# {'a' * 2049}\ntool_a() {{ :; }}", "client-description", 2),
        ('# Does it.\n# @input-schema {"type": "object", "anyOf": [{}]}\ntool_a() { :; }', "client-schema", 3),
        *(
            (schema(x=part), "client-schema", 3)
            for part in ({"type": "array"}, {"type": "array", "items": {"type": "array"}})
        ),
    ],
)
def test_a_declaration(write, script, rule, line):
    assert rules(write(script)) == [(rule, line)]


def test_a_setting_above_a_later_helper_is_sent_to_the_header(write):
    script = write("# Does it.\ntool_a() { get; }\n# @env PLACE\nget() { :; }")
    assert "fix: Move it into the header" in mcpsh("check", script).stdout


@pytest.mark.parametrize(
    "script",
    [
        HEAD + '  eval "$text" # mcpsh disable=evaluated-param\n}',
        HEAD + '  # mcpsh disable=other,evaluated-param\n  eval "$text"\n}',
        HEAD.replace("# Does it.", "# Does it.\n# mcpsh disable=evaluated-param") + '  eval "$text"\n}',
        "# mcpsh disable=evaluated-param\n" + HEAD + '  eval "$text"\n}',
    ],
)
def test_a_comment_silences_a_finding(write, script):
    assert rules(write(script)) == []
    assert rules(write(script.replace("evaluated-param", "another"))) != []


def test_schemas_that_clients_accept(write):
    assert (
        rules(write(schema(a={"type": ["string", "integer"]}, b={"enum": ["x"]}, c={"type": "array", "items": {}})))
        == []
    )


def test_all_findings_come_at_once_with_a_fix(write):
    script = write("# @parma x string\n# @param y string mx=1\ntool_a() { jq .; }\n")
    found = json.loads(mcpsh("check", script, "--json", status=1).stdout)
    assert [(each["line"], each["rule"]) for each in found] == [
        (1, "load"),
        (2, "load"),
        (3, "missing-description"),
        (3, "missing-requires"),
    ]
    assert all(each["fix"] and each["file"] == str(script) for each in found)


def test_exit_statuses(write, tmp_path):
    write("tool_a() { :; }")
    assert mcpsh("check", "tools.sh", cwd=tmp_path).stdout.startswith(
        "tools.sh:1: warning: a has no description [missing-description]\n  fix: "
    )
    mcpsh("check", tmp_path / "tools.sh", "--strict", status=1)
    mcpsh("check", write("fi"), status=1)
    mcpsh("check", tmp_path / "none.sh", status=2)


def test_shellcheck_less_the_variables_that_we_bind(write):
    needs.program("shellcheck")
    style = "local unused=$(ls | cat); unused=`date`; if [ $? = 0 ]; then echo '$a'; fi # mcpsh disable=masked-status"
    found = check.check_script(load(write(HEAD + f'  mcp_ask reply Q; echo "$reply $typo"\n  ls $text\n{style}\n}}\n')))
    assert [(finding.rule, finding.where.line) for finding in found] == [("SC2154", 9), ("SC2086", 10)]
    assert "typo" in found[0].cause
