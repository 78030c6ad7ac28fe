"""The catalogue of an ordinary script: its `tool_*` functions, and those tagged as prompts or resources."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mcpsh.base.errors import Diagnostic, Location
from mcpsh.schema import params
from mcpsh.schema.validation import Schema
from mcpsh.script import tags
from mcpsh.script.scanner import Block, SourceFile, defined_on
from mcpsh.script.specs import ANY_OBJECT, KINDS, Env, Header, RequiredProgram, ScriptSpec, ToolSpec
from mcpsh.script.tags import GUARD_TAGS, SERVER_TAGS, Draft, Taken

_VERSION = re.compile(r"(?<!\S)(?:[<>=]|v?\d+(?:\.\w+)*\+?(?!\S))")


def read_header(entry: SourceFile, others: Collection[SourceFile] = ()) -> ScriptSpec:
    """A catalogue with only the header, its problems and its files."""
    found = [tag for block in entry.blocks for tag in block.tags if entry.is_header(block) or tag.name in SERVER_TAGS]
    for source in others:  # a sourced file may name the server only if the entry script does not
        missing = SERVER_TAGS - {tag.name for tag in found}
        found += [tag for block in source.blocks for tag in block.tags if tag.name in missing]
    draft, errors, warnings = Draft.of_header(entry.path), list[Diagnostic](), list[Diagnostic]()
    for title in [tag for tag in found if tag.name == "title"][1:]:  # a script's opening prose may have several
        found.remove(title)
        warnings.append(Diagnostic(title.where, "the server already has a @title", "Keep one."))
    tags.apply(found, draft, errors, warnings)
    return ScriptSpec(_header(draft), {}, {}, {}, tuple(draft.files), errors=tuple(errors), warnings=tuple(warnings))


def _header(draft: Draft) -> Header:
    said, name = draft.entry, draft.file.stem
    header = Header(name, limits=said.limits, env=said.env, requires=said.requires, title=said.title, icons=said.icons)
    return header._replace(**draft.server)


def settings_anywhere(source: SourceFile) -> Iterator[Env]:
    return (env for said in _each_alone(source, "env") for env in said.env)


def programs_anywhere(source: SourceFile) -> Iterator[RequiredProgram]:
    return (program for said in _each_alone(source, "requires") for program in said.requires)


def _each_alone(source: SourceFile, name: str) -> Iterator[ToolSpec]:
    for tag in (tag for block in source.blocks for tag in block.tags if tag.name == name):
        draft = Draft.of_header(source.path)
        tags.apply([tag], draft, [], [])
        yield draft.entry


def function_blocks(
    sources: Mapping[Path, SourceFile], functions: Mapping[str, Location]
) -> Iterator[tuple[str, Location, Block | None]]:
    """Each function that the script's own files define, where its definition starts, and its comments."""
    entry_script = next(iter(sources.values()))
    for function, (file, hint) in functions.items():
        if source := sources.get(file):
            line = source.definition_line(function, hint)
            block = source.block_above(line) if line else None
            if block and source.is_header(block):  # that of a sourced file still describes its first function
                block = None if source is entry_script else block._replace(tags=[])
            yield function, Location(file, line or hint), block


def read_spec(
    sources: Mapping[Path, SourceFile], functions: Mapping[str, Location], variables: Collection[str], prefix: str = ""
) -> ScriptSpec:
    """`sources` starts with the entry script. `variables` are the script's own globals."""
    entry_script, *others = sources.values()
    start = read_header(entry_script, others)
    header, diagnostics, warnings = start.header, list(start.errors), list(start.warnings)
    file_headers = {entry_script.path: Header("")}
    tables: dict[str, dict[str, ToolSpec]] = {kind: {} for kind in KINDS}
    files = [*sources, *start.files]
    for function, where, block in function_blocks(sources, functions):
        if not (kind := _kind_of(function, block)):
            continue
        if where.file not in file_headers:
            file_headers[where.file] = _sourced_header(sources[where.file], diagnostics, warnings)
        of_file = _less_parameters(file_headers[where.file], block, warnings)
        name = prefix + function.removeprefix(f"{kind}_")
        draft = Draft(
            ToolSpec(name, function, where, block.description if block else "", Schema(ANY_OBJECT), kind),
            Taken(variables, functions),
            [env.name for env in (*header.env, *of_file.env)],
        )
        if block:
            tags.apply((tag for tag in block.tags if tag.name not in SERVER_TAGS), draft, diagnostics, warnings)
            if guard := tags.tag_within(block.description, GUARD_TAGS):
                diagnostics.append(tags.mid_line(guard).at(Location(where.file, block.first)))
        entry = _finished(draft, of_file)
        earlier = tables[kind].setdefault(entry.key, entry)
        if earlier is not entry:
            diagnostics.append(Diagnostic(where, f"{entry.key} is already served from {earlier.where}", "Rename one."))
        files += draft.files
    for file in {entry.where.file for table in tables.values() for entry in table.values()}:
        diagnostics += _stray_guards(sources[file])
    return ScriptSpec(
        header,
        tables["tool"],
        tables["prompt"],
        tables["resource"],
        tuple(files),
        errors=tuple(sorted(set(diagnostics))),
        warnings=tuple(warnings),
    )


def _kind_of(function: str, block: Block | None) -> str | None:
    names = {tag.name for tag in block.tags} if block else set()
    if "private" in names:
        return None
    is_tool = function.startswith("tool_") and function != "tool_"
    return "resource" if "resource" in names else "prompt" if "prompt" in names else "tool" if is_tool else None


def _sourced_header(source: SourceFile, diagnostics: list[Diagnostic], warnings: list[Diagnostic]) -> Header:
    """A library's opening comment may follow another tool's rules, so only above a function does it stop the load."""
    found = [tag for block in source.header_blocks for tag in block.tags if tag.name not in SERVER_TAGS]
    for tag in [tag for tag in found if tag.name == "requires" and _VERSION.search(tag.text)]:
        found.remove(tag)
        warnings.append(Diagnostic(tag.where, "this @requires is prose, and is ignored", "Name only the programs."))
    draft = Draft.of_header(source.path)
    tags.apply(
        found, draft, diagnostics if any(map(source.is_above_a_function, source.header_blocks)) else warnings, warnings
    )
    return _header(draft)


def _less_parameters(of_file: Header, block: Block | None, warnings: list[Diagnostic]) -> Header:
    """A function's parameter wins over a setting in the header of its sourced file."""
    for tag in (tag for tag in block.tags if tag.name == "param") if block and of_file.env else ():
        name = re.split(r"[?\s]", tag.text)[0]
        if any(env.name == name for env in of_file.env):
            of_file = of_file._replace(env=tuple(env for env in of_file.env if env.name != name))
            cause = f"the parameter {name} hides the @env setting of this file's header"
            warnings.append(Diagnostic(tag.where, cause, "Rename one of them."))
    return of_file


def _finished(draft: Draft, of_file: Header) -> ToolSpec:
    entry, bound = draft.entry, tuple(draft.params.values())
    generated = {**params.object_schema(bound), "additionalProperties": False}
    return entry._replace(
        params=bound,
        input=Schema(generated, checks_formats=True) if bound else entry.input,
        output=Schema(draft.returns.finished(), checks_formats=True) if draft.returns else entry.output,
        file_limits=of_file.limits,
        env=of_file.env + entry.env,
        requires=of_file.requires + entry.requires,
    )


def _stray_guards(source: SourceFile) -> Iterator[Diagnostic]:
    """Guards fail closed: one that belongs to no function was meant for a function that is now served without it."""
    for block in (block for block in source.blocks if block.has_any(GUARD_TAGS)):
        if not source.is_above_a_function(block) and is_in_force(source, block):
            tag = next(tag for tag in block.tags if tag.name in GUARD_TAGS)
            fix = "Move it into the comment block directly above the line that starts the function."
            yield Diagnostic(tag.where, f"this @{tag.name} belongs to no function", fix)


def is_in_force(source: SourceFile, block: Block) -> bool:
    """Whether it is a real comment, and not that of a function which is commented out, or a line of a long string."""
    if any(map(defined_on, block.description.split("\n"))):
        return False
    from mcpsh.script import syntax  # only a script that is about to be refused pays for the parser

    return block.first in map(syntax.line_of, syntax.find(syntax.parse("\n".join(source.lines)), "comment"))
