"""Rewrites a legacy server as one tagged script.

`switches` finds what a port could not keep, `flatten` joins the files and takes out what started the old main
loop, `prune` drops what only the old core needed, `writing` turns the JSON into tags, and `review` lists what
a person should look at.

What a person should look at after a migration. Function bodies are never changed for them.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mcpsh.authoring.check.pitfalls import hidden_failures
from mcpsh.authoring.migrate import flatten, switches, writing
from mcpsh.authoring.migrate.flatten import MAIN_LOOPS, core_files
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.calls.loaded import LoadedScript
from mcpsh.script import syntax
from mcpsh.script.legacy import translating
from mcpsh.script.legacy.hooks import Hooks
from mcpsh.script.specs import ToolSpec
from mcpsh.script.syntax import Fragment, SyntaxTree, line_of, name_of, text_of


class Migrated(NamedTuple):
    script: str
    notes: list[Diagnostic]


def rewrite(loaded: LoadedScript, output: Path) -> Migrated:
    """Raises ScriptError if the port could serve or run what the original would not."""
    tree = SyntaxTree(loaded.sources, recover=False)  # the port is cut from the files by byte offsets
    notes: list[Diagnostic] = []
    fatal: list[Diagnostic] = []
    for diagnostic, is_contained in switches.unparsed(loaded, tree):
        is_ported = flatten.must_inline(diagnostic.where.file, loaded.manifest, tree)
        (fatal if is_ported and not is_contained else notes).append(diagnostic)
    if fatal := fatal or list(switches.obstacles(loaded, tree)):
        raise ScriptError(*fatal)
    hooks = _hooks(loaded, tree)
    statements = flatten.Flattener(loaded, tree, output.parent, notes).flatten()
    if any(hooks):
        statements.insert(0, flatten.Statement("", f"{hooks.definitions()}\n", Location(loaded.path), False))
    statements = flatten.without_unused(statements, loaded, tree, notes)
    script = writing.tagged_script(statements, loaded, tree, hooks, notes)
    notes += review(loaded, tree)
    return Migrated(script, sorted(set(notes)))


def _hooks(loaded: LoadedScript, tree: SyntaxTree) -> Hooks:
    """Those that the server defines, even if not today."""
    asked = translating.read_core(loaded.sources, loaded.manifest).hooks
    defined = tree.functions.keys() | loaded.manifest.functions.keys()
    cancels = any(f"{tool.function}_cancel" in defined for tool in loaded.spec.tools.values())
    return Hooks(tuple(hook for hook in asked.before if hook.function in defined), asked.on_cancel and cancels)


_FIELD_READ = re.compile(r"""\bjq\s+(?:-\w*r\w*|--raw-output)\s+['"]?\.(\w+)""")
_PRESENCE_OR_SHAPE_TEST = re.compile(r"""-z\s|=~|=\s*["']?null\b""")


def review(loaded: LoadedScript, tree: SyntaxTree) -> Iterator[Diagnostic]:
    yield from (Diagnostic(*finding[1:]) for finding in hidden_failures(loaded.spec, tree))
    yield from loaded.spec.left_out
    yield from _overridden_handlers(tree)
    for tool in loaded.spec.tools.values():
        if tool.function in tree.functions:
            yield from _argument_handling(tool, tree.functions[tool.function])


def _overridden_handlers(tree: SyntaxTree) -> Iterator[Diagnostic]:
    cores = core_files(tree)
    of_core = {name for path in cores for name in tree.names_defined_in(path)} - {"log", "read_json_file"}
    handlers = of_core or {name for name in tree.reachable(MAIN_LOOPS) if re.match("handle_|process_|run_mcp_", name)}
    for path, node, name in tree.definitions:
        if path not in cores and name in handlers:
            cause = f"{name} overrides the core's handler, and mcpsh never calls it"
            yield Diagnostic(
                Location(path, line_of(node)), cause, "Move what it added, such as access checks, into the tools."
            )


def _argument_handling(tool: ToolSpec, function: Fragment) -> Iterator[Diagnostic]:
    properties = tool.input.written.get("properties", {})
    fields = {}  # by the variable that holds each
    for assignment in syntax.find(function.node, "variable_assignment"):
        if (found := _FIELD_READ.search(text_of(assignment))) and found[1] in properties:
            fields[name_of(assignment)] = found[1]
            fix = f'With a @param tag, the value is already in "${found[1]}".'
            yield Diagnostic(
                function.locate(assignment), f"`jq -r .{found[1]}` starts a program to read an argument", fix
            )
    for test in syntax.find(function.node, "test_command"):
        statement = next(each for each in syntax.ancestors(test) if each.type != "negated_command")
        tested = [fields[name] for name, _ in syntax.variables_read(test) if name in fields]
        if (
            tested
            and _PRESENCE_OR_SHAPE_TEST.search(text_of(test))
            and any(syntax.commands(statement, "return", "exit"))
        ):
            cause = f"this validates {tested[0]} by hand, and the schema is now enforced first"
            yield Diagnostic(function.locate(test), cause, "Remove it, once the tag says all that it checks.")
