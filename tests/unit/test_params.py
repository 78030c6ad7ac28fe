"""Params that are accepted without pydantic are among those that it accepts."""

import itertools

import pytest
from pydantic_core import SchemaValidator

from mcpsh.wire import protocol
from mcpsh.wire.jsonrpc import RpcError
from mcpsh.wire.protocol import LOG_LEVEL_KEY

VALUES = [None, True, 1, 10**30, 1.0, "", "info", "ref/prompt", "\ud800", [], ["a"], {}, {"a": 1}, {"a": {}}]
VALUES += [{name: value} for name in ("progressToken", LOG_LEVEL_KEY, "type", "name") for value in VALUES]


def is_accepted(method, given):
    try:
        return method.check(given) is given
    except RpcError:
        return False


@pytest.mark.parametrize("name", [name for name, each in vars(protocol).items() if isinstance(each, protocol.Params)])
def test_the_verdict_is_pydantics(name):
    method = getattr(protocol, name)
    fields, validator = method.schema["fields"], SchemaValidator(method.schema)
    required = {name: "info" for name, field in fields.items() if field["required"]}
    cases = [{**rest, name: value} for rest, name, value in itertools.product([{}, required], fields, VALUES)]
    for given in [*VALUES[1:], *cases]:
        assert is_accepted(method, given) == validator.isinstance_python(given), given
