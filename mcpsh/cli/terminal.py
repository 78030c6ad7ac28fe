"""Talking to a person: results, forms, progress and job output, in colour if there is a terminal."""

import asyncio
import base64
import itertools
import logging
import mimetypes
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import click

from mcpsh.base import jsontext, text
from mcpsh.base.errors import Location, McpshError
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log, Record
from mcpsh.calls.failures import Failed, Failure
from mcpsh.cli import front
from mcpsh.config.resolving import Config
from mcpsh.config.settings import Settings
from mcpsh.schema.messages import describe_schema, faults_of
from mcpsh.schema.repair import repair
from mcpsh.schema.validation import Schema
from mcpsh.server.server import McpServer
from mcpsh.transports import stdio

_YES_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False, "": False}
_SAME_START = 200  # characters that tell a text which was cut from another


def styled(words: str, colour: str | None = None, bold: bool = False) -> str:
    """Return coloured text. click.echo removes the colour again where the stream is not a terminal."""
    return words if os.environ.get("NO_COLOR") else click.style(words, fg=colour, bold=bold or None)


def remark(words: str, colour: str | None = None) -> None:
    click.echo(styled(words, colour), err=True)


def show_warnings(log: Log, settings: Settings) -> None:
    """Show what a script logs, and warnings, unless the log itself is on the screen. Outcomes are shown apart."""

    def show(record: Record) -> None:
        if "outcome" not in record.fields and (record.message == "mcp_log" or record.level > logging.INFO):
            said = text.one_line(record.fields.get("text", record.message))
            remark(f"{logging.getLevelName(record.level).lower()}: {said}", "yellow")

    if settings.log_file or not settings.log_level:
        log.send_to(show, logging.INFO)


def near(where: Location) -> Location:
    """Return a place with a relative path, if it is under the working directory."""
    here = os.getcwd()
    return where._replace(file=where.file.relative_to(here)) if where.file.is_relative_to(here) else where


@contextmanager
def progress_display(name: str) -> Iterator[Callable[[Json], None]]:
    """Show progress, through a function that takes the params of a progress notification."""
    if not sys.stderr.isatty():
        yield _progress_line
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=None, visible=False)

        def update(params: Json) -> None:
            message = text.shorten(params.get("message", name))
            bar.update(task, completed=params["progress"], total=params.get("total"), description=message, visible=True)

        yield update


def _progress_line(params: Json) -> None:
    amount = "/".join(str(params[key]) for key in ("progress", "total") if key in params)
    remark(f"progress: {amount} {text.one_line(params.get('message', ''))}".rstrip())


async def fill_form(params: Json) -> Json:
    """Return an elicitation's result, read from lines on stdin. The end of input declines."""
    remark("\n".join(map(text.one_line, params["message"].split("\n"))), "cyan")
    form = params.get("requestedSchema", {})
    content = {}
    for name, field in form.get("properties", {}).items():
        while name not in content:
            hint = "y/n" if field.get("type") == "boolean" else describe_schema(field)
            default = f" [{jsontext.compact(field['default'])}]" if "default" in field else ""
            click.echo(text.one_line(f"{name} ({hint}){default}: "), nl=False, err=True)
            line = await _read_line()
            if line is None:
                return {"action": "decline"}
            if not line and "default" not in field and name not in form.get("required", ()):
                break
            typed = _YES_NO.get(line.lower(), line) if field.get("type") == "boolean" else line
            value = field["default"] if not line and "default" in field else repair(typed, field, field)
            if faults := faults_of(Schema(field, checks_formats=True).errors(value)):
                remark("Type y or n." if hint == "y/n" else f"{name}{faults[0].sentence}", "yellow")
            else:
                content[name] = value
    return {"action": "accept", "content": content}


async def _read_line() -> str | None:
    """Read a line without blocking the event loop, which has to see Ctrl-C."""
    line, source = b"", front.source_of_a_line()
    while not line.endswith(b"\n"):
        if stdio.can_be_polled(source):
            is_readable, loop = asyncio.Event(), asyncio.get_running_loop()
            loop.add_reader(source, is_readable.set)
            try:
                await is_readable.wait()
            finally:
                loop.remove_reader(source)
        if not (byte := os.read(source, 1)):
            break
        line += byte
    if not (line.endswith(b"\n") and os.isatty(0)):
        click.echo(err=True)
    return line.decode(errors="replace").rstrip("\r\n") if line else None


def show_result(result: Json, stem: str, folder: Path) -> None:
    """Print a result's text, and save what is not text in `folder`."""
    for contents in result.get("contents", ()):
        _show_block(contents, stem, folder)
    for message in result.get("messages", ()):
        click.echo(styled(f"{message['role']}:", bold=True))
        _show_block(message["content"], stem, folder)
    for block in result.get("content", ()):
        _show_block(block, stem, folder)


def _show_block(block: Json, stem: str, folder: Path) -> None:
    if "text" in block:
        click.echo(block["text"], nl=bool(block["text"]))
    elif block.get("type") == "resource_link":
        click.echo(text.one_line(f"{block['name']}: {block['uri']}"))
    else:
        remark(f"saved {_save(block.get('resource', block), stem, folder)}")


def _save(item: Json, stem: str, folder: Path) -> Path:
    """Save an attachment, never over another file, and return its path."""
    data = item["text"].encode() if "text" in item else base64.b64decode(item.get("blob") or item.get("data", ""))
    name = Path(
        re.sub(r"[^\w.-]", "_", unquote(item.get("uri", "").rpartition("/")[2]))[-100:].lstrip(".") or stem[:100]
    )
    suffix = name.suffix or mimetypes.guess_extension(item["mimeType"]) or ""
    paths = (folder / f"{name.stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    path = next(path for path in paths if not (path.exists() or path.is_symlink()))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(data)
    except OSError as error:
        raise McpshError(f"cannot save {path}: {error.strerror}", "Choose another folder with --save.") from None
    return path


class LiveOutput:
    """Shows a job's output as it comes, and then only what its result adds."""

    def __init__(self, config: Config, is_aside: bool) -> None:
        """`is_aside` sends the output to stderr, to keep stdout for JSON."""
        self._config = config
        self.job_id: str | None = None
        self._is_aside = is_aside
        self._shown = bytearray()

    def begin(self, job_id: str) -> None:
        self.job_id = job_id
        words = [str(self._config.typed_paths[0]), job_id]
        if isinstance(store := self._config.settings.store, Path):  # a URL may hold a password
            words += ["--store", os.path.abspath(store)]
        command = text.one_line(shlex.join(["mcpsh", "jobs", *words]))
        remark(f"job {job_id}: it goes on after Ctrl-C. To stop it: {command} --cancel", "yellow")

    def show(self, output: bytes) -> None:
        self._shown += output
        click.echo(output, nl=False, err=self._is_aside)

    def rest_of(self, result: Json) -> Json:
        if self._shown and not self._shown.endswith(b"\n"):
            click.echo(err=self._is_aside)
        shown = self._shown.decode(errors="replace").rstrip("\n")
        if not shown or (self._is_aside and not os.path.sameopenfile(1, 2)):
            return result
        first, *others = result["content"]
        said = first.get("text", "")
        was_cut = len(said) < len(shown) and said[:_SAME_START] == shown[:_SAME_START] and not result["isError"]
        rest = "" if was_cut else said.removeprefix(shown).lstrip("\n")
        return result if rest == said else result | {"content": [first | {"text": rest}, *others]}


async def explanation(server: McpServer, job_id: str) -> list[str]:
    """Return what only the operator is told of a job that has ended."""
    try:
        job = await server.jobs.find(job_id, server.owner)
        ended = await server.jobs.result(job) if job.outcome else None
    except Failed:
        return []
    if not ended:
        return []
    if not isinstance(ended.verdict, Failure):
        return ["--- stderr", ended.stderr] if ended.stderr and ended.stderr not in ended.verdict.text else []
    is_shown = ended.verdict.is_plain and any(ended.stderr in message for message in ended.verdict.messages)
    stderr = ["--- stderr", ended.stderr] if ended.stderr and not is_shown else []
    return [*stderr, f"--- {ended.outcome}", *filter(None, [text.plain(ended.verdict.detail or "")])]
