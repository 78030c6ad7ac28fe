"""Applies the sandbox to its own process, checks that it holds, and execs bash.

It runs as `python -I -S launcher.py CONFIG_FILE COMMAND…`. It imports nothing of ours, because every start of a
sandboxed script waits for it.
"""

import _socket
import ctypes
import marshal
import os
import signal
import stat
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType, SimpleNamespace

FAILED = "the sandbox could not be applied, so the script was not run"
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _INSTRUCTION_BYTES = 22, 2, 8
_CAPABILITIES_V3, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1  # Landlock's
_READ_FILE, _REFER = 1 << 2, 1 << 13
_CTL_KERN, _KERN_PROCARGS2 = 1, 49

Probes = dict[str, Callable[[], object]]

_libc = ctypes.CDLL(None, use_errno=True)


class LauncherConfig(SimpleNamespace):
    """What the server tells the launcher to allow."""

    nono: str  # the path of nono's compiled module
    environment: dict[str, str]
    folder: str  # the shell's private folder
    read: list[str]
    write: list[str]
    visible: list[str] | None  # on Linux, the parts of `read` whose files may be read, if some are hidden
    ports: list[int] | None  # None for any network
    unix: bool
    signals: bool
    seccomp: bytes  # on Linux
    seatbelt: list[str]  # on macOS


def main(file: str, *command: str) -> None:
    with open(file, "rb") as opened:  # the host has just written it, where no script can reach yet
        config = LauncherConfig(**marshal.load(opened))
    os.unlink(file)
    try:
        probes = _probes(config)
        _confine(config)
        if left := [what for what, probe in probes.items() if _works(probe)]:
            raise OSError(f"this system would still let it {', '.join(left)}")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"{FAILED}: {error}")
    with suppress(OSError):
        os.unlink(f"{config.folder}/s")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and bash could never undo that
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, config.environment)


def load_nono(file: str) -> ModuleType:
    """Load only nono's compiled module. The package around it takes 300 ms to import."""
    loader = ExtensionFileLoader("_nono_py", file)
    module = loader.create_module(ModuleSpec(loader.name, loader, origin=file))
    loader.exec_module(module)
    return module


def _confine(config: LauncherConfig) -> None:
    nono = load_nono(config.nono)
    allowed = nono.CapabilitySet()
    for paths, mode in ((config.read, nono.AccessMode.READ), (config.write, nono.AccessMode.READ_WRITE)):
        for path in paths:
            (allowed.allow_path if os.path.isdir(path) else allowed.allow_file)(path, mode)
    for each in allowed.fs_capabilities():
        if each.resolved != each.original:
            raise OSError(f"{each.original} has just become a link")
    if config.seatbelt:
        for rule in config.seatbelt:
            allowed.platform_rule(rule)
        nono.apply(allowed)
        return
    if config.ports is not None:
        allowed.block_network()
        for port in config.ports:
            allowed.allow_tcp_connect_port(port)
    nono.apply_seccomp(allowed)  # this also sets no_new_privs, so no program gets a capability back
    if config.visible is not None:
        _read_only_files_under([*config.visible, *config.write])
    _drop_capabilities()
    code = ctypes.create_string_buffer(config.seccomp)
    program = struct.pack("HP", len(config.seccomp) // _INSTRUCTION_BYTES, ctypes.addressof(code))
    _check_status(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), program, None, None))


def _read_only_files_under(paths: list[str]) -> None:
    """Add a layer of Landlock about reading files alone. nono cannot grant a folder's names without its files."""
    handled = struct.pack("Q", _READ_FILE | _REFER)  # a layer that is silent on REFER forbids renaming
    ruleset = _libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    _check_status(min(ruleset, 0))
    for path in paths:
        with suppress(FileNotFoundError):
            opened = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            rule = struct.pack("=Qi", _READ_FILE | _REFER * stat.S_ISDIR(os.fstat(opened).st_mode), opened)
            _check_status(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
            os.close(opened)
    _check_status(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _drop_capabilities() -> None:
    """Drop the capabilities that let root make a device or read any process. Keep its access to granted files."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    _check_status(_libc.capget(header, sets))
    kept = sets[1] & _CAP_DAC_OVERRIDE
    _check_status(_libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))


def _check_status(status: int) -> None:
    if status != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _probes(config: LauncherConfig) -> Probes:
    """Return harmless actions that the sandbox must deny. They touch only the server, our folder and our listeners."""
    host, folder = os.getppid(), config.folder
    probes: Probes = {
        "read other folders": lambda: os.close(os.open(os.path.dirname(folder), os.O_RDONLY)),
        "write other folders": partial(_make_and_remove, f"{folder}-probe"),
        "replace its own folder": partial(_try_to_remove, folder),
        "read the server's environment": partial(_read_environment, host),
    }
    if not config.signals:
        probes["signal the server"] = partial(os.kill, host, 0)
    if config.ports is not None:
        for name, kind in (("TCP", _socket.SOCK_STREAM), ("UDP", _socket.SOCK_DGRAM)):
            with suppress(OSError):  # there may be no loopback
                listener = _listen(_socket.AF_INET, kind, ("127.0.0.1", 0))
                if name == "UDP" or listener.getsockname()[1] not in config.ports:
                    probes[f"use {name}"] = partial(_connect_to, listener)
    if not config.unix:
        with suppress(OSError):  # the path may be too long for a socket
            probes["use Unix sockets"] = partial(
                _connect_to, _listen(_socket.AF_UNIX, _socket.SOCK_STREAM, f"{folder}/s")
            )
    return probes


def _works(probe: Callable[[], object]) -> bool:
    try:
        probe()
    except OSError:
        return False
    return True


def _make_and_remove(folder: str) -> None:
    os.mkdir(folder)
    os.rmdir(folder)


def _try_to_remove(full_folder: str) -> None:
    try:
        os.rmdir(full_folder)
    except OSError as error:
        if isinstance(error, PermissionError):  # any other error means that the sandbox allowed the attempt
            raise


def _listen(family: int, kind: int, address: str | tuple[str, int]) -> _socket.socket:
    listener = _socket.socket(family, kind)
    listener.bind(address)
    if kind == _socket.SOCK_STREAM:
        listener.listen()
    return listener


def _connect_to(listener: _socket.socket) -> None:
    client = _socket.socket(listener.family, listener.type)
    client.settimeout(1)
    client.connect(listener.getsockname())
    client.send(b"x")


def _read_environment(pid: int) -> None:
    if sys.platform == "darwin":
        name, found = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid), ctypes.create_string_buffer(65536)
        _check_status(_libc.sysctl(name, 3, found, ctypes.byref(ctypes.c_size_t(len(found))), None, ctypes.c_size_t(0)))
    else:
        os.close(os.open(f"/proc/{pid}/environ", os.O_RDONLY))


if __name__ == "__main__":
    main(*sys.argv[1:])
