"""Which tasks a source offers, and what is said of one that cannot be served."""

import json
import os
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcpsh.base.errors import ScriptError
from mcpsh.sources import makefile, writing
from mcpsh.sources.project import Project
from tests.support import needs
from tests.support.commands import load

MAKEFILE = """\
# Copyright 2020 Someone. All rights reserved.

include mk/*.mk
-include absent.mk
QUICK = fast
URL := http://example.com/#top
define TEMPLATE
## Not a target
fake: ## nor this
endef

##@ Heading
inline: ## Said at the end
\t@true

.PHONY: phony ## Said after .PHONY
phony:
\t@true

# Said above
.PHONY: above
above: export A = b:c
above: ; @true

## Two hashes above
hashes: one \\
  two
\t@true

.PHONY: bare all $(QUICK) .hidden _hidden build/app run_mcp_server
bare:
\t@echo one @confirm
\t# a comment
\t-two
all: bare above
ifdef X
fast:: ## One branch
else
fast::
endif
build/app run_mcp_server:
.hidden _hidden: ## Not served
%.o: %.c ## Nor a pattern
# A file
file.txt:
$(shell pwd)/bin: ## Cannot be named
"""

JUSTFILE = """\
import 'more.just'
mod sub
alias b := build

# Build it.
# In two lines.
[group('a')]
build:
    true

# Not this
[doc('From the attribute')]
documented:

bare x:
    @echo {{x}}

[private]
hidden:
_hidden:

# @private
ours:

# @confirm
[windows]
system:
# For Unix
[unix]
system:
"""


def described(tools):
    return {name: tool.description for name, tool in tools.items()}


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
class TestTasks:
    def test_makefile(self, source, saved):
        source("a b/mk/more.mk", saved("more: ## From an include"))
        spec = load(path := source("a b/Makefile", saved(MAKEFILE))).spec
        assert described(spec.tools) == {
            "more": "From an include",
            "inline": "Said at the end",
            "phony": "Said after .PHONY",
            "above": "Said above",
            "hashes": "Two hashes above",
            "bare": "Runs: echo one `@confirm`\ntwo",
            "all": "Runs bare, above.",
            "fast": "One branch",
            "build_app": "Runs build/app.",
            "run_mcp_server": "Runs run_mcp_server.",
        }
        assert all(tool.background for tool in spec.tools.values())
        [warning] = spec.warnings
        assert warning.where == (path, 46) and "$(shell pwd)/bin is left out: only make" in warning.cause

    def test_justfile(self, source, tools, saved):
        source("a b/more.just", saved("# Imported\nimported:\n"))
        source("a b/sub/mod.just", saved("# Inside\ninner:\n"))
        found = tools("a b/justfile", saved(JUSTFILE))
        assert described(found) == {
            "build": "Build it.\nIn two lines.",
            "documented": "From the attribute",
            "bare": "Runs: echo {{x}}",
            "system": "For Unix",
            "imported": "Imported",
            "sub__inner": "Inside",
        }
        assert not found["system"].confirm

    def test_package(self, tools, saved):
        hooks = dict.fromkeys("pretest:unit posttest:unit prepare postinstall prepublishOnly //".split(), "true")
        scripts = {"test:unit": "jest # @private", "prettier": "prettier .\ntouch x", **hooks}
        assert described(tools("a b/package.json", saved(json.dumps({"scripts": scripts}, indent=2)))) == {
            "test_unit": "Runs: jest # `@private`",
            "prettier": "Runs: prettier . touch x",
        }


def test_folder(source, write, tmp_path):
    source("s/shell", "#!/bin/sh\n# Copyright 2020 A\n#\n# Licensed under the X.\n\nset -e\n# s/shell: Do it.\nx\n# No")
    source("s/a.js", "#!/usr/bin/env node\n// From JavaScript.\n// @param {string} x JSDoc's\n// @param n integer N\nx")
    source("s/b.py", '#!/usr/bin/env python3\n# coding: utf-8\n"""A docstring.\n\n@confirm Sure?\n"""\nx')
    source("s/bare", "#!/bin/sh\nTOKEN=abc\nls -l\n")
    source("s/lib", "#!/bin/sh\n# @private\n")
    source("s/.hidden", "#!/bin/sh\n")
    source("s/sub/deep", "#!/bin/sh\n")
    source("s/crlf", "#!/bin/sh\r\n")
    source("s/tools.sh", "#!/usr/bin/env -S mcpsh serve\ntool_a() { :; }\n")
    write("#!/bin/sh\n", "s/plain")
    write("Words", "s/README.md")
    write("Words", "s/notes.txt").chmod(0o755)
    shutil.copy(shutil.which("true"), tmp_path / "s/binary")
    spec = load(tmp_path / "s").spec
    assert described(spec.tools) == {
        "a_js": "From JavaScript.",
        "b_py": "A docstring.",
        "bare": "Runs: ls -l",
        "binary": "Runs binary.",
        "shell": "Do it.",
    }
    assert [each.name for each in spec.tools["a_js"].params] == ["n"] and spec.tools["b_py"].confirm == "Sure?"
    assert [each.cause for each in spec.warnings] == [
        "crlf is left out: the system cannot read its #! line",
        "notes.txt is left out: it has no #! line",
        "plain is left out: it is not executable",
        "tools.sh is left out: it is a tool script",
    ]


@pytest.mark.parametrize("name", ["Makefile", "justfile"])
def test_tags_and_the_guards_of_dependencies(source, name):
    phony = ".PHONY: deploy all\n" * (name == "Makefile")
    text = "# @server shop 2.0\n# @timeout 5m\n\n# @confirm Really?\n# @scope ops\n# @destructive\n\ndeploy:\n\n"
    spec = load(
        source(name, f"{text}_middle:\n\t{name[:4].lower()} deploy\n# @background required\nall: _middle\n{phony}")
    ).spec
    deploy, everything = spec.tools.values()
    assert (spec.header.name, spec.header.limits.timeout, deploy.annotations) == (
        "shop",
        300,
        {"destructiveHint": True},
    )
    assert (deploy.confirm, everything.confirm) == ("Really?", "all also runs deploy. Really?")
    assert deploy.scopes == everything.scopes == ("ops",) and everything.background == "required"


WAYS_TO_DEPLOY = {
    "Makefile": (
        "%.out: deploy-prod\n\t:\nifdef A\nT = deploy-prod\nelse\nT = b\nendif\ndefine RUN\n$(MAKE) $(T)\nendef\n",
        ["{}: x.out ## A", "{}: $(T) ## A", "{}: ## A\n\t$(RUN)", "{}: ## A\n\t$(MAKE) -C . deploy-prod"],
        ["# @param E word enum=prod\n{}: deploy-$(E) ## A", "# @param X word enum=deploy-prod\n{}: $(X) ## A"],
        "{}: $(wildcard *.c) ## A\n\t$(MAKE) -C sub deploy-prod",
    ),
    "justfile": (
        "alias d := deploy-prod\n_b:\n",
        ["{}:\n  just d", "{}:\n  just _b deploy-prod", "{}:\n  just -f {{{{justfile()}}}} deploy-prod"],
        ["# @param e word enum=prod\n{} e:\n  just deploy-{{{{e}}}}"],
        "{}:\n  just _b; echo deploy-prod",
    ),
}


@pytest.mark.parametrize("name", WAYS_TO_DEPLOY)
def test_an_indirect_way_to_a_task_has_its_guards(source, name):
    shared, fixed, chosen, harmless = WAYS_TO_DEPLOY[name]
    tasks = [each.format(f"t{number}") for number, each in enumerate([*fixed, *chosen])] + [harmless.format("other")]
    spec = load(source(name, "\n".join([shared, "# @scope ops\ndeploy-prod:\n", *tasks, ""]))).spec
    assert [name for name, tool in spec.tools.items() if not tool.scopes] == ["other"] and len(spec.tools) >= len(tasks)


def test_the_header_of_an_include_holds_for_its_tasks(source, tools):
    source("ops.mk", "# @scope ops\n\nA = 1\nwipe: ## Wipe\n")
    found = tools("Makefile", "include ops.mk\ntest: ## Test\n")
    assert (found["wipe"].scopes, found["test"].scopes) == (("ops",), ())


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("Makefile", "a: ## A\n    spaces\n", 2, "no rule, variable or directive"),
        ("Makefile", "a: ## A\nifdef X\n", 2, "has no endif"),
        ("Makefile", "a: ## A\ndefine X\n", 2, "has no endef"),
        ("Makefile", "a: ## A\ninclude gone.mk\n", 2, "there is no gone.mk"),
        ("Makefile", "a.o:\n", 0, "there is no task"),
        ("Makefile", "a.b: ## A\na/b: ## B\n", 2, "Makefile:1, would both be a_b"),
        ("Makefile", "a: ## A\n\n# @parma x word\nb: ## B\n", 3, "@parma is not a tag"),
        ("Makefile", "a: ## A\n\n# @param x wrod\nb: ## B\n", 3, "'wrod' is not a type"),
        ("Makefile", "a: ## A\n\n# @timeout 1s\n# @timeout 2s\nb: ## B\n", 4, "Makefile:3"),
        ("Makefile", "a: ## A\n# @confirm\nX = 1\nb: ## B\n", 2, "@confirm belongs to no task"),
        ("Makefile", "a: ## A\n\t# @confirm\n\ttrue\n", 2, "@confirm belongs to no task"),
        ("Makefile", "\n\na: ## Drop it @confirm\n", 3, "@confirm does not start its line"),
        ("Makefile", "# @param p path root=.\na: ## A\n", 1, "could be parsed as code"),
        ("Makefile", "# @param p word flag=-p\na: ## A\n", 1, "only for an executable"),
        ("Makefile", "\n\n\n# @sandbox nte=x\n\na: ## A\n", 4, "sandbox"),
        ("justfile", "a:\n  true\nb c\n", 3, "just cannot read this: Expected"),
        ("justfile", "_a:\n", 0, "there is no task"),
        ("justfile", "a:\nb: # @confirm\n", 2, "@confirm belongs to no task"),
        ("justfile", "# @param y word\na x:\n", 1, "a has no parameter y"),
        ("package.json", '{\n"scripts": {,}}', 2, "not valid JSON"),
        ("package.json", "[]", 0, 'no object "scripts"'),
        ("package.json", '{"scripts": {"prepare": "x"}}', 0, "there is no task"),
        ("package.json", '{"scripts": {\n"a:b": "x",\n"a_b": "y"}}', 3, "package.json:2, would both be a_b"),
        ("s/a", "#!/bin/sh\nls\n# @confirm\n", 3, "@confirm belongs to no task"),
        ("s/a", "#!/bin/sh\n# @timeout soon\n", 2, "soon"),
    ],
)
def test_errors_point_at_the_users_own_line(source, name, content, line, cause):
    path = source(name, content)
    with pytest.raises(ScriptError) as raised:
        load(path.parent if name == "s/a" else path)
    [error] = raised.value.diagnostics
    assert error.where == (path, line) and re.search(re.escape(cause), error.cause, re.IGNORECASE) and error.fix


@pytest.mark.parametrize(
    ("name", "version", "cause"),
    [
        ("Makefile", None, "cannot find make"),
        ("Makefile", "GNU Make 3.80", "is GNU Make 3.80, which is too old"),
        ("Makefile", "usage: make", "is not GNU Make"),
        ("justfile", None, "cannot find just"),
        ("justfile", "just 1.21.0", "is just 1.21, which is too old"),
        ("package.json", None, "cannot find npm"),
    ],
)
def test_a_runner_that_is_missing_or_too_old(source, write, tmp_path, name, version, cause):
    if version:
        source(f"bin/{name[:4].lower()}", f"#!/bin/sh\necho {version}")
    path = write('{"scripts": {"a": "x"}}' if name == "package.json" else "a: ## A\n", name)
    with pytest.raises(ScriptError, match=f"{name}: .*{cause}.*\n  fix: Install"):
        load(path, PATH=str(tmp_path / "bin"))


@pytest.mark.parametrize(
    ("file", "content", "runner"),
    [
        ("app/yarn.lock", "", "yarn"),
        ("pnpm-lock.yaml", "", "pnpm"),
        ("app/bun.lock", "", "bun"),
        ("package.json", '{"packageManager": "yarn@4.1.0"}', "yarn"),
    ],
)
def test_the_projects_own_package_manager(source, write, tmp_path, file, content, runner):
    write(content, file)
    source(f"bin/{runner}", f"#!/bin/sh\ntouch {tmp_path}/ran")  # yarn would run the project's own copy of itself
    path = write('{"scripts": {"a": "x"}}', "app/package.json")
    assert load(path, PATH=f"{tmp_path}/bin:{os.defpath}").spec.requires == [runner]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Makefile", "A := $(shell {0})\nB != {0}\n-include c.mk\nc.mk:\n\t{0}\n# @param A word\na: ## $({0})\n\t+{0}"),
        ("justfile", "a := `{0}`\nexport b := shell('{0}')\n# $({0})\nc d=`{0}`:\n  {0} {{{{`{0}`}}}} {{{{d}}}}"),
        ("package.json", '{{"scripts": {{"prepare": "{0}", "a": "x\\n{0}\\r{0}", "$({0})": "{0}"}}}}'),
        ("s/a", "#!/bin/sh\n# `{0}`\n{0}"),
    ],
)
def test_loading_runs_none_of_the_projects_code(source, tmp_path, name, content):
    path = source(name, content.format(f"touch {tmp_path}/ran"))
    assert load(path.parent if name == "s/a" else path).spec.tools
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("served", "files"),
    [
        ("Makefile", {"Makefile": "include b.mk\na: ## A\n", "b.mk": "X = 1\n"}),
        ("justfile", {"justfile": "import 'b.just'\nmod c\n", "b.just": "b:\n", "c.just": "c:\n"}),
        ("package.json", {"package.json": '{"scripts": {"a": "x"}}'}),
        ("s", {"s/a": "#!/bin/sh\n# A\n"}),
    ],
)
def test_the_text_depends_on_the_files_and_not_on_where_they_are(source, translated, tmp_path, served, files):
    for name, content in files.items():
        source(f"one/{name}", content), source(f"two/{name}", content)
    texts = [translated(tmp_path / "one" / served)]
    assert texts == [translated(tmp_path / "two" / served)]
    for name, content in files.items():
        source(f"one/{name}", content + "\n")
        texts.append(translated(tmp_path / "one" / served))
    assert len(set(texts)) == len(texts)


PIECES = "a b A : :: = := += ; \\ # ## $ ( ) { } $(A) $(if $(shell % @confirm .PHONY: include ifdef endif define endef"


@settings(max_examples=settings().max_examples * 2)
@given(st.lists(st.sampled_from([*PIECES.split(), " ", "\t", "\n", "\n", "\n# @param A word\na: ##\n\t"]), max_size=30))
def test_any_makefile_is_read_or_refused(tmp_path_factory, pieces):
    needs.program("make")
    path = tmp_path_factory.getbasetemp() / "any.mk"
    path.write_text("".join(pieces))
    try:
        makefile.read(project := Project(path, os.environ))
        writing.script_to_serve(project)
    except ScriptError as error:
        assert all(each.fix for each in error.diagnostics)


@pytest.mark.parametrize(
    "rule",
    [
        "all: $(addprefix deploy-,$(NAMES))",
        "all: $(addsuffix -api,deploy)",
        "all: $(NAMES:%=deploy-%)",
        "all: $(patsubst %,deploy-%,$(NAMES))",
        "all: $(foreach name,$(NAMES),deploy-$(name))",
        "all:\n\tfor name in $(NAMES); do $(MAKE) deploy-$$name; done",
        'all:\n\tfor goal in other deploy-web; do $(MAKE) "$${goal}"; done',
        "run = $(MAKE) $(1)\nall:\n\t$(call run,deploy-api)",
        ".DEFAULT_GOAL := deploy-api\nall:\n\t$(MAKE)",
        "all:\n\t$(MAKE) -j2 V=1 && echo done",
    ],
)
def test_a_computed_way_to_a_target_has_its_guards(source, tools, rule):
    source("mk/deploy.mk", "\n# Deploy.\n# @scope ops\ndeploy-api deploy-web:\n\t:\n")
    others = "other: $(addprefix build/,$(NAMES:%=%.o))\n\tfor name in $(NAMES); do $(MAKE) build-$$name; done"
    found = tools(
        "Makefile", f"NAMES := api web\ninclude $(CURDIR)/mk/deploy.mk\n{rule}\n{others}\n.PHONY: all other\n"
    )
    assert {name: tool.scopes for name, tool in found.items()} == {"all": ("ops",), "other": ()}


def test_a_recipe_that_starts_just_has_the_guards_of_a_module_and_of_the_default(source, tools):
    source("db.just", "# Drop.\n# @scope db\ndrop:\n")
    found = tools("justfile", "mod db\n\n# @scope ops\nfirst:\n\na:\n  just db drop\nb:\n  just\nc:\n  just --list\n")
    assert [found[name].scopes for name in "abc"] == [("db",), ("ops",), ()]


@pytest.mark.parametrize(
    ("name", "code", "said"),
    [
        ("Makefile", "\trm $(if $(F),--force)", "tests whether it is empty"),
        ("Makefile", "ifdef F\nendif", "tests whether it is empty"),
        ("Makefile", "ifneq ($(strip $(F)),)\nendif", "tests whether it is empty"),
        ("Makefile", '\ttest -n "$(F)"', "tests whether it is empty"),
        ("Makefile", "ifeq (1,${F})\nendif", "compares it with 1"),
        ("Makefile", '\t[ "$(F)" = yes ]', "compares it with yes"),
        ("Makefile", "\trm $(if $(filter 1 true,$(F)),--force) --x=$(F)\nifeq ($(F),false)\nendif\n# ifdef F", None),
        ("justfile", '  rm {{ if F != "" { "--force" } else { "" } }}', "tests whether it is empty"),
        ("justfile", '  [ "{{F}}" = "1" ]', "compares it with 1"),
        ("justfile", '  rm {{ if F == "true" { "--force" } else { "" } }}', None),
    ],
)
def test_a_boolean_that_its_task_would_misread_stops_the_load(tools, name, code, said):
    content = f"# Clean.\n# @param F boolean Force\n{'clean: ## Clean' if name == 'Makefile' else 'clean F:'}\n{code}\n"
    if said:
        with pytest.raises(ScriptError, match=f":2: the boolean F is true or false, but the file {said}"):
            tools(name, content)
    else:
        assert "clean" in tools(name, content)


def test_help_that_names_its_target(tools):
    content = "## Note: no target\n## b: Do b\n\nX = 1\n## a: Do a\na:\n\nb:\n"
    assert described(tools("Makefile", content)) == {"a": "Do a", "b": "Do b"}
