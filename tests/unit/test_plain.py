"""The quick way to accept a value never disagrees with jsonschema."""

import itertools
import random

import pytest

from mcpsh.schema import params
from mcpsh.schema.keywords import Validator
from mcpsh.schema.validation import Schema

SCALARS = [None, True, False, 0, 1, 2, -1, 1.0, 1.5, 10**30, "", "a", "1", "é😀"]
VALUES = [*SCALARS, [], [1], [True], ["a", "b"], [1, "a"], {}, {"a": 1}, {"a": True}, {"a": "a", "b": [1]}]
TYPES = ["string", "integer", "number", "boolean", "object", "array", "null", ["string", "null"]]
RULES = {
    "type": TYPES,
    "enum": [[value] for value in VALUES],
    "const": [1],
    "required": [[], ["a"], ["a", "b"]],
    "additionalProperties": [False, True, {"type": "string"}],
    "patternProperties": [{"a": False}],
    "prefixItems": [[{"type": "string"}]],
    "pattern": ["^b"],
    "format": ["date"],
    "description": ["Words"],
    "default": [None],
    **{name: [0, 1, 1.5] for name in ("minimum", "maximum", "exclusiveMinimum")},
    **{name: [0, 1, 2] for name in ("minLength", "maxLength", "minItems", "maxItems")},
}


def some_schema(dice, depth=2):
    schema = {name: dice.choice(RULES[name]) for name in dice.sample(list(RULES), dice.randint(0, 2))}
    if depth and dice.random() < 0.4:
        schema["properties"] = {name: some_schema(dice, depth - 1) for name in dice.sample("ab", dice.randint(0, 2))}
    elif depth and dice.random() < 0.3:
        schema["items"] = dice.choice([False, some_schema(dice, depth - 1), some_schema(dice, depth - 1)])
    return schema


def test_what_is_accepted_has_no_errors():
    dice = random.Random(1)
    schemas = [{name: rule} for name, rules in RULES.items() for rule in rules]
    schemas += [some_schema(dice) for _ in range(2000)]
    accepted = [
        (schema, value) for schema, value in itertools.product(schemas, VALUES) if Schema(schema).surely_accepts(value)
    ]
    assert len(accepted) > 2000
    assert [(schema, value) for schema, value in accepted if Validator(schema, True).errors(value)] == []


@pytest.mark.parametrize(
    ("tag", "value"),
    [
        ("string min=1 max=2 Words", "é😀"),
        ("integer default=1 min=0 max=3 header=N", 3),
        ("number", 1),
        ("boolean", False),
        ("object", {"any": None}),
        ("string[] enum=a,b max=2", ["a", "b"]),
    ],
)
def test_the_usual_tags_need_no_jsonschema(tag, value):
    schema = params.object_schema([params.parse(f"a {tag}")]) | {"additionalProperties": False}
    assert Schema(schema).surely_accepts({"a": value})
