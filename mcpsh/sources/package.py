"""Reads the scripts of a package.json. They take no arguments: an extra word after `rm -rf dist` is not harmless."""

import json
import re
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Location
from mcpsh.sources.project import Project, Task, error_at

_LOCK_FILES = {
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "bun.lock": "bun",
    "bun.lockb": "bun",
    "package-lock.json": "npm",
    "pnpm-workspace.yaml": "pnpm",
}
_LIFECYCLE = re.compile(
    r"(?:pre|post)?(?:(?:un)?install|prepare|publish|version|dependencies)|(?:pre|post)pack|prepublishOnly|pnpm:.*"
)
_WITHOUT_BANNER = r"""
# Drop the lines that announce a script. With --silent, any npm that the script runs would hide its errors too.
without_banner() {
  local line
  while IFS= read -r line; do
    case $line in
      '') ;;
      '> '*"$1"*) while read -r line && [[ -n $line ]]; do :; done; break ;;
      'npm warn'* | *WARN*) printf '%s\n' "$line" ;;
      *) line+=$'\n'; break ;;
    esac
  done
  printf %s "$line"
  cat
}"""


def read(project: Project) -> None:
    project.how_to_add_one = 'Add one to its "scripts". Lifecycle scripts, and pre and post hooks, are not served.'
    lines = project.read_lines(project.path)
    package = text.read_json(project.path, "the file")
    scripts = package.get("scripts", {}) if isinstance(package, dict) else None
    if not isinstance(scripts, dict):
        raise error_at(Location(project.path), 'it has no object "scripts"', 'Write "scripts": {"test": "…"}.')
    runner = _runner(project)
    project.require(runner, f"Install {runner}, which the project's packageManager or lock file names, or else npm.")
    if runner in ("yarn", "bun"):  # whose --silent does not reach the script
        command_line = "{runner} --silent run {name}"
    else:
        command_line, project.setup = "{runner} run {name} > >(without_banner {name}) 2>&1", [_WITHOUT_BANNER]
    start = next((index for index, line in enumerate(lines) if '"scripts"' in line), 0)
    keys = ((key, n) for n, line in enumerate(lines[start:], start + 1) for key in re.findall(r'("[^"]*")\s*:', line))
    numbers = dict(reversed(list(keys)))
    for name, command in scripts.items():
        is_hook = (hook := re.match("(?:pre|post)(.+)", name)) and hook[1] in scripts
        if is_hook or _LIFECYCLE.fullmatch(name) or not name or name.startswith(("//", "#")):  # or a comment
            continue
        task = Task(name, Location(project.path, numbers.get(json.dumps(name, ensure_ascii=False), 0)))
        project.tasks.append(task)
        if not (isinstance(command, str) and command.strip()):
            project.leave_out(task, "it has no command", "Give it one, as a string.")
        elif name.startswith("-") or not name.isprintable():
            project.leave_out(task, f"{runner} could not be given that name", "Rename it.")
        else:
            task.describe_by([command])
            task.body = [command_line.format(runner=runner, name=task.quoted_name)]


def _runner(project: Project) -> str:
    """Return the project's package manager. In a workspace, a folder further up may name it."""
    for folder in (project.folder, *project.folder.parents):
        if named := _named_in(folder / "package.json"):
            return named
        for name, runner in _LOCK_FILES.items():
            if (folder / name).is_file():
                if folder == project.folder:  # a bundle needs it too
                    project.read_lines(folder / name)
                return runner
        if (folder / ".git").exists():
            break
    return "npm"


def _named_in(file: Path) -> str | None:
    content = text.read_text(file, "the file") if file.is_file() else ""
    found = re.search(r'"packageManager"\s*:\s*(?:\{[^{}]*"name"\s*:\s*)?"(npm|pnpm|yarn|bun)\b', content)
    return found[1] if found else None
