"""Editing JSON that has comments."""

import json

from hypothesis import given
from hypothesis import strategies as st

from mcpsh.authoring.install import client_file
from tests.support.strategies import VALUES


@given(
    st.dictionaries(st.sampled_from("abc"), st.dictionaries(st.sampled_from("abc"), VALUES)),
    VALUES,
    st.sampled_from([None, 2, "\t"]),
)
def test_editing_jsonc_changes_one_value_and_keeps_the_comments(content, value, indent):
    written = "// {top\n" + json.dumps(content, indent=indent)[:-1] + "," * bool(content) + ' /* "end" } */}'
    edited = client_file.with_value(written, ["a", "b"], value)
    assert client_file.loads(edited) == {**content, "a": {**content.get("a", {}), "b": value}}
    assert "// {top" in edited and '/* "end" } */' in edited
