"""The host's half of the helpers, such as `mcp_fail`. Bash only passes a helper's words on, and they are checked here.

A new helper is a row in `HELPERS`, its handler, and its name in shell/helpers.bash.
"""

import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import Diagnostic, Location, ParseError
from mcpsh.base.jsontext import Json
from mcpsh.calls import rows
from mcpsh.calls.context import Services
from mcpsh.calls.elicitation import Question
from mcpsh.calls.failures import KIND_OF_CLASS, Failure
from mcpsh.calls.output import Capture
from mcpsh.calls.result import Feed, FieldPath, RunResult
from mcpsh.calls.rows import number_in
from mcpsh.config import kinds
from mcpsh.loading.script import LoadedScript
from mcpsh.schema import params
from mcpsh.schema.fields import field_path
from mcpsh.script.specs import LISTS
from mcpsh.shell import RUNTIME
from mcpsh.shell.request import HelperMessage
from mcpsh.wire import content
from mcpsh.wire.protocol import LOG_LEVELS

_URI = r"[A-Za-z][A-Za-z0-9+.-]*:.+"
_MAX_NOTICE_LENGTH = 2**17  # even escaped, this fits the largest event that clients take
_MAX_FEEDS = 100
_EPOCH_SECONDS = 1e9  # nobody waits 30 years: a number above this is a time, as in X-RateLimit-Reset
_PARSED_TYPES = ("integer", "number", "boolean", "object")  # no empty word or JSON array is one of these


class _UsageError(Exception):
    """A helper's words are wrong in a way that its usage line explains."""


class HelperCall:
    """One use of a helper, as its handler gets it."""

    def __init__(self, message: HelperMessage, where: Location, server: Services, run: RunResult | None) -> None:
        self.where = where
        self.server = server
        self.raw = message.arguments
        self.redactor = run.ctx.redactor if run else server.redactor
        self.words = [self.redactor.mask(text.readable(word)) for word in message.arguments]
        self.attachment = message.attachment
        self.size = len(self.attachment) + sum(map(len, self.raw)) + 100
        self.run_if_any = run  # top-level code has none

    @property
    def run(self) -> RunResult:
        assert self.run_if_any
        return self.run_if_any

    def capped(self, data: bytes, limit: int, room: int | None = None) -> str:
        """Return `data` as masked text, with its middle cut out if it is over `limit`."""
        capture = Capture(limit, self.redactor)
        capture.feed(data)
        return capture.text(room)


def handle_helper(run: RunResult, message: HelperMessage) -> None:
    """Apply a helper's message to its run. The first wrong use is kept as the author's fault."""
    if message.helper == "__mcpsh_after_pipeline":
        _after_pipeline(run, message.statuses)
    elif message.helper == "__mcpsh_on_error":
        _on_error(run, message)
    elif message.is_too_large and message.helper == "mcp_rows":
        run.has_too_many_rows = True  # this is the doing of the request, not of the author
    else:
        misuse = _apply(message, run.tool.script, run.ctx.server, run)
        run.misuse = run.misuse or misuse


def handle_top_level_helper(server: Services, script: LoadedScript, message: HelperMessage) -> None:
    """Apply a helper's message that came from outside any call."""
    if not message.helper.startswith("__mcpsh_") and (misuse := _apply(message, script, server, None)):
        server.log.warn_of(misuse)


def _apply(message: HelperMessage, script: LoadedScript, server: Services, run: RunResult | None) -> Diagnostic | None:
    where, helper = Location(script.shell.locate(message.file), message.line), HELPERS.get(message.helper)
    try:
        if message.fault:
            raise ParseError(message.fault, "Send less, and check that the temporary folder has room.")
        if not helper or not (helper.works_anywhere or run):
            raise ParseError("it was called outside a call", "Call it from a served function, before that returns.")
        if helper.works_anywhere or (run and not (run.failure or run.questions)):
            helper.handler(HelperCall(message, where, server, run))
            if run and helper.adds_to_result:
                _note_feed(run, message, where)
    except _UsageError as error:
        return Diagnostic(
            where, f"{message.helper}: {error}", f"Write {message.helper} {HELPERS[message.helper].usage}."
        )
    except ParseError as error:
        return Diagnostic(where, f"{message.helper}: {error.cause}", error.fix)
    return None


def _note_feed(run: RunResult, message: HelperMessage, where: Location) -> None:
    """Keep what will tell whether a helper's value came from a command that failed."""
    reads_a_stream = message.helper in ("mcp_rows", "mcp_attach")
    is_empty = not (message.attachment if reads_a_stream else b"".join(message.arguments[1:])).strip()
    first_word = text.readable(b"".join(message.arguments[:1]))
    if reads_a_stream or any(message.statuses[:1]):
        if run.feeds and not run.feeds[-1].is_suspect:
            run.feeds.pop()
        if len(run.feeds) < _MAX_FEEDS:
            run.feeds.append(Feed(message.helper, first_word, where, is_empty, run.last_stderr(), message.statuses))


def _after_pipeline(run: RunResult, statuses: Sequence[int]) -> None:
    """Complete the latest feed with $? and PIPESTATUS. With only one of the latter, a subshell ran the pipeline."""
    if len(statuses) > 2 and run.feeds and not run.feeds[-1].pipeline:
        run.feeds[-1] = run.feeds[-1]._replace(pipeline=statuses, stderr=run.last_stderr())


def _on_error(run: RunResult, message: HelperMessage) -> None:
    """Note the command at which `set -e` is ending a shell."""
    script, command = run.tool.script, text.readable(b"".join(message.arguments))
    file, status = script.shell.locate(message.file), [*message.statuses, 0][0]
    if file.parent == RUNTIME or (command.startswith("(") and run.errexit and run.errexit[0] == status):
        return  # this only passes on the failure of a command inside it
    line = message.line
    if script.manifest.is_bash_3 and file in script.sources:  # which gives the line of the function
        start = command.split()[:2]
        found = (number for number, code in script.sources[file].code if all(word in code for word in start))
        line = next((number for number in found if number >= line), line)
    shown = text.shorten(run.ctx.redactor.mask(command), 200)
    run.errexit = status, f"{Location(file, line)}: `{shown}` failed with status {status}, under `set -e`"


def _fail(call: HelperCall) -> None:
    words, run = call.words, call.run
    if len(words) < 2 or not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", words[0], re.ASCII):
        raise _UsageError("it needs a one-word code and a message")
    flags = _flags_in(words[2:], ("--hint", "--retry-after", "--class", "--data"))
    last = dict(flags)
    pairs = [value.partition("=") for flag, value in flags if flag == "--data"]
    if not all(key and sign for key, sign, _ in pairs):
        raise _UsageError("--data takes KEY=VALUE")
    if last.get("--class", "capability") not in KIND_OF_CLASS:
        raise _UsageError(f"--class is one of {', '.join(KIND_OF_CLASS)}")
    said = call.capped(call.raw[1], _text_limit(run), run.max_text_bytes())
    run.failure = Failure(
        code=words[0],
        messages=[said or f"{run.tool.name} failed: {words[0]}."],
        detail=f"mcp_fail at {run.tool.script.spec.locate(call.where)}",
        hint=last.get("--hint", "")[:2000] or None,
        retry_after=_seconds_to_wait(last.get("--retry-after", "null").strip()),
        failure_class=last.get("--class"),
        unsafe_to_repeat=words[0] == "timeout" and not run.tool.spec.is_idempotent,
        data={key: value[: run.tool.limits.max_output] for key, _, value in pairs},
    )


def _log(call: HelperCall) -> None:
    level = re.sub("^warn$", "warning", call.words[0].lower()) if call.words else ""
    if level not in LOG_LEVELS or len(call.words) < 2:
        raise _UsageError(f"it needs a level ({', '.join(LOG_LEVELS)}) and a message")
    message = call.capped(b" ".join(call.raw[1:]), _MAX_NOTICE_LENGTH)
    if call.run_if_any:
        call.run.ctx.log(level, message)
    else:
        call.server.log.write(LOG_LEVELS[level], "mcp_log", text=message)


def _progress(call: HelperCall) -> None:
    words = call.words
    if words and not words[0].strip():
        return  # a count that was not to be had is no reason to fail the call
    done, total = (number_in(word) for word in [*words, "", ""][:2])
    rest = words[1:] if total is None and len(words) == 2 else words[2:]
    if done is None or len(rest) > 1 or (total is None and len(words) == 3 and words[1]):
        raise _UsageError("DONE and TOTAL must be numbers, and MESSAGE must be quoted")
    call.run.ctx.progress(done, total, rest[0][:_MAX_NOTICE_LENGTH] if rest else None)


def _set(call: HelperCall) -> None:
    if not call.words:
        raise _UsageError("it needs a field's name")
    name, *values = call.words
    path, field = _declared_field(name, call.run)
    if field.get("type") == "array":
        call.run.set_field(path, _array(values, field.get("items")), call.size)
    elif len(values) != 1:
        fix = "Quote the value, or declare the field as TYPE[]."
        raise ParseError(f"{name} takes one value, not {len(values)}", fix)
    elif values[0] in ("", "null") and field.get("type") in _PARSED_TYPES:
        call.run.drop_field(path)  # an absent argument is empty, and jq prints null
    else:
        call.run.set_field(path, _typed(values[0], field), call.size)


def _rows(call: HelperCall) -> None:
    flags = {word for word in call.words if word.startswith("--")}
    names = [word for word in call.words if word not in flags]
    if len(names) != 1 or not flags <= {"--csv", "--json", "--header"} or ("--json" in flags and len(flags) > 1):
        raise _UsageError("it needs one field's name, and --json goes with no other flag")
    [name] = names
    path, field = _declared_field(name, call.run)
    if field.get("type") != "array":
        raise ParseError(f"{name} is not a list", f"Declare its columns as `@returns {name}[].COLUMN TYPE`.")
    items = field["items"] if isinstance(field.get("items"), dict) else {}
    if items.get("type", "object") == "object" and not items.get("properties") and not flags - {"--csv"}:
        raise ParseError(f"{name} has no columns", f"Add `@returns {name}[].COLUMN TYPE` for each, or pass --header.")
    data, mask, limit = call.attachment, call.redactor.mask, call.run.tool.limits.max_output

    def read() -> Iterable[object]:
        table = text.readable(data).removeprefix("\ufeff")
        if "--json" in flags:
            return rows.from_json(name, table, items, limit, mask)
        return rows.from_table(name, table, items, "--csv" in flags, "--header" in flags, mask)

    call.run.add_rows(path, read, call.size)


def _attach(call: HelperCall) -> None:
    copied, file = [*call.words, "", ""][:2]
    flags = dict(_flags_in(call.words[2:], ("--mime", "--uri")))
    if copied != "copied":
        raise ParseError(f"cannot read the file {text.quoted(file)}", "Make sure that it exists before you attach it.")
    if not re.fullmatch(r"\S+/.+", flags.get("--mime", "a/b")) or not re.fullmatch(_URI, flags.get("--uri", "a:b")):
        raise _UsageError("--mime takes TYPE/SUBTYPE, and --uri a URI with a scheme")
    spec, data = call.run.tool.spec, call.redactor.mask_bytes(call.attachment)
    embed = spec.kind == "resource" or "--uri" in flags
    uri = flags.get("--uri") or content.uri_of(file)
    block = content.attachment(file, data, flags.get("--mime") or spec.mime_type, uri, embed)
    call.run.add_item("user", block, call.size, uri)


def _link(call: HelperCall) -> None:
    if not 1 <= len(call.words) <= 2 or not re.fullmatch(_URI, call.words[0]):
        raise _UsageError("it needs a URI with a scheme")
    call.run.add_item("user", content.link(call.words[0], [*call.words, None][1]), call.size)


def _message(call: HelperCall) -> None:
    if len(call.words) != 2 or call.words[0] not in ("user", "assistant"):
        raise _UsageError("it needs a role and one text")
    limit = _text_limit(call.run)
    said = call.capped(call.raw[1], limit) if len(call.raw[1]) > limit else call.words[1]
    call.run.add_item(call.words[0], content.text_block(said), min(call.size, limit))


def _notify(call: HelperCall) -> None:
    if len(call.words) != 1 or not (call.words[0] in LISTS or re.fullmatch(_URI, call.words[0])):
        raise _UsageError("it needs one list's name, or one URI")
    call.server.announce(call.words[0])


def _secret(call: HelperCall) -> None:
    for value in call.raw:
        call.redactor.remember(value.decode(errors="replace"))


def _ask(call: HelperCall) -> None:
    call.run.questions = [_question("mcp_ask", call.raw)]


def _request(call: HelperCall) -> None:
    call.run.questions = [_question("mcp_request", call.raw[at : at + 3]) for at in range(0, len(call.raw), 3)]


class Helper(NamedTuple):
    handler: Callable[[HelperCall], None]
    usage: str
    works_anywhere: bool = False  # outside a call too, and after the call has been stopped
    adds_to_result: bool = False


HELPERS = {
    "mcp_fail": Helper(_fail, "CODE MESSAGE [--hint TEXT] [--retry-after SECONDS] [--class CLASS] [--data KEY=VALUE]…"),
    "mcp_log": Helper(_log, "LEVEL MESSAGE", works_anywhere=True),
    "mcp_progress": Helper(_progress, "DONE [TOTAL] [MESSAGE]"),
    "mcp_set": Helper(_set, "NAME VALUE…", adds_to_result=True),
    "mcp_rows": Helper(_rows, "NAME [--csv|--json] [--header]", adds_to_result=True),
    "mcp_attach": Helper(_attach, "FILE [--mime TYPE] [--uri URI]", adds_to_result=True),
    "mcp_link": Helper(_link, "URI [NAME]", adds_to_result=True),
    "mcp_message": Helper(_message, "user|assistant TEXT", adds_to_result=True),
    "mcp_notify": Helper(_notify, "tools|prompts|resources|URI", works_anywhere=True),
    "mcp_secret": Helper(_secret, "VALUE…", works_anywhere=True),
    "mcp_ask": Helper(_ask, "NAME MESSAGE [TYPE [KEY=VALUE…]]"),
    "mcp_request": Helper(_request, "NAME METHOD PARAMS [NAME METHOD PARAMS]…"),
}


def _flags_in(words: list[str], known: Collection[str]) -> list[tuple[str, str]]:
    """Return each flag and its value. One whose value is empty, as from an unset variable, counts as not given."""
    flags = []
    remaining = iter(words)
    for word in remaining:
        flag, sign, attached = word.partition("=")
        if flag not in known:
            raise _UsageError(f"{text.quoted(word)} is not one of its flags, which come last")
        value = attached if sign else next(remaining, None)
        if value is None:
            raise _UsageError(f"{flag} needs a value")
        if value.strip():
            flags.append((flag, value))
    return flags


def _seconds_to_wait(word: str) -> float | None:
    """Read what a service may give as its Retry-After: seconds, a duration or a time. `null` is jq's word for none."""
    from email.utils import mktime_tz, parsedate_tz

    if word == "null":
        return None
    number = number_in(word)
    if number is not None and number < _EPOCH_SECONDS:
        return max(0, number)
    try:
        date = parsedate_tz(word)
        then = mktime_tz(date) if date else number
        wait = kinds.parse_duration(word) if then is None else max(0, round(then - time.time()))
    except (ParseError, ValueError, OverflowError):
        raise _UsageError(f"--retry-after takes a number of seconds or a date, not {text.quoted(word)}") from None
    return wait if wait < _EPOCH_SECONDS else None


def _question(helper: str, raw: list[bytes]) -> Question:
    # The words are not masked, because bash finds the answer by these very bytes.
    return Question(helper, [word.decode(errors="surrogateescape") for word in raw])


def _text_limit(run: RunResult) -> int:
    """Return the size at which a helper's text is cut. A paged result is cut later, and then nothing is lost."""
    return jsontext.MAX_MESSAGE_BYTES if run.budget else run.tool.limits.max_output


def _declared_field(name: str, run: RunResult) -> tuple[FieldPath, Json]:
    output = run.tool.spec.output
    if found := field_path(name, output.written if output else {}):
        return found
    fix = "Fill the whole list, with mcp_rows." if "[" in name else f"Add `@returns {text.shorten(name)} TYPE`."
    raise ParseError(f"{text.quoted(name)} is not a declared field", fix)


def _array(words: list[str], items: object) -> list[object]:
    if len(words) == 1 and isinstance(items, dict) and items.get("type") in _PARSED_TYPES:
        whole = params.typed(words[0].strip() or "[]", "array")
        if isinstance(whole, list):
            return whole
    return [_typed(word, items) for word in words]


def _typed(word: str, schema: object) -> object:
    """Return a word as a value of its field's type. A word that is none stays a string, and validation reports it."""
    stated = schema.get("type", "string") if isinstance(schema, dict) else "string"
    for json_type in [stated] if isinstance(stated, str) else stated:
        number = number_in(word) if json_type in ("integer", "number") else None
        value = params.typed(word, json_type) if number is None else number
        if value is not word:
            return value
    return word
