"""Rules for exit statuses that mislead: one that `local` has replaced, and a pipeline's under pipefail."""

import re
from collections.abc import Iterator
from itertools import pairwise

from tree_sitter import Node

from mcpsh.authoring.check.code import Finding, ScriptCode
from mcpsh.script import syntax
from mcpsh.script.syntax import Fragment, name_of, text_of

_DECLARATIONS = ("local", "declare", "typeset", "export", "readonly")
# The statements whose first part is the first thing to run
_STARTS_WITH_A_STATEMENT = (
    *("if_statement", "while_statement", "case_statement", "list", "pipeline"),
    *("negated_command", "redirected_statement", "subshell"),
)
# The nodes that ignore the status of a statement inside them, and those that take it for their own
_DROPS_A_STATUS = (
    *("command", "declaration_command", "test_command", "process_substitution", "for_statement"),
    *("unary_expression", "binary_expression", "herestring_redirect", "heredoc_body"),
)
_PASSES_ON_A_STATUS = ("redirected_statement", "concatenation", "string", "pipeline", "case_statement")

_PRINTS_ONE_LINE = (
    r"(?:echo|printf)\b[^$`]*$|(?:head|tail) -(?:n ?)?1\b|(?:wc|uname|date|hostname|id|whoami|pwd)(?: |$)"
)
_GREP = r"(?:-[A-Za-z]*[qlm][A-Za-z]*\d*|--quiet|--silent|--max-count(?:=.*)?|--files-with-matches)$"
# For each program, an argument that makes it exit before the end of its input
_STOPS_EARLY_WITH = {
    **dict.fromkeys(("grep", "egrep", "fgrep", "rg"), _GREP),
    "sed": r"""(?:.*[;{]|["']?)\s*(?:\d+|\$\{?\w+\}?|/.*/)?\s*(?<!\$)[qQ]\s*(?:[;}].*|["']?)$""",
    "awk": r"(?:(?!\bEND\b).)*[{;)\n]\s*exit\b",
}


def check_statuses(code: ScriptCode) -> Iterator[Finding]:
    for fragment in code.checked:
        yield from _early_readers(fragment, code)
        for statement in _masked_statuses(fragment):
            word = text_of(statement).split()[0]
            if any(syntax.find(statement, "command_substitution")) and word in _DECLARATIONS:
                cause = f"this tests the status of `{word}`, which succeeds even if the substituted command fails"
                fix = f"Assign in a command of its own: `{word} value; value=$(…)`."
                if word not in ("local", "declare", "typeset"):
                    fix = f"Write `value=$(…)`, test that, and then write `{word} value`."
            else:
                cause = f"the $? that follows is the status of this `{word}`, and not of the command before it"
                fix = "Keep the status straight after that command, with `status=$?`."
            yield Finding("masked-status", fragment.locate(statement), cause, fix)


def _masked_statuses(fragment: Fragment) -> Iterator[Node]:
    """Yield each statement that always succeeds and yet has its status tested."""
    for statement in syntax.find(fragment.node, "declaration_command", "command"):
        is_declaration = text_of(statement).partition(" ")[0] in _DECLARATIONS  # after `!`, it parses as a command
        if re.match(r"\w+ +-\w*[pfFv]", text_of(statement)):  # `declare -p` and `printf -v` can fail
            continue
        if not (is_declaration or (name_of(statement) in ("echo", "printf") and _follows_a_command(statement))):
            continue
        substitutes = is_declaration and any(syntax.find(statement, "command_substitution"))
        is_negated = statement.parent and statement.parent.type == "negated_command"
        if not (after := _next_after(statement.parent if statement.parent and is_negated else statement)):
            continue
        if after.type in ("&&", "||", "then", "do_group"):
            if substitutes and not _is_ignored(after):
                yield statement
        elif _status_read_by(after) and (substitutes or name_of(after) not in ("return", "exit")):
            yield statement


def _follows_a_command(statement: Node) -> bool:
    parent = statement.parent
    return bool(statement.prev_named_sibling and parent and parent.type not in ("pipeline", "list"))


def _next_after(statement: Node) -> Node | None:
    """Return the statement or the operator that comes next."""
    after = statement.next_sibling
    while after and after.type in (";", "\n", "comment"):
        after = after.next_sibling
    return after


def _is_ignored(operator: Node) -> bool:
    return operator.type == "||" and text_of(operator.next_named_sibling) in ("true", ":")


def _status_read_by(statement: Node) -> Node | None:
    """Return the `$?` that a statement reads before it has run any command."""
    while statement.type in _STARTS_WITH_A_STATEMENT or re.match(r"\{\s", text_of(statement)):
        if not (inner := syntax.children_of(statement)):
            return None
        statement = inner[0]
    if statement.type.endswith(("_clause", "for_statement", "function_definition")):
        return None
    for node in syntax.find(statement, "special_variable_name", "command_substitution", "process_substitution"):
        if node.type != "special_variable_name":
            return None
        if text_of(node) == "?":
            return node
    return None


def _early_readers(fragment: Fragment, code: ScriptCode) -> Iterator[Finding]:
    """Report a reader that stops early under pipefail. The writer then dies of SIGPIPE, if it has more to write."""
    for pipeline in syntax.find(fragment.node, "pipeline"):
        for writer, reader in pairwise(_stages_of(pipeline)):
            if (
                _stops_early(reader)
                and _may_die_of_sigpipe(writer)
                and code.has_option("pipefail", pipeline, fragment)
                and _is_status_used(pipeline, fragment, code)
            ):
                name = name_of(reader)
                cause = f"under pipefail, this pipeline fails when {name} stops reading before the end of its input"
                fix = f"Leave out pipefail here, or give {name} its input without a pipeline: `{name} … < <(…)`."
                yield Finding("early-reader", fragment.locate(reader), cause, fix)


def _stages_of(pipeline: Node) -> list[Node]:
    """Return the commands of a pipeline, without their redirections."""
    stages = []
    for stage in syntax.children_of(pipeline):
        while stage.type in ("redirected_statement", "negated_command") and stage.named_children:
            stage = stage.named_children[0]
        stages += _stages_of(stage) if stage.type == "pipeline" else [stage]
    return stages


def _stops_early(reader: Node) -> bool:
    name, words = name_of(reader), [text_of(word) for word in syntax.arguments_of(reader)]
    if name == "head":  # with a negative count, it reads to the end
        return not re.search(r"(?:-[nc] ?|--(?:lines|bytes)[= ])-\d", " ".join(words))
    options = words[: words.index("--")] if "--" in words else words
    pattern = _STOPS_EARLY_WITH.get(name)
    return name == "read" or bool(pattern and any(re.match(pattern, word, re.DOTALL) for word in options))


def _may_die_of_sigpipe(writer: Node) -> bool:
    """Return False if the writer prints one short line, or handles its own failure."""
    if writer.type != "command":
        return not re.search(r"\|\| *(?:true|:)[\s;]*[)}]$", text_of(writer))
    return not re.match(_PRINTS_ONE_LINE, text_of(writer))


def _is_status_used(statement: Node, fragment: Fragment, code: ScriptCode) -> bool:
    """Return whether a statement's failure would change what happens."""
    parent, after = statement.parent, _next_after(statement)
    if parent and parent.type in _DROPS_A_STATUS and statement.type != "do_group":
        return False
    if after and after.type in ("&", "&&", "||", "then", "do_group"):
        return after.type != "&" and not _is_ignored(after)
    is_last = not (after and after.is_named) or after.type.endswith("_clause")
    if parent and parent.type != "program" and (is_last or parent.type in _PASSES_ON_A_STATUS):
        return parent.type == "function_definition" or _is_status_used(parent, fragment, code)
    return code.has_option("errexit", statement, fragment) or bool(after and _status_read_by(after))
