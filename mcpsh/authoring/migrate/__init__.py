"""`mcpsh migrate`: rewrites a legacy server as one tagged script, called the port.

`blockers` finds what a port could not keep, `flatten` joins the files and takes out the old SDK (the core), and
`tagging` turns the JSON tool list into tags.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mcpsh.authoring.check.pitfalls import hidden_failures
from mcpsh.authoring.migrate import blockers, flatten, tagging
from mcpsh.authoring.migrate.flatten import MAIN_LOOPS, core_files
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.loading.script import LoadedScript
from mcpsh.script import syntax
from mcpsh.script.legacy import MAIN_LOOP
from mcpsh.script.legacy.hooks import BEFORE_HOOK, Hooks
from mcpsh.script.specs import ToolSpec
from mcpsh.script.syntax import Fragment, SyntaxTree, line_of, name_of, text_of

_FIELD_READ = re.compile(r"""\bjq\s+(?:-\w*r\w*|--raw-output)\s+['"]?\.(\w+)""")
_PRESENCE_OR_SHAPE_TEST = re.compile(r"""-z\s|=~|=\s*["']?null\b""")


class Migration(NamedTuple):
    """The text of the port, and notes on what a person should review."""

    script: str
    notes: list[Diagnostic]


def rewrite(loaded: LoadedScript, output: Path, without_core: bool = False) -> Migration:
    """Return the port. Raise ScriptError if it could serve or run what the original would not."""
    tree = SyntaxTree(loaded.sources, recover=False)  # the port is cut from the files by byte offsets
    notes: list[Diagnostic] = []
    fatal: list[Diagnostic] = []
    for diagnostic, is_contained in blockers.parse_errors(loaded, tree):
        is_ported = flatten.must_inline(diagnostic.where.file, loaded.manifest, tree)
        (fatal if is_ported and not is_contained else notes).append(diagnostic)
    if fatal := fatal or list(blockers.find_blockers(loaded, tree)):
        raise ScriptError(*fatal)
    # A hook counts even if it is defined under a condition that did not hold in this load.
    defined, tools = {*tree.functions, *loaded.manifest.functions}, [each.function for each in loaded.spec.entries]
    hooks = Hooks.asked_for(loaded.sources, loaded.manifest).among(defined, tools)
    statements = flatten.Flattener(loaded, tree, output.parent, notes).flatten()
    if any(hooks):
        statements.insert(0, flatten.Statement("", f"{hooks.definitions()}\n", Location(loaded.path), False))
    statements = flatten.drop_unused(statements, loaded, tree, notes)
    if not without_core and (loaded.main_loop or any(_overridden_handlers(tree))):
        raise _edited_core(loaded, tree, "\n".join(each.code for each in statements))
    script = tagging.tagged_script(statements, loaded, tree, hooks, notes)
    notes += _review_notes(loaded, tree)
    return Migration(script, sorted(set(notes)))


def _edited_core(loaded: LoadedScript, tree: SyntaxTree, port: str) -> ScriptError:
    """Return the error that lists the functions which the main loop runs, and the port would not."""
    still_run = SyntaxTree.of_text(port).reachable([*(each.function for each in loaded.spec.entries), BEFORE_HOOK])
    lost = set(tree.reachable([MAIN_LOOP])) - set(still_run)
    listed = "".join(
        f"\n  {each.locate(each.node)}: {each.function}" for each in tree.definitions if each.function in lost
    )
    cause = f"the server's core has been edited, and the port would lose whatever these functions do:{listed}"
    fix = "Read them. Pass --without-core to go on, and then move any check, setting or masking into the port's tools."
    return ScriptError(Diagnostic(Location(loaded.path), cause, fix))


def _review_notes(loaded: LoadedScript, tree: SyntaxTree) -> Iterator[Diagnostic]:
    """Yield what a person should look at afterwards, because the logic of the tools is never rewritten."""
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
            cause = f"{name} overrides the core's handler, and the port never calls it"
            fix = "Move what it added, such as access checks, into the tools."
            yield Diagnostic(Location(path, line_of(node)), cause, fix)


def _argument_handling(tool: ToolSpec, function: Fragment) -> Iterator[Diagnostic]:
    """Note where a tool reads or validates an argument by hand, which its tags now do."""
    properties = tool.input.written.get("properties", {})
    fields = {}  # the argument that each variable holds
    for assignment in syntax.find(function.node, "variable_assignment"):
        if (found := _FIELD_READ.search(text_of(assignment))) and found[1] in properties:
            fields[name_of(assignment)] = found[1]
            fix = f'With a @param tag, the value is already in "${found[1]}".'
            cause = f"`jq -r .{found[1]}` starts a program to read an argument"
            yield Diagnostic(function.locate(assignment), cause, fix)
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
