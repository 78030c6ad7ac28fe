"""Finds a script's `@sandbox` before it is sourced, and refuses one that would be missed.

Gives each entry the scopes that its `@scope` tags ask for, and refuses a tag that would guard nothing.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ParseError, ScriptError
from mcpsh.config import kinds
from mcpsh.script import legacy, reader, tags
from mcpsh.script.scanner import Block, SourceFile, defined_on
from mcpsh.script.specs import ScriptSpec, ToolSpec
from mcpsh.script.tags import Tag

_KEY = r":?\s+(?:(?:read|write|net)=|unix\s*$)"
# Prose may mention the word. It is meant as a tag if it opens a comment, has a key, or stands alone after a sentence.
_MEANT = re.compile(
    rf"""(?<!\S)\#+[\s!*-]* (?: @([\w-]+) | @\s+([\w-]+)\s*$ | (?:@\s+)?([\w-]+)(?={_KEY}) )
       | (?<![^\s,;.])@([\w-]+)(?={_KEY})
       | (?<=[.;]\s)@([\w-]+)\s*$""",
    re.VERBOSE,
)
_MAY_HAVE_ONE = re.compile(rb"#.*(?:sand|box)", re.IGNORECASE)
_FIX = "Write @sandbox at the start of a line in the entry script's first comment, with a blank line after that."


def sandbox_tags(entry: SourceFile) -> list[Tag]:
    """Raises ScriptError."""
    tags = [tag for block in entry.header_blocks for tag in block.tags if tag.name == "sandbox"]
    refuse_stray_sandbox(entry, {tag.where.line for tag in tags})
    # The load checks sourced files too, but it runs them, and cannot see one that holds only comments.
    for file in {*legacy.plainly_sourced(entry), *(entry.path.parent / name for name in entry.sourced_names())}:
        with suppress(OSError):
            if file.is_file() and not file.samefile(entry.path) and _MAY_HAVE_ONE.search(content := file.read_bytes()):
                refuse_stray_sandbox(SourceFile(file, text.decode(content)))
    return tags


def refuse_stray_sandbox(source: SourceFile, honoured: Collection[int] = ()) -> None:
    for number, line in enumerate(source.lines, 1):
        if "#" in line and number not in honoured:
            words = (word for found in _MEANT.findall(line[line.index("#") - (line[0] != "#") :]) for word in found)
            if (word := next(filter(_is_near, words), None)) and _has_a_comment(source, number):
                cause = "this @sandbox would not be applied" if word == "sandbox" else f"@{word} is not a tag"
                fix = f"{_FIX} If it is only prose, put it in backticks."
                raise ScriptError(Diagnostic(Location(source.path, number), cause, fix))


def _is_near(word: str) -> bool:
    return len(set(word.lower()) & set("sandbox")) >= 6 and bool(text.nearest(word, ["sandbox"], 0.7))


def _has_a_comment(source: SourceFile, number: int) -> bool:
    """It could be a line of a string. Only a script that is about to be refused pays for the parser."""
    from mcpsh.script import syntax

    tree = syntax.parse("\n".join(source.lines))
    is_unclear = any(True for _ in syntax.find(tree, "ERROR")) and number not in source.quoted
    return is_unclear or number in map(syntax.line_of, syntax.find(tree, "comment"))


_IN_PROSE = re.compile(r"""(?<![^\s,;.])@scopes?:?[ \t]+["']?\w""", re.IGNORECASE)  # but not npm's @scope/name
# What no comment block holds as a tag: one after code, one with a gap after its @, and one with brackets.
_UNREAD = re.compile(
    r"""^\s*+[^#].*\s\#++\s*@scopes?(?::?\s+["']?\w|[=:(\[])
       | ^\s*+\#++\s*@(?:\s+scopes?:?\s+\w|scopes?[(\["'])""",
    re.IGNORECASE | re.VERBOSE,
)
_PLACES = "Put it in the header, or directly above a tool, a prompt, a resource or a completer."


def with_scopes(spec: ScriptSpec, sources: Mapping[Path, SourceFile], functions: Mapping[str, Location]) -> ScriptSpec:
    """A caller needs those of the script's header, of the header of the function's file, and of the function."""
    if unread := [diagnostic for source in sources.values() for diagnostic in _unread(source)]:
        spec = spec._replace(errors=(*spec.errors, *unread))
    if not any(map(_mentions_one, _blocks(sources, functions))):
        return spec
    if spec.is_legacy:
        fix = "Port it with `mcpsh migrate`, and tag the new script."
        return spec._replace(errors=(*spec.errors, *_strays(sources.values(), set(), fix)))
    reader = _ScopeReader(sources, functions)
    common = reader.of_header(next(iter(sources)))

    def guarded(entry: ToolSpec) -> ToolSpec:
        scopes = common | reader.of_function(entry.function)
        completers = {name: tuple(sorted(scopes | reader.of_function(each))) for name, each in entry.completers.items()}
        return entry._replace(scopes=tuple(sorted(scopes)), completer_scopes=completers)

    tools, prompts, resources = (
        {key: guarded(entry) for key, entry in table.items()} for table in (spec.tools, spec.prompts, spec.resources)
    )
    diagnostics = {*spec.errors, *reader.diagnostics, *_strays(sources.values(), reader.seen, _PLACES)}
    return spec._replace(
        header=spec.header._replace(scopes=tuple(sorted(common))),
        tools=tools,
        prompts=prompts,
        resources=resources,
        scopes=tuple(sorted(reader.named)),
        errors=tuple(sorted(diagnostics)),
    )


class _ScopeReader:
    def __init__(self, sources: Mapping[Path, SourceFile], functions: Mapping[str, Location]) -> None:
        self._sources = sources
        self._blocks = {name: (where, block) for name, where, block in reader.function_blocks(sources, functions)}
        self.seen: set[Location] = set()
        self.named: set[str] = set()
        self.diagnostics: list[Diagnostic] = []

    def of_header(self, file: Path) -> set[str]:
        return {scope for block in self._sources[file].header_blocks for scope in self._of_block(file, block)}

    def of_function(self, function: str) -> set[str]:
        where, block = self._blocks.get(function, (None, None))
        if not where:
            return set()
        if block and _may_be_a_header(self._sources[where.file], block, where.line):
            cause = f"the @scope here could be that of {function}, or of the whole script"
            fix = f"Remove the blank line below it, or give {function} a comment of its own."
            self.diagnostics.append(Diagnostic(Location(where.file, block.first), cause, fix))
        return self.of_header(where.file) | (self._of_block(where.file, block) if block else set())

    def _of_block(self, file: Path, block: Block) -> set[str]:
        scopes: set[str] = set()
        if _IN_PROSE.search(block.description):
            self.diagnostics.append(tags.mid_line("scope").at(Location(file, block.first)))
        for tag in block.tags:
            self.seen.add(tag.where)
            try:
                if tags.misspelt(tag) == "scope":
                    raise ParseError(f"@{tag.name} is not a tag", "Write @scope.")
                if _IN_PROSE.search(tag.text):
                    raise tags.mid_line("scope")
                if tag.name == "scope":
                    scopes.update(kinds.parse_scopes(tag.before_remark))
            except ParseError as parse_error:
                self.diagnostics.append(parse_error.at(tag.where))
        self.named |= scopes
        return scopes


def _blocks(sources: Mapping[Path, SourceFile], functions: Mapping[str, Location]) -> Iterator[Block]:
    yield from (block for source in sources.values() for block in source.blocks)
    if any(source.quoted for source in sources.values()):  # a function may stand in what we took for a here-document
        yield from (block for _, _, block in reader.function_blocks(sources, functions) if block)


def _may_be_a_header(source: SourceFile, block: Block, function_line: int) -> bool:
    """As after a licence. To take it for the first function's would leave the others open."""
    if not block.has_any({"scope"}) or block.has_any(tags.FUNCTION_TAGS) or source.lines[block.last].strip():
        return False
    return not any(defined_on(line) for number, line in source.code if number < function_line)


def _unread(source: SourceFile) -> Iterator[Diagnostic]:
    if found := [number for number, line in enumerate(source.lines, 1) if "@" in line and _UNREAD.search(line)]:
        from mcpsh.script import syntax  # only a script that is about to be refused pays for the parser

        comments = syntax.find(syntax.parse("\n".join(source.lines)), "comment")
        fix = "Write it like `# @scope db:write`, on a line of its own above the function. Put prose in backticks."
        for number in sorted(set(found).intersection(map(syntax.line_of, comments))):
            yield Diagnostic(Location(source.path, number), "this @scope would not be read", fix)


def _mentions_one(block: Block) -> bool:
    is_tagged = any("scope" in (tag.name, tags.misspelt(tag)) or _IN_PROSE.search(tag.text) for tag in block.tags)
    return is_tagged or bool(_IN_PROSE.search(block.description))


def _strays(sources: Iterable[SourceFile], seen: set[Location], fix: str) -> Iterator[Diagnostic]:
    for source in sources:
        for block in source.blocks:
            unseen = [tag for tag in block.tags if tag.where not in seen and "scope" in (tag.name, tags.misspelt(tag))]
            if unseen and not block.has_any({"private"}) and reader.is_in_force(source, block):
                yield Diagnostic(unseen[0].where, f"this @{unseen[0].name} would guard nothing", fix)
