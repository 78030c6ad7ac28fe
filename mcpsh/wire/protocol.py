"""The revisions of MCP and what each one knows, and the params of each method.

No other module compares version strings.
"""

import logging
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.jsontext import Json
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError


class Revision(NamedTuple):
    name: str
    is_stateless: bool = False
    has_batches: bool = False
    has_annotations: bool = True  # and audio, progress messages and the completions capability
    has_structure: bool = True  # structured results, titles, resource links and elicitation
    has_icons: bool = False  # and a server's website
    has_elicitation_ids: bool = False  # in URL mode


STATELESS = Revision("2026-07-28", is_stateless=True, has_icons=True)
HANDSHAKE = {
    revision.name: revision
    for revision in (
        Revision("2025-11-25", has_icons=True, has_elicitation_ids=True),
        Revision("2025-06-18"),
        Revision("2025-03-26", has_batches=True, has_structure=False),
        Revision("2024-11-05", has_annotations=False, has_structure=False),
    )
}
NEWEST_HANDSHAKE = next(iter(HANDSHAKE.values()))

TASKS = "io.modelcontextprotocol/tasks"  # an extension of the stateless revision
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

# The protocol's log levels, least severe first, each with ours (MCP server/utilities/logging, "Log Levels").
LOG_LEVELS = {
    "debug": logging.DEBUG,
    **dict.fromkeys(("info", "notice"), logging.INFO),
    "warning": logging.WARNING,
    **dict.fromkeys(("error", "critical", "alert", "emergency"), logging.ERROR),
}

_TRACE_PARENT = r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
_TRACE_STATE = r"[ -~]{1,512}"
_MAX_FAULTS_SHOWN = 5


def trace_context_of(meta: Json) -> dict[str, str]:
    """Return the W3C trace context in a request's `_meta`. What is malformed is ignored, as that standard asks.

    MCP 2026-07-28 basic, "OpenTelemetry trace context".
    """
    parent, state = meta.get("traceparent"), meta.get("tracestate")
    if not (isinstance(parent, str) and re.fullmatch(_TRACE_PARENT, parent)):
        return {}
    has_state = isinstance(state, str) and re.fullmatch(_TRACE_STATE, state)
    return {"traceparent": parent, "tracestate": str(state)} if has_state else {"traceparent": parent}


# A rule takes a value and its dotted path, and adds the path and a message to the list for each fault in it.
Rule = Callable[[Any, str, list[tuple[str, str]]], None]


def _rule(fits: Callable[[Any], bool], expected: str) -> Rule:
    return lambda value, path, faults: None if fits(value) else faults.append((path, f"Input should be {expected}"))


def _one_of(choices: Collection[str]) -> Rule:
    *others, last = map(repr, choices)
    return _rule(lambda value: isinstance(value, str) and value in choices, f"{', '.join(others)} or {last}")


_STRING = _rule(lambda value: isinstance(value, str), "a valid string")
_OBJECT = _rule(lambda value: isinstance(value, dict), "a valid dictionary")
_BOOLEAN = _rule(lambda value: isinstance(value, bool), "a valid boolean")
_TOKEN = _rule(lambda value: type(value) in (str, int), "a string or an integer")
_LEVEL = _one_of(LOG_LEVELS)


def _fields(**rules: Rule) -> Rule:
    """Return the rule for an object with these fields. A name that ends in `_` is optional, and may be null."""
    fields = [(name.removesuffix("_"), rule, name.endswith("_")) for name, rule in rules.items()]

    def check(value: Any, path: str, faults: list[tuple[str, str]]) -> None:
        if not isinstance(value, dict):
            return _OBJECT(value, path, faults)
        for name, rule, is_optional in fields:
            if name not in value and not is_optional:
                faults.append((f"{path}.{name}", "Field required"))
            elif value.get(name) is not None or not is_optional:
                rule(value[name], f"{path}.{name}", faults)
        return None

    return check


def _object_of(rule: Rule) -> Rule:
    def check(value: Any, path: str, faults: list[tuple[str, str]]) -> None:
        _OBJECT(value, path, faults)
        for name, item in value.items() if isinstance(value, dict) else ():
            rule(item, f"{path}.{name}", faults)

    return check


def _strings(most: int) -> Rule:
    def check(value: Any, path: str, faults: list[tuple[str, str]]) -> None:
        if not isinstance(value, list):
            faults.append((path, "Input should be a valid list"))
        elif len(value) > most:
            faults.append((path, f"List should have at most {most} items after validation, not {len(value)}"))
        else:
            for index, item in enumerate(value):
                _STRING(item, f"{path}.{index}", faults)

    return check


class Params:
    """The params that a method takes, beside `_meta`."""

    def __init__(self, **rules: Rule) -> None:
        self._rule = _fields(_meta_=_fields(progressToken_=_TOKEN, **{f"{LOG_LEVEL_KEY}_": _LEVEL}), **rules)

    def check(self, params: Any) -> Any:
        """Return the params as they came, or {} for none. Raises RpcError."""
        params, faults = {} if params is None else params, list[tuple[str, str]]()
        self._rule(params, "", faults)
        if faults:
            said = (f"{text.shorten(path[1:]) or 'params'}: {why}" for path, why in faults[:_MAX_FAULTS_SHOWN])
            raise RpcError(INVALID_PARAMS, f"Invalid params. {'; '.join(said)}.")
        return params


_RETRY = {"requestState_": _STRING, "inputResponses_": _object_of(_OBJECT)}

NONE = Params()
INITIALIZE = Params(protocolVersion=_STRING, capabilities_=_OBJECT, clientInfo_=_OBJECT)
PAGE = Params(cursor_=_STRING)
NAMED = Params(name=_STRING, arguments_=_OBJECT, **_RETRY)
URI = Params(uri=_STRING, **_RETRY)
TASK = Params(taskId=_STRING)
TASK_UPDATE = Params(taskId=_STRING, inputResponses=_RETRY["inputResponses_"])
LEVEL = Params(level=_LEVEL)
COMPLETE = Params(
    ref=_fields(type=_one_of(["ref/prompt", "ref/resource"]), name_=_STRING, uri_=_STRING),
    argument=_fields(name=_STRING, value=_STRING),
    context_=_fields(arguments_=_object_of(_STRING)),
)
LISTEN = Params(
    notifications=_fields(
        toolsListChanged_=_BOOLEAN,
        promptsListChanged_=_BOOLEAN,
        resourcesListChanged_=_BOOLEAN,
        resourceSubscriptions_=_strings(most=1000),
        taskIds_=_strings(most=100),
    )
)
