"""Help for whoever writes a script: check, migrate and install.

The `@env` settings that whoever starts a server gives it: a client's entry, or a bundle's form.
"""

from mcpsh.calls.loaded import LoadedScript
from mcpsh.config.resolving import Config
from mcpsh.script.specs import Env


def declared(config: Config, scripts: list[LoadedScript]) -> list[Env]:
    """Less those that the .toml file sets. One value cannot stand for two scripts' defaults."""
    by_name: dict[str, Env] = {}
    for served, script in zip(config.scripts, scripts, strict=True):
        for env in (env for env in script.spec.env if env.name not in served.env):
            other = by_name.get(env.name, env)
            by_name[env.name] = env._replace(
                default=env.default if env.default == other.default else None,
                required=env.required or other.required,
                secret=env.secret or other.secret,
            )
    return list(by_name.values())
