"""Sets up one script's sandbox, from its declared policy to the command that starts its shell, and explains denials."""

import copy
import marshal
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, reduce
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ParseError, SandboxWidened, ScriptError
from mcpsh.sandbox import kernel, launcher, paths, policy
from mcpsh.sandbox.paths import Resolver, open_plainly
from mcpsh.sandbox.policy import Policy, covers, outermost, real, word
from mcpsh.sandbox.proxy import Proxy
from mcpsh.schema import params
from mcpsh.script import reader
from mcpsh.script.guards import Declaration
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import Env, Injection, ScriptSpec
from mcpsh.script.state import StateFolder
from mcpsh.script.tags import PARAM_TAGS, Tag
from mcpsh.shell import RUNTIME_FILES

# What programs print when the sandbox denies them something
_FILE_DENIED = re.compile(r"permission denied|unable to open database", re.IGNORECASE)
_WRITING = re.compile(r"\b(?:creat|touch|writ|truncat)", re.IGNORECASE)
_REMOVING = re.compile(r"\b(?:remove|move|rename|unlink)\b")
_QUOTED = re.compile("(?<!\\w)['\"\u2018`]([^'\"\u2019]+)['\"\u2019]")
_DENIED_PATH = re.compile(r"(?:^|: )((?:(?!: ).)+?)(?:: Cannot \w+)?(?:: | \()Permission denied")
_ONLY_READS = re.compile(r"(?:cat|diff|du|find|grep|head|jq|ls|tail|wc): ")
_HOST = re.compile(r"(?:not resolve host|unable to resolve host address|EAI_AGAIN):? \W?([\w.-]+)")
_PORT = re.compile(r"(?:[Ff]ailed to connect to \S+ port |/dev/tcp/[^/\s]+/|connect E(?:PERM|ACCES) \S+:)(\d{1,5})\b")
_SOCKET = re.compile(r"socket.*(?:not permitted|Permission denied)|Temporary failure in name resolution")
_BASIC_VARIABLES = ("HOME", "PATH", "PWD", "MCP_SCRIPT_DIR")
_MAX_LINES, _MAX_LINE_LENGTH = 40, 1000


class Sandbox:
    """The sandbox of a script, or of one of its functions. The constructor raises ScriptError if it cannot be enforced.

    A function's `own_tags` add to the header's, whose grants to write count only for reading if it `is_read_only`.
    """

    def __init__(self, declared: Declaration, own_tags: Sequence[Tag] = (), is_read_only: bool = False) -> None:
        tags, source, script, config, inherited, bash = declared
        settings = list(reader.settings_anywhere(source))
        variables = {**inherited, **{env.name: inherited.get(env.name) or env.default or "" for env in settings}}
        grants = (tag.text for block in source.blocks for tag in block.tags if tag.name == "sandbox")
        in_grants = re.findall(r"=\W?\$\{?(\w+)", " ".join(grants))  # or "$DATA/x" would be /x beside write=$DATA
        self.environment = paths.kept_environment(inherited, [*script.env, *in_grants, *(env.name for env in settings)])
        self.injections: tuple[Injection, ...] = ()
        self.state: StateFolder | None = None  # that of its shell's caller, which it may write whatever its policy
        self._withheld = {name for name, value in inherited.items() if value} - self.environment.keys()
        # What these keys allow lies outside the policy, so a reload may not change them.
        self._commands = {(env.name, env.command) for env in settings if env.command}
        self._routes = {env.name: env.routes for env in settings}
        self._cwd = config.cwd
        self._declared, self._of_function = declared, (own_tags, is_read_only)
        self._proxy: Proxy | None = None
        self._folder: list[Path] = []  # the shell's private folder and its state folder, once it has started
        # What the sandbox was declared as. A stored job runs only under the same terms.
        self.terms = repr(([tag.line for tag in tags], declared.operator_policies, config.settings.read_only))
        self._where = next((tag.where for tag in (*own_tags, *tags)), Location(source.path))
        policies = _declared_policies(declared, own_tags, is_read_only, variables)
        with _errors_at(self._where):
            resolve = self._resolve = Resolver()
            allowed = reduce(Policy.within, (each.resolved(resolve) for each in policies))
            kernel.check_kernel(allowed)
            self._nono = kernel.find_nono()
            files = list(paths.protected_files(config, [Path(bash), self._nono.parents[1]]))
            programs = paths.ProgramFinder(variables, config.cwd, allowed.write, resolve)
            names = [bash, *(program.name for program in reader.programs_anywhere(source))]
            needed = [*map(Path, RUNTIME_FILES), *(path for name in names for path in programs.needs(name))]
            granted = [*allowed.read, *allowed.write, *_existing(_roots(source, variables, config.cwd), resolve)]
            write = () if config.settings.read_only else allowed.write
            self._own = resolve(_own_folder(source.path, files))
            self._server_files = [real(file) for file in (config.file, config.settings.env_file) if file]
            self.policy = allowed._replace(read=outermost([*granted, self._own]), write=write)
            needed += [] if source.path.is_dir() else [source.path]
            self._whole = outermost([*granted, *_existing(needed, resolve)])  # with nothing hidden
            self._readable = outermost([*self._whole, self._own, *_existing(paths.system_paths(), resolve)])
            self.check_links(allowed.write)
            paths.check_grants(self._whole, write, files)
            paths.check_grants(self._readable, (), [file for file in files if not self._is_hidden(real(file.path))])
        self._first_entries = _visible_entries(self._own) if not covers(self._whole, self._own) else None

    def new_entries(self) -> frozenset[tuple[str, int]]:
        """Return what was added or replaced in the script's folder since the load. Only a new shell can read that."""
        return frozenset() if self._first_entries is None else _visible_entries(self._own) - self._first_entries

    def check_links(self, writable: Iterable[Path]) -> None:
        """Raise ScriptError if a call that may write these folders could redirect this sandbox's next grants."""
        if link := self._resolve.link_under(writable):
            cause = f"a grant of the sandbox goes through the link {link}, which the script can change"
            raise ScriptError(
                Diagnostic(self._where, cause, "Check who made that link. Grant its target by its own path.")
            )

    def injections_for(self, settings: Iterable[Env], values: Mapping[str, str]) -> tuple[Injection, ...]:
        """Return what a proxy is to add to requests, for those `to=` settings whose hosts this sandbox grants."""
        routes = ((route, values[env.name]) for env in settings if values.get(env.name) for route in env.routes)
        return tuple(each for each in routes if self.policy.allows_host(each[0].host))

    def for_a_shell(self, injections: tuple[Injection, ...], state: StateFolder | None) -> "Sandbox":
        """Return a copy that can confine another shell. Its paths stay as they were resolved at the load."""
        other = copy.copy(self)
        other.injections, other.state, other._proxy, other._folder = injections, state, None, []
        return other

    def __str__(self) -> str:
        return " ".join(self.policy.words())

    def check_successor(self, new: "Sandbox | None", path: Path) -> None:
        """Raise SandboxWidened if `new`, the sandbox of a reload from `path`, allows more than this one."""
        fix = "Undo that edit, or restart the server to allow it."
        if not new:
            raise SandboxWidened(f"{path}: its @sandbox is gone, and a reload never widens a sandbox", fix)
        added = new._grants().beyond(self._grants())
        if added.read or added.write:
            # A path is not new if the old declaration leads to it now, as when a link points to the next release.
            with suppress(ScriptError):
                added = added.beyond(self._declared_again(path)._grants())
        hidden = [*self._server_files, self._own / ".any"]
        uncovered = [
            each
            for each in new._whole
            if self._is_hidden(each) or any(covers([each], path) and self._is_hidden(path) for path in hidden)
        ]
        added = added._replace(read=outermost([*added.read, *uncovered]))
        settings = self._withheld & new.environment.keys() | {name for name, _ in new._commands - self._commands}
        settings |= {name for name, routes in new._routes.items() if routes != self._routes.get(name, ())}
        if words := [*added.words(), *(f"@env {name}" for name in sorted(settings))]:
            cause = f"{path}: the edit adds {text.shorten(' '.join(words), 500)}, and a reload never widens a sandbox"
            raise SandboxWidened(cause, fix)

    def _grants(self) -> Policy:
        """Return the policy with every path that can be read, those of programs included."""
        return self.policy._replace(read=self._readable)

    def _declared_again(self, path: Path) -> "Sandbox":
        """Return the sandbox that this one's script would get now, if its text were at `path`."""
        moved = SourceFile(path, "\n".join(self._declared.source.lines))
        environment = {**self._declared.environment, "MCP_SCRIPT_DIR": str(path.parent)}
        return Sandbox(self._declared._replace(source=moved, environment=environment), *self._of_function)

    def _is_hidden(self, path: Path) -> bool:
        """Return whether a path is the server's config or env file, or hidden in the script's folder, with no grant."""
        is_dotted = covers([self._own], path) and path != self._own and path.parts[len(self._own.parts)][0] == "."
        return (is_dotted or path in self._server_files) and not covers(self._whole, path)

    def _visible_parts(self, path: Path) -> Iterator[Path]:
        """Yield a readable path, or the rest of it if part is hidden. The kernel can only grant, and never except."""
        if covers(self._whole, path) or not any(covers([path], each) for each in (self._own, *self._server_files)):
            yield from [] if self._is_hidden(path) else [path]
        elif path.is_dir():
            for child in (Path(entry) for entry in os.scandir(path) if not entry.is_symlink()):
                yield from self._visible_parts(child)

    def wrap(
        self, command: list[str], environment: Mapping[str, str], folder: str
    ) -> tuple[list[str], Mapping[str, str]]:
        """Return the command and environment of a launcher that runs `command` in the sandbox. This blocks."""
        allowed, own = self.policy, Resolver()(Path(folder))
        self._folder = [own, self.state.path] if self.state else [own]
        environment, ports = {**environment, "TMPDIR": folder}, list(allowed.ports)
        visible = outermost([*self._whole, *(part for path in self._readable for part in self._visible_parts(path))])
        readable = visible if kernel.is_macos() else self._readable
        if self.injections or (allowed.hosts and not allowed.any_network):
            self._proxy = Proxy(self._nono, allowed, self.injections, folder)
            environment |= self._proxy.environment
            ports.append(self._proxy.port)
        launch = launcher.LauncherConfig(
            nono=str(self._nono),
            environment=environment,
            folder=str(own),
            read=[str(path) for path in readable if not covers(allowed.write, path)],
            visible=None if visible == readable else list(map(str, visible)),
            write=[str(path) for path in (*allowed.write, *_existing(paths.DEVICES), *self._folder)],
            ports=None if allowed.any_network else ports,
            unix=allowed.unix,
            signals=allowed.signals,
            seatbelt=[],
        )
        if kernel.is_macos():
            cwd = Resolver()(self._cwd)
            listed = {cwd, self._own} - {own.parent}  # getcwd opens the first. That one has other scripts' folders
            proxy_port = self._proxy.port if self._proxy else None
            launch.seatbelt += kernel.seatbelt_rules(
                allowed, proxy_port, [*allowed.write, *self._folder], sorted(listed)
            )
            launch.environment["xcrun_db"] = f"{folder}/xcrun_db"  # the cache of Apple's git and python3
        else:
            launch.seccomp = kernel.seccomp_filter(allowed.unix, bool(launch.ports))
        # Pass it in a file: a command line is public, and a variable such as LD_PRELOAD would act before the sandbox.
        Path(folder, "sandbox").write_bytes(marshal.dumps(vars(launch)))
        launcher_env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        python = [sys.executable, "-I", "-S", "-X", "utf8"]
        return [*python, launcher.__file__, f"{folder}/sandbox", *command], launcher_env

    def close(self) -> None:
        if self._proxy:
            self._proxy.close()

    def may_read(self, path: Path) -> bool:
        return covers([*self._readable, *self._folder], path) and not self._is_hidden(path)

    def read(self, path: Path) -> bytes:
        """Read a file that the script names, or raise OSError if the script could not read it itself."""
        target = Resolver()(path)
        is_plain = stat.S_ISREG(target.stat().st_mode) and not covers([Path("/proc")], target)
        if not (is_plain and self.may_read(target)):
            raise PermissionError(0, "it is no plain file that the sandbox lets the script read")
        with open_plainly(target) as file:
            return file.read()

    def check_settings(self, spec: ScriptSpec) -> None:
        """Refuse a sourced file's @env whose value was withheld, or its default would silently apply instead."""
        for env in spec.env:
            if env.name in self._withheld:
                cause = f"the sandbox keeps {env.name} from the script, as only a sourced file declares it"
                raise ScriptError(Diagnostic(env.where, cause, "Move this @env to the header of the entry script."))

    def refused_hosts(self, since: float) -> list[str]:
        return self._proxy.refused_since(since) if self._proxy else []

    def explain_load(self, diagnostic: Diagnostic) -> Diagnostic:
        """Reword a load error if the sandbox seems to have caused it."""
        if failed := re.search(f"{launcher.FAILED}.*", diagnostic.cause):
            fix = "Try again. If it stays so, serve the script on a system that docs/sandbox.md lists as tested."
            return Diagnostic(diagnostic.where, failed[0], fix)
        why = self.explain(diagnostic.cause.replace("cannot source", "source:"), self._cwd, self.refused_hosts(0))
        return diagnostic._replace(fix=f"It seems that {why}") if why else diagnostic

    def explain(self, output: str, cwd: Path, hosts: Iterable[str]) -> str | None:
        """Return a hint for a failure with this output, or None if the sandbox seems not to have caused it."""
        keys = [f"net={text.shorten(host, 255)}" for host in hosts]
        allowed = self.policy._replace(write=(*self.policy.write, *self._folder))
        keys += _suggest_grants(output, allowed, cwd, self.may_read, self.environment)
        return f"the sandbox would allow this with {' '.join(list(dict.fromkeys(keys))[:5])}" if keys else None


@contextmanager
def _errors_at(where: Location) -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        raise ScriptError(error.at(where)) from None


def _declared_policies(
    declared: Declaration, own_tags: Sequence[Tag], is_read_only: bool, variables: Mapping[str, str]
) -> list[Policy]:
    """Return the script's policy and the operator's. The script's @env defaults do not apply to the operator's."""
    script, config = declared.script, declared.config

    def parse(words: str, where: Location, variables: Mapping[str, str], only_reads: bool) -> Policy:
        with _errors_at(where):
            parsed = policy.parse(words, variables, config.cwd, config.is_checking)
        return parsed.read_only() if only_reads else parsed

    from_tags = [parse(tag.text, tag.where, variables, is_read_only) for tag in declared.tags]
    from_tags += [parse(tag.text, tag.where, variables, False) for tag in own_tags]
    given = {**config.environment_of(script), "MCP_SCRIPT_DIR": variables["MCP_SCRIPT_DIR"]}
    where, only_reads = Location(config.file or script.path), is_read_only and not from_tags
    from_operator = [parse(words, where, given, only_reads) for words in declared.operator_policies]
    return [reduce(Policy.union, from_tags), *from_operator] if from_tags else from_operator


def _visible_entries(folder: Path) -> frozenset[tuple[str, int]]:
    try:
        return _entries_at(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return frozenset()


@lru_cache(64)
def _entries_at(folder: Path, _changed_at: int) -> frozenset[tuple[str, int]]:
    return frozenset((entry.name, entry.inode()) for entry in os.scandir(folder) if entry.name[0] != ".")


def _existing(paths: Iterable[Path], resolve: Callable[[Path], Path] = real) -> list[Path]:
    return [resolve(path) for path in paths if os.path.exists(path)]


def _own_folder(script: Path, files: Iterable[paths.ProtectedPath]) -> Path:
    """Return the script's folder, or only the script if that folder covers the home or the temporary folder."""
    shared = [Path.home(), *(file.path for file in files if file.is_secret and not file.is_recursive)]
    is_alone = script.is_dir() or any(covers([script.parent], real(folder)) for folder in shared)
    return script if is_alone else script.parent


def _roots(source: SourceFile, variables: Mapping[str, str], cwd: Path) -> Iterator[Path]:
    """Yield the `root=` folder of each path parameter."""
    for tag in (tag for block in source.blocks for tag in block.tags if tag.name in PARAM_TAGS):
        with suppress(ParseError):  # a wrong tag is reported by the load, and a missing setting by the call
            if root := params.parse(tag.text).root:
                yield cwd / os.path.expanduser(policy.expand(root, variables))


def _suggest_grants(
    output: str, policy: Policy, cwd: Path, may_read: Callable[[Path], bool], environment: Mapping[str, str]
) -> Iterator[str]:
    """Guess from a program's output which grants it lacked, as the kernel does not say. Skip those that it has."""
    if kernel.is_macos():  # Seatbelt's error is EPERM, where Landlock's is EACCES
        output = output.replace("Operation not permitted", "Permission denied")
    for line in (line[:_MAX_LINE_LENGTH] for line in output.replace("\0", "").split("\n")[-_MAX_LINES:]):
        if host := _HOST.search(line):
            yield from [] if policy.allows_host(host[1]) else [f"net={host[1]}"]
        elif port := _PORT.search(line):
            yield from [] if policy.allows_port(int(port[1])) else [f"net=:{port[1]}"]
        elif _SOCKET.search(line):
            missing = ["net=HOST, net=:PORT or net=*"] * (not policy.any_network) + ["unix"] * (not policy.unix)
            yield from [" or ".join(missing)] if missing else []
        elif "not a git repository" in line:
            yield from (word("read", each) for each in _repositories(cwd, environment) if not may_read(each / ".git"))
        elif _FILE_DENIED.search(line):
            for file in _files_in(line, cwd):
                is_program = shutil.which(file.name, path=environment.get("PATH")) == str(file)
                if is_program and not may_read(real(file)):
                    yield f"@requires {file.name}"
                else:
                    yield from _suggest_for_file(real(file), line, policy, may_read)


def _repositories(cwd: Path, environment: Mapping[str, str]) -> list[Path]:
    """Guess which repositories git could not read: those that a variable names, or else the working directory."""
    named = [cwd / value for name, value in environment.items() if value and name not in _BASIC_VARIABLES]
    folders = list(filter(os.path.isdir, named)) or [cwd]
    return [real(folder) for folder in folders if os.path.exists(folder / ".git")]


def _files_in(line: str, cwd: Path) -> list[Path]:
    if quoted := _QUOTED.findall(line):
        return [cwd / name for name in (quoted if "cannot move" in line else quoted[-1:])]
    if not (found := _DENIED_PATH.search(line)):
        return []
    words = found[1].split(" ")  # the first few may be the program's own, as in "cannot mkdir a/b"
    endings = [" ".join(words[start:]) for start in range(len(words))]
    existing = (each for each in endings if os.path.lexists(cwd / (os.path.dirname(each) or each)))
    return [cwd / next(existing, words[-1])]


def _suggest_for_file(path: Path, line: str, policy: Policy, may_read: Callable[[Path], bool]) -> Iterator[str]:
    if covers([*policy.write, Path("/proc")], path):
        return
    if not os.path.exists(path) and _ONLY_READS.match(line):
        yield "read= for the folder that the tool changed to"
    elif not os.path.exists(path) or _REMOVING.search(line):
        if path.parent in (real(Path("/tmp")), real(Path(tempfile.gettempdir()))):  # no grant may cover that
            yield '"$TMPDIR" in place of the temporary folder'
        elif os.access(path.parent, os.W_OK):
            yield word("write", path.parent)
    elif not (_WRITING.search(line) or may_read(path)):
        if os.access(path, os.R_OK):
            yield word("read", path)
    elif os.access(path, os.W_OK):
        yield word("write", path)
