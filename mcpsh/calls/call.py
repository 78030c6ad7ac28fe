"""One try at a call, on one loaded script: admit, validate, confirm, run, classify, fit.

One call, which may take several attempts: after each question, and on a new shell if its own has died.

This is the boundary. Whatever goes wrong inside comes out as a Failure, and is reported exactly once.

Suggests values for an argument of a prompt or a resource template.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from anyio import to_thread

from mcpsh.base import log
from mcpsh.base.errors import McpshError, NotStarted
from mcpsh.base.jsontext import Json
from mcpsh.calls import arguments, elicitation, rendering
from mcpsh.calls.classify import Success, blame_sandbox, classify
from mcpsh.calls.context import Client, Errand, Host, Relay, ScriptSource
from mcpsh.calls.elicitation import MOST_ROUNDS, Answer, Elicitation, Question
from mcpsh.calls.events import CallEnded, CallStarting
from mcpsh.calls.failures import Failed, Failure, internal_error, not_configured, not_started, out_of_scope
from mcpsh.calls.loaded import LoadedScript
from mcpsh.calls.paging import Budget
from mcpsh.calls.runner import Runner
from mcpsh.calls.running import Invocation, RunRecord
from mcpsh.config.settings import JOB_SECONDS, Limits
from mcpsh.schema import params
from mcpsh.schema.validation import Schema
from mcpsh.script.specs import ToolSpec
from mcpsh.shell.pool import ShellGone


class JobSpec(NamedTuple):
    """A call that has passed every check, and is to run as a job."""

    script: LoadedScript
    entry: ToolSpec
    client: Client
    arguments: Json
    answers: Sequence[Answer]
    concurrency: int


class Accepted(NamedTuple):
    job_id: str


HandOver = Callable[[JobSpec], Awaitable[Accepted]]


class Attempt(NamedTuple):
    errand: Errand
    host: Host
    client: Client
    source: ScriptSource
    script: LoadedScript
    entry: ToolSpec
    hand_over: HandOver | None  # with none, a @background tool runs here
    on_start: Callable[[], None]  # just before the function runs, or is handed over. It may raise Failed

    async def make(
        self, given: Json, dialogue: Elicitation
    ) -> tuple[Success | Failure | Accepted | list[Question], RunRecord | None]:
        """The verdict or the questions to ask first, and the record of the run. Raises Failed or NotStarted."""
        entry, limiter, spec = self.entry, self.host.limiter, self.script.spec
        stated = limiter.stated_limits(entry, spec)
        limits = stated.over(spec.defaults._replace(timeout=JOB_SECONDS) if self.errand.follow else spec.defaults)
        if entry.background and self.hand_over:
            if asked := dialogue.needed_first(entry, (await self._bind(given)).values):
                return asked, None
            self.on_start()
            handover = JobSpec(self.script, entry, self.client, given, dialogue.answers, limits.concurrency)
            return await self.hand_over(handover), None
        budget = Budget.of(stated.max_output)
        async with limiter.slot(self.source, entry, limits.concurrency, self.client.caller.name):
            await self.client.wait_until_reading()
            bound = await self._bind(given)
            if asked := dialogue.needed_first(entry, bound.values):
                return asked, None
            events = Relay(self.host, self.client, entry.name, self.errand, may_cut=not stated.max_output)
            runner = Runner(self.script, self.host.redactor)
            self.on_start()
            began = time.time()
            record = await runner.run(self._invocation(bound, dialogue, limits, budget), events)
        if record.questions and not record.misuse:
            return [Question(helper, words) for helper, *words in record.questions], record
        if entry.output:  # validating it can take long
            verdict = await to_thread.run_sync(classify, entry, limits, record)
        else:
            verdict = classify(entry, limits, record)
        if sandbox := self.script.sandbox:
            hosts = sandbox.refused_hosts(began)
            verdict = blame_sandbox(verdict, entry, record, lambda said: sandbox.explain(said, self.script.cwd, hosts))
        if self.client.is_model:
            verdict = rendering.fit(verdict, entry, limits, budget, record, events.begin_output)
        if self._pages:
            verdict = rendering.within(verdict, budget, events.begin_output)
        return verdict, record

    @property
    def _pages(self) -> bool:
        """A prompt or a resource is the user's choice, and goes to the model whole."""
        return self.client.is_model and self.entry.kind == "tool"

    async def _bind(self, given: Json) -> arguments.Bound:
        def roots() -> arguments.Roots:
            return arguments.Roots(self.script.cwd, self.script.settings_of(self.entry))

        if arguments.is_quick_to_check(self.entry, given):
            return arguments.bind(self.entry, given, roots)
        return await to_thread.run_sync(arguments.bind, self.entry, given, roots, abandon_on_cancel=True)

    def _about_the_request(self, parameters: Collection[str]) -> dict[str, str]:
        caller = self.client.caller
        scopes = sorted(caller.grant.scopes) if caller.grant else self.script.spec.scopes
        trace = {
            key.upper(): value for key, value in self.client.trace_context.items() if key.upper() not in parameters
        }
        return {"MCP_CALLER": caller.name, "MCP_CALLER_SCOPES": " ".join(scopes), **trace}

    def _invocation(self, bound: arguments.Bound, dialogue: Elicitation, limits: Limits, budget: Budget) -> Invocation:
        entry = self.entry
        variables = bound.variables | dialogue.variables()
        if supported := elicitation.supported_by(self.client.capabilities):
            variables["__mcpsh_capabilities"] = " ".join(supported)
        values = self.script.settings_of(entry) if entry.env else {}
        if entry.wrapper:
            variables |= {"__mcpsh_wrapped": entry.function, "__mcpsh_wrapped_argument": bound.argument}
        return Invocation(
            self.errand.id,
            entry.name,
            "eval" if entry.wrapper else entry.function,
            entry.wrapper or bound.argument,
            variables,
            {env.name: values[env.name] for env in entry.env} | self._about_the_request(variables),
            limits.timeout,
            limits.max_output,
            merges_stderr=limits.stderr == "merge",
            trace=self.host.trace,
            is_idempotent=entry.is_idempotent,
            output_schema=entry.output.written if entry.output else None,
            mime_type=entry.mime_type,
            is_resource=entry.kind == "resource",
            reports_lines=entry.reports_lines,
            is_followed=bool(self.errand.follow),
            model_budget=budget if self._pages else (),
        )


Result = Success | Failure | Accepted | Elicitation  # a dialogue has questions that the client answers in a new request
Done = TypeVar("Done", bound=Result)

_MOST_SHELLS = 5


class Call:
    def __init__(
        self,
        host: Host,
        client: Client,
        kind: str,
        name: str,
        arguments: Json,
        errand: Errand | None = None,
        hand_over: HandOver | None = None,
    ) -> None:
        self.errand = errand or Errand()
        self.id = self.errand.id
        self._hand_over = hand_over
        self._host = host
        self._client = client
        self._kind = kind
        self._name = name
        self._arguments = arguments
        self._event = CallStarting(self.id, client.caller, kind, name, arguments)
        self._has_started = False
        self._started = time.monotonic()
        self._record: RunRecord | None = None  # of its last run

    def refuse(self, failure: Failure) -> Failure:
        failure = failure.masked(self._host.redactor)
        if self._client.is_model and self._kind == "tool":
            failure = rendering.failure_within(
                failure, Budget(), Relay(self._host, self._client, errand=self.errand).begin_output
            )
        self._report(failure)
        return failure

    async def perform(
        self,
        source: ScriptSource,
        entry: ToolSpec,
        dialogue: Elicitation,
        derive: Callable[[ToolSpec], ToolSpec] = lambda e: e,
    ) -> Result:
        """`derive` gives the function to run, where that is not the entry's own."""
        return await self._guard(lambda: self._on_a_live_shell(source, entry, dialogue, derive))

    async def perform_our_own(self, work: Callable[[], Awaitable[Done]]) -> Done | Failure:
        """For a tool that needs no script."""

        async def start_and_work() -> Done:
            self._start()
            return await work()

        return await self._guard(start_and_work)

    def _start(self) -> None:
        if not self._has_started:
            self._host.audit(self._event)
        self._has_started = True

    async def _guard(self, work: Callable[[], Awaitable[Done]]) -> Done | Failure:
        try:
            result = await work()
        except Failed as failed:
            return self.refuse(failed.failure)
        except NotStarted as error:
            return self.refuse(not_started(self._name, "retryable_transient_error", error.reason, 1, str(error)))
        except Exception as error:
            return self.refuse(internal_error(self._name, log.describe(error)))
        except BaseException:
            self._report(None)
            raise
        self._report(result)
        return result

    async def _on_a_live_shell(
        self, source: ScriptSource, asked: ToolSpec, dialogue: Elicitation, derive: Callable[[ToolSpec], ToolSpec]
    ) -> Result:
        self._check_allowed(asked)
        if not self.errand.follow:  # a job was counted when it was accepted
            self._host.limiter.check_rate(asked.name, self._client.caller.name)
        for _ in range(_MOST_SHELLS):
            with suppress(ShellGone):  # which means that the function did not start
                async with source.lease() as script:
                    entry = self._as_it_is_now(asked, script, derive)
                    attempt = Attempt(
                        self.errand, self._host, self._client, source, script, entry, self._hand_over, self._start
                    )
                    return await self._converse(attempt, dialogue)
        raise NotStarted(f"{_MOST_SHELLS} shells in a row ended before they could run it")

    def _as_it_is_now(self, asked: ToolSpec, script: LoadedScript, derive: Callable[[ToolSpec], ToolSpec]) -> ToolSpec:
        """A new shell has read the script again, so the function and its guards may have changed."""
        entry = script.spec.of_kind(asked.kind).get(asked.key)
        if not entry:
            raise McpshError(f"{asked.function} is no longer served by the script")
        if (entry := derive(entry)) is not asked:
            self._check_allowed(entry)
        if missing := script.missing_for(entry):
            raise Failed(not_configured(entry.name, missing))
        return entry

    def _check_allowed(self, entry: ToolSpec) -> None:
        if reason := self._client.caller.refusal(entry):
            message = f"Tool unavailable: {entry.name}. Reason: {reason}. Use another tool, or tell the user."
            raise Failed(Failure("policy_blocked", (message,)))
        if not self._client.caller.has(entry.scopes):
            raise Failed(out_of_scope(entry.name, entry.scopes))

    async def _converse(self, attempt: Attempt, dialogue: Elicitation) -> Result:
        while True:
            verdict, self._record = await attempt.make(self._arguments, dialogue)
            if not isinstance(verdict, list):
                return verdict
            elicitation.check_can_ask(self._name, verdict, self._client.capabilities)
            dialogue.ask(verdict)
            if dialogue.rounds > MOST_ROUNDS:
                why = "a question needs a valid answer, and the same words in every replay"
                return internal_error(self._name, f"no result after {MOST_ROUNDS} rounds; {why}")
            responses = await self._client.answer(dialogue.open)
            if not responses:
                return dialogue
            await dialogue.hear(responses)

    def _report(self, result: Result | None) -> None:
        record, failure = self._record, result if isinstance(result, Failure) else None
        outcome = {Success: "ok", Elicitation: "input_required", Accepted: "accepted"}.get(type(result), "cancelled")
        # In a success, bash carried on after its complaint, as it does after a mistyped command.
        complaint = record.complaints[0] if record and record.complaints else None
        self._host.report(
            CallEnded(
                self._event,
                failure.code if failure else outcome,
                bool(failure),
                failure.outcome.level if failure else logging.INFO,
                round((time.monotonic() - self._started) * 1000, 1),
                record.status if record else None,
                failure.detail if failure else complaint,
                record.stderr if record else "",
                result.job_id if isinstance(result, Accepted) else None,
            )
        )


async def suggest(
    host: Host, client: Client, source: ScriptSource, entry: ToolSpec, name: str, values: Mapping[str, str]
) -> list[str]:
    """The lines that the `@complete` function prints, or the `enum=` choices, that start with `values[name]`."""
    param = next((param for param in entry.params if param.name == name), None)
    choices = [arguments.as_word(choice) for choice in param.schema.get("enum", ())] if param else []
    if name in entry.completers:
        given = {p.name: values[p.name] for p in entry.params if values.get(p.name) or p.name == name}
        call = Call(host, client, "completion", entry.name, given)
        result = await call.perform(source, entry, Elicitation(), partial(_completer, name))
        choices = result.text.splitlines() if isinstance(result, Success) else []
    typed = values[name].lower()
    return [choice for choice in dict.fromkeys(choices) if choice and choice.lower().startswith(typed)]


def _completer(name: str, entry: ToolSpec) -> ToolSpec:
    """It takes the same parameters, all optional, and the unfinished one as a plain string."""
    optional = [
        params.build(name, "string", {}, "") if p.name == name else p._replace(required=False) for p in entry.params
    ]
    schema = Schema(params.object_schema(optional))
    return entry._replace(
        function=entry.completers[name],
        scopes=entry.completer_scopes.get(name, entry.scopes),
        input=schema,
        params=tuple(optional),
        output=None,
        confirm=None,
        asks=(),
        mime_type=None,
    )
