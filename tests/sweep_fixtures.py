"""Fixtures for the tests of whole sweeps, from Python and through the command."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import numpy as np
import polars as pl
import pytest
from preloading import FRESH_PYTHON

import feedline as fl

MODEL = """
import os, signal
from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, in_features, out_features, width=8):
        super().__init__()
        self.hidden, self.head = nn.Linear(in_features, width), nn.Linear(width, out_features)
        self.width = width

    def forward(self, x):
{extra}
        return self.head(nn.functional.dropout(self.hidden(x).relu(), 0.1, self.training))
"""


@dataclass
class Project:
    """The working directory, with `data.csv`. `kind` and `price` follow from `a` and `b`."""

    folder: Path
    python: Callable[[], str] = lambda: FRESH_PYTHON
    """It gives the interpreter that runs the command."""

    def experiment(self, *, forward=None, name="experiment.yaml", **sections):
        """Write a small experiment. `forward` is code for a model.py to run before its layers."""
        settings = {
            "data": {"path": "data.csv", "labels": ["kind"], "meta": ["id", "price"]},
            "model": {"class": "mlp", "params": {"width": 8}},
            "train": {
                "epochs": 3,
                "batch_size": 32,
                "optimizer": {"name": "Adam", "lr": {"loguniform": [0.003, 0.1]}},
            },
            "search": {"trials": 3, "sampler": "random", "pruner": "none"},
        }
        if forward is not None:
            extra = "\n".join(" " * 8 + line for line in dedent(forward).splitlines())
            (self.folder / "model.py").write_text(MODEL.format(extra=extra))
            settings["model"]["class"] = "model.py:Net"
        for key, value in sections.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        (self.folder / name).write_text(json.dumps(settings, indent=1))
        return name

    def start(self, *arguments, **environment):
        """The command as a real process that leads a process group of its own."""
        return subprocess.Popen(
            [self.python(), "-m", "feedline", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def run(self, *arguments, status=0, **environment):
        with self.start(*arguments, **environment) as process:
            out, err = process.communicate()
        assert process.returncode == status, err
        return subprocess.CompletedProcess(arguments, status, out, err)


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 300)).round(4)
    pl.DataFrame(
        {
            "id": [f"{row:03}" for row in range(300)],
            "a": a,
            "b": b,
            "colour": random.choice(["red", "green"], 300),
            "kind": np.where(a + b > 0.5, "Yes", "no"),
            "price": (1000 + 100 * (a - b)).round(2),
        }
    ).write_csv(tmp_path / "data.csv")
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, lambda: request.getfixturevalue("python").path)


@pytest.fixture
def foreground():
    """The engine of the test's sweeps, which runs their trials in this process."""
    from inline_engine import Foreground  # It imports torch, which xdist's controller never needs.

    with Foreground().installed() as engine:
        yield engine


@pytest.fixture
def outcome():
    """A function that gives all that must be equal in two run folders."""

    def outcome(run):
        files = Path(run).glob("*/*/weights-*")
        return fl.Run(run).to_dict(), {path.relative_to(run): path.read_bytes() for path in files}

    return outcome


@pytest.fixture
def tune_here(outcome):
    """`fl.tune` in this process. It ends like a killed driver after `reports`."""
    from inline_engine import Foreground

    def tune(experiment, out, reports=None, **options):
        with Foreground().installed() as engine:
            engine.reports_left = reports
            fl.tune(experiment, out=out, quiet=True, **options)
        return outcome(out)

    return tune


@pytest.fixture(scope="session")
def references():
    return {}


@pytest.fixture
def reference(project, references):
    """Calls a function that runs an undisturbed sweep, once for all projects of equal files."""

    def reference(sweep):
        files = sorted((path.name, path.read_bytes()) for path in project.folder.glob("*.*"))
        if (key := (sweep.__code__, *files)) not in references:
            references[key] = sweep()
        return references[key]

    return reference


@pytest.fixture
def command(project, foreground):
    """Runs the command in this process, and checks its exit status."""
    from typer.testing import CliRunner

    from feedline.cli.app import app

    def command(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return command
