"""What a model gets that a program does not, and who counts as which."""

import base64
import json

import pytest

from tests.support.commands import listed, mcpsh
from tests.support.servers import KIT, STATELESS, Stdio

PNG = r"\211PNG\r\n\032\n"


def names(server):
    return [tool["name"] for tool in server.result("tools/list")["tools"]]


@pytest.mark.parametrize(
    ("client", "flags", "is_model"),
    [
        ("opencode", [], True),
        ("my-program", [], False),
        ("opencode", ["--audience", "program"], False),
        ("my-program", ["--audience", "model"], True),
    ],
)
def test_the_audience_goes_by_the_clients_name_or_the_flag(transport, revision, client, flags, is_model):
    with transport(KIT, *flags, revision=revision, client=client) as server:
        assert ("mcpsh_read" in names(server)) == is_model
        assert server.run("echo checked; return 2").texts == ["checked" + "\nrun failed with exit status 2." * is_model]
        lists = {
            "prompts": "prompts/list",
            "resources": "resources/list",
            "resourceTemplates": "resources/templates/list",
        }
        for key, method in lists.items():
            assert server.result(method)[key] == [] if is_model else server.error(method)["code"] == -32601
        assert is_model or server.error("tools/call", name="mcpsh_read", arguments={"id": "x"})["code"] == -32602


def test_a_program_gets_none_of_the_fitting(kit):
    assert kit.run("printf 'a\\rb\\r\\n'").text == "a\rb\r"
    assert kit.run("echo said >&2").texts == [""]
    assert kit.run("mcp_attach /dev/null --mime image/png")["content"][0]["type"] == "image"
    long = kit.run("seq 100000")
    assert len(long.text) == 588894 and "mcpsh/output" not in long["_meta"]
    assert "description" not in listed(KIT)["tools"][-3]["inputSchema"]["properties"]["numTickets"]
    assert mcpsh("call", KIT, "run", "code=:").stdout == ""


def test_install_chooses_the_model():
    assert '"--audience",\n        "model"' in mcpsh("install", KIT, "--client", "cursor", "--print").stdout


@pytest.mark.parametrize(
    ("tool", "code", "first"),
    [
        ("run", "echo out; echo err >&2; return 2", "out\nerr\nrun failed with exit status 2."),
        ("run", "return 7", "run failed with exit status 7."),
        ("run", "echo ' '; false", "run failed with exit status 1."),
        ("hidden", "echo out; echo err >&2; false", "out\nhidden failed with exit status 1."),
        ("run", "printf '\\rframe %d' {1..2000} >&2; printf '\\nError: full\\n' >&2; false", "frame 2000\nError: full\nrun failed with exit status 1."),
        ("run", "mcp_fail stale_state 'Three were moved.'", "Three were moved.\nrun failed: stale_state."),
        ("run", "echo so far; no_such_program", "so far\nrun failed because of a fault in the server. The request was fine; tell the user if this keeps failing."),
    ],
)  # fmt: skip
def test_a_failures_first_block_is_complete(model, tool, code, first):
    result = model.run(code, tool)
    assert result.texts[0] == first and len(result.texts) == (1 if result.code == "tool_error" else 2)


def test_a_timeout_shows_both_streams(write):
    with Stdio(
        write("# @timeout 3s\ntool_a() { echo out; echo err >&2; sleep 100; }"), "--audience", "model"
    ) as server:
        assert "Output so far:\nout\n\nStderr so far:\nerr" in server.call("a").texts[0]


@pytest.mark.parametrize(
    ("tool", "code", "text"),
    [
        ("run", ":", "run succeeded with no output."),
        ("run", "echo ' '; mcp_message user ''", "run succeeded with no output."),
        ("run", "echo OpenSSH_9.2 $KIT_SECRET >&2", "OpenSSH_9.2 ***"),
        ("run", "echo out; echo chatter >&2", "out\n[run exited with status 0, and its stderr ended with:]\nchatter"),
        (
            "run",
            "set -x; no_such_program; :",
            "[run exited with status 0, and its stderr ended with:]\nno_such_program: command not found",
        ),
        ("hidden", "echo private >&2", "hidden succeeded with no output."),
        (
            "merged",
            "no_such_program; echo went on",
            "went on\n[merged exited with status 0, and its stderr ended with:]\nno_such_program: command not found",
        ),
        ("run", "printf '\\rframe %d' {1..2000}; echo; echo done", "frame 2000\ndone"),
        ("run", 'printf "$KIT_SECRET\\rx"', "***\nx"),
        ("run", 'printf "${KIT_SECRET:0:3}\\033[0m${KIT_SECRET:3}"', "***"),
        ("run", "printf 'a\\377b\\0c\\303'", "a\ufffdb\ufffdc\ufffd"),
    ],
)
def test_the_text_of_a_success(model, tool, code, text):
    result = model.run(code, tool)
    assert result.texts == [text] and not result["isError"]


@pytest.mark.parametrize(
    ("content", "name", "kind", "mime_type"),
    [
        (PNG, "a.png", "image", "image/png"),
        (r"\377\330\377\340", "a.png --mime image/png", "image", "image/jpeg"),
        (r"RIFF\0\0\0\0WEBP", "a", "image", "image/webp"),
        (r"BM\1\2\3\4\0\0\0\0", "a.bmp", "resource", "image/bmp"),
        (r"BM\1\2\3\4\0\0\0\0", "a.png", "resource", "image/bmp"),
        ("", "a.png", "resource", "application/octet-stream"),
        ("", "a.txt", "resource", "application/octet-stream"),
        ("<html>Not found", "a.jpg", "resource", "text/plain"),
        (r"\1\0\377", "a.gif --uri a:b", "resource", "application/octet-stream"),
        ("<svg/>", "a.svg", "resource", "image/svg+xml"),
    ],
)
def test_only_what_models_take_is_an_image(model, content, name, kind, mime_type):
    [block] = model.run(f"cd $MCP_CALL_TMPDIR; printf '{content}' >{name.split()[0]}; mcp_attach {name}")["content"]
    assert (block["type"], block.get("resource", block)["mimeType"]) == (kind, mime_type)
    assert kind == "image" or block["resource"]["uri"] in (f"attachment:///{name}", "a:b")


def test_descriptions_repeat_the_constraints(write):
    given = {"type": "object", "properties": {"at": {"type": "object", "properties": {"x": {"exclusiveMinimum": 0}}}}}
    script = write(f"""
# @param n integer default=3 min=1 max=10 How many
# @param day? string format=date pattern=^2
# @param ids? string[] max=5 pattern=^a$ Which ones?
# @param plain? string As it is
tool_a() {{ :; }}
# @input-schema {json.dumps(given)}
tool_b() {{ :; }}
# @prompt
# @param n integer max=2
c() {{ :; }}""")
    lists = listed(script, "--audience", "model")
    a, b, _ = (tool["inputSchema"]["properties"] for tool in lists["tools"])
    assert [part["description"] for part in a.values()] == [
        "How many. Default: 3. At least 1. At most 10.",
        "Must match /^2/. Format: date.",
        "Which ones? Most items: 5. For each item: Must match /^a$/.",
        "As it is",
    ]
    assert a["n"]["maximum"] == 10 and b["at"]["properties"]["x"]["description"] == "Greater than 0."
    assert lists["prompts"][0]["arguments"][0]["description"] == "At most 2."


N8N = {"toolCallId": "1", "sessionId": "2", "action": "sendMessage", "chatInput": "hi"}


@pytest.mark.parametrize(
    ("tool", "sent", "got"),
    [
        ("closed", {**N8N, "wait_for_previous": True, "mine": 1}, {}),
        ("closed", {"action": "x"}, {}),
        ("declares", {**N8N, "mine": "1"}, {"action": "sendMessage", "mine": "1"}),
        ("combined", N8N, {"action": "sendMessage"}),
        ("open", {**N8N, "other": 1, "mine": 1}, {"other": 1}),
        ("open", {"action": "stop"}, {"action": "stop"}),
        ("closed", {"id": 2003886907, "ids": [1, "2"]}, {"id": "2003886907", "ids": ["1", "2"]}),
    ],
)
def test_arguments_as_clients_send_them(write, tool, sent, got):
    script = write("""
# @param id? string
# @param ids? string[]
tool_closed() { echo "$1"; }
# @param action string
# @param mine string
tool_declares() { echo "$1"; }
# @input-schema {"type": "object", "allOf": [{"properties": {"action": {}}}], "unevaluatedProperties": false}
tool_combined() { echo "$1"; }
tool_open() { echo "$1"; }""")
    assert (
        json.loads(mcpsh("call", script, tool, "--args", json.dumps(sent), "--ignore-argument", "mine").stdout) == got
    )


def test_a_script_that_has_our_tools_name_keeps_it(write):
    with Stdio(write("tool_mcpsh_read() { echo mine; }"), "--audience", "model") as server:
        assert (names(server), server.call("mcpsh_read").text) == (["mcpsh_read"], "mine")
        assert "Rename it" in server.logged(level="WARNING")["message"]


@pytest.mark.parametrize("name", [STATELESS, "2025-11-25", "2025-06-18", "2025-03-26"])
def test_icons_and_server_details(write, name):
    write(b"\x89PNG\r\n\x1a\n", "art/logo.png")
    header = (
        "# @server shop\n# @title The Shop\n# @website https://shop.example\n# @icon art/logo.png\n# @timeout 5\n\n"
    )
    with Stdio(
        write(header + "tool_a() { :; }\n# @icon https://shop.example/b.svg\ntool_b() { :; }"), revision=name
    ) as server:
        discovered = server.result("server/discover")["_meta"] if name == STATELESS else server.introduction
        about, listing = discovered.get("serverInfo") or next(iter(discovered.values())), server.result("tools/list")
    logo = {"src": "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n").decode(), "mimeType": "image/png"}
    details = {"websiteUrl": "https://shop.example", "icons": [logo]} if name >= "2025-11-25" else {}
    assert about == {
        "name": "shop",
        "version": "0.0.0",
        **({"title": "The Shop"} if name >= "2025-06-18" else {}),
        **details,
    }
    assert [tool.get("icons") for tool in listing["tools"]] == [
        None,
        [{"src": "https://shop.example/b.svg"}] if details else None,
    ]
    assert "base64" not in json.dumps(listing) and "title" not in listing["tools"][0]
