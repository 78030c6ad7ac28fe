"""JSON-RPC errors and cancellation, over both transports."""

import json

import pytest

from tests.support.servers import KIT, STATELESS, eventually, is_alive, meta, pid_in, request

VERSION, CAPABILITIES = meta()


@pytest.fixture(scope="module")
def fresh(transport):
    """A server that has seen no handshake."""
    with transport(KIT, revision=None) as server:
        yield server


def deep(levels):
    return b'{"jsonrpc":"2.0","id":7,"method":"ping","params":{"a":' + b"[" * levels + b"]" * levels + b"}}"


@pytest.mark.parametrize(
    ("message", "code", "id"),
    [
        (b"garbage", -32700, None),
        (b'{"jsonrpc":"2.0","id":7', -32700, None),
        (b'{"jsonrpc":"2.0","id":7,"method":"\xff"}', -32700, None),
        (b'{"jsonrpc":"2.0","id":NaN,"method":"ping"}', -32700, None),
        (b'{"jsonrpc":"2.0","id":1e999,"method":"ping"}', -32600, None),
        (b"[]", -32600, None),
        (b"42", -32600, None),
        (b"{}", -32600, None),
        ([request("ping")], -32600, None),
        ({**request("ping"), "jsonrpc": "1.0"}, -32600, 7),
        ({**request("ping"), "method": 3}, -32600, 7),
        (request("ping", id=None), -32600, None),
        (request("ping", id=True), -32600, None),
        (request("ping", id={}), -32600, None),
        pytest.param(deep(127), -32600, 7, id="just too deep"),
        pytest.param(deep(100_000), -32600, 7, id="far too deep"),
        (request("nonsense", _meta={VERSION: "1999-01-01"}), -32022, 7),
        (request("tools/list", _meta={**meta(), VERSION: "2025-11-25"}), -32022, 7),
        (request("nonsense"), -32601, 7),
        (request("\ud800", id="\udfff"), -32601, "\udfff"),
        (request("nonsense", _meta={VERSION: STATELESS}), -32601, 7),
        *(
            (request(method, _meta=meta()), -32601, 7)
            for method in ("initialize", "ping", "logging/setLevel", "prompts/list")
        ),
        (request("tools/list"), -32602, 7),
        (request("server/discover"), -32602, 7),
        (request("tools/list", _meta={VERSION: STATELESS}), -32602, 7),
        (request("tools/list", _meta={CAPABILITIES: {}}), -32602, 7),
        (request("initialize"), -32602, 7),
        (request("tools/call", _meta=meta()), -32602, 7),
        (request("tools/call", name=5, _meta=meta()), -32602, 7),
        (request("tools/call", name="echo", arguments=[], _meta=meta()), -32602, 7),
        (request("tools/call", name="ls", _meta=meta()), -32602, 7),
        (request("tools/call", name="echo; ls", _meta=meta()), -32602, 7),
        (request("tools/list", cursor="made up", _meta=meta()), -32602, 7),
        (request("tools/list", _meta={**meta(), "io.modelcontextprotocol/logLevel": "loud"}), -32602, 7),
    ],
)
def test_protocol_errors(fresh, message, code, id):
    fresh.send_bytes(message + b"\n") if isinstance(message, bytes) else fresh.send(message)
    reply = fresh.receive()
    assert (reply["error"]["code"], reply["id"]) == (code, id)
    assert fresh.result("tools/call", name="count", arguments=None, _meta=meta()).text == "1"


def test_errors_say_what_to_send(fresh):
    assert fresh.error("tools/list", _meta={VERSION: "x"})["data"] == {"requested": "x", "supported": [STATELESS]}
    assert VERSION in fresh.error("tools/list")["message"]
    assert "nope" in fresh.error("tools/call", name="nope", _meta=meta())["message"]


def test_a_bare_ping_and_the_deepest_allowed_message_are_answered(fresh):
    fresh.send_bytes(deep(126) + b"\n")
    assert json.loads(fresh.inbox.get(timeout=30)) == {"jsonrpc": "2.0", "id": 7, "result": {}}


def test_blank_lines_notifications_and_stray_responses_get_nothing(kit):
    kit.send_bytes(b'\n \r\n{"jsonrpc":"2.0","id":"x","result":{}}\n')
    kit.notify("nonsense")
    kit.notify("tools/call", name="count", _meta=meta())
    kit.notify("notifications/cancelled", requestId=[])
    assert kit.call("count").text == "1"
    assert not kit.unclaimed


@pytest.mark.parametrize(
    "template",
    ['{"jsonrpc":"2.0","id":"big","params":{"a":"%s"}}', '{"params":{"id":1,"a":"%s"},"jsonrpc":"2.0","id":"big"}'],
)
def test_20_mib_is_refused_with_its_id(kit, template):
    kit.send_bytes((template % ("x" * 20 * 2**20)).encode() + b"\n")
    assert kit.reply("big")["error"]["code"] == -32600
    assert kit.call("count").text == "1"


def test_a_duplicate_id_is_refused_and_the_first_request_goes_on(kit, tmp_path):
    id = kit.start_call("run", code=f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo first")
    kit.send({**kit.message("tools/list"), "id": id})
    assert kit.reply(id)["error"]["code"] == -32600
    (tmp_path / "go").touch()
    assert kit.finish(id).text == "first"


def test_cancellation(kit_everywhere, tmp_path):
    id = kit_everywhere.start_call("hang", file=str(tmp_path / "pid"))
    child = pid_in(tmp_path / "pid")
    kit_everywhere.cancel(id)
    eventually(lambda: not is_alive(child))
    assert kit_everywhere.call("echo", text="a\u2028b").text == "a\u2028b"
    assert not kit_everywhere.unclaimed
