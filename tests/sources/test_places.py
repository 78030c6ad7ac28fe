"""What a parameter accepts, by where its value goes."""

import pytest

from tests.support.commands import load

TEXT, WORD, CODE = "operand", "word", None

# A recipe's line, with a parameter x
JUST_LINES = {
    TEXT: [
        "echo {{quote(x)}}",
        "echo --name={{ quote(x + '.txt') }} >{{quote(x)}}",
        "echo $(cat {{quote(x)}})",
        'echo "$x" "$1" "$@"',
        "[ -f {{quote(x)}} ]",
        "declare -A a; echo ${a[$x]}",
        "python -m pytest {{quote(x)}}",
        "echo {{ if x == 'a' { 'b' } else { 'c' } }}",
        "awk '{print $1}' file",
    ],
    WORD: [
        "echo {{x}}",
        "echo '{{x}}' {{quote(x)}}",
        'echo "{{quote(x)}}"',
        "echo '{{quote(x)}}'",
        "echo `cat {{quote(x)}}`",
        "echo \\{{quote(x)}}",
        "echo a # {{quote(x)}}",
        "[[ {{quote(x)}} -eq 1 ]]",
        "echo {{trim(quote(x))}}",
        "echo {{ if x == 'a' { 'b' } else if x == 'c' { x } else { 'd' } }}",
        "echo \\\n    {{x}}",
        "A={{x}} ls",
        "#!/bin/sh\n  cat <<END\n  a: {{quote(x)}}\n  END",
        "export A={{x}}",
        "sudo apt install {{x}}",
        "env A={{x}} ls",
        "uv run pytest {{x}}",
        "ssh {{x}} uptime",
        "make A={{x}} all",
        "{{just}} _one {{quote(x)}}",
        'a=$(just _many a "$x")',
        "echo {{x}} | sed s/a/b/ | python -m json.tool",
    ],
    CODE: [
        "{{x}} a",
        "@-{{quote(x)}}",
        "./bin/{{x}}",
        "true && A=1 {{x}}",
        "echo $({{x}})",
        "if {{x}}; then :; fi",
        "{{empty}} {{x}}",
        "{{ 'sudo ' + x }}",
        "sudo -u me env A=1 {{x}}",
        "timeout 5 {{x}}",
        "uv run {{x}}",
        "npm run {{x}}",
        "eval {{quote(x)}}",
        "bash -euo pipefail -c {{quote(x)}}",
        "docker exec a sh -c {{quote(x)}}",
        "python3 {{x}}",
        "python3 -c 'print({{x}})'",
        "echo {{quote(x)}} | sh",
        "ssh host ls {{quote(x)}}",
        "find . -exec {{x}} +",
        "just {{x}}",
        "{{just}} other {{x}}",
        "just _one a {{x}}",
        "just _runs {{x}}",
        "$SUDO just _runs {{x}}",
        "echo ${a[$x]}",
        "make {{x}}",
        "export {{x}}",
        "BASH_ENV=$x ./script",
        "NODE_OPTIONS={{quote(x)}} node app.js",
        'export GIT_SSH_COMMAND="$x"; git fetch',
        "echo ${{x}}",
        "echo $(( {{x}} ))",
        "$x",
        'eval "$1"',
        '"$@"',
        "a={{x}}; b=$a; $b",
        "echo {{shell(x)}}",
        "echo {{env(x)}}",
        "#!/bin/sh\n  cat <<END\n  {{x}}\n  ls\n  END",
        "#!/usr/bin/env python3\n  print({{quote(x)}})",
        "#!/bin/sh\n  python3 <<END\n  {{x}}\n  END",
    ],
}
MAKE_LINES = {
    WORD: [
        "echo $(X) '${X}' $$X $< $@",
        "$(GO) test $(if $(X),-run $(X))",
        "$(if $(X),,$(error X is not set))",
        "$(ECHO)",
        "$(CC) $(X)",
        "$(MAKE) all Y=$(X)",
    ],
    CODE: [
        "@$(X)",
        "$(UNSET) $(X)",
        "$(RUN)",
        "$(strip $(X))",
        "echo $(shell $(X))",
        "echo ${shell $(X)}",
        "echo $($(X))",
        "$$X",
        "$(MAKE) $(X)",
        "$(PYTHON) $(X)",
        "true\nY := $(shell $(X))",
        "true\nother: $(X)",
        "true\ninclude $(X)",
        "true\n$(X):",
        "true\nother: ; echo '#'; $(X)",
        "$(MAKE) other Z=$(X)\nother:\n\t$(Z)",
    ],
}


def kinds(spec, name):
    """The type of each tool's parameter, and None for a tool that is left out with a reason."""
    assert name not in spec.tools or spec.tools[name].params
    assert name in spec.tools or any(each.cause.startswith(f"{name} is left out: its") for each in spec.warnings)
    return spec.tools[name].params[0].kind if name in spec.tools else None


def test_just(source):
    lines = [(line, kind) for kind, each in JUST_LINES.items() for line in each]
    opening = "set positional-arguments\nempty := ''\njust := quote(just_executable())\n"
    opening += "_one a:\n_many *a:\n_runs a:\n  {{a}}\n  just _runs {{a}}\n"
    spec = load(
        source("justfile", opening + "".join(f"t{n} $x:\n  {line}\n" for n, (line, _) in enumerate(lines)))
    ).spec
    assert {line: kinds(spec, f"t{n}") for n, (line, _) in enumerate(lines)} == dict(lines)


def test_make(source):
    lines = [(line, kind) for kind, each in MAKE_LINES.items() for line in each]
    rule = "# @param X string\nt{}: ## T\n\t{}\nECHO{} = echo $(X)\nRUN{} = sudo $(X)\n"
    rules = (
        rule.format(n, line.replace("ECHO", f"ECHO{n}").replace("RUN", f"RUN{n}"), n, n).replace("X", f"X{n}")
        for n, (line, _) in enumerate(lines)
    )
    spec = load(source("Makefile", "GO = go\nPYTHON ?= python3\n" + "".join(rules))).spec
    assert {line: kinds(spec, f"t{n}") for n, (line, _) in enumerate(lines)} == dict(lines)


def test_a_value_is_followed_through_dependencies_and_defaults(source):
    source("sub.just", "run c:\n  {{c}}\n")
    text = """mod sub
_say a:
  echo {{a}}
_run a:
  {{a}}
said x: (_say x)
run x: (_run "./" + x)
in-module x: (sub::run x)
by-default x y=x:
  echo {{quote(x)}}; {{y}}
[script("python3")]
scripted x:
  print({{x}})
after-nothing x sudo='':
  {{sudo}} {{x}}
after-a-program x program='ls':
  {{program}} {{x}}
"""
    spec = load(source("justfile", text)).spec
    assert {kinds(spec, name) for name in ("said", "after-a-program")} == {WORD}
    assert {kinds(spec, name) for name in ("run", "in-module", "by-default", "scripted", "after-nothing")} == {CODE}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("justfile", "set shell := ['python3', '-c']\nt x:\n  print({{quote(x)}})\nother:\n"),
        ("Makefile", "SHELL = python3\n# @param X word\nt: ## T\n\tprint('$(X)')\nother: ## O\n"),
        ("Makefile", "# @param SHELL word\nt: ## T\nother: ## O\n"),
    ],
)
def test_another_language_or_another_shell(source, name, text):
    assert kinds(load(source(name, text)).spec, "t") is CODE
