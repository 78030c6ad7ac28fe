"""The .toml file, and how flags, variables and that file combine."""

import codecs
import json
import subprocess

import pytest

from tests.support.commands import listed, mcpsh
from tests.support.servers import Http, meta

SCRIPT = '# @env PLACE default=nowhere\n\n# @readonly\ntool_a() { echo "$PLACE ${PWD##*/}"; }\ntool_long() { printf %0100d 0; }\n'
TABLE = '[[scripts]]\npath = "bin/tools.sh"\n'


@pytest.fixture
def config(write):
    write(SCRIPT, "conf/bin/tools.sh")
    return lambda content: write(content, "conf/ops.toml")


def names(*words, **options):
    return [tool["name"] for tool in listed(*words, **options)["tools"]]


@pytest.mark.parametrize(
    ("flags", "variable", "in_env_file", "kept"),
    [([], "", "", 40), ([], "", 30, 30), ([], "20", 30, 20), (["--max-output", "10"], "20", 30, 10)],
)
def test_a_flag_beats_a_variable_which_beats_the_file(config, write, flags, variable, in_env_file, kept):
    write(f"MCPSH_MAX_OUTPUT={in_env_file}", "conf/.env")
    file = config(f'max-output = 40\nenv-file = ".env"\n{TABLE}')
    assert f" {100 - kept} of 100 " in mcpsh("call", file, "long", *flags, env={"MCPSH_MAX_OUTPUT": variable}).stdout


def test_paths_are_relative_to_the_file_and_a_scripts_env_wins(config):
    file = config(f'cwd = "bin"\n{TABLE}prefix = "p_"\nenv = {{ PLACE = "$(there)", PORT = 5432 }}')
    assert mcpsh("call", file, "p_a", cwd="/", env={"PLACE": "here"}).stdout == "$(there) bin\n"


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${LIVE}", "$a${B}"),
        ("at ${LIVE}/x", "at $a${B}/x"),
        ("${UNSET:-home}", "home"),
        ("$${LIVE} $$LIVE", "${LIVE} $LIVE"),
        ("pa$$word$2y$10$ABC", "pa$$word$2y$10$ABC"),
    ],
)
def test_a_scripts_env_takes_the_servers_variables(config, written, value):
    file = config(f'cwd = "bin"\n{TABLE}env = {{ PLACE = "{written}" }}')
    assert mcpsh("call", file, "a", env={"LIVE": "$a${B}"}).stdout == f"{value} bin\n"


def test_an_unset_variable_is_not_configured_despite_a_default(config, write):
    file = config(f'{TABLE}env = {{ PLACE = "${{LIVE}}/x" }}\n{TABLE}prefix = "other_"')
    said = mcpsh("call", file, "a", status=1).stderr
    assert "not_configured" in said and "the setting LIVE" in said
    mcpsh("call", file, "other_a")
    assert mcpsh("call", file, "a", "--env-file", write("LIVE=here", ".env")).stdout.startswith("here/x ")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (TABLE + 'env = { PLACE = "$LIVE" }', "Write ${NAME}"),
        (TABLE + 'env = { PLACE = "${env:LIVE}" }', "Write ${NAME}"),
        ('store = "${DATABASE_URL}"\n' + TABLE, "MCPSH_STORE"),
    ],
)
def test_a_variable_that_would_stay_as_text_stops_the_load(config, content, said):
    assert said in mcpsh("list", config(content), status=2).stderr


def test_a_setting_may_start_with_a_tilde(write, tmp_path):
    write("PLACE=there", "home/.env")
    done = mcpsh(
        "call", write(SCRIPT), "a", "--cwd=~", env={"HOME": str(tmp_path / "home"), "MCPSH_ENV_FILE": "~/.env"}
    )
    assert done.stdout == "there home\n"


@pytest.mark.parametrize("line", ["read-only = true", 'read_only = "yes"', 'disable = ["long"]', 'enable = "a,b"'])
def test_any_flag_is_a_key(config, line):
    assert names(config(f"{line}\n{TABLE}")) == ["a"]


def test_keys_that_are_only_for_serving(config, write):
    file = config(f'token-file = "token"\nallow-host = ["mcp.example"]\n{TABLE}')
    assert names(file) == ["a", "long"]  # with no such file
    write("a-token-for-tests\n", "conf/token")
    with Http(file) as server:
        tokens = ["Bearer a-token-for-tests", None]
        asked = [server.http(server.message("tools/list"), {"Host": "mcp.example", "Authorization": t}) for t in tokens]
    assert [status for status, _, _ in asked] == [200, 401]


@pytest.mark.parametrize(
    "save",
    [lambda t: t.replace("\n", "\r\n").encode(), lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")],
)
def test_the_file_as_people_save_it(config, save):
    assert listed(config(save(f'name = "café"\n{TABLE}')))["serverInfo"]["name"] == "café"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f'\ntimeuot = "30s"\n{TABLE}', "ops.toml:2: timeuot: there is no such key\n  fix: The nearest is timeout."),
        (f'token = "abc"\n{TABLE}', "The nearest is token-file."),
        (f'{TABLE}{TABLE}prefx = "a"', "ops.toml:5: prefx: there is no such key\n  fix: The nearest is prefix."),
        (f"{TABLE}read-only = true", "ops.toml:3: read-only: it is a key of the whole server\n  fix: Move it above"),
        (f'timeout = "soon"\n{TABLE}', "ops.toml:1: timeout: 'soon' is not a duration"),
        (f"timeout = true\n{TABLE}", "ops.toml:1: timeout: it takes a value"),
        (f"timeout = [1]\n{TABLE}", "ops.toml:1: timeout: [1] is not one word or number"),
        (f'read-only = "maybe"\n{TABLE}', "ops.toml:1: read-only: 'maybe' is neither on nor off"),
        (f"read-only = true\nread_only = false\n{TABLE}", "ops.toml:2: read_only: it is given twice"),
        (f"version = 1.10\n{TABLE}", "ops.toml:1: version: 1.1 is not text"),
        (f'cwd = "gone"\n{TABLE}', "conf/gone' is not a folder"),
        (f'{TABLE}\n[[scripts]]\npath = "gone.sh"', "ops.toml:5: path: there is no script "),
        ('[[scripts]]\npath = "ops.toml"', "cannot hold another"),
        ('\n[[scripts]]\nprefix = "a"', "ops.toml:2: this script has no path"),
        ('[scripts]\npath = "bin/tools.sh"', "ops.toml:1: scripts: it is not a list of tables"),
        (
            '[[script]]\npath = "bin/tools.sh"',
            "ops.toml:1: script: there is no such key\n  fix: The nearest is scripts.",
        ),
        (f'{TABLE}prefix = "a b"', "ops.toml:3: prefix: 'a b' cannot start"),
        (f'{TABLE}env = {{ "A=B" = "c" }}', 'ops.toml:3: env: "A=B" cannot be the name'),
        (f"{TABLE}env = {{ A = [1] }}", "the value of A is not plain text"),
        (f"{TABLE}\nprefix = db_", "ops.toml:4: the config file is not valid TOML"),
        (f'{TABLE}prefix = "open', "ops.toml:3: the config file is not valid TOML"),
        ("", "ops.toml: the config file names no script"),
    ],
)
def test_a_wrong_file_gives_the_place_the_cause_and_the_fix(config, content, said):
    done = mcpsh("serve", config(content), status=2)
    assert said in done.stderr and "\n  fix: " in done.stderr and not done.stdout


def test_a_missing_file_or_one_among_scripts(config, tmp_path):
    assert "cannot read the config file" in mcpsh("list", tmp_path / "none.toml", status=2).stderr
    assert "must stand alone" in mcpsh("list", config(TABLE), tmp_path / "conf/bin/tools.sh", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--disable", "tool_long"], {}),
        (["--enable", "tool_a*"], {}),
        (["--enable", "a", "--disable", "t*"], {}),
        ([], {"MCPSH_READONLY": "1"}),
        ([], {"MCPSH_DISABLE": "x long"}),
    ],
)
def test_settings_mean_what_they_plainly_say(config, flags, env):
    assert names(config(f"{TABLE}"), *flags, env=env) == ["a"]


@pytest.mark.parametrize("command", [["serve"], ["list"], ["check"], ["call", "a"]])
def test_an_unknown_variable_gets_a_warning_with_the_nearest(config, command):
    stderr = mcpsh(command[0], config(TABLE), *command[1:], env={"MCPSH_DISABEL": "private"}).stderr
    assert "MCPSH_DISABEL is no setting, and is ignored. The nearest is MCPSH_DISABLE." in stderr
    assert "private" not in stderr


def test_a_pattern_that_matches_nothing_gets_a_warning_with_the_nearest(config):
    stderr = mcpsh("list", config(f'disable = ["long", "p_a"]\n{TABLE}prefix = "p_"')).stderr
    assert stderr.count("matches no tool") == 1 and "--disable long matches no tool. The nearest is p_long." in stderr


def installed(tmp_path, *words):
    mcpsh("install", *words, "--client", "cursor", "--config", tmp_path / "mcp.json", cwd=tmp_path)
    [entry] = json.loads((tmp_path / "mcp.json").read_text())["mcpServers"].values()
    return entry


def answer_of(entry, tool):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "_meta": meta()}}
    command = [entry["command"], *entry["args"]]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, cwd="/", env=entry["env"])
    return json.loads(done.stdout)["result"]["content"][0]["text"]


def test_install_leaves_to_the_file_what_the_file_says(config, write, tmp_path):
    write("PLACE=there", "conf/.env")
    config(f'cwd = "bin"\nenv-file = ".env"\n{TABLE}')
    entry = installed(tmp_path, "conf/ops.toml")
    assert answer_of(entry, "a") == "there bin"
    assert installed(tmp_path, "conf/ops.toml") == entry


def test_install_of_several_scripts_keeps_each_ones_default(config, write, tmp_path):
    write("# @env PLACE default=elsewhere\n\ntool_b() { echo $PLACE; }", "b.sh")
    entry = installed(tmp_path, "conf/bin/tools.sh", "b.sh")
    assert [answer_of(entry, tool) for tool in "ab"] == [f"nowhere {tmp_path.name}", "elsewhere"]
