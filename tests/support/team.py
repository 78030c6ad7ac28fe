"""A server with named callers, and a client for each of them."""

import copy
import hashlib
import json
import queue
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.needs import ROOT
from tests.support.servers import EVERY_CAPABILITY, STATELESS, Http

TEAM = ROOT / "tests/fixtures/team.sh"
TAKES_TASKS = EVERY_CAPABILITY | {"extensions": {"io.modelcontextprotocol/tasks": {}}}
RESOURCE = "https://mcp.example.com/team/mcp"


def token_of(name):
    return f"mcpsh_{name:x<43}"


def write_callers(file, **scopes):
    digests = {name: hashlib.sha256(token_of(name).encode()).hexdigest() for name in scopes}
    tables = (
        f'[{name}]\ntoken_sha256 = "{digests[name]}"\nscopes = {json.dumps(scopes[name].split())}\n' for name in scopes
    )
    file.with_suffix(".new").write_text("".join(tables))
    return file.with_suffix(".new").replace(file)


class Team(Http):
    """Its own requests carry no token."""

    token = None

    def __init__(self, folder, *flags, script=TEAM, env=None, **options):
        # Runners inherit TMPDIR, by which a test's server would wait for them.
        env = {"TMPDIR": folder, **(env or {})}
        super().__init__(script, "--cwd", folder, "--store", folder / "store", *flags, env=env, **options)
        self.site = folder

    def headers_for(self, message):
        return super().headers_for(message) | ({"Authorization": f"Bearer {self.token}"} if self.token else {})

    def caller(self, name=None, revision=STATELESS, token=None, **changes):
        other = copy.copy(self)
        vars(other).update(
            token=token or token_of(name), revision=revision, inbox=queue.Queue(), unclaimed=[], **changes
        )
        return other.shake_hands()

    def status(self, method="tools/list", **params):
        return self.http(self.message(method, **params))[0]

    def names(self, method, key):
        return {entry["name"] for entry in self.result(method)[key]}

    def is_open(self, id):
        return id in self._connections

    def release(self, name):
        (self.site / f"{name}.go").touch()


@contextmanager
def listening(handle):
    """On loopback. `handle` takes the path and the body, and gives the status and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = handle(self.path, self.rfile.read(int(self.headers.get("content-length", 0))))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that has given up
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Issuer:
    """Only the two documents that a resource server reads, and tokens that no real issuer would sign."""

    def __init__(self, metadata_path="/.well-known/oauth-authorization-server/tenant"):
        self.keys = {"ES256": ec.generate_private_key(ec.SECP256R1()), "EdDSA": ed25519.Ed25519PrivateKey.generate()}
        self.keys["RS256"] = self.keys["PS256"] = rsa.generate_private_key(65537, 2048)
        self.published = dict(self.keys)
        self.is_down = False
        self.answers = threading.Event()
        self.answers.set()
        self.asked = 0
        self.url = None  # until it runs
        self._metadata_path = metadata_path

    @contextmanager
    def running(self):
        with listening(self._handle) as root:
            self.url = self.own_name = f"{root}/tenant"
            yield self
            self.answers.set()

    @property
    def flags(self):
        return "--oauth-issuer", self.url, "--resource", RESOURCE

    def token(self, key="ES256", headers=None, **claims):
        claims = {"iss": self.url, "aud": RESOURCE, "sub": "ada", "exp": time.time() + 3600, "scope": ""} | claims
        payload = json.dumps({name: value for name, value in claims.items() if value is not None}).encode()
        return jwt.PyJWS().encode(payload, self.keys[key], key[:5], {"kid": key} if headers is None else headers)

    def key_set(self):
        public = [
            jwt.get_algorithm_by_name(id[:5]).to_jwk(key.public_key(), as_dict=True) | {"kid": id}
            for id, key in self.published.items()
        ]
        return json.dumps({"keys": [{"kty": "oct", "k": "c2hhcmVk", "kid": "HS256"}, "junk", {"kty": "RSA"}, *public]})

    def _handle(self, path, _):
        self.asked += 1
        self.answers.wait()
        metadata = json.dumps({"issuer": self.own_name, "jwks_uri": f"{self.url}/keys"})
        documents = {self._metadata_path: metadata, "/tenant/keys": self.key_set()}
        return (502, b"") if self.is_down else (200, documents[path].encode()) if path in documents else (404, b"")
