"""Rules on claims in the callers file, and the flags that fit OAuth to a provider."""

import json
import time
from contextlib import suppress

import anyio
import pytest

from mcpsh.auth import BadToken
from mcpsh.auth.callers import Callers, parse
from mcpsh.base.errors import McpshError
from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import Grant
from tests.support.commands import mcpsh
from tests.support.servers import eventually, is_alive, pid_in
from tests.support.team import RESOURCE, TEAM, Issuer, Team, token_of, write_callers

GITHUB = "https://token.actions.githubusercontent.com"
OPS = '[ops]\nclaims = { groups = "ops" }\nscopes = ["db:read", "db:write"]\n'
STAFF = '[staff]\nscopes = ["staff"]\n[staff.claims]\nemail = "*@example.com"\n'
WHO = 'echo "$MCP_CALLER: $MCP_CALLER_SCOPES"'


@pytest.fixture(scope="module")
def issuer():
    with Issuer().running() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def running(issuer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    flags = "--callers", write_callers(folder / "callers.toml"), "--oauth-name-claim", "nickname"
    with Team(folder, *issuer.flags, *flags) as server:
        yield server


@pytest.fixture
def server(running):
    file = write_callers(running.site / "callers.toml", robot="db:read")
    file.write_text(file.read_text() + OPS + STAFF)
    return running


def test_rules_admit_add_their_scopes_and_go_with_named_tokens(server, issuer):
    both = issuer.token(groups=["dev", "ops"], email="ada@example.com", scope="own")
    assert server.caller(token=both).run(WHO).text == "ada: db:read db:write own staff"
    assert server.caller("robot").run(WHO).text == "robot: db:read"
    staff = server.caller(token=issuer.token(email="ada@example.com", scope=None))
    assert staff.call("rows").code == "permission_denied" and "rows" not in staff.names("tools/list", "tools")
    assert server.caller("stranger").status() == 401


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"scope": "db:read"}, "matches no rule"),
        ({"email": "eve@example.com", "email_verified": False}, "matches no rule"),
        ({"groups": "ops", "sub": "robot"}, "the name of another caller"),
        ({"groups": "ops", "aud": "x\nlevel=ERROR"}, f"another audience than {RESOURCE}"),
        ({"groups": "ops", "iss": "https://other.example"}, "another issuer"),
        ({"groups": "ops", "exp": time.time() - 1}, "has expired"),
    ],
    ids=range(6),
)
def test_the_log_says_why_a_token_was_refused(server, issuer, claims, cause):
    caller = server.caller(token=issuer.token(**claims))
    status, _, body = caller.http(caller.message("tools/list"))
    detail = server.logged(message="request", status=401, detail=body["error"]["message"])["detail"]
    had = {"iss": issuer.url, "aud": RESOURCE, "sub": "ada"} | claims
    assert status == 401 and cause in detail
    assert all(f"{name} {json.dumps(had[name])}" in detail for name in ("iss", "aud", "sub"))


def test_a_readable_name_reaches_the_tool_and_owns_nothing(server, issuer):
    def token(sub, nickname):
        return issuer.token(sub=sub, nickname=nickname, groups="ops")

    ada = server.caller(token=token("1", "Ada"), revision="2025-11-25")
    assert ada.run("echo $MCP_CALLER").text == "Ada"
    server.logged(message="call", caller="1", caller_name="Ada")
    for other, status in ((token("2", "Ada"), 404), (token("1", "Renamed"), 200)):
        ada.token = other
        assert ada.status() == status
    for unusable in (None, "owner", "robot", "a\nb", {}):
        assert server.caller(token=token("1", unusable)).run("echo $MCP_CALLER").text == "1"


def test_a_job_has_the_readable_name_and_belongs_to_the_subject(server, issuer):
    ada, namesake = (server.caller(token=issuer.token(sub=sub, nickname="Ada", groups="ops")) for sub in "12")
    assert ada.call("job", code="echo $MCP_CALLER").text == "Ada"
    id = server.logged(message="call", tool="job", outcome="ok")["id"]
    assert id in ada.call("mcpsh_jobs").text and id not in namesake.call("mcpsh_jobs").text


def test_revoking_a_rule_ends_the_calls_of_those_who_relied_on_it(server, issuer):
    ada = server.caller(token=issuer.token(groups="ops"))
    bob = server.caller(token=issuer.token(sub="bob", email="bob@example.com"))
    of_ada, of_bob = ada.start_call("run", code="hold ada"), bob.start_call("run", code="hold bob; echo done")
    pid, _ = pid_in(server.site / "ada.pid"), pid_in(server.site / "bob.pid")
    file = server.site / "callers.toml"
    assert "has no token" in mcpsh("token", "ops", "--callers", file, "--replace", status=2).stderr
    mcpsh("token", "ops", "--callers", file, "--revoke")
    assert ada.status() == 401
    eventually(lambda: not is_alive(pid) and not server.is_open(of_ada))
    server.release("bob")
    assert bob.finish(of_bob).text == "done"


def test_a_file_with_no_rule_admits_no_oauth_token(server, issuer):
    write_callers(server.site / "callers.toml", robot="")
    assert server.caller(token=issuer.token(scope="db:read", groups="ops")).status() == 401


@pytest.mark.parametrize(
    ("rule", "matching", "other"),
    [
        ('sub = "repo:acme/*:main"', {"sub": "repo:acme/a/b:main"}, {"sub": "repo:acme/a:main2"}),
        ('sub = "a[b]?*"', {"sub": "a[b]?c"}, {"sub": "abxc"}),
        ('sub = "ada"', {"sub": "ada"}, {"sub": "Ada"}),
        ('a = "1", b = "*"', {"a": "1", "b": "x"}, {"a": "1", "b": None}),
        ('a = ["x", "y"]', {"a": ["y", "z"]}, {"a": "x y"}),
        ('a.b = "x"', {"a": {"b": ["x"]}}, {"a": "x"}),
        ('a = "x"', {"a": "x"}, {"a": {"b": "x"}}),
        ('"kubernetes.io.pod.name" = "x"', {"kubernetes.io": {"pod": {"name": "x"}}}, {"name": "x"}),
        ('"https://a.example/roles" = "x"', {"https://a.example/roles": ["x"]}, {"roles": ["x"]}),
        ("id = 7, admin = true", {"id": "7", "admin": True}, {"id": 7, "admin": 1}),
    ],
)
def test_what_a_rule_matches(tmp_path, rule, matching, other):
    (parsed,) = parse(tmp_path, f"[rule]\nclaims = {{ {rule} }}")
    assert parsed.matches(matching) and not parsed.matches(other)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('claim = { sub = "a" }', "either token_sha256 or claims"),
        ('scopes = ["a"]', "either token_sha256 or claims"),
        (f'claims.sub = "a"\ntoken_sha256 = "{"0" * 64}"', "either token_sha256 or claims"),
        ('claims = "sub=a"', "not a table"),
        ("claims = {}", "is empty"),
        *((f"claims.sub = {value}", '"sub" is empty, or') for value in ('""', "[]", "{}", "1.5", "[[1]]", "2026-01-01")),
        ('[rule.claims]\nsub = "a"\nscopes = ["a"]', "scopes is among its claims"),
        *((f"claims.sub = {value}", "everyone") for value in ('"*"', '"**"', '["a", "*"]', '"*@*.*"', '"system:serviceaccount:*"')),
        *((f'claims.sub = "{value}"', "everyone") for value in ("repo:*", "repo:*/shop:*", "repo:acme*")),
        ('claims = { iss = "https://a.example", aud = "b", groups = "*" }', "everyone"),
        *((f"claims.{claim}", "anyone's repository") for claim in ('ref = "refs/heads/main"', 'repository = "*/shop"', 'sub = "*:ref:refs/heads/main"', 'repository_owner = ["acme", "acme*"]')),
    ],
)  # fmt: skip
def test_a_wrong_rule_is_refused_with_its_name_and_a_fix(tmp_path, table, cause):
    with pytest.raises(McpshError, match=r'(?s)the caller "rule": .*\n  fix: ') as caught:
        parse(tmp_path, f"[rule]\n{table}", GITHUB)
    assert cause in str(caught.value)


@pytest.mark.parametrize("claim", ['sub = "repo:acme/*"', 'sub = "repo:acme@1/shop@2:*"', "repository_owner_id = 1"])
def test_a_rule_for_github_may_name_the_owner_in_several_ways(tmp_path, claim):
    assert parse(tmp_path, f"[rule]\nclaims.{claim}", GITHUB)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--callers good.toml", "Give the server --oauth-issuer"),
        ("--oauth-header X-Token", "needs --oauth-issuer"),
        ("OAUTH --callers open.toml", 'open.toml: the caller "ops": its claims would match everyone'),
        ("OAUTH --oauth-jwks missing.json", "cannot read the file of --oauth-jwks"),
        ("OAUTH --oauth-jwks list.json", "lists no public key"),
        ("OAUTH --oauth-jwks http://a.example/keys", "not an https address"),
        ("OAUTH --oauth-header X-Token:", "not the name of a header"),
        ('OAUTH --oauth-scope-prefix a"b', "cannot be the start of a scope"),
    ],
)
def test_what_stops_the_start(issuer, write, tmp_path, flags, cause):
    for name, content in (("good.toml", OPS), ("open.toml", OPS.replace('"ops"', '"*"')), ("list.json", "[]")):
        write(content, name)
    words = flags.replace("OAUTH", " ".join(issuer.flags)).split()
    assert cause in mcpsh("serve", TEAM, "--http", "0", *words, cwd=tmp_path, status=2).stderr


PEOPLE = {"ada": {"groups": "ops"}, "bob": {"email": "bob@example.com"}, "eve": {"groups": "dev"}}
AS_BEFORE = {"ada": {"db:read", "db:write"}, "bob": {"staff"}}


@pytest.mark.parametrize(
    ("edited", "admitted", "removed"),
    [
        (f"{OPS}{STAFF}[oops", AS_BEFORE, []),
        (f'{OPS}{STAFF}[dev]\nclaims.groups = "dev"\n[oops', AS_BEFORE, []),
        (f"{STAFF}[oops", {"bob": {"staff"}}, ["ada"]),
        ("# " + OPS.replace("\n", "\n# ") + "\n" + STAFF.replace("staff", "team") + "[", {}, ["ada", "bob"]),
        (OPS.replace('"ops"', '"*"') + STAFF, {"bob": {"staff"}}, []),
        (OPS.replace(" }", ', team = "a }') + STAFF, {"bob": {"staff"}}, []),
        (OPS.replace("db:write", "more") + STAFF + "[", {"ada": {"db:read"}, "bob": {"staff"}}, []),
        (None, {}, []),
        (STAFF, {"bob": {"staff"}}, ["ada"]),
        (OPS.replace("[ops]", "[sre]") + STAFF, AS_BEFORE, []),
    ],
    ids="typo, added, removed, commented out, opened, half narrowed, other scopes, missing, valid, renamed".split(", "),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_broken_edit_admits_nobody_new(write, edited, admitted, removed, encoding):
    file = write(OPS + STAFF, "callers.toml")
    callers = Callers(file, Log(Redactor()), "https://a.example")

    async def who_gets_in():
        found = {}
        for name, claims in PEOPLE.items():
            with suppress(BadToken):
                found[name] = (await callers.admit(Grant(name, frozenset(), claims=json.dumps(claims)))).scopes
        return found

    async def main():
        assert await who_gets_in() == AS_BEFORE
        file.write_text(edited, encoding, newline="\r\n") if edited else file.unlink()
        await callers.refresh()
        assert list(filter(callers.is_removed, PEOPLE)) == removed
        assert await who_gets_in() == admitted

    anyio.run(main)


def test_a_scope_prefix_is_asked_for_and_taken_off(tmp_path, issuer):
    flags = "--oauth-scope", "use,offline_access", "--oauth-scope-prefix", "api://app/"
    with Team(tmp_path, *issuer.flags, *flags, "--oauth-jwks", f"{issuer.url}/keys") as server:
        assert (
            'scope="api://app/use offline_access"' in server.http(server.message("tools/list"))[1]["WWW-Authenticate"]
        )
        ada = server.caller(token=issuer.token(scope="api://app/use"))
        status, headers, _ = ada.http(ada.message("tools/call", name="rows"))
        assert status == 403 and 'scope="api://app/use offline_access api://app/db:read"' in headers["WWW-Authenticate"]
        for claims in ({"scope": "api://app/db:read"}, {"scp": "db:read"}):
            assert server.caller(token=issuer.token(**claims)).call("rows").text == "rows"


def test_a_proxys_header_and_a_file_of_keys_that_changes(tmp_path, write):
    issuer, iss = Issuer(), "http://127.0.0.1:1/closed"
    del issuer.published["EdDSA"]
    write(issuer.key_set(), "conf/keys.json")
    write(write_callers(tmp_path / "named.toml", robot="").read_text() + OPS, "conf/callers.toml")
    settings = f'oauth-issuer = "{iss}"\nresource = "{RESOURCE}"\noauth-jwks = "keys.json"\noauth-header = "X-Token"\n'
    config = write(f'{settings}callers = "callers.toml"\n[[scripts]]\npath = "{TEAM}"\n', "conf/server.toml")
    with Team(tmp_path, script=config) as server:
        known, new = (issuer.token(key, iss=iss, groups="ops") for key in ("ES256", "EdDSA"))

        def status(token):
            return server.http(server.message("tools/list"), {"X-Token": token, "Authorization": "Bearer opaque"})[0]

        assert (status(known), server.caller(token=known).status(), status(new)) == (200, 401, 401)
        assert server.caller(token=token_of("robot")).status() == 200
        issuer.published = issuer.keys
        write(issuer.key_set(), "conf/keys.json")
        assert status(new) == 200
