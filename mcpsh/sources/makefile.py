"""Reads a Makefile's targets by parsing it. Even `make -n` and `make -p` would run its `$(shell …)`."""

import fnmatch
import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location
from mcpsh.script.scanner import SourceFile
from mcpsh.sources import parameters
from mcpsh.sources.parameters import Declared, Place
from mcpsh.sources.project import Project, Task, error_at

_MODIFIERS = r"(?:(?:export|override|private)\s+)*"
_ASSIGNMENT = re.compile(rf"{_MODIFIERS}((?:[^\s:=$]|\$_*)+?)\s*(:{{1,3}}|[?+!]|)=\s*")
_DEFINE = re.compile(rf"{_MODIFIERS}define\s+([^\s:?+!=]+)")
_DIRECTIVE = re.compile(
    r"(ifn?eq|ifn?def|else|endif|[-s]?include|(?:un)?export|vpath|undefine|override|-?load)(?=[\s(]|$)"
)
_REFERENCE = re.compile(r"\$([({][\w.-]+(?::[^(){}]*)?[)}]|[\w$@<^*?])")
# A make that a recipe starts, with its arguments. After another word, as in `echo run make`, one with none is prose.
_CALL = re.compile(r"(?:\$[({]MAKE[)}]|\bmake(?=\s)|(?<![\w.,:] )\bmake)(\s[^;&|\n]*|(?![^;&|)]))")
_UNKNOWN_PART = r"\$[({][^(){}]*[)}]|%|\$\*|\$\$(?:\w+|\{\w+\})"  # of a name. It may stand for anything
_UNKNOWN_GOAL = r"""\s["']?\$(?:\$|[({]?\d)"""  # a variable of the shell, or an argument of a macro
_ELSEWHERE = r"\s-C\s*+(?!(?:\./?|\$[({]CURDIR[)}])\s)"
_MAX_DEPTH = 8  # of variables inside variables
_ESCAPE = re.compile(r"\\([:# ])")  # in a target's name, as in db\:drop
_COMMENT = re.compile(r"(?<!\\)#")
# These decide which programs make runs, wherever they are used.
_ACTED_ON = re.compile(rf"{parameters.RUNS_CODE.pattern}|SHELL|(?:GNU)?MAKE\w*|MFLAGS|CC|CXX|CPP|AR|AS|LD|RM")


def read(project: Project) -> None:
    project.how_to_add_one = "List a target under .PHONY, or describe it, as in `test: ## Run the tests`."
    makefile = _Makefile(project)
    makefile.parse(project.path)
    project.require_version("make", "GNU Make", (3, 81))
    makefile.finish()
    offered = {
        task: parameters.take_declared(task, project.header) for task in project.tasks if makefile.is_offered(task)
    }
    makefile.find_needs([each for declared in offered.values() for each in declared])
    names = {each.name for declared in offered.values() for each in declared}
    run = makefile.variables_run(names) if names else set()
    for task, declared in offered.items():
        if "$" in task.name:
            project.leave_out(task, "only make can work out its name", "Add a .PHONY target that depends on it.")
        elif not task.tag("private"):
            for each in (each for each in declared if each.kind == "boolean"):
                parameters.refuse_misread_boolean(each, _compared_with(each.name, project))
            task.describe_by(makefile.recipes[task])
            _write_command(project, task, declared, run)


def _write_command(project: Project, task: Task, declared: list[Declared], run: set[str]) -> None:
    parameters.refuse_flags(declared, "Remove it. The value becomes the make variable of that name.")
    for each in [each for each in declared if each.name in run and not each.fits(Place.CODE)]:
        declared.remove(each)
        if not project.withhold(task, each.name, each.tag.where, can_do_without=each.is_optional):
            return
    declared = [each.for_place(Place.TEMPLATE) for each in declared]
    parameters.offer(task, declared)
    words = ["make --no-print-directory -f", shlex.quote(project.path.name)]
    words.append("-- " * task.name.startswith("-") + task.quoted_name)
    for each in declared:
        word = f'"{each.name}=${{{each.variable}[*]}}"' if each.is_array else f'"{each.name}=${each.variable}"'
        words.append(f"${{{each.variable}:+{word}}}" if parameters.may_be_absent(each) else word)
    task.body = [" ".join(words)]


def _compared_with(name: str, project: Project) -> set[str]:
    """Return the words with which the files compare a variable, with "" for a test of whether it is empty."""
    code = "\n".join(map(text.decode, project.files.values()))
    code = re.sub(r"(?m)^[ \t]*#.*", "", code)
    name = re.escape(name)
    code = re.sub(rf"\$\(strip +\$[({{]{name}[)}}]\)|\$[({{]{name}[)}}]", "\0", code)  # each reference to it
    tests = r"""ifn?eq\s*(?:\( *"?\0"? *, *"?(\w*)"? *\)|\( *(\w*) *, *\0 *\)|["']\0["'] +["'](\w*)["'])"""
    words = {"".join(found) for found in re.findall(tests, code)} | parameters.compared_in_shell("\0", code)
    words.update(word for listed in re.findall(r"\$[({]filter +([\w ]+), *\0", code) for word in listed.split())
    return words | {*[""] * bool(re.search(rf"ifn?def\s+{name}\b|\$[({{](?:if|and) +\0 *,", code))}


class _Makefile:
    """The rules and variables of a Makefile and its includes. Every branch of a conditional counts."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._tasks: dict[str, Task] = {}
        self._variables: dict[str, list[str]] = {"CURDIR": ["."], "PWD": ["."]}  # the values that each may have
        self._passed: dict[str, list[str]] = defaultdict(list)  # and those that recipes give to another make
        self._phony: list[tuple[str, str, Location]] = []  # the names of each .PHONY line, and its comment
        self._offered: set[str] = set()
        self._needs: dict[Task, list[str]] = defaultdict(list)
        self._missing: list[tuple[str, Location]] = []  # the includes that must exist and do not
        self._code: list[str] = []  # all that make would give to a shell, or take for a target or a file to include
        self.recipes: dict[Task, list[str]] = defaultdict(list)

    def parse(self, file: Path, is_conditional: bool = False) -> None:
        lines = self._project.read_lines(file)
        comments = list(lines)  # as `read_comments` should see them
        starts: dict[int, list[Task]] = {}
        trailing: list[tuple[list[Task], str, Location]] = []
        conditionals: list[Location] = []
        rule: list[Task] | None = None
        logical = _logical_lines(lines)
        for number, line in logical:
            where, prefix = Location(file, number), self._variables.get(".RECIPEPREFIX", [""])[-1][:1] or "\t"
            if rule is not None and line.startswith(prefix):
                self._add_recipe(rule, line[1:])
                continue
            code, *comment = _COMMENT.split(line.strip(), 1) if "#" in line else [line.strip()]
            if not code:
                comments[number - 1] = lines[number - 1].strip()
                continue
            code, masked = code.rstrip(), _masked(code.rstrip())
            if found := _ASSIGNMENT.match(masked):
                self._assign(found[1], found[2], code[found.end() :])
                rule = None
            elif found := _DEFINE.match(masked):
                body = _define_body(logical, where)
                self._assign(found[1], "", "\n".join(line.lstrip("\t@-+") for _, line in body))
                comments[number : number + len(body)] = [":"] * len(body)
                rule = None
            elif found := _DIRECTIVE.match(masked):
                if found[1].startswith("if"):
                    conditionals.append(where)
                elif found[1] in ("else", "endif") and not conditionals:
                    raise error_at(where, f"this {found[1]} has no if", "Remove it, or add the conditional.")
                elif found[1] == "endif":
                    conditionals.pop()
                elif found[1].endswith("include"):
                    may_fail = found[1] != "include" or is_conditional or bool(conditionals)
                    self._include(code[found.end() :], where, may_fail)
            elif ":" in masked:
                names, rest = code[: masked.index(":")].rstrip(" &"), code[masked.index(":") :].lstrip(":").strip()
                if names == ".PHONY":
                    self._phony.append((rest, "".join(comment), where))
                    comments[number - 1], rule = "#", []  # it may stand between a target and its comments
                    continue
                inline = f"#{comment[0]}" if comment and ";" in masked else ""  # in a recipe, # is the shell's
                rule = starts[number] = self._rule(names, rest + inline, where)
                if comment and inline[:2] in ("", "##"):
                    trailing.append((rule, comment[0], where))
                    comments[number - 1] = code
            elif "$" in masked:  # a function, such as $(eval …)
                self._code += [] if re.match(r"\$[({](?:error|warning|info)\s", code) else [code]
            else:
                fix = "Start a recipe's lines with a tab, below its target. Anything else needs a : or an =."
                raise error_at(where, "this line is no rule, variable or directive", fix)
        if conditionals:
            raise error_at(conditionals[-1], "this conditional has no endif", "Add one.")
        for number, tasks in starts.items():
            if (above := _comment_above(comments, number)).startswith("##") and not above.startswith(("###", "##@")):
                self._offered.update(task.name for task in tasks if above.strip("# "))
        for number, line in enumerate(comments, 1):  # help in the form `## test: Run the tests`, wherever it stands
            if (found := re.match(r"## *(\S+?) *:\s+([^@\s].*)", line)) and found[1] in self._tasks:
                trailing.append(([self._tasks[found[1]]], f"# {found[2]}", Location(file, number)))
                comments[number - 1] = "#"
        for tasks, remark, where in trailing:
            self._describe(tasks, remark, where)
        comments = ["" if line.startswith("##@") else line for line in comments]  # a heading of `make help`
        self._project.read_comments(file, comments, starts)

    def finish(self) -> None:
        """Work out what needs all the files."""
        for names, comment, where in self._phony:
            tasks = [self._tasks[name] for name in self._words(names) if name in self._tasks]
            self._offered.update(task.name for task in tasks)
            self._describe(tasks if len(tasks) == 1 or "@" in comment else [], comment, where)
        for name, where in self._missing:
            if not any(target == name or re.search("[%$]", target) for target in self._tasks):  # a rule may make it
                raise error_at(where, f"there is no {text.shorten(name)} to include", "Add it, or write -include.")
        self._project.tasks = list(self._tasks.values())

    def find_needs(self, declared: list[Declared]) -> None:
        """Give each task all that may run with it, through any value of a variable and any pattern rule."""
        values = defaultdict(list, {name: [*each] for name, each in self._variables.items()})
        for each in declared:
            values[each.name] += each.choices
        patterns = {glob.escape(name).replace("%", "*"): task for name, task in self._tasks.items() if "%" in name}
        has_tags = any(task.tags for task in self._tasks.values())  # or else there is nothing to inherit

        @cache
        def with_values(code: str) -> list[str]:
            texts, seen = [code], set[str]()
            for each in texts:  # which grows as it goes
                names = [name for name in re.findall(r"\$[({](?:call\s+)?([\w.-]+)", each) if name not in seen]
                texts += dict.fromkeys(value for name in names for value in values[name])
                seen.update(names)
            return texts

        @cache
        def named_by(word: str) -> list[Task]:
            known = re.split(_UNKNOWN_PART, word)
            found = [self._tasks[word]] if word in self._tasks else []
            if has_tags and len(known) > 1 and (longest := max(known, key=len)):
                alike = (task for name, task in self._tasks.items() if longest in name)
                found += (task for task in alike if re.fullmatch(".*".join(map(re.escape, known)), task.name))
            is_explicit = word in self._tasks and self.recipes[self._tasks[word]]
            return found + [task for each, task in patterns.items() if not is_explicit and fnmatch.fnmatch(word, each)]

        for task in self._tasks.values():
            goals = (each for line in self.recipes[task] for each in self._goals_of_calls(with_values(line)))
            lists = (code for names in (*self._needs[task], *goals) for code in with_values(names))
            words = (word for code in lists for word in self._words(_without_functions(code)))
            task.needs = list(dict.fromkeys(each for word in words for each in named_by(word)))

    def _goals_of_calls(self, texts: list[str]) -> Iterator[str]:
        """Yield what each make that a line starts may be asked for. `texts` are the line and its variables' values."""
        for call in (call for code in texts for call in _CALL.findall(code) if not re.search(_ELSEWHERE, call)):
            yield call
            if re.search(_UNKNOWN_GOAL, call):  # it comes from somewhere on the line, such as a loop's list
                yield re.sub(r"""[;"']""", " ", texts[0])
            elif all(re.match(r"-|\w+=", word) for word in call.split()):
                first = (name for name in self._tasks if not name.startswith(".") and "%" not in name)
                yield from self._variables.get(".DEFAULT_GOAL") or islice(first, 1)

    def is_offered(self, task: Task) -> bool:
        return task.name in self._offered and not task.name.startswith((".", "_")) and "%" not in task.name

    def variables_run(self, names: set[str]) -> set[str]:
        """Return those of these variables that stand for a command or for code, anywhere in the files.

        A variable from the command line holds for every rule, and for any make that a recipe starts.
        """
        from mcpsh.sources import templates  # a Makefile with no parameter does without the parser

        def expand(template: str) -> templates.Forms:
            parts = _REFERENCE.split(template)  # a reference follows each literal
            return templates.joined([value_of(part.strip("({})")) if n % 2 else [part] for n, part in enumerate(parts)])

        known = {"$": ["$"], "MAKE": ["make"], **{name: [templates.mark(name, Place.TEMPLATE)] for name in names}}

        def value_of(reference: str) -> templates.Forms:
            name = reference.partition(":")[0]
            if name not in known:
                known[name] = [""]  # it may refer to itself
                built_in = "x" if _ACTED_ON.fullmatch(name) or not name.isidentifier() else ""
                values = [*self._variables.get(name, [built_in]), *self._passed.get(name, ())]
                known[name] = [form for value in values for form in expand(value)]
            return known[name]

        shells = [templates.program_of(each.split()) for each in self._variables.get("SHELL", ())]
        if not all(templates.SHELL.fullmatch(each) or "$" in each or "sh" in each for each in shells):
            return names
        # A function parses as a command, with its name first. But `if` is a keyword, and its condition is not shown.
        scripts = [re.sub(r"\$\{(\w+ [^{}]*)\}", r"$(\1)", form) for code in self._code for form in expand(code)]
        scripts = [re.sub(r"\$\(if (?:[^,()]*,)?", "$(: ", script) for script in scripts]
        relevant = (script for script in scripts if "$" in script or templates.marked([script]))
        run = {name.lstrip("$") for name, place in templates.places_in(relevant) if place is Place.CODE}
        return {name for name in names if name in run or _ACTED_ON.fullmatch(name)}

    def _rule(self, names: str, rest: str, where: Location) -> list[Task]:
        tasks = [self._tasks.setdefault(name, Task(name, where)) for name in self._words(names)]
        if found := _ASSIGNMENT.match(_masked(rest)):  # a variable of these targets
            self._assign(found[1], found[2], rest[found.end() :])
            return tasks
        needs, has_recipe, recipe = rest.partition(";")
        self._code += [f"eval {names} {needs}"] * ("$" in names + needs)
        for task in tasks:
            self._needs[task].append(needs)
        if has_recipe:
            self._add_recipe(tasks, recipe)
        return tasks

    def _add_recipe(self, tasks: list[Task], line: str) -> None:
        self._code.append(line.lstrip("@-+ \t"))
        for name, value in re.findall(r"\s(\w+)=(\S+)", "".join(_CALL.findall(line))):
            self._passed[name].append(value)
        for task in tasks:
            self.recipes[task].append(line)

    def _assign(self, name: str, operator: str, value: str) -> None:
        old = self._variables.get(name, [])
        self._variables[name] = [f"{each} {value}" for each in old or [""]] if operator == "+" else [*old, value]
        if operator == "!" or re.search(r"\$[({](?:shell|eval)\s", value):
            self._code.append(value if operator == "!" else f": {value}")

    def _describe(self, tasks: list[Task], comment: str, where: Location) -> None:
        """Take the comment at the end of a target's line. With ##, it is the description and offers the target."""
        for block in SourceFile(where.file, f"#{comment}").blocks:
            for task in tasks:
                task.add_comments(block._replace(tags=[tag._replace(where=where) for tag in block.tags]))
                if comment.startswith("#"):
                    task.description = block.description or task.description
                    self._offered.add(task.name)

    def _include(self, names: str, where: Location, may_fail: bool) -> None:
        self._code.append(f"eval {names}")
        for name in self._words(re.sub(r"\$\(wildcard\s+([^()]*)\)", r"\1", names)):
            files = [self._project.folder / each for each in sorted(glob.glob(name, root_dir=self._project.folder))]
            self._project.awaited.append(os.path.join(glob.escape(str(self._project.folder)), name))
            for file in files:
                if file not in self._project.files and file.is_file():
                    self.parse(file, may_fail)
            if "$" in name and not may_fail:
                cause = f"the targets and guards of {text.shorten(name)} are left out: only make can work out that name"
                self._project.warnings.append(Diagnostic(where, cause, "To serve them, write the file's path."))
            elif not (files or may_fail or "wildcard" in names):
                self._missing.append((name, where))

    def _words(self, names: str, depth: int = 0) -> list[str]:
        """Split a list of names, and expand each variable in it that has just one value."""
        if "$" not in names and "\\" not in names:
            return names.split()
        words = []
        for found in re.finditer(r"\S+", _masked(names)):
            word = names[found.start() : found.end()]
            expanded = re.sub(r"\$[({]([\w.-]+)[)}]", self._only_value, word)
            is_final = expanded == word or depth >= _MAX_DEPTH
            words += [_ESCAPE.sub(r"\1", word)] if is_final else self._words(expanded, depth + 1)
        return words

    def _only_value(self, reference: re.Match[str]) -> str:
        values = self._variables.get(reference[1], [])
        return values[0] if len(values) == 1 and reference[0] not in values[0] else reference[0]


def _logical_lines(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each line with those that continue it, and its number."""
    parts: list[str] = []
    for number, line in enumerate(lines, 1):
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        parts.append(line[:-1] if continues else line)
        if not continues or number == len(lines):
            yield number - len(parts) + 1, " ".join(parts)
            parts = []


def _define_body(lines: Iterator[tuple[int, str]], where: Location) -> list[tuple[int, str]]:
    body: list[tuple[int, str]] = []
    depth = 1
    for number, line in lines:
        depth += bool(_DEFINE.match(line.lstrip(" "))) - bool(re.match(r" *endef\b", line))
        if not depth:
            return body
        body.append((number, line))
    raise error_at(where, "this define has no endef", "Add one.")


def _comment_above(lines: list[str], number: int) -> str:
    """Return the first line of the comments directly above a line."""
    first = number - 1
    while first and lines[first - 1].startswith("#"):
        first -= 1
    return next((line for line in lines[first : number - 1] if line.strip("# ")), "")


def _without_functions(code: str) -> str:
    """Return the names that are among the arguments of make's functions, with % for what those would add to one."""
    if "$" not in code:
        return code
    code = re.sub(r"\$[({]addprefix\s+([^,]*),", r"\1% ", code)
    code = re.sub(r"\$[({]addsuffix\s+([^,]*),", r"%\1 ", code)
    code = re.sub(r"\$[({][\w.-]+:[^=(){}]*=%?([^(){}]*)[)}]", r"%\1", code)  # as in $(NAMES:%=deploy-%)
    return re.sub(r"(\$\$?[({][\w.-]+[)}])|\$[({][a-z-]+\s|[,)}]", lambda found: found[1] or " ", code)


def _masked(code: str) -> str:
    """Return code of the same length, with underscores for each escape and for all that is inside a `$(…)`."""
    code = _ESCAPE.sub("__", code)
    if "$" not in code:
        return code
    masked, depth = [""], 0
    for part in re.split(r"([(){}])", code):
        depth += part in ("(", "{") and (depth > 0 or masked[-1].endswith("$"))
        masked.append("_" * len(part) if depth else part)
        depth -= depth > 0 and part in (")", "}")
    return "".join(masked)
