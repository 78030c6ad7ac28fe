"""Tokens that are wrong in each way, and an issuer that rotates its keys or is down."""

import base64
import json
import time

import anyio
import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.applications import Starlette
from starlette.routing import Mount, Route

from mcpsh import asgi_app
from tests.support.commands import mcpsh
from tests.support.servers import eventually, meta, request, shortened
from tests.support.team import RESOURCE, TEAM, Issuer, Team

METADATA = "/.well-known/oauth-protected-resource/team/mcp"
HURRIED = shortened("mcpsh.auth.oauth", _PAUSE_SECONDS=0.01, _FRESH_SECONDS=0.2, _RETRY_SECONDS=0.2)


@pytest.fixture(scope="module")
def issuer():
    with Issuer().running() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def server(issuer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oauth")
    with Team(folder, *issuer.flags, "--audit-log", folder / "audit", "--log-level", "debug") as server:
        yield server


def forged(issuer, header):
    return ".".join(
        [base64.urlsafe_b64encode(json.dumps(header).encode()).decode().rstrip("="), *issuer.token().split(".")[1:]]
    )


def claims(issuer):
    return jwt.decode(issuer.token(), options={"verify_signature": False})


WRONG = {
    "expired": (lambda issuer: issuer.token(exp=time.time() - 1), "has expired"),
    "long expired": (lambda issuer: issuer.token(exp=1), "has expired"),
    "early": (lambda issuer: issuer.token(nbf=time.time() + 3600), "not valid yet"),
    "eternal": (lambda issuer: issuer.token(exp=None), "lacks one of the claims"),
    "infinite": (lambda issuer: issuer.token(exp=float("inf")), "well-formed"),
    "other issuer": (lambda issuer: issuer.token(iss=issuer.url[:-1]), "another issuer"),
    "other audience": (lambda issuer: issuer.token(aud=RESOURCE + "2"), "another audience"),
    "no audience": (lambda issuer: issuer.token(aud=None), "another audience"),
    "no scope": (lambda issuer: issuer.token(scope=None), "has no scope"),
    "odd scope": (lambda issuer: issuer.token(scope={"a": 1}), "has no scope"),
    "ID token": (lambda issuer: issuer.token(token_use="id"), "is an ID token"),
    "nobody": (lambda issuer: issuer.token(sub=None), "lacks one of the claims"),
    "the owner": (lambda issuer: issuer.token(sub="owner"), "cannot name a caller"),
    "two lines": (lambda issuer: issuer.token(sub="a\nb"), "cannot name a caller"),
    "bound": (lambda issuer: issuer.token(cnf={"jkt": "x"}), "bound to a key"),
    "unsigned": (lambda issuer: jwt.encode(claims(issuer), None, "none"), "not signed with"),
    "shared secret": (lambda issuer: jwt.encode(claims(issuer), "shared" * 8, "HS256", {"kid": "HS256"}), "not signed with"),
    "other key": (lambda issuer: jwt.encode(claims(issuer), ec.generate_private_key(ec.SECP256R1()), "ES256", {"kid": "ES256"}), "not signed by"),
    "unknown key": (lambda issuer: issuer.token(headers={"kid": "other"}), "not signed by"),
    "other curve": (lambda issuer: forged(issuer, {"alg": "ES384", "kid": "ES256"}), "not signed by"),
    "odd header": (lambda issuer: forged(issuer, {"alg": ["ES256"]}), "not signed with"),
    "odd key id": (lambda issuer: forged(issuer, {"alg": "ES256", "kid": {}}), "well-formed"),
    "oversized": (lambda issuer: issuer.token(padding="x" * 20000), "is over 16384"),
    "opaque": (lambda issuer: "0123456789abcdef\xe9", "well-formed"),
}  # fmt: skip


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_token_is_refused_and_recorded_without_itself(server, issuer, name):
    make, cause = WRONG[name]
    caller = server.caller(token=make(issuer))
    status, headers, body = caller.http(caller.message("tools/call", name="run", arguments={"code": "touch ran"}))
    assert (status, (server.site / "ran").exists()) == (401, False) and cause in body["error"]["message"]
    assert (
        headers["WWW-Authenticate"]
        == f'Bearer error="invalid_token", resource_metadata="https://mcp.example.com{METADATA}"'
    )
    audit = (server.site / "audit").read_text()
    record = json.loads([line for line in audit.splitlines() if '"refused"' in line][-1])  # a call may end meanwhile
    assert (record["caller"], record["status"], record["address"]) == (None, 401, "127.0.0.1") and cause in record[
        "detail"
    ]
    server.logged(message="request", status=401, detail=record["detail"])
    assert all(part not in audit + json.dumps(server.log()) for part in caller.token.split(".") if part)


@pytest.mark.parametrize(
    ("token", "scopes"),
    [
        ({"scope": "b a", "exp": 10**400}, "a b"),
        ({"key": "RS256", "scp": "b a"}, "a b"),
        ({"key": "PS256", "scp": ["b", "a", 1, "c\0", "d e"]}, "a b"),
        ({"key": "EdDSA", "aud": ["other", RESOURCE + "/"], "headers": {}}, ""),
        ({"iat": time.time() + 3600, "nbf": time.time() + 20, "odd": float("nan")}, ""),
    ],
    ids=range(5),
)
def test_a_right_token_names_its_caller_and_never_reaches_the_tool(server, issuer, token, scopes):
    caller = server.caller(token=issuer.token(sub="auth0|$(x)", **token))
    said = caller.run('echo "$MCP_CALLER:$MCP_CALLER_SCOPES"; set').text
    assert said.startswith(f"auth0|$(x):{scopes}\n") and caller.token.split(".")[2] not in said


def test_the_metadata_needs_no_token_and_the_challenge_leads_to_it(server, issuer):
    status, headers, _ = server.http(server.message("tools/list"), {"Host": "mcp.example.com"})
    assert (status, headers["WWW-Authenticate"]) == (
        401,
        f'Bearer resource_metadata="https://mcp.example.com{METADATA}"',
    )
    for path in (METADATA, "/.well-known/oauth-protected-resource"):
        metadata = server.http(method="GET", path=path)[2]
        assert (metadata["resource"], metadata["authorization_servers"]) == (RESOURCE, [issuer.url])


def test_a_session_has_the_scopes_of_each_requests_token(server, issuer):
    ada = server.caller(token=issuer.token(), revision="2025-11-25")
    for scope, status in (("", 403), ("db:read", 200), ("", 403)):
        ada.token = issuer.token(scope=scope)
        assert ada.status("tools/call", name="rows") == status


def test_expiry_ends_a_stream_and_lets_a_call_finish(server, issuer, revision):
    def open_both():  # on a busy machine the token may be too old on arrival
        ada = server.caller(token=issuer.token(), revision=revision)
        ada.token = issuer.token(exp=time.time() + 2)
        call = ada.start_call("run", code=f"hold {revision}; echo done")
        stream = ada.listen() if ada.session else ada.start("subscriptions/listen", notifications={})
        return ada.status() == 200 and (ada, call, stream)

    ada, call, stream = eventually(open_both)
    eventually(lambda: not server.is_open(stream))
    assert ada.status() == 401
    server.release(revision)
    assert ada.finish(call).text == "done"


def test_a_batch_cannot_open_a_stream_that_outlives_its_token(server, issuer):
    ada = server.caller(token=issuer.token(), revision="2025-03-26")
    status, _, reply = ada.http([request("subscriptions/listen", notifications={}, _meta=meta())])
    assert status == 400 and "batch" in reply["error"]["message"]


def test_an_application_that_mounts_it_can_pass_the_metadata_on(issuer):
    tools = asgi_app(TEAM, oauth_issuer=issuer.url, resource=RESOURCE)
    app = Starlette(routes=[Route(METADATA, tools), Mount("/team", tools)])

    async def main():
        async with tools.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
            challenge = (await http.post(RESOURCE)).headers["WWW-Authenticate"]
            return (await http.get(challenge.split('"')[1])).json()

    assert anyio.run(main)["resource"] == RESOURCE


def test_a_new_key_is_fetched_and_a_retired_one_stops_working(tmp_path):
    with (
        Issuer("/tenant/.well-known/openid-configuration").running() as issuer,
        Team(tmp_path, *issuer.flags, wrapper=HURRIED) as server,
    ):
        old = server.caller(token=issuer.token())
        assert old.status() == 200
        issuer.keys["ES256-2"] = ec.generate_private_key(ec.SECP256R1())
        issuer.published = {"ES256-2": issuer.keys["ES256-2"]}
        assert server.caller(token=issuer.token("ES256-2")).status() == 200
        assert old.status() == 401


def test_an_issuer_that_is_down_is_no_way_in_and_holds_up_nobody_else(tmp_path):
    with Issuer().running() as issuer:
        issuer.is_down = True
        with Team(tmp_path, *issuer.flags, wrapper=HURRIED) as server:
            ada, unknown = (server.caller(token=issuer.token(headers={"kid": id})) for id in ("ES256", "new"))
            assert (ada.status(), server.caller(token=issuer.token(iss="https://other")).status()) == (503, 401)
            assert "answers 502" in server.logged(message="cannot get the issuer's keys")["detail"]
            issuer.is_down = False
            eventually(lambda: ada.status() == 200)
            issuer.is_down = True
            assert (unknown.status(), server.caller(token=issuer.token(sub="new")).status()) == (503, 200)
            asked = issuer.asked
            issuer.answers.clear()
            eventually(lambda: issuer.asked > asked)
            assert server.caller(token=issuer.token(sub="newer")).run("echo served").text == "served"
            issuer.answers.set()


def test_metadata_in_another_name_is_not_believed(tmp_path):
    with Issuer().running() as issuer:
        issuer.own_name += "/"
        with Team(tmp_path, *issuer.flags) as server:
            assert server.caller(token=issuer.token()).status() == 503
            assert "give exactly that" in server.logged(message="cannot get the issuer's keys")["detail"]


def test_another_audience_and_the_least_scopes(tmp_path, issuer, write):
    script = write("# @scope base\n\n# @scope more\ntool_a() { :; }\ntool_b() { :; }\n")
    with Team(tmp_path, *issuer.flags, "--oauth-audience", "app-id", script=script) as server:
        assert [server.caller(token=issuer.token(aud=aud)).status() for aud in ("app-id", RESOURCE)] == [200, 401]
        assert 'scope="base"' in server.http(server.message("tools/list"))[1]["WWW-Authenticate"]
        assert server.http(method="GET", path=METADATA)[2]["scopes_supported"] == ["base"]


def test_a_missing_extra_says_how_to_install_it(write, issuer):
    shadow = write("raise ModuleNotFoundError('No module named jwt')", "shadow/jwt.py").parent
    said = mcpsh("serve", TEAM, "--http", "0", *issuer.flags, env={"PYTHONPATH": str(shadow)}, status=2).stderr
    assert 'pip install ".[oauth]"' in said
