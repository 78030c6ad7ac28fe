"""Reads the `ScriptSpec` of an ordinary script: its `tool_*` functions, and those tagged as prompts or resources."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.schema import params
from mcpsh.schema.validation import Schema
from mcpsh.script import guards, tags
from mcpsh.script.scanner import Block, SourceFile, defined_on
from mcpsh.script.specs import ANY_OBJECT, KINDS, Env, Header, RequiredProgram, ScriptSpec, ToolSpec
from mcpsh.script.tags import FUNCTION_TAGS, SERVER_TAGS, Draft, Tag, TakenNames

_USE_A_FILE = "Source it from a file that stays in place, and not from a pipe or a here-document."


def read_spec(
    sources: Mapping[Path, SourceFile],
    functions: Mapping[str, Location],
    variables: Collection[str],
    prefix: str = "",
    evaluated: Collection[str] = (),
) -> ScriptSpec:
    """Return what a script offers, with any wrong tags in its `errors`.

    `sources` starts with the entry script. `functions` and `variables` are those that the script has defined.
    `evaluated` are the texts with tags that it passed to a command, such as `eval`.
    """
    return _ScriptReader(sources, functions, variables).read(prefix, evaluated)


def read_header(script: SourceFile) -> Header:
    """Return an entry script's header as far as its tags are right, before the script is sourced."""
    return _header(_header_draft(script, (), []))


def with_required_settings(spec: ScriptSpec, names: Iterable[str], file: Path | None) -> ScriptSpec:
    """Return a spec whose every call also needs these variables, which the config `file` refers to."""
    needed = (Env(name, True, None, False, "", Location(file or spec.files[0])) for name in names)
    return spec._replace(header=spec.header._replace(env=(*spec.header.env, *needed)))


def settings_anywhere(source: SourceFile) -> Iterator[Env]:
    return (env for said in _each_alone(source, "env") for env in said.env)


def routed_settings(source: SourceFile) -> list[Env]:
    """Return the settings with `to=`. Raises ScriptError for a wrong one, whose value would reach the shell."""
    found, errors = [], list[Diagnostic]()
    for tag in (tag for block in source.blocks_with("env") for tag in block.tags):
        if tag.name == "env" and "to=" in tag.text.lower():
            tags.apply([tag], draft := Draft.of_header(source.path), errors)
            found += [env for env in draft.tool.env if env.routes]
    if errors:
        raise ScriptError(*errors)
    return found


def programs_anywhere(source: SourceFile) -> Iterator[RequiredProgram]:
    return (program for said in _each_alone(source, "requires") for program in said.requires)


def function_blocks(
    sources: Mapping[Path, SourceFile], functions: Mapping[str, Location]
) -> Iterator[tuple[str, Location, Block | None]]:
    """Yield each function that the script's own files define, where its definition starts, and its comments."""
    entry_script = next(iter(sources.values()))
    for function, (file, hint) in functions.items():
        if source := sources.get(file):
            line = source.definition_line(function, hint)
            block = source.block_above(line) if line else None
            if block and source.is_header(block):  # that of a sourced file still describes its first function
                block = None if source is entry_script else block._replace(tags=[])
            yield function, Location(file, line or hint), block


class _ScriptReader:
    """Reads one script. It goes on after a wrong tag, so that all are reported together."""

    def __init__(
        self, sources: Mapping[Path, SourceFile], functions: Mapping[str, Location], variables: Collection[str]
    ) -> None:
        self._sources = sources
        self._functions = {name: (where, block) for name, where, block in function_blocks(sources, functions)}
        # These were sourced from a pipe, a here-document or a file that is gone. An inherited function has no line.
        self._piped = [
            name for name, at in functions.items() if at.line and at.file not in sources and _kind_of(name, None)
        ]
        self._errors: list[Diagnostic] = []
        self._script, *others = sources.values()
        draft = _header_draft(self._script, others, self._errors)
        self._taken = TakenNames(variables, functions, draft.shared_params)
        self._header = _header(draft)
        self._files = [*sources, *draft.files]
        self._file_headers = {self._script.path: Header("")}
        self._served: set[str] = set()
        self._completers: set[str] = set()

    def read(self, prefix: str, evaluated: Collection[str]) -> ScriptSpec:
        tables: dict[str, dict[str, ToolSpec]] = {kind: {} for kind in KINDS}
        for function, (where, block) in self._functions.items():
            if kind := _kind_of(function, block):
                tool = self._read_function(prefix + function.removeprefix(f"{kind}_"), kind, function, where, block)
                if (earlier := tables[kind].setdefault(tool.key, tool)) is not tool:
                    cause = f"{tool.key} is already served from {earlier.where}"
                    self._errors.append(Diagnostic(where, cause, "Rename one."))
        for source in self._sources.values():
            self._errors += self._lost_guards(source)
        self._errors += self._tags_of_generated_functions(evaluated)
        served = [tool for table in tables.values() for tool in table.values()]
        scopes = {scope for tool in served for each in (tool.scopes, *tool.completer_scopes.values()) for scope in each}
        return ScriptSpec(
            self._header,
            tables["tool"],
            tables["prompt"],
            tables["resource"],
            tuple(self._files),
            errors=tuple(sorted(set(self._errors))),
            warnings=tuple(
                Diagnostic(
                    Location(self._script.path), f"{name} is not served, as its tags cannot be read", _USE_A_FILE
                )
                for name in self._piped
            ),
            scopes=tuple(sorted(scopes)),
        )

    def _read_function(self, name: str, kind: str, function: str, where: Location, block: Block | None) -> ToolSpec:
        self._served.add(function)
        of_file = self._file_header(where.file)
        blank = ToolSpec(name, function, where, block.description if block else "", Schema(ANY_OBJECT), kind)
        draft = Draft(blank, self._taken, [env.name for env in (*self._header.env, *of_file.env)])
        if block:
            tags.apply((tag for tag in block.tags if tag.name not in SERVER_TAGS), draft, self._errors)
        self._files += draft.files
        tool, bound = draft.tool, tuple(draft.params.values())
        generated = {**params.object_schema(bound), "additionalProperties": False}
        scopes = {*self._header.scopes, *of_file.scopes, *tool.scopes}
        return tool._replace(
            params=bound,
            input=Schema(generated, checks_formats=True) if bound else tool.input,
            output=Schema(draft.returns.finished(), checks_formats=True) if draft.returns else tool.output,
            file_limits=of_file.limits,
            env=of_file.env + tool.env,
            requires=of_file.requires + tool.requires,
            scopes=tuple(sorted(scopes)),
            completer_scopes={
                param: tuple(sorted(scopes.union(self._completer_scopes(completer))))
                for param, completer in tool.completers.items()
            },
        )

    def _file_header(self, file: Path) -> Header:
        """Return the header of a sourced file, which holds for the functions of that file."""
        if file not in self._file_headers:
            draft, blocks = Draft.of_header(file), self._sources[file].header_blocks
            tags.apply(
                (tag for block in blocks for tag in block.tags if tag.name not in SERVER_TAGS), draft, self._errors
            )
            self._file_headers[file] = _header(draft)
        return self._file_headers[file]

    def _completer_scopes(self, function: str) -> tuple[str, ...]:
        """Return the scopes of a completer and of its file. No other tag of theirs is read."""
        if function not in self._functions:
            return ()
        self._completers.add(function)
        where, block = self._functions[function]
        draft, blocks = Draft.of_header(where.file), [*self._sources[where.file].header_blocks, *filter(None, [block])]
        tags.apply(
            (tag for each in blocks for tag in each.tags if tags.meant_by(tag.name) == "scope"), draft, self._errors
        )
        return draft.tool.scopes

    def _tags_of_generated_functions(self, evaluated: Collection[str]) -> Iterator[Diagnostic]:
        """Yield an error for each tag that a generated function would lose."""
        places = ((name, self._functions[name][0]) for name in self._served)
        if not (
            evaluated or self._piped or any(not self._sources[at.file].defines(name, at.line) for name, at in places)
        ):
            return
        from mcpsh.script import generated  # few scripts need it

        for text in evaluated:
            yield from generated.tags_in_text(text, self._sources, self._functions, self._served | self._completers)
        for source in self._sources.values():
            yield from generated.tags_above_eval(source)
            if self._piped:
                read = [block for at, block in self._functions.values() if block and at.file == source.path]
                yield from generated.tags_in_pipes(source, [*read, *source.header_blocks])

    def _lost_guards(self, source: SourceFile) -> Iterator[Diagnostic]:
        """Yield an error for each guard of a file that guards nothing, and each tag that misses its function."""
        here = {name: each for name, each in self._functions.items() if each[0].file == source.path}
        served = [block for name, (_, block) in here.items() if block and name in self._served]
        if here.keys() & self._served:
            in_place = _tag_lines(
                [*served, *filter(source.is_above_a_function, source.blocks_with("confirm", "private", "ask"))]
            )
            in_place |= {where.line for name, (where, _) in here.items() if name not in self._served}
            for guard in (guards.CONFIRM, guards.PRIVATE, guards.ASK, guards.APPROVE):
                yield from guards.find_lost(source, guard, in_place, _lines(served))
        for name, (where, block) in here.items():
            is_meant = name in self._served or name.startswith(("prompt_", "resource_"))
            if is_meant and source.defines(name, where.line):
                yield from guards.find_unread_tags(source, where.line, block)
        scoped = {name: each for name, each in here.items() if name in self._served or name in self._completers}
        read = [block for _, block in scoped.values() if block]
        read += source.header_blocks if scoped or source is self._script else []
        in_place = _tag_lines([*read, *source.blocks_with("private")])
        yield from guards.find_lost(source, guards.SCOPE, in_place, _lines(read))
        for name, (where, block) in scoped.items():
            if block and _may_be_a_header(source, block, where.line):
                cause = f"the @scope here could be that of {name}, or of the whole script"
                fix = f"Remove the blank line below it, or give {name} a comment of its own."
                yield Diagnostic(Location(where.file, block.first), cause, fix)


def _header_draft(script: SourceFile, others: Iterable[SourceFile], errors: list[Diagnostic]) -> Draft:
    found = [tag for block in script.blocks for tag in block.tags if tag.name in SERVER_TAGS or script.is_header(block)]
    for source in others:  # a sourced file may name the server only if the entry script does not
        missing = SERVER_TAGS - {tag.name for tag in found if tag.name != "shared-param"}
        found += [tag for block in source.blocks for tag in block.tags if tag.name in missing]
    draft = Draft.of_header(script.path)
    tags.apply(found, draft, errors)
    return draft


def _header(draft: Draft) -> Header:
    said = draft.tool
    header = Header(draft.file.stem, limits=said.limits, env=said.env, requires=said.requires, title=said.title)
    return header._replace(icons=said.icons, scopes=tuple(sorted(set(said.scopes))), **draft.server)


def _each_alone(source: SourceFile, name: str) -> Iterator[ToolSpec]:
    """Yield what each tag of this name says, wherever it stands and whatever is wrong around it."""
    found: Iterator[Tag] = (tag for block in source.blocks for tag in block.tags if tag.name == name)
    for tag in found:
        draft = Draft.of_header(source.path)
        tags.apply([tag], draft, [])
        yield draft.tool


def _kind_of(function: str, block: Block | None) -> str | None:
    """Return whether a function is served as a tool, a prompt or a resource, or None if it is not served."""
    names = {tag.name for tag in block.tags} if block else set()
    if "private" in names:
        return None
    is_tool = function.startswith("tool_") and function != "tool_"
    return "resource" if "resource" in names else "prompt" if "prompt" in names else "tool" if is_tool else None


def _lines(blocks: Iterable[Block]) -> set[int]:
    return {number for block in blocks for number in range(block.first, block.last + 1)}


def _tag_lines(blocks: Iterable[Block]) -> set[int]:
    return {tag.where.line for block in blocks for tag in block.tags}


def _may_be_a_header(source: SourceFile, block: Block, function_line: int) -> bool:
    """Return whether the first function's `@scope` could be meant for all, as after a licence and a blank line."""
    if not block.has_any({"scope"}) or block.has_any(FUNCTION_TAGS) or source.lines[block.last].strip():
        return False
    return not any(defined_on(line) for number, line in source.code if number < function_line)
