"""Any server file, callers file or client's config is understood, or refused with a cause and a fix."""

import json
import tomllib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.auth import callers
from mcpsh.authoring.install.client_file import ClientFile
from mcpsh.authoring.install.clients import COMMENTS, TRAILING_COMMAS, ClientApp, InstallTarget
from mcpsh.base.errors import McpshError
from mcpsh.calls.caller import Grant
from mcpsh.config import kinds, resolving
from mcpsh.config.settings import OPTIONS
from tests.support.strategies import VALUES, soup

DIGEST = "ab" * 32
WORDS = soup("a.sh", "1", "0", "s", "k", "/m", ":", "on", "read=", "https://a", "postgres://", "~", "..", ",", most=3)
TOML_VALUES = st.recursive(
    WORDS.map(lambda words: json.dumps(words, ensure_ascii=False))
    | soup("1", "-1", "0.5", "true", "inf", "1979-05-27", "07:32:00", "0x" + "f" * 5000, most=1),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.builds("{{ {} = {} }}".format, st.sampled_from(["A", "path", '""']), inner)
    ),
    max_leaves=3,
)


def lines_of(*keys):
    pair = st.builds("{} = {}\n".format, st.sampled_from(keys), TOML_VALUES)
    return st.lists(pair, max_size=2).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "a.sh").touch()
    return folder


SERVER_FILES = st.builds(
    "{}[[scripts]]\n{}{}".format,
    lines_of("name", "website", "scripts", *OPTIONS),
    st.sampled_from(['path = "a.sh"\n', ""]),
    lines_of("path", "prefix", "env", "env.A", "sandbox", "timeout"),
) | soup("[[scripts]]", "[scripts]", "path", " = ", '"a.sh"', "\n", "{", "}", "]")


@given(SERVER_FILES)
@example("timeout = " + "9" * 5000)
@example("timeout = 0x" + "f" * 5000)
@example("name = " + "[" * 3000)
@example(f'[[scripts]]\npath = "{"x" * 300}"')
def test_any_server_file(folder, content):
    (file := folder / "server.toml").write_bytes(content.encode())
    try:
        config = resolving.resolve([file], {}, {}, is_serving=True)
    except McpshError as error:
        assert "\n  fix: " in str(error)
    else:
        assert config.scripts and all(script.path.is_file() for script in config.scripts)


CALLER = st.builds(
    "[{}]\n{}{}".format,
    st.sampled_from(["ada", "bob", "a.b", "owner", "[ada]"]) | WORDS.map(json.dumps),
    st.sampled_from(
        [f'token_sha256 = "{DIGEST}"\n', f'token_sha256 = "{DIGEST[::-1].upper()}"\n', 'claims.sub = "a*"\n', ""]
    ),
    lines_of("scopes", "token_sha256", "token", "claims", "claims.groups"),
)


@given(st.lists(CALLER, max_size=2).map("".join) | soup("[ada]", "scopes", " = ", "\n", "[", "]"))
def test_any_callers_file(folder, content):
    try:
        grants = callers.parse(folder / "callers.toml", content)
    except McpshError as error:
        assert "\n  fix: " in str(error) and DIGEST not in str(error)
    else:
        assert [grant.name for grant in grants] == list(tomllib.loads(content))
        named = [grant for grant in grants if isinstance(grant, Grant)]
        assert len({grant.digest for grant in named}) == len(named)
        assert all(grant.name != kinds.OWNER for grant in named)
        assert all(kinds.is_scope(scope) for grant in grants for scope in grant.scopes)
        assert not any(rule.matches({}) for rule in grants if rule not in named)


@st.composite
def commented(draw):
    """JSON with comments and line ends between its tokens, and now and then a stray piece."""
    content = draw(st.dictionaries(st.sampled_from(["servers", "a"]), st.dictionaries(st.sampled_from("ab"), VALUES)))
    gaps = st.sampled_from(["", "", " ", "\n", "\r\n", "\t", '// "a": {\n', "/* }, */", "/**/"])
    text = "".join(draw(gaps) + token for token in json.JSONEncoder().iterencode(content))
    cut = draw(st.integers(0, len(text)))
    return text[:cut] + draw(soup(",", "}", "/*", "//", '"a": 1,', most=1)) + text[cut:]


CLIENT_TOML = soup(
    *("[servers]", "[servers.a]", "[servers.a.env]", "[servers.b]", "[[servers.a]]", "[other]", "# note", "a = 1"),
    *("servers = {}", "servers.b.command = 'x'", "a = { env = { B = '1' } }", "command = 'x'", "env.B = '1'"),
    between="\n",
    most=5,
)


@given(st.tuples(commented(), st.just(False)) | st.tuples(CLIENT_TOML, st.just(True)))
@example(("[" * 3000, False))
@example(("[[servers.a]]\n[servers]\n[servers.a.env]", True))
@example(("a = " + "[" * 3000, True))
def test_any_clients_config_gets_the_entry_or_is_left_alone(folder, case):
    content, is_toml = case
    (file := folder / ("config.toml" if is_toml else "config.json")).write_bytes(content.encode())
    target = InstallTarget(ClientApp(lambda: file, table="servers", accepts=(COMMENTS, TRAILING_COMMAS)), file)
    entry = {"command": "é \\ //", "args": ["/*"], "env": {"A": "1"}}
    try:
        before = ClientFile(target)
        file.write_bytes(before.with_server("a", entry))
    except ValueError as error:
        assert str(error)
    else:
        assert ClientFile(target).servers == {**before.servers, "a": entry}
