"""The rule `effect-before-ask`. A question stops its function, and the answer runs it again from the top.

Each function is walked in the order in which bash runs it, carrying the side effects that may have happened so far.
Only commands that are known to change something count, so an unknown program is no finding.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.authoring.check.code import Finding, ScriptCode
from mcpsh.script import syntax
from mcpsh.script.specs import ScriptSpec
from mcpsh.script.syntax import Fragment, name_of, text_of

_QUESTIONS = ("mcp_ask", "mcp_request")
_WRAPPERS = ("command", "builtin", "env", "nohup", "sudo", "time", "xargs")


def _subcommand(verbs: str) -> str:
    """Return a pattern for one of `verbs`, after any options and their values."""
    return rf"(?:-\S+ (?:[^-\s]\S* )??)*(?:{verbs})(?: |$)"


# For each program, a pattern for the arguments with which it changes something
_CHANGES_WITH = {
    **dict.fromkeys(("rm", "rmdir", "mv", "cp", "ln", "touch", "truncate", "chmod", "chown", "scp", "rsync"), ""),
    **dict.fromkeys(("mail", "sendmail", "pkill", "killall"), ""),
    **dict.fromkeys(
        ("sqlite3", "psql", "mysql"), r"(?i).*\b(?:insert into|update \S+ set|delete from|(?:drop|alter) )"
    ),
    **dict.fromkeys(("docker", "podman"), _subcommand("run|start|stop|restart|kill|rm|rmi|push|compose (?:up|down)")),
    **dict.fromkeys(("apt", "apt-get", "brew", "dnf", "npm", "pip"), _subcommand("(?:un)?install|remove|publish")),
    "tee": r"(?:-\S+ )*(?!/dev/)[^-]",
    "dd": r".*\bof=(?!/dev/null)",
    "kill": r"(?!-0|-l)",
    "mkdir": r"(?!(?:.* )?(?:-\w*p|--parents))",
    "sed": r"(?:.* )?(?:-[a-zE]*i|--in-place)",
    "find": r".* -delete\b",
    "curl": r"(?!(?:.* )?(?:-G|--get)\b)(?:.* )?(?:(?:-\w*X|--request) ?\W?(?:POST|PUT|PATCH|DELETE)|-[sSfL]*[dFT]\b"
    r"|--(?:data|form|json|upload-file))",
    "git": _subcommand("commit|push|pull|merge|rebase|reset|revert|cherry-pick|clone|rm|mv|tag (?!-l|--|-n)\\S+"),
    "gh": _subcommand(r"\w+ (?:create|close|comment|delete|edit|merge)"),
    "kubectl": _subcommand("apply|create|delete|patch|replace|scale|drain|rollout (?:restart|undo)"),
    "helm": _subcommand("install|upgrade|uninstall|rollback"),
    "terraform": _subcommand("apply|destroy"),
    "systemctl": _subcommand("start|stop|restart|reload|enable|disable"),
}
# These change nothing that lasts if the last argument, or any argument, is a temporary file.
_CHANGES_ITS_LAST = ("cp", "ln", "mv", "scp", "rsync")
_CHANGES_ITS_FILES = ("rm", "rmdir", "touch", "truncate", "chmod", "chown", "tee", "dd", "mkdir", "sed", "find")

Effects = frozenset[Node] | None  # the commands that may have had one, or None where the code cannot be reached


class _Summary(NamedTuple):
    """What a call of a function may do."""

    asks: bool = False
    has_effect: bool = False  # by the time that it returns


def check_replay(spec: ScriptSpec, code: ScriptCode) -> Iterator[Finding]:
    if not any(any(syntax.commands(each.node, *_QUESTIONS)) for each in code.checked):
        return
    analysis = _Analysis(code)
    for tool in spec.entries:
        if tool.function in code.functions:
            analysis.summary_of(tool.function)
    yield from analysis.findings


class _Analysis:
    """The summaries of a script's functions, and the findings so far."""

    def __init__(self, code: ScriptCode) -> None:
        self.code = code
        self.findings: list[Finding] = []
        self._summaries: dict[str, _Summary] = {}
        # A file in the call's own folder, or one from mktemp, is new on each run.
        self._temporary = ["mktemp", "MCP_CALL_TMPDIR", "TMPDIR"]
        for fragment in code.fragments:
            for assignment in syntax.find(fragment.node, "variable_assignment"):
                if self.is_temporary(text_of(assignment.child_by_field_name("value"))):
                    self._temporary.append(name_of(assignment))

    def is_temporary(self, words: str) -> bool:
        return any(name in self._temporary for name in re.findall(r"(?:\$[{(]?|`)(\w+)", words))

    def summary_of(self, function: str) -> _Summary:
        if function not in self._summaries:
            self._summaries[function] = _Summary()  # for a function that calls itself
            self._summaries[function] = _Walker(self, self.code.functions[function]).summarize()
        return self._summaries[function]


class _Walker:
    """One walk through a function."""

    def __init__(self, analysis: _Analysis, function: Fragment) -> None:
        self._analysis = analysis
        self._function = function
        self._asks = False
        self._jumps: dict[str, Effects] = {}  # the effects at each `return`, `exit`, `break` and `continue`

    def summarize(self) -> _Summary:
        at_end = self._in_order(self._function.node.named_children, frozenset())
        return _Summary(self._asks, bool(at_end or self._jumps.get("return")))

    def _in_order(self, nodes: list[Node], effects: Effects) -> Effects:
        for node in nodes:
            effects = self._walk(node, effects)
        return effects

    def _walk(self, node: Node, before: Effects) -> Effects:
        """Return the effects after `node`."""
        if before is None:
            return None
        children = node.named_children
        match node.type:
            case "function_definition":
                return before
            case "command":
                return self._command(node, self._in_order(children, before))
            case "file_redirect":
                return before | {node} if self._writes_a_file(node) else self._in_order(children, before)
            case "list":
                left = self._walk(children[0], before)
                return _either(left, self._in_order(children[1:], left))
            case "if_statement":
                return self._if(node, before)
            case "case_statement":
                return _either(before, *(self._walk(item, before) for item in children))
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self._loop(children, before)
            case "subshell" | "command_substitution" | "process_substitution":
                outer = self._jumps.pop("exit", None)  # an `exit` in here ends only the subshell
                after = _either(before, self._in_order(children, before), self._jumps.get("exit"))
                self._jumps["exit"] = outer
                return after
        return self._in_order(children, before)

    def _if(self, node: Node, before: Effects) -> Effects:
        branches: list[Effects] = []
        for clause in (node, *(each for each in node.children if each.type == "elif_clause")):
            parts = [each for each in clause.children if not each.type.endswith("_clause")]
            then = next((index for index, each in enumerate(parts) if each.type == "then"), 0)
            before = self._in_order(parts[:then], before)
            branches.append(self._in_order(parts[then:], before))
        return _either(
            *branches, self._in_order([each for each in node.children if each.type == "else_clause"], before)
        )

    def _loop(self, parts: list[Node], before: Effects) -> Effects:
        outer = {name: self._jumps.pop(name, None) for name in ("break", "continue")}
        once = _either(self._in_order(parts, before), self._jumps.get("continue"))
        if once != before:  # this round's effects come before the next round's question
            self._in_order(parts, once)
        after = _either(before, once, self._jumps.get("break"))
        self._jumps |= outer
        return after

    def _command(self, command: Node, before: Effects) -> Effects:
        name, functions = name_of(command), self._analysis.code.functions
        if before is None or name == "mcp_fail":
            return None
        if name in ("return", "exit", "break", "continue"):
            self._jumps[name] = _either(self._jumps.get(name), before)
            return None
        if name in _QUESTIONS:
            summary = _Summary(asks=True)
        elif name in functions and not name.startswith("mcp_"):
            summary = self._analysis.summary_of(name)
        else:
            summary = _Summary(has_effect=self._changes_something(command))
        if summary.asks:
            self._asks = True
            self._report(before)
        return before | {command} if summary.has_effect else before

    def _report(self, effects: frozenset[Node]) -> None:
        if self._function.path in self._analysis.code.libraries:
            return
        for effect in effects:
            what = f"`{name_of(effect)}`" if effect.type == "command" else "this write"
            cause = (
                f"{what} comes before a question, so it happens again when the answer runs the function from the top"
            )
            fix = "Ask every question first, or use `@ask` or `@confirm`, which ask before the function runs."
            self._analysis.findings.append(Finding("effect-before-ask", self._function.locate(effect), cause, fix))

    def _writes_a_file(self, redirect: Node) -> bool:
        found = re.match(r"""[\d&]*>[>|]?\s*(?![&(>]|["']?/dev/)(\S.*)""", text_of(redirect))
        return bool(found and not self._analysis.is_temporary(found[1]))

    def _changes_something(self, command: Node) -> bool:
        words = [name_of(command), *map(text_of, syntax.arguments_of(command))]
        while len(words) > 1 and (words[0] in _WRAPPERS or words[0].startswith("-")):
            words.pop(0)
        name, arguments = words[0].rpartition("/")[2], " ".join(words[1:])
        if name not in _CHANGES_WITH or "--dry-run" in arguments:
            return False
        is_on_last = name in _CHANGES_ITS_LAST or (name == "git" and "clone" in words)
        if self._analysis.is_temporary(words[-1] if is_on_last else arguments if name in _CHANGES_ITS_FILES else ""):
            return False
        return bool(re.match(_CHANGES_WITH[name], arguments, re.DOTALL))


def _either(*branches: Effects) -> Effects:
    """Return the effects after one of several branches has run."""
    reached = [each for each in branches if each is not None]
    return frozenset().union(*reached) if reached else None
