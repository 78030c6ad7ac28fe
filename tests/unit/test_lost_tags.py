"""A tag is honoured or stops the load, wherever it is written and whatever makes its function."""

import pytest

from mcpsh.base.errors import ScriptError
from tests.support.commands import load


def refusal(script, bash="bash"):
    with pytest.raises(ScriptError) as raised:
        load(script, bash)
    return str(raised.value)


@pytest.mark.parametrize(
    "tag",
    ["@confirm Really?", "@private", "@confrim Really?", "@ask x string Which?", "@background", "@param x string"],
)
@pytest.mark.parametrize(
    "form", ["tool_a() {{ # {}\n:\n}}", "tool_a() {{ :; }} # {}", "function tool_a {{  ##{}\n:\n}}"]
)
def test_a_tag_after_code(write, form, tag):
    assert "tools.sh:2: " in refusal(write(f"tool_b() {{ :; }}\n{form.format(tag)}"))


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("tool_a() {\n:\n} # @private", 3),
        ("tool_a() {\n# @ask x string Which?\n:\n}", 2),
        ("set -e\n# Does it. @ask x string Which?\ntool_a() { :; }", 2),
        ("# Does it. @param x string\ntool_a() { :; }", 1),
        ("# @ param x string\ntool_a() { :; }", 1),
        ("# - @parma x string\ntool_a() { :; }", 1),
        ("# Does it.\n# @param x string\n\n# @param y string\ntool_a() { :; }", 2),
        ("tool_b() { :; }\n# @timeout 5\n\n# Does it.\ntool_a() { :; }", 2),
        ("tool_b() { :; }\n# @background\n\n# More.\n\n# @readonly\n\ntool_a() { :; }", 2),
        ("tool_b() { :; }\n# @prompt\n\n# @param x string\nprompt_a() { :; }", 2),
    ],
)
def test_a_tag_that_would_miss_its_function(write, script, line):
    assert f"tools.sh:{line}: " in refusal(write(script))


@pytest.mark.parametrize(
    "script",
    [
        "# A script.\n# @param $1 The file\n\n# Does it.\ntool_a() { :; }",
        "x=1\n# @param x string\n# tool_old() { :; }\n\n# Does it.\ntool_a() { :; }",
        "# Takes no @param of any kind, so @ask me.\n# - @ada wrote it\ntool_a() { :; }",
        'tool_a() { echo "a # @timeout 5"; }',
        "# @param x string\n\n# Helps.\nhelper() { :; } # @param x string\ntool_a() { :; }",
    ],
)
def test_what_is_no_tag_of_a_tool_is_left_alone(write, script):
    assert list(load(write(script)).spec.tools) == ["a"]


@pytest.mark.parametrize("bullet", ["-", "*", "+", "•", "1."])
def test_tags_in_a_list(write, bullet):
    tool = load(
        write(f"# Does it.\n# {bullet} @param x string\n# {bullet} @confirm Sure?\ntool_a() {{ :; }}")
    ).spec.tools["a"]
    assert (tool.description, tool.params[0].name, tool.confirm) == ("Does it.", "x", "Sure?")


@pytest.mark.parametrize(
    ("keys", "schema"),
    [
        ("default=“New York” A “city”", {"default": "New York", "description": "A “city”"}),
        ("enum=\u2018a b,$c\u2019 default=„a b“", {"enum": ["a b", "$c"], "default": "a b"}),
        ("enum='$eq,$gt'", {"enum": ["$eq", "$gt"]}),
        (r"default=$5 pattern=^\$[0-9]$", {"default": "$5", "pattern": r"^\$[0-9]$"}),
        ("enum=[a],[b] item=x is text", {"enum": ["[a]", "[b]"], "description": "item=x is text"}),
    ],
)
def test_keys_mean_what_was_plainly_meant(write, keys, schema):
    [param] = load(write(f"# @param x string {keys}\ntool_a() {{ :; }}")).spec.tools["a"].params
    assert param.schema == {"type": "string", **schema}


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ("@param x integer default = 1", "Write default=VALUE"),
        ("@param x integer min=0 max =1", "Write max=VALUE"),
        ("@env X default = 1", "Write default=VALUE"),
        ("@param x string default=“New York", "not closed"),
        ("@param x string enum=$TARGETS", "never expanded"),
        ('@param x string default="$(date)"', "never expanded"),
        ("@param x string pattern=$NAME_RE", "never expanded"),
        ("@ask x string enum=a,${B} Which?", "never expanded"),
        ("@env X default=$MCP_SCRIPT_DIR/data", "never expanded"),
        ("@param x path root=$TOP/$USER", "cannot be expanded"),
        ("@param x string enum=[a,b]", "Write enum=a,b"),
        ('@param x string enum="a","b"', "Write enum=a,b"),
        ("@param x string off-flag=-n", "only to a boolean"),
        ("@param x boolean off_flag=-n", "Write off-flag="),
        ("@param x string flag=-x items=list", "only to an array"),
        ("@param x string[] items=list", "with flag="),
        ("@param x string[] flag=-x items=csv", "repeat, list or comma"),
        ("@param x string[] flag=-x item=comma", "Write items="),
        ("@param x string[] flag=--x= items=list", "Write flag=--x,"),
    ],
)
def test_a_key_that_cannot_mean_what_it_says(write, tag, said):
    refused = refusal(write(f"# @env TOP\n\n# {tag}\ntool_a() {{ :; }}"))
    assert "tools.sh:3: " in refused and said in refused


GENERATORS = [
    'for n in a; do eval "\n# TAG\ntool_$n() { :; }"; done',
    'eval "# TAG\ntool_a() { :; }"',
    "eval $'# TAG\\ntool_a() { :; }'",
    'make() { eval "$(cat <<END\n# TAG\ntool_$1() { :; }\nEND\n)"; }\nmake a',
    "eval \"$(printf '%s\\n' '# TAG' 'tool_a() { :; }')\"",
    'n=a\n# TAG\neval "tool_$n() { :; }"',
    '# @server s\ntext=$(<"$MCP_SCRIPT_DIR/template.txt")\neval "${text//NAME/a}"',
    '# @server s\neval "$(sed s/NAME/a/ template.txt)"',
    f'n=a; eval "long={"x" * 2000}\n# TAG\ntool_$n() {{ :; }}"',
    'for ((i = 0; i < 1000; i++)); do :; done\neval "# TAG\ntool_a() { :; }; x=1"',
    'for ((i = 0; i < 1000; i++)); do :; done\neval "tool_a() { :; } # TAG"; x=1',
]


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("tag", ["@confirm Sure?", "@scope admin", "@param x string"])
def test_a_generated_function_loses_no_tag(bash, write, generator, tag):
    write(f"# {tag}\ntool_NAME() {{ :; }}", "template.txt")
    assert f" {tag.split()[0]} " in refusal(write(f"f() {{ :; }}\n{generator.replace('TAG', tag)}"), bash)


@pytest.mark.parametrize("generator", GENERATORS)
def test_an_untagged_one_loads_beside_tags_that_are_not_its_own(bash, write, generator):
    write("# Prose.\ntool_NAME() { :; }", "template.txt")
    others = "# @param x string\nhelper() { :; }\n# @confirm Sure?\ntool_b() { cat <<END\n# @private\nEND\n}"
    assert set(load(write(f"{generator.replace('TAG', 'Ask @ada.')}\n{others}"), bash).spec.tools) == {"a", "b"}


def test_tags_that_the_scripts_own_text_shows_are_honoured(bash, write):
    script = write('f() { :; }\neval "$(cat <<END\n# @confirm Sure?\ntool_a() { :; }\nEND\n)"')
    assert load(script, bash).spec.tools["a"].confirm == "Sure?"


def test_the_error_names_the_line_of_the_eval(write):
    assert "tools.sh:2: " in refusal(write('n=a\neval "# @confirm Sure?\ntool_$n() { :; }"'))


def test_generated_tags_are_honoured_from_a_file(write):
    script = write('for n in a; do printf "# @confirm $n?\\ntool_$n() { :; }\\n"; done >made.sh\nsource ./made.sh')
    assert load(script).spec.tools["a"].confirm == "a?"


@pytest.mark.parametrize(
    "form", ["source /dev/stdin <<END\n# {}\ntool_a() {{ :; }}\nEND", "source <(echo '# {}\ntool_a() {{ :; }}')"]
)
def test_a_function_from_a_pipe_is_never_dropped_in_silence(write, form):
    assert "@param in generated text would be lost" in refusal(
        write(f"tool_b() {{ :; }}\n{form.format('@param x string')}")
    )
    spec = load(write(f"tool_b() {{ :; }}\n{form.format('Prose.')}")).spec
    assert list(spec.tools) == ["b"] and "tool_a is not served" in spec.warnings[0].cause
