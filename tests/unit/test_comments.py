"""Any comment block gives a sound spec, or errors with a place."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mcpsh.base.errors import Diagnostic, Location
from mcpsh.schema.validation import Schema
from mcpsh.script import reader, scanner, tags

WORDS = st.sampled_from(
    """a b? PATH string integer number boolean object operand path int[] string[] object[] default= default=1 default=a,b default=[1]
    default={} default=[null] default=1e999 min=1 max=-1 min=x max=1.5 enum=1,2 enum=, enum={} pattern=( pattern=[[:x:]] pattern=a{99999999999}
    pattern=[a$ root=. root=$A header=H format=date "a ' { } {} [] {"type":"object"} {"type":"object","$ref":"#/x"} {"$schema":1} {"$id":"[","$ref":"//["}
    {"properties":{"a":true},"type":"object"} 5m 0 secret a://{b} a://{ {a} text/plain tool_a tail ~""".split()
)

TAG_LINES = st.tuples(
    st.sampled_from([*sorted(tags.KNOWN_TAGS), "param", "param", "parma", ""]),
    st.lists(WORDS | st.text(max_size=4), max_size=5),
)


@given(
    st.lists(
        TAG_LINES.map(lambda tag: f"# @{tag[0]} {' '.join(tag[1])}") | st.sampled_from(["", "#", "#   more", "x=1"]),
        max_size=5,
    )
)
def test_tags_give_a_sound_catalogue_or_located_problems(lines):
    path = Path("/nowhere/tools.sh")
    source = scanner.SourceFile(path, "\n".join([*lines, "tool_a() { :; }"]))
    spec = reader.read_spec({path: source}, {"tool_a": Location(path, len(source.lines))}, ())
    assert all(isinstance(problem, Diagnostic) and problem.fix for problem in spec.errors)
    for entry in spec.entries:
        entry.input.verify()
        for param in entry.params:
            assert "default" not in param.schema or not Schema(param.schema).errors(param.schema["default"])
