"""`mcpsh install`, into a home folder of the test's own."""

import json
import os
import re
import subprocess
import sys
import tomllib
from functools import partial

import pytest

from mcpsh.authoring.install import client_file
from tests.support.commands import MCPSH, mcpsh
from tests.support.servers import meta

APPLICATIONS = "Library/Application Support" if sys.platform == "darwin" else ".config"

CLIENTS = {
    "claude-desktop": (f"{APPLICATIONS}/Claude/claude_desktop_config.json", "mcpServers", ""),
    "claude-code": (".claude.json", "mcpServers", "${API_PIN:-}"),
    "cursor": (".cursor/mcp.json", "mcpServers", "${env:API_PIN}"),
    "vscode": (f"{APPLICATIONS}/Code/User/mcp.json", "servers", "${env:API_PIN}"),
    "codex": (".codex/config.toml", "mcp_servers", None),
    "gemini": (".gemini/settings.json", "mcpServers", "${API_PIN}"),
    "opencode": (".config/opencode/opencode.json", "mcp", "{env:API_PIN}"),
    "zed": (".config/zed/settings.json", "context_servers", None),
    "windsurf": (".codeium/windsurf/mcp_config.json", "mcpServers", "${env:API_PIN}"),
    "cline": (".cline/data/settings/cline_mcp_settings.json", "mcpServers", ""),
}

SCRIPT = '# @server mine\n# @env PLACE\n# @env API_PIN? secret\n# @requires odd-program\n\n# @readonly\ntool_a() { odd-program; echo "$PLACE ${PWD##*/}"; }\n'


@pytest.fixture
def install(write, tmp_path):
    write("#!/bin/sh\necho odd", "odd bin/odd-program").chmod(0o755)
    write(SCRIPT, "pro jéct/tools.sh")
    homes = ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "CLINE_DIR", "CLINE_DATA_DIR")
    moved = dict.fromkeys((*homes, "WSL_DISTRO_NAME", "MCPSH_TOKEN"), "")
    env = {
        **moved,
        "HOME": str(tmp_path),
        "PATH": f"{tmp_path}/odd bin:{os.environ['PATH']}",
        "PLACE": 'a "b"\nc',
        "API_PIN": "pin-4711",
    }
    return lambda client, *flags, status=0, script=("tools.sh",), command="install", **more: mcpsh(
        command, *script, "--client", client, *flags, cwd=tmp_path / "pro jéct", env=env | more, status=status
    )


@pytest.fixture
def uninstall(install):
    return partial(install, command="uninstall")


def entry_in(text, client):
    entry = (tomllib.loads if client == "codex" else client_file.loads)(text)[CLIENTS[client][1]]["mine"]
    if client == "opencode":
        command, *args = entry.pop("command")
        entry |= {"command": command, "args": args, "env": entry.pop("environment")}
    return entry


def answer(command, env, cwd="/"):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "_meta": meta()}}
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, cwd=cwd, env=env)
    return json.loads(done.stdout)["result"]["content"][0]["text"]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_entry_starts_from_the_root_with_an_empty_environment(install, tmp_path, client):
    path, _, secret = CLIENTS[client]
    printed = install(client, "--print", "--read-only", "--timeout", "10").stdout
    assert not (tmp_path / path).exists()
    install(client, "--read-only", "--timeout", "10")
    written = (tmp_path / path).read_text()
    entry = entry_in(written, client)
    assert entry == entry_in(printed, client) and entry["args"][-3:] == ["--timeout", "10", "--read-only"]
    assert "4711" not in written and entry["env"].get("API_PIN") == secret
    assert entry.get("env_vars") == (["API_PIN"] if client == "codex" else None)
    assert answer([entry["command"], *entry["args"]], entry["env"]) == 'odd\na "b"\nc pro jéct'
    assert "Nothing changed" in install(client, "--read-only", "--timeout", "10").stdout
    assert (tmp_path / path).read_text() == written and not list(tmp_path.rglob("*.bak*"))


@pytest.mark.parametrize(
    ("client", "before"),
    [
        (
            "vscode",
            '\ufeff// mine\r\n{\r\n\t"servers": { // first\r\n\t\t"other": {"url": "http://a/*b*/"}, /* last */\r\n\t},\r\n\t"inputs": [],\r\n}\r\n',
        ),
        ("gemini", '{\n    "theme": "dark" // keep\n}'),
        ("cursor", ""),
        ("codex", '# mine\nmodel = "x"  # why\n\n[mcp_servers.other]\ncommand = "a" # keep\n\n[tui]\nb = 1\n'),
    ],
)
def test_everything_else_in_the_file_stays(install, write, tmp_path, client, before):
    real = write(before, "dotfiles/config")
    real.chmod(0o640)
    link = tmp_path / CLIENTS[client][0]
    link.parent.mkdir(parents=True)
    link.symlink_to(real)
    install(client)
    after = real.read_bytes().decode()
    remaining = iter(after)
    assert all(character in remaining for character in before), "something was removed"
    assert entry_in(after.lstrip("\ufeff"), client)["command"] == sys.executable
    assert (
        link.is_symlink()
        and real.stat().st_mode & 0o777 == 0o640
        and ("\r\n" in before) == (after.count("\n") == after.count("\r\n"))
    )
    assert real.with_name("config.bak").read_bytes().decode() == before


@pytest.mark.parametrize("client", ["claude-desktop", "codex"])
def test_a_secret_is_stored_when_asked_and_survives_the_next_run(install, tmp_path, client):
    install(client, "--env", "API_PIN")
    assert "Nothing changed" in install(client).stdout
    install(client, "--read-only")
    entry = entry_in((tmp_path / CLIENTS[client][0]).read_text(), client)
    assert entry["env"]["API_PIN"] == "pin-4711" and "--read-only" in entry["args"]


@pytest.mark.parametrize("client", ["cursor", "codex"])
def test_flags_survive_the_next_run_unless_it_is_forced(install, write, tmp_path, client):
    def installed():
        return entry_in((tmp_path / CLIENTS[client][0]).read_text(), client)

    env_file = str(write("PLACE=here", "settings.env"))
    install(client, "--read-only", "--cwd", tmp_path, "--timeout", "5", "--env-file", env_file, "--env", "EXTRA=1")
    before = installed()
    assert "Kept from the earlier entry: --cwd" in install(client, "--timeout", "7").stdout
    assert installed() == before | {"args": ["7" if word == "5" else word for word in before["args"]]}
    install(client, "--force")
    assert installed() == entry_in(install(client, "--print").stdout, client)


@pytest.mark.parametrize(
    ("client", "content"),
    [
        ("cursor", '{"mcpServers": {'),
        ("cursor", '{"mcpServers": []}'),
        ("cursor", b"\xff"),
        ("cursor", '{"mcpServers": {"mine": {"args": null}}}'),
        ("codex", "[broken"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_left_alone(install, write, client, content):
    path = write(content, CLIENTS[client][0])
    before = path.read_bytes()
    done = install(client, status=2)
    assert "left untouched" in done.stderr and entry_in(done.stdout, client)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_another_server_of_the_same_name_is_not_replaced_unasked(install, write):
    path = write('{"mcpServers": {"mine": {"command": "other"}}}', CLIENTS["cursor"][0])
    assert "--force" in install("cursor", status=2).stderr
    install("cursor", "--force")
    assert entry_in(path.read_text(), "cursor")["command"] == sys.executable


def test_a_value_that_the_client_would_expand_is_refused(install):
    assert "would expand" in install("gemini", "--env", "PLACE=$HOME", status=2).stderr
    assert "would expand" in install("opencode", "--env", "PLACE={file:x}", status=2).stderr


def test_a_later_env_file_wins_over_a_default_but_not_over_a_stored_value(install, write, tmp_path):
    write("# @server mine\n# @env DB default=dev\n# @env PLACE\n\ntool_a() { :; }", "pro jéct/tools.sh")
    install("cursor")
    assert "PLACE is in the entry" in install("cursor", "--env-file", write("DB=prod\nPLACE=x", "my.env")).stderr
    assert entry_in((tmp_path / CLIENTS["cursor"][0]).read_text(), "cursor")["env"].keys() == {"PATH", "PLACE"}


def test_edits_by_hand_survive(install, tmp_path):
    install("vscode")
    path = tmp_path / CLIENTS["vscode"][0]
    entry = entry_in(path.read_text(), "vscode")
    entry["args"][entry["args"].index("--cwd") + 1] = "${workspaceFolder}"
    entry["args"] += ["--watch", "--env-file", "${workspaceFolder}/.env"]
    entry["env"]["PATH"] += ":/opt/mine:${env:PATH}"
    path.write_text(json.dumps({"servers": {"mine": entry}}))
    assert "Nothing changed" in install("vscode").stdout


def test_a_second_run_loads_the_script_as_the_entry_does(install, write, tmp_path):
    write(
        '# @server mine\nset -e\ncat here; : "${A?} ${B?}"; test -z "${MCPSH_TOKEN-}"\ntool_a() { :; }',
        "pro jéct/tools.sh",
    )
    install(
        "cursor",
        "--cwd",
        write("", "data/here").parent,
        "--env-file",
        write("A=1\nMCPSH_TOKEN=t0ken", "my.env"),
        "--env",
        "B=2",
    )
    assert "Wrote mine" in install("cursor", "--read-only").stdout


def test_the_path_finds_interpreters_and_what_programs_call(install, write, tmp_path):
    write("#!/usr/bin/env odd-shell\nfar-program", "odd bin/odd-program")
    write('#!/bin/sh\nexec sh "$@"', "shells/odd-shell").chmod(0o755)
    write("#!/bin/sh\necho far", "far/far-program").chmod(0o755)
    write("#!/bin/sh\necho too old", "old/odd-shell").chmod(0o755)
    old = {"command": "mcpsh", "args": ["serve", "tools.sh"], "env": {"PATH": f"{tmp_path}/old:/usr/bin:/bin"}}
    for servers in ({}, {"mine": old}):
        path = write(json.dumps({"mcpServers": servers}), CLIENTS["cursor"][0])
        install("cursor", PATH=f"{tmp_path}/odd bin:.:{tmp_path}/shells:{tmp_path}/far:/usr/bin:/bin")
        entry = entry_in(path.read_text(), "cursor")
        assert answer([entry["command"], *entry["args"]], entry["env"]).startswith("far\n")
        assert "jéct" not in entry["env"]["PATH"]


def test_the_client_waits_longer_than_the_longest_call(install, write, tmp_path):
    write("# @timeout 20m\ntool_a() { :; }\n# @background\n# @timeout 5h\ntool_b() { :; }", "pro jéct/mine.sh")
    for client, flags, key, value in (
        ("codex", [], "tool_timeout_sec", 1230),
        ("gemini", ["--timeout", "1m"], "timeout", 600_000),
        ("zed", [], "timeout", 600),  # the most that it takes
        ("cline", [], "timeout", 1230),
        ("opencode", ["--timeout", "2m"], "timeout", 150_000),
        ("opencode", ["--job-wait", "3m"], "timeout", 210_000),  # with the earlier --timeout
        ("opencode", ["--job-wait", "1s"], "timeout", 210_000),  # never lowered
    ):
        install(client, *flags, script=["mine.sh"])
        assert entry_in((tmp_path / CLIENTS[client][0]).read_text(), client)[key] == value
    assert "may run for 1200 s" in install("claude-desktop", script=["mine.sh"]).stderr


def test_a_name_for_gemini_has_no_underscore(install, tmp_path):
    install("gemini", "--name", "a_b")
    assert client_file.loads((tmp_path / CLIENTS["gemini"][0]).read_text())["mcpServers"].keys() == {"a-b"}


@pytest.mark.parametrize(
    ("client", "file"), [("vscode", ".vscode/mcp.json"), ("codex", ".codex/config.toml"), ("zed", ".zed/settings.json")]
)
def test_a_portable_entry_works_in_a_clone(install, write, tmp_path, client, file):
    write("", "pro jéct/my.env")
    install(client, "--portable", "--env-file", "my.env")
    assert "Nothing changed" in install(client, "--portable").stdout
    clone = (tmp_path / "pro jéct").rename(tmp_path / "clone")
    written = (clone / file).read_text()
    assert not [word for word in (str(tmp_path), sys.prefix, "PATH", "bash", "4711", "\\n") if word in written]
    entry = entry_in(written, client)
    assert (entry.get("env_vars") or list(entry["env"])) == ["PLACE", "API_PIN"] * (client != "zed")
    command = [entry["command"], *(word.replace("${workspaceFolder}", str(clone)) for word in entry["args"])]
    env = {"PATH": f"{tmp_path}/odd bin:{os.path.dirname(MCPSH)}:/usr/bin:/bin", "PLACE": "theirs"}
    assert answer(command, env, cwd="/" if client == "vscode" else clone) == "odd\ntheirs clone"


def test_an_entry_of_this_machine_does_not_become_portable_unasked(install, tmp_path):
    install("claude-code", "--config", ".mcp.json", "--env", "API_PIN")
    assert "--force" in install("claude-code", "--portable", status=2).stderr
    install("claude-code", "--portable", "--force")
    assert "4711" not in (tmp_path / "pro jéct/.mcp.json").read_text()


def test_a_url_entry_names_the_token_and_keeps_what_was_added(install, write):
    url = "http://127.0.0.1:8000/mcp"
    path = write(json.dumps({"servers": {"mine": {"url": url, "headers": {"X-A": "1"}}}}), CLIENTS["vscode"][0])
    install("vscode", "--url", url.removesuffix("/mcp"), MCPSH_TOKEN="t0ken")
    headers = {"X-A": "1", "Authorization": "Bearer ${env:MCPSH_TOKEN}"}
    assert entry_in(path.read_text(), "vscode") == {"type": "http", "url": url, "headers": headers}
    assert "Nothing changed" in install("vscode", "--url", url, "--name", "mine", script=[]).stdout
    assert "another server" in install("vscode", "--url", f"{url}2", status=2).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("claude-desktop --portable", "reads no file of a project"),
        ("cursor --portable --cwd /", "a portable entry cannot name it"),
        ("cursor --portable --sandbox read=HERE/pro_jéct/a", "would not be portable"),
        ("cursor --portable --env API_PIN", "API_PIN is a secret"),
        ("cursor --portable --store postgresql://me:pin-4711@db/a", "may hold a password"),
        ("cursor --store postgresql://me:pin-4711@db/a", "--env MCPSH_STORE"),
        ("cursor --portable --env MCPSH_STORE=postgresql://me:pin-4711@db/a", "MCPSH_STORE is a secret"),
        ("claude-desktop --url http://localhost/mcp", "Connectors"),
        ("cursor --url localhost:8000", "not a web address"),
        ("cursor --url http://me:pin-4711@localhost/mcp", "could put a secret in the file"),
        ("cursor --url http://localhost/mcp --token-env pin-4711", "not the name of a variable"),
        ("cursor --url http://localhost/mcp --read-only", "--read-only cannot go with --url"),
    ],
)
def test_refusals(install, tmp_path, words, cause):
    said = install(*(word.replace("HERE/pro_", f"{tmp_path}/pro ") for word in words.split()), status=2).stderr
    assert cause in said and "pin-4711" not in said and not list(tmp_path.rglob("*.json"))


def test_a_server_for_http_is_installed_only_by_its_url(install, write):
    write('http = 8000\ncallers = "callers.toml"\n[[scripts]]\npath = "tools.sh"', "pro jéct/ops.toml")
    assert "with --url" in install("cursor", script=["ops.toml"], status=2).stderr
    assert "sends no token" in install("cursor", "--url", "http://localhost:8000", script=["ops.toml"]).stderr


def test_a_setting_that_only_a_variable_gives_is_not_lost_in_silence(install):
    said = install("cursor", "--print", "--timeout", "5", MCPSH_READ_ONLY="1", MCPSH_TIMEOUT="6").stderr
    assert "MCPSH_READ_ONLY is set here" in said and "MCPSH_TIMEOUT" not in said


def test_under_wsl_a_windows_client_gets_an_entry_that_enters_it(install, tmp_path):
    done = install("claude-desktop", WSL_DISTRO_NAME="Ubuntu")
    assert r"%APPDATA%\Claude" in done.stderr and not list(tmp_path.rglob("*.json"))
    entry = entry_in(done.stdout, "claude-desktop")
    assert [entry["command"], *entry["args"][:3]] == ["wsl.exe", "--distribution", "Ubuntu", "--exec"]
    let_in = {name: entry["env"][name] for name in entry["env"]["WSLENV"].replace("/u", "").split(":")}
    assert answer(entry["args"][3:], let_in) == 'odd\na "b"\nc pro jéct'
    words = "claude-desktop", "--config", tmp_path / "theirs.json"
    install(*words, "--read-only", WSL_DISTRO_NAME="Ubuntu")
    assert "Nothing changed" in install(*words, WSL_DISTRO_NAME="Ubuntu").stdout
    assert entry_in(words[2].read_text(), "claude-desktop")["args"] == [*entry["args"], "--read-only"]
    assert "wsl.exe" not in install("codex", "--print", WSL_DISTRO_NAME="Ubuntu").stdout


OTHER = '{"mcpServers": {"other": {"command": "é, ]"%s}}}'


@pytest.mark.parametrize(
    ("client", "before", "said"),
    [
        ("claude-desktop", (OTHER % "").encode("utf-8-sig"), "removed a byte order mark"),
        ("claude-code", (OTHER % ",\n").encode(), "removed trailing commas"),
        ("gemini", (OTHER % ",").encode("utf-8-sig"), "a byte order mark and removed trailing commas"),
        ("cursor", (OTHER % "").encode("utf-16"), "changed UTF-16 to UTF-8"),
        ("vscode", (OTHER % "").encode("utf-16-be"), "changed UTF-16 to UTF-8"),
    ],
)
def test_a_file_that_the_client_could_not_read_is_repaired(install, write, client, before, said):
    path = write(before, CLIENTS[client][0])
    assert said in install(client).stdout
    after = json.loads(path.read_bytes().decode())
    assert after["mcpServers"]["other"] == {"command": "é, ]"} and "mine" in after[CLIENTS[client][1]]
    assert path.with_name(f"{path.name}.bak").read_bytes() == before
    assert "Nothing changed" in install(client).stdout


@pytest.mark.parametrize(("client", "encoding"), [("claude-desktop", "utf-8-sig"), ("codex", "utf-16")])
def test_it_is_repaired_even_if_it_has_the_entry(install, tmp_path, client, encoding):
    install(client)
    path = tmp_path / CLIENTS[client][0]
    good = path.read_bytes()
    path.write_bytes(good.decode().encode(encoding))
    install(client)
    assert path.read_bytes() == good


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (b'{\n"url": "http://a" // mine\n}', "line 2 has a comment"),
        (b'{\n\n"a": "caf\xe9"}', "line 3 is not UTF-8"),
        (b'{"a": Infinity}', "Infinity, which JSON does not allow"),
    ],
)
def test_what_cannot_be_repaired_is_named(install, write, before, cause):
    path = write(before, CLIENTS["claude-desktop"][0])
    assert cause in install("claude-desktop", status=2).stderr and path.read_bytes() == before


@pytest.mark.parametrize("existing", [[], ["usual"], ["private"], ["usual", "private"]])
def test_claude_desktop_from_the_store_has_a_file_of_its_own(install, write, tmp_path, existing):
    package = "ada/AppData/Local/Packages/Claude_abc/LocalCache"
    (tmp_path / package).mkdir(parents=True)
    name = "Roaming/Claude/claude_desktop_config.json"
    files = {"usual": f"ada/AppData/{name}", "private": f"{package}/{name}"}
    for each in existing:
        write(json.dumps({"mcpServers": {each: {}}}), files[each])
    usual, private = (tmp_path / each for each in files.values())
    assert str(private) in install("claude-desktop", "--config", usual, WSL_DISTRO_NAME="Ubuntu").stdout
    assert json.loads(private.read_text())["mcpServers"].keys() == {"mine", *existing[-1:]}
    assert not usual.exists() or "mine" not in usual.read_text()
    assert "Nothing changed" in install("claude-desktop", "--config", usual, WSL_DISTRO_NAME="Ubuntu").stdout
    assert r"Packages\Claude_*\LocalCache" in install("claude-desktop", WSL_DISTRO_NAME="Ubuntu").stderr


def test_without_that_package_the_usual_file_is_written(install, tmp_path):
    usual = tmp_path / "ada/AppData/Roaming/Claude/claude_desktop_config.json"
    install("claude-desktop", "--config", usual, WSL_DISTRO_NAME="Ubuntu")
    assert entry_in(usual.read_text(), "claude-desktop")["command"] == "wsl.exe"


def test_watch_is_passed_on(install):
    assert entry_in(install("zed", "--watch", "--print").stdout, "zed")["args"][-1] == "--watch"


@pytest.mark.parametrize(
    ("client", "expected"),
    [
        ("zed", {"url": "http://localhost/mcp", "timeout": 90}),
        ("cline", {"type": "streamableHttp", "url": "http://localhost/mcp", "timeout": 90}),
        ("windsurf", {"serverUrl": "http://localhost/mcp", "headers": {"Authorization": "Bearer ${env:PIN}"}}),
    ],
)
def test_a_url_entry_has_the_keys_of_its_client(install, uninstall, tmp_path, client, expected):
    said = install(client, "--url", "http://localhost", "--token-env", "PIN").stderr
    assert entry_in((tmp_path / CLIENTS[client][0]).read_text(), client) == expected
    assert ("sends no token" in said) == ("headers" not in expected)
    assert "Removed mine" in uninstall(client, "--url", "http://localhost", script=[]).stdout


def test_an_entry_is_recognised_by_what_it_runs(install, uninstall, write, tmp_path):
    script = str(tmp_path / "pro jéct/tools.sh")
    others = {
        "linter": {"command": "shellcheck", "args": [script]},
        "both": {"command": "mcpsh", "args": ["serve", script, "/other.sh"]},
        "elsewhere": {"command": "mcpsh", "args": ["serve", "tools.sh"], "cwd": "/"},
        "broken": {"args": None},
    }
    old = {"command": "python", "args": ["-m", "mcpsh", "serve", "--read-only", script]}
    path = write(json.dumps({"mcpServers": others | {"a_b": old}}), CLIENTS["gemini"][0])

    def servers():
        return json.loads(path.read_text())["mcpServers"]

    assert "Wrote a_b" in install("gemini").stdout and "--read-only" in servers()["a_b"]["args"]
    assert "a_b is already" in install("gemini", "--name", "a_b").stdout
    install("gemini", "--name", "second")
    assert "second, a_b" in uninstall("gemini", status=2).stderr
    assert "no entry called linter that runs `mcpsh serve`" in uninstall("gemini", "--name", "linter", script=[]).stdout
    uninstall("gemini", "--name", "second", script=[])
    os.remove(script)
    assert "Removed a_b" in uninstall("gemini").stdout and servers() == others
    assert (
        "Nothing changed.\nThese entries run mcpsh, and --name removes one: both, elsewhere."
        in uninstall("gemini", script=["unknown.sh"]).stdout
    )


def test_uninstall_of_one_script_of_several_fails_and_says_how(install, uninstall, write, tmp_path):
    write("tool_b() { :; }", "pro jéct/more.sh")
    install("cursor", script=["tools.sh", "more.sh"])
    said = uninstall("cursor", status=2).stderr
    assert "serves more.sh, tools.sh" in said and "--name mine-more in place" in said
    assert "Removed mine-more" in uninstall("cursor", "--name", "mine-more", script=[]).stdout


def test_a_second_client_is_not_dropped_in_silence(install, uninstall, tmp_path):
    for command in (install, uninstall):
        assert "Give one --client" in command("zed", "--client", "cursor", status=2).stderr
    assert not list(tmp_path.rglob("*.json"))


MINE = '"mine": {"command": "mcpsh", "args": ["serve", "tools.sh"]}'
TABLE = '[mcp_servers.mine]\ncommand = "mcpsh"\nargs = ["serve", "tools.sh"]\n'


@pytest.mark.parametrize(
    ("client", "marked"),
    [
        ("vscode", f'\ufeff{{"servers": {{ // a<\r\n\t{MINE},>\r\n\t"b": {{}}, /* c */\r\n}}}}\r\n'),
        ("zed", f'// a\n{{"context_servers": {{\n  "b": {{}}<,> // c, d<\n  {MINE}>\n}}}}'),
        ("zed", f'{{"context_servers": {{// a\n<{MINE}>/* , */<,> "b": {{}}}}}}'),
        ("cursor", f'{{"mcpServers": {{<{MINE}>}}}}'),
        ("codex", f'# a\n<{TABLE}[mcp_servers.mine.env]\nA = "1"\n\n># About b\n[mcp_servers.b]\nurl = "c" # d\n'),
        ("codex", f'model = "a"\n<{TABLE}># About tui\n[tui]\nb = 1\n<[mcp_servers.mine.env]\nA = "1"\n>'),
    ],
)
def test_uninstall_removes_only_the_marked_text(uninstall, write, client, marked):
    before = re.sub("[<>]", "", marked).encode()
    path = write(before, CLIENTS[client][0])
    uninstall(client)
    assert path.read_bytes().decode() == re.sub("<[^>]*>", "", marked)
    assert path.with_name(f"{path.name}.bak").read_bytes() == before


def test_uninstall_makes_no_file_and_leaves_a_broken_one(uninstall, write, tmp_path):
    assert "has no entry that runs `mcpsh serve tools.sh`" in uninstall("cline").stdout
    assert not list(tmp_path.rglob("*.json"))
    path = write(f'{{"mcpServers": {{{MINE}', CLIENTS["cline"][0])
    assert "left untouched" in uninstall("cline", status=2).stderr and list(path.parent.iterdir()) == [path]


def test_a_disabled_tool_stays_so_and_a_glob_that_misses_is_reported(install, tmp_path):
    assert "matches no tool" not in install("cursor", "--disable", "a").stderr
    done = install("cursor", "--disable", "b")
    assert "--disable b matches no tool" in done.stderr and "--disable a --disable b" in done.stdout
    assert "Nothing changed" in install("cursor", "--disable", "a").stdout
    args = entry_in((tmp_path / CLIENTS["cursor"][0]).read_text(), "cursor")["args"]
    assert args[-4:] == ["--disable", "a", "--disable", "b"]


def test_a_stored_secret_can_be_read_only_by_its_owner(install, uninstall, write):
    path = write("{}", CLIENTS["cursor"][0])
    path.chmod(0o644)
    install("cursor", "--env", "PLACE=here")
    assert path.stat().st_mode & 0o777 == 0o644
    install("cursor", "--env", "API_PIN")
    uninstall("cursor")
    assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o600}


def test_a_default_stays_the_scripts_own(install, write, tmp_path):
    script = "# @server mine\n# @env REGION default=%s\n\ntool_a() { echo $REGION; }"
    write(script % "eu", "pro jéct/tools.sh")
    install("cursor", REGION="")
    write(script % "ap", "pro jéct/tools.sh")
    entry = entry_in((tmp_path / CLIENTS["cursor"][0]).read_text(), "cursor")
    assert answer([entry["command"], *entry["args"]], entry["env"]) == "ap"


def test_a_moved_script_keeps_its_entry(install, write, tmp_path):
    install("cursor", "--read-only", "--env", "API_PIN")
    moved = write(SCRIPT, "moved/tools.sh")
    assert "has another server" in install("cursor", script=[moved], status=2).stderr
    (tmp_path / "pro jéct/tools.sh").unlink()
    install("cursor", script=[moved])
    entry = entry_in((tmp_path / CLIENTS["cursor"][0]).read_text(), "cursor")
    assert {str(moved), "--read-only"} <= {*entry["args"]} and entry["env"]["API_PIN"] == "pin-4711"
