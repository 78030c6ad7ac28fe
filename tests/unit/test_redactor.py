"""A secret is masked however it is spelt, and wherever output is cut."""

import json
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mcpsh.base.redactor import Redactor
from mcpsh.calls.output import Capture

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
