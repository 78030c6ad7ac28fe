"""Whatever bash sends for a helper is understood, or blamed on its author."""

from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.base.errors import Location
from mcpsh.calls.helpers import HELPERS, handle_helper
from mcpsh.schema.validation import Schema
from mcpsh.script.specs import ANY_OBJECT, ToolSpec
from mcpsh.shell.request import read_message
from mcpsh.wire import jsonrpc
from tests.support.commands import load, run_without_bash
from tests.support.servers import KIT

HELPER_WORDS = st.sampled_from(
    b'x 1 .5 info user tools a:b --hint --retry-after --class --data --mime --uri k=v copied roots/list elicitation/create {} {"message":1,"mode":[]} integer string[] enum=a min=1'.split()
) | st.binary(max_size=5).filter(lambda word: b"\0" not in word)


@given(helper=st.sampled_from(list(HELPERS)), words=st.lists(HELPER_WORDS, max_size=6), cut=st.integers(0, 300))
@example(helper="mcp_request", words=[b"x"], cut=300)
@example(helper="mcp_attach", words=[], cut=300)
def test_any_helper_message_is_understood_or_blamed_on_its_author(tmp_path_factory, helper, words, cut):
    folder = tmp_path_factory.getbasetemp()
    whole = b"".join(field + b"\0" for field in (helper.encode(), b"tools.sh", b"3", b"1 0 ", *words))
    (folder / "message-1-1").write_bytes(whole[:cut])
    message = read_message(str(folder), "1-1")
    assert cut < len(whole) or message[:4] == (helper, "tools.sh", 3, words)
    output = {"properties": {"x": {"type": "array", "items": {"type": "number"}}}}
    run = run_without_bash(ToolSpec("a", "tool_a", Location(Path()), "", Schema(ANY_OBJECT), output=Schema(output)))
    handle_helper(run, message)
    for question in run.questions:
        question.missing_capability({"elicitation": {}})
    jsonrpc.encode({"all": [run.items, run.fields, run.failure and run.failure.texts("id")]})
    assert not run.misuse or run.misuse.fix


def test_bash_defines_exactly_the_helpers_of_the_table():
    assert set(load(KIT).manifest.helpers) == {*HELPERS, "mcp_supports"}
