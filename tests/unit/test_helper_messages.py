"""Whatever bash sends for a helper is understood, or blamed on its author."""

from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls import helpers
from mcpsh.calls.context import Host, Relay
from mcpsh.calls.elicitation import Question
from mcpsh.calls.failures import Failure
from mcpsh.calls.notes import Notes
from mcpsh.calls.running import Invocation
from mcpsh.shell.request import read_message
from mcpsh.wire import jsonrpc

HELPER_WORDS = st.sampled_from(
    b'x 1 .5 info user tools a:b --hint --retry-after --class --data --mime --uri k=v copied roots/list elicitation/create {} {"message":1,"mode":[]} integer string[] enum=a min=1'.split()
) | st.binary(max_size=5).filter(lambda word: b"\0" not in word)


@given(helper=st.sampled_from(list(helpers.HELPERS)), words=st.lists(HELPER_WORDS, max_size=6), cut=st.integers(0, 300))
@example(helper="mcp_request", words=[b"x"], cut=300)
@example(helper="mcp_attach", words=[], cut=300)
def test_any_helper_message_is_understood_or_blamed_on_its_author(tmp_path_factory, helper, words, cut):
    folder = tmp_path_factory.getbasetemp()
    whole = b"".join(field + b"\0" for field in (helper.encode(), b"tools.sh", b"3", *words))
    (folder / "message-1-1").write_bytes(whole[:cut])
    message = read_message(str(folder), "1-1")
    assert cut < len(whole) or message[:4] == (helper, "tools.sh", 3, words)
    output = {"properties": {"x": {"type": "array", "items": {"type": "number"}}}}
    invocation, redactor = Invocation("id", "a", "tool_a", "{}", {}, {}, 1, 100, output_schema=output), Redactor()
    notes = Notes(invocation, Relay(Host(None, redactor, Log(redactor), print, print, None)), redactor, Path)
    helpers.hear(message, notes)
    for helper, *words in notes.questions:
        Question(helper, words).missing_capability({"elicitation": {}})
    jsonrpc.encode({"all": [notes.items, notes.fields, notes.failure and Failure(**notes.failure).texts("id")]})
    assert not notes.misuse or notes.misuse.fix
