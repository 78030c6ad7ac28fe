"""The commands for a script's author: `check`, `migrate`, `install` and `bundle`."""

from mcpsh.base.errors import Location
from mcpsh.config.resolving import Config
from mcpsh.loading.script import LoadedScript
from mcpsh.script.specs import Env


def declared_settings(config: Config, scripts: list[LoadedScript]) -> list[Env]:
    """Return the `@env` settings that the .toml file does not set. If two scripts' defaults differ, there is none."""
    by_name: dict[str, Env] = {}
    for served, script in zip(config.scripts, scripts, strict=True):
        secrets, where = {env.name for env in script.spec.env if env.secret}, Location(config.file or script.path)
        needed = [Env(each, True, None, name in secrets, f"For {name}", where) for name, each in served.references()]
        fetched = {env.name: env for env in script.spec.env if env.command}  # that holds for a sourced file's tag too
        for env in (*(fetched.get(env.name, env) for env in script.spec.env if env.name not in served.env), *needed):
            other = by_name.get(env.name, env)
            by_name[env.name] = env._replace(
                default=env.default if env.default == other.default else None,
                required=env.required or other.required,
                secret=env.secret or other.secret,
            )
    return list(by_name.values())
