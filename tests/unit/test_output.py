"""Properties of the way from a program's bytes to text."""

from hypothesis import given
from hypothesis import strategies as st

from mcpsh.base import text
from mcpsh.base.redactor import Redactor
from mcpsh.calls.output import Capture


@given(st.lists(st.text("ab\n", max_size=30), max_size=8), st.integers(1, 40))
def test_a_capture_keeps_exactly_the_head_and_the_tail(chunks, limit):
    capture, whole = Capture(limit, Redactor()), "".join(chunks)
    for chunk in chunks:
        capture.feed(chunk.encode())
    cut = len(whole) - limit
    expected = (
        whole
        if cut <= 0
        else f"{whole[: limit // 2]}\n[… {cut} of {len(whole)} bytes cut …]\n{whole[limit // 2 + cut :]}"
    )
    assert capture.text() == expected.rstrip("\n")


@given(st.binary() | st.lists(st.sampled_from([b"\x1b", b"[", b"]", b"0", b"m", b"\x07", b"\\"])).map(b"".join))
def test_no_output_can_move_a_cursor_or_end_a_log_line(data):
    assert not {"\x1b", "\0"} & set(text.readable(data))
    assert len(text.one_line(text.readable(data)).splitlines()) <= 1
