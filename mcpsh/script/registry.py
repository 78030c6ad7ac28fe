"""The `Registry` of all that a server offers, and the built-in tools that mcpsh may add to it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.schema import params
from mcpsh.schema.patterns import MatchTimeout
from mcpsh.schema.validation import Schema
from mcpsh.script.specs import KINDS, ScriptSpec, ToolSpec

_USE_A_PREFIX = (
    "Rename one. Or list the scripts in a .toml file, give one a prefix, and name that file in their place: "
    'scripts = [{ path = "FIRST" }, { path = "SECOND", prefix = "other_" }]'
)
_FIXES = {
    "tool": _USE_A_PREFIX,
    "prompt": _USE_A_PREFIX,
    "resource": "Give one of them another URI. A prefix does not change URIs.",
}
_READS = {"readOnlyHint": True, "idempotentHint": True, "openWorldHint": False}


def _tool(name: str, title: str, description: str, hints: dict[str, bool], *tags: str) -> ToolSpec:
    bound = tuple(map(params.parse, tags))
    schema = Schema({**params.object_schema(bound), "additionalProperties": False})
    return ToolSpec(
        name, name, Location(Path(__file__)), description, schema, params=bound, title=title, annotations=hints
    )


READ_TOOL = _tool(
    "mcpsh_read",
    "Read more of a result",
    "Read more of a long result that was cut. Take the arguments from the marker in that result.",
    _READS,
    "id string The id in the marker",
    "offset integer default=0 min=0 The byte to start at, as a marker gives it",
    "pattern? string max=500 A regular expression: give only the lines that match, from the offset on",
)
WAIT_TOOL = _tool(
    "mcpsh_wait",
    "Wait for a job",
    "Wait for a background job. Gives its result once it has ended, and until then its new output.",
    _READS,
    "id string The job's id",
    "offset integer default=0 min=0 How much of its output you have read, as the last answer gave it",
    "seconds? number min=0 The longest to wait. Leave it out to wait as long as is safe",
)
CANCEL_TOOL = _tool(
    "mcpsh_cancel",
    "Cancel a job",
    "Stop a background job. What it has already done stays done.",
    {"destructiveHint": True, "idempotentHint": True, "openWorldHint": False},
    "id string The job's id",
)
JOBS_TOOL = _tool("mcpsh_jobs", "List jobs", "List your latest background jobs: id, tool, start and state.", _READS)
APPROVE_TOOL = _tool(
    "mcpsh_approve",
    "Approve or deny a call",
    "Ask the user to approve or deny another caller's request, which mcpsh_jobs lists. The user decides, and not you.",
    {"destructiveHint": True, "openWorldHint": False},
    "id string The request's id",
)
JOB_TOOLS = {tool.name: tool for tool in (WAIT_TOOL, CANCEL_TOOL, JOBS_TOOL)}
BUILTIN_NAMES = {READ_TOOL.name, APPROVE_TOOL.name, *JOB_TOOLS}


class NameClash(ScriptError):
    """Two scripts offer one name."""


class Registry:
    """The tools, prompts and resources of all the scripts of a server. It never changes; a reload makes a new one."""

    def __init__(self, specs: Sequence[ScriptSpec], identity: Mapping[str, str]) -> None:
        """Join the scripts' specs. `identity` wins over what the scripts say of the server. Raises NameClash."""
        self.specs = specs
        headers = [spec.header for spec in specs]
        alone = headers[0] if len(headers) == 1 else None
        self.name = identity.get("name") or "-".join(dict.fromkeys(header.name for header in headers))
        self.version = identity.get("version") or (alone.version if alone else "0.0.0")
        self.name_and_version = {"name": self.name, "version": self.version}
        self.title = identity.get("title") or (alone.title if alone else None)
        self.website = identity.get("website") or (alone.website if alone else None)
        self.icons = alone.icons if alone else ()
        self._headers, self._instructions = headers, identity.get("instructions")
        self.ttl_ms = min(spec.ttl_ms for spec in specs)
        self.cache_scope = "public" if all(each.cache_scope == "public" for each in specs) else "private"
        self.lists: dict[str, dict[str, ToolSpec]] = {f"{kind}s": {} for kind in KINDS}
        self.tools, self.prompts, self.resources = self.lists.values()
        self._origins: dict[tuple[str, str], int] = {}
        clashes = []
        for number, spec in enumerate(specs):
            for entry in spec.entries:
                earlier = self.lists[f"{entry.kind}s"].setdefault(entry.key, entry)
                if (first := self._origins.setdefault((entry.kind, entry.key), number)) != number:
                    cause = f"the {entry.kind} {entry.key} is already served from {specs[first].locate(earlier.where)}"
                    twice = "Name its script once, or give each copy a prefix in a .toml file."
                    is_a_copy = earlier.where == entry.where and entry.kind != "resource"
                    fix = twice if is_a_copy else _FIXES[entry.kind]
                    clashes.append(Diagnostic(spec.locate(entry.where), cause, fix))
        self.background = [tool for tool in self.tools.values() if tool.background]
        self.approval_scopes = sorted({tool.approval_scope for tool in self.background if tool.approval_scope})
        ours = {*JOB_TOOLS, *[APPROVE_TOOL.name] * bool(self.approval_scopes)}
        for name in ours & self.tools.keys() if self.background else ():
            cause = f"{name} is the name of mcpsh's own tool, which a server with a @background tool needs"
            where = specs[self._origins["tool", name]].locate(self.tools[name].where)
            clashes.append(Diagnostic(where, cause, "Rename it."))
        if clashes:
            raise NameClash(*clashes)

    def find(self, kind: str, key: str) -> ToolSpec | None:
        return self.lists[f"{kind}s"].get(key)

    def instructions_for(self, has_scopes: Callable[[Sequence[str]], bool]) -> str | None:
        """Return the instructions of the scripts that a caller may use."""
        if self._instructions is not None:
            return self._instructions or None
        shown = [each for each in self._headers if each.instructions and has_scopes(each.scopes)]
        advice = (f"{each.name}: " * (len(self._headers) > 1) + str(each.instructions) for each in shown)
        return "\n".join(dict.fromkeys(advice)) or None

    def scopes_of(self, kind: str, name: str) -> tuple[str, ...] | None:
        """Return the scopes that a call of this kind and name needs, or None if nothing here has that name."""
        if kind == "tool":
            return self.tools[name].scopes if name in self.tools else () if name in BUILTIN_NAMES else None
        tables = [self.prompts, self.resources] if kind == "completion" else [self.lists[f"{kind}s"]]
        return next((entry.scopes for table in tables for entry in table.values() if entry.name == name), None)

    def scopes_for_uri(self, uri: str) -> tuple[str, ...]:
        """Return the scopes of the resource that a read of this URI would reach."""
        try:
            found = self.resource_at(uri)
        except MatchTimeout:
            return tuple(scope for resource in self.resources.values() for scope in resource.scopes)
        return found[0].scopes if found else ()

    def origin_of(self, entry: ToolSpec) -> int:
        """Return the index of the script that offers it."""
        return self._origins[entry.kind, entry.key]

    def resource_at(self, uri: str) -> tuple[ToolSpec, dict[str, str]] | None:
        """Return the resource at a URI, and its arguments. Raises MatchTimeout.

        A fixed URI wins over a template, and an earlier template over a later one.
        """
        for entry in sorted(self.resources.values(), key=lambda entry: bool(entry.params)):
            if entry.uri and (arguments := entry.uri.match(uri)) is not None:
                return entry, arguments
        return None

    def changed_since(self, old: "Registry") -> list[str]:
        """Return the names of the lists in which a client would see a difference."""
        return [
            name
            for name, entries in self.lists.items()
            if list(map(_as_listed, entries.values())) != list(map(_as_listed, old.lists[name].values()))
        ]


def _as_listed(entry: ToolSpec) -> tuple[object, ...]:
    schemas = entry.input.written, entry.output and entry.output.written
    words = entry.key, entry.name, entry.title, entry.description
    return words, entry.annotations, entry.mime_type, entry.icons, entry.background, entry.scopes, schemas
