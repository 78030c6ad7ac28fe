"""Sets up one script's sandbox, from its declared policy to the command that starts its shell, and explains denials."""

import marshal
import os
import re
import shutil
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, reduce
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ParseError, SandboxWidened, ScriptError
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.sandbox import kernel, launcher, paths, policy
from mcpsh.sandbox.paths import Resolver, open_plainly
from mcpsh.sandbox.policy import Policy, covers, outermost, real, word
from mcpsh.schema import params
from mcpsh.script import reader
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ScriptSpec
from mcpsh.script.tags import Tag
from mcpsh.shell import RUNTIME_FILES

_load_nono = cache(launcher.load_nono)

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
    """The sandbox of one shell. The constructor raises ScriptError if the policy cannot be enforced."""

    def __init__(
        self,
        tags: Sequence[Tag],
        source: SourceFile,
        script: ScriptConfig,
        config: Config,
        inherited: Mapping[str, str],
        bash: str,
    ) -> None:
        settings = list(reader.settings_anywhere(source))
        variables = {**inherited, **{env.name: inherited.get(env.name) or env.default or "" for env in settings}}
        self.environment = paths.kept_environment(inherited, [*script.env, *(env.name for env in settings)])
        self._withheld = {name for name, value in inherited.items() if value} - self.environment.keys()
        self._cwd = config.cwd
        self._declaration = tags, source, script, config, dict(inherited), bash
        self._proxy: _Proxy | None = None
        self._folder: list[Path] = []  # the shell's private folder, once it has one
        from_operator = [words for words in (config.settings.sandbox, script.sandbox) if words is not None]
        # What the sandbox was declared as. A stored job runs only under the same terms.
        self.terms = repr(([tag.line for tag in tags], from_operator, config.settings.read_only))
        declared = _declared_policies(tags, script, config, variables)
        with _errors_at(tags[0].where if tags else Location(source.path)):
            resolve = Resolver()
            allowed = reduce(Policy.within, (each.resolved(resolve) for each in declared))
            kernel.check_kernel(allowed)
            self._nono = kernel.find_nono()
            files = list(paths.protected_files(config, [Path(bash), self._nono.parents[1]]))
            own = [_own_folder(source.path, files), *_roots(source, variables, config.cwd)]
            programs = paths.ProgramFinder(variables, config.cwd, allowed.write, resolve)
            names = [bash, *(program.name for program in reader.programs_anywhere(source))]
            needed = [path for name in names for path in programs.needs(name)]
            usual = [*paths.system_paths(), *map(Path, RUNTIME_FILES), *needed]
            write = () if config.settings.read_only else allowed.write
            self.policy = allowed._replace(
                read=outermost([*allowed.read, *allowed.write, *_existing(own, resolve)]), write=write
            )
            self._readable = outermost([*self.policy.read, *_existing(usual, resolve)])
            if link := resolve.link_under(allowed.write):  # the script could redirect its next sandbox
                cause = f"a grant of the sandbox goes through the link {link}, which the script can change"
                raise ParseError(cause, "Check who made that link. Grant its target by its own path.")
            paths.check_grants(self._readable, write, files)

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
        if words := [*added.words(), *(f"@env {name}" for name in sorted(self._withheld & new.environment.keys()))]:
            cause = f"{path}: the edit adds {text.shorten(' '.join(words), 500)}, and a reload never widens a sandbox"
            raise SandboxWidened(cause, fix)

    def _grants(self) -> Policy:
        """Return the policy with every path that can be read, those of programs included."""
        return self.policy._replace(read=self._readable)

    def _declared_again(self, path: Path) -> "Sandbox":
        """Return the sandbox that this one's script would get now, if its text were at `path`."""
        tags, source, script, config, inherited, bash = self._declaration
        moved = SourceFile(path, "\n".join(source.lines))
        return Sandbox(tags, moved, script, config, inherited | {"MCP_SCRIPT_DIR": str(path.parent)}, bash)

    def wrap(
        self, command: list[str], environment: Mapping[str, str], folder: str
    ) -> tuple[list[str], Mapping[str, str]]:
        """Return the command and environment of a launcher that runs `command` in the sandbox. This blocks."""
        allowed, own = self.policy, Resolver()(Path(folder))
        self._folder = [own]
        environment, ports = {**environment, "TMPDIR": folder}, list(allowed.ports)
        if allowed.hosts and not allowed.any_network:
            self._proxy = _Proxy(self._nono, allowed.hosts)
            environment |= self._proxy.environment
            ports.append(self._proxy.port)
        launch = launcher.LauncherConfig(
            nono=str(self._nono),
            environment=environment,
            folder=str(own),
            read=[str(path) for path in self._readable if not covers(allowed.write, path)],
            write=[str(path) for path in (*allowed.write, *_existing(paths.DEVICES), own)],
            ports=None if allowed.any_network else ports,
            unix=allowed.unix,
            signals=allowed.signals,
            seatbelt=[],
        )
        if kernel.is_macos():
            cwd = Resolver()(self._cwd)
            listed = None if cwd == own.parent else cwd  # listing that one would show other scripts' folders
            proxy_port = self._proxy.port if self._proxy else None
            launch.seatbelt += kernel.seatbelt_rules(allowed, proxy_port, [*allowed.write, own], listed)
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
        return covers([*self._readable, *self._folder], path)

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


class _Proxy:
    """The proxy through which a script reaches its allowed hosts. It runs in the server, and starting it blocks."""

    def __init__(self, nono_file: Path, hosts: Iterable[str]) -> None:
        nono = _load_nono(str(nono_file))
        try:
            self._handle = nono.start_proxy(nono.ProxyConfig(allowed_hosts=sorted(hosts)))
        except RuntimeError as error:
            raise OSError(f"the sandbox's proxy did not start: {error}") from None
        self.port: int = self._handle.port
        # Leave out NO_PROXY, since even loopback can be reached only through the proxy.
        self.environment: dict[str, str] = {
            name: value for name, value in self._handle.env_vars().items() if "NO_PROXY" not in name.upper()
        }
        self._refused: deque[tuple[int, str]] = deque(maxlen=100)

    def refused_since(self, seconds: float) -> list[str]:
        for event in self._handle.drain_audit_events():
            if event["denial_category"] == "host_denied":
                self._refused.append((event["timestamp_unix_ms"], event["target"]))
        return [host for at, host in self._refused if at >= int(seconds * 1000)]

    def close(self) -> None:
        self._handle.shutdown()


@contextmanager
def _errors_at(where: Location) -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        raise ScriptError(error.at(where)) from None


def _declared_policies(
    tags: Sequence[Tag], script: ScriptConfig, config: Config, variables: Mapping[str, str]
) -> list[Policy]:
    """Return the script's policy and the operator's. The script's @env defaults do not apply to the operator's."""
    from_tags, from_operator = [], []
    for tag in tags:
        with _errors_at(tag.where):
            from_tags.append(policy.parse(tag.text, variables, config.cwd, config.is_checking))
    given = {**config.environment_of(script), "MCP_SCRIPT_DIR": variables["MCP_SCRIPT_DIR"]}
    for words in (config.settings.sandbox, script.sandbox):
        if words is not None:
            with _errors_at(Location(config.file or script.path)):
                from_operator.append(policy.parse(words, given, config.cwd, config.is_checking))
    return [reduce(Policy.union, from_tags), *from_operator] if from_tags else from_operator


def _existing(paths: Iterable[Path], resolve: Callable[[Path], Path] = real) -> list[Path]:
    return [resolve(path) for path in paths if os.path.exists(path)]


def _own_folder(script: Path, files: Iterable[paths.ProtectedPath]) -> Path:
    """Return the script's folder, or only the script if that folder covers the home or the temporary folder."""
    shared = [Path.home(), *(file.path for file in files if file.is_secret and not file.is_recursive)]
    return script if any(covers([script.parent], real(folder)) for folder in shared) else script.parent


def _roots(source: SourceFile, variables: Mapping[str, str], cwd: Path) -> Iterator[Path]:
    """Yield the `root=` folder of each path parameter."""
    for tag in (tag for block in source.blocks for tag in block.tags if tag.name == "param"):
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
