"""Replicas behind a real proxy."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import docs
from tests.support.proxy import nginx
from tests.support.servers import KIT, Http


def test_two_replicas_behind_nginx(tmp_path):
    """With the configuration that the manual gives."""
    key = {"MCPSH_STATE_KEY": "a shared signing key", "MCPSH_NO_AUTH": "1"}
    with Http(KIT, env=key) as one, Http(KIT, env=key) as two:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        site = (
            docs.block("http.md", "nginx")
            .replace(":8001", f":{one.port}")
            .replace(":8002", f":{two.port}")
            .replace(":8000", f":{port}")
        )
        with nginx(site, tmp_path):
            ask_one_and_answer_the_other(one, two, port)
            stop_one_under_load(one, two, port, tmp_path)


def ask_one_and_answer_the_other(one, two, port):
    params = {"name": "confirmed", "arguments": {"code": "echo ran", "what": "x"}}
    asked = one.http(one.message("tools/call", **params), port=port)[2]["result"]
    answer = {
        "requestState": asked["requestState"],
        "inputResponses": {"confirm": {"action": "accept", "content": {"confirm": True}}},
    }
    assert (
        one.http(one.message("tools/call", **params, **answer), port=port)[2]["result"]["content"][0]["text"] == "ran"
    )
    assert {replica.logged(tool="confirmed")["outcome"] for replica in (one, two)} == {"input_required", "ok"}


def stop_one_under_load(one, two, port, folder):
    under_way = threading.Event()

    def send(number):
        if number == 100:
            under_way.set()
        arguments = {"code": f"sleep 0.05; echo {number} | tee -a {folder}/ran"}
        status, _, body = one.http(one.message("tools/call", name="run", arguments=arguments), port=port)
        return body["result"]["content"][0]["text"] if status == 200 else status

    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(send, range(300))
        under_way.wait()
        one.process.terminate()
        assert list(answers) == [str(number) for number in range(300)]
    assert sorted(map(int, (folder / "ran").read_text().split())) == list(range(300))
    assert one.process.wait() == 0 and one.logged(tool="run") and two.logged(tool="run")
