"""What a pattern means, and what clients are shown of it. Node is the judge of ECMA-262."""

import json
import random
import re
import subprocess

import pytest

from mcpsh.base.errors import ParseError
from mcpsh.schema import params, patterns
from mcpsh.schema.validation import Schema
from tests.support import needs

JUDGE = """
const cases = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(cases.map(([pattern, values]) => {
  let compiled;
  try { compiled = new RegExp(`^[^]*?(?:${new RegExp(pattern, "u").source})`, "u"); } catch { return null; }
  return values.map((value) => compiled.test(value));
})));
"""  # The prefix keeps V8 from starting a match in the middle of a surrogate pair.
MEMBERS = [
    *r"""a b A 1 _ - - é 😀 ^ $ . { } [ ] # & , / a-c 0-9 +-/ \d \D \w \W \s \S \b \- \_ \. \] \[ \\ \/ \n \r \t \v \a \0
    \01 \x61 \u00e9 \u{1F600} \ud83d\ude00 \U0001F600 \cJ \p{L} \P{Lu} \p{Script=Latin} [:digit:] \é \h""".split(),
    *(" ", "\\ "),
]
ATOMS = [*MEMBERS, *r"^ $ . . \A \Z \B \1 \k<x> (?P=x) [^] (?i) {e<=1} {name} |".split()]
OPENINGS = "( ( ( (?: (?= (?! (?<= (?<! (?<x> (?P<x> (?> (?i:".split()
COUNTS = [*[""] * 20, *"* + ? *? ++ {2} {1,} {,2} {0,1}? {,} {}".split()]
LETTERS = "aaabbA1_- é😀٣\n\r\xa0\u2028\ufeff\x85\x08.[]{}\\^,/"


def some_pattern(chance, depth=0):
    def piece():
        kind = chance.random()
        if kind < 0.25:
            return f"[{chance.choice(['', '^'])}{''.join(chance.choices(MEMBERS, k=chance.randint(1, 3)))}]"
        if kind < 0.4 and depth < 2:
            return f"{chance.choice(OPENINGS)}{some_pattern(chance, depth + 1)})"
        return chance.choice(ATOMS)

    return "".join(piece() + chance.choice(COUNTS) for _ in range(chance.randint(1, 3)))


def verdicts_of_node(cases):
    done = subprocess.run([needs.program("node"), "-e", JUDGE], input=json.dumps(cases), text=True, capture_output=True)
    assert not done.stderr
    return json.loads(done.stdout)


def matches(pattern, value):
    return patterns.Matcher().matches(pattern, value)


def loads(pattern):
    try:
        return bool(patterns.compiled(pattern))
    except ParseError:
        return False


def test_node_takes_what_is_published_and_agrees_on_every_value():
    chance = random.Random(1)
    written = [pattern for pattern in (some_pattern(chance) for _ in range(2000)) if loads(pattern)]
    published = [(pattern, shown) for pattern in written if (shown := patterns.for_clients(pattern)) is not None]
    values = ["", *LETTERS, *("".join(chance.choices(LETTERS, k=chance.randint(2, 4))) for _ in range(30))]
    assert sum(pattern != shown for pattern, shown in published) > 200
    for (pattern, shown), verdicts in zip(
        published, verdicts_of_node([(shown, values) for _, shown in published]), strict=True
    ):
        assert verdicts == [matches(pattern, value) for value in values], (pattern, shown)
    for pattern, verdicts in zip(written, verdicts_of_node([(pattern, []) for pattern in written]), strict=True):
        if verdicts is not None and not re.search(r"\(\?i:|\[\]|\[\^\]\[|<x>.*\(\?<x>", pattern):
            assert patterns.for_clients(pattern) == pattern


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (r"^\d{3}\-\d{4}$", r"^\d{3}-\d{4}$"),
        (r"\Aa\_b\ c\Z", "^a_b c$"),
        ("^{name}]$", r"^\{name\}\]$"),
        (r"^[\w-.]{,3}$", r"^[\w\-.]{0,3}$"),
        (r"^.\@\S$", r"^[^\n]@[^ \t\n\r\f\v]$"),
        ("^[^][()]+$", r"^[^\]\[()]+$"),
        ("(?<x>a)|(?<x>b)", "(a)|(b)"),
        ("^[[:upper:]_]$", "^[A-Z_]$"),
        ("^(?P<x>a+)b(?P=x)$", r"^(a+)b(?:\1)$"),
    ],
)
def test_a_respelt_pattern_suits_python_clients_too(written, shown):
    assert Schema({"pattern": written}).document == {"pattern": shown}
    re.compile(shown)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("(?i)^ab$", "Ab", "ac"),
        ("^(?i:a)b$", "Ab", "AB"),
        ("^a++b", "aab", "aa"),
        ("^(?>a|ab)c", "ac", "abc"),
        (r"^(?P<x>a)?b(?P=x)", "aba", "b"),
        (r"^a\b+", "a b", "ab"),
        (r"^\p{Greek}$", "λ", "l"),
    ],
)
def test_what_cannot_be_respelt_is_enforced_but_not_shown(pattern, good, bad):
    schema = Schema({"type": "string", "pattern": pattern})
    assert schema.document == {"type": "string"}
    assert not schema.errors(good) and schema.errors(bad)
    [warning] = schema.withheld_patterns()
    assert pattern in warning.cause


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\0\d]$", "\0", "-"),
        (r"^\s$", "\ufeff", "\x85"),
        ("^.$", "😀", "\r"),
        (r"^\p{L}\d\w$", "é1a", "é٣a"),
        (r"^\cJ[^]\u{1F600}$", "\n\n😀", "\n😀"),
        (r"^(?<x>a)?b\k<x>$", "b", "ab"),
    ],
)
def test_a_valid_pattern_means_what_it_does_in_javascript(pattern, good, bad):
    assert matches(pattern, good) and not matches(pattern, bad)


def test_a_very_long_list_of_alternatives_can_be_judged():
    pattern = "a|" * 50_000 + "b"
    assert patterns.for_clients(pattern) == pattern


def test_only_schemas_are_respelt():
    def document(pattern):
        return {
            "properties": {"pattern": {"pattern": pattern}, "default": {"$ref": "#/parts/word"}},
            "patternProperties": {pattern: {"items": {"pattern": pattern}}},
            "parts": {"word": {"pattern": pattern}},
            "default": {"pattern": r"\_"},
            "x-form": {"pattern": "*.txt"},
        }

    schema = Schema(document(r"\_"))
    assert (schema.document, schema.written, schema.withheld_patterns()) == (document("_"), document(r"\_"), [])


def test_names_that_are_respelt_alike_keep_both_rules():
    shown = Schema(Schema({"patternProperties": {r"\_": {"minimum": 1}, "_": {"maximum": 1}}}).document)
    assert [bool(shown.errors({"_": number})) for number in (0, 1, 2)] == [True, False, True]


WITHHELD = {"pattern": "(?i)a"}


@pytest.mark.parametrize(
    ("document", "value"),
    [
        ({"not": WITHHELD}, "b"),
        ({"not": {"$ref": "#/$defs/a"}, "$defs": {"a": WITHHELD}}, "b"),
        ({"oneOf": [WITHHELD, {"const": "b"}]}, "b"),
        ({"if": WITHHELD, "then": False}, "b"),
        ({"contains": WITHHELD, "maxContains": 1}, ["a", "b"]),
        ({"patternProperties": {"(?i)a": {}}, "additionalProperties": False}, {"A": 1}),
        ({"allOf": [{"patternProperties": {"(?i)a": {}}}], "unevaluatedProperties": False}, {"A": 1}),
        ({"patternProperties": {r"\_": {}}, "items": {"$ref": r"#/patternProperties/\_"}}, [1]),
    ],
)
def test_what_is_shown_allows_all_that_is_allowed(document, value):
    schema = Schema(document)
    shown = Schema(schema.document)
    shown.verify()
    assert not schema.errors(value) and not shown.errors(value) and not shown.withheld_patterns()


def test_a_default_that_runs_out_of_time_is_not_called_a_mismatch():
    with pytest.raises(ParseError, match="ran out of time"):
        params.parse(f"word string pattern=^(a|aa|a?a)+$ default={'a' * 200}!")
