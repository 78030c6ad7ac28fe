"""Checks that this machine can enforce a policy, and builds the rules: seccomp on Linux, Seatbelt on macOS."""

import ctypes
import errno
import json
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from mcpsh.base.errors import ParseError
from mcpsh.sandbox.policy import Policy

SYSTEM: str = sys.platform  # tests change it, to run the macOS code on Linux
_LANDLOCK_CREATE_RULESET, _ASK_FOR_VERSION = 444, 1
_SCOPE_SIGNAL, _ABI_WITH_SIGNALS = 2, 6

# Common systems whose kernel may be too old: a pattern for what `uname -rv` says, a name, and how to get a newer one
_SYSTEMS = (
    (r"(?i)microsoft", "WSL2", "Run `wsl --update` in Windows, and restart WSL."),
    (r"\.el9", "RHEL 9", "RHEL 10 has such a kernel."),
    (r"Ubuntu", "Ubuntu", "On Ubuntu 24.04, install linux-generic-hwe-24.04 and reboot."),
)
_ACCEPT_SIGNALS = (
    "To accept those and keep the rest of the sandbox, add the key signals, as in `# @sandbox signals`."
    " If --sandbox or a .toml file gives a policy, add it there too."
)

_MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # seccomp's AUDIT_ARCH values
# Each system call's number on those two machines
_SYSCALLS = {
    "socket": (41, 198),
    "socketpair": (53, 199),
    "listen": (50, 201),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "prlimit64": (302, 261),
}
# These reach other processes unseen by Landlock: io_uring, the keyrings and System V IPC.
_DENIED_SYSCALLS = (
    (425, 248, 249, 250, 29, 30, 31, 64, 65, 66, 68, 69, 70, 71, 220),
    (425, 217, 218, 219, *range(186, 197)),
)
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _DENY = 0x7FFF0000, 0x50000 | errno.EPERM
_ALL_BITS, _X32_CALLS = 0xFFFFFFFF, 0x40000000
_AF_UNIX, _SOCK_DGRAM, _SOCK_RAW, _MSG_FASTOPEN = 1, 2, 3, 0x20000000

Instruction = tuple[int, int, int, int]

# nono allows nearly every service, and some of them start programs outside the sandbox.
_SERVICES = ("system.opendirectoryd.libinfo", "system.opendirectoryd.membership", "system.notification_center", "logd")
_TLS_SERVICES = ("trustd", "trustd.agent")
_DNS_SERVICES = ("dnssd.service", "SystemConfiguration.configd", "SystemConfiguration.DNSConfiguration")
_BASE_RULES = (
    # Linux allows this too. Without it no path through /etc, /tmp or /var resolves, as they link into /private.
    "(allow file-read-metadata)",
    '(allow file-read-data file-write-data (subpath "/dev/fd"))',
    # Apple's bash ignores TMPDIR for here-documents, and uses /var/tmp only if that looks writable.
    '(allow file-write-data (literal "/private/var/tmp"))',
    '(allow file-read* file-write* (require-all (regex #"^/private/var/tmp/sh-thd[^/]*$") (vnode-type REGULAR-FILE)))',
    # Deny both ways to read another process's environment.
    '(deny sysctl-read (sysctl-name-regex #"procargs"))',
    "(deny process-info-pidinfo)",
    "(allow process-info-pidinfo (target self) (target same-sandbox))",
    # Deny shared memory, except for reading the system's own.
    "(deny ipc-posix-shm-write-data ipc-posix-shm-write-create)",
    '(deny ipc-posix-shm-read-data (require-not (ipc-posix-name-prefix "apple.")))',
    # F_MAKECOMPRESSED and F_TRANSFEREXTENTS change a file that is open only for reading.
    "(deny system-fcntl (fcntl-command 80 110))",
)


def is_macos() -> bool:
    return SYSTEM == "darwin"


def landlock_abi() -> int:
    """Return the version of Landlock that the kernel has in full, or 0 if it has none."""
    syscall = ctypes.CDLL(None).syscall
    found: int = syscall(_LANDLOCK_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_FOR_VERSION)
    if found >= _ABI_WITH_SIGNALS:  # RHEL 9.7 reports 6, and yet refuses the rule for signals
        rules = struct.pack("QQQ", 0, 0, _SCOPE_SIGNAL)
        if (descriptor := syscall(_LANDLOCK_CREATE_RULESET, rules, ctypes.c_size_t(len(rules)), 0)) < 0:
            return _ABI_WITH_SIGNALS - 1
        os.close(descriptor)
    return max(0, found)


def check_kernel(policy: Policy) -> None:
    """Raise ParseError if this machine cannot enforce `policy`."""
    if is_macos():
        return  # only the launcher can tell
    system = os.uname()
    if SYSTEM != "linux" or system.machine not in _MACHINES or sys.maxsize < 2**32:
        cause = (
            f"the sandbox needs macOS or 64-bit Linux on x86 or ARM, and this is {system.sysname} on {system.machine}"
        )
        raise ParseError(cause, "Serve the script in a Linux container or virtual machine.")
    known = (row[1:] for row in _SYSTEMS if re.search(row[0], f"{system.release} {system.version}"))
    name, upgrade = next(known, ("this system", ""))
    subject = f"the kernel of {name}, Linux {system.release},"
    if not (abi := landlock_abi()):
        fix = "Use Linux 6.12 or later with landlock in its lsm= list. A container must allow Landlock's system calls."
        raise ParseError(f"the sandbox needs Landlock, which {subject} does not offer", f"{fix} {upgrade}".rstrip())
    has_ports = bool(policy.hosts or policy.ports) and not policy.any_network
    for is_needed, min_abi, linux, what, alternative in (
        (True, 3, "6.2", "protect files from being truncated", ""),
        (has_ports, 4, "6.7", "limit the network to hosts or ports", "Allow no network, or all of it with net=*."),
        (not policy.signals, _ABI_WITH_SIGNALS, "6.12", "stop signals to other processes", _ACCEPT_SIGNALS),
    ):
        if is_needed and abi < min_abi:
            cause = f"{subject} cannot {what}: the sandbox needs Landlock {min_abi} for that, and it has {abi}"
            use = f"{alternative} Or use" if alternative else "Use"
            raise ParseError(cause, f"{use} Linux {linux} or later. {upgrade}".rstrip())


def find_nono() -> Path:
    """Return the path of the compiled module of nono, the library that applies the sandbox."""
    package = find_spec("nono_py")
    for folder in (package and package.submodule_search_locations) or ():
        for suffix in EXTENSION_SUFFIXES:
            if (file := Path(folder, f"_nono_py{suffix}")).is_file():
                return file
    fix = "Install mcpsh again with it: pip install 'PATH[sandbox]', or 'mcpsh-sdk[sandbox] @ git+URL'."
    raise ParseError("the sandbox needs the extra `sandbox`, which is not installed", fix)


def seccomp_filter(unix: bool, only_some_ports: bool) -> bytes:
    """Return a BPF program that denies what Landlock and nono's own filter leave open."""
    machine = os.uname().machine
    column = list(_MACHINES).index(machine)

    def deny(name: str, argument: int, mask: int, value: int, unless: bool = False) -> list[Instruction]:
        return [
            (_LOAD, 0, 0, 0),
            (_IF_EQUAL, 0, 4, _SYSCALLS[name][column]),
            (_LOAD, 0, 0, 16 + 8 * argument),
            (_AND, 0, 0, mask),
            (_IF_EQUAL, int(unless), int(not unless), value),
            (_RETURN, 0, 0, _DENY),
        ]

    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _MACHINES[machine]), (_RETURN, 0, 0, _DENY)]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _DENY)]
    for number in _DENIED_SYSCALLS[column]:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _DENY)]
    program += deny("prlimit64", 0, _ALL_BITS, 0, unless=True)  # a limit on another process can kill it
    if not unix:
        program += deny("socket", 0, _ALL_BITS, _AF_UNIX)
        for kind in (_SOCK_DGRAM, _SOCK_RAW):  # half of such a pair can send to any path
            program += deny("socketpair", 1, 0xF, kind)
    if only_some_ports:  # these take a port, or connect to one, with no bind or connect for Landlock to check
        program += deny("listen", 0, 0, 0)
        for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            program += deny(name, flags, _MSG_FASTOPEN, _MSG_FASTOPEN)
    return b"".join(struct.pack("HBBI", *each) for each in [*program, (_RETURN, 0, 0, _ALLOW)])


def seatbelt_rules(
    policy: Policy, proxy_port: int | None, writable: Iterable[Path], listed: Iterable[Path]
) -> Iterator[str]:
    """Yield the rules that narrow nono's Seatbelt profile to a policy. They have never been run on a Mac.

    The last matching rule that has a filter wins, and a rule with no filter overrides none of those. nono puts its
    network rules after ours, and leaves DNS open when it blocks the network. So we let it allow the network, which it
    does with no filter, and deny here. The launcher checks that this worked.
    """
    yield from _BASE_RULES
    yield from (f"(allow file-read-data {_literal(folder)})" for folder in listed)
    # Seatbelt grants a name, and that includes putting a link in its place, which the host would follow.
    yield from (f"(deny file-write-unlink file-write-create {_literal(path)})" for path in writable)
    services = [
        *_SERVICES,
        *_TLS_SERVICES * bool(policy.any_network or policy.hosts or policy.ports),
        *_DNS_SERVICES * policy.any_network,
    ]
    yield _deny_all_but("mach-lookup", (f'(global-name "com.apple.{name}")' for name in services))
    yield from _network_rules(policy, proxy_port)


def _network_rules(policy: Policy, proxy_port: int | None) -> Iterator[str]:
    if not policy.unix:
        yield "(deny network-outbound (remote unix-socket))"
        yield "(deny network-bind (local unix-socket))"
    if policy.any_network:
        yield '(allow network-outbound (literal "/private/var/run/mDNSResponder"))'
        return
    yield _deny_all_but("system-socket", (f"(socket-domain AF_{name})" for name in ("UNIX", "INET", "INET6")))
    yield '(deny network-outbound (remote ip "*:*"))'
    yield '(deny network-bind network-inbound (local ip "*:*"))'
    yield from (f'(allow network-outbound (remote tcp "*:{port}"))' for port in sorted(policy.ports))
    if proxy_port:
        yield f'(allow network-outbound (remote tcp "localhost:{proxy_port}"))'


def _deny_all_but(operation: str, filters: Iterable[str]) -> str:
    return f"(deny {operation} (require-not (require-any {' '.join(filters)})))"


def _literal(path: Path) -> str:
    return f"(literal {json.dumps(str(path), ensure_ascii=False)})"
