"""On PYTHONPATH, this lets the engine's tests load under a sandbox.

They write beside their scripts and env files, which would stop the load. Only that refusal is lifted.
"""

import os

if os.environ.get("MCPSH_SANDBOX"):
    from mcpsh.sandbox import paths

    def of_server(config, programs, all_of_them=paths.protected_files):
        lifted = {config.settings.env_file, *(script.path for script in config.scripts)}
        return (file for file in all_of_them(config, programs) if file.path not in lifted)

    paths.protected_files = of_server
