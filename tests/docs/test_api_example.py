"""tools/api.sh, against a server on loopback."""

import http.server
import json
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from tests.support import needs
from tests.support.servers import Stdio


@pytest.fixture
def api(bash):
    """Yield `call`, which calls a tool while the API gives the answer that it names, and the API's `requests`."""
    needs.program("curl"), needs.program("jq")
    answers, requests = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.command, self.path, self.headers["Authorization"], sent and json.loads(sent)))
            status, headers, body = answers.pop()
            if status:  # otherwise it hangs up
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    def call(answer, tool, **arguments):
        answers[:] = [answer]
        return server.call(tool, **{"repo": "acme/shop", **arguments})

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        env = {"API_URL": f"http://127.0.0.1:{web.server_port}", "API_TOKEN": "t0ken-4711", "no_proxy": "*"}
        try:
            with Stdio(needs.ROOT / "tools/api.sh", "--bash", bash, env=env) as server:
                yield SimpleNamespace(call=call, requests=requests)
        finally:
            web.shutdown()


def test_requests_and_pages(api):
    issue = {"number": 7, "title": "Slow", "state": "open", "body": None}
    first = api.call((200, {"Link": '<x?page=2>; rel="next"'}, [issue]), "issue_list")
    assert first["structuredContent"] == {"issues": [{"number": 7, "title": "Slow"}], "next_page": 2}
    assert api.call((200, {}, []), "issue_list", page=2)["structuredContent"] == {"issues": []}
    assert api.call((200, {}, issue), "issue_read", number=7).text == "Slow (open)"
    title = '@a "b"\n$(c)'
    assert api.call((201, {}, issue), "issue_create", title=title)["structuredContent"] == {"number": 7}
    for repo in ("acme/..", "acme/shop/../../user", "acme/shop?a="):
        assert api.call(None, "issue_list", repo=repo).code == "invalid_input"
    assert api.requests == [
        ("GET", "/repos/acme/shop/issues?state=open&page=1", "Bearer t0ken-4711", b""),
        ("GET", "/repos/acme/shop/issues?state=open&page=2", "Bearer t0ken-4711", b""),
        ("GET", "/repos/acme/shop/issues/7", "Bearer t0ken-4711", b""),
        ("POST", "/repos/acme/shop/issues", "Bearer t0ken-4711", {"title": title, "body": ""}),
    ]


def test_statuses_become_failure_codes(api):
    for status, headers, code, seconds in (
        (401, {}, "auth_required", None),
        (403, {}, "permission_denied", None),
        (403, {"X-RateLimit-Remaining": "0"}, "rate_limited", None),
        (403, {"retry-after": "5"}, "rate_limited", 5),
        (404, {}, "resource_not_found", None),
        (409, {}, "stale_state", None),
        (418, {}, "internal_error", None),
        (429, {"Retry-After": "30"}, "rate_limited", 30),
        (503, {"Retry-After": "2"}, "retryable_transient_error", 2),
        (None, {}, "retryable_transient_error", None),
    ):
        result = api.call((status, headers, b"<html>"), "issue_list")
        assert (result.code, json.loads(result.texts[-1]).get("retry_after_seconds")) == (code, seconds), status
    dated = api.call((429, {"Retry-After": formatdate(time.time() + 600, usegmt=True)}, {}), "issue_read", number=1)
    assert json.loads(dated.texts[-1])["retry_after_seconds"] in range(400, 602)
    rejected = api.call((422, {}, {"message": "Too long for t0ken-4711"}), "issue_create", title="a")
    assert rejected.code == "invalid_input" and "(Too long for ***)" in rejected.texts[0]
    assert "may have made the change" in api.call((502, {}, {}), "issue_create", title="a").texts[0]
    assert api.call((200, {}, b"<html>"), "issue_list")["isError"]
