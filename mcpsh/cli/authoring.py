"""The commands that write or examine a script: `mcpsh new`, `mcpsh check` and `mcpsh migrate`."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import click

from mcpsh import sources
from mcpsh.authoring import check, migrate
from mcpsh.authoring.check.code import Finding
from mcpsh.authoring.migrate import tagging
from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.base.redactor import Redactor
from mcpsh.cli import files, options, terminal
from mcpsh.cli.inspecting import inspect_scripts, load_scripts, registry_of, show_sandbox, warn_of
from mcpsh.config.resolving import Config, source_kind
from mcpsh.script import guards
from mcpsh.script.registry import NameClash

_STARTER = """\
#!/usr/bin/env -S mcpsh serve
# shellcheck shell=bash
# @server {name} 0.1.0
# @instructions Replace this with what a model should know about these tools.
# @timeout 50s  Many clients give up at 60 s, without saying why
set -eu

# Greet someone by name.
# @param name  string                         Who to greet
# @param times integer default=1 min=1 max=5  How many times
# @readonly
tool_greet() {{
  # What a function prints is its result. Any status but 0 is a failure, and the model reads why.
  if [[ -z $name ]]; then
    echo "The name is empty. Ask the user for theirs, and call greet again."
    return 1
  fi
  for ((i = 0; i < times; i++)); do
    echo "Hello, $name!"
  done
}}
"""


@click.command("new")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--from",
    "source",
    type=click.Path(exists=True, path_type=Path),
    metavar="SOURCE",
    help="Start from the tasks of a justfile, a Makefile, a package.json or a folder.",
)
def new_command(file: Path, source: Path | None) -> None:
    """Write a short starter script to FILE."""
    path = shlex.quote(str(file))
    if source_kind(file) and not file.is_dir():
        raise McpshError(
            f"a script called {file.name} would be read as a list of tasks", "Give it a name like tools.sh."
        )
    if source and not source_kind(source):
        raise McpshError(f"{source} is no justfile, Makefile, package.json or folder", "If it is a script, copy it.")
    if source:
        script = sources.translate_for_editing(source, os.environ, file)
        for warning in script.warnings:
            terminal.remark(f"warning: {warning._replace(where=terminal.near(warning.where))}", "yellow")
        content, first = text.decode(script), f"list {path}"
    else:
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", file.stem).strip("-")[:30] or "tools"
        content, first = _STARTER.format(name=name), f"call {path} greet name=Ada"
    files.create_script(file, content)
    click.echo(f"Wrote {file}. Next:")
    for words in (first, f"check {path}", f"install {path} --client claude-desktop"):
        click.echo(f"  mcpsh {words}")


@click.command("check", cls=options.ByTopic)
@options.scripts_argument
@click.option("--json", "as_json", is_flag=True, help="Print the findings as a JSON array.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@options.configured(is_checking=True)
def check_command(config: Config, as_json: bool, strict: bool) -> None:
    """Find the scripts' faults before a client does.

    This loads them, so their top-level code runs. Exits with 1 if there is an error. Silence a finding with
    the comment `# mcpsh disable=RULE`.
    """
    warn_of(config.warnings)
    for script in (script for script in config.scripts if not script.path.is_dir()):
        text.read_bytes(script.path, "the script")
    redactor = Redactor()
    findings = _findings(config, redactor)
    subject = " ".join(map(str, config.typed_paths))
    errors = sum(finding.severity == "error" for finding in findings)
    if as_json:
        rows = [
            {
                "file": str(each.where.file),
                "line": each.where.line,
                "severity": each.severity,
                "rule": each.rule,
                "message": each.cause,
                "fix": each.fix,
            }
            for each in findings
        ]
        click.echo(json.dumps(redactor.mask_json(rows), indent=2))
    else:
        for finding, *repeats in _group_repeats(findings):
            severity = terminal.styled(finding.severity, "red" if finding.severity == "error" else "yellow")
            heading = f"{terminal.near(finding.where)}: {severity}: {finding.cause} [{finding.rule}]"
            also = f"\n  also on line(s) {', '.join(str(each.where.line) for each in repeats)}" if repeats else ""
            click.echo(redactor.mask(f"{heading}{also}\n  fix: {finding.fix}"))
        click.echo(
            f"{subject}: {errors} error(s), {len(findings) - errors} warning(s)"
            if findings
            else f"{subject}: no findings"
        )
    sys.exit(int(bool(errors or (strict and findings))))


def _group_repeats(findings: list[Finding]) -> list[list[Finding]]:
    """Group the findings that differ only in their line."""
    groups: dict[Finding, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding._replace(where=Location(finding.where.file)), []).append(finding)
    return list(groups.values())


def _findings(config: Config, redactor: Redactor) -> list[Finding]:
    """Check every script. One that does not load does not stop the checks of the others."""
    findings, scripts = [], []
    for script in config.scripts:
        try:
            scripts += load_scripts(config._replace(scripts=[script]), redactor, despite_wrong_tags=True)
        except ScriptError as error:
            findings += [Finding("load", *diagnostic) for diagnostic in error.diagnostics]
    name = None
    try:
        name = registry_of(config, scripts).name if scripts else None
    except NameClash as clash:
        findings += [Finding("load", *diagnostic) for diagnostic in clash.diagnostics]
    for loaded in scripts:
        show_sandbox(loaded)
        for missing in loaded.all_missing():  # no fault of the script, and usual in CI
            where = terminal.near(loaded.spec.locate(missing.where))
            terminal.remark(f"{where}: {missing} is missing here, so calls that need it fail")
        findings += check.check_script(loaded, name)
    return list(dict.fromkeys(findings))


@click.command("migrate", cls=options.ByTopic)
@options.script_argument
@click.option("-o", "--output", type=options.FILE, help="The new script.  [default: NAME.mcpsh.sh, beside SCRIPT]")
@click.option("--without-core", is_flag=True, help="Port a server whose core was edited, and lose what that core did.")
@options.configured()
def migrate_command(config: Config, output: Path | None, without_core: bool) -> None:
    """Rewrite a server for the pure-bash SDK as one tagged script.

    The original is not changed, and no file is overwritten. Both scripts are loaded, to prove that they serve
    the same tools; if they do not, it writes nothing and exits with 1.
    """
    if len(config.scripts) > 1:
        raise McpshError(f"{config.file} has several scripts", "Migrate one at a time, by its own path.")
    served = config.scripts[0]._replace(prefix="")  # the port's functions keep their names
    script, [old] = served.path, inspect_scripts(config._replace(scripts=[served]))[0]
    if not old.spec.is_legacy:
        raise McpshError(f"{script} is not a legacy server", "There is nothing to migrate. Serve it as it is.")
    if guards.sandbox_tags(old.sources[old.path]):
        fix = "Give its words to --sandbox instead while you migrate, then put the tag in the new script's header."
        raise McpshError(f"{script} has a @sandbox, which the port would lose", fix)
    output = output or script.resolve().with_name(f"{script.resolve().stem}.mcpsh.sh")
    content, notes = migrate.rewrite(old, output.resolve(), without_core)
    with files.temporary_script(output, content) as trial:
        try:
            new = load_scripts(config._replace(scripts=[served._replace(path=trial)]), Redactor())[0].spec
            faults = list(tagging.differences(old.spec, new))
        except ScriptError as error:
            faults = list(error.diagnostics)
    _report("Worth a look, in the original:", notes)
    if faults:
        faults = [_quote_port_line(fault, trial, output, content) for fault in faults]
        _report("Nothing was written, because the port would not serve what the original does:", faults)
        sys.exit(1)
    files.create_script(output, content)
    click.echo(f"Wrote {output}. Loaded both scripts, and they serve the same {len(new.tools)} tool(s).")
    click.echo("Tags in its header keep one call at a time, the 15-minute timeout and the handling of stderr.")
    if old.main_loop:
        click.echo(
            "The port does nothing that the edited core did. Move its checks into the tools before you serve it."
        )
    if any(tool.params for tool in new.tools.values()):
        click.echo("Tools with @param tags now refuse unknown arguments.")


def _quote_port_line(fault: Diagnostic, trial: Path, output: Path, content: str) -> Diagnostic:
    """Return the fault with its line of the port quoted, because that file has been deleted."""
    where, cause, fix = fault
    cause = cause.replace(trial.name, output.name)
    if where.file.name != trial.name:
        return Diagnostic(where, cause, fix)
    quoted = "".join(f"\n  > {line}" for line in content.split("\n")[where.line - 1 : where.line])
    return Diagnostic(where._replace(file=output), cause + quoted, fix)


def _report(heading: str, diagnostics: list[Diagnostic]) -> None:
    if diagnostics:
        click.echo(
            "\n".join([heading, *(str(each._replace(where=terminal.near(each.where))) for each in diagnostics), ""])
        )
