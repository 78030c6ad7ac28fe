"""Finds what a port could not keep. A load shows only how a server behaves in one setting, so this reads its code."""

import re
from collections.abc import Iterator
from pathlib import Path

from tree_sitter import Node

from mcpsh.authoring.migrate import conditions, flatten
from mcpsh.base.errors import Diagnostic, Location
from mcpsh.loading.script import LoadedScript
from mcpsh.script import legacy, syntax
from mcpsh.script.legacy import translating
from mcpsh.script.syntax import SyntaxTree, enclosing_function, line_of, name_of, text_of

_MANUAL_FIX = "Serve the original as it is, or take that out, migrate, and put it back in the port."
_PATH_COMMANDS = {"cd", "pwd", "dirname", "basename", "realpath", "readlink", "echo", "printf"}
_STABLE_VARIABLES = {"0", "BASH_SOURCE", "PWD", "HOME", "MCP_SCRIPT_DIR"}
_DEFINES_TOOLS = re.compile(
    rb"(?m)^\s*(?:function +)?(?:tool_\w+|handle_tools_\w+|process_request|mcp_before_tool_call) *[({]"
    rb"|MCP_TOOLS_LIST_FILE="
)
_WRITERS = ("cp", "mv", "ln", "tee", "install", "sponge")


def parse_errors(loaded: LoadedScript, tree: SyntaxTree) -> Iterator[tuple[Diagnostic, bool]]:
    """Yield each file's first parse error, and whether the parser still found every function around it."""
    for path, root in tree.roots.items():
        if not root.has_error:
            continue
        real = {name for name, where in loaded.manifest.functions.items() if where.file == path}
        broken = [each for each in root.named_children if each.has_error]
        is_contained = real <= tree.names_defined_in(path) and all(
            each.type == "function_definition" and len(list(syntax.find(each, "function_definition"))) == 1
            for each in broken
        )
        is_contained &= bool(broken) and all(re.search(r"[;\s]\}$", text_of(each)) for each in broken)
        where = Location(path, syntax.unparsable_line(broken[0] if broken else root))
        fix = "Write it more plainly. An extended glob can be a `case` pattern, or be kept in a variable."
        yield Diagnostic(where, "mcpsh cannot parse the code here", fix), is_contained


def find_blockers(loaded: LoadedScript, tree: SyntaxTree) -> Iterator[Diagnostic]:
    """Yield each reason why the server cannot be ported automatically."""
    tools_file = translating.find_file(legacy.TOOLS_VARIABLE, loaded.path, loaded.manifest)
    choices = [*_ToolListVariable(loaded, tree).runtime_choices(), *_tool_list_writes(tree, tools_file or loaded.path)]
    for where, how in choices[:1]:
        yield Diagnostic(where, f"the tool list is chosen at run time, {how}, and a port has only one", _MANUAL_FIX)
    if not loaded.spec.tools and not choices:
        yield Diagnostic(
            Location(tools_file or loaded.path), "the tool list is empty, so there is nothing to port", "List a tool."
        )
    for path, root in tree.roots.items():
        yield from _optional_tools(loaded, tree, path, root)
        yield from _lost_locals(tree, path, root)


def _conditions(node: Node) -> list[Node]:
    """Return the conditions that decide whether `node` runs, other than start-up guards."""
    found = list(conditions.enclosing(node))
    for statement in conditions.earlier(node):
        for jump in conditions.jumps(statement):
            if enclosing_function(jump) == enclosing_function(node) and not flatten.is_include_guard(jump):
                found += conditions.enclosing(jump, statement)
    return [each for each in found if not flatten.is_startup_guard(each)]


class _ToolListVariable:
    """Traces the variable that names the tool list back to everything that goes into it."""

    def __init__(self, loaded: LoadedScript, tree: SyntaxTree) -> None:
        self._loaded = loaded
        self._tree = tree
        self._assignments = [
            (path, *each) for path, root in tree.roots.items() for each in conditions.assignments(root)
        ]
        self._followed = {legacy.TOOLS_VARIABLE}

    def runtime_choices(self, name: str = legacy.TOOLS_VARIABLE) -> Iterator[tuple[Location, str]]:
        """Yield each place where the variable's value depends on the run, and how it does."""
        is_the_list = name == legacy.TOOLS_VARIABLE
        for path, _, node in (each for each in self._assignments if each[1] == name):
            where, function = Location(path, line_of(node)), enclosing_function(node)
            # The parser takes the end of `x=$a/$b.c` for a command.
            read = conditions.variables_in(node) + re.findall(r"\$\{?(\w+)", _rest_of_word(node))
            if not is_the_list and function and name in conditions.locals_of(function):
                continue
            if any(each.parent and each.parent.type == "while_statement" for each in conditions.enclosing(node)):
                continue  # as when it follows symbolic links to the script
            if not all(name in text_of(each) and "-z" in text_of(each) and is_the_list for each in _conditions(node)):
                yield where, "under a condition"
            if function and _is_called_conditionally(name_of(function), self._tree):
                yield where, f"by {name_of(function)}"
            for command, _ in syntax.commands_run(node):
                if command not in _PATH_COMMANDS:
                    yield where, f"by {command}"
            for other in read:
                is_assigned = any(
                    each[1] == other and other not in conditions.variables_in(each[2]) for each in self._assignments
                )
                if other == legacy.TOOLS_VARIABLE:
                    if self._loaded.environment.get(other) == self._loaded.manifest.variables.get(other):
                        yield where, f"by ${other}"
                elif other not in _STABLE_VARIABLES and not is_assigned:
                    yield where, f"by ${other}"
                elif other not in self._followed:
                    self._followed.add(other)
                    yield from self.runtime_choices(other)


def _rest_of_word(node: Node) -> str:
    whole = node.parent or node
    code = (whole.text or b"")[node.start_byte - whole.start_byte :].decode()
    return re.split(r"[\s;&|]", code, maxsplit=1)[0]


def _is_called_conditionally(function: str, tree: SyntaxTree, within: tuple[str, ...] = ()) -> bool:
    calls = [command for root in tree.roots.values() for command in syntax.commands(root, function)]
    callers = {name_of(each) for each in map(enclosing_function, calls) if each} - {function, *within}
    return (
        not calls
        or any(map(_conditions, calls))
        or any(_is_called_conditionally(caller, tree, (*within, function)) for caller in callers)
    )


def _tool_list_writes(tree: SyntaxTree, tools_file: Path) -> Iterator[tuple[Location, str]]:
    """Yield each place where the script overwrites its tool list."""
    names = re.compile(rf"{legacy.TOOLS_VARIABLE}|(?<![\w.-]){re.escape(tools_file.name)}")
    for path, root in tree.roots.items():
        aliases = {
            name
            for name, node in conditions.assignments(root)
            if names.search(text_of(node)) and "$(" not in text_of(node).replace("$(dirname", "")
        }
        redirects = (each for each in syntax.find(root, "file_redirect") if re.match(r"1?>[^&]", text_of(each)))
        in_place = (each for each in syntax.commands(root, "sed") if " -i" in text_of(each))
        targets = [each.named_children[-1] for each in redirects]
        targets += [word for each in syntax.commands(root, *_WRITERS) for word in syntax.arguments_of(each)[-1:]]
        targets += [word for each in in_place for word in syntax.arguments_of(each)]
        for target in targets:
            if names.search(text_of(target)) or syntax.variable_in(target) in aliases:
                yield Location(path, line_of(target)), "by writing the file"


def _optional_tools(loaded: LoadedScript, tree: SyntaxTree, path: Path, root: Node) -> Iterator[Diagnostic]:
    """Refuse a file of tools that is sourced under a condition, because the port would always include it."""
    for command in syntax.commands(root, "source", "."):
        files = flatten.included_by(command, path, loaded.manifest)
        function = enclosing_function(command)
        tests = [each for each in _conditions(command) if not _tests_for_file(each, command)]
        if files:
            is_optional = tests or (function and _is_called_conditionally(name_of(function), tree))
            matters = is_optional and any(flatten.must_inline(file, loaded.manifest, tree) for file in files)
        else:  # this load did not source it
            name = re.search(r"[\w.-]*\w[\w.-]*(?=[\"']?$)", _sourced_word(command))
            near = {*path.parent.glob(name[0]), *path.parent.glob(f"*/{name[0]}")} if name else set()
            unread = (file for file in near - tree.roots.keys() if file.is_file())
            matters = any(_DEFINES_TOOLS.search(file.read_bytes()) for file in unread)
        if matters:
            cause = "whether this file is sourced is decided at run time, and a port would decide it for good"
            yield Diagnostic(Location(path, line_of(command)), cause, _MANUAL_FIX)
    if path != loaded.spec.files[0] and flatten.must_inline(path, loaded.manifest, tree):
        for jump in flatten.top_level_returns(root):
            is_guarded = all(map(flatten.is_startup_guard, conditions.enclosing(jump)))
            if text_of(jump) in ("return", "return 0") and not is_guarded:
                cause = "this may skip the rest of its file, which a port cannot do"
                yield Diagnostic(Location(path, line_of(jump)), cause, "Put the rest of the file inside an `if`.")


def _sourced_word(command: Node) -> str:
    return "".join(map(text_of, syntax.arguments_of(command)[:1]))


def _tests_for_file(condition: Node, command: Node) -> bool:
    """Return whether the condition only finds the file that `command` sources, or tests that it exists."""
    file = _sourced_word(command)
    return condition.type == "for_statement" or bool(
        re.fullmatch(rf"\[\[? +(?:! +)?-[efrs] +{re.escape(file)} +\]\]?", text_of(condition))
    )


def _lost_locals(tree: SyntaxTree, path: Path, root: Node) -> Iterator[Diagnostic]:
    """Refuse locals of the function that started the main loop, if other functions read them."""
    for function in filter(None, map(enclosing_function, syntax.commands(root, legacy.MAIN_LOOP))):
        others = [node for _, node, _ in tree.functions.values() if node != function]
        for name in sorted(conditions.locals_of(function)):
            if any(
                name in conditions.variables_in(each) and name not in syntax.variables_assigned(each) for each in others
            ):
                cause = f"other functions read {name}, which is local to {name_of(function)} and would be gone"
                yield Diagnostic(Location(path, line_of(function)), cause, "Make it a global variable.")
