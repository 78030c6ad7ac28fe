"""Runs mcpsh on Linux under macOS's rules: `python darwin.py serve tools.sh`, or as a wrapper of the executable.

The rules were read in the source of XNU and of Apple's ps. This is no substitute for a Mac.
- A named FIFO holds 8,192 bytes. kqueue hears of a write to it only when that write has returned, and never of its end.
- kqueue accepts a plain file, and reports it only while bytes are left in it.
- poll() reports POLLHUP for a socket whose peer has only shut down its own writing.
- There is no /proc, so ps and lsof stand in. They are still Linux's.
"""

import ctypes
import fcntl
import os
import select
import selectors
import stat
import struct
import sys
import termios

FIFO_BYTES = 8192
IN_MODIFY = 2  # inotify too fires only when a write returns
WRAPPER = [sys.executable, "-P", __file__]


def is_named_fifo(descriptor):
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode) and os.readlink(f"/proc/self/fd/{descriptor}").startswith("/")


def is_plain_file(descriptor):
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


def has_bytes(descriptor):
    return struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))[0] > 0


def open_with_small_fifos(*arguments, real_open=os.open, **options):
    descriptor = real_open(*arguments, **options)
    if is_named_fifo(descriptor):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, FIFO_BYTES)
    return descriptor


class Kqueue(selectors._BaseSelectorImpl):
    """Leaves to epoll all but the reading of FIFOs and plain files."""

    def __init__(self):
        super().__init__()
        self._libc = ctypes.CDLL(None)
        self._epoll = selectors.EpollSelector()
        self._writes = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._epoll.register(self._writes, selectors.EVENT_READ)
        self._watch_of = {}
        self._announced = set()

    def register(self, file, events, data=None):
        key = super().register(file, events, data)
        if events == selectors.EVENT_READ and (is_named_fifo(key.fd) or is_plain_file(key.fd)):
            self._watch_of[key.fd] = self._libc.inotify_add_watch(self._writes, b"/proc/self/fd/%d" % key.fd, IN_MODIFY)
            self._announced.add(key.fd)
        else:
            self._epoll.register(file, events, data)
        return key

    def unregister(self, file):
        key = super().unregister(file)
        if self._watch_of.pop(key.fd, None) is None:
            self._epoll.unregister(file)
        self._announced.discard(key.fd)
        return key

    def select(self, timeout=None):
        self._announced = set(filter(has_bytes, self._announced))
        ready = self._epoll.select(0 if self._announced else timeout)
        others = [(key, events) for key, events in ready if key.fd != self._writes]
        if len(others) < len(ready):
            written = {watch for (watch,) in struct.iter_unpack("i12x", os.read(self._writes, 65536))}
            self._announced |= {each for each, watch in self._watch_of.items() if watch in written and has_bytes(each)}
        return others + [(self.get_key(each), selectors.EVENT_READ) for each in self._announced]

    def close(self):
        self._epoll.close()
        os.close(self._writes)
        super().close()


class Poll:
    def __init__(self, real_poll=select.poll):
        self._real = real_poll()
        self.unregister = self._real.unregister

    def register(self, descriptor, events):
        self._real.register(descriptor, events | (select.POLLRDHUP if events & select.POLLHUP else 0))

    def poll(self, *timeout):
        found = self._real.poll(*timeout)
        return [(each, events | (select.POLLHUP if events & select.POLLRDHUP else 0)) for each, events in found]


def main():
    os.open, select.poll = open_with_small_fifos, Poll
    selectors.DefaultSelector = selectors.KqueueSelector = Kqueue
    if os.path.basename(sys.argv[1]) == "mcpsh":
        del sys.argv[0]

    from mcpsh import cli
    from mcpsh.shell import process_tree

    process_tree.HAS_PROC = False
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
