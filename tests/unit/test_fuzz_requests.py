"""Whatever a client sends as params, a trace context, a token or arguments for `mcpsh_read` is judged safely."""

import base64
import json
from contextlib import closing
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.requests import Request

from mcpsh.auth.oauth import AccessTokens
from mcpsh.calls import read_tool
from mcpsh.calls.caller import Caller
from mcpsh.calls.failures import Failed
from mcpsh.calls.paging import Budget, Spool
from mcpsh.config.settings import Settings
from mcpsh.schema.keywords import Validator
from mcpsh.schema.validation import Schema
from mcpsh.transports.http_access import Access, Refusal
from mcpsh.wire import protocol
from mcpsh.wire.jsonrpc import RpcError
from tests.support.strategies import SCALARS, VALUES, soup

METHODS = [each for each in vars(protocol).values() if isinstance(each, protocol.Params)]
FIELDS = "_meta name uri arguments cursor level ref type argument value notifications taskIds inputResponses".split()
PARAMS = st.recursive(VALUES, lambda inner: st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4), max_leaves=6)


@given(st.sampled_from(METHODS), PARAMS)
def test_any_params_pass_unchanged_or_get_an_error_that_says_why(method, sent):
    try:
        assert method.check(sent) == ({} if sent is None else sent)
    except RpcError as error:
        assert "Invalid params. " in str(error) and (" should " in str(error) or "required" in str(error))


RULES = {
    "type": st.sampled_from(["string", "integer", "number", "boolean", "object", "array"]),
    "enum": st.lists(SCALARS, max_size=3),
    "required": st.lists(st.sampled_from("abc"), unique=True),
    "additionalProperties": st.booleans(),
    **dict.fromkeys(("minimum", "maximum"), st.integers() | st.floats(allow_nan=False, allow_infinity=False)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), st.integers(0, 3)),
}
RULE = st.one_of([st.tuples(st.just(name), rule) for name, rule in RULES.items()])
SCHEMAS = st.recursive(
    st.lists(RULE, max_size=2).map(dict),
    lambda inner: st.builds(
        lambda own, parts: own | parts,
        inner,
        st.fixed_dictionaries({"items": inner})
        | st.fixed_dictionaries({"properties": st.dictionaries(st.sampled_from("abc"), inner)}),
    ),
    max_leaves=4,
)


@given(SCHEMAS, st.lists(VALUES, min_size=3, max_size=3))
def test_what_surely_fits_any_schema_has_no_errors(schema, values):
    validator = Validator(schema, True)
    assert not [value for value in values if Schema(schema).surely_accepts(value) and validator.errors(value)]


PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@given(st.integers(0, 55), soup(*"0fF-", "ff", "0" * 16, "0" * 32, most=1), soup("a=b", ",") | VALUES)
def test_a_trace_context_is_dropped_unless_opentelemetry_can_read_it(at, piece, state):
    parent = PARENT[:at] + piece + PARENT[at + len(piece) :]
    kept = protocol.trace_context_of({"traceparent": parent, "tracestate": state})
    assert kept or parent != PARENT
    assert all(value.isascii() and value.isprintable() for value in kept.values())
    read = TraceContextTextMapPropagator().extract({"traceparent": kept.get("traceparent", "")})
    assert trace.get_current_span(read).get_span_context().is_valid == bool(kept)


OAUTH = Settings(oauth_issuer="http://127.0.0.1/issuer", resource="http://127.0.0.1/mcp")
CLAIMS = {"iss": OAUTH.oauth_issuer, "aud": OAUTH.resource, "sub": "ada", "exp": 2**40}


def part(usual, *others):
    changes = st.dictionaries(st.sampled_from([*usual, *others]), VALUES, max_size=2)
    written = changes.map(lambda changed: json.dumps(usual | changed)) | soup("{", "}", "[", '"a":')
    return written.map(lambda text: base64.urlsafe_b64encode(text.encode()).decode().rstrip("="))


UNSIGNED = st.builds("{}.{}.c2ln".format, part({"alg": "ES256"}, "kid", "crit", "b64"), part(CLAIMS, "nbf", "jti"))


@given(st.sampled_from(["Bearer ", "bearer  ", "Basic ", ""]), UNSIGNED | soup("secre", "T", ".", "e30"), st.booleans())
def test_any_wrong_token_gets_a_401(scheme, token, has_an_issuer):
    async def no_keys(*_):
        return []

    async def status():
        authority = AccessTokens(OAUTH, None)
        authority._issuer.keys_for = no_keys  # and so nothing is fetched
        way_in = {"token": None, "authority": authority} if has_an_issuer else {"token": "secret!", "authority": None}
        settings, directory = OAUTH if has_an_issuer else Settings(), SimpleNamespace(lists={})
        access = Access(SimpleNamespace(settings=settings, registry=directory, owner=Caller(), **way_in))
        headers = [(b"host", b"localhost"), (b"authorization", (scheme + token).encode())]
        try:
            return await access.caller_of(Request({"type": "http", "headers": headers}))
        except Refusal as refusal:
            return refusal.status

    assert anyio.run(status) == 401


OUTPUT = "one\n\né日本😀 two\n" * 5 + "x" * 2000
PATTERNS = soup(
    *"()[]{}|*+?^$.x1", "(?", "(?r)", "(?i)", "(?V1)", "(?<=", "(?R)", "\\K", "\\b", "{e<=1}", "\\p{", "(*SKIP)"
)


async def read(arguments):
    with closing(Spool()) as spool:
        output = spool.begin(Caller().name)
        output.append(OUTPUT.encode())
        return await read_tool.read(spool, None, Caller(), Budget(1000, 10), {"id": output.id, **arguments})


@given(st.fixed_dictionaries({}, optional={"offset": st.integers(0, 200) | VALUES, "pattern": PATTERNS | VALUES}))
@example({"offset": 1.0})
@example({"pattern": r"(?<=\K\n)é"})
def test_any_arguments_of_mcpsh_read_give_a_page_or_say_what_to_send(arguments):
    try:
        assert anyio.run(read, arguments).paged["bytes"] == len(OUTPUT.encode())
    except Failed as failed:
        assert failed.failure.code == "invalid_input"


@pytest.mark.parametrize("pattern", ["(?R)", "((?1))", "(?P<a>(?&a))"])
def test_a_pattern_that_calls_itself_is_refused_before_it_runs(pattern):
    with pytest.raises(Failed) as raised:
        anyio.run(read, {"pattern": pattern})
    assert "calls itself" in raised.value.failure.texts("id")[0]
    assert anyio.run(read, {"pattern": r"one|\(?R\)|(\(?1)"}).text.startswith("0: one\n")
