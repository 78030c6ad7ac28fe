"""What a script offers: a `ToolSpec` for each served function, in a `ScriptSpec`. Neither changes after the load."""

import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

from mcpsh.base.errors import Diagnostic, Location, ParseError
from mcpsh.base.jsontext import Json
from mcpsh.config.settings import Limits, StatedLimits
from mcpsh.schema.params import Param
from mcpsh.schema.patterns import MatchTimeout
from mcpsh.schema.validation import Schema

_VARIABLE = r"\{(\+?)([A-Za-z_][A-Za-z0-9_]*)\}"
_STOPS = {"": "/?#", "+": "\n"}  # what each kind of variable cannot hold
_CPU_SECONDS = 0.02
ANY_OBJECT: Json = {"type": "object", "properties": {}}
KINDS = ("tool", "prompt", "resource")
PLACEHOLDER = "placeholder-that-the-proxy-replaces"  # what a shell has for a `to=` secret
LISTS = ("tools", "prompts", "resources")


class RequiredProgram(NamedTuple):
    """A program that `@requires` names."""

    name: str
    where: Location


class Route(NamedTuple):
    """Where `to=` sends a secret, and how. With no header and no user, it is a bearer token."""

    address: str  # HOST or HOST:PORT
    header: str | None = None
    user: str | None = None  # for Basic authentication

    @property
    def host(self) -> str:
        return self.address.partition(":")[0]


Injection = tuple[Route, str]  # with the secret's value


class Env(NamedTuple):
    """A setting that `@env` declares."""

    name: str
    required: bool
    default: str | None
    secret: bool
    description: str
    where: Location
    command: str | None = None  # `from=`
    ttl: float = 300.0
    routes: tuple[Route, ...] = ()

    @property
    def may_be_secret(self) -> bool:
        return self.secret or sounds_secret(self.name)


def sounds_secret(name: str) -> bool:
    return bool(re.search(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)KEY($|_)", name))


class ToolSpec(NamedTuple):
    """A function that is served: a tool, a prompt or a resource."""

    name: str
    function: str
    where: Location
    description: str
    input: Schema
    kind: str = "tool"
    params: tuple[Param, ...] = ()  # those that are bound to variables
    output: Schema | None = None
    title: str | None = None
    annotations: Mapping[str, bool | str] = {}
    limits: StatedLimits = StatedLimits()
    file_limits: StatedLimits = StatedLimits()  # from the header of the sourced file that defines it
    env: tuple[Env, ...] = ()  # these two include that header's
    requires: tuple[RequiredProgram, ...] = ()
    confirm: str | None = None
    completers: Mapping[str, str] = {}  # a function for each parameter that has one
    scopes: tuple[str, ...] = ()  # a caller needs them all, and they include its headers'
    completer_scopes: Mapping[str, tuple[str, ...]] = {}  # by parameter, with its own
    uri: "UriTemplate | None" = None
    mime_type: str | None = None
    ok_statuses: tuple[int, ...] = (0,)
    reports_lines: bool = False  # as progress
    icons: tuple[Json, ...] = ()
    background: Literal["optional", "required"] | None = None  # whether its client must take a task
    approval_scope: str | None = None  # another caller who has it must approve each call
    job_wait: float | None = None  # how long its call waits before it gives a handle, in place of --job-wait
    asks: tuple[tuple[str, ...], ...] = ()  # the words of each `@ask`, as `mcp_ask` would be given them
    # Our own bash, evaluated in place of the call. It finds that in $__mcpsh_wrapped and $__mcpsh_wrapped_argument.
    wrapper: str | None = None

    @property
    def key(self) -> str:
        """The name or the URI by which a client asks for it."""
        return self.uri.text if self.uri else self.name

    def schema_warnings(self) -> list[Diagnostic]:
        """Return a warning for each part of its schemas that clients are not shown."""
        errors = self.input.withheld_patterns() + ([] if self.params else self.input.ignored_headers())
        return [each.at(self.where) for each in errors + (self.output.withheld_patterns() if self.output else [])]

    @property
    def has_secret_params(self) -> bool:
        return any(param.is_secret for param in self.params)

    @property
    def is_read_only(self) -> bool:
        return self.annotations.get("readOnlyHint") is True

    @property
    def is_idempotent(self) -> bool:
        return self.is_read_only or self.annotations.get("idempotentHint") is True


class Header(NamedTuple):
    """What holds for a whole script."""

    name: str
    version: str = "0.0.0"
    instructions: str | None = None
    limits: StatedLimits = StatedLimits()
    env: tuple[Env, ...] = ()
    requires: tuple[RequiredProgram, ...] = ()
    title: str | None = None
    website: str | None = None
    icons: tuple[Json, ...] = ()
    scopes: tuple[str, ...] = ()


class ScriptSpec(NamedTuple):
    """Everything that one script offers."""

    header: Header
    tools: Mapping[str, ToolSpec]
    prompts: Mapping[str, ToolSpec]
    resources: Mapping[str, ToolSpec]  # by URI or template
    files: tuple[Path, ...]  # those that it was made from, the entry script first
    defaults: Limits = Limits()
    ttl_ms: int = 60_000
    cache_scope: str = "private"
    errors: tuple[Diagnostic, ...] = ()  # wrong tags: with any, the spec is fit only for `check`
    left_out: tuple[Diagnostic, ...] = ()  # the entries of a legacy list that cannot be served
    warnings: tuple[Diagnostic, ...] = ()
    is_legacy: bool = False
    scopes: tuple[str, ...] = ()  # all that its tags name
    locate: Callable[[Location], Location] = lambda where: where  # from a line of the script to the user's own

    @property
    def entries(self) -> list[ToolSpec]:
        return [*self.tools.values(), *self.prompts.values(), *self.resources.values()]

    @property
    def env(self) -> list[Env]:
        return list(dict.fromkeys([*self.header.env, *(env for tool in self.entries for env in tool.env)]))

    @property
    def requires(self) -> list[str]:
        return [program.name for tool in self.entries for program in self.requires_of(tool)]

    def of_kind(self, kind: str) -> Mapping[str, ToolSpec]:
        return {"tool": self.tools, "prompt": self.prompts, "resource": self.resources}[kind]

    def without_names_of(self, other: "ScriptSpec") -> "ScriptSpec":
        def rest(kind: str) -> dict[str, ToolSpec]:
            return {key: tool for key, tool in self.of_kind(kind).items() if key not in other.of_kind(kind)}

        return self._replace(tools=rest("tool"), prompts=rest("prompt"), resources=rest("resource"))

    def tagged_limits(self, tool: ToolSpec) -> StatedLimits:
        """Return the limits that tags state. The function's count first, then its file's, then the script's."""
        places = zip(tool.limits, tool.file_limits, self.header.limits, strict=True)
        return StatedLimits._make(own or of_file or of_script for own, of_file, of_script in places)

    def env_of(self, tool: ToolSpec) -> tuple[Env, ...]:
        return self.header.env + tool.env

    def requires_of(self, tool: ToolSpec) -> tuple[RequiredProgram, ...]:
        return self.header.requires + tool.requires


class UriTemplate:
    """A resource's URI, with the part of RFC 6570 that can be matched in one way only: {name} and {+name}."""

    def __init__(self, text: str) -> None:
        if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*:", text):
            raise ParseError(f"{text!r} is not a URI", "Start it with a scheme, as in notes://index.")
        if re.search("[{}]", re.sub(_VARIABLE, "", text)):
            raise ParseError(
                f"{text} has an expression that cannot be matched", "Use {name}, or {+name} to allow slashes."
            )
        self.text = text
        self.variables = [name for _, name in re.findall(_VARIABLE, text)]
        if len(set(self.variables)) < len(self.variables):
            raise ParseError(f"{text} uses a variable twice", "Give each its own name.")
        parts = re.split(_VARIABLE, text)
        self._prefix, *self._literals = parts[::3]  # a literal follows each variable
        self._stops = [_STOPS[plus] for plus in parts[1::3]]

    def match(self, uri: str) -> dict[str, str] | None:
        """Return the variables of a URI, or None if it does not match. Earlier ones take as much as they can.

        Each variable's end starts as far right as it could be, and only moves left, so nothing is tried twice.
        Raises MatchTimeout.
        """
        if not self.variables:
            return {} if uri == self.text else None
        if not (uri.startswith(self._prefix) and uri.endswith(self._literals[-1])):
            return None
        ends = [len(uri) - len(self._literals[-1])] * len(self.variables)
        deadline = time.thread_time() + _CPU_SECONDS
        while spans := self._spans(uri, ends):
            ends = [_first_of(stops, uri, *span) for stops, span in zip(self._stops, spans, strict=True)]
            if ends == [end for _, end in spans]:
                return {name: unquote(uri[slice(*span)]) for name, span in zip(self.variables, spans, strict=True)}
            if ends[-1] != spans[-1][1]:
                break
            if time.thread_time() > deadline:
                raise MatchTimeout(self.text, uri)
        return None

    def _spans(self, uri: str, latest_ends: list[int]) -> list[tuple[int, int]]:
        """Return the variables' spans with each literal as far right as is allowed, or [] if they do not fit."""
        spans = []
        end = latest_ends[-1]
        for literal, latest in zip(reversed(self._literals[:-1]), reversed(latest_ends[:-1]), strict=True):
            found = uri.rfind(literal, 0, min(latest + len(literal), end - 1)) if end > 0 else -1
            spans.append((found + len(literal), end))
            end = found
        return [(len(self._prefix), end), *reversed(spans)] if end > len(self._prefix) else []


def _first_of(characters: str, uri: str, start: int, end: int) -> int:
    for character in characters:
        if (found := uri.find(character, start, end)) >= 0:
            end = found
    return end
