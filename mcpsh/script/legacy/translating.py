"""Translates a legacy server's two JSON files into a ScriptSpec. Only listed tools are in it."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ParseError, ScriptError
from mcpsh.base.jsontext import Json
from mcpsh.config.settings import Limits
from mcpsh.schema.validation import Schema
from mcpsh.script import legacy
from mcpsh.script.legacy.hooks import Hooks
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ANY_OBJECT, Header, ScriptSpec, ToolSpec
from mcpsh.shell.manifest import Manifest

T = TypeVar("T")

# Where version 0.1, which has no variables for them, keeps the files.
_FIXED_PATHS = {legacy.TOOLS_VARIABLE: "assets/tools_list.json", legacy.CONFIG_VARIABLE: "assets/mcpserverconfig.json"}
_CALL_THAT_MERGES_STDERR = re.compile(
    r"""(?:(?:^|[({;])\s*"?tool_"?\$|\$\(\s*"?\$\{?\w*(?:func|fn|handler)\w*\}?"?\s).*2>&1"""
)


# The fields that we read, with their types. Any other is ignored, and so is a null.
_CONFIG = {"serverInfo": {"name": str, "version": str}, "instructions": str, "ttlMs": int, "cacheScope": str}
_TOOL_LIST = {"tools": list}
_HINTS = dict.fromkeys(("readOnlyHint", "idempotentHint", "destructiveHint", "openWorldHint"), bool)
_TOOL = {
    "name": str,
    "title": str,
    "description": str,
    "inputSchema": dict,
    "parameters": dict,
    "annotations": {"title": str, **_HINTS},
}


def read_spec(
    sources: Mapping[Path, SourceFile], manifest: Manifest, prefix: str, answered: tuple[Any] | None = None
) -> ScriptSpec:
    """Return what a legacy server offers. `answered` has its main loop's result for `tools/list`, if that was asked."""
    script = next(iter(sources))
    tools_file, config_file = (find_file(variable, script, manifest) for variable in _FIXED_PATHS)
    if answered:  # its core need not use either file
        tools_file, config_file = (file if file and file.is_file() else None for file in (tools_file, config_file))
    where = Location(tools_file or script)
    if answered:
        hooks = Hooks()
        try:
            tool_list = _tool_list(*answered)
        except ParseError as error:
            raise ScriptError(Diagnostic(where, f"the main loop's tool list is wrong: {error}", error.fix)) from None
    elif tools_file:
        hooks = Hooks.asked_for(sources, manifest).among(manifest.functions, ())
        tool_list = _read(_tool_list, tools_file, legacy.TOOLS_VARIABLE)
    else:
        fix = f"Source the server's mcpserver_core.sh, or set {legacy.TOOLS_VARIABLE}."
        raise ScriptError(Diagnostic(where, f"the script calls {legacy.MAIN_LOOP} but has no tool list", fix))
    config = _read(_config, config_file, legacy.CONFIG_VARIABLE) if config_file else {}
    identity = config.get("serverInfo", {})
    tools: dict[str, ToolSpec] = {}
    left_out: list[Diagnostic] = []
    for number, listed in enumerate(tool_list, 1):
        try:
            entry = _entry(listed, sources, manifest, prefix)._replace(wrapper=hooks.wrapper())
            if tools.setdefault(entry.name, entry) is not entry:
                raise ParseError("an earlier entry has the same name", "Remove or rename one.")
        except ParseError as parse_error:
            name = text.quoted(listed["name"]) if isinstance(listed, dict) and "name" in listed else f"number {number}"
            left_out.append(Diagnostic(where, f"tool {name} is not served: {parse_error.cause}", parse_error.fix))
    if left_out and not tools:
        raise ScriptError(*left_out, Diagnostic(where, "no tool can be served", "Mend at least one."))
    code = (line for source in sources.values() for _, line in source.code)
    merges = answered and any(map(_CALL_THAT_MERGES_STDERR.search, code))  # a port has to do the same
    empty = Diagnostic(where, "the tool list is empty", "List a tool, unless the server is meant to be off.")
    return ScriptSpec(
        Header(
            identity.get("name") or script.stem, identity.get("version", "0.0.0"), config.get("instructions") or None
        ),
        tools,
        prompts={},
        resources={},
        files=(*sources, *filter(None, (tools_file, config_file))),
        defaults=Limits(timeout=15 * 60.0, concurrency=1, stderr="merge" if merges else "hide"),
        ttl_ms=config.get("ttlMs", 60_000),
        cache_scope=config.get("cacheScope", "public"),
        left_out=tuple(left_out),
        warnings=() if tools else (empty,),
        is_legacy=True,
    )


def find_file(variable: str, script: Path, manifest: Manifest) -> Path | None:
    """Return the tool list or the config, by the variable that names it."""
    here = Path(manifest.variables.get("PWD", script.parent))
    if named := manifest.variables.get(variable):
        return (here / named).resolve()
    core = manifest.takeover and manifest.takeover.original
    if not core:
        return None
    folder = here / manifest.variables.get("SCRIPT_DIR", core.file.parent)
    return (folder / _FIXED_PATHS[variable]).resolve()


def _read(check: Callable[[Any], T], file: Path, variable: str) -> T:
    if not file.exists():
        fix = f"Restore the file, or correct {variable}. A relative path starts at the working directory (--cwd)."
        raise ScriptError(Diagnostic(Location(file), f"the file for {variable} does not exist", fix))
    try:
        return check(text.read_json(file, f"the file for {variable}"))
    except ParseError as parse_error:
        raise ScriptError(parse_error.at(Location(file))) from None


def _config(value: Any) -> Json:
    config = _fields(value, _CONFIG)
    if config.get("ttlMs", 0) < 0 or config.get("cacheScope", "public") not in ("public", "private"):
        raise ParseError("a cache hint is wrong", "Make ttlMs 0 or more, and cacheScope public or private.")
    return config


def _tool_list(value: Any) -> list[Any]:
    tools: list[Any] = _fields(value, _TOOL_LIST, required="tools")["tools"]
    return tools


def _fields(value: Any, types: Mapping[str, Any], required: str = "", path: str = "") -> Json:
    """Return the known fields of an object, each as its type. Raises ParseError."""
    if not isinstance(value, dict):
        fix = 'Write an object, such as {"tools": [{"name": "…"}]}.'
        raise ParseError(f"{path.rstrip('.') or 'it'} is not a JSON object", fix)
    if required and value.get(required) in (None, ""):
        raise ParseError(f"{required} is missing", "Add that field.")
    fields = {name: value[name] for name in types if value.get(name) is not None}
    for name, given in fields.items():
        if isinstance(types[name], dict):
            fields[name] = _fields(given, types[name], path=f"{path}{name}.")
        elif type(given) is not types[name]:
            fields[name] = _converted(given, types[name], path + name)
    return fields


def _converted(value: Any, wanted: type, name: str) -> Any:
    """Return a value such as the version 1.0 as the type that it should have had, or raise ParseError."""
    import pydantic  # it is slow to import, and most files need no conversion

    try:
        return pydantic.TypeAdapter(wanted, config={"coerce_numbers_to_str": True}).validate_python(value)
    except pydantic.ValidationError as error:
        raise ParseError(f"{name}: {error.errors()[0]['msg']}", "Correct that field.") from None


def _entry(listed: Any, sources: Mapping[Path, SourceFile], manifest: Manifest, prefix: str) -> ToolSpec:
    tool = _fields(listed, _TOOL, required="name")
    function = f"tool_{tool['name']}"
    where = manifest.functions.get(function)
    if not where or where.file not in sources:
        raise ParseError(f"there is no function {text.shorten(function)}", "Define it, or take the tool off the list.")
    schema = Schema(
        {"type": "object", **given} if (given := tool.get("inputSchema", tool.get("parameters"))) else ANY_OBJECT
    )
    if schema.document["type"] != "object":
        raise ParseError("its schema does not describe an object", 'Give it "type": "object".')
    schema.verify()
    annotations = tool.get("annotations", {})
    annotated_title = annotations.pop("title", None)
    if annotations.get("readOnlyHint"):
        annotations.setdefault("idempotentHint", True)
    return ToolSpec(
        name=prefix + tool["name"],
        function=function,
        where=Location(where.file, sources[where.file].definition_line(function, where.line) or where.line),
        description=tool.get("description", ""),
        input=schema,
        title=tool.get("title") or annotated_title,
        annotations=annotations,
    )
