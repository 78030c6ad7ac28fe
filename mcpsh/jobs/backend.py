"""`Backend`: what differs between jobs on one machine and on several."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from mcpsh.config.resolving import ScriptConfig
from mcpsh.jobs.record import Job
from mcpsh.jobs.store import Store
from mcpsh.loading.script import LoadedScript
from mcpsh.script.specs import ScriptSpec


class Backend(ABC):
    """A store, and a way to tell whose jobs are still alive: heartbeats, or else locks. Its methods may block."""

    store: Store
    heartbeat_seconds: float | None = None

    @abstractmethod
    def script_name(self, served: ScriptConfig, spec: ScriptSpec) -> str:
        """Return the name under which servers share a script's jobs."""

    @abstractmethod
    def settled(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs, after dealing with those that no live process will finish."""

    def linked(self, id: str, write: Callable[[], Job], lock_name: str | None = None) -> Job:
        """Tie a job to a process's lock, by default ours, and then have `write` make it active."""
        return write()

    def unlink(self, id: str) -> None: ...  # noqa: B027

    def share_lock(self, script: LoadedScript) -> None: ...  # noqa: B027

    def close(self) -> None: ...  # noqa: B027
