"""The two hooks that a legacy server may have around a tool, and the bash that runs them where no core does."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from mcpsh.script.scanner import SourceFile, defined_on
from mcpsh.shell.manifest import Manifest

BEFORE_HOOK = "mcp_before_tool_call"
_, _ASK, _REFUSE, WATCH = Path(__file__).with_suffix(".bash").read_text().strip().split("\n\n")
_NAMES_A_CANCEL_HOOK = r"""\$\{?\w+\}?"?_cancel\b"""


class Hooks(NamedTuple):
    """Which hooks there are."""

    before: bool = False  # mcp_before_tool_call
    on_cancel: bool = False  # tool_x_cancel

    @classmethod
    def asked_for(cls, sources: Mapping[Path, SourceFile], manifest: Manifest) -> "Hooks":
        """Return the hooks that the server's code would run. Otherwise those names are ordinary functions."""
        if not (manifest.takeover and manifest.takeover.original):
            return cls(before=True)
        lines = [line for source in sources.values() for _, line in source.code]
        return cls(
            any(BEFORE_HOOK in line and defined_on(line) != BEFORE_HOOK for line in lines),
            any(re.search(_NAMES_A_CANCEL_HOOK, line) for line in lines),
        )

    def among(self, defined: Collection[str], tools: Collection[str]) -> "Hooks":
        """Return those of these hooks that are `defined`, for any of the functions `tools`."""
        cancels = any(f"{function}_cancel" in defined for function in tools)
        return Hooks(self.before and BEFORE_HOOK in defined, self.on_cancel and cancels)

    def definitions(self) -> str:
        """Return bash that defines `mcp_hooks FUNCTION ARGUMENTS`, which returns only if the tool is still to run."""
        steps = ["[[ -z $mcp_hooks_ran ]] || return 0 # one tool is calling another", "mcp_hooks_ran=yes"]
        steps += ['mcp_hook_ask "${1#tool_}" "$2"'] * self.before + ['mcp_hook_watch "$1" "$2"'] * self.on_cancel
        main = "mcp_hooks_ran=\nmcp_hooks() {\n" + "".join(f"  {step}\n" for step in steps) + "}"
        return "\n\n".join([_ASK, _REFUSE] * self.before + [WATCH] * self.on_cancel + [main])

    def wrapper(self) -> str | None:
        """Return the code for `ToolSpec.wrapper`."""
        call = '"$__mcpsh_wrapped" "$__mcpsh_wrapped_argument"'
        return f"{self.definitions()}\nmcp_hooks {call}\n{call}" if any(self) else None
