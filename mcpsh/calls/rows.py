"""Reads the rows of `mcp_rows`: TSV, CSV or JSON, into the items of a declared list."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import Json
from mcpsh.schema import params
from mcpsh.schema.fields import leaf_fields, put_field
from mcpsh.schema.messages import describe_schema

Cells = list[str | None]  # None for an empty cell with no quotes, which is how databases write NULL
Column = tuple[tuple[str, ...], Json, bool]  # its path in a row, its schema, and whether it is required

# The csv module will not do: it cannot tell "" from nothing, and its limit on a cell's size is process-wide.
_CSV_CELL = r'(?:"((?:[^"]++|"")*+)"|(?!")([^,\r\n]*+))(,|\r\n|\n|\r|\Z)'
_TSV_LINE = r"[^\r\n]+"
_MAX_ESCAPING = 3  # how many times longer JSON is with its non-ASCII text escaped
_TRUTH = dict.fromkeys(("true", "t", "1"), True) | dict.fromkeys(("false", "f", "0"), False)


class WrongRows(Exception):
    """The rows do not fit their field."""


class TooManyRows(Exception):
    """The rows cannot fit the output limit, so they are not worth reading."""


def number_in(word: str) -> float | None:
    """Read a number as shell tools print them: `wc` pads its counts, and `bc` drops the zero before the point."""
    found = re.fullmatch(r"\s*(-?)(?=\.?\d)(\d{0,18})(\.\d{1,1000})?\s*", word, re.ASCII)
    if not found:
        return None
    sign, whole, fraction = found.groups()
    return jsontext.number(f"{sign}{int(whole or 0)}{fraction}") if fraction else int(word)


def from_json(name: str, content: str, items: Json, limit: int, mask: Callable[[str], str]) -> list[Any]:
    """Return the rows in one JSON array, or in one value after another as in JSON Lines."""
    if len(content) - sum(map(content.count, " \t\r\n")) > limit * _MAX_ESCAPING:
        raise TooManyRows
    try:
        values = jsontext.parse_all(mask(content))
    except ValueError as error:
        raise WrongRows(f"The rows for {name} cannot be read as JSON: {error}.") from None
    rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    flags = [path[0] for path, part, _ in leaf_fields(items) if len(path) == 1 and part.get("type") == "boolean"]
    for row in rows if flags else ():
        if isinstance(row, dict):  # SQLite and MySQL have no booleans
            row |= {flag: bool(row[flag]) for flag in flags if row.get(flag) in (0, 1)}
    return rows


def from_table(
    name: str, content: str, items: Json, is_csv: bool, has_header: bool, mask: Callable[[str], str]
) -> Iterator[Any]:
    """Yield the rows of a TSV or CSV table, typed by the schema `items`."""
    table = (row for row in (_csv(name, content) if is_csv else _tsv(content)) if not _is_blank(row))
    is_scalar = items.get("type", "object") != "object"
    columns: list[Column] = [((name,), items, True)] if is_scalar else list(leaf_fields(items))
    if has_header and (header := next(table, None)) and not is_scalar:
        columns = _named(name, [mask(cell or "").strip() for cell in header], columns)
    for number, cells in enumerate(table, 1):
        if len(cells) > len(columns):
            known = ", ".join(".".join(path) for path, _, _ in columns) or "none"
            surplus = f"column {len(columns) + 1} is one too many. The columns are: {text.shorten(known, 400)}"
            raise WrongRows(f"In row {number} of {name}, {surplus}.")
        row: Json = {}
        for index, column in enumerate(columns):
            try:
                _fill(row, column, cells[index] if index < len(cells) else None, index < len(cells), mask)
            except ValueError as error:
                where = f"row {number} of {name}, column {text.shorten('.'.join(column[0]))}"
                raise WrongRows(f"In {where}: {error}, expected {describe_schema(column[1])}.") from None
        yield row[name] if is_scalar else row


def _is_blank(cells: Cells) -> bool:
    """Return whether a line is blank. One of only separators is not: a database writes that for a row of NULLs."""
    return len(cells) == 1 and (cells[0] is None or cells[0].isspace())


def _fill(row: Json, column: Column, cell: str | None, is_there: bool, mask: Callable[[str], str]) -> None:
    path, schema, required = column
    stated = schema.get("type", "string")
    types = [stated] if isinstance(stated, str) else stated
    if cell or (is_there and "string" in types and (required or cell is not None)):
        put_field(row, path, _typed(mask(cell or ""), types))
    elif required and "null" in types:
        put_field(row, path, None)
    elif required:
        raise ValueError("missing")


def _typed(cell: str, types: list[str]) -> Any:
    for json_type in types:
        value: Any = cell
        if json_type == "boolean":
            value = _TRUTH.get(cell.strip().lower(), cell)
        elif json_type != "string":
            number = number_in(cell) if json_type in ("integer", "number") else None
            value = params.typed(cell, json_type) if number is None else number
        if json_type == "integer" and isinstance(value, float) and value.is_integer():
            return int(value)
        if params.has_type(value, json_type):
            return value
    raise ValueError(f"got {text.quoted(cell)}")


def _named(name: str, header: list[str], declared: list[Column]) -> list[Column]:
    """Return the columns in the order of the header. One that no tag declares is kept, as text."""
    exact = {".".join(column[0]): column for column in declared}
    any_case = {title.lower(): column for title, column in exact.items()}
    columns = [exact.get(title) or any_case.get(title.lower()) or ((title,), {}, False) for title in header]
    seen = set()
    for path, _, _ in columns:
        if path in seen and path != ("",):  # spreadsheets write empty columns
            raise WrongRows(f"The header of {name} has the column {text.quoted('.'.join(path))} twice.")
        seen.add(path)
    for path in (path for path, _, required in declared if required and path not in seen):
        raise WrongRows(f"The header of {name} has no column {'.'.join(path)}, only {text.quoted(header)}.")
    return columns


def _tsv(content: str) -> Iterator[Cells]:
    for line in re.finditer(_TSV_LINE, content):
        yield [cell or None for cell in line[0].split("\t")]


def _csv(name: str, content: str) -> Iterator[Cells]:
    position, cell = 0, re.compile(_CSV_CELL)
    row: Cells = []
    while position < len(content) or row:
        found = cell.match(content, position)
        if not found:
            line = content.count("\n", 0, position) + 1
            cause = "its closing quote is missing, or text follows it"
            raise WrongRows(f"In line {line} of the CSV for {name}, column {len(row) + 1}: {cause}.")
        row.append(found[2] or None if found[1] is None else found[1].replace('""', '"'))
        position = found.end()
        if found[3] != ",":
            yield row
            row = []
