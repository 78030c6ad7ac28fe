"""The host's half of each helper: checks its words, and notes or passes on what they say.

The helpers that fill a structured result.

The table of helpers. A new helper is a row here, and its handler.

Bash only passes a helper's words on, so its function is made from the row. Those that have to do more in bash,
such as ending the call, are written out in shell/helpers.bash instead.
"""

import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import Diagnostic, Location, ParseError
from mcpsh.base.jsontext import Json
from mcpsh.calls.elicitation import Question
from mcpsh.calls.failures import OUTCOME_OF_CLASS
from mcpsh.calls.notes import Notes, Use, WrongWords, flags_in, number_in
from mcpsh.calls.output import Capture
from mcpsh.calls.running import Invocation
from mcpsh.config import kinds
from mcpsh.schema import params
from mcpsh.schema.fields import field_path
from mcpsh.script.specs import LISTS
from mcpsh.shell.request import HelperMessage
from mcpsh.wire import content
from mcpsh.wire.protocol import LOG_LEVELS

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:.+")
_LONGEST_NOTICE = 2**17  # even escaped, it fits the largest event that clients take
_EPOCH_SECONDS = 1e9  # nobody waits 30 years: a number above this is a time, as in X-RateLimit-Reset


def _fail(use: Use, notes: Notes) -> None:
    words, invocation = use.words, notes.invocation
    if len(words) < 2 or not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", words[0], re.ASCII):
        raise WrongWords("it needs a one-word code and a message")
    flags = flags_in(words[2:], ("--hint", "--retry-after", "--class", "--data"))
    last = dict(flags)
    pairs = [value.partition("=") for flag, value in flags if flag == "--data"]
    if not all(key and sign for key, sign, _ in pairs):
        raise WrongWords("--data takes KEY=VALUE")
    if last.get("--class", "capability") not in OUTCOME_OF_CLASS:
        raise WrongWords(f"--class is one of {', '.join(OUTCOME_OF_CLASS)}")
    said = _capped(use.raw[1], _text_limit(invocation), notes, notes.events.room())
    notes.failure = jsontext.present(
        code=words[0],
        messages=[said or f"{invocation.name} failed: {words[0]}."],
        detail=f"mcp_fail at {use.where}",
        hint=last.get("--hint", "")[:2000] or None,
        retry_after=_seconds_to_wait(last.get("--retry-after", "null").strip()),
        failure_class=last.get("--class"),
        unsafe_to_repeat=words[0] == "timeout" and not invocation.is_idempotent,
        data={key: value[: invocation.max_output] for key, _, value in pairs},
    )


def _seconds_to_wait(word: str) -> float | None:
    """What a service's header or body may say: seconds, a duration, or a time. `null` is jq's for none."""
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
        raise WrongWords(f"--retry-after takes a number of seconds or a date, not {text.quoted(word)}") from None
    return wait if wait < _EPOCH_SECONDS else None


def _log(use: Use, notes: Notes) -> None:
    level = re.sub("^warn$", "warning", use.words[0].lower()) if use.words else ""
    if level not in LOG_LEVELS or len(use.words) < 2:
        raise WrongWords(f"it needs a level ({', '.join(LOG_LEVELS)}) and a message")
    notes.events.log(level, _capped(b" ".join(use.raw[1:]), _LONGEST_NOTICE, notes))


def _progress(use: Use, notes: Notes) -> None:
    words = use.words
    if words and not words[0].strip():
        return  # a count that was not to be had is no reason to fail the call
    done, total = (number_in(word) for word in [*words, "", ""][:2])
    rest = words[1:] if total is None and len(words) == 2 else words[2:]
    if done is None or len(rest) > 1 or (total is None and len(words) == 3 and words[1]):
        raise WrongWords("DONE and TOTAL must be numbers, and MESSAGE must be quoted")
    notes.events.progress(done, total, rest[0][:_LONGEST_NOTICE] if rest else None)


def _attach(use: Use, notes: Notes) -> None:
    copied, file = [*use.words, "", ""][:2]
    flags = dict(flags_in(use.words[2:], ("--mime", "--uri")))
    if copied != "copied":
        raise ParseError(f"cannot read the file {text.quoted(file)}", "Make sure that it exists before you attach it.")
    if not re.fullmatch(r"\S+/.+", flags.get("--mime", "a/b")) or not _URI.fullmatch(flags.get("--uri", "a:b")):
        raise WrongWords("--mime takes TYPE/SUBTYPE, and --uri a URI with a scheme")
    invocation, data = notes.invocation, notes.redactor.mask_bytes(use.attachment)
    embed = invocation.is_resource or "--uri" in flags
    uri = flags.get("--uri") or content.uri_of(file)
    block = content.attachment(file, data, flags.get("--mime") or invocation.mime_type, uri, embed)
    notes.add_item("user", block, use.size, uri)


def _link(use: Use, notes: Notes) -> None:
    if not 1 <= len(use.words) <= 2 or not _URI.fullmatch(use.words[0]):
        raise WrongWords("it needs a URI with a scheme")
    notes.add_item("user", content.link(use.words[0], [*use.words, None][1]), use.size)


def _message(use: Use, notes: Notes) -> None:
    if len(use.words) != 2 or use.words[0] not in ("user", "assistant"):
        raise WrongWords("it needs a role and one text")
    limit = _text_limit(notes.invocation)
    said = _capped(use.raw[1], limit, notes) if len(use.raw[1]) > limit else use.words[1]
    notes.add_item(use.words[0], content.text_block(said), min(use.size, limit))


def _notify(use: Use, notes: Notes) -> None:
    if len(use.words) != 1 or not (use.words[0] in LISTS or _URI.fullmatch(use.words[0])):
        raise WrongWords("it needs one list's name, or one URI")
    notes.events.changed(use.words[0])


def _ask(use: Use, notes: Notes) -> None:
    notes.questions = [_question("mcp_ask", use.raw)]


def _request(use: Use, notes: Notes) -> None:
    notes.questions = [_question("mcp_request", use.raw[start : start + 3]) for start in range(0, len(use.raw), 3)]


def _question(helper: str, raw: list[bytes]) -> list[str]:
    words = [word.decode(errors="surrogateescape") for word in raw]  # bash finds an answer by these very bytes
    Question(helper, words)  # which checks them, while the line of the call is still known
    return [helper, *words]


def _text_limit(invocation: Invocation) -> int:
    """For a model it is cut later, and then nothing is lost."""
    return jsontext.MAX_MESSAGE_BYTES if invocation.model_budget else invocation.max_output


def _capped(data: bytes, limit: int, notes: Notes, room: int | None = None) -> str:
    capture = Capture(limit, notes.redactor)
    capture.feed(data)
    return capture.text(room)


_PARSED_TYPES = ("integer", "number", "boolean", "object")  # no empty word or JSON array is one of these


def _set(use: Use, notes: Notes) -> None:
    if not use.words:
        raise WrongWords("it needs a field's name")
    name, *values = use.words
    path, field = _declared(name, notes)
    if field.get("type") == "array":
        notes.set_field(path, _array(values, field.get("items")), use.size)
    elif len(values) != 1:
        raise ParseError(
            f"{name} takes one value, not {len(values)}", "Quote the value, or declare the field as TYPE[]."
        )
    elif values[0] in ("", "null") and field.get("type") in _PARSED_TYPES:
        notes.drop_field(path)  # as an absent argument is empty, and jq prints null
    else:
        notes.set_field(path, _typed(values[0], field), use.size)


def _rows(use: Use, notes: Notes) -> None:
    flags = {word for word in use.words if word.startswith("--")}
    names = [word for word in use.words if word not in flags]
    if len(names) != 1 or not flags <= {"--csv", "--json", "--header"} or ("--json" in flags and len(flags) > 1):
        raise WrongWords("it needs one field's name, and --json goes with no other flag")
    [name] = names
    path, field = _declared(name, notes)
    if field.get("type") != "array":
        raise ParseError(f"{name} is not a list", f"Declare its columns as `@returns {name}[].COLUMN TYPE`.")
    items = field["items"] if isinstance(field.get("items"), dict) else {}
    if items.get("type", "object") == "object" and not items.get("properties") and not flags - {"--csv"}:
        raise ParseError(f"{name} has no columns", f"Add `@returns {name}[].COLUMN TYPE` for each, or pass --header.")

    def read() -> Iterable[object]:
        from mcpsh.calls import rows

        content, mask = text.readable(use.attachment).removeprefix("\ufeff"), notes.redactor.mask
        if "--json" in flags:
            return rows.from_json(name, content, items, notes.invocation.max_output, mask)
        return rows.from_table(name, content, items, "--csv" in flags, "--header" in flags, mask)

    notes.add_rows(path, read, use.size)


def _declared(name: str, notes: Notes) -> tuple[tuple[str, ...], Json]:
    if found := field_path(name, notes.invocation.output_schema or {}):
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
    """A word that is not of the field's type stays a string, and validation reports it."""
    stated = schema.get("type", "string") if isinstance(schema, dict) else "string"
    for json_type in [stated] if isinstance(stated, str) else stated:
        number = number_in(word) if json_type in ("integer", "number") else None
        value = params.typed(word, json_type) if number is None else number
        if value is not word:
            return value
    return word


class Helper(NamedTuple):
    handler: Callable[[Use, Notes], None]
    usage: str
    works_anywhere: bool = False  # outside a call too, and after one has been stopped


HELPERS = {
    "mcp_fail": Helper(_fail, "CODE MESSAGE [--hint TEXT] [--retry-after SECONDS] [--class CLASS] [--data KEY=VALUE]…"),
    "mcp_log": Helper(_log, "LEVEL MESSAGE", works_anywhere=True),
    "mcp_progress": Helper(_progress, "DONE [TOTAL] [MESSAGE]"),
    "mcp_set": Helper(_set, "NAME VALUE…"),
    "mcp_rows": Helper(_rows, "NAME [--csv|--json] [--header]"),
    "mcp_attach": Helper(_attach, "FILE [--mime TYPE] [--uri URI]"),
    "mcp_link": Helper(_link, "URI [NAME]"),
    "mcp_message": Helper(_message, "user|assistant TEXT"),
    "mcp_notify": Helper(_notify, "tools|prompts|resources|URI", works_anywhere=True),
    "mcp_ask": Helper(_ask, "NAME MESSAGE [TYPE [KEY=VALUE…]]"),
    "mcp_request": Helper(_request, "NAME METHOD PARAMS [NAME METHOD PARAMS]…"),
}


def hear(message: HelperMessage, notes: Notes) -> None:
    """A wrong use is noted as the author's fault. Only the first one is kept."""
    where = Location(notes.locate(message.file), message.line)
    try:
        _handle(message, where, notes)
    except ParseError as parse_error:
        notes.misuse = notes.misuse or Diagnostic(where, f"{message.helper}: {parse_error.cause}", parse_error.fix)


def _handle(message: HelperMessage, where: Location, notes: Notes) -> None:
    if message.is_too_large and message.helper == "mcp_rows":
        notes.has_too_many_rows = True  # which is the doing of the request, not of the author
        return
    if message.fault:
        raise ParseError(message.fault, "Send less, and check that the temporary folder has room.")
    helper = HELPERS.get(message.helper)
    if not helper or not (helper.works_anywhere or notes.is_in_a_call):
        raise ParseError("it was called outside a call", "Call it from a served function, before that returns.")
    if helper.works_anywhere or not (notes.failure or notes.questions):
        words = [notes.redactor.mask(text.readable(word)) for word in message.arguments]
        try:
            helper.handler(Use(words, message.arguments, message.attachment, where), notes)
        except WrongWords as wrong:
            raise ParseError(str(wrong), f"Write {message.helper} {helper.usage}.") from None
