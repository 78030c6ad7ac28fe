"""An invocation and its record are plain data, so they could be run and judged in different processes."""

import json

import anyio
import pytest

from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.classify import classify
from mcpsh.calls.context import Host, Relay
from mcpsh.calls.runner import Runner
from mcpsh.calls.running import Invocation
from mcpsh.config import resolving
from mcpsh.config.settings import Limits
from mcpsh.loading.loader import Loader
from tests.support.servers import KIT


def through_json(record):
    return type(record)(**json.loads(json.dumps(record._asdict())))


@pytest.mark.parametrize(
    ("code", "field"),
    [
        ("mcp_set count 2; mcp_link a:b", "fields"),
        ("mcp_fail stale_state Again. --data a=b --retry-after 1", "failure"),
        ("mcp_ask x $'\\377?'", "questions"),
        ("mcp_log loud", "misuse"),
        ("no_such_program", "complaints"),
    ],
)
def test_both_survive_json(code, field):
    async def run():
        redactor, config = Redactor(), resolving.resolve([KIT], {}, {}, is_serving=False)
        script = await Loader(config.scripts[0], config, redactor).load()
        entry = script.spec.tools["structured"]
        invocation = Invocation("1", entry.name, entry.function, "{}", {"code": code}, {}, 30, 99)
        invocation = through_json(invocation._replace(output_schema=entry.output.document))
        try:
            return entry, await Runner(script, redactor).run(
                invocation, Relay(Host(None, redactor, Log(redactor), print, print, None))
            )
        finally:
            await script.shell.close()

    entry, record = anyio.run(run)
    assert getattr(record, field) and through_json(record) == record
    assert classify(entry, Limits(), through_json(record)) == classify(entry, Limits(), record)
