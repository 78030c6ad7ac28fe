"""Gives each function of a loaded script its sandbox, and checks the tags that rely on one."""

from collections.abc import Iterator, Mapping
from functools import cache

from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.sandbox.confinement import Sandbox
from mcpsh.script.guards import Declaration
from mcpsh.script.scanner import SourceFile, defined_on
from mcpsh.script.specs import Env, ScriptSpec, ToolSpec
from mcpsh.script.tags import Tag
from mcpsh.shell.manifest import Manifest

Sandboxes = Mapping[str, Sandbox]  # by function. One that is not confined has none


def sandboxes_of(spec: ScriptSpec, manifest: Manifest, declared: Declaration, of_header: Sandbox | None) -> Sandboxes:
    """Return the sandboxes of what a script serves. Functions with the same rights share one. Raises ScriptError."""
    distinct = {of_header.policy: of_header} if of_header else {}

    @cache
    def sandbox_for(tags: tuple[Tag, ...], is_read_only: bool) -> Sandbox:
        sandbox = Sandbox(declared, tags, is_read_only)
        return distinct.setdefault(sandbox.policy, sandbox)

    found, applied = {}, set(declared.tags)
    for tool in spec.entries:
        # The comments of a legacy server are not read, so it could not ask for a right back.
        tags = () if spec.is_legacy else _own_tags(tool, declared.source)
        is_read_only = tool.is_read_only and not spec.is_legacy
        applied.update(tags)
        if tags or (of_header and of_header.policy.write and is_read_only):
            found[tool.function] = sandbox_for(tags, is_read_only)
        elif of_header:
            found[tool.function] = of_header
    writable = [path for policy in distinct for path in policy.write]
    for sandbox in distinct.values():
        sandbox.check_settings(spec)
        sandbox.check_links(writable)
    errors = [
        *_lost_tags(declared.source, applied, manifest.functions),
        *_wrong_settings(spec, declared, manifest, found),
    ]
    if errors and not spec.errors:
        raise ScriptError(*dict.fromkeys(errors))
    return found


def _own_tags(tool: ToolSpec, script: SourceFile) -> tuple[Tag, ...]:
    block = script.block_above(tool.where.line) if tool.where.file == script.path else None
    is_its_own = block and not script.is_header(block) and script.defines(tool.function, tool.where.line)
    return tuple(tag for tag in block.tags if tag.name == "sandbox") if block and is_its_own else ()


def _lost_tags(script: SourceFile, applied: set[Tag], functions: Mapping[str, Location]) -> Iterator[Diagnostic]:
    for block in script.blocks_with("sandbox"):
        name = next((defined_on(line) for number, line in script.code if number > block.last), None) or ""
        is_left_out = block.has_any({"private"}) or (name.startswith("tool_") and name not in functions)
        for tag in block.tags:
            if tag.name == "sandbox" and tag not in applied and not is_left_out:
                fix = (
                    "Put it in the header, or above a tool, a prompt or a resource. A legacy server has only a header."
                )
                yield Diagnostic(tag.where, "this @sandbox would not be applied", fix)


def _wrong_settings(
    spec: ScriptSpec, declared: Declaration, manifest: Manifest, sandboxes: Sandboxes
) -> Iterator[Diagnostic]:
    """Yield an error for each `from=` or `to=` that cannot be honoured."""
    users: dict[Env, list[Sandbox | None]] = {}
    for tool in spec.entries:
        taken: dict[str, Env] = {}
        for env in (env for env in spec.env_of(tool) if env.command or env.routes):
            users.setdefault(env, []).append(sandboxes.get(tool.function))
            for route in env.routes:
                if (other := taken.setdefault(route.address, env)) is not env:
                    fix = "Declare each above its own functions. A call's requests to one host carry one secret."
                    yield Diagnostic(env.where, f"{other.name} already goes to {route.address}", fix)
    for env, confined in users.items():
        if env.where.file != declared.source.path:  # a call might be able to write that file
            cause = "from= and to= count only in the entry script, where there is a sandbox"
            yield Diagnostic(env.where, cause, "Move this @env there.")
        elif env.routes and manifest.variables.get(env.name, "") != declared.environment.get(env.name, ""):
            cause = f"top-level code sets {env.name}, and the value of a to= secret never enters the shell"
            yield Diagnostic(env.where, cause, "Get it with from='COMMAND' instead.")
        for route in env.routes:
            if not (all(confined) and any(each and each.policy.allows_host(route.host) for each in confined)):
                fix = f"Add `# @sandbox net={route.host}` to the header. An operator's policy must allow it too."
                yield Diagnostic(env.where, f"to= needs a sandbox that grants {route.host}", fix)
