"""A finding, and how serious each rule's are.

A script's code as the rules see it: which parts are the author's, and which of those a call can reach.

The `# mcpsh disable=RULE` comments, and the lines that each one covers.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.base.errors import Location
from mcpsh.calls.loaded import LoadedScript
from mcpsh.script import syntax
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ToolSpec
from mcpsh.script.syntax import Fragment, SyntaxTree, last_line_of, line_of, name_of, text_of

ERRORS = ("load", "evaluated-param", "unknown-helper", "client-name", "client-description", "client-schema")
WARNINGS = (
    "load-warning",
    *("missing-description", "unused-param", "unserved-tags", "missing-requires", "missing-env", "not-configured"),
    *("misused-param", "key-in-text", "defined-twice", "unmasked-secret"),
    *("pid-in-path", "hidden-failure", "failures-in-description", "failure-wording"),
    *("unparsed", "unconfined-path", "swallowed-failure"),
    *("long-timeout", "short-job", "split-concurrency"),
)


class Finding(NamedTuple):
    rule: str  # one of the above, or shellcheck's SC1234
    where: Location
    cause: str
    fix: str

    @property
    def severity(self) -> str:
        return "error" if self.rule in ERRORS else "warning"


_SYSTEM_FOLDERS = {"bin", "etc", "lib", "lib64", "nix", "opt", "sbin", "snap", "usr", "Applications", "Library"}
_PACKAGE_FOLDERS = {"node_modules", "site-packages", "third_party", "vendor"}
_PROJECT_MARKS = (".git", "package.json")


class Code(SyntaxTree):
    def __init__(self, loaded: LoadedScript) -> None:
        super().__init__(loaded.sources)
        entries = loaded.spec.entries
        self.serving_files = {loaded.path, *(entry.where.file for entry in entries)}
        self.libraries = {path for path in self.roots.keys() - self.serving_files if _is_library(path, loaded.path)}
        self.functions |= {each.function: each for each in self.definitions if _is_in_force(each, loaded)}
        self._sorted_functions = sorted(self.functions)
        # A legacy server's top level leads to its core's main loop, which is never run.
        roots = set() if loaded.spec.is_legacy else self.serving_files
        top_level = (part.node for part in self.fragments if not part.function and part.path in roots)
        starts = [name for node in top_level for name in self._mentioned_in(node)]
        reached = {"", *self.reachable([*(name for entry in entries for name in functions_of(entry)), *starts])}
        self.reached = [part for part in self.fragments if part.function in reached and part.path not in self.libraries]
        unreached = (part for part in self.fragments if part.function not in reached)
        self.checked = self.reached + [part for part in unreached if part.path in self.serving_files]

    @cached_property
    def assigned(self) -> set[str]:
        return set().union(*(syntax.variables_assigned(part.node) for part in self.fragments))

    def own_functions(self, names: Iterable[str]) -> list[Fragment]:
        """These functions and all that they call, less those of libraries."""
        fragments = (self.functions[name] for name in self.reachable(names))
        return [part for part in fragments if part.path not in self.libraries]

    def _find_callees(self, function: str) -> list[str]:
        return list(dict.fromkeys(self._mentioned_in(self.functions[function].node)))

    def _mentioned_in(self, root: Node) -> Iterator[str]:
        """Functions are also run by `retry fetch`, `trap 'clean up' EXIT` and `"handle_$kind"`."""
        for command in syntax.find(root, "command"):
            name = name_of(command)
            words = [name, *map(text_of, syntax.arguments_of(command))]
            if name in ("trap", "eval"):
                words = re.findall(r"[\w:.-]+", text_of(command))
            yield from (word for word in (each.strip("\"'") for each in words) if word in self.functions)
            if prefix := re.match(r'"?([\w:.-]+)"?\$', name):
                index = bisect_right(self._sorted_functions, prefix[1])
                yield from self._sorted_functions[index : bisect_right(self._sorted_functions, prefix[1] + "~")]


def functions_of(entry: ToolSpec) -> list[str]:
    return [entry.function, *entry.completers.values()]


def _is_in_force(definition: Fragment, loaded: LoadedScript) -> bool:
    """Return whether this is the definition of its name that bash ended up with."""
    file, line = loaded.manifest.functions.get(definition.function, (None, 0))
    return file == definition.path and line_of(definition.node) <= line <= last_line_of(definition.node)


def _is_library(file: Path, script: Path) -> bool:
    """Whether it was installed, or belongs to another project than `script`."""
    folders = [folder for folder in file.parents if not script.is_relative_to(folder)]
    if len(file.parents) - len(folders) <= 2 and folders and file.parts[1] in _SYSTEM_FOLDERS:
        return True
    return any(
        folder.name.startswith(".")
        or folder.name in _PACKAGE_FOLDERS
        or any((folder / mark).exists() for mark in _PROJECT_MARKS)
        for folder in folders
    )


_SILENCER = re.compile(r"#\s*mcpsh\s+disable=([\w,-]+)")


def silenced_rules(loaded: LoadedScript, code: Code) -> set[tuple[str, Location]]:
    """Each rule, with each place where it is silenced."""
    function_ends: dict[object, dict[int, int]] = defaultdict(dict)
    for path, node, _ in (*code.functions.values(), *(part for part in code.fragments if part.function)):
        function_ends[path][line_of(node)] = last_line_of(node)
    return {
        (rule, Location(path, line))
        for path, source in loaded.sources.items()
        for rule, lines in set(_covered(source, function_ends[path]))
        for line in lines
    }


def _covered(source: SourceFile, function_ends: dict[int, int]) -> Iterator[tuple[str, range]]:
    """A comment covers its line, its block and the line below, the function below, or from the header the file."""
    first_code = next((number for number, _ in source.code), 0)
    blocks = {number: block for block in source.blocks for number in range(block.first, block.last + 1)}
    for number, line in enumerate(source.lines, 1):
        if not (found := _SILENCER.search(line)):
            continue
        if not (block := blocks.get(number)):
            lines = range(number, number + 1)
        elif block.last + (first_code in function_ends) < first_code:
            lines = range(len(source.lines) + 1)
        else:
            lines = range(block.first, function_ends.get(block.last + 1, block.last + 1) + 1)
        yield from ((rule, lines) for rule in found[1].split(","))
