"""The rules of `mcpsh check` for misleading statuses, and for what happens before a question."""

import json
import subprocess

import pytest

from mcpsh.authoring import check
from tests.support import needs
from tests.support.commands import load, mcpsh


def tool(body, top=""):
    return f"{top}\n# Does it.\ntool_a() {{\n{body}\n}}\n"


def lines_of(rule, script):
    """The text of each line that the rule reports."""
    lines = script.read_text().split("\n")
    return [lines[each.where.line - 1] for each in check.check_script(load(script)) if each.rule == rule]


@pytest.fixture
def without_shellcheck(monkeypatch):
    monkeypatch.setattr(check.needs, "check_shellcheck", lambda *_: [])


def cases(found, fine):
    return [*((each, True) for each in found), *((each, False) for each in fine)]


@pytest.mark.parametrize(
    ("body", "is_found"),
    cases(
        [
            "local r=$(ls x); if [[ $? -ne 0 ]]; then return 1; fi", 'local r="$(ls x)"\n# why\n[ "$?" != 0 ] && return 1', "local r=`ls x`\nlocal status=$?",
            "export R=$(ls x); (($? == 0)) || return", "declare -r r=$(ls x); case $? in 0) ;; *) return 1 ;; esac", "readonly r=$(ls x); return $?",
            "local r=$(ls x) || return 1", "if local r=$(ls x); then :; fi", "if ! local r=$(ls x); then :; fi", "local -a r=($(ls x)); status=${?}",
            "ls x; echo listed; if [ $? -ne 0 ]; then :; fi", "ls x; local status; status=$?", "if true; then local r=$(ls x)\nif (( $? )); then :; fi; fi",
        ],
        [
            "local r; r=$(ls x); if [[ $? -ne 0 ]]; then return 1; fi", "local r=$(ls x); ls; echo $?", "ls x; local status=$?", "local r=$(ls x) status=$?",
            "local r=$(ls x); if ! ls; then echo $?; fi", "local r=$(ls x) || true", "local r=$(ls x); local s=$(ls; echo $?)", "ls; echo a >f; [ $? = 0 ]",
            "ls; echo a | grep b; [ $? = 0 ]", "ls; echo a; return $?", "declare -p r; [ $? = 0 ]", "if ls; then local r=$(ls); else echo $?; fi",
            "local r=$(ls x); trap 'echo $?' EXIT", "ls; printf -v r %d 1; [ $? = 0 ]", "local r=$(ls x); cat <(ls; echo $?)",
        ],
    ),
)  # fmt: skip
def test_a_masked_status(write, without_shellcheck, body, is_found):
    assert len(lines_of("masked-status", write(tool(body)))) == is_found


def test_a_masked_status_is_reported_once_with_or_without_shellcheck(write):
    needs.program("shellcheck")
    script = write(tool('local r=$(ls x)\nif [[ $? -ne 0 ]]; then return 1; fi\nlocal s=$(ls)\necho "$r$s"'))
    for env in ({}, {"PATH": "/nowhere"}):
        found = json.loads(mcpsh("check", script, "--json", "--bash", needs.program("bash"), env=env).stdout)
        assert [(each["line"], each["rule"]) for each in found] == [(4, "masked-status")]


@pytest.mark.parametrize(
    ("options", "body"),
    [
        *(
            ("-o pipefail", body)
            for body in (
                "many | head -3", "many | head -n 3 | sort", "many 2>&1 | head -c 9 >/dev/null", "if many | grep -q 7; then :; else return 1; fi",
                "many | grep -iq 7 || return", "many | grep -m1 7", "many | sed 3q", "many | sed -n '/7/{p;q;}'", "many | awk 'NR == 3 { exit }'",
                "x=$(many | head -1) || return", "many | head -1; return $?", "many | read -r x", "for i in 1; do many | head -1; done",
                'x=$(many); echo "$x" | grep --quiet 7', "! many | grep -q 7 && return 1; :", "case a in a) many | head -1 ;; b) ;; esac",
                "many | head -1; :", "many | head -3 || true", "{ many || true; } | head -3", "many | head -n -3", "many | tail -3", "many | grep -c 7",
                'echo "$(many | head -1)"', "local x=$(many | head -1)", "head -3 < <(many)", "many | sed 's/q/Q/;$q'", "many | awk 'END { exit 0 }'",
                "set +o pipefail; many | head -3", "echo a | grep -q a", "[[ -n $(many | head -1) ]]", "many | grep -v -- -q", "many | wc -l | head -1", "many | tail -1 | grep -q 5",
                'for i in $(many | head -1); do :; done', "many | while read -r x; do :; done",
            )
        ),
        *(("-euo pipefail", body) for body in ("many | head -1; :", 'x="a$(many | head -1)b"; :', "many | head -1 || :; :", 'echo "$(many | head -1)" b; :')),
        *(("-eu", body) for body in ("many | head -3", "set -o pipefail; many | head -3", "many | head -3; set -o pipefail", "set -o pipefail; first", "(set -o pipefail); many | head -3")),
    ],
)  # fmt: skip
def test_an_early_reader_is_reported_if_and_only_if_bash_fails_on_it(write, without_shellcheck, options, body):
    script = write(tool(body, f"set {options}\nmany() {{ seq 50000; }}\n") + "first() { many | head -1; }\n")
    fails = subprocess.run(["bash", "-c", 'source "$0"; tool_a', script], capture_output=True).returncode != 0
    found = lines_of("early-reader", script)
    assert (body in found or ("first" in body and bool(found))) == fails


def test_the_starter_lets_a_reader_stop_early(tmp_path):
    mcpsh("new", script := tmp_path / "tools.sh")
    added = tool("seq 500000 | head -1\nif seq 500000 | grep -q 7; then echo found; fi")
    script.write_text(script.read_text() + added)
    assert mcpsh("call", script, "a").stdout == "1\nfound\n"
    mcpsh("check", script, "--strict")


def test_no_example_or_page_turns_pipefail_on_for_a_whole_script():
    for file in (*needs.ROOT.glob("tools/*.sh"), *needs.ROOT.glob("docs/*.md")):
        assert not [line for line in file.read_text().split("\n") if line.startswith("set ") and "pipefail" in line]


ASK = "mcp_ask name Who?"


@pytest.mark.parametrize(
    ("body", "is_found"),
    cases(
        [
            *(f"{effect}\n{ASK}" for effect in ("echo a >>log", "date >f", "rm -f f", "sudo mv a b", "mkdir d", "sed -i s/a/b/ f", "ls | tee -a f", "ls | xargs rm", "save")),
            *(f"{effect}\n{ASK}" for effect in ("git -C d commit -m a", "curl -sX POST u", "x=$(curl -d a u)", "kubectl -n a delete pod b", 'sqlite3 db "INSERT INTO t VALUES (1)"')),
            "rm f\nask", "rm f\nmcp_request r roots/list {}", f"{ASK}\nrm f\nmcp_ask other What?", f"if ls; then rm f; fi\n{ASK}", f'curl -T "$TMPDIR/f" u\n{ASK}',
            'for f in *; do\nmcp_ask sure "Remove $f?"\nrm "$f"\ndone', f"cat <<EOF >f\na\nEOF\n{ASK}", f'cp "$TMPDIR/f" g\n{ASK}', f"(rm f; exit)\n{ASK}",
        ],
        [
            *(f"{line}\n{ASK}" for line in ("echo a", "echo a >&2", "ls >/dev/null 2>&1", "mkdir -p d", "git log --grep push", "git tag -l", "curl -fsS u", "kubectl get pods", "kill -0 1")),
            *(f"{line}\n{ASK}" for line in ('ls >"$MCP_CALL_TMPDIR/f"', 't=$(mktemp); ls >"$t"; cp f "$t"; rm "$t"', "mcp_log info a", "sed -n 1p f", "ls | tee /dev/stderr", "trap 'rm f' EXIT")),
            f"{ASK}\nrm f", "rm f", f"if ls; then rm f; else {ASK}; fi", f"if ls; then rm f; return; fi\n{ASK}", f"ls || {{ rm f; mcp_fail gone No.; }}\n{ASK}",
            f"case $1 in a) rm f ;; b) {ASK} ;; esac", f"while :; do {ASK}; if ls; then rm f; break; fi; done", "ask\nsave", f"if ls; then rm f; elif ls; then {ASK}; fi",
            f"kubectl apply --dry-run=client -f f\n{ASK}", f'sqlite3 db "SELECT 1"\n{ASK}',
        ],
    ),
)  # fmt: skip
def test_an_effect_before_a_question(write, without_shellcheck, body, is_found):
    script = write(tool(body) + f"save() {{ echo a >>f; }}\nask() {{ {ASK}; }}\n")
    assert len(lines_of("effect-before-ask", script)) == is_found


def test_such_an_effect_does_happen_twice(write, tmp_path):
    script = write(tool(f'echo a >>log\n{ASK}\necho "$name"'))
    assert lines_of("effect-before-ask", script) == ["echo a >>log"]
    mcpsh("call", script, "a", stdin="Ada\n", cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "a\na\n"
