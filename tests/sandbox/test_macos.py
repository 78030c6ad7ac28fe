"""macOS's way, as far as Linux can take it. The library checks our Seatbelt rules here, but enforces none of them."""

import re
from pathlib import Path

import pytest

from mcpsh.sandbox import kernel, policy
from tests.support.sandboxes import PRIVATE, RUN
from tests.support.servers import shortened

AS_MACOS = shortened("mcpsh.sandbox.kernel", SYSTEM="'darwin'")


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("", "use TCP, use UDP, use Unix sockets"),
        ("net=localhost net=:1 unix", "use TCP, use UDP"),
        ("net=*", "use Unix sockets"),
    ],
)
def test_rules_that_did_not_take_effect_stop_the_load(place_of_a_user, words, left):
    script = place_of_a_user.script(f"# @sandbox write=out {words}", f"touch out/ran\n{RUN}")
    said = place_of_a_user.run_as_user(AS_MACOS, "list", script)
    assert said.returncode == 2 and f"was not run: this system would still let it {left}\n" in said.stderr
    assert not (place_of_a_user / "out/ran").exists()


def test_a_policy_that_needs_no_rules(place_of_a_user):
    (place_of_a_user / "in/schema.json").write_text('{"type": "object", "description": "Read by the host"}')
    body = f"# @input-schema ../in/schema.json\ntool_a() {{ :; }}\n{RUN}"
    script = place_of_a_user.script("# @sandbox read=in write=out net=* unix", body)
    with place_of_a_user.serve(script, wrapper=AS_MACOS) as server:
        assert "Read by the host" in str(server.result("tools/list"))
        assert server.run('cp in/file out/copy && cat out/copy && : >"$xcrun_db"').text == "given"
        denied = server.run("cat outside/file")
        assert denied.code == "policy_blocked" and PRIVATE not in str(denied)
        in_seatbelts_words = server.run("echo 'cat: outside/file: Operation not permitted' >&2; false")
        assert server.record_of(in_seatbelts_words)["detail"].endswith(f"read={place_of_a_user / 'outside/file'}")


@pytest.mark.parametrize(
    ("words", "proxy", "denied", "allowed"),
    [
        ("", None, ["remote unix-socket", 'remote ip "*:*"'], []),
        ("unix net=:5", None, ['remote ip "*:*"'], ['remote tcp "*:5"']),
        ("net=a.test", 7, ["remote unix-socket", 'remote ip "*:*"'], ['remote tcp "localhost:7"']),
        ("net=*", None, ["remote unix-socket"], ['literal "/private/var/run/mDNSResponder"']),
    ],
)
def test_what_is_allowed_follows_what_is_denied(words, proxy, denied, allowed):
    profile = "\n".join(kernel.seatbelt_rules(policy.parse(words, {}, Path()), proxy, [], []))
    found = re.findall(r"\((\w+) network-outbound \((.*)\)\)", profile)
    assert found == [*(("deny", each) for each in denied), *(("allow", each) for each in allowed)]
    assert ("dnssd" in profile) == (words == "net=*")


def test_a_path_cannot_add_a_rule():
    rules = list(kernel.seatbelt_rules(policy.Policy(), None, [Path('/é\\")) (allow default')], []))
    assert r'(deny file-write-unlink file-write-create (literal "/é\\\")) (allow default"))' in rules
