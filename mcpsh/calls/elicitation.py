"""Elicitation: the questions that a call asks of its client, and their answers.

It works by replay. A function stops at a question, and runs again from the top with the answers so far. An answer
belongs to the exact words of its question, so if a replay asks something else, that is asked anew.
"""

import base64
import json
import re
import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import Json
from mcpsh.base.redactor import MASK, Redactor
from mcpsh.base.waiting import in_thread
from mcpsh.calls import arguments
from mcpsh.calls.failures import Failed, Failure
from mcpsh.schema import params
from mcpsh.schema.params import Param
from mcpsh.schema.repair import repair
from mcpsh.schema.validation import Schema
from mcpsh.script.specs import ToolSpec

MAX_ROUNDS = 50
LIFETIME_SECONDS = 600  # of an open question
_MAX_USED_STATES = 100_000
CONFIRM, ASK, APPROVE = "@confirm", "@ask", "@approve"
_ELICIT = "elicitation/create"
# Each method has the client capability that it needs, the params that it needs, and its result's main field.
_METHODS = {
    _ELICIT: ("elicitation", ("message",), "action"),
    "sampling/createMessage": ("sampling", ("messages", "maxTokens"), "content"),
    "roots/list": ("roots", (), "roots"),
}


class Answer(NamedTuple):
    """The answer to one question. A job stores these, so the field names are a stored format."""

    key: str
    helper: str
    words: list[str]
    value: str
    accepted: bool


class Question:
    """One question to the client, made from the words of a helper or a tag. Raises ParseError if they are wrong."""

    def __init__(self, helper: str, words: list[str]) -> None:
        self.helper = helper
        self.words = words
        self.name = words[0] if words else ""
        self._field: Param | None = None
        params.check_variable_name(self.name)
        self.method, self._params = self._raw_request() if helper == "mcp_request" else self._form()

    @property
    def asks_for_consent(self) -> bool:
        """Whether it is a tag's question or a yes or no, whose answer is more than a value."""
        return self.helper == ASK or bool(self._field and self._field.schema["type"] == "boolean")

    def request(self, redactor: Redactor) -> Json:
        """Return the `method` and the masked `params` to send."""
        shown = redactor.mask_json(self._params)
        if self._field and shown is not self._params:
            fields = shown["requestedSchema"]["properties"].values()
            for field in (each for each in fields if each.get("default") != self._field.schema.get("default")):
                del field["default"]  # it holds a secret, and the form would send the mask back as the answer
        return {"method": self.method, "params": shown}

    def missing_capability(self, capabilities: Mapping[str, Any]) -> Json:
        return missing_for({"method": self.method, "params": self._params}, capabilities)

    async def read(self, response: Json) -> tuple[str, bool] | None:
        """Return the variable's value and whether the user went along, or None if this is no valid answer."""
        if _METHODS[self.method][2] not in response:
            return None
        if self.method == _ELICIT and response["action"] not in ("accept", "decline", "cancel"):
            return None
        accepted = self.method != _ELICIT or response["action"] == "accept"
        if not self._field:
            return jsontext.compact_ascii(response), accepted
        if not accepted:
            return response["action"] if self.helper == APPROVE else "", False  # only there do the two differ
        content = response.get("content")
        value = content.get(self.name) if isinstance(content, dict) else None
        schema = self._field.schema
        # A client that shows only Yes and No sends no content.
        unsaid = schema.get("default", True if schema["type"] == "boolean" else None)
        value = unsaid if value is None else repair(value, schema, schema)
        word = arguments.as_word(value)
        errors = await in_thread(Schema(schema, checks_formats=True).errors, value)  # a pattern can be slow
        is_valid = not errors and arguments.is_unicode(word) and not arguments.broken_rule(self._field.kind, word)
        return (word, True) if is_valid else None

    def _form(self) -> tuple[str, Json]:
        if len(self.words) < 2 or not all("=" in word for word in self.words[3:]):
            raise ParseError("its arguments are wrong", "Write mcp_ask NAME MESSAGE [TYPE [KEY=VALUE…]].")
        keys = dict(word.split("=", 1) for word in self.words[3:])
        field = self._field = params.for_a_form(self.name, [*self.words, "string"][2], keys)
        shown = {key: value for key, value in field.schema.items() if key != "pattern"}  # forms have no patterns
        if shown.get("format") not in ("email", "uri", "date", "date-time"):
            shown.pop("format", None)
        schema = params.object_schema([field._replace(schema=shown)])
        return _ELICIT, {"message": self.words[1], "requestedSchema": schema}

    def _raw_request(self) -> tuple[str, Json]:
        _, method, written = [*self.words, "", ""][:3]
        if method not in _METHODS:
            raise ParseError(f"{method!r} cannot be asked of a client", f"Use one of {', '.join(_METHODS)}.")
        given = params.typed(written or "{}", "object")
        if not isinstance(given, dict) or not all(name in given for name in _METHODS[method][1]):
            needs = ", ".join(_METHODS[method][1]) or "no fields"
            raise ParseError(f"the params for {self.name} do not fit {method}", f"Give a JSON object with {needs}.")
        return method, given


class NeedsInput(Exception):
    """A call cannot go on until the client has answered these questions."""

    def __init__(self, questions: list[Question]) -> None:
        self.questions = questions


class Elicitation:
    """The questions of one call, open and answered."""

    def __init__(self) -> None:
        self.answers: list[Answer] = []
        self.open: dict[str, Question] = {}  # by their keys on the wire
        self.rounds = 0
        self.call_id: str | None = None  # the id of its first request, which the later ones take over
        self.job: str | None = None  # once the call has become a job, the questions are that job's

    def confirm(self, tool: ToolSpec, values: Json) -> None:
        """Raise NeedsInput until the tool's `@ask` and `@confirm` are answered, and Failed if the user said no."""
        if not (tool.asks or tool.confirm):
            return
        asked = [(ASK, list(words)) for words in tool.asks]
        if tool.confirm:
            values = values | {param.name: MASK for param in tool.params if param.is_secret}
            message = re.sub(r"\{(\w+)\}", lambda at: text.one_line(arguments.as_word(values.get(at[1]))), tool.confirm)
            asked.append((CONFIRM, ["confirm", message, "boolean"]))
        answers = [answer for answer in self.answers if (answer.helper, answer.words) in asked]
        if any(not answer.accepted or (answer.helper == CONFIRM and answer.value != "true") for answer in answers):
            refusal = f"The user declined, so {tool.name} did not run. Ask them what they want to do instead."
            raise Failed(Failure("permission_denied", (refusal,)))
        answered = [(answer.helper, answer.words) for answer in answers]
        if unanswered := [Question(*question) for question in asked if question not in answered]:
            raise NeedsInput(unanswered)

    def ask(self, name: str, questions: list[Question], capabilities: Mapping[str, Any]) -> None:
        """Open a round of questions. Raises Failed if the client has not declared that it can answer them."""
        # MCP client/elicitation, "Capabilities"
        missing = {key: parts for each in questions for key, parts in each.missing_capability(capabilities).items()}
        if missing:
            message = (
                f"{name} needs to ask a question, but this client does not support {' or '.join(missing)}. "
                "Tell the user that it needs a client that does."
            )
            raise Failed(unsupported(message, missing))
        self.rounds += 1
        self.open = {}
        for question in questions:
            taken = {*self.open, *(answer.key for answer in self.answers)}
            keys = (question.name, *(f"{question.name}-{n}" for n in range(2, len(taken) + 2)))
            self.open[next(key for key in keys if key not in taken)] = question

    async def take_responses(self, responses: Mapping[str, Json]) -> None:
        """Keep the valid answers to open questions, and ignore the rest. A replay asks again what is still open."""
        for key, question in self.open.items():
            if key in responses and (answer := await question.read(responses[key])):
                self.answers.append(Answer(key, question.helper, question.words, *answer))
        self.open = {}

    def variables(self) -> dict[str, str | list[str]]:
        """Return the variables of `@ask`, and the arrays in which helpers.bash looks answers up."""
        if not self.answers:
            return {}
        return {
            **{answer.words[0]: answer.value for answer in self.answers if answer.helper == ASK},
            "__mcpsh_questions": ["".join(f"{word}\n" for word in (a.helper, *a.words)) for a in self.answers],
            "__mcpsh_answers": [answer.value for answer in self.answers],
            "__mcpsh_statuses": ["0" if answer.accepted else "1" for answer in self.answers],
        }


def unsupported(message: str, missing_capabilities: Json) -> Failure:
    hint = "Do not retry. Tell the user that it needs another client."
    return Failure("capability_unsupported", (message,), hint=hint, missing_capabilities=missing_capabilities)


def missing_for(request: Json, capabilities: Mapping[str, Any]) -> Json:
    """Return the capability that a client lacks for this request, or {}."""
    name, given = _METHODS[request["method"]][0], request["params"]
    offered = capabilities.get(name)
    parts = set(offered) if isinstance(offered, dict) else set()
    if request["method"] == _ELICIT:
        needed = {"url" if given.get("mode") == "url" else "form"}
        if "url" not in parts:
            needed.discard("form")  # a capability that names no mode means forms
    else:
        needed = {"tools"} if given.keys() & {"tools", "toolChoice"} else set()
    if isinstance(offered, dict) and needed <= parts:
        return {}
    return {name: {part: {} for part in needed}}


def supported_by(capabilities: Mapping[str, Any]) -> list[str]:
    """Return the words that `mcp_supports` succeeds for. `elicitation` means forms, which `mcp_ask` needs."""
    words = []
    for name in ("elicitation", "sampling", "roots"):
        if isinstance(parts := capabilities.get(name), dict):
            if name != "elicitation" or "form" in parts or "url" not in parts:
                words.append(name)
            words += [f"{name}.{part}" for part in ("url", "tools") if part in parts]
    return words


class BadState(Exception):
    """A `requestState` cannot be used. The message completes "The requestState …"."""


class StateId(NamedTuple):
    """What tells one `requestState` from all others, and when it expires."""

    nonce: str
    expires: int


class UsedStates:
    """The states that this process has taken back. It refuses any that is as old as one that it has forgotten."""

    def __init__(self) -> None:
        self._expiries: OrderedDict[str, int] = OrderedDict()
        self._forgotten_until = 0

    def use(self, state: StateId) -> bool:
        """Mark a state as used. Return False if it may have been used before."""
        if state.nonce in self._expiries or state.expires <= self._forgotten_until:
            return False
        expiries = self._expiries
        while expiries and (len(expiries) >= _MAX_USED_STATES or next(iter(expiries.values())) < time.time()):
            self._forgotten_until = max(self._forgotten_until, expiries.popitem(last=False)[1])
        expiries[state.nonce] = state.expires
        return True


def seal(elicitation: Elicitation, key: bytes, request: Json) -> str:
    """Return the `requestState` for an elicitation: encrypted, expiring, and good only for `request`.

    The client must be taken for an attacker here (MCP 2026-07-28 basic/patterns/mrtr). It cannot read the state, so
    questions and answers travel whole, and any replica that has the key can go on from them.
    """
    state = {
        "expires": int(time.time()) + LIFETIME_SECONDS,
        "rounds": elicitation.rounds,
        "job": elicitation.job,
        "id": elicitation.call_id,
        "answers": elicitation.answers,
        "open": {key: [question.helper, question.words] for key, question in elicitation.open.items()},
    }
    sealed = cipher(key).encrypt(json.dumps(state).encode(), _binding(request))
    return ".".join(base64.urlsafe_b64encode(part).decode() for part in (sealed.ciphertext, sealed.nonce))


def unseal(sealed: str, key: bytes, request: Json) -> tuple[Elicitation, StateId]:
    """Return the elicitation in a `requestState`, and the state's id. Raises BadState."""
    from nacl.exceptions import CryptoError

    try:
        ciphertext, nonce = (base64.b64decode(part, b"-_", validate=True) for part in sealed.split("."))
        state = json.loads(cipher(key).decrypt(ciphertext, _binding(request), nonce))
    except (ValueError, CryptoError):
        raise BadState("was not issued by this server for this request") from None
    # A job's questions have a lifetime of their own, and a client that began again would start a second job.
    if state["expires"] < time.time() and not state["job"]:
        raise BadState("has expired")
    elicitation = Elicitation()
    elicitation.rounds, elicitation.job = state["rounds"], state["job"]
    elicitation.call_id = state.get("id")
    elicitation.answers = [Answer(*fields) for fields in state["answers"]]
    elicitation.open = {key: Question(helper, words) for key, (helper, words) in state["open"].items()}
    return elicitation, StateId(nonce.hex(), state["expires"])


def cipher(key: bytes) -> Any:
    """Return an authenticated cipher for a state key."""
    import hashlib

    from nacl.secret import Aead

    return Aead(hashlib.sha256(key).digest())


def _binding(request: Json) -> bytes:
    unrounded = sorted(map(repr, jsontext.exact_numbers(request)))
    return json.dumps(["mcpsh request state 2", request, *unrounded], sort_keys=True).encode()
