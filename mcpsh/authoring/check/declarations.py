"""Rules for a script's tags: whether they agree with its code, and whether clients will accept what they declare."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from functools import cache
from typing import Any

from tree_sitter import Node

from mcpsh.authoring.check import needs
from mcpsh.authoring.check.code import Finding, ScriptCode
from mcpsh.base.errors import Location
from mcpsh.loading.script import LoadedScript
from mcpsh.schema import params
from mcpsh.script import reader, syntax
from mcpsh.script.scanner import Block, Translation
from mcpsh.script.specs import ScriptSpec, ToolSpec
from mcpsh.script.syntax import Fragment, line_of, name_of, text_of
from mcpsh.script.tags import FUNCTION_TAGS, KNOWN_TAGS, SERVER_TAGS, Tag

_TAG_KEY = re.compile(rf"(?<!\S)({'|'.join(params.KEYS)})=\S")
_VALUE = r'"?\$(?:(\w+)|\{(\w+)(?::?-)?\})"?'
_EMPTINESS_TEST = re.compile(rf"(?:\[|!|&&|\|\||\btest) +-[nz] +{_VALUE}|\[ +(?:! +)?{_VALUE} +\]")

_MAX_NAMES_LENGTH = 60  # clients join the server's name to the tool's, and providers stop at 64
_MAX_DESCRIPTION_LENGTH = 2048
_COMBINERS = ("oneOf", "anyOf", "allOf")

_CLIENT_TIMEOUT = 60  # seconds


def check_declarations(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    """Report missing descriptions, and tags that disagree with the code."""
    spec = loaded.spec
    blocks = {
        function: block for function, _, block in reader.function_blocks(loaded.sources, loaded.manifest.functions)
    }
    for tool in spec.entries:
        if not tool.description:
            fix = "Say what it does in a comment directly above it. The model chooses by that."
            yield Finding("missing-description", tool.where, f"{tool.name} has no description", fix)
    yield from _check_parameters(loaded, blocks, code)
    yield from _redefinitions(loaded, code)
    for env in spec.env:
        if needs.is_secret_name(env.name) and not env.secret:
            fix = "Write secret after its name, and its value is masked in results and logs."
            cause = f"{env.name} sounds like a secret, but is not marked as one"
            yield Finding("unmasked-secret", env.where, cause, fix)
    if not spec.is_legacy:
        yield from _unserved_blocks(loaded, blocks, code)


def _redefinitions(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    """Report top-level definitions that another one replaces. In the branches of an `if`, two are intended."""
    served = {tool.function: tool.where for tool in loaded.spec.entries}
    for path, root in code.roots.items():
        for node in (node for node in root.named_children if node.type == "function_definition"):
            name, where = name_of(node), Location(path, line_of(node))
            if served.get(name, where) != where:
                yield Finding("defined-twice", where, f"{name} is replaced by the one at {served[name]}", "Rename one.")


def _unserved_blocks(loaded: LoadedScript, blocks: dict[str, Block | None], code: ScriptCode) -> Iterator[Finding]:
    served = [blocks.get(tool.function) for tool in loaded.spec.entries]
    served += [block for file in code.serving_files for block in loaded.sources[file].header_blocks]
    in_use = set(map(id, served))
    for source in (source for path, source in loaded.sources.items() if path not in code.libraries):
        for block in source.blocks:
            tags = [tag for tag in block.tags if tag.name in KNOWN_TAGS - SERVER_TAGS]
            if tags and id(block) not in in_use and not block.has_any({"private"}):
                fix = "Put it directly above a tool_ function, or tag that function @prompt or @resource."
                if not block.has_any(FUNCTION_TAGS):
                    fix = "Move it into the header, or directly above each tool_ function that needs it."
                yield Finding("unserved-tags", tags[0].where, f"this block has @{tags[0].name} but serves nothing", fix)


def _check_parameters(loaded: LoadedScript, blocks: Mapping[str, Block | None], code: ScriptCode) -> Iterator[Finding]:
    """Report parameters that are undescribed, unused, shadowed or tested in the wrong way."""
    tools = loaded.spec.entries
    everywhere = [tag for source in loaded.sources.values() for block in source.blocks for tag in block.tags]
    shared = {_name_in(tag): tag.where for tag in everywhere if tag.name == "shared-param"}
    reads_of = cache(lambda function: _names_read(code.functions[function].node))
    for tool in (tool for tool in tools if shared and tool.function in code.functions):
        yield from _forgotten_shared(tool, code, shared.keys())
    for tool in (tool for tool in tools if tool.params):
        block = blocks.get(tool.function)
        own = [tag for tag in (block.tags if block else ()) if tag.name == "param"]
        tags = {_name_in(tag): tag.where for tag in own}
        typed = {_name_in(tag): tag.where for tag in own if len(tag.text.split()) > 1}
        yield from _description_findings(tool, shared | typed)
        if tool.function not in code.functions:
            continue
        function = code.functions[tool.function]
        flags = {param.name for param in tool.params if param.flag or param.off_flag}
        hidden = dict(_shadowing_locals(tool, function))
        unused = {"MCP_ARGV", *(param.name for param in tool.params)}
        for name in code.reachable([tool.function]):
            unused = set() if code.functions[name].node.has_error else unused - reads_of(name)
        unused -= {"MCP_ARGV"} if "MCP_ARGV" in unused else flags
        if any(name in ("1", "@", "*") for name, _ in syntax.variables_read(function.node)):
            unused.clear()  # it takes its arguments from the JSON
        for name in unused - set(hidden.values()):
            use = 'Pass "${MCP_ARGV[@]}" to the program' if name in flags else f'Use "${name}"'
            cause = f"{tool.name} never uses its parameter {name}"
            yield Finding("unused-param", tags.get(name, tool.where), cause, f"{use}, or remove the tag.")
        yield from hidden
        if not isinstance(loaded.content, Translation):  # that code is ours
            yield from _tests_for_emptiness(tool, function)


def _forgotten_shared(tool: ToolSpec, code: ScriptCode, shared: Set[str]) -> Iterator[Finding]:
    """Report each shared parameter that a function reads but has not asked for, and which is therefore empty."""
    function = code.functions[tool.function]
    empty = shared - {param.name for param in tool.params} - {words[0] for words in tool.asks} - code.assigned_variables
    for name, node in dict(reversed([*syntax.variables_read(function.node)])).items():
        if name in empty:
            cause = f"${name} is empty in {tool.name}, which does not take that shared parameter"
            yield Finding("misused-param", function.locate(node), cause, f"Add `# @param {name}` above it.")


def _name_in(tag: Tag) -> str:
    return re.split(r"\W", tag.text)[0]


def _description_findings(tool: ToolSpec, tags: Mapping[str, Location]) -> Iterator[Finding]:
    for param in tool.params:
        tag = tags.get(param.name, tool.where)
        if "description" not in param.schema and not tool.uri:
            cause = f"the parameter {param.name} has no description"
            yield Finding("missing-description", tag, cause, "Add a few words after its type.")
        if key := _TAG_KEY.search(param.schema.get("description", "")):
            cause = f"{key[1]}= comes after the text of {param.name}, so it is only text"
            yield Finding("key-in-text", tag, cause, "Move it to just after the type.")


def _names_read(body: Node) -> set[str]:
    names = {name for name, _ in syntax.variables_read(body)}
    # The parser does not see all that arithmetic, here-documents and code in quotes read.
    for arithmetic in re.findall(r"\(\(.*\)\)|\[.*\]", text_of(body)):
        names.update(re.findall(r"[A-Za-z_]\w*", arithmetic))
    for node in (*syntax.find(body, "heredoc_body"), *syntax.commands(body, "trap", "eval")):
        names.update(re.findall(r"\$\{?([A-Za-z_]\w*)", text_of(node)))
    exports = (each for each in syntax.find(body, "declaration_command") if text_of(each.children[0]) == "export")
    return names | {text_of(word) for export in exports for word in export.named_children}


def _shadowing_locals(tool: ToolSpec, function: Fragment) -> Iterator[tuple[Finding, str]]:
    """Report each `local city=$1` or bare `local city` that hides a parameter, with the parameter's name."""
    assignments, declared = defaultdict(list), defaultdict(list)
    for node in syntax.find(function.node, "variable_assignment", "declaration_command"):
        if node.type == "variable_assignment":
            assignments[name_of(node)].append(node)
        elif text_of(node.children[0]) == "local":
            for word in node.named_children:
                declared[text_of(word)].append(word)
    for name in (param.name for param in tool.params):
        hiding = [each for each in assignments[name] if re.match(r'\w+="?\$\{?[1-9]', text_of(each))]
        for node in hiding if assignments[name] else declared[name]:
            fix = f'Remove it: the value is already in "${name}", and $1 is all the arguments as JSON.'
            yield Finding("misused-param", function.locate(node), f"this hides the parameter {name}", fix), name


def _tests_for_emptiness(tool: ToolSpec, function: Fragment) -> Iterator[Finding]:
    booleans = {param.name: param for param in tool.params if param.kind == "boolean" and not param.is_array}
    # An optional boolean is empty when it is left out, so testing that is fine.
    never_empty = {name for name, param in booleans.items() if param.required or "default" in param.schema}
    for number, line in enumerate(text_of(function.node).split("\n") if booleans else (), line_of(function.node)):
        if not line.lstrip().startswith("#"):
            tested = never_empty.intersection(map("".join, _EMPTINESS_TEST.findall(line)))
            for name in tested.union(each for each in re.findall(r"\$\{(\w+):?\+", line) if each in booleans):
                cause = f"this tests whether {name} is empty, but `false` is not"
                yield Finding("misused-param", Location(function.path, number), cause, f"Test [[ ${name} == true ]].")


def check_client_limits(spec: ScriptSpec, server_name: str) -> Iterator[Finding]:
    """Report what the protocol allows, but deployed clients or their model providers reject."""
    longest = max(spec.tools.values(), key=lambda tool: len(tool.name), default=None)
    for tool in spec.tools.values():
        if not re.fullmatch("[A-Za-z0-9_-]+", tool.name):
            cause = f"some clients reject the name {tool.name}"
            yield Finding("client-name", tool.where, cause, "Use only letters, digits, _ and -.")
        is_reported = len(tool.name) > len(server_name) or tool is longest  # a long server's name is one fault
        if is_reported and (length := len(server_name) + len(tool.name)) > _MAX_NAMES_LENGTH:
            cause = f"the server's name, {server_name}, and {tool.name} have {length} characters together"
            fix = f"Shorten them to {_MAX_NAMES_LENGTH}. @server, or `name` in a .toml file, names the server."
            yield Finding("client-name", tool.where, cause, fix)
        if len(tool.description) > _MAX_DESCRIPTION_LENGTH:
            cause = f"the description of {tool.name} has {len(tool.description)} characters"
            yield Finding("client-description", tool.where, cause, f"Shorten it to {_MAX_DESCRIPTION_LENGTH}.")
        for key in (key for key in _COMBINERS if key in tool.input.document):
            cause = f"the schema of {tool.name} has {key} at its root"
            fix = "List all the properties, and check their combination in the function."
            yield Finding("client-schema", tool.where, cause, fix)
        for name in _arrays_without_items("", tool.input.document):
            cause = f"in the schema of {tool.name}, the array {name} has no items"
            yield Finding("client-schema", tool.where, cause, 'Add "items" with their type.')


def _arrays_without_items(name: str, part: Any) -> Iterator[str]:
    if isinstance(part, dict):
        if part.get("type") == "array" and "items" not in part:
            yield name.lstrip(".")
        yield from _arrays_without_items(f"{name}[]", part.get("items"))
        for child, schema in part.get("properties", {}).items():
            yield from _arrays_without_items(f"{name}.{child}", schema)


def check_jobs(spec: ScriptSpec) -> Iterator[Finding]:
    """Report slow tools that should be jobs, and header tags that do not suit a job."""
    for tool in spec.tools.values():
        # Only the tool's own @timeout counts: the header's does not say which tools are slow.
        if not tool.background and (seconds := tool.limits.timeout or 0) > _CLIENT_TIMEOUT:
            cause = f"{tool.name} may take {seconds:g} s, but most clients give up after {_CLIENT_TIMEOUT} s"
            yield Finding("long-timeout", tool.where, cause, "Add `# @background`, so that it outlives the request.")
        inherited = not tool.limits.timeout and spec.tagged_limits(tool).timeout
        if tool.background and inherited and inherited <= _CLIENT_TIMEOUT:
            cause = f"the header's @timeout stops the job {tool.name} after {inherited:g} s"
            yield Finding("short-job", tool.where, cause, "Give it its own, such as `# @timeout 1h`.")
