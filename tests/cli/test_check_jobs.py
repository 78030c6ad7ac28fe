"""What `mcpsh check` says of `@background` and `@ask`."""

import pytest

from mcpsh.authoring import check
from tests.support import needs
from tests.support.commands import load


def tool(name, *tags, body=":"):
    return "\n# Does it.\n" + "".join(f"# @{tag}\n" for tag in tags) + f"tool_{name}() {{ {body}; }}\n"


def rules(script):
    return [finding.rule for finding in check.check_script(load(script))]


@pytest.mark.parametrize(
    ("header", "tags", "is_long"),
    [
        ("", ["timeout 61s"], True),
        ("", ["timeout 1m"], False),
        ("", ["timeout 2h", "background"], False),
        ("# @timeout 15m\n", [], False),
    ],
)
def test_a_long_timeout(write, header, tags, is_long):
    assert rules(write(f"# @server s\n{header}{tool('a', *tags)}")) == ["long-timeout"] * is_long


@pytest.mark.parametrize(
    ("seconds", "tags", "is_short"), [(50, [], True), (50, ["timeout 10s"], False), (600, [], False)]
)
def test_a_job_under_a_timeout_for_calls(write, seconds, tags, is_short):
    assert rules(write(f"# @timeout {seconds}\n{tool('a', 'background', *tags)}")) == ["short-job"] * is_short


@pytest.mark.parametrize(
    ("kind", "body", "found"),
    [
        ("string", 'echo "$who"', []),
        ("string", 'eval "$who"', ["evaluated-param"]),
        ("string enum=ann,bob", 'eval "$who"', []),
        ("integer", "echo $((who + 1))", []),
    ],
)
def test_an_answer_is_assigned_and_is_outside_text(write, kind, body, found):
    needs.program("shellcheck")
    assert rules(write(f"# @server s\n{tool('a', f'ask who {kind} Who?', body=body)}")) == found
