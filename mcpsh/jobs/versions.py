"""What ties a job to its tool: the version that may run it, and the slot whose limit it counts against."""

import hashlib
import json
import os
import re
from functools import lru_cache
from pathlib import Path

from mcpsh.base.errors import McpshError
from mcpsh.base.waiting import in_thread
from mcpsh.config.resolving import ScriptConfig, real_path, source_kind
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.loading.starting import script_text
from mcpsh.script.scanner import Translation
from mcpsh.script.specs import ScriptSpec, ToolSpec

_GUESSING_ROUNDS = 50_000


def version_of(tool: Tool) -> str:
    """Return a digest of all the code and tags of a tool's script, and of the settings that the tool runs with."""
    script, spec = tool.script, tool.spec
    config, served = script.config, script.served
    names = set(served.env)
    if spec.approval_scope and not _spans_machines(script):
        # Only such a job can be started by a later server, which must not aim it elsewhere by an undeclared variable.
        code = "\n".join(line for source in script.sources.values() for _, line in source.code)
        names |= config.in_env_file | set(re.findall(r"\$\{?(\w+)", code)) - {"_", "OLDPWD", "SHLVL"}
    environment = config.environment_of(served) if names else {}
    values = {name: environment[name] for name in names & environment.keys()} | tool.settings
    values |= {env.name: script.withheld.get(env.name, "") for env in tool.routed}  # a shell has only placeholders
    schemas = spec.input.written, spec.output and spec.output.written
    folder = None if _spans_machines(script) else str(script.cwd)
    parts = [_keyed_digest(script.fingerprint, json.dumps(values, sort_keys=True)), spec.name, schemas, folder]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@lru_cache(256)
def _keyed_digest(code_digest: str, values: str) -> str:
    """Digest settings, which may be secrets. The key is not in the store, and guessing is slow even with it."""
    rounds = 1 if values == "{}" else _GUESSING_ROUNDS
    return hashlib.pbkdf2_hmac("sha256", values.encode(), code_digest.encode(), rounds).hex()


def is_unchanged(script: LoadedScript) -> bool:
    """Return whether a script would still run what it loaded. A Makefile or the like is read again by each run."""
    try:
        return not source_kind(script.served.path) or script_text(script.served, script.config) == script.content
    except McpshError:
        return False


async def digest_of_task_files(script: LoadedScript) -> str | None:
    """Return a digest of the Makefile or the like as a run would read it now, or None for an ordinary script."""
    if not isinstance(script.content, Translation):
        return None
    digests = await in_thread(b"".join, map(_digest_of_file, script.content.files))
    return hashlib.sha256(digests).hexdigest()[:32]


def _digest_of_file(file: Path) -> bytes:
    try:
        found = file.stat()
        return _digest_as_saved(file, found.st_ino, found.st_size, found.st_ctime_ns)
    except OSError:
        return b"missing"


@lru_cache(4096)
def _digest_as_saved(file: Path, *_stamp: int) -> bytes:
    """Read a file once for each time that it is saved, since a folder's executables may be large."""
    return hashlib.sha256(file.read_bytes()).digest()


def script_name(served: ScriptConfig, spec: ScriptSpec, spans_machines: bool) -> str:
    """Return the name under which servers share a script's jobs. Its path need not be the same on every machine."""
    return json.dumps([spec.header.name if spans_machines else str(real_path(served.path)), served.prefix])


def slot_of(script: LoadedScript, spec: ToolSpec) -> str:
    """Return the name of the limit that a tool is under: that of its own `@concurrency`, its file's or the script's."""
    if spec.limits.concurrency:
        return spec.function
    if spec.file_limits.concurrency:
        return os.path.relpath(spec.where.file, script.path.parent)
    if _spans_machines(script) and script.spec.header.name == script.path.stem:
        # With no `@server` name, unrelated scripts that are both called tools.sh go by one name in the store.
        return hashlib.sha256(" ".join(sorted(script.spec.tools)).encode()).hexdigest()[:16]
    return ""


def shares_limit_with_jobs(tool: Tool) -> bool:
    """Return whether a foreground tool is under a `@concurrency` tag that a background tool is under too."""
    script, spec = tool.script, tool.spec
    if spec.limits.concurrency or not script.spec.tagged_limits(spec).concurrency:
        return False
    file = spec.file_limits.concurrency and spec.where.file
    jobs = (each for each in script.spec.tools.values() if each.background and not each.limits.concurrency)
    return any((each.file_limits.concurrency and each.where.file) == file for each in jobs)


def _spans_machines(script: LoadedScript) -> bool:
    return isinstance(script.config.settings.store, str)
