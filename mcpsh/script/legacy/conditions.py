"""The words, settings and patterns that a check of the protocol may hold. Any other is doubted.

Judges the jq programs in a core's checks.

Tells a core's checks of the protocol, which mcpsh makes itself, from a server's own rules.

A check is of the protocol only if all that it depends on is known here. Anything else is doubted.
"""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from tree_sitter import Node

from mcpsh.base import text
from mcpsh.script import legacy
from mcpsh.script.legacy import functions
from mcpsh.script.legacy.functions import (
    Assigned,
    Frame,
    Functions,
    Values,
    name_of,
    sole_variable,
    variables_in,
    words_of,
)
from mcpsh.script.legacy.routes import CALLS_A_TOOL, Route
from mcpsh.script.syntax import find, text_of

WORDS = re.compile(
    r"jsonrpc|id|method|params|name|arguments|_meta|io|modelcontextprotocol|protocolVersion|result|error"
    r"|tools|call|list|initialized?|notifications|cancelled|ping|server|discover|resources|prompts|shutdown|Content|Length"
    r"|description|inputSchema|parameters|ttlMs|cacheScope|cursor|resultType"
    r"|null|true|false|object|array|string|number|boolean|function|[012]|128|20\d\d-\d\d-\d\d"
)
SETTINGS = re.compile(
    r"(?i:.*(?:PROTOCOL|JSONRPC|SUPPORTED_VERSION|_TTL|CACHE_SCOPE|INITIALI[SZ]ED).*)"
    rf"|{legacy.TOOLS_VARIABLE}|{legacy.CONFIG_VARIABLE}|MCP_FS|SCRIPT_DIR|IFS|TMPDIR|PWD|REPLY|BASH.*|[#$!_]"
)
CLASS = r"\[[!^]?(?=[^]]*(?:\w-\w|\[:))(?:\[:\w+:\]|[\w./-])+\]"  # of the characters that a name may have
NO_WORDS = re.compile(rf"""(?:{CLASS}(?:\{{[\d,]+\}})?|\\[nrt]|[\s*?+^$"'{{}}])*""")
STARTS_A_LINE = re.compile(r"""\^?[\\"']?[#\[]["']?\*?""")  # of a comment, or of a batch
_LITERALS = ("word", "string_content", "raw_string", "ansi_c_string", "regex", "extglob_pattern", "number")


class Doubt(Exception):
    """Its message ends the sentence "it depends on …"."""


def check_literal(literal: str) -> None:
    if not NO_WORDS.fullmatch(literal):
        if not re.search(r"\w", literal):
            raise Doubt(f"the text {literal}")
        check_words(literal)


def check_words(code: str) -> None:
    for word in re.findall(r"20\d\d-\d\d-\d\d|\w+", code):
        if not WORDS.fullmatch(word):
            raise Doubt(f"the {'number' if word.isdigit() else 'word'} {word}")


def is_a_format(value: str) -> bool:
    """Whether it says only which characters a name may have."""
    return bool(re.search(CLASS, value) and NO_WORDS.fullmatch(value))


def literals(node: Node) -> list[str]:
    if node.type in _LITERALS and not node.named_children:
        return [re.sub(r"\$\{?\w+\}?", "", text_of(node))]
    is_computed = node.type in ("command_substitution", "expansion", "simple_expansion")
    return [] if is_computed else [each for child in node.named_children for each in literals(child)]


_FIELD = re.compile(r"(?<!\\)\.([A-Za-z_]\w*)")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_COMPARED = re.compile(
    rf"(?:[=!]=|\b(?:test|has|IN|index|contains|inside|\w+swith)\(|(?<=[\w.])\[)[\s[]*({_STRING.pattern})"
)
_FILTER = re.compile(
    r"\b(?:select|del|limit|first|last)\b|\[(?:-?\d*:-?\d+|\d+:)\]|tools(?:\[-?\d| *-)|tools\"?\s*[:=]\s*\[\s*\]"
)


def jq_operands(command: Node) -> list[Node]:
    """Its program, and then its files."""
    words, found = words_of(command)[1:], []
    while words:
        option = text_of(word := words.pop(0))
        if option in ("--slurpfile", "--rawfile", "-f", "--from-file"):
            raise Doubt("a file that jq reads")
        if option.startswith("--arg"):
            del words[:2]
        elif not option.startswith("-"):
            found.append(word)
    return found


def check(program: str, tools: Collection[str], is_of_a_call: bool, is_of_arguments: bool) -> None:
    """Raises Doubt. A program is on the way to a call, where it may read the arguments, or else it makes the list."""
    code = re.sub("#.*", "", _STRING.sub('""', program))
    if re.search(r"\benv\b|\$ENV", code):
        raise Doubt("the environment")
    if is_of_a_call and "required" in program and re.search("properties|inputSchema", program):
        return  # it validates arguments against their schema, as mcpsh does
    if not is_of_a_call and _FILTER.search(code):
        raise Doubt("a filter in jq")
    for field in _FIELD.findall(code):
        if is_of_arguments or not WORDS.fullmatch(field) or re.search(rf"\.arguments\??\.{field}", code):
            raise Doubt(f"the field {field}")
    for name in tools:
        if f'"{name}"' in program and not WORDS.fullmatch(name):
            raise Doubt(f"the name {name}")
    for string in _COMPARED.findall(program):
        check_words(code := re.sub(r"\\+.|\[[^]]*\]", " ", string))
        if is_of_arguments and not re.search(r"\w", code):
            raise Doubt(f"the text {string}")


_FILE_NAMES = ("string", "simple_expansion", "expansion", "concatenation", "word", "variable_assignment")
_COMPARISONS = ("==", "=", "!=", "=~", "<", ">", "<=", ">=", "-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_FILE_TEST = re.compile(r"-(?:[b-hkprsuwxGLNOS]|[no]t|ef)")
_INERT = re.compile(
    r"echo|printf|true|false|:|return|exit|continue|break|shift|set|shopt|trap|wait|read|mapfile|readarray"
    r"|cd|pwd|dirname|mktemp|mkdir|mkfifo|rm|tr|cut|head|tail"
)
_PROBES = ("declare", "typeset", "type", "command", "hash", "which")
_REPORTS = re.compile(r"(?i)(?:^|_)(?:log(?:ger)?|debug|trace|warn|info|response|respond|send|create_error)(?:_|$)")


class Judge:
    def __init__(
        self,
        functions: Functions,
        values: Values,
        variables: Mapping[str, str],
        tools_file: Path,
        names: Collection[str],
    ) -> None:
        self._functions = functions
        self._values = values
        self._variables = variables
        self._tools_file = tools_file
        self._names = names  # of the listed tools
        self._route: Route | None = None
        self._seen: set[Assigned] = set()

    def of_call(self, node: Node, frame: Frame, route: Route) -> None:
        """Raises Doubt unless `node`, on the way to a tool, is of the protocol."""
        self._route, self._seen = route, set()
        if not self._refuses_no_listed_tool(node, frame, route):
            self._condition(node, frame)

    def of_list(self, node: Node, frame: Frame) -> None:
        """Raises Doubt unless `node` answers with the tool list as it is."""
        self._route, self._seen = None, set()
        self._statements(node, frame)
        if not any(self._is_the_list(each.node) for each in self._seen if each.node.type in _FILE_NAMES):
            raise Doubt(f"a list other than {self._tools_file.name}")

    def _refuses_no_listed_tool(self, node: Node, frame: Frame, route: Route) -> bool:
        if node.type == "case_item" and node.parent:
            subject, globs = node.parent.child_by_field_name("value"), node.children_by_field_name("value")
            if any(functions.holds(node, step) for at, step in route.frame.outwards(route.command) if at == frame):
                return False
        elif node.type == "test_command" and [text_of(each) for each in node.children[1].children[1:2]] == ["=="]:
            subject, globs = node.children[1].children[0], node.children[1].children[2:]
            if not any(
                functions.stops(node, True, at) for each, at in route.frame.outwards(route.command) if each == frame
            ):
                return False
        else:
            return False
        patterns = [text_of(glob).replace('"', "") for glob in globs]
        return (
            route.role_of(subject, frame, self._values) == "name"
            and all(re.fullmatch(r"[\w*?.-]*", pattern) for pattern in patterns)
            and not any(fnmatchcase(name, pattern) for name in self._names for pattern in patterns)
        )

    def _condition(self, node: Node, frame: Frame) -> None:
        if node.type == "case_item":
            self._patterns(node, frame)
        elif node.type == "for_statement":
            for word in node.children_by_field_name("value"):
                self._walk(word, frame)
        else:
            self._walk(node, frame)

    def _walk(self, node: Node, frame: Frame) -> None:
        if Assigned(frame, node) in self._seen:
            return
        self._seen.add(Assigned(frame, node))
        if node.type == "command":
            self._command(node, frame)
        elif node.type == "declaration_command" and re.match(r"\w+ -[fF]\b", text_of(node)):
            self._probe(node, frame)
        elif node.type in ("test_command", "arithmetic_expansion") or text_of(node).startswith("(("):
            self._test(node, frame)
        elif node.type == "case_item":
            self._patterns(node, frame)
            self._statements(node, frame)
        elif node.type == "file_redirect":
            if re.match(r"\d*<[^&]", text_of(node)):
                self._file(node.named_children[-1], frame)
        elif node.type in ("simple_expansion", "expansion"):
            self._expansion(node, frame)
        elif node.type in (*functions.BLOCKS, *functions.BRANCHES):
            for condition in functions.conditions_of(node):
                self._walk(condition, frame)
            self._statements(node, frame)
        else:
            for child in node.named_children:
                self._walk(child, frame)

    def _statements(self, block: Node, frame: Frame) -> None:
        is_a_value = block.type == "command_substitution"
        for statement in functions.statements_of(block):
            if is_a_value or not self._only_reports(statement):
                self._walk(statement, frame)
            elif not self._route:  # the list is in the words of the response
                for command in find(statement, "command"):
                    if not re.search("(?i)log|debug|trace|warn|info|error|^echo|^printf", name_of(command)):
                        for word in words_of(command)[1:]:
                            self._walk(word, frame)
        for clause in block.named_children:
            if clause.type in ("elif_clause", "else_clause"):
                self._walk(clause, frame)

    def _only_reports(self, statement: Node) -> bool:
        if statement.type == "command":
            return bool(_REPORTS.search(name_of(statement))) and not self._functions.exits(statement)
        if statement.type == "redirected_statement":
            return bool(re.search(r"(?:^|&& )(?:echo|printf) [^|;]*>(?:&2|>)[^|;]*$", text_of(statement)))
        if statement.type in ("list", "if_statement") and not re.search(
            r"(?i)respon|send|\bel(?:se|if)\b", text_of(statement)
        ):
            parts = statement.named_children[-1:] if statement.type == "list" else functions.statements_of(statement)
            is_last = not statement.next_named_sibling  # its status is then the function's
            return not is_last and all(map(self._only_reports, parts))
        return False

    def _command(self, command: Node, frame: Frame) -> None:
        name, words = name_of(command), words_of(command)[1:]
        if function := self._functions.get(name):
            if not function.tree:
                raise Doubt(f"{name}, which mcpsh cannot parse")
            if not self._route and self._only_reports(command):
                return None  # the list is piped into the response
            if callee := self._functions.enter(frame, command):
                self._walk(function.tree.children_by_field_name("body")[0], callee)
            words = []  # followed where the function reads them
        elif name in _PROBES:
            return self._probe(command, frame)
        elif name == "test":
            return self._test(command, frame)
        elif name == "jq":
            self._jq(command, frame)
        elif name in ("grep", "sed", "cat"):
            operands = [word for word in words if not text_of(word).startswith("-")]
            if name != "cat" and operands:
                self._search(name, operands.pop(0), operands, frame)
            for operand in operands:
                self._file(operand, frame)
        elif not _INERT.fullmatch(name):
            raise Doubt(f"what {text.shorten(name)} says")
        for node in (*words, *command.children_by_field_name("redirect")):
            self._walk(node, frame)
        return None

    def _probe(self, node: Node, frame: Frame) -> None:
        """Asks whether a function or a program exists."""
        trail = [text_of(each.node) for each in self._values.trail(node, frame)]
        if variables_in(node) and not any(CALLS_A_TOOL.search(each) or each.startswith("for ") for each in trail):
            for child in node.named_children:
                self._walk(child, frame)
            if re.search(r"\w\"?\$", text_of(node)):
                raise Doubt("a function whose name is computed")

    def _search(self, program: str, pattern: Node, files: list[Node], frame: Frame) -> None:
        if not self._route:
            raise Doubt(f"what {program} leaves of it")
        if variables_in(pattern) and program == "grep" and not files:
            raise Doubt("a search in a list")
        code = re.sub(r"\$\{?\w+\}?|\[\^?\\?.\]|\[\[:\w+:\]\]|\\\w|^.s\b|\b[pg].$", " ", text_of(pattern))
        if program == "grep" and not files and not re.search(r"\w", code):
            check_literal(text_of(pattern))
        check_words(code)

    def _jq(self, command: Node, frame: Frame) -> None:
        operands = jq_operands(command)
        for operand in operands[1:]:
            self._file(operand, frame)
        program = "".join(map(text_of, operands[:1]))
        program = program[1:-1].replace('\\"', '"') if program.startswith('"') else program
        if variable := sole_variable("".join(map(text_of, operands[:1]))):
            program = " ".join(text_of(each.node) for each in self._values.of(variable, frame))
        whole = command.parent if command.parent and command.parent.type != "list" else command
        is_of_arguments = whole.type in ("pipeline", "redirected_statement", "command_substitution") and any(
            self._role(each, frame) == "arguments" for each in find(whole, "simple_expansion", "expansion")
        )
        check(program, self._names, bool(self._route), is_of_arguments)

    def _patterns(self, item: Node, frame: Frame) -> None:
        assert item.parent
        subject = item.parent.children_by_field_name("value")[0]
        self._walk(subject, frame)
        patterns = item.children_by_field_name("value")
        if "method" in text_of(subject).lower() and len(variables_in(subject)) == 1:
            return
        if self._route and self._route.only in [text_of(each).strip("\"'") for each in patterns]:
            return
        if "*" in map(text_of, patterns):  # it gets what the items above leave
            above = [each for each in item.parent.named_children if each.type == "case_item" and each != item]
            is_spelt_out = re.compile(r"\btool_\w")  # such an item is judged as a route of its own
            above = [each for each in above if not is_spelt_out.search(text_of(each))]
            patterns = [pattern for each in above for pattern in each.children_by_field_name("value")]
        for pattern in patterns:
            self._compared(subject, pattern, frame)

    def _test(self, test: Node, frame: Frame) -> None:
        if re.search(r"\+\+|--\w|\w--|\+=|\w *\+ *1\b", text_of(test)) and test.type != "command":
            raise Doubt("a count")
        pending = words_of(test)[1:] if test.type == "command" else test.named_children
        while pending:
            node = pending.pop(0)
            parts = [text_of(child) for child in node.children]
            if node.type == "binary_expression" and parts[1] in _COMPARISONS:
                self._compared(node.children[0], node.children[-1], frame)
            elif node.type == "unary_expression" and _FILE_TEST.fullmatch(parts[0]):
                self._file(node.children[-1], frame)
            elif test.type == "command" and pending and _FILE_TEST.fullmatch(text_of(node)):
                self._file(pending.pop(0), frame)
            elif test.type == "command" and len(pending) > 1 and text_of(pending[0]) in _COMPARISONS:
                self._compared(node, pending[1], frame)
            elif node.type.endswith("_expression"):
                pending += node.named_children
            else:
                self._operand(node, frame)

    def _compared(self, left: Node, right: Node, frame: Frame) -> None:
        for side in (left, right):
            self._operand(side, frame)
        sides = [[name for name in variables_in(side) if not self._is_of_protocol(name)] for side in (left, right)]
        if all(sides) and not all(self._is_plain_constant(name, frame) for name in sides[1]):
            raise Doubt(f"how ${sides[0][0]} compares with ${sides[1][0]}")
        if ["method"] in [[name.lower()[-6:] for name in side] for side in sides]:
            return
        expected = ("null", self._route and self._route.only)
        for side, other in ((left, right), (right, left)):
            role = self._role(other, frame)
            for literal in literals(side):
                if not role:
                    is_scratch = any("mktemp" in text_of(each.node) for each in self._values.trail(other, frame))
                    if not (is_scratch or STARTS_A_LINE.fullmatch(literal)):
                        check_literal(literal)
                elif not (NO_WORDS.fullmatch(literal) or literal.strip("\"'") in expected):
                    raise Doubt(f"the text {literal}")

    def _operand(self, node: Node, frame: Frame) -> None:
        if node.type in ("variable_name", "regex", "extglob_pattern"):
            for name in variables_in(node):
                self._variable(name, node, frame)
        else:
            for bare in find(node, "variable_name") if node.type.endswith("_expression") else ():
                self._variable(text_of(bare), bare, frame)
            self._walk(node, frame)

    def _expansion(self, node: Node, frame: Frame) -> None:
        for name in variables_in(node):
            self._variable(name, node, frame)
        if re.match(r"\$\{(?:!|\w+\[\"?\$)", text_of(node)):
            raise Doubt(f"the table in {text_of(node)}")
        for child in node.named_children:
            if child.type == "regex":
                check_words(re.sub(rf"{CLASS}|\$\{{?\w+|\\\w", " ", text_of(child)))
            self._walk(child, frame)

    def _variable(self, name: str, node: Node, frame: Frame) -> None:
        if name in ("?", "PIPESTATUS"):
            for statement in list(functions.earlier(node))[:1]:
                self._walk(statement, frame)
            return
        values = self._values.of(name, frame)
        if not any(parent.type in functions.LOOPS for _, parent in functions.climb(node)):
            values = [each for each in values if each.frame != frame or each.node.start_byte <= node.start_byte]
        if name.isidentifier():
            is_of_request = self._route and not values and self._values.origin(name, frame) in self._route.roles
            if is_of_request or self._is_of_protocol(name):
                return
            is_fixed = len(values) == 1 and re.fullmatch(r"\w+=[\"']?\w+[\"']?", text_of(values[0].node))
            if all(name in variables_in(each.node) and each.node.type != "for_statement" for each in values):
                raise Doubt(f"${name}")
            if is_fixed and not list(functions.enclosing(values[0].node)) and not self._is_plain_constant(name, frame):
                raise Doubt(f"${name}")
        for value in (each for each in values if each not in self._seen):
            self._assignment(value, frame)

    def _assignment(self, value: Assigned, reader: Frame) -> None:
        frame, node = value
        self._condition(node, frame)
        self._seen.add(value)
        if node.type == "postfix_expression":
            raise Doubt("a count")
        if node.type == "command":  # it reads what is piped or redirected into it, or into its loop
            for child, parent in functions.climb(node):
                inputs = (
                    parent.named_children if parent.type == "pipeline" else parent.children_by_field_name("redirect")
                )
                for each in (each for each in inputs if parent.type != "pipeline" or each.end_byte <= child.start_byte):
                    self._walk(each, frame)
        if node.type == "variable_assignment":
            callers = [each for each, _ in reader.outwards(node)]
            for at, step in frame.outwards(node):
                for condition in functions.enclosing(step):
                    self._condition(condition, at)
                if at in callers:
                    break

    def _file(self, word: Node, frame: Frame) -> None:
        trail = list(self._values.trail(word, frame))
        self._seen.update(each for each in trail if self._is_the_list(each.node))
        is_ours = re.compile(rf"{legacy.CONFIG_VARIABLE}|mcpserverconfig\.json|\bmktemp\b|/dev/(?:null|stdin)")
        is_the_request = not frame.caller and text_of(word) == '"$1"'  # 0.1 takes it from a file
        if is_the_request or any(self._is_the_list(each.node) or is_ours.search(text_of(each.node)) for each in trail):
            for name in variables_in(word):
                self._variable(name, word, frame)
        else:
            raise Doubt(f"the file {text.shorten(text_of(word))}")

    def _is_the_list(self, node: Node) -> bool:
        code = text_of(node).strip("\"'")
        paths = [self._variables.get(name, "") for name in variables_in(node)] + re.findall(
            r"(?<![$\w])[\w.-]*(?:/[\w.-]+)*$|(?:/[\w.-]+)+$", code
        )
        return (
            legacy.TOOLS_VARIABLE in code
            or code.endswith("/assets/tools_list.json")
            or any(path.endswith(".json") and str(self._tools_file).endswith(path.lstrip(".")) for path in paths)
        )

    def _is_of_protocol(self, name: str) -> bool:
        """Or one that only says where the list is, or what a name may look like."""
        value = self._variables.get(name, "")
        is_a_path = value.startswith("/") and self._tools_file.is_relative_to(Path(value).resolve())
        return bool(SETTINGS.fullmatch(name) or is_a_path or is_a_format(value))

    def _is_plain_constant(self, name: str, frame: Frame) -> bool:
        values = [text_of(each.node.child_by_field_name("value")) for each in self._values.of(name, frame)]
        return bool(values) and all(map(is_a_format, values))

    def _role(self, word: Node, frame: Frame) -> str | None:
        return self._route.role_of(word, frame, self._values) if self._route else None
