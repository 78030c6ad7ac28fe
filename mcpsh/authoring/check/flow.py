"""Taint analysis: follows the text of a model, or of an answer, to where the code would run it or open it as a path.

Each served function is walked as bash would run it, with a `Value` in place of each string. Both sides of a branch are
walked, unless literal values decide it. `flow_sinks` lists the sources and sinks.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.authoring.check import flow_sinks, flow_values
from mcpsh.authoring.check.code import Finding, ScriptCode
from mcpsh.authoring.check.flow_branches import BranchWalker
from mcpsh.authoring.check.flow_sinks import Sink, Word
from mcpsh.authoring.check.flow_values import (
    EMPTY,
    TEXT,
    UNKNOWN,
    Changes,
    Conditions,
    Risk,
    Value,
    VariableScope,
    concatenate,
    union,
)
from mcpsh.base.errors import Location
from mcpsh.loading.script import LoadedScript
from mcpsh.script import syntax
from mcpsh.script.syntax import line_of, name_of, text_of


def check_flow(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    analysis = FlowAnalysis(code, loaded.manifest.variables)
    for tool in loaded.spec.entries:
        for function, variables in flow_sinks.entry_points(tool):
            try:
                if function in code.functions:
                    FunctionWalker(analysis, function, None, variables, 1).summarize()
            except RecursionError:
                cause = f"{function} nests too deeply for check to follow, so it may miss faults in it"
                yield Finding("unparsed", tool.where, cause, "Make it flatter, or review it yourself.")
    yield from analysis.findings.values()


class CallSummary(NamedTuple):
    """The effect of a function call. It is reused for calls with the same arguments, stdin and `inherited` values."""

    inherited: Changes
    changes: Changes | None  # what it sets when it succeeds, or None if it never returns
    output: Value
    in_libraries: dict[Sink, Value]  # sinks reached in library code, to be reported at the author's call


class FlowAnalysis:
    """The state that all the walks of one script share."""

    def __init__(self, code: ScriptCode, constants: Mapping[str, str]) -> None:
        self.code, self.constants = code, constants
        self.findings: dict[tuple[Location, str, str], Finding] = {}
        self.summaries: dict[tuple[object, ...], list[CallSummary]] = {}
        self.associative = {
            name_of(child) or text_of(child)
            for fragment in code.fragments
            for declaration in syntax.find(fragment.node, "declaration_command")
            if "A" in _flags_of(declaration) or "n" in _flags_of(declaration)
            for child in declaration.named_children
        }


class FunctionWalker(BranchWalker):
    """Walks the statements of one function call, and of the functions that it calls."""

    def __init__(
        self, analysis: FlowAnalysis, function: str, caller: "FunctionWalker | None", variables: Changes, count: int
    ) -> None:
        self.scope = VariableScope(caller.scope if caller else None, variables, count)
        self.associative = analysis.associative
        self._analysis = analysis
        self._conditions = Conditions(self.scope, analysis.constants)
        self._path, self._function, _ = analysis.code.functions[function]
        self._stack: tuple[str, ...] = (*caller._stack, function) if caller else (function,)
        self._stdin: Value = caller._stdin if caller else UNKNOWN
        self._output: list[Value] = []
        self._in_libraries: dict[Sink, Value] = {}
        self._evaluating: dict[str, Sink] = {}  # the variables declared with -i or -n
        self._can_fail = False

    def summarize(self) -> CallSummary:
        definition = next(syntax.find(self._function, "function_definition"), self._function)
        body = definition.child_by_field_name("body") if not self._function.has_error else None
        statements = body.named_children if body and text_of(body)[:2] != "((" else [body or self._function]
        if self.scope.caller:
            self.scope.jump_target("return", partial(self._walk_to_success, statements))
        else:
            self._walk_all(statements)
        changes = self.scope.changes() if self.scope.is_reachable else {} if self._can_fail else None
        return CallSummary(self.scope.inherited, changes, union(self._output), self._in_libraries)

    def report(self, sink: Sink, word: Word, within: str = "") -> None:
        """Record a finding if the word has a risk that the sink is open to."""
        value, where = word.value, Location(self._path, line_of(word.node))
        is_a_guess = sink is flow_sinks.COMMAND and self._function.has_error  # any word may seem a command there
        if is_a_guess or not value.risks & sink.risks:
            return
        if self._path in self._analysis.code.libraries:
            self._in_libraries.setdefault(sink, value)
            return
        what = "an answer" if Risk.FROM_ANSWER in value.risks else "a model's text"
        origin = f", when {self._stack[0]} runs" if len(self._stack) > 1 else ""
        cause = f"{value.name or 'this'} holds {what} and reaches {sink.name}{within}{origin}"
        self._analysis.findings.setdefault((where, sink.name, value.name), Finding(sink.rule, where, cause, sink.fix))

    def output_of(self, statements: Iterable[Node]) -> Value:
        """Walk the statements as a subshell, and return what they print."""
        outer, self._output = self._output, []
        self.scope.explore(partial(self._walk_all, statements))
        output, self._output = self._output, outer
        return union(output)

    def _walk(self, node: Node) -> None:
        if not self.scope.is_reachable and not self._function.has_error:
            return
        children = syntax.children_of(node)
        match node.type:
            case "command":
                self._redirected([], node)
            case "redirected_statement":
                body = node.child_by_field_name("body")
                self._redirected([child for child in children if child != body], body)
            case "file_redirect":  # $(<file)
                self._redirected([node], None)
            case "variable_assignment":
                self._assign(node)
            case "declaration_command" | "unset_command":
                self._declare(node)
            case "list":
                holds = node.children[1].type == "&&"
                self._walk(children[0])
                self._choose(children[:1], holds, partial(self._walk_all, children[1:]))
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                self._case(children)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self.scope.jump_target("break", partial(self._loop, node))
            case "pipeline":
                self._pipeline(children)
            case "subshell":
                self._output.append(self.output_of(children))
            case "test_command" | "compound_statement" if text_of(node.children[0]) == "((":
                self.arithmetic(children)
            case "test_command":
                self._test(node, text_of(node.children[0]) == "[[")
            case "function_definition" if not self._function.has_error:
                pass
            case "string" | "expansion" | "arithmetic_expansion":  # left over from a parse error
                self.expand(node)
            case _:
                self._walk_all(children)

    def _walk_to_success(self, statements: list[Node]) -> None:
        self._walk_all(statements)
        self._can_fail = self._can_fail or self.scope.is_reachable
        self._conditions.assume(self._proof(statements, True))

    def _pipeline(self, stages: list[Node]) -> None:
        outer = self._stdin
        for stage in stages:
            self._stdin = self.output_of([stage])
        self._output.append(self._stdin)
        self._stdin = outer

    def _test(self, test: Node, evaluates: bool) -> None:
        tokens = list(flow_values.tokens_of(test))
        texts = ["", *map(text_of, tokens), ""]
        for before, token, after in zip(texts, tokens, texts[2:], strict=False):
            if token.type == "parenthesized_expression":
                self._test(token, evaluates)
            elif evaluates and flow_values.COMPARISONS & {before, after}:
                self.arithmetic([token])
            elif before == "-v" and "[" not in text_of(token):
                self.report(flow_sinks.NAME, Word(token, self.expand(token)))
            else:
                self.expand(token)

    def _redirected(self, redirects: list[Node], body: Node | None) -> None:
        outer, printed, later = self._stdin, len(self._output), []
        if body and body.type == "command":
            redirects = list(dict.fromkeys([*body.children_by_field_name("redirect"), *redirects]))
        # The parser takes the words after a redirection for more of its targets.
        arguments = [word for each in redirects for word in each.children_by_field_name("destination")[1:]]
        for redirect in redirects:
            is_text = text_of(redirect).startswith("<<<")
            for target in (
                each for each in redirect.named_children if each.type != "file_descriptor" and each not in arguments
            ):
                if target.type == "pipeline" or target == redirect.child_by_field_name("right"):
                    later.append(target)  # the parser puts what follows <<EOF inside it
                elif target.type == "heredoc_body" or is_text or target.type == "process_substitution":
                    self._stdin = self.expand(target)
                elif redirect.type == "file_redirect":
                    for sink, word in flow_sinks.path_sinks(Word(target, self.expand(target))):
                        self.report(sink, word)
        if body and body.type == "command":
            self._command(body, arguments)
        elif body:
            self._walk(body)
        if any(re.match(r"[1&]?>", text_of(redirect)) for redirect in redirects):
            del self._output[printed:]
        for statement in later:
            self._stdin = union(self._output[printed:])
            self._walk(statement)
        self._stdin = outer

    def _assign(self, assignment: Node, is_new: bool = False) -> None:
        name, target, written = name_of(assignment), assignment.children[0], assignment.child_by_field_name("value")
        value = given = self.expand(written) if written else EMPTY
        self.subscript(target)
        if is_new:
            self.scope.locals.add(name)
        if written and name in self._evaluating:
            self.report(self._evaluating[name], Word(written, value))
            value = UNKNOWN
        elif target.type == "subscript" or assignment.children[1].type == "+=":
            is_array = target.type == "subscript" or (written and written.type == "array")
            value = concatenate([self.scope.read(name), value], " " * bool(is_array)).transformed()
        risky = {each for each in re.findall(r"\$\{?(\w+)", text_of(written)) if self.scope.read(each).risks}
        has_one_origin = len(risky) == 1 and name not in risky and value is given
        self.scope.set(name, value, self.scope.key_of(risky.pop()) if has_one_origin else "")

    def _declare(self, declaration: Node) -> None:
        keyword, flags = text_of(declaration.children[0]), _flags_of(declaration)
        is_local = keyword in ("local", "declare", "typeset") and "g" not in flags
        for child in declaration.named_children:
            name = name_of(child) or text_of(child)
            if is_local and ("i" in flags or "n" in flags):
                self._evaluating[name] = flow_sinks.ARITHMETIC if "i" in flags else flow_sinks.NAME
            if child.type == "variable_assignment":
                self._assign(child, is_local)
            elif child.type != "variable_name":
                value = self.expand(child)
                # `export` refuses a subscript, and in "name=$value" the value is no part of the name.
                if keyword not in ("export", "readonly") and "f" not in flags and not re.match(r'"?\w+[=\[]', name):
                    left = self.expand(child.named_children[0]) if "=" in name and child.named_children else value
                    self.report(flow_sinks.NAME, Word(child, left))
            elif keyword == "unset" or (is_local and "p" not in flags):
                self.scope.locals.update([name] * is_local)
                self.scope.set(name, UNKNOWN)

    def _command(self, command: Node, more_arguments: list[Node]) -> None:
        for child in command.named_children:
            if child.type == "variable_assignment":
                self._assign(child)
            elif child.type == "subshell":  # as after `time`
                self._walk(child)
        name = command.child_by_field_name("name")
        written = self.words([*(name.named_children if name else ()), *syntax.arguments_of(command), *more_arguments])
        if not (words := flow_sinks.without_wrappers(written)):
            return
        if words[0].text in self._analysis.code.functions and written[0].text in (words[0].text, "time"):
            self._call(words[0], words[1:])
        elif not self._builtin(command, words[0].text, words[1:]):
            for sink, word in flow_sinks.sinks_of(words, self._stdin):
                self.report(sink, word)
            self._output.append(flow_sinks.output_of_command(words, self._stdin))

    def _builtin(self, command: Node, name: str, arguments: list[Word]) -> bool:
        """Apply a builtin that changes variables or control flow. Return False if sinks must still be checked."""
        texts = [word.text for word in arguments]
        match name:
            case "return":
                has_failed = (texts and texts[0] not in ("", "0")) or (
                    not texts and text_of(command.prev_sibling) == "||"
                )
                self._can_fail = True
                self.scope.jump("" if has_failed else name)
            case "break" | "continue" | "exit" | "mcp_fail":
                self.scope.jump(name)
            case "shift":
                self.scope.shift(texts[0] if texts else "1")
            case "set" if arguments and (texts[0] == "--" or not texts[0].startswith(("-", "+"))):
                self.scope.set_positional([word.value for word in arguments[texts[0] == "--" :]])
            case "read" | "mapfile" | "readarray":
                takes_a_value = r"-\w*[dnNptu]" if name == "read" else r"-\w*[dnOsu]"
                for before, word in pairwise([Word(command, EMPTY), *arguments]):
                    if not word.text.startswith("-") and not re.fullmatch(takes_a_value, before.text):
                        self._store(word, replace(self._stdin, literal=None))
            case "printf" if texts[:1] == ["-v"] and len(texts) > 1:
                self._store(arguments[1], flow_sinks.printf_output(arguments[2:]))
            case "getopts" if len(texts) > 1:
                self._store(arguments[1], UNKNOWN)
                self.scope.set("OPTARG", union(self.scope.positional()).transformed().without(~Risk.CODE))
            case "mcp_ask" if arguments:
                self._store(arguments[0], flow_sinks.answer_value([word.value.literal for word in arguments[2:]]))
            case "mcp_request":
                for word in arguments[::3]:
                    self._store(word, Value(TEXT | Risk.FROM_ANSWER))
            case "eval" | "let":
                for assigned in re.findall(r"\w+", text_of(command)):
                    self.scope.forget_text(assigned)
                return False
            case _:
                return False
        return True

    def _store(self, name: Word, value: Value) -> None:
        self.report(flow_sinks.NAME, name)
        if name.text:
            self.scope.set(name.text, value)

    def _call(self, function: Word, arguments: list[Word]) -> None:
        if function.text in self._stack:
            return
        values = [word.value for word in arguments]
        known = self._analysis.summaries.setdefault((function.text, self._stdin, *values), [])
        same = (each for each in known if all(self.scope.get(key) == value for key, value in each.inherited.items()))
        if not (summary := next(same, None)):
            numbered = {str(index): value for index, value in enumerate(values, 1)}
            summary = FunctionWalker(self._analysis, function.text, self, numbered, len(values)).summarize()
            known.append(summary)
        for sink, value in summary.in_libraries.items():
            given = next((each.name for each in values if each.risks & sink.risks), value.name)
            self.report(sink, Word(function.node, replace(value, name=given)), f" inside {function.text}")
        self._output.append(replace(summary.output, name=f"the output of {function.text}"))
        self.scope.is_reachable = self.scope.is_reachable and summary.changes is not None
        for key, value in (summary.changes or {}).items():
            if not key.isdigit():
                self.scope.set(key, value)
            elif int(key) <= len(values):  # the function has validated this argument
                self._rule_out(arguments[int(key) - 1], values[int(key) - 1].risks & ~value.risks)

    def _rule_out(self, argument: Word, risks: Risk) -> None:
        if name := syntax.variable_in(argument.node):
            self._conditions.assume({name: risks})


def _flags_of(declaration: Node) -> str:
    return "".join(text_of(child) for child in declaration.named_children if text_of(child).startswith("-"))
