"""Finds out whether the command that fed a helper has failed, as in `cat /missing | mcp_rows rows`.

Bash tells us only exit statuses, and 1 is also how `grep` says that it found nothing. So each status is matched with
its command in the script's syntax tree, and with what was last written to stderr. This is imported only for a call in
which some such status was not 0.
"""

import os
import re
from collections.abc import Collection, Iterable

from tree_sitter import Node

from mcpsh.calls.result import Feed
from mcpsh.script import syntax
from mcpsh.script.syntax import SyntaxTree, name_of, text_of

_SIGPIPE = 141  # a reader such as `head` had enough
_MAY_MEAN_NO = (1, 123)  # the second is what xargs makes of a 1
_ANSWER_WITH_STATUS = {"grep", "egrep", "fgrep", "zgrep", "pgrep", "rg", "ag", "diff", "cmp", "test", "which", "type"}
_SOUNDS_LIKE_AN_ERROR = (
    r"(?i)error|fatal|fail|cannot|can't|could not|unable|denied|refused|not found|no such|invalid|exception|is a dir"
)
_LAST_LINES = 5  # of stderr, as a usage message or a hint may follow the error


def failed_status(feeds: Iterable[Feed], tree: SyntaxTree, ok_statuses: Collection[int]) -> int | None:
    """Return the status of the first command that failed while feeding a helper, if one did."""
    for feed in feeds:
        for status, command in _feeders(feed, tree):
            if status != _SIGPIPE and status not in ok_statuses and _has_failed(status, command, feed, tree):
                return status or 1
    return None


def _feeders(feed: Feed, tree: SyntaxTree) -> list[tuple[int | None, Node | None]]:
    """Return the status and the code of each command that fed a helper. Either is None if it is not known."""
    status, *of_last_pipeline = feed.statuses or [0]
    if not (call := _find_call(feed, tree)):  # `eval` made it
        # A substitution sets $? and leaves PIPESTATUS alone. If they agree, $? may be that of the command before.
        return [(each, None) for each in [status] * (status not in of_last_pipeline) + list(feed.pipeline[1:-1])]
    parts = [call, *_redirections_of(call)]
    feeders: list[tuple[int | None, Node | None]] = [(None, each) for each in _outermost(parts, "process_substitution")]
    if substitutions := _outermost(parts, "command_substitution"):
        feeders.append((status, substitutions[-1]))
    pipeline = next((each for each in syntax.ancestors(call) if each.type == "pipeline"), None)
    if pipeline and not _is_handled(pipeline, feed):
        commands = [each for each in _commands_of(pipeline) if each.end_byte <= call.start_byte]
        is_known = len(feed.pipeline) == len(_commands_of(pipeline)) + 1
        feeders += zip(feed.pipeline[1:] if is_known else [None] * len(commands), commands, strict=False)
    return feeders


def _has_failed(status: int | None, command: Node | None, feed: Feed, tree: SyntaxTree) -> bool:
    lines = feed.stderr.strip().splitlines()[-_LAST_LINES:]
    has_complained = bool(re.search(_SOUNDS_LIKE_AN_ERROR, "\n".join(lines)))
    if command:
        if re.search(r"(?:2|&)>", text_of(command)):
            return False  # its author expects it to fail, as in `ls *.log 2>/dev/null`
        functions = tree.reachable(name for name, _ in syntax.commands_run(command))
        code = [command, *(tree.functions[name].node for name in functions)]
        programs = {name for each in code for name, _ in syntax.commands_run(each)}
        speaker = os.path.basename(lines[-1].partition(": ")[0]) if lines else ""
        if status is None:  # a subshell cannot tell us, so only an error in the command's own name will do
            return feed.is_empty and has_complained and speaker in programs
        if status in _MAY_MEAN_NO and _answers_with_status(command, tree):
            return False
        if speaker in programs or (lines and any(">&2" in text_of(each) for each in code)):
            has_complained = True
        elif speaker in tree.external_commands():
            has_complained = False  # that was an earlier command
    return has_complained or (feed.is_empty and status not in _MAY_MEAN_NO)


def _answers_with_status(code: Node, tree: SyntaxTree, depth: int = 0) -> bool:
    """Return whether some code may end with a test or a search, whose status 1 only means no."""
    if code.type == "test_command":
        return True
    if code.type == "command":
        words = {name_of(code)}
        if words & {"xargs", "git", "sudo", "env", "command", "timeout"}:
            words.update(map(text_of, syntax.arguments_of(code)))
        if (function := tree.functions.get(name_of(code))) and depth < 8:
            return _answers_with_status(function.node, tree, depth + 1)
        return bool(words & _ANSWER_WITH_STATUS)
    parts = [each for each in syntax.children_of(code) if not each.type.endswith("_redirect")]
    return any(_answers_with_status(each, tree, depth) for each in (parts if code.type == "list" else parts[-1:]))


def _find_call(feed: Feed, tree: SyntaxTree) -> Node | None:
    """Return the command that called a helper. Bash may give any line of its statement."""

    def distance(call: Node) -> int:
        whole = next((each for each in syntax.ancestors(call) if each.type == "pipeline"), call)
        return max(0, syntax.line_of(whole) - feed.where.line, feed.where.line - syntax.last_line_of(whole))

    def has_another_field(call: Node) -> bool:
        return "".join(map(text_of, syntax.arguments_of(call)[:1])).strip("\"'") != feed.first_word

    parsed = (node for path, node, _ in tree.fragments if path == feed.where.file and not node.has_error)
    nearby = (node for node in parsed if syntax.line_of(node) <= feed.where.line <= syntax.last_line_of(node))
    calls = [call for node in nearby for call in syntax.commands(node, feed.helper) if not distance(call)]
    return min(calls, key=has_another_field, default=None)


def _commands_of(pipeline: Node) -> list[Node]:
    """Return the commands of a pipeline. After a redirection, the grammar nests the earlier ones under it."""
    first, *others = syntax.children_of(pipeline)
    inner = first.child_by_field_name("body") if first.type == "redirected_statement" else None
    if inner and inner.type == "pipeline":
        return [*_commands_of(inner)[:-1], first, *others]
    return [first, *others]


def _redirections_of(call: Node) -> list[Node]:
    """Return the redirections after a command. The grammar hangs them on the whole list or pipeline that it ends."""
    around = (each for each in syntax.ancestors(call) if each.type == "redirected_statement")
    owners = (each for each in around if each.children[0].end_byte == call.end_byte)
    return [redirection for each in owners for redirection in each.children[1:]]


def _outermost(nodes: Iterable[Node], kind: str) -> list[Node]:
    return [found for node in nodes for found in ([node] if node.type == kind else _outermost(node.children, kind))]


def _is_handled(pipeline: Node, feed: Feed) -> bool:
    """Return whether the script has seen its pipeline fail, which takes pipefail, or has said that it does not mind."""
    if pipeline.parent and pipeline.parent.type == "redirected_statement":
        pipeline = pipeline.parent
    after, parent = pipeline.next_sibling, pipeline.parent
    has_fallback = bool(after and after.type == "||")
    if has_fallback and text_of(pipeline.next_named_sibling) in ("true", ":"):
        return True
    is_a_condition = bool(parent and pipeline in parent.children_by_field_name("condition"))
    return any(feed.pipeline[:1]) and (has_fallback or is_a_condition)
