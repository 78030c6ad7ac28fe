"""What `mcpsh bundle` puts in, leaves out and refuses. tests/interop has a bundle installed and called."""

import json
import os
import tomllib
import zipfile

import pytest

from tests.support import legacy_servers, needs
from tests.support.commands import mcpsh

TOOL = "tool_a() { :; }\n"
VALUE = "hunter2-4711"


@pytest.fixture
def bundle(write, tmp_path):
    def run(files, *words, **options):
        for name, content in files.items():
            write(content.replace("HERE", str(tmp_path)), name)
        return mcpsh("bundle", *words, "-o", "out.mcpb", cwd=tmp_path, **options)

    return run


@pytest.fixture
def inside(tmp_path):
    def read(name=None):
        with zipfile.ZipFile(tmp_path / "out.mcpb") as archive:
            own = {each.removeprefix("scripts/") for each in archive.namelist() if each.startswith("scripts/")}
            return archive.read(name).decode() if name else own

    return read


def test_it_has_what_the_script_needs_and_nothing_that_lies_beside_it(bundle, inside, write, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/linked.sh").symlink_to(write("linked() { :; }", "elsewhere/real.sh"))
    files = {
        "app/tools.sh": 'source "$MCP_SCRIPT_DIR/../lib/a.sh"\nsource ./linked.sh\n# @input-schema in.json\n'
        'tool_a() { . "$(dirname "$0")/late.sh"; echo >>"$MCP_SCRIPT_DIR/calls.txt"; }',
        "app/in.json": '{"type": "object"}',
        "app/late.sh": 'f() { local here; source "$here/later.sh"; }',
        "app/later.sh": "",
        "lib/a.sh": "",
        **dict.fromkeys(("app/.env", "app/notes.md", "app/calls.txt", "lib/unused.sh"), "stray"),
        **dict.fromkeys(("app/data/a.txt", "app/data/.git/config", "app/data/a.txt~", "app/data/prod.env"), "data"),
    }
    done = bundle(files, "app/tools.sh", "--include", "app/data")
    wanted = {f"app/{name}" for name in "tools.sh linked.sh in.json late.sh later.sh data/a.txt".split()} | {"lib/a.sh"}
    assert inside() == wanted == set(done.stdout.split("and:")[1].split())
    assert done.stderr.count("Left out") == 3 and "app/data/prod.env" in done.stderr
    assert "nono" not in inside("pyproject.toml") and "pytest" not in inside("pyproject.toml")
    assert '">=3.11,<3.16"' in inside("pyproject.toml")
    first = (tmp_path / "out.mcpb").read_bytes()
    bundle(files, "app/tools.sh", "--include", "app/data")
    assert (tmp_path / "out.mcpb").read_bytes() == first


def test_settings_become_a_form_with_nothing_of_this_machine(bundle, inside, tmp_path):
    script = (
        "# @server mine v1.2\n# @env PLACE Where\n# @env MODE default=fast\n# @env DIR default=~/notes\n# @env PATH?\n\n"
        "# @env PIN secret\n# @param file path root=$DIR\n# @readonly\ntool_a() { :; }\ntool_drop() { :; }"
    )
    env = {"PLACE": VALUE, "PIN": VALUE, "HOME": str(tmp_path)}
    bundle({"tools.sh": script}, "tools.sh", "--read-only", env=env)
    manifest = json.loads(inside("manifest.json"))
    form = {
        name: tuple(map(field.get, ("type", "required", "default", "sensitive")))
        for name, field in manifest["user_config"].items()
    }
    assert form == {
        "PLACE": ("string", True, None, False),
        "MODE": ("string", False, "fast", False),
        "DIR": ("directory", False, "", False),
        "PIN": ("string", False, "", True),
    }
    assert manifest["version"] == "1.2.0" and manifest["tools"] == [{"name": "a"}]
    assert not [word for word in (VALUE, str(tmp_path)) if word in inside("manifest.json") + inside("serve.json")]


def test_a_sandbox_brings_its_extra_and_its_variables(bundle, inside, tmp_path):
    needs.sandbox()
    files = {"tools/a.sh": TOOL, "ops.toml": '[[scripts]]\npath = "tools/a.sh"\nsandbox = "read=$DATA"', "data/a": ""}
    bundle(files, "ops.toml", env={"DATA": str(tmp_path / "data")})
    manifest = json.loads(inside("manifest.json"))
    assert inside() == {"ops.toml", "tools/a.sh"} and manifest["compatibility"]["platforms"] == ["darwin", "linux"]
    assert manifest["user_config"]["DATA"]["required"]
    [nono] = [each for each in tomllib.loads(inside("pyproject.toml"))["project"]["dependencies"] if "nono" in each]
    assert "extra" not in nono
    assert tomllib.loads(inside("pyproject.toml"))["project"]["requires-python"] == ">=3.11,<3.15"


def test_a_legacy_server_has_its_core_and_its_lists(bundle, inside, write):
    bundle({}, legacy_servers.install(write))
    assert inside() == {"server.sh", "mcpserver_core.sh", "tools.json", "config.json"}


@pytest.mark.parametrize(
    ("script", "others", "words", "cause"),
    [
        ("source HERE/lib.sh", {"lib.sh": ""}, [], "tools.sh:1: HERE/lib.sh is a path of this machine"),
        (
            'source "$(echo HERE)/lib.sh"',
            {"lib.sh": "A=1"},
            [],
            "it reads HERE/lib.sh, which is a path of this machine",
        ),
        ('f() { cat "$MCP_SCRIPT_DIR/a b.txt"; }', {"a b.txt": ""}, [], "--include 'a b.txt'"),
        ('D=$(dirname "$0")/d\nf() { source "$D/$1.sh"; }', {"d/a.sh": "", "d/b.sh": ""}, [], "--include d."),
        ("# @requires ./helper\n", {"helper": ""}, [], "--include helper"),
        ("n=on; if [[ -f $n ]]; then tool_b() { :; }; fi", {"on": ""}, [], "the tool b is lost"),
        ("n=off; [[ -f $n ]] || tool_b() { :; }", {"off": ""}, [], "the tool b would be served too"),
        (': "${PIN:?}"', {}, [], "declare variables with @env"),
        ("source ./.env", {".env": "A=1"}, [], ".env: this is the kind of file that holds secrets"),
        ("# @env PIN secret\n", {"a.txt": f"is {VALUE}"}, ["--include", "a.txt"], "the value of the secret PIN"),
        ("# @env CODE secret default=42\n", {}, [], "the value of the secret CODE"),
        (f"f() {{\n  GH_TOKEN={VALUE} gh\n}}", {}, [], "the value of the secret GH_TOKEN"),
        (f"DB=postgres://me:{VALUE}@db", {}, [], "a URL with a password"),
        ("", {"d/k": "-----BEGIN PRIVATE KEY-----\nAAAAAAAAAAAA"}, ["--include", "d"], "a private key"),
        ("", {"a.json": f'{{"api_key": "{VALUE}"}}'}, ["--include", "."], "the value of the secret api_key"),
        (f"f() {{ curl -H 'Authorization: Bearer {VALUE * 2}'; }}", {}, [], "an access token"),
        ("source $MCP_SCRIPT_DIR/lib.sh", {"lib.sh": "A=1"}, [], "a client's folder may have a space"),
        ("", {"mine": "A=1"}, ["--env-file", "mine", "--include", "mine"], "the kind of file that holds secrets"),
        ("", {}, ["--include", "absent"], "cannot include this: No such file"),
        ("", {}, ["--cwd", "/"], "the working directory / would not be in the bundle"),
        ("", {}, ["--store", "jobs"], "Leave out --store"),
        ("", {}, ["--audit-log", "audit"], "Leave out --audit-log"),
    ],
)
def test_refusals(bundle, tmp_path, script, others, words, cause):
    done = bundle({"tools.sh": f"{script}\n{TOOL}", **others}, "tools.sh", *words, status=2, env={"PIN": VALUE})
    assert cause.replace("HERE", str(tmp_path)) in done.stderr and VALUE not in done.stderr
    assert not list(tmp_path.glob("*.mcpb"))


@pytest.mark.parametrize("line", ['env-file = "mine"', 'callers = "mine"', 'audit-log = "mine"', "metrics = true"])
def test_a_config_file_of_this_machine_is_refused(bundle, line):
    files = {"a.sh": TOOL, "mine": "", "ops.toml": f'{line}\n[[scripts]]\npath = "a.sh"'}
    assert f"its {line.split()[0]} is of this machine" in bundle(files, "ops.toml", status=2).stderr


def test_the_files_of_a_teams_server_never_go_in(bundle, inside, write, tmp_path):
    script = write(f"{TOOL}# @background\ntool_b() {{ :; }}", "tools.sh")
    token = mcpsh("token", "ada", "--callers", tmp_path / "people").stdout
    mcpsh("call", script, "a", "--audit-log", tmp_path / "record")
    mcpsh("jobs", script, "--store", tmp_path / "kept")
    files = {"hers": token, "random": "5f" * 32, "shared": "named by a variable", "state.key": "of any form"}
    write((tmp_path / "kept/jobs.db").read_bytes(), "copy")
    env, known_by_content = {"MCPSH_TOKEN_FILE": "shared"}, ("people", "record", "hers", "random", "copy")
    said = bundle(files, "tools.sh", "--include", ".", env=env, status=2).stderr
    assert all(f"/{name}: this file holds" in said for name in known_by_content)
    done = bundle({}, "tools.sh", "--include", ".", *(f"--exclude={name}" for name in known_by_content), env=env)
    assert inside() == {"tools.sh"} and done.stderr.count("Left out") == 3


def test_a_token_file_that_the_script_names_never_goes_in(bundle, inside):
    script = """# @env PIN secret from='cat "$MCP_SCRIPT_DIR/d"'

tool_a() {
  GH_TOKEN=$(cat "$MCP_SCRIPT_DIR/a") gh
  read -r PIN <"$MCP_SCRIPT_DIR/b"
  curl -H "Authorization: Bearer $(<"$MCP_SCRIPT_DIR/c")" -d @- <"$MCP_SCRIPT_DIR/body"
  cat "$MCP_SCRIPT_DIR/gh_token.txt" "$MCP_SCRIPT_DIR/version"
}"""
    secrets = dict.fromkeys(["a", "b", "c", "d", "gh_token.txt"], "plainword\r\n")
    files = {"tools.sh": script, "body": "{}", "version": "1.2.3", **secrets}
    for words in ([], ["--include", "."], [f"--include={name}" for name in files]):
        said = bundle(files, "tools.sh", *words, status=2).stderr
        assert said.count("a bundle holds no secret") >= 4 and "--include a" not in said
    bundle({}, "tools.sh", "--include", ".", *(f"--exclude={name}" for name in secrets if name != "d"))
    assert inside() == {"tools.sh", "body", "version"}


def test_what_the_server_runs_without_can_be_excluded(bundle, inside):
    script = f"if [[ -f ./.env ]]; then source ./.env; fi\nf() {{ cat state.db; }}\n{TOOL}"
    bundle(
        {"tools.sh": script, ".env": "A=1", "state.db": ""}, "tools.sh", "--exclude", ".env", "--exclude", "state.db"
    )
    assert inside() == {"tools.sh"}


def test_only_a_bundle_is_overwritten(bundle, tmp_path):
    assert "is no bundle" in bundle({"tools.sh": TOOL, "out.mcpb": "mine"}, "tools.sh", status=2).stderr
    assert (tmp_path / "out.mcpb").read_text() == "mine" and sorted(os.listdir(tmp_path)) == ["out.mcpb", "tools.sh"]


def test_code_that_only_handles_a_secret_is_bundled(bundle, inside):
    script = (
        '# @env API_TOKEN secret\n\n: "${API_TOKEN:?}" "${API_TOKEN:-}"\nexport GH_TOKEN=$API_TOKEN\n'
        'tool_a() { local next_token=first_page; curl -H "Authorization: Bearer $API_TOKEN" "https://me:$API_TOKEN@a"; }'
    )
    bundle({"tools.sh": script}, "tools.sh", env={"API_TOKEN": VALUE})
    assert inside() == {"tools.sh"}
