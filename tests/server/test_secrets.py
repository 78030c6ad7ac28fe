"""Secrets stay out of results and logs, and no text forges a log line."""

import base64
import json
import os
import sys

import pytest

from tests.support import needs
from tests.support.commands import mcpsh
from tests.support.sandboxes import web_server
from tests.support.servers import KIT, SECRET, Stdio, accept


@pytest.mark.parametrize(
    ("tool", "code"),
    [
        ("run", 'printf "${KIT_SECRET:0:3}\\033[0m${KIT_SECRET:3}"'),
        ("run", 'mcp_attach <(echo "$KIT_SECRET"); mcp_link "https://a/$KIT_SECRET"'),
        ("run", 'mcp_fail x "$KIT_SECRET" --hint "$KIT_SECRET" --data "$KIT_SECRET=$KIT_SECRET"'),
        ("run", 'mcp_ask x "$KIT_SECRET"'),
        ("structured", 'echo \'{"count": 1, "names": ["\\u0068unter2-s3cret"]}\''),
        *(
            ("capped", f'printf %0{padding}d 0; for _ in {{1..50}}; do printf "$KIT_SECRET"; done')
            for padding in (1, 12)
        ),
    ],
)
def test_secrets_are_masked(kit, tool, code):
    said = json.dumps(kit.run(code, tool))
    assert "***" in said and "hunter" not in said and "s3cret" not in said


def test_log_lines_cannot_be_forged_and_hold_arguments_only_at_debug(tmp_path):
    code = "code=mcp_log error $'a\\n2026-01-01T00:00:00.000Z ERROR forged\\r'; echo $'b\\nc' >&2; false # argument"
    logs = {}
    for level in ("info", "debug"):
        mcpsh("call", KIT, "hidden", code, "--log-level", level, "--log-file", tmp_path / level, status=1)
        logs[level] = (tmp_path / level).read_text()
    assert [line.split()[1:3] for line in logs["info"].splitlines()] == [
        ["INFO", "script"],
        ["ERROR", "mcp_log"],
        ["INFO", "call"],
    ]
    assert "argument" in logs["debug"] and "argument" not in logs["info"]


@pytest.mark.parametrize(
    "code",
    [
        f"{sys.executable} -c 'import os, urllib.parse; print(urllib.parse.quote(os.environ[\"KIT_SECRET\"]))'",
        'echo "${KIT_SECRET//\\//\\\\/}"',
        'printf %q "$KIT_SECRET"',
    ],
)
def test_a_secret_as_real_programs_spell_it(code):
    with Stdio(KIT, "--log-level", "debug", env={"KIT_SECRET": "fake/K7+bPx=k y"}) as server:
        result = server.run(f"{code} | tee /dev/stderr; false")
        assert result.texts == ["***", "***"] and server.record_of(result)["stderr"] == "***"


def test_a_secret_that_a_client_sends_is_not_repeated(kit):
    replies = [kit.call("book", numTickets=SECRET), kit.error("tools/call", name=SECRET)]
    assert SECRET not in json.dumps([replies, kit.record_of(replies[0]), kit.logged(outcome="unknown_tool")])


OBTAINING = """
# @env LATER? secret  Set by a call

mcp_secret top-level-value
echo top-level-value 'Authorization: Bearer undeclared'

# @param code string
tool_run() { eval "$code"; }

# @param code string
# @progress lines
tool_lines() { eval "$code"; }

# @param user     string
# @param password string max=200 secret  Theirs
# @param pin?     integer secret
# @confirm Sign {user} in with {password} and {pin}?
tool_sign_in() { echo "$user $password $pin ${#password} $1"; printf %s "$user:$password" | base64 >&2; false; }
"""


@pytest.fixture(scope="module", params=["program", "model"])
def obtaining(request, tmp_path_factory, bash):
    folder = tmp_path_factory.mktemp("obtaining")
    (folder / "tools.sh").write_text(OBTAINING)
    flags = ["--audience", request.param, "--bash", bash, "--log-level", "debug", "--audit-log", folder / "audit"]
    with Stdio(folder / "tools.sh", *flags) as server:
        server.audit = folder / "audit"
        yield server


def all_said(server, result):
    """A failed call's result, with the logs up to its end."""
    server.record_of(result)
    return json.dumps([result, server.log(), server.notifications("notifications/progress")]) + server.audit.read_text()


@pytest.mark.parametrize(
    "obtain",
    [
        'value=$(cat "$file"); mcp_secret other-value "$value"',
        'value=$(set -x; value=$(<"$file"); mcp_secret "$value"; echo "$value")',
        'LATER=$(cat "$file"); value=$LATER',
        'local LATER; read -r LATER <"$file"; value=$LATER; unset LATER',
        'value=$(LATER=$(cat "$file"); echo "$LATER")',
    ],
)
def test_a_value_that_a_call_obtains_is_masked_from_then_on(obtaining, obtain, write):
    value = os.urandom(12).hex()
    file = write(value, "token")
    code = f'file={file}; {obtain}; echo "<$value>"; seq 300; mcp_log error "$value"; echo "$value" >&2; exit 1'
    result = obtaining.result("tools/call", name="lines", arguments={"code": code}, _meta={"progressToken": 1})
    assert "<***>" in result.texts[0] and value not in all_said(obtaining, result)
    assert obtaining.run(f"cat {file}").text == "***"


def test_progress_does_not_show_a_secret_in_wrapped_lines(obtaining):
    code = "{ head -c 51 /dev/zero; printf top-level-value; } | base64; echo done"
    obtaining.result("tools/call", name="lines", arguments={"code": code}, _meta={"progressToken": 2})
    assert [each["message"] for each in obtaining.notifications("notifications/progress")] == ["***", "done"]


def test_watching_a_secret_setting_leaves_the_shell_as_it_was(write, bash):
    code = 'LATER=x1y2z3 && echo last; echo "$_"; false; echo "$?"; (exit 3) | true; echo "${PIPESTATUS[*]}"'
    code += '; echo "$LATER"; trap "echo returned" RETURN; renew; echo "$LATER"'
    script = write(f"# @env LATER? secret\n\nrenew() {{ LATER=a4b5c6; }}\ntool_run() {{ {code}; }}")
    assert mcpsh("call", script, "run", "--bash", bash).stdout == "last\nlast\n1\n3 0\n***\n***\nreturned\n"


def test_calls_are_not_slowed_for_a_secret_that_only_the_top_level_sets(write):
    script = write("# @env KEY? secret\n\nexport KEY=${KEY:-a1b2c3}\ntool_run() { trap -p DEBUG; echo $KEY; }")
    assert mcpsh("call", script, "run").stdout == "***\n"


@pytest.mark.parametrize("ending", ["", "exit 1"])
def test_top_level_code_does_not_show_a_secret_in_wrapped_lines(write, ending):
    code = "{ head -c 48 /dev/zero; printf %s $KEY; } | base64 | fold -w 76"
    script = write(f"# @env KEY secret default=a-secret-of-some-length\n\ntool_run() {{ :; }}\n{code}\n{ending}")
    said = mcpsh("call", script, "run", "--log-level", "info", status=2 * bool(ending)).stderr
    assert "***" in said and base64.b64encode(b"a-secr").decode() not in said


def test_top_level_code_can_name_a_secret(obtaining):
    assert obtaining.logged(message="script")["text"] == "*** Authorization: Bearer ***"


def test_a_secret_argument_shows_nowhere_and_masks_only_its_own_call(obtaining):
    asked = []

    def confirm(question):
        asked.append(question["params"]["message"])
        return accept(confirm=True)

    arguments = {"user": "ada", "password": 'open "sesame"', "pin": 975319}
    result = obtaining.converse(confirm, name="sign_in", arguments=arguments)
    assert asked == ["Sign ada in with *** and ***?"] and "ada *** *** 13" in result.texts[0]
    too_long, misnamed = (obtaining.call("sign_in", user="a", **{name: "sesame" * 50}) for name in ("password", "pass"))
    said = "".join(all_said(obtaining, each) for each in (result, too_long, misnamed))
    assert "sesame" not in said and "975319" not in said and base64.b64encode(b"ada:open").decode()[:10] not in said
    assert obtaining.run("echo $((975318 + 1))").text == "975319"


@pytest.mark.parametrize("tool", ["run", "merged"])
def test_a_verbose_curl_gives_nothing_away(kit, model, tool):
    needs.program("curl")
    with web_server() as site:
        curl = f"curl -sv --noproxy '*' http://127.0.0.1:{site.server_port}"
        code = f"""{curl} -u "bot:$KIT_SECRET" -H "X-Copy: $(printf "bot:$KIT_SECRET" | base64)"
                   {curl} -H "Authorization: Bearer never-$((6 * 7))"; false"""
        for server in (kit, model):
            result = server.run(code, tool)
            said = json.dumps([result, server.record_of(result)])
            assert "Bearer ***" in said and "X-Copy: ***" in said and "never-42" not in said and "Ym90Omh1" not in said
