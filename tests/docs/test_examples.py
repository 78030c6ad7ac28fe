"""The servers in tools/."""

import subprocess
import tarfile

import pytest

from tests.support import needs
from tests.support.commands import mcpsh
from tests.support.servers import Stdio

TOOLS = needs.ROOT / "tools"


@pytest.mark.parametrize("script", sorted(TOOLS.glob("*.sh")), ids=lambda path: path.name)
def test_check_finds_nothing(script):
    if script.name == "github.sh":
        needs.sandbox()
    assert "no findings" in mcpsh("check", script, "--strict").stdout


def test_git(bash, write, tmp_path):
    git = [needs.program("git"), "-C", tmp_path / "repo", "-c", "user.name=Ann", "-c", "user.email=ann@example.com"]
    for content, command in (
        ("", ["init", "-b", "main"]),
        ("", ["add", "."]),
        ("one\n", ["commit", "-am", "First"]),
        ("one\ntwo\n", ["commit", "-am", "Second"]),
    ):
        write(content, "repo/a b.txt")
        subprocess.run([*git, *command], check=True, capture_output=True)
    write("one\ntwo\nthree\n", "repo/a b.txt")
    outside = write("private", "outside")
    with Stdio(TOOLS / "git.sh", "--bash", bash, "--read-only", env={"GIT_REPO": str(tmp_path / "repo")}) as server:
        assert server.call("git_status").text == '## main\n M "a b.txt"'
        assert server.call("git_branches").text.startswith("main ")
        assert server.call("git_log", limit=1, author="Ann", paths=["a b.txt"]).text.endswith(" Ann: Second")
        assert "+two" in server.call("git_show").text and "+three" in server.call("git_diff").text
        assert "+three" not in server.call("git_diff", **{"from": "HEAD~", "to": "HEAD"}).text
        assert server.call("git_read", file="a b.txt", ref="HEAD~").text == "one"
        assert [server.call("git_grep", pattern=each).text for each in ("t.o", "-x")] == ["a b.txt:2:two", ""]
        assert server.call("git_blame", file="a b.txt", start=2).text.endswith("2) two")
        assert (
            server.call("git_log", ref="nope").code == server.call("git_read", file="nope").code == "resource_not_found"
        )
        assert server.call("git_log", ref="--output=x").code == "invalid_input"
        assert "private" not in str(server.call("git_diff", paths=[str(outside), "/dev/null"]))


def test_notes(bash, tmp_path):
    with Stdio(TOOLS / "notes.sh", "--bash", bash, env={"NOTES_DIR": str(tmp_path / "notes")}) as server:
        assert server.call("notes_search", phrase="milk")["structuredContent"] == {"names": []}
        assert server.call("notes_read", name="shop").code == "resource_not_found"
        first = server.call("notes_create", name="shop", text="Milk")["structuredContent"]["version"]
        assert server.call("notes_create", name="shop", text="Lost").code == "already_exists"
        assert server.call("notes_search", phrase="milk")["structuredContent"] == {"names": ["shop"]}
        second = server.call("notes_edit", name="shop", text="Eggs", version=first)["structuredContent"]["version"]
        assert server.call("notes_edit", name="shop", text="Lost", version=first).code == "stale_state"
        assert server.call("notes_read", name="shop")["structuredContent"] == {"text": "Eggs", "version": second}
        assert server.result("resources/read", uri="notes://shop")["contents"][0]["text"] == "Eggs"
        assert server.call("notes_read", name="../shop").code == "invalid_input"
    with Stdio(TOOLS / "notes.sh", "--bash", bash, env={"NOTES_DIR": "/dev/null/notes"}) as server:
        result = server.call("notes_create", name="a", text="b")
        assert (result.code, server.record_of(result)["level"]) == ("not_configured", "ERROR")


def test_tickets(bash, tmp_path):
    with Stdio(TOOLS / "tickets.sh", "--bash", bash, env={"BOOKINGS_FILE": str(tmp_path / "bookings")}) as server:
        too_young = server.call("check_age", show="cellar", age=12)
        assert (too_young.code, server.record_of(too_young)["status"]) == (
            "tool_error",
            1,
        ) and "ages 18 and over" in too_young.texts[0]
        results = [
            server.finish(id)
            for id in [server.start_call("book_tickets", show="cellar", numTickets=10, age=30) for _ in range(3)]
        ]
        assert [result.get("structuredContent", {}).get("total") for result in results] == [190, 190, None]
        assert server.call("list_shows").text.endswith("5 seats left)")


def test_files(bash, write, tmp_path):
    write("one\n-two\nthree\n", "root/docs/a.txt")
    write(b"GIF89a\xff", "root/b.gif")
    (tmp_path / "root/out").symlink_to(write("-two", "secret"))
    with Stdio(TOOLS / "files.sh", "--bash", bash, env={"FILES_ROOT": str(tmp_path / "root")}) as server:
        assert server.call("files_list", depth=2).text == "b.gif\ndocs/\ndocs/a.txt\nout"
        assert server.call("files_read", file="docs/a.txt", start=2, count=1).text == "-two"
        assert [server.call("files_search", phrase=each).text for each in ("-two", "none")] == ["docs/a.txt:2:-two", ""]
        assert server.call("files_get", file="b.gif")["content"][0]["type"] == "image"
        assert [server.call("files_read", file=each).code for each in ("out", "../secret", "docs")] == [
            "invalid_input",
            "invalid_input",
            "resource_not_found",
        ]


def test_backup(bash, write, tmp_path):
    for number in range(5):
        write("data", f"home/work/{number}")
    with Stdio(
        TOOLS / "backup.sh",
        "--bash",
        bash,
        env={"BACKUP_SOURCE": str(tmp_path / "home"), "BACKUP_DIR": str(tmp_path / "out")},
    ) as server:
        call = {"name": "backup_create", "arguments": {"folder": "work"}}
        assert server.converse(lambda _: {"action": "decline"}, **call).code == "permission_denied"
        assert server.call("backup_list").text == ""
        made = server.converse(lambda _: {"action": "accept", "content": {"confirm": True}}, **call)[
            "structuredContent"
        ]
        assert server.call("mcpsh_jobs").text.splitlines()[0].endswith("succeeded")
        assert server.call("backup_list").text.startswith(made["archive"])
    with tarfile.open(tmp_path / "out" / made["archive"]) as archive:
        assert len(archive.getnames()) == made["entries"] == 6


def test_sqlite(bash, tmp_path):
    needs.program("sqlite3")
    (database := tmp_path / "shop.db").touch()
    with Stdio(
        TOOLS / "sqlite.sh", "--bash", bash, "--cwd", tmp_path, client="opencode", env={"SQLITE_DB": str(database)}
    ) as server:

        def execute(sql, action="accept"):
            return server.converse(lambda _: {"action": action}, name="sqlite_execute", arguments={"sql": sql})

        def fields(tool, **arguments):
            return server.call(tool, **arguments)["structuredContent"]

        assert fields("sqlite_tables") == {"tables": []}
        create = """-- a comment first
            CREATE TABLE "it's" (id INTEGER PRIMARY KEY, name NOT NULL DEFAULT 'a,b', price REAL);
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 20000) INSERT INTO "it's" (id) SELECT i FROM n"""
        assert execute(create, "decline").code == "permission_denied"
        assert execute(create)["structuredContent"] == {"changes": 20000}
        assert "no such table" in execute("""DELETE FROM "it's"; DELETE FROM nope""").texts[0]
        assert fields("sqlite_tables") == {"tables": [{"name": "it's", "type": "table"}]}
        assert fields("sqlite_columns", table="it's")["columns"][:2] == [
            {"name": "id", "type": "INTEGER", "not_null": False, "primary_key": True},
            {"name": "name", "type": "", "not_null": True, "primary_key": False, "default": "'a,b'"},
        ]
        assert server.call("sqlite_columns", table="x'); SELECT ('1").code == "resource_not_found"
        assert fields("sqlite_query", sql="""SELECT * FROM "it's" LIMIT 1""") == {
            "rows": [{"id": 1, "name": "a,b", "price": None}]
        }
        assert fields("sqlite_query", sql="SELECT 1 id, 2 id;") == {"rows": [{"id": 1, "id:1": 2}]}
        assert "SCAN" in fields("sqlite_query", sql="""EXPLAIN QUERY PLAN SELECT * FROM "it's" """)["rows"][0]["detail"]
        assert server.call("sqlite_export", sql="SELECT 'a' || char(13) || 'b' v").text == 'v\n"a\\rb"'
        assert fields("sqlite_query", sql="SELECT 1 WHERE 0") == {"rows": []}
        assert server.call("sqlite_query", sql='SELECT * FROM "it\'s"').code == "result_too_large"
        id = server.call("sqlite_export", sql='SELECT * FROM "it\'s"')["_meta"]["mcpsh/output"]["id"]
        assert server.call("mcpsh_read", id=id, pattern="^12345,").text.endswith('12345,"a,b",\n')
        escapes = [
            ".shell touch made",
            "-cmd",
            "SELECT 1;\n.shell touch made",
            "SELECT writefile('made', 'x')",
            "ATTACH 'made' AS m",
            "VACUUM INTO 'made'",
        ]
        for sql in ('DELETE FROM "it\'s"', f"SELECT readfile('{database}')", *escapes):
            assert server.call("sqlite_export", sql=sql).code == "tool_error", sql
        assert all(execute(sql).code == "tool_error" for sql in escapes)
    assert not (tmp_path / "made").exists()
