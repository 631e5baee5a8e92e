"""Nothing that feedline stores is more readable than what it came from."""

import os
import stat
import sys
from pathlib import Path

import pytest

import feedline as fl
from feedline.common import atomic
from feedline.common.permissions import denied_by


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def open_to_others(folder):
    """The files with content that others could read if they could enter the folder."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size]
    assert files
    return [path for path in files if mode(path) & 0o077]


@pytest.mark.parametrize(
    ("folder", "file", "denied"),
    [(0o755, 0o644, 0), (0o755, 0o640, 0o007), (0o755, 0o600, 0o077), (0o700, 0o644, 0o077)],
)
def test_a_source_is_protected_by_its_mode_and_its_own_folders(tmp_path, folder, file, denied):
    source = tmp_path / "sources" / "source"
    source.parent.mkdir(folder)
    source.touch(file)
    (tmp_path / "link").symlink_to(source)
    assert denied_by([tmp_path / "link", tmp_path / "missing"], tmp_path) == denied


def test_a_replacement_is_never_more_readable_than_the_file(tmp_path, monkeypatch):
    seen, fchown = [], os.fchown
    monkeypatch.setattr(os, "fchown", lambda *a: seen.append(os.fstat(a[0]).st_mode) or fchown(*a))
    (path := tmp_path / "file").touch(0o640)
    atomic.write(path, b"secret")
    assert (stat.S_IMODE(*seen), mode(path)) == (0o600, 0o640)


@pytest.mark.parametrize("private", ["data.csv", "model.py", "experiment", None])
def test_a_tables_run_is_as_private_as_its_sources(project, foreground, private):
    experiment = project.experiment(forward="pass", train={"epochs": 1}, search={"trials": 1})
    if private:
        Path(experiment if private == "experiment" else private).chmod(0o600)
    fl.tune(experiment, out="run")
    assert (mode("run"), bool(open_to_others("run"))) == (
        (0o700, False) if private else (0o755, True)
    )


def test_a_private_module_that_a_function_imports_stays_private(project, foreground, monkeypatch):
    def train(trial):
        import private_keys

        return len(private_keys.SECRET)

    Path("private_keys.py").write_text("SECRET = 'dummy'\n")
    Path("private_keys.py").chmod(0o600)
    monkeypatch.syspath_prepend(Path.cwd())
    fl.sweep(train, {}, metric="n", mode="min", trials=1, out="run")
    del sys.modules["private_keys"]
    assert (mode("run"), mode("run/code/private_keys.py")) == (0o700, 0o600)


def test_the_caches_are_private_also_if_an_earlier_release_made_them(project, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", "cache")
    Path("cache/encoded").mkdir(parents=True)
    fl.encode("data.csv", "kind", meta="id")
    assert {mode(path) for path in ("cache/encoded", *Path("cache/encoded").glob("*/"))} == {0o700}

    Path("given").mkdir()
    for folder in ("given", "new"):
        assert fl.cached([1, 2], static=True, folder=folder)[1] == 2
    assert (mode("given/rows"), mode("given/index"), mode("new")) == (0o600, 0o600, 0o700)

    fl.Table({"x": [1, 2]}).save("part.table")
    assert fl.Shards("part.table")[1]["x"] == 2
    modes = {path.name: mode(path) for path in Path("cache/shards").iterdir()}
    assert modes == {"shared": 0o700, "claims": 0o600}
