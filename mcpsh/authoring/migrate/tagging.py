"""Writes a legacy server's tool list as tags in the port, and checks that both scripts then serve the same."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tree_sitter import Node

from mcpsh.authoring.migrate.flatten import Statement, names_used
from mcpsh.base import jsontext
from mcpsh.base.errors import Diagnostic, Location, ParseError, ScriptError
from mcpsh.base.jsontext import Json
from mcpsh.loading.script import LoadedScript
from mcpsh.schema import params
from mcpsh.script import legacy, syntax, tags
from mcpsh.script.legacy.hooks import BEFORE_HOOK, Hooks
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ScriptSpec, ToolSpec
from mcpsh.script.syntax import SyntaxTree
from mcpsh.script.tags import TakenNames

_STRICT_MODE = re.compile(r"\bset\s+(?:-\w*e|.*\berrexit)|\btrap\b.*\bERR\b")
_DISABLE_ERREXIT = """
# The old core ran tools with errexit and the ERR trap off. Remove this once they are ready for both.
set +e
trap - ERR
"""
_TOOL_LIST_GUARD = """\
if [[ -n ${{{variable}-}} && ${variable} != {path} ]]; then
  echo "{variable} no longer chooses the tools. Unset it, and use --enable or --disable." >&2
  exit 1
fi

"""
_DECLARATIONS = ("function_definition", "variable_assignment", "declaration_command", "comment")
_DEFAULT_HINTS = {"readOnlyHint": False, "idempotentHint": False, "destructiveHint": True, "openWorldHint": True}


def tagged_script(
    statements: list[Statement], loaded: LoadedScript, tree: SyntaxTree, hooks: Hooks, notes: list[Diagnostic]
) -> str:
    """Return the text of the port: a header, then the statements, with a comment block above each tool."""
    spec = loaded.spec
    body = "".join(f"{each.comments}{each.code}\n" for each in _in_listed_order(statements, spec))
    if any(hooks):
        body = _with_hook_calls(body, spec)
    lines = (_tool_list_guard(loaded, body) + body.lstrip("\n")).split("\n")
    listed = {tool.function: tool for tool in spec.tools.values()}
    definitions = SyntaxTree.of_text("\n".join(lines)).definitions
    for _, node, name in reversed([each for each in definitions if each.function.startswith("tool_")]):
        tool = listed.get(name)
        block = _comment_block(tool, loaded, tree, hooks, notes) if tool else ["@private"]
        row, column = node.start_point
        before, line = lines[row].encode()[:column].decode(), lines[row].encode()[column:].decode()
        indent = "" if before.strip() else before
        above = [before] if before.strip() else [""] if row and lines[row - 1].strip() else []
        lines[row : row + 1] = [*above, *(f"{indent}# {words}".rstrip() for words in block), indent + line]
    is_strict = any(_STRICT_MODE.search(line) for source in loaded.sources.values() for _, line in source.code)
    header = "".join(f"# {words}\n" for words in _header(loaded, body))
    return f"#!/usr/bin/env bash\n{header}\n" + "\n".join(lines) + (_DISABLE_ERREXIT if is_strict else "")


def _with_hook_calls(body: str, spec: ScriptSpec) -> str:
    """Return the code with a call of the hooks at the start of each tool."""
    code, pending = body.encode(), {tool.function: tool for tool in spec.tools.values()}
    listed = set(pending)
    for _, node, name in reversed(SyntaxTree.of_text(body).definitions):
        block = node.child_by_field_name("body")
        if name in listed and block and block.type in ("compound_statement", "subshell"):
            start = block.start_byte + 1
            indent = re.match(rb"[ \t]*\n+([ \t]*)", code[start:])
            call = f'mcp_hooks {name} "$1"'.encode()
            code = code[:start] + (b"\n" + indent[1] + call if indent else b" " + call + b";") + code[start:]
            pending.pop(name, None)
    if pending:
        fix = "Define it with its body in braces, and without eval."
        raise ScriptError(
            *(Diagnostic(tool.where, f"the hooks cannot be added to {name}", fix) for name, tool in pending.items())
        )
    return code.decode()


def _tool_list_guard(loaded: LoadedScript, body: str) -> str:
    """Return code that refuses another tool list, if the original let the environment choose its list."""
    variable = legacy.TOOLS_VARIABLE
    lines = (line for source in loaded.sources.values() for _, line in source.code if variable in line)
    if not re.search(rf"\$\{{?{variable}", next(lines, "")):
        return ""
    path = str(_old_list(loaded)) if f"${variable}" in names_used(body) else ""  # the default of its @env tag
    return _TOOL_LIST_GUARD.format(variable=variable, path=shlex.quote(path)).replace(f" && ${variable} != ''", "")


def _old_list(loaded: LoadedScript) -> Path:
    return loaded.cwd / loaded.manifest.variables.get(legacy.TOOLS_VARIABLE, "")


def _in_listed_order(statements: list[Statement], spec: ScriptSpec) -> list[Statement]:
    """Sort the tools as the old list did, because mcpsh lists them in the order of their definitions."""
    rank = {tool.function: index for index, tool in enumerate(spec.tools.values())}
    defined = [syntax.parse(each.code).named_children for each in statements]
    slots = {
        i: rank[syntax.name_of(nodes[0])]
        for i, nodes in enumerate(defined)
        if len(nodes) == 1 and nodes[0].type == "function_definition" and syntax.name_of(nodes[0]) in rank
    }
    between = defined[min(slots, default=0) : max(slots, default=0)]
    if any(node.type not in _DECLARATIONS for nodes in between for node in nodes):
        return statements  # other code may remove, replace or wrap the tools above it
    moves = dict(zip(slots, sorted(slots, key=slots.__getitem__), strict=True))
    return [statements[moves.get(index, index)] for index in range(len(statements))]


def _header(loaded: LoadedScript, body: str) -> Iterator[str]:
    header, defaults = loaded.spec.header, loaded.spec.defaults
    yield f"@server {_quoted(_one_line(header.name))} {'-'.join(header.version.split())}"
    if header.instructions:
        yield f"@instructions {_one_line(header.instructions)}"
    if f"${legacy.TOOLS_VARIABLE}" in names_used(body):
        path = _old_list(loaded)
        yield f"@env {legacy.TOOLS_VARIABLE} default={_quoted(str(path))} The old tool list, which the script reads"
    yield f"@concurrency {defaults.concurrency}"
    yield f"@timeout {defaults.timeout / 60:g}m"
    yield f"@stderr {defaults.stderr}"


def _comment_block(
    tool: ToolSpec, loaded: LoadedScript, tree: SyntaxTree, hooks: Hooks, notes: list[Diagnostic]
) -> list[str]:
    lines = tool.description.strip().splitlines()
    read_back = SourceFile(Path(), "\n".join(f"# {line}" for line in lines)).blocks
    if lines and read_back[0].description != tool.description.strip():
        lines = [_one_line(tool.description)]  # a line of it would be taken for a tag or a ruler
    if tool.title:
        lines.append(f"@title {_one_line(tool.title)}")
    try:
        for function in (tool.function, *[BEFORE_HOOK] * hooks.before):
            _check_names_are_free(tool, function, tree)
        if hooks.before and '"default"' in jsontext.compact(tool.input.written):
            raise ParseError("a hook would see defaults that the client did not send", "")
        lines += _param_tags(tool, loaded, notes)
    except ParseError as error:
        first, *rest = json.dumps(tool.input.written, indent=2, ensure_ascii=False).split("\n")
        lines += [f"@input-schema {first}", *(f"  {line}" for line in rest)]
        cause = f"{tool.name} keeps its JSON Schema, because {error.cause}"
        notes.append(Diagnostic(tool.where, cause, "Its arguments arrive in $1 only."))
    lines += _annotation_tags(tool)
    # With no block of its own, the function would take an old comment above it.
    return lines or [f"@input-schema {jsontext.compact(tool.input.written)}"]


def _check_names_are_free(tool: ToolSpec, function: str, tree: SyntaxTree) -> None:
    """Raise ParseError if binding a parameter would fill a variable that the code counts on being empty."""
    functions = [tree.functions[name].node for name in tree.reachable([function])]
    for name in tool.input.written.get("properties", {}):
        readers = (each for each in functions if f"${name}" in names_used(syntax.text_of(each)))
        if any(not (_initializes(name, each) or _initializes(name, functions[0])) for each in readers):
            raise ParseError(f"its code already uses a variable called {name}, and does not declare it local", "")


def _initializes(name: str, function: Node) -> bool:
    """Return whether the function declares the variable, or assigns it before anything can read it."""
    owning = syntax.find(function, "declaration_command", "for_statement")
    if any(name in (syntax.name_of(child), syntax.text_of(child)) for node in owning for child in node.named_children):
        return True
    body = function.child_by_field_name("body")
    for statement in body.named_children if body else ():
        if f"${name}" in names_used(syntax.text_of(statement)):
            return False
        if statement.type == "variable_assignment" and syntax.text_of(statement).startswith(f"{name}="):
            return True
    return False


def _annotation_tags(tool: ToolSpec) -> list[str]:
    names = [name for name, means in tags.ANNOTATIONS.items() if means.items() <= tool.annotations.items()]
    if tool.is_read_only:
        names = ["readonly", *(name for name in names if name in ("additive", "closed-world"))]
    return [f"@{name}" for name in names]


def _param_tags(tool: ToolSpec, loaded: LoadedScript, notes: list[Diagnostic]) -> list[str]:
    """Return the tool's `@param` lines. Raise ParseError unless they give back the same schema."""
    document = tool.input.written
    written, parsed = [], []
    for name, part in document.get("properties", {}).items():
        words = _param_words(
            name if name in document.get("required", ()) else f"{name}?", part if isinstance(part, dict) else {}
        )
        parsed.append(TakenNames(loaded.manifest.variables).check(params.parse(words), ()))
        written.append(f"@param {words}")
    closed = {"additionalProperties": False} if parsed else {}
    if _normalized({**params.object_schema(parsed), **closed}) != _normalized(closed | document):
        raise ParseError("tags cannot say all of it", "")
    if any("default=" in line or "format=" in line for line in written):
        cause = f"{tool.name} now gets its defaults in $1, and formats are enforced"
        notes.append(Diagnostic(tool.where, cause, "Check that it expects that."))
    return written


def _param_words(name: str, part: Json) -> str:
    is_array = part.get("type") == "array"
    item = part["items"] if is_array and isinstance(part.get("items"), dict) else part
    if not isinstance(item.get("type"), str):
        raise ParseError(f"{name.rstrip('?')} has no single type", "")
    low, high = params.BOUNDS.get(part["type"], ("", ""))
    keys = {
        "default": part.get("default"),
        "min": part.get(low),
        "max": part.get(high),
        "header": part.get("x-mcp-header"),
    }
    keys |= {"pattern": item.get("pattern"), "format": item.get("format")}
    keys["enum"] = ",".join(map(params.untyped, item["enum"])) if "enum" in item else None
    pairs = [f"{key}={_quoted(params.untyped(value))}" for key, value in keys.items() if value is not None]
    words = " ".join(
        [name, f"{item['type']}[]" if is_array else item["type"], *pairs, _one_line(part.get("description", ""))]
    ).strip()
    if not words.isprintable():
        raise ParseError(f"{name.rstrip('?')} has a control character", "")
    return words


def _quoted(word: str) -> str:
    if word and not re.search(r"""\s|^["']""", word):
        return word
    return f"'{word}'" if '"' in word else f'"{word}"'


def _one_line(words: str) -> str:
    return " ".join(words.split())


def _normalized(schema: Json) -> Json:
    """Return the schema without the differences that mean nothing."""
    properties = {
        name: {**part, "description": _one_line(part.get("description", ""))} if isinstance(part, dict) else part
        for name, part in schema.get("properties", {}).items()
    }
    return {**schema, "properties": properties, "required": sorted(schema.get("required", ()))}


def differences(old: ScriptSpec, new: ScriptSpec) -> Iterator[Diagnostic]:
    """Yield what clients would see change, except white space, tool order and the refusal of unknown arguments."""
    identities = [
        (_one_line(each.header.name), "-".join(each.header.version.split()), _one_line(each.header.instructions or ""))
        for each in (old, new)
    ]
    fix = "Simplify that part of the original, or serve the original as it is."
    if identities[0] != identities[1]:
        yield Diagnostic(Location(new.files[0], 2), "the server's name, version or instructions differ", fix)
    for name in old.tools.keys() ^ new.tools.keys():
        tool = old.tools.get(name) or new.tools[name]
        yield Diagnostic(tool.where, f"only one of the two scripts serves {name}", fix)
    for name in old.tools.keys() & new.tools.keys():
        before, after = (_seen_by_clients(each.tools[name], closed=bool(new.tools[name].params)) for each in (old, new))
        for part in (part for part in before if before[part] != after[part]):
            yield Diagnostic(new.tools[name].where, f"the {part} of {name} differs from the original's", fix)


def _seen_by_clients(tool: ToolSpec, closed: bool) -> Json:
    hints = _DEFAULT_HINTS | dict(tool.annotations)
    if tool.is_read_only:  # the other two then have no meaning
        hints |= {"idempotentHint": True, "destructiveHint": False}
    schema = _normalized({"additionalProperties": not closed, **tool.input.written})
    return {
        "description": _one_line(tool.description),
        "title": _one_line(tool.title or ""),
        "schema": schema,
        "annotations": hints,
    }
