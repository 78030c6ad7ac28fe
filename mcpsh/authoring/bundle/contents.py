"""Chooses the user's files for a bundle: all that the scripts need, no secret, and nothing that just lies nearby."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.config.resolving import Config, read_env_file
from mcpsh.config.settings import FILES, SECRETS, variable
from mcpsh.jobs import database
from mcpsh.loading.script import LoadedScript
from mcpsh.script import syntax

_SECRET_FILE_NAME = re.compile(
    r"""\.env(?:rc)?(?:\.(?!example|sample|template).*)? | .*\.(?:env|key|token|p12|pfx|keystore|kdbx)
      | id_(?:rsa|dsa|ecdsa|ed25519) | \.(?:netrc|pgpass|npmrc|pypirc|git-credentials)
      | (?:.*[._-])?(?:credentials|secrets?|token|password|api[_-]?key)(?:\.(?:json|ya?ml|toml|txt))?""",
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_PATTERNS = {
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n)+[\w+/:-]{8}",
    "a URL with a password": rb"://[\w.%-]+:(?=[A-Za-z_.%+-]*\d)[\w.%+-]+@",
    "an access token": rb"\b(?:Bearer |gh[pousr]_|github_pat_|glpat-|xox[abps]-|sk-|AKIA)(?=[A-Za-z_.-]*\d)[\w.-]{16}",
    "a caller's token": rb"\bmcpsh_(?![a-z_]{43})[\w-]{43}(?![\w-])",
    "a key or a token": rb"\A\W*(?=\S{0,999}?[A-Za-z]\d+[A-Za-z]+\d)[\w+/=.~-]{20,999}\s*\Z",  # one random word
    "a server's callers": rb"token_sha256 *= *.[0-9a-fA-F]{64}",
    "an audit log": rb'(?m)^\{"time":"[^"]+","caller":',
    "a store of jobs": rb"(?s)\ASQLite format 3\0.*CREATE TABLE mcpsh_jobs",
}
_SECRET_VARIABLE = r"(?i:(?:\w*_)?(?:TOKEN|SECRET|(?:API|ACCESS|SECRET|PRIVATE)_?KEY)|\w*PASSW(?:OR)?D)"
_USES_A_CREDENTIAL = r"(?i:\bauthorization:|\bbearer |(?:api-key|-token):|--(?:[\w-]+-)?(?:token|password)\b|\s-u )"
_MIN_SECRET_LENGTH = 8  # a shorter value may be in any file by chance

_SCRIPT_FOLDER = re.compile(r"\$\(.*dirname.*(?:BASH_SOURCE|\$\{?0)[^/]*\)|\$\{(?:BASH_SOURCE(?:\[0\])?|0)%/\*\}")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-?][^}]*)?\})")
_HOME = r"(?:~|\$HOME|\$\{HOME\})/"
_WILDCARD = re.compile(r"\$\(.*\)|\$\{.*?\}|\$[\w@]+|\*")

_JUNK_FILE = re.compile(r"\..*|__pycache__|.*(?:~|\.(?:bak|orig|swp|pyc|log|mcpb))")
MOVE_FIX = 'Keep it beside the script, and name it from "$MCP_SCRIPT_DIR". If each user has their own, --exclude it.'
_SECRET_FIX = (
    "Take the secret out and declare it with `@env NAME secret`, so that each user gives their own. "
    "If the server runs without the file, --exclude it."
)


class FileReference(NamedTuple):
    """A place where the code names a file."""

    where: Location
    paths: list[Path]  # the existing files that it may mean
    is_sourced: bool = False
    is_exact: bool = True  # with a variable or a * in it, a word may mean several
    is_absolute: bool = False  # whether it is written as an absolute path


class BundleContents:
    """The user's files that go into a bundle. Raises ScriptError, with every problem at once."""

    def __init__(
        self, config: Config, scripts: list[LoadedScript], include: Iterable[Path], exclude: Iterable[Path]
    ) -> None:
        self._excluded = [*map(_absolute, exclude)]
        self._secrets = SecretDetector(config, scripts)
        self.left_out: list[Path] = []  # what was skipped in the included folders
        named = [reference for script in scripts for reference in self._references(script)]
        self._secrets.note_uses(named)
        sourced = {each.paths[0] for each in named if self._is_followed(each)}
        # The load knows a link by its target, but the script will look where the link was.
        targets = {file.resolve() for file in sourced}
        loaded = {_absolute(file) for script in scripts for file in script.spec.files} - targets
        added = {file for path in include for file in self._files_under(_absolute(path))}
        entry_scripts = {_absolute(script.path) for script in config.scripts if config.file}
        files = {*config.paths, *entry_scripts, *(file for file in loaded | sourced | added if not self.excludes(file))}
        self.files = {file: text.read_bytes(file, "this file") for file in sorted(files) if not file.is_dir()}
        self.root = Path(os.path.commonpath([file.parent for file in files]))
        if diagnostics := [*self._forbidden_files(), *self._missing_files(named)]:
            raise ScriptError(*dict.fromkeys(diagnostics))

    def excludes(self, path: Path) -> bool:
        return any(path.is_relative_to(each) or path.is_relative_to(each.resolve()) for each in self._excluded)

    def _is_followed(self, reference: FileReference) -> bool:
        """Return whether the reference sources one of the script's own files, which is then bundled too."""
        file = reference.paths[0]
        is_own = reference.is_sourced and reference.is_exact and not reference.is_absolute
        return is_own and file.is_file() and not self.excludes(file)

    def _references(self, script: LoadedScript) -> Iterator[FileReference]:
        yield from _required_files(script)
        files = [file for file in script.sources if file == script.path or not self.excludes(file)]
        for file in files:  # the list grows during the loop
            code = text.decode(script.content) if file == script.path else text.read_text(file, "the sourced file")
            for reference in _references_in(file, code, script):
                yield reference._replace(where=script.spec.locate(reference.where))
                if self._is_followed(reference) and reference.paths[0].resolve() not in map(Path.resolve, files):
                    files.append(reference.paths[0])

    def _files_under(self, path: Path) -> Iterator[Path]:
        if path.is_file():
            yield path
            return
        try:
            children = sorted(path.iterdir())
        except OSError as error:
            fix = "Give --include a plain file or a folder that you may read."
            raise ScriptError(Diagnostic(Location(path), f"cannot include this: {error.strerror}", fix)) from None
        for child in (child for child in children if not self.excludes(child)):
            is_plain = not child.is_symlink() and (child.is_file() or child.is_dir())
            if is_plain and not (_JUNK_FILE.fullmatch(child.name) or self._secrets.is_secret_file(child)):
                yield from self._files_under(child)
            else:
                self.left_out.append(child)

    def _forbidden_files(self) -> Iterator[Diagnostic]:
        for file, content in self.files.items():
            if cause := self._secrets.describe_secret(file, content):
                yield Diagnostic(Location(file), f"{cause}, and a bundle holds no secret", _SECRET_FIX)
            if not str(file.relative_to(self.root)).isprintable():
                cause = "this name is not printable UTF-8"
                yield Diagnostic(Location(Path(ascii(str(file)))), cause, "Rename it, or --exclude it.")

    def _missing_files(self, named: list[FileReference]) -> Iterator[Diagnostic]:
        present = {path for file in self.files for path in (file, *file.parents)}
        for reference in named:
            paths = [path for path in reference.paths if path.suffix != ".log" and not self.excludes(path)]
            absent = [path for path in paths if path not in present]
            if secret := next((path for path in absent if path.is_file() and self._secrets.is_secret_file(path)), None):
                cause = f"the script uses {os.path.relpath(secret)}, and a bundle holds no secret"
                yield Diagnostic(reference.where, cause, _SECRET_FIX)
            elif paths and reference.is_absolute:
                yield Diagnostic(reference.where, f"{paths[0]} is a path of this machine", MOVE_FIX)
            elif absent and (reference.is_sourced or absent == paths):
                shown = os.path.relpath(os.path.commonpath(absent))
                fix = f"Add it with --include {shlex.quote(shown)}. If the server runs without it, --exclude it."
                yield Diagnostic(reference.where, f"the script uses {shown}, which would not be in the bundle", fix)


class SecretDetector:
    """Recognises a file that holds a secret, by its name or its content."""

    def __init__(self, config: Config, scripts: list[LoadedScript]) -> None:
        declared = [env for script in scripts for env in script.spec.env if env.secret]
        tagged = {env.name for env in declared}
        self._with_a_default = {env.where.file: env.name for env in declared if env.default}
        self._names = re.compile("|".join([_SECRET_VARIABLE, *tagged]))
        # Only `serve` takes --token-file and the like, so the settings do not have them all.
        ours = {**(read_env_file(config.settings.env_file) if config.settings.env_file else {}), **os.environ}
        named = [each for name in FILES for each in (getattr(config.settings, name), ours.get(variable(name)))]
        self._server_files = {Path(each).resolve() for each in named if each}
        self._values = {value.encode(errors="replace"): name for name, value in self._known_values(scripts, ours)}
        self._assignment = _assignment_pattern(tagged)
        self._in_commands = {name for env in declared for name in re.findall(r"[\w.@+-]+", env.command or "")}
        self._used_as_secrets: set[Path] = set()

    def note_uses(self, references: Iterable[FileReference]) -> None:
        """Note the files that the code names where it sets a secret or passes on a credential."""
        use = rf"\b(?:{self._names.pattern})(?i:_FILE|_PATH)?(?:=| +<)|{_USES_A_CREDENTIAL}"
        lines_of = cache(lambda file: text.read_text(file, "the script").split("\n"))
        for each in (each for each in references if each.where.line):  # a translation's own lines have none
            if not each.is_sourced and re.search(use, lines_of(each.where.file)[each.where.line - 1]):
                self._used_as_secrets.update(path.resolve() for path in each.paths)

    def _known_values(self, scripts: list[LoadedScript], ours: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        yield from (
            (name, ours[name]) for name in map(variable, SECRETS) if len(ours.get(name, "")) >= _MIN_SECRET_LENGTH
        )
        for script in scripts:
            defaults = [(env.name, env.default or "") for env in script.spec.env]
            for name, value in (
                *script.environment.items(),
                *script.withheld.items(),
                *script.manifest.variables.items(),
                *defaults,
            ):
                if len(value) >= _MIN_SECRET_LENGTH and self._names.fullmatch(name):
                    yield name, value

    def is_secret_file(self, file: Path) -> bool:
        real = file.resolve()
        is_a_store = database.is_a_store(real) or database.is_a_store(real.parent)
        return (
            is_a_store
            or real in self._server_files
            or (
                (real in self._used_as_secrets or file.name in self._in_commands)
                and real.is_file()
                and _is_one_word(real)
            )
            or any(_SECRET_FILE_NAME.fullmatch(each.name) for each in (file, real))
        )

    def describe_secret(self, file: Path, content: bytes) -> str | None:
        """Say what kind of secret the file holds, if any, and never its value."""
        if self.is_secret_file(file):
            return "this is the kind of file that holds secrets"
        if what := next((what for what, form in _SECRET_PATTERNS.items() if re.search(form, content)), None):
            return f"this file holds {what}"
        held = (name for value, name in self._values.items() if value in content)
        if name := next(held, self._with_a_default.get(file.resolve())):
            return f"this file holds the value of the secret {name}"
        if found := self._assignment.search(content):
            return f"this file holds the value of the secret {(found[1] or found[2]).decode()}"
        return None


def _is_one_word(file: Path) -> bool:
    """Return whether a file could be a bare token, and so is no program or request body on the same line as one."""
    with suppress(OSError), file.open("rb") as opened:
        return bool(re.fullmatch(rb"\s*[^\s{\[]\S*\s*", opened.read(65536)))
    return False


def _assignment_pattern(tagged: set[str]) -> re.Pattern[bytes]:
    """Return a pattern for an assignment of a secret. Unless the name is tagged, the value must look like one too."""
    start = r"""(?m)(?:^[ \t]*|[{,] +|\{(?=")|; *)(?:(?:export|readonly|local|declare(?: -\w+)?) )?["']?"""
    of_tagged = rf"""({"|".join(tagged) or "(?!)"}) ?= ?["']?[\w+-]"""
    of_others = rf"""({_SECRET_VARIABLE})["']? ?(?:= ?|: )["']?(?=[A-Za-z_+/-]*\d)[\w+/-]{{{_MIN_SECRET_LENGTH}}}"""
    return re.compile(f"{start}(?:{of_tagged}|{of_others})".encode())


def _references_in(file: Path, code: str, script: LoadedScript) -> Iterator[FileReference]:
    """Yield the files that the code names. A load does not show those that only a tool reads."""
    home = script.path.parent
    folders = _own_folders(script, home)
    for node in syntax.find(syntax.parse(code), "word", "string", "raw_string", "concatenation"):
        if not node.parent or node.parent.type == "concatenation" or _is_written_to(node):
            continue
        word, is_sourced = re.sub("[\"']", "", syntax.text_of(node)), _is_sourced(node)
        if found := _SCRIPT_FOLDER.match(word):
            start, rest = str(file.parent if "BASH_SOURCE" in found[0] else home), word[found.end() :]
        elif (found := _VARIABLE.match(word)) and (found[1] or found[2]) in folders:
            start, rest = folders[found[1] or found[2]], word[found.end() :]
        elif word.startswith(f"{home}/") or (is_sourced and re.match(rf"/|{_HOME}", word)):
            start, rest = "", os.path.expanduser(re.sub(f"^{_HOME}", "~/", word))
        elif found and is_sourced and word.endswith((".sh", ".bash")):  # a local variable, most likely for its folder
            start, rest = str(file.parent), word[found.end() :]
        elif re.match(r"[\w.]", word) and (is_sourced or re.search(r"[./]\w|\w/", word)):
            start, rest = f"{script.cwd}/", word
        else:
            continue
        pattern = glob.escape(start) + "*".join(map(glob.escape, _WILDCARD.split(rest)))
        if "\0" not in pattern and (paths := sorted(Path(os.path.abspath(path)) for path in glob.glob(pattern))):
            yield FileReference(
                Location(file, syntax.line_of(node)), paths, is_sourced, not _WILDCARD.search(rest), not start
            )


def _required_files(script: LoadedScript) -> Iterator[FileReference]:
    for name, where in {each for tool in script.spec.entries for each in script.spec.requires_of(tool)}:
        if "/" in name and not os.path.isabs(name) and os.path.exists(script.cwd / name):
            yield FileReference(where, [Path(os.path.abspath(script.cwd / name))])


def _own_folders(script: LoadedScript, home: Path) -> Mapping[str, str]:
    """Return the globals that hold the script's folder, something in it, or a folder above it."""
    settings = {env.name for env in script.spec.env}
    return {"MCP_SCRIPT_DIR": str(home)} | {
        name: value
        for name, value in script.manifest.variables.items()
        if os.path.isabs(value) and script.environment.get(name) != value and name not in settings
        if Path(value).is_relative_to(home) or (home.is_relative_to(value) and not Path.home().is_relative_to(value))
    }


def _is_sourced(word: Node) -> bool:
    command = word.parent
    return bool(command and syntax.name_of(command) in ("source", ".") and syntax.arguments_of(command)[:1] == [word])


def _is_written_to(word: Node) -> bool:
    return bool(
        word.parent and word.parent.type == "file_redirect" and re.match(r"[\d&]*>", syntax.text_of(word.parent))
    )


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
