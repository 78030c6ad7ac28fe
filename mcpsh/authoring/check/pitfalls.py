"""Rules for common mistakes in a tool's code: shared files, hidden failures and unhelpful failure messages."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from mcpsh.authoring.check.code import Finding, ScriptCode, functions_of
from mcpsh.base.errors import Location
from mcpsh.script import syntax
from mcpsh.script.specs import ScriptSpec
from mcpsh.script.syntax import Fragment, SyntaxTree, name_of, text_of

_RESULT_HELPERS = ("mcp_set", "mcp_rows", "mcp_message", "mcp_link", "mcp_attach")
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_NEVER_FAIL = {":", "true", "echo", "printf", "pwd", "basename", "dirname", "whoami", "uname", "hostname", "mcp_fail"}
_FILTERS = {"base64", "cat", "cksum", "cut", "head", "rev", "sed", "sort", "tail", "tr", "uniq", "wc"}

_SOUNDS_LIKE_FAILURE = re.compile(
    r"""(?<!no\ )(?<!without\ )\b(?: error | failed | failure | invalid | denied | cannot | can't | could\ not | unable
        | not\ found | no\ such | not\ allowed | missing | must\ be | is\ required | refused )\b
        | "(?:success|ok|valid)\\?":\s*false""",
    re.IGNORECASE | re.VERBOSE,
)
_LISTS_FAILURES = re.compile(
    r"""\b(?:errors?|failures?|raises|throws)\s*: | \b(?:fails|errors|returns\ an\ error)\ (?:with|if|when)\b
        | \b(?:resource_not_found|stale_state|invalid_input|permission_denied|rate_limited|auth_required)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_SETTING_NAME = re.compile(r"\w+_(TOKEN|KEY|SECRET|PASSWORD|URL|DIR|PATH|HOME|HOST|FILE)")
_POINTS_ELSEWHERE = re.compile(
    r"\b(?:see|refer to|check|read) (?:the |its |this )?(?:tool(?:'s)? )?description", re.IGNORECASE
)


def check_pitfalls(spec: ScriptSpec, code: ScriptCode) -> Iterator[Finding]:
    """Report code that cannot be parsed, `$$` in a path, and failures that a result helper swallows."""
    yield from _unparsed(spec, code)
    for fragment in code.checked:
        yield from _pids_in_paths(fragment)
        for helper in syntax.commands(fragment.node, *_RESULT_HELPERS):
            yield from _swallowed_failures(helper, fragment, code)


def _unparsed(spec: ScriptSpec, code: ScriptCode) -> Iterator[Finding]:
    # One error causes more, so take only the first of each function, and of each file's top level.
    broken = {(each.path, each.function): each.node for each in reversed(code.checked) if each.node.has_error}
    for (path, function), node in broken.items():
        where = Location(path, syntax.unparsable_line(node))
        cause = f"check cannot parse {function or 'the top-level code'} from about here, so it may miss faults in it"
        yield Finding("unparsed", where, cause, "Bash accepts it. Write it more plainly, or review it yourself.")
    for tool in spec.entries:
        for function in (each for each in functions_of(tool) if each not in code.functions):
            cause = f"check cannot find the code of {function}, so it may miss faults in it"
            yield Finding("unparsed", tool.where, cause, "Define it without eval, or review it yourself.")


def _pids_in_paths(fragment: Fragment) -> Iterator[Finding]:
    places = [node for name, node in syntax.variables_read(fragment.node) if name == "$"]
    # The parser sees no variable in a $$ that ends a word.
    places += (
        word.children[-1] for word in syntax.find(fragment.node, "concatenation") if text_of(word).endswith("$$")
    )
    for node in places:
        word = next((each for each in syntax.ancestors(node) if each.type in ("string", "concatenation")), None)
        if re.search(r"/\S*\$\{?\$|[._-]\$\{?\$|\$\$\}?[./]\w", text_of(word)):
            cause = "$$ is the same in every call, so concurrent calls would share this file"
            yield Finding("pid-in-path", fragment.locate(node), cause, 'Put it in "$MCP_CALL_TMPDIR".')


def _swallowed_failures(helper: Node, fragment: Fragment, code: ScriptCode) -> Iterator[Finding]:
    """Report the substitutions whose failure a helper cannot see. It sees only the status of the last `$(…)`."""
    name, outer = name_of(helper), helper.parent
    words = helper.children
    if outer and outer.type == "redirected_statement":
        words = [*words, *outer.children[1:]]
    substitutions = [each for word in words for each in _substitutions(word)]
    seen = [each for each in substitutions if each.type == "command_substitution"][-1:]
    for substitution in substitutions:
        last = substitution.named_children[-1:]
        if not (last and _can_fail(last[0], code)):
            continue
        writers = syntax.children_of(last[0])[:-1] if last[0].type == "pipeline" else []
        if _any_can_fail(writers, code) and not code.has_option("pipefail", helper, fragment):
            cause = f"if a command before the | fails, {name} still succeeds, even under set -e"
            fix = 'First write `value=$(…) || return` for that command, and then give "$value" to the next one.'
            yield Finding("swallowed-failure", fragment.locate(substitution), cause, fix)
        elif substitution not in seen:
            cause = f"if the substituted command fails, {name} still succeeds, even under set -e"
            fix = f'First write `value=$(…) || return`, and then give "$value" to {name}.'
            yield Finding("swallowed-failure", fragment.locate(substitution), cause, fix)


def _substitutions(node: Node) -> Iterator[Node]:
    if node.type in _SUBSTITUTIONS:
        yield node
    else:
        for child in node.children:
            yield from _substitutions(child)


def _can_fail(statement: Node, code: ScriptCode, has_stdin: bool = False, within: tuple[str, ...] = ()) -> bool:
    """Return False if the statement only formats text or handles its own failure, as in `grep -c x f || true`."""
    children = syntax.children_of(statement)
    match statement.type:
        case "command":
            name, words = name_of(statement), [text_of(word) for word in syntax.arguments_of(statement)]
            if name in code.functions and name not in within:
                function = code.functions[name].node
                body = function.child_by_field_name("body")
                returns = any(syntax.commands(function, "return", "exit"))
                return not body or returns or _can_fail(body, code, has_stdin, (*within, name))
            if name == "date":
                return not all(re.match(r"""['"]?\+|-u$|-I""", word) for word in words)
            if name == "jq":
                return not any(re.fullmatch(r"-\w*n\w*", word) for word in words) or "--argjson" in words
            return name not in _NEVER_FAIL and not (name in _FILTERS and (has_stdin or "<<<" in text_of(statement)))
        case "pipeline":
            return _any_can_fail(children, code, within)
        case "list" if statement.children[1].type == "||":
            return _can_fail(children[-1], code, has_stdin, within)
        case "list":
            return any(_can_fail(child, code, has_stdin, within) for child in children)
        case "compound_statement" | "subshell" | "else_clause" | "elif_clause" if children:
            return _can_fail(children[-1], code, has_stdin, within)
        case "if_statement":
            clauses = [child for child in children if child.type.endswith("_clause")]
            lasts = [children[-len(clauses) - 1], *clauses]
            return any(_can_fail(last, code, has_stdin, within) for last in lasts)
        case "redirected_statement":
            return _can_fail(children[0], code, has_stdin or "<<" in text_of(statement), within)
    return True


def _any_can_fail(stages: list[Node], code: ScriptCode, within: tuple[str, ...] = ()) -> bool:
    return any(_can_fail(stage, code, index > 0, within) for index, stage in enumerate(stages))


def check_failure_messages(spec: ScriptSpec, code: ScriptCode) -> Iterator[Finding]:
    """Report failures that a model could not recover from: hidden as successes, or worded for someone else."""
    for tool in spec.entries:
        if _LISTS_FAILURES.search(tool.description):
            cause = f"the description of {tool.name} lists failures, which every request then pays for"
            fix = "Explain each failure in its own message instead."
            yield Finding("failures-in-description", tool.where, cause, fix)
    yield from hidden_failures(spec, code)
    settings = {env.name for env in spec.env}
    reached = (code.functions[name] for name in code.reachable(tool.function for tool in spec.entries))
    for function in (each for each in reached if each.path not in code.libraries):
        for message in _failure_messages(function.node):
            where = function.locate(message)
            words = text_of(message)
            if message.type != "raw_string":  # an expanded variable shows its value, not its name
                words = re.sub(r"\$\{[^}]*\}|\$\w+", "", words)
            for name in re.findall(r"\b[A-Z][A-Z0-9_]+\b", words):
                if name in settings or _SETTING_NAME.fullmatch(name):
                    fix = "Say what the model should do, such as tell the user. Name the variable with mcp_log."
                    yield Finding("failure-wording", where, f"the message names {name}, which a model cannot set", fix)
            if _POINTS_ELSEWHERE.search(words):
                cause = "the message points to the description"
                yield Finding("failure-wording", where, cause, "Say the next step in the message.")


def hidden_failures(spec: ScriptSpec, tree: SyntaxTree) -> Iterator[Finding]:
    """Report each `return` or `exit` that follows a failure message and yet succeeds."""
    for function in filter(None, (tree.functions.get(tool.function) for tool in spec.entries)):
        for exit_command in syntax.commands(function.node, "return", "exit"):
            printed = map(text_of, _printed_before(exit_command))
            if _succeeds(exit_command) and any(map(_SOUNDS_LIKE_FAILURE.search, printed)):
                cause = f"`{text_of(exit_command)}` after a failure message reports a success"
                yield Finding("hidden-failure", function.locate(exit_command), cause, "Use `return 1`, or mcp_fail.")


def _succeeds(exit_command: Node) -> bool:
    return all(text_of(word) == "0" for word in syntax.arguments_of(exit_command))


def _printed_before(exit_command: Node) -> list[Node]:
    """Return the words of the `echo` or `printf` that runs just before, passing over comments and logging."""
    before = exit_command.prev_named_sibling
    while before and (before.type == "comment" or name_of(before) in ("log", "mcp_log")):
        before = before.prev_named_sibling
    while before and before.type in ("redirected_statement", "list"):
        before = before.child_by_field_name("body") or before.named_children[-1]
    return syntax.arguments_of(before) if before and name_of(before) in ("echo", "printf", "jq") else []


def _failure_messages(body: Node) -> Iterator[Node]:
    for command in syntax.commands(body, "mcp_fail"):
        yield from syntax.arguments_of(command)[1:]
    for exit_command in syntax.commands(body, "return", "exit"):
        if not _succeeds(exit_command):
            yield from _printed_before(exit_command)
