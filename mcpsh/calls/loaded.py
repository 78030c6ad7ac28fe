"""A script that has been sourced: what it offers, what it found, and the shell that runs it."""

import os
import re
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from mcpsh.base.errors import Location
from mcpsh.script.scanner import SourceFile
from mcpsh.script.specs import ScriptSpec, ToolSpec
from mcpsh.shell.launch import Launch
from mcpsh.shell.manifest import Manifest
from mcpsh.shell.process import BashProcess

if TYPE_CHECKING:
    from mcpsh.sandbox.confinement import Sandbox


class Missing(NamedTuple):
    """Something that a script declares and this machine lacks."""

    kind: Literal["setting", "program"]
    name: str
    where: Location  # of its tag

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"


class LoadedScript:
    def __init__(
        self,
        spec: ScriptSpec,
        launch: Launch,
        shell: BashProcess,
        manifest: Manifest,
        sources: Mapping[Path, SourceFile],
        diagnostic: re.Pattern[str],
        sandbox: "Sandbox | None" = None,
    ) -> None:
        self.sandbox = sandbox
        self.sandbox_terms = [sandbox.terms] if sandbox else []  # a job runs only under those that it was given under
        self.spec = spec
        self.path = launch.script
        self.content = launch.content
        self.environment = launch.environment  # what it inherited
        self.bash = launch.bash
        self.shell = shell
        self.manifest = manifest
        self.holds_resources = manifest.holds_resources
        self.sources = sources  # the entry script first
        self.diagnostic = diagnostic  # matches what bash says about this script
        self.cwd = Path(manifest.variables.get("PWD") or launch.cwd)  # where calls run: it may have moved
        self._found_programs: set[str] = set()

    @cached_property
    def fingerprint(self) -> str:
        """Of its code, with all that it sourced, and of its sandbox."""
        import hashlib  # only jobs pay for the import

        code = "\0".join([*("\n".join(source.lines) for source in self.sources.values()), *self.sandbox_terms])
        return hashlib.sha256(code.encode(errors="replace")).hexdigest()

    def settings_of(self, entry: ToolSpec) -> dict[str, str]:
        """The value of each `@env` that applies to `entry`, as the load left it."""
        values = self.manifest.variables
        return {env.name: values.get(env.name) or env.default or "" for env in self.spec.env_of(entry)}

    def missing_for(self, entry: ToolSpec) -> list[Missing]:
        values = self.settings_of(entry)
        unset = (env for env in self.spec.env_of(entry) if env.required and not values[env.name])
        absent = (each for each in self.spec.requires_of(entry) if not self._has_program(each.name))
        return [
            *(Missing("setting", env.name, env.where) for env in unset),
            *(Missing("program", *program) for program in absent),
        ]

    def all_missing(self) -> list[Missing]:
        """Each once, at its first tag."""
        first: dict[str, Missing] = {}
        for entry in {(entry.env, entry.requires): entry for entry in self.spec.entries}.values():
            for missing in self.missing_for(entry):
                first.setdefault(str(missing), missing)
        return list(first.values())

    def find_program(self, name: str) -> str | None:
        """As a call would: on the script's PATH, and from its working directory."""
        folders = self.manifest.variables.get("PATH", os.defpath).split(os.pathsep)
        path = os.pathsep.join(str(self.cwd / folder) for folder in folders)
        return shutil.which(str(self.cwd / name) if "/" in name else name, path=path)

    def _has_program(self, name: str) -> bool:
        """One that is missing is looked for again, so installing it is enough."""
        if name not in self._found_programs and self.find_program(name):
            self._found_programs.add(name)
        return name in self._found_programs
