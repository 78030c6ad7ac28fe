"""Leaves a script's EXIT trap to the last of its copies on this machine.

A server goes on until its jobs end, so it overlaps with the next one. If both have `trap 'rm -rf $WORK' EXIT`, the
first to exit would delete the other's folder. So copies whose traps would do the same thing share a file lock.
"""

import fcntl
import hashlib
import json
import os
import re
from pathlib import Path

from mcpsh.loading.script import LoadedScript
from mcpsh.script.syntax import text_of


def share_exit_trap(script: LoadedScript, folder: Path) -> None:
    """Have a script's shell skip its EXIT trap if another copy is left that will do the same. This blocks."""
    code = _code_of_trap(script)
    if re.search(r"\$\{?(?:[$!]|BASHPID)", code):  # it names this copy's own process
        return
    variables = script.manifest.variables
    values = [variables.get(name) for name in re.findall(r"\$\{?[#!]?(\w+)", code)]
    key = hashlib.sha256(json.dumps([str(script.path), str(script.cwd), code, values]).encode()).hexdigest()[:32]
    path = folder / f"trap-{key}.lock"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError:
        return  # then no job can be stored there either
    fcntl.flock(lock, fcntl.LOCK_SH)

    def is_last() -> bool:
        try:
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink(missing_ok=True)
        except BlockingIOError:
            return False
        finally:
            os.close(lock)
        return True

    script.shell.should_run_exit_trap = is_last


def _code_of_trap(script: LoadedScript) -> str:
    """Return the trap's text, with that of each function that it may call."""
    functions = {text_of(node.child_by_field_name("name")): node for _, node, _ in script.syntax_tree.definitions}
    texts = [script.manifest.exit_trap]
    for code in texts:  # which grows as it goes
        texts += [text_of(functions.pop(word)) for word in re.findall(r"[\w:.-]+", code) if word in functions]
    return "\n".join(texts)
