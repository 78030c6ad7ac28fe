"""The audit log. A record reaches the kernel before its call runs, so no way of killing the server can lose it."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from mcpsh.base import jsontext, log, text
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.base.log import AppendedFile, Log
from mcpsh.base.redactor import Redactor, without_tokens
from mcpsh.calls.caller import CallRecord, RequestRecord
from mcpsh.calls.context import CallContext
from mcpsh.calls.failures import Failed, Failure


class Audit:
    """Appends one line of JSON before each call runs, and one when any call or refused request ends."""

    def __init__(self, file: Path, redactor: Redactor, log: Log) -> None:
        self._file = AppendedFile(file)
        self._redactor = redactor
        self._log = log
        self._may_be_torn = True  # by a full disk, or by the end of the last server

    def open(self) -> None:
        """Open the file now and not at the first record, or raise McpshError."""
        try:
            self._file.descriptor()
        except OSError as error:
            fix = "Make its folder, or choose one that this user may write to."
            raise McpshError(f"cannot open the audit log {self._file.path}: {error.strerror}", fix) from None

    def close(self) -> None:
        self._file.close()

    def before(self, ctx: CallContext) -> None:
        """Record that a call is about to run. If that fails, raise Failed, so that it does not."""
        try:
            self._write(self._line(_about(ctx) | {"outcome": "started"}))
        except OSError as error:
            message = f"{ctx.name} did not run, because the server cannot write its audit log. Tell the user."
            raise Failed(Failure("not_configured", (message,), f"{self._file.path}: {error.strerror}")) from None

    def after(self, record: CallRecord | RequestRecord) -> None:
        if isinstance(record, CallRecord):
            fields = _about(record) | {"outcome": record.outcome, "ms": record.ms}
            fields |= jsontext.present(job=record.job, status=record.status)
        else:
            fields = {"caller": record.caller, **record.origin._asdict(), "outcome": record.outcome}
            fields |= jsontext.present(method=record.method, status=record.status, job=record.job, detail=record.detail)
        try:
            self._write(line := self._line(fields))
        except OSError as error:
            self._log.write(logging.ERROR, "cannot write the audit log", cause=error.strerror, record=line[:8000])

    def _line(self, fields: Json) -> str:
        record = {"time": log.timestamp(time.time())}
        for name, value in fields.items():
            if value is not None or name not in ("forwarded_for", "made_by"):
                masked = self._redactor.mask_json(value)
                record[name] = text.shorten(masked, 300) if isinstance(masked, str) else masked
        return without_tokens(jsontext.compact_ascii(record))

    def _write(self, line: str) -> None:
        """Append a line in one write, so that workers and replicas can share the file."""
        descriptor = self._file.descriptor()
        data = memoryview(b"\n" * (self._may_be_torn and self._ends_in_mid_line()) + line.encode() + b"\n")
        self._may_be_torn = True
        while data:
            data = data[os.write(descriptor, data) :]
        self._may_be_torn = False

    def _ends_in_mid_line(self) -> bool:
        with suppress(OSError):
            if self._file.path.is_file():
                with open(self._file.path, "rb") as file:
                    file.seek(-1, os.SEEK_END)
                    return file.read(1) != b"\n"
        return False


def _about(call: CallContext | CallRecord) -> Json:
    caller = call.caller
    arguments, answers = (
        (call.masked_arguments, call.masked_answers)
        if isinstance(call, CallContext)
        else (call.arguments, call.answers)
    )
    who = {"caller": caller.name, **jsontext.present(caller_name=caller.grant and (caller.grant.display_name or None))}
    fields = {
        **who,
        **caller.origin._asdict(),
        call.kind: call.name,
        "arguments": arguments,
        "id": call.call_id or call.id,
    }
    script = call.script and call.script.fingerprint
    return fields | jsontext.present(
        answers=answers or None, approver=call.approver, script=script, job=call.call_id and call.id
    )
