"""`mcpsh token`, the callers file, and what a change to it does to a running server."""

import errno
import hashlib
import logging
import os
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from mcpsh.auth import BadToken
from mcpsh.auth.callers import Callers
from mcpsh.base import text
from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import Grant
from tests.support.commands import mcpsh
from tests.support.servers import STATELESS, eventually, is_alive, pid_in
from tests.support.team import TEAM, Team, token_of, write_callers

DIGEST = f'token_sha256 = "{hashlib.sha256(token_of("ada").encode()).hexdigest()}"'


@pytest.fixture
def callers(tmp_path):
    return tmp_path / "callers.toml"


def add(file, name, *flags, **options):
    return mcpsh("token", name, "--callers", file, *flags, **options)


def test_a_token_is_printed_once_and_admits_its_caller(tmp_path, callers):
    done = add(callers, "ada.l@example.com", "--scope", "db:read", "--scope", "a,b")
    token = done.stdout.removesuffix("\n")
    assert not done.stderr and token not in callers.read_text() and callers.stat().st_mode & 0o777 == 0o600
    with Team(tmp_path, "--callers", callers) as server:
        said = server.caller(token=token).run('echo "$MCP_CALLER: $MCP_CALLER_SCOPES"; set').text
        assert said.startswith("ada.l@example.com: a b db:read\n") and token not in said
        assert server.logged(message="call")["caller"] == "ada.l@example.com"
        new = add(callers, "ada.l@example.com", "--replace").stdout.strip()
        assert server.caller(token=token).status() == 401
        assert server.caller(token=new).call("rows").text == "rows"


def test_adding_keeps_comments_the_mode_and_a_link_and_loses_nobody(tmp_path, callers):
    callers.write_text(f"# On call\n[ada]\n{DIGEST}")
    callers.chmod(0o640)
    (tmp_path / "link").symlink_to(callers)
    names = ['x"]\\[y', *(f"user {number}" for number in range(4))]
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda name: add(tmp_path / "link", name), names))
    assert set(tomllib.loads(callers.read_text())) == {"ada", *names}
    assert callers.read_text().startswith("# On call\n") and callers.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["callers.toml", "link"]


def test_revoking_removes_one_caller_and_keeps_the_comments_of_the_next(callers):
    bob = "# On call\n" + write_callers(callers, bob="").read_text()
    callers.write_text(f'[ada]\n{DIGEST}\n\n{bob}[ops]\nscopes = []\n[ops.claims]\ngroups = "ops"\n')
    assert [add(callers, name, "--revoke").stdout for name in ("ops", "ada")] == ["", ""]
    assert callers.read_text() == bob


def test_a_file_that_0_2_0_wrote_works_unchanged(tmp_path):
    with Team(tmp_path, "--callers", TEAM.with_name("callers-0.2.0.toml")) as server:
        for name, scopes in (("ada.l@example.com", "db:read db:write"), ("claims", "")):
            assert server.caller(name).run('echo "$MCP_CALLER:$MCP_CALLER_SCOPES"').text == f"{name}:{scopes}"


@pytest.mark.parametrize(
    ("edit", "is_removed"),
    [
        (lambda ada: ada, False),
        (lambda ada: ada.replace('= "', '= "0'), False),
        (lambda ada: ada.replace("[ada]", "[ad"), False),
        (None, False),
        (lambda ada: "", True),
        (lambda ada: "# [ada]\n[oops", True),
    ],
    ids=["kept", "broken digest", "broken name", "missing file", "removed", "removed from a broken file"],
)
def test_who_counts_as_removed(callers, edit, is_removed):
    authority = Callers(write_callers(callers, ada="approve"), Log(Redactor()))
    assert authority.may_grant("approve") and not authority.may_grant("deploy")
    callers.write_text(edit(callers.read_text())) if edit else callers.unlink()
    anyio.run(authority.refresh)
    assert authority.is_removed("ada") == is_removed
    assert authority.is_removed("gone before the start") == callers.exists()
    assert not authority.is_removed("in another replica's newer copy", time.time() + 1)


@pytest.mark.parametrize(
    ("scopes", "has_lost"),
    [('["a", "b"]', False), ('["a", "c"]', False), ('["b"]', True), ('["b"', False)],
    ids=["kept", "another scope", "taken away", "broken"],
)
def test_which_scopes_count_as_lost(callers, scopes, has_lost):
    tables = f'[ada]\ntoken_sha256 = "{"0" * 64}"\nscopes = %s\n[ops]\nclaims = {{ groups = "ops" }}\nscopes = %s\n'
    callers.write_text(tables % (('["a", "b"]',) * 2))
    authority = Callers(callers, Log(Redactor()), "https://a.example")

    async def admit_and_edit():
        for name, in_token in (("by a rule", ()), ("by its token", ("a",))):
            await authority.admit(Grant(name, frozenset(in_token), claims='{"groups": "ops"}'))
        callers.write_text(tables % (scopes, scopes) + "# edited")
        await authority.refresh()

    anyio.run(admit_and_edit)
    lost = [name for name in ("ada", "by a rule", "by its token", "unseen") if authority.has_lost(name, {"a"})]
    assert lost == ["ada", "by a rule"] * has_lost
    assert not authority.has_lost("ada", {"a"}, time.time() + 1)  # another replica may have a newer copy


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["ada"], "already a caller"),
        (["bob", "--replace"], "no caller"),
        (["bob", "--revoke"], "no caller"),
        (["ada", "--revoke", "--scope", "a"], "removes the whole caller"),
        (["owner"], "whoever runs the server"),
        (["a\nb"], "cannot be the name"),
        (["bob", "--scope", 'a"b'], "cannot be a scope"),
        (["bob", "--scope", "db:*"], "no wildcards"),
    ],
)
def test_a_wrong_command_changes_nothing_and_prints_no_token(callers, words, cause):
    before = write_callers(callers, ada="").read_text()
    done = add(callers, *words, status=2)
    assert cause in done.stderr and not done.stdout and callers.read_text() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "mcpsh token NAME"),
        ("[ada", "not valid TOML"),
        ("ada = 1", "not a table"),
        ('[ada]\ntoken_sha256 = "mcpsh_pasted"', "not the token itself"),
        (f"[ada]\n{DIGEST}\nscope = []", 'no key "scope"'),
        (f"[ada.l]\n{DIGEST}", '["ada.l"]'),
        (f'[ada]\n{DIGEST}\nscopes = "a"', "not a list"),
        (f"[ada]\n{DIGEST}\n[bob]\n{DIGEST}", "the token of ada"),
        ("#" * (2**22 + 1), "over 4 MiB"),
    ],
    ids=range(9),
)
def test_a_wrong_file_stops_the_start(callers, content, cause):
    if content:
        callers.write_text(content)
    said = mcpsh("serve", TEAM, "--http", "0", "--callers", callers, status=2).stderr
    assert cause in said and str(callers) in said and "pasted" not in said


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ("--callers c.toml", {}, "does nothing over stdio"),
        ("--metrics", {}, "does nothing over stdio"),
        ("--http 0 --callers c.toml", {"MCPSH_TOKEN": "shared"}, "each decide"),
        ("--http 0 --oauth-issuer https://a.example", {}, "needs --resource"),
        ("--http 0 --resource https://a.example", {}, "needs --oauth-issuer"),
        ("--http 0 --oauth-issuer http://a.example --resource https://b.example", {}, "not an https address"),
        ("--http 0 --oauth-issuer http://localhost.example --resource https://b.example", {}, "not an https"),
        ('--http 0 --oauth-issuer https://a.example --resource https://b.example/"', {}, "not an https address"),
    ],
)
def test_settings_that_would_not_guard_are_refused(flags, env, cause):
    assert cause in mcpsh("serve", TEAM, *flags.split(), env=env, status=2).stderr


@pytest.mark.parametrize(
    ("edit", "admitted"),
    [
        (lambda ada, bob: f"{ada}{bob}[oops", {"ada": {"a", "b"}, "bob": {"b"}}),
        (lambda ada, bob: f"{bob}[oops", {"bob": {"b"}}),
        (lambda ada, bob: "# " + ada.replace("\n", "\n# ") + f"\n{bob}oops", {"bob": {"b"}}),
        (lambda ada, bob: ada.replace(' "b"]', "") + bob, {"ada": {"a"}, "bob": {"b"}}),
        (lambda ada, bob: ada + bob.replace('["b"]', '["a", "b"'), {"ada": {"a", "b"}, "bob": {"b"}}),
        (lambda ada, bob: ada.replace("scopes", "scope") + bob.replace('= "', '= "0'), {"ada": {"a", "b"}}),
        (lambda ada, bob: ada + bob + "#" * 2**22, {}),
    ],
    ids=["typo", "removed", "commented out", "narrowed", "widened", "wrong key and digest", "too large"],
)
def test_a_broken_file_takes_rights_away_and_gives_none(callers, edit, admitted):
    ada, bob = (write_callers(callers, **each).read_text() for each in ({"ada": "a b"}, {"bob": "b"}))
    callers.write_text(ada + bob)
    authority, found = Callers(callers, Log(Redactor())), {}
    callers.write_text(edit(ada, bob))

    async def main():
        for name in ("ada", "bob"):
            with suppress(BadToken):
                found[name] = (await authority.grant_of(token_of(name))).scopes

    anyio.run(main)
    assert found == admitted


def test_a_missing_or_empty_file_admits_nobody(tmp_path, callers):
    with Team(tmp_path, "--callers", write_callers(callers, ada="")) as server:
        ada = server.caller("ada")
        running = ada.start_call("run", code="hold ada")
        pid = pid_in(tmp_path / "ada.pid")
        callers.unlink()
        assert ada.status() == 401
        eventually(lambda: not is_alive(pid) and not server.is_open(running))
        server.logged(level="ERROR", callers=0)
        callers.write_text(f"[ada\n{DIGEST}")
        assert (ada.status(), server.caller("bob").status(), server.status()) == (200, 401, 401)
        callers.write_text("")
        assert (ada.status(), server.status()) == (401, 401)
        callers.write_bytes(f"\ufeff[ada]\r\n{DIGEST.upper().replace('TOKEN_SHA256', 'token_sha256')}\r\n".encode())
        assert ada.status() == 200


def test_a_change_that_could_not_be_read_is_tried_again(callers, monkeypatch):
    monkeypatch.setattr("mcpsh.auth.callers._RETRY_SECONDS", 0)
    log, errors = Log(Redactor()), []
    log.send_to(errors.append, logging.ERROR)

    def with_no_descriptor(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    async def main():
        authority = Callers(write_callers(callers, ada=""), log)
        write_callers(callers, newcomer="")
        with text.reading_with(with_no_descriptor):
            for name in ("ada", "newcomer"):
                with pytest.raises(BadToken):
                    await authority.grant_of(token_of(name))
        assert (await authority.grant_of(token_of("newcomer"))).name == "newcomer"

    anyio.run(main)
    assert len(errors) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it(callers, encoding):
    callers.write_text(f'["zoë"]\n{DIGEST}\nscopes = ["a", "b"]\n', encoding, newline="\r\n")
    grant = anyio.run(Callers(callers, Log(Redactor())).grant_of, token_of("ada"))
    assert (grant.name, grant.scopes) == ("zoë", {"a", "b"})


@pytest.mark.parametrize("after", [{}, {"ada": ""}], ids=["removed", "narrowed"])
def test_a_withdrawn_token_loses_its_calls_sessions_and_streams(tmp_path, callers, revision, after):
    with Team(tmp_path, "--callers", write_callers(callers, ada="db:read", bob="")) as server:
        ada, bob = server.caller("ada", revision), server.caller("bob", revision)
        if revision == STATELESS:
            stream = ada.start("subscriptions/listen", notifications={"resourceSubscriptions": ["db://tables/a"]})
            ada.notification("notifications/subscriptions/acknowledged")
        else:
            stream = ada.listen()
        of_ada = [stream, ada.start_call("run", code="hold ada")]
        of_bob = bob.start_call("run", code="hold bob; echo done")
        pid, _ = pid_in(tmp_path / "ada.pid"), pid_in(tmp_path / "bob.pid")
        assert all(map(server.is_open, of_ada))
        write_callers(callers, bob="more", **after)
        eventually(lambda: not is_alive(pid) and not any(map(server.is_open, of_ada)))
        assert ada.status() == (401 if not after else 200 if revision == STATELESS else 404)
        server.release("bob")
        assert bob.finish(of_bob).text == "done"
