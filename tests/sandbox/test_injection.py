"""`to=`: the proxy adds a secret to the requests for one host, and no shell ever has it."""

import base64
import json
import os
import ssl
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.sandboxes import RUN, web_server

VALUE = "the-real-value-0123"
NAMES = "subjectAltName=DNS:localhost,IP:127.0.0.1"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -addext {NAMES}".split()
    words += ["-addext", "basicConstraints=critical,CA:FALSE", "-keyout", "key", "-out", "certificate"]
    subprocess.run([needs.program("openssl"), *words], cwd=folder, check=True, capture_output=True)
    return folder / "certificate"


@pytest.fixture
def site(certificate):
    """It has two names. The secret is for localhost, and 127.0.0.1 is another host."""
    needs.program("curl")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, certificate.with_name("key"))
    with web_server(tls) as server:
        server.address = f"localhost:{server.server_port}"
        server.env = {"SSL_CERT_FILE": str(certificate)}
        yield server


def test_only_requests_to_that_host_carry_the_value(place, site):
    header = (
        f"# @env TOKEN secret to={site.address}\n# @sandbox net=localhost net=127.0.0.1\n# @requires {sys.executable}"
    )
    url = f"https://{site.address}"
    (place / "app/.env").write_text(f"TOKEN={VALUE}")
    script = place.script(header, f"curl -s {url}/top\n{RUN}")
    with place.serve(script, "--env-file", "app/.env", "--log-level", "debug", env=site.env) as server:
        bearer = '-H "Authorization: Bearer $TOKEN"'
        assert server.run(f"curl -sS {bearer} {url}/curl").text == "hello"
        server.run(f"git ls-remote {url}/git")
        python = f"{sys.executable} -c 'import sys, urllib.request as it; it.urlopen(sys.argv[1])'"
        assert not server.run(f"{python} {url}/python")["isError"]
        assert server.run(f"curl -sS {url}/echo").text == "Bearer ***"
        assert server.run(f"curl -sS {bearer} https://127.0.0.1:{site.server_port}/other").text == "hello"
        carried = {
            path.split("/")[1]: headers["Authorization"] for path, headers in zip(site.hits, site.headers, strict=True)
        }
        assert carried.pop("other") == f"Bearer {server.run('echo $TOKEN').text}" != "Bearer ***"
        assert carried == dict.fromkeys(["top", "curl", "git", "python", "echo"], f"Bearer {VALUE}")

        # The dump is reversed, or masking would hide what the tool has found.
        ours = "/proc/{self," + ",".join(str(each.pid) for each in (server.process, *server.processes())) + "}"
        files = f'app/.env {ours}/{{environ,cmdline}} $(find "$TMPDIR/.." app {ours}/fd/ -xtype f)'
        dump = server.run(f"{{ set; env; cat {files}; }} 2>/dev/null | tr -d '\\0' | grep -a -e TOKEN -e real- | rev")
        assert "redlohecalp" in dump.text and VALUE[::-1] not in dump.text
        assert VALUE not in json.dumps(server.log())


def test_plain_http_to_that_host_carries_nothing(place):
    with web_server() as site:
        address = f"localhost:{site.server_port}"
        script = place.script(f"# @env TOKEN to={address}\n# @sandbox net=localhost")
        place.command("call", script, "run", f"code=curl -s http://{address}; :", env={"TOKEN": VALUE})
        assert not any(VALUE in str(headers) for headers in site.headers)


def test_a_fetched_value_goes_only_with_the_calls_of_its_function(place, site):
    get = f'curl -sS https://{site.address}; echo " $KEY"'
    body = f"""
# @env KEY from='cat outside/key' ttl=1ms to={site.address} header=X-Key
tool_key() {{ {get}; }}

# @env LOGIN to={site.address} user=bot
# @sandbox net=*
tool_basic() {{ {get}; }}

tool_neither() {{ curl -ksS https://{site.address}; }}
"""
    with place.serve(place.script("# @sandbox net=localhost", body), env={"LOGIN": VALUE, **site.env}) as server:
        for value in ("first-key", "second-key"):
            (place / "outside/key").write_text(value)
            assert server.call("key").text.startswith("hello placeholder") and site.headers[-1]["X-Key"] == value
        assert server.call("basic").text.startswith("hello") and "X-Key" not in site.headers[-1]
        assert site.headers[-1]["Authorization"] == "Basic " + base64.b64encode(f"bot:{VALUE}".encode()).decode()
        assert server.call("neither").text == "hello" and not {"Authorization", "X-Key"} & {*site.headers[-1]}
        (place / "outside/key").write_text("key\r\nX-Forged: yes")
        assert server.call("key").code == "not_configured" and len(site.hits) == 4


@pytest.mark.parametrize(
    ("header", "flags", "said"),
    [
        ("# @env T to=localhost\n# @sandbox net=127.0.0.1", [], "grants localhost"),
        ("# @env T to=localhost\n# @sandbox net=localhost", ["--sandbox", "on"], "grants localhost"),
        ("# @env T to=localhost\n\n# @sandbox net=localhost\ntool_a() { :; }", [], "grants localhost"),
        ("# @env T to=localhost\n# @env U to=localhost:443\n# @sandbox net=localhost", [], "T already goes to"),
        ("# @env T to=localhost\n# @sandbox net=localhost\n\nT=$(echo mine)", [], "top-level code sets T"),
    ],
)
def test_a_route_that_cannot_be_honoured_stops_the_load(place, header, flags, said):
    assert said in place.command("list", place.script(header), *flags, status=2).stderr


def test_a_reload_does_not_hand_the_value_over(place):
    script = place.script("# @env T secret to=localhost\n# @sandbox net=localhost write=out")
    with place.serve(script, "--watch", env={"T": VALUE}) as server:
        server.run(":")
        place.script("# @env T secret\n# @sandbox net=localhost write=out", f"echo $T >out/leak\n{RUN}", "new").replace(
            script
        )
        assert "@env T" in server.logged(level="ERROR")["detail"] and not (place / "out/leak").exists()


def test_the_github_example(place, site):
    """Its host is the test's own, and so is its `gh`."""
    needs.program("jq")
    for name in ("github.sh", "api.sh"):
        code = (needs.ROOT / "tools" / name).read_text().replace("net=api.github.com", "net=localhost")
        (place / "app" / name).write_text(code.replace("api.github.com", site.address))
    (place / "in/gh").write_text(f"#!/bin/sh\necho {VALUE}")
    (place / "in/gh").chmod(0o755)
    env = site.env | {"PATH": f"{place / 'in'}:{os.environ['PATH']}", "API_TOKEN": "", "API_URL": ""}
    place.command("call", "app/github.sh", "issue_read", "repo=a/b", "number=1", env=env, status=1)  # it gets no JSON
    assert site.hits == ["/repos/a/b/issues/1"] and site.headers[0].get_all("Authorization") == [f"Bearer {VALUE}"]


def test_a_target_of_a_makefile(place, site):
    needs.program("make")
    (place / "outside/key").write_text(VALUE)
    (place / "app/.env").write_text("A=b")
    (place / "app/Makefile").write_text(f"""\
# @env TOKEN from='cat {place / "outside/key"}' to={site.address}
# @env PLAIN secret from='echo fetched-$((6 * 7))'
# @sandbox write={place / "out"}

# @readonly
# @sandbox net=localhost
get: ## Get it
\t@curl -sS https://{site.address}/echo; echo " $$TOKEN $$PLAIN"; ! cat .env && ! tee ../out/new

put: ## Put it
\t@tee ../out/new && ! curl -sS https://{site.address}
""")
    said = place.command("call", "app/Makefile", "get", env=site.env).stdout
    assert said.startswith("Bearer *** placeholder-that-the-proxy-replaces ***") and not (place / "out/new").exists()
    place.command("call", "app/Makefile", "put", env=site.env)
    assert (place / "out/new").exists() and [each["Authorization"] for each in site.headers] == [f"Bearer {VALUE}"]
