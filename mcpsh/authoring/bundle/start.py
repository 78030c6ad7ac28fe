"""A bundle's entry point, which `uv run` starts. It is copied into the bundle, and never imported."""

import json
import os
import sys
from pathlib import Path

_SET_BY_UV = ("VIRTUAL_ENV", "UV", "UV_RUN_RECURSION_DEPTH")
_USUAL_FOLDERS = ("~/.local/bin", "/opt/homebrew/bin", "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin")


def _environment() -> dict[str, str]:
    """Return the environment without uv's additions, and without the settings that the client did not fill in."""
    ours = os.path.realpath(Path(sys.prefix, "bin"))
    folders = [folder for folder in os.get_exec_path() if folder and os.path.realpath(folder) != ours]
    folders += filter(os.path.isdir, map(os.path.expanduser, _USUAL_FOLDERS))  # desktop clients have almost no PATH
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in _SET_BY_UV and value != f"${{user_config.{name}}}"
    }
    return kept | {"PATH": os.pathsep.join(dict.fromkeys(folders))}


if __name__ == "__main__":
    bundle = Path(__file__).resolve().parent
    # Not in the manifest: a client may run this file by a command of its own, and --read-only must still hold.
    serving = json.loads((bundle / "serve.json").read_bytes())
    os.chdir(bundle / serving["folder"])
    command = [sys.executable, "-P", "-m", "mcpsh", "serve", *serving["arguments"]]
    os.execve(sys.executable, command, _environment())
