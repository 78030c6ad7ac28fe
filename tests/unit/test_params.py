"""Wrong params get an error that names each field and what it should be."""

import pytest

from mcpsh.wire import protocol
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError


@pytest.mark.parametrize(
    ("method", "params", "said"),
    [
        ("NAMED", [], "params: Input should be a valid dictionary"),
        ("NAMED", None, "name: Field required"),
        (
            "NAMED",
            {"name": None, "arguments": 1},
            "name: Input should be a valid string; arguments: Input should be a valid dictionary",
        ),
        ("NAMED", {"name": "a", "inputResponses": {"k": 1}}, "inputResponses.k: Input should be a valid dictionary"),
        ("NONE", {"_meta": {"progressToken": True}}, "_meta.progressToken: Input should be a string or an integer"),
        (
            "COMPLETE",
            {"ref": {"type": []}, "argument": {"name": "a", "value": ""}},
            "ref.type: Input should be 'ref/prompt' or 'ref/resource'",
        ),
        ("LISTEN", {"notifications": {"taskIds": ["a", 1]}}, "notifications.taskIds.1: Input should be a valid string"),
        (
            "LISTEN",
            {"notifications": {"taskIds": ["a"] * 101}},
            "notifications.taskIds: List should have at most 100 items after validation, not 101",
        ),
    ],
)
def test_wrong_params(method, params, said):
    with pytest.raises(RpcError) as raised:
        getattr(protocol, method).check(params)
    assert (raised.value.code, str(raised.value)) == (INVALID_PARAMS, f"Invalid params. {said}.")


def test_optional_params_may_be_null_and_unknown_ones_pass():
    params = {"name": "\ud800", "arguments": None, "_meta": {"progressToken": 10**30}, "other": 1}
    assert protocol.NAMED.check(params) is params
