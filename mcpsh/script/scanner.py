"""The quick scanner that a load uses: it finds a bash file's functions, comment blocks and tags, line by line.

It does not judge the tags, and does not parse bash. The author's commands use the syntax tree in `syntax` for that.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location
from mcpsh.script.tags import FUNCTION_TAGS, SERVER_TAGS, Tag, meant_by, our_name

_TAG = re.compile(r"@(?P<name>[A-Za-z][\w-]*)(?:(?::?\s+|:?$)(?:=\s+)?|(?P<glued>[:=]\s*))(?P<text>.*)")
_BULLET = r"(?:[-*+\u2022]|\d+[.)])\s*(?=@([\w-]+))"
_NOISE = re.compile(r"shellcheck\s+[\w-]+=.*|mcpsh\s+disable=.*|-\*-.*-\*-|([-=*#~_+─━═]\s*){3,}|[-=]{3,}.*[-=]{3,}")
_DEFINITION = re.compile(r"\s*(?:function\s+([^\s(){};&|]+)|([^\s(){};&|=#$\"']+)\s*\(\s*\))")
_HEREDOC = r"""(?x)
      \\. | '[^']*' | "(?:\\.|\$\([^()]*\)|(?!\$\()[^"\\])*"
      | \(\(.*?\)\) | (?<!\S)\#.* | <<<    # where << starts none
      | <<(?P<dash>-?) \s* \\? (?P<quote>['"]?) (?P<word>[A-Za-z_][\w.-]*) (?P=quote)"""
_GLOBAL = r'(?:(?:export|readonly|declare)(?: -\w+)* +)?(\w+)=|: +"?\$\{(\w+):?='
_SOURCED = r"(?<![^\s;&|({])(?:source|\.)\s[^;&|#]*?([\w.-]+\.(?:ba)?sh)\b"


class Block(NamedTuple):
    """A run of comment lines."""

    first: int  # line numbers
    last: int
    description: str
    tags: list[Tag]

    @property
    def is_commented_out(self) -> bool:
        """Whether it holds the code of a function."""
        return any(map(defined_on, self.description.split("\n")))

    def has_any(self, names: set[str]) -> bool:
        return any(tag.name in names for tag in self.tags)


class Translation(bytes):
    """The text of a script that was made from a Makefile or the like, with what it was made from."""

    path: Path
    origins: Sequence[Location]  # the user's own line for each line of the text
    files: Mapping[Path, bytes]
    awaited: Sequence[str]  # globs for the files that it would be made from too, if they were there
    warnings: Sequence[Diagnostic]

    def locate(self, where: Location) -> Location:
        is_in_text = where.file == self.path and 0 < where.line <= len(self.origins)
        return self.origins[where.line - 1] if is_in_text else where

    def restate(self, diagnostic: Diagnostic) -> Diagnostic:
        """Return a diagnostic about the text as one about the user's own files."""
        place = rf"{re.escape(str(self.path))}:(\d+)"
        cause = re.sub(place, lambda found: str(self.locate(Location(self.path, int(found[1])))), diagnostic.cause)
        return Diagnostic(self.locate(diagnostic.where), cause, diagnostic.fix)


def defined_on(line: str) -> str | None:
    """Return the name of the function whose definition starts on this line."""
    found = _DEFINITION.match(line)
    return found[1] or found[2] if found else None


class SourceFile:
    """One bash file, scanned."""

    def __init__(self, path: Path, content: str | None = None) -> None:
        self.path = path
        self.lines = (text.read_text(path, "the script") if content is None else content).split("\n")
        self.quoted = self._find_heredocs()  # the numbers of the lines inside here-documents
        blocks = self._find_blocks()
        self.blocks = [block for block in blocks if block.first not in self.quoted]
        # Bash says where functions are. So one keeps its tags even if we wrongly took it for quoted text.
        self._ending_at = {block.last: block for block in blocks}

    @cached_property
    def code(self) -> list[tuple[int, str]]:
        """The lines that are not blank, a comment or inside a here-document, with their numbers."""
        return [
            (number, line)
            for number, line in enumerate(self.lines, 1)
            if line.strip() and not line.lstrip().startswith("#") and number not in self.quoted
        ]

    @cached_property
    def comment_lines(self) -> list[tuple[int, str]]:
        """The lines that may hold a comment, with their numbers."""
        return [(number, line) for number, line in enumerate(self.lines, 1) if "#" in line]

    @cached_property
    def tag_lines(self) -> set[int]:
        """The numbers of the lines that start a tag, also in what was taken for a here-document."""
        return {tag.where.line for block in self._ending_at.values() for tag in block.tags}

    @property
    def names_state_dir(self) -> bool:
        """Whether it names MCP_STATE_DIR. A comment counts, for the sake of the programs that the script runs."""
        return any("MCP_STATE_DIR" in line for line in self.lines)

    def blocks_with(self, *names: str) -> list[Block]:
        """Return the blocks that have one of these tags, also in what was taken for a here-document."""
        return [block for block in self._ending_at.values() if block.has_any(set(names))]

    def plain_globals(self) -> set[str]:
        """Return the variables that unindented lines outside functions assign."""
        names, is_in_function = set(), False
        for _, line in self.code:
            if is_in_function:
                is_in_function = not line.startswith(("}", ")"))
            elif not line[0].isspace() and defined_on(line):
                is_in_function = not re.search(r"[;\s][})]\s*(?:#.*)?$", line)
            elif found := re.match(_GLOBAL, line):
                names.add(found[1] or found[2])
        return names

    def sourced_names(self) -> set[str]:
        """Return the last part of each path that a `source` command spells out, whether or not it has run."""
        return {
            name for _, line in self.code if ".sh" in line or ".bash" in line for name in re.findall(_SOURCED, line)
        }

    def definition_line(self, function: str, hint: int) -> int:
        """Return the line that starts a function, or 0 if eval made it. Bash's `hint` may be a later line."""
        for number in range(min(hint, len(self.lines)), 0, -1):
            if function in self.lines[number - 1] and defined_on(self.lines[number - 1]) == function:
                return number
        return 0

    def defines(self, function: str, line: int) -> bool:
        return 0 < line <= len(self.lines) and defined_on(self.lines[line - 1]) == function

    def block_above(self, line: int) -> Block | None:
        """Return the comments of the function on a line. Blank lines may come between only if they have tags."""
        above = line - 1
        while above > 0 and not self.lines[above - 1].strip():
            above -= 1
        block = self._ending_at.get(above)
        if block and not block.tags and not block.description:  # only a shellcheck line or a ruler
            return self.block_above(block.first)
        return block if block and (above == line - 1 or any(meant_by(tag.name) for tag in block.tags)) else None

    def blocks_cut_off_from(self, line: int) -> list[Block]:
        """Return the blocks that only blank lines and comments part from the function on a line, less its own."""
        own, found, above = self.block_above(line), [], line - 1
        while above > 0 and ((block := self._ending_at.get(above)) or not self.lines[above - 1].strip()):
            if block and block is not own:
                if block.is_commented_out or self.is_header(block):
                    break
                found.append(block)
            above = block.first - 1 if block else above - 1
        return found

    def is_above_a_function(self, block: Block) -> bool:
        below = range(block.last + 1, len(self.lines) + 1)
        line = next((number for number in below if self.lines[number - 1].strip()[:1] not in ("", "#")), None)
        return bool(line and defined_on(self.lines[line - 1]) and self.block_above(line) is block)

    def is_header(self, block: Block) -> bool:
        return any(block.first == header.first for header in self.header_blocks)

    @cached_property
    def header_blocks(self) -> list[Block]:
        """The header: the first block, and later ones before any function that belong to none, as after a licence."""
        first_function = next((number for number, line in self.code if defined_on(line)), len(self.lines) + 1)
        blocks = [block for block in self.blocks if block.last < first_function and (block.tags or block.description)]
        its_own = self.block_above(first_function) if first_function <= len(self.lines) else None

        def is_header(block: Block, is_first: bool) -> bool:
            if block is its_own and self._declares_needs_above_a_helper(block, first_function):
                return True
            if block.last == first_function - 1:
                return False
            if block.has_any(FUNCTION_TAGS):
                # Above no function, such a tag is wrong, and reading it as the header's reports that. But other
                # tools describe a script's own arguments with @param.
                is_prose = block.has_any({"param", "returns"}) or block.is_commented_out
                return is_first and block is not its_own and not is_prose
            if block.has_any(SERVER_TAGS | {"website"}):
                return True
            # A title is a function's, unless it is at the top and stands above none.
            if block is its_own:
                return is_first and not block.has_any({"title"})
            return is_first or not block.has_any({"title"})

        return [block for index, block in enumerate(blocks) if is_header(block, index == 0)]

    def _declares_needs_above_a_helper(self, block: Block, function_line: int) -> bool:
        """Return whether a block has `@env` or `@requires`, and the function below it is not served."""
        is_tool = (defined_on(self.lines[function_line - 1]) or "").startswith("tool_")
        # A guard may be meant for the function alone, so it is left to be read, or refused, as the function's.
        is_its_own = is_tool or block.has_any(FUNCTION_TAGS | {"scope", "sandbox"})
        return block.has_any({"env", "requires"}) and not is_its_own

    def _find_heredocs(self) -> set[int]:
        inside: set[int] = set()
        for number, line in enumerate(self.lines, 1):
            if "<<" in line and number not in inside:
                for dash, _, word in filter(any, re.findall(_HEREDOC, line)):
                    rest = range(number, len(self.lines))
                    ends = (n for n in rest if (self.lines[n].lstrip("\t") if dash else self.lines[n]) == word)
                    inside.update(range(number + 1, next(ends, number - 1) + 2))
        return inside

    def _find_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        run: list[tuple[int, int, str]] = []
        for number, line in enumerate([*self.lines, ""], 1):
            if line.lstrip().startswith("#") and not (number == 1 and line.startswith("#!")):
                comment = line.strip().lstrip("#")
                words = comment.lstrip()
                run.append((number, len(("#" + comment[: len(comment) - len(words)]).expandtabs(4)), words))
            elif run:
                blocks.append(self._read_block(run))
                run = []
        return blocks

    def _read_block(self, comments: list[tuple[int, int, str]]) -> Block:
        description: list[tuple[int, str]] = []
        tags: list[Tag] = []
        tag_indent: int | None = None  # set while lines may still continue the last tag
        for number, indent, words in comments:
            bullet = re.match(_BULLET, words) if "@" in words[1:6] else None
            found = _TAG.fullmatch(words, bullet.end() if bullet and meant_by(bullet[1]) else 0)
            ours = found and our_name(found["name"])
            continues = tag_indent is not None and (indent > max(tag_indent, 2) or _is_open_json(tags[-1]))
            if _NOISE.fullmatch(words):
                continue
            if continues and words and not ours:
                tags[-1] = tags[-1]._replace(text=f"{tags[-1].text}\n{words}".strip())
            elif found and (ours or not found["glued"]):
                tags.append(Tag(ours or found["name"].lower(), found["text"], Location(self.path, number)))
                tag_indent = indent
            else:
                description.append((indent, words))
                tag_indent = None
        margin = min((indent for indent, words in description if words), default=0)
        prose = "\n".join((" " * (indent - margin) + words).rstrip() for indent, words in description)
        return Block(comments[0][0], comments[-1][0], prose.strip(), tags)


def _is_open_json(tag: Tag) -> bool:
    """Return whether a tag has inline JSON that is not closed yet. It runs on however it is indented."""
    if not tag.name.endswith("-schema"):
        return False
    bare = re.sub(r'"(?:\\.|[^"\\])*"', "", tag.text)
    return bare.count("{") > bare.count("}")
