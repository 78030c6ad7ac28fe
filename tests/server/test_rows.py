"""Nested fields, and `mcp_rows`."""

import csv
import io
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.base.errors import ScriptError
from tests.support.commands import load
from tests.support.servers import Stdio

SCRIPT = """# @env PIN default=pin-4711 secret
set -o pipefail
feed() { if [[ -n $file ]]; then cat "$file"; else printf %s "$input"; fi | eval "mcp_rows $words"; }

# @param input? string
# @param file? string
# @param words string
# @returns rows[].id     integer
# @returns rows[].name   string
# @returns rows[].score? number
# @returns rows[].ok?    boolean
# @returns rows[].note?  string
tool_rows() { feed; }

# @param input string
# @param words string
# @returns any? object[]
# @returns ids? integer[]
# @returns page?.rows[].at.x integer
# @returns one? string
tool_other() { feed; }

# @param code string
# @returns ids integer[]
tool_ids() { eval "$code"; }

# @param code string
# @returns owner.id    integer
# @returns owner.name? string
# @returns owner.age?  integer
tool_run() { eval "$code"; }
"""
ROWS = [{"id": 1, "name": "Ann", "score": 0.5, "ok": True}, {"id": 2, "name": "", "note": "***"}]


@pytest.fixture(scope="module")
def server(bash, tmp_path_factory):
    script = tmp_path_factory.mktemp("rows") / "tools.sh"
    script.write_text(SCRIPT)
    with Stdio(script, "--bash", bash) as server:
        yield server


def test_the_schema_of_nested_fields(write):
    tags = [
        "rows[].id integer The id",
        "rows object[] max=9 The rows",
        "rows[].tags? string[]",
        "owner.name? string",
        "at.x number",
    ]
    schema = load(write("".join(f"# @returns {tag}\n" for tag in tags) + "tool_a() { :; }")).spec.tools["a"].output
    columns = {
        "id": {"type": "integer", "description": "The id"},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    assert schema.document == {
        "type": "object",
        "properties": {
            "rows": {"type": "array", "items": {"type": "object", "properties": columns, "required": ["id"]}, "maxItems": 9, "description": "The rows"},
            "owner": {"type": "object", "properties": {"name": {"type": "string"}}},
            "at": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
        },
        "required": ["rows", "at"],
    }  # fmt: skip


@pytest.mark.parametrize("names", [["disk", "disk.free"], ["disk.free", "disk"], ["p99.9"]])
def test_a_name_with_a_dot_that_cannot_be_a_path(write, names):
    script = write("".join(f"# @returns {name} number\n" for name in names) + "tool_a() { :; }")
    assert load(script).spec.tools["a"].output.document["required"] == names


@pytest.mark.parametrize("first", ["a string[]", "a[].b string"])
def test_a_field_cannot_be_of_two_kinds(write, first):
    with pytest.raises(ScriptError, match=r"tools\.sh:2: a is both"):
        load(write(f"# @returns {first}\n# @returns a.c string\ntool_a() {{ :; }}"))


@pytest.mark.parametrize(
    "code",
    [
        "mcp_set owner.id 1; mcp_set owner.age 3; mcp_set owner.age null",
        """mcp_set owner '{"id": 1, "name": null}'""",
        """echo '{"owner": {"id": 1, "age": null}}'""",
        """echo '{"owner.id": 1}'""",
    ],
)
def test_nested_fields_and_nulls(server, code):
    assert server.run(code)["structuredContent"] == {"owner": {"id": 1}}


def test_null_for_a_required_field_is_still_wrong(server):
    assert "owner.id: got null" in server.run("""echo '{"owner": {"id": null}}'""").texts[0]


@pytest.mark.parametrize("save", [str, lambda t: t.replace("\n", "\r\n"), "\ufeff{}".format, "{}\n".format, str.rstrip])
@pytest.mark.parametrize(
    ("flags", "content"),
    [
        ("", "1\tAnn\t.5\tt\n 2\t\t\t\tpin-4711\n"),
        ("--header", "NOTE\tok\tid\tname\tscore\n\tTRUE\t1\tAnn\t0.5\npin-4711\t\t2\t\t\n"),
        ("--csv", '1,"Ann",5e-1,1,\n2,,,,pin-4711\n'),
        ("--header --csv", 'id, name,score,ok,note\n1,Ann,0.5,true,\n2,"",,,"pin-4711"\n'),
        ("--json", '[{"id": 1, "name": "Ann", "score": 0.5, "ok": 1},\n{"id": 2, "name": "", "ok": null, "note": "pin\\u002d4711"}]\n'),
        ("--json", "".join(json.dumps(row, indent=1) + "\n" for row in ROWS)),
    ],
)  # fmt: skip
def test_each_format_as_programs_write_it(server, flags, content, save):
    content = content.rstrip("\n") if save is str.rstrip else save(content)
    assert server.call("rows", input=content, words=f"rows {flags}")["structuredContent"] == {"rows": ROWS}


@pytest.mark.parametrize(
    ("flags", "content"), [("", ""), ("", "\n"), ("--csv --header", ""), ("--header", "id\tname\n"), ("--json", "\n")]
)
def test_no_input_is_an_empty_list(server, flags, content):
    assert server.call("rows", input=content, words=f"rows {flags}")["structuredContent"] == {"rows": []}


@pytest.mark.parametrize(
    ("words", "content", "expected"),
    [
        ("ids", "1\n2\n", {"ids": [1, 2]}),
        ("ids", "1\r  \r2\r", {"ids": [1, 2]}),
        ("any --csv --header", "a,,\n1,,\n", {"any": [{"a": "1"}]}),
        ("any --header", "a\npin\x1b[01;31m-47\x1b[m11\n", {"any": [{"a": "***"}]}),
        ("any --csv --header", "a,b\n1,x\n", {"any": [{"a": "1", "b": "x"}]}),
        ("page.rows", "7\n", {"page": {"rows": [{"at": {"x": 7}}]}}),
    ],
)
def test_other_kinds_of_list(server, words, content, expected):
    assert server.call("other", input=content, words=words)["structuredContent"] == expected


@pytest.mark.parametrize(
    ("flags", "content", "said"),
    [
        ("", "1\ta\n2\tb\t1\tt\tn\tmore\n", "In row 2 of rows, column 6 is one too many"),
        ("", "1\ta\nx\tb\n", 'In row 2 of rows, column id: got "x", expected an integer.'),
        ("--csv", "1,a,,maybe\n", 'In row 1 of rows, column ok: got "maybe", expected true or false.'),
        ("", "1\n", "In row 1 of rows, column name: missing"),
        ("--csv", '1,a\n2,"open\n', "In line 2 of the CSV for rows, column 2: its closing quote"),
        ("--csv --header", "id;name\n1;a\n", 'no column id, only ["id;name"]'),
        ("--csv --header", "id,name,ID\n", 'the column "id" twice'),
        ("--json", '{"id": 1, "name": "a"}\n{"id": "x", "name": "b"}', 'rows[1].id: got "x"'),
        ("--json", '{"id": 1, "id": 2}', 'the name "id" is there twice'),
        ("--json", "[{}", "line 1 column 4"),
    ],
)
def test_a_wrong_row_is_named_with_its_column(server, flags, content, said):
    result = server.call("rows", input=content, words=f"rows {flags}")
    assert result.code == "invalid_output" and said in server.record_of(result)["detail"]


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("", "Write mcp_rows NAME"),
        ("any --json --csv", "Write mcp_rows NAME"),
        ("nope", "Add `@returns"),
        ("one", "not a list"),
        ("any", "or pass --header"),
    ],
)
def test_a_wrong_use_is_the_authors_fault(server, words, fix):
    result = server.call("other", input="", words=words)
    assert result.code == "internal_error" and fix in server.record_of(result)["detail"]


def test_rows_add_up(server):
    result = server.run("for n in 1 2; do echo $n | mcp_rows ids; done", "ids")
    assert result["structuredContent"] == {"ids": [1, 2]}


@pytest.mark.parametrize(
    "code",
    [
        "{ seq 200000; echo never read; } | mcp_rows ids",
        "{ seq 1000000; echo never read; } | mcp_rows ids --json",
        "seq 3000000 | mcp_rows ids",
    ],
)
def test_rows_past_the_limit_are_not_read(server, code):
    assert server.run(code, "ids").code == "result_too_large"


CELLS = st.lists(st.sampled_from(['"', ",", "\n", "\r", "\r\n", "\t", " ", "\\", "\ufeff", "null"]) | st.text(st.characters(codec="utf-8", exclude_characters="\0\x1b"), max_size=3), max_size=5).map("".join)  # fmt: skip


@given(st.lists(CELLS, max_size=4), st.sampled_from(["--csv", "--json"]))
@example(["x" * 200_000], "--csv")
def test_rows_survive_any_text_in_a_cell(server, cells, flag):
    rows, written = [{"id": number, "name": cell} for number, cell in enumerate(cells)], io.StringIO()
    csv.writer(written).writerows(row.values() for row in rows)
    content = written.getvalue() if flag == "--csv" else "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (file := server.folder / "rows").write_bytes(content.encode())
    assert server.call("rows", file=str(file), words=f"rows {flag}")["structuredContent"] == {"rows": rows}
