"""Properties of the repair of arguments."""

from hypothesis import given
from hypothesis import strategies as st

from mcpsh.base import jsontext
from mcpsh.schema.repair import repair
from mcpsh.schema.validation import Schema
from tests.support.strategies import VALUES

TYPES = st.sampled_from(["string", "integer", "number", "boolean", "null"])

SCHEMAS = st.recursive(
    st.just({})
    | st.booleans()
    | (TYPES | st.lists(TYPES, min_size=1, unique=True)).map(lambda type: {"type": type})
    | st.lists(VALUES, min_size=1, max_size=2).map(lambda enum: {"enum": enum}),
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items})
        | st.dictionaries(st.sampled_from("abc"), inner).map(
            lambda properties: {"type": "object", "properties": properties}
        )
        | st.lists(inner, min_size=1, max_size=2).map(lambda forms: {"anyOf": forms})
    ),
    max_leaves=5,
)


@given(SCHEMAS, VALUES)
def test_repair_keeps_valid_values_and_undoes_quoting(part, value):
    document = {"type": "object", "properties": {"a": part}, "required": ["a"]}
    schema = Schema(document)
    once = repair({"a": value}, document, document)
    assert repair(once, document, document) == once
    if not schema.errors({"a": value}):
        assert once == {"a": value}
        if isinstance(part, dict) and part.get("type") in ("integer", "number", "boolean", "array", "object"):
            assert repair({"a": jsontext.compact(value)}, document, document) == once
