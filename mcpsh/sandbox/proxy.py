"""The proxy through which a sandboxed shell reaches its hosts, and which adds `to=` secrets to its requests."""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import ModuleType

from mcpsh.sandbox import launcher
from mcpsh.sandbox.policy import Policy
from mcpsh.script.specs import Injection, Route

_MAX_VALUE_LENGTH = 8192  # of a header, at most servers. It also fits in a pipe
_load_nono = cache(launcher.load_nono)


class Proxy:
    """One shell's proxy. It runs in the server. Starting it blocks, and raises OSError."""

    def __init__(self, nono_file: Path, policy: Policy, injections: Sequence[Injection], folder: str) -> None:
        """It writes the certificate with which it reads the requests to those hosts into `folder`."""
        nono = _load_nono(str(nono_file))
        with ExitStack() as pipes:
            config = nono.ProxyConfig(
                allowed_hosts=None if policy.any_network else sorted(policy.hosts),
                allow_all_hosts=policy.any_network,
                routes=[_route(nono, f"to{number}", *each, pipes) for number, each in enumerate(injections)],
                intercept_ca_dir=folder if injections else None,
            )
            try:
                self._handle = nono.start_proxy(config)
            except RuntimeError as error:
                raise OSError(f"the sandbox's proxy did not start: {error}") from None
        self.port: int = self._handle.port
        # Leave out NO_PROXY, since even loopback can be reached only through the proxy.
        self.environment: dict[str, str] = {
            name: value for name, value in self._handle.env_vars().items() if "NO_PROXY" not in name.upper()
        }
        self._refused: deque[tuple[int, str]] = deque(maxlen=100)
        if injections and (self._handle.diagnostics() or "SSL_CERT_FILE" not in self.environment):
            self.close()
            raise OSError("the sandbox's proxy cannot add a secret. Check that the system has CA certificates")

    def refused_since(self, seconds: float) -> list[str]:
        for event in self._handle.drain_audit_events():
            if event["denial_category"] == "host_denied":
                self._refused.append((event["timestamp_unix_ms"], event["target"]))
        return [host for at, host in self._refused if at >= int(seconds * 1000)]

    def close(self) -> None:
        self._handle.shutdown()


def _route(nono: ModuleType, name: str, route: Route, value: str, pipes: ExitStack) -> object:
    """Return nono's form of a route. It reads the value from a file, and gets a pipe, so that no disk holds that."""
    value = f"{route.user}:{value.strip()}" if route.user else value.strip()
    if not value.isprintable() or len(value.encode()) > _MAX_VALUE_LENGTH:
        raise OSError(f"the secret for {route.address} has several lines or is too long, so it fits in no header")
    reading, writing = os.pipe()
    pipes.callback(os.close, reading)
    with open(writing, "wb") as pipe:
        pipe.write(value.encode())
    return nono.RouteConfig(
        name,
        f"https://{route.address}",
        credential_key=f"file:///dev/fd/{reading}",
        inject_mode=nono.InjectMode.BASIC_AUTH if route.user else nono.InjectMode.HEADER,
        inject_header=route.header or "Authorization",
        credential_format="{}" if route.header else "Bearer {}",
        env_var=name.upper(),
    )
