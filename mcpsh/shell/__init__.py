"""The bash engine: a resident shell sources a script once, and forked workers run its functions.

Nothing here knows about MCP.
"""

from pathlib import Path

RUNTIME = Path(__file__).resolve().parent
RUNTIME_FILES = [f"{RUNTIME}/{name}.bash" for name in ("runtime", "helpers", "loading", "tracing")]
SOURCE_THE_SCRIPT = 'source "$__mcpsh_script"'
