"""Measures what masking, a cached secret and a function's own sandbox add to a call.

Run it as `python -m tests.benchmark.secrets`. It prints a Markdown table, and exits 1 on a miss.
"""

import base64
import json
import random
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.benchmark.driver import StdioServer
from tests.benchmark.report import echoes, print_table
from tests.support.commands import MCPSH

ROUNDS, BATCH = 100, 10
ECHO = '# @param text string\ntool_echo() { printf %s "$text"; }\n'


def compare(folder, scripts, calls):
    """Return each script's median call. The servers take turns, so that other load falls on all of them alike."""
    with ExitStack() as stack:
        servers = []
        for number, content in enumerate(scripts):
            (script := folder / f"{number}.sh").write_text(content)
            servers.append((stack.enter_context(StdioServer([MCPSH, "serve", script])), []))
        for _ in range(ROUNDS):
            for number, (server, times) in enumerate(servers):
                times += server.run(calls(number))
    return [median(times) for _, times in servers]


def masking(folder, write):
    """The result is 1 MB of log lines, as `write` makes them, with each secret in it once."""
    choose = random.Random(0)
    secrets = [f"key_{base64.b64encode(choose.randbytes(27), b'ab').decode()}" for _ in range(10)]
    lines = [
        write({"id": choose.randbytes(8).hex(), "path": f"/a%20b/{n}", "said": f'"job {n}" is {n % 100}% done\n'})
        for n in range(20_000)
    ]
    for number, secret in enumerate(secrets):
        lines[number * 1000] = secret
    plain = masked = "\n".join(lines)[:1_000_000].rstrip()
    for secret in secrets:
        masked = masked.replace(secret, "***")
    (folder / "result").write_text(plain)
    tool = f"tool_dump() {{ cat {folder}/result; }}\n"
    header = "".join(f"# @env KEY_{number} secret default={secret}\n" for number, secret in enumerate(secrets))
    return compare(folder, [tool, f"{header}\n{tool}"], lambda number: [("dump", {}, (plain, masked)[number])])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cached = f"# @env TOKEN secret from='echo a-token-of-some-$((6 * 7))-characters'\n\n{ECHO}"
        confined = f"# @sandbox\n\n# @sandbox net=localhost\n{ECHO}"
        plain, with_secret, with_policy = compare(folder, [ECHO, cached, confined], lambda _: echoes(BATCH))
        escaped = masking(folder, json.dumps)
        bare = masking(folder, lambda fields: re.sub(r'[%"\n]', " ", " ".join(fields.values())))
    rows = [
        (name, ms, without, ms / without, target, ms / without <= target)
        for name, ms, without, target in (
            ("A call with a cached `from=` secret", with_secret, plain, 1.1),
            ("A call with its own `@sandbox`", with_policy, plain, 1.1),
            ("1 MB of plain text, with ten secrets", *reversed(bare), 2),
            ("1 MB of JSON with escapes, with ten secrets", *reversed(escaped), 2),
        )
    ]
    print_table(["What", "Median, ms", "Without it, ms", "Times", "At most", "Met"], rows)
    sys.exit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()
