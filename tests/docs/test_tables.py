"""The manual's tables and links agree with the code."""

import json
import logging
import re
import tomllib

import click
import pytest

from mcpsh import __version__, cli
from mcpsh.authoring.check.code import ERRORS, WARNINGS
from mcpsh.authoring.install.clients import CLIENTS
from mcpsh.calls import failures, helpers
from mcpsh.schema import params
from mcpsh.script import tags
from mcpsh.wire import protocol
from tests.support import docs
from tests.support.commands import load
from tests.support.needs import ROOT
from tests.support.schemas import BLOCK


def named(page, heading, pattern=r"`(\w[\w-]*|--[\w-]+)", column=0):
    return {name for row in docs.rows(page, heading) for name in re.findall(pattern, row[column])}


def flags_under(heading):
    return set(re.findall(r"(?<=[ (\n])`(-[\w-]+)", docs.section("commands.md", heading)))


def test_tags_types_and_keys():
    assert named("reference.md", "Tags", r"`@([\w-]+)") == tags.KNOWN_TAGS
    assert named("reference.md", "Types") >= params.JSON_TYPES.keys()
    assert named("reference.md", "Keys") == set(params.KEYS)


def test_helpers(write):
    documented = {row[0].strip("`").replace("\\|", "|") for row in docs.rows("reference.md", "Helpers")[2:]}
    assert documented == {f"{name} {row.usage}" for name, row in helpers.HELPERS.items()} | {"mcp_supports CAPABILITY"}
    defined = [name for name in load(write("tool_a() { :; }")).manifest.functions if name.startswith("mcp_")]
    assert set(defined) == {words.split()[0] for words in documented}


def test_codes():
    documented = {
        code: (kind, level)
        for _, codes, kind, level in docs.rows("failures.md", "Outcomes")
        for code in re.findall(r"`(\w+)`", codes)
    }
    assert documented == {
        code: (each.failure_class, logging.getLevelName(each.level)) for code, each in failures.OUTCOMES.items()
    }
    BLOCK.validate(json.loads(docs.block("failures.md", "json")))


@pytest.mark.parametrize("name", [name for name in cli.COMMANDS if name != "new"])
def test_flags(name):
    command = cli.group.get_command(None, name)
    flags = {flag for param in command.params if isinstance(param, click.Option) for flag in param.opts}
    shared = flags_under("Shared flags") if name not in ("token", "uninstall") else set()
    assert flags == shared | flags_under(name)


def test_commands_rules_clients_and_versions():
    assert named("commands.md", "Commands", r"`mcpsh (\w+)") == set(cli.COMMANDS)
    rules = {row[0].strip("`"): row[1] for row in docs.rows("check.md", "Rules of check")[2:]}
    assert rules == dict.fromkeys(ERRORS, "error") | dict.fromkeys(WARNINGS, "warning")
    assert named("clients.md", "Clients") == CLIENTS.keys()
    assert named("../VERSIONS.md", "Versions", r"\d{4}-\d\d-\d\d") == {protocol.STATELESS.name, *protocol.HANDSHAKE}
    assert f"mcpsh {__version__}." in (ROOT / "VERSIONS.md").read_text()


def test_troubleshooting_is_headed_by_real_messages():
    source = "".join(file.read_text() for file in (ROOT / "mcpsh").rglob("*.py"))
    headings = re.findall(r"^## `(.*)`$", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert headings and not [heading for heading in headings if heading not in source]


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists()
        assert not anchor or anchor in [
            h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        ]
    assert page.name == "README.md" or f"{page.name})" in (ROOT / "README.md").read_text()


def test_the_lowest_versions_are_those_that_we_declare():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        each
        for name, extra in project["optional-dependencies"].items()
        if name not in ("all", "test")
        for each in extra
    ]
    lowest = {re.sub(r"\[.*\]|,.*", "", each).replace(">=", "==") for each in project["dependencies"] + extras}
    assert set((ROOT / "tests/lowest-versions.txt").read_text().split()) == lowest
