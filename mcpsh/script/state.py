"""`$MCP_STATE_DIR`: a private folder for each script and caller, which lasts between calls and restarts.

The folders lie inside the default store of jobs. No policy may grant any of that, so a sandbox has only its own.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from mcpsh.base.errors import McpshError
from mcpsh.config.kinds import OWNER
from mcpsh.script.guards import Declaration


class StateFolder(NamedTuple):
    """A state folder that exists."""

    path: Path
    inode: int  # a sandbox's grant does not hold for a folder that has been deleted and made again


def make_folder(declared: Declaration, caller: str) -> StateFolder:
    """Return a caller's folder for a script, and make it if it is missing. Raises McpshError."""
    path, store = declared.source.path, declared.config.default_store
    of_script = _folder_name(path.stem, f"{declared.script.prefix} {path}")
    folder = declared.config.state_root / of_script / (OWNER if caller == OWNER else _folder_name(caller, caller))
    try:
        if not folder.is_dir():
            for each in (store, *reversed(folder.parents[:2]), folder):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
        return StateFolder(Path(os.path.realpath(folder)), folder.stat().st_ino)
    except OSError as error:
        fix = "Set XDG_STATE_HOME to a folder that the server may write to."
        raise McpshError(f"cannot make {folder} for $MCP_STATE_DIR: {error.strerror}", fix) from None


def _folder_name(label: str, identity: str) -> str:
    """Return one plain file name. The digest keeps names apart that differ only in case or in other characters."""
    import hashlib  # it loads OpenSSL, which a plain server does without

    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{re.sub('[^A-Za-z0-9]', '_', label[:40])}-{digest}"
