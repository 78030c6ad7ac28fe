"""What every rule of `mcpsh check` works with: findings, the code to check, and the comments that silence a rule."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.base.errors import Location
from mcpsh.loading.script import LoadedScript
from mcpsh.script import syntax
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ToolSpec
from mcpsh.script.syntax import Fragment, SyntaxTree, last_line_of, line_of, name_of, text_of

ERRORS = ("load", "evaluated-param", "unknown-helper", "client-name", "client-description", "client-schema")
WARNINGS = (
    "load-warning",
    *("missing-description", "unused-param", "unserved-tags", "missing-requires", "missing-env"),
    *("misused-param", "key-in-text", "defined-twice", "unmasked-secret"),
    *("pid-in-path", "hidden-failure", "failures-in-description", "failure-wording"),
    *("unparsed", "unconfined-path", "swallowed-failure", "masked-status", "early-reader", "effect-before-ask"),
    *("long-timeout", "short-job"),
)

_SYSTEM_FOLDERS = {"bin", "etc", "lib", "lib64", "nix", "opt", "sbin", "snap", "usr", "Applications", "Library"}
_PACKAGE_FOLDERS = {"node_modules", "site-packages", "third_party", "vendor"}
_PROJECT_MARKERS = (".git", "package.json")

# How `set` or `shopt` turns an option on, with `-` or `s`, or off
_SETS_OPTION = {
    "pipefail": re.compile(r"set .*?([-+])\w*o +pipefail|shopt -o?([su])o? .*pipefail"),
    "errexit": re.compile(r"set (?:.* )?([-+])(?:[a-zA-Z]*e|\w*o +errexit)"),
}
_DISABLE_COMMENT = re.compile(r"#\s*mcpsh\s+disable=([\w,-]+)")


class Finding(NamedTuple):
    """A fault that a rule found, and how to fix it."""

    rule: str  # one of ERRORS or WARNINGS, or shellcheck's SC1234
    where: Location
    cause: str
    fix: str

    @property
    def severity(self) -> str:
        return "error" if self.rule in ERRORS else "warning"


class ScriptCode(SyntaxTree):
    """A syntax tree that knows which code is the author's, and which of that a call can reach.

    `reached` is the author's code that can run. `checked` adds the unused functions of the files that define tools.
    """

    def __init__(self, loaded: LoadedScript) -> None:
        super().__init__(loaded.sources)
        tools = loaded.spec.entries
        self.serving_files = {loaded.path, *(tool.where.file for tool in tools)}
        self.libraries = {path for path in self.roots.keys() - self.serving_files if _is_library(path, loaded.path)}
        self.functions |= {each.function: each for each in self.definitions if _is_in_force(each, loaded)}
        self._sorted_functions = sorted(self.functions)
        # A legacy server's top level leads to its core's main loop, which is never run.
        run_files = set() if loaded.spec.is_legacy else self.serving_files
        top_level = (each.node for each in self.fragments if not each.function and each.path in run_files)
        starts = [name for node in top_level for name in self._mentioned_in(node)]
        self._run_at_load = {"", *self.reachable(starts)}
        reached = {"", *self.reachable([*(name for tool in tools for name in functions_of(tool)), *starts])}
        self.reached = [each for each in self.fragments if each.function in reached and each.path not in self.libraries]
        unreached = (each for each in self.fragments if each.function not in reached)
        self.checked = self.reached + [each for each in unreached if each.path in self.serving_files]

    @cached_property
    def assigned_variables(self) -> set[str]:
        return set().union(*(syntax.variables_assigned(each.node) for each in self.fragments))

    def has_option(self, option: str, node: Node, fragment: Fragment) -> bool:
        """Return whether pipefail or errexit is on at `node`, as its function, a caller or the top level has set it."""
        settings = [each for each in self._option_settings[option] if _is_in_scope(node, each[1])]
        own = [is_on for each, at, is_on in settings if each == fragment and at.start_byte < node.start_byte]
        in_callers = [
            is_on
            for each, _, is_on in settings
            if each.function and each != fragment and is_on and fragment.function in self.reachable([each.function])
        ]
        at_load = [is_on for each, _, is_on in settings if each.function in self._run_at_load and each != fragment]
        return (own or in_callers or at_load or [False])[-1]

    @cached_property
    def _option_settings(self) -> dict[str, list[tuple[Fragment, Node, bool]]]:
        """For each option, the commands that set it, and whether they turn it on. The entry script's come last."""
        fragments = sorted(self.fragments, key=lambda each: each.path == next(iter(self.roots)))
        commands = [(each, command) for each in fragments for command in syntax.commands(each.node, "set", "shopt")]
        return {
            option: [
                (fragment, command, found[found.lastindex or 0] in "-s")
                for fragment, command in commands
                if (found := pattern.match(text_of(command)))
            ]
            for option, pattern in _SETS_OPTION.items()
        }

    def _find_callees(self, function: str) -> list[str]:
        return list(dict.fromkeys(self._mentioned_in(self.functions[function].node)))

    def _mentioned_in(self, root: Node) -> Iterator[str]:
        """Yield the functions that `root` may run, also as in `retry fetch`, `trap clean EXIT` and `"handle_$kind"`."""
        for command in syntax.find(root, "command"):
            name = name_of(command)
            words = [name, *map(text_of, syntax.arguments_of(command))]
            if name in ("trap", "eval"):
                words = re.findall(r"[\w:.-]+", text_of(command))
            yield from (word for word in (each.strip("\"'") for each in words) if word in self.functions)
            if prefix := re.match(r'"?([\w:.-]+)"?\$', name):
                index = bisect_right(self._sorted_functions, prefix[1])
                yield from self._sorted_functions[index : bisect_right(self._sorted_functions, prefix[1] + "~")]


def functions_of(tool: ToolSpec) -> list[str]:
    """Return the tool's function and its completers."""
    return [tool.function, *tool.completers.values()]


def _is_in_scope(node: Node, setting: Node) -> bool:
    """Return False if `setting` is made in a subshell that `node` is not in."""
    subshells = (each for each in syntax.ancestors(setting) if each.type in ("subshell", "command_substitution"))
    subshell = next(subshells, None)
    return not subshell or subshell in syntax.ancestors(node)


def _is_in_force(definition: Fragment, loaded: LoadedScript) -> bool:
    """Return whether this is the definition of its name that bash ended up with."""
    file, line = loaded.manifest.functions.get(definition.function, (None, 0))
    return file == definition.path and line_of(definition.node) <= line <= last_line_of(definition.node)


def _is_library(file: Path, script: Path) -> bool:
    """Return whether `file` was installed, or belongs to another project than `script`."""
    folders = [folder for folder in file.parents if not script.is_relative_to(folder)]
    if len(file.parents) - len(folders) <= 2 and folders and file.parts[1] in _SYSTEM_FOLDERS:
        return True
    return any(
        folder.name.startswith(".")
        or folder.name in _PACKAGE_FOLDERS
        or any((folder / mark).exists() for mark in _PROJECT_MARKERS)
        for folder in folders
    )


def silenced_rules(loaded: LoadedScript, code: ScriptCode) -> set[tuple[str, Location]]:
    """Return each rule and line that a `# mcpsh disable=RULE` comment covers."""
    function_ends: dict[object, dict[int, int]] = defaultdict(dict)
    for path, node, _ in (*code.functions.values(), *(each for each in code.fragments if each.function)):
        function_ends[path][line_of(node)] = last_line_of(node)
    return {
        (rule, Location(path, line))
        for path, source in loaded.sources.items()
        for rule, lines in set(_silenced_lines(source, function_ends[path]))
        for line in lines
    }


def _silenced_lines(source: SourceFile, function_ends: dict[int, int]) -> Iterator[tuple[str, range]]:
    """Yield the lines that each comment covers: its own, its block and the line or function below, or the file."""
    first_code = next((number for number, _ in source.code), 0)
    blocks = {number: block for block in source.blocks for number in range(block.first, block.last + 1)}
    for number, line in enumerate(source.lines, 1):
        if not (found := _DISABLE_COMMENT.search(line)):
            continue
        if not (block := blocks.get(number)):
            lines = range(number, number + 1)
        elif block.last + (first_code in function_ends) < first_code:
            lines = range(len(source.lines) + 1)  # it is in the header
        else:
            lines = range(block.first, function_ends.get(block.last + 1, block.last + 1) + 1)
        yield from ((rule, lines) for rule in found[1].split(","))
