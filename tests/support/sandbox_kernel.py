"""Runs a command as if Landlock were older: `python sandbox_kernel.py VERSION COMMAND…`.

A seccomp filter passes each question for the version to a child, which answers it. So the host and the library both
believe it, and the library asks the real kernel for only what that version has. The version RHEL is 6, with
the rule for signals refused.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
import sys
from contextlib import suppress

RHEL = "rhel-9.7"
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_ASK_FOR_VERSION, _SCOPE_SIGNAL, _CONTINUE = 1, 2, 1
_FILTER = [
    (0x20, 0, 0, 0),  # if the call
    (0x15, 0, 1, 444),  # is landlock_create_ruleset,
    (0x06, 0, 0, 0x7FC00000),  # tell the listener
    (0x06, 0, 0, 0x7FFF0000),
]


def wrapper(version):
    return [sys.executable, "-I", "-S", __file__, str(version)]


def listen():
    libc = ctypes.CDLL(None)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _FILTER))
    assert libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    listener = libc.syscall(_SECCOMP[os.uname().machine], _SET_FILTER, _NEW_LISTENER, program)
    assert listener >= 0
    return listener


def answer(version, question):
    """The call's value, its error, and whether the real kernel should answer instead."""
    pid, rules, size, flags = struct.unpack_from("8xI20xQQQ", question)
    if flags & 0xFFFFFFFF == _ASK_FOR_VERSION:
        number = 6 if version == RHEL else int(version)
        return number, 0 if number else -errno.ENOSYS, 0
    if version == RHEL and size >= 24:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            if struct.unpack("Q", os.pread(memory.fileno(), 8, rules + 16))[0] & _SCOPE_SIGNAL:
                return 0, -errno.EINVAL, 0
    return 0, 0, _CONTINUE


def main(version, *command):
    listener, command_has_ended = listen(), os.pidfd_open(os.getpid())
    if os.fork():
        os.execvp(command[0], command)
    os.closerange(0, 3)
    while command_has_ended not in select.select([listener, command_has_ended], [], [])[0]:
        with suppress(FileNotFoundError):  # whoever asked was interrupted
            question = fcntl.ioctl(listener, _RECEIVE, bytes(80))
            fcntl.ioctl(listener, _SEND, question[:8] + struct.pack("qiI", *answer(version, question)))


if __name__ == "__main__":
    main(*sys.argv[1:])
