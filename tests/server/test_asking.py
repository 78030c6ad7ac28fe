"""Questions and their replay, in both eras and over both transports."""

import base64
import json
import time

import pytest

from mcpsh.calls import elicitation
from mcpsh.calls.elicitation import Elicitation
from tests.support.servers import KIT, SECRET, STATELESS, Stdio, accept, meta


def converse(server, code, *responses, tool="run", **arguments):
    """The result, and the params of the questions that it took."""
    asked, remaining = [], iter(responses)
    result = server.converse(
        lambda question: asked.append(question["params"]) or next(remaining),
        name=tool,
        arguments={"code": code, **arguments},
    )
    return result, asked


def test_the_function_runs_again_with_the_answers_so_far(kit_everywhere, tmp_path):
    code = f'echo run >>{tmp_path}/runs; mcp_ask who "Name?"; mcp_ask age "Age of $who?" int min=1; echo "$who $age"'
    result, asked = converse(kit_everywhere, code, accept(who="$(Ann)\n"), accept(age="30"))
    assert result.text == "$(Ann)\n 30"
    assert asked[1] == {
        "message": "Age of $(Ann)\n?",
        "requestedSchema": {
            "type": "object",
            "properties": {"age": {"type": "integer", "minimum": 1}},
            "required": ["age"],
        },
    }
    assert (tmp_path / "runs").read_text() == "run\n" * 3


@pytest.mark.parametrize(
    ("code", "responses", "text"),
    [
        ('set -eu; mcp_ask x Q || echo "no[$x]"', [{"action": "decline"}], "no[]"),
        ("f() { local x; mcp_ask x Q; echo $x; }; y=$(f); echo $y${x-}", [accept(x="in")], "in"),
        (
            "for f in a b; do mcp_ask ok $f boolean; echo $f $ok; done",
            [accept(ok=True), accept(ok=False)],
            "a true\nb false",
        ),
        (
            "until [[ ${x-} == right ]]; do mcp_ask x Again; done; echo $x",
            [accept(x="wrong"), accept(x="right")],
            "right",
        ),
        (
            'f() { mcp_ask x Q; echo $x; }; echo $(f) $(f) $(ls -A "$MCP_CALL_TMPDIR")',
            [accept(x="1"), accept(x="2")],
            "1 2",
        ),
        ("mcp_ask x Q string default=usual; echo $x", [accept()], "usual"),
        ("declare -i x; mcp_ask x Q || echo refused $x", [accept(x="1+2")], "refused 0"),
        ('mcp_ask x "$KIT_SECRET é"; echo $x', [accept(x="fine")], "fine"),
        (
            "mcp_request r roots/list; mcp_supports roots && ! mcp_supports other && echo $r",
            [{"roots": []}],
            '{"roots":[]}',
        ),
    ],
)
def test_answers_in_bash(kit_on_each_bash, code, responses, text):
    assert converse(kit_on_each_bash, code, *responses)[0].text == text


def test_several_raw_requests_at_once(kit_everywhere):
    code = (
        """mcp_request a roots/list '{}' b sampling/createMessage '{"messages": [], "maxTokens": 5}'; echo "$a $b" """
    )
    sample = {"role": "assistant", "content": {"type": "text", "text": "hi"}, "model": "m"}
    result, _ = converse(kit_everywhere, code, {"roots": []}, sample)
    assert result.text == '{"roots":[]} ' + json.dumps(sample, separators=(",", ":"))


@pytest.mark.parametrize(
    ("response", "runs"),
    [
        (accept(confirm=True), True),
        (accept(confirm=False), False),
        ({"action": "decline"}, False),
        ({"action": "cancel"}, False),
    ],
)
def test_confirm(kit_everywhere, tmp_path, response, runs):
    result, [asked] = converse(kit_everywhere, f"touch {tmp_path}/ran", response, tool="confirmed", what="a\nb")
    assert asked["message"] == "Really delete a\\u000ab?"
    assert (tmp_path / "ran").exists() == runs
    assert runs or result.code == "permission_denied"


@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {"url": {}}}])
def test_confirm_fails_closed_when_the_client_cannot_ask(transport, revision, tmp_path, capabilities):
    with transport(KIT, revision=revision, capabilities=capabilities) as server:
        reply = server.reply(server.start_call("confirmed", code=f"touch {tmp_path}/ran", what="x"))
    if revision == STATELESS:
        assert reply["error"]["code"] == -32021 and "elicitation" in reply["error"]["data"]["requiredCapabilities"]
    else:
        assert "capability_unsupported" in reply["result"]["content"][-1]["text"]
    assert not (tmp_path / "ran").exists()


def test_answers_without_state_count_except_for_confirm(kit):
    responses = {"x": accept(x="early"), "confirm": accept(confirm=True), "extra": accept()}
    assert (
        kit.result("tools/call", name="run", arguments={"code": "mcp_ask x Q; echo $x"}, inputResponses=responses).text
        == "early"
    )
    result = kit.result(
        "tools/call", name="confirmed", arguments={"code": "echo ran", "what": "x"}, inputResponses=responses
    )
    assert list(result["inputRequests"]) == ["confirm"]


@pytest.mark.parametrize(
    "responses",
    [{}, {"other": accept(n=1)}, {"n": accept(n="a[$(id)]")}, {"n": accept(n=0)}, {"n": {"action": "maybe"}}],
)
def test_a_missing_or_invalid_answer_is_asked_again(kit, responses):
    call = {"name": "run", "arguments": {"code": "mcp_ask n Q integer min=1"}}
    first = kit.result("tools/call", **call)
    assert (
        kit.result("tools/call", **call, inputResponses=responses, requestState=first["requestState"])["inputRequests"]
        == first["inputRequests"]
    )


def test_an_answer_does_not_carry_over_to_another_question(kit, tmp_path):
    code = f'echo >>{tmp_path}/files; mcp_ask ok "Delete $(wc -l <{tmp_path}/files) files?" boolean'
    result, asked = converse(kit, code, *[accept(ok=True)] * 50)
    assert len(asked) == 50 and "same words" in kit.record_of(result)["detail"]


def test_tampered_expired_or_transplanted_state_is_refused(monkeypatch):
    key = "a shared signing key"
    arguments = {"code": 'mcp_ask x "$KIT_SECRET"', "what": "x"}
    with Stdio(KIT, env={"MCPSH_STATE_KEY": key}) as server, Stdio(KIT) as stranger:

        def retry(sealed, on=server, name="confirmed", **changed):
            params = {
                "name": name,
                "arguments": arguments | changed,
                "inputResponses": {"confirm": accept(confirm=True)},
            }
            return on.reply(on.start("tools/call", **params, requestState=sealed))

        good = server.call("confirmed", **arguments)["requestState"]
        later = retry(good)["result"]
        assert list(later["inputRequests"]) == ["x"]
        assert SECRET.encode() not in base64.urlsafe_b64decode(later["requestState"].partition(".")[0])
        swapped = later["requestState"].partition(".")[0] + "." + good.partition(".")[2]
        for reply in (
            retry(good + "0"),
            retry(swapped),
            retry("é"),
            retry(""),
            retry(good, what="y"),
            retry(good, name="run"),
            retry(good, stranger),
        ):
            assert reply["error"]["code"] == -32602 and "not issued" in reply["error"]["message"]
        with monkeypatch.context() as past:
            past.setattr(time, "time", lambda now=time.time(): now - elicitation.LIFETIME_SECONDS - 2)  # noqa: B008
            old = elicitation.seal(
                Elicitation(),
                key.encode(),
                {"server": "kit", "caller": "owner", "tool": "confirmed", "arguments": arguments},
            )
        assert "expired" in retry(old)["error"]["message"]


def test_a_secret_default_reaches_neither_the_form_nor_the_state(kit):
    code = 'mcp_ask x Q string default=$KIT_SECRET; mcp_ask y Q; [[ $x == "$KIT_SECRET" ]]'
    call = {"name": "run", "arguments": {"code": code}}
    first = kit.result("tools/call", **call)
    assert first["inputRequests"]["x"]["params"]["requestedSchema"]["properties"] == {"x": {"type": "string"}}
    state = kit.result("tools/call", **call, inputResponses={"x": accept()}, requestState=first["requestState"])[
        "requestState"
    ]
    assert SECRET.encode() not in base64.urlsafe_b64decode(state.partition(".")[0])
    assert not kit.result("tools/call", **call, inputResponses={"y": accept(y="")}, requestState=state)["isError"]


def test_an_open_question_holds_no_slot_and_ends_with_the_input():
    with Stdio(KIT, "--max-concurrent", "1", revision="2025-06-18") as server:
        id = server.start_call("run", code="mcp_ask x Q")
        server.notification("elicitation/create")
        assert server.call("count").text == "1"
        server.process.stdin.close()
        assert server.finish(id).code == "user_action_required"
        server.process.wait()


@pytest.mark.parametrize("answer", ["token-of-one", "token-of-two", "a shared signing key", SECRET])
def test_replicas_with_different_tokens_hand_over_the_users_own_answer(answer):
    call = {
        "name": "run",
        "arguments": {"code": 'mcp_ask x "$KIT_SECRET?"; mcp_ask y Q; printf %s "$x" | od -An -v -tu1'},
    }
    one, two = ({"MCPSH_STATE_KEY": "a shared signing key", "MCPSH_TOKEN": f"token-of-{n}"} for n in ("one", "two"))
    with Stdio(KIT, env=one) as first, Stdio(KIT, env=two) as second:
        state = second.result("tools/call", **call)["requestState"]
        state = first.result("tools/call", **call, inputResponses={"x": accept(x=answer)}, requestState=state)[
            "requestState"
        ]
        result = second.result("tools/call", **call, inputResponses={"y": accept(y="")}, requestState=state)
    assert bytes(map(int, result.text.split())).decode() == answer


@pytest.mark.parametrize("response", [{"action": "accept"}, accept()])
def test_a_yes_with_no_content_is_a_yes(kit_everywhere, response):
    code = "mcp_ask a Q boolean; mcp_ask b Q boolean default=false; echo $a $b"
    assert converse(kit_everywhere, code, *[response] * 3, tool="confirmed", what="x")[0].text == "true false"


def test_a_dialogue_of_invalid_answers_ends(kit):
    result, asked = converse(kit, "mcp_ask n Q integer", *[accept()] * 50)
    assert (len(asked), result.code) == (50, "internal_error")


def test_the_message_and_the_hint_agree_when_the_client_cannot_ask():
    with Stdio(KIT, revision="2025-11-25", capabilities={}) as server:
        result = server.call("confirmed", code=":", what="x")
    assert all(
        "Tell the user" in said and "Change" not in said for said in (*result.texts, result.failure["agentGuidance"])
    )


@pytest.mark.parametrize("own_id", ["", '"elicitationId": "mine", '])
def test_url_elicitation_has_an_id_where_the_revision_needs_one(revision, own_id):
    code = (
        f"""mcp_request r elicitation/create '{{{own_id}"mode": "url", "message": "Go", "url": "https://a.example"}}'"""
    )
    with Stdio(KIT, revision=revision, capabilities={"elicitation": {"url": {}}}) as server:
        _, [asked] = converse(server, code, {"action": "accept"})
    assert asked["elicitationId"] == "mine" if own_id else ("elicitationId" in asked) == (revision != STATELESS)


@pytest.mark.parametrize("field", ['"tools": []', '"toolChoice": {"mode": "auto"}'])
def test_sampling_with_tools_needs_that_capability(kit, field):
    code = f"""mcp_request r sampling/createMessage '{{"messages": [], "maxTokens": 1, {field}}}'"""
    error = kit.error("tools/call", name="run", arguments={"code": code})
    assert error["data"]["requiredCapabilities"] == {"sampling": {"tools": {}}}


@pytest.mark.parametrize(
    ("capabilities", "supported"),
    [
        ({"elicitation": {}, "sampling": {}}, "elicitation sampling"),
        ({"elicitation": {"url": {}}}, "elicitation.url"),
        (
            {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}},
            "elicitation elicitation.url sampling sampling.tools",
        ),
        ({"elicitation": None}, ""),
    ],
)
def test_mcp_supports(kit, capabilities, supported):
    code = "echo $(for c in elicitation{,.url} sampling{,.tools}; do ! mcp_supports $c || echo $c; done)"
    assert kit.result("tools/call", name="run", arguments={"code": code}, _meta=meta(capabilities)).text == supported
