"""Finds guard tags that would not be honoured, so that the load can stop.

If a guard is lost, a function runs that should not. So a comment that looks meant as one, and that the reader has
not taken as one, is an error. Prose that mentions a guard goes in backticks.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.schema import params
from mcpsh.script import legacy, tags
from mcpsh.script.scanner import Block, SourceFile
from mcpsh.script.tags import Tag

# This finds the first word of a comment, and each later word that has an @.
_WORD = r"(?<!\S)#+(?:[\s!*+\u2022-]|\d+[.)])*(?P<at>@\s*)?(?P<first>[\w-]+)|(?<![^\s,;.])@(?P<later>[\w-]+)"
_SANDBOX_KEY = r":?\s+(?:(?:read|write|net)=|unix\s*$)"
_SANDBOX_FIX = (
    "Write @sandbox at the start of a line of the entry script: in its first comment, with a blank line after that, "
    "or directly above a function. If it is only prose, put it in backticks."
)
_ABOVE_A_FUNCTION = "Move it into the comment block directly above the line that starts the function."


class Guard(NamedTuple):
    """How one guard is told from prose, and what is said of one that would be lost."""

    name: str
    argument: str  # a pattern. In mid-line, the word is meant as the tag only if this follows it
    misplaced: tuple[str, str]  # the cause and the fix for a well-formed tag in the wrong place
    unread: tuple[str, str] | None = None  # the same for one after code or malformed, if not those of a mid-line one


CONFIRM = Guard("confirm", "(?!/)", ("this @confirm belongs to no function", _ABOVE_A_FUNCTION))
PRIVATE = Guard("private", "(?!/)", ("this @private belongs to no function", _ABOVE_A_FUNCTION))
ASK = Guard("ask", r"\s+\w+\s+(?:str|int|num|float|bool)", ("this @ask belongs to no function", _ABOVE_A_FUNCTION))
APPROVE = Guard("approve", "(?!/)", ("this @approve belongs to no function", _ABOVE_A_FUNCTION))
SCOPE = Guard(
    "scope",
    r""":?[ \t]+["']?\w""",  # but not npm's @scope/name
    (
        "this @scope would guard nothing",
        "Put it in the header, or directly above a tool, a prompt, a resource or a completer.",
    ),
    (
        "this @scope would not be read",
        "Write it like `# @scope db:write`, on a line of its own above the function. Put prose in backticks.",
    ),
)
SANDBOX = Guard("sandbox", _SANDBOX_KEY, *[("this @sandbox would not be applied", _SANDBOX_FIX)] * 2)


class Declaration(NamedTuple):
    """All that a script's sandboxes are made from. It is known before any of the script has run."""

    tags: Sequence[Tag]  # the header's `@sandbox` tags
    source: SourceFile
    script: ScriptConfig
    config: Config
    environment: Mapping[str, str]  # that of a shell with no sandbox
    bash: str

    @property
    def operator_policies(self) -> list[str]:
        return [words for words in (self.config.settings.sandbox, self.script.sandbox) if words is not None]


def find_lost(
    source: SourceFile, guard: Guard, honoured: Collection[int] = (), read_lines: Collection[int] = ()
) -> Iterator[Diagnostic]:
    """Yield an error for each mention of `guard` in a file that would be lost.

    `honoured` are the lines on which the tag is in its place. `read_lines` are the comment lines that the reader has
    taken for a function or a header: only there is a mention in mid-line taken for a guard, unless it is `@sandbox`.
    """
    for number, line in source.comment_lines:
        if "@" not in line and not (guard is SANDBOX and ("=" in line or "unix" in line)):
            continue
        for found in filter(partial(_is_meant, guard), re.finditer(_WORD, line)):
            is_after_code = not line.lstrip().startswith("#")
            is_well_formed = number in source.tag_lines and not line[: found.start()].strip()
            if found["later"] and guard is not SANDBOX:
                error = _mid_line(guard) if number in read_lines else None
            elif found["first"] and number in honoured and (is_well_formed or is_after_code):
                error = None
            elif is_well_formed:
                error = guard.misplaced
            else:
                error = guard.unread or (_mid_line(guard) if is_after_code or number in read_lines else None)
            if error and (number in read_lines or _is_live(source, number, guard)):
                word = found["first"] or found["later"]
                cause = f"@{word} is not a tag" if guard is SANDBOX and word != guard.name else error[0]
                yield Diagnostic(Location(source.path, number), cause, error[1])


def find_unread_tags(source: SourceFile, line: int, block: Block | None) -> Iterator[Diagnostic]:
    """Yield an error for each tag, other than a guard, that would miss the function on a line."""
    guards = {guard.name for guard in (CONFIRM, PRIVATE, ASK, APPROVE, SCOPE, SANDBOX)}
    for other in source.blocks_cut_off_from(line):
        dropped = [tag for tag in other.tags if tag.is_ours and tag.name not in tags.SERVER_TAGS]
        if dropped and not other.has_any(guards):
            fix = "Put a # on the blank line, or remove the tag if it is not that function's."
            yield Diagnostic(dropped[-1].where, f"a blank line parts this @{dropped[-1].name} from its function", fix)
    after_code = "@" in source.lines[line - 1] and re.search(r"\s#+\s*@([\w-]+)(?![\w/.-])", source.lines[line - 1])
    meant = after_code and tags.our_name(after_code[1]) not in guards and tags.meant_by(after_code[1])
    if meant and _is_live(source, line, CONFIRM):
        yield Diagnostic(Location(source.path, line), f"this @{meant} comes after code", _ABOVE_A_FUNCTION)
    for number in range(block.first, block.last + 1) if block and "@" in block.description else ():
        found = re.search(r"(?<![^\s#,;.])@ ?(param|returns)\s+(.*)", source.lines[number - 1])
        if found and number not in source.tag_lines and params.starts_with_a_type(found[2]):
            yield Diagnostic(Location(source.path, number), *_mid_line(CONFIRM._replace(name=found[1])))


def sandbox_tags(script: SourceFile) -> list[Tag]:
    """Return the header's `@sandbox` tags, before the script is sourced. Raises ScriptError for any that is lost."""
    found = [tag for block in script.header_blocks for tag in block.tags if tag.name == "sandbox"]
    above_functions = [
        tag
        for block in script.blocks_with("sandbox")
        if script.is_above_a_function(block) and not block.has_any(tags.SERVER_TAGS)  # that was meant as the header
        if script.lines[block.last].strip() or block.has_any(tags.FUNCTION_TAGS)
        for tag in block.tags
        if tag.name == "sandbox"
    ]
    refuse_sandbox_tags(script, {tag.where.line for tag in (*found, *above_functions)})
    # The load checks sourced files too, but it runs them, and cannot see one that holds only comments.
    for file in {*legacy.plainly_sourced(script), *(script.path.parent / name for name in script.sourced_names())}:
        with suppress(OSError):
            content = file.read_bytes() if file.is_file() and not file.samefile(script.path) else b""
            if re.search(rb"(?i)#.*(?:sand|box)", content):
                refuse_sandbox_tags(SourceFile(file, text.decode(content)))
    return found


def refuse_sandbox_tags(source: SourceFile, honoured: Collection[int] = ()) -> None:
    """Raise ScriptError if a file has a `@sandbox` on any line but the `honoured` ones."""
    for diagnostic in find_lost(source, SANDBOX, honoured):
        raise ScriptError(diagnostic)


def in_legacy_server(sources: Collection[SourceFile]) -> Iterator[Diagnostic]:
    """Yield an error for each `@scope` and `@approve` in a legacy server, whose comments are not read."""
    for guard in (SCOPE, APPROVE):
        unread = f"this @{guard.name} would guard nothing", "Port it with `mcpsh migrate`, and tag the new script."
        for source in sources:
            private = {tag.where.line for block in source.blocks_with("private") for tag in block.tags}
            yield from find_lost(source, guard._replace(misplaced=unread), private)


def _is_meant(guard: Guard, found: re.Match[str]) -> bool:
    """Return whether a word of a comment is the guard's name or a near miss for it, and is not just prose."""
    word, rest = found["first"] or found["later"], found.string[found.end() :]
    has_argument, is_last = bool(re.match(guard.argument, rest)), not rest.strip()
    if found["later"]:
        follows_a_sentence = found.string[: found.start()].endswith((". ", "; "))
        is_tag_like = has_argument or (guard is SANDBOX and is_last and follows_a_sentence)
    elif found["at"] == "@":
        is_tag_like = not re.match(r"/|\.\w", rest)
    else:
        is_tag_like = (has_argument or is_last) if found["at"] else guard is SANDBOX and has_argument
    if not is_tag_like:
        return False
    if guard is SANDBOX:  # it is the one guard that is read before anything runs, so it gets the widest net
        return len(set(word.lower()) & set("sandbox")) >= 6 and bool(text.nearest(word, ["sandbox"], 0.7))
    return guard.name == (tags.meant_by(word) if guard.unread else tags.our_name(word))


def _mid_line(guard: Guard) -> tuple[str, str]:
    error = tags.mid_line(guard.name)
    return error.cause, error.fix


def _is_live(source: SourceFile, number: int, guard: Guard) -> bool:
    """Return whether a line has a real comment: not a line of a string, nor one of a function that is commented out."""
    block = next((block for block in source.blocks if block.first <= number <= block.last), None)
    if guard is not SANDBOX and block and block.is_commented_out:
        return False
    from mcpsh.script import syntax  # only a script that is about to be refused pays for the parser

    tree = syntax.parse("\n".join(source.lines))
    is_unclear = guard is SANDBOX and any(syntax.find(tree, "ERROR")) and number not in source.quoted
    return is_unclear or number in map(syntax.line_of, syntax.find(tree, "comment"))
