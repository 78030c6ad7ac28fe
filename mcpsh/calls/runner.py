"""Runs one invocation in a loaded script, and records what came of it. It judges nothing."""

import base64
import re
from collections.abc import Callable

from anyio import to_thread

from mcpsh.base.redactor import Redactor
from mcpsh.calls import helpers
from mcpsh.calls.loaded import LoadedScript
from mcpsh.calls.notes import Notes
from mcpsh.calls.output import Capture, LinesAsProgress, TerminalStream
from mcpsh.calls.paging import Budget, Transcript
from mcpsh.calls.running import Invocation, RunEvents, RunRecord
from mcpsh.config.settings import Limits
from mcpsh.shell.request import Command, Receiver
from mcpsh.wire import content

_STDERR_BYTES = 65536


class Runner:
    def __init__(self, script: LoadedScript, redactor: Redactor) -> None:
        self._shell = script.shell
        self._diagnostic = script.diagnostic
        self._redactor = redactor

    async def run(self, invocation: Invocation, events: RunEvents) -> RunRecord:
        """Raises NotStarted, or runs the function exactly once."""
        sieve = _Sieve(self._diagnostic)
        recording = (_ForAModel if invocation.model_budget else _AsItCame)(invocation, events, self._redactor, sieve)
        notes = Notes(invocation, events, self._redactor, self._shell.locate)
        receiver = Receiver(recording.on_stdout, recording.on_stderr, lambda message: helpers.hear(message, notes))
        followers: list[LinesAsProgress | TerminalStream] = []
        if invocation.reports_lines:
            followers.append(LinesAsProgress(self._redactor, events.progress, _Sieve(self._diagnostic).sift))
        if invocation.is_followed:
            followers.append(TerminalStream(self._redactor, events.output, _Sieve(self._diagnostic).sift, open_rows=1))
        for follower in followers:
            receiver = receiver._replace(stdout=_both(receiver.stdout, follower.feed))
        ended = await self._shell.run(_command(invocation), receiver)
        for follower in followers:
            follower.close()
        if notes.has_slow_work:
            await to_thread.run_sync(notes.finish)
        record = recording.finish(RunRecord(ended.ending, ended.status, "", "", gave_up_output=ended.gave_up_output))
        stdout = sieve.sift(record.stdout).rstrip("\n") if ended.status != 0 or invocation.merges_stderr else None
        return record._replace(
            stdout=record.stdout if stdout is None else stdout,
            complaints=[
                *map(self._redactor.mask, sieve.complaints),
                *(found[0].strip() for found in self._diagnostic.finditer(record.stderr)),
            ],
            misuse=notes.misuse and notes.misuse.sentence,
            failure=notes.failure,
            questions=notes.questions,
            items=notes.items,
            fields=notes.fields,
            output_fault=notes.output_fault,
            has_too_many_rows=notes.has_too_many_rows,
        )


class _Sieve:
    """Takes bash's diagnostics out of stdout. That is often data, so only what names one of our files counts."""

    def __init__(self, diagnostic: re.Pattern[str]) -> None:
        self._diagnostic = diagnostic
        self.complaints: list[str] = []  # the first and the last

    def sift(self, lines: str) -> str:
        return self._diagnostic.sub(self._take, lines)

    def _take(self, found: re.Match[str]) -> str:
        if found["nameless"]:
            return found[0]
        self.complaints[1:] = [found[0].strip()]
        return ""


class _AsItCame:
    def __init__(self, invocation: Invocation, events: RunEvents, redactor: Redactor, sieve: _Sieve) -> None:
        self._invocation = invocation
        self._events = events
        self._stdout, self._stderr = Capture(invocation.max_output, redactor), Capture(_STDERR_BYTES, redactor)
        self.on_stdout, self.on_stderr = self._stdout.feed, self._stderr.feed

    def finish(self, record: RunRecord) -> RunRecord:
        is_text = content.is_textual(self._invocation.mime_type or "text/plain")
        return record._replace(
            stdout=self._stdout.text(None if self._invocation.output_schema else self._events.room()),
            stderr=self._stderr.text(),
            stdout_is_cut=self._stdout.is_cut,
            stdout_base64=None if is_text else base64.b64encode(self._stdout.data()).decode(),
        )


class _ForAModel:
    def __init__(self, invocation: Invocation, events: RunEvents, redactor: Redactor, sieve: _Sieve) -> None:
        budget = Budget(*invocation.model_budget)
        # Printed JSON has to be parsed whole, and may well fit once it is compact.
        whole = max(budget, Budget(invocation.max_output, invocation.max_output)) if invocation.output_schema else None
        self._stdout = Transcript(budget, events.begin_output, whole)
        self._stderr = Capture(Limits().max_output, Redactor())  # it may become the result
        self._streams = (
            TerminalStream(redactor, self._stdout.feed, sieve.sift if invocation.merges_stderr else str),
            TerminalStream(redactor, lambda piece: self._stderr.feed(piece.encode())),
        )
        self.on_stdout, self.on_stderr = (stream.feed for stream in self._streams)

    def finish(self, record: RunRecord) -> RunRecord:
        for stream in self._streams:
            stream.close()
        return record._replace(
            stdout=self._stdout.text(end_matters=record.status != 0),
            stderr=self._stderr.text(),
            stdout_is_cut=self._stdout.is_cut,
            paged=self._stdout.paged,
        )


def _both(first: Callable[[bytes], None], second: Callable[[bytes], None]) -> Callable[[bytes], None]:
    def feed(chunk: bytes) -> None:
        first(chunk)
        second(chunk)

    return feed


def _command(invocation: Invocation) -> Command:
    return Command(
        invocation.id,
        invocation.function,
        invocation.argument,
        invocation.variables,
        invocation.exports,
        invocation.timeout,
        invocation.merges_stderr,
        invocation.trace,
    )
