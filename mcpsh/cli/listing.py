"""`mcpsh list`: prints a server's lists, as a client gets them, in a table, as JSON or as a Markdown page."""

import logging
import sys
import textwrap
from collections.abc import Iterable, Iterator

import click

from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import Json
from mcpsh.calls import failures
from mcpsh.calls.arguments import as_word
from mcpsh.cli import options, running, terminal
from mcpsh.cli.inspecting import show_sandbox
from mcpsh.cli.running import logging_to
from mcpsh.config.resolving import Config
from mcpsh.schema.messages import describe_schema
from mcpsh.script.registry import Registry
from mcpsh.script.specs import ToolSpec
from mcpsh.server import listing
from mcpsh.server.local_client import LocalClient
from mcpsh.server.server import McpServer

_TRAITS = {
    ("readOnlyHint", True): "read-only",
    ("idempotentHint", True): "idempotent",
    ("destructiveHint", True): "destructive",
    ("destructiveHint", False): "additive",
    ("openWorldHint", False): "closed-world",
}
_MAIN_TRAITS = ("read-only", "destructive")

Row = tuple[str, str, list[str], str]  # kind, name, arguments, summary


@click.command("list", cls=options.ByTopic)
@options.scripts_argument
@click.option("--json", "as_json", is_flag=True, help="Print the lists as a client gets them.")
@click.option("--markdown", is_flag=True, help="Print a reference page, with the failure contract.")
@options.configured()
def list_command(config: Config, as_json: bool, markdown: bool) -> None:
    """Show the tools, prompts and resources that are served."""
    if as_json and markdown:
        raise click.UsageError("Choose --json or --markdown, not both.")
    server = McpServer(config)

    async def fetch(_: running.Signals) -> Json:
        async with server.running():
            for script in server.scripts:
                show_sandbox(script)
            return await LocalClient(server).lists()

    with logging_to(server.log, config.settings, "warning"):
        lists = running.run(fetch)
    registry = server.registry
    instructions = registry.instructions_for(server.owner.has)
    listed = jsontext.present(serverInfo=listing.server_info(registry), instructions=instructions) | lists
    if registry.tools and not server.listed_for(server.owner, "tools"):
        terminal.remark("No tool is left by --read-only, --enable and --disable.", "yellow")
    if as_json:
        click.echo(jsontext.indented(listed))
    elif markdown:
        click.echo(_markdown_page(listed))
    elif sys.stdout.isatty():
        _print_table(listed["serverInfo"], _rows(lists, registry))
    else:
        for kind, name, arguments, summary in _rows(lists, registry):
            click.echo("\t".join([name, kind, ", ".join(arguments), summary]))


def _rows(lists: Json, registry: Registry) -> Iterator[Row]:
    for key, items in lists.items():
        for item in items:
            tool = registry.find("tool", item["name"]) if key == "tools" else None
            traits = _traits_of_tool(tool) if tool else [each for each in _traits_of(item) if each in _MAIN_TRAITS]
            kind = ", ".join(["resource" if key.startswith("resource") else key.removesuffix("s"), *traits])
            arguments = [_argument(*field) for field in _fields(item)]
            summary = " ".join(item.get("description", "").partition("\n\n")[0].split())
            yield kind, text.one_line(_address(item)), arguments, text.one_line(summary)


def _argument(name: str, part: Json, required: bool) -> str:
    kind = text.shorten("|".join(map(as_word, part.get("enum", ()))), 30) or _type_of(part)
    default = f" = {text.shorten(jsontext.compact(part['default']), 20)}" if "default" in part else ""
    return text.one_line(f"{name}{'' if required else '?'}: {kind}{default}")


def _print_table(server: Json, rows: Iterator[Row]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    title = Text(text.one_line("{name} {version}".format(**server)), "bold")
    table = Table(title=title, title_justify="left", box=box.HORIZONTALS, show_lines=True)
    for heading in ("Name", "Arguments", "Description"):
        table.add_column(heading, no_wrap=heading != "Description")
    for kind, name, arguments, summary in rows:
        table.add_row(
            Text.assemble((name, "bold cyan"), "\n", (kind, "dim")), Text("\n".join(arguments)), Text(summary)
        )
    Console().print(table)


def tool_help(tool: ToolSpec, command: str, formatter: click.HelpFormatter) -> str:
    """Return the help of one tool, prompt or resource, for `mcpsh call SCRIPT TOOL --help`."""
    inputs, outputs = (_fields({"inputSchema": each.document}) if each else [] for each in (tool.input, tool.output))
    pairs = [f"{name}=VALUE" if required else f"[{name}=VALUE]" for name, _, required in inputs if not tool.uri]
    formatter.write_usage(f"{command} {tool.key}", " ".join(pairs))
    traits = ", ".join(_traits_of_tool(tool))
    for words in filter(None, [tool.description, traits[:1].upper() + traits[1:]]):
        formatter.write(f"\n{textwrap.indent(words, '  ')}\n")
    for heading, fields in (("Parameters", inputs), ("Returns", outputs)):
        rows = [
            (name, f"{part.get('description', '')}  [{describe_schema(part)}; {_presence(part, required)}]".strip())
            for name, part, required in fields
        ]
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)
    return "\n".join(map(text.one_line, formatter.getvalue().splitlines()))


def _traits_of_tool(tool: ToolSpec) -> list[str]:
    traits = [each for each in _traits_of({"annotations": tool.annotations}) if each in _MAIN_TRAITS]
    traits += ["asks first"] * bool(tool.confirm) + ["job"] * bool(tool.background)
    traits += ["needs approval"] * bool(tool.approval_scope)
    return traits + [f"needs {' '.join(tool.scopes)}"] * bool(tool.scopes)


def _markdown_page(listed: Json) -> str:
    parts = ["# {name} {version}".format(**listed["serverInfo"]), listed.get("instructions")]
    sections = {
        "Tools": listed["tools"],
        "Prompts": listed["prompts"],
        "Resources": listed["resources"] + listed["resourceTemplates"],
    }
    for heading, items in sections.items():
        if items:
            parts.append(f"## {heading}")
        for item in items:
            parts += _markdown_item(item)
    return "\n\n".join(filter(None, [*parts, *_failure_contract()]))


def _markdown_item(item: Json) -> Iterator[str]:
    yield f"### `{_address(item)}`"
    yield item.get("description", "")
    if _traits_of(item):
        yield ", ".join(_traits_of(item)).capitalize() + "."
    for heading, key in (("Parameter", "inputSchema"), ("Returns", "outputSchema")):
        rows = [
            (f"`{name}`", describe_schema(part), _required_cell(part, required), part.get("description", ""))
            for name, part, required in _fields(item, key)
        ]
        yield _markdown_table((heading, "Value", "Required", "Description"), rows) if rows else ""


def _required_cell(part: Json, required: bool) -> str:
    return "yes" if required else f"no, default `{jsontext.compact(part['default'])}`" if "default" in part else "no"


def _presence(part: Json, required: bool) -> str:
    return (
        "required" if required else f"default {jsontext.compact(part['default'])}" if "default" in part else "optional"
    )


def _failure_contract() -> Iterator[str]:
    yield "## Failures"
    yield (
        "A tool that fails gives a result with `isError: true`, whose first text block says what to do next. "
        f'`_meta["{failures.META_KEY}"]` holds its `class`, `code`, `correlationId` and `agentGuidance`. '
        "Retry only if `retryable` is true and the tool is idempotent, and not before `retryNotBefore`. "
        "A tool may add codes of its own, so dispatch on `class`."
    )
    rows = [
        (
            ", ".join(f"`{code}`" for code, its in failures.OUTCOMES.items() if its is outcome),
            outcome.failure_class,
            outcome.guidance,
            logging.getLevelName(outcome.level),
        )
        for outcome in dict.fromkeys(failures.OUTCOMES.values())
    ]
    yield _markdown_table(("Code", "Class", "What to do", "Logged at"), rows)


def _markdown_table(headings: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def _address(item: Json) -> str:
    return str(item.get("uri") or item.get("uriTemplate") or item["name"])


def _traits_of(item: Json) -> list[str]:
    return [trait for (hint, value), trait in _TRAITS.items() if item.get("annotations", {}).get(hint) is value]


def _fields(item: Json, key: str = "inputSchema") -> list[tuple[str, Json, bool]]:
    """Return the name and schema of each argument or returned field, and whether it is required."""
    if key == "inputSchema" and "arguments" in item:
        return [
            (each["name"], {"type": "string", "description": each.get("description", "")}, each["required"])
            for each in item["arguments"]
        ]
    schema = item.get(key, {})
    properties = schema.get("properties", {}).items()
    return [
        (name, part if isinstance(part, dict) else {}, name in schema.get("required", ())) for name, part in properties
    ]


def _type_of(part: Json) -> str:
    stated = part.get("type", "any")
    if stated == "array" and isinstance(part.get("items"), dict):
        return f"{_type_of(part['items'])}[]"
    return stated if isinstance(stated, str) else "|".join(stated)
