"""Turns the bytes that a function prints into text, as they arrive and in bounded memory."""

import base64
import codecs
import copy
import re
from collections.abc import Callable

from mcpsh.base import text
from mcpsh.base.redactor import MaskedStream, Redactor
from mcpsh.wire import jsonrpc

OPEN_ROWS = 200
_MAX_ROW_LENGTH = 65536
_FARTHEST_MOVE = 1000
_MOVE = r"[\r\x08]|\x1b(?:\[([0-9]{0,9})([A-GJKsu])|([78]))"
_COLOUR = r"\x1b\[[0-9;]*m"
_UNFINISHED_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z"
_BAR = r"\[[#=>. -]{4,}\]|[\u2501\u2588-\u2593]{2}|#{8}"
_SEPARATES_CELLS = r"\t|\S;\S|\S,(?!\d{3}\b)\S"
_AMOUNT_OR_SIGN = r"[\W_]+|\d+(?: ?(?:[kKMGT]i?B?|[Bsmh]|it)\b)?"
# A percentage, 3/10, 3 of 10, a rate, a clock, dots or a spinner.
_SHOWS_PROGRESS = (
    r"\d ?%|(?<![\d/])\d+(?:/| of )\d+(?![\d/])|/s\b|--:--|ETA|ing\b.*\d|\.\.|…|(?<!\S)[|/\\-](?!\S)|[\u2800-\u28ff]"
)
_MAX_ESCAPE_LENGTH = 4096
_LAST_LINES = 20  # of a chunk: more would not get past the rate limit on progress
_MAX_MESSAGE_LENGTH = 200
_LIVE_LENGTH = 1500  # of an unfinished line, and of the end of stderr


class Capture:
    """Keeps the head and the tail of a stream, up to a limit."""

    def __init__(self, limit: int, redactor: Redactor) -> None:
        self._limit = limit
        self._redactor = redactor
        self._data = bytearray()
        self.total = 0

    def feed(self, chunk: bytes) -> None:
        self.total += len(chunk)
        self._data += chunk
        # It cuts seldom, so that cutting costs little.
        if len(self._data) > 2 * self._limit and len(self._data) > 2 * (kept := self._limit + 2 * self._redactor.reach):
            del self._data[kept // 2 : kept // 2 + len(self._data) - kept]

    @property
    def is_cut(self) -> bool:
        return self.total > self._limit

    def base64(self) -> str:
        """Return the bytes as they came, with secrets masked. They are whole only if not `is_cut`."""
        return base64.b64encode(self._redactor.mask_bytes(bytes(self._data))).decode()

    def text(self, room: int | None = None) -> str:
        """Return the stream less its trailing newlines, with a marker where the middle is missing.

        `room` is the most bytes that it may take up as a JSON string.
        """
        if not self.total:
            return ""
        limit = self._limit
        shown = self._within(limit)
        while room and (size := len(jsonrpc.encode({"text": shown}))) > room and limit:
            limit = int(min(limit, self.total) * room / size * 0.99)
            shown = self._within(limit)
        return shown.rstrip("\n")

    def _within(self, limit: int) -> str:
        data, mask, reach = self._data, self._redactor.mask, self._redactor.reach
        if self.total <= limit:
            return mask(text.readable(data))
        head_end, tail_start = limit // 2, len(data) - (limit - limit // 2)
        # Each side is masked together with what lay beyond the cut. U+FFFD there is half a character.
        head_length = len(text.readable(data[:head_end]).rstrip("\ufffd"))
        tail_length = len(text.readable(data[tail_start:]).lstrip("\ufffd"))
        head = mask(text.readable(data[: head_end + reach]), 0, head_length)
        around_tail = text.readable(data[max(0, tail_start - reach) :])
        tail = mask(around_tail, max(0, len(around_tail) - tail_length))
        return f"{head}\n[… {self.total - limit} of {self.total} bytes cut …]\n{tail}"


class Screen:
    """Turns a stream into what a terminal would have shown: a line that was redrawn appears once, as it ended.

    A carriage return may also just end a line. So text after one replaces the line only if both look like frames of a
    progress display, and is otherwise a line of its own.

    Only the last lines can be redrawn, and each is passed on once it can no longer change. Nothing wraps or scrolls
    away, and clearing the whole screen clears nothing.
    """

    def __init__(self, pass_on: Callable[[str], None], open_rows: int = OPEN_ROWS) -> None:
        self._pass_on = pass_on
        self._open_rows = open_rows
        self._rows = [""]
        self._row = self._column = 0
        self._saved = (0, 0)
        self._held = ""
        self._overwritten = ""  # the frame that the one being written began on top of, until we know its fate
        self._is_animated = False  # whether this row has been redrawn before
        self._began_with_return = False  # whether this row did, as in `printf '\r%s'`
        self._is_drawing = False  # whether the cursor has ever gone up, after which all overwriting is meant

    def feed(self, chunk: str) -> None:
        chunk, self._held = self._held + chunk, ""
        if "\x1b" in chunk:
            if unfinished := re.compile(_UNFINISHED_ESCAPE).search(chunk, max(0, len(chunk) - _MAX_ESCAPE_LENGTH)):
                chunk, self._held = chunk[: unfinished.start()], unfinished[0]
            chunk = re.sub(_COLOUR, "", chunk)
        position = 0
        if "\r" in chunk or "\x1b" in chunk or "\x08" in chunk:
            chunk = chunk.replace("\r\n", "\n")
            for move in re.finditer(_MOVE, chunk):
                self._write(chunk[position : move.start()])
                self._move(move[2] or move[3] or move[0], int(move[1] or 0))
                position = move.end()
        self._write(chunk[position:])

    def close(self) -> None:
        self._write(self._held)
        self._end_frame()
        self._flush()

    def preview(self, chunk: str) -> str:
        """Return what would still be passed on if the stream ended with `chunk`. Nothing changes."""
        pieces: list[str] = []
        twin = copy.copy(self)
        twin._rows, twin._pass_on = list(self._rows), pieces.append
        twin.feed(chunk)
        twin.close()
        return "".join(pieces)

    def _write(self, piece: str) -> None:
        piece, rows, start = text.plain(piece), self._rows, 0
        while start < len(piece) and (self._row < len(rows) - 1 or self._column != len(rows[-1]) or self._overwritten):
            end = piece.find("\n", start)
            self._overwrite(piece[start:] if end < 0 else piece[start:end])
            if end < 0:
                break
            self._end_frame()
            start, self._row, self._column = end + 1, self._row + 1, 0
            rows += [""] * (self._row == len(rows))
        else:  # at the end, where nearly all output is written
            self._append(piece[start:])
        if "\n" in piece:
            self._is_animated = self._began_with_return = False
        self._pass_on_settled()

    def _append(self, piece: str) -> None:
        rows = self._rows
        if piece:
            rows[-1:] = (rows[-1] + piece).rsplit("\n", self._open_rows)
            self._row, self._column = len(rows) - 1, len(rows[-1])

    def _pass_on_settled(self) -> None:
        rows = self._rows
        if self._column > _MAX_ROW_LENGTH:
            self._end_frame()
            self._flush()
        elif (settled := len(rows) - self._open_rows) > 0:
            self._pass_on("\n".join([*rows[:settled], ""]))
            del rows[:settled]
            self._row, self._saved = max(0, self._row - settled), (self._saved[0] - settled, self._saved[1])

    def _overwrite(self, words: str) -> None:
        if words:
            if not self._column:  # a new frame, of which no part of the old one is a part
                self._overwritten = "" if self._is_drawing else self._rows[self._row]
                self._rows[self._row] = ""
            row, end = self._rows[self._row], self._column + len(words)
            # Spaces at the end were only there to wipe out the frame before.
            self._rows[self._row] = (row[: self._column].ljust(self._column) + words + row[end:]).rstrip(" ")
            self._column = end

    def _end_frame(self) -> None:
        """Put back the line that the last frame overwrote, unless that frame has only redrawn it."""
        old, new, self._overwritten = self._overwritten, self._rows[self._row], ""
        if old.strip() and new:
            was_animated, self._is_animated = self._is_animated, _is_redrawn(old, new, self._began_with_return)
            if not (was_animated or self._is_animated):
                self._rows.insert(self._row, old)
                self._row += 1

    def _move(self, kind: str, number: int) -> None:
        if kind == "\r":
            self._began_with_return |= not self._rows[self._row]
            self._end_frame()
        else:  # a program that erases or moves about means to overwrite
            self._overwritten = ""
        self._is_drawing |= kind in "AFu8"
        rows, steps = self._rows, min(number or 1, _FARTHEST_MOVE)
        if kind in "AF":
            self._row = max(0, self._row - steps)
        elif kind in "BE":
            self._row = min(len(rows) - 1, self._row + steps)
        elif kind in "CD\x08":
            self._column = min(_MAX_ROW_LENGTH, max(0, self._column + (steps if kind == "C" else -steps)))
        elif kind == "G":
            self._column = steps - 1
        elif kind == "K":
            row = rows[self._row]
            rest = "" if number != 1 else (" " * (self._column + 1) + row[self._column + 1 :]).rstrip(" ")
            rows[self._row] = rest if number else row[: self._column]
        elif kind == "J" and not number:
            rows[self._row :] = [rows[self._row][: self._column]]
        elif kind in "s7":
            self._saved = self._row, self._column
        elif kind in "u8" and 0 <= self._saved[0] < len(rows):
            self._row, self._column = self._saved
        if kind in "\rEF":
            self._column = 0

    def _flush(self) -> None:
        self._pass_on("\n".join(self._rows))
        self._rows[:] = [""]
        self._row = self._column = 0
        self._saved = (-1, 0)


def _is_redrawn(old: str, new: str, began_with_return: bool) -> bool:
    """Return whether two lines are frames of one progress display: the same words, with other amounts."""
    if all(re.search(_BAR, frame) for frame in (old, new)):
        return True
    if re.search(_SEPARATES_CELLS, old) or len({re.sub(_AMOUNT_OR_SIGN, "", frame) for frame in (old, new)}) > 1:
        return False
    return began_with_return or bool(re.search(_SHOWS_PROGRESS, old))


class TerminalStream:
    """Decodes bytes and passes them through a Screen. It masks before and after, as that may split or join a secret."""

    def __init__(
        self,
        redactor: Redactor,
        pass_on: Callable[[str], None],
        of_lines: Callable[[str], str] = str,
        open_rows: int = OPEN_ROWS,
    ) -> None:
        self._redactor, self._of_lines = redactor, of_lines
        self._last = last = MaskedStream(redactor, pass_on)  # a lambda that named `self` would make a cycle
        self._screen = Screen(lambda lines: last.feed(of_lines(lines)), open_rows)
        self._first = MaskedStream(redactor, self._screen.feed)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, chunk: bytes) -> None:
        self._first.feed(self._decoder.decode(chunk))

    def close(self) -> None:
        self._first.feed(self._decoder.decode(b"", final=True))
        for stage in (self._first, self._screen, self._last):
            stage.close()

    def unfinished(self) -> str:
        """Return what has not been passed on yet, as far as it is safe to show."""
        mask = self._redactor.mask_unfinished
        return mask(self._last.pending + self._of_lines(self._screen.preview(mask(self._first.pending))))


class LiveOutput:
    """What a job has printed so far. Whole lines of stdout are passed on, and the rest is there to be looked at."""

    def __init__(
        self,
        redactors: tuple[Redactor, Redactor | None],
        of_lines: Callable[[str], str],
        on_lines: Callable[[str], None],
        on_news: Callable[["LiveOutput"], None],
    ) -> None:
        """`redactors` are those of stdout and, unless it is hidden, of stderr."""
        self._on_news = on_news
        self._stdout = TerminalStream(redactors[0], on_lines, of_lines, open_rows=1)
        self._stderr = redactors[1] and TerminalStream(redactors[1], self._keep_stderr, of_lines, open_rows=1)
        self._stderr_lines = ""

    def feed(self, chunk: bytes) -> None:
        self._stdout.feed(chunk)
        self._on_news(self)

    def feed_stderr(self, chunk: bytes) -> None:
        if self._stderr:
            self._stderr.feed(chunk)
            self._on_news(self)

    def close(self) -> None:
        self._stdout.close()

    def last_line(self) -> str:
        return self._stdout.unfinished()[-_LIVE_LENGTH:]

    def stderr(self) -> str:
        return (self._stderr_lines + self._stderr.unfinished())[-_LIVE_LENGTH:].strip() if self._stderr else ""

    def _keep_stderr(self, lines: str) -> None:
        self._stderr_lines = (self._stderr_lines + lines)[-_LIVE_LENGTH:]


class LinesAsProgress:
    """Reports each line as progress, for `@progress lines`. A frame of a progress bar counts as a line."""

    def __init__(
        self, redactor: Redactor, report: Callable[[int, None, str], None], of_lines: Callable[[str], str]
    ) -> None:
        self._redactor = redactor
        self._report = report
        self._masked = MaskedStream(redactor, self._report_last)
        self._of_lines = of_lines
        self._unfinished = b""
        self._count = 0

    def feed(self, chunk: bytes) -> None:
        *lines, unfinished = re.split(rb"[\r\n]+", self._unfinished + chunk)
        longest = 4 * _MAX_MESSAGE_LENGTH + self._redactor.reach
        self._unfinished = unfinished[:longest]
        self._masked.feed(text.readable(b"".join(line[:longest] + b"\n" for line in lines if line)))

    def _report_last(self, masked: str) -> None:
        lines = [said for line in self._of_lines(masked).split("\n") if (said := line.strip())]
        self._count += len(lines)
        for back in range(min(len(lines), _LAST_LINES), 0, -1):
            self._report(self._count - back + 1, None, lines[-back][:_MAX_MESSAGE_LENGTH])

    def close(self) -> None:
        self.feed(b"\n")
        self._masked.close()
