"""A secret is masked however it is spelt, and wherever output is cut."""

import base64
import html
import json
import re
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.base.redactor import MaskedStream, Redactor
from mcpsh.calls.output import Capture, LinesAsProgress

SECRETS = st.text(st.sampled_from("aZ07/+=%&-_ '\"\\$!\n\té€😀5Cu"), min_size=1, max_size=12).map("k{}y".format)


def redactor_of(*secrets):
    redactor = Redactor()
    for secret in secrets:
        redactor.add(secret)
    return redactor


def each_byte(form):
    return lambda text: "".join(form.format(octet) for octet in text.encode())


def as_unicode_escapes(text):
    return "".join(f"\\u{unit}" for unit in text.encode("utf-16-be").hex(" ", 2).upper().split())


def printf_q(text):
    quoted = subprocess.check_output(["bash", "-c", 'printf %q "$1"', "_", text], env={"LC_ALL": "C"}, text=True)
    return quoted.removeprefix("$'").removesuffix("'") if quoted.startswith("$'") else quoted


ENCODERS = [
    str,
    quote,
    quote_plus,
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("/", "\\/"),
    lambda text: shlex.quote(f" {text}")[2:-1],
    lambda text: text.replace("'", "'\\''"),
    printf_q,
]
OF_A_CHARACTER = [*ENCODERS[:-1], as_unicode_escapes, *map(each_byte, ["%{:02x}", "\\x{:02X}", "\\{:03o}"])]


@given(SECRETS, st.data())
def test_each_character_in_an_escape_of_its_own(secret, data):
    spelt = "".join(data.draw(st.sampled_from(OF_A_CHARACTER))(character) for character in secret)
    assert redactor_of(secret).mask(f"<{spelt}> <{spelt}>") == "<***> <***>"


@given(SECRETS, st.lists(st.sampled_from(ENCODERS), max_size=3))
@example("fake/K7+bPx=key", [quote])
@example("fake/K7+bPx=key", [ENCODERS[4], quote])
def test_one_escape_inside_another(secret, encoders):
    spelt = secret
    for encode in encoders:
        spelt = encode(spelt)
    assert redactor_of(secret).mask(f"<{spelt}>") == "<***>"


@given(st.text("ky%\\/ 7", max_size=30))
def test_other_text_is_left_alone(text):
    assert redactor_of("key/7").mask(text) == text


@pytest.mark.parametrize(
    ("secrets", "text", "masked"),
    [
        (["abcd", "cdef"], "abcdef!", "***!"),
        (["/slash"], '{"a": "\\/slash"}', '{"a": "***"}'),
        (["token"], '"C:\\\\token"', '"C:\\\\***"'),
        (["first line\n}\nlast line"], "} last line", "} ***"),
    ],
)
def test_overlaps_json_and_lines(secrets, text, masked):
    assert redactor_of(*secrets).mask(text) == masked


@given(st.sampled_from(OF_A_CHARACTER), st.integers(0, 40), st.integers(1, 200), st.integers(1, 50))
def test_a_cut_leaves_no_part_of_a_secret(encode, padding, limit, chunk):
    secret = "QRS/TUV+WX"
    capture, data = Capture(limit, redactor_of(secret)), ("." * padding + f"{encode(secret)}." * 30).encode()
    for start in range(0, len(data), chunk):
        capture.feed(data[start : start + chunk])
    head, _, tail = capture.text().split("\n") if capture.text().count("\n") == 2 else (*capture.text().split("\n"), "")
    assert set(head + tail) <= {".", "*"}


BOTH_BASE64 = [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]
WRITINGS = [str, quote, json.dumps, lambda text: text.replace("\n", "\r\n    ")]


@given(
    st.text("abcnrXYZ019?>~é", min_size=8, max_size=400),
    st.integers(0, 70),
    st.sampled_from([*BOTH_BASE64, lambda data: data.hex().encode(), lambda data: data.hex(" ").upper().encode()]),
    st.sampled_from(WRITINGS),
    st.integers(1, 200),
)
def test_an_encoded_secret_at_any_alignment_and_in_any_pieces(secret, offset, encode, write, size):
    text = encode(bytes(offset) + secret.encode() + bytes(9)).decode()
    if "%" in write(text) and re.search(r"\s", text):
        return  # nobody puts wrapped lines in a URL
    pieces, text = [], write(text)
    stream = MaskedStream(redactor_of(secret), pieces.append)
    for start in range(0, len(text), size):
        stream.feed(text[start : start + size])
    stream.close()
    for masked in ("".join(pieces), redactor_of(secret).mask(text)):
        # What is left of the padding is A and 0. One character at each end has bits of both.
        assert "***" in masked and len(re.sub(r"[A0=*\s\"]|\\n|%3D", "", masked)) <= 2, masked


@pytest.mark.parametrize(
    ("secret", "text", "masked"),
    [
        (
            "postgres://app:p%40ss-word@db/shop?ssl=1",
            "postgres://app:p%40ss-word@db p@ss-word",
            "postgres://app:***@db ***",
        ),
        ("https://a.example/x?sv=2020&sig=c2ln%2Bbm", "sig c2ln+bm of 2020", "sig *** of 2020"),
        ("https://hooks.example/T01/B02/aB3dEfGhIjKlMnOpQrStUvWx", "to /B02/aB3dEfGhIjKlMnOpQrStUvWx", "to /B02/***"),
        ('{"user":"admin","password":"a \\"b\\" c"}', '"admin",\n "a \\"b\\" c" a "b" c', '"admin",\n "***" ***'),
        ('{"private_key":"line one!\\nline two!"}', "  line two!", "  ***"),
        ("Server=db;User=sa;Password=Str0ng!", "db refused sa with Str0ng!", "db refused sa with ***"),
        ("postgres://postgres:postgres@db", "postgres at //postgres:postgres@db", "postgres at //***@db"),
        ("postgres://analytics_readonly:s3cret@db", "analytics_readonly s3cret", "analytics_readonly ***"),
        ("https://ghp_0123456789abcdef:x-oauth-basic@host", "ghp_0123456789abcdef", "***"),
        ("db.internal:5432", "5432 rows", "5432 rows"),
        ("Auth=true;PartitionKey=default;AccountKey=k3y==;Pwd=word", "true default k3y== word", "true default *** ***"),
        ('{"auth": "basic", "token": "t0ken", "password": "word"}', "basic t0ken word", "basic *** ***"),
        ("bot:hunter22", "bot has hunter22", "bot has ***"),
        ("Bearer abc123xyz", "abc123xyz", "***"),
        ("a<b&c'd/e", html.escape("a<b&c'd/e").replace("/", "&#47;"), "***"),
        ("5cafe-s3cret", "100%5cafe-s3cret", "100%***"),
        (
            "k/" + "/".join(map(str, range(300))),
            "<" + quote("k/" + "/".join(map(str, range(300))), safe="") + ">",
            "<***>",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_the_parts_of_a_compound_secret_and_other_spellings(secret, text, masked):
    assert redactor_of(secret).mask(text) == masked


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("> Authorization: Bearer abc.def\r\n> Host: a", "> Authorization: Bearer ***\r\n> Host: a"),
        ("* [HTTP/2] [1] [authorization: token abc]", "* [HTTP/2] [1] [authorization: token ***]"),
        ("+ curl -H 'PRIVATE-TOKEN: abc' url", "+ curl -H 'PRIVATE-TOKEN: ***' url"),
        ("{'X-Api-Key': 'abc', 'Accept': 'b'}", "{'X-Api-Key': '***', 'Accept': 'b'}"),
        ('> Authorization: Digest user="a", response="b"', "> Authorization: ***"),
        ("< Set-Cookie: id=abc; Secure", "< Set-Cookie: ***"),
        ("cannot reach https://bot:abc@host/x", "cannot reach https://bot:***@host/x"),
        ("X-Auth-Token: abc123 was refused", "X-Auth-Token: ***"),
        ("Authorization: Bot abcdef.123", "Authorization: ***"),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ("> X-Api-Key: open sesame", "> X-Api-Key: ***"),
        *(
            (line, line)
            for line in (
                "error: invalid token: expired",
                "tools.sh: line 6: get-token: command not found",
                "cat: my-secret: No such file or directory",
                "cat: access-key: Permission denied",
                "failed to read cookie: EOF",
                "get-token: error: the server is down",
                "  id-token: write",
                "  client-secret: ${{ secrets.CLIENT }}",
            )
        ),
    ],
)
def test_credentials_that_nobody_declared_are_masked_only_in_stderr(line, masked):
    assert (Redactor(for_stderr=True).mask(line), Redactor().mask(line)) == (masked, line)


def test_a_server_remembers_only_the_latest_long_values():
    server = Redactor()
    first = Redactor(server)
    first.remember("pin")
    first.remember("the-first")
    assert Redactor(server).mask("pin the-first") == "pin ***"
    for number in range(256):
        Redactor(server).remember(f"value-{number:03}")
    assert first.mask("pin the-first") == "*** ***"
    del first
    Redactor(server).remember("one-more-value")
    assert server.mask("the-first value-000 value-001") == "the-first value-000 ***"


def test_a_secret_of_several_lines_is_whole_in_a_stream_that_holds_back_nothing_else():
    pieces = []
    stream = MaskedStream(redactor_of("one\ntwo"), pieces.append)
    for piece in ("zero\n", "one\n", "two\n"):
        stream.feed(piece)
    assert pieces == ["zero\n"]
    stream.close()
    assert "".join(pieces) == "zero\n***\n"


@pytest.mark.parametrize(
    "spell",
    [str, quote_plus, json.dumps, shlex.quote, lambda text: base64.encodebytes(bytes(54) + text.encode()).decode()],
)
def test_an_unfinished_text_shows_no_part_of_a_secret(spell):
    secret = "QRS/TU'V WXYZ+" + "JKLMNOP" * 9
    text, redactor = f"45% of 9.. {spell(secret)}", redactor_of(secret)
    for end in range(len("45% of 9.. "), len(text)):
        assert re.fullmatch(r"45% of 9\.\. [A*'\"=\n]*", redactor.mask_unfinished(text[:end]))


def test_progress_that_skips_lines_shows_no_half_of_a_wrapped_secret():
    secret, reports = "a-secret-of-some-length", []
    progress = LinesAsProgress(redactor_of(secret), lambda *report: reports.append(report[-1]), str)
    progress.feed(base64.encodebytes(bytes(54) + secret.encode()) + b"more\n" * 19)
    assert reports == ["***", *["more"] * 19]
