"""Joins a legacy server's files into one list of statements, without its main loop and the unused parts of its core."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.authoring.migrate import conditions
from mcpsh.base.errors import Diagnostic, Location
from mcpsh.loading.script import LoadedScript
from mcpsh.script import legacy, syntax
from mcpsh.script.syntax import SyntaxTree, line_of, name_of, text_of
from mcpsh.shell.manifest import Manifest

MAIN_LOOPS = (legacy.MAIN_LOOP, "run_mcp_http_server")
_BLOCKS = ("program", "compound_statement", "if_statement", "elif_clause", "else_clause", "case_item", "do_group")
_OWN_PATH = re.compile(r"\$(?:BASH_SOURCE\b|0|\{(?:BASH_SOURCE(?:\[0\])?|0)(?::-\$0)?(?P<folder>%/\*)?\})")
_MAIN_GUARD = re.compile(
    r"""\[\[? +"?\$\{?(?:BASH_SOURCE|0)\S* +(?P<test>==?|!=|-ef) +"?\$\{?(?:BASH_SOURCE|0)\S* +\]\]?"""
)
_NO_EFFECT = {"true", "false", ":", "shift", "echo", "printf", "exit", "return", "continue", "break", "dirname"}
_PROBE = re.compile(r"(?:declare|typeset) -[fF]|type\b|command -[vV]|compgen|hash")
_FILE_TEST = re.compile(r"\[\[? +(?P<not>! +)?-[efrsx] +(?P<file>\S+|\".*\") +\]\]?")
_CORE_FUNCTION = re.compile("handle_|process_|create_|run_mcp|log$|read_json_file$")
_STARTED = "mcp_started"
_NOT_STARTED = f"""\
if [[ -z ${_STARTED} ]]; then
  echo "This server is switched off: the original would not have started its main loop." >&2
  exit 1
fi"""


class Statement(NamedTuple):
    """A top-level statement of the port."""

    comments: str  # the comments and blank lines above it
    code: str
    where: Location
    is_core: bool


class _Edit(NamedTuple):
    node: Node
    replacement: str


class _Names(NamedTuple):
    """The names that a statement defines and uses. A variable's name starts with `$`."""

    defines: set[str]  # empty if the statement does more than define
    uses: set[str]


class Flattener:
    """Inlines the sourced files, and edits out the code that starts or looks for the core."""

    def __init__(self, loaded: LoadedScript, tree: SyntaxTree, folder: Path, notes: list[Diagnostic]) -> None:
        self._manifest = loaded.manifest
        self._sources = loaded.sources
        self._tree = tree
        self._folder = folder  # where the new script will be
        self._notes = notes
        self._entry = loaded.spec.files[0]
        self._cores = core_files(tree)
        self._done: set[Path] = set()
        loops = [each for root in tree.roots.values() for each in syntax.commands(root, legacy.MAIN_LOOP)]
        self._may_not_start = not all(map(_always_runs, loops))

    def flatten(self) -> list[Statement]:
        statements = list(self._statements(self._entry))
        if self._may_not_start:
            where = Location(self._entry)
            statements = [
                Statement("", f"{_STARTED}=", where, False),
                *statements,
                Statement("\n", _NOT_STARTED, where, False),
            ]
        return statements

    def _statements(self, file: Path) -> Iterator[Statement]:
        if file in self._done:
            return
        self._done.add(file)
        content = "\n".join(self._sources[file].lines).encode()
        edits, inlined = self._edits(file)
        position = 0
        for start, end, line in _spans(self._tree.roots[file], content):
            comments = re.sub(r"\A#!.*\n", "", content[position:start].decode())
            position = end + 1
            for node, included in inlined:
                if start <= node.start_byte < end:
                    yield from self._statements(included)
            own = [edit for edit in edits if start <= edit.node.start_byte < end]
            code = _apply_edits(own, content, start, end)
            is_remnant = any(edit.replacement in ("true", "false", "") for edit in own) and _has_no_effect(code)
            if not is_remnant:
                yield Statement(comments, code, Location(file, line), file in self._cores)

    def _edits(self, file: Path) -> tuple[list[_Edit], list[tuple[Node, Path]]]:
        """Return the file's edits, and each `source` command to inline with the file that it reads."""
        root = self._tree.roots[file]
        edits, inlined = [], []
        for command in syntax.commands(root, "source", "."):
            files = included_by(command, file, self._manifest)
            if any(must_inline(each, self._manifest, self._tree) for each in files):
                edits.append(_Edit(command, "true"))
                inlined += [(command, each) for each in files if each in self._tree.roots]
        loops = list(syntax.commands(root, *MAIN_LOOPS))
        edits += map(self._replace_main_loop, loops)
        edits += self._replace_core_probes(root)
        # In the port, a top-level return would skip the code of later files, their checks included.
        edits += [_Edit(jump, "exit 1") for jump in top_level_returns(root)]
        edits += self._shutdown_code(file, [command for command in loops if name_of(command) == legacy.MAIN_LOOP])
        for assignment in syntax.find(root, "variable_assignment"):
            if name_of(assignment) == legacy.TOOLS_VARIABLE:  # it would mark the new script as legacy
                parent = assignment.parent
                is_alone = parent and parent.type == "declaration_command" and parent.named_children[-1] == assignment
                edits.append(_Edit(parent if parent and is_alone else assignment, "true"))
        for test in syntax.find(root, "test_command"):
            if guard := _MAIN_GUARD.fullmatch(text_of(test)):
                edits.append(_Edit(test, "true" if (guard["test"] != "!=") == (file == self._entry) else "false"))
        return edits + list(self._moved_paths(file)), inlined

    def _replace_main_loop(self, loop: Node) -> _Edit:
        """Replace a call of the main loop with code that exports its variables and records that it was reached."""
        settings = [each for each in loop.children if each.type == "variable_assignment"]
        words = [text_of(each) for each in settings if name_of(each) != legacy.TOOLS_VARIABLE]
        steps = [" ".join(["export", *words])] if words else []
        steps += [f"{_STARTED}=yes"] if self._may_not_start and name_of(loop) == legacy.MAIN_LOOP else []
        forks = [parent for _, parent in conditions.climb(loop) if parent.type in ("subshell", "pipeline")]
        is_alone = forks and (forks[-1].type == "pipeline" or forks[-1].named_child_count == 1)
        code = f"{{ {'; '.join(steps)}; }}" if len(steps) > 1 else "".join(steps) or "true"
        return _Edit(forks[-1] if is_alone else loop, code)

    def _replace_core_probes(self, root: Node) -> Iterator[_Edit]:
        """Make each test for the core's files or functions succeed, because the port has no core."""
        of_core = {name for name, where in self._manifest.functions.items() if where.file in self._cores}
        of_core |= {*MAIN_LOOPS, *self._tree.reachable(MAIN_LOOPS)}
        of_core = set(filter(_CORE_FUNCTION.match, of_core))
        for node in syntax.find(root, "command", "declaration_command", "for_statement", "array"):
            words = [each for each in node.named_children if text_of(each).strip("\"'") in of_core]
            if node.type in ("for_statement", "array"):
                if any(text_of(each).strip("\"'") in MAIN_LOOPS for each in words):
                    yield from (_Edit(word, "mcp_log") for word in words)  # a function that is always there
            elif words and _PROBE.match(text_of(node)) and not text_of(_statement_of(node)).startswith("eval"):
                is_plain = not conditions.is_forked(node) and node.named_child_count <= 3 - (node.type != "command")
                yield from [_Edit(node, "true")] if is_plain else (_Edit(word, "mcp_log") for word in words)
        for test in syntax.find(root, "test_command"):
            if found := _FILE_TEST.fullmatch(text_of(test)):
                path = re.sub(r'\$\{?(\w+)\}?|"', lambda each: self._manifest.variables.get(each[1], ""), found["file"])
                if Path(path).name in (core.name for core in self._cores):
                    yield _Edit(test, "false" if found["not"] else "true")

    def _shutdown_code(self, file: Path, loops: list[Node]) -> Iterator[_Edit]:
        """Remove what follows the main loop. It ran at shutdown, and would now run during the load."""
        takeover, starts = self._manifest.takeover, loops[-1:]
        if takeover and file == self._entry:
            on_its_line = (c for c in syntax.find(self._tree.roots[file], "command") if line_of(c) == takeover.line)
            starts += [command for command in on_its_line if _leads_to_loop(command, self._tree)][:1]
        for start in starts:
            for later in _statements_after(start):
                yield _Edit(later, "")
                if name_of(later) not in ("exit", "return"):
                    cause = "this ran after the main loop, and was left out"
                    fix = "If it is clean-up, move it to `trap … EXIT`."
                    self._notes.append(Diagnostic(Location(file, line_of(later)), cause, fix))

    def _moved_paths(self, file: Path) -> Iterator[_Edit]:
        """Point `$0` and `$BASH_SOURCE` at the original file, if the port is in another folder."""
        for node in syntax.find(self._tree.roots[file], "expansion", "simple_expansion"):
            found = _OWN_PATH.fullmatch(text_of(node))
            if not found:
                continue
            original = file if "BASH_SOURCE" in found[0] else self._entry
            if original.parent == self._folder:
                continue
            functions = (each for each in syntax.ancestors(node) if each.type == "function_definition")
            if any(name_of(each).startswith("tool_") for each in functions):
                cause = f"{found[0]} now names the new script, which is in another folder"
                fix = 'Build the path from "$MCP_SCRIPT_DIR".'
                self._notes.append(Diagnostic(Location(file, line_of(node)), cause, fix))
                continue
            relative = os.path.relpath(original.parent if found["folder"] else original, self._folder)
            path = "${MCP_SCRIPT_DIR}/" + re.sub(r'([$`"\\])', r"\\\1", relative)
            yield _Edit(node, path if node.parent and node.parent.type == "string" else f'"{path}"')


def drop_unused(
    statements: list[Statement], loaded: LoadedScript, tree: SyntaxTree, notes: list[Diagnostic]
) -> list[Statement]:
    """Return the statements without the core's functions and variables that nothing else uses."""
    names = [_names(statement) for statement in statements]
    core_names = {name for name in tree.reachable(MAIN_LOOPS) if not name.startswith("tool_")}
    # A variable that nothing ever read may be there for a reason that we cannot see, so it stays.
    core_names |= {
        f"${name}" for root in tree.roots.values() for name, _ in syntax.variables_read(root) if name.isupper()
    }
    core_names -= {f"${name}" for name in loaded.environment} | {"$IFS"}
    core_names.add(f"${legacy.CONFIG_VARIABLE}")
    kept = {
        index
        for index, (statement, (defines, _)) in enumerate(zip(statements, names, strict=True))
        if not defines or not (statement.is_core or defines <= core_names)
    }
    flattened = {statement.where.file for statement in statements}
    libraries = [source for path, source in loaded.sources.items() if path not in flattened]
    used = set().union(*(names_used("\n".join(source.lines)) for source in libraries))
    while True:
        used = used.union(*(names[index].uses for index in kept)) - set(MAIN_LOOPS)
        needed = {index for index, each in enumerate(names) if index not in kept and each.defines & used}
        if not needed:
            break
        kept |= needed
    for index in kept:
        for name in names[index].defines:
            if statements[index].is_core and not name.startswith("$"):
                fix = "Replace it with mcp_log, or keep it." if name == "log" else "Keep it, or write your own."
                cause = f"the core's {name} is still used, so it was copied"
                notes.append(Diagnostic(statements[index].where, cause, fix))
            elif name == f"${legacy.CONFIG_VARIABLE}":
                notes.append(Diagnostic(statements[index].where, f"the script still reads {name}", "Keep that file."))
    return [
        each._replace(comments="\n" * ("\n" in each.code)) if each.is_core else each
        for index, each in enumerate(statements)
        if index in kept
    ]


def core_files(tree: SyntaxTree) -> set[Path]:
    """Return the files that only implement the old SDK."""
    cores = set()
    for path in list(tree.roots)[1:]:
        defined = tree.names_defined_in(path)
        if any(name in MAIN_LOOPS for name in defined) and not any(name.startswith("tool_") for name in defined):
            cores.add(path)
    return cores


def included_by(command: Node, file: Path, manifest: Manifest) -> list[Path]:
    """Return the files that this `source` command read during the load."""
    lines = range(line_of(command), syntax.last_line_of(command) + 1)
    return [each.file for each in manifest.inclusions if each.at.file == file and each.at.line in lines]


def must_inline(file: Path, manifest: Manifest, tree: SyntaxTree, within: frozenset[Path] = frozenset()) -> bool:
    """Return whether the file has tools or the main loop, and so is copied into the port. A library is not."""
    if file not in tree.roots or file in within:
        return False
    root = tree.roots[file]
    return (
        any(name in MAIN_LOOPS or name.startswith("tool_") for name in tree.names_defined_in(file))
        or any(name.startswith("tool_") and where.file == file for name, where in manifest.functions.items())
        or any(syntax.commands(root, *MAIN_LOOPS))
        or legacy.TOOLS_VARIABLE in syntax.variables_assigned(root)
        or any(
            must_inline(each.file, manifest, tree, within | {file})
            for each in manifest.inclusions
            if each.at.file == file
        )
    )


def is_startup_guard(condition: Node) -> bool:
    """Return whether the condition is a main guard, the choice of a transport, or a test that the core is there."""
    if condition.type in ("list", "negated_command", "redirected_statement"):
        parts = [each for each in condition.named_children if each.type != "file_redirect"]
        return all(map(is_startup_guard, parts))
    code = text_of(condition)
    if condition.type == "case_item" and condition.parent:
        return bool(re.fullmatch(r'"?\$\{?1\b\S*', text_of(condition.parent.child_by_field_name("value"))))
    is_of_the_core = legacy.MAIN_LOOP in code or (_FILE_TEST.fullmatch(code) and re.search("(?i)core", code))
    return bool(_MAIN_GUARD.fullmatch(code) or is_of_the_core or name_of(condition) in ("source", "."))


def is_include_guard(jump: Node) -> bool:
    """Return whether the jump is the `return` of `[[ -n $LOADED ]] && return; LOADED=1`."""
    *_, statement, _ = jump, *syntax.ancestors(jump)
    after = statement.next_named_sibling
    while after and after.type == "comment":
        after = after.next_named_sibling
    read = {name for name, _ in syntax.variables_read(statement)}
    is_set_next = after and after.type in ("variable_assignment", "declaration_command")
    return bool(after and is_set_next and read and read <= syntax.variables_assigned(after))


def top_level_returns(root: Node) -> list[Node]:
    jumps = (jump for statement in root.named_children for jump in conditions.jumps(statement))
    return [jump for jump in jumps if name_of(jump) == "return" and not is_include_guard(jump)]


def names_used(code: str) -> set[str]:
    """Return the commands that the code runs, and the variables that it reads with a `$` before each."""
    root = syntax.parse(code)
    uses = {name for name, _ in syntax.commands_run(root)} | {f"${name}" for name, _ in syntax.variables_read(root)}
    for command in syntax.commands(root, "trap", "eval", "let"):  # these take code as text
        uses.update(re.findall(r"\$?\w+", text_of(command).replace("${", "$")))
    if root.has_error:
        uses.update(sign + word for word in re.findall(r"\w+", code) for sign in ("", "$"))
    for arithmetic in re.findall(r"\(\(.*?\)\)", code):
        uses.update(f"${word}" for word in re.findall(r"\w+", arithmetic))
    for declaration in syntax.find(root, "declaration_command"):
        if re.match(r"export|\w+ -\w*[fx]", text_of(declaration)):  # child programs may use it
            uses.update(sign + word for word in text_of(declaration).split() for sign in ("", "$"))
    return uses


def _always_runs(loop: Node) -> bool:
    return not syntax.enclosing_function(loop) and all(map(is_startup_guard, conditions.enclosing(loop)))


def _statement_of(node: Node) -> Node:
    return next((child for child, parent in conditions.climb(node) if parent.type in _BLOCKS), node)


def _leads_to_loop(command: Node, tree: SyntaxTree) -> bool:
    bodies = (tree.functions[name].node for name in tree.reachable([name_of(command)]))
    return name_of(command) in ("source", ".") or any(any(syntax.commands(body, legacy.MAIN_LOOP)) for body in bodies)


def _statements_after(command: Node) -> Iterator[Node]:
    """Yield the statements that run after `command`, up to the end of its function or file."""
    for node in (command, *syntax.ancestors(command)):
        parent = node.parent
        if node.type == "function_definition" or not parent:
            return
        if parent.type in _BLOCKS and node not in parent.children_by_field_name("condition"):
            later = (each for each in parent.named_children if each.start_byte >= node.end_byte)
            yield from (each for each in later if each.type not in ("comment", "elif_clause", "else_clause"))


def _spans(root: Node, content: bytes) -> list[tuple[int, int, int]]:
    """Return each top-level statement's first byte, end and line number, in whole lines. A shared line joins two."""
    spans: list[tuple[int, int, int]] = []
    for node in root.named_children:
        start = content.rfind(b"\n", 0, node.start_byte) + 1
        end = (content + b"\n").index(b"\n", node.end_byte - 1)
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], end, spans[-1][2]
        elif node.type != "comment":
            spans.append((start, end, line_of(node)))
    return spans


def _apply_edits(edits: list[_Edit], content: bytes, start: int, end: int) -> str:
    pieces = []
    for node, replacement in sorted(edits, key=lambda edit: (edit.node.start_byte, -edit.node.end_byte)):
        if node.start_byte >= start:  # not inside an earlier edit
            pieces += [content[start : node.start_byte].decode(), replacement or "true"]
            start = node.end_byte
    return "".join(pieces) + content[start:end].decode()


def _has_no_effect(code: str) -> bool:
    root = syntax.parse(code)
    if any(syntax.find(root, "function_definition", "variable_assignment", "declaration_command")):
        return False
    has_a_test = any(syntax.find(root, "test_command", "case_statement", "variable_name"))
    if has_a_test and any(syntax.commands(root, "exit", "return")):
        return False  # it may still refuse to start
    return not root.has_error and all(name_of(command) in _NO_EFFECT for command in syntax.find(root, "command"))


def _names(statement: Statement) -> _Names:
    defines = set()
    for node in syntax.children_of(syntax.parse(statement.code)):
        if node.type == "function_definition":
            defines.add(name_of(node))
        elif node.type in ("variable_assignment", "declaration_command") and not text_of(node).startswith("export"):
            defines |= {f"${name}" for name in syntax.variables_assigned(node)}
        else:
            return _Names(set(), names_used(statement.code))
    return _Names(defines, names_used(statement.code))
