"""Translates a legacy server's two JSON files into a ScriptSpec. Only listed tools are in it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic
from pydantic import AliasChoices, BaseModel, Field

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

Model = TypeVar("Model", bound=BaseModel)

# Where version 0.1, which has no variables for them, keeps the files.
_FIXED_PATHS = {legacy.TOOLS_VARIABLE: "assets/tools_list.json", legacy.CONFIG_VARIABLE: "assets/mcpserverconfig.json"}
_CALL_THAT_MERGES_STDERR = re.compile(
    r"""(?:(?:^|[({;])\s*"?tool_"?\$|\$\(\s*"?\$\{?\w*(?:func|fn|handler)\w*\}?"?\s).*2>&1"""
)


class _ServerInfo(BaseModel, coerce_numbers_to_str=True):
    name: str | None = None
    version: str = "0.0.0"


class _Config(BaseModel):
    serverInfo: _ServerInfo = _ServerInfo()
    instructions: str | None = None
    ttlMs: int = Field(default=60_000, ge=0)
    cacheScope: Literal["public", "private"] = "public"


class _ToolList(BaseModel):
    tools: list[Any]


class _Annotations(BaseModel):
    title: str | None = None
    readOnlyHint: bool | None = None
    idempotentHint: bool | None = None
    destructiveHint: bool | None = None
    openWorldHint: bool | None = None


class _Tool(BaseModel):
    name: str = Field(min_length=1)
    title: str | None = None
    description: str | None = None
    input: Json | None = Field(None, validation_alias=AliasChoices("inputSchema", "parameters"))
    annotations: _Annotations | None = None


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
            tool_list = _validate(_ToolList, *answered)
        except ParseError as error:
            raise ScriptError(Diagnostic(where, f"the main loop's tool list is wrong: {error}", error.fix)) from None
    elif tools_file:
        hooks = Hooks.asked_for(sources, manifest).among(manifest.functions, ())
        tool_list = _read(_ToolList, tools_file, legacy.TOOLS_VARIABLE)
    else:
        fix = f"Source the server's mcpserver_core.sh, or set {legacy.TOOLS_VARIABLE}."
        raise ScriptError(Diagnostic(where, f"the script calls {legacy.MAIN_LOOP} but has no tool list", fix))
    config = _read(_Config, config_file, legacy.CONFIG_VARIABLE) if config_file else _Config()
    tools: dict[str, ToolSpec] = {}
    left_out: list[Diagnostic] = []
    for number, listed in enumerate(tool_list.tools, 1):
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
        Header(config.serverInfo.name or script.stem, config.serverInfo.version, config.instructions or None),
        tools,
        prompts={},
        resources={},
        files=(*sources, *filter(None, (tools_file, config_file))),
        defaults=Limits(timeout=15 * 60.0, concurrency=1, stderr="merge" if merges else "hide"),
        ttl_ms=config.ttlMs,
        cache_scope=config.cacheScope,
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


def _read(model: type[Model], file: Path, variable: str) -> Model:
    if not file.exists():
        fix = f"Restore the file, or correct {variable}. A relative path starts at the working directory (--cwd)."
        raise ScriptError(Diagnostic(Location(file), f"the file for {variable} does not exist", fix))
    try:
        return _validate(model, text.read_json(file, f"the file for {variable}"))
    except ParseError as parse_error:
        raise ScriptError(parse_error.at(Location(file))) from None


def _validate(model: type[Model], value: Any) -> Model:
    if not isinstance(value, dict):
        raise ParseError("it is not a JSON object", 'Write an object, such as {"tools": [{"name": "…"}]}.')
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise ParseError("; ".join(faults), "Correct that field.") from None


def _entry(listed: Any, sources: Mapping[Path, SourceFile], manifest: Manifest, prefix: str) -> ToolSpec:
    tool = _validate(_Tool, listed)
    function = f"tool_{tool.name}"
    where = manifest.functions.get(function)
    if not where or where.file not in sources:
        raise ParseError(f"there is no function {text.shorten(function)}", "Define it, or take the tool off the list.")
    schema = Schema({"type": "object", **tool.input} if tool.input else ANY_OBJECT)
    if schema.document["type"] != "object":
        raise ParseError("its schema does not describe an object", 'Give it "type": "object".')
    schema.verify()
    annotations = tool.annotations.model_dump(exclude_none=True) if tool.annotations else {}
    annotated_title = annotations.pop("title", None)
    if annotations.get("readOnlyHint"):
        annotations.setdefault("idempotentHint", True)
    return ToolSpec(
        name=prefix + tool.name,
        function=function,
        where=Location(where.file, sources[where.file].definition_line(function, where.line) or where.line),
        description=tool.description or "",
        input=schema,
        title=tool.title or annotated_title,
        annotations=annotations,
    )
