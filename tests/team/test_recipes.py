"""Each recipe of the manual, with tokens of the shape that its provider documents. tests/issuers has real issuers."""

import pytest

from tests.support.recipes import RESOURCE, SECTIONS, follow
from tests.support.team import Issuer

KEYCLOAK = {"iss": "https://KEYCLOAK_HOST/realms/REALM", "aud": [RESOURCE, "account"], "scope": "mcp profile"}
ENTRA = {"iss": "https://login.microsoftonline.com/TENANT_ID/v2.0", "aud": "SERVER_APP_ID", "scp": "mcp"}
COGNITO = {"iss": "https://cognito-idp.REGION.amazonaws.com/POOL_ID", "aud": None, "client_id": "APP_CLIENT_ID"}
GITHUB = {"iss": "https://token.actions.githubusercontent.com", "repository": "acme/shop", "ref": "refs/heads/main"}
POD, WORKFLOW = "system:serviceaccount:shop:deployer", "repo:acme@1/shop@2:ref:refs/heads/main"

# A token's claims, the name that a tool gets, the scopes that clients ask for, and changes that each keep it out.
SHAPES = {
    "Keycloak": (KEYCLOAK | {"realm_access": {"roles": ["offline_access", "ops"]}, "preferred_username": "ada"}, "ada", ["mcp"], [{"realm_access": {"roles": ["dev"]}}, {"aud": "account"}]),
    "Entra": (ENTRA | {"roles": ["ops"], "preferred_username": "ada@example.com"}, "ada@example.com", [f"{RESOURCE}/mcp", "openid", "profile"], [{"roles": None}, {"iss": "https://sts.windows.net/TENANT_ID/"}]),
    "Okta": ({"iss": "https://OKTA_DOMAIN/oauth2/SERVER_ID", "sub": "ada@example.com", "scp": ["mcp"], "groups": ["ops"]}, "ada@example.com", ["mcp"], [{"groups": ["Everyone"]}]),
    "Auth0": ({"iss": "https://AUTH0_DOMAIN/", "sub": "auth0|1", "permissions": ["deploy"]}, "auth0|1", None, [{"permissions": []}]),
    "Cognito": (COGNITO | {"token_use": "access", "scope": f"{RESOURCE}/mcp", "cognito:groups": ["ops"], "username": "ada"}, "ada", [f"{RESOURCE}/mcp"], [{"client_id": "other"}, {"aud": "https://other.example"}, {"token_use": "id", "aud": "APP_CLIENT_ID", "client_id": None}]),
    "GitHub Actions": (GITHUB | {"sub": WORKFLOW}, WORKFLOW, None, [{"repository": "eve/shop"}, {"ref": "refs/pull/1/merge"}]),
    "Kubernetes": ({"iss": "https://cluster.example", "aud": [RESOURCE], "sub": POD}, POD, None, [{"sub": f"{POD}2"}]),
    "Cloudflare Access": ({"iss": "https://TEAM.cloudflareaccess.com", "aud": ["AUD_TAG"], "email": "ada@example.com"}, "ada@example.com", None, [{"email": "eve@example.com"}, {"sub": ""}]),
    "oauth2-proxy": ({"iss": "https://login.example", "aud": "PROXY_CLIENT_ID", "token_use": "id", "email": "ada@ops.example.com"}, "ada@ops.example.com", None, [{"email_verified": False}]),
}  # fmt: skip


@pytest.mark.parametrize("name", SECTIONS)
def test_a_recipe_admits_its_caller_and_not_their_neighbours(tmp_path, name):
    claims, caller, asked_for, changes = SHAPES[name]
    issuer, claims = Issuer(), {"aud": RESOURCE, "sub": "3f2a", "scope": None} | claims
    (tmp_path / "keys.json").write_text(issuer.key_set())
    placeholder = {"issuer": claims["iss"]} if "_ISSUER" in SECTIONS[name] else {}
    header = "Cf-Access-Jwt-Assertion" if name == "Cloudflare Access" else "Authorization"

    def deploy(**change):
        token = "Bearer " * (header == "Authorization") + issuer.token("RS256", **claims | change)
        status, _, body = server.http(server.message("tools/call", name="deploy"), {header: token})
        return body["result"]["content"][0]["text"] if status == 200 else status

    with follow(name, tmp_path, jwks="keys.json", **placeholder) as server:
        assert [deploy(), *(deploy(**change) for change in changes)] == [caller] + [401] * len(changes)
        metadata = server.http(method="GET", path="/.well-known/oauth-protected-resource/mcp")[2]
        assert metadata.get("scopes_supported") == asked_for
        if name == "Cognito":  # as MCP clients name the resource
            assert deploy(aud=RESOURCE) == caller
