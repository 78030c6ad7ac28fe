"""Output as a terminal would have shown it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpsh.calls.output import Screen


def shown(written, chunk=10**9):
    pieces = []
    screen = Screen(pieces.append)
    for start in range(0, len(written), chunk):
        screen.feed(written[start : start + chunk])
    screen.close()
    return "".join(pieces)


@pytest.mark.parametrize("chunk", [1, 7, 10**9])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("a\r\nb \r\n\tc  \n", "a\nb \n\tc  \n"),
        (" 5%\r50%\r100%\r\ndone", "100%\ndone"),
        ("loading\rok", "loading\nok"),
        ("id,name\r1,Ada\r2,Bob\r3,Cy\r", "id,name\n1,Ada\n2,Bob\n3,Cy"),
        ("1,10\r2,20\r", "1,10\n2,20"),
        ("a,5%\ra,6%\r", "a,5%\na,6%"),
        ("1/2/2020\r1/3/2020\r12:30\r12:31", "1/2/2020\n1/3/2020\n12:30\n12:31"),
        ("row 1\rrow 2\n", "row 1\nrow 2\n"),
        ("Copying 9 of 10\rCopying 10 of 10\rdone\nok\rfine", "done\nok\nfine"),
        ("\r900 kB 10%\r1.2 MB 20%\n", "1.2 MB 20%\n"),
        ("a.txt [=>   ]\rb.txt [===> ]", "b.txt [===> ]"),
        ("wait |\rwait /\rwait -", "wait -"),
        ("loading\rok\x1b[K", "ok"),
        ("a long line\n\x1b[Ashort\n", "short\n"),
        ("loading\r\x1b[Kok", "ok"),
        ("loading\x1b[2K\x1b[1Gok\n", "ok\n"),
        ("loading\r       \rok\nnext", "ok\nnext"),
        ("wait |\b/\b-\bdone", "wait done"),
        ("a 0%\nb 0%\n\x1b[2Aa 9%\nb 8%\nend", "a 9%\nb 8%\nend"),
        ("one\ntwo\nthree\n\x1b[2F\x1b[Jlast\n", "one\nlast\n"),
        ("n: \x1b71\x1b82\x1b[s0\x1b[u5", "n: 25"),
        ("\x1b[?25l\x1b[31mred\x1b[0m \x1b]0;title\x07x\x1b[?25h", "red x"),
        ("kept\n\x1b[H\x1b[2Jafter", "kept\nafter"),
        ("".join(f"{n}\n" for n in range(500)) + "\x1b[Aend", "".join(f"{n}\n" for n in range(499)) + "end\n"),
    ],
)
def test_redrawing(written, expected, chunk):
    assert shown(written, chunk) == expected


def test_a_line_of_any_length_passes():
    assert shown("x" * 300_000 + "\ny", 50_000) == "x" * 300_000 + "\ny"


@given(
    st.lists(st.sampled_from(["a", "bc", "\n", "\r", "\b", "\x1b", "[", "2", "A", "K", "G", "C", "m", "J"])).map(
        "".join
    ),
    st.integers(1, 5),
)
def test_nothing_depends_on_how_it_arrives_and_no_control_is_left(written, chunk):
    assert shown(written, chunk) == shown(written)
    assert not {"\r", "\b", "\x1b"} & set(shown(written))
