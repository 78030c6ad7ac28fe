"""Properties of the way from a stream, through the spool, to pages."""

import json
import re
from contextlib import closing

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpsh.base.redactor import Redactor
from mcpsh.calls import read_tool
from mcpsh.calls.caller import Caller, Grant
from mcpsh.calls.failures import Failed
from mcpsh.calls.output import TerminalStream
from mcpsh.calls.paging import Budget, Expired, Spool, Transcript

SECRET = "s3cret/key"
OUTPUTS = st.lists(
    st.sampled_from(["\n", "\n\n", "a", "word ", "é", "日本", "😀", SECRET, "x" * 70]), max_size=150
).map("".join)
BUDGETS = st.builds(Budget, st.integers(1, 200), st.integers(1, 30))


def caller(name):
    return Caller(Grant(name, frozenset()))


def recorded(spool, output, budget, chunk):
    redactor, data = Redactor(), output.encode()
    redactor.add(SECRET)
    transcript = Transcript(budget, lambda: spool.begin("me"))
    stream = TerminalStream(redactor, transcript.feed)
    for start in range(0, len(data), chunk):
        stream.feed(data[start : start + chunk])
    stream.close()
    return transcript


async def followed(spool, budget, arguments):
    while True:
        page = await read_tool.read(spool, None, caller("me"), budget, arguments)
        shown, _, note = (page.text + "".join(item["content"]["text"] for item in page.items)).rpartition("[… ")
        yield shown
        if not (found := re.search(r"with (\{.*\})\.", note)):
            return
        arguments = json.loads(found[1])


@given(OUTPUTS, BUDGETS, st.integers(1, 50), st.booleans())
def test_the_pages_joined_are_the_output(output, budget, chunk, end_matters):
    expected = output.replace(SECRET, "***")

    async def check():
        with closing(Spool()) as spool:
            transcript = recorded(spool, output, budget, chunk)
            if not transcript.is_cut:
                assert transcript.text(end_matters) == expected.rstrip("\n") and budget.holds(expected.encode())
                return
            head, left_out, offset, tail = re.fullmatch(
                r'(?s)(.*)\n\[… (\d+) of .*"offset":(\d+).*…\]\n?(.*)', transcript.text(end_matters)
            ).groups()
            data = expected.encode()
            assert head == data[: int(offset)].decode().removesuffix("\n")
            assert tail == data[int(offset) + int(left_out) :].decode().rstrip("\n")
            pages = [page async for page in followed(spool, budget, {"id": transcript.paged["id"]})]
            assert "".join(pages) == expected
            assert all(len(page.encode()) <= max(4, budget.size) and page.count("\n") <= budget.lines for page in pages)

    anyio.run(check)


@given(OUTPUTS, BUDGETS, st.sampled_from(["é", "^a", "d $", "^$", r"\*+", r"a\s"]))
def test_a_search_finds_what_grep_would(output, budget, pattern):
    lines = [line[:400] for line in (output.replace(SECRET, "***") + "a\n" * 101).splitlines()]

    async def check():
        with closing(Spool()) as spool:
            id = recorded(spool, "\n".join([*lines, ""]), budget, 100).paged["id"]
            found = "".join([page async for page in followed(spool, budget, {"id": id, "pattern": pattern})])
            assert [line.partition(": ")[2] for line in found.splitlines()] == [
                x for x in lines if re.search(pattern, x)
            ]

    anyio.run(check)


@given(st.lists(st.tuples(st.integers(0, 3), st.text("aé", min_size=1, max_size=12)), max_size=30))
def test_the_ring_gives_back_what_was_written_or_says_that_it_is_gone(writes):
    async def check():
        with closing(Spool(capacity=100, max_per_output=40)) as spool:
            outputs, written = [spool.begin("me") for _ in range(4)], [""] * 4
            for number, piece in writes:
                outputs[number].append(piece.encode())
                written[number] += piece
            for output, whole in zip(outputs, written, strict=True):
                if output.is_lost:
                    assert len("".join(written).encode()) > 100
                    with pytest.raises(Expired):
                        output.read(0, 1)
                else:
                    assert output.read(0, 999).decode() == whole.encode()[:40].decode(errors="ignore")
                    assert output.is_whole == (len(whole.encode()) <= 40)

    anyio.run(check)


def test_the_oldest_goes_first_and_an_output_belongs_to_its_caller():
    async def check():
        with closing(Spool(capacity=100)) as spool:
            outputs = [spool.begin("me") for _ in range(3)]
            for output in outputs:
                output.append(b"x" * 40)
            assert [output.is_lost for output in outputs] == [True, False, False]
            assert (await read_tool.read(spool, None, caller("me"), Budget(), {"id": outputs[1].id})).text == "x" * 40
            for who, output in (("me", outputs[0]), ("another", outputs[1])):
                with pytest.raises(Failed, match="resource_not_found"):
                    await read_tool.read(spool, None, caller(who), Budget(), {"id": output.id})

    anyio.run(check)
