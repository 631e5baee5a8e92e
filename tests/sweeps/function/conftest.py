from dataclasses import replace

import pytest

import feedline as fl


@pytest.fixture
def sweep(tmp_path, monkeypatch, foreground):
    """`fl.sweep` in this process, of one unpruned trial that minimises `loss` unless told more."""
    monkeypatch.chdir(tmp_path)

    def sweep(function, space=None, **options):
        defaults = {"metric": "loss", "mode": "min", "out": "run", "trials": 1, "pruner": "none"}
        return fl.sweep(function, space or {}, **defaults | options)

    return sweep


@pytest.fixture
def make_early():
    """Mark the stored run as one of the first of format 3."""

    def make_early():
        results = fl.Run("run")._results
        replace(results.manifest, is_early=True).write(results.folder)

    return make_early
