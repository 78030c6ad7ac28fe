"""The official clients as independent judges."""

import json
import re
import subprocess
from contextlib import ExitStack

import anyio
import pytest
from mcp import Client, StdioServerParameters, types

from tests.support import docs, needs
from tests.support.commands import MCPSH, listed
from tests.support.servers import KIT, Http, eventually, is_alive, pid_in


def over_stdio(*words):
    return StdioServerParameters(command=MCPSH, args=["serve", *map(str, words), "--log-file", "/dev/null"])


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
@pytest.mark.parametrize("http", [False, True])
def test_the_python_client(mode, revision, http, tmp_path):
    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"who": params.message.upper()})

    async def drive(target):
        async with Client(target, mode=mode, elicitation_callback=answer) as client:
            assert client.protocol_version == revision
            assert (await client.list_tools()).tools[0].name == "echo"
            assert (await client.call_tool("echo", {"text": "é\u2028"})).content[0].text == "é\u2028"
            failed = await client.call_tool("run", {"code": "echo no; return 3"})
            assert (failed.is_error, failed.content[0].text) == (True, "no")
            assert (await client.call_tool("structured", {"code": "mcp_set count 2"})).structured_content == {
                "count": 2
            }
            assert (await client.call_tool("run", {"code": "mcp_ask who ann; echo $who"})).content[0].text == "ANN"
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.call_tool, "hang", {"file": str(tmp_path / "pid")})
                child = await anyio.to_thread.run_sync(pid_in, tmp_path / "pid")
                tasks.cancel_scope.cancel()
            await anyio.to_thread.run_sync(eventually, lambda: not is_alive(child))
            assert (await client.call_tool("count")).content[0].text == "1"

    with ExitStack() as stack:
        anyio.run(drive, stack.enter_context(Http(KIT)).url if http else over_stdio(KIT))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_documented_dispatch_retries_only_an_idempotent_tool(write, tmp_path, mode):
    example = {}
    exec(docs.block("failures.md", "python"), example)
    body = f"echo >>{tmp_path}/$FUNCNAME; (($(wc -l <{tmp_path}/$FUNCNAME) > 1)) || mcp_fail rate_limited Busy. --retry-after 0.3"
    script = write(
        f"# @idempotent\ntool_safe() {{ {body}; }}\ntool_unsafe() {{ {body}; }}\n# @readonly\ntool_limited() {{ :; }}"
    )

    async def drive():
        async with Client(over_stdio(script), mode=mode) as client:
            safe, unsafe, _ = (await client.list_tools()).tools
            assert not (await example["call_with_retry"](client, safe, {})).is_error
            assert (await example["call_with_retry"](client, unsafe, {})).is_error
        async with Client(over_stdio(script, "--rate-limit", "1"), mode=mode) as client:
            limited = (await client.list_tools()).tools[2]
            await client.call_tool("limited")
            # With two attempts, this passes only if the client waits for as long as the hint says.
            assert not (await example["call_with_retry"](client, limited, {}, attempts=2)).is_error

    anyio.run(drive)
    assert [(tmp_path / name).read_text() for name in ("tool_safe", "tool_unsafe")] == ["\n\n", "\n"]


def test_the_typescript_client(tmp_path):
    command = ["node", needs.node_modules().with_name("client.mjs"), tmp_path / "pid", MCPSH, "serve", KIT]
    seen = json.loads(subprocess.check_output(command, timeout=60))
    assert "numbers" in seen["tools"]
    assert [seen[key]["content"][0]["text"] for key in ("echo", "failure", "after")] == ["héllo", "no", "still here"]
    assert (seen["failure"]["isError"], seen["structured"]["structuredContent"]) == (True, {"count": 2})


def test_the_inspector(tmp_path):
    def inspect(*words):
        command = [needs.node_modules(22) / ".bin/mcp-inspector", "--cli", MCPSH, "serve", KIT, "--method", *words]
        return json.loads(subprocess.check_output(command, timeout=100, cwd=tmp_path, stdin=subprocess.DEVNULL))

    assert inspect("tools/list")["tools"][0]["name"] == "echo"
    assert inspect("tools/call", "--tool-name", "echo", "--tool-arg", "text=hi")["content"][0]["text"] == "hi"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_large_results_arrive_after_progress(mode):
    """The client drops an event over 1 MiB."""

    async def ignore(*_):
        pass

    async def drive(url):
        async with Client(url, mode=mode) as client:

            async def run(code, tool="run"):
                return await client.call_tool(tool, {"code": f"mcp_progress 1 2; {code}"}, progress_callback=ignore)

            head, marker, tail = re.split(r"\n(\[….*)\n", (await run("seq 400000")).content[0].text)
            assert head.startswith("1\n2\n") and tail.endswith("\n400000")
            assert marker == f"[… {2688895 - len(head) - len(tail) - 1} of 2688895 bytes cut …]"
            assert (await run("head -c 900000 /dev/zero | tr '\\0' '\\1'; false")).is_error
            assert (await run('mcp_fail no "$(seq 400000)"')).is_error
            structured = await run("mcp_set count 1; mcp_set names $(printf %0700000d 0)", "structured")
            assert len(structured.structured_content["names"][0]) == 700000

    with Http(KIT) as server:
        anyio.run(drive, server.url)


@pytest.mark.parametrize("from_a_file", [False, True])
def test_all_the_examples_as_one_server(write, tmp_path, from_a_file):
    needs.program("git")
    scripts = sorted(each for each in (needs.ROOT / "tools").glob("*.sh") if each.name != "github.sh")
    words = (
        [write("".join(f'[[scripts]]\npath = "{path}"\n' for path in scripts), "all.toml")] if from_a_file else scripts
    )
    subprocess.run(["git", "init", "-q", "-b", "trunk", tmp_path], check=True)

    async def drive():
        command = over_stdio(*words, "--cwd", tmp_path).model_copy(update={"env": {"HOME": str(tmp_path)}})
        async with Client(command) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            each = [tool["name"] for script in scripts for tool in listed(script)["tools"]]
            assert names == sorted(each, key=lambda name: name.startswith("mcpsh_"))  # our own come last
            await client.call_tool("notes_create", {"name": "shop", "text": "Milk"})
            assert (await client.read_resource("notes://shop")).contents[0].text == "Milk"
            said = {"backup_list": "", "files_list": "notes/", "git_status": "trunk", "list_shows": "owl"}
            for tool, words_said in said.items():
                result = await client.call_tool(tool)
                assert not result.is_error and words_said in result.content[0].text

    anyio.run(drive)
