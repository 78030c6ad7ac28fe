"""Matching a URI against a template."""

import random
import re

import pytest

from mcpsh.schema.patterns import MatchTimeout
from mcpsh.script.specs import UriTemplate


def test_it_splits_a_uri_as_a_greedy_regular_expression_does():
    chance = random.Random(1)

    def some(least, most):
        return "".join(chance.choices("aaa--//?\n", k=chance.randint(least, most)))

    for _ in range(5000):
        template = pattern = uri = "s:"
        for name in "wxyz"[: chance.randint(1, 4)]:
            plus, literal = chance.choice(["", "+"]), some(0, 2)
            template += f"{{{plus}{name}}}{literal}"
            pattern += f"(?P<{name}>{'.' if plus else '[^/?#]'}+){re.escape(literal)}"
            uri += some(0, 3) + literal
        found = re.fullmatch(pattern, uri)
        assert UriTemplate(template).match(uri) == (found and found.groupdict()), (template, uri)


def test_a_long_uri_gets_its_verdict():
    template = UriTemplate("s://{a}-{b}-{c}.txt")
    assert template.match(f"s://{'-' * 2**20}/.txt") is None
    assert template.match(f"s://{'-' * 2**20}.txt") == {"a": "-" * (2**20 - 4), "b": "-", "c": "-"}


def test_running_out_of_time_is_not_a_mismatch():
    with pytest.raises(MatchTimeout, match="ran out of time"):
        UriTemplate("s://{+a}<{b}>{+c}").match("s://a<b>" + "</>" * 2**20)
