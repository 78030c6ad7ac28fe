"""`RunResult`: everything that one run of a function produced. It collects, and `classify` judges."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mcpsh.base import jsontext
from mcpsh.base.errors import Diagnostic, Location, ParseError
from mcpsh.base.jsontext import MAX_MESSAGE_BYTES, Json
from mcpsh.base.redactor import Redactor
from mcpsh.base.waiting import in_thread
from mcpsh.calls.context import CallContext
from mcpsh.calls.elicitation import Question
from mcpsh.calls.failures import Failure
from mcpsh.calls.output import Capture, LinesAsProgress, LiveOutput, TerminalStream
from mcpsh.calls.paging import Budget, Transcript
from mcpsh.calls.rows import TooManyRows, WrongRows
from mcpsh.config.settings import Limits
from mcpsh.loading.script import Tool
from mcpsh.schema.fields import put_field
from mcpsh.shell.request import Ending, OutputEnd

FieldPath = tuple[str, ...]
_STDERR_BYTES = 65536
_LAST_STDERR_BYTES = 2000


class Feed(NamedTuple):
    """One use of a helper whose value may have come from a command that failed. feeds.py judges it."""

    helper: str
    first_word: str
    where: Location
    is_empty: bool
    stderr: str  # the end of what the call had written by then
    statuses: Sequence[int]  # $? and PIPESTATUS when it was called
    pipeline: Sequence[int] = ()  # the same after its pipeline, if the worker itself ran that

    @property
    def is_suspect(self) -> bool:
        return any(self.statuses[:1]) or any(self.pipeline) or bool(self.is_empty and self.stderr and not self.pipeline)


class RunResult:
    """The output, the exit and the helpers' effects of one run. Its texts are masked."""

    # The shell sets these.
    ending = Ending.EXITED
    status: int | None = None
    output_end = OutputEnd.WHOLE
    is_refused = False  # whether a legacy server's loop kept back the call or its output. The status is then 1
    # `finish` sets these.
    stdout = ""  # less bash's errors
    stderr = ""
    stdout_is_cut = False
    stdout_base64: str | None = None  # only where the MIME type is not text
    paged: Json | None = None  # the `id` and `bytes` of stdout, if it was spooled
    explanation: Sequence[str] = ()  # of a failure, from `classify`
    # Helpers set these.
    misuse: Diagnostic | None = None  # the first wrong use of a helper
    failure: Failure | None = None  # from mcp_fail
    output_fault: str | None = None  # why some rows could not be read
    has_too_many_rows = False
    errexit: tuple[int, str] | None = None  # the status at which `set -e` last ended a shell, and where that was
    _last_stderr = b""
    _live: LiveOutput | None = None  # only for a job

    def __init__(self, ctx: CallContext, tool: Tool) -> None:
        self.ctx = ctx
        self.tool = tool
        self.began = time.time()
        self.bash_errors: list[str] = []
        self.questions: list[Question] = []
        self.items: list[Json] = []  # each has a `role` and a `content` block, and an attachment's `uri`
        self.fields: Json = {}
        self.feeds: list[Feed] = []
        self._field_sizes: dict[FieldPath, int] = {}
        self._unread_rows: dict[FieldPath, list[Callable[[], Iterable[object]]]] = {}
        self._kept_bytes = 0
        self.stderr_redactor = Redactor(ctx.redactor, for_stderr=True)
        redactor = self.stdout_redactor = self.stderr_redactor if tool.limits.stderr == "merge" else ctx.redactor
        # A prompt or a resource is the user's choice, and goes to the model whole.
        self.budget = Budget.of(tool.stated_max_output) if ctx.is_model and tool.spec.kind == "tool" else None
        self._output = _PagedOutput(self, self.budget) if self.budget else _RawOutput(self)
        self._followers: list[LinesAsProgress | LiveOutput] = []
        if tool.spec.reports_lines:
            self._followers.append(LinesAsProgress(redactor, ctx.progress, _without_bash_errors(tool)))
        if ctx.is_job:
            redactors = redactor, self.stderr_redactor if tool.limits.stderr == "tail" else None
            self._live = LiveOutput(redactors, _without_bash_errors(tool), ctx.on_lines, ctx.on_output)
            self._followers.append(self._live)

    def on_stdout(self, chunk: bytes) -> None:
        self._output.stdout.feed(chunk)
        if self.tool.limits.stderr == "merge":
            self._last_stderr = (self._last_stderr + chunk)[-_LAST_STDERR_BYTES:]
        for follower in self._followers:
            follower.feed(chunk)

    def on_stderr(self, chunk: bytes) -> None:
        self._output.stderr.feed(chunk)
        if self._live:
            self._live.feed_stderr(chunk)
        self._last_stderr = (self._last_stderr + chunk)[-_LAST_STDERR_BYTES:]

    def on_exit(self, ending: Ending, status: int | None, output: OutputEnd) -> None:
        self.ending, self.status, self.output_end = ending, status, output

    @property
    def gave_up_output(self) -> bool:
        return self.output_end is OutputEnd.GIVEN_UP

    def last_stderr(self) -> str:
        """Return the end of what has been written to stderr so far."""
        return self._last_stderr.decode(errors="replace")

    async def finish(self) -> None:
        """Turn what was collected into text and rows, once the run has ended."""
        for follower in self._followers:
            follower.close()
        if self._unread_rows and not self.has_too_many_rows:
            await in_thread(self.read_rows)
        self._output.finish(self)
        del self._output  # it may refer to us, and that cycle would keep the text in memory
        if self.status != 0 or self.tool.limits.stderr == "merge":
            self.stdout = self.take_bash_errors(self.stdout).rstrip("\n")
        ctx = self.ctx
        ctx.was_lost = self.ending is Ending.LOST
        if self.bash_errors or self.stderr:
            in_stderr = (found[0].strip() for found in self.tool.script.bash_error.finditer(self.stderr))
            self.bash_errors = [*map(self.stderr_redactor.mask, self.bash_errors), *in_stderr]
        ctx.status, ctx.stderr, ctx.bash_error = self.status, self.stderr, next(iter(self.bash_errors), None)

    def max_text_bytes(self) -> int | None:
        """Return the size to which a text is cut to reach the client, unless someone has stated a limit."""
        return None if self.tool.stated_max_output else self.ctx.max_result_bytes()

    def take_bash_errors(self, lines: str) -> str:
        """Take bash's errors out of stdout, and keep the first and the last."""

        def take(found: re.Match[str]) -> str:
            if found["nameless"]:  # stdout is often data, so only an error that names one of our files counts
                return found[0]
            self.bash_errors[1:] = [found[0].strip()]
            return ""

        return self.tool.script.bash_error.sub(take, lines)

    def add_item(self, role: str, block: Json, size: int, uri: str | None = None) -> None:
        self._keep(size)
        self.items.append({"role": role, "content": block, "uri": uri})

    def set_field(self, path: FieldPath, value: object, size: int) -> None:
        self._keep(size - self._field_sizes.get(path, 0))  # a value that is replaced no longer counts
        self._field_sizes[path] = size
        self._unread_rows.pop(path, None)
        put_field(self.fields, path, value)

    def drop_field(self, path: FieldPath) -> None:
        self._kept_bytes -= self._field_sizes.pop(path, 0)
        owner: object = self.fields
        for step in path[:-1]:
            owner = owner.get(step) if isinstance(owner, dict) else None
        if isinstance(owner, dict):
            owner.pop(path[-1], None)

    def add_rows(self, path: FieldPath, read: Callable[[], Iterable[object]], size: int) -> None:
        """Note a batch of rows for `read_rows`. Reading them here would take too long for the event loop."""
        if self._kept_bytes + size > MAX_MESSAGE_BYTES:
            self.has_too_many_rows = True
            return
        self._keep(size)
        self._unread_rows.setdefault(path, []).append(read)

    def read_rows(self) -> None:
        room = self.tool.limits.max_output
        try:
            for path, batches in self._unread_rows.items():
                rows: list[object] = []
                put_field(self.fields, path, rows)
                for row in (row for read in batches for row in read()):
                    room -= len(jsontext.compact(row)) + 1
                    if room < 0:
                        raise TooManyRows
                    rows.append(row)
        except WrongRows as wrong:
            self.output_fault = str(wrong)
        except TooManyRows:
            self.has_too_many_rows = True

    def _keep(self, size: int) -> None:
        if self._kept_bytes + size > MAX_MESSAGE_BYTES:
            fix = "Return less, or a link with mcp_link."
            raise ParseError(f"the result is over {MAX_MESSAGE_BYTES // 2**20} MiB", fix)
        self._kept_bytes += size


def _without_bash_errors(tool: Tool) -> Callable[[str], str]:
    return lambda lines: tool.script.bash_error.sub(lambda found: found[0] if found["nameless"] else "", lines)


class _RawOutput:
    """Keeps the output as it came, up to the tool's limit. This is what a program gets."""

    def __init__(self, run: RunResult) -> None:
        self.stdout = Capture(run.tool.max_text(run.ctx.is_job), run.stdout_redactor)
        self.stderr = Capture(_STDERR_BYTES, run.stderr_redactor)

    def finish(self, run: RunResult) -> None:
        run.stdout = self.stdout.text(None if run.tool.spec.output else run.max_text_bytes())
        run.stderr = self.stderr.text()
        run.stdout_is_cut = self.stdout.is_cut
        if not run.tool.prints_text:
            run.stdout_base64 = self.stdout.base64()


class _PagedOutput:
    """Keeps the output as a terminal would show it, and spools what is over the budget. This is what a model gets."""

    def __init__(self, run: RunResult, budget: Budget) -> None:
        limits, redactor = run.tool.limits, run.stdout_redactor
        # Printed JSON has to be parsed whole, and may well fit once it is compact.
        whole = max(budget, Budget(limits.max_output, limits.max_output)) if run.tool.spec.output else None
        self._stdout = Transcript(budget, run.ctx.begin_spooling, whole)
        self._stderr = stderr = Capture(Limits().max_output, Redactor())  # it may become the result
        self.stdout = TerminalStream(
            redactor, self._stdout.feed, run.take_bash_errors if limits.stderr == "merge" else str
        )
        self.stderr = TerminalStream(run.stderr_redactor, lambda piece: stderr.feed(piece.encode()))

    def finish(self, run: RunResult) -> None:
        self.stdout.close()
        self.stderr.close()
        run.stdout = self._stdout.text(end_matters=run.status != 0)
        run.stderr = self._stderr.text()
        run.stdout_is_cut = self._stdout.is_cut
        run.paged = self._stdout.paged
