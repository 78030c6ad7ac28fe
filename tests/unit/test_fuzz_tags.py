"""Any words after a tag, and any rows for a result, are understood or refused with a cause and a fix."""

import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from mcpsh.base import jsontext
from mcpsh.base.errors import Location, ParseError, ScriptError
from mcpsh.calls import arguments
from mcpsh.calls.helpers import handle_helper
from mcpsh.config import kinds
from mcpsh.sandbox import policy
from mcpsh.schema.fields import tidy_result
from mcpsh.script import guards, reader
from mcpsh.script.scanner import SourceFile
from mcpsh.shell.request import HelperMessage
from tests.support.commands import run_without_bash
from tests.support.strategies import VALUES, soup

SCRIPT = Path("/no-such-folder/tools.sh")


def tool_under(*tags):
    """None if the tags are refused."""
    lines = ["# Tools.", "", *(f"# {tag}".replace("\n", "\n#   ") for tag in tags), "tool_a() { :; }"]
    source = SourceFile(SCRIPT, "\n".join(lines))
    sources, functions = {SCRIPT: source}, {"tool_a": Location(SCRIPT, len(source.lines))}
    spec = reader.read_spec(sources, functions, ())
    assert all(problem.cause and problem.fix for problem in spec.errors)
    return None if spec.errors else spec.tools["a"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "a b").mkdir()
    return folder


GRANT = st.builds(
    "{}{}".format,
    st.sampled_from(["read=", "write=", "net=", "unix", "signals", "on", ""]),
    soup(".", "..", "'a b'", "$A", "${A}", "$B", "~", "*", "*.", "a.b", ":", "80", most=2),
)


@given(st.lists(GRANT, max_size=3).map(" ".join))
@example("read=~\0")
def test_a_policy_that_is_understood_says_the_same_when_written_out(folder, words):
    try:
        found = policy.parse(words, {"A": "a b"}, folder).resolved(policy.real)
    except ParseError as error:
        assert error.cause and error.fix
    else:
        again = policy.parse(" ".join(found.words()), {}, folder).resolved(policy.real)
        assert list(again.words()) == list(found.words()) == list(found.within(found).words())


LINES = soup("#", "# ", "@sandbox", "@sandbx", " net=*", "\n", "\n\n", "tool_a() { :; }", "source ", "a.sh", "x='")


@given(LINES, LINES)
@example(f"source {'x' * 300}.sh", "")
def test_a_sandbox_tag_is_applied_or_refused_whatever_is_around_it(before, after):
    try:
        tags = guards.sandbox_tags(SourceFile(SCRIPT, f"{before}\n# @sandbox\n{after}"))
    except ScriptError as error:
        assert "\n  fix: " in str(error)
    else:
        is_in_a_string = bool({*before} & {*"'\"`\\$<[("})
        is_a_functions = re.match(r"(?:#.*\n)*\s*(?:#.*\n\s*)*\S*tool_a\(\)", after)  # the load applies or refuses that
        assert before.count("\n") + 2 in [tag.where.line for tag in tags] or is_in_a_string or is_a_functions


@given(soup("db:read", "a", " ", ",", "(", " #", "@scope", "@scopes ", ":"))
def test_a_scope_tag_guards_its_tool_or_is_refused(words):
    if tool := tool_under(f"@scope {words}"):
        assert tool.scopes and all(kinds.is_scope(scope) and scope in words for scope in tool.scopes)


TYPES = st.sampled_from(["string", "integer", "number", "boolean", "object", "string[]", "integer[]", "object[]"])
KEYS = st.just("") | st.builds(
    "{}={}".format,
    st.sampled_from(["min", "max", "default", "enum", "pattern", "format"]),
    soup("1", "a", ",", "[]", "{}", "date", "(", most=2),
)
STEPS = st.sampled_from(["a", "b", "a[]", "b[]", "a?", "b?[]", "items", "properties"])
FIELDS = st.lists(STEPS, min_size=1, max_size=3).map(".".join) | soup("a", "a.", "[]", "?", ".", "1", most=4)


@given(st.lists(st.builds("@returns {} {} {}".format, FIELDS, TYPES, KEYS), min_size=1, max_size=4), VALUES)
@example([f"@returns {'a.' * 2000}a string"], None)
def test_returns_tags_give_a_sound_schema_or_are_refused(tags, value):
    if tool := tool_under(*tags):
        schema = tool.output.written
        Draft202012Validator.check_schema(schema, format_checker=None)
        once = tidy_result(value, schema)
        assert tidy_result(once, schema) == once
        assert all(error.message for error in tool.output.errors(once))


COLUMNS = st.builds(
    "@returns rows[].{} {}".format, st.sampled_from(["a", "b?", "c.a", "c?.b", "d[].a"]), TYPES
) | st.builds("@returns rows {}".format, TYPES)
TABLES = soup(*',,\t\t\n\n"ab1{}[]:', "c.a", "c", "true", "null", "1.0", '{"a":1}', '"\\ud800"', "\r\n", most=12)


@given(
    st.lists(COLUMNS, min_size=1, max_size=3, unique=True),
    st.sampled_from([[], [b"--csv"], [b"--json"], [b"--header"], [b"--csv", b"--header"]]),
    TABLES | VALUES.map(jsontext.compact),
)
def test_any_rows_are_read_or_blamed_on_their_author(tags, flags, content):
    if tool := tool_under(*tags):
        schema = tool.output.written
        run = run_without_bash(tool)
        handle_helper(run, HelperMessage("mcp_rows", "tools.sh", 1, [b"rows", *flags], content.encode()))
        run.read_rows()
        if not (run.misuse or run.output_fault or run.has_too_many_rows):
            value = tidy_result(run.fields, schema)
            assert isinstance(value["rows"], list) and jsontext.parse(jsontext.compact_ascii(value)) == value
            assert all(error.message for error in tool.output.errors(value))


@given(soup("-x", "--name", "=", "--name=", " ", "'-a b'", most=3), st.lists(soup("-", "a", "$(x)"), max_size=3))
def test_a_flag_gives_each_value_a_word_of_its_own(flag, values):
    values = [value.replace("\0", "") for value in values]
    if (tool := tool_under(f"@param a string[] flag={flag}")) and (option := tool.params[0].flag):
        words = arguments.bind(tool, {"a": values}).variables["MCP_ARGV"]
        is_joined = option.endswith("=")
        assert words == [word for value in values for word in ([option + value] if is_joined else [option, value])]
