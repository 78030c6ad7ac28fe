"""`mcpsh call`, which uses a server from the terminal."""

import logging
import os
import re
import shlex
import sys
from functools import partial
from pathlib import Path

import click

from mcpsh.base import jsontext, text
from mcpsh.base.errors import McpshError, ParseError
from mcpsh.base.jsontext import Json
from mcpsh.calls import failures
from mcpsh.calls.caller import CallRecord, Grant, Origin
from mcpsh.cli import listing, options, running, terminal
from mcpsh.cli.inspecting import inspect_scripts
from mcpsh.cli.running import logging_to
from mcpsh.cli.serve import detach_for_jobs
from mcpsh.config import kinds, resolving
from mcpsh.config.resolving import Config
from mcpsh.loading.starting import guess_spec
from mcpsh.schema import params
from mcpsh.schema.patterns import MatchTimeout
from mcpsh.script.registry import Registry
from mcpsh.script.specs import ToolSpec
from mcpsh.server.local_client import LocalClient
from mcpsh.server.server import McpServer

_WANTS_HELP = "mcpsh.wants_tool_help"


def _complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Return names for the shell's completion. They come from the scripts' text, and no code is run."""
    try:
        config = resolving.resolve(ctx.params["scripts"], {}, resolving.for_scripts(os.environ), is_serving=False)
        specs = [guess_spec(script, config) for script in config.scripts]
        registry = Registry(specs, config.identity)
    except McpshError:
        return []
    names = _names(registry)
    if param.name == "pairs":
        name = ctx.params.get("name") or ""
        entry = registry.find("tool", name) or registry.find("prompt", name)
        names = [f"{each}=" for each in entry.input.document.get("properties", {})] if entry else []
    return [name for name in names if name.startswith(typed)]


def _names(registry: Registry) -> list[str]:
    return [*registry.tools, *registry.prompts, *registry.resources]


class _CallCommand(options.ByTopic):
    """A command whose --help is that of the tool, if the command line names one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = [word for word in args if word not in ctx.help_option_names]
        if rest != args and self.make_context("call", [*rest], ctx.parent, resilient_parsing=True).params["name"]:
            ctx.meta[_WANTS_HELP], args = True, rest
        return super().parse_args(ctx, args)


@click.command("call", cls=_CallCommand)
@options.script_argument
@click.argument("name", metavar="TOOL", shell_complete=_complete)
@click.argument("pairs", nargs=-1, metavar="[NAME=VALUE]...", shell_complete=_complete)
@click.option("--args", "as_json", metavar="JSON", help="The arguments as a JSON object. NAME=VALUE adds to them.")
@click.option("--json", "prints_json", is_flag=True, help="Print the result as a client gets it.")
@click.option("--prompt", "is_prompt", is_flag=True, help="Get the prompt, where a tool has the same name.")
@click.option(
    "--save",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder for attachments.  [default: .]",
)
@click.option("--trace", is_flag=True, help="Show each command that bash runs in the call.")
@click.option("--as", "caller", metavar="NAME", help="Call as this named caller, who has only the scopes of --scope.")
@click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope that they have. Repeatable.")
@options.configured()
def call_command(
    config: Config,
    name: str,
    pairs: tuple[str, ...],
    as_json: str | None,
    prints_json: bool,
    is_prompt: bool,
    save: Path,
    trace: bool,
    caller: str | None,
    scopes: tuple[str, ...],
) -> None:
    """Call one tool, by the same path as a client.

    TOOL may also be a prompt's name or a resource's URI. Values are typed by the schema; repeat NAME=VALUE
    for an array. Exits with 0, with 1 if the call failed, or with 2 if the command line or the script is wrong.
    With SCRIPT and TOOL, --help shows that tool's parameters.
    """
    source, ctx = config.typed_paths[0], click.get_current_context()
    if ctx.meta.get(_WANTS_HELP):
        tool = _find(inspect_scripts(config)[1], source.name, name, is_prompt)
        click.echo(listing.tool_help(tool, f"{ctx.command_path} {shlex.quote(str(source))}", ctx.make_formatter()))
        return
    grant = _grant(caller, scopes)
    settings, is_detached = config.settings, detach_for_jobs(config)
    server = McpServer(config._replace(trace=trace, shows_all_output=True), is_detached)
    if grant:
        server.owner = server.owner._replace(grant=grant, origin=Origin(made_by=kinds.OWNER))
    ended: list[CallRecord] = []
    server.observers.append(lambda event: ended.append(event) if isinstance(event, CallRecord) else None)
    terminal.show_warnings(server.log, settings)

    async def call(signals: running.Signals) -> int:
        running.outlive_front(server, signals)
        async with server.running():
            tool = _find(server.registry, source.name, name, is_prompt)
            method, request = _request(tool, name, pairs, as_json)
            if scope := tool.approval_scope:
                terminal.remark(f"{name} waits until another caller who has the scope {scope} approves it", "yellow")
            watching = partial(terminal.progress_display, request.get("name", ""))
            live = terminal.LiveOutput(config, is_aside=prints_json or bool(tool.output))
            reply = await LocalClient(server, live).converse(method, request, terminal.fill_form, watching)
            explanation = await terminal.explanation(server, live.job_id) if live.job_id else []
            signals.status = show(reply, live, explanation)  # now, since a server that lingers gives up its streams
            return signals.status

    def show(reply: Json, live: terminal.LiveOutput, explanation: list[str]) -> int:
        result = reply.get("result") or {}
        if prints_json:
            click.echo(jsontext.indented(result or reply["error"]))
        elif result:
            terminal.show_result(live.rest_of(result), re.sub(r"\W+", "-", name).strip("-"), save)
        else:
            click.echo(reply["error"]["message"])
        failed = not result or result.get("isError", False)
        for line in explanation:
            terminal.remark(line)
        if ended and not live.job_id:
            # On one screen, stderr that the model's text has just shown would come twice.
            is_on_screen = not prints_json and os.path.sameopenfile(1, 2)
            shown = [block.get("text") for block in result.get("content", ())] if is_on_screen else []
            _summarise(ended[-1], failed, shown)
        return int(failed)

    with logging_to(server.log, settings, None):
        sys.exit(running.run(call))


def _grant(name: str | None, scopes: tuple[str, ...]) -> Grant | None:
    """Return the caller that --as and --scope describe."""
    if name is None and scopes:
        raise click.UsageError("--scope needs --as NAME. Without it the call is the owner's, who has every scope.")
    try:
        granted = frozenset(scope for words in scopes for scope in kinds.parse_scopes(words))
        return None if name is None else Grant(kinds.check_caller(name), granted)
    except ParseError as error:
        raise McpshError(error.cause, error.fix) from None


def _request(tool: ToolSpec, name: str, pairs: tuple[str, ...], as_json: str | None) -> tuple[str, Json]:
    if not tool.uri:
        arguments = _arguments(tool.input.document, pairs, as_json)
        return "tools/call" if tool.kind == "tool" else "prompts/get", {"name": name, "arguments": arguments}
    if pairs or as_json:
        raise click.UsageError("A resource takes no arguments. Put the values in its URI.")
    return "resources/read", {"uri": name}


def _find(registry: Registry, source: str, name: str, is_prompt: bool) -> ToolSpec:
    """Return the tool or prompt of this name, or the resource at this URI."""
    if tool := (not is_prompt and registry.find("tool", name)) or registry.find("prompt", name):
        return tool
    try:
        if found := registry.resource_at(name):
            return found[0]
    except MatchTimeout as error:
        raise click.UsageError(f"The URI is too long: {error}.") from None
    options.refuse_a_second_script(name)
    near = text.nearest(name.removeprefix("tool_"), _names(registry))
    fix = f"Did you mean {near}?" if near else "`mcpsh list` shows what it has."
    raise McpshError(f"{source} has no {'prompt' if is_prompt else 'tool'} {text.shorten(name)}", fix)


def _arguments(schema: Json, pairs: tuple[str, ...], as_json: str | None) -> Json:
    """Return the arguments on the command line. Values stay strings, and are typed as any client's are."""
    try:
        arguments = jsontext.parse(as_json or "{}", any_number=True)
    except ValueError as error:
        raise click.UsageError(f"--args is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise click.UsageError("--args must be a JSON object.")
    given: dict[str, list[str]] = {}
    for pair in pairs:
        key, sign, value = pair.partition("=")
        if not (key and sign):
            advice = " Give JSON with --args." if pair.lstrip().startswith("{") else ""
            raise click.UsageError(f"{text.quoted(pair)} is not NAME=VALUE.{advice}")
        given.setdefault(key, []).append(value)
    for key, values in given.items():
        part = schema.get("properties", {}).get(key)
        if isinstance(part, dict) and part.get("type") == "array":
            whole = params.typed(values[0], "array")
            arguments[key] = whole if len(values) == 1 and isinstance(whole, list) else values
        elif len(values) > 1 and isinstance(part, dict) and "type" in part:
            raise click.UsageError(f"{key} is given {len(values)} times, but it is not an array.")
        else:
            arguments[key] = values if len(values) > 1 else values[0]
    return arguments


def _summarise(call: CallRecord, failed: bool, shown: list[str]) -> None:
    if call.stderr and call.stderr not in shown:
        terminal.remark("--- stderr", "yellow")
        terminal.remark(call.stderr)
    if failed:
        colour = "red" if call.level >= failures.BROKEN.level else "yellow"
        terminal.remark(f"--- {call.outcome}, logged at {logging.getLevelName(call.level)}", colour)
        if call.detail:
            terminal.remark(text.readable(call.detail.encode(errors="replace")))
