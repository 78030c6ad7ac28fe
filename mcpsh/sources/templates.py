"""Finds out where a recipe puts each parameter, by parsing its shell code with marks in place of the values.

It knows the shell, and the usual programs that run their arguments. What other programs do with theirs, it cannot know.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from tree_sitter import Node

from mcpsh.script import syntax
from mcpsh.script.syntax import text_of
from mcpsh.sources.parameters import RUNS_CODE, Place

Forms = list[str]  # the texts that a template may give, as through the branches of an `if`

SHELL = re.compile(r"(?:ba|da|z|k|a)?sh")
_MARK = re.compile(r"mcpsh(\d)x([0-9a-f]+)x")
# These run the command that follows their options.
_WRAPPER = re.compile(
    r"sudo|doas|env|exec|command|builtin|time|timeout|nohup|nice|setsid|xargs|watch|npx|bunx|uvx|shell"
    r"|(?:uv|poetry|pdm|pipenv|pipx|hatch|pixi|conda|bundle|mise|go) (?:run|exec)"
    r"|(?:npm|pnpm|yarn|bun)(?: run| exec| dlx)?"
)
# These take any argument for code, or for the name of a variable or a task. `call` and `shell` are make's.
_EVALUATOR = re.compile(r"eval|source|\.|trap|alias|let|read|su|g?make|just|call")
# These take their first operand for a program or its file.
_INTERPRETER = re.compile(rf"{SHELL.pattern}|fish|pwsh|python[\d.]*|node|deno|perl|ruby|php|lua|[gm]?awk|sed")
_LITERAL_START = re.compile(r"(?!mcpsh\d)\w")
_CODE_NODES = ("command_name", "arithmetic_expansion", "c_style_for_statement", "ERROR")
_DATA_PARENTS = ("command", "variable_assignment", "file_redirect", "herestring_redirect", "for_statement")


def mark(name: str, place: Place) -> str:
    """Return the word that stands for a parameter. With DATA it stands for the value in quotes."""
    return f"mcpsh{place}x{name.encode().hex()}x"


def marked(forms: Iterable[str]) -> list[str]:
    """Return the parameters whose marks are in these texts."""
    return list(dict.fromkeys(_name(found) for form in forms for found in _MARK.finditer(form)))


def marks_for(forms: Iterable[str], place: Place) -> str:
    """Return one word with the marks of these texts, each now for `place`. One that was for CODE stays so."""
    found = (each for form in forms for each in _MARK.finditer(form))
    return "".join(mark(_name(each), Place.CODE if int(each[1]) == Place.CODE else place) for each in found)


def joined(parts: Sequence[Forms]) -> Forms:
    """Return the texts of several parts in a row. Each form of a part is in one of them, but not each combination."""
    count = max(map(len, parts), default=1)
    return list(dict.fromkeys("".join(part[index % len(part)] for part in parts) for index in range(count)))


def program_of(words: Sequence[str]) -> str:
    """Return the name of the program that a #! line or a shell setting starts."""
    names = (word.rpartition("/")[2] for word in words if not word.startswith("-") and "=" not in word)
    return next((name for name in names if name != "env"), "")


def places_in(scripts: Iterable[str]) -> Iterator[tuple[str, Place]]:
    """Yield the place of each mark in some shell scripts, and `$NAME` with CODE for each variable that they run."""
    assigned: list[tuple[str, list[str]]] = []  # each variable, with what goes into it
    run: list[str] = []
    for script in scripts:
        root, encoded = syntax.parse(script), script.encode()
        for found in re.finditer(_MARK.pattern.encode(), encoded):
            yield marked([found[0].decode()])[0], max(Place(int(found[1])), _place_at(root, encoded, *found.span()))
        for node in filter(_is_code, syntax.find(root, "simple_expansion", "expansion")):
            run += _read(node)
        for node in syntax.find(root, "variable_assignment", "for_statement"):
            values = node.children_by_field_name("value")
            target = text_of(node.child_by_field_name("name") or node.child_by_field_name("variable"))
            assigned += ((f"${target}", [*marked([text_of(each)]), *_read(each)]) for each in values)
    run += {target for target, _ in assigned if RUNS_CODE.fullmatch(target[1:])}
    for name in run:  # which grows as it goes
        run += {each for target, sources in assigned if target == name for each in sources}.difference(run)
        yield name, Place.CODE


def _place_at(root: Node, script: bytes, start: int, end: int) -> Place:
    """Return the place of a mark, supposing that it stands for a value in quotes."""
    node = root.descendant_for_byte_range(start, end) or root
    names_a_variable = node.type == "variable_name" and not _LITERAL_START.match(text_of(node))
    starts_line, ends_line = script[:start].rstrip(b"\t").endswith(b"\n"), script[end : end + 1] == b"\n"
    if names_a_variable or _is_code(node) or (node.type.startswith("heredoc") and starts_line and ends_line):
        return Place.CODE  # in the last case, it could end the here-document
    is_quoted = _is_plain_word(node) and not (root.has_error or script.endswith((b"\\", b"$"), 0, start))
    return Place.DATA if is_quoted else Place.TEMPLATE


def _name(found: re.Match[str]) -> str:
    return bytes.fromhex(found[2]).decode()


def _read(node: Node) -> list[str]:
    return [f"${name}" for name in re.findall(r"\$\{?!?(\w+|[@*])", text_of(node))]


def _is_plain_word(node: Node) -> bool:
    """Return whether the shell takes a quoted string here for just that. Inside backticks, it does not."""
    outer = [each for each in syntax.ancestors(node) if each.type != "concatenation"]
    is_enclosed = any(each.type in ("string", "heredoc_body") or text_of(each)[:1] == "`" for each in outer)
    if node.type != "word" or is_enclosed:
        return False
    test = next((each for each in outer if each.type == "test_command"), None)
    return not text_of(test).startswith("[[") if test else outer[0].type in _DATA_PARENTS


def _is_code(node: Node) -> bool:
    """Return whether what stands at a node is run: as a command, or by a program that is given it."""
    for parent in syntax.ancestors(node):
        if parent.type in _CODE_NODES or (parent.type == "compound_statement" and text_of(parent).startswith("((")):
            return True
        if parent.type == "subscript" and " -A " not in text_of([*syntax.ancestors(parent)][-1]):  # it is arithmetic
            return True
        if parent.type in ("declaration_command", "unset_command") and not _LITERAL_START.match(text_of(node)):
            return True
        if node.type in ("heredoc_redirect", "herestring_redirect") and _runs_stdin(parent):
            return True
        later = parent.children[parent.children.index(node) + 1 :] if parent.type == "pipeline" else []
        if any(map(_runs_stdin, later)):
            return True
        if parent.type == "command" and node in parent.children_by_field_name("argument"):
            before = _words(each for each in parent.children if each.start_byte < node.start_byte)
            if _runs_next(before, is_assignment=bool(re.match(r"[\"']?(?!mcpsh\d)\w+=", text_of(node)))):
                return True
        node = parent
    return False


def _words(nodes: Iterable[Node]) -> list[str]:
    """Return a command's words, with each program by its last name."""
    kept = (text_of(node).strip("\"'") for node in nodes if not node.type.endswith(("_assignment", "_redirect")))
    return [word if "=" in word else word.rpartition("/")[2] for word in kept]


def _runs_stdin(node: Node) -> bool:
    command = next(syntax.find(node, "command"), None)
    return bool(command and _runs_next(words := _words(command.children)) and "sed" not in words)


def _runs_next(words: list[str], is_assignment: bool = False) -> bool:
    """Return whether a command that starts with these words would run its next one."""
    operands = [word for word in words if not word.startswith("-")]
    if "ssh" in operands[:-1]:  # it gives all that follows its host to a shell
        return True
    # Another parameter may be empty, or an option.
    words, operands = ([word for word in each if not _MARK.fullmatch(word)] for each in (words, operands))
    if operands and _INTERPRETER.fullmatch(operands[-1]):
        return True
    if words and (words[-1] == "-exec" or (re.fullmatch(r"-\w*c", words[-1]) and any(map(SHELL.fullmatch, words)))):
        return True
    words = words[1:] if re.match(r"(?i)\$\S*(?: |sudo)", " ".join(words)) else words  # a variable may be a wrapper
    while length := next((n for n in (2, 1) if _WRAPPER.fullmatch(" ".join(words[:n]))), 0):
        words = words[length:]
        pairs = zip(["", *words], words, strict=False)
        words = words[len(list(takewhile(lambda pair: _is_of_wrapper(*pair), pairs))) :]
    if is_assignment and (not words or words[0].endswith("make")):
        return False
    return not words or bool(_EVALUATOR.fullmatch(words[0]))


def _is_of_wrapper(previous: str, word: str) -> bool:
    """Return whether a word is a wrapper's own: an option, an option's value, a number or a variable."""
    is_known = any(each.fullmatch(word) for each in (_WRAPPER, _EVALUATOR))
    return bool(re.match(r"-|\d|\w+=", word) or (re.fullmatch(r"-[\w-]+", previous) and not is_known))
