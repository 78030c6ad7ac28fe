"""What goes into one run of a function, and what comes out. Both are plain data, which survives JSON."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from mcpsh.base.jsontext import Json
from mcpsh.calls.paging import Output


class Invocation(NamedTuple):
    id: str
    name: str  # as clients know the function
    function: str
    argument: str  # $1
    variables: Mapping[str, str | list[str]]
    exports: Mapping[str, str]
    timeout: float
    max_output: int
    merges_stderr: bool = False
    trace: bool = False
    is_idempotent: bool = False
    output_schema: Json | None = None
    mime_type: str | None = None
    is_resource: bool = False
    reports_lines: bool = False  # as progress
    is_followed: bool = False  # whether its output is passed on line by line, too
    model_budget: Sequence[int] = ()  # the bytes and lines of a Budget, if the output is recorded for a model


class RunRecord(NamedTuple):
    """Its texts are masked, but for the questions, whose words bash has to find again."""

    ending: str  # an Ending of the shell
    status: int | None
    stdout: str  # less bash's diagnostics
    stderr: str
    stdout_is_cut: bool = False
    stdout_base64: str | None = None  # only where the MIME type is not text
    gave_up_output: bool = False
    complaints: Sequence[str] = ()  # bash's diagnostics
    misuse: str | None = None  # of a helper
    failure: Json | None = None  # from mcp_fail: the fields of a Failure
    questions: Sequence[list[str]] = ()  # each a helper's name and its words
    items: Sequence[Json] = ()  # each a `role` and a `content` block, and an attachment's `uri`
    fields: Mapping[str, Any] = {}
    output_fault: str | None = None  # why some rows could not be read
    has_too_many_rows: bool = False
    paged: Json | None = None  # the `id` and `bytes` of stdout, if it was spooled


class RunEvents(Protocol):
    """Whoever follows a run as it goes."""

    def progress(self, done: float, total: float | None, message: str | None) -> None: ...
    def log(self, level: str, message: str) -> None: ...
    def output(self, lines: str) -> None: ...
    def changed(self, subject: str) -> None:
        """`subject` is the name of a list, or a resource's URI."""

    def begin_output(self) -> Output:
        """A place for output that is too long to show."""

    def room(self) -> int | None:
        """The most bytes of JSON that can still reach the client, if that is less than the limits allow."""
