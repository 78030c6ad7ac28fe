"""The detached process that runs one job: `python -m mcpsh.server.job_runner ID LOCK`, with its orders on stdin."""

import os
import sys


def main() -> None:
    """It leaves its parent first, and imports later: a client may end its server's whole tree, and the server waits."""
    orders = sys.stdin.buffer.read()
    if os.fork():
        os._exit(0)
    os.set_inheritable(int(sys.argv[2]), False)  # the lock has to end with this process

    import pickle

    import anyio

    from mcpsh.server import job_host

    anyio.run(job_host.run_one, sys.argv[1], pickle.loads(orders))


if __name__ == "__main__":
    main()
