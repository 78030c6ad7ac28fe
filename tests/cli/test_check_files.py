"""Which code `mcpsh check` reads: what it cannot parse, libraries, and several scripts at once."""

import json

import pytest

from mcpsh.authoring import check
from mcpsh.script import syntax
from tests.support import needs
from tests.support.commands import load, mcpsh

EVALS = '# Does it.\n# @param text string Text\ntool_a() {\n  eval "$text"\n}\n'
SOUND = "# Does it.\ntool_b() { :; }\n"
UNPARSABLE = '[ "$1" "$2" ] || x=`echo a | sed s/.$//`'
MESSY = (
    'greet() {\n  sqlite3 $1 "$DATABASE" >/tmp/x.$$\n}\nrun() {\n  eval "$1"\n}\nunused() {\n  psql $1 "$OTHER"\n}\n'
)


def rules(script):
    found = check.check_script(load(script))
    return [(finding.rule, finding.where.line) for finding in found if not finding.rule.startswith("SC")]


def rows(*words, **options):
    found = json.loads(mcpsh("check", *words, "--json", **options).stdout)
    return [(each["file"].rpartition("/")[2], each["line"], each["rule"]) for each in found]


@pytest.mark.parametrize(
    "line",
    [
        "[[ $1 == @(x|_*|[0-9]*) ]]",
        '[[ é$1 == !(é|+(a|b)) && $1 != "$2"\\?* ]]',
        'cat >/dev/null 2>&1 <<<"$1"',
        "for each do :; done",
        "echo $((10#$1 * (2 + 1))) ${1:$x}",
        "exec 3<>file",
    ],
)
def test_what_the_grammar_alone_rejects(write, line):
    code = f"helper() {{ {line}; }}\n{EVALS}"
    tree = syntax.parse(code)
    assert not tree.has_error and syntax.text_of(tree) == code
    assert rules(write(code)) == [("evaluated-param", 5)]


@pytest.mark.parametrize(
    "above",
    [f"helper() {{\n  {UNPARSABLE}\n}}", f"if false; then\n  {UNPARSABLE}\nfi", f"\nhelper() {{ {UNPARSABLE}; }}\n"],
)
def test_what_cannot_be_parsed_is_reported_and_hides_nothing_else(write, above):
    assert rules(write(f"{above}\n{EVALS}")) == [("unparsed", 2), ("evaluated-param", 7)]


def test_a_function_that_is_parsed_only_in_part(write):
    script = write(EVALS.replace("\n}", f"\n  {UNPARSABLE}\n}}"))
    assert rules(script) == [("evaluated-param", 4), ("unparsed", 5)]


def test_a_function_that_eval_made(write):
    assert ("unparsed", 1) in rules(write("eval 'tool_a() { :; }'"))


def test_code_too_deep_to_follow(write):
    chain = "".join(f"f{number}() {{ f{number + 1}; }}\n" for number in range(300))
    assert rules(write(f"# Does it.\ntool_a() {{ f0; }}\n{chain}f300() {{ :; }}")) == [("unparsed", 2)]


def sourcing(file):
    return f'source "$MCP_SCRIPT_DIR/{file}"\n' + EVALS.replace('eval "$text"', 'greet Ann\n  run "$text"')


@pytest.mark.parametrize("folder", ["node_modules/x", "vendor", ".nvm", "../project"])
def test_a_library_is_blamed_only_where_it_is_handed_text(write, folder):
    write("", "project/.git")
    write(MESSY, f"mine/{folder}/lib.sh")
    assert rows(write(sourcing(f"{folder}/lib.sh"), "mine/tools.sh"), status=1) == [("tools.sh", 6, "evaluated-param")]


@pytest.mark.parametrize("file", ["lib.sh", "lib/lib.sh", "../shared/lib.sh"])
def test_of_the_authors_other_files_only_what_is_reached(write, file):
    needs.program("shellcheck")
    write(MESSY, f"mine/{file}")
    assert rows(write(sourcing(file), "mine/tools.sh"), status=1) == [
        *(("lib.sh", 2, rule) for rule in ("SC2086", "missing-env", "missing-requires", "pid-in-path")),
        ("lib.sh", 5, "evaluated-param"),
    ]


@pytest.mark.parametrize("call", ["trap 'do_it now' EXIT", "time do_it", '"do_$1"'])
def test_a_function_that_is_reached_indirectly(write, call):
    assert rules(write(f"# Does it.\ntool_a() {{ {call}; }}\ndo_it() {{ sqlite3; }}")) == [("missing-requires", 3)]


def test_repeats_are_grouped_for_people(write):
    script = write(EVALS.replace("\n}", '\n  eval "$text"\n  eval "$text"\n}'))
    said = mcpsh("check", script, status=1).stdout
    assert said.count("[evaluated-param]") == 1 and "also on line(s) 5, 6\n" in said and "3 error(s)" in said
    assert [line for _, line, _ in rows(script, status=1)] == [4, 5, 6]


@pytest.mark.parametrize("in_toml", [False, True])
@pytest.mark.parametrize(
    ("other", "finding"),
    [
        ("tool_b() { :; }", ("two.sh", 1, "missing-description")),
        (SOUND.replace("_b", "_a"), ("two.sh", 2, "load")),
        (SOUND + "fi", ("two.sh", 3, "load")),
    ],
    ids=["findings in each", "a shared name", "one that does not load"],
)
def test_several_scripts(write, in_toml, other, finding):
    scripts = [write(EVALS, "one.sh"), write(other, "two.sh")]
    toml = write('[[scripts]]\npath = "one.sh"\n[[scripts]]\npath = "two.sh"', "server.toml")
    assert sorted(rows(*[toml] if in_toml else scripts, status=1)) == [("one.sh", 4, "evaluated-param"), finding]


def test_a_prefix_keeps_names_apart(write):
    write(SOUND)
    assert rows(write('[[scripts]]\npath = "tools.sh"\n[[scripts]]\npath = "tools.sh"\nprefix = "x_"', "s.toml")) == []


def test_a_missing_setting_is_a_remark_and_no_finding(write):
    script = write(f"# @env API_URL_BASE default=x\n# @env API_URL\n\n{SOUND}")
    assert "tools.sh:2: the setting API_URL is missing here" in mcpsh("check", script, "--strict").stderr


def test_a_relative_program_is_looked_for_where_calls_run(write, tmp_path):
    write("#!/bin/sh\n", "work/bin/helper").chmod(0o755)
    script = write(f"# @requires ./bin/helper\n\n{SOUND}")
    assert mcpsh("check", script, "--cwd", tmp_path / "work", cwd=tmp_path).stderr == ""
    assert "tools.sh:1: the program ./bin/helper is missing here" in mcpsh("check", script, cwd=tmp_path).stderr


def test_a_config_file_may_name_what_only_the_real_server_has(write, tmp_path):
    write(SOUND)
    toml = write('env-file = ".env"\ncwd = "app"\nlog-file = "logs/a"\n[[scripts]]\npath = "tools.sh"', "s.toml")
    assert mcpsh("check", toml, "--strict").stderr.count("is not here") == 3
    assert "not a folder that exists" in mcpsh("list", toml, status=2).stderr
    mcpsh("check", tmp_path / "tools.sh", "--env-file", tmp_path / ".env", status=2)


def test_the_log_file_is_written(write, tmp_path):
    mcpsh("check", write(f"echo starting\n{SOUND}"), "--log-file", tmp_path / "log")
    assert "starting" in (tmp_path / "log").read_text()


def test_shellcheck_reads_a_long_sourced_file_too(write):
    needs.program("shellcheck")
    write(":\n" * 600 + "safe=1; ls $safe\ncd /tmp", "lib.sh")
    assert rows(write(f'source "$MCP_SCRIPT_DIR/lib.sh"\n{SOUND}')) == [("lib.sh", 602, "SC2164")]
