"""Finds which user is at the other end of a loopback connection. Only Linux tells, through sock_diag(7)."""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any

from mcpsh.base.errors import McpshError

Address = Sequence[Any]  # a host and a port

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF  # as the states to match, and as the cookie
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16s4xII")  # nlmsghdr, inet_diag_req_v2 and its inet_diag_sockid
_REPLY = struct.Struct("=4xH10x 4x4s44x 12xII")  # of nlmsghdr and inet_diag_msg: the type, ports, uid and inode


def user_of(client: Address, server: Address) -> int | None:
    """Return the id of the user who has a TCP socket open from `client` to `server`, or None if that is not known."""
    if sys.platform != "linux":
        return None
    try:
        # The kernel looks IPv4-mapped addresses up as IPv4, whichever kind of socket the client has.
        family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
        ports = struct.pack("!HH", client[1], server[1])
        hosts = socket.inet_pton(family, client[0]), socket.inet_pton(family, server[0])
        header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ANY, ports, *hosts, _ANY, _ANY))
            kind, found_ports, uid, inode = _REPLY.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, ValueError, struct.error):
        return None
    # With no such connection, the kernel gives a listener on the client's port, which has no second port.
    # A socket that was closed has no inode, and may be reported as root's.
    return uid if kind == _SOCK_DIAG_BY_FAMILY and found_ports == ports and inode else None


def require_support(fix: str) -> None:
    """Raise McpshError unless `user_of` works here. Some Linux kernels and containers lack sock_diag too."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as ours, socket.create_connection(ours.getsockname()) as client:
            is_supported = user_of(client.getsockname(), ours.getsockname()) == os.geteuid()
    except OSError:
        is_supported = False
    if not is_supported:
        raise McpshError("HTTP needs a token here, because this system does not tell which user is calling", fix)
