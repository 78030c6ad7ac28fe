"""The fixes that `mcpsh check` gives work: each is applied, and the tool is called."""

import re

import pytest

from mcpsh.authoring import check
from tests.support.commands import load, mcpsh


def findings(script):
    return [finding for finding in check.check_script(load(script)) if not finding.rule.startswith("SC")]


def tool(line, header="", tags=""):
    return f"# @server s\n{header}\n\n# Does it.\n{tags}tool_a() {{\n  {line}\n}}\n"


@pytest.mark.parametrize(
    ("line", "tag"),
    [
        ('echo "${REGION:-eu}"', "REGION?"),
        (': "${REGION:=eu}"; echo "$REGION"', "REGION?"),
        ('echo "eu${REGION:+-$REGION}"', "REGION?"),
        ('if [[ -n $REGION ]]; then echo "$REGION"; else echo eu; fi', "REGION?"),
        ('echo "${REGION-eu}"', "REGION?"),
        ('echo "${API_TOKEN:-eu}"', "API_TOKEN? secret"),
    ],
)
def test_a_setting_with_a_fallback_stays_optional(write, line, tag):
    (finding,) = findings(write(tool(line)))
    assert finding.rule == "missing-env" and f"`# @env {tag}`" in finding.fix
    if "with a colon" in finding.fix:
        line = line.replace("-", ":-")
    script = write(tool(line, f"# @env {tag}"))
    assert findings(script) == [] and mcpsh("call", script, "a").stdout == "eu\n"


@pytest.mark.parametrize("line", ['echo "$REGION"', 'echo "${REGION:?}"'])
def test_any_other_is_required(write, line):
    assert [finding.fix for finding in findings(write(tool(line)))] == ["Add `# @env REGION` to the header."]


@pytest.mark.parametrize(
    "line",
    [
        *(f"if {probe} absent >/dev/null 2>&1; then absent; else echo ok; fi" for probe in ("command -v", "type", "type -P", "hash", "which", "have")),
        "command -v absent >/dev/null && absent; echo ok",
        '[[ -x $(command -v absent) ]] || { echo ok; return; }; absent',
        'for each in absent other; do have "$each" || { echo ok; return; }; done; absent | other',
        "if have ls; then echo ok; else absent; fi",
        "case $(uname) in Plan9) absent ;; *) echo ok ;; esac",
        "absent 2>/dev/null || expr ok",
    ],
)  # fmt: skip
def test_a_program_that_the_code_can_do_without(write, line):
    script = write(tool(line) + 'have() { command -v "$1" >/dev/null; }\nunused() { also-absent "$UNUSED"; }')
    assert findings(script) == [] and mcpsh("call", script, "a").stdout == "ok\n"


@pytest.mark.parametrize("line", ["absent || return 1", "absent || mcp_fail gone No.", "command -v other; absent"])
def test_one_that_it_cannot(write, line):
    assert [finding.fix for finding in findings(write(tool(line)))] == ["Add `# @requires absent`."]


@pytest.mark.parametrize("options", ["", "set -euo pipefail"])
@pytest.mark.parametrize("command", ["cat missing", "wc -l <missing", "read_it"])
def test_a_swallowed_failure(write, options, command):
    def script(line):
        return write(tool(line, options, "# @returns x string X\n") + "read_it() { cat missing; }")

    swallowing = script(f'mcp_set x "$({command})$(echo)"')
    (finding,) = findings(swallowing)
    assert (finding.rule, finding.severity) == ("swallowed-failure", "warning")
    mcpsh("call", swallowing, "a")
    mended = script(re.search("`(.*)`", finding.fix)[1].replace("…", command) + '; mcp_set x "$value"')
    assert findings(mended) == []
    mcpsh("call", mended, "a", status=1)


@pytest.mark.parametrize(
    ("line", "is_swallowed"),
    [
        *((line, True) for line in ('mcp_message user "See: $(cat f) $(date)"', 'mcp_link "`cat f`" "`cat g`"', 'mcp_set x "$(<f)" "$(<g)"', "mcp_set x $(($(cat f) + $(cat g)))")),
        *((line, True) for line in ("mcp_rows x < <(ls)", "mcp_attach <(ls)", 'mcp_set x "$(ls | wc -l)"', 'mcp_set x "$(date -d "$1") $(date)"')),
        *((line, False) for line in ('mcp_message user "See: $(cat f)"', 'mcp_attach "$(ls)"', 'mcp_set x "$(<f)"', 'mcp_rows x <<<"$(ls)"', "ls | mcp_rows x")),
        *((line, False) for line in ('mcp_set x "$(date) $(cat f)"', 'set -o pipefail; mcp_set x "$(ls | wc -l)"', 'mcp_set x "$(echo a | jq .)"')),
        *((line, False) for line in ('mcp_set x "$(date +%s)" "$(ls)"', 'mcp_set x "$(grep -c a f || true)" "$(ls)"', 'mcp_set x "$(echo "$1" | tr a b)" "$(ls)"', 'mcp_set x "$(wc -c <<<"$1")" "$(ls)"')),
        *((line, False) for line in ('mcp_set x "$(shout a)" "$(ls)"', 'mcp_set x "$(ls || mcp_fail gone No.)" "$(ls)"', "mcp_set x $((1 + 2))", 'mcp_log info "$(ls)"')),
        *((line, False) for line in ("set -o pipefail; ls | mcp_rows x", "echo a | mcp_rows x", 'mcp_set x "$(if [[ -f f ]]; then echo a; else echo b; fi)" "$(ls)"')),
    ],
)  # fmt: skip
def test_which_commands_can_fail(write, line, is_swallowed):
    rules = [finding.rule for finding in findings(write(tool(line) + 'shout() { echo "$1!"; }'))]
    assert rules.count("swallowed-failure") == is_swallowed
