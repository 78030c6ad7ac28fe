"""The floor: mcpsh's engine with nothing around it. Run it as `python host.py SCRIPT`.

It has a resident bash, workers that are forked ahead in their own process groups, a request file and FIFOs. It
validates, limits, masks and logs nothing, so it is only for measuring what those duties cost.
"""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import deque

SLOTS = 32
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "nap", "big")]

folder = tempfile.mkdtemp()
loop = asyncio.new_event_loop()
waiting, partial_lines = deque(), {}


def read_lines(descriptor):
    data = os.read(descriptor, 1 << 16)
    if not data:
        loop.stop()
    *lines, partial_lines[descriptor] = (partial_lines.get(descriptor, b"") + data).split(b"\n")
    return lines


def reply(id, result):
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", "id": id, "result": result}).encode() + b"\n")
    sys.stdout.buffer.flush()


def open_fifo(path):
    os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class Slot:
    def __init__(self, number):
        self.chunks = []
        self.orders, self.out, self.err = (open_fifo(f"{folder}/{number}.{kind}") for kind in ("orders", "out", "err"))
        self.request = os.open(f"{folder}/{number}.request", os.O_RDWR | os.O_CREAT, 0o600)
        loop.add_reader(self.out, self.read_output)

    def read_output(self):
        try:
            while True:
                self.chunks.append(os.read(self.out, 1 << 16))
        except BlockingIOError:
            pass

    def start(self, message):
        self.id, params = message["id"], message["params"]
        value = params.get("arguments", {}).get("text", "").replace("\\", "\\\\").replace("\n", "\\n")
        os.pwrite(self.request, f"{params['name']}\n{value}\n".encode(), 0)
        os.write(self.orders, b"\n")
        self.timeout = loop.call_later(60, loop.stop)

    def finish(self, status):
        self.timeout.cancel()
        self.read_output()
        text, self.chunks = b"".join(self.chunks).decode(errors="replace"), []
        reply(self.id, {"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": status != 0})
        if waiting:
            self.start(waiting.popleft())
        else:
            idle.append(self)


def on_requests():
    for message in map(json.loads, read_lines(0)):
        if message["method"] != "tools/call":
            reply(message["id"], {"tools": TOOLS})
        elif idle:
            idle.pop(-min(2, len(idle))).start(message)  # the last slot is still forking its next worker
        else:
            waiting.append(message)


def on_exits():
    for number, status in map(bytes.split, read_lines(shell.stdout.fileno())):
        slots[int(number)].finish(int(status))


slots = [Slot(number) for number in range(SLOTS)]
idle = slots[:]
shell = subprocess.Popen(
    ["bash", os.path.join(os.path.dirname(__file__), "slots.bash"), folder, str(SLOTS), sys.argv[1]],
    stdin=subprocess.DEVNULL,
    stdout=subprocess.PIPE,
    process_group=0,
)
loop.add_reader(0, on_requests)
loop.add_reader(shell.stdout.fileno(), on_exits)
loop.add_signal_handler(signal.SIGTERM, loop.stop)
try:
    loop.run_forever()
finally:
    os.killpg(shell.pid, signal.SIGKILL)  # a slot that is still starting would wait for ever to open its FIFO
    shutil.rmtree(folder)
