import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
