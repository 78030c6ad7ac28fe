"""What a caller's scopes let them follow, and the error for what they do not."""

from collections.abc import Iterable

from mcpsh.calls.caller import Caller
from mcpsh.schema.patterns import OutOfTime
from mcpsh.script.registry import Registry
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError

SCOPES_KEY = "requiredScopes"  # in an error's data. HTTP makes a challenge of it


def needed_for(registry: Registry, uri: str) -> tuple[str, ...]:
    """Those of the resource that a read of this URI would reach."""
    try:
        found = registry.resource_at(uri)
    except OutOfTime:
        return tuple(scope for entry in registry.resources.values() for scope in entry.scopes)
    return found[0].scopes if found else ()


def may_follow(caller: Caller, registry: Registry, uri: str) -> bool:
    return not caller.grant or caller.has(needed_for(registry, uri))


def followable(caller: Caller, registry: Registry, uris: list[str]) -> list[str]:
    """Raises RpcError instead of leaving any out, if the caller's client can get more scopes."""
    allowed = [uri for uri in uris if may_follow(caller, registry, uri)]
    if allowed != uris and caller.steps_up:
        raise refusal_to_follow(caller, registry, uris)
    return allowed


def refusal_to_follow(caller: Caller, registry: Registry, uris: Iterable[str]) -> RpcError:
    needed = sorted({scope for uri in uris for scope in needed_for(registry, uri)})
    message = f"Permission denied: following that needs the scopes {' '.join(needed)}."
    return RpcError(INVALID_PARAMS, message, {SCOPES_KEY: needed} if caller.steps_up else None)
