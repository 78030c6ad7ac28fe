"""What tags mean, however they are typed, and what a wrong one says."""

import pytest

from mcpsh.base.errors import ScriptError
from tests.support.commands import load


@pytest.fixture
def spec_of(write):
    return lambda content: load(write(content)).spec


@pytest.mark.parametrize(
    ("words", "schema"),
    [
        ("string", {"type": "string"}),
        ("str min=1 max=5 Some text", {"type": "string", "minLength": 1, "maxLength": 5, "description": "Some text"}),
        ("int default=-3 min=-5", {"type": "integer", "minimum": -5, "default": -3}),
        ("float max=0.5", {"type": "number", "maximum": 0.5}),
        ("Bool default=True", {"type": "boolean", "default": True}),
        ("""object default='{"a": 1}'""", {"type": "object", "default": {"a": 1}}),
        ("integer enum=1,2", {"type": "integer", "enum": [1, 2]}),
        ('string enum="a b, c" default="a b"', {"type": "string", "enum": ["a b", "c"], "default": "a b"}),
        (r"string pattern=^\d[[:upper:]_]\$$", {"type": "string", "pattern": r"^\d[A-Z_]\$$"}),
        ("operand format=uri header=Url", {"type": "string", "format": "uri", "x-mcp-header": "Url"}),
        ("path root=/tmp", {"type": "string"}),
        (
            "string[] min=1 enum=a,b default=a",
            {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}, "minItems": 1, "default": ["a"]},
        ),
        ("string name=value pairs, or max=3", {"type": "string", "description": "name=value pairs, or max=3"}),
        ("string One\n#   two\n#   three", {"type": "string", "description": "One two three"}),
    ],
)
def test_params(spec_of, words, schema):
    document = spec_of(f"# @param x {words}\ntool_a() {{ :; }}").tools["a"].input.document
    required = {} if "default" in schema else {"required": ["x"]}
    assert document == {"type": "object", "properties": {"x": schema}, **required, "additionalProperties": False}


@pytest.mark.parametrize(
    "script",
    [
        "#Adds.\n#@param n integer How many\n#@readonly\ntool_a() { :; }",
        "## Adds.\n## @Param n int How many\n## @read-only\nfunction tool_a { :; }",
        "\t#\tAdds.\n\t#\t@param\tn\tinteger\tHow many\n\t#\t@READONLY\n\tfunction tool_a() { :; }",
        "# Adds.\n# @param n integer How many\n# @readonly\n\ntool_a ()\n{\n  inner() { :; }\n}",
        "# -----\n# Adds.\n# @author Someone\n#   of somewhere\n# @return 0\n# @exitcode 1 No\n# @stderr Its complaints\n"
        "# @param n integer How many\n# @readonly\n# shellcheck disable=SC1\n# =====\ntool_a() ( : )",
        "#!/bin/bash\n# The header.\n\n# Adds.\n# @param n integer How many\n# @readonly\n\n# shellcheck disable=SC1\ntool_a() { :; }",
    ],
)
def test_loose_typing(bash, write, script):
    tool = load(write(script), bash).spec.tools["a"]
    assert (tool.description, tool.annotations) == ("Adds.", {"readOnlyHint": True, "idempotentHint": True})
    assert tool.input.document["properties"] == {"n": {"type": "integer", "description": "How many"}}


def test_annotations_and_limits(spec_of):
    tool = spec_of(
        "# @title A b\n# @destructive\n# @idempotent\n# @closed-world\n# @timeout 2 min\n# @max-output 50k is plenty\n# @concurrency 3\ntool_a() { :; }"
    ).tools["a"]
    assert tool.annotations == {"destructiveHint": True, "idempotentHint": True, "openWorldHint": False}
    assert (tool.title, tool.limits) == ("A b", (120, 51200, 3, None))


def test_inline_json_runs_to_its_closing_brace(spec_of):
    tool = spec_of('# @input-schema {\n#   "type": "object", "title": "}"\n# }\n# Prose.\ntool_a() { :; }').tools["a"]
    assert (tool.input.document, tool.description) == ({"type": "object", "title": "}"}, "Prose.")


@pytest.mark.parametrize(
    ("script", "of_server", "of_tool"),
    [
        ("#!/bin/bash\n# @timeout 5\n\ntool_a() { :; }", 5, None),
        ("#!/bin/bash\n# @timeout 5\ntool_a() { :; }", None, 5),
        ("# @timeout 5\n# @readonly\n\ntool_a() { :; }", None, 5),
        ("# @timeout 5\n\n# @timeout 6\n\ntool_a() { :; }", 5, 6),
        ("# A licence.\n\n# @timeout 5\nset -e\ntool_a() { :; }", 5, None),
    ],
)
def test_which_block_is_the_header(spec_of, script, of_server, of_tool):
    loaded = spec_of(script)
    assert (loaded.header.limits.timeout, loaded.tools["a"].limits.timeout) == (of_server, of_tool)


@pytest.mark.parametrize(
    ("script", "is_for_all"),
    [
        ("# @env K secret\nget() { :; }", True),
        ("# A licence.\n\n# @env K secret\n\nget() { :; }", True),
        ("# @env K secret\ntool_b() { :; }", False),
        ("# @env K secret\n# @prompt\nask() { :; }", False),
    ],
)
def test_a_setting_above_a_first_helper_is_in_the_header(spec_of, script, is_for_all):
    header = spec_of(script + "\ntool_a() { :; }").header
    assert [(env.name, env.secret) for env in header.env] == [("K", True)] * is_for_all


def test_identity(spec_of):
    assert spec_of("tool_a() { cat <<EOF\n# @server fake\nEOF\n}").header[:3] == ("tools", "0.0.0", None)
    assert spec_of("# @server mine 2.0\ntool_a() { :; }\n# @instructions Use\n#   well.").header[:3] == (
        "mine",
        "2.0",
        "Use well.",
    )


def test_settings_are_bound_before_the_script_runs(write):
    script = write(
        '# @env A default="x y" secret Text\n# @env B?\n# @env C default=no\nset -u\nSEEN="$A|$B|$C"\ntool_a() { :; }'
    )
    assert load(script, C="yes").manifest.variables["SEEN"] == "x y||yes"


def test_tools_are_the_scripts_own_functions_in_order(bash, write):
    write("tool_m() { :; }\nsource ./lib/inner.sh\n# From a library.\ntool_b() { :; }", "lib/outer.sh")
    write("tool_x() { :; }", "lib/inner.sh")
    script = write("""tool_z() { :; }
source "$MCP_SCRIPT_DIR/lib/outer.sh"
tool_a-1.x() { :; }
# @private
# @parma left alone
tool_hidden() { :; }
# @parma left alone
prompt_user() { :; }
eval 'tool_made() { :; }'
false && tool_never() { :; }
""")
    tools = load(
        script, bash, **{"BASH_FUNC_tool_inherited%%": "() { :; }", "BASH_ENV": str(write("tool_env() { :; }", "env"))}
    ).spec.tools
    assert list(tools) == ["z", "m", "x", "b", "a-1.x", "made"]
    assert tools["b"].description == "From a library."


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ("@parma x string", "Write @param."),
        ("@params x string", "Write @param."),
        ("@timout 5", "Write @timeout."),
        ("@redonly", "Write @readonly."),
        ("@param x integer mx=3", "Write max=."),
        ("@param x integer minimum=3", "Write min=."),
        ("@param x strng", "Write string."),
        ("@param x The thing", "'The' is not a type"),
        ("@param x", "needs a name and a type"),
        ("@param my-name string", "cannot be the name"),
        ("@param first string", "already given at"),
        ("@param x integer default=ten", "not of type integer"),
        ("@param x integer default=0 min=1", "breaks min="),
        ("@param x string enum=a,b default=c", "breaks enum="),
        ("@param x string pattern=^a default=c", "breaks pattern="),
        ("@param x operand default=-r", "does not begin with -"),
        ("@param x word default='a b'", "the rule for a word"),
        ("@param x integer min=2 max=1", "greater than max="),
        ("@param x integer min=1 min=2", "given twice"),
        ('@param x string default="a b', "not closed"),
        ("@param x string pattern=(", "not a regular expression"),
        ("@param x string pattern=[:digit:]", "inside brackets"),
        ("@param x boolean min=1", "does not apply"),
        ("@param x number header=X", "header="),
        ("@param x path", "root="),
        ("@param x path root=$NOWHERE", "not declared"),
        *(
            (f"@param {name} string", "acts on the variable")
            for name in ("PATH", "IFS", "BASH_ENV", "LD_PRELOAD", "REPLY")
        ),
        ("@param trusted string", "a global variable"),
        ("@param SETTING string", "an @env setting"),
        ('@input-schema {"type": "object"}', "contradicts @param"),
        ("@output-schema {oops}", "not valid JSON"),
        ("@output-schema missing.json", "no schema file"),
        ('@output-schema {"type": "text"}', "the schema is wrong at $.type"),
        ('@output-schema {"$ref": "https://example.invalid/a.json"}', "never fetched"),
        ('@output-schema {"$schema": "urn:mine"}', "not supported"),
        ("@destructive", "contradicts @readonly"),
        ("@timeout soon", "30s"),
        ("@concurrency 0", "above zero"),
        ("@stderr loud", "tail, hide or merge"),
        ("@env 1A", "cannot be the name"),
        ("@confirm Delete {frist}?", "not a parameter"),
        ("@confirm Delete $first?", "Write {first}."),
        ("@confirmation Sure?", "Write @confirm."),
        ("@idempotent @confirm Sure?", "@confirm does not start its line"),
        ("@timeout 5 @stderr hide", "@stderr does not start its line"),
        ("@param x string Some text. @private", "@private does not start its line"),
        ("@idempotent false", "takes no value"),
        ("@closed-world=No", "takes no value"),
        ("@env KEY secert The key", "does not mark a secret"),
        ("@param key string secrt The key", "does not mark a secret"),
        ("@env KEY string secret The key", "a setting has no type"),
        ("@param f path root=$MCP_STATE_DIR", "no tag can name it"),
        ("@param x string enum=a|b", "a,b"),
        ("@param x string? Text", "x? string"),
        ("@complete first nothing", "no function"),
        ("@resource a://{?query}", "cannot be matched"),
    ],
)
def test_a_wrong_tag_gives_its_line_cause_and_fix(write, tag, said):
    script = write(f"# @env SETTING\ntrusted=1\n# @param first string\n# @readonly\n# {tag}\ntool_a() {{ :; }}")
    with pytest.raises(ScriptError) as raised:
        load(script)
    [problem] = raised.value.diagnostics
    assert problem.where == (script, 5) and said in str(problem) and problem.fix


@pytest.mark.parametrize("words", ["confirm:Sure?", "confirm=Sure?", "confirm: Sure?", "confirm = Sure?"])
def test_a_colon_or_an_equals_sign_may_follow_a_tag(spec_of, words):
    tool = spec_of(f"# @home:page is prose, as is `@private`.\n# @{words}\ntool_a() {{ :; }}").tools["a"]
    assert (tool.confirm, tool.description) == ("Sure?", "@home:page is prose, as is `@private`.")


@pytest.mark.parametrize(
    ("words", "is_secret"),
    [("secret=true", True), ("secret: The key", True), ("default=x (secret)", True), ("secrets, one a file", False)],
)
def test_secret_typed_loosely(spec_of, words, is_secret):
    assert spec_of(f"# @env K {words}\n\ntool_a() {{ :; }}").header.env[0].secret == is_secret


@pytest.mark.parametrize(
    "script",
    [
        "# @confirm Sure?\nLIMIT=3\ntool_a() { :; }",
        "# @private\n\n# Does it.\ntool_a() { :; }",
        "tool_a() {\n  # @confirm Sure?\n  :\n}",
        "# @confirm Sure?\ntrue && tool_a() { :; }",
        '# @confirm("Sure?")\ntool_a() { :; }',
        "# Deletes it. @confirm Sure?\ntool_a() { :; }",
    ],
)
def test_a_misplaced_guard_stops_the_load(spec_of, script):
    with pytest.raises(ScriptError, match=r"belongs to no function|does not start its line"):
        spec_of(script)


def test_the_guards_of_functions_that_are_not_served_are_left_alone(spec_of):
    script = "# @confirm Sure?\n# tool_old() { :; }\n\n# New.\ntool_a() { :; }\nif false; then\n  # @confirm Sure?\n  tool_b() { :; }\nfi"
    assert list(spec_of(script).tools) == ["a"]


@pytest.mark.parametrize(
    "line",
    ['x="use <<EOF"', "x='<<EOF'", ": # as in <<EOF", "x=$((1 <<EOF))", "cat <<<EOF", 'x="over\n<<EOF\nlines"'],
)
def test_what_only_looks_like_a_here_document_hides_no_tag(spec_of, line):
    script = f'{line}\n# @confirm Sure?\ntool_a() {{ :; }}\n# @private\ntool_b() {{ x="$(cat <<EOF\n# @server fake\nEOF\n)"; }}'
    loaded = spec_of(script)
    assert ({name: tool.confirm for name, tool in loaded.tools.items()}, loaded.header.name) == (
        {"a": "Sure?"},
        "tools",
    )


@pytest.mark.parametrize("line", ["ROOT=${ROOT:-/srv}", 'export ROOT="$ROOT"', ': "${ROOT:=/srv}"'])
def test_a_global_that_kept_its_inherited_value_is_still_a_global(write, line):
    with pytest.raises(ScriptError, match="a global variable"):
        load(write(f"one() {{ :; }}\ntwo()\n{{\n:\n}}\n{line}\n# @param ROOT string\ntool_a() {{ :; }}"), ROOT="/data")


@pytest.mark.parametrize("line", ["@prompt/core and friends.", "@server.example.com is up.", "@param[in] 1 The JSON"])
def test_prose_may_start_like_a_tag(spec_of, line):
    assert spec_of(f"# {line}\ntool_a() {{ :; }}").tools["a"].description == line


@pytest.mark.parametrize(
    "command",
    ['tee "$(pwd)/a" <<END >"$x"\n# @private\nEND', "awk '\n1' <<END\n# @private\nEND", "echo 'a\n# @private\nb'"],
)
def test_a_guard_inside_data_is_only_data(spec_of, command):
    assert list(spec_of(f"tool_a() {{\n{command}\n}}").tools) == ["a"]


def test_an_unindented_assignment_in_a_function_makes_no_global(write):
    assert load(write("# @param NAME? string\ntool_a() {\nNAME=${NAME:-world}\n}"), NAME="host").spec.tools


def test_a_shared_parameter(spec_of, write):
    write("# @shared-param n integer min=1 How many\nset -u", "params.sh")
    spec = spec_of(
        '# @shared-param who string default=Ann Who\n\nsource "$MCP_SCRIPT_DIR/params.sh"\n'
        "# @param n\n# @param who\ntool_a() { :; }\n# @param n?\ntool_b() { :; }\n# @param n boolean\ntool_c() { :; }\ntool_d() { :; }"
    )
    a, b, c, d = (tool.input.document for tool in spec.tools.values())
    n = {"type": "integer", "minimum": 1, "description": "How many"}
    assert a["properties"] == {"n": n, "who": {"type": "string", "default": "Ann", "description": "Who"}}
    assert (a["required"], b["properties"], b.get("required")) == (["n"], {"n": n}, None)
    assert c["properties"] == {"n": {"type": "boolean"}} and not d.get("properties")


@pytest.mark.parametrize(
    ("shared", "line", "cause"),
    [
        ("n integre", 1, "is not a type"),
        ("m integer", 3, "there is no @shared-param n"),
        ("n integer\n# @shared-param n string", 2, "already given"),
        ("n path root=$UNDECLARED", 3, "not declared"),
    ],
)
def test_a_wrong_shared_parameter_is_reported_once(spec_of, shared, line, cause):
    with pytest.raises(ScriptError) as raised:
        spec_of(f"# @shared-param {shared}\n\n# @param n\ntool_a() {{ :; }}")
    [(where, said, _)] = raised.value.diagnostics
    assert where.line == line and cause in said
