"""Numbers and paths reach a function, and come back from it, with the value that was sent."""

import json
import pickle
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpsh.base import jsontext
from tests.support.commands import mcpsh
from tests.support.servers import Stdio

NUMBERS = [
    ("0.00001", "0.00001"),
    ("1e-5", "0.00001"),
    ("1.000000000000000001", "1.000000000000000001"),
    ("1e23", "1" + "0" * 23),
    ("-1.50E+30", "-15" + "0" * 29),
]
SCRIPT = """
# @param n number flag=-n
# @param all? number[]
tool_show() { echo "$n ${MCP_ARGV[*]} $1"; }
# @param n integer max=100000000000000000000000
tool_whole() { echo "$n"; }
# @param n number min=0.00001 max=1
tool_bounded() { echo "$n"; }
# @param n number default=1e-7 enum=0.0000001,1.000000000000000001
tool_chosen() { echo "$n"; }
# @param n number
# @confirm Pay {n}?
tool_pay() { echo "$n"; }
# @ask n number How much?
tool_ask() { echo "$n"; }
tool_any() { echo "$1"; }
# @param n string
# @returns n number
# @returns rows[].n number
tool_helpers() { mcp_set n "$n"; echo "$n" | mcp_rows rows; echo "{\\"n\\":$n}" | mcp_rows rows --json; }
# @param n string
# @returns n number
tool_printed() { echo "{\\"n\\":$n}"; }
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    script = tmp_path_factory.mktemp("numbers") / "tools.sh"
    script.write_text(SCRIPT)
    return script


@pytest.fixture(scope="module")
def server(script):
    with Stdio(script) as server:
        yield server


def call_with(server, tool, written):
    """Send the arguments as this very text, since Python would round their numbers."""
    message = server.message("tools/call", name=tool, arguments="ARGUMENTS")
    server.process.stdin.write(json.dumps(message).replace('"ARGUMENTS"', written).encode() + b"\n")
    server.process.stdin.flush()
    return server.finish(message["id"])


@pytest.mark.parametrize(("written", "digits"), NUMBERS)
def test_a_number_arrives_in_plain_digits(server, written, digits):
    for n in (written, f'"{written}"'):
        result = call_with(server, "show", f'{{"n":{n},"all":[{n}]}}')
        assert result.text == f'{digits} -n {digits} {{"n":{digits},"all":[{digits}]}}'
    assert call_with(server, "any", f'{{"a":{{"b":[{written}]}}}}').text == f'{{"a":{{"b":[{digits}]}}}}'


@pytest.mark.parametrize(
    ("tool", "written", "digits"),
    [
        ("whole", "1e23", "1" + "0" * 23),
        ("whole", "9007199254740993.0", "9007199254740993"),
        ("whole", "1.00000000000000000000001e23", None),
        ("whole", "1.000000000000000001", None),
        ("bounded", "1e-5", "0.00001"),
        ("bounded", "1.000000000000000001", None),
        ("bounded", "0.000009999999999999999999999", None),
        ("chosen", "null", "0.0000001"),
        ("chosen", "1.0000000000000000010", "1.000000000000000001"),
        ("chosen", "1.0", None),
    ],
)
def test_rules_are_checked_on_the_exact_value(server, tool, written, digits):
    result = call_with(server, tool, f'{{"n":{written}}}')
    assert result.text == digits if digits else result.code == "invalid_input"


@pytest.mark.parametrize("written", ["1e999", "-1e309", "1e-999", f"1e{'9' * 5000}", f"0.{'1' * 5000}"], ids=len)
def test_a_number_that_is_too_long_to_write_out_is_refused_by_name(server, written):
    for tool, arguments, name in (
        ("whole", '{"n":%s}', "n"),
        ("show", '{"n":"%s"}', "n"),
        ("any", '{"a":[%s]}', "a[0]"),
    ):
        result = call_with(server, tool, arguments % written)
        assert result.code == "invalid_input" and f" {name}: got {written[:20]}" in result.texts[0]


def test_many_large_exponents_cannot_fill_the_memory(server):
    assert call_with(server, "any", f'{{"a":[{"1e308," * 60_000}1]}}').code == "invalid_input"


@pytest.mark.parametrize(("written", "digits"), NUMBERS[1:4])
def test_confirmations_and_answers(script, written, digits):
    paid = mcpsh("call", script, "pay", "--args", f'{{"n":{written}}}', stdin="y\n")
    assert f"Pay {digits}?" in paid.stderr and paid.stdout == f"{digits}\n"
    assert mcpsh("call", script, "ask", stdin=f"1e999\n{written}\n").stdout == f"{digits}\n"


@pytest.mark.parametrize("written", [written for written, _ in NUMBERS])
def test_a_result_keeps_its_numbers(server, written):
    n = Decimal(written)
    assert json.loads(server.call("printed", n=written).text, parse_float=Decimal) == {"n": n}
    assert json.loads(server.call("helpers", n=written).text, parse_float=Decimal) == {"n": n, "rows": [{"n": n}] * 2}


def test_a_job_keeps_its_numbers(write):
    script = write('# @param n number\n# @returns n number\n# @background\ntool_a() { mcp_set n "$n"; }')
    assert "1.000000000000000001" in mcpsh("call", script, "a", "--args", '{"n":1.000000000000000001}').stdout


WRITTEN = st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,22})?([eE][+-]?[0-9]{1,2})?", fullmatch=True)


@given(WRITTEN, WRITTEN)
def test_numbers_compare_and_encode_as_decimals(first, second):
    a, b = pickle.loads(pickle.dumps(jsontext.parse(f"[{first},{second}]")))
    x, y = Decimal(first), Decimal(second)
    assert (a < b, a <= b, a == b, a != b, a >= b, a > b) == (x < y, x <= y, x == y, x != y, x >= y, x > y)
    assert Decimal(jsontext.compact(a)) == Decimal(jsontext.compact_digits(a)) == x and int(a) == int(x)
    assert "e" not in jsontext.compact_digits(a).lower()


PATHS = """# @env NOTES

# @param file path root=$NOTES
tool_show() { echo "$file"; }
# @param file path root=$NOTES
tool_remove() { rm "$file"; }
tool_root() { echo "$NOTES"; }
"""


@pytest.fixture
def notes(write, tmp_path):
    return write("text", "home/notes/README.md").parent.resolve()


def test_a_link_is_passed_as_the_link(write, notes):
    (notes / "sub").mkdir()
    links = {"link.md": "README.md", "dir": "sub", "out": "..", "../back": "notes/README.md", "../alias": "notes"}
    for name, target in links.items():
        (notes / name).symlink_to(target)
    with Stdio(write(PATHS), env={"NOTES": str(notes)}) as server:
        for sent, meant in {
            "dir": "dir",
            "dir/": "sub",
            "dir/.": "sub",
            "dir/../link.md": "link.md",
            "../alias": "",
        }.items():
            assert server.call("show", file=sent).text == str(notes / meant)
        for sent in ("out", "../back", "out/back"):  # the target is outside, or the link is
            assert server.call("remove", file=sent).code == "invalid_input"
        server.call("remove", file="link.md")
    assert (notes / "README.md").exists() and not (notes / "link.md").is_symlink()


@pytest.mark.parametrize("root", ["~/notes", "$HOME/notes", "file://{}"])
def test_a_path_is_the_place_that_was_meant(write, notes, root):
    with Stdio(write(PATHS), env={"HOME": str(notes.parent), "NOTES": root.format(notes)}) as server:
        assert server.call("root").text == str(notes)
        for sent in ("~/notes/a b", "${HOME}/notes/a b", f"file://{notes}/a%20b", f"file://localhost{notes}/a b"):
            assert server.call("show", file=sent).text == f"{notes}/a b"
        for sent in ("./~/a", "~$lock.docx", "~draft", "file:1.txt", "10:30.md"):
            assert server.call("show", file=sent).text == str(notes / sent)
        for sent in (
            "~",
            "~/a",
            "~ada/a",
            "file:///a",
            f"file://host{notes}/a",
            f"file://{notes}/%00",
            "s3://a/b",
            "C:\\a",
        ):
            assert server.call("show", file=sent).code == "invalid_input"
