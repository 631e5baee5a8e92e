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
def make_earlier():
    """Mark the stored run as one that began in format 2."""

    def make_earlier():
        results = fl.Run("run")._results
        replace(results.manifest, first_format=2).write(results.folder)

    return make_earlier
