"""Makes a bundle's zip file, with its manifest and a copy of mcpsh. The same files give the same bytes."""

import base64
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import tomlkit

from mcpsh import base
from mcpsh.authoring.install.clients import plain_name
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json, present
from mcpsh.loading.script import LoadedScript
from mcpsh.schema.params import root_variable
from mcpsh.script.registry import Registry
from mcpsh.script.specs import Env, ToolSpec

ENTRY_POINT = "start.py"
_DISTRIBUTION = "mcpsh-sdk"
_EXTRA_MARKER = re.compile(r"""(?:;| and) *extra == ["'](\w+)["']$""")
# uv downloads the newest Python that it may, and one that is too new has no wheels for our compiled libraries.
_FIRST_PYTHON_UNTESTED = "3.16"
_FIRST_PYTHON_WITHOUT_NONO = "3.15"

ICON = "icon.png"
_PNG = "data:image/png;base64,"

MANIFEST = "manifest.json"


def zipped(files: Mapping[str, bytes], programs: Collection[str]) -> bytes:
    """Return a zip file of the files, with `programs` executable."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(files.items()):
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if name in programs else 0o100644) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def is_bundle(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile):
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                return MANIFEST in archive.namelist()
    return False


def build_manifest(
    registry: Registry, scripts: list[LoadedScript], tools: Iterable[ToolSpec], settings: list[Env], author: str | None
) -> Json:
    """Return manifest.json, in version 0.4 of the MCPB specification, the first with the server type `uv`."""
    roots = [param.root for script in scripts for tool in script.spec.entries for param in tool.params]
    folders = {root_variable(root)[0] for root in roots if root}
    title = registry.title or registry.name
    return present(
        manifest_version="0.4",
        name=plain_name(registry.name),
        display_name=title,
        version=_semver(registry.version),
        description=registry.instructions_for(lambda scopes: True) or f"The tools of {title}.",
        author={"name": author or title},
        homepage=registry.website,
        icon=ICON if manifest_icon(registry) else None,
        server={
            "type": "uv",
            "entry_point": ENTRY_POINT,
            "mcp_config": {  # the specification's text calls it optional, but its schema requires it
                "command": "uv",
                "args": ["run", "--directory", "${__dirname}", ENTRY_POINT],
                "env": {env.name: f"${{user_config.{env.name}}}" for env in settings},
            },
        },
        tools=[present(name=tool.name, description=tool.description or None) for tool in tools],
        tools_generated=True,  # such as mcpsh_read
        prompts_generated=bool(registry.prompts),
        compatibility={"platforms": ["darwin", "linux"]},
        user_config={env.name: _user_config_field(env, env.name in folders) for env in settings},
    )


def manifest_icon(registry: Registry) -> bytes | None:
    """Return the server's first PNG icon. A manifest takes no other format."""
    sources = (each["src"] for each in registry.icons if "mimeType" in each)
    return next((base64.b64decode(source.removeprefix(_PNG)) for source in sources if source.startswith(_PNG)), None)


def _semver(version: str) -> str:
    if re.fullmatch(r"\d+\.\d+\.\d+(?:[-+][\w.+-]+)?", version, re.ASCII):
        return version
    return ".".join(str(int(number)) for number in [*re.findall("[0-9]{1,15}", version), 0, 0, 0][:3])


def _user_config_field(env: Env, is_folder: bool) -> Json:
    default, description = env.default or "", env.description.replace("\n", " ") or env.name
    if default and (Path(default).is_relative_to(Path.home()) or "$" in default or env.may_be_secret):
        # Our home is not theirs, and a client may expand a $. For an empty value, the server takes the tag's default.
        default, description = "", f"{description.rstrip('.')}. Leave it empty for the default."
    return present(
        type="directory" if is_folder else "string",
        title=env.name,
        description=description,
        required=env.required,
        default=None if env.required else default,  # without one, the text ${user_config.NAME} would arrive
        sensitive=env.may_be_secret and not is_folder,
    )


def as_json(value: Json) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def runtime_files(extras: Collection[str]) -> dict[str, bytes]:
    """Return the running copy of mcpsh, which may have come from a wheel, as a project that uv installs."""
    package = Path(base.__file__).parents[1]
    code = {
        f"src/mcpsh/{file.relative_to(package)}": file.read_bytes()
        for pattern in ("*.py", "*.bash")
        for file in package.rglob(pattern)
    }
    entry_point = Path(__file__).with_name(ENTRY_POINT).read_bytes()
    return {**code, ENTRY_POINT: entry_point, "pyproject.toml": _pyproject(extras).encode()}


def _pyproject(extras: Collection[str]) -> str:
    """Return a pyproject.toml whose project is mcpsh itself, so that uv never looks for that name in an index."""
    try:
        installed = metadata.distribution(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        fix = "Install it with pip, from a path or a git URL."
        raise McpshError("this mcpsh is not installed, so what it needs is unknown", fix) from None
    declared = [(*_EXTRA_MARKER.split(each), None)[:2] for each in installed.requires or ()]
    too_new = _FIRST_PYTHON_WITHOUT_NONO if "sandbox" in extras else _FIRST_PYTHON_UNTESTED
    project = {
        "name": _DISTRIBUTION,
        "version": base.__version__,
        "requires-python": f"{installed.metadata['Requires-Python']},<{too_new}",
        "dependencies": [requirement for requirement, extra in declared if not extra or extra in extras],
    }
    building = {"requires": ["hatchling"], "build-backend": "hatchling.build"}
    wheel = {"hatch": {"build": {"targets": {"wheel": {"packages": ["src/mcpsh"]}}}}}
    return tomlkit.dumps({"project": project, "build-system": building, "tool": wheel})
