"""The tags for wrapping a program: flag=, @ok-status and @progress lines."""

import pytest

from tests.support.commands import load, mcpsh
from tests.support.servers import Stdio

SCRIPT = """# @env PIN default=pin-4711 secret

# @param keep?  integer flag=-k
# @param all?   boolean flag=--all
# @param sort   string default=name flag=--sort=
# @param skip?  string[] flag=-x
# @param other? string
tool_argv() { printf '[%s]' "${MCP_ARGV[@]}"; }

# @param cache?   boolean off-flag=--no-cache
# @param colour?  boolean flag=--colour off-flag=--plain
# @param regions? string[] flag=--regions items=list
# @param tags?    string[] flag=--tags= items=comma
# @param ports?   integer[] flag=-p items=repeat
tool_styles() { printf '[%s]' "${MCP_ARGV[@]}"; }

# @param code string
# @ok-status 1, 3 as for grep
tool_run() { eval "$code"; }

# @param code string
# @progress lines
# @stderr merge
tool_lines() { eval "$code"; }
"""


@pytest.fixture(scope="module")
def server(bash, tmp_path_factory):
    script = tmp_path_factory.mktemp("wrapping") / "tools.sh"
    script.write_text(SCRIPT)
    with Stdio(script, "--bash", bash) as server:
        yield server


@pytest.mark.parametrize(
    ("arguments", "argv"),
    [
        ({"all": False, "other": "x", "skip": []}, "[--sort=name]"),
        (
            {"skip": ["a b", "", "$(x)"], "sort": "*", "all": True, "keep": 0},
            "[-k][0][--all][--sort=*][-x][a b][-x][][-x][$(x)]",
        ),
    ],
)
def test_flags_are_collected_in_order(server, arguments, argv):
    assert server.call("argv", **arguments).text == argv


@pytest.mark.parametrize(
    ("arguments", "argv"),
    [
        ({"cache": False, "colour": False}, "[--no-cache][--plain]"),
        ({"cache": True, "colour": True, "regions": [], "tags": []}, "[--colour]"),
        (
            {"regions": ["a", "b c"], "tags": ["x", "-y"], "ports": [1, 2]},
            "[--regions][a][b c][--tags=x,-y][-p][1][-p][2]",
        ),
    ],
)
def test_off_flags_and_the_styles_of_an_array(server, arguments, argv):
    assert server.call("styles", **arguments).text == argv


def test_an_item_that_the_program_would_misread_is_refused(server):
    result = server.call("styles", regions=["a", "--force"], tags=["x,y"])
    assert result.code == "invalid_input" and "regions[1]: " in result.texts[0] and "tags[0]: " in result.texts[0]


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("grep x /dev/null", None),
        ("exit 3", None),
        ("exit 2", "tool_error"),
        ("cd /nowhere", "internal_error"),
        ("mcp_fail no No.", "no"),
    ],
)
def test_more_statuses_are_a_success_but_no_crash_is(server, code, outcome):
    result = server.run(code)
    assert (result.code if result["isError"] else None) == outcome


def progress_of(server, code):
    result = server.result("tools/call", name="lines", arguments={"code": code}, _meta={"progressToken": 1})
    return result, [(each["progress"], each["message"]) for each in server.notifications("notifications/progress")]


def test_each_line_is_progress(server):
    result, sent = progress_of(server, "printf 'one\\n\\n5%%\\r9%%\\n'; no_such_program; printf '\\033[1m%s' $PIN")
    assert sent == [(1, "one"), (2, "5%"), (3, "9%"), (4, "***")] and result.text == "one\n\n5%\r9%\n***"


def test_a_line_is_reported_while_the_tool_runs_and_a_flood_is_thinned(server, tmp_path):
    code = f"echo began; until [ -e {tmp_path}/go ]; do sleep 0.02; done; seq 100000"
    id = server.start("tools/call", name="lines", arguments={"code": code}, _meta={"progressToken": 1})
    assert server.notification("notifications/progress")["message"] == "began"
    (tmp_path / "go").touch()
    server.finish(id)
    sent = server.notifications("notifications/progress")
    assert len(sent) < 1000 and (sent[-1]["progress"], sent[-1]["message"]) == (100_001, "100000")


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ("@ok-staus 1", "Write @ok-status."),
        ("@ok-status one", "not a list of exit statuses"),
        ("@ok-status 1-3", "not a list of exit statuses"),
        ("@progess lines", "Write @progress."),
        ("@progress 50%", "not a mode"),
        ("@aks x string Which?", "Write @ask."),
        ("@ask x", "is not a question"),
        ("@backgroud", "Write @background."),
        ("@background soon", "not a mode"),
        ("@icon 🚀", "cannot read the icon"),
        ("@icon tools.sh", "no image"),
        ("@icon http://a.example/b.png", "https"),
        ("@website https://a.example", "Put it in the header."),
    ],
)
def test_a_wrong_use_of_these_tags_stops_the_load(write, tag, said):
    script = write(f"# Does it.\n# {tag}\n# @readonly\ntool_a() {{ :; }}")
    refusal = mcpsh("list", script, status=2).stderr
    assert "tools.sh:2: " in refusal and said in refusal and "\n  fix: " in refusal
    assert "[load]" in mcpsh("check", script, status=1).stdout


def test_words_that_are_only_like_a_key_or_a_header_keep_their_meaning(write):
    header = "# A server.\n# @timeout 5\n\n"
    spec = load(write(f"{header}# @param x string flags=a,b are allowed\ntool_a() {{ :; }}")).spec
    assert spec.header.limits.timeout == 5
    assert spec.tools["a"].params[0].schema["description"] == "flags=a,b are allowed"
    spec = load(write("# Does it.\n# @title Mine\n\ntool_a() { :; }")).spec
    assert (spec.header.title, spec.tools["a"].title) == (None, "Mine")
