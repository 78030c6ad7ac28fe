"""Rules for what the code uses and nothing defines: helpers, programs and settings. It also runs shellcheck."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tree_sitter import Node

from mcpsh.authoring.check.code import Finding, ScriptCode
from mcpsh.base import text
from mcpsh.base.errors import Location
from mcpsh.loading.script import LoadedScript
from mcpsh.loading.starting import REQUEST_VARIABLES
from mcpsh.schema import params
from mcpsh.script import syntax
from mcpsh.script.specs import sounds_secret
from mcpsh.script.syntax import line_of, name_of, text_of

# Bash's builtins, and the programs that both Linux and macOS come with.
_STANDARD_COMMANDS = """
    alias bg bind break builtin caller cd command compgen complete continue coproc declare dirs disown echo enable
    eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile popd printf pushd
    pwd read readarray readonly return set shift shopt source suspend test time times trap true type typeset ulimit
    umask unalias unset wait
    awk base64 basename bash cat chgrp chmod chown cksum cmp comm cp cut date dd df diff dirname du egrep env expand
    expr fgrep find fold grep gunzip gzip head hostname id join ln ls mkdir mkfifo mktemp mv nice nl nohup od paste
    printenv ps readlink realpath rm rmdir sed seq sh sleep sort split stat stty sync tail tar tee touch tr tty uname
    uniq wc which whoami xargs yes
"""
_USUAL_SETTINGS = {"USER", "LOGNAME", "COLUMNS", "LINES", "EDITOR", "PAGER"}
_KEYWORDS = {"then", "else", "elif", "fi", "do", "done", "esac"}  # these look like commands after a parse error
_PROBE = re.compile(r"""(?:command +-\w*[vV]|type|hash|which) """)
_PLATFORM = re.compile(r"\buname\b|\bOSTYPE\b")

# Of shellcheck's errors and warnings, these need no action. Every sourced file is checked on its own (1090), an unused
# variable does no harm (2034), and `masked-status` reports a lost status only where it matters (2155, 2320).
_HARMLESS = (1090, 2034, 2155, 2320)
_UNQUOTED = 2086  # the only one of its mere notes that we pass on, as it splits a model's text into arguments
_UNASSIGNED = 2154
_MAX_DATA_FLOW_LINES = 500  # shellcheck's data-flow analysis takes a minute on a few thousand


def check_requirements(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    if not loaded.spec.is_legacy:
        yield from _unknown_helpers(loaded, code)
        yield from _undeclared_programs(loaded, code)
        yield from _undeclared_settings(loaded, code)


def _bound_variables(loaded: LoadedScript, code: ScriptCode) -> set[str]:
    """Return the variables that mcpsh assigns: parameters, settings and answers."""
    names = {"MCP_ARGV", *REQUEST_VARIABLES, *(env.name for env in loaded.spec.env)}
    names.update(param.name for tool in loaded.spec.entries for param in tool.params)
    names.update(words[0] for tool in loaded.spec.entries for words in tool.asks)
    for fragment in code.fragments:
        for command in syntax.commands(fragment.node, "mcp_ask", "mcp_request"):
            words = syntax.arguments_of(command)
            names.update(map(text_of, words[:1] if name_of(command) == "mcp_ask" else words[::3]))
    return names


def _unknown_helpers(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    known = {*loaded.spec.requires, *loaded.manifest.functions, *code.functions}
    helpers = [function for function in loaded.manifest.functions if function.startswith("mcp_")]
    for fragment in code.checked:
        for name, command in syntax.commands_run(fragment.node):
            if name.startswith("mcp_") and name not in known:
                known.add(name)
                meant = text.nearest(name, helpers, 0.8)
                fix = f"Write {meant}." if meant else f"The helpers are {', '.join(helpers)}."
                yield Finding("unknown-helper", fragment.locate(command), f"{name} is not a helper", fix)


def _undeclared_programs(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    """Report programs that lack `@requires`. That tag makes calls fail without one, so optional ones are skipped."""
    functions = {*loaded.manifest.functions, *code.functions}
    probes = _Probes(code)
    known = {*_STANDARD_COMMANDS.split(), *_KEYWORDS, *loaded.spec.requires, *functions}
    known.update(name for fragment in code.reached for name in probes.programs_in(fragment.node))
    parsed = (each for each in code.reached if not each.node.has_error)  # in the others, any word may seem a command
    for fragment in parsed:
        for name, command in syntax.commands_run(fragment.node):
            is_known = name in known or name.startswith("mcp_")
            if is_known or probes.is_conditional(command) or _has_fallback(command, functions):
                continue
            known.add(name)
            fix = f"Add `# @requires {name}`."
            yield Finding("missing-requires", fragment.locate(command), f"the program {name} is not declared", fix)


class _Probes:
    """Finds the commands that ask whether a program is installed: `command -v jq`, or a wrapper such as `have jq`."""

    def __init__(self, code: ScriptCode) -> None:
        self._wrappers = {
            name
            for _, body, name in code.functions.values()
            if any(_PROBE.match(text_of(each)) and "$" in text_of(each) for each in syntax.find(body, "command"))
        }

    def _probes_in(self, root: Node) -> Iterator[Node]:
        commands = syntax.find(root, "command")
        return (each for each in commands if name_of(each) in self._wrappers or _PROBE.match(text_of(each)))

    def programs_in(self, root: Node) -> Iterator[str]:
        for probe in self._probes_in(root):
            words = syntax.arguments_of(probe)
            if "$" in text_of(probe):
                loops = (each for each in syntax.ancestors(probe) if each.type == "for_statement")
                words += [word for loop in loops for word in loop.children_by_field_name("value")]
            yield from (text_of(word).strip("\"'") for word in words)

    def is_conditional(self, command: Node) -> bool:
        """Return whether the command runs only in a branch that a probe, or a test of the platform, has chosen."""
        for outer in syntax.ancestors(command):
            if outer.type not in ("if_statement", "case_statement", "list"):
                continue
            tests = outer.children_by_field_name("condition") or outer.named_children[:1]
            if any(any(self._probes_in(test)) or _PLATFORM.search(text_of(test)) for test in tests):
                return True
        return False


def _has_fallback(command: Node, functions: set[str]) -> bool:
    """Return whether the command is one of two alternatives, as in `md5sum f || md5 f`."""
    outer = next((each for each in syntax.ancestors(command) if each.type != "redirected_statement"), None)
    if not outer or outer.type != "list" or outer.children[1].type != "||":
        return False
    names = {name_of(side.child_by_field_name("body") or side) for side in outer.named_children}
    return len(names) > 1 and not names & {"", ":", "echo", "printf", "true", "false", "exit", "return", *functions}


def _undeclared_settings(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    given = _bound_variables(loaded, code) | code.assigned_variables | _USUAL_SETTINGS
    given |= loaded.manifest.variables.keys() - loaded.environment.keys()  # made by `eval`, say
    reads: dict[str, list[tuple[Location, Node]]] = defaultdict(list)
    for fragment in code.reached:
        for name, node in syntax.variables_read(fragment.node):
            if name.isupper() and name not in given and not params.is_reserved(name) and not name.startswith("XDG_"):
                reads[name].append((fragment.locate(node), node))
    for name, places in reads.items():
        cause = f"the setting {name} is not declared, and desktop clients pass on almost no environment"
        yield Finding("missing-env", places[0][0], cause, _declaration_fix(name, places))


def _declaration_fix(name: str, reads: list[tuple[Location, Node]]) -> str:
    """Suggest an `@env` tag. It is optional if the code can do without it, or calls would fail as not configured."""
    uses = [text_of(node.parent).strip() for _, node in reads]
    is_optional = any(re.match(r"\$\{\w+:?[-=+]", use) for use in uses) or any(_is_tested(node) for _, node in reads)
    secret = " secret" * is_secret_name(name)
    fix = f"Add `# @env {name}{'?' * is_optional}{secret}` to the header."
    if found := next(filter(None, (re.match(r"\$\{\w+([-=+])(?!\})", use) for use in uses)), None):
        fix += f" It is then empty rather than unset, so write ${{{name}:{found[1]}…}}, with a colon."
    return fix


def _is_tested(variable: Node) -> bool:
    outer = next((each for each in syntax.ancestors(variable) if each.type in ("test_command", "command")), None)
    value = rf'"?\$\{{?{text_of(variable)}\b\}}?"?'
    return bool(re.match(r"\[|test ", text_of(outer)) and re.search(rf"-[nz] +{value}|\[ +{value} +\]", text_of(outer)))


def is_secret_name(name: str) -> bool:
    return sounds_secret(name) and not re.search("_(FILE|PATH|DIR|URL|ID)$|TOKENS", name)


def check_shellcheck(loaded: LoadedScript, code: ScriptCode) -> Iterator[Finding]:
    """Report shellcheck's findings, if it is installed, except matters of style and variables that mcpsh sets."""
    shellcheck = shutil.which("shellcheck")
    if not shellcheck:
        return
    assigned = _bound_variables(loaded, code) | code.assigned_variables
    for path, lines in _checked_lines(loaded, code).items():
        done = _run_shellcheck(shellcheck, lines, path.parent, may_skip_data_flow=path not in code.serving_files)
        if done.returncode > 1:
            cause = f"shellcheck failed: {done.stderr.decode(errors='replace').strip()}"
            yield Finding("SC0000", Location(path), cause, "Update it.")
            continue
        for comment in json.loads(done.stdout)["comments"]:
            number, message = comment["code"], comment["message"]
            matters = number == _UNQUOTED or (comment["level"] in ("error", "warning") and number not in _HARMLESS)
            if matters and not (number == _UNASSIGNED and message.split()[0] in assigned):
                fix = f"See https://www.shellcheck.net/wiki/SC{number}"
                yield Finding(f"SC{number}", Location(path, comment["line"]), message, fix)


def _run_shellcheck(
    shellcheck: str, lines: list[str], folder: Path, may_skip_data_flow: bool
) -> subprocess.CompletedProcess[bytes]:
    def run(*options: str) -> subprocess.CompletedProcess[bytes]:
        command = [shellcheck, "--format=json1", "--shell=bash", *options, "-"]
        return subprocess.run(command, input="\n".join(lines).encode(), capture_output=True, cwd=folder)

    if may_skip_data_flow and sum(line.strip()[:1] not in ("", "#") for line in lines) > _MAX_DATA_FLOW_LINES:
        done = run("--extended-analysis=false", "--exclude=SC2086")  # SC2086 would blame safe variables
        if done.returncode <= 1:  # versions before 0.10 refuse the option
            return done
    return run()


def _checked_lines(loaded: LoadedScript, code: ScriptCode) -> dict[Path, list[str]]:
    """Return the lines of the author's files, with the functions that are not checked blanked out."""
    files = {path: list(source.lines) for path, source in loaded.sources.items() if path not in code.libraries}
    for path, node, _ in {each for each in code.fragments if each.path in files} - set(code.checked):
        first, last = line_of(node), syntax.last_line_of(node)
        if "\n".join(files[path][first - 1 : last]).strip() == text_of(node):  # it shares no line with other code
            files[path][first - 1 : last] = [":", *[""] * (last - first)]
    return files
