"""From `mcpsh install Makefile` to a failing task that a real client's model reads."""

import json

from tests.support.agent_clients import opencode
from tests.support.agents import conversation
from tests.support.commands import mcpsh


def test_a_model_reads_why_a_task_failed(source, write, tmp_path):
    source("project/Makefile", "test: ## Run the tests\n\t@echo 3 passed\n\t@echo FAILED test_login >&2; exit 1\n")
    setup = opencode(["to-be-replaced"])
    [(name, before)] = setup.files.items()
    file = write(json.dumps(json.loads(before) | {"mcp": {}}), name)
    words = ["Makefile", "--client", "opencode", "--config", file, "--name", "probe"]
    mcpsh("install", *words, cwd=tmp_path / "project")
    with conversation(setup._replace(files={name: file.read_text()}), tmp_path) as model:
        assert "Run the tests" in json.dumps(model.offered("test"))
        assert "3 passed\nFAILED test_login\nmake: *** " in model.call("test")
