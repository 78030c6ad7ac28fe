"""The protocol revisions, and what each one knows. No other module compares version strings.

The protocol's log levels (MCP server/utilities/logging, "Log Levels").

The W3C trace context that a request may carry in `_meta` (MCP 2026-07-28 basic, "OpenTelemetry trace context").

The params of each method, as schemas for pydantic's core.

Importing that would be a tenth of a start, so it waits for params that are not plainly right.
"""

import logging
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.jsontext import Json
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError

if TYPE_CHECKING:
    from pydantic_core import SchemaValidator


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


LOG_LEVELS = {  # least severe first, with our own level for each
    "debug": logging.DEBUG,
    **dict.fromkeys(("info", "notice"), logging.INFO),
    "warning": logging.WARNING,
    **dict.fromkeys(("error", "critical", "alert", "emergency"), logging.ERROR),
}


_PARENT = r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
_STATE = r"[ -~]{1,512}"


def trace_context_of(meta: Json) -> dict[str, str]:
    """What is malformed is ignored, as W3C Trace Context asks."""
    parent, state = meta.get("traceparent"), meta.get("tracestate")
    if not (isinstance(parent, str) and re.fullmatch(_PARENT, parent)):
        return {}
    has_state = isinstance(state, str) and re.fullmatch(_STATE, state)
    return {"traceparent": parent, "tracestate": str(state)} if has_state else {"traceparent": parent}


# By instance, because pydantic's own string type refuses lone surrogates, which calls explain better.
_STRING: Json = {
    "type": "custom-error",
    "schema": {"type": "is-instance", "cls": str},
    "custom_error_type": "string_type",
}
_OBJECT: Json = {"type": "dict", "strict": True}
_BOOLEAN: Json = {"type": "bool", "strict": True}
_LEVEL: Json = {"type": "literal", "expected": list(LOG_LEVELS)}
_TOKEN: Json = {
    "type": "custom-error",
    "schema": {"type": "union", "choices": [_STRING, {"type": "int", "strict": True}]},
    "custom_error_type": "token",
    "custom_error_message": "Input should be a string or an integer",
}


def _fields(**fields: Json) -> Json:
    """A name that ends in `_` is optional, and may be null."""
    return {
        "type": "typed-dict",
        "fields": {
            name.removesuffix("_"): {
                "type": "typed-dict-field",
                "schema": {"type": "nullable", "schema": kind} if name.endswith("_") else kind,
                "required": not name.endswith("_"),
            }
            for name, kind in fields.items()
        },
    }


def _object_of(kind: Json) -> Json:
    return {"type": "dict", "values_schema": kind}


def _strings(most: int) -> Json:
    return {"type": "list", "items_schema": _STRING, "max_length": most}


def _is_plainly(kind: Json, value: Any) -> bool:
    """False also for the kinds that a usual request does not have."""
    if kind["type"] == "typed-dict" and type(value) is dict:
        return all(
            _is_plainly(field["schema"], value[name]) if name in value else not field["required"]
            for name, field in kind["fields"].items()
        )
    if kind["type"] == "nullable":
        return _is_plainly(kind["schema"], value)
    if type(value) is str:
        return kind is _STRING or kind is _TOKEN or value in kind.get("expected", ())
    return (kind is _OBJECT and type(value) is dict) or (kind is _TOKEN and type(value) is int)


class Params:
    def __init__(self, **fields: Json) -> None:
        self.schema = _fields(_meta_=_fields(progressToken_=_TOKEN, **{f"{LOG_LEVEL_KEY}_": _LEVEL}), **fields)

    def check(self, params: Any) -> Any:
        """The params as they came, or {} for none."""
        params = {} if params is None else params
        if not _is_plainly(self.schema, params):
            self._validate(params)
        return params

    @cached_property
    def _validator(self) -> "SchemaValidator":
        from pydantic_core import SchemaValidator

        return SchemaValidator(self.schema)

    def _validate(self, params: Any) -> None:
        from pydantic_core import ValidationError

        try:
            self._validator.validate_python(params)
        except ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)[:5]
            said = "; ".join(f"{text.shorten('.'.join(map(str, f['loc']))) or 'params'}: {f['msg']}" for f in faults)
            raise RpcError(INVALID_PARAMS, f"Invalid params. {said}.") from None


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
    ref=_fields(type={"type": "literal", "expected": ["ref/prompt", "ref/resource"]}, name_=_STRING, uri_=_STRING),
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
