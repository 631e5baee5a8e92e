import ast
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def pip(action, *arguments):
    subprocess.run([sys.executable, "-m", "pip", action, *OFFLINE, *arguments], check=True)


@pytest.fixture
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def from_wheel(checkout):
    pip("wheel", "--wheel-dir", "wheels", checkout)
    return next(Path("wheels").glob("feedline-*.whl"))


def from_git(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
@pytest.mark.slow
def test_the_installed_command_runs_outside_the_checkout(project, checkout, source, monkeypatch):
    site = project.folder / "site"
    pip("install", "--target", site, source(checkout))
    shutil.rmtree(checkout)
    monkeypatch.setenv("PYTHONPATH", str(site))
    forward = f"import feedline; assert feedline.__file__.startswith({str(site)!r})"
    tune = ["tune", project.experiment(forward=forward), "--out", "run", "--jobs", "1"]
    for arguments in (tune, ["report", "run"]):
        subprocess.run([site / "bin" / "feedline", *arguments], check=True)
    assert Path("run/report.html").exists()
    assert (site / "feedline" / "py.typed").exists()


def requirements(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return {r.name: r.specifier for r in map(Requirement, project["dependencies"] + lines)}


def imported_distributions():
    modules = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    owners = packages_distributions()
    tops = {module.partition(".")[0] for module in modules}
    return {canonicalize_name(name) for top in tops for name in owners.get(top, ())}


@pytest.mark.slow
def test_the_source_imports_each_of_its_dependencies():
    assert requirements().keys() - imported_distributions() == set()


def test_each_dependency_has_a_floor_and_admits_the_tested_version():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if not line.startswith("#"))
    tested = {canonicalize_name(name): version for name, version in pins}
    for name, allowed in requirements("demo", "onnx", "ray", "shards", "xlsx").items():
        assert ">=" in {bound.operator for bound in allowed}, name
        assert tested[name] in allowed, name
