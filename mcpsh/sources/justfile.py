"""Reads a justfile's recipes from `just --dump`, which evaluates nothing, and their comments from the files."""

import fnmatch
import glob
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import Location
from mcpsh.base.jsontext import Json
from mcpsh.script.tags import Tag
from mcpsh.sources import parameters, templates
from mcpsh.sources.parameters import Declared, Place
from mcpsh.sources.project import Project, Task, as_prose, error_at
from mcpsh.sources.templates import Forms, joined, mark, marked

_OLDEST = (1, 39)  # the first whose dump names the files of modules
_RECIPE = re.compile(r"""@?([A-Za-z_][\w-]*)(?:\s(?:[^:#'"]|'[^']*'|"(?:\\.|[^"\\])*")*+)?(?::(?!=)|(?<=[\\(])$)""")
_IMPORT = re.compile(r"""import\s*\??\s*x?(['"])(.+?)\1""")
_SYSTEMS = re.compile(r"\b(?:linux|macos|unix|windows|android|dragonfly|\w+bsd)\b(?=\s*[],])")
# A recipe's line that starts just again, with the name of a recipe and its arguments
_CALL = re.compile(
    r"""(?<![\w/.-])["']?just["']?(?: +--(?:yes|quiet|unstable))* +([\w:-]+)(?![^\s;&|)])"""
    r"""((?:[ \t]+(?:"[^"\n]*"|'[^'\n]*'|[^\s;&|()<>`'"])++)*)"""
)
# These only reshape text. Any other function may take its argument for a file, a variable or a command.
_TEXT_FUNCTION = re.compile(
    r"trim\w*|replace\w*|\w+case|capitalize|(?:ap|pre)pend|join|clean|file_\w+|\w*extension|parent_dir\w*|absolute_path"
    r"|canonicalize|path_exists|encode_uri_component|sha256|blake3|semver_matches|error|quote"
)


class _Recipe(NamedTuple):
    """A recipe in the dump, with what it needs from around it."""

    dumped: Json
    module: Json
    task: Task
    code: str  # the text of its module's files
    everything: "dict[str, _Recipe]"  # by path

    def attribute(self, name: str) -> list[Any]:
        """Return the value of each attribute of this name."""
        found = (each if isinstance(each, dict) else {each: None} for each in self.dumped["attributes"])
        return [each[name] for each in found if name in each]

    def named(self, name: str) -> "_Recipe | None":
        """Return the recipe that a name leads to from this one's module."""
        return self.everything.get(self.task.name.removesuffix(self.dumped["name"]) + name)


def read(project: Project) -> None:
    project.how_to_add_one = "Add a recipe that is not private, and whose name does not start with _."
    project.setup = ["export -n JUST_YES JUST_WORKING_DIRECTORY  # these would skip a [confirm], or move the recipes"]
    project.read_lines(project.path)
    just = project.require_version("just", "just", _OLDEST)
    done = project.ask(just, "--justfile", project.path.name, "--color", "never", "--dump", "--dump-format", "json")
    if done.returncode:
        found = re.search(r"(?m)^ *——▶ (.*):(\d+):\d+$", done.stderr)
        where = Location(project.folder / found[1], int(found[2])) if found else Location(project.path)
        cause = text.shorten(done.stderr.strip().partition("\n")[0].removeprefix("error: "), 300)
        raise error_at(where, f"just cannot read this: {cause}", "Correct it there, or install a newer just.")
    recipes: dict[str, _Recipe] = {}
    _read_module(project, json.loads(done.stdout), project.path, recipes)
    for recipe in recipes.values():
        recipe.task.needs = [each.task for each, _ in _dependencies(recipe)] + list(_started_by(recipe))
        for question in recipe.attribute("confirm"):
            words = as_prose(question) if isinstance(question, str) else ""
            recipe.task.add_default("confirm", re.sub("[{}$]", "", words))
    for recipe in recipes.values():
        project.tasks.append(task := recipe.task)
        if not (recipe.dumped["private"] or task.tag("private")):
            if recipe.attribute("doc"):
                task.description = as_prose(recipe.dumped["doc"] or "")
            task.describe_by(map(_as_written, recipe.dumped["body"]))
            _write_command(project, recipe)


def _read_module(
    project: Project, module: Json, file: Path, recipes: dict[str, _Recipe], is_private: bool = False
) -> None:
    """Add the recipes of a module and of those inside it, each with its comments."""
    tasks = {name: Task(recipe["namepath"], Location(file)) for name, recipe in module["recipes"].items()}
    files, code = [file], ""
    for file in files:  # which grows as it goes
        lines = project.read_lines(file)
        code += "\n".join(lines) + "\n"
        starts: dict[int, list[Task]] = {}
        attributes = ""
        for number, line in enumerate(lines, 1):
            if line.startswith("["):  # it stands between a recipe and its comments
                attributes, lines[number - 1] = attributes + line, line if re.search(r"#\W*@", line) else "#"
            elif found := _IMPORT.match(line):
                imported = Path(os.path.normpath(file.parent / os.path.expanduser(os.path.expandvars(found[2]))))
                project.awaited.append(glob.escape(str(imported)))
                files += [imported] * (imported.is_file() and imported not in files)
            elif found := re.match(r"mod\?\s+([\w-]+)", line):
                project.awaited += (f"{glob.escape(str(file.parent))}/{found[1]}{end}" for end in (".just", "/*just*"))
            elif found := _RECIPE.match(line):
                # A recipe may be defined once for each system, and the dump has only this one's.
                has = module["recipes"].get(found[1], {}).get("attributes", ())
                is_dumped = found[1] in tasks and all(each in has for each in _SYSTEMS.findall(attributes))
                starts[number] = [tasks[found[1]]] if is_dumped else []
                if is_dumped and not tasks[found[1]].where.line:
                    tasks[found[1]].where = Location(file, number)
            if not line.startswith(("[", "#")):
                attributes = ""
        project.read_comments(file, lines, starts)
    for name in sorted(tasks, key=lambda name: (files.index(tasks[name].where.file), tasks[name].where.line)):
        module["recipes"][name]["private"] |= is_private
        recipes[tasks[name].name] = _Recipe(module["recipes"][name], module, tasks[name], code, recipes)
    for name, inner in module["modules"].items():
        attribute = re.search(rf"(?m)^\[.*\bprivate\b.*\n(?:\[.*\n)*mod\??\s+{name}(?![\w-])", code)  # not dumped
        is_hidden = is_private or name.startswith("_") or bool(attribute)
        _read_module(project, inner, Path(os.path.normpath(inner["source"])), recipes, is_hidden)


def _dependencies(recipe: _Recipe) -> Iterator[tuple[_Recipe, list[Any]]]:
    """Yield each recipe that this one depends on, with its arguments."""
    for each in recipe.dumped["dependencies"]:
        name = each["recipe"]
        # Before just 1.57, the dump leaves out the module of a dependency.
        paths = re.findall(rf"(?<![\w:-])(?:[\w-]+::)+{name}(?![\w-])", recipe.code) if recipe.module["modules"] else []
        yield from ((found, each["arguments"]) for found in map(recipe.named, dict.fromkeys([name, *paths])) if found)


def _started_by(recipe: _Recipe) -> Iterator[Task]:
    """Yield each task that a `just …` in a recipe may name. A parameter may be any part of the first name."""
    aliases = {name: alias["target"] for name, alias in recipe.module["aliases"].items()}
    for script in _scripts(recipe, {each["name"]: ["*"] for each in recipe.dumped["parameters"]}):
        for rest in re.findall(r"""(?<![\w.-])just["']?(?![^\s;&|)])([^;&|)\n]*)""", script):
            words = [each for each in re.findall(r"[^\s'\"]+", rest) if each[0] != "-"]
            words += list(accumulate(words, "{}::{}".format))  # `just db drop` runs db::drop
            for number, word in enumerate(words if rest.strip() else [recipe.module["first"] or ""]):
                names = fnmatch.filter([*recipe.module["recipes"], *aliases], word) if number == 0 else []
                found = (recipe.named(aliases.get(name, name)) for name in names or [word])
                yield from (each.task for each in found if each)


def _write_command(project: Project, recipe: _Recipe) -> None:
    task, own = recipe.task, recipe.dumped["parameters"]
    tagged = {each.name.replace("-", "_"): each for each in parameters.take_declared(task, project.header)}
    parameters.refuse_flags(tagged.values(), "Remove it. For an option, use just's [arg] attribute.")
    declared = [_declared(each, tagged.pop(each["name"].replace("-", "_"), None), task) for each in own]
    for each in tagged.values():
        raise error_at(each.tag.where, f"{task.name} has no parameter {each.name}", "Add it to the recipe.")
    offered: list[Declared] = []
    operands: list[Declared] = []  # those from the first on that cannot be filled in with its default
    words: list[str] = []
    is_cut_off = False  # whether an operand is missing, so that no later one can be given
    for each, default in zip(declared, (dumped["default"] for dumped in own), strict=True):
        is_option, place = "flag" in each.keys, _place_of(each, declared, recipe)
        if is_cut_off and not is_option:
            continue
        if not (each.fits(place) or (is_option and each.kind == "boolean")):
            if not project.withhold(task, each.variable, task.where, can_do_without=each.is_optional):
                return
            if not is_option:
                is_cut_off = bool(operands) or not isinstance(default, str)
                words += [] if is_cut_off else [shlex.quote(default)]
            continue
        if each.kind == "boolean" and not is_option:
            parameters.refuse_misread_boolean(each, _compared_with(each.name, recipe))
        each = each.for_place(place)
        has_literal = isinstance(default, str) and not each.is_array and each.kind != "boolean"
        each = each.with_default(default) if has_literal and not operands else each
        offered.append(each)
        task.takes_any_text |= place is Place.DATA and "enum" not in each.keys and each.kind != "boolean"
        if is_option:
            continue
        if parameters.may_be_absent(each) and isinstance(default, str) and not (operands or each.is_array):
            task.body.append(f"[[ -n ${each.variable} ]] || {each.variable}={shlex.quote(default)}")
            words.append(f'"${each.variable}"')
        else:
            operands += [each] * bool(operands or parameters.may_be_absent(each))
            words.append(parameters.as_words(each))
    parameters.offer(task, offered)
    options = ['"${MCP_ARGV[@]}"'] * any("flag" in each.keys for each in offered)
    options += ["--"] * any(each.get("long") or each.get("short") for each in own)
    # Our own @confirm has asked by then. Unlike --yes, the variable also reaches a just that a recipe starts.
    is_confirmed = any(recipe.everything[each.name].attribute("confirm") for each in task.with_needs())
    command = ["JUST_YES=true " * is_confirmed + "just --justfile", shlex.quote(project.path.name), "--one"]
    task.body[:0] = parameters.gap_checks(operands)
    task.body.append(" ".join([*command, task.quoted_name, *options, *words]))


def _declared(dumped: Json, tagged: Declared | None, task: Task) -> Declared:
    """Return a recipe's parameter, with what its `@param` and its `[arg]` add."""
    name, default = dumped["name"], dumped["default"]
    is_switch = dumped.get("value") is not None or bool(dumped.get("flag"))
    blank = Declared(Tag("param", "", task.where), name, "boolean" if is_switch else "string", False, True, {}, "")
    each, is_array = tagged or blank, dumped["kind"] != "singular" or bool(dumped.get("multiple"))
    is_optional = default is not None or dumped["kind"] == "star" or bool(dumped.get("flag"))
    keys: dict[str, str | None] = {"min": "1"} if is_array and not is_optional else {}
    if dumped.get("long") or dumped.get("short"):
        keys["flag"] = f"--{dumped['long']}" + "=" * (not is_switch) if dumped["long"] else f"-{dumped['short']}"
    pattern = "|".join(patterns) if isinstance(patterns := dumped.get("pattern") or "", list) else patterns
    if re.fullmatch(r"[\w-]+(?:\|[\w-]+)*", pattern):
        keys["enum"] = pattern.replace("|", ",")
    help = as_prose(dumped.get("help") or f"The recipe's {name}")
    rest = each.rest if "description" in each.keys else f"{each.rest} {help}".lstrip()
    is_optional = is_optional and each.tag.name == "param"
    return each._replace(name=name, is_array=is_array, is_optional=is_optional, keys=keys | each.keys, rest=rest)


def _compared_with(name: str, recipe: _Recipe) -> set[str]:
    """Return the words with which a recipe compares a parameter, with "" for a test of whether it is empty."""
    body, name = recipe.dumped["body"], re.escape(name)
    words = re.findall(rf'\["[!=]=", \["variable", "{name}"\], "(\w*)"\]', json.dumps(body))
    return {*words, *parameters.compared_in_shell(rf"(?:\{{\{{{name}}}}}|\${name})", "\n".join(map(_as_written, body)))}


def _place_of(one: Declared, declared: list[Declared], recipe: _Recipe) -> Place:
    """Return the least safe place that a parameter reaches, whatever the others are."""
    arguments = [each.choices or ["x", *[""] * each.is_array] for each in declared]
    arguments[declared.index(one)] = [mark(one.name, Place.TEMPLATE)]
    return max((place for name, place in _places(recipe, arguments) if name == one.name), default=Place.DATA)


def _places(recipe: _Recipe, arguments: list[Forms]) -> Iterator[tuple[str, Place]]:
    """Yield each place that the marks in a recipe's arguments reach, in it or in the recipes that it runs."""
    if not marked(form for each in arguments for form in each):
        return
    values: dict[str, Forms] = {}
    for index, each in enumerate(recipe.dumped["parameters"]):
        given = arguments[index : index + 1 if each["kind"] == "singular" else None]
        values[each["name"]] = joined([part for forms in given for part in ([" "], forms)][1:])
        if each["default"] is not None and not marked(values[each["name"]]):
            values[each["name"]] += _forms(each["default"], values, recipe)
    for needed, expressions in _dependencies(recipe):
        yield from _places(needed, [_forms(each, values, recipe) for each in expressions])
    for expression in (*recipe.attribute("env"), *recipe.attribute("working-directory")):
        yield from ((name, Place.CODE) for name in marked(_forms(["call", "", expression], values, recipe)))
    scripts, everything = _scripts(recipe, values), marked(form for forms in values.values() for form in forms)
    is_shell = templates.SHELL.fullmatch(_interpreter(recipe))
    foreign = (script.partition("\n")[0] for script in scripts if script.startswith("#!")) if is_shell else scripts
    yield from ((name, Place.CODE) for name in marked(foreign))
    plain = [_CALL.sub(lambda call: f"x{call[2]}" if _is_harmless(call, recipe) else call[0], each) for each in scripts]
    yield from ((name, Place.TEMPLATE) for name in everything if plain != scripts)  # the other recipe may paste it
    # An exported or positional parameter is a variable of the shell too.
    exported = (each for each in recipe.dumped["parameters"] if each["export"] or recipe.module["settings"]["export"])
    variables = {f"${each['name']}": marked(values[each["name"]]) for each in exported}
    acted_on = (each for name in variables if parameters.RUNS_CODE.fullmatch(name[1:]) for each in variables[name])
    yield from ((each, Place.CODE) for each in acted_on)
    for name, place in templates.places_in(plain) if is_shell else ():
        is_positional = re.fullmatch(r"\$(?:[@*]|[1-9]\d*)", name)
        yield from ((each, place) for each in (everything if is_positional else variables.get(name, [name])))


def _is_harmless(call: re.Match[str], recipe: _Recipe) -> bool:
    """Return whether no argument of a `just RECIPE …` could be run as code, or be taken for one more recipe."""
    if not (called := recipe.named(call[1])):
        return False
    own, words = called.dumped["parameters"], re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", call[2])
    takes_many, may_give_many = (
        any(each["kind"] != "singular" for each in it.dumped["parameters"]) for it in (called, recipe)
    )
    if not takes_many and (may_give_many or len(words) > len(own)):
        return False
    if "is_harmless" not in called.dumped:  # work it out once
        called.dumped["is_harmless"] = False  # it may call itself
        places = _places(called, [[mark("*", Place.TEMPLATE)]] * len(own))
        called.dumped["is_harmless"] = all(place < Place.CODE for name, place in places if name == "*")
    return bool(called.dumped["is_harmless"])


def _scripts(recipe: _Recipe, values: Mapping[str, Forms]) -> list[str]:
    """Return the texts that a recipe may give to its shell or interpreter."""
    parts: list[Forms] = []
    for line in recipe.dumped["body"]:
        parts += [[part] if isinstance(part, str) else _forms(part[0], values, recipe) for part in line] + [["\0"]]
    if recipe.dumped["shebang"]:
        return [form.replace("\0", "\n") for form in joined(parts)]
    lines = (line for form in joined(parts) for line in re.sub(r"\\\x00[ \t]*", "", form).split("\0"))
    return [line.lstrip("@-? \t") for line in lines]  # each has a shell of its own


def _interpreter(recipe: _Recipe) -> str:
    """Return the name of the program that runs a recipe's lines."""
    is_script, first = recipe.dumped["shebang"], "".join(map(_as_written, recipe.dumped["body"][:1]))
    if named := next(iter(recipe.attribute("script")), None) if is_script else recipe.module["settings"]["shell"]:
        return templates.program_of([named["command"], *named["arguments"]])
    if first.startswith("#!") and not recipe.attribute("script"):
        return templates.program_of(first[2:].split())
    found = is_script and re.search(r"(?m)^set\s+script-interpreter\s*:=\s*\[([^]]*)", recipe.code)  # not dumped
    return templates.program_of(re.findall(r"[^\s,'\"]+", found[1])) if found else "sh"


def _forms(expression: Any, values: Mapping[str, Forms], recipe: _Recipe) -> Forms:
    """Return the texts that an expression may give. What only just could work out is an x."""
    match expression:
        case str():
            return [expression]
        case ["variable", str(name)] if name in values:
            return values[name]
        case ["variable", str(name)] if name in recipe.module["assignments"]:
            return _forms(recipe.module["assignments"][name]["value"], {}, recipe)
        case ["call", "just_executable"]:
            return ["just"]
        case ["if", _, *branches] | ["and" | "or", *branches] | ["call", "env", str(), *branches] if branches:
            return [form for each in branches for form in _forms(each, values, recipe)]
        case ["concatenate" | "format", *parts]:
            return joined([_forms(each, values, recipe) for each in parts])
        case ["join", left, right]:
            return joined([_forms(left or "", values, recipe), ["/"], _forms(right, values, recipe)])
        case ["call", "quote", inner]:
            forms = _forms(inner, values, recipe)
            return [templates.marks_for([form], Place.DATA) or shlex.quote(form) for form in forms]
        case list():
            forms = [form for each in expression for form in _forms(each, values, recipe)]
            is_text = expression[:1] != ["call"] or _TEXT_FUNCTION.fullmatch(expression[1])
            return [templates.marks_for(forms, Place.TEMPLATE if is_text else Place.CODE) or "x"]
    return [""]


def _as_written(line: list[Any]) -> str:
    """Return a line of a recipe, with only the plainest expressions spelt out."""
    names = (part if isinstance(part, str) else part[0][1] if part[0][:1] == ["variable"] else "…" for part in line)
    return "".join(name if name is part else f"{{{{{name}}}}}" for name, part in zip(names, line, strict=True))
