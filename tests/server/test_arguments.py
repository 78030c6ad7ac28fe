"""Validation, its wording, and the repair of what real clients send."""

import json

import pytest

from tests.support.servers import Http, Stdio


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"numTickets": "two"}, 'numTickets: got "two", expected an integer, at least 1, at most 10.'),
        ({"numTickets": 11}, "numTickets: got 11, expected an integer, at least 1, at most 10."),
        ({"numTickets": None}, "numTickets: got null, expected an integer"),
        ({"numTickets": True}, "numTickets: got true"),
        *(
            ({"numTickets": word}, f'numTickets: got "{word}"')
            for word in ("2.5", "02", " 2", "", "2.0000000000000000001")
        ),
        ({"color": "red"}, 'color: unknown parameter, with the value "red". Did you mean colour?'),
        ({"colour": "blue"}, 'colour: got "blue", expected one of "red", "green".'),
        ({"seats": [1, "x"]}, 'seats[1]: got "x", expected an integer.'),
        ({"window": "yes"}, 'window: got "yes", expected true or false.'),
        ({"branch": "--force"}, 'branch: got "--force", expected a string that does not begin with "-".'),
        ({"serial": "12\n"}, 'serial: got "12\\n", expected a string, matching ^[0-9]+$.'),
        ({"day": "2026-02-30"}, "expected a string, in date format."),
        ({"price": "x" * 5000}, f'price: got "{"x" * 79}…, expected a number.'),
    ],
)
def test_wording(kit, arguments, said):
    result = kit.call("book", **{"numTickets": 1, **arguments})
    assert result.texts[0].startswith("Invalid input: book. ") and said in result.texts[0]
    assert (result.code, kit.record_of(result)["level"]) == ("invalid_input", "INFO")


def test_a_word(write):
    script = write("# @param a word[]\n# @param b? word enum=-x,y\ntool_t() { echo ${a[*]} $b; }")
    with Stdio(script) as server:
        assert server.call("t", a=["v1.2-rc+3", "=a@b:/c,%"], b="-x").text == "v1.2-rc+3 =a@b:/c,% -x"
        said = server.call("t", a=["", "a b", "a\n", "-a", "@a", "$a", "é"]).texts[0]
        assert said.count("expected one word of") == 7


def test_every_fault_is_named_at_once_with_its_schema(kit):
    result = kit.call("book", price="cheap", branch="-x")
    assert all(f" {name}: " in result.texts[0] for name in ("numTickets", "price", "branch"))
    assert json.loads(result.texts[1])["expected"] == {
        "numTickets": {"type": "integer", "minimum": 1, "maximum": 10},
        "price": {"type": "number"},
        "branch": {"type": "string"},
    }


def test_repair_and_defaults(kit):
    sent = {
        "numTickets": "3.0",
        "price": "1.5",
        "window": "false",
        "seats": '[1.0, "2"]',
        "guest": '{"a": "1"}',
        "branch": "7",
        "day": None,
    }
    assert (
        kit.call("book", **sent).text
        == '{"numTickets":3,"price":1.5,"window":false,"seats":[1,2],"guest":{"a":"1"},"branch":"7","colour":"red"}'
    )


def test_variables_of_each_type(write):
    script = write("""
# @param on boolean
# @param ratio number
# @param thing object
# @param counts integer[] default=1,2
# @param none? string[]
# @param word? string
tool_show() { echo "$on $ratio $thing ${counts[1]} ${#none[@]} [$word]"; }
tool_anything() { echo "$1"; }
""")
    with Stdio(script) as server:
        assert server.call("show", on=True, ratio=0.5, thing={"a": ["é"]}).text == 'true 0.5 {"a":["é"]} 2 0 []'
        assert server.call("anything", x=None, y="3").text == '{"x":null,"y":"3"}'
        assert server.result("tools/call", name="anything").text == "{}"


def test_a_given_schema_is_passed_through_enforced_and_binds_nothing(write):
    schema = {
        "type": "object",
        "$defs": {"point": {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}},
        "properties": {"at": {"$ref": "#/$defs/point"}, "note": {"type": ["string", "null"], "default": "unused"}},
    }
    write(json.dumps(schema), "schemas/move.json")
    with Stdio(write('# @input-schema schemas/move.json\ntool_move() { echo "$1${at-}"; }')) as server:
        assert server.result("tools/list")["tools"][0]["inputSchema"] == schema
        assert server.call("move", at='{"x": "4"}', note=None).text == '{"at":{"x":4},"note":null}'
        assert "at.x: missing, expected an integer." in server.call("move", at={}).texts[0]


def test_a_path_stays_under_its_root(write, tmp_path):
    inside = write("", "root/sub/file").resolve()
    write("", "root-sibling/file")
    (tmp_path / "root/in").symlink_to("sub")
    (tmp_path / "root/out").symlink_to(tmp_path / "root-sibling")
    (tmp_path / "root/loop").symlink_to("loop")
    script = write('# @env TOP\n# @param file path root=$TOP\ntool_show() { echo "$file $1"; }')
    with Stdio(script, env={"TOP": str(tmp_path / "root")}) as server:
        for path in ("sub/file", "in/file", str(inside), "sub/../sub/./file"):
            assert server.call("show", file=path).text == f'{inside} {{"file":"{inside}"}}'
        assert server.call("show", file="not/yet").text.startswith(f"{inside.parents[1]}/not/yet ")
        for path in (
            "..",
            "../root-sibling/file",
            "/etc/passwd",
            "out/file",
            "out/new",
            "loop/../out/file",
            "a\0",
            "x" * 5000,
        ):
            result = server.call("show", file=path)
            assert result.code == "invalid_input" and str(tmp_path) not in json.dumps(result)


@pytest.mark.parametrize(
    ("tag", "arguments"),
    [
        ("@param word string pattern=^(a|aa|a?a)+$", {"word": "a" * 200 + "!"}),
        (
            '@input-schema {"type": "object", "patternProperties": {"^(a|aa|a?a)+$": {}}, "additionalProperties": false}',
            {"a" * 200 + "!": 1},
        ),
        (
            '@input-schema {"type": "object", "unevaluatedProperties": false, "patternProperties": {"^(a|aa|a?a)+$": {}}}',
            {"a" * 200 + "!": 1},
        ),
    ],
)
def test_a_hostile_value_does_not_freeze_other_calls(write, tag, arguments):
    with Stdio(write(f"# {tag}\ntool_match() {{ :; }}\ntool_other() {{ echo ok; }}")) as server:
        hostile = server.start_call("match", **arguments)
        assert server.call("other").text == "ok"
        assert not server.unclaimed, "the hostile call was answered first"
        result = server.finish(hostile)
        assert result.code == "invalid_input" and "ran out of time" in result.texts[0]


def test_good_values_pass_on_a_busy_server(write):
    script = write("""
# @param ids string[] pattern=^[a-z0-9]+$
tool_count() { echo "${#ids[@]}"; }
# @param word string pattern=^(a|aa|a?a)+$
tool_match() { :; }
""")
    with Stdio(script) as server:
        hostile = server.start_call("match", word="a" * 200 + "!")
        calls = [server.start_call("count", ids=[f"id{n}" for n in range(2000)]) for _ in range(32)]
        assert [server.finish(call).text for call in calls] == ["2000"] * 32
        assert server.finish(hostile).code == "invalid_input"


def test_clients_are_shown_only_what_they_can_take(write):
    script = write(r"""
# @param word string pattern=(?i)^a$
# @returns phone string pattern=^\d{3}\-\d{4}$
tool_dial() { mcp_set phone 555-0100; }
# @input-schema {"type": "object", "properties": {"n": {"type": "number", "x-mcp-header": "N"}}}
tool_route() { echo "$1"; }
""")
    with Http(script) as server:
        dial, route = server.result("tools/list")["tools"]
        assert dial["inputSchema"]["properties"] == {"word": {"type": "string"}}
        assert dial["outputSchema"]["properties"]["phone"]["pattern"] == r"^\d{3}-\d{4}$"
        assert route["inputSchema"]["properties"] == {"n": {"type": "number"}}
        assert json.loads(server.call("dial", word="A").text) == {"phone": "555-0100"}
        assert server.call("dial", word="b").code == "invalid_input"
        assert server.call("route", n=1.5).text == '{"n":1.5}'


def test_more_faults_than_are_reported(write):
    with Stdio(write("# @param a integer[]\n# @param b string[]\ntool_a() { :; }")) as server:
        assert server.call("a", a=["x"] * 100, b=5).code == "invalid_input"
