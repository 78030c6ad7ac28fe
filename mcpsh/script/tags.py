"""A tag as it was written, and the unfinished entry or header that its handler fills in.

An icon as clients take it: an https URL, or an image in a data URI (MCP basic, "icons").

What each tag of the table in `tags` does to a draft. A handler raises Mistake if its tag is wrong.

The table of tags. A new tag is a row here, and its handler in `tag_handlers`.
"""

import base64
import enum
import os
import re
from collections.abc import Callable, Collection, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import Diagnostic, Location, ParseError, ScriptError
from mcpsh.base.jsontext import Json
from mcpsh.config import kinds
from mcpsh.config.settings import STDERR_MODES
from mcpsh.schema import params
from mcpsh.schema.fields import Fields
from mcpsh.schema.params import Param, root_variable
from mcpsh.schema.validation import Schema
from mcpsh.script.specs import ANY_OBJECT, Env, RequiredProgram, ToolSpec, UriTemplate
from mcpsh.wire import content

_NO_SCHEMA = Schema(ANY_OBJECT)


class Tag(NamedTuple):
    name: str  # in its one right spelling, if it is ours
    text: str  # continuation lines follow newlines
    where: Location

    @property
    def line(self) -> str:
        return self.text.replace("\n", " ")

    @property
    def before_remark(self) -> str:
        """A remark starts with # or (."""
        return re.split(r"(?:^|\s)[#(]", self.text)[0]


class Taken(NamedTuple):
    """The names that the loaded script already uses."""

    variables: Collection[str] = ()
    functions: Collection[str] = ()

    def check(self, param: Param, settings: Collection[str]) -> Param:
        params.check_variable_name(param.name)
        if param.name in settings or param.name in self.variables:
            owner = "an @env setting" if param.name in settings else "a global variable of the script"
            fix = "Rename one of them: a model must not overwrite what the script trusts."
            raise ParseError(f"the parameter {param.name} has the name of {owner}", fix)
        if param.root and "$" in param.root and root_variable(param.root)[0] not in settings:
            fix = "Start root= with a $VARIABLE that an @env tag declares, or give a folder."
            raise ParseError(f"root={param.root} uses a variable that is not declared", fix)
        return param


class Draft:
    """A header is drafted as an entry with no function, since many tags may stand in either."""

    def __init__(self, entry: ToolSpec, taken: Taken, settings: Collection[str] = ()) -> None:
        self.entry = entry
        self.file = entry.where.file
        self.taken = taken
        self.settings = set(settings)  # the names of the @env settings that apply, its headers' too
        self.params: dict[str, Param] = {}
        self.returns: Fields | None = None
        self.server: dict[str, Any] = {}  # fields of the Header
        self.files: list[Path] = []  # those that its tags have read
        self._claims: dict[str, Location] = {}

    @classmethod
    def of_header(cls, file: Path) -> "Draft":
        return cls(ToolSpec("", "", Location(file), "", _NO_SCHEMA), Taken())

    def set(self, **fields: Any) -> None:
        self.entry = self.entry._replace(**fields)

    def limit(self, **limits: Any) -> None:
        self.set(limits=self.entry.limits._replace(**limits))

    def claim(self, tag: Tag, subject: str = "") -> None:
        """Raises Mistake if a tag of this name has spoken of `subject` before."""
        claim = f"@{tag.name} {subject}".rstrip()
        if self._claims.setdefault(claim, tag.where) != tag.where:
            raise ParseError(f"{claim} is already given at {self._claims[claim]}", "Keep one.")


_MAX_ICON_BYTES = 128 * 1024  # it travels in every list


def _icon_from_url(url: str) -> Json:
    if not re.fullmatch(r"https://\S+|data:image/\S+", url):
        raise ParseError(f"clients refuse the icon {url}", "Give an https URL, or a file.")
    return {"src": url}


def _read_enough(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(_MAX_ICON_BYTES + 1)


def _icon_from_file(file: Path) -> Json:
    try:
        data = (text.READER.get() or _read_enough)(file)
    except (OSError, ValueError):
        raise ParseError(f"cannot read the icon {file}", "Give its path from this script's folder, or a URL.") from None
    if len(data) > _MAX_ICON_BYTES:
        raise ParseError(f"the icon {file} is over {_MAX_ICON_BYTES // 1024} KiB", "Make it smaller, or give a URL.")
    kind = content.mime_type_of(data) or ("image/svg+xml" if b"<svg" in data else None)
    if kind not in (*content.MODEL_IMAGE_TYPES, "image/svg+xml"):
        raise ParseError(f"the icon {file} is no image that clients show", "Use PNG, JPEG, GIF, WebP or SVG.")
    return {"src": f"data:{kind};base64,{base64.b64encode(data).decode()}", "mimeType": kind}


Handler = Callable[[Draft, Tag], None]

ANNOTATIONS = {
    "readonly": {"readOnlyHint": True, "idempotentHint": True},
    "idempotent": {"idempotentHint": True},
    "destructive": {"destructiveHint": True},
    "additive": {"destructiveHint": False},
    "closed-world": {"openWorldHint": False},
}
_SECRET = re.compile(r"[(\[]?secret(?:=(?:true|yes|1))?[)\]]?[:,.]?(?:\s+|$)", re.IGNORECASE)


def _marker_tag(draft: Draft, tag: Tag) -> None:
    """For the tags that decide whether, and as what, a function is drafted at all."""


def _server_tag(draft: Draft, tag: Tag) -> None:
    found = re.fullmatch(r"""(?:"([^"]+)"|'([^']+)'|(\S+))(?:\s+(\S+))?""", tag.line)
    if not found:
        raise ParseError(
            "@server takes a name and a version", "Write @server NAME [VERSION]; quote a name with spaces."
        )
    draft.server |= jsontext.present(name=found[1] or found[2] or found[3], version=found[4])


def _instructions_tag(draft: Draft, tag: Tag) -> None:
    draft.server["instructions"] = tag.line or None


def _title_tag(draft: Draft, tag: Tag) -> None:
    draft.set(title=tag.line or None)


def _website_tag(draft: Draft, tag: Tag) -> None:
    draft.server["website"] = kinds.parse_website(tag.line.partition(" ")[0])


def _icon_tag(draft: Draft, tag: Tag) -> None:

    source = tag.line.strip("\"'")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:", source):
        found = _icon_from_url(source)
    else:
        draft.files.append(tag.where.file.parent / source)
        found = _icon_from_file(draft.files[-1])
    draft.set(icons=(*draft.entry.icons, found))


def _ok_status_tag(draft: Draft, tag: Tag) -> None:
    words = list(takewhile(lambda word: word[0].isdigit(), tag.text.replace(",", " ").split()))  # then a remark
    statuses = [int(word) for word in words if re.fullmatch("[0-9]{1,3}", word) and int(word) < 256]
    if not statuses or len(statuses) < len(words):
        raise ParseError(f"{tag.line!r} is not a list of exit statuses", "Write @ok-status 1, or 1 2.")
    draft.set(ok_statuses=(*draft.entry.ok_statuses, *statuses))


def _progress_tag(draft: Draft, tag: Tag) -> None:
    if tag.text.lower().split()[:1] != ["lines"]:
        raise ParseError(f"{tag.line!r} is not a mode of @progress", "Write @progress lines, or call mcp_progress.")
    draft.set(reports_lines=True)


def _background_tag(draft: Draft, tag: Tag) -> None:
    mode = tag.before_remark.strip().lower()
    if mode not in ("", "required"):
        raise ParseError(f"{tag.line!r} is not a mode of @background", "Write @background, or @background required.")
    if draft.entry.kind != "tool":
        raise ParseError("only a tool can run as a job", "Remove @background.")
    draft.set(background=mode or "optional")


def _ask_tag(draft: Draft, tag: Tag) -> None:
    name, kind, rest = [*tag.text.split(None, 2), "", "", ""][:3]
    keys, message = params.split_keys(rest, params.QUESTION_KEYS)
    if not message or name.endswith("?") or name in draft.params:
        fix = "Write @ask NAME TYPE [KEY=VALUE…] QUESTION, with a name that no parameter has."
        raise ParseError(f"{tag.line!r} is not a question", fix)
    draft.taken.check(params.for_a_form(name, kind, keys), draft.settings)
    draft.claim(tag, name)
    draft.set(asks=(*draft.entry.asks, (name, message, kind, *map("=".join, keys.items()))))


def _annotation_tag(draft: Draft, tag: Tag) -> None:
    if re.fullmatch("false|no|off|0", tag.text, re.IGNORECASE):
        raise ParseError(f"@{tag.name} takes no value", "Remove the tag where it does not hold.")
    draft.set(annotations={**draft.entry.annotations, **ANNOTATIONS[tag.name]})


def _limit_tag(field: str, parse: Callable[[str], object]) -> Handler:
    def read(draft: Draft, tag: Tag) -> None:
        # `5 min` is one amount, but `5m builds are slow` is an amount and a remark.
        first, second = [*tag.text.split(), "", ""][:2]
        try:
            value = parse(f"{first} {second}")
        except ParseError:
            value = parse(first)
        draft.limit(**{field: value})

    return read


def _stderr_tag(draft: Draft, tag: Tag) -> None:
    mode, *remark = tag.text.lower().split() or [""]
    if mode in STDERR_MODES:
        draft.claim(tag)
        draft.limit(stderr=mode)
    elif not remark:  # shdoc's @stderr is a sentence about what the function prints there
        raise ParseError(f"{tag.line!r} is not a mode of @stderr", "Write tail, hide or merge.")


def _requires_tag(draft: Draft, tag: Tag) -> None:
    names = tag.before_remark.replace(",", " ").split()
    if not names:
        raise ParseError("@requires names no program", "Write @requires COMMAND…")
    draft.set(requires=(*draft.entry.requires, *(RequiredProgram(name, tag.where) for name in names)))


def _env_tag(draft: Draft, tag: Tag) -> None:
    name, rest = [*tag.text.split(None, 1), "", ""][:2]
    bare = name.removesuffix("?")
    if not params.IDENTIFIER.fullmatch(bare) or bare.startswith("MCPSH_"):
        fix = "Write @env NAME [default=VALUE] [secret] TEXT. MCPSH_ names are the host's own."
        raise ParseError(f"{name!r} cannot be the name of a setting", fix)
    before = _SECRET.match(rest)
    keys, rest = params.split_keys(rest[before.end() :] if before else rest, ["default"])
    after = _SECRET.match(rest)
    word = rest.partition(" ")[0].rstrip(",.:;")
    if not after and word.islower() and word != "secrets" and text.nearest(word, ["secret"], 0.8):
        raise ParseError(f"{word!r} does not mark a secret", "Write secret, or start the text with a capital letter.")
    default = keys.get("default")
    if default:
        default = os.path.expanduser(re.sub(r"^\$(HOME\b|\{HOME\})", "~", default))
    required = not name.endswith("?") and default is None
    draft.claim(tag, bare)
    draft.settings.add(bare)
    setting = Env(bare, required, default, bool(before or after), rest[after.end() :] if after else rest, tag.where)
    draft.set(env=(*draft.entry.env, setting))


def _param_tag(draft: Draft, tag: Tag) -> None:
    parsed = draft.taken.check(params.parse(tag.text), draft.settings)
    draft.claim(tag, parsed.name)
    if header := parsed.schema.get("x-mcp-header"):
        draft.claim(tag, f"header={header.lower()}")
    draft.params[parsed.name] = parsed


def _returns_tag(draft: Draft, tag: Tag) -> None:
    field = params.parse(tag.text, [key for key in params.KEYS if key != "flag"])
    if not field.name:
        raise ParseError("@returns needs a name", "Write @returns NAME TYPE TEXT.")
    draft.claim(tag, field.name)
    draft.returns = draft.returns or Fields()
    draft.returns.add(field)


def _input_schema_tag(draft: Draft, tag: Tag) -> None:
    draft.set(input=_given_schema(draft, tag, must_be_object=True))


def _output_schema_tag(draft: Draft, tag: Tag) -> None:
    draft.set(output=_given_schema(draft, tag, must_be_object=False))


def _given_schema(draft: Draft, tag: Tag, must_be_object: bool) -> Schema:
    file = tag.where.file.parent / tag.text.strip("\"'") if tag.text and not tag.text.startswith(("{", "[")) else None
    if file:
        draft.files.append(file)
        if not file.is_file():
            fix = "Give its path from this script's folder, or inline JSON."
            raise ParseError(f"there is no schema file {file}", fix)
    try:
        document: Any = text.read_json(file, "the schema") if file else jsontext.parse(tag.text)
    except ValueError as error:
        raise ParseError(f"the schema is not valid JSON: {error}", "Give a JSON object, or a file's name.") from None
    if not isinstance(document, dict) or (must_be_object and document.get("type") != "object"):
        raise ParseError("the schema does not describe an object", 'Give it "type": "object" at its root.')
    schema = Schema(document)
    schema.verify()
    return schema


def _resource_tag(draft: Draft, tag: Tag) -> None:
    """A variable of the template is a string, unless a `@param` says more."""
    written, mime_type = [*tag.text.split(), "", ""][:2]
    if mime_type and "/" not in mime_type:
        raise ParseError(
            f"{mime_type!r} is not a MIME type", "Write @resource URI [MIME], and describe it above the tag."
        )
    uri = UriTemplate(written)
    draft.set(uri=uri, mime_type=mime_type or None)
    for name in draft.params.keys() - set(uri.variables):
        raise ParseError(
            f"the parameter {name} is not in {uri.text}", f"Put {{{name}}} in the URI, or remove the @param."
        )
    draft.params = {
        name: draft.params.get(name) or draft.taken.check(params.build(name, "string", {}, ""), draft.settings)
        for name in uri.variables
    }


def _confirm_tag(draft: Draft, tag: Tag) -> None:
    for name in re.findall(r"\{(\w+)\}", tag.line):
        if draft.params and name not in draft.params:
            fix = f"Use one of {', '.join(draft.params)}."
            raise ParseError(f"@confirm inserts {{{name}}}, which is not a parameter", fix)
    for name in re.findall(r"\$(\w+)", tag.line):
        if name in draft.params:
            raise ParseError(f"@confirm would show ${name} as it is written", f"Write {{{name}}}.")
    draft.set(confirm=tag.line or f"Run {draft.entry.name}?")


def _complete_tag(draft: Draft, tag: Tag) -> None:
    name, function = [*tag.text.split(), "", ""][:2]
    if name not in draft.params:
        raise ParseError(f"there is no parameter {name!r} to complete", "Write @complete PARAM FUNCTION.")
    if function not in draft.taken.functions:
        raise ParseError(f"there is no function {function!r}", "Write @complete PARAM FUNCTION, and define it.")
    draft.claim(tag, name)
    draft.set(completers={**draft.entry.completers, name: function})


class Place(enum.Enum):
    ANYWHERE = enum.auto()  # it speaks of the server, wherever it stands
    HEADER = enum.auto()
    HEADER_OR_FUNCTION = enum.auto()
    FUNCTION = enum.auto()


class TagRule(NamedTuple):
    place: Place
    handler: Handler
    repeats: bool = False  # its handler then says what counts as twice
    has_prose: bool = False  # its text may mention other tags
    is_guard: bool = False  # if it is lost, a function runs that should not
    contradicts: tuple[str, ...] = ()
    only_warns: bool = False  # a script that is older than the tag may hold the word, and must still load


_ANYWHERE, _HEADER, _EITHER, _FUNCTION = Place

# Tags are handled in this order, so a handler sees what those above it have drafted.
TAGS = {
    "server": TagRule(_ANYWHERE, _server_tag),
    "instructions": TagRule(_ANYWHERE, _instructions_tag, has_prose=True),
    "website": TagRule(_HEADER, _website_tag, only_warns=True),
    "sandbox": TagRule(_HEADER, _marker_tag, repeats=True),  # `sandbox_tag` reads it, before the load
    "scope": TagRule(_EITHER, _marker_tag, repeats=True),  # `scopes` reads it, as no fault in it may be only a warning
    "icon": TagRule(_EITHER, _icon_tag, repeats=True, only_warns=True),
    "title": TagRule(_EITHER, _title_tag, has_prose=True),
    "env": TagRule(_EITHER, _env_tag, repeats=True, has_prose=True),
    "requires": TagRule(_EITHER, _requires_tag, repeats=True),
    "timeout": TagRule(_EITHER, _limit_tag("timeout", kinds.parse_duration)),
    "max-output": TagRule(_EITHER, _limit_tag("max_output", kinds.parse_size)),
    "concurrency": TagRule(_EITHER, _limit_tag("concurrency", kinds.parse_count)),
    "stderr": TagRule(_EITHER, _stderr_tag, repeats=True),
    "param": TagRule(_FUNCTION, _param_tag, repeats=True, has_prose=True),
    "returns": TagRule(_FUNCTION, _returns_tag, repeats=True, has_prose=True),
    "resource": TagRule(_FUNCTION, _resource_tag),
    "prompt": TagRule(_FUNCTION, _marker_tag, contradicts=("resource",)),
    "input-schema": TagRule(_FUNCTION, _input_schema_tag, has_prose=True, contradicts=("param", "resource")),
    "output-schema": TagRule(_FUNCTION, _output_schema_tag, has_prose=True, contradicts=("returns",)),
    "readonly": TagRule(_FUNCTION, _annotation_tag),
    "idempotent": TagRule(_FUNCTION, _annotation_tag),
    "destructive": TagRule(_FUNCTION, _annotation_tag, contradicts=("readonly", "additive")),
    "additive": TagRule(_FUNCTION, _annotation_tag),
    "closed-world": TagRule(_FUNCTION, _annotation_tag),
    "private": TagRule(_FUNCTION, _marker_tag, is_guard=True),
    "confirm": TagRule(_FUNCTION, _confirm_tag, has_prose=True, is_guard=True),
    "complete": TagRule(_FUNCTION, _complete_tag, repeats=True),
    "ask": TagRule(_FUNCTION, _ask_tag, repeats=True, has_prose=True, only_warns=True),
    "background": TagRule(_FUNCTION, _background_tag, only_warns=True),
    "ok-status": TagRule(_FUNCTION, _ok_status_tag, repeats=True, only_warns=True),
    "progress": TagRule(_FUNCTION, _progress_tag, only_warns=True),
}
KNOWN_TAGS = set(TAGS)
STRICT_TAGS = {name for name, row in TAGS.items() if not row.only_warns}
SERVER_TAGS = {name for name, row in TAGS.items() if row.place is Place.ANYWHERE}
FUNCTION_TAGS = {name for name, row in TAGS.items() if row.place is Place.FUNCTION}
GUARD_TAGS = {name for name, row in TAGS.items() if row.is_guard}

_RANKS = {name: rank for rank, name in enumerate(TAGS)}
_BY_LETTERS = {name.replace("-", ""): name for name in TAGS}
# Tags of shdoc, argc, Doxygen and the like that resemble ours.
_FOREIGN_TAGS = {"return", "retval", "stdout", "stdin", "see", "set", "section", "version", "since", "source"}
_OTHER_NAMES = {
    "parameter": "param",
    "parameters": "param",
    "require": "requires",
    "environment": "env",
    "confirmation": "confirm",
}


def apply(tags: Iterable[Tag], draft: Draft, errors: list[Diagnostic], warnings: list[Diagnostic]) -> None:
    """A wrong tag becomes a problem, and reading goes on."""
    ordered = sorted(tags, key=lambda tag: _RANKS.get(tag.name, -1))
    names = {tag.name for tag in ordered}
    for tag in ordered:
        meant = tag.name if tag.name in TAGS else misspelt(tag) or misspelt(tag, KNOWN_TAGS)
        diagnostics = errors if meant in STRICT_TAGS else warnings
        try:
            if meant == tag.name:
                _apply_one(tag, TAGS[tag.name], names, draft)
            elif meant:
                raise ParseError(f"@{tag.name} is not a tag", f"Write @{meant}.")
        except ParseError as parse_error:
            diagnostics.append(parse_error.at(tag.where))
        except ScriptError as error:
            diagnostics += error.diagnostics


def _apply_one(tag: Tag, row: TagRule, names: set[str], draft: Draft) -> None:
    if row.place is (Place.HEADER if draft.entry.function else Place.FUNCTION):
        place = "in the header" if draft.entry.function else "directly above a function"
        raise ParseError(f"@{tag.name} does nothing here", f"Put it {place}.")
    if not row.repeats:
        draft.claim(tag)
    # Words after a tag are a remark, but not another tag: its author believes that it does something.
    if other := tag_within(tag.text, GUARD_TAGS if row.has_prose else KNOWN_TAGS if row.only_warns else STRICT_TAGS):
        raise mid_line(other)
    for other in names.intersection(row.contradicts):
        raise ParseError(f"@{tag.name} contradicts @{other}", "Keep one.")
    row.handler(draft, tag)


def our_name(written: str) -> str | None:
    return _BY_LETTERS.get(re.sub("[-_]", "", written.lower()))


def tag_within(words: str, names: Collection[str]) -> str | None:
    """One of these tags that stands in the middle of a line, where it would count as prose."""
    found = map(our_name, re.findall(r"(?<![^\s,;.])@([\w-]++)(?!/)", words)) if "@" in words else ()
    return next((name for name in found if name in names), None)


def mid_line(name: str) -> ParseError:
    return ParseError(
        f"@{name} does not start its line", "Give it a line of its own, or backticks if it is only prose."
    )


def misspelt(tag: Tag, names: Collection[str] = STRICT_TAGS) -> str | None:
    """The one of these tags that `tag` is a near miss for."""
    if tag.name in TAGS or tag.name in _FOREIGN_TAGS:
        return None
    same_letters = (name for name in names if sorted(name) == sorted(tag.name))
    return _OTHER_NAMES.get(tag.name) or next(same_letters, None) or text.nearest(tag.name, names, 0.79)
