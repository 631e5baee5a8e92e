"""Every link, path and name in the docs exists, and the generated reference is current."""

import builtins
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
from pages import PAGES, name_of, prose
from places import DOCS, ROOT

import feedline as fl
from feedline.cli.app import app

PACKAGE = ROOT / "src" / "feedline"
LINK = re.compile(r"\]\(([^)#]*)#?([^)]*)\)")

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def anchors(page):
    """The anchors that GitHub gives to the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in LINK.findall(prose(page)):
        if "://" not in target:
            yield (page.parent / target).resolve() if target else page, anchor


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {*PAGES} <= {target for target, _ in links(ROOT / "README.md")}


@each_page
def test_each_path_in_the_repository_exists(page):
    """A path begins with a folder of the repository, or of the package."""
    roots = {path.name: ROOT for path in ROOT.iterdir() if path.is_dir() and path.name[0] != "."}
    roots = {path.name: PACKAGE for path in PACKAGE.iterdir()} | roots
    for made in ("build", "runs"):
        roots.pop(made, None)
    paths = map(Path, re.findall(r"(?<=[` ])\w+/[\w./-]*(?=[` ]|$)", page.read_text(), re.M))
    known = [roots[path.parts[0]] / path for path in paths if path.parts[0] in roots]
    assert [path for path in known if not path.exists()] == []


def test_each_page_that_the_code_names_exists():
    files = (p for top in ("src", "examples", "benchmarks") for p in (ROOT / top).rglob("*.py"))
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_each_name_exists(page):
    text = page.read_text()
    names = re.findall(r"(?<![\w./-])(?:fl|feedline)((?:\.\w+)+)", text)
    optional = (".integrations.",)  # Importing those is slow, and the examples do it.
    assert {n for n in names if not n.startswith(optional) and not exists(f"feedline{n}")} == set()
    errors = set(re.findall(r"`(\w+Error)`", text))
    assert errors - {*dir(builtins), *fl.__all__} == set()


@each_page
def test_each_command_and_make_target_exists(page):
    commands = {command.callback.__name__ for command in app.registered_commands} | {"cache"}
    assert set(re.findall(r"`feedline (\w+)", prose(page))) <= commands
    targets = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    assert set(re.findall(r"`make ([\w-]+)", prose(page))) <= targets


@pytest.mark.slow
def test_the_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "reference.py")
    assert (DOCS / "reference.md").read_text() == script["page"](), "Run `make reference`."


def test_the_reference_names_only_public_modules():
    modules = set(re.findall(r"\bfeedline\.(\w+)", (DOCS / "reference.md").read_text()))
    assert modules <= {"integrations", "samplers", "sharing", "table"}
