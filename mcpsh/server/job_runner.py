"""The detached process that runs one job: `python -m mcpsh.server.job_runner ID LOCK`, with its config on stdin."""

import os
import sys


def main() -> None:
    """Detach, and only then import: the server waits for the fork, and a client may end its whole process tree."""
    config = sys.stdin.buffer.read()
    if os.fork():
        os._exit(0)
    os.set_inheritable(int(sys.argv[2]), False)  # the lock has to end with this process

    import pickle

    import anyio

    from mcpsh.server import job_host

    anyio.run(job_host.run_one, sys.argv[1], pickle.loads(config))


if __name__ == "__main__":
    main()
