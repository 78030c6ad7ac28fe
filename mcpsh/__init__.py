"""Serve bash functions as an MCP server. These names are the whole Python API; see docs/python.md."""

from typing import TYPE_CHECKING, Any

from mcpsh.base import __version__ as __version__

if TYPE_CHECKING:
    from mcpsh.api import Server, asgi_app
    from mcpsh.base.errors import McpshError

__all__ = ["McpshError", "Server", "asgi_app"]


def __getattr__(name: str) -> Any:
    """So that the command line does not pay for the API's imports."""
    if name not in __all__:
        raise AttributeError(f"module 'mcpsh' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("mcpsh.api"), name)
