"""Serve bash functions as an MCP server. These names are the whole Python API; see docs/python.md."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcpsh.api import Server, asgi_app
    from mcpsh.base import __version__ as __version__
    from mcpsh.base.errors import McpshError

__all__ = ["McpshError", "Server", "asgi_app"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the command line does not pay for it."""
    if name not in (*__all__, "__version__"):
        raise AttributeError(f"module 'mcpsh' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("mcpsh.api" if name in __all__ else "mcpsh.base"), name)
