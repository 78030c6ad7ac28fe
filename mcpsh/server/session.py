"""What one client and the server remember about each other. A stateless request needs none of it."""

import itertools
from collections.abc import Callable
from typing import Any

import anyio

from mcpsh.base.jsontext import Json
from mcpsh.calls.caller import Caller
from mcpsh.script.specs import LISTS
from mcpsh.server import scoping
from mcpsh.server.server import Server
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import Id, Outlet
from mcpsh.wire.protocol import Revision


class Session:
    def __init__(self, server: Server, caller: Caller, notify: Callable[[Json], None]) -> None:
        self.server = server
        self.caller = caller  # as of its latest request
        self.revision: Revision | None = None  # until `initialize`
        self.capabilities: Json = {}
        self.client_info: object = None
        self.log_level: str | None = None
        self.subscribed: set[str] = set()
        self._input_ended = anyio.Event()
        self._notify = notify
        self._ids = itertools.count(1)
        self._asked: dict[Id | None, anyio.Event] = {}
        self._results: dict[Id | None, Any] = {}

    def begin(self, revision: Revision, capabilities: Json, client_info: object) -> None:
        self.client_info = client_info
        self.revision = revision
        self.capabilities = {k: v for k, v in capabilities.items() if k != "elicitation" or revision.has_structure}
        self.server.subscribe(self._on_change)

    def end_input(self) -> None:
        """Nothing more will come from the client, so nothing may wait for it."""
        self.server.unsubscribe(self._on_change)
        self._input_ended.set()
        for answered in self._asked.values():
            answered.set()

    @property
    def has_ended(self) -> bool:
        return self._input_ended.is_set()

    async def wait_for_end_of_input(self) -> None:
        await self._input_ended.wait()

    async def ask(self, request: Json, outlet: Outlet, seconds: float) -> Any:
        """The client's result, or None if it gave an error or nothing."""
        if self._input_ended.is_set():
            return None
        id = f"mcpsh-{next(self._ids)}"
        answered = self._asked[id] = anyio.Event()
        outlet.send({"jsonrpc": "2.0", "id": id, **request})
        try:
            with anyio.move_on_after(seconds):
                await answered.wait()
            return self._results.get(id)
        finally:
            if not answered.is_set():
                outlet.send(jsonrpc.notification("notifications/cancelled", {"requestId": id}))
            del self._asked[id]
            self._results.pop(id, None)

    def on_response(self, response: jsonrpc.Response) -> None:
        if answered := self._asked.get(response.id):
            self._results[response.id] = response.result
            answered.set()

    def _on_change(self, changed: str) -> None:
        is_followed = changed in self.subscribed and scoping.may_follow(self.caller, self.server.registry, changed)
        if is_followed or changed in self.server.offered_lists():
            self._notify(change_notification(changed, {}))


def change_notification(changed: str, params: Json) -> Json:
    if changed in LISTS:
        return jsonrpc.notification(f"notifications/{changed}/list_changed", params)
    return jsonrpc.notification("notifications/resources/updated", {**params, "uri": changed})
