"""The bash engine: a resident shell sources a script once, and forked workers run its functions.

Nothing here knows about MCP.
"""
