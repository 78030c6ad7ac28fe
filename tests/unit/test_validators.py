"""The keywords of JSON Schema that we implement ourselves."""

import itertools
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpsh.schema.messages import faults_of
from mcpsh.schema.validation import Schema
from tests.support.strategies import VALUES


@given(st.lists(VALUES | st.sampled_from([0, 1, 1.0, True, "1", [1], [1.0], {"a": 1}]), max_size=4))
def test_unique_items_are_those_of_json_schema(items):
    pairs = itertools.combinations(items, 2)
    has_twins = any(jsonschema.Draft202012Validator({"const": one}).is_valid(other) for one, other in pairs)
    assert bool(Schema({"uniqueItems": True}).errors(items)) == has_twins


@pytest.mark.parametrize(
    ("step", "good", "bad"),
    [(0.01, 19.99, 19.991), (0.1, 0.3, 0.35), (1e-8, 3e-8, 3e-9), (0.3, 3 * 10**400, 10**400)],
    ids=range(4),
)
def test_multiples_are_decimal(step, good, bad):
    schema = Schema({"multipleOf": step})
    assert not schema.errors(good) and not schema.errors(-good) and schema.errors(bad)


@pytest.mark.parametrize("draft", ["2019-09", "2020-12"])
def test_our_patterns_hold_beside_unevaluated_properties_and_under_another_dialect(draft):
    letters = {"patternProperties": {r"^\p{L}+$": {}}, "unevaluatedProperties": False}
    inner = {"$id": "urn:inner", "$schema": f"https://json-schema.org/draft/{draft}/schema", **letters}
    for schema in (Schema(inner), Schema({"$defs": {"inner": inner}, "$ref": "urn:inner"})):
        assert not schema.errors({"é": 1}) and schema.errors({"1": 1}) and schema.errors({"é\n": 1})


def test_combined_schemas_get_the_stock_verdicts():
    chance = random.Random(1)

    def some_schema(depth):
        if not depth:
            return chance.choice([True, False, {"type": "integer"}, {"required": ["a"]}, {"minItems": 2}])
        one, other = some_schema(depth - 1), some_schema(depth - 1)
        choices = {
            **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], (one, other)),
            **dict.fromkeys(["if", "not", "items", "contains", "unevaluatedItems"], one),
            **dict.fromkeys(["then", "else"], other),
            # Old versions of jsonschema are right about these only as booleans.
            **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], chance.random() < 0.5),
            **{key: {name: one} for key, name in [("properties", "a"), ("patternProperties", "b")]},
            "dependentSchemas": {"a": other},
        }
        return dict(chance.sample(sorted(choices.items()), 2))

    for _ in range(500):
        document = {**some_schema(2), "unevaluatedProperties": False, "unevaluatedItems": False}
        for value in ({"a": 1}, {"b": "x"}, {"a": {}, "b": 1}, [1], [1, "x"], [[], 1, 2]):
            is_valid = jsonschema.Draft202012Validator(document).is_valid(value)
            assert (not Schema(document).errors(value)) == is_valid, (document, value)


def test_wide_values_beside_unevaluated_keywords():
    numbers = range(200_000)
    assert not Schema({"allOf": [{"items": True}], "unevaluatedItems": False}).errors(list(numbers))
    schema = Schema({"patternProperties": {"^[0-9]+$": True}, "unevaluatedProperties": False})
    assert not schema.errors(dict.fromkeys(map(str, numbers)))


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_a_deep_value_of_a_recursive_schema(keyword):
    forms = [{"properties": {"of": {"$ref": "#"}, "op": {"const": op}}} for op in ("not", "abs")]
    value = {"op": "abs"}
    for _ in range(124):
        value = {"op": "abs", "of": value}
    assert not Schema({keyword: forms, "unevaluatedProperties": False}).errors(value)


def test_one_of_tells_no_form_from_several():
    schema = Schema({"oneOf": [{"type": "integer"}, {"type": "number"}]})
    assert "expected an integer, or a number." in str(*faults_of(schema.errors("x")))
    assert "expected exactly one of the forms" in str(*faults_of(schema.errors(1)))


def test_running_out_of_time_does_not_satisfy_a_not():
    schema = Schema({"properties": {"words": {"items": {"not": {"pattern": "^(a|aa|a?a)+$"}}}}})
    said = str(*faults_of(schema.errors({"words": ["b", "a" * 200 + "!"]})))
    assert said.startswith("words[1]: ") and "ran out of time" in said
