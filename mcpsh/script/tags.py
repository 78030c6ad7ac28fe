"""The tags: what each one may say, and where.

A new tag is a row in `TAGS` and a handler. The handler fills in the `Draft` of a function or of the header, and
raises ParseError if the tag is wrong.
"""

import base64
import enum
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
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
from mcpsh.script.specs import ANY_OBJECT, Env, RequiredProgram, Route, ToolSpec, UriTemplate
from mcpsh.wire import content

_NO_SCHEMA = Schema(ANY_OBJECT)
_MAX_ICON_BYTES = 128 * 1024  # it travels in every list
ANNOTATIONS = {
    "readonly": {"readOnlyHint": True, "idempotentHint": True},
    "idempotent": {"idempotentHint": True},
    "destructive": {"destructiveHint": True},
    "additive": {"destructiveHint": False},
    "closed-world": {"openWorldHint": False},
}
_SECRET = r"(?i)[(\[]?secret(?:=(?:true|yes|1))?[)\]]?[:,.]?(?:\s+|$)"
_ENV_KEYS = ("default", "from", "ttl", "to", "header", "user")
_HOME = r"^\$(HOME\b|\{HOME\})"
_VERSION = r"(?<!\S)(?:[<>=]|v?\d+(?:\.\w+)*\+?(?!\S))"


class Tag(NamedTuple):
    """One tag as it was written."""

    name: str  # in its one right spelling, if it is ours
    text: str  # continuation lines follow newlines
    where: Location

    @property
    def line(self) -> str:
        return self.text.replace("\n", " ")

    @property
    def before_remark(self) -> str:
        """Its text up to any remark, which starts with # or (."""
        return re.split(r"(?:^|\s)[#(]", self.text)[0]

    @property
    def is_ours(self) -> bool:
        """Whether it is written for mcpsh. Doxygen, shdoc and the like have some tags of the same names."""
        if self.name in ("param", "returns"):
            return params.starts_with_a_type(self.text)
        return self.text.lower() in STDERR_MODES if self.name == "stderr" else self.name in TAGS


class TakenNames(NamedTuple):
    """The names that the loaded script already uses."""

    variables: Collection[str] = ()
    functions: Collection[str] = ()
    shared_params: Mapping[str, Param | None] = {}  # None for one whose tag is wrong

    def check(self, param: Param, settings: Collection[str]) -> Param:
        """Return a parameter if its name is free and its root is declared, or raise ParseError."""
        params.check_variable_name(param.name)
        if param.name in settings or param.name in self.variables:
            owner = "an @env setting" if param.name in settings else "a global variable of the script"
            fix = "Rename one of them: a model must not overwrite what the script trusts."
            raise ParseError(f"the parameter {param.name} has the name of {owner}", fix)
        if param.root and "$" in param.root and root_variable(param.root)[0] not in settings:
            fix = "Start root= with a $VARIABLE that an @env tag declares, or give a folder."
            if "MCP_STATE_DIR" in param.root:
                fix = "Each caller has their own, so no tag can name it. Take a name with a pattern= that has no slash."
            raise ParseError(f"root={param.root} uses a variable that is not declared", fix)
        if param.root and re.search(r"[${}]", root_variable(param.root)[1]) and "$" in param.root:
            raise ParseError(f"root={param.root} cannot be expanded", "Write root=$VARIABLE or root=$VARIABLE/FOLDER.")
        return param


class Draft:
    """An unfinished ToolSpec. A header is drafted as one with no function, since many tags may stand in either."""

    def __init__(self, tool: ToolSpec, taken: TakenNames, settings: Collection[str] = ()) -> None:
        self.tool = tool
        self.file = tool.where.file
        self.taken = taken
        self.settings = set(settings)  # the names of the @env settings that apply, its headers' too
        self.params: dict[str, Param] = {}
        self.shared_params: dict[str, Param | None] = {}
        self.returns: Fields | None = None
        self.server: dict[str, Any] = {}  # fields of the Header
        self.files: list[Path] = []  # those that its tags have read
        self._claims: dict[str, Location] = {}

    @classmethod
    def of_header(cls, file: Path) -> "Draft":
        return cls(ToolSpec("", "", Location(file), "", _NO_SCHEMA), TakenNames())

    def set(self, **fields: Any) -> None:
        self.tool = self.tool._replace(**fields)

    def limit(self, **limits: Any) -> None:
        self.set(limits=self.tool.limits._replace(**limits))

    def claim(self, tag: Tag, subject: str = "") -> None:
        """Raise ParseError if an earlier tag of this name has spoken of `subject`."""
        claim = f"@{tag.name} {subject}".rstrip()
        if self._claims.setdefault(claim, tag.where) != tag.where:
            raise ParseError(f"{claim} is already given at {self._claims[claim]}", "Keep one.")


Handler = Callable[[Draft, Tag], None]


def _icon_from_url(url: str) -> Json:
    if not re.fullmatch(r"https://\S+|data:image/\S+", url):
        raise ParseError(f"clients refuse the icon {url}", "Give an https URL, or a file.")
    return {"src": url}


def _read_enough(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(_MAX_ICON_BYTES + 1)


def _icon_from_file(file: Path) -> Json:
    """Return an image as a data URI (MCP basic, "icons")."""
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


def _marker_tag(draft: Draft, tag: Tag) -> None:
    """Do nothing. These tags are read earlier, to decide how the script is run and what a function is."""


def _server_tag(draft: Draft, tag: Tag) -> None:
    found = re.fullmatch(r"""(?:["\u201c]([^"]+)["\u201d]|['\u2018]([^']+)['\u2019]|(\S+))(?:\s+(\S+))?""", tag.line)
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
    draft.set(icons=(*draft.tool.icons, found))


def _ok_status_tag(draft: Draft, tag: Tag) -> None:
    words = list(takewhile(lambda word: word[0].isdigit(), tag.text.replace(",", " ").split()))  # then a remark
    statuses = [int(word) for word in words if re.fullmatch("[0-9]{1,3}", word) and int(word) < 256]
    if not statuses or len(statuses) < len(words):
        raise ParseError(f"{tag.line!r} is not a list of exit statuses", "Write @ok-status 1, or 1 2.")
    draft.set(ok_statuses=(*draft.tool.ok_statuses, *statuses))


def _progress_tag(draft: Draft, tag: Tag) -> None:
    if tag.text.lower().split()[:1] != ["lines"]:
        raise ParseError(f"{tag.line!r} is not a mode of @progress", "Write @progress lines, or call mcp_progress.")
    draft.set(reports_lines=True)


def _background_tag(draft: Draft, tag: Tag) -> None:
    found = re.fullmatch(r"(required\b)?\s*(?:wait=(\S+))?\s*(required)?", tag.before_remark.strip().lower())
    if not found:
        fix = "Write @background, with required or wait=DURATION after it if you need them."
        raise ParseError(f"{tag.line!r} is not a mode of @background", fix)
    if draft.tool.kind != "tool":
        raise ParseError("only a tool can run as a job", "Remove @background.")
    wait = found[2] and (0.0 if re.fullmatch("0+m?s?", found[2]) else kinds.parse_duration(found[2]))
    draft.set(background=found[1] or found[3] or "optional", job_wait=wait)


def _approve_tag(draft: Draft, tag: Tag) -> None:
    if len(tag.before_remark.replace(",", " ").split()) != 1:
        raise ParseError("@approve takes one scope", "Write @approve SCOPE. A remark may follow # or (.")
    if draft.tool.kind != "tool":
        raise ParseError("only a tool can wait for approval", "Remove @approve.")
    [scope] = kinds.parse_scopes(tag.before_remark)
    draft.set(approval_scope=scope, background=draft.tool.background or "optional", job_wait=0.0)


def _ask_tag(draft: Draft, tag: Tag) -> None:
    name, kind, rest = [*tag.text.split(None, 2), "", "", ""][:3]
    keys, message = params.split_keys(rest, params.QUESTION_KEYS)
    if not message or name.endswith("?") or name in draft.params:
        fix = "Write @ask NAME TYPE [KEY=VALUE…] QUESTION, with a name that no parameter has."
        raise ParseError(f"{tag.line!r} is not a question", fix)
    draft.taken.check(params.for_a_form(name, kind, keys), draft.settings)
    draft.claim(tag, name)
    draft.set(asks=(*draft.tool.asks, (name, message, kind, *map("=".join, keys.items()))))


def _annotation_tag(draft: Draft, tag: Tag) -> None:
    if re.fullmatch("false|no|off|0", tag.text, re.IGNORECASE):
        raise ParseError(f"@{tag.name} takes no value", "Remove the tag where it does not hold.")
    draft.set(annotations={**draft.tool.annotations, **ANNOTATIONS[tag.name]})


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
    if re.search(_VERSION, " ".join(names)):
        raise ParseError("@requires cannot check a version", "Name only the programs. A remark may follow # or (.")
    draft.set(requires=(*draft.tool.requires, *(RequiredProgram(name, tag.where) for name in names)))


def _scope_tag(draft: Draft, tag: Tag) -> None:
    draft.set(scopes=(*draft.tool.scopes, *kinds.parse_scopes(tag.before_remark)))


def _env_tag(draft: Draft, tag: Tag) -> None:
    name, rest = [*tag.text.split(None, 1), "", ""][:2]
    bare = name.removesuffix("?")
    if not params.IDENTIFIER.fullmatch(bare) or bare.startswith("MCPSH_"):
        fix = "Write @env NAME [default=VALUE] [secret] TEXT. MCPSH_ names are the host's own."
        raise ParseError(f"{name!r} cannot be the name of a setting", fix)
    keys, rest = params.split_keys(rest, _ENV_KEYS, _HOME, _SECRET)
    if re.match(r"str(?:ing)? +secret\b", rest):
        raise ParseError("a setting has no type, so this secret is only text", f"Write @env {name} secret.")
    default = keys.get("default")
    if default:
        default = os.path.expanduser(re.sub(_HOME, "~", default))
    required = not name.endswith("?") and default is None and "from" not in keys
    draft.claim(tag, bare)
    draft.settings.add(bare)
    setting = Env(bare, required, default, "secret" in keys or "to" in keys, rest, tag.where)
    draft.set(env=(*draft.tool.env, _with_source_and_routes(setting, keys)))


def _with_source_and_routes(env: Env, keys: Mapping[str, str]) -> Env:
    """Return a setting with the keys that say where its value comes from, and where it may go."""
    for key, needed in (("ttl", "from"), ("header", "to"), ("user", "to")):
        if key in keys and needed not in keys:
            raise ParseError(f"{key}= needs {needed}=", "Add that. If it is only text, start it with another word.")
    for key, other in (("from", "default"), ("to", "default"), ("header", "user")):
        if key in keys and other in keys:
            raise ParseError(f"{key}= contradicts {other}=", "Keep one.")
    for key in (key for key in _ENV_KEYS[1:] if not keys.get(key, "-").strip()):
        raise ParseError(f"{key}= has no value", "Write it like from='gh auth token' ttl=10m to=api.github.com.")
    if env.may_be_secret and (late := re.search(r"(?<!\S)(?:from|to)=(?=\S)", env.description)):
        raise ParseError(f"{late[0]} comes after the text", "Put keys first, and quote a value that has spaces.")
    addresses = [each.strip().lower().removesuffix(":443") for each in keys["to"].split(",")] if "to" in keys else []
    for address in addresses:
        found = re.fullmatch(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*(?::([1-9][0-9]{0,4}))?", address)
        if not found or int(found[1] or 0) > 65535:
            raise ParseError(f"to={address} is no host", "Write to=example.com or to=example.com:8443, or a,b for two.")
    if not re.fullmatch(r"[\w-]+", keys.get("header", "-"), re.ASCII) or ":" in keys.get("user", ""):
        raise ParseError("header= and user= take only a name", "Write header=X-Api-Key, or user=bot.")
    routes = tuple(Route(address, keys.get("header"), keys.get("user")) for address in dict.fromkeys(addresses))
    ttl = kinds.parse_duration(keys["ttl"]) if "ttl" in keys else env.ttl
    return env._replace(command=keys.get("from"), ttl=ttl, routes=routes)


def _shared_param_tag(draft: Draft, tag: Tag) -> None:
    name = re.split(r"\W", tag.text)[0]
    draft.claim(tag, name)
    draft.shared_params[name] = None  # if it is wrong, say so here and not at each use
    draft.shared_params[name] = params.parse(tag.text)


def _param_tag(draft: Draft, tag: Tag) -> None:
    name, shared = tag.text.removesuffix("?"), draft.taken.shared_params
    if name in shared:
        parsed = shared[name] or params.parse(f"{name} string")
        parsed = parsed._replace(required=parsed.required and name == tag.text)
    elif (first := re.split(r"\W", name)[0]) in shared and not params.starts_with_a_type(tag.text):
        fix = f"Write just `@param {first}` for the shared one. For another text, give it a type too."
        raise ParseError(f"{first} is a shared parameter, and the next word is not a type", fix)
    elif shared and name.isidentifier():
        raise ParseError(f"there is no @shared-param {name}", f"Give it a type, or use one of {', '.join(shared)}.")
    else:
        parsed = params.parse(tag.text)
    draft.taken.check(parsed, draft.settings)
    draft.claim(tag, parsed.name)
    if header := parsed.schema.get("x-mcp-header"):
        draft.claim(tag, f"header={header.lower()}")
    draft.params[parsed.name] = parsed


def _returns_tag(draft: Draft, tag: Tag) -> None:
    field = params.parse(tag.text, params.FIELD_KEYS)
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
    """Set the URI. A variable of its template is a string, unless a `@param` says more."""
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
    draft.set(confirm=tag.line or f"Run {draft.tool.name}?")


def _complete_tag(draft: Draft, tag: Tag) -> None:
    name, function = [*tag.text.split(), "", ""][:2]
    if name not in draft.params:
        raise ParseError(f"there is no parameter {name!r} to complete", "Write @complete PARAM FUNCTION.")
    if function not in draft.taken.functions:
        raise ParseError(f"there is no function {function!r}", "Write @complete PARAM FUNCTION, and define it.")
    draft.claim(tag, name)
    draft.set(completers={**draft.tool.completers, name: function})


class Place(enum.Enum):
    ANYWHERE = enum.auto()  # it speaks of the server, wherever it stands
    HEADER = enum.auto()
    HEADER_OR_FUNCTION = enum.auto()
    FUNCTION = enum.auto()


class TagRule(NamedTuple):
    """Where a tag may stand, and what reads it."""

    place: Place
    handler: Handler
    repeats: bool = False  # its handler then says what counts as twice
    has_prose: bool = False  # its text may mention other tags
    contradicts: tuple[str, ...] = ()


_ANYWHERE, _HEADER, _EITHER, _FUNCTION = Place

# Tags are handled in this order, so a handler sees what those above it have drafted.
TAGS = {
    "server": TagRule(_ANYWHERE, _server_tag),
    "instructions": TagRule(_ANYWHERE, _instructions_tag, has_prose=True),
    "shared-param": TagRule(_ANYWHERE, _shared_param_tag, repeats=True, has_prose=True),
    "website": TagRule(_HEADER, _website_tag),
    "sandbox": TagRule(_EITHER, _marker_tag, repeats=True),  # guards.py and sandbox/functions.py read it
    "scope": TagRule(_EITHER, _scope_tag, repeats=True),
    "icon": TagRule(_EITHER, _icon_tag, repeats=True),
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
    "private": TagRule(_FUNCTION, _marker_tag),
    "confirm": TagRule(_FUNCTION, _confirm_tag, has_prose=True),
    "complete": TagRule(_FUNCTION, _complete_tag, repeats=True),
    "ask": TagRule(_FUNCTION, _ask_tag, repeats=True, has_prose=True),
    "background": TagRule(_FUNCTION, _background_tag),
    "approve": TagRule(_FUNCTION, _approve_tag),
    "ok-status": TagRule(_FUNCTION, _ok_status_tag, repeats=True),
    "progress": TagRule(_FUNCTION, _progress_tag),
}
KNOWN_TAGS = set(TAGS)
PARAM_TAGS = ("param", "shared-param")
SERVER_TAGS = {name for name, row in TAGS.items() if row.place is Place.ANYWHERE}
FUNCTION_TAGS = {name for name, row in TAGS.items() if row.place is Place.FUNCTION}

_RANKS = {name: rank for rank, name in enumerate(TAGS)}
_BY_LETTERS = {name.replace("-", ""): name for name in TAGS}
# These are tags of shdoc, argc, Doxygen and the like that resemble ours.
_FOREIGN_TAGS = {"return", "retval", "stdout", "stdin", "see", "set", "section", "version", "since", "source"}
_OTHER_NAMES = {
    "parameter": "param",
    "parameters": "param",
    "require": "requires",
    "environment": "env",
    "confirmation": "confirm",
    "approval": "approve",
}


def apply(tags: Iterable[Tag], draft: Draft, errors: list[Diagnostic]) -> None:
    """Fill in a draft from its tags, and add each wrong one to `errors`. Other tools' tags are left alone."""
    ordered = sorted(tags, key=lambda tag: _RANKS.get(tag.name, -1))
    names = {tag.name for tag in ordered}
    for tag in ordered:
        try:
            if tag.name in TAGS:
                _apply_one(tag, TAGS[tag.name], names, draft)
            elif meant := meant_by(tag.name):
                raise ParseError(f"@{tag.name} is not a tag", f"Write @{meant}.")
        except ParseError as error:
            errors.append(error.at(tag.where))
        except ScriptError as error:
            errors += error.diagnostics


def _apply_one(tag: Tag, rule: TagRule, names: set[str], draft: Draft) -> None:
    if rule.place is (Place.HEADER if draft.tool.function else Place.FUNCTION):
        place = "in the header" if draft.tool.function else "directly above a function"
        raise ParseError(f"@{tag.name} does nothing here", f"Put it {place}.")
    if not rule.repeats:
        draft.claim(tag)
    if "@" in tag.text and not rule.has_prose:
        # Words after a tag are a remark, but not another tag: its author believes that it does something.
        for other in filter(None, map(our_name, re.findall(r"(?<![^\s,;.])@([\w-]++)(?!/)", tag.text))):
            raise mid_line(other)
    for other in names.intersection(rule.contradicts):
        raise ParseError(f"@{tag.name} contradicts @{other}", "Keep one.")
    rule.handler(draft, tag)


def mid_line(name: str) -> ParseError:
    return ParseError(
        f"@{name} does not start its line", "Give it a line of its own, or backticks if it is only prose."
    )


def our_name(written: str) -> str | None:
    """Return the tag that a word names, in any case and with or without hyphens."""
    return _BY_LETTERS.get(written.lower().replace("-", "").replace("_", ""))


@lru_cache(1024)
def meant_by(written: str) -> str | None:
    """Return the tag that a word names, or that it is a near miss for."""
    word = written.lower()
    if word in _FOREIGN_TAGS:
        return None
    same_letters = (name for name in TAGS if sorted(name) == sorted(word))
    return our_name(word) or _OTHER_NAMES.get(word) or next(same_letters, None) or text.nearest(word, TAGS, 0.79)
