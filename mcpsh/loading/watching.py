"""`--watch`: reloads a script when one of its files changes."""

import asyncio
import glob
import logging
from contextlib import aclosing, suppress
from pathlib import Path

import watchfiles

from mcpsh.base.errors import McpshError, ScriptError
from mcpsh.base.log import Log, describe
from mcpsh.loading.mount import Mount
from mcpsh.script.scanner import Translation

Fingerprints = dict[Path, tuple[int, ...]]


async def reload_on_change(mount: Mount, log: Log) -> None:
    """Reload the script after each change, until this is cancelled."""
    blamed: set[Path] = set()  # a broken edit may be mended in a file that the last good version never read
    seen = _fingerprints(mount, blamed)
    content = mount.script.content
    for file, loaded in (content.files if isinstance(content, Translation) else {mount.path: content}).items():
        with suppress(OSError):
            if file.read_bytes() != loaded:
                seen[file] = ()  # saved during the first load
    changed_by_load: set[Path] = set()
    while True:
        before = await _next_change(mount, blamed, seen, log)
        try:
            await mount.reload()
            blamed = set()
            log.write(logging.INFO, "reloaded", script=str(mount.path), tools=len(mount.script.spec.tools))
        except McpshError as error:
            blamed = (
                {diagnostic.where.file for diagnostic in error.diagnostics}
                if isinstance(error, ScriptError)
                else blamed
            )
            message = "the changed script does not load; serving the last good version"
            if not mount.is_live:
                message = "the changed script does not load; its calls fail until it is mended"
            log.write(logging.ERROR, message, detail=str(error))
        seen = _fingerprints(mount, blamed)
        # A file that changed during the load needs another. If it does so twice running, the script writes it.
        changed = {file for file in before.keys() & seen.keys() if before[file] != seen[file]}
        seen |= {file: before[file] for file in changed - changed_by_load}
        changed_by_load = changed - {mount.path, mount.script.path}


async def _next_change(mount: Mount, blamed: set[Path], seen: Fingerprints, log: Log) -> Fingerprints:
    """Wait until a reload is due, and return the state of the files at that moment."""

    def is_due() -> bool:
        return mount.wants_reload or _fingerprints(mount, blamed) != seen

    while not is_due():
        # We watch folders, because editors save by replacing the file. The timeout makes the first yield come after
        # the watch has begun, so that a change made before that is not missed.
        folders = {file.parent for file in seen if file.parent.is_dir()}
        watch = watchfiles.awatch(
            *folders, watch_filter=None, recursive=False, step=100, rust_timeout=1000, yield_on_timeout=True
        )
        try:
            async with aclosing(watch):
                async for _ in watch:
                    if is_due():
                        break
        except Exception as error:  # such as over a neighbour whose name is not UTF-8, or with no watches left
            log.write(logging.DEBUG, "watching failed; trying again", detail=describe(error))
            await asyncio.sleep(1)
    return _fingerprints(mount, blamed)


def _fingerprints(mount: Mount, others: set[Path]) -> Fingerprints:
    content = mount.script.content
    awaited = content.awaited if isinstance(content, Translation) else ()
    added = (Path(name) for pattern in awaited for name in glob.glob(pattern))
    return {file: _fingerprint(file) for file in (mount.path, *mount.script.spec.files, *added, *others)}


def _fingerprint(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
