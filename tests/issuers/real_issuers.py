"""The manual's recipes against real issuers. They are slow to install, so only tests/issuers/run collects this file."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import needs
from tests.support.recipes import RESOURCE, follow
from tests.support.servers import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def start(tmp_path):
    """Start a program in the test's folder, and wait until it listens on a port."""

    def start(port, program, *words, **variables):
        log = stack.enter_context((tmp_path / f"{program}.log").open("w"))
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        command = [needs.program(program), *words]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log))
        stack.callback(process.kill)

        def listens():
            assert process.poll() is None, Path(log.name).read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        eventually(listens)

    with ExitStack() as stack:
        yield start


def deploy(server, token):
    caller = server.caller(token=token)
    status, _, body = caller.http(caller.message("tools/call", name="deploy"))
    return body["result"]["content"][0]["text"] if status == 200 else body["error"]["message"]


def test_kubernetes(start, tmp_path, monkeypatch):
    etcd, peer, port = free_port(), free_port(), free_port()
    store, issuer, certificate = f"http://127.0.0.1:{etcd}", f"https://127.0.0.1:{port}", tmp_path / "apiserver.crt"
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (tmp_path / "signing.key").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*form))
    (tmp_path / "users.csv").write_text("for-tests,admin,1,system:masters\n")
    start(etcd, "etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}", f"--listen-peer-urls=http://127.0.0.1:{peer}")  # fmt: skip
    start(
        port, "kube-apiserver", f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}",
        "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=.", "--authorization-mode=RBAC",
        "--token-auth-file=users.csv", f"--service-account-issuer={issuer}", "--service-account-key-file=signing.key",
        "--service-account-signing-key-file=signing.key", "--service-cluster-ip-range=10.0.0.0/24",
    )  # fmt: skip

    def kubectl(words, check=True):
        access = f"--server={issuer}", f"--certificate-authority={certificate}", "--token=for-tests"
        command, env = [needs.program("kubectl"), *access, *words.split()], {"HOME": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=check).stdout.strip()

    eventually(lambda: kubectl("get --raw /readyz", check=False) == "ok")
    for words in ("namespace shop", "serviceaccount deployer -n shop", "serviceaccount other -n shop"):
        kubectl(f"create {words}")
    good, other = (kubectl(f"create token {name} -n shop --audience {RESOURCE}") for name in ("deployer", "other"))
    (tmp_path / "cluster-keys.json").write_text(kubectl("get --raw /openid/v1/jwks"))
    assert json.loads(kubectl("get --raw /.well-known/openid-configuration"))["issuer"] == issuer
    with follow("Kubernetes", tmp_path, issuer=issuer) as server:
        assert deploy(server, good) == "system:serviceaccount:shop:deployer"
        assert "matches no rule" in deploy(server, other)
        assert "another audience" in deploy(server, kubectl("create token deployer -n shop"))
        (tmp_path / "callers.toml").write_text(
            '[a]\nclaims = { "kubernetes.io.namespace" = "shop" }\nscopes = ["deploy"]'
        )
        assert deploy(server, other) == "system:serviceaccount:shop:other"

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with follow("Kubernetes", tmp_path, issuer=issuer, jwks=None) as server:
        assert "answers 403" in server.logged(message="cannot get the issuer's keys")["detail"]
        role = "--clusterrole=system:service-account-issuer-discovery --group=system:unauthenticated"
        kubectl(f"create clusterrolebinding open-discovery {role}")
        eventually(lambda: deploy(server, good) == "system:serviceaccount:shop:deployer")


def test_cognito_local(start, tmp_path):
    port = free_port()
    url, script = f"http://127.0.0.1:{port}", Path(__file__).parent / "node_modules/cognito-local/lib/bin/start.js"
    start(port, "node", script, HOST="127.0.0.1", PORT=str(port))

    def ask(action, **body):
        headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amz-Target": f"Cognito.{action}"}
        return httpx2.post(url, content=json.dumps(body), headers=headers).raise_for_status()

    def sign_in(user, client):
        secrets = {"USERNAME": user, "PASSWORD": "for-tests"}
        answer = ask("InitiateAuth", ClientId=client, AuthFlow="USER_PASSWORD_AUTH", AuthParameters=secrets)
        return answer.json()["AuthenticationResult"]

    pool = {"UserPoolId": ask("CreateUserPool", PoolName="team").json()["UserPool"]["Id"]}
    ours, other = (ask("CreateUserPoolClient", ClientName=n, **pool).json()["UserPoolClient"]["ClientId"] for n in "ab")
    ada, eve = "ada@example.com", "eve@example.com"
    for user in (ada, eve):
        ask("AdminCreateUser", Username=user, MessageAction="SUPPRESS", **pool)
        ask("AdminSetUserPassword", Username=user, Password="for-tests", Permanent=True, **pool)
    ask("CreateGroup", GroupName="ops", **pool)
    ask("AdminAddUserToGroup", GroupName="ops", Username=ada, **pool)
    issuer = f"{url}/{pool['UserPoolId']}"
    keys = f"{issuer}/.well-known/jwks.json"  # the emulator's metadata always names its default port
    with follow("Cognito", tmp_path, issuer=issuer, audience=ours, jwks=keys) as server:
        assert (
            deploy(server, sign_in(ada, ours)["AccessToken"])
            == ask("AdminGetUser", Username=ada, **pool).json()["Username"]
        )
        assert "is an ID token" in deploy(server, sign_in(ada, ours)["IdToken"])
        assert "another audience" in deploy(server, sign_in(ada, other)["AccessToken"])
        assert "matches no rule" in deploy(server, sign_in(eve, ours)["AccessToken"])


def test_oauth2_proxy(start, tmp_path):
    port, issuer_port = free_port(), free_port()
    proxy, issuer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{issuer_port}"
    callback = f"{proxy}/oauth2/callback"
    start(issuer_port, "node", needs.node_modules(22).parent / "issuer.mjs", RESOURCE, str(issuer_port), callback)
    with follow("oauth2-proxy", tmp_path, issuer=issuer, audience="proxy") as server, httpx2.Client() as browser:
        start(
            port, "oauth2-proxy", f"--http-address=127.0.0.1:{port}", "--provider=oidc", f"--oidc-issuer-url={issuer}",
            "--client-id=proxy", "--client-secret=for-tests", f"--redirect-url={callback}", "--email-domain=*",
            f"--cookie-secret={'x' * 32}", "--cookie-secure=false", "--code-challenge-method=S256",
            f"--upstream=http://127.0.0.1:{server.port}", "--pass-authorization-header", "--upstream-timeout=2m",
        )  # fmt: skip
        call = server.message("tools/call", name="deploy")
        request = {"url": f"{proxy}/mcp", "json": call, "headers": server.headers_for(call)}
        assert browser.post(**request).status_code == server.http(call)[0] == 401
        assert browser.get(f"{proxy}/oauth2/start?rd=/healthz", follow_redirects=True).text == "ok\n"
        assert browser.post(**request).json()["result"]["content"][0]["text"] == "ada@ops.example.com"
