"""Properties of framing, decoding and encoding."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import LineFramer
from tests.support.strategies import VALUES


@given(
    st.lists(st.sampled_from([b"\n", b"\r", b" ", b"x", b"0123456789"]), max_size=30).map(b"".join), st.integers(1, 40)
)
def test_framing_does_not_depend_on_how_bytes_arrive(data, size):
    framer = LineFramer(limit=20)
    chunks = [*(data[start : start + size] for start in range(0, len(data), size)), b"\n"]
    got = [line if isinstance(line, bytes) else None for chunk in chunks for line in framer.feed(chunk)]
    assert got == [None if len(line) > 20 else line for line in data.split(b"\n") if line.strip() or len(line) > 20]


@given(
    st.binary(max_size=30)
    | st.dictionaries(st.sampled_from(["jsonrpc", "id", "method", "params", "result"]), VALUES | st.just("2.0")).map(
        jsonrpc.encode
    )
)
def test_any_bytes_are_a_message_or_a_protocol_error(data):
    try:
        message = jsonrpc.read(jsonrpc.decode(data))
    except jsonrpc.RpcError as error:
        assert json.loads(jsonrpc.encode(error.reply()))["error"]["code"] in (-32700, -32600)
    else:
        assert type(message.id) in (str, int, type(None))


@given(VALUES)
@example([10**40, -(10**40), 1e308, 5e-324])
@example("\ud800")
@example(type("Subclass", (str,), {})("text"))
def test_what_is_encoded_is_one_line_that_means_the_same(value):
    encoded = jsonrpc.encode({"a": [value, "\x85\u2028"]}).decode()
    assert len(encoded.splitlines()) == 1 and json.loads(encoded)["a"][0] == value
