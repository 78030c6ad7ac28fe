"""Works out which paths a sandbox must allow for programs to run, and which it must never allow."""

import ctypes
import os
import re
import shutil
import stat
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mcpsh.base.errors import ParseError
from mcpsh.config import kinds
from mcpsh.config.resolving import Config, read_env_file
from mcpsh.config.settings import OPTIONS, SECRETS, flag, variable
from mcpsh.sandbox import kernel
from mcpsh.sandbox.policy import covers, real
from mcpsh.script import legacy

_MAX_LINKS = 40
_PATH_MAX = 4096
_DIRECTORY_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW

DEVICES = [Path("/dev", name) for name in ("null", "zero", "full")]  # these are writable too
_SYSTEM_PATHS = """
    /usr /bin /sbin /lib /lib32 /lib64 /nix/store /proc /dev/random /dev/urandom
    /sys/devices/system/cpu /sys/fs/cgroup /sys/kernel/mm/transparent_hugepage
"""
# Not all of /System, which has the user's files under Volumes/Data. The links lead to the chosen Xcode.
_MACOS_PATHS = """
    /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple /Library/Frameworks /Library/Perl
    /var/db/dyld /var/db/timezone /var/select /Library/Developer/CommandLineTools /Applications/Xcode.app/Contents
    /var/db/xcode_select_link/.. /var/select/developer_dir/.. /Library/Preferences/com.apple.dt.Xcode.plist
"""
# Not all of /etc, where root could read passwords and private keys.
_ETC_NAMES = re.compile(
    r"""alternatives|ca-certificates.*|crypto-policies|debian_version|fonts|gai\.conf|gitattributes|gitconfig|group
      | host\.conf|hostname|hosts|inputrc|java.*|ld[.-].*|locale\..*|localtime|magic.*|mime\.types|networks
      | nsswitch\.conf|os-release|passwd|perl|protocols|python[\d.]*|resolv\.conf|services|terminfo|timezone|wgetrc""",
    re.VERBOSE,
)
_ETC_TLS = "ssl/certs ssl/cert.pem ssl/openssl.cnf pki/ca-trust pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf"
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "share", "ssl", "pyvenv.cfg")
_HOMEBREW_PARTS = ("Cellar", "opt", "bin", "lib", "share", "etc/ca-certificates", "etc/openssl@3", "etc/gitconfig")
# These programs fail if their config file exists but cannot be read.
_DOTFILES = {
    "git": (".gitconfig", ".config/git/config", ".config/git/ignore", ".config/git/attributes"),
    "jq": (".jq",),
}
_KEPT_VARIABLES = re.compile(r"PATH|HOME|PWD|LANG|LANGUAGE|LC_[A-Z]+|TZ|MCP_SCRIPT_DIR|MCP_STATE_DIR")
_LEGACY_VARIABLES = (legacy.TOOLS_VARIABLE, legacy.CONFIG_VARIABLE)  # if unset, its default tools are served

_GRANT_FIX = "Grant a narrower path, or move one of them. The script's own folder and each root= are grants too."
_libc = ctypes.CDLL(None)
_libc.realpath.restype = ctypes.c_void_p


class Resolver:
    """A `realpath` that remembers the symlinks that it follows. Whoever can change one decides where a path leads."""

    def __init__(self) -> None:
        self._links: list[Path] = []

    def __call__(self, path: Path) -> Path:
        """Resolve a path. Each link is read once, so what is checked is what is used."""
        here, remaining, followed = "/", list(path.absolute().parts), 0
        while remaining:
            step = os.path.normpath(os.path.join(here, remaining.pop(0))).replace("//", "/")
            try:
                target = Path(os.readlink(step))
            except OSError:
                here = _stored_name(step) if kernel.is_macos() else step
                continue
            self._links.append(Path(step))
            if (followed := followed + 1) > _MAX_LINKS:
                return Path(step)
            remaining[:0] = target.parts
        return Path(here)

    def link_under(self, folders: Iterable[Path]) -> Path | None:
        """Return a link followed so far that lies under one of `folders`."""
        return next((link for folder in folders for link in self._links if link.is_relative_to(folder)), None)


def _stored_name(path: str) -> str:
    """Return a path as macOS stores it, so that two cases or Unicode forms of it do not pass for two folders."""
    found = ctypes.create_string_buffer(_PATH_MAX)
    stored = os.fsdecode(found.value) if _libc.realpath(os.fsencode(path), found) else path
    one, other = (unicodedata.normalize("NFD", each).casefold() for each in (stored, path))
    return stored if one == other else path


def open_plainly(path: Path) -> BinaryIO:
    """Open a resolved regular file. Raise OSError if part of its path has since become a link or a pipe."""
    descriptor = os.open("/", _DIRECTORY_FLAGS)
    *folders, name = path.parts
    steps = [*((folder, _DIRECTORY_FLAGS) for folder in folders), (name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)]
    for step, flags in steps:
        parent = descriptor
        try:
            descriptor = os.open(step, flags, dir_fd=parent)
        finally:
            os.close(parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise PermissionError(0, "it was replaced")
    return open(descriptor, "rb")


def kept_environment(inherited: Mapping[str, str], declared: Iterable[str]) -> dict[str, str]:
    """Return the variables that a sandboxed script inherits: the declared ones, and a few basic ones."""
    names = {*declared, *_LEGACY_VARIABLES}
    return {name: value for name, value in inherited.items() if name in names or _KEPT_VARIABLES.fullmatch(name)}


def system_paths() -> list[Path]:
    """Return the paths that every sandbox may read, so that ordinary programs run."""
    in_etc = [*filter(_ETC_NAMES.fullmatch, os.listdir("/etc")), *_ETC_TLS.split()]
    macos = [*_MACOS_PATHS.split(), *(f"/opt/homebrew/{name}" for name in _HOMEBREW_PARTS)] if kernel.is_macos() else []
    return [*map(Path, [*_SYSTEM_PATHS.split(), *macos]), *(Path("/etc", name) for name in in_etc)]


class ProgramFinder:
    """A search for the files that programs need outside the system's folders."""

    def __init__(self, variables: Mapping[str, str], cwd: Path, writable: Iterable[Path], resolve: Resolver) -> None:
        folders = variables.get("PATH", os.defpath).split(os.pathsep)
        self._path = os.pathsep.join(str(cwd / folder) for folder in folders)
        self._home = real(Path(variables.get("HOME") or Path.home()))
        self._cwd = cwd
        self._resolve = resolve
        self._writable = list(writable)
        self._seen: set[Path] = set()

    def needs(self, name: str) -> Iterator[Path]:
        """Yield the paths that a program needs: its config files, its installation, itself and its interpreter."""
        yield from (self._home / each for each in _DOTFILES.get(name, ()))
        found = shutil.which(str(self._cwd / name) if "/" in name else name, path=self._path)
        if not found or (program := self._resolve(Path(found).parent) / Path(found).name) in self._seen:
            return
        self._seen.add(program)
        if covers(self._writable, program):  # the script could make it point anywhere
            return
        yield from self._installation(program)
        if program.is_symlink():
            yield from self.needs(str(program.parent / os.readlink(program)))
            return
        yield program
        with suppress(OSError), open(program, "rb") as file:
            if line := re.match(rb"#!\s*(?:\S*/env\s+(?:-S\s+)?)?([^\s\0]+)", file.read(256)):
                yield from self.needs(os.fsdecode(line[1]))

    def _installation(self, program: Path) -> Iterator[Path]:
        prefix = program.parent.parent
        if "Cellar" in program.parts:
            yield from (Path(*program.parts[: program.parts.index("Cellar")], name) for name in _HOMEBREW_PARTS)
        elif prefix in (self._home, self._home / ".local", Path("/")):  # these hold much more than programs
            return
        elif program.parent.name == "shims":  # pyenv and its like
            yield prefix
        elif program.parent.name == "bin":  # a venv, nvm, conda
            yield from (prefix / name for name in _PREFIX_PARTS)
            if (prefix / "pyvenv.cfg").exists():
                yield from self.needs(str(prefix / "bin/python"))


class ProtectedPath(NamedTuple):
    """A path that no script may write: it holds the server's secrets, or decides what the next sandbox allows."""

    path: Path
    what: str
    is_secret: bool = False  # otherwise it may be read
    is_recursive: bool = True  # whether everything under it is protected too


def protected_files(config: Config, programs: Iterable[Path]) -> Iterator[ProtectedPath]:
    """Yield this server's protected paths. `programs` are those that it runs outside the sandbox."""
    settings = config.settings
    for name, option in OPTIONS.items():
        if option.kind is kinds.FILE and (file := getattr(settings, name)):
            is_secret = _holds_our_secrets(file) if name == "env_file" else name != "log_file"
            yield ProtectedPath(file, f"the file of {flag(name)}", is_secret)
    if isinstance(settings.oauth_jwks, Path):
        yield ProtectedPath(settings.oauth_jwks, "the file of --oauth-jwks")
    for store in (config.default_store, settings.store):
        if isinstance(store, Path):
            yield ProtectedPath(store, "the store of jobs", is_secret=True)
    temporary = Path(tempfile.gettempdir())
    yield ProtectedPath(temporary, "the folder with every script's calls", is_secret=True, is_recursive=False)
    if config.file:
        has_url = "store" in config.in_file and isinstance(settings.store, str)
        yield ProtectedPath(config.file, "the config file", is_secret=has_url)
    yield from (ProtectedPath(script.path, "a script of this server") for script in config.scripts)
    for path in (Path(__file__).parents[1], Path(os.__file__).parent, Path(sys.executable), *programs):
        yield ProtectedPath(path, "code that runs outside the sandbox")
    for folder in filter(os.path.isabs, config.environment.get("PATH", "").split(os.pathsep)):
        yield ProtectedPath(Path(folder), "a folder on PATH", is_recursive=False)
    for folder in sys.path:  # `python -m mcpsh` puts the working directory there, and the host imports lazily
        yield ProtectedPath(Path(folder), "a folder from which the server imports code", is_recursive=False)


def _holds_our_secrets(file: Path) -> bool:
    ours = {variable(name).replace("_", "") for name in (*SECRETS, "store")}
    return any(name.replace("_", "").upper() in ours for name in read_env_file(file))


def check_grants(read: Sequence[Path], write: Sequence[Path], files: Iterable[ProtectedPath]) -> None:
    """Raise ParseError if a grant reaches a protected path. The grants must be resolved."""
    for path, what, is_secret, is_recursive in files:
        resolve = Resolver()
        target = resolve(path)
        if target.match("/proc/*/fd/*"):  # a pipe, as /dev/stdout may be. No script can open the host's descriptors
            continue
        for verb, grants in (("write", write), ("read", read if is_secret else ())):
            for grant in grants:
                reaches = covers([grant], target) or (is_recursive and covers([target], grant))
                if reaches or (verb == "write" and resolve.link_under([grant])):
                    raise ParseError(
                        f"the sandbox's grant of {grant} would let the script {verb} {path}, {what}", _GRANT_FIX
                    )
