"""Parses sandbox policies, such as `read=DIR net=HOST`, and combines them."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from mcpsh.base import text
from mcpsh.base.errors import ParseError
from mcpsh.schema.params import root_variable

_KEYS = ("read", "write", "net", "unix", "signals")
_USAGE = "Write read=PATH, write=PATH, net=HOST, net=:PORT, net=*, unix or signals."
_HOST = re.compile(r"(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*")


class _NotHere(ParseError):
    """A grant needs a variable or a path that this machine lacks."""


class Policy(NamedTuple):
    """What a sandbox allows."""

    read: tuple[Path, ...] = ()  # absolute
    write: tuple[Path, ...] = ()  # these can be read too
    hosts: frozenset[str] = frozenset()
    ports: frozenset[int] = frozenset()
    any_network: bool = False
    unix: bool = False
    signals: bool = False  # whether to accept a kernel that cannot confine signals

    def union(self, other: "Policy") -> "Policy":
        return Policy(
            self.read + other.read,
            self.write + other.write,
            self.hosts | other.hosts,
            self.ports | other.ports,
            self.any_network or other.any_network,
            self.unix or other.unix,
            self.signals or other.signals,
        )

    def read_only(self) -> "Policy":
        return self._replace(read=self.read + self.write, write=())

    def resolved(self, resolve: Callable[[Path], Path]) -> "Policy":
        return self._replace(read=outermost(map(resolve, self.read)), write=outermost(map(resolve, self.write)))

    def within(self, other: "Policy") -> "Policy":
        """Return the intersection of two policies. Both must be resolved."""
        hosts = {host for one, two in ((self, other), (other, self)) for host in one.hosts if two.allows_host(host)}
        ports = {port for one, two in ((self, other), (other, self)) for port in one.ports if two.allows_port(port)}
        return Policy(
            _common_paths(self.read + self.write, other.read + other.write),
            _common_paths(self.write, other.write),
            frozenset(hosts),
            frozenset(ports),
            self.any_network and other.any_network,
            self.unix and other.unix,
            self.signals and other.signals,
        )

    def beyond(self, other: "Policy") -> "Policy":
        """Return the grants that `other` does not allow. Both must be resolved."""
        return Policy(
            tuple(path for path in self.read if not covers(other.read + other.write, path)),
            tuple(path for path in self.write if not covers(other.write, path)),
            frozenset(host for host in self.hosts if not other.allows_host(host)),
            frozenset(port for port in self.ports if not other.allows_port(port)),
            self.any_network and not other.any_network,
            self.unix and not other.unix,
            self.signals and not other.signals,
        )

    def allows_host(self, host: str) -> bool:
        suffixes = tuple(each[1:] for each in self.hosts if each.startswith("*"))
        return self.any_network or host in self.hosts or host.endswith(suffixes)

    def allows_port(self, port: int) -> bool:
        return self.any_network or port in self.ports

    def words(self) -> Iterator[str]:
        """Yield the policy in the form that `parse` reads."""
        yield from (word("read", path) for path in self.read if not covers(self.write, path))
        yield from (word("write", path) for path in self.write)
        if self.any_network:
            yield "net=*"
        else:
            yield from (f"net={each}" for each in (*sorted(self.hosts), *(f":{port}" for port in sorted(self.ports))))
        yield from ["unix"] * self.unix + ["signals"] * self.signals


def parse(words: str, variables: Mapping[str, str], cwd: Path, skips_missing: bool = False) -> Policy:
    """Parse a policy, or raise ParseError. Symlinks are left unresolved, so that they can be checked.

    `skips_missing` leaves out each grant of an unset variable or an absent path, which only narrows the policy.
    """
    try:
        split = shlex.split(re.sub(r"(?m)(?<!\S)#\s.*", "", words))
    except ValueError:
        raise ParseError("the sandbox has a quote that is not closed", 'Write it like read="my files".') from None
    policy = Policy()
    for each in split:
        with suppress(_NotHere) if skips_missing else nullcontext():
            policy = policy.union(_parse_grant(each, variables, cwd))
    return policy


def _parse_grant(written: str, variables: Mapping[str, str], cwd: Path) -> Policy:
    key, _, value = written.partition("=")
    if written in ("on", "unix", "signals"):
        return Policy(unix=written == "unix", signals=written == "signals")
    if key not in _KEYS:
        near = text.nearest(key, _KEYS)
        raise ParseError(f"the sandbox has no key {text.quoted(key)}", f"The nearest is {near}." if near else _USAGE)
    if not value or "\0" in value or key in ("unix", "signals"):
        raise ParseError(f"the sandbox cannot read {text.quoted(written)}", _USAGE)
    if key == "net":
        return _parse_network(expand(value, variables).lower())
    path = cwd / os.path.expanduser(expand(value, variables))
    if not os.path.exists(path):
        fix = "Make it first, or correct the path. The kernel can grant only what exists."
        raise _NotHere(f"the sandbox's {text.one_line(written)} names {path}, which does not exist", fix)
    return Policy(read=(path,)) if key == "read" else Policy(write=(path,))


def _parse_network(value: str) -> Policy:
    if value == "*":
        return Policy(any_network=True)
    if re.fullmatch(r":[1-9][0-9]{0,4}", value) and int(value[1:]) < 65536:
        return Policy(ports=frozenset([int(value[1:])]))
    if not _HOST.fullmatch(value) or value.isdigit():
        fix = "Write net=example.com, net=*.example.com, net=:5432 or net=*, with one of them to a key."
        raise ParseError(f"the sandbox's net={text.shorten(value)} is no host and no port", fix)
    return Policy(hosts=frozenset([value]))


def expand(value: str, variables: Mapping[str, str]) -> str:
    """Expand a leading $VARIABLE, which must be set."""
    name, rest = root_variable(value)
    if name and not variables.get(name):
        fix = "Set it. In a tag, an @env default will do."
        if name == "MCP_STATE_DIR":
            fix = "Remove that grant. A call can always write to its state folder."
        raise _NotHere(f"the sandbox uses ${name}, which is unset or empty", fix)
    return variables[name] + rest if name else value


def word(key: str, path: Path) -> str:
    return text.one_line(f"{key}={shlex.quote(str(path))}")


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def covers(grants: Iterable[Path], path: Path) -> bool:
    """Return whether `path` is one of `grants`, or is under one."""
    return any(path.parts[: len(grant.parts)] == grant.parts for grant in grants)


def outermost(paths: Iterable[Path]) -> tuple[Path, ...]:
    """Return the paths that are not under another of them."""
    kept: list[Path] = []
    for path in sorted(paths, key=lambda path: path.parts):
        if not covers(kept[-1:], path):
            kept.append(path)
    return tuple(kept)


def _common_paths(first: tuple[Path, ...], second: tuple[Path, ...]) -> tuple[Path, ...]:
    return outermost(path for path in first + second if covers(first, path) and covers(second, path))
