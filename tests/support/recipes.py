"""Runs the manual's recipe for an identity provider, as it is written."""

import re
import shlex

from tests.support.needs import ROOT
from tests.support.team import Team

RESOURCE = "https://mcp.example.com/mcp"
SCRIPT = '# @scope deploy\ntool_deploy() { echo "$MCP_CALLER"; }\n'
SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/providers.md").read_text()))


def follow(name, folder, **changes):
    """The recipe's server. `changes` give other values to --oauth-* flags, and must keep it off the real provider."""
    command = re.search(r"(?ms)^mcpsh serve ops.sh --http 8000 (.*?)^```", SECTIONS[name])[1]
    words = shlex.split(command.replace("\\\n", ""))
    flags = dict(zip(words[::2], words[1::2], strict=True)) | {f"--oauth-{key}": changes[key] for key in changes}
    (folder / "callers.toml").write_text(re.search(r"(?ms)^```toml\n(.*?)^```", SECTIONS[name])[1])
    (folder / "ops.sh").write_text(SCRIPT)
    given = (word for pair in flags.items() if pair[1] for word in pair)
    return Team(folder, *given, script=folder / "ops.sh", cwd=folder)
