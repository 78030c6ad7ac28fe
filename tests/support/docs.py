"""Reads examples and tables out of the manual."""

import re

from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", ROOT / "VERSIONS.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / "docs" / page).read_text()


def blocks_in(text):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def blocks(page):
    return blocks_in(read(page))


def block(page, language):
    return next(text for its, text in blocks(page) if its == language)


def section(page, heading):
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^## |\Z)", read(page), re.DOTALL | re.MULTILINE)[1]


def rows(page, heading):
    """The cells of each row of the tables under a heading."""
    return [
        [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in section(page, heading).splitlines()
        if line.startswith("| ")
    ]
